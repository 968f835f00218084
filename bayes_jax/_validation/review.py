"""Sets the reject threshold from held-out rows: by a budget for review, or by a promise on the cost."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, namespace, nan_unless, narrow, widen
from bayes_jax._core.checks import host_value, require
from bayes_jax._evaluation.risks import flat_loss, least_risks, of_classes, rule_for_scores
from bayes_jax._inputs.arrays import ArrayInput, as_array, as_rate
from bayes_jax._inputs.tables import column_names
from bayes_jax._rules.min_risk import MinRisk
from bayes_jax._rules.remainders import remainder, without_common_part
from bayes_jax._sources.weights import as_row_counts
from bayes_jax._validation.mean_tests import log_p_values, passing_sets
from bayes_jax._validation.scores import scored_rows

ROUNDING_ULPS = 8
"""A rule's exponentials and sums may change each term of a risk by this many units in the last place."""


class _Rows(NamedTuple):
    risks: Float[AnyArray, " rows"]
    slack: Float[AnyArray, " rows"]
    """How far rounding may move each risk when the rule is applied."""
    weights: Float[AnyArray, " rows"]


def tune_reject(
    log_posterior: ArrayInput,
    y: ArrayInput | None = None,
    *,
    loss: ArrayInput | None = None,
    max_rate: ArrayInput | None = None,
    max_cost: ArrayInput | None = None,
    delta: ArrayInput = 0.05,
    weights: ArrayInput | None = None,
    labels: Iterable[Any] | None = None,
) -> MinRisk:
    """Returns the rule that rejects the rows of most risk, as far as one of two limits calls for.

    Rows of equal risk are accepted or rejected together. It can be traced, and its threshold has no
    derivative.

    Args:
        log_posterior: `(..., C)`, from any classifier. Logits will do.
        y: class indices, or with `labels` those. Only `max_cost` needs them.
        loss: as in `min_risk`. With `max_rate`, each row may have its own. One that names its classes needs
            `labels`, or scores with names.
        max_rate: the share of these rows that may be rejected, from 0 to 1.
        max_cost: the limit on the mean cost of the accepted rows, which without a loss is their error rate.
            It holds for new rows with confidence `1 - delta`, calibrated or not, if these rows are an
            independent sample of them and played no part in fitting or calibration. If no threshold can
            promise that, as with too few rows, every row is rejected.
        weights: whole ones count as repeated rows, and others as their effective number of rows.

    Returns:
        `min_risk(loss, reject_cost=threshold)`. The threshold is a risk, and not what a review costs.

    >>> scores = np.log([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8], [0.01, 0.99]])
    >>> rule = bj.tune_reject(scores, max_rate=0.25)
    >>> bj.apply_rule(rule, scores).tolist()
    [0, -1, 1, 1]
    """
    if (max_rate is None) == (max_cost is None):
        raise ValueError("Pass one of max_rate, a budget for review, and max_cost, a limit on the mean cost.")
    if max_cost is not None and y is None:
        raise ValueError("max_cost needs the true classes of the rows, y. Without them, use max_rate.")
    delta = as_rate(delta, "delta")
    limit = _as_limit(max_rate, "max_rate") if max_cost is None else _as_limit(max_cost, "max_cost")
    scored = scored_rows(log_posterior, y, weights, labels)
    logs = scored.log_posterior()
    _, classes, amounts, names, dtype = scored
    amounts = amounts if weights is None or max_cost is None else as_row_counts(amounts)
    given = as_array(log_posterior, "log_posterior")
    rule = rule_for_scores(loss, column_names(log_posterior) if labels is None else names, len(names))
    if max_cost is not None and rule.loss is not None and rule.loss.ndim > 2:
        raise ValueError("max_cost needs one loss for all rows, which bounds the costs of new ones.")
    table = flat_loss(rule, given.shape)
    # Scores are rounded at their own size when they are narrowed.
    sizes: Any = np.zeros(1)
    if given.dtype.itemsize > dtype.itemsize:
        sizes = abs(widen(without_common_part(given).max(axis=-1)).ravel())
    inputs = logs, amounts, table, sizes, limit, delta
    xp = namespace(inputs, classes)
    if xp is not np:
        inputs = lax.stop_gradient(jax.tree.map(lambda leaf: xp.asarray(leaf, dtype), inputs))
    logs, amounts, table, sizes, limit, delta = inputs

    valid = xp.isfinite(amounts).all() & (delta > 0)
    if table is not None:
        is_priced = xp.isfinite(table).all(axis=(1, 2))
        valid &= require(
            is_priced | (amounts == 0),
            lambda row: f"The loss of row {row} is not finite. Leave the row out, or give it the weight 0.",
        )
        table = xp.where(is_priced[:, None, None], table, 0)
    bounds = xp.asarray([0, 1], logs.dtype) if table is None else xp.stack([table.min(), table.max()])
    is_exact = rule.loss_remainder is not None and xp is np
    risks, slack, costs = _rounded_risks(logs, table, xp.where(amounts > 0, sizes, 0), dtype, is_exact)
    rows = _Rows(risks, slack, amounts)
    if max_cost is None:
        valid &= require(
            (limit >= 0) & (limit <= 1), lambda: f"max_rate must be from 0 to 1; got {host_value(limit)}."
        )
        threshold = _within_budget(rows, limit)
    else:
        assert classes is not None
        valid &= require(
            limit >= bounds[0],
            lambda: (
                f"max_cost is {host_value(limit)}, but no row can cost less than {host_value(bounds[0])}."
            ),
        )
        is_binary = np.True_ if table is None else ((table == bounds[0]) | (table == bounds[1])).all()
        threshold = _within_cost(rows, of_classes(costs, classes), bounds, is_binary, limit, delta)
    # A cost below every loss rejects every row, even one that is certain.
    margin = 1e-4 * (bounds[1] - bounds[0]) + 4 * float(np.finfo(dtype).eps) * abs(bounds[0])
    threshold = xp.maximum(threshold, bounds[0] - xp.where(margin > 0, margin, 1))
    threshold = nan_unless(valid, threshold)[None]
    reject_cost = narrow(threshold, dtype if rule.loss is None else rule.loss.dtype)
    lost = None if rule.loss_remainder is None else remainder(threshold, reject_cost)
    return dataclasses.replace(rule, reject_cost=reject_cost, reject_remainder=lost)


