"""The fitter of binned columns."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import cast_floats, is_concrete
from bayes_jax._core.checks import as_count, host_value
from bayes_jax._families.binned.density import Binned, Bins
from bayes_jax._families.binned.more_classes import with_more_bins
from bayes_jax._families.binned.placing import check_column, joined_bins, largest_value, place_bins
from bayes_jax._families.discrete.categorical import Categorical, CategoricalFitter
from bayes_jax._families.discrete.fitter import DiscreteFitter, ValueCounts
from bayes_jax._fitting.count_tables import checked_smoothing
from bayes_jax._fitting.family import Family, NewClasses, Profile
from bayes_jax._fitting.fitter import NO_ROWS, Fitter, progress
from bayes_jax._inputs.schema import MAX_CATEGORIES
from bayes_jax._models.density import Density
from bayes_jax._sources.source import Source
from bayes_jax._sources.spool import HeldRows
from bayes_jax._sources.training_set import TrainingSet

SAMPLE_CELLS, DEVICE_SAMPLE_ROWS = 2**23, 2**16
"""Rows that are not in the host's memory have their bins placed on a sample of about this size."""
MAX_HELD_CELLS = 2**24
"""So many cells may wait in memory for their bins. They take 128 MiB."""
CANDIDATE_BINS, MIN_ROWS_PER_BIN = (8, 64), 3
"""`fit_best` tries these numbers, if an average class has that many rows for each bin."""


@final
@dataclasses.dataclass(frozen=True, eq=False)
class BinnedFitter(DiscreteFitter):
    """Counts each class's rows in each bin. The options are those of `fit_independent`.

    Quantiles cannot be merged. So the first source places the bins, and all rows are counted in those.
    """

    density = Categorical

    has_all_classes: bool = False
    num_bins: int | str = "auto"
    seed: int = dataclasses.field(default=0, repr=False)
    _: dataclasses.KW_ONLY
    bins: Bins = progress()
    """The bins so far, with NumPy leaves."""

    def __post_init__(self) -> None:
        checked_num_bins(self.num_bins)

    def start(self, source: Source) -> Self:
        if source.whole is not None and not is_concrete(source.whole.x):
            raise ValueError("Binned columns cannot be fitted to traced rows. Fit outside jit.")
        return dataclasses.replace(super().start(source), bins=self.bins or self._placed(source))

    def settled(self, source: Source) -> Self:
        return self if self.num_bins == "auto" else dataclasses.replace(self, bins=self._placed(source))

    def _placed(self, source: Source) -> Bins:
        count = checked_num_bins(self.num_bins)
        smoothing = checked_smoothing(self.smoothing)[0]
        if (data := source.whole) is not None and not is_concrete(data.arrays):
            raise ValueError("Bins cannot be placed with traced labels or weights. Fit outside jit.")
        if count is None and not is_concrete(smoothing):
            raise ValueError('num_bins="auto" cannot take a traced smoothing. Pass a number of bins.')
        if data is None or source.is_on_accelerator:
            with jax.core.eval_context():
                data = self._sample(source)
        if not np.asarray(data.with_labels_on_host().weights).any():
            raise ValueError(NO_ROWS)
        return joined_bins(place_bins(data, count, smoothing), source.schema.dtype)

    def _sample(self, source: Source) -> TrainingSet:
        if (whole := source.whole) is None:
            data = source.sample(SAMPLE_CELLS / source.schema.num_features / source.num_rows, self.seed)
        else:
            rows = source.num_rows if whole.weights is None else int((whole.weights != 0).sum())
            data = source.sample(DEVICE_SAMPLE_ROWS / max(rows, 1), self.seed)
            data = data._replace(x=data.x.astype(whole.dtype))  # The device will round them so.
        # A bad value is left for the count to find, which knows its row.
        is_number = abs(data.x) < largest_value(source.schema.dtype)
        return data._replace(x=np.where(is_number, data.x, np.nan), missing=True)

    def statistics(self, batch: TrainingSet) -> ValueCounts:
        count = CategoricalFitter(num_categories=self.bins.sizes).statistics
        code = _coded_on_device if kernels.is_on_accelerator(batch.x) else _coded
        return functools.reduce(self.merge, (count(code(piece, self.bins)) for piece in batch.dense_pieces()))

    def finish(self) -> Binned:
        return Binned.of(self.roots(), cast_floats(self.bins, self.schema.dtype))

    def split(self, batch: TrainingSet) -> tuple[TrainingSet | None, TrainingSet | None]:
        return (batch, None) if self.bins else (None, batch.take(np.arange(len(batch.x))))

    def relieve(self, held: HeldRows) -> tuple[TrainingSet | None, HeldRows]:
        if held.cells > MAX_HELD_CELLS:
            raise ValueError(
                "partial_fit holds the binned columns to place their bins, and has room for "
                f"{MAX_HELD_CELLS:,} cells. Call fit on a random sample of the rows, which places the bins "
                "for good, and then partial_fit on the others."
            )
        return None, held


