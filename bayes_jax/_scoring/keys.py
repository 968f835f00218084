"""Random keys for rows, which do not depend on how the rows are split into batches, shards or chunks."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from bayes_jax._core.arrays import AnyArray, with_rank
from bayes_jax._core.checks import key_data
from bayes_jax._core.pytree import per_row, pytree, static
from bayes_jax._inputs.sharding import RowLayout

# A row's key is folded with a stream number, so that each use of it gets independent draws.
COIN_STREAM = 2**16
"""The stream of a randomized rule's coin. It is large, to stay clear of the keys that `split` makes."""
FIRST_BLOCK_STREAM = COIN_STREAM + 1
"""The stream of block 1 of a model. Each later block takes the next one."""


@pytree
class RowKeys:
    """One key for the batch, or one for each row."""

    data: UInt32[Array, "... words"] = per_row(1)
    first: UInt32[AnyArray, " 2"]
    """The low and high words of the first row's index in the whole batch or stream."""
    implementation: Any = static()
    strides: tuple[tuple[int, int], ...] | None = static(default=None)
    """Inside a shard, each pair is a row axis's length there and its stride in the whole batch."""

    def for_rows(self, index: Int[Array, "*rows"]) -> Array:
        """Returns a key for each row. `index` counts rows from `first`, or within the shard.

        A single key is folded with the row's index. A row's own key is folded with 0, so that it gives what
        it would under `vmap`.
        """
        data = self.data
        counters = jnp.zeros_like(index, jnp.uint32)
        if data.ndim == 1:
            low, high = self.first[0], self.first[1]
            counters = low + self._batch_offset(index.astype(jnp.uint32))
            data = jnp.where(
                (counters < low)[..., None],  # The low word has overflowed.
                with_rank(self._key_for_high_word(high + 1), index.ndim + 1),
                with_rank(self._key_for_high_word(high), index.ndim + 1),
            )
        keys = jax.random.wrap_key_data(
            jnp.broadcast_to(data, index.shape + data.shape[-1:]), impl=self.implementation
        )
        return _elementwise(jax.random.fold_in, keys, counters)

    def _key_for_high_word(self, high: UInt32[AnyArray, ""]) -> UInt32[Array, " words"]:
        """`fold_in` takes 32 bits, so each 2³² rows after the first have a key of their own."""
        key = jax.random.wrap_key_data(self.data, impl=self.implementation)
        return jnp.where(
            high == 0,
            self.data,
            key_data(jax.random.fold_in(jax.random.fold_in(key, np.uint32(2**32 - 1)), ~high)),
        )

    def _batch_offset(self, index: UInt32[Array, "*rows"]) -> UInt32[Array, "*rows"]:
        """Turns an index within the shard into the number of rows after `first` in the whole batch."""
        if self.strides is None:
            return index
        offset = jnp.zeros_like(index)
        for length, stride in self.strides[::-1]:
            index, place = jnp.divmod(index, np.uint32(length))
            offset += place * np.uint32(stride % 2**32)
        return offset

    def after(self, count: int) -> "RowKeys":
        """Returns keys that count from so many rows later. `first` must be known."""
        low, high = map(int, self.first)
        return dataclasses.replace(self, first=_words(np.asarray((high << 32) + low + count)))

    def in_shard(self, layout: RowLayout) -> "RowKeys":
        """Returns keys that count from this shard's place in the batch."""
        lengths = [size // count for size, count in zip(layout.shape, layout.shards, strict=True)]
        strides = [math.prod(layout.shape[axis + 1 :]) for axis in range(len(lengths))]
        starts = np.tensordot(np.multiply(lengths, strides), np.indices(layout.shards), 1).astype(np.int64)
        low, high = jnp.asarray(_words(starts))[
            tuple(lax.axis_index(names) if names else 0 for names in layout.axes)
        ]
        carry = (self.first[0] + low < low).astype(jnp.uint32)
        first = self.first + jnp.stack([low, high + carry])
        return dataclasses.replace(self, first=first, strides=tuple(zip(lengths, strides, strict=True)))

    def coins(self, index: Int[Array, "*rows"], dtype: np.dtype) -> Float[Array, "*rows"]:
        """Draws one number for each row, uniform on [0, 1)."""
        keys = _in_stream(self.for_rows(index), COIN_STREAM)
        return _elementwise(lambda key: jax.random.uniform(key, dtype=dtype), keys)


def block_keys(keys: Array | None, index: int) -> Array | None:
    """Returns the rows' keys for block `index` of a model. Block 0 uses them as they are."""
    if keys is None or index == 0:
        return keys
    return _in_stream(keys, FIRST_BLOCK_STREAM + index - 1)


def _in_stream(keys: Array, stream: int) -> Array:
    return _elementwise(lambda key: jax.random.fold_in(key, stream), keys)


def _elementwise(function: Callable[..., Array], keys: Array, *arguments: Array) -> Array:
    """Maps a function of one key over all axes of `keys`, and of `arguments` of the same shape."""
    for _ in range(keys.ndim):
        function = jax.vmap(function)
    return function(keys, *arguments)


def as_row_keys(key: Any, reason: str, first_row: int = 0) -> RowKeys:
    if key is None:
        raise ValueError(f"{reason} needs a key: pass key=jax.random.key(0).")
    data = key_data(key)
    implementation = jax.random.key_impl(key)
    if str(implementation) in ("rbg", "unsafe_rbg"):
        # Under `vmap`, these draw from the first key alone, so a row's result would depend on its neighbors.
        data = _as_threefry(data)
        implementation = "threefry2x32"
    return RowKeys(data, _words(np.asarray(first_row)), implementation)


@jax.jit
def _as_threefry(data: UInt32[Array, "*keys 4"]) -> UInt32[Array, "*keys 2"]:
    keys = jax.random.wrap_key_data(data[..., :2], impl="threefry2x32")
    for word in (2, 3):
        keys = _elementwise(jax.random.fold_in, keys, data[..., word])
    return key_data(keys)


def _words(counts: Int[np.ndarray, "*shape"]) -> UInt32[np.ndarray, "*shape 2"]:
    """Splits 64-bit counts into their low and high words."""
    return np.stack([counts % 2**32, counts >> 32], axis=-1).astype(np.uint32)
