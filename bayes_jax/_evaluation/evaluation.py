"""How a rule performed on labeled rows."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Shaped

from bayes_jax._core.actions import INVALID
from bayes_jax._core.arrays import AnyArray, is_concrete, namespace, nan_unless, safe_divide
from bayes_jax._core.checks import as_count, host_value, require
from bayes_jax._core.rowwise import check_row_axes
from bayes_jax._evaluation.performance import (
    DECLINED,
    Performance,
    confusion_rows,
    cost_table,
    counts_as_floats,
    performance,
)
from bayes_jax._fitting.training_set import checked_weights
from bayes_jax._inputs.arrays import ArrayInput, as_array
from bayes_jax._inputs.labels import Labels, as_indices, check_unmasked, encode_labels, read_labels
from bayes_jax._inputs.names import as_labels
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._rules.min_risk import MinRisk

PARTIAL_SUMS = 1024
"""Traced weights are added in this many separate sums, because one float32 sum stalls after 2²⁴ terms."""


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
        rows for reject, outlier and invalid.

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
    truth = read_labels(y)
    shape = truth.cells.shape
    if num_classes is not None:
        names = as_labels(labels, as_count(num_classes, "num_classes"))
        if not truth.are_numbers:
            raise ValueError(
                "With num_classes, y must hold class indices. For labels, pass labels=model.labels alone."
            )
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
    size = (count + len(DECLINED)) * len(names)
    counts = _tally(rows * len(names) + classes, row_weights, size).reshape(-1, len(names))
    amounts = nan_unless(valid & require(counts.sum() > 0, "Every weight is 0."), counts_as_floats(counts))
    confusion = amounts / amounts.sum()
    costs = cost_table(rule, len(names))
    if costs.ndim == 2:
        cost = (confusion * costs).sum()
    else:
        cost = _total_cost(costs, rows.reshape(shape), classes.reshape(shape), row_weights) / amounts.sum()
    result = performance(
        confusion, safe_divide(amounts, amounts.sum(axis=0, keepdims=True)), cost, rule, names
    )
    return dataclasses.replace(result, counts=counts)


def _tally(
    cells: Int[AnyArray, " rows"], weights: Float[AnyArray, " rows"] | None, size: int
) -> Shaped[AnyArray, " cells"]:
    """Sums the weights, or counts the rows, in each cell of the flat confusion matrix."""
    if is_concrete(cells, weights):
        return np.bincount(cells, weights, size)
    if weights is None:
        return jnp.zeros(size, int).at[cells].add(1)
    num_sums = max(1, min(PARTIAL_SUMS, len(cells) // size))
    sums = jnp.zeros((num_sums, size), jax.dtypes.canonicalize_dtype(weights.dtype))
    return sums.at[jnp.arange(len(cells)) % num_sums, cells].add(weights).sum(axis=0)


def _total_cost(
    costs: Float[AnyArray, "... outcomes classes"],
    rows: Int[AnyArray, " *shape"],
    classes: Int[AnyArray, " *shape"],
    weights: Float[AnyArray, " flat"] | None,
) -> Float[AnyArray, ""]:
    """Sums the costs of the actions taken, where each row has its own cost table."""
    check_row_axes(costs.shape, 2, rows.shape, "The rule's cost")
    xp = namespace(costs, rows, classes, weights)
    flat = costs.reshape((1,) * (rows.ndim + 2 - costs.ndim) + costs.shape[:-2] + (-1,))
    paid = xp.take_along_axis(flat, (rows * costs.shape[-1] + classes)[..., None], axis=-1).ravel()
    return paid.sum() if weights is None else xp.where(weights == 0, 0, paid * weights).sum()
