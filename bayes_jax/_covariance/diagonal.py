"""Covariances with no correlations."""

from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_jax._core.arrays import AnyArray, as_float, namespace, nan_unless
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.base import PairMaker
from bayes_jax._covariance.conditioning import Conditioner, DiagonalConditioner
from bayes_jax._covariance.pairs import DiagonalPair
from bayes_jax._covariance.triangular import Triangular


class Uncorrelated(Triangular):
    @staticmethod
    def inverse_roots(matrices: Float[AnyArray, "stack d"]) -> Float[AnyArray, "stack d"]:
        return nan_unless(matrices > 0, matrices) ** -0.5

    def colorings(self) -> Any:
        return 1 / self.factors()

    def matrices(self) -> Float[AnyArray, "..."]:
        return self.colorings() ** 2

    def precision_diagonals(self) -> Float[AnyArray, "stack d"]:
        return self.factors() ** 2

    def leaf_units(self) -> dict[str, Any]:
        return {"inverse_factors": abs(self.inverse_factors)}

    def conditioner(self, *, correlated: bool) -> Conditioner:
        if correlated:
            return super().conditioner(correlated=True)
        return DiagonalConditioner(1 / jnp.asarray(self.scales()))

    def unequal_pairs(self) -> PairMaker:
        factors = self.factors()
        return lambda index, gap: DiagonalPair(gap, factors[index])


@final
@pytree
class Diagonal(Uncorrelated):
    """Each feature has a variance of its own."""

    feature_axes = 1
    names = ("diag", "tied_diag")

    inverse_factors: Float[AnyArray, "*classes d"]
    column_mask: Float[AnyArray, " d"]
    tied: bool = static()

    @staticmethod
    def expand(values: Float[AnyArray, "stack d"], features: int) -> Float[AnyArray, "stack d"]:
        return values

    @staticmethod
    def compress(stack: Float[AnyArray, "stack d"], used: Bool[AnyArray, " d"]) -> Float[AnyArray, "stack d"]:
        return stack

    def marginal(self, columns: Int[np.ndarray, " kept"]) -> "Diagonal":
        return self.with_leaves(self.inverse_factors[..., columns], self.column_mask[columns])


@final
@pytree
class Spherical(Uncorrelated):
    """All features have the same variance."""

    feature_axes = 0
    names = ("spherical", "tied_spherical")

    inverse_factors: Float[AnyArray, " *classes"]
    column_mask: Float[AnyArray, " d"]
    tied: bool = static()

    @staticmethod
    def expand(values: Float[AnyArray, " stack"], features: int) -> Float[AnyArray, "stack d"]:
        return namespace(values).broadcast_to(values[:, None], (len(values), features))

    @staticmethod
    def compress(stack: Float[AnyArray, "stack d"], used: Bool[AnyArray, " d"]) -> Float[AnyArray, " stack"]:
        """The mean over the used columns, or over all if none is used."""
        counted = as_float(used | ~used.any(), stack)
        return (stack * counted[None]).sum(axis=-1) / counted.sum()

    def marginal(self, columns: Int[np.ndarray, " kept"]) -> "Spherical":
        return self.with_leaves(self.inverse_factors, self.column_mask[columns])
