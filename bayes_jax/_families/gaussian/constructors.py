"""Builds Gaussian classes from means and covariances that the user gives."""

from collections.abc import Iterable
from typing import Any

from bayes_jax._core.arrays import (
    AnyArray,
    float_dtype,
    widen,
)
from bayes_jax._covariance.checks import Naming, invert_factors
from bayes_jax._covariance.types import FULL, CovarianceType, covariance_type_of
from bayes_jax._families.gaussian.density import assemble, from_covariance
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.matching import by_name, names_of
from bayes_jax._inputs.names import Names, as_labels, as_names
from bayes_jax._models.model import Model


def gaussian(
    means: ArrayInput,
    covariances: ArrayInput,
    priors: NamedInput | None = None,
    *,
    covariance_type: str = "full",
    labels: Iterable[Any] | None = None,
) -> Model:
    """A model whose classes are Gaussian.

    Args:
        means: `(C, d)`.
        covariances: in the shape that `covariance_type` sets. A column with variance 0 and the
            same mean in every class is ignored.
        priors: `(C,)`, or a dict by label. Equal by default; zeros are allowed.
        covariance_type: `"full"` (C, d, d), `"tied"` (d, d), `"diag"` (C, d), `"tied_diag"` (d,),
            `"spherical"` (C,) or `"tied_spherical"` (). It is never guessed from the shape.
        labels: a name for each class. `0..C-1` by default.

    Returns:
        A `Model` that also has `.means`, `.covariances` and `.covariance_type`.

    Raises:
        ValueError: for a bad shape, or a bad value that is not traced. Bad traced values give a
            model that scores NaN and decides `INVALID`.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.decide(model, [[0.9], [1.1]]).tolist()
    [0, 1]
    """
    kind = covariance_type_of(covariance_type)
    means, covariances, names = _checked_shapes(means, covariances, labels, kind, "covariances")
    density = assemble(
        widen(means),
        kind.to_stack(widen(covariances), means.shape[1]),
        kind,
        Naming(names, None, float_dtype(means, covariances)),
        given_dtype=covariances.dtype if covariances.dtype.kind not in "iub" else None,
    )
    return Model.of(density, priors, names)


def gaussian_from_cholesky(
    means: ArrayInput,
    factors: ArrayInput,
    priors: NamedInput | None = None,
    *,
    labels: Iterable[Any] | None = None,
) -> Model:
    """A full-covariance model from lower triangular `factors` `(C, d, d)`, with `Σ = L L'`.

    The covariances are never formed, so this keeps digits that `gaussian` would lose. The other
    arguments are those of `gaussian`.

    >>> bj.gaussian_from_cholesky([[0.0, 0.0]], [[[2.0, 0.0], [1.0, 1.0]]]).covariances.tolist()
    [[[4.0, 2.0], [2.0, 2.0]]]
    """
    means, factors, names = _checked_shapes(means, factors, labels, FULL, "factors")
    naming = Naming(names, None, float_dtype(means, factors))
    covariance, valid = invert_factors(widen(means), widen(factors), naming)
    return Model.of(from_covariance(widen(means), covariance, valid, naming), priors, names)


def class_names(means: ArrayInput, labels: Names | None) -> Names | None:
    """The names by which the other parameters are matched to the rows of `means`."""
    return labels or names_of(means, -2)


def _checked_shapes(
    given: ArrayInput,
    matrices: ArrayInput,
    labels: Iterable[Any] | None,
    covariance_type: CovarianceType,
    name: str,
) -> tuple[AnyArray, AnyArray, Names]:
    """Also puts parameters that carry names in the order of the labels, and of the columns of the means."""
    labels = None if labels is None else as_names(labels, None, "labels")
    means = by_name(given, "means", labels, None)
    axes = [class_names(given, labels)] * (not covariance_type.tied)
    matrices = by_name(matrices, name, *axes, *[names_of(given)] * covariance_type.kind.feature_axes)
    if means.ndim != 2 or means.size == 0:
        raise ValueError(f"means must have shape (classes, features); got {means.shape}.")
    expected = covariance_type.shape(*means.shape)
    if matrices.shape != expected:
        raise ValueError(
            f"With means of shape {means.shape} and covariance_type={covariance_type.name!r}, "
            f"{name} must have shape {expected}; got {matrices.shape}."
        )
    return means, matrices, as_labels(labels, len(means))
