"""Covariances that are a diagonal plus a few factors: `F F' + D`."""

import dataclasses
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Int32

from bayes_jax._core import low_rank
from bayes_jax._core.arrays import AnyArray, as_float, namespace, with_rank
from bayes_jax._core.layout import Layout
from bayes_jax._core.linalg import invert_lower
from bayes_jax._core.points import Points
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.base import Covariance, PairMaker
from bayes_jax._covariance.conditioning import Conditioner, LowRankConditioner
from bayes_jax._covariance.dense import Dense
from bayes_jax._covariance.diagonal import Diagonal
from bayes_jax._covariance.low_rank_pairs import LowRankPair, TiedLowRankPair
from bayes_jax._kernels import Forms


@final
@pytree
class LowRank(Covariance):
    """Held as `D^-½` and `G = D^-½ F`, which has no unit. `_core/low_rank.py` has the algebra."""

    names = ("low_rank", "tied_low_rank")
    class_fields = ("inverse_factors", "whitened_loadings")

    inverse_factors: Float[AnyArray, "*classes d"]
    whitened_loadings: Float[AnyArray, "*classes d r"]
    column_mask: Float[AnyArray, " d"]
    tied: bool = static()

    @property
    def rank(self) -> int:
        return self.whitened_loadings.shape[-1]

    def diagonal_part(self) -> Diagonal:
        return Diagonal(namespace(self).abs(self.inverse_factors), self.column_mask, self.tied)

    def stacked_loadings(self) -> Float[AnyArray, "stack d r"]:
        """`G`, which is 0 in an ignored column."""
        loadings = with_rank(self.whitened_loadings, 3)
        return loadings * as_float(self.used, loadings)[None, :, None]

    def basis(self) -> Float[AnyArray, "stack n r"]:
        return low_rank.orthonormal_basis(self.stacked_loadings())

    def loadings_and_variances(self) -> tuple[Float[AnyArray, "..."], Float[AnyArray, "..."]]:
        """`F` and `D` in the users' shapes. Both are 0 in an ignored column."""
        loadings = self.stacked_loadings() / self.scales()[..., None]
        return loadings[0] if self.tied else loadings, self.diagonal_part().as_given()

    def scales(self) -> Float[AnyArray, "stack d"]:
        return self.diagonal_part().scales()

    def leaf_units(self) -> dict[str, Any]:
        loadings = self.whitened_loadings
        scales = namespace(self).abs(self.inverse_factors)
        return {
            "inverse_factors": scales * (1 + (loadings**2).sum(axis=-1)) ** -0.5,
            "whitened_loadings": np.ones((1,) * loadings.ndim, loadings.dtype),
        }

    def variances(self) -> Float[AnyArray, "stack d"]:
        return self.diagonal_part().variances() * (1 + (self.stacked_loadings() ** 2).sum(axis=-1))

    def log_dets(self) -> Float[AnyArray, " stack"]:
        return self.diagonal_part().log_dets() + low_rank.basis_log_dets(self.basis())

    def whiten(self, vectors: Float[AnyArray, "*batch d"]) -> Float[AnyArray, "..."]:
        return low_rank.whitened(self.basis()[0], self.diagonal_part().whiten(vectors))

    def solve(self, vectors: Float[AnyArray, "*batch d"]) -> Any:
        whiten = self.diagonal_part().whiten
        return whiten(low_rank.solved(self.basis()[0], whiten(vectors)))

    def color(self, white: Float[Array, "rows d"], classes: Int[Array, " rows"]) -> Float[Array, "rows d"]:
        loadings, scales = jnp.asarray(self.stacked_loadings()), jnp.asarray(self.scales())
        mixing = low_rank.coloring_mix(low_rank.orthonormal_basis(loadings))

        def color(draw: tuple[Any, Array]) -> Array:
            return low_rank.colored(loadings[draw[0]], mixing[draw[0]], draw[1]) / with_rank(
                scales[draw[0]], draw[1].ndim
            )

        if self.tied:
            return color((0, white))
        # It goes in batches, because each row gathers its class's loadings.
        return lax.map(jax.checkpoint(color), (classes, white), batch_size=max(1, 2**20 // loadings[0].size))

    def projected(self, matrix: Float[AnyArray, "d k"]) -> Float[AnyArray, "stack k k"]:
        roots = matmul(matrix.T, self.stacked_loadings() / self.scales()[..., None])
        return self.diagonal_part().projected(matrix) + matmul(roots, roots.mT)

    def marginal(self, columns: Int[np.ndarray, " kept"]) -> "LowRank":
        leaves = self.inverse_factors[..., columns], self.whitened_loadings[..., columns, :]
        return LowRank(*leaves, self.column_mask[columns], self.tied)

    def unit_exponents(self) -> Int32[AnyArray, " d"]:
        return self.diagonal_part().unit_exponents()

    def in_units(self, exponents: Int32[AnyArray, " d"]) -> "LowRank":
        return dataclasses.replace(
            self, inverse_factors=self.diagonal_part().in_units(exponents).inverse_factors
        )

    def plus_noise(self, deviations: Float[AnyArray, "..."]) -> "LowRank":
        scales = self.inverse_factors
        noise = with_rank(as_float(deviations, scales), scales.ndim) * scales
        shrink = 1 / namespace(noise).hypot(namespace(noise).ones_like(noise), noise)
        return LowRank(
            scales * shrink, self.whitened_loadings * shrink[..., None], self.column_mask, self.tied
        )

    def forms(self, means: Points, *, with_covariances: bool = False) -> Forms:
        forms = self.diagonal_part().forms(means, with_covariances=with_covariances)
        part: Any = {"loadings": self.stacked_loadings()} if with_covariances else {"basis": self.basis()}
        return dataclasses.replace(forms, scale=dataclasses.replace(forms.scale, **part))

    def conditioner(self, *, correlated: bool) -> Conditioner:
        if correlated:
            return super().conditioner(correlated=True)
        return LowRankConditioner.of(1 / jnp.asarray(self.scales()), jnp.asarray(self.stacked_loadings()))

    def tied_pairs(self) -> PairMaker:
        scales = self.scales()[0]
        loadings = self.stacked_loadings()[0]
        basis = self.basis()[0]
        return lambda _, gap: TiedLowRankPair(gap, scales, loadings, basis)

    def unequal_pairs(self) -> PairMaker:
        parts: Any = self.scales(), self.stacked_loadings(), low_rank.basis_log_dets(self.basis())
        return lambda index, gap: LowRankPair(gap, *(part[index] for part in parts))

    @property
    def pair_size(self) -> int:
        return len(self.used) * (1 if self.tied else 4 * self.rank)

    @property
    def layout(self) -> Layout:
        return Layout(dense=True, tied=self.tied)

    def triangular(self) -> Dense:
        return Dense.from_factors(self.factors(), self.used, tied=self.tied)

    def factors(self) -> Any:
        return invert_lower(low_rank.dense_root(self.stacked_loadings())) * self.scales()[:, None]

    def colorings(self) -> Any:
        return low_rank.dense_root(self.stacked_loadings()) / self.scales()[..., None]

    def matrices(self) -> Any:
        colorings = self.colorings()
        return matmul(colorings, colorings.mT)
