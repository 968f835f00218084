"""Builds Gaussian models, and refuses parameters that would give plausible wrong answers."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from bayes_jax._core.arrays import (
    AnyArray,
    ArrayInput,
    PriorsInput,
    as_array,
    float_dtype,
    is_concrete,
    namespace,
    nan_unless,
    narrow,
    widen,
)
from bayes_jax._core.checks import require
from bayes_jax._core.linalg import diagonal, invert_lower, is_symmetric
from bayes_jax._inputs.schema import Names, as_labels, describe_column
from bayes_jax._models.covariance import Structure, structure_of
from bayes_jax._models.gaussian import Gaussian
from bayes_jax._models.priors import prior_roots
from bayes_jax._models.whitening import DenseWhitening, Whitening


def gaussian(
    means: ArrayInput,
    covariances: ArrayInput,
    priors: PriorsInput | None = None,
    *,
    covariance_type: str = "full",
    labels: Iterable[Any] | None = None,
) -> Gaussian:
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
    structure = structure_of(covariance_type)
    means, covariances = _checked_shapes(means, covariances, structure, "covariances")
    return assemble(
        widen(means),
        structure.stack(widen(covariances), means.shape[1]),
        priors,
        structure=structure,
        labels=as_labels(labels, len(means)),
        dtype=float_dtype(means, covariances),
        known_to=covariances.dtype if covariances.dtype.kind not in "iub" else None,
    )


def gaussian_from_cholesky(
    means: ArrayInput,
    factors: ArrayInput,
    priors: PriorsInput | None = None,
    *,
    labels: Iterable[Any] | None = None,
) -> Gaussian:
    """A full-covariance model from lower triangular `factors` `(C, d, d)`, with `Σ = L L'`.

    The covariances are never formed, so this keeps digits that `gaussian` would lose. The other
    arguments are those of `gaussian`.

    >>> bj.gaussian_from_cholesky([[0.0, 0.0]], [[[2.0, 0.0], [1.0, 1.0]]]).covariances.tolist()
    [[[4.0, 2.0], [2.0, 2.0]]]
    """
    structure = structure_of("full")
    means, factors = _checked_shapes(means, factors, structure, "factors")
    dtype, names = float_dtype(means, factors), as_labels(labels, len(means))
    means, factors = widen(means), widen(factors)
    xp = namespace(factors)
    lower = xp.tril(factors)
    valid = require(
        (xp.isfinite(factors) & (factors == lower)).all(axis=(1, 2)) & (diagonal(factors) != 0).all(axis=1),
        lambda c: (
            f"The factor of class {names[c]!r} must be finite and lower triangular, "
            "with no zero on its diagonal. Transpose an upper factor."
        ),
    )
    valid &= _finite_means(means, names, dtype)
    whitening = DenseWhitening(invert_lower(lower))
    valid &= require(
        _inflation(whitening, (lower**2).sum(axis=-1)) < _storage_limit(dtype),
        lambda c: f"The factor of class {names[c]!r} is too close to singular for {dtype}.{_x64_hint(dtype)}",
    )
    used = np.ones(means.shape[1], bool)
    return _model(means, whitening, used, valid, priors, structure, names, None, dtype)


def assemble(
    means: Float[AnyArray, "classes d"],
    covariances: Float[AnyArray, "stack ..."],
    priors: PriorsInput | None,
    *,
    structure: Structure,
    labels: Names,
    dtype: np.dtype,
    feature_names: Names | None = None,
    known_to: np.dtype | None = None,
    advice: Callable[[int], str] = lambda _: "Add a small multiple of each variance to its diagonal.",
) -> Gaussian:
    """Checks and factors widened parameters.

    `known_to` is the precision that the covariances had before they were widened, and `advice`
    says what to do about a singular one.
    """
    form, xp = structure.form, namespace(covariances)
    axes = tuple(range(1, covariances.ndim))

    def subject(c: int) -> str:
        return "The shared covariance" if structure.tied else f"The covariance of class {labels[c]!r}"

    valid = require(xp.isfinite(covariances).all(axis=axes), lambda c: f"{subject(c)} has NaN or infinity.")
    valid &= _finite_means(means, labels, dtype)
    used = (form.diagonals(covariances) != 0).any(axis=0)
    valid &= require(
        used | (means == means[0]).all(axis=0),
        lambda j: (
            f"The {describe_column(j, feature_names)} is constant within every class but differs "
            "between them, so it alone decides. Drop it if it leaks the label, or else add noise to it."
        ),
    )
    valid &= require(used.any(), lambda: f"{subject(0)} is zero: no column varies. {advice(0)}")
    if form is DenseWhitening:
        valid &= require(is_symmetric(covariances), lambda c: f"{subject(c)} is not symmetric.")
    loose = (covariances == form.isolate(covariances, used, 0.0)).all(axis=axes)

    covariances = form.isolate(covariances, used, 1.0)
    covariances = structure.stack(structure.unstack(covariances, used), means.shape[1])
    whitening = form.of(covariances)
    inflation = _inflation(whitening, form.diagonals(covariances))
    # Rounding leaves many singular matrices positive, by about the precision that they were given in.
    precision = np.dtype(np.float32 if known_to is not None and known_to.itemsize <= 4 else covariances.dtype)
    floor = 8 * np.finfo(precision).eps
    valid &= require(
        loose & (inflation * floor < 1 if form is DenseWhitening else xp.isfinite(inflation)),
        lambda c: f"{subject(c)} is singular or not positive definite. {advice(c)}",
    )
    valid &= require(
        inflation < _storage_limit(dtype),
        lambda c: f"{subject(c)} is too close to singular for {dtype}. {advice(c)}{_x64_hint(dtype)}",
    )
    return _model(means, whitening, used, valid, priors, structure, labels, feature_names, dtype)


def _finite_means(means: Float[AnyArray, "classes d"], labels: Names, dtype: np.dtype) -> Bool[AnyArray, ""]:
    return require(
        (abs(means) <= np.finfo(dtype).max).all(axis=1),
        lambda c: f"The mean of class {labels[c]!r} has NaN or infinity in {dtype}.",
    )


def _inflation(whitening: Whitening, variances: Float[AnyArray, "stack d"]) -> Float[AnyArray, " stack"]:
    """The trace of the inverse correlation matrix, less `d`: a condition number that is free of units."""
    return (whitening.precision_diagonals() * variances - 1).sum(axis=-1)


def _storage_limit(dtype: np.dtype) -> float:
    """A whitened row is off by about `eps * sqrt(inflation)`, and this keeps that under 1e-3."""
    return (1e-3 / float(np.finfo(dtype).eps)) ** 2


def _x64_hint(dtype: np.dtype) -> str:
    hint = " As it is, it needs x64: call jax.config.update('jax_enable_x64', True) and pass float64 arrays."
    return hint if dtype == np.float32 else ""


def _checked_shapes(
    means: ArrayInput, matrices: ArrayInput, structure: Structure, name: str
) -> tuple[AnyArray, AnyArray]:
    means, matrices = as_array(means, "means"), as_array(matrices, name)
    if means.ndim != 2 or means.size == 0:
        raise ValueError(f"means must have shape (classes, features); got {means.shape}.")
    expected = structure.shape(*means.shape)
    if matrices.shape != expected:
        raise ValueError(
            f"With means of shape {means.shape} and covariance_type={structure.name!r}, "
            f"{name} must have shape {expected}; got {matrices.shape}."
        )
    return means, matrices


def _model(
    means: Float[AnyArray, "classes d"],
    whitening: Whitening,
    used: Bool[AnyArray, " d"],
    valid: Bool[AnyArray, ""],
    priors: PriorsInput | None,
    structure: Structure,
    labels: Names,
    feature_names: Names | None,
    dtype: np.dtype,
) -> Gaussian:
    limits = np.finfo(dtype)
    scales = abs(whitening.diagonals(whitening.factors))
    valid &= require(
        (scales > limits.tiny / limits.eps) & (scales < limits.max * limits.eps),
        lambda _, j: (
            f"The spread of {describe_column(j, feature_names)} is beyond the range of {dtype}. "
            f"Change its unit.{_x64_hint(dtype)}"
        ),
    )
    valid &= require(
        abs(means) * limits.eps * scales * used < 1,
        lambda c, j: (
            f"Class {labels[c]!r} is narrower in {describe_column(j, feature_names)} than {dtype} can "
            f"resolve so far from 0. Center that column.{_x64_hint(dtype)}"
        ),
    )
    means = nan_unless(valid, means)
    remainders = means - means.astype(dtype) if is_concrete(means) else jnp.zeros_like(means)
    return Gaussian(
        means=narrow(means, dtype),
        mean_remainders=narrow(remainders, dtype),
        inverse_factors=narrow(structure.unstack(whitening.factors, used), dtype),
        column_mask=narrow(used, dtype),
        prior_roots=prior_roots(priors, labels, dtype),
        covariance_type=structure.name,
        labels=labels,
        feature_names=feature_names,
    )
