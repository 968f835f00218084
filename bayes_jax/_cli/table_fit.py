"""Feeds a table's labeled rows to the fit's accumulators, a batch at a time."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from bayes_jax._cli.fit_settings import FitSettings
from bayes_jax._cli.rule_options import read_priors
from bayes_jax._cli.spool import Spool
from bayes_jax._cli.training_table import TrainingTable
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._fitting.accumulator import Accumulator
from bayes_jax._fitting.binned import BinAccumulator
from bayes_jax._fitting.independent import joint_accumulator
from bayes_jax._fitting.low_rank.accumulator import MAX_DEFAULT_RANK
from bayes_jax._fitting.mixture.search import CANDIDATES
from bayes_jax._fitting.training_set import TrainingSet
from bayes_jax._inputs.names import pick
from bayes_jax._models.base import Model
from bayes_jax._noise.additive import gaussian_noise

MAX_PARAMETERS = 2**26
MAX_LOW_RANK_CELLS = 2**28
"""A low-rank fit holds its rows in memory."""
BINNING_CELLS = 2**23
"""Bins are placed on a sample of about this many cells, and then count all rows."""


class TableFit:
    """Fits a Gaussian block to the measured columns, a categorical one to the coded, and one for each family.

    Complete rows merge exactly. Each step of EM needs the others again, or for mixtures and low-rank
    covariances all rows, so they go to a temporary file. So do binned columns, until the bins are placed.
    """

    def __init__(
        self, table: TrainingTable, settings: FitSettings, open_file: Callable[[], IO[bytes]]
    ) -> None:
        self.table, self.settings = table, settings
        self.priors = read_priors(settings.priors, table.labels)
        measured, binned = (len(table.blocks.get(own, ())) for own in ("gaussian", "binned"))
        sizes = tuple(map(len, table.categories))
        others = sum(sizes) + len(table.names) - len(sizes) - measured
        check_model_size(settings, len(table.labels), measured, others)
        if (options := settings.gaussian_options()) and not measured:
            raise ValueError(f"{options[0]} is for columns of measurements, and the table has none.")
        self.parts: dict[str, Any] = {family: settings.accumulator(family, sizes) for family in table.blocks}
        self.spool = Spool(open_file(), 1 + measured + len(table.bars))
        self.binned_spool = Spool(open_file(), 1 + binned)

    def model(self) -> Model:
        """Reads the whole table, and builds the model."""
        for blocks, bars, _, classes in self.table.batches("fitting"):
            for family, x in blocks.items():
                if family == "gaussian":
                    self._add_measurements(x, bars, classes)
                elif family == "binned":
                    self.binned_spool.write(np.c_[classes, x])
                else:
                    self.parts[family] = self.parts[family].update(self._training_set(family, x, classes))
        if self.spool.rows:
            self.parts["gaussian"] = self._run_em()
        if "binned" in self.parts:
            self.parts["binned"] = self._count_in_bins()
        placed = [(columns, self.parts[family]) for family, columns in self.table.blocks.items()]
        return joint_accumulator(placed, self.table.names).finish(self.priors)

    def _training_set(self, family: str, x: np.ndarray, classes: np.ndarray) -> TrainingSet:
        table = self.table
        names = pick(table.names, table.blocks[family])
        categories = table.categories if family == "categorical" else None
        return TrainingSet(
            x, classes.astype(np.int32), None, table.labels, names, (len(x),), categories, True
        )

    def _count_in_bins(self) -> BinAccumulator:
        def training_set(rows: np.ndarray) -> TrainingSet:
            return self._training_set("binned", rows[:, 1:], rows[:, 0])

        empty = self.parts["binned"]
        placed = empty.update(training_set(self.binned_spool.sample(BINNING_CELLS, self.settings.seed)))
        chunks = map(training_set, self.binned_spool.chunks())
        return functools.reduce(BinAccumulator.update, chunks, dataclasses.replace(empty, bins=placed.bins))

    def _add_measurements(self, x: np.ndarray, bars: np.ndarray | None, classes: np.ndarray) -> None:
        is_low_rank = self.settings.covariance_type in LowRank.names
        needs_em = np.isnan(x).any(axis=1) | (bars is not None or self.settings.is_mixture or is_low_rank)
        if needs_em.any():
            given = x[:, :0] if bars is None else bars[:, list(self.table.bars)]
            self.spool.write(np.c_[classes, x, given][needs_em])
            if is_low_rank and self.spool.rows * x.shape[1] > MAX_LOW_RANK_CELLS:
                raise ValueError(
                    f"A low-rank fit holds its rows in memory, and takes up to {MAX_LOW_RANK_CELLS:,} "
                    "measurements. Fit fewer rows, or pass --covariance-type tied or diag."
                )
            x, classes = x[~needs_em], classes[~needs_em]
        if len(x):
            complete = self._training_set("gaussian", x, classes)._replace(missing=False)
            self.parts["gaussian"] = self.parts["gaussian"].update(complete)

    def _spooled_chunks(self) -> Iterator[TrainingSet]:
        places = list(self.table.bars)
        for rows in self.spool.chunks():
            classes, x, given = np.split(rows, [1, rows.shape[1] - len(places)], axis=1)
            bars = np.zeros(x.shape)
            bars[:, places] = given
            data = self._training_set("gaussian", x, classes[:, 0])
            yield data._replace(noise=gaussian_noise(bars) if places else None)

    def _run_em(self) -> Accumulator[Any]:
        gaussian = self.parts["gaussian"].update_from(self._spooled_chunks)
        if gaussian.info is not None and not gaussian.info.converged:
            warnings.warn(gaussian.info.cause or "EM did not settle. Try --shrinkage auto.", stacklevel=1)
        return gaussian


def check_model_size(settings: FitSettings, classes: int, measurements: int, categories: int) -> None:
    forms = classes * (CANDIDATES[-1] if settings.components == "auto" else int(settings.components))
    if settings.covariance_type in LowRank.names:
        covariances = 1 if settings.covariance_type == LowRank.names[True] else forms
        size = covariances * measurements * (1 + min(settings.rank or MAX_DEFAULT_RANK, measurements))
    else:
        size = math.prod(covariance_type_of(settings.covariance_type).shape(forms, measurements))
    size += classes * categories
    if size > MAX_PARAMETERS:
        raise ValueError(
            f"This model would have {size:,} parameters; the limit is {MAX_PARAMETERS:,}. "
            f"Pass --covariance-type diag, tied or tied_low_rank, "
            f"or {'fewer --components, or ' * (forms > classes)}"
            "--drop some columns."
        )
