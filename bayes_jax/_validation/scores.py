"""Reads any classifier's scores, with the true classes and the weights of their rows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_jax._collections.labeled import beside_scores
from bayes_jax._core.arrays import AnyArray, float_dtype, is_concrete, namespace, nan_unless, widen
from bayes_jax._core.checks import require
from bayes_jax._inputs.arrays import ArrayInput, as_array
from bayes_jax._inputs.labels import Labels, as_indices, encode_labels, indices_or_labels, read_labels
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import Names, as_labels, as_names
from bayes_jax._inputs.scores import check_not_probabilities
from bayes_jax._inputs.tables import column_names
from bayes_jax._sources.weights import checked_weights

MAX_SHORT_AXIS = 64


class ScoredRows(NamedTuple):
    """The arrays are NumPy float64 if all values are known, and otherwise JAX's."""

    logits: Float[AnyArray, "rows classes"]
    """The largest in each row is 0. A row of weight 0 is all 0, whatever it held."""
    classes: Int[AnyArray, " rows"] | None
    weights: Float[AnyArray, " rows"]
    """The weights are all NaN if a traced value is bad."""
    labels: Names
    dtype: np.dtype
    """The precision of the scores as they were given."""

    def log_posterior(self) -> Float[AnyArray, "rows classes"]:
        xp = namespace(self.logits)
        return self.logits - xp.log(xp.exp(self.logits).sum(axis=1, keepdims=True))


def scored_rows(
    log_posterior: ArrayInput, y: ArrayInput | None, weights: ArrayInput | None, labels: Iterable[Any] | None
) -> ScoredRows:
    """`y` holds class indices, or with `labels` those. Logits will do, and a row of weight 0 is not read."""
    log_posterior, y, weights = beside_scores(log_posterior, y, weights)
    names = None if labels is None else as_names(labels, None, "labels")
    given = (
        as_array(log_posterior, "log_posterior")
        if names is None
        else by_name(log_posterior, "log_posterior", names)
    )
    if given.ndim == 0 or given.size == 0:
        raise ValueError(f"log_posterior must have shape (..., classes), with rows; got {given.shape}.")
    shape = given.shape[:-1]
    count = given.shape[-1]
    names = as_labels(names, count)
    scores = widen(given).reshape(-1, count)
    # NumPy sums over a short last axis many times as fast if that is the slowest in memory.
    scores = (
        np.asfortranarray(scores) if isinstance(scores, np.ndarray) and count <= MAX_SHORT_AXIS else scores
    )
    amounts = np.ones(len(scores)) if weights is None else checked_weights(weights, shape)
    classes, known = (
        (None, np.True_) if y is None else _classes(y, shape, names, labels is not None, log_posterior)
    )
    check_not_probabilities(given, "log_posterior")
    xp = namespace(scores, amounts, classes)
    if xp is not np:
        scores, amounts = (xp.asarray(array, float_dtype(given)) for array in (scores, amounts))
    is_read = amounts != 0
    tops = scores.max(axis=1, keepdims=True)
    is_good = xp.isfinite(tops[:, 0])
    if xp is not np:  # XLA's maximum may drop a NaN.
        is_good &= ~xp.isnan(scores).any(axis=1)
    valid = require(
        is_good | ~is_read,
        lambda row: (
            f"Row {row} of log_posterior has NaN, or no finite score. Leave it out, or give it the weight 0."
        ),
    )
    valid &= require(amounts.sum() > 0, "Every weight is 0.") & (known | ~is_read).all()
    is_kept = (is_read & is_good)[:, None]
    scores = scores - tops if xp is np and is_kept.all() else below_best(xp.where(is_kept, scores, 0))
    return ScoredRows(scores, classes, nan_unless(valid, amounts), names, float_dtype(given))


def _classes(
    y: ArrayInput, shape: tuple[int, ...], names: Names, are_labels: bool, scores: Any
) -> tuple[Int[AnyArray, "..."], Bool[AnyArray, "..."]]:
    truth = read_labels(y).on_host()
    if truth.cells.shape != shape:
        raise ValueError(f"y must have the rows' shape, {shape}; got {truth.cells.shape}.")
    if are_labels:
        if not is_concrete(truth.cells):
            raise ValueError("A traced y must hold class indices, so leave labels out.")
        truth = Labels(encode_labels(truth, names)[0])
    elif not truth.are_numbers:
        raise ValueError("y must hold class indices. For labels, pass labels=model.labels.")
    else:
        truth = indices_or_labels(y, truth, column_names(scores))
    return as_indices(truth, len(names))


def below_best(scores: Float[AnyArray, "rows classes"]) -> Float[AnyArray, "rows classes"]:
    """Each row must have a finite score."""
    return scores - scores.max(axis=1, keepdims=True)
