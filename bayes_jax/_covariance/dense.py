"""Covariances with every correlation."""

from typing import Any, final

import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.linalg import inverse_cholesky, invert_lower
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.base import PairMaker
from bayes_jax._covariance.pairs import DensePair
from bayes_jax._covariance.triangular import Triangular
from bayes_jax._kernels import FactoredPair


@final
@pytree
class Dense(Triangular):
    feature_axes = 2
    names = ("full", "tied")

    inverse_factors: Float[AnyArray, "*classes d d"]
    column_mask: Float[AnyArray, " d"]
    tied: bool = static()

    @staticmethod
    def expand(values: Float[AnyArray, "stack d d"], features: int) -> Float[AnyArray, "stack d d"]:
        return values

    @staticmethod
    def compress(
        stack: Float[AnyArray, "stack d d"], used: Bool[AnyArray, " d"]
    ) -> Float[AnyArray, "stack d d"]:
        return stack

    @staticmethod
    def inverse_roots(matrices: Float[AnyArray, "stack d d"]) -> Float[AnyArray, "stack d d"]:
        return inverse_cholesky(matrices)

    def colorings(self) -> Any:
        return invert_lower(self.factors())

    def matrices(self) -> Float[AnyArray, "..."]:
        colorings = self.colorings()
        return matmul(colorings, colorings.mT)

    def precision_diagonals(self) -> Float[AnyArray, "stack d"]:
        return (self.factors() ** 2).sum(axis=-2)

    def _unitless_factors(self) -> tuple[Float[AnyArray, "stack d d"], Float[AnyArray, "stack d"]]:
        """`W` with each column over its scale, so that no square is out of range; and those scales."""
        factors = self.factors()
        scales = abs(self.layout.diagonals(factors))
        return factors / scales[:, None], scales

    def mean_units(self) -> Float[AnyArray, "stack d"]:
        factors, scales = self._unitless_factors()
        return (factors**2).sum(axis=-2) ** -0.5 / scales

    def leaf_units(self) -> dict[str, Any]:
        factors, scales = self._unitless_factors()
        inverse_deviations = scales * (invert_lower(factors) ** 2).sum(axis=-1) ** -0.5
        return {"inverse_factors": inverse_deviations if self.tied else inverse_deviations[:, None]}

    def marginal(self, columns: Int[np.ndarray, " kept"]) -> "Dense":
        exponents = self.unit_exponents()
        matrices = self.layout.take(self.in_units(exponents).matrices(), columns)
        return self.from_matrices(matrices, self.used[columns], tied=self.tied).in_units(-exponents[columns])

    def unequal_pairs(self) -> PairMaker:
        factors = self.factors()
        return lambda index, gap: DensePair(FactoredPair(gap, factors[index], invert_lower(factors[index])))
