"""The values of `covariance_type`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Bool, Float, Int32

from bayes_jax._core.arrays import AnyArray, as_float, in_common_dtype, is_concrete
from bayes_jax._core.layout import Layout
from bayes_jax._core.linalg import diagonal
from bayes_jax._covariance.base import Covariance
from bayes_jax._covariance.dense import Dense
from bayes_jax._covariance.diagonal import Diagonal, Spherical
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._covariance.triangular import Triangular
from bayes_jax._kernels import exponents_of, powers_of_two, scale_covariances, unit_exponents


@dataclasses.dataclass(frozen=True)
class CovarianceType:
    """A kind of covariance, and whether the classes share one. It serves until there is a `Covariance`."""

    kind: type[Triangular]
    tied: bool

    @property
    def name(self) -> str:
        return self.kind.names[self.tied]

    @property
    def layout(self) -> Layout:
        return Layout(self.kind.feature_axes == 2, self.tied)

    def shape(self, classes: int, features: int) -> tuple[int, ...]:
        """The shape that users give."""
        return (classes,) * (not self.tied) + (features,) * self.kind.feature_axes

    def to_stack(self, given: Any, features: int) -> Float[AnyArray, "..."]:
        """From the users' shape to a stack in the layout."""
        return self.kind.expand(given[None] if self.tied else given, features)

    def constrain(self, matrices: Any, used: Bool[AnyArray, " d"]) -> Any:
        """The nearest matrices of this type."""
        return self.kind.expand(self.kind.compress(matrices, used), len(used))

    def factor(self, matrices: Any, used: Bool[AnyArray, " d"] | None = None) -> Triangular:
        return self.kind.from_matrices(matrices, used, tied=self.tied)


_TYPES = {
    kind.names[tied]: CovarianceType(kind, tied)
    for kind in (Dense, Diagonal, Spherical)
    for tied in (False, True)
}
FULL = _TYPES["full"]


def covariance_type_of(name: str) -> CovarianceType:
    if name in LowRank.names:
        raise ValueError(
            f"covariance_type={name!r} is only for low_rank_gaussian, fit_gaussian and fit_independent. "
            f"Here it must be one of {list(_TYPES)}."
        )
    if name not in _TYPES:
        raise ValueError(f"covariance_type must be one of {list(_TYPES)}; got {name!r}.")
    return _TYPES[name]


def covariance_from(name: str, arrays: dict[str, Any]) -> Covariance:
    """The covariances of this `covariance_type` whose leaves are among the `arrays`."""
    kind: Any = LowRank if name in LowRank.names else _TYPES[name].kind
    leaves = {field: arrays[field] for field in (*kind.class_fields, "column_mask")}
    return kind(**leaves, tied=name == kind.names[True])


def dense_type_like(covariance: Covariance) -> CovarianceType:
    """The type of a linear map of these classes: dense, and shared if theirs is."""
    return CovarianceType(Dense, covariance.tied)


def sum_with_noise(
    covariance: Triangular, errors: Float[AnyArray, "..."], *, is_isotropic: bool
) -> tuple[CovarianceType, Any, Any]:
    """Adds noise of these deviations, or of this matrix, to every class.

    It gives the simplest type that can hold the sums, the sums, and the exponents of their columns' units.
    Those are None if all values are known, because float64 then has room for any sum.
    """
    if is_concrete(covariance, errors):
        matrices = covariance.matrices()
        exponents = None
    else:
        matrices, errors, exponents = _in_common_units(covariance, errors)
    noise = errors if errors.ndim == 2 else errors**2
    of_noise = Spherical if is_isotropic else Dense if noise.ndim == 2 else Diagonal
    kind = max(type(covariance), of_noise, key=lambda kind: kind.feature_axes)
    total = CovarianceType(kind, covariance.tied)
    layout = total.layout
    if layout.dense:
        matrices = covariance.layout.to_dense(matrices)
    if noise.ndim == 1:
        noise = layout.from_diagonals(noise * as_float(covariance.used, noise))
    return total, layout.isolate(matrices + noise[None], covariance.used, 0.0), exponents


def _in_common_units(
    covariance: Covariance, errors: Float[AnyArray, "..."]
) -> tuple[Any, Any, Int32[AnyArray, " d"]]:
    """The covariances and the errors, in units that suit the wider of the two; and those units' exponents."""
    class_exponents = covariance.unit_exponents()
    matrices, errors = map(
        jnp.asarray, in_common_dtype(covariance.in_units(class_exponents).matrices(), errors)
    )
    dtype = matrices.dtype
    is_matrix = errors.ndim == 2
    of_noise = exponents_of(diagonal(errors)) >> 1 if is_matrix else exponents_of(errors)
    exponents = unit_exponents(jnp.where(covariance.used, jnp.maximum(class_exponents, of_noise), 0), dtype)
    # What underflows here is nothing beside the noise.
    shrink = powers_of_two(jnp.maximum(class_exponents - exponents, jnp.finfo(dtype).minexp), dtype)[None]
    scales = powers_of_two(-exponents, dtype)
    return (
        scale_covariances(matrices, shrink) if covariance.layout.dense else matrices * shrink * shrink,
        scale_covariances(errors, scales) if is_matrix else jnp.where(covariance.used, errors * scales, 0),
        exponents,
    )
