"""Inverse Cholesky factors, dense or diagonal: the linear algebra of a Gaussian.

The first axis runs over the classes, and has length 1 when they share a covariance. NumPy and JAX
arrays both work, except in the tile kernels.
"""

import abc
from typing import Self, final

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._core.arrays import AnyArray, namespace
from bayes_jax._core.linalg import cholesky, diagonal, invert_lower
from bayes_jax._core.points import Points
from bayes_jax._core.products import einsum, matmul
from bayes_jax._core.pytree import pytree
from bayes_jax._kernels.xla import distances as kernels
from bayes_jax._kernels.xla.plans import Plan


class Whitening(abc.ABC):
    """`W` such that `W (x - mean)` has the identity covariance."""

    factors: Float[AnyArray, "stack ..."]

    @classmethod
    @abc.abstractmethod
    def of(cls, covariances: Float[AnyArray, "stack ..."]) -> Self:
        """NaN for each covariance that is not positive definite."""

    @staticmethod
    @abc.abstractmethod
    def diagonals(stack: Float[AnyArray, "stack ..."]) -> Float[AnyArray, "stack d"]:
        """The diagonals of covariances or factors in this form."""

    @staticmethod
    @abc.abstractmethod
    def from_diagonals(values: Float[AnyArray, "*stack d"]) -> Float[AnyArray, "..."]:
        """Diagonal matrices in this form."""

    @staticmethod
    @abc.abstractmethod
    def outer(values: AnyArray) -> AnyArray:
        """`v v'` for each vector, in this form."""

    @staticmethod
    @abc.abstractmethod
    def dense(stack: Float[AnyArray, "stack ..."]) -> Float[AnyArray, "stack d d"]: ...

    @staticmethod
    def take(
        stack: Float[AnyArray, "stack ..."], columns: Int[AnyArray, " kept"]
    ) -> Float[AnyArray, "stack ..."]:
        """The covariances of the given columns."""
        for axis in range(1, stack.ndim):
            stack = stack.take(columns, axis=axis)
        return stack

    @abc.abstractmethod
    def coloring(self) -> Float[AnyArray, "stack ..."]:
        """The Cholesky factors `W⁻¹`."""

    @abc.abstractmethod
    def covariances(self) -> Float[AnyArray, "stack ..."]: ...

    @abc.abstractmethod
    def precision_diagonals(self) -> Float[AnyArray, "stack d"]: ...

    @staticmethod
    @abc.abstractmethod
    def multiply(factor: Float[Array, "..."], vectors: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
        """One class's factor times each vector."""

    @abc.abstractmethod
    def distances(self, means: Points, plan: Plan) -> kernels.TileFunction:
        """The squared Mahalanobis distances of a tile to each mean, with one factor per class."""

    @abc.abstractmethod
    def rounding(self, means: Points, plan: Plan) -> Float[Array, ""] | None:
        """The error that a tuned plan's shortcuts add to `distances`; None if it takes none."""

    @staticmethod
    @abc.abstractmethod
    def row_values(classes: int, features: int, plan: Plan) -> int:
        """Intermediate values per row in `distances`."""

    def log_determinants(self) -> Float[AnyArray, " stack"]:
        """`ln |W|`, which is `-½ ln |Σ|`. Training may flip the sign of a row of `W`, to no effect."""
        return namespace(self.factors).log(abs(self.diagonals(self.factors))).sum(axis=-1)

    def blind_to(self, ignored: Bool[AnyArray, " d"]) -> Self:
        """Whitens the `ignored` columns to 0. The result has no inverse."""
        return type(self)(self.isolate(self.factors, ~ignored, 0.0))  # type: ignore[call-arg]

    @classmethod
    def isolate(
        cls, stack: Float[AnyArray, "stack ..."], used: Bool[AnyArray, " d"], fill: float
    ) -> Float[AnyArray, "stack ..."]:
        """Cuts the other columns loose from the `used` ones, and puts `fill` on their diagonal."""
        unused = cls.from_diagonals((~used).astype(stack.dtype))
        return namespace(stack, used).where(cls.outer(used), stack, fill * unused)


@final
@pytree
class DenseWhitening(Whitening):
    factors: Float[AnyArray, "stack d d"]

    @classmethod
    def of(cls, covariances: Float[AnyArray, "stack d d"]) -> Self:
        return cls(invert_lower(cholesky(covariances)))

    @staticmethod
    def diagonals(stack: Float[AnyArray, "stack d d"]) -> Float[AnyArray, "stack d"]:
        return diagonal(stack)

    @staticmethod
    def from_diagonals(values: Float[AnyArray, "*stack d"]) -> Float[AnyArray, "*stack d d"]:
        return values[..., None] * np.eye(values.shape[-1], dtype=values.dtype)

    @staticmethod
    def outer(values: AnyArray) -> AnyArray:
        return values[..., :, None] * values[..., None, :]

    @staticmethod
    def dense(stack: Float[AnyArray, "stack d d"]) -> Float[AnyArray, "stack d d"]:
        return stack

    def coloring(self) -> Float[AnyArray, "stack d d"]:
        return invert_lower(self.factors)

    def covariances(self) -> Float[AnyArray, "stack d d"]:
        coloring = self.coloring()
        return matmul(coloring, coloring.mT)

    def precision_diagonals(self) -> Float[AnyArray, "stack d"]:
        return (self.factors**2).sum(axis=-2)

    @staticmethod
    def multiply(factor: Float[Array, "d d"], vectors: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
        return einsum("...j,ij->...i", vectors, factor)

    def distances(self, means: Points, plan: Plan) -> kernels.TileFunction:
        return kernels.triangular_distances(self.factors, means, plan)

    def rounding(self, means: Points, plan: Plan) -> Float[Array, ""] | None:
        return kernels.triangular_rounding(self.factors, means, plan)

    @staticmethod
    def row_values(classes: int, features: int, plan: Plan) -> int:
        return kernels.triangular_row_values(classes, features, plan)


@final
@pytree
class DiagonalWhitening(Whitening):
    factors: Float[AnyArray, "stack d"]

    @classmethod
    def of(cls, covariances: Float[AnyArray, "stack d"]) -> Self:
        return cls(namespace(covariances).where(covariances > 0, covariances, np.nan) ** -0.5)

    @staticmethod
    def diagonals(stack: Float[AnyArray, "stack d"]) -> Float[AnyArray, "stack d"]:
        return stack

    @staticmethod
    def from_diagonals(values: Float[AnyArray, "*stack d"]) -> Float[AnyArray, "*stack d"]:
        return values

    @staticmethod
    def outer(values: AnyArray) -> AnyArray:
        return values * values

    @staticmethod
    def dense(stack: Float[AnyArray, "stack d"]) -> Float[AnyArray, "stack d d"]:
        return DenseWhitening.from_diagonals(stack)

    def coloring(self) -> Float[AnyArray, "stack d"]:
        return 1 / self.factors

    def covariances(self) -> Float[AnyArray, "stack d"]:
        return self.coloring() ** 2

    def precision_diagonals(self) -> Float[AnyArray, "stack d"]:
        return self.factors**2

    @staticmethod
    def multiply(factor: Float[Array, " d"], vectors: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
        return factor * vectors

    def distances(self, means: Points, plan: Plan) -> kernels.TileFunction:
        return kernels.diagonal_distances(self.factors, means, plan)

    def rounding(self, means: Points, plan: Plan) -> None:
        return None

    @staticmethod
    def row_values(classes: int, features: int, plan: Plan) -> int:
        return kernels.diagonal_row_values(classes, features, plan)
