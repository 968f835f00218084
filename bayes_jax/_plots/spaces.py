"""Pictures over the space of one or two features."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse, Patch

from bayes_jax._core.arrays import AnyArray
from bayes_jax._geometry.ellipsoids import principal_axes
from bayes_jax._geometry.regions import decision_regions_1d, shared_rule
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import as_labels
from bayes_jax._models.abilities import FLAT
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model, check_model
from bayes_jax._plots.style import GRAY, area_style, axes, legend, line_style, literal
from bayes_jax._rules.base import Rule
from bayes_jax._rules.naming import CODE_NAMES, action_names
from bayes_jax._scoring.api import decide, log_discriminant, log_likelihood, posterior

MARGIN = 3.5
"""The default limits leave this many standard deviations around each class."""
POINTS = 500


def decision_regions(
    model: Model, rule: Rule | None = None, *, limits: ArrayInput | None = None, ax: Axes | None = None
) -> Axes:
    """Where the rule takes each action or rejects, for a model of one or two measurements.

    Over the regions go each class's density times its prior, in one dimension; and in two, its ellipses at
    Mahalanobis distances 1 and 2.

    Args:
        limits: `(low, high)` for each feature. By default they take in every class.
    """
    rule = shared_rule(model, rule, "decision_regions")
    ranges = _limits(model, limits, (1, 2))
    ax = axes(ax)
    names = dict(enumerate(action_names(model.labels, rule))) | CODE_NAMES
    drawn = (_line_regions if model.num_features == 1 else _plane_regions)(model, rule, ranges, ax)
    order = sorted(drawn, key=lambda action: (action < 0, abs(action)))
    handles: list[Any] = [Patch(label=literal(names[action]), **area_style(action)) for action in order]
    curves = ax.lines[-model.num_classes :] if model.num_features == 1 else []
    legend(ax, handles=[*handles, *curves])
    return ax


def likelihoods(model: Model, *, limits: ArrayInput | None = None, ax: Axes | None = None) -> Axes:
    """Each class's density, for a model of one measurement. `limits` is `(low, high)`."""
    ax = _curves(
        model,
        lambda x: np.exp(log_likelihood(model, x)),
        _limits(model, limits, (1,)),
        axes(ax),
        "p(x | class)",
    )
    legend(ax)
    return ax


def posteriors(model: Model, *, limits: ArrayInput | None = None, ax: Axes | None = None) -> Axes:
    """Each class's posterior, for a model of one measurement. `limits` is `(low, high)`."""
    ax = _curves(model, lambda x: posterior(model, x), _limits(model, limits, (1,)), axes(ax), "P(class | x)")
    legend(ax)
    return ax


def _limits(
    model: Model, given: ArrayInput | None, allowed: tuple[int, ...]
) -> Float[np.ndarray, "features 2"]:
    check_model(model)
    if any(model.num_categories):
        raise ValueError(
            "This picture needs measurements, and not binary or categorical features. Plot posterior over "
            "rows of your own."
        )
    if model.num_features not in allowed:
        raise ValueError(
            f"This picture takes {max(allowed)} of the features at most. Use marginalize or project."
        )
    spans = np.array([(span.min(), span.max()) for span in _spans(model.base)])
    is_custom = any(density.ellipsoids() is None for _, density in model.base.parts)
    if given is None and is_custom and np.ptp(spans) * FLAT > 1:
        raise ValueError("A custom model without sample= needs limits.")
    ranges = (
        spans
        if given is None
        else np.atleast_2d(np.asarray(by_name(given, "limits", model.feature_names, None), float))
    )
    if ranges.shape != (model.num_features, 2) or not (ranges[:, 0] < ranges[:, 1]).all():
        raise ValueError(
            "limits must be a rising (low, high) for each feature, and the model valid; got "
            f"{ranges.tolist()}."
        )
    return ranges


def _spans(model: Model) -> list[Float[np.ndarray, "2 _"]]:
    """Returns, for each feature, the low and high ends of each class or component."""
    spans: dict[int, np.ndarray] = {}
    for columns, density in model.parts:
        if (found := _means_and_variances(density)) is None:
            raise ValueError(
                "This picture needs densities, which counts and binned columns lack. Plot posterior over "
                "rows of your own."
            )
        means, variances = (np.asarray(moment, float) for moment in found)
        margin = MARGIN * np.sqrt(variances)
        spans |= dict(zip(columns, np.stack([(means - margin).T, (means + margin).T], axis=1), strict=True))
    return [spans[column] for column in range(model.num_features)]


