"""Two classes, and their Chernoff function `k(β) = -ln ∫ p0^β p1^(1-β)`."""

import abc
from collections.abc import Callable
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayes_jax._core import segments
from bayes_jax._core.arrays import Scalar
from bayes_jax._core.pytree import pytree, static


class Pair(abc.ABC):
    """The first class's density takes the exponent β."""

    @abc.abstractmethod
    def k(self, beta: Scalar) -> Scalar:
        """Differentiable to any order. Infinite if the classes never overlap."""

    @abc.abstractmethod
    def quick_k(self) -> tuple[Callable[[Scalar], Scalar], int]:
        """A cheap `k` for searches, to be differentiated in β alone; and the number of terms that it adds."""


@final
@pytree
class DiscretePair(Pair):
    """Sums run over the values that both classes allow, also where β is 0 or 1."""

    log_tables: Float[Array, "2 values"]
    sizes: segments.Sizes = static()

    def _log_tilted(self, beta: Scalar) -> tuple[Float[Array, " values"], Bool[Array, ""]]:
        """`ln p0^β p1^(1-β)`, finite in a feature with no common value; and whether there is such a one."""
        common = (self.log_tables != -jnp.inf).all(axis=0)
        disjoint = segments.total(common.astype(beta.dtype), self.sizes) == 0
        first, second = jnp.where(common, self.log_tables, 0)
        kept = common | segments.repeat(disjoint, self.sizes)
        return jnp.where(kept, beta * first + (1 - beta) * second, -jnp.inf), disjoint.any()

    def k(self, beta: Scalar) -> Scalar:
        terms, disjoint = self._log_tilted(beta)
        return jnp.where(disjoint, jnp.inf, -segments.log_total(terms, self.sizes).sum())

    def quick_k(self) -> tuple[Callable[[Scalar], Scalar], int]:
        return self.k, len(self.sizes)

    def tilt(self, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        """Turns standard normal rows into draws from `p0^β p1^(1-β)`."""
        terms, _ = self._log_tilted(beta)
        weights = jnp.exp(terms - segments.repeat(segments.log_total(terms, self.sizes), self.sizes))
        levels = jax.scipy.special.ndtr(white)
        return segments.quantiles(weights[None], self.sizes, jnp.zeros(len(white), int), levels).astype(
            white.dtype
        )


@final
@pytree
class JointPair(Pair):
    """Independent blocks add their `k`."""

    parts: tuple[Pair, ...]

    def k(self, beta: Scalar) -> Scalar:
        return jnp.stack([part.k(beta) for part in self.parts]).sum()

    def quick_k(self) -> tuple[Callable[[Scalar], Scalar], int]:
        curves, terms = zip(*(part.quick_k() for part in self.parts), strict=True)
        return lambda beta: jnp.stack([k(beta) for k in curves]).sum(), sum(terms)
