"""The public fits of Gaussian classes."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, overload

import jax

from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core.arrays import is_concrete, widen
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._families.gaussian.fitter import GaussianFitter, GaussianSums
from bayes_jax._families.gaussian.moments import Moments
from bayes_jax._families.gaussian.options import GaussianOptions
from bayes_jax._families.gaussian.sizes import FIT_COPIES, check_size
from bayes_jax._families.low_rank.fitter import LowRankFitter
from bayes_jax._fitting.convergence import MAX_STEPS, TOLERANCE, FitInfo
from bayes_jax._fitting.running import fit_model
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.names import as_labels
from bayes_jax._models.model import Model
from bayes_jax._noise.base import Noise
from bayes_jax._sources.source import Dataset, read_source
from bayes_jax._sources.training_set import Schema


@overload
def fit_gaussian(
    x: ArrayInput | Dataset, y: ArrayInput | str, *, return_info: Literal[False] = False, **options: Any
) -> Any: ...


@overload
def fit_gaussian(
    x: ArrayInput | Dataset, y: ArrayInput | str, *, return_info: Literal[True], **options: Any
) -> tuple[Any, FitInfo]: ...


@fits_collections(in_tasks=True)  # type: ignore[misc]
def fit_gaussian(  # type: ignore[misc]
    x: ArrayInput | Dataset,
    y: ArrayInput | str,
    *,
    covariance_type: str = "full",
    shrinkage: NamedInput | str | None = None,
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
        x: `(..., d)`. A table's column names become `model.feature_names`. It may come from `open_table`.
        y: any labels, whose sorted distinct values become `model.labels`. With `num_classes`, indices.
            For a table in a file, the name of its column of labels.
        covariance_type: as in `gaussian`; or `"low_rank"` or `"tied_low_rank"`, which are fitted by
            factor analysis and suit wide rows. Those take no `unlabeled` rows and no correlated noise.
        shrinkage: `s` gives `(1 - s) Σ + s diag(pooled within-class variance)`. `"auto"` picks `s`
            for each class. By default it is 0, or `"auto"` with `mean_rank="auto"`.
        ddof: the divisor is `rows - ddof` for each class, and `rows - C * ddof` when tied.
        rank: the number of factors of a low-rank type. By default the square root of `d`, and 16 at most.
        pooling: `p` gives each class `(1 - p) Σ + p Σ_pooled`, before shrinkage.
        mean_rank: keeps only the means' parts along this many of Fisher's discriminants. `"auto"` keeps
            those that stand above sampling noise, and at least one; or all, if the others are more than
            noise together. A tied model then has `.mean_rank`, and is scored in that small space.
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
    source = read_source(
        x, y, weights, num_classes, labels, missing=missing, noise=noise, unlabeled=unlabeled
    )
    fitter = gaussian_fitter(covariance_type, shrinkage, ddof, rank, pooling, mean_rank, max_steps, tolerance)
    return fit_model(fitter, source, priors, return_info)


def gaussian_fitter(covariance_type: str, *options: Any) -> GaussianOptions:
    """The fitter for that type. The `options` are the other fields of `GaussianOptions`, in order."""
    fitter = (LowRankFitter if covariance_type in LowRank.names else GaussianFitter)(
        covariance_type, *options
    )
    if fitter.rank is not None and covariance_type not in LowRank.names:
        raise ValueError(
            f"rank is for covariance_type 'low_rank' or 'tied_low_rank', not {covariance_type!r}. "
            "For the rank of the means, pass mean_rank."
        )
    return dataclasses.replace(fitter, shrinkage=_shrinkage(fitter.shrinkage, fitter.mean_rank))


def _shrinkage(given: NamedInput | str | None, mean_rank: int | str | None) -> NamedInput | str:
    """Discriminants favor the directions whose variance came out too low, so they need it most."""
    if given is None:
        return "auto" if isinstance(mean_rank, str) else 0.0
    return given


def gaussian_from_moments(
    moments: Moments,
    *,
    shrinkage: NamedInput | str | None = None,
    ddof: ArrayInput = 1,
    pooling: ArrayInput = 0.0,
    mean_rank: int | str | None = None,
    priors: NamedInput | None = None,
    labels: Iterable[Any] | None = None,
) -> Model:
    """The model that `fit_gaussian` gives for the rows behind `moments`. It has the same arguments.

    >>> bj.gaussian_from_moments(bj.moments([[0.0], [4.0]], [0, 0], 1), ddof=0).covariances.tolist()
    [[[4.0]]]
    """
    if not isinstance(moments, Moments) or moments.counts.ndim != 1:
        raise ValueError("Expected one result of moments or merge_moments. Map over a stack with jax.vmap.")
    precision = moments.scatter.dtype
    kind = covariance_type_of(moments.covariance_type)
    check_size(kind, moments.means.shape, FIT_COPIES, None if is_concrete(moments) else precision)
    if moments.weight_sums is not None:
        wide: Any = jax.tree.map(widen, moments) if is_concrete(moments) else moments
        moments = wide.scaled(wide.weight_sums.factor())
    names = as_labels(labels, len(moments.counts))
    dtype = jax.dtypes.canonicalize_dtype(moments.dtype)
    return GaussianFitter(
        kind.name,
        _shrinkage(shrinkage, mean_rank),
        ddof,
        pooling=pooling,
        mean_rank=mean_rank,
        schema=Schema(names, moments.feature_names, moments.means.shape[1], dtype),
        summary=GaussianSums(moments, None, precision),
    ).model(priors)
