"""Packs a stream's chunks into batches of one size, so that they compile once."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bayes_jax._core.arrays import aligned_zeros
from bayes_jax._core.rowwise import map_row_fields
from bayes_jax._inputs.rows import SparseRows, is_memory_mapped
from bayes_jax._inputs.sharding import rows_of
from bayes_jax._models.model import Model, as_rows
from bayes_jax._scoring.chunks import Chunk
from bayes_jax._scoring.driver import Settings, rows_between
from bayes_jax._scoring.sparse import sparse_scorers

PAGE_BYTES = 4096


@dataclasses.dataclass
class Batch:
    """Rows of one dtype that share their settings, apart from per-row values. The unfilled rows are zeros."""

    x: Any
    """An array, or `SparseRows`."""
    settings: Settings
    filled: int

    @staticmethod
    def like(x: np.ndarray, settings: Settings, size: int) -> "Batch":
        """Allocates an empty, aligned batch of `size` rows."""

        def allocate(value: np.ndarray, _: int = 1) -> np.ndarray:
            return aligned_zeros((size, *value.shape[1:]), value.dtype)

        return Batch(allocate(x), map_row_fields(allocate, settings), 0)

    def accepts(self, x: np.ndarray, settings: Settings) -> bool:
        """Tells whether these rows have the batch's dtype and its shared settings."""

        def shared_values(settings: Settings) -> tuple[list[Any], Any]:
            return jax.tree.flatten(map_row_fields(lambda value, _: value[:0], settings))

        ours, structure = shared_values(self.settings)
        theirs, other = shared_values(settings)
        return (
            x.dtype == self.x.dtype
            and structure == other
            and all(
                a is b or (a.dtype == b.dtype and np.array_equal(a, b))
                for a, b in zip(ours, theirs, strict=True)
            )
        )

    def add(self, x: np.ndarray, settings: Settings) -> None:
        for buffer, values in zip(
            [self.x, *_row_values(self.settings)], [x, *_row_values(settings)], strict=True
        ):
            buffer[self.filled : self.filled + len(x)] = values
        self.filled += len(x)


def _row_values(settings: Settings) -> list[np.ndarray]:
    found: list[np.ndarray] = []
    map_row_fields(lambda value, _: found.append(value), settings)
    return found


def _sparse_batch(rows: SparseRows, settings: Settings) -> Batch:
    """Sparse pieces are not joined. Each is padded to a power of two, so that few shapes compile."""
    size = 1 << max(6, (len(rows) - 1).bit_length())
    nothing = np.zeros((len(rows), 0))
    batch = Batch.like(nothing, settings, size)
    batch.add(nothing, settings)
    return dataclasses.replace(batch, x=rows.padded(size))


class Packer:
    """Fills batches of `size` rows, and notes in `lengths` how long each result is, and its `restore`."""

    def __init__(
        self, model: Model, size: int, longest_piece: int, lengths: collections.deque[tuple[int, Any]]
    ) -> None:
        self.model = model
        self.size = size
        self.longest_piece = longest_piece
        self.lengths = lengths
        self.open: Batch | None = None

    def pack(self, chunk: Chunk) -> Iterator[Batch]:
        if chunk.restore is not None:
            self.lengths.append((chunk.x.shape[0], chunk.restore))
        for start in range(0, max(1, chunk.x.shape[0]), self.longest_piece):
            given = rows_of(chunk.x, start, start + self.longest_piece)
            rows = as_rows(self.model, given)
            settings = rows_between(chunk.settings, start, start + len(rows))
            if isinstance(rows, SparseRows) and any(
                sparse_scorers(self.model, rows.dtype, (None,) * len(settings.noises))
            ):
                self.lengths.append((len(rows), None))
                yield from self.flush()
                yield _sparse_batch(rows, settings)
                continue
            x = np.asarray(rows[:])
            if chunk.restore is None:
                self.lengths.append((len(x), None))
            if len(x) == self.size and self.open is None and not chunk.is_borrowed:
                if is_memory_mapped(given) and x.flags.c_contiguous:
                    # Touching each page reads the file now, while the device works on the last batch.
                    x.reshape(-1).view(np.uint8)[::PAGE_BYTES].max()
                yield Batch(x, settings, len(x))
            else:
                yield from self._copy(x, settings)

    def _copy(self, x: np.ndarray, settings: Settings) -> Iterator[Batch]:
        done = 0
        while done < len(x):
            if self.open is not None and not self.open.accepts(x, settings):
                yield from self.flush()
            self.open = self.open or Batch.like(x, settings, self.size)
            stop = min(len(x), done + self.size - self.open.filled)
            self.open.add(x[done:stop], rows_between(settings, done, stop))
            done = stop
            if self.open.filled == self.size:
                yield from self.flush()

    def flush(self) -> Iterator[Batch]:
        batch = self.open
        self.open = None
        if batch is not None:
            yield batch
