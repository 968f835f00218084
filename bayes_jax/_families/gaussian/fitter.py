"""The fitter of Gaussian classes with dense or diagonal covariances."""

import dataclasses
from typing import NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, is_concrete, widen
from bayes_jax._core.checks import as_count
from bayes_jax._covariance.types import CovarianceType, covariance_type_of
from bayes_jax._families.gaussian.column_moments import (
    ColumnMoments,
    by_column,
    column_moments,
    wide_column_moments,
    with_gaps_filled,
)
from bayes_jax._families.gaussian.em import Schedule, expected_moments
from bayes_jax._families.gaussian.from_moments import gaussians_of
from bayes_jax._families.gaussian.moments import Moments, merged, summarize
from bayes_jax._families.gaussian.options import GaussianOptions
from bayes_jax._families.gaussian.shrinkage import by_class
from bayes_jax._families.gaussian.sizes import EM_COPIES, FIT_COPIES, check_size
from bayes_jax._fitting.convergence import merge_info
from bayes_jax._fitting.observed_rows import Pieces, allowing, working_dtype
from bayes_jax._inputs.rows import has_nan
from bayes_jax._models.density import Density
from bayes_jax._sources.source import InMemory, Source
from bayes_jax._sources.spool import HeldRows
from bayes_jax._sources.training_set import TrainingSet, joined

MAX_HELD_CELLS = 2**20
"""Rows with gaps that come only once wait in memory until they have more cells than this."""


class GaussianSums(NamedTuple):
    moments: Moments
    columns: ColumnMoments | None = None
    """The rows with gaps that need no EM. They are not among the `moments`."""
    precision: np.dtype | None = None
    """That in which the moments were summed, if they have been widened since."""

    @property
    def counts(self) -> Float[AnyArray, " classes"]:
        counts = widen(self.moments.counts)
        return counts if self.columns is None else counts + self.columns.counts


@final
@dataclasses.dataclass(frozen=True, eq=False)
class GaussianFitter(GaussianOptions):
    """Complete rows merge exactly, and so do rows with gaps if the model has no correlations.

    Other rows need EM, which adds the moments that it expects of them, given those of the earlier rows.
    """

    def __post_init__(self) -> None:
        covariance_type_of(self.covariance_type)
        super().__post_init__()

    @property
    def kind(self) -> CovarianceType:
        return covariance_type_of(self.covariance_type)

    def start(self, source: Source) -> Self:
        source = source.without_idle_gaps()
        fitter = super().start(source)
        schema = source.schema
        if schema.has_noise or schema.has_unlabeled or (schema.missing and self.kind.layout.dense):
            return fitter._after_em(source)
        check_size(self.kind, schema.shape, FIT_COPIES, source.device_dtype)
        return fitter

    def statistics(self, batch: TrainingSet) -> GaussianSums:
        if not self.schema.missing:
            return GaussianSums(summarize(batch, self.kind))
        columns = wide_column_moments(InMemory(batch))
        return GaussianSums(self._no_moments(columns.counts.dtype), columns)

    def merge(self, first: GaussianSums, second: GaussianSums) -> GaussianSums:
        columns = first.columns or second.columns
        if first.columns and second.columns:
            columns = first.columns.merge(second.columns)
        return GaussianSums(merged(first.moments, second.moments), columns)

    def _after_em(self, source: Source) -> Self:
        schema = self.schema
        classes, _ = self.schema.shape
        shrinkage = by_class(self.shrinkage, schema.labels)
        schedule = Schedule(shrinkage, as_count(self.max_steps, "max_steps"), self.tolerance, self.pooling)
        is_eager = not source.is_traced and is_concrete(schedule, jnp.zeros(()))
        dtype = working_dtype(source, is_eager=is_eager)
        check_size(self.kind, schema.shape, EM_COPIES, dtype)
        with allowing(dtype):
            pieces = Pieces(source, dtype, is_eager=is_eager)
            everyone = column_moments(pieces, classes + schema.has_unlabeled)
            columns = everyone.of_classes(slice(classes))
            unlabeled = everyone.of_classes(slice(classes, None)) if schema.has_unlabeled else None
            earlier = self._no_moments(dtype)
            if self.summary is not None:
                earlier = self.moments()
                columns = columns.merge(by_column(earlier))
            moments, ending = expected_moments(pieces, columns, unlabeled, earlier, schema.labels, schedule)
        info = merge_info(self.info, ending)
        return dataclasses.replace(self, summary=GaussianSums(moments), info=info, goes_on=False)

    def _no_moments(self, dtype: np.dtype) -> Moments:
        schema = self.schema
        shapes = len(schema.labels), schema.shape, self.kind.layout.shape(*schema.shape)
        counts, means, scatter = (np.zeros(shape, dtype) for shape in shapes)
        return Moments(counts, means, scatter, self.kind.name, schema.dtype, schema.feature_names)

    def moments(self) -> Moments:
        """Those of all the rows so far."""
        moments, columns, _ = self.summary
        if columns is None and moments.seen is None:
            return moments
        labels = self.schema.labels
        columns = columns.merge(by_column(moments)) if columns else by_column(moments)
        return with_gaps_filled(columns, moments, labels, by_class(self.shrinkage, labels), self.ddof)

    def finish(self) -> Density:
        moments = self.moments()
        precision = self.summary.precision or moments.scatter.dtype
        if is_concrete(moments):
            moments = jax.tree.map(widen, moments)
        if self.variance_floor and (lacking := self.lacking_variances(moments)).any():
            extra = moments.layout.from_diagonals(np.outer(moments.layout.pool(moments.counts), lacking))
            moments = dataclasses.replace(moments, scatter=moments.scatter + extra)
        return gaussians_of(moments, self, precision)

    def split(self, batch: TrainingSet) -> tuple[TrainingSet | None, TrainingSet | None]:
        if batch.noise is not None:
            return None, batch.take(np.arange(len(batch.x)))
        if not (batch.missing and self.kind.layout.dense and has_nan(batch.x)):
            return batch, None
        has_gap = np.concatenate([np.isnan(piece.x).any(axis=1) for piece in batch.dense_pieces()])
        weights = np.asarray(batch.with_labels_on_host().weights)
        complete = batch._replace(weights=weights * ~has_gap, missing=False)
        waiting = np.flatnonzero(has_gap & (weights != 0))
        return complete, batch.take(waiting) if waiting.size else None

    def relieve(self, held: HeldRows) -> tuple[TrainingSet | None, HeldRows]:
        """The rows are replaced by the statistics that the fit so far expects of them."""
        if held.cells <= MAX_HELD_CELLS:
            return None, held
        rows = joined(held.chunks)
        # A class with too few values for a covariance waits for more, if there is room.
        seen = np.zeros(self.schema.shape) + self.summary.counts[:, None]
        np.add.at(seen, rows.classes, ~np.isnan(rows.x))
        waits = (seen.min(axis=1) <= seen.shape[1])[rows.classes]
        if not 0 < 2 * waits.sum() * seen.shape[1] <= MAX_HELD_CELLS:
            return rows, HeldRows()
        return rows.take(np.flatnonzero(~waits)), HeldRows((rows.take(np.flatnonzero(waits)),))

    def scaled(self, factor: float) -> Self:
        if self.summary is None:
            return self
        moments, columns, _ = self.summary
        if columns is not None:
            counts, seen, means, squares = columns
            columns = ColumnMoments(counts * factor, seen * factor, means, squares * factor)
        return dataclasses.replace(self, summary=GaussianSums(moments.scaled(factor), columns))
