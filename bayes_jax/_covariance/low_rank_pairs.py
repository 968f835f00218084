"""The Chernoff function of two Gaussian classes with low-rank covariances, in `O(d r²)`."""

from collections.abc import Callable
from typing import final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core import lapack, low_rank
from bayes_jax._core.arrays import Scalar
from bayes_jax._core.chernoff import Spectrum
from bayes_jax._core.logspace import safe_sqrt
from bayes_jax._core.pytree import pytree
from bayes_jax._covariance.pairs import ComplexChernoff, DensePair, GaussianPair, SpectralPair
from bayes_jax._kernels import FactoredPair

LEAST_WEIGHT = 1e-18
"""A class's loadings enter by the square root of its weight, which has no derivative at 0."""


@final
@pytree
class TiedLowRankPair(SpectralPair):
    gap: Float[Array, " d"]
    scales: Float[Array, " d"]
    loadings: Float[Array, "d r"]
    basis: Float[Array, "n r"]

    def common_distance(self) -> Scalar:
        return safe_sqrt(self.squared_separation())

    def spectrum(self) -> Spectrum:
        whitened = low_rank.whitened(self.basis, self.scales * self.gap)
        return Spectrum(jnp.ones(1, self.gap.dtype), jnp.square(whitened).sum(keepdims=True))

    def tilt(self, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        colored = low_rank.colored(self.loadings, low_rank.coloring_mix(self.basis), white)
        return (1 - beta) * self.gap[None] + colored / self.scales[None]


@final
@pytree
class LowRankPair(GaussianPair):
    """The two covariances' blend is a diagonal plus twice the rank. Only `bayes_error` needs matrices."""

    gap: Float[Array, " d"]
    scales: Float[Array, "2 d"]
    """`D^-½`."""
    loadings: Float[Array, "2 d r"]
    """`G = D^-½ F`."""
    log_dets: Float[Array, " 2"]
    """`-½ ln |I + G G'|`."""

    def _blend(self, beta: Scalar) -> tuple[Scalar, Scalar]:
        """`Δμ' Σ_β⁻¹ Δμ`, and `ln |Σ_β|` less the blend of the two log-determinants."""
        weights = jnp.stack([1 - beta, beta])
        weights += lax.stop_gradient(jnp.where(weights < LEAST_WEIGHT, LEAST_WEIGHT - weights, 0))
        ratios = jnp.square(self.scales[0] / self.scales[1])
        blend = weights[0] + weights[1] * ratios
        shares = jnp.sqrt(weights)[:, None] * jnp.sqrt(jnp.stack([1 / blend, ratios / blend]))
        basis = low_rank.orthonormal_basis(jnp.hstack(list(self.loadings * shares[..., None])))
        whitened = low_rank.whitened(basis, self.gap * self.scales[0] * lax.rsqrt(blend))
        of_diagonals = (jnp.log(blend) - beta * jnp.log(ratios)).sum()
        of_loadings = 2 * ((weights * self.log_dets).sum() - low_rank.basis_log_dets(basis))
        return jnp.square(whitened).sum(), of_diagonals + of_loadings

    def k(self, beta: Scalar) -> Scalar:
        squared_distance, log_ratio = self._blend(beta)
        return (beta * (1 - beta) * squared_distance + log_ratio) / 2

    def quick_k(self) -> tuple[Callable[[Scalar], Scalar], int]:
        return self.k, len(self.gap)

    def squared_separation(self) -> Scalar:
        return self._blend(jnp.asarray(0.5, self.gap.dtype))[0]

    def continuation(self) -> tuple[Spectrum, ComplexChernoff]:
        return self._dense().continuation()

    def tilt(self, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        return self._dense().tilt(beta, white)

    def _dense(self) -> DensePair:
        roots = low_rank.dense_root(self.loadings)
        factors = lapack.invert_lower(roots) * self.scales[:, None]
        return DensePair(FactoredPair(self.gap, factors, roots / self.scales[..., None]))
