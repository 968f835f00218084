"""The sums that every metric follows from, out of a confusion matrix or straight out of the rows."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from bayes_jax._core.arrays import AnyArray, namespace, with_rank
from bayes_jax._core.products import matmul
from bayes_jax._core.rowwise import check_row_axes
from bayes_jax._core.sums import sum_of_others
from bayes_jax._evaluation.confusion import DECLINED, counts_as_floats, tally
from bayes_jax._rules.base import Rule


class Totals(NamedTuple):
    classes: Float[AnyArray, " classes"]
    hits: Float[AnyArray, " classes"]
    """The rows of each class that got an action that is right for it."""
    false_hits: Float[AnyArray, " classes"]
    """The rows of other classes that got such an action."""
    errors: Float[AnyArray, ""]
    declined: Float[AnyArray, " 3"]


def right_actions(rule: Rule, num_classes: int) -> Bool[AnyArray, "actions classes"] | None:
    """None if the actions are the classes. If not, a class's cheapest actions count as right."""
    actions = rule.num_actions(num_classes)
    if rule.loss is None or (actions == num_classes and not rule.action_labels):
        return None
    loss = rule.exact_costs()[0]
    loss = namespace(loss).nan_to_num(loss).reshape(-1, actions, num_classes).sum(axis=0)
    return loss == loss.min(axis=0, keepdims=True)


def matrix_totals(
    confusion: Float[AnyArray, "outcomes classes"], rates: Float[AnyArray, "outcomes classes"], rule: Rule
) -> tuple[Totals, Float[AnyArray, " classes"]]:
    """The totals, and each class's recall, which the rates give even for a class of prior 0."""
    count = confusion.shape[1]
    is_right = right_actions(rule, count)
    xp = namespace(confusion, is_right)
    classes = confusion.sum(axis=0)
    is_right = xp.eye(count, dtype=bool) if is_right is None else is_right
    taken = confusion[: -len(DECLINED)]
    zeros = 0 * classes[None]

    def where_right(values: Any) -> Any:
        return xp.where(is_right, values, zeros).sum(axis=0)

    errors = xp.where(is_right, zeros, taken).sum()
    declined = confusion[-len(DECLINED) :].sum(axis=1)
    totals = Totals(classes, where_right(taken), where_right(sum_of_others(taken)), errors, declined)
    return totals, where_right(rates[: -len(DECLINED)])


def are_right(
    outcomes: Int[AnyArray, " *rows"],
    classes: Int[AnyArray, " *rows"],
    is_right: Bool[AnyArray, "actions classes"] | None,
) -> Bool[AnyArray, " *rows"]:
    if is_right is None:
        return outcomes == classes
    return namespace(outcomes, classes, is_right).pad(is_right, ((0, len(DECLINED)), (0, 0)))[
        outcomes, classes
    ]


def row_totals(
    outcomes: Int[AnyArray, " rows"],
    classes: Int[AnyArray, " rows"],
    weights: Shaped[AnyArray, " rows"] | None,
    is_right: Bool[AnyArray, "actions classes"] | None,
    count: int,
) -> Totals:
    """The totals of the weights, or the numbers of rows. It forms no confusion matrix."""
    xp = namespace(outcomes, classes, weights, is_right)
    actions = count if is_right is None else len(is_right)
    right = are_right(outcomes, classes, is_right).astype(classes.dtype)

    def split(index: Any, size: int) -> Any:
        """The sums for each index of the rows that are not right, and of those that are."""
        sums = counts_as_floats(tally(right * size + index, weights, 2 * size))
        return xp.asarray(sums).reshape(2, size)

    misses, hits = split(classes, count)
    wrong, rightly = split(outcomes, actions + len(DECLINED))
    false_hits = wrong[:actions]
    if is_right is not None:
        chosen = matmul((wrong + rightly)[:actions], xp.asarray(is_right, hits.dtype))
        false_hits = xp.maximum(chosen - hits, 0)
    return Totals(misses + hits, hits, false_hits, wrong[:actions].sum(), wrong[actions:])


def _costs(rule: Rule, num_classes: int) -> tuple[Any, Float[AnyArray, "... classes"]]:
    """The loss or None, and the cost of a declined row: `reject_cost`, or else its class's worst loss."""
    loss, cost = rule.exact_costs()
    declined = np.full(num_classes, float(num_classes > 1)) if loss is None else loss.max(axis=-2)
    if cost is not None:
        rank = max(cost.ndim, declined.ndim)
        cost, declined = with_rank(cost, rank), with_rank(declined, rank)
        declined = namespace(cost, declined).where(cost < np.inf, cost, declined)
    return loss, declined


def has_row_costs(rule: Rule) -> bool:
    return getattr(rule.loss, "ndim", 0) > 2 or getattr(rule.reject_cost, "ndim", 0) > 1


def matrix_cost(confusion: Float[AnyArray, "outcomes classes"], rule: Rule) -> Float[AnyArray, ""]:
    """The total cost, under costs that all rows share."""
    count = confusion.shape[1]
    loss, declined = _costs(rule, count)
    xp = namespace(confusion, loss, declined)
    loss = 1 - xp.eye(count, dtype=confusion.dtype) if loss is None else loss
    paid = confusion[: -len(DECLINED)] * loss, confusion[-len(DECLINED) :] * declined[None]
    return paid[0].sum() + paid[1].sum()


def row_costs(
    outcomes: Int[AnyArray, " *rows"], classes: Int[AnyArray, " *rows"], rule: Rule, num_classes: int
) -> Float[AnyArray, " *rows"]:
    """What each row's outcome costs. Each row may have its own costs."""
    loss, declined = _costs(rule, num_classes)
    check_row_axes(declined.shape, 1, outcomes.shape, "The rule's cost")
    xp = namespace(outcomes, classes, loss, declined)
    actions = rule.num_actions(num_classes)

    def look_up(table: Any, index: Any) -> Any:
        return xp.take_along_axis(with_rank(table, index.ndim + 1), index[..., None], axis=-1)[..., 0]

    unpaid = look_up(declined, classes)
    if loss is None:
        paid = (outcomes != classes).astype(unpaid.dtype)
    else:
        paid = look_up(
            loss.reshape(*loss.shape[:-2], -1), xp.minimum(outcomes, actions - 1) * num_classes + classes
        )
    return xp.where(outcomes < actions, paid, unpaid)


def greatest_cost(rule: Rule, num_classes: int) -> Float[AnyArray, ""]:
    """The most by which one row's outcome can change its cost."""
    loss, _ = _costs(rule, num_classes)
    return np.ones(()) if loss is None else namespace(loss).ptp(loss, axis=0).max()
