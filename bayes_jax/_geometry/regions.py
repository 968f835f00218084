"""Where on a line a rule takes each action."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from bayes_jax import _kernels as kernels
from bayes_jax._bounds.one_dimension import crossings
from bayes_jax._core.arrays import is_concrete, nan_unless, safe_log
from bayes_jax._core.pytree import pytree
from bayes_jax._core.roots import bisect
from bayes_jax._core.rowwise import per_row_bytes
from bayes_jax._models.abilities import FLAT
from bayes_jax._models.chernoff import all_pairs
from bayes_jax._models.model import Model, check_model, refuse_calibrated
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._rules.min_risk import MinRisk
from bayes_jax._scoring.api import decide

NEAR_PROBES = np.linspace(-8, 8, 129)
"""The rule is probed at these numbers of standard deviations from each class's mean."""


@pytree
class Regions:
    """What `decision_regions_1d` returns."""

    boundaries: Float[np.ndarray, " boundaries"]
    labels: Int32[np.ndarray, " boundaries+1"]


def decision_regions_1d(model: Model, rule: Rule | None = None) -> Regions:
    """The intervals in which a rule takes each action, for a model of one measurement.

    An action may have several intervals, or none. A boundary more than 1,000 standard deviations from every
    class may be missed in float32, where rounding hides it; in float64, 100,000. The result's length varies,
    so this is not for use under `jit`.

    Returns:
        A record with the rising `.boundaries`, and `.labels`: the action before the first boundary and after
        each one, which may be `REJECT` or `OUTLIER`.

    >>> model = bj.gaussian([[0.0], [0.0]], [1.0, 4.0], covariance_type="spherical")
    >>> regions = bj.decision_regions_1d(model)
    >>> regions.boundaries.round(3), regions.labels.tolist()
    (array([-1.36,  1.36], dtype=float32), [1, 0, 1])
    """
    refuse_calibrated(model, "decision_regions_1d")
    rule = shared_rule(model, rule, "decision_regions_1d")
    line = model.blocks[0].model
    if model.num_features != 1:
        raise ValueError("decision_regions_1d needs a model of one measurement. Use marginalize or project.")
    if not is_concrete(model, rule) or rule.is_randomized:
        raise ValueError("decision_regions_1d needs a rule that is not randomized, and cannot be traced.")
    proposal = line.density.proposal()
    if proposal is None:
        raise ValueError(
            "decision_regions_1d needs a density, which codes, counts and binned columns lack. Call decide "
            "on each value, or on each side of the bins' edges."
        )
    narrowest = float(1 / jnp.abs(proposal.covariance.factors()).max())
    if line.density.ellipsoids() is None and narrowest * FLAT > 0.5:
        raise ValueError(
            "decision_regions_1d needs to know where a custom model's rows lie: pass it sample=."
        )
    cuts, labels = map(np.asarray, line_regions(line, rule))
    if np.isnan(cuts).any():
        raise ValueError(
            "The model is invalid, or its classes are so alike that rounding decides between them."
        )
    edges = np.concatenate([[-np.inf], cuts, [np.inf]]).astype(cuts.dtype)
    # Rounding leaves slivers at a boundary, and spare regions are empty.
    sliver = 16 * np.finfo(cuts.dtype).eps * (np.nan_to_num(abs(edges[:-1]), posinf=0) + narrowest)
    is_kept = edges[1:] > edges[:-1] + sliver
    starts = edges[:-1][is_kept]
    labels = labels[is_kept]
    new = np.flatnonzero(labels[1:] != labels[:-1]) + 1
    return Regions(starts[new], labels[np.append(0, new)])


def shared_rule(model: Model, rule: Rule | None, purpose: str) -> Rule:
    """Checks the model and the rule, which must be the same for all rows. None means `min_risk()`."""
    check_model(model)
    rule = checked_rule(MinRisk() if rule is None else rule, model.labels)
    if per_row_bytes(rule):
        raise ValueError(f"{purpose} has no rows, so the rule cannot have costs for each row.")
    return rule


@jax.jit
def line_regions(model: Model, rule: Rule) -> tuple[Float[Array, " cuts"], Int32[Array, " cuts+1"]]:
    """Returns rising cuts, padded with infinity, and the actions between them.

    It probes the rule, and bisects each cell in which the action changes. The cuts are NaN if there are too
    many.
    """

    def act(points: Float[Array, "*shape"]) -> Int32[Array, "*shape"]:
        # Boundaries are found to the last digit, which only the reference promises.
        with kernels.kernels("reference"):
            return decide(model, points[..., None], rule)

    probes = _probes(model, rule)
    actions = act(probes)
    changes = actions[1:] != actions[:-1]
    capacity = 8 * ((model.density.ellipsoids() or model).num_classes + rule.num_actions(model.num_classes))
    (cells,) = jnp.nonzero(changes, size=capacity, fill_value=len(changes) - 1)
    before = actions[cells]
    after = actions[cells + 1]

    # One action ends and another begins in each cell, and a third may lie between them.
    def is_past(points: Float[Array, "2 cells"]) -> Array:
        taken = act(points)
        return jnp.stack([taken[0] != before, taken[1] == after])

    low, high = (jnp.stack([end, end]) for end in (probes[cells], probes[cells + 1]))
    cuts = jnp.add(*bisect(is_past, low, high, jnp.finfo(probes.dtype).nmant + 2)) / 2
    used = jnp.arange(capacity) < changes.sum()
    labels = jnp.stack([act(cuts.mean(axis=0)), after], axis=1)
    cuts = nan_unless((changes.sum() <= capacity) & model.is_valid(), jnp.where(used[None], cuts, jnp.inf))
    return cuts.T.ravel(), jnp.append(actions[0], labels.ravel())


def _probes(model: Model, rule: Rule) -> Float[Array, " probes"]:
    """Returns a sorted grid over each class, with the points around which a narrow region can form."""
    proposal = model.density.proposal()
    assert proposal is not None
    means = proposal.means.high[:, 0]
    scales = jnp.broadcast_to(abs(proposal.covariance.factors()).ravel(), len(means))
    far = np.geomspace(9, float(jnp.finfo(model.dtype).eps) ** (-1 / 3), 24)
    grid = means[None] + np.concatenate([NEAR_PROBES, far, -far]).astype(model.dtype)[:, None] / scales[None]
    first, second = all_pairs(len(means)).T
    scale_ratio = scales[second] / scales[first]
    gap = means[second] - means[first]
    log_weights = rule.class_weights(safe_log(jnp.asarray(model.priors)))
    if (log_proportions := model.density.log_proportions()) is not None:
        log_weights = (log_weights[:, None] + log_proportions).ravel()
    crossing = crossings(means, scales, log_weights + jnp.log(scales))
    candidates = (
        crossing,
        2 * crossing - means[None, first],  # This is past a crossing, which may lie beyond the grid.
        means[first] + gap * scale_ratio**2 / (scale_ratio**2 - 1),  # The likelihood ratio peaks here.
        means[first] + gap * scale_ratio / (scale_ratio + 1),  # This is equally far from both classes.
    )
    points = jnp.concatenate([part.ravel() for part in (grid, *candidates)])
    distances = abs(points[:, None] - means[None]) * scales[None]
    resolved = distances.min(axis=1) < jnp.finfo(model.dtype).eps ** -0.5
    return jnp.sort(jnp.where(resolved, points, means[0]))