@jax.jit
def _means_and_variances(density: Density) -> tuple[Float[Array, "forms d"], Float[AnyArray, "..."]] | None:
    proposal = density.proposal()
    return None if proposal is None else (proposal.means.high, proposal.covariance.variances())


def _feature_name(model: Model, column: int) -> str:
    if model.feature_names:
        return literal(model.feature_names[column])
    return "x" if model.num_features == 1 else f"x[{column}]"


def _curves(model: Model, function: Callable[..., Any], ranges: np.ndarray, ax: Axes, title: str) -> Axes:
    # Each class also gets points of its own, so that a narrow one is not stepped over.
    spans = _spans(model.base)[0]
    near = np.linspace(spans[0], spans[1], POINTS // 5).ravel()
    x = np.unique(np.clip(np.append(np.linspace(ranges[0, 0], ranges[0, 1], POINTS), near), *ranges[0]))
    for index, values in enumerate(np.asarray(function(x[:, None])).T):
        ax.plot(x, values, label=literal(model.labels[index]), **line_style(index))
    ax.set(xlim=ranges[0], xlabel=_feature_name(model, 0), ylabel=title)
    ax.set_ylim(bottom=0)
    return ax


def _line_regions(model: Model, rule: Rule, ranges: np.ndarray, ax: Axes) -> set[int]:
    regions = decision_regions_1d(model, rule)
    drawn = set()
    edges = np.clip([-np.inf, *regions.boundaries, np.inf], *ranges[0])
    for low, high, action in zip(edges[:-1], edges[1:], regions.labels.tolist(), strict=True):
        if low < high:
            ax.axvspan(low, high, **area_style(action))
            drawn.add(action)
    _curves(model, lambda x: np.exp(log_discriminant(model, x)), ranges, ax, "p(x | class) P(class)")
    return drawn


def _plane_regions(model: Model, rule: Rule, ranges: np.ndarray, ax: Axes) -> set[int]:
    if rule.is_randomized:
        raise ValueError("A randomized rule has no fixed regions.")
    grid = np.meshgrid(*(np.linspace(low, high, POINTS) for low, high in ranges))
    actions = np.asarray(decide(model, np.stack(grid, axis=-1), rule))
    drawn = set(np.unique(actions).tolist())
    for action in drawn:
        style = area_style(action)
        inside = (actions == action) * 1.0
        area = ax.contourf(*grid, inside, [0.5, 1.5], colors=[style["facecolor"]], hatches=[style["hatch"]])
        area.set(edgecolor=style["edgecolor"], linewidth=0)
        if len(drawn) > 1:
            ax.contour(*grid, inside, [0.5], colors=GRAY, linewidths=0.6)
    if model.base.density.ellipsoids() is not None:
        all_drawn = drawn.issuperset(range(model.num_classes))
        legend_names_classes = all_drawn and tuple(action_names(model.labels, rule)) == model.labels
        _draw_ellipses(model.base, ax, with_names=not legend_names_classes)
    ax.set(xlim=ranges[0], ylim=ranges[1], xlabel=_feature_name(model, 0), ylabel=_feature_name(model, 1))
    return drawn


def _draw_ellipses(model: Model, ax: Axes, *, with_names: bool) -> None:
    """Marks each class or component, with its contours at one and two deviations."""
    gaussians = model.density.ellipsoids()
    log_proportions = model.density.log_proportions()
    shape = principal_axes(Model.of(gaussians, None, as_labels(None, gaussians.num_classes)))
    means, directions, variances = map(np.asarray, (gaussians.means, shape.axes, shape.variances))
    is_present = np.ones((len(means), 1), bool) if log_proportions is None else np.isfinite(log_proportions)
    for k in np.flatnonzero(is_present):
        owner = int(k) // is_present.shape[1]
        angle = np.degrees(np.arctan2(directions[k, 1, 0], directions[k, 0, 0]))
        color = line_style(owner)["color"]
        for radius in (1, 2):
            width, height = 2 * radius * np.sqrt(variances[k])
            ax.add_patch(
                Ellipse(means[k], width, height, angle=angle, fill=False, color=color, linewidth=1.6 / radius)
            )
        ax.plot(*means[k], "+", color=color)
        if with_names:
            ax.annotate(literal(model.labels[owner]), tuple(means[k]), (4, 4), textcoords="offset points")