def checked_num_bins(num_bins: int | str) -> int | None:
    """The number of bins, or None for `"auto"`."""
    if isinstance(num_bins, str):
        if num_bins != "auto":
            raise ValueError(f'num_bins must be an integer or "auto"; got {num_bins!r}.')
        return None
    count = as_count(num_bins, "num_bins", minimum=2)
    if count > MAX_CATEGORIES:
        raise ValueError(f"num_bins must be at most {MAX_CATEGORIES:,}; got {count:,}.")
    return count


def _coded(data: TrainingSet, bins: Bins) -> TrainingSet:
    """The rows with their bins' codes for values, all on the host."""
    x = host_value(data.x)
    data = data.with_labels_on_host()
    is_read = data.weights != 0 if is_concrete(data.weights) else np.ones(len(x), bool)
    codes = np.empty(x.shape, data.dtype)
    for j, found in enumerate(bins.host_codes(x)):
        cells = x[:, j].astype(np.float64)
        check_column(cells, is_read, data, j)
        codes[:, j] = np.where(np.isnan(cells), np.nan, found)
    return data._replace(x=codes, categories=None)


def _coded_on_device(data: TrainingSet, bins: Bins) -> TrainingSet:
    codes, is_bad = _codes_and_bad_rows(data.x, data.weights, cast_floats(bins, data.dtype), data.missing)
    if is_concrete(is_bad) and is_bad.any():
        row = int(is_bad.argmax())
        _coded(data.take(np.array([row]))._replace(first_row=row), bins)  # This names the value.
    return data._replace(x=codes, categories=None)


@functools.partial(jax.jit, static_argnums=3)
def _codes_and_bad_rows(
    x: Shaped[Array, "rows features"], weights: Float[Array, " rows"] | None, bins: Bins, missing: bool
) -> tuple[Float[Array, "rows features"], Bool[Array, " rows"]]:
    x = x.astype(bins.lows.dtype)
    is_number = abs(x) < largest_value(x.dtype)
    codes = jnp.where(is_number, bins.codes(x).astype(x.dtype), x * jnp.inf)
    is_bad = ~(is_number | (jnp.isnan(x) & missing)).all(axis=1)
    return codes, is_bad if weights is None else is_bad & (weights != 0)


def _candidates(profile: Profile) -> Iterator[Fitter]:
    if not (profile.has_noise or profile.is_sparse):
        most = profile.rows / (profile.classes * MIN_ROWS_PER_BIN)
        yield from (BinnedFitter(num_bins=count) for count in CANDIDATE_BINS if count <= most)


def _extend(old: Binned, new: NewClasses) -> tuple[Density, Density]:
    wider = with_more_bins(old, new)
    return wider, new.run(BinnedFitter(new.smoothing, bins=jax.device_get(wider.bins))).finish()


FAMILY = Family(BinnedFitter, (Binned,), _candidates, _extend)
