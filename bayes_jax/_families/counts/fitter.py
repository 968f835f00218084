"""What the fits of multinomial and Poisson classes share: each class's sum of each column."""

import abc
import dataclasses
from typing import Self

from jaxtyping import Array, Float

from bayes_jax._core.arrays import AnyArray, in_common_dtype, nan_unless, safe_divide
from bayes_jax._fitting.column_sums import COUNTS, Sums, sum_columns
from bayes_jax._fitting.count_tables import check_table_size, checked_smoothing
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._models.priors import probability_roots
from bayes_jax._sources.source import Source
from bayes_jax._sources.training_set import TrainingSet


@dataclasses.dataclass(frozen=True, eq=False)
class CountFitter(Fitter):
    """Sums each class's counts. Sparse rows are never made dense."""

    value_range = COUNTS

    smoothing: ArrayInput = 1.0

    def start(self, source: Source) -> Self:
        check_table_size(*source.schema.shape, source.device_dtype)
        return super().start(source)

    def statistics(self, batch: TrainingSet) -> Sums:
        return sum_columns(batch, COUNTS)

    @abc.abstractmethod
    def table(self, sums: Sums, smoothing: Float[AnyArray, ""]) -> Float[AnyArray, "classes features"]:
        """The rates or probabilities."""

    def roots(self) -> Float[Array, "classes features"]:
        smoothing, valid = checked_smoothing(self.smoothing)
        *sums, smoothing = in_common_dtype(*self.summary, smoothing)
        return probability_roots(nan_unless(valid, self.table(Sums(*sums), smoothing)), self.schema.dtype)


def overall_means(sums: Sums) -> Float[AnyArray, "1 features"]:
    return safe_divide(sums.values.sum(axis=0, keepdims=True), sums.seen.sum(axis=0, keepdims=True))
