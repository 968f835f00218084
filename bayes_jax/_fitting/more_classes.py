"""Fits new classes beside a model's own, which are not fitted again."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from bayes_jax._core.arrays import is_concrete, safe_divide, widen
from bayes_jax._core.checks import one_key, require
from bayes_jax._core.points import rounded
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._fitting.accumulator import Accumulator, warn_unless_converged
from bayes_jax._fitting.binned import BinAccumulator
from bayes_jax._fitting.column_moments import ColumnMoments, wide_column_moments
from bayes_jax._fitting.counts import CountAccumulator, checked_smoothing
from bayes_jax._fitting.gaussian import GaussianAccumulator, gaussian_accumulator
from bayes_jax._fitting.mixture.accumulator import MixtureAccumulator
from bayes_jax._fitting.rates import MultinomialAccumulator, PoissonAccumulator
from bayes_jax._fitting.shrinkage import blend, by_class, shrinkage_amount
from bayes_jax._fitting.tallies import largest_codes
from bayes_jax._fitting.training_set import TrainingSet, class_priors, labeled
from bayes_jax._fitting.widening import (
    Smoothing,
    categories_with_unseen,
    with_more_bins,
    with_more_categories,
    with_wider_span,
)
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array
from bayes_jax._inputs.names import describe_column, first_few
from bayes_jax._inputs.rows import Features, read_rows
from bayes_jax._models.base import Family, Model, check_model
from bayes_jax._models.calibrated import refuse_calibrated
from bayes_jax._models.class_sets import appended
from bayes_jax._models.gaussian import Gaussian, assemble
from bayes_jax._models.noisy_classes import noise_by_block
from bayes_jax._models.priors import prior_roots
from bayes_jax._noise.base import NoiseInput
from bayes_jax._scoring.inputs import as_rows

M = TypeVar("M", bound=Model)
REMEDY = "Pass shrinkage='auto', which borrows the variances of the model's classes."


class _Options(NamedTuple):
    shrinkage: Any
    ddof: Any
    smoothing: Any
    key: Any
    priors: np.ndarray
    """Those of all classes, old and then new."""


def add_classes(
    model: M,
    x: ArrayInput,
    y: ArrayInput,
    priors: NamedInput | None,
    *,
    shrinkage: NamedInput | str | None = None,
    ddof: ArrayInput = 1,
    smoothing: ArrayInput = 1.0,
    weights: ArrayInput | None = None,
    labels: Iterable[Any] | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Any = None,
) -> M:
    """The model with the classes in `y` appended, each fitted to its rows. It cannot be traced.

    A tied covariance stays as it is, so with one, a row is enough for a class. The span of reduced-rank
    means, the categories and the bins grow where a new class lies outside them.

    Args:
        x: rows of the new classes only, with the model's columns.
        y: their labels, none of which may be the model's.
        priors: those of all classes, old and then new, or a dict by label. None makes them equal. A model
            does not keep its count of rows, so they cannot be worked out.
        shrinkage: as in the model's fit, and with its default. Dense and diagonal covariances shrink
            toward the variances of the model's classes.
        smoothing: as in the fit. It pulls Poisson rates toward the mean of all classes, old and new.
        labels: the new classes in the order wanted.
        key: for mixtures.

    The other arguments are those of `fit_gaussian` and `fit_categorical`.

    >>> model = bj.gaussian([[0.0], [4.0]], 1.0, covariance_type="tied_spherical", labels=["a", "b"])
    >>> wider = bj.add_classes(model, [[9.0]], ["c"], [0.4, 0.4, 0.2])
    >>> bj.to_labels(wider, bj.decide(wider, [[3.0], [8.0]])).tolist()
    ['b', 'c']
    """
    check_model(model)
    refuse_calibrated(model, "add_classes", "Pass model.base, and calibrate the result.")
    if not is_concrete(model, x, y, weights, noise, jax.numpy.zeros(())):
        raise ValueError("add_classes changes the model's labels and shapes, so call it outside jit.")
    for _, family in model.blocks:
        if family.file_name not in _FITS or (family.log_proportions() is not None and _is_tied(family)):
            raise ValueError(
                "add_classes cannot extend Student-t classes, custom ones, or mixtures with a tied "
                "covariance. Fit or build the model again, with all its classes."
            )
    data = labeled(Features(as_rows(model, x), model.feature_names, None), y, weights, None, labels)
    if known := set(data.labels) & set(model.labels):
        raise ValueError(f"The model already has {first_few(known)}. Drop those with select_classes first.")
    roots = prior_roots(priors, model.labels + data.labels, model.dtype)
    if (categories := categories_with_unseen(model, x, data)) != model.categories:
        data = data._replace(x=read_rows(x, model.feature_names, categories).reshape(data.x.shape))  # type: ignore[union-attr]
    data = data._replace(categories=categories)
    options, families, others = (
        _Options(shrinkage, ddof, smoothing, key, np.asarray(roots, float) ** 2),
        [],
        [],
    )
    for (columns, family), own in zip(model.blocks, noise_by_block(model, noise, x), strict=True):
        if own is not None and family.ellipsoids() is None:
            raise ValueError("A fit takes noise in Gaussian columns only.")
        block = (data if family is model else data.select(columns))._replace(missing=missing, noise=own)
        _check_ignored_columns(family, block)
        old, new = _FITS[family.file_name](family, block, options)
        families.append(old)
        others.append(new)
    return appended(model.with_blocks(families), others, roots)  # type: ignore[return-value]


def _check_ignored_columns(family: Family, data: TrainingSet) -> None:
    """The model has no spread to measure a difference by. One in a minority of rows stays ignored."""
    if (gaussians := family.ellipsoids()) is None or not (
        ignored := np.flatnonzero(~np.asarray(gaussians.used))
    ).size:
        return
    constants, count = np.asarray(gaussians.means)[0, ignored], len(data.labels)
    data = data.select(tuple(ignored.tolist())).with_labels_on_host()
    votes = np.zeros((count, len(ignored)))
    for piece in data.dense_pieces():
        with np.errstate(over="ignore"):
            x = np.asarray(piece.x).astype(constants.dtype)
        signs = np.where(np.isnan(x), 0, np.where(x == constants, -1, 1))
        np.add.at(votes, piece.classes, signs * np.asarray(piece.weights)[:, None])
    require(
        votes <= 0,
        lambda c, j: (
            f"The model ignores {describe_column(j, data.feature_names)}, which was constant, but class "
            f"{data.labels[c]!r} differs there. To use it, fit all classes again with it in categorical or "
            f"binned of fit_independent. To go on ignoring it, set it to {constants[j]!s} in the new rows."
        ),
    )


def _is_tied(family: Any) -> bool:
    return family.ellipsoids().covariance.tied


def _fitted(accumulator: Accumulator[Any], data: TrainingSet) -> Any:
    accumulator = accumulator.update(data)
    warn_unless_converged(accumulator.info)
    return accumulator.finish()


def _seen_moments(data: TrainingSet) -> ColumnMoments:
    """Each class's moments of the values seen, in float64. Noise adds nothing to a mean."""
    columns = wide_column_moments(data, is_eager=True)
    class_priors(columns.counts, None, data.labels, traced=False)
    columns.check_seen(data.labels, data.feature_names)
    return columns


