"""Curves and thresholds from the scores of any classifier on labeled rows."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from bayes_jax._collections.labeled import beside_scores
from bayes_jax._core.arrays import (
    AnyArray,
    float_dtype,
    is_concrete,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.pytree import pytree
from bayes_jax._evaluation.confusion import counts_as_floats
from bayes_jax._evaluation.risks import flat_loss, least_risks, of_actions, of_classes, rule_for_scores
from bayes_jax._evaluation.totals import right_actions
from bayes_jax._inputs.arrays import ArrayInput, as_array, as_rate
from bayes_jax._inputs.labels import Labels, as_indices, encode_labels, indices_or_labels, read_labels
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import Names, as_labels, as_names
from bayes_jax._inputs.scores import check_not_probabilities
from bayes_jax._inputs.tables import column_names
from bayes_jax._rules.base import Rule
from bayes_jax._sources.weights import checked_weights

CHUNK_VALUES = 2**20


@pytree
class Roc:
    """What `roc` and `empirical_roc` return."""

    false_alarm: Float[AnyArray, " *points"]
    detection: Float[AnyArray, " *points"]
    thresholds: Float[AnyArray, " *points"]
    auc: Float[AnyArray, ""]
    converged: Bool[AnyArray, ""]


@pytree
class RejectCurve:
    """What `reject_curve` returns."""

    reject_rate: Float[AnyArray, " points"]
    error_rate: Float[AnyArray, " points"]
    accepted_error_rate: Float[AnyArray, " points"]
    thresholds: Float[AnyArray, " points"]
    cost: Float[AnyArray, " points"]
    accepted_cost: Float[AnyArray, " points"]


def empirical_roc(scores: ArrayInput, y: ArrayInput, *, weights: ArrayInput | None = None) -> Roc:
    """The ROC curve of `scores` that are higher for class 1, where `y` holds 0 and 1.

    Point `i` raises an alarm for scores of at least `thresholds[i]`, so tied scores go together. There is a
    point for each distinct score, after one at (0, 0). Under tracing there is one for each row, with repeats.

    Returns:
        A record like that of `roc`.

    >>> curve = bj.empirical_roc([0.1, 0.4, 0.4, 0.9], [0, 0, 1, 1])
    >>> curve.false_alarm.tolist(), curve.detection.tolist(), float(curve.auc)
    ([0.0, 0.0, 0.5, 1.0], [0.0, 0.5, 1.0, 1.0], 0.875)
    """
    scores, y, weights = beside_scores(scores, y, weights, has_classes=False)
    values = widen(as_array(scores, "scores"))
    classes, row_weights, valid = _labeled(y, weights, values.shape, 2)
    values = values.ravel()
    valid &= require(values == values, lambda row: f"The score of row {row} is NaN. Leave that row out.")
    thresholds, (nulls, signals) = _running_totals(values, row_weights, classes == 0, classes == 1)
    valid &= require((nulls[-1] > 0) & (signals[-1] > 0), "y must have rows of both class 0 and class 1.")
    false_alarm, detection = (nan_unless(valid, part / part[-1]) for part in (nulls, signals))
    area = ((false_alarm[1:] - false_alarm[:-1]) * (detection[1:] + detection[:-1])).sum() / 2
    return Roc(false_alarm, detection, thresholds, area, valid)


def reject_curve(
    log_posterior: ArrayInput,
    y: ArrayInput,
    *,
    loss: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    labels: Iterable[Any] | None = None,
) -> RejectCurve:
    """The error and the cost of the action of least risk, as the rows of most risk are rejected.

    A row that cannot be scored counts as rejected at every point. Ties and tracing are as in `empirical_roc`.

    Args:
        log_posterior: `(..., C)`, from any classifier. Logits will do.
        y: class indices, or with `labels` those.
        loss: as in `min_risk`. One that names its classes needs `labels`, or scores with names.
        weights: count as repeated rows.
        labels: the classes, in the order of the scores.

    Returns:
        A record with an entry for each point.

        - `.reject_rate`, which rises, and `.thresholds`. Rows whose risk exceeds the threshold are rejected,
          as by that `reject_cost`. Without a loss, the risk is `1 - confidence`.
        - `.error_rate`, as a share of all rows; and `.accepted_error_rate`, as a share of those not rejected,
          and 0 if there is none. Errors are counted as in `evaluate`.
        - `.cost` and `.accepted_cost`: the same for the loss. Rejected rows add nothing to them.

    >>> curve = bj.reject_curve([[3.0, 0.0], [0.1, 0.0]], [0, 1])
    >>> curve.reject_rate.tolist(), curve.error_rate.tolist()
    ([0.0, 0.5, 1.0], [0.5, 0.0, 0.0])
    >>> bj.reject_curve([[3.0, 0.0], [0.1, 0.0]], [1, 1], loss=[[0, 5], [1, 0]]).accepted_cost.tolist()
    [2.5, 5.0, 0.0]
    """
    log_posterior, y, weights = beside_scores(log_posterior, y, weights)
    names = None if labels is None else as_names(labels, None, "labels")
    scores = by_name(log_posterior, "log_posterior", names)
    if scores.ndim == 0 or scores.shape[-1] == 0:
        raise ValueError(f"log_posterior must have shape (..., classes); got {scores.shape}.")
    names = None if names is None else as_labels(names, scores.shape[-1])
    columns = None if names else column_names(log_posterior)
    classes, row_weights, valid = _labeled(y, weights, scores.shape[:-1], scores.shape[-1], names, columns)
    check_not_probabilities(scores, "log_posterior")
    rule = rule_for_scores(loss, names or columns, scores.shape[-1])
    scored, risks, is_wrong, costs = _outcomes(rule, scores, classes)
    xp = namespace(risks)
    risks = xp.where(scored, risks, xp.where(scored, risks, risks.min()).max())
    is_wrong = scored & is_wrong
    groups = scored, is_wrong, xp.ones_like(scored), *([] if loss is None else [xp.where(scored, costs, 0)])
    levels, (accepted, wrong, all_rows, *rest) = _running_totals(-risks, row_weights, *groups)
    spent = rest[0] if rest else wrong
    total = nan_unless(valid & require(all_rows[-1] > 0, "Every weight is 0."), all_rows[-1])
    errors, paid = (
        (amounts / total, safe_divide(amounts, accepted) + 0 * total) for amounts in (wrong, spent)
    )
    return RejectCurve(*(part[::-1] for part in (1 - accepted / total, *errors, -levels, *paid)))


def _outcomes(
    rule: Rule, scores: Shaped[AnyArray, "... classes"], classes: Int[AnyArray, " rows"]
) -> tuple[Any, Any, Any, Any]:
    """Whether each row can be scored, its least risk, whether that action is wrong, and what it costs."""
    count = scores.shape[-1]
    precision = float_dtype(scores)
    loss = flat_loss(rule, scores.shape)
    right = right_actions(rule, count)
    scores = scores.reshape(-1, count)

    def of_rows(rows: slice) -> tuple[Any, Any, Any, Any]:
        row_scores = widen(scores[rows])
        truth = classes[rows]
        table = loss if loss is None or len(loss) == 1 else loss[rows]
        xp = namespace(row_scores, table, truth)
        if xp is not np:
            row_scores, table = jax.tree.map(lambda part: xp.asarray(part, precision), (row_scores, table))
        scored = xp.isfinite(row_scores.max(axis=1)) & ~xp.isnan(row_scores).any(axis=1)
        if table is not None:
            is_priced = xp.isfinite(table).all(axis=(1, 2))
            scored = scored & is_priced
            table = xp.where(is_priced[:, None, None], table, 0)
        row_scores = xp.where(scored[:, None], row_scores, 0)
        odds = xp.exp(row_scores - row_scores.max(axis=1, keepdims=True))
        # Summing over the classes keeps apart rows whose confidence rounds to 1.
        risks, actions, costs = least_risks(odds, table, precision)
        is_wrong = actions != truth if right is None else ~of_classes(of_actions(right[None], actions), truth)
        return scored, xp.where(scored, risks / odds.sum(axis=1), 0), is_wrong, of_classes(costs, truth)

    if not is_concrete(scores, loss, classes):
        return of_rows(slice(None))
    # Known scores are widened a chunk at a time.
    scores = host_value(scores)
    classes = host_value(classes)
    size = max(1, CHUNK_VALUES // count)
    chunks = [of_rows(slice(start, start + size)) for start in range(0, len(scores), size)]
    scored, risks, is_wrong, costs = map(np.concatenate, zip(*chunks, strict=True))
    return scored, risks, is_wrong, costs


def neyman_pearson_threshold(
    null_scores: ArrayInput, alpha: ArrayInput, *, delta: ArrayInput = 0.05
) -> Float[AnyArray, ""]:
    """A threshold that any classifier's scores of null rows exceed at a rate of `alpha` at most.

    The guarantee holds with probability `1 - delta` over `null_scores`, which must be of independent null
    rows that played no part in training. Raise an alarm where a score is strictly above the threshold.

    Raises:
        ValueError: with fewer than `ln(delta) / ln(1 - alpha)` scores.

    >>> float(bj.neyman_pearson_threshold(np.arange(1000.0), 0.05))
    961.0
    """
    scores = widen(as_array(null_scores, "null_scores"))
    alpha = as_rate(alpha, "alpha")
    delta = as_rate(delta, "delta")
    if scores.ndim != 1:
        raise ValueError(f"null_scores must have shape (rows,); got {scores.shape}.")
    xp = namespace(alpha, delta)
    count = len(scores)
    valid = require(scores == scores, lambda row: f"Null score {row} is NaN. Leave that row out.")
    needed = xp.log(delta) / xp.log1p(-alpha)
    valid &= require(
        count >= needed,
        lambda: (
            f"A false-alarm rate of {host_value(alpha):g} with delta={host_value(delta):g} needs at least "
            f"{math.ceil(host_value(needed)):,} null scores; got {count:,}."
        ),
    )
    allowed = xp.maximum((_binomial_cdf(count, alpha) <= delta).sum() - 1, 0)
    return nan_unless(valid, namespace(scores, allowed).sort(scores)[count - 1 - allowed])[()]


def _binomial_cdf(count: int, chance: Float[AnyArray, ""]) -> Float[AnyArray, " outcomes"]:
    """Builds the distribution function outward from the mode, because log-factorials would cancel."""
    xp = namespace(chance)
    k = xp.arange(count, dtype=chance.dtype)
    steps = xp.log((count - k) * chance / ((k + 1) * (1 - chance)))
    falling = xp.minimum(steps, 0).cumsum()
    rising = xp.maximum(steps, 0)[::-1].cumsum()[::-1]
    masses = xp.exp(xp.pad(falling, (1, 0)) - xp.pad(rising, (0, 1))).cumsum()
    return masses / masses[-1]


def _labeled(
    y: ArrayInput,
    weights: ArrayInput | None,
    shape: tuple[int, ...],
    count: int,
    labels: Names | None = None,
    columns: Names | None = None,
) -> tuple[Int[AnyArray, " rows"], Any, Bool[AnyArray, ""]]:
    """Returns flat class indices, their weights or 1, and whether every index is valid."""
    truth = read_labels(y).on_host()
    if truth.cells.shape != shape or 0 in shape:
        raise ValueError(
            f"There must be rows, and y must have their shape, {shape}; got {truth.cells.shape}."
        )
    if labels is not None:
        if not is_concrete(truth.cells):
            raise ValueError("A traced y must hold class indices, so leave labels out.")
        truth = Labels(encode_labels(truth, labels)[0])
    classes, known = as_indices(indices_or_labels(y, truth, columns), count)
    return classes, 1 if weights is None else checked_weights(weights, shape), namespace(known).all(known)


def _running_totals(
    scores: Float[AnyArray, " rows"],
    weights: Float[AnyArray, " rows"] | int,
    *groups: Shaped[AnyArray, " rows"],
) -> tuple[Float[AnyArray, " points"], list[AnyArray]]:
    """Returns thresholds that fall from infinity, and the weight in each group that reaches them.

    A group is a mask, or an amount for each row, by which its weight is multiplied.
    """
    xp = namespace(scores, weights, groups)
    order = xp.argsort(-scores)
    ranked = xp.asarray(scores)[order]
    if xp is np:
        ends = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    else:
        ends = xp.searchsorted(-ranked, -ranked, side="right") - 1
    # An invalid weight is NaN, and `0 * weights` carries that into every group.
    amounts = [
        xp.where(group, weights, 0 * weights)
        if group.dtype == bool
        else group * xp.asarray(weights, group.dtype)
        for group in groups
    ]
    totals = [counts_as_floats(xp.pad(amount[order].cumsum()[ends], (1, 0))) for amount in amounts]
    return xp.pad(ranked[ends], (1, 0), constant_values=np.inf), totals
