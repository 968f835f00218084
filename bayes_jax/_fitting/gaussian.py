"""Gaussian models from labeled rows."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, Self, final, overload

import jax
import jax.numpy as jnp
import numpy as np

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import default_float, is_concrete, namespace, nan_unless, widen
from bayes_jax._core.checks import as_count, host_value, require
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
from bayes_jax._fitting.em import FitInfo, Schedule, expected_moments
from bayes_jax._fitting.estimates import estimate
from bayes_jax._fitting.moments import Moments, merge_moments, summarize
from bayes_jax._fitting.observed_rows import Pieces, Source
from bayes_jax._fitting.training_set import TrainingSet, class_priors, training_set
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import Names, as_labels, describe_column
from bayes_jax._models.gaussian import Gaussian, assemble
from bayes_jax._noise.base import Noise


@overload
def fit_gaussian(
    x: ArrayInput, y: ArrayInput, *, return_info: Literal[False] = False, **options: Any
) -> Gaussian: ...


@overload
def fit_gaussian(
    x: ArrayInput, y: ArrayInput, *, return_info: Literal[True], **options: Any
) -> tuple[Gaussian, FitInfo]: ...


def fit_gaussian(  # type: ignore[misc]
    x: ArrayInput,
    y: ArrayInput,
    *,
    covariance_type: str = "full",
    shrinkage: NamedInput | str = 0.0,
    ddof: ArrayInput = 1,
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
) -> Gaussian | tuple[Gaussian, FitInfo]:
    """Fits a Gaussian to each class. A column that is constant over all rows is ignored.

    Args:
        x: `(..., d)`. A table's column names become `model.feature_names`.
        y: any labels, whose sorted distinct values become `model.labels`. With `num_classes`, indices.
        covariance_type: as in `gaussian`.
        shrinkage: `s` gives `(1 - s) Σ + s diag(pooled within-class variance)`. `"auto"` picks `s`
            for each class.
        ddof: the divisor is `rows - ddof` for each class, and `rows - C * ddof` when tied.
        priors: the class frequencies by default. They never change a covariance.
        weights: count as repeated rows.
        num_classes: makes the fit work under `jit`, `vmap` and `grad`. There, a class with no rows
            gets prior 0 and pooled parameters.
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
            the model is invalid instead.

    >>> model = bj.fit_gaussian([[0.0], [2.0], [7.0], [11.0]], ["low", "low", "high", "high"])
    >>> model.labels, model.means.tolist()
    (('high', 'low'), [[9.0], [1.0]])
    """
    data = training_set(x, y, weights, num_classes, labels, missing=missing, noise=noise, unlabeled=unlabeled)
    accumulator = GaussianAccumulator(covariance_type, shrinkage, ddof, max_steps, tolerance)
    return fit_and_report(accumulator, data, priors, return_info)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class GaussianAccumulator(Accumulator[Gaussian]):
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
    statistics: Moments | None = None
    columns: ColumnMoments | None = None
    """Of the rows with gaps that need no EM. They are not among the `statistics`."""
    labels: Names | None = None
    info: FitInfo | None = None

    def __post_init__(self) -> None:
        covariance_type_of(self.covariance_type)  # Refuses an unknown type before any rows are read.

    @property
    def moments(self) -> Moments:
        """The statistics of an accumulator that is not empty."""
        if self.statistics is None:
            raise ValueError("There are no rows to fit.")
        if self.columns is None:
            return self.statistics
        columns = self.columns.merge(of_complete_rows(self.statistics))
        labels = self.labels or ()
        return with_gaps_filled(
            columns, self.statistics, labels, _by_class(self.shrinkage, labels), self.ddof
        )

    def update(self, data: TrainingSet) -> Self:
        if data.missing or data.noise is not None or data.has_unlabeled:
            return self.update_from(lambda: [data])
        moments = summarize(data, covariance_type_of(self.covariance_type))
        return self.merge(dataclasses.replace(self, statistics=moments, columns=None, labels=data.labels))

    def update_from(self, source: Source) -> Self:
        """Adds rows that may have gaps or noise, and that `source` can yield again for each step of EM."""
        kind, data = covariance_type_of(self.covariance_type), next(iter(source()))
        shrinkage = _by_class(self.shrinkage, data.labels)
        schedule = Schedule(shrinkage, as_count(self.max_steps, "max_steps"), self.tolerance)
        given, is_eager = data.dtype, is_concrete(data[:3], data.noise, schedule, jnp.zeros(()))
        # Outside any trace, and on hardware that has it, work in float64 as the direct fit does.
        dtype = np.dtype(np.float64) if is_eager and kernels.has_float64() else given
        classes, features = len(data.labels), data.x.shape[1]
        shapes = classes, (classes, features), kind.layout.shape(classes, features)
        counts, means, scatter = (np.zeros(own, dtype) for own in shapes)
        empty = Moments(counts, means, scatter, kind.name, given, data.feature_names)
        fit = self.merge(dataclasses.replace(self, statistics=empty, columns=None, labels=data.labels))
        with jax.enable_x64(dtype == np.float64 or default_float() == np.float64):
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
        moments, columns = self.statistics, self.columns
        if moments is not None:
            moments = dataclasses.replace(
                moments, counts=moments.counts * factor, scatter=moments.scatter * factor
            )
        if columns is not None:
            counts, seen, means, squares = columns
            columns = ColumnMoments(counts * factor, seen * factor, means, squares * factor)
        return dataclasses.replace(self, statistics=moments, columns=columns)

    def finish(self, priors: NamedInput | None = None) -> Gaussian:
        return gaussian_from_moments(
            self.moments, shrinkage=self.shrinkage, ddof=self.ddof, priors=priors, labels=self.labels
        )


def _by_class(shrinkage: NamedInput | str, labels: Names) -> ArrayInput | str:
    return shrinkage if isinstance(shrinkage, str) else by_name(shrinkage, "shrinkage", labels)


def gaussian_from_moments(
    moments: Moments,
    *,
    shrinkage: NamedInput | str = 0.0,
    ddof: ArrayInput = 1,
    priors: NamedInput | None = None,
    labels: Iterable[Any] | None = None,
) -> Gaussian:
    """The model that `fit_gaussian` gives for the rows behind `moments`. It has the same arguments.

    >>> bj.gaussian_from_moments(bj.moments([[0.0], [4.0]], [0, 0], 1), ddof=0).covariances.tolist()
    [[[4.0]]]
    """
    if not isinstance(moments, Moments) or moments.counts.ndim != 1:
        raise ValueError("Expected one result of moments or merge_moments. Map over a stack with jax.vmap.")
    precision = moments.scatter.dtype
    if is_concrete(moments):
        moments = jax.tree.map(widen, moments)
    covariance_type = covariance_type_of(moments.covariance_type)
    names = as_labels(labels, len(moments.counts))
    xp = namespace(moments)
    require(
        xp.isfinite(moments.means).all() & xp.isfinite(moments.scatter).all(),
        "The rows or weights have NaN or infinity.",
    )
    traced = not is_concrete(moments, shrinkage, priors, ddof)
    priors = class_priors(moments.counts, priors, names, traced=traced)

    means, covariances, valid = estimate(moments, _by_class(shrinkage, names), ddof)
    return assemble(
        nan_unless(valid, means),
        covariances,
        priors,
        covariance_type=covariance_type,
        labels=names,
        dtype=jax.dtypes.canonicalize_dtype(moments.dtype),
        feature_names=moments.feature_names,
        given_dtype=precision,
        may_be_constant=True,
        advice=lambda index: _advice(moments, index),
    )


def _advice(moments: Moments, index: int) -> str:
    """Says why a fitted covariance is singular, and what to do about it."""
    moments = jax.tree.map(host_value, moments)
    rows = moments.layout.pool(moments.counts)[index]
    variances = moments.layout.diagonals(moments.scatter)
    constant = np.flatnonzero((variances[index] == 0) & variances.any(axis=0))
    cause = f"It comes from {rows:g} row{'s' * bool(rows != 1)} against {moments.means.shape[1]} features"
    if constant.size and rows > 1:
        cause += f", and {describe_column(int(constant[0]), moments.feature_names)} is constant in them"
    return f"{cause}. Pass shrinkage='auto' or a larger shrinkage, or use a simpler covariance_type."
