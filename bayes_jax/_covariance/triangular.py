"""What dense and diagonal covariances share: they are held as inverse Cholesky factors."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int32

from bayes_jax._core.arrays import AnyArray, as_float, namespace
from bayes_jax._core.layout import Layout
from bayes_jax._core.points import Points
from bayes_jax._core.products import matmul
from bayes_jax._covariance.base import Covariance, PairMaker
from bayes_jax._covariance.pairs import TiedPair
from bayes_jax._kernels import Forms, Scale, column_exponents, forms_in_units, scale_columns


class Triangular(Covariance):
    """The leaves hold `W` in the shape that users give this type of covariance."""

    class_fields = ("inverse_factors",)
    feature_axes: ClassVar[int]
    """How many axes one class's covariance has, as users give it."""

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
    def precision_diagonals(self) -> Float[AnyArray, "stack d"]: ...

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
    def layout(self) -> Layout:
        return Layout(self.feature_axes == 2, self.tied)

    def triangular(self) -> Self:
        return self

    def factors(self) -> Any:
        stack = self.expand(self.inverse_factors[None] if self.tied else self.inverse_factors, len(self.used))
        # Training may fill the upper triangles, which are never read.
        stack = namespace(stack).tril(stack) if self.layout.dense else stack
        return self.layout.isolate(stack, self.used, 1.0)

    def scales(self) -> Float[AnyArray, "stack d"]:
        # Training may flip the sign of a row of `W`, to no effect.
        return abs(self.layout.diagonals(self.factors()))

    def log_dets(self) -> Float[AnyArray, " stack"]:
        return namespace(self).log(self.scales()).sum(axis=-1)

    def variances(self) -> Float[AnyArray, "stack d"]:
        return self.layout.diagonals(self.matrices())

    def _used_factor(self) -> Float[AnyArray, "..."]:
        return self.layout.isolate(self.factors(), self.used, 0.0)[0]

    def whiten(self, vectors: Float[AnyArray, "*batch d"]) -> Float[AnyArray, "..."]:
        return self.layout.multiply(self._used_factor(), vectors)

    def solve(self, vectors: Float[AnyArray, "*batch d"]) -> Any:
        return self.layout.multiply(self._used_factor().T, self.whiten(vectors))

    def projected(self, matrix: Float[AnyArray, "d k"]) -> Float[AnyArray, "stack k k"]:
        colorings = self.colorings()
        roots = matmul(matrix.T, colorings) if self.layout.dense else matrix.T[None] * colorings[:, None]
        return matmul(roots, roots.mT)

    def with_leaves(self, inverse_factors: Any, column_mask: Any) -> Self:
        return dataclasses.replace(self, inverse_factors=inverse_factors, column_mask=column_mask)  # type: ignore[type-var]

    def unit_exponents(self) -> Int32[AnyArray, " d"]:
        return column_exponents(self.factors(), self.layout)

    def in_units(self, exponents: Int32[AnyArray, " d"]) -> Self:
        return self.from_factors(scale_columns(self.factors(), exponents), self.used, tied=self.tied)

    def color(self, white: Float[Array, "rows d"], classes: Int[Array, " rows"]) -> Float[Array, "rows d"]:
        colorings = self.colorings()
        multiply = self.layout.multiply
        if self.tied:
            return multiply(colorings[0], white)
        # It goes in batches, because each row gathers its class's factor.
        one_row = jax.checkpoint(lambda row: multiply(colorings[row[0]], row[1]))
        return lax.map(one_row, (classes, white), batch_size=max(1, 2**20 // colorings[0].size))

    def forms(self, means: Points, *, with_covariances: bool = False) -> Forms:
        forms = Forms(means, Scale(self.factors(), None, self.used, self.layout))
        if not with_covariances:
            return forms
        forms = forms_in_units(forms)
        matrices = self.in_units(self.unit_exponents()).matrices()
        return dataclasses.replace(forms, scale=dataclasses.replace(forms.scale, covariances=matrices))

    def tied_pairs(self) -> PairMaker:
        factor, coloring = self.factors()[0], self.colorings()[0]
        return lambda _, gap: TiedPair(gap, factor, coloring, self.layout)

    @property
    def pair_size(self) -> int:
        return len(self.used) ** (2 if self.layout.dense and not self.tied else 1)
