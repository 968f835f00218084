"""Random keys for rows, which do not depend on how the rows are tiled."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.checks import key_data
from bayes_jax._core.pytree import per_row, pytree, static
from bayes_jax._scoring.sharding import RowLayout

COIN_STREAM = 2**16
"""Keeps a rule's coin apart from the draws that score the same row."""


@pytree
class RowKeys:
    """One key for the batch, or one for each row."""

    data: UInt32[Array, "... words"] = per_row(1)
    first: UInt32[AnyArray, " 2"]
    """The low and high words of the first row's index in the whole batch or stream."""
    implementation: Any = static()
    strides: tuple[tuple[int, int], ...] | None = static(default=None)
    """Within a shard: each row axis's length, and its stride in the whole batch."""

    def for_tile(self, index: Int[Array, "blocks lanes"]) -> Array:
        """A row's own key is folded with 0, so that it gives what it would under `vmap`."""
        data, counters = self.data, jnp.zeros_like(index, jnp.uint32)
        if data.ndim == 1:
            counters = self.first[0] + self._distance(index.astype(jnp.uint32))
            wrapped = (counters < self.first[0])[..., None]
            data = jnp.where(wrapped, self._era(self.first[1] + 1), self._era(self.first[1]))
        keys = jax.random.wrap_key_data(
            jnp.broadcast_to(data, index.shape + data.shape[-1:]), impl=self.implementation
        )
        return jax.vmap(jax.vmap(jax.random.fold_in))(keys, counters)

    def _era(self, high: UInt32[Array, ""]) -> UInt32[Array, " words"]:
        """Each 2³² rows after the first have a key of their own."""
        key = jax.random.wrap_key_data(self.data, impl=self.implementation)
        return jnp.where(
            high == 0,
            self.data,
            key_data(jax.random.fold_in(jax.random.fold_in(key, np.uint32(2**32 - 1)), ~high)),
        )

    def _distance(self, index: UInt32[Array, "blocks lanes"]) -> UInt32[Array, "blocks lanes"]:
        if self.strides is None:
            return index
        distance = jnp.zeros_like(index)
        for length, stride in self.strides[::-1]:
            index, place = jnp.divmod(index, np.uint32(length))
            distance += place * np.uint32(stride % 2**32)
        return distance

    def in_shard(self, layout: RowLayout) -> "RowKeys":
        """Counting from this shard's place in the batch."""
        lengths = [size // count for size, count in zip(layout.shape, layout.shards, strict=True)]
        strides = [math.prod(layout.shape[axis + 1 :]) for axis in range(len(lengths))]
        starts = np.tensordot(np.multiply(lengths, strides), np.indices(layout.shards), 1).astype(np.int64)
        low, high = jnp.asarray(_words(starts))[
            tuple(lax.axis_index(names) if names else 0 for names in layout.axes)
        ]
        first = self.first + jnp.stack([low, high + (self.first[0] + low < low)])
        return dataclasses.replace(self, first=first, strides=tuple(zip(lengths, strides, strict=True)))

    def coins(self, index: Int[Array, "blocks lanes"], dtype: np.dtype) -> Float[Array, "blocks lanes"]:
        """Uniform on [0, 1)."""
        toss = jax.vmap(
            jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, COIN_STREAM), dtype=dtype))
        )
        return toss(self.for_tile(index))


def as_row_keys(key: Any, reason: str, first_row: int = 0) -> RowKeys:
    if key is None:
        raise ValueError(f"{reason} needs a key: pass key=jax.random.key(0).")
    return RowKeys(key_data(key), _words(np.asarray(first_row)), jax.random.key_impl(key))


def _words(counts: Int[np.ndarray, "*shape"]) -> UInt32[np.ndarray, "*shape 2"]:
    return np.stack([counts % 2**32, counts >> 32], axis=-1).astype(np.uint32)
