"""Factors covariances, and refuses parameters that would give plausible wrong answers.

Each check raises `ValueError` on values that are known. On traced values it gives a flag instead.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from bayes_jax._core.arrays import AnyArray, as_float, in_common_dtype, is_concrete, namespace
from bayes_jax._core.checks import require
from bayes_jax._core.linalg import diagonal, invert_lower, is_symmetric
from bayes_jax._covariance.base import Covariance
from bayes_jax._covariance.dense import Dense
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._covariance.triangular import Triangular
from bayes_jax._covariance.types import CovarianceType
from bayes_jax._inputs.names import Names, describe_column

MAX_LOW_RANK_ROUNDING = 1e-2
"""In float32, this admits a variance that is 1e-10 of what the loadings add."""


@dataclasses.dataclass(frozen=True)
class Naming:
    """What the messages call the classes and the columns, and the precision that the model will have."""

    labels: Names
    feature_names: Names | None
    dtype: np.dtype

    def covariance(self, index: int, tied: bool) -> str:
        return "The shared covariance" if tied else f"The covariance of class {self.labels[index]!r}"


def factor_covariances(
    means: Float[AnyArray, "classes d"],
    matrices: Float[AnyArray, "stack ..."],
    covariance_type: CovarianceType,
    naming: Naming,
    given_dtype: np.dtype | None,
    advice: Callable[[int], str],
) -> tuple[Covariance, Any]:
    """`given_dtype` is what the matrices had before they were widened. `advice` is for a singular one."""
    layout = covariance_type.layout
    xp = namespace(matrices)
    dtype = naming.dtype
    axes = tuple(range(1, matrices.ndim))

    def subject(c: int) -> str:
        return naming.covariance(c, covariance_type.tied)

    valid = require(xp.isfinite(matrices).all(axis=axes), lambda c: f"{subject(c)} has NaN or infinity.")
    valid &= _finite_means(means, naming.labels, dtype)
    used = (layout.diagonals(matrices) != 0).any(axis=0)
    valid &= _constants_are_common(means, used, naming)
    if layout.dense:
        valid &= require(is_symmetric(matrices), lambda c: f"{subject(c)} is not symmetric.")
    constants_are_uncorrelated = (matrices == layout.isolate(matrices, used, 0.0)).all(axis=axes)

    covariance = covariance_type.factor(matrices, used)
    variances = layout.diagonals(layout.isolate(covariance_type.constrain(matrices, used), used, 1.0))
    inflation = _inflation(covariance, variances)
    # Rounding leaves many singular matrices positive, by about the precision that they were given in.
    is_single = given_dtype is not None and given_dtype.itemsize <= 4
    floor = 8 * float(np.finfo(np.float32 if is_single else matrices.dtype).eps)
    valid &= require(
        constants_are_uncorrelated & (inflation * floor < 1 if layout.dense else xp.isfinite(inflation)),
        lambda c: f"{subject(c)} is singular or not positive definite. {advice(c)}",
    )
    valid &= require(
        inflation < _storage_limit(dtype),
        lambda c: f"{subject(c)} is too close to singular for {dtype}. {advice(c)}{_x64_hint(dtype)}",
    )
    return covariance, valid & _is_representable(means, covariance, naming)


def factor_low_rank(
    means: Float[AnyArray, "classes d"],
    loadings: Float[AnyArray, "stack d r"],
    variances: Float[AnyArray, "stack d"],
    tied: bool,
    naming: Naming,
    advice: Callable[[int], str],
) -> tuple[Covariance, Any]:
    """Takes the parts of `loadings loadings' + diag(variances)`."""
    xp = namespace(loadings, variances)
    dtype = naming.dtype
    valid = require(
        xp.isfinite(loadings).all(axis=(1, 2)) & xp.isfinite(variances).all(axis=1),
        lambda c: f"{naming.covariance(c, tied)} has NaN or infinity.",
    )
    valid &= _finite_means(means, naming.labels, dtype)
    used = (variances != 0).any(axis=0) | (loadings != 0).any(axis=(0, 2))
    valid &= _constants_are_common(means, used, naming)
    valid &= require(
        (variances > 0) | ~used[None],
        lambda c, j: (
            f"{naming.covariance(c, tied)} needs a positive variance of its own in "
            f"{describe_column(j, naming.feature_names)}. {advice(c)}"
        ),
    )
    scales = xp.where(variances > 0, variances, 1) ** -0.5
    whitened = loadings * scales[..., None]
    # Rounding a value moves it by this share of the deviation that is its own.
    valid &= require(
        (whitened**2).sum(axis=-1) * float(np.finfo(dtype).eps) ** 2 < MAX_LOW_RANK_ROUNDING**2,
        lambda c, j: (
            f"{naming.covariance(c, tied)} is too close to singular for {dtype}: in "
            f"{describe_column(j, naming.feature_names)}, its variance is nothing beside its loadings. "
            f"{advice(c)}{_x64_hint(dtype)}"
        ),
    )
    scales, whitened = (stack[0] if tied else stack for stack in (scales, whitened))
    covariance = LowRank(scales, whitened, as_float(xp.asarray(used), scales), tied)
    return covariance, valid & _is_representable(means, covariance, naming)


def invert_factors(
    means: Float[AnyArray, "classes d"], factors: Float[AnyArray, "classes d d"], naming: Naming
) -> tuple[Covariance, Any]:
    """Takes Cholesky factors in place of covariances."""
    xp = namespace(factors)
    labels = naming.labels
    dtype = naming.dtype
    lower = xp.tril(factors)
    valid = require(
        (xp.isfinite(factors) & (factors == lower)).all(axis=(1, 2)) & (diagonal(factors) != 0).all(axis=1),
        lambda c: (
            f"The factor of class {labels[c]!r} must be finite and lower triangular, "
            "with no zero on its diagonal. Transpose an upper factor."
        ),
    )
    valid &= _finite_means(means, labels, dtype)
    covariance = Dense.from_factors(invert_lower(lower), np.ones(means.shape[1], bool), tied=False)
    valid &= require(
        _inflation(covariance, (lower**2).sum(axis=-1)) < _storage_limit(dtype),
        lambda c: (
            f"The factor of class {labels[c]!r} is too close to singular for {dtype}.{_x64_hint(dtype)}"
        ),
    )
    return covariance, valid & _is_representable(means, covariance, naming)


def _constants_are_common(
    means: Float[AnyArray, "classes d"], used: Bool[AnyArray, " d"], naming: Naming
) -> Bool[AnyArray, ""]:
    return require(
        used | (means == means[:1]).all(axis=0),
        lambda j: (
            f"The {describe_column(j, naming.feature_names)} is constant within every class but differs "
            "between them, so it alone decides. Drop it if it leaks the label, or else add noise to it."
        ),
    )


def _is_representable(
    means: Float[AnyArray, "classes d"], covariance: Covariance, naming: Naming
) -> Bool[AnyArray, ""]:
    dtype = naming.dtype
    eps, tiny, largest = (float(getattr(np.finfo(dtype), name)) for name in ("eps", "tiny", "max"))
    scales = covariance.scales()
    in_range = require(
        (scales > tiny / eps) & (scales < largest * eps),
        lambda _, j: (
            f"The spread of {describe_column(j, naming.feature_names)} is beyond the range of {dtype}. "
            f"Change its unit.{_x64_hint(dtype)}"
        ),
    )
    means, scales, mask = in_common_dtype(means, scales, covariance.column_mask)
    is_resolved = namespace(means).abs(means) * eps * scales * mask[None] < 1
    if is_concrete(means, covariance) and not is_resolved.all():
        is_resolved |= _is_resolved_once_centered(np.asarray(means), covariance, eps)
    return in_range & require(
        is_resolved,
        lambda c, j: (
            f"Class {naming.labels[c]!r} is narrower in {describe_column(j, naming.feature_names)} than "
            f"{dtype} can resolve so far from 0. Center that column.{_x64_hint(dtype)}"
        ),
    )


def _is_resolved_once_centered(
    means: Float[np.ndarray, "classes d"], covariance: Covariance, eps: float
) -> Bool[np.ndarray, "classes d"]:
    """Known means keep their remainders, and wide rows are measured from the means' corner.

    So a component, or what the other columns leave of a class, may be narrower than a step of the dtype. The
    column as a whole may not, since samples and rows on a device would then all be the same.
    """
    corner = np.clip(0, means.min(axis=0), means.max(axis=0))
    steps = abs(corner) * eps
    scales = np.asarray(covariance.scales())
    spreads = np.sqrt(np.asarray(covariance.variances()).max(axis=0) + means.var(axis=0))
    return (steps < spreads) & ((abs(means - corner) + steps) * eps * scales < 1)


def _finite_means(means: Float[AnyArray, "classes d"], labels: Names, dtype: np.dtype) -> Bool[AnyArray, ""]:
    return require(
        (namespace(means).abs(means) <= float(np.finfo(dtype).max)).all(axis=1),
        lambda c: f"The mean of class {labels[c]!r} has NaN or infinity in {dtype}.",
    )


def _inflation(covariance: Triangular, variances: Float[AnyArray, "stack d"]) -> Float[AnyArray, " stack"]:
    """The trace of the inverse correlation matrix, less `d`: a condition number that is free of units."""
    return (covariance.precision_diagonals() * variances - 1).sum(axis=-1)


def _storage_limit(dtype: np.dtype) -> float:
    """A whitened row is off by about `eps * sqrt(inflation)`, and this keeps that under 1e-3."""
    return (1e-3 / float(np.finfo(dtype).eps)) ** 2


def _x64_hint(dtype: np.dtype) -> str:
    hint = " As it is, it needs x64: call jax.config.update('jax_enable_x64', True) and pass float64 arrays."
    return hint if dtype == np.float32 else ""
