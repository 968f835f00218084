"""The reasons for one row's decision."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bayes_jax._core.checks import as_count
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.rows import SparseRows
from bayes_jax._models.model import Model, as_rows, check_model
from bayes_jax._plots.style import COLORS, GRAY, axes, literal
from bayes_jax._reasons.evidence import PairInput, checked_pairs, weight_of_evidence
from bayes_jax._scoring.top import top_classes


def evidence(
    model: Model,
    x: ArrayInput,
    *,
    pair: PairInput | None = None,
    top: int = 10,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """One row's `weight_of_evidence`, as a bar for each of the `top` features that weigh most.

    The `options` are that function's. An infinite weight has a hatched bar, longer than the others.
    """
    check_model(model)
    rows = as_rows(model, x)
    top = as_count(top, "top")
    if np.prod(rows.shape[:-1]) != 1:
        raise ValueError(f"evidence draws one row; got shape {rows.shape}. Pass x[i], or x.iloc[[i]].")
    row = np.ravel(rows[:] if isinstance(rows, SparseRows) else rows)
    weights = np.ravel(weight_of_evidence(model, x, pair=pair, **options))
    if np.isnan(weights).all():
        raise ValueError("This row cannot be scored. If it has gaps, pass missing=True.")
    indices: Any
    if pair is None:
        indices = top_classes(model, x, 2, **options).indices
    else:
        indices = checked_pairs(pair, model.labels, rows.shape[:-1])
    first, second = (literal(model.labels[index]) for index in np.ravel(indices))

    shown = np.argsort(-abs(weights), kind="stable")[:top].tolist()
    limit = 1.25 * (abs(weights[np.isfinite(weights)]).max(initial=0) or 1)
    ax = axes(ax)
    colors = [COLORS[int(weight < 0)] for weight in weights[shown]]
    bars = ax.barh(range(len(shown)), weights[shown].clip(-limit, limit), color=colors)
    for bar, weight in zip(bars, weights[shown], strict=True):
        bar.set_hatch("//" * int(np.isinf(weight)))
    ax.bar_label(bars, [f"{weight:.2f}".replace("inf", "∞") for weight in weights[shown]], padding=3)
    ax.axvline(0, color=GRAY, linewidth=0.6)
    ax.set_yticks(range(len(shown)), [literal(_describe(model, column, row[column])) for column in shown])
    ax.set(
        xlim=(-1.15 * limit, 1.15 * limit),
        ylim=(len(shown) - 0.4, -0.6),
        xlabel=f"← for {second}   |   for {first} →\nweight of evidence (nats)",
    )
    return ax


def _describe(model: Model, column: int, value: Any) -> str:
    name = f"feature {column}" if model.feature_names is None else model.feature_names[column]
    if np.isnan(value) or (value < 0 and model.num_categories[column]):
        return f"{name} is missing"
    values = model.categories and model.categories[column]
    return f"{name} = {values[int(value)] if values else format(value, 'g')}"