def _as_limit(value: Any, name: str) -> Float[AnyArray, ""]:
    limit = widen(as_array(value, name))
    if limit.ndim:
        raise ValueError(f"{name} must be a scalar; got shape {limit.shape}. Map over several with jax.vmap.")
    require(limit == limit, f"{name} must be a number; got NaN.")
    return limit


def _rounded_risks(
    logs: Float[AnyArray, "rows classes"],
    loss: Float[AnyArray, "#rows actions classes"] | None,
    sizes: Float[AnyArray, " rows"],
    dtype: np.dtype,
    is_exact: bool,
) -> tuple[Float[AnyArray, " rows"], Float[AnyArray, " rows"], Float[AnyArray, "rows classes"]]:
    """Returns the least risks, how far a rule in `dtype` may be from each, and the costs of their actions.

    `is_exact` says that the rule keeps the digits that rounding takes off its costs.
    """
    xp = namespace(logs, loss)
    kind = np.finfo(dtype)
    posterior = xp.exp(logs)
    risks, _, costs = least_risks(posterior, loss, dtype)
    unavoidable = xp.zeros((1, 1), logs.dtype) if loss is None else loss.min(axis=1)
    terms = costs - unavoidable + abs(unavoidable - risks[:, None])
    ulps = ROUNDING_ULPS + logs.shape[1] ** 0.5 + sizes[:, None] - xp.where(posterior > 0, logs, 0)
    # Below the least normal number, a posterior or a risk may become 0.
    slack = (terms * (float(kind.eps) * ulps * posterior + 4 * float(kind.tiny))).sum(axis=1)
    slack += (0 if is_exact else 2 * float(kind.eps)) * xp.abs(risks) + 4 * float(kind.tiny)
    return risks, slack, costs


def _within_budget(rows: _Rows, max_rate: Float[AnyArray, ""]) -> Float[AnyArray, ""]:
    """The threshold lies midway between the last risk that must be accepted and the next."""
    xp = namespace(rows, max_rate)
    highest = rows.risks + rows.slack
    order = xp.argsort(-highest)
    reached = rows.weights[order].cumsum()
    is_over = reached / reached[-1] > max_rate
    accepted = xp.where(is_over, highest[order], -np.inf).max()
    following = xp.where((rows.risks > accepted) & (rows.weights > 0), rows.risks, np.inf).min()
    threshold = accepted / 2 + xp.where(following < np.inf, following, accepted) / 2
    return xp.where(max_rate == 0, np.inf, xp.where(max_rate == 1, -np.inf, threshold))


def _within_cost(
    rows: _Rows,
    costs: Float[AnyArray, " rows"],
    bounds: Float[AnyArray, " 2"],
    is_binary: Any,
    max_cost: Float[AnyArray, ""],
    delta: Float[AnyArray, ""],
) -> Float[AnyArray, ""]:
    """Tests the sets of the least risky rows, from small to large, and accepts the largest that passes."""
    xp = namespace(rows, costs)
    low, high = bounds
    risks = xp.where(rows.weights > 0, rows.risks, np.inf)
    order = xp.argsort(risks)
    risks, slack, weights, costs = (array[order] for array in (risks, rows.slack, rows.weights, costs))
    # The tests take costs from 0 to 1.
    span = xp.where(high > low, high - low, 1)
    scaled = xp.where(costs == high, 1, (costs - low) / span)
    limit = (max_cost - low) / span
    is_open = (limit > 0) & (limit < 1)
    limit = xp.where(is_open, limit, 0.5)
    counts = weights.cumsum()
    following = xp.pad(risks[1:], (0, 1), constant_values=np.inf)
    log_p = log_p_values(counts, (weights * scaled).cumsum(), limit, is_binary)
    passed = passing_sets(counts, log_p, risks < following, limit, delta)
    # A threshold must reject all later rows despite rounding. If it then accepts fewer, those must pass too.
    lowest = (np.minimum.accumulate if xp is np else lax.cummin)((risks - slack)[::-1])[::-1]
    thresholds = xp.minimum(risks / 2 + following / 2, xp.pad(lowest[1:], (0, 1), constant_values=np.inf))
    last = xp.minimum(xp.searchsorted(risks, thresholds, side="right"), (weights > 0).sum(dtype=np.int32)) - 1
    best = xp.where(passed & passed[last] & (last >= 0), thresholds, -np.inf).max()
    return xp.where(max_cost >= high, np.inf, xp.where(is_open, best, -np.inf))
