"""Hands sparse rows to the families that can score them as they are, and dense columns to the others."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped

from bayes_jax._core.arrays import ALIGNMENT, AnyArray, aligned_zeros, cast_floats, float_dtype
from bayes_jax._core.pytree import pytree
from bayes_jax._inputs.rows import BATCH_CELLS, SparseRows
from bayes_jax._kernels import NEED_LOG_LIKELIHOOD, Entries
from bayes_jax._models.model import Model
from bayes_jax._noise.base import Noise
from bayes_jax._scoring.blocks import level_of_each
from bayes_jax._scoring.centering import narrowed
from bayes_jax._scoring.prepared import kept

BATCH_ENTRIES = 2**22


@pytree
class SparseBatch:
    """For each block, its `Entries` and their `SparseScorer`, or else its dense columns and None."""

    parts: tuple[Any, ...]
    scorers: tuple[Any, ...]


def sparse_scorers(
    model: Model,
    dtype: np.dtype,
    noises: Sequence[Noise | None],
    *,
    missing: bool = False,
    outputs: Sequence[str] = (),
    log_outlier_level: Any = None,
) -> tuple[Any, ...]:
    """Each block's scorer for rows of this dtype, or None for one that needs dense columns."""
    wanted = frozenset(() if NEED_LOG_LIKELIHOOD.isdisjoint(outputs) else ["log_likelihood"])
    options = float_dtype(np.empty(0, dtype), model.prior_roots), bool(missing), wanted
    make = functools.partial(_scorers, model, log_outlier_level, *options)
    found = (kept(model, options, make) if log_outlier_level is None else None) or make()
    return tuple(scorer if noise is None else None for scorer, noise in zip(found, noises, strict=True))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _scorers(
    model: Model,
    log_level: Float[AnyArray, ""] | None,
    dtype: np.dtype,
    missing: bool,
    outputs: frozenset[str],
) -> tuple[Any, ...]:
    blocks = cast_floats(model, dtype).parts
    log_level = level_of_each(log_level, len(blocks), dtype)
    return tuple(
        density.sparse_scorer(missing=missing, outputs=outputs, log_outlier_level=log_level)
        for _, density in blocks
    )


def batch_rows(model: Model, rows: SparseRows, scorers: Sequence[Any]) -> int:
    """So many rows have a bounded number of entries on average, of dense cells, and of scores."""
    if not any(scorers):
        return rows.batch_rows
    dense = sum(
        len(columns) for (columns, _), scorer in zip(model.parts, scorers, strict=True) if scorer is None
    )
    most = min(
        BATCH_ENTRIES * len(rows) // max(1, rows.matrix.nnz), BATCH_CELLS // (dense + model.num_classes)
    )
    return 1 << (max(1, most).bit_length() - 1)


class HostBatches:
    """Cuts SciPy rows into batches. Their entries are padded to one length, so that they compile once."""

    def __init__(
        self,
        model: Model,
        rows: SparseRows,
        scorers: tuple[Any, ...],
        noises: Sequence[Noise | None],
        size: int,
    ) -> None:
        is_linear = all(scorer is None or scorer.is_linear for scorer in scorers)
        rows = rows if is_linear and _entries_add_up(rows.matrix.data) else rows.canonical()
        self.model = model
        self.scorers = scorers
        self.noises = noises
        self.size = size
        blocks = model.parts
        self.parts = [
            rows if columns == tuple(range(rows.shape[1])) else rows.take_columns(columns)
            for columns, _ in blocks
        ]
        starts = np.minimum(np.arange(0, max(1, len(rows)), max(1, size)), len(rows) - size)
        self.lengths = [
            _padded_length(int((part.matrix.indptr[starts + size] - part.matrix.indptr[starts]).max()))
            for part in self.parts
        ]

    def from_row(self, start: int) -> tuple[Model, SparseBatch]:
        """The batch, and the model that goes with it, which differs if its dense columns were centered."""
        densities, parts = [], []
        each = zip(self.model.blocks, self.parts, self.scorers, self.noises, self.lengths, strict=True)
        for (_, block), rows, scorer, noise, length in each:
            if scorer is None:
                block, part = narrowed(block, rows[start : start + self.size], [noise])
            densities.append(block.density)
            parts.append(part if scorer is None else _entries(rows.matrix, start, start + self.size, length))
        return self.model.with_parts(densities), SparseBatch(tuple(parts), self.scorers)


