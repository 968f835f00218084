"""What every kind of covariance provides."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int32

from bayes_jax._core.arrays import AnyArray, as_float, namespace
from bayes_jax._core.layout import Layout
from bayes_jax._core.points import Points
from bayes_jax._covariance.pairs import GaussianPair, TiedPair
from bayes_jax._kernels import Forms, Scale, column_exponents, forms_in_units, scale_columns

PairMaker = Callable[[Any, Array], GaussianPair]
"""It takes two class indices, and the second class's mean less the first's."""


class Covariance(abc.ABC):
    """The classes' covariances, held as inverse Cholesky factors `W`, so that training keeps them valid.

    The leaves are JAX arrays, or NumPy arrays for work in float64 on known values, and results are alike.
    Each stack of matrices is in the `layout`. In the algebra, an ignored column is an independent standard
    normal, so that every matrix has an inverse.
    """

    inverse_factors: Any
    """They have the shape that users give this type of covariance."""
    column_mask: Any
    """It is 0 for an ignored column. It is only ever compared with 0, so it has no gradient."""
    tied: bool

    feature_axes: ClassVar[int]
    """How many axes one class's covariance has, as users give it."""
    names: ClassVar[tuple[str, str]]
    """Its `covariance_type` when each class has its own, and when all share one."""

    @staticmethod
    @abc.abstractmethod
    def expand(values: Any, features: int) -> Any:
        """From the users' shape for each matrix to a stack in the layout."""

    @staticmethod
    @abc.abstractmethod
    def compress(stack: Any, used: Bool[AnyArray, " d"]) -> Any:
        """From a stack to the nearest matrices of this kind, in the users' shape."""

    @staticmethod
    @abc.abstractmethod
    def inverse_roots(matrices: Any) -> Any:
        """`W` for each matrix, or NaN for one that is not positive definite."""

    @abc.abstractmethod
    def colorings(self) -> Any:
        """The Cholesky factors `W⁻¹`."""

    @abc.abstractmethod
    def matrices(self) -> Any:
        """The covariances."""

    @abc.abstractmethod
    def precision_diagonals(self) -> Float[AnyArray, "stack d"]: ...

    @abc.abstractmethod
    def marginal(self, columns: Int[np.ndarray, " kept"]) -> "Covariance": ...

    @abc.abstractmethod
    def unequal_pairs(self) -> PairMaker:
        """Serves `pairs` where each class has its own covariance."""

    @classmethod
    def from_factors(cls, factors: Any, used: Bool[AnyArray, " d"], *, tied: bool) -> Self:
        values = cls.compress(factors, used)
        return cls(values[0] if tied else values, as_float(used, factors), tied)  # type: ignore[call-arg]

    @classmethod
    def from_matrices(
        cls, matrices: Any, used: Bool[AnyArray, " d"] | None = None, *, tied: bool = False
    ) -> Self:
        """Factors the nearest covariances of this kind. All columns are used by default."""
        features = matrices.shape[-1]
        used = np.ones(features, bool) if used is None else used
        matrices = Layout(cls.feature_axes == 2, tied).isolate(matrices, used, 1.0)
        return cls.from_factors(
            cls.inverse_roots(cls.expand(cls.compress(matrices, used), features)), used, tied=tied
        )

    @property
    def name(self) -> str:
        return self.names[self.tied]

    @property
    def layout(self) -> Layout:
        return Layout(self.feature_axes == 2, self.tied)

    @property
    def used(self) -> Any:
        """Whether each column counts."""
        return self.column_mask != 0

    def factors(self) -> Any:
        """`W`, such that `W (x - mean)` has the identity covariance."""
        stack = self.expand(self.inverse_factors[None] if self.tied else self.inverse_factors, len(self.used))
        # Training may fill the upper triangles, which are never read.
        stack = namespace(stack).tril(stack) if self.layout.dense else stack
        return self.layout.isolate(stack, self.used, 1.0)

    def log_dets(self) -> Float[AnyArray, " stack"]:
        """`ln |W|`, which is `-½ ln |Σ|`. Training may flip the sign of a row of `W`, to no effect."""
        return namespace(self).log(abs(self.layout.diagonals(self.factors()))).sum(axis=-1)

    def variances(self) -> Float[AnyArray, "stack d"]:
        return self.layout.diagonals(self.matrices())

    def as_given(self) -> Any:
        """The covariances in the users' shape, with a variance of 0 in an ignored column."""
        values = self.compress(self.layout.isolate(self.matrices(), self.used, 0.0), self.used)
        return values[0] if self.tied else values

    def dense_factors(self) -> Any:
        """`W` as `(stack, d, d)`, with zeros for the ignored columns."""
        return self.layout.to_dense(self.layout.isolate(self.factors(), self.used, 0.0))

    def dense_colorings(self) -> Any:
        """`W⁻¹` as `(stack, d, d)`."""
        return self.layout.to_dense(self.colorings())

    def like(self, matrices: Any, used: Bool[AnyArray, " d"] | None = None) -> Self:
        """Other covariances of the same type."""
        return self.from_matrices(matrices, used, tied=self.tied)

    def of_classes(self, index: Int[AnyArray, " kept"] | slice) -> Self:
        return self if self.tied else self.with_leaves(self.inverse_factors[index], self.column_mask)

    def with_leaves(self, inverse_factors: Any, column_mask: Any) -> Self:
        return dataclasses.replace(self, inverse_factors=inverse_factors, column_mask=column_mask)  # type: ignore[type-var]

    def unit_exponents(self) -> Int32[AnyArray, " d"]:
        """In units of 2 to these powers, the covariances and the precisions are within the dtype's range."""
        return column_exponents(self.factors(), self.layout)

    def in_units(self, exponents: Int32[AnyArray, " d"]) -> Self:
        """The covariances of the columns over `2 ** exponents`. Spherical ones must stay spherical."""
        return self.from_factors(scale_columns(self.factors(), exponents), self.used, tied=self.tied)

    def color(self, white: Float[Array, "rows d"], classes: Int[Array, " rows"]) -> Float[Array, "rows d"]:
        """Gives each standard normal row the covariance of its class."""
        colorings, multiply = self.colorings(), self.layout.multiply
        if self.tied:
            return multiply(colorings[0], white)
        # It goes in batches, because each row gathers its class's factor.
        one_row = jax.checkpoint(lambda row: multiply(colorings[row[0]], row[1]))
        return lax.map(one_row, (classes, white), batch_size=max(1, 2**20 // colorings[0].size))

    def forms(self, means: Points, *, with_covariances: bool = False) -> Forms:
        """Gaussians about the `means`, as the kernels take them. Covariances come in the columns' units."""
        forms = Forms(means, Scale(self.factors(), None, self.used, self.layout))
        if not with_covariances:
            return forms
        forms = forms_in_units(forms)
        matrices = self.in_units(self.unit_exponents()).matrices()
        return dataclasses.replace(forms, scale=dataclasses.replace(forms.scale, covariances=matrices))

    def pairs(self) -> PairMaker:
        """Does the work that all pairs of classes share, and returns the function that makes each."""
        if not self.tied:
            return self.unequal_pairs()
        factor, coloring = self.factors()[0], self.colorings()[0]
        return lambda _, gap: TiedPair(gap, factor, coloring, self.layout)

    @property
    def pair_size(self) -> int:
        """About how many parameters each pair has of its own."""
        return len(self.used) ** (2 if self.layout.dense and not self.tied else 1)
