"""Runs a kernel over rows a tile at a time, so that working memory does not grow with the rows."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree, Shaped

from bayes_jax._kernels.xla.plans import CPU, GPU, PLAIN, PLAIN_ON, TPU, Plan

MIN_TUNED_ROWS = 1024
"""Below this the plain plan is as fast, and compiles sooner."""
MATMUL_ROWS = 3072
"""Rows that a matmul needs to repay the packing of its weights."""
ALIGNED_ROWS = 1024
"""Tiles start at multiples of this, where an accelerator's memory does."""
MAX_PADDED_ROWS = 2**16
"""Bounds the work wasted on a small batch, where tiles cannot be fitted to the batch."""
MAX_ROUNDING = 1e-3
"""The error in a log-likelihood at which a tuned plan gives way to the plain one."""

_forced_plan = jax.make_user_context(default_value=None)


Kernel: TypeAlias = Callable[[Any, Array], Any]
"""A function of a tile and its rows' indices. Every input and output leaf starts with two row axes."""


@runtime_checkable
class Job(Protocol):
    """A hashable description of the work to do on each row."""

    def row_bytes(self, shared: Any, plan: Plan, /) -> int:
        """Working memory for each row of a tile."""

    def rounding(self, shared: Any, plan: Plan, /) -> Float[Array, ""] | None:
        """The error that a tuned plan's shortcuts would add to a log-likelihood; None if it takes none."""

    def kernel(self, shared: Any, plan: Plan, /) -> Kernel:
        """Does the work that all tiles share, once, and returns the function of a tile."""


@contextlib.contextmanager
def force_plan(plan: Plan) -> Iterator[None]:
    """Uses `plan` whatever the platform and the row count, so that a CPU can test every plan."""
    with _forced_plan(plan):
        yield


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def map_rows(job: Job, memory_budget: int | None, shared: Any, rows: PyTree[Array]) -> PyTree[Array]:
    """The job's outputs for all rows. Each leaf of `rows` and of the result has the rows on axis 0."""
    is_open = jax.export.is_symbolic_dim(_count(rows))
    if not is_open and _count(rows) > jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
        raise ValueError(
            "One device can index 2³¹ rows at most while x64 is off. Use stream, or shard the rows."
        )
    forced = _forced_plan.value
    if forced == PLAIN or (not is_open and _count(rows) < (1 if forced else MIN_TUNED_ROWS)):
        return _map_in_place(job, memory_budget, PLAIN, shared, rows)

    def tuned_if_accurate(plan: Plan, shared: Any, rows: PyTree[Array]) -> PyTree[Array]:
        tuned = functools.partial(_map_in_place, job, memory_budget, plan)
        rounding = job.rounding(shared, plan)
        if rounding is None:
            return tuned(shared, rows)
        exact = functools.partial(_map_in_place, job, memory_budget, PLAIN_ON.get(plan, PLAIN))
        return lax.cond(rounding < MAX_ROUNDING, tuned, exact, shared, rows)

    if forced:
        return tuned_if_accurate(forced, shared, rows)
    cpu, gpu, tpu = (functools.partial(tuned_if_accurate, plan) for plan in (CPU, GPU, TPU))
    return lax.platform_dependent(shared, rows, cpu=cpu, tpu=tpu, default=gpu)


@map_rows.defjvp
def _map_rows_jvp(job: Job, memory_budget: int | None, primals: Any, tangents: Any) -> Any:
    cpu, gpu, tpu = (
        functools.partial(_map_differentiably, job, memory_budget, PLAIN_ON[plan]) for plan in (CPU, GPU, TPU)
    )
    if _count(primals[1]) <= tile_rows(job.row_bytes(primals[0], PLAIN), PLAIN, memory_budget):
        return jax.jvp(cpu, primals, tangents)
    return jax.jvp(
        functools.partial(lax.platform_dependent, cpu=cpu, tpu=tpu, default=gpu), primals, tangents
    )


def tile_rows(row_bytes: int, plan: Plan, memory_budget: int | None) -> int:
    """The most rows that a tile may have."""
    working_set = min(max(plan.working_set, MATMUL_ROWS * row_bytes), plan.max_working_set)
    if memory_budget is not None:
        # Except on a GPU, a cache sets the best size, so a budget only lowers it.
        working_set = memory_budget if plan == GPU else min(working_set, memory_budget)
    return max(1, working_set // row_bytes)


def _count(rows: PyTree[Array]) -> Any:
    """An integer, or a symbol in an export."""
    return jax.tree.leaves(rows)[0].shape[0]


def _run_tile(
    kernel: Kernel,
    tile: PyTree[Array],
    start: Int[Array, ""] | int = 0,
    plan: Plan = PLAIN,
    lanes: int | None = None,
) -> PyTree[Array]:
    count = _count(tile)
    shape = (1, count) if lanes is None else (count // lanes, lanes)
    index = start + jnp.arange(count).reshape(shape)
    outputs = kernel(jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), tile), index)
    return jax.tree.map(lambda leaf: plan.fence_in_order(leaf).reshape(count, *leaf.shape[2:]), outputs)