def _entries_add_up(values: Shaped[np.ndarray, " entries"]) -> bool:
    """Whether entries of one cell may be scored apart, which spares the sorting that would find them.

    SciPy joins Booleans by "or", lets narrow integers wrap around, and may cancel a negative entry.
    """
    return values.itemsize >= 4 and bool(values.min(initial=0) >= 0)


def _padded_length(count: int) -> int:
    """A length with room to start at a boundary. There are only a few for each power of two."""
    step = 1 << max(10, (count + ALIGNMENT).bit_length() - 2)
    length = -(-(count + ALIGNMENT) // step) * step
    if length >= 2**31:
        raise ValueError(f"A batch of sparse rows has {count:,} entries, and the limit is 2³¹. Use stream.")
    return length


def _entries(matrix: Any, start: int, stop: int, length: int) -> Entries:
    bounds = matrix.indptr[start : stop + 1]
    first = int(bounds[0])
    last = int(bounds[-1])
    # From a boundary on, a CPU device reads the array where it lies.
    first = max(0, first - matrix.indices[first:].ctypes.data % ALIGNMENT // matrix.indices.itemsize)

    def window(array: Shaped[np.ndarray, " entries"], dtype: np.dtype) -> Shaped[np.ndarray, " length"]:
        kept = array[first : first + length]
        if kept.dtype == dtype and len(kept) == length and kept.ctypes.data % ALIGNMENT == 0:
            return kept
        copy = aligned_zeros((length,), dtype)
        with np.errstate(over="ignore"):  # Too large for float32: infinite, and so a bad row.
            copy[: last - first] = array[first:last]
        return copy

    dtype = matrix.dtype if matrix.dtype.itemsize <= 4 else float_dtype(np.empty(0))
    spans = (np.stack([bounds[:-1], bounds[1:]], axis=1) - first).astype(np.int32)
    return Entries(window(matrix.data, dtype), window(matrix.indices, np.dtype(np.int32)), spans)


def traced_batch(model: Model, x: Any, scorers: tuple[Any, ...]) -> SparseBatch:
    """Takes a traced `BCOO` array, whose entries may come in any order, repeat, or be padding."""
    count, features = x.shape
    rows, columns = x.indices.astype(jnp.int32).T
    rows = jnp.where((rows < count) & (columns < features), rows, count)
    order = jnp.lexsort((columns, rows))
    rows = rows[order]
    columns = columns[order]
    values = x.data[order]
    # The first entry in each cell takes the sum of them all, in their own dtype, as SciPy forms it.
    places = jnp.arange(len(rows), dtype=jnp.int32)
    is_first = (places == 0) | (rows != jnp.roll(rows, 1)) | (columns != jnp.roll(columns, 1))
    cells = jnp.zeros_like(values).at[jax.lax.cummax(jnp.where(is_first, places, 0))]
    values = (cells.max if values.dtype == bool else cells.add)(values).astype(float_dtype(values))
    bounds = jnp.searchsorted(rows, jnp.arange(count + 1, dtype=jnp.int32)).astype(jnp.int32)
    parts: list[Any] = []
    for (of_block, _), scorer in zip(model.parts, scorers, strict=True):
        place_of = np.full(features, -1, np.int32)
        place_of[list(of_block)] = np.arange(len(of_block))
        within = jnp.asarray(place_of)[columns]
        kept_values = jnp.where(within >= 0, values, 0)
        within = jnp.maximum(within, 0)
        if scorer is None:
            parts.append(
                jnp.zeros((count, len(of_block)), values.dtype).at[rows, within].add(kept_values, mode="drop")
            )
        else:
            parts.append(Entries(kept_values, within, jnp.stack([bounds[:-1], bounds[1:]], axis=1)))
    return SparseBatch(tuple(parts), scorers)
