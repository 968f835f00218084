"""The record of how a rule performs, from its confusion matrix."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Shaped

from bayes_jax._core.arrays import AnyArray, is_concrete, namespace, safe_divide, widen, with_rank
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree, static_names
from bayes_jax._rules.base import Rule
from bayes_jax._rules.losses import loss_or_zero_one
from bayes_jax._rules.naming import action_names

DECLINED = ("reject", "outlier", "invalid")
"""The last rows of a confusion matrix."""
OVERALL = ("error_rate", "reject_rate", "outlier_rate", "invalid_rate", "expected_cost")
BY_CLASS = ("recall", "precision", "specificity", "false_alarm", "f_score")


@pytree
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

    def __repr__(self) -> str:
        if not is_concrete(self) or np.ndim(self.confusion) != 2:
            return f"Performance(confusion={self.confusion!r}, ...)"
        title, table = ("share of rows", self.confusion) if self.counts is None else ("rows", self.counts)
        matrix = np.asarray(table)
        printed_rows = [
            row for row in range(len(matrix)) if row < len(self.action_labels) or matrix[row].any()
        ]
        names = (*self.action_labels, *DECLINED)
        lines: list[list[Any]] = [[f"{title}: action \\ true class", *self.labels]]
        lines += [[names[row], *matrix[row]] for row in printed_rows]
        lines += [[], *([name, *np.asarray(getattr(self, name))] for name in BY_CLASS), []]
        for name in OVERALL:
            error = 0 if self.stderr is None else float(getattr(self.stderr, name))
            lines.append([name, np.asarray(getattr(self, name))[()], *([f"± {error:.1g}"] if error else [])])
        return aligned(lines)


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


def cost_table(rule: Rule, num_classes: int) -> Float[AnyArray, "... outcomes classes"]:
    """Returns the loss with rows for `DECLINED`, which cost `reject_cost` or else the class's worst loss."""
    loss, cost = rule.exact_costs()
    loss = widen(loss_or_zero_one(None, num_classes)) if loss is None else loss
    declined = loss.max(axis=-2)
    if cost is not None:
        rank = max(cost.ndim, declined.ndim)
        cost, declined = with_rank(cost, rank), with_rank(declined, rank)
        declined = namespace(cost, declined).where(cost < np.inf, cost, declined)
    xp = namespace(loss, declined)
    leading = declined.shape[:-1]
    parts = (loss, loss.shape[-2]), (declined[..., None, :], len(DECLINED))
    return xp.concatenate(
        [xp.broadcast_to(part, (*leading, rows, num_classes)) for part, rows in parts], axis=-2
    )


def performance(
    confusion: Float[AnyArray, "outcomes classes"],
    rates: Float[AnyArray, "outcomes classes"],
    expected_cost: Float[AnyArray, ""],
    rule: Rule,
    labels: tuple[Hashable, ...],
) -> Performance:
    """Derives every metric from `confusion`, the joint distribution of outcome and class."""
    xp = namespace(confusion, jax.tree.map(widen, rule))
    count = len(labels)
    actions = len(confusion) - len(DECLINED)
    diagonal = is_correct = xp.eye(count, dtype=bool)
    if rule.loss is not None and (actions != count or rule.action_labels):
        loss = xp.nan_to_num(rule.exact_costs()[0]).reshape(-1, actions, count).sum(axis=0)
        # The actions are not the classes, so a class's cheapest actions count as correct.
        is_correct = loss == loss.min(axis=0, keepdims=True)
    correct = is_correct.astype(confusion.dtype)
    chosen = matmul(correct.T, confusion[:actions])
    hits, false_hits = (xp.where(mask, chosen, 0).sum(axis=1) for mask in (diagonal, ~diagonal))
    class_shares = confusion.sum(axis=0)
    false_alarm = safe_divide(false_hits, xp.where(diagonal, 0, class_shares[None]).sum(axis=1))
    error_rate = xp.where(is_correct, 0 * class_shares[None], confusion[:actions]).sum()
    return Performance(
        confusion,
        rates,
        error_rate,
        confusion[-3].sum(),
        confusion[-2].sum(),
        confusion[-1].sum(),
        expected_cost=expected_cost,
        recall=(rates[:actions] * correct).sum(axis=0),
        precision=safe_divide(hits, hits + false_hits),
        specificity=1 - false_alarm,
        false_alarm=false_alarm,
        f_score=safe_divide(2 * hits, hits + false_hits + class_shares),
        labels=labels,
        action_labels=tuple(action_names(labels, rule)),
    )


def counts_as_floats(counts: Shaped[AnyArray, "*shape"]) -> Float[AnyArray, "*shape"]:
    """Converts whole counts to the default float of their library. Weighted counts keep their dtype."""
    return counts if counts.dtype.kind == "f" else counts.astype(float)


def confusion_rows(actions: Any, num_actions: int) -> Any:
    """Maps actions to rows of the confusion matrix, where the negative codes come last."""
    return namespace(actions).where(actions < 0, num_actions - 1 - actions, actions)
