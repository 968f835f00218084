"""How a rule performed on labeled rows."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from bayes_jax._collections.labeled import beside_scores
from bayes_jax._core.actions import INVALID
from bayes_jax._core.arrays import AnyArray, is_concrete, namespace, nan_unless, safe_divide
from bayes_jax._core.checks import as_count, host_value, require
from bayes_jax._evaluation.confusion import (
    DECLINED,
    Entries,
    confusion_rows,
    count_cells,
    counts_as_floats,
)
from bayes_jax._evaluation.performance import Performance, performance
from bayes_jax._evaluation.totals import (
    Totals,
    has_row_costs,
    matrix_cost,
    matrix_totals,
    right_actions,
    row_costs,
    row_totals,
)
from bayes_jax._inputs.arrays import ArrayInput, as_array
from bayes_jax._inputs.labels import (
    Labels,
    as_indices,
    check_unmasked,
    encode_labels,
    indices_or_labels,
    read_labels,
)
from bayes_jax._inputs.names import Names, as_labels
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._rules.min_risk import MinRisk
from bayes_jax._sources.weights import checked_weights

SMALL_MATRIX = 2**16
"""A confusion matrix is built at once if it has no more cells than this, or than there are rows."""


def evaluate(
    actions: ArrayInput,
    y: ArrayInput,
    *,
    num_classes: int | None = None,
    rule: Rule | None = None,
    weights: ArrayInput | None = None,
    labels: Iterable[Any] | None = None,
) -> Performance:
    """Compares `actions` with the true classes `y`. No row is dropped. Print the result to read it.

    Args:
        num_classes: says that `y` holds class indices.
        rule: the rule that took the actions, for its costs. Zero-one by default.
        weights: count as repeated rows.
        labels: the model's labels. Without `num_classes`, `y` holds these.

    Returns:
        A record. Its matrices are `[action, true_class]`, the transpose of scikit-learn's, with three last
        rows for reject, outlier and invalid. With hundreds of classes they are built on first use, and the
        rest costs time and memory in proportion to rows plus classes.

        - `.counts`; `.confusion`, their share of all rows; and `.rates`, `P(action | class)`.
        - `.error_rate`, the share of wrong actions, and apart from it `.reject_rate`, `.outlier_rate` and
          `.invalid_rate`. If the actions are not the classes, a class's cheapest actions are right.
        - `.expected_cost`. A declined row costs `reject_cost`, or without one the most that its class can.
        - `.recall`, `.precision`, `.specificity`, `.false_alarm` and `.f_score` of each class. A declined
          row counts as a miss. A ratio with nothing to divide by is 0, as for a class never predicted.

    >>> result = bj.evaluate([0, 1, 1, bj.REJECT], [0, 0, 1, 1], num_classes=2)
    >>> float(result.error_rate), float(result.reject_rate), result.precision.tolist()
    (0.25, 0.25, [1.0, 0.5])
    """
    actions, y, weights = beside_scores(actions, y, weights, has_classes=False)
    truth = read_labels(y)
    shape = truth.cells.shape
    if num_classes is not None:
        names = as_labels(labels, as_count(num_classes, "num_classes"))
        if not truth.are_numbers:
            raise ValueError(
                "With num_classes, y must hold class indices. For labels, pass labels=model.labels alone."
            )
        truth = indices_or_labels(y, truth, names)
    elif labels is not None and is_concrete(truth.cells):
        indices, names = encode_labels(truth, labels)
        truth = Labels(indices)
    else:
        raise ValueError("Pass num_classes if y holds class indices, or else labels=model.labels.")
    rule = checked_rule(MinRisk() if rule is None else rule, None if labels is None else names)
    check_unmasked(actions, "actions")
    taken = as_array(actions, "actions")
    count = rule.num_actions(len(names))
    if taken.shape != shape or taken.size == 0:
        raise ValueError(f"actions and y must have the same shape, with rows; got {taken.shape} and {shape}.")
    if taken.dtype.kind not in "iub":
        raise ValueError(f"actions must be integers; got dtype {taken.dtype}.")
    row_weights = None if weights is None else checked_weights(weights, shape)
    taken = np.asarray(taken).ravel() if is_concrete(taken) else taken.ravel()
    taken = taken if taken.dtype.kind == "i" and taken.dtype.itemsize >= 4 else taken.astype(int)
    classes, known = as_indices(truth.on_host(), len(names))
    valid = known.all() & require(
        (taken >= INVALID) & (taken < count),
        lambda row: (
            f"Action {host_value(taken)[row]} is not among the {count} known. Pass the rule that took it."
        ),
    )
    rows = confusion_rows(taken, count).astype(classes.dtype)
    return evaluate_outcomes(rows.reshape(shape), classes.reshape(shape), row_weights, rule, names, valid)


def evaluate_outcomes(
    outcomes: Int[AnyArray, " *rows"],
    classes: Int[AnyArray, " *rows"],
    weights: Shaped[AnyArray, " flat"] | None,
    rule: Rule,
    labels: Names,
    valid: Bool[AnyArray, ""] | bool = True,
) -> Performance:
    """`evaluate` for checked rows of the confusion matrix. Whole weights give whole counts."""
    count = len(labels)
    rows = (outcomes.ravel(), classes.ravel(), weights)
    shape = rule.num_actions(count) + len(DECLINED), count
    is_small = shape[0] * count <= max(SMALL_MATRIX, outcomes.size)
    sums: Any = (
        count_cells(*rows, shape) if is_small else row_totals(*rows, right_actions(rule, count), count)
    )
    total = counts_as_floats((sums if is_small else sums.classes).sum())
    total = nan_unless(valid & require(total > 0, "Every weight is 0."), total)
    matrices: tuple[Any, Any, Any]
    if is_small:
        amounts = counts_as_floats(sums) + 0 * total
        confusion = amounts / total
        rates = safe_divide(amounts, amounts.sum(axis=0, keepdims=True))
        matrices = (confusion, rates, sums)
        shares, recall = matrix_totals(confusion, rates, rule)
    else:
        shares = Totals(*(amount / total for amount in sums))
        recall = safe_divide(shares.hits, shares.classes)
        # The record must not change when the caller's arrays do.
        table = Entries(*jax.tree.map(lambda leaf: leaf.copy(), rows), shares.classes, shape[0])  # type: ignore[call-arg]
        matrices = table, None, None
    if is_small and not has_row_costs(rule):
        cost = matrix_cost(confusion, rule)
    else:
        cost = _weighted_sum(row_costs(outcomes, classes, rule, count).ravel(), weights) / total
    return performance(matrices, shares, recall, cost, rule, labels)


def _weighted_sum(
    values: Float[AnyArray, " rows"], weights: Shaped[AnyArray, " rows"] | None
) -> Float[AnyArray, ""]:
    if weights is None:
        return values.sum()
    return namespace(values, weights).where(weights == 0, 0, values * weights).sum()
