"""Sets of classes that hold the true one at a promised rate, by split conformal prediction."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from bayes_jax._collections.labeled import beside_scores
from bayes_jax._core.arrays import is_concrete, narrow, with_rank
from bayes_jax._core.pytree import pytree, static_names
from bayes_jax._inputs.arrays import ArrayInput, as_operand, as_rate
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import Names
from bayes_jax._inputs.scores import check_not_probabilities
from bayes_jax._rules.remainders import without_common_part
from bayes_jax._sources.weights import as_row_counts
from bayes_jax._validation.scores import scored_rows

ROUNDING_ULPS = 16
"""The thresholds are lowered by so many roundings, so that a row which ties with one stays covered."""


@pytree
class PredictionSets:
    """What `fit_prediction_sets` returns. Call it on scores `(..., C)` for a mask of each row's classes."""

    log_thresholds: Float[Array, " classes"]
    labels: Names = static_names()

    def __call__(self, log_posterior: ArrayInput) -> Bool[Array, "... classes"]:
        scores = by_name(beside_scores(log_posterior)[0], "log_posterior", self.labels)
        if scores.shape[-1:] != (len(self.labels),):
            raise ValueError(f"log_posterior must have shape (..., {len(self.labels)}); got {scores.shape}.")
        check_not_probabilities(scores, "log_posterior")
        return _members(self.log_thresholds, as_operand(without_common_part(scores), "log_posterior"))


@jax.jit
def _members(thresholds: Float[Array, " classes"], scores: Array) -> Bool[Array, "... classes"]:
    logs = jax.nn.log_softmax(scores.astype(thresholds.dtype))
    # A bad row rules no class out.
    return ~(logs < with_rank(thresholds, logs.ndim))


def fit_prediction_sets(
    log_posterior: ArrayInput,
    y: ArrayInput,
    *,
    coverage: float = 0.95,
    by_class: bool = False,
    weights: ArrayInput | None = None,
    labels: Iterable[Any] | None = None,
) -> PredictionSets:
    """Learns from held-out rows which classes to keep, so that the true one is among them.

    On average over such rows, a new one is covered at least as often as promised, whatever the classifier.
    With fewer than `coverage / (1 - coverage)` rows, every class is kept. A row's set may be empty. A bad
    row's is full.

    Args:
        coverage: the share of rows whose set holds their class.
        by_class: makes that hold within each class, and so under any priors. Each then needs that many rows.
        weights: as in `fit_gaussian`. The promise is exact only for whole ones.

    The other arguments are those of `evaluate_posterior`. The rows must have played no part in training. It
    cannot be traced.

    Returns:
        A pytree to call on new scores, also under `jit`. It keeps the classes whose log-posterior reaches
        their `.log_thresholds`.

    >>> held_out = np.log([[0.9, 0.08, 0.02]] * 8 + [[0.7, 0.2, 0.1]])
    >>> sets = bj.fit_prediction_sets(held_out, [0] * 8 + [1], coverage=0.9)
    >>> sets(np.log([0.6, 0.3, 0.1])).tolist()
    [True, True, False]
    """
    if not is_concrete(log_posterior, y, coverage, weights):
        raise ValueError("fit_prediction_sets cannot be traced. Its result can be called under jit.")
    missed = 1 - float(as_rate(coverage, "coverage"))
    rows = scored_rows(log_posterior, y, weights, labels)
    classes, count = np.asarray(rows.classes), len(rows.labels)
    amounts = np.asarray(as_row_counts(rows.weights, classes, count))
    of_truth = np.asarray(rows.log_posterior())[np.arange(len(classes)), classes]
    groups = classes if by_class else np.zeros_like(classes)
    order = np.lexsort((of_truth, groups)) if by_class else np.argsort(of_truth)
    ends = np.bincount(groups, minlength=count if by_class else 1).cumsum()
    found = np.array(
        [_threshold(of_truth[part], amounts[part], missed) for part in np.split(order, ends[:-1])]
    )
    found -= ROUNDING_ULPS * np.finfo(rows.dtype).eps * (1 - found)
    return PredictionSets(narrow(np.broadcast_to(found, count), rows.dtype), rows.labels)


def _threshold(
    ordered: Float[np.ndarray, " rows"], amounts: Float[np.ndarray, " rows"], missed: float
) -> float:
    """The `⌊(n + 1) missed⌋`-th smallest of `n` rows, or minus infinity if there is none."""
    rank = np.floor((amounts.sum() + 1) * missed * (1 + 1e-12))
    return ordered[min(amounts.cumsum().searchsorted(rank), len(ordered) - 1)] if rank else -np.inf
