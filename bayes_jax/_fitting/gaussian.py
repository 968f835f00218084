"""Gaussian models from labeled rows."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, Self, final, overload

import jax.numpy as jnp
import numpy as np

from bayes_jax._core.arrays import is_concrete
from bayes_jax._core.checks import as_count
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._fitting.accumulator import (
    MAX_STEPS,
    TOLERANCE,
    Accumulator,
    check_mergeable,
    fit_and_report,
    merge_info,
)
from bayes_jax._fitting.column_moments import (
    ColumnMoments,
    column_moments,
    of_complete_rows,
    with_gaps_filled,
)
from bayes_jax._fitting.discriminants import checked_mean_rank
from bayes_jax._fitting.em import FitInfo, Schedule, expected_moments
from bayes_jax._fitting.from_moments import gaussian_from_moments
from bayes_jax._fitting.low_rank.accumulator import LowRankAccumulator
from bayes_jax._fitting.moments import Moments, device_dtype, merge_moments, summarize
from bayes_jax._fitting.observed_rows import Pieces, Source, allowing, working_dtype
from bayes_jax._fitting.shrinkage import by_class, checked_pooling
from bayes_jax._fitting.sizes import EM_COPIES, FIT_COPIES, check_size
from bayes_jax._fitting.training_set import TrainingSet, training_set
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.names import Names
from bayes_jax._noise.base import Noise


@overload
def fit_gaussian(
    x: ArrayInput, y: ArrayInput, *, return_info: Literal[False] = False, **options: Any
) -> Any: ...


@overload
def fit_gaussian(
    x: ArrayInput, y: ArrayInput, *, return_info: Literal[True], **options: Any
) -> tuple[Any, FitInfo]: ...


def fit_gaussian(  # type: ignore[misc]
    x: ArrayInput,
    y: ArrayInput,
    *,
    covariance_type: str = "full",
    shrinkage: NamedInput | str = 0.0,
    ddof: ArrayInput = 1,
    rank: int | None = None,
    pooling: ArrayInput = 0.0,
    mean_rank: int | str | None = None,
    priors: NamedInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
    missing: bool = False,
    noise: Noise | None = None,
    unlabeled: ArrayInput | None = None,
    max_steps: int = MAX_STEPS,
    tolerance: ArrayInput = TOLERANCE,
    return_info: bool = False,
) -> Any:
    """Fits a Gaussian to each class. A column that is constant over all rows is ignored.

    Args:
        x: `(..., d)`. A table's column names become `model.feature_names`.
        y: any labels, whose sorted distinct values become `model.labels`. With `num_classes`, indices.
        covariance_type: as in `gaussian`; or `"low_rank"` or `"tied_low_rank"`, which are fitted by
            factor analysis and suit wide rows. Those take no `unlabeled` rows and no correlated noise.
        shrinkage: `s` gives `(1 - s) Σ + s diag(pooled within-class variance)`. `"auto"` picks `s`
            for each class.
        ddof: the divisor is `rows - ddof` for each class, and `rows - C * ddof` when tied.
        rank: the number of factors of a low-rank type. By default the square root of `d`, and 16 at most.
        pooling: `p` gives each class `(1 - p) Σ + p Σ_pooled`, before shrinkage.
        mean_rank: keeps only the means' parts along this many of Fisher's discriminants. `"auto"` keeps
            those that stand above sampling noise, and at least one. A tied model then has `.mean_rank`,
            and is scored in that small space.
        priors: the class frequencies by default. They never change a covariance.
        weights: whole ones count as repeated rows. Others are relative: whatever their scale, they count as
            their effective number of rows.
        num_classes: makes the fit work under `jit`, `vmap` and `grad`. There, a class with no rows
            gets prior 0 and pooled parameters. A low-rank fit, or one with `mean_rank`, can be traced but
            not differentiated, and `mean_rank="auto"` cannot be traced.
        labels: the classes in the order wanted, or with `num_classes` a name for each index.
        missing: reads NaN as not observed, and fits by EM. A type with no correlations needs none:
            each column has the mean and variance of its own values.
        noise: `gaussian_noise` in `x`, which EM takes out: the model describes the true rows.
        unlabeled: a mask of the rows whose `y` is not read. EM shares them out among the classes.
        max_steps: the most steps of EM. If they do not suffice, there is a warning, except under
            tracing or with `return_info`.
        tolerance: EM stops when no mean or covariance moves by more, in standard deviations.
        return_info: returns `(model, info)`, where `info` has `.converged`, `.steps`, and `.cause`,
            which says so if the error bars are too large for EM to converge.

    Raises:
        ValueError: naming the class or column that cannot be fitted, and the remedy. Under tracing
            the model is invalid instead. A fit that is too large for the memory is refused at once.

    >>> model = bj.fit_gaussian([[0.0], [2.0], [7.0], [11.0]], ["low", "low", "high", "high"])
    >>> model.labels, model.means.tolist()
    (('high', 'low'), [[9.0], [1.0]])
    """
    data = training_set(x, y, weights, num_classes, labels, missing=missing, noise=noise, unlabeled=unlabeled)
    accumulator = gaussian_accumulator(
        covariance_type,
        shrinkage,
        ddof,
        max_steps,
        tolerance,
        rank=rank,
        pooling=pooling,
        mean_rank=mean_rank,
    )
    return fit_and_report(accumulator, data, priors, return_info)


def gaussian_accumulator(
    covariance_type: str = "full",
    shrinkage: NamedInput | str = 0.0,
    ddof: ArrayInput = 1,
    max_steps: int = MAX_STEPS,
    tolerance: ArrayInput = TOLERANCE,
    *,
    rank: int | None = None,
    pooling: ArrayInput = 0.0,
    mean_rank: int | str | None = None,
) -> "GaussianAccumulator | LowRankAccumulator":
    """An empty one with the options of `fit_gaussian`. A low-rank one takes all its rows in one update."""
    options = covariance_type, shrinkage, ddof, max_steps, tolerance
    if covariance_type in LowRank.names:
        return LowRankAccumulator(*options, rank=rank, pooling=pooling, mean_rank=mean_rank)
    if rank is not None:
        raise ValueError(
            f"rank is for covariance_type 'low_rank' or 'tied_low_rank', not {covariance_type!r}. "
            "For the rank of the means, pass mean_rank."
        )
    return GaussianAccumulator(*options, pooling=pooling, mean_rank=mean_rank)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class GaussianAccumulator(Accumulator[Any]):
    """Accumulates the moments of each class. The options are those of `fit_gaussian`.

    Complete rows merge exactly, and so do rows with gaps if the model has no correlations. Other rows need
    EM, which adds the moments that it expects of them, given those of the earlier updates.
    """

    covariance_type: str = "full"
    shrinkage: NamedInput | str = 0.0
    ddof: ArrayInput = 1
    max_steps: int = MAX_STEPS
    tolerance: ArrayInput = TOLERANCE
    _: dataclasses.KW_ONLY
    pooling: ArrayInput = 0.0
    mean_rank: int | str | None = None
    statistics: Moments | None = None
    columns: ColumnMoments | None = None
    """Of the rows with gaps that need no EM. They are not among the `statistics`."""
    labels: Names | None = None
    info: FitInfo | None = None

    def __post_init__(self) -> None:
        # Bad options are refused before any rows are read.
        covariance_type_of(self.covariance_type)
        checked_pooling(self.pooling)
        checked_mean_rank(self.mean_rank)

    @property
    def moments(self) -> Moments:
        """The statistics of an accumulator that is not empty."""
        if self.statistics is None:
            raise ValueError("There are no rows to fit.")
        if self.columns is None:
            return self.statistics
        columns = self.columns.merge(of_complete_rows(self.statistics))
        labels = self.labels or ()
        return with_gaps_filled(columns, self.statistics, labels, by_class(self.shrinkage, labels), self.ddof)

    def update(self, data: TrainingSet) -> Self:
        if data.missing or data.noise is not None or data.has_unlabeled:
            return self.update_from(lambda: [data])
        kind = covariance_type_of(self.covariance_type)
        check_size(kind, (len(data.labels), data.x.shape[1]), FIT_COPIES, device_dtype(data))
        moments = summarize(data, kind)
        return self.merge(dataclasses.replace(self, statistics=moments, columns=None, labels=data.labels))

    def update_from(self, source: Source) -> Self:
        """Adds rows that may have gaps or noise, and that `source` can yield again for each step of EM."""
        kind, data = covariance_type_of(self.covariance_type), next(iter(source()))
        shrinkage = by_class(self.shrinkage, data.labels)
        schedule = Schedule(shrinkage, as_count(self.max_steps, "max_steps"), self.tolerance, self.pooling)
        given, is_eager = data.dtype, is_concrete(data[:3], data.noise, schedule, jnp.zeros(()))
        dtype = working_dtype(data, is_eager=is_eager)
        classes, features = len(data.labels), data.x.shape[1]
        check_size(kind, (classes, features), EM_COPIES, dtype)
        shapes = classes, (classes, features), kind.layout.shape(classes, features)
        counts, means, scatter = (np.zeros(own, dtype) for own in shapes)
        empty = Moments(counts, means, scatter, kind.name, given, data.feature_names)
        fit = self.merge(dataclasses.replace(self, statistics=empty, columns=None, labels=data.labels))
        with allowing(dtype):
            pieces = Pieces(source, dtype, is_eager=is_eager)
            everyone = column_moments(pieces, classes + data.has_unlabeled)
            columns = everyone.of_classes(slice(classes))
            unlabeled = everyone.of_classes(slice(classes, None)) if data.has_unlabeled else None
            if data.noise is None and unlabeled is None and not kind.layout.dense:
                return fit.merge(dataclasses.replace(fit, statistics=empty, columns=columns))
            earlier = fit.moments
            if self.statistics is not None:
                columns = columns.merge(of_complete_rows(earlier))
            moments, info = expected_moments(pieces, columns, unlabeled, earlier, data.labels, schedule)
        return dataclasses.replace(fit, statistics=moments, columns=None, info=merge_info(self.info, info))

    def merge(self, other: "GaussianAccumulator") -> Self:
        if other.statistics is None:
            return self
        moments, columns = other.statistics, other.columns
        if self.statistics is not None:
            check_mergeable("labels", self.labels, other.labels)
            moments = merge_moments(self.statistics, moments)
        if self.columns is not None:
            columns = self.columns if columns is None else self.columns.merge(columns)
        info = merge_info(self.info, other.info)
        return dataclasses.replace(self, statistics=moments, columns=columns, labels=other.labels, info=info)

    def scaled(self, factor: float) -> Self:
        """The accumulator of the same rows with `factor` times the weights."""
        moments, columns = self.statistics and self.statistics.scaled(factor), self.columns
        if columns is not None:
            counts, seen, means, squares = columns
            columns = ColumnMoments(counts * factor, seen * factor, means, squares * factor)
        return dataclasses.replace(self, statistics=moments, columns=columns)

    def finish(self, priors: NamedInput | None = None) -> Any:
        return gaussian_from_moments(
            self.moments,
            shrinkage=self.shrinkage,
            ddof=self.ddof,
            pooling=self.pooling,
            mean_rank=self.mean_rank,
            priors=priors,
            labels=self.labels,
        )
