"""`bayes-jax fit`: surveys the table, and then reads it again to gather its statistics."""

import dataclasses
import functools
import math
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bayes_jax._cli.options import (
    check_output,
    error_bar_columns,
    find_columns,
    open_cells,
    place_error_bars,
    progress_bar,
    read_error_bars,
    read_priors,
)
from bayes_jax._cli.survey import Column, survey
from bayes_jax._cli.tables.cells import Cells, code_table
from bayes_jax._evaluation.performance import aligned
from bayes_jax._files.model_files import save
from bayes_jax._fitting.discrete import count_on_host, from_counts
from bayes_jax._fitting.em import Schedule, expected_moments
from bayes_jax._fitting.gaussian import gaussian_from_moments
from bayes_jax._fitting.moments import Moments, merge_moments, summarize
from bayes_jax._fitting.training_set import TrainingSet
from bayes_jax._inputs.schema import Names
from bayes_jax._models.covariance import structure_of
from bayes_jax._models.discrete import Categorical
from bayes_jax._models.independent import join
from bayes_jax._models.noise_factory import gaussian_noise

MAX_PARAMETERS = 2**26
EM_CELLS = 2**23
"""EM holds this many cells at a time. More rows are dealt into even parts, whose moments are merged."""


def run(arguments: Namespace) -> None:
    check_output(arguments.output, arguments.table)
    cells = open_cells(arguments, [arguments.label])
    reader = cells.reader
    label = reader.find(arguments.label)
    dropped, categorical, numeric = (
        find_columns(reader, own) for own in (arguments.drop, arguments.categorical, arguments.numeric)
    )
    if clash := set(categorical) & set(numeric):
        raise ValueError(f"Column {reader.names[min(clash)]!r} is given as both --categorical and --numeric.")
    # A nameless column is a saved row index, or what follows a last delimiter.
    named = [j for j, name in enumerate(reader.names) if name and not name.startswith("__index_level_")]
    bars = error_bar_columns(arguments, reader)
    features = [reader.find(reader.names[j]) for j in named if j not in (label, *dropped, *bars.values())]
    labels, surveyed = survey(cells, label, features, categorical, numeric)
    columns = {j: column for j, column in surveyed.items() if column.is_categorical is not None}
    if not columns:
        raise ValueError(f"{reader.path} has no column of features beside {reader.names[label]!r}.")
    with jax.enable_x64(arguments.float64), tempfile.TemporaryFile() as spool:
        fit = _Fit(arguments, cells, labels, columns, spool)
        fit.read(label)
        model = fit.model() if reader.has_header else dataclasses.replace(fit.model(), feature_names=None)
        save(arguments.output, model)
        priors = np.asarray(model.priors)

    print(f"Fitted {fit.rows.sum():,} rows of {reader.path}; wrote {arguments.output}.")
    if cells.gap_words:
        words = ", ".join(map(repr, sorted(cells.gap_words)))
        print(f"Took {words} to mean missing; --missing sets those words.")
    if fit.unlabeled:
        print(f"Left out {fit.unlabeled:,} rows with no label.")
    print(aligned([[], ["class", "rows", "prior"], *zip(labels, fit.rows, priors, strict=True), []]))
    lines: list[list[Any]] = [["column", "taken as", "missing"]]
    for j, name in enumerate(reader.names):
        if j in columns:
            count = len(columns[j].categories)
            family = f"categorical, {count} values" if columns[j].is_categorical else "Gaussian"
            lines.append([name, family, fit.gaps[j]])
        elif j != label:
            role = "error bars" if j in bars.values() else "left out: empty" if j in surveyed else "left out"
            lines.append([name or "(no name)", role])
    print(aligned(lines))


