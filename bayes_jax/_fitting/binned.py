"""The accumulator of binned columns."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self, final

import numpy as np

from bayes_jax._core import segments
from bayes_jax._core.arrays import cast_floats, is_concrete
from bayes_jax._core.checks import as_count, host_value
from bayes_jax._fitting.accumulator import Accumulator
from bayes_jax._fitting.bins import Ranges, check_column, place_bins, positions
from bayes_jax._fitting.counts import CountAccumulator, checked_smoothing
from bayes_jax._fitting.training_set import TrainingSet
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.schema import MAX_CATEGORIES
from bayes_jax._models.binned import Binned, Bins
from bayes_jax._models.categorical import Categorical


@final
@dataclasses.dataclass(frozen=True, eq=False)
class BinAccumulator(Accumulator[Binned]):
    """Counts each class's rows in each bin. The options are those of `fit_independent`.

    Quantiles cannot be merged. So the first rows place the bins, and later ones are counted in those.
    """

    num_bins: int | str = "auto"
    smoothing: ArrayInput = 1.0
    _: dataclasses.KW_ONLY
    bins: Bins | None = None
    """Its leaves are NumPy's."""
    counts: CountAccumulator[Categorical] = dataclasses.field(
        default_factory=lambda: CountAccumulator(Categorical, has_all_classes=False)
    )

    def update(self, data: TrainingSet) -> Self:
        if not is_concrete(data.x):
            raise ValueError("Binned columns cannot be fitted to traced rows. Fit outside jit.")
        if self.bins is None and _is_empty(data):
            return self
        bins = self.bins or self._placed(data)
        counts = dataclasses.replace(self.counts, num_categories=bins.sizes)
        counts = functools.reduce(
            type(counts).update, (_coded(own, bins) for own in data.dense_pieces()), counts
        )
        return dataclasses.replace(self, bins=bins, counts=counts)

    def _placed(self, data: TrainingSet) -> Bins:
        count, smoothing = checked_num_bins(self.num_bins), checked_smoothing(self.smoothing)[0]
        if not is_concrete(data.classes, data.weights):
            raise ValueError("Bins cannot be placed with traced labels or weights. Fit outside jit.")
        if count is None and not is_concrete(smoothing):
            raise ValueError('num_bins="auto" cannot take a traced smoothing. Pass a number of bins.')
        return joined_bins(place_bins(data, count, smoothing), data.dtype)

    def scaled(self, factor: float) -> Self:
        """The accumulator of the same rows with `factor` times the weights."""
        return dataclasses.replace(self, counts=self.counts.scaled(factor))

    def merge(self, other: "BinAccumulator") -> Self:
        ours, theirs = self.bins, other.bins
        if ours and theirs and not all(map(np.array_equal, *map(dataclasses.astuple, (ours, theirs)))):
            raise ValueError("Cannot merge fits with different bins. Update one fit with all the rows.")
        return dataclasses.replace(self, bins=ours or theirs, counts=self.counts.merge(other.counts))

    def finish(self, priors: NamedInput | None = None) -> Binned:
        codes = dataclasses.replace(self.counts, smoothing=self.smoothing).finish(priors)
        return Binned.of(codes, cast_floats(self.bins, codes.dtype))


def joined_bins(columns: Sequence[Ranges], dtype: np.dtype) -> Bins:
    origins, lows, highs, are_lifted = zip(*columns, strict=True)
    arrays: Any = np.array(origins, dtype), np.concatenate(lows), np.concatenate(highs)
    return Bins(
        arrays[0], arrays[1], arrays[2], tuple(map(len, lows)), tuple(np.flatnonzero(are_lifted).tolist())
    )


def checked_num_bins(num_bins: int | str) -> int | None:
    """It is None for `"auto"`."""
    if isinstance(num_bins, str):
        if num_bins != "auto":
            raise ValueError(f'num_bins must be an integer or "auto"; got {num_bins!r}.')
        return None
    count = as_count(num_bins, "num_bins", minimum=2)
    if count > MAX_CATEGORIES:
        raise ValueError(f"num_bins must be at most {MAX_CATEGORIES:,}; got {count:,}.")
    return count


def _is_empty(data: TrainingSet) -> bool:
    has_weights = data.weights is not None and is_concrete(data.weights)
    return not host_value(data.weights).any() if has_weights else not len(data.x)


def _coded(data: TrainingSet, bins: Bins) -> TrainingSet:
    """The rows with their bins' codes for values, all on the host."""
    x = host_value(data.x)
    if x.shape[1] != len(bins.sizes):
        raise ValueError(f"The bins are for {len(bins.sizes)} columns; got {x.shape[1]}.")
    data = data.with_labels_on_host()
    is_read = data.weights != 0 if is_concrete(data.weights) else np.ones(len(x), bool)
    codes = np.empty(x.shape, data.dtype)
    for j, edges in enumerate(segments.split(bins.lower_edges(), bins.sizes)):
        cells = x[:, j].astype(np.float64)
        check_column(cells, is_read, data, j)
        values = positions(cells, bins.origins[j], j in bins.lifted_columns, edges.dtype)
        codes[:, j] = np.where(np.isnan(cells), np.nan, edges[1:].searchsorted(values, "right"))
    return data._replace(x=codes, categories=None)
