"""The record of how a rule performs."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from bayes_jax._core.arrays import AnyArray, is_concrete, safe_divide
from bayes_jax._core.pytree import lazy_pytree, static_names
from bayes_jax._core.sums import sum_of_others
from bayes_jax._evaluation.confusion import DECLINED, Confusion, Entries
from bayes_jax._evaluation.totals import Totals
from bayes_jax._rules.base import Rule
from bayes_jax._rules.naming import action_names

OVERALL = ("error_rate", "reject_rate", "outlier_rate", "invalid_rate", "expected_cost")
BY_CLASS = ("recall", "precision", "specificity", "false_alarm", "f_score")
MATRICES = ("confusion", "rates", "counts")
MAX_LEAF_CELLS = 2**22
MAX_PRINTED_CLASSES = 32
LISTED = 10
"""With more classes than that, this many of the worst are printed, and this many confusions."""


@lazy_pytree
class Performance:
    """What `evaluate` and `expected_performance` return. See `evaluate`."""

    confusion: Float[AnyArray, "outcomes classes"]
    rates: Float[AnyArray, "outcomes classes"]
    error_rate: Float[AnyArray, ""]
    reject_rate: Float[AnyArray, ""]
    outlier_rate: Float[AnyArray, ""]
    invalid_rate: Float[AnyArray, ""]
    expected_cost: Float[AnyArray, ""]
    recall: Float[AnyArray, " classes"]
    precision: Float[AnyArray, " classes"]
    specificity: Float[AnyArray, " classes"]
    false_alarm: Float[AnyArray, " classes"]
    f_score: Float[AnyArray, " classes"]
    labels: tuple[Hashable, ...] = static_names()
    action_labels: tuple[Hashable, ...] = static_names()
    counts: Shaped[AnyArray, "outcomes classes"] | None = None
    stderr: Any = None
    converged: Any = None

    def built_leaves(self) -> dict[str, Any]:
        """As leaves, the matrices can be added and averaged. Only huge ones stay unbuilt."""
        is_huge = len(self.labels) * len(self.action_labels) > MAX_LEAF_CELLS
        return {} if is_huge else {name: getattr(self, name) for name in MATRICES}

    def __repr__(self) -> str:
        if not is_concrete(self.error_rate, self.expected_cost) or np.ndim(self.error_rate) != 0:
            return f"Performance(error_rate={self.error_rate!r}, ...)"
        has_many = max(len(self.labels), len(self.action_labels)) > MAX_PRINTED_CLASSES
        lines = [] if has_many else _every_class(self)
        for name in OVERALL:
            error = 0 if self.stderr is None else float(getattr(self.stderr, name))
            lines.append([name, np.asarray(getattr(self, name))[()], *([f"± {error:.1g}"] if error else [])])
        parts = [_worst_classes(self), _frequent_confusions(self), lines] if has_many else [lines]
        return "\n\n".join(aligned(part) for part in parts if part)


def _matrix_field(name: str) -> property:
    """If a record was given a `Confusion` as its `confusion`, each matrix is built from that on first use."""

    def read(record: Performance) -> Any:
        given = vars(record)
        if not isinstance(given["confusion"], Confusion):
            return given[name]
        kept = given.setdefault("_built", {})
        matrix = kept[name] if name in kept else given["confusion"].matrix(name)
        if is_concrete(matrix):
            kept[name] = matrix
        return matrix

    return property(read, lambda record, value: vars(record).update({name: value}))


for _name in MATRICES:
    setattr(Performance, _name, _matrix_field(_name))


def cells_of(
    result: Performance,
) -> tuple[Int[AnyArray, "..."], Int[AnyArray, "..."], Shaped[AnyArray, "..."]]:
    """The outcome, class and count of each cell that is not 0, in order. Without counts, its share."""
    if isinstance(given := vars(result)["confusion"], Entries):
        return given.cells()
    values = np.asarray(result.confusion if result.counts is None else result.counts)
    outcomes, classes = np.nonzero(values)
    return outcomes, classes, values[outcomes, classes]


def _every_class(result: Performance) -> list[list[Any]]:
    title, table = ("share of rows", result.confusion) if result.counts is None else ("rows", result.counts)
    matrix = np.asarray(table)
    names = (*result.action_labels, *DECLINED)
    printed = [row for row in range(len(matrix)) if row < len(result.action_labels) or matrix[row].any()]
    lines: list[list[Any]] = [[f"{title}: action \\ true class", *result.labels]]
    lines += [[names[row], *matrix[row]] for row in printed]
    return [*lines, [], *([name, *np.asarray(getattr(result, name))] for name in BY_CLASS), []]


def _worst_classes(result: Performance) -> list[list[Any]]:
    """A class with no rows has a recall of 0 that says nothing, so it is left out."""
    present = np.unique(cells_of(result)[1])
    columns = [np.asarray(getattr(result, name)) for name in BY_CLASS]
    worst = present[np.lexsort((columns[-1][present], columns[0][present]))[:LISTED]]
    title = f"the {len(worst)} of {len(result.labels):,} classes with the lowest recall"
    return [[title, *BY_CLASS], *([result.labels[c], *(column[c] for column in columns)] for c in worst)]


def _frequent_confusions(result: Performance) -> list[list[Any]]:
    outcomes, classes, values = cells_of(result)
    are_classes = result.action_labels == result.labels
    listed = np.flatnonzero(
        (outcomes < len(result.action_labels)) & ((outcomes != classes) | (not are_classes))
    )
    listed = listed[np.argsort(-values[listed], kind="stable")[:LISTED]]
    title = f"the most frequent {'confusions' if are_classes else 'actions'}: true class"
    lines = [[result.labels[classes[k]], result.action_labels[outcomes[k]], values[k]] for k in listed]
    amount = "rows" if result.converged is None else "share of rows"
    return [[title, "action", amount], *lines] if lines else []


def aligned(lines: Sequence[Sequence[Any]]) -> str:
    """Formats a table, with the first column aligned left and the others right."""
    cells = [
        [f"{cell:.4g}" if isinstance(cell, np.floating) else str(cell) for cell in line] for line in lines
    ]
    widths = [max(len(line[j]) for line in cells if j < len(line)) for j in range(max(map(len, cells)))]
    return "\n".join(
        "  ".join((cell.rjust if j else cell.ljust)(widths[j]) for j, cell in enumerate(line)).rstrip()
        for line in cells
    )


def performance(
    matrices: tuple[Any, Any, Any],
    shares: Totals,
    recall: Float[AnyArray, " classes"],
    expected_cost: Float[AnyArray, ""],
    rule: Rule,
    labels: tuple[Hashable, ...],
) -> Performance:
    """Derives the other metrics from the totals, which are shares of all rows.

    The `matrices` are the confusion, rates and counts; or a `Confusion` and two Nones.
    """
    confusion, rates, counts = matrices
    hits, false_hits = shares.hits, shares.false_hits
    false_alarm = safe_divide(false_hits, sum_of_others(shares.classes))
    return Performance(
        confusion,
        rates,
        shares.errors,
        shares.declined[0],
        shares.declined[1],
        shares.declined[2],
        expected_cost=expected_cost,
        recall=recall,
        precision=safe_divide(hits, hits + false_hits),
        specificity=1 - false_alarm,
        false_alarm=false_alarm,
        f_score=safe_divide(2 * hits, hits + false_hits + shares.classes),
        labels=labels,
        counts=counts,
        action_labels=tuple(action_names(labels, rule)),
    )