def _gaussian(family: Gaussian, data: TrainingSet, options: _Options) -> Gaussian:
    if family.covariance.tied:
        means = np.where(family.used, _seen_moments(data).means, family.means[:1])
        return family.with_parameters(rounded(means, family.dtype), family.covariance, labels=data.labels)
    shrinkage = 0.0 if options.shrinkage is None else options.shrinkage
    if isinstance(covariance := family.covariance, LowRank):
        fit = gaussian_accumulator(covariance.name, shrinkage, options.ddof, rank=covariance.rank)
        return _with_same_columns(_fitted(fit, data), family)
    return _with_same_columns(_own_covariances(family, data, shrinkage, options.ddof), family)


def _own_covariances(family: Gaussian, data: TrainingSet, shrinkage: Any, ddof: ArrayInput) -> Gaussian:
    accumulator = GaussianAccumulator(family.covariance_type, shrinkage, ddof).update(data)
    warn_unless_converged(accumulator.info)
    moments, wide = jax.tree.map(widen, accumulator.moments), family.widened()
    class_priors(moments.counts, None, data.labels, traced=False)
    layout, dof = moments.layout, np.maximum(moments.counts - as_array(ddof, "ddof"), 0)
    own = layout.isolate(safe_divide(moments.scatter, layout.per_matrix(dof)), wide.used, 0.0)
    target = np.average(wide.covariance.variances(), axis=0, weights=wide.priors, keepdims=True) * wide.used
    amount = shrinkage_amount(own, dof, target, by_class(shrinkage, data.labels), layout, within_em=False)
    return assemble(
        np.where(wide.used, moments.means, wide.means[:1]),
        blend(own, layout.from_diagonals(target), amount, layout),
        None,
        covariance_type=covariance_type_of(family.covariance_type),
        labels=data.labels,
        dtype=family.dtype,
        feature_names=data.feature_names,
        advice=lambda _: REMEDY,
    )


