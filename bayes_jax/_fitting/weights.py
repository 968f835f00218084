"""Rows' weights. Whole ones count as repeated rows, and others by the rows that they are worth.

Survey weights, importance weights and those of boosting have no natural scale, yet priors, smoothing and
tests of significance need a number of rows. That is Kish's `(Σ w)² / Σ w²`. It is taken in each class, so
that weights which only balance the classes lose no rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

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
from bayes_jax._scoring.sharding import RowLayout, is_distributed, map_shards, row_layout


def checked_weights(given: ArrayInput, shape: tuple[int, ...]) -> Float[AnyArray, " rows"]:
    weights = as_array(given, "weights")
    weights = weights.astype(float_dtype(weights)) if is_distributed(weights) else widen(weights)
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
    """They add up across chunks, so a fit in chunks scales its weights as the whole fit does."""

    totals: Float[AnyArray, " classes"]
    squares: Float[AnyArray, " classes"]
    fractions: Float[AnyArray, " classes"]
    """It is 0 where all weights are whole."""

    def plus(self, other: "WeightSums") -> "WeightSums":
        return WeightSums(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    def factor(self) -> Float[AnyArray, ""]:
        """What turns the weights into numbers of rows."""
        rows = (self.totals * safe_divide(self.totals, self.squares)).sum()
        return namespace(self).where(self.fractions.any(), safe_divide(rows, self.totals.sum()), 1)


def weight_sums(weights: Float[AnyArray, " rows"], classes: Int[AnyArray, " rows"], count: int) -> WeightSums:
    """Rows of the classes from `count` on are left out."""
    if isinstance(weights, np.ndarray) and is_concrete(classes):
        classes = host_value(classes)
        terms = weights, weights * weights, weights - np.floor(weights)
        return WeightSums(*(np.bincount(classes, term, count)[:count].astype(float) for term in terms))
    layout = row_layout(weights[:, None]) or row_layout(classes[:, None])
    return _sums_of_shards(weights, classes, count, layout)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sums_of_shards(
    weights: jax.Array, classes: jax.Array, count: int, shards: RowLayout | None
) -> WeightSums:
    def on_shard(rows: tuple[jax.Array, jax.Array], _: None) -> WeightSums:
        weights, classes = rows
        terms = weights, weights * weights, as_float(weights > jnp.floor(weights), weights)
        sums = WeightSums(*(jax.ops.segment_sum(term, classes, count) for term in terms))
        return lax.psum(sums, shards.mesh_axes) if shards and shards.mesh_axes else sums

    return map_shards(on_shard, shards, (weights, classes), None, reduces=True)


def as_row_counts(
    weights: Float[AnyArray, " rows"], classes: Int[AnyArray, " rows"] | None = None, count: int = 1
) -> Float[AnyArray, " rows"]:
    """Scales weights that are not whole to sum to their effective number of rows."""
    if isinstance(weights, np.ndarray) and (weights == np.floor(weights)).all():
        return weights
    if classes is None:
        classes = namespace(weights).zeros_like(weights, np.int32)
    return weights * weight_sums(weights, classes, count).factor()
