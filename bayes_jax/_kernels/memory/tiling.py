"""Runs a function over rows a tile at a time, so that working memory does not grow with the rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree, Shaped

from bayes_jax._kernels.memory.devices import MIB
from bayes_jax._kernels.memory.footprint import bytes_per_row

MATMUL_ROWS = 3072
"""A matmul needs this many rows to repay the packing of its weights."""
ALIGNED_ROWS = 1024
"""Tiles start at multiples of this, where an accelerator's memory does."""
MAX_PADDED_ROWS = 2**16
"""This bounds the work wasted on a small batch, where tiles cannot be fitted to the batch."""
PROBE_ROWS = 1024
"""A function is traced on this many rows to find the memory that it needs."""
MAX_CPU_ROWS = 16_384
"""In jaxlib 0.10.2, a CPU gives wrong sums of a product whose transposed right factor has more rows."""

TileFunction: TypeAlias = Callable[[Any, Array], Any]
"""A function of a tile of rows and their indices in the batch. Every leaf, in or out, has the rows first."""


class WorkingSet(NamedTuple):
    """The bytes of intermediate values in one tile."""

    usual: int
    most: int
    """A tile may grow to this, so that wide rows still make an efficient matmul."""

    def rows(self, row_bytes: int, memory_budget: int | None) -> int:
        size = min(max(self.usual, MATMUL_ROWS * row_bytes), self.most)
        return max(1, min(size, memory_budget or size) // row_bytes)


WORKING_SETS = {
    "cpu": WorkingSet(8 * MIB, 16 * MIB),
    # A TPU pads a short last axis to 128, so narrow rows take far more than their size.
    "tpu": WorkingSet(32 * MIB, 256 * MIB),
    "default": WorkingSet(256 * MIB, 256 * MIB),
}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def map_rows(
    prepare: Callable[[Any], TileFunction], memory_budget: int | None, shared: Any, rows: PyTree[Array]
) -> PyTree[Array]:
    """Applies any JAX function of rows to all of them, in bounded memory, also under differentiation.

    `prepare(shared)` does the work that all rows share, and returns the function. It must close over no
    traced value.
    """
    return map_rows_on(None, prepare, memory_budget, shared, rows)


@map_rows.defjvp
def _map_rows_jvp(
    prepare: Callable[[Any], TileFunction], memory_budget: int | None, primals: Any, tangents: Any
) -> Any:
    return jax.jvp(
        functools.partial(map_rows_on, None, prepare, memory_budget, loop=_map_stacked), primals, tangents
    )


def map_rows_on(
    platform: str | None,
    prepare: Callable[[Any], TileFunction],
    memory_budget: int | None,
    shared: Any,
    rows: PyTree[Array],
    loop: Callable[..., PyTree[Array]] | None = None,
) -> PyTree[Array]:
    """`map_rows` with the tiles of one platform, or of each if that is None."""
    count = count_rows(rows)
    is_open = jax.export.is_symbolic_dim(count)
    # A batch that fits in one tile reuses the trace that measured it.
    function = jax.jit(prepare(shared), inline=True)
    if not is_open and count <= 1:
        return function(rows, jnp.arange(count))
    index = jnp.arange(PROBE_ROWS if is_open else min(count, PROBE_ROWS))
    probe = jax.tree.map(lambda leaf: _stand_in(leaf, len(index)), rows)
    row_bytes = bytes_per_row(function.trace(probe, index).jaxpr.jaxpr, len(index))
    sizes = {name: memory.rows(row_bytes, memory_budget) for name, memory in WORKING_SETS.items()}
    sizes["cpu"] = min(sizes["cpu"], MAX_CPU_ROWS)
    if not is_open and count <= min(sizes.values()):
        return function(rows, jnp.arange(count))
    loops = {
        name: functools.partial(loop or _map_evenly, function, most=size) for name, size in sizes.items()
    }
    if platform is not None:
        return loops.get(platform, loops["default"])(rows)
    return lax.platform_dependent(rows, **loops)


def _stand_in(leaf: Shaped[Array, "rows ..."], count: int) -> Shaped[Array, "count ..."]:
    return leaf if leaf.shape[0] == count else jnp.zeros_like(leaf, shape=(count, *leaf.shape[1:]))


def count_rows(rows: PyTree[Array]) -> Any:
    """An integer, or a symbol in an export."""
    return jax.tree.leaves(rows)[0].shape[0]


def even_part(count: int, most: int) -> int:
    """The size of the fewest equal parts that cover `count`."""
    return -(-count // -(-count // most))


def even_tile(count: Any, most: int, step: int | None = None) -> int:
    """The rows of a tile, in multiples of `step`, such that equal tiles cover `count` with little overlap."""
    if jax.export.is_symbolic_dim(count):
        count = min(most, MAX_PADDED_ROWS)
    most = min(most, count)
    step = step or (ALIGNED_ROWS if count > most >= ALIGNED_ROWS else 1)
    tiles = -(-count // (most // step * step))
    return -(-count // (tiles * step)) * step


def _map_evenly(function: TileFunction, rows: PyTree[Array], most: int) -> PyTree[Array]:
    return map_in_place(function, rows, even_tile(count_rows(rows), most))


def map_in_place(function: TileFunction, rows: PyTree[Array], size: int) -> PyTree[Array]:
    """The last tile steps back to end at the last row, so there is no padded copy and no second kernel."""
    count = count_rows(rows)
    if jax.export.is_symbolic_dim(count):
        return _map_padded(function, rows, size)
    if size == count:
        return function(rows, jnp.arange(count))

    @jax.jit  # It is traced once, for the output types and for the loop.
    def run_from(start: Int[Array, ""]) -> PyTree[Array]:
        tile = jax.tree.map(lambda leaf: _slice_rows(leaf, start, size), rows)
        return function(tile, start + jnp.arange(size))

    def step(outputs: PyTree[Array], start: Int[Array, ""]) -> tuple[PyTree[Array], None]:
        update = functools.partial(
            lax.dynamic_update_slice_in_dim, start_index=start, axis=0, allow_negative_indices=False
        )
        return jax.tree.map(update, outputs, run_from(start)), None

    starts = jnp.minimum(jnp.arange(0, count, size), count - size)
    empty = jax.tree.map(
        lambda leaf: jnp.zeros_like(leaf, shape=(count, *leaf.shape[1:])), jax.eval_shape(run_from, starts[0])
    )
    return lax.scan(step, empty, starts)[0]


def _slice_rows(
    rows: Shaped[Array, "rows ..."], start: Int[Array, ""], size: int
) -> Shaped[Array, "size ..."]:
    if rows.dtype != jnp.bfloat16:
        return lax.dynamic_slice_in_dim(rows, start, size, allow_negative_indices=False)
    # XLA's CPU backend would widen the whole array to slice it. The barrier keeps the cast in the loop.
    bits = lax.bitcast_convert_type(lax.optimization_barrier((rows, start))[0], jnp.uint16)
    return lax.bitcast_convert_type(_slice_rows(bits, start, size), jnp.bfloat16)


def _map_padded(function: TileFunction, rows: PyTree[Array], size: int) -> PyTree[Array]:
    """Serves an export that leaves the number of rows open, which may then be less than a tile."""
    count = count_rows(rows)

    def run_from(start: Int[Array, ""]) -> PyTree[Array]:
        index = start + jnp.arange(size)
        return function(jax.tree.map(lambda leaf: jnp.take(leaf, index, axis=0, mode="clip"), rows), index)

    outputs = lax.map(run_from, jnp.arange((count + size - 1) // size) * size)
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(lax.collapse(leaf, 0, 2), 0, count), outputs)


def _split_tiles(rows: PyTree[Array], size: int) -> tuple[PyTree[Array], PyTree[Array]]:
    """Whole tiles stacked on a new first axis, and the rows left over."""
    tiles = count_rows(rows) // size
    whole = jax.tree.map(lambda leaf: leaf[: tiles * size].reshape(tiles, size, *leaf.shape[1:]), rows)
    return whole, jax.tree.map(lambda leaf: leaf[tiles * size :], rows)


def _map_stacked(function: TileFunction, rows: PyTree[Array], most: int) -> PyTree[Array]:
    """Serves derivatives, where the transpose of a dynamic slice would touch all rows for each tile.

    The backward pass computes each tile again, so it keeps nothing of size rows × classes × features.
    """
    count = count_rows(rows)
    if count <= most:
        return function(rows, jnp.arange(count))
    whole, rest = _split_tiles(rows, most)

    def run(tile: tuple[PyTree[Array], Int[Array, ""]]) -> PyTree[Array]:
        return function(tile[0], tile[1] + jnp.arange(most))

    outputs = lax.map(jax.checkpoint(run, prevent_cse=False), (whole, jnp.arange(count_rows(whole)) * most))
    outputs = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), outputs)
    if count_rows(rest) == 0:
        return outputs
    last = function(rest, jnp.arange(count_rows(outputs), count))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, last)


def fold_rows(add: Callable[[Any, Any], Any], total: Any, rows: PyTree[Array], batch_rows: int) -> Any:
    """Folds `add(total, batch)` over the rows, which bounds memory and keeps float32 sums short."""
    whole, rest = _split_tiles(rows, batch_rows)
    # The total must vary across a `shard_map` as the rows do.
    zero = jax.tree.leaves(rows)[0][:0].sum(dtype=jnp.int32)
    total = jax.tree.map(lambda leaf: leaf + zero.astype(leaf.dtype), total)
    if count_rows(rest):
        total = add(total, rest)
    if count_rows(whole):
        step = jax.checkpoint(lambda total, batch: (add(total, batch), None), prevent_cse=False)
        total, _ = lax.scan(step, total, whole)
    return total