class _Fit:
    """Gathers moments and counts. Measurements also go to `spool`, in case they turn out to need EM."""

    def __init__(
        self, arguments: Namespace, cells: Cells, labels: Names, columns: dict[int, Column], spool: Any
    ) -> None:
        self.arguments = arguments
        self.cells = cells
        self.labels = labels
        self.columns = columns
        self.spool = spool
        self.structure = structure_of(arguments.covariance_type)
        self.priors = read_priors(arguments.priors, labels)
        self.measured = [j for j, column in columns.items() if not column.is_categorical]
        self.coded = [j for j, column in columns.items() if column.is_categorical]
        self.rows, self.unlabeled, self.gaps = np.zeros(len(labels), int), 0, dict.fromkeys(columns, 0)
        names = {place: columns[j].name for place, j in enumerate(self.measured)}
        self.bars = place_error_bars(error_bar_columns(arguments, cells.reader), names)
        self.moments: Any = None
        self.counts: Any = 0
        size = math.prod(self.structure.shape(len(labels), len(self.measured))) + len(labels) * sum(
            self.sizes
        )
        if size > MAX_PARAMETERS:
            raise ValueError(
                f"This model would have {size:,} parameters; the limit is {MAX_PARAMETERS:,}. "
                "Pass --covariance-type diag, or --drop some columns."
            )

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(self.columns[j].categories) for j in self.coded)

    def _training_set(self, own: list[int], x: np.ndarray, classes: np.ndarray) -> TrainingSet:
        names = tuple(self.columns[j].name for j in own)
        categories = tuple(self.columns[j].categories for j in own) if own is self.coded else None
        return TrainingSet(x, classes, None, self.labels, names, (len(x),), categories)

    def _batches(self, label: int) -> Iterator[tuple[int, np.ndarray, dict[int, Any]]]:
        start, class_of = 0, code_table(self.labels)
        with progress_bar(self.cells.reader, "fitting") as bar:
            for batch in self.cells.reader.batches([label, *self.columns, *self.bars.values()]):
                yield start, self.cells.codes(batch[label], class_of, labels=True), batch
                start += len(batch[label])
                bar.update(len(batch[label]))

    def read(self, label: int) -> None:
        tables = {j: code_table(self.columns[j].categories) for j in self.coded}
        for start, classes, batch in self._batches(label):
            labeled = classes >= 0
            self.unlabeled += int((~labeled).sum())
            self.rows += np.bincount(classes[labeled], minlength=len(self.labels))
            if self.measured:
                x = self.cells.numbers({j: batch[j] for j in self.measured}, start, float).T
                bars = read_error_bars(self.cells, self.bars, batch, start, x)
                for row, k in np.argwhere(~np.isfinite(x + bars) & ~np.isnan(x) & labeled[:, None]):
                    name = self.columns[self.measured[k]].name
                    place = self.cells.reader.place(start + int(row))
                    raise ValueError(f"{place}: column {name!r} is infinite, or lacks a usable error bar.")
                self._add_measurements(x[labeled], classes[labeled], bars[labeled])
            if self.coded:
                codes = np.stack([self.cells.codes(batch[j], tables[j])[labeled] for j in self.coded], axis=1)
                self._note_gaps(self.coded, codes == -1)
                self.counts += count_on_host(
                    self._training_set(self.coded, codes, classes[labeled]), self.sizes, -1, True
                )[1]

    def _note_gaps(self, own: list[int], missing: np.ndarray) -> None:
        for j, count in zip(own, missing.sum(axis=0).tolist(), strict=True):
            self.gaps[j] += count

    @property
    def needs_em(self) -> bool:
        return bool(self.bars) or any(self.gaps[j] for j in self.measured)

    def _add_measurements(self, x: np.ndarray, classes: np.ndarray, bars: np.ndarray) -> None:
        self._note_gaps(self.measured, np.isnan(x))
        self.spool.write(np.c_[classes, x, bars[:, list(self.bars)]].tobytes())
        if not self.needs_em:
            own = summarize(self._training_set(self.measured, x, classes), self.structure)
            self.moments = own if self.moments is None else merge_moments(self.moments, own)

    def _expected_moments(self) -> Iterator[Moments]:
        self.spool.flush()
        rows = np.memmap(self.spool, float, "r").reshape(-1, 1 + len(self.measured) + len(self.bars))
        parts = -(-rows.size // EM_CELLS)
        for part in (np.array(rows[k::parts]) for k in range(parts)):
            classes, x, given = np.split(part, [1, 1 + len(self.measured)], axis=1)
            data = self._training_set(self.measured, x, classes[:, 0].astype(np.int32))
            bars = np.zeros_like(x)
            bars[:, list(self.bars)] = given
            noise: Any = gaussian_noise(bars) if self.bars else None
            moments, info = expected_moments(
                data, self.structure, True, noise, Schedule(self.arguments.shrinkage, 500, 1e-5)
            )
            if not info.converged:
                warnings.warn("EM did not settle. Try --shrinkage auto.", stacklevel=1)
            yield moments

    def model(self) -> Any:
        blocks: list[Any] = []
        if self.measured:
            moments = (
                functools.reduce(merge_moments, self._expected_moments()) if self.needs_em else self.moments
            )
            options = {"shrinkage": self.arguments.shrinkage, "priors": self.priors, "labels": self.labels}
            blocks.append((self.measured, gaussian_from_moments(moments, **options)))
        if self.coded:
            names = self._training_set(self.coded, np.zeros((0, len(self.coded))), np.zeros(0, int))
            model = from_counts(
                Categorical,
                self.rows * 1.0,
                self.counts,
                names,
                self.sizes,
                self.arguments.smoothing,
                self.priors,
            )
            blocks.append((self.coded, model))
        if len(blocks) == 1:
            return blocks[0][1]
        order = list(self.columns)
        placed = [(tuple(map(order.index, own)), model) for own, model in blocks]
        return join(placed, blocks[0][1].prior_roots, tuple(column.name for column in self.columns.values()))
