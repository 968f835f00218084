"""Keeps the rows that a fit must read again: in memory, or in a temporary file."""

import dataclasses
import functools
import os
import pickle
from collections.abc import Callable, Iterator
from typing import IO, final

import numpy as np

from bayes_jax._inputs.rows import has_nan
from bayes_jax._sources.source import InMemory, Source, numbered
from bayes_jax._sources.training_set import TrainingSet, joined

CHUNK_CELLS = 2**22
"""A spool writes its rows once it has this many cells, and reads them back in such chunks."""


@dataclasses.dataclass(frozen=True, eq=False)
class HeldRows:
    """Rows in memory. It never changes, so a fit that fails keeps what it had."""

    chunks: tuple[TrainingSet, ...] = ()
    """Each is over twice as long as the next, so there are few, and a row is seldom copied."""

    @property
    def cells(self) -> int:
        return sum(chunk.x.size for chunk in self.chunks)

    def plus(self, rows: TrainingSet) -> "HeldRows":
        kept = list(self.chunks)
        merged = [rows]
        while kept and len(kept[-1].x) <= 2 * sum(len(chunk.x) for chunk in merged):
            merged.insert(0, kept.pop())
        return HeldRows((*kept, joined(merged)))

    def scaled(self, factor: float) -> "HeldRows":
        scaled = (chunk._replace(weights=np.asarray(chunk.weights) * factor) for chunk in self.chunks)
        return HeldRows(tuple(scaled))

    def source(self) -> Source | None:
        return InMemory(joined(self.chunks)) if self.chunks else None


@final
class Spool(Source):
    """Rows in a temporary file, which is opened only if they are too many for one chunk."""

    def __init__(self, open_file: Callable[[], IO[bytes]]) -> None:
        self.file = functools.cache(open_file)
        self.offsets: list[int] = []
        self.unwritten = HeldRows()
        self.num_rows = 0

    def plus(self, rows: TrainingSet) -> "Spool":
        has_gaps = (rows.missing and has_nan(rows.x)) or (self.num_rows > 0 and self.schema.missing)
        self.schema = rows.schema._replace(missing=has_gaps)
        self.num_rows += len(rows.x)
        self.unwritten = self.unwritten.plus(rows)
        if self.unwritten.cells >= CHUNK_CELLS:
            self._write()
        return self

    def source(self) -> Source | None:
        if not self.offsets:
            return self.unwritten.source()
        if self.unwritten.chunks:
            self._write()
        return self

    def _write(self) -> None:
        self.offsets.append(self.file().seek(0, os.SEEK_END))
        pickle.dump(joined(self.unwritten.chunks), self.file(), pickle.HIGHEST_PROTOCOL)
        self.unwritten = HeldRows()

    def _read(self, offset: int) -> TrainingSet:
        self.file().seek(offset)
        return pickle.load(self.file())._replace(missing=self.schema.missing)

    def batches(self) -> Iterator[TrainingSet]:
        return numbered(map(self._read, self.offsets))