def _slice_rows(
    rows: Shaped[Array, "rows ..."], start: Int[Array, ""], size: int
) -> Shaped[Array, "size ..."]:
    if rows.dtype != jnp.bfloat16:
        return lax.dynamic_slice_in_dim(rows, start, size, allow_negative_indices=False)
    # XLA's CPU backend would widen the whole array to slice it. The barrier keeps the cast in the loop.
    bits = lax.bitcast_convert_type(lax.optimization_barrier((rows, start))[0], jnp.uint16)
    return lax.bitcast_convert_type(_slice_rows(bits, start, size), jnp.bfloat16)


def _even_tiles(count: int, most: int, lanes: int | None) -> tuple[int, int | None]:
    """The rows of a tile and of a block, such that equal tiles cover `count` rows with little overlap."""
    most = min(most, count)
    step = ALIGNED_ROWS if count > most >= ALIGNED_ROWS else 1
    if lanes is not None:
        # Threads split a tile by blocks, and XLA does not vectorize a loop that they split unevenly.
        lanes = min(lanes, max(1, most // 2))
        step = lanes * next(blocks for blocks in (24, 8, 4, 2, 1) if blocks * lanes <= most)
    tiles = -(-count // (most // step * step))
    return -(-count // (tiles * step)) * step, lanes


def _map_in_place(
    job: Job, memory_budget: int | None, plan: Plan, shared: Any, rows: PyTree[Array]
) -> PyTree[Array]:
    """The last tile steps back to end at the last row, so there is no padded copy and no second kernel."""
    count, kernel = _count(rows), job.kernel(shared, plan)
    if count == 0:
        return _run_tile(kernel, rows)
    most = tile_rows(job.row_bytes(shared, plan), plan, memory_budget)
    if jax.export.is_symbolic_dim(count):
        return _map_padded(kernel, rows, min(most, MAX_PADDED_ROWS), plan)
    size, lanes = _even_tiles(count, most, plan.lanes)
    if size == count:
        return _run_tile(kernel, rows, 0, plan, lanes)

    @jax.jit  # Traced once, for the output types and for the loop.
    def run_from(start: Int[Array, ""]) -> PyTree[Array]:
        return _run_tile(
            kernel, jax.tree.map(lambda leaf: _slice_rows(leaf, start, size), rows), start, plan, lanes
        )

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


def _map_padded(kernel: Kernel, rows: PyTree[Array], most: int, plan: Plan) -> PyTree[Array]:
    """For an export that leaves the number of rows open, which may then be less than a tile."""
    size, lanes = _even_tiles(most, most, plan.lanes)
    count = _count(rows)

    def run_from(start: Int[Array, ""]) -> PyTree[Array]:
        index = start + jnp.arange(size)
        tile = jax.tree.map(lambda leaf: jnp.take(leaf, index, axis=0, mode="clip"), rows)
        return _run_tile(kernel, tile, start, plan, lanes)

    outputs = lax.map(run_from, jnp.arange((count + size - 1) // size) * size)
    flat = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), outputs)
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, 0, count), flat)


def split_tiles(rows: PyTree[Array], size: int) -> tuple[PyTree[Array], PyTree[Array]]:
    """Whole tiles stacked on a new first axis, and the rows left over."""
    tiles = _count(rows) // size
    whole = jax.tree.map(lambda leaf: leaf[: tiles * size].reshape(tiles, size, *leaf.shape[1:]), rows)
    return whole, jax.tree.map(lambda leaf: leaf[tiles * size :], rows)


def _map_differentiably(
    job: Job, memory_budget: int | None, plan: Plan, shared: Any, rows: PyTree[Array]
) -> PyTree[Array]:
    """Scans over stacked tiles: the transpose of a dynamic slice would touch all rows for each tile.

    The backward pass computes each tile again, so it keeps nothing of size rows × classes × features.
    """
    run = functools.partial(_run_tile, job.kernel(shared, plan))
    size = tile_rows(job.row_bytes(shared, plan), plan, memory_budget)
    if _count(rows) <= size:
        return run(rows)
    whole, rest = split_tiles(rows, size)
    starts = jnp.arange(_count(whole)) * size
    outputs = lax.map(jax.checkpoint(lambda tile: run(*tile), prevent_cse=False), (whole, starts))
    outputs = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), outputs)
    if _count(rest) == 0:
        return outputs
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, run(rest, _count(outputs)))