def _with_same_columns(new: Any, family: Any) -> Any:
    """A column that the model reads must vary in the new classes too."""
    require(
        new.ellipsoids().used | ~family.ellipsoids().used,
        lambda j: (
            f"The {describe_column(j, family.feature_names)} is constant in the new rows, and not in the "
            f"model. Add rows in which it varies. {REMEDY * (family.covariance_type != LowRank.names[0])}"
        ),
    )
    return new


def _reduced_rank(family: Any, data: TrainingSet, options: _Options) -> tuple[Family, Family]:
    wider, coordinates = with_wider_span(family, _seen_moments(data))
    return wider, wider.with_span(wider.basis, coordinates, labels=data.labels)


def _mixture(family: Any, data: TrainingSet, options: _Options) -> Family:
    if not family.core.used.all():
        raise ValueError("add_classes cannot extend mixtures that ignore a column. Drop it with marginalize.")
    key = one_key(options.key, "A mixture's start")
    shrinkage = "auto" if options.shrinkage is None else options.shrinkage
    fit = MixtureAccumulator(family.num_components, key, family.covariance_type, shrinkage)
    return _with_same_columns(_fitted(fit, data), family)


def _discrete(family: Any, data: TrainingSet, options: _Options) -> Family:
    try:
        fit = CountAccumulator(type(family), family.sizes, options.smoothing, has_all_classes=False)
        return _fitted(fit, data)
    except ValueError as error:
        if all((largest_codes(piece) < family.sizes).all() for piece in data.dense_pieces()):
            raise
        remedy = (
            "A binary column cannot grow, so fit the model with fit_categorical."
            if family.fixed_size
            else "To add a category that has a name, pass the values in place of their codes."
        )
        raise ValueError(f"{error} {remedy}") from None


def _smoothing(data: TrainingSet, options: _Options) -> Smoothing:
    """The old classes are taken to have had rows in the proportion of the priors."""
    old, new = np.split(options.priors, [-len(data.labels)])
    rows = np.sum(data.with_labels_on_host().weights) * old / max(new.sum(), 1e-30)  # type: ignore[arg-type]
    return Smoothing(float(checked_smoothing(options.smoothing)[0]), rows)


def _categorical(family: Any, data: TrainingSet, options: _Options) -> tuple[Family, Family]:
    wider = with_more_categories(family, data, _smoothing(data, options))
    return wider, _discrete(wider, data, options)


def _binned(family: Any, data: TrainingSet, options: _Options) -> tuple[Family, Family]:
    wider = with_more_bins(family, data, _smoothing(data, options))
    return wider, _fitted(BinAccumulator(smoothing=options.smoothing, bins=jax.device_get(wider.bins)), data)


def _poisson(family: Any, data: TrainingSet, options: _Options) -> Family:
    return _fitted(PoissonAccumulator(options.smoothing, np.asarray(family.rates, np.float64)), data)


_FITS: dict[str | None, Callable[[Any, TrainingSet, _Options], tuple[Family, Family]]] = {
    "gaussian": lambda old, data, options: (old, _gaussian(old, data, options)),
    "reduced_rank_gaussian": _reduced_rank,
    "gaussian_mixture": lambda old, data, options: (old, _mixture(old, data, options)),
    "bernoulli": lambda old, data, options: (old, _discrete(old, data, options)),
    "categorical": _categorical,
    "multinomial": lambda old, data, options: (old, _fitted(MultinomialAccumulator(options.smoothing), data)),
    "poisson": lambda old, data, options: (old, _poisson(old, data, options)),
    "binned": _binned,
}
"""By each family's name: the family with room for the new classes, and those classes, to be appended."""
