"""Rows' weights. Whole ones count as repeated rows, and others by the rows that they are worth.

Survey weights, importance weights and those of boosting have no natural scale, yet priors, smoothing and
tests of significance need a number of rows. That is Kish's `(Σ w)² / Σ w²`, taken in each class. One factor
scales all the weights, so that the classes keep their shares, and none counts for fewer rows than that.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._core.arrays import (
    AnyArray,
    as_float,
    float_dtype,
    is_concrete,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import host_value, require
from bayes_jax._inputs.arrays import ArrayInput, as_array
from bayes_jax._inputs.sharding import RowLayout, is_distributed, map_shards, row_layout

WHOLE_TOLERANCE = 1e-6
MIN_CLASS_ROWS = 4
"""A class that is worth fewer rows may have small weights by chance, and does not set the scale."""


def checked_weights(
    given: ArrayInput, shape: tuple[int, ...], *, stay: bool = False
) -> Float[AnyArray, " rows"]:
    """Weights come to the host, unless they are sharded, or lie on a device and are to `stay`."""
    weights = as_array(given, "weights")
    stay = is_distributed(weights) or (stay and isinstance(weights, jax.Array))
    weights = weights.astype(float_dtype(weights)) if stay else widen(weights)
    if weights.shape != shape:
        raise ValueError(f"weights must have the shape of y, {shape}; got {weights.shape}.")
    weights = weights.reshape(-1)
    allowed = (weights >= 0) & (weights < np.inf)
    require(
        allowed,
        lambda row: (
            f"The weight of row {row} is {host_value(weights)[row]}; it must be finite and 0 or more."
        ),
    )
    return nan_unless(allowed, weights)


class WeightSums(NamedTuple):
    """Sums that merge, so that a fit in chunks scales its weights as the whole fit does."""

    totals: Float[AnyArray, " classes"]
    typical: Float[AnyArray, " classes"]
    """`Σ w² / Σ w`, the weight that is worth one row. The squares themselves could underflow."""
    fractions: Float[AnyArray, " classes"]
    """The number of weights that are not whole."""

    def plus(self, other: "WeightSums") -> "WeightSums":
        totals = self.totals + other.totals
        typical = sum(part.typical * safe_divide(part.totals, totals) for part in (self, other))
        return WeightSums(totals, typical, self.fractions + other.fractions)  # type: ignore[arg-type]

    def decayed(self, decay: Any) -> "WeightSums":
        """The same rows are then worth `decay` times as many."""
        return self._replace(totals=self.totals * decay)

    def factor(self) -> Float[AnyArray, ""]:
        """What turns the weights into numbers of rows."""
        xp = namespace(self)
        rows = safe_divide(self.totals, self.typical)
        overall = safe_divide(self.totals.sum(), rows.sum())
        least = xp.where(rows >= MIN_CLASS_ROWS, self.typical, overall).min(initial=np.inf)
        return 1 / xp.where(self.fractions.any() & (least > 0), least, 1)


def weight_sums(weights: Float[AnyArray, " rows"], classes: Int[AnyArray, " rows"], count: int) -> WeightSums:
    """Rows of the classes from `count` on are left out."""
    if isinstance(weights, np.ndarray) and is_concrete(classes):
        indices = host_value(classes)
        return _sums(
            weights, weights.max(initial=0), lambda terms: np.bincount(indices, terms, count)[:count] + 0.0
        )
    layout = row_layout(weights[:, None]) or row_layout(classes[:, None])
    return _sums_of_shards(weights, classes, count, layout)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sums_of_shards(
    weights: Float[Array, " rows"], classes: Int[Array, " rows"], count: int, shards: RowLayout | None
) -> WeightSums:
    axes = shards.mesh_axes if shards else ()

    def on_shard(rows: tuple[Array, Array], _: None) -> WeightSums:
        weights, classes = rows
        largest = lax.pmax(lax.stop_gradient(weights).max(initial=0), axes)
        return _sums(
            weights, largest, lambda terms: lax.psum(jax.ops.segment_sum(terms, classes, count), axes)
        )

    return map_shards(on_shard, shards, (weights, classes), None, reduces=True)


def _sums(
    weights: Float[AnyArray, " rows"], largest: Float[AnyArray, ""], by_class: Callable[[Any], Any]
) -> WeightSums:
    totals = by_class(weights)
    squares = by_class(weights * safe_divide(weights, largest))
    fractions = by_class(as_float(_are_fractions(weights), weights))
    return WeightSums(totals, safe_divide(squares, totals) * largest, fractions)


def _are_fractions(weights: Float[AnyArray, " rows"]) -> Bool[AnyArray, " rows"]:
    """Counts that were worked out from shares are whole only up to rounding."""
    xp = namespace(weights)
    return abs(weights - xp.round(weights)) > xp.minimum(WHOLE_TOLERANCE * weights, 0.01)


def as_row_counts(
    weights: Float[AnyArray, " rows"], classes: Int[AnyArray, " rows"] | None = None, count: int = 1
) -> Float[AnyArray, " rows"]:
    """Scales weights that are not whole, so that they count as their effective number of rows."""
    if isinstance(weights, np.ndarray) and not _are_fractions(weights).any():
        return weights
    if classes is None:
        classes = namespace(weights).zeros_like(weights, np.int32)
    return weights * weight_sums(weights, classes, count).factor()


def checked_decay(decay: ArrayInput) -> Float[AnyArray, ""]:
    factor = widen(as_array(decay, "decay"))
    message = "decay must be one number from 0 to 1."
    if factor.ndim:
        raise ValueError(message)
    return nan_unless(require((factor >= 0) & (factor <= 1), message), factor)
