"""The Chernoff functions of Poisson and multinomial classes."""

import dataclasses
from collections.abc import Callable
from typing import final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_jax._core.arrays import Scalar
from bayes_jax._core.chernoff import Pair
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._core.multinomial import draw_multinomial
from bayes_jax._core.poisson import draw_poisson
from bayes_jax._core.pytree import pytree, static
from bayes_jax._models.chernoff import Classes, PairIndex


@final
@pytree
class CountPair(Pair):
    """As for categories, sums run over the rows that both classes allow, also where β is 0 or 1."""

    roots: Float[Array, "2 features"]
    """The square roots of the rates, or of the probabilities."""
    total: int | None = static()
    """A multinomial row's. It is None for Poisson classes."""

    def _log_tilted(self, beta: Scalar) -> Float[Array, " features"]:
        """`ln λ0^β λ1^(1-β)`."""
        common = (self.roots != 0).all(axis=0)
        first, second = 2 * jnp.log(jnp.where(common[None], self.roots, 1))
        return jnp.where(common, beta * first + (1 - beta) * second, -jnp.inf)

    def _poisson_k(self, beta: Scalar) -> Scalar:
        first, second = self.roots
        direct = beta * first**2 + (1 - beta) * second**2 - jnp.exp(self._log_tilted(beta))
        # Those terms cancel where the rates are alike.
        is_near = abs(first - second) < second / 2
        change = jnp.where(is_near, first - second, 0) / jnp.where(is_near, second, 1)
        near = second**2 * (beta * change * (2 + change) - jnp.expm1(2 * beta * jnp.log1p(change)))
        return jnp.where(is_near, near, direct).sum()

    def k(self, beta: Scalar) -> Scalar:
        k = self._poisson_k(beta)
        if self.total is None:
            return k
        # For probabilities, that sum is what `Σ θ0^β θ1^(1-β)` falls short of 1.
        is_near = k < 0.5
        near = jnp.log1p(-jnp.where(is_near, k, 0))
        return -float(self.total) * jnp.where(is_near, near, log_sum_exp(self._log_tilted(beta))) + 0 * k

    def quick_k(self) -> tuple[Callable[[Scalar], Scalar], int]:
        return self.k, 1

    def tilt(self, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        """Draws from `p0^β p1^(1-β)`, which is of the same family."""
        key = _key_from(white)
        logs = self._log_tilted(beta)
        if self.total is None:
            return draw_poisson(key, jnp.broadcast_to(jnp.exp(logs), white.shape))
        return draw_multinomial(key, jax.nn.softmax(logs)[None], jnp.zeros(len(white), int), self.total)


def _key_from(white: Float[Array, "rows d"]) -> PRNGKeyArray:
    """A count takes more than one random number, so the normal rows serve only as a seed."""
    bits = lax.bitcast_convert_type(white.astype(jnp.float32), jnp.uint32)
    words = jnp.stack([bits[::2].sum(dtype=jnp.uint32), bits[1::2].sum(dtype=jnp.uint32)])
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@final
@dataclasses.dataclass
class CountClasses(Classes):
    roots: Float[Array, "classes features"]
    log_priors: Float[Array, " classes"]
    total: int | None

    @property
    def pair_values(self) -> int:
        return self.roots.shape[1]

    def pair(self, index: PairIndex) -> CountPair:
        return CountPair(self.roots[index], self.total)

    def tilt(self, index: PairIndex, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        return self.pair(index).tilt(beta, white)
