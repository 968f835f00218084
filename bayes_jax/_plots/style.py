"""What all pictures share."""

from typing import Any

from matplotlib.axes import Axes

COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
GRAY = "#595959"


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(6, 4), layout="constrained")[1]


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLORS[index % len(COLORS)], "linestyle": DASHES[index % len(DASHES)]}


def area_style(action: int) -> dict[str, Any]:
    """Styles the region of an action or a negative code. Past the last color, hatching tells them apart."""
    if action < 0:
        return {
            "facecolor": "white",
            "edgecolor": "#A0A0A0",
            "hatch": ("////", "..", "xx")[-1 - action],
            "linewidth": 0,
        }
    color = COLORS[action % len(COLORS)]
    hatch = (None, "--", "||", "++")[action // len(COLORS) % 4]
    return {"facecolor": f"{color}48", "edgecolor": color, "hatch": hatch, "linewidth": 0}


def literal(name: Any) -> str:
    """Escapes a name. Matplotlib reads `$` as mathematics, and hides a legend entry that starts with `_`."""
    return (" " * str(name).startswith("_") + str(name)).replace("$", r"\$")


def legend(ax: Axes, **options: Any) -> None:
    """Puts the legend beside the picture, where it hides nothing."""
    ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, borderaxespad=0, **options)
