"""The Chernoff function of Gaussians with dense covariances, one pair at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._core import lapack
from bayes_jax._core.arrays import Scalar
from bayes_jax._core.chernoff import Pair, Spectrum, best_beta, log_weights
from bayes_jax._core.layout import DENSE
from bayes_jax._core.linalg import cholesky, diagonal
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree
from bayes_jax._kernels.memory.tiling import TileFunction
from bayes_jax._kernels.numerics.units import column_exponents, scale_columns
from bayes_jax._kernels.operands import FactoredClasses, PairList


class Whitened(NamedTuple):
    """A pair in the coordinates that whiten one class. That keeps at least half of the identity in `Σ_β`."""

    is_second: Bool[Array, ""]
    """Whether that class is the second."""
    factor: Float[Array, "d d"]
    """The covariance's inverse Cholesky factor."""
    other: Float[Array, "d d"]
    """The Cholesky factor of the other class's covariance."""
    weight: Scalar
    """The share of that covariance in `Σ_β`."""
    root: Float[Array, "d d"]
    """The Cholesky factor of `Σ_β`."""


@final
@pytree
class FactoredPair(Pair):
    """Works in one class's whitened coordinates, where ill conditioning that both share is gone."""

    gap: Float[Array, " d"]
    """The second mean less the first."""
    factors: Float[Array, "2 d d"]
    """Inverse Cholesky factors."""
    colorings: Float[Array, "2 d d"]
    """The inverses of the factors."""

    def whitened(self, beta: Scalar) -> Whitened:
        swap = beta > 0.5
        factor = jnp.where(swap, self.factors[1], self.factors[0])
        other = matmul(factor, jnp.where(swap, self.colorings[0], self.colorings[1]))
        weight = jnp.where(swap, 1 - beta, beta)
        blend = (1 - weight) * jnp.eye(len(factor), dtype=factor.dtype) + weight * matmul(other, other.T)
        return Whitened(swap, factor, other, weight, cholesky(blend))

    def blend(self, beta: Scalar) -> tuple[Scalar, Scalar]:
        """`Δμ' Σ_β⁻¹ Δμ`, and `ln |Σ_β|` less the blend of the two log-determinants."""
        _, factor, other, weight, root = self.whitened(beta)
        whitened = lapack.solve_lower(root, matmul(factor, self.gap)[:, None])
        log_ratio = 2 * (jnp.log(diagonal(root)) - weight * jnp.log(abs(diagonal(other)))).sum()
        return jnp.square(whitened).sum(), log_ratio

    def k(self, beta: Scalar) -> Scalar:
        squared_distance, log_ratio = self.blend(beta)
        return (beta * (1 - beta) * squared_distance + log_ratio) / 2

    def diagonalized(self) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        """The ratios of the variances, in the basis that makes both covariances diagonal; and that basis.

        It is not to be differentiated.
        """
        axes, deviations, _ = lapack.svd(matmul(self.factors[0], self.colorings[1]))
        return jnp.square(deviations), matmul(axes.T, self.factors[0])

    def quick_k(self) -> tuple[Callable[[Scalar], Scalar], int]:
        if self.gap.dtype == jnp.float32:
            # Squaring the factor for `eigh` is quicker, but costs half the digits.
            ratios, basis = self.diagonalized()
            return Spectrum(ratios, jnp.square(matmul(basis, self.gap))).quick_k()
        other = matmul(self.factors[0], self.colorings[1])
        ratios, axes = lapack.eigh(matmul(other, other.T))
        # Rounding spoils the small ratios, though not their product.
        ratios = jnp.maximum(ratios, ratios[-1] * jnp.finfo(ratios.dtype).eps)
        smallest = jnp.exp(2 * jnp.log(abs(diagonal(other))).sum() - jnp.log(ratios[1:]).sum())
        squared_gaps = jnp.square(matmul(matmul(self.factors[0], self.gap), axes))
        return Spectrum(ratios.at[0].set(smallest), squared_gaps).quick_k()


class InvertedClasses(NamedTuple):
    """The work that all pairs share."""

    means: Float[Array, "classes d"]
    factors: Float[Array, "classes d d"]
    colorings: Float[Array, "classes d d"]

    def pair(self, index: Int[Array, " 2"]) -> FactoredPair:
        gap = self.means[index[1]] - self.means[index[0]]
        return FactoredPair(gap, self.factors[index], self.colorings[index])


def inverted(classes: FactoredClasses) -> InvertedClasses:
    factors = jnp.tril(classes.factors)
    return InvertedClasses(classes.means, factors, lapack.invert_lower(factors))


def exponents(classes: FactoredClasses) -> TileFunction:
    return _for_each_pair(classes, lambda pair, row: pair.k(row.beta))


def best_betas(classes: FactoredClasses) -> TileFunction:
    return _for_each_pair(classes, lambda pair, row: best_beta(pair, row.log_odds))


def log_union(
    k: Float[Array, " pairs"],
    beta: Float[Array, " pairs"],
    log_priors: Float[Array, " classes"],
    index: Int[Array, "pairs 2"],
) -> Scalar:
    """A pair of one class with itself is padding, and adds nothing."""
    first, second = index.T
    weights = log_weights(beta, log_priors[first], log_priors[second])
    return log_sum_exp(jnp.where(first == second, -jnp.inf, weights) - k)


def _for_each_pair(classes: FactoredClasses, function: Callable[[FactoredPair, Any], Any]) -> TileFunction:
    # The derivative of an inverse multiplies two columns' units, which could overflow.
    units = column_exponents(classes.factors, DENSE)
    shared = inverted(
        FactoredClasses(scale_columns(classes.means, -units), scale_columns(jnp.tril(classes.factors), units))
    )

    def of_tile(rows: PairList, _: Array) -> Any:
        return jax.vmap(lambda row: function(shared.pair(row.index), row))(rows)

    return of_tile
