"""Feeds a surveyed table to the fit's accumulators, a batch at a time."""

import math
import os
import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import IO, Any

import jax
import numpy as np

from bayes_jax._cli.arguments import DEFAULT_SHRINKAGE
from bayes_jax._cli.options import (
    error_bar_columns,
    place_error_bars,
    progress_bar,
    read_error_bars,
    read_priors,
)
from bayes_jax._cli.survey import Column
from bayes_jax._cli.tables.cells import MISSING_CODE, Cells, code_table
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._fitting.accumulator import Accumulator
from bayes_jax._fitting.counts import CountAccumulator
from bayes_jax._fitting.gaussian import GaussianAccumulator
from bayes_jax._fitting.independent import IndependentAccumulator
from bayes_jax._fitting.mixture.accumulator import MixtureAccumulator
from bayes_jax._fitting.mixture.search import CANDIDATES
from bayes_jax._fitting.training_set import TrainingSet
from bayes_jax._inputs.names import Names
from bayes_jax._models.base import Model
from bayes_jax._models.categorical import Categorical
from bayes_jax._noise.additive import gaussian_noise

MAX_PARAMETERS = 2**26
EM_CELLS = 2**22
"""EM reads this many cells at a time."""


class TableFit:
    """Fits a Gaussian block to the measured columns, and a categorical block to the coded ones.

    Complete rows merge exactly. Each step of EM needs the others again, or for mixtures all rows, so they go
    to the temporary file `spool`.
    """

    def __init__(
        self, arguments: Namespace, cells: Cells, labels: Names, columns: dict[int, Column], spool: IO[bytes]
    ) -> None:
        self.cells = cells
        self.labels = labels
        self.columns = columns
        self.spool = spool
        self.priors = read_priors(arguments.priors, labels)
        self.measured = [j for j, column in columns.items() if not column.is_categorical]
        self.coded = [j for j, column in columns.items() if column.is_categorical]
        self.categories = tuple(columns[j].categories for j in self.coded)
        self.bars = place_error_bars(
            error_bar_columns(arguments, cells.reader), dict(enumerate(self._names(self.measured)))
        )
        self.rows = np.zeros(len(labels), int)
        self.unlabeled = 0
        self.gaps = dict.fromkeys(columns, 0)

        sizes = tuple(map(len, self.categories))
        check_model_size(arguments, len(labels), len(self.measured), sum(sizes))
        self.is_mixture = arguments.components != 1
        if self.is_mixture and not self.measured:
            raise ValueError("--components is for columns of measurements, and the table has none.")
        self.gaussian = _accumulator(arguments)
        self.counts = CountAccumulator(Categorical, sizes, arguments.smoothing)

    def read(self, label: int) -> None:
        """Reads the whole table. `label` is the position of the column of classes."""
        tables = dict(zip(self.coded, map(code_table, self.categories), strict=True))
        for start, classes, batch in self._batches(label):
            labeled = classes >= 0
            self.unlabeled += int((~labeled).sum())
            self.rows += np.bincount(classes[labeled], minlength=len(self.labels))
            if self.measured:
                x, bars = self._measurements(batch, start, labeled)
                self._add_measurements(x, classes[labeled], bars)
            if self.coded:
                codes = np.stack([self.cells.codes(batch[j], tables[j])[labeled] for j in self.coded], axis=1)
                self._count_gaps(self.coded, codes == MISSING_CODE)
                data = self._training_set(self.coded, codes, classes[labeled])
                self.counts = self.counts.update(data._replace(categories=self.categories, missing=True))

    def model(self) -> Model:
        """Builds the model. A table with one kind of column gives that family's own model."""
        blocks: list[tuple[list[int], Accumulator[Any]]] = []
        if self.measured:
            blocks.append((self.measured, self._run_em() if self.spool.tell() else self.gaussian))
        if self.coded:
            blocks.append((self.coded, self.counts))
        if len(blocks) == 1:
            return blocks[0][1].finish(self.priors)
        order = list(self.columns)
        place = {j: k for k, j in enumerate(order)}
        placed = tuple((tuple(place[j] for j in columns), part) for columns, part in blocks)
        return IndependentAccumulator(placed, self._names(order)).finish(self.priors)

    def _names(self, columns: list[int]) -> Names:
        return tuple(self.columns[j].name for j in columns)

    def _training_set(self, columns: list[int], x: np.ndarray, classes: np.ndarray) -> TrainingSet:
        return TrainingSet(x, classes, None, self.labels, self._names(columns), (len(x),))

    def _batches(self, label: int) -> Iterator[tuple[int, np.ndarray, dict[int, Any]]]:
        """Yields each batch after the index of its first row and its rows' classes."""
        start = 0
        class_of = code_table(self.labels)
        with progress_bar(self.cells.reader, "fitting") as bar:
            for batch in self.cells.reader.batches([label, *self.columns, *self.bars.values()]):
                yield start, self.cells.codes(batch[label], class_of, labels=True), batch
                start += len(batch[label])
                bar.update(len(batch[label]))

    def _measurements(
        self, batch: dict[int, Any], start: int, labeled: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the labeled rows' measurements and their error bars."""
        x = self.cells.numbers({j: batch[j] for j in self.measured}, start, float).T
        bars = read_error_bars(self.cells, self.bars, batch, start, x)
        for row, k in np.argwhere(~np.isfinite(x + bars) & ~np.isnan(x) & labeled[:, None]):
            name = self.columns[self.measured[k]].name
            place = self.cells.reader.place(start + int(row))
            raise ValueError(f"{place}: column {name!r} is infinite, or lacks a usable error bar.")
        return x[labeled], bars[labeled]

    def _count_gaps(self, columns: list[int], missing: np.ndarray) -> None:
        for j, count in zip(columns, missing.sum(axis=0).tolist(), strict=True):
            self.gaps[j] += count

    def _add_measurements(self, x: np.ndarray, classes: np.ndarray, bars: np.ndarray) -> None:
        gaps = np.isnan(x)
        self._count_gaps(self.measured, gaps)
        needs_em = gaps.any(axis=1) | (bool(self.bars) or self.is_mixture)
        if needs_em.any():
            self.spool.write(np.c_[classes, x, bars[:, list(self.bars)]][needs_em].tobytes())
            x, classes = x[~needs_em], classes[~needs_em]
        if len(x):
            self.gaussian = self.gaussian.update(self._training_set(self.measured, x, classes))

    def _spooled_chunks(self) -> Iterator[TrainingSet]:
        width = 1 + len(self.measured) + len(self.bars)
        size = max(1, EM_CELLS // width) * width * np.dtype(float).itemsize
        for offset in range(0, self.spool.seek(0, os.SEEK_END), size):
            self.spool.seek(offset)
            rows = np.frombuffer(self.spool.read(size)).reshape(-1, width)
            classes, x, given = np.split(rows, [1, 1 + len(self.measured)], axis=1)
            data = self._training_set(self.measured, x, classes[:, 0].astype(np.int32))
            bars = np.zeros(x.shape)
            bars[:, list(self.bars)] = given
            yield data._replace(missing=True, noise=gaussian_noise(bars) if self.bars else None)

    def _run_em(self) -> Accumulator[Any]:
        gaussian = self.gaussian.update_from(self._spooled_chunks)
        if gaussian.info is not None and not gaussian.info.converged:
            warnings.warn(gaussian.info.cause or "EM did not settle. Try --shrinkage auto.", stacklevel=1)
        return gaussian


def _accumulator(arguments: Namespace) -> GaussianAccumulator | MixtureAccumulator:
    if arguments.components == 1:
        return GaussianAccumulator(arguments.covariance_type, arguments.shrinkage)
    shrinkage = "auto" if arguments.shrinkage is DEFAULT_SHRINKAGE else arguments.shrinkage
    key = jax.random.key(np.uint32(arguments.seed))
    return MixtureAccumulator(arguments.components, key, arguments.covariance_type, shrinkage)


def check_model_size(arguments: Namespace, classes: int, measurements: int, categories: int) -> None:
    forms = classes * (CANDIDATES[-1] if arguments.components == "auto" else arguments.components)
    size = math.prod(covariance_type_of(arguments.covariance_type).shape(forms, measurements))
    size += classes * categories
    if size > MAX_PARAMETERS:
        raise ValueError(
            f"This model would have {size:,} parameters; the limit is {MAX_PARAMETERS:,}. "
            f"Pass --covariance-type diag, or {'fewer --components, or ' * (forms > classes)}"
            "--drop some columns."
        )
