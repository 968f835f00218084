"""A weighted sample of each class's rows, which merges across pieces and shards.

This is priority sampling (Duffield, Lund and Thorup, 2007). A row's priority is its weight over a uniform
draw, and the rows of highest priority are kept.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from bayes_jax._core.arrays import AnyArray, is_concrete, namespace
from bayes_jax._core.checks import host_value
from bayes_jax._core.layout import Layout
from bayes_jax._fitting.observed_rows import Batch, error_variances

PRIORITY_BITS = 30
"""So many bits of a float64 priority, after its sign, rank the rows."""
MIN_PLACES = 4096
"""A smaller sample is not trimmed, since each new size compiles the clustering again."""


class Sample(NamedTuple):
    """Each class's rows by falling priority. A priority of 0 marks an empty place."""

    priorities: Float[AnyArray, "classes size"]
    weights: Float[AnyArray, "classes size"]
    x: Float[AnyArray, "classes size d"]
    """The values, with NaN in a gap."""
    noise: Float[AnyArray, "classes size d"]
    """The variances of the errors."""

    def merge(self, other: "Sample", layout: Layout) -> "Sample":
        xp = namespace(self, other)
        both = Sample(*(xp.concatenate(pair, axis=1) for pair in zip(self, other, strict=True)))
        return both._first(self.x.shape[1])

    def merge_across(self, mesh_axes: tuple[str, ...], layout: Layout) -> "Sample":
        def side_by_side(local: Array) -> Array:
            spread = jnp.zeros((len(local), lax.axis_size(mesh_axes), *local.shape[1:]), local.dtype)
            return lax.collapse(lax.psum(spread.at[:, lax.axis_index(mesh_axes)].set(local), mesh_axes), 1, 3)

        return jax.tree.map(side_by_side, self)._first(self.x.shape[1])

    def _first(self, size: int) -> "Sample":
        xp = namespace(self)
        order = xp.argsort(-self.priorities, axis=1, stable=True)[:, :size]
        return Sample(*(part[xp.arange(len(order))[:, None], order] for part in self))

    def trimmed(self) -> "Sample":
        """Drops places that are known to be empty in every class, down to a power of two."""
        if not is_concrete(self):
            return self
        size = 1 << int(np.count_nonzero(host_value(self.priorities), axis=1).max()).bit_length()
        size = max(size, MIN_PLACES // len(self.x))
        return Sample(*(host_value(part)[:, :size] for part in self))

    def adjusted_weights(self) -> Float[AnyArray, "classes size"]:
        """Weights that sum to about the class's. The last row is spent on the threshold for the others."""
        xp = namespace(self)
        size = self.weights.shape[1]
        is_kept = (self.priorities > 0) & (np.arange(size) < size - 1)[None]
        return xp.where(is_kept, xp.maximum(self.weights, self.priorities[:, -1:]), 0)


def _ranked(
    owners: Int32[Array, " rows"], priorities: Float[Array, " rows"], classes: int
) -> tuple[Float[Array, " rows"], Int32[Array, " rows"]]:
    """The priorities, which may be rounded, and the order of the rows by class and by falling priority."""
    count = len(owners)
    row_bits, class_bits = count.bit_length(), classes.bit_length()
    if priorities.dtype != jnp.float64 or row_bits + class_bits > 64 - PRIORITY_BITS:
        return priorities, lax.sort((owners, -priorities, jnp.arange(count, dtype=jnp.int32)), num_keys=2)[2]
    # XLA sorts one array of words several times as fast as three arrays.
    leading = priorities.view(jnp.uint64) >> (63 - PRIORITY_BITS) & (2**PRIORITY_BITS - 1)
    words = (owners.astype(jnp.uint64) << PRIORITY_BITS | (2**PRIORITY_BITS - 1 - leading)) << row_bits
    order = lax.sort(words | jnp.arange(count, dtype=jnp.uint64), is_stable=False) & (2**row_bits - 1)
    return (leading << (63 - PRIORITY_BITS)).view(jnp.float64), order.astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class Sampler:
    classes: int
    size: int

    def __call__(self, batch: Batch, key: PRNGKeyArray) -> Sample:
        members = batch.members
        dtype = members.x.dtype
        count = len(members.x)

        def draw(index: Array) -> Array:
            bits = jax.random.bits(jax.random.fold_in(key, index), dtype=jnp.uint32)
            return (bits.astype(dtype) + 1) * 2.0**-32

        priorities = members.weights / jax.vmap(draw)(jnp.asarray(batch.rows.index))
        owners = jnp.where(priorities > 0, members.classes.astype(jnp.int32), self.classes)
        priorities, order = _ranked(owners, priorities, self.classes)
        counts = jnp.bincount(owners, length=self.classes).astype(jnp.int32)[:, None]
        places = jnp.arange(self.size, dtype=jnp.int32)[None]
        rows = order[jnp.minimum(jnp.cumsum(counts, 0, jnp.int32) - counts + places, count - 1)]
        return Sample(
            jnp.where(places < counts, priorities[rows], 0),
            members.weights[rows],
            jnp.where(members.visible[rows], members.x[rows], jnp.nan),
            error_variances(members)[rows],
        )
