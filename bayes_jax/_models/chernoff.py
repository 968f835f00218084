"""A model's classes, taken two at a time, for each family that has a Chernoff function."""

import abc
import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._core import segments
from bayes_jax._core.arrays import AnyArray, Scalar
from bayes_jax._core.chernoff import Pair
from bayes_jax._core.columns import join_columns, take_columns
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.base import Covariance
from bayes_jax._covariance.dense import Dense
from bayes_jax._covariance.pairs import GaussianPair
from bayes_jax._kernels import FactoredClasses, pair_exponents

PairIndex: TypeAlias = Int[AnyArray, " 2"]


class Classes(abc.ABC):
    log_priors: Float[Array, " classes"]
    components: int = 1
    """So many neighbors are the components of one class, and form no pairs with each other."""

    @property
    def count(self) -> int:
        return len(self.log_priors)

    @property
    @abc.abstractmethod
    def pair_values(self) -> int:
        """About how many parameters a pair has."""

    @abc.abstractmethod
    def pair(self, index: PairIndex) -> Pair: ...

    @abc.abstractmethod
    def tilt(self, index: PairIndex, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        """Turns standard normal rows into draws from `p_i^β p_j^(1-β)`, under the `recentered` model."""

    def as_components(self, components: int) -> Self:
        grouped = copy.copy(self)
        grouped.components = components
        return grouped

    def whitened_means(self) -> Float[Array, "classes whitened"] | None:
        """If `k` is `β(1-β)/2` times the squared distance between two points, those points."""
        return None

    def factored(self) -> FactoredClasses | None:
        """The classes as the kernels take them, if each has a dense covariance of its own."""
        return None

    def exponents(self, index: Int[Array, "pairs 2"], beta: Float[Array, " pairs"]) -> Float[Array, " pairs"]:
        """Each pair's `k` at its β."""
        if (factored := self.factored()) is not None:
            return pair_exponents(index, beta, factored)
        return jax.vmap(lambda classes, beta: self.pair(classes).k(beta))(index, beta)


ClassesMaker: TypeAlias = Callable[[Any, Array, Array], Classes]
"""A function of the wanted classes' indices, their log-priors, and a flag that makes them NaN if false."""


@final
class GaussianClasses(Classes):
    def __init__(
        self, means: Float[Array, "classes d"], covariance: Covariance, log_priors: Float[Array, " classes"]
    ) -> None:
        self.means = means
        self.covariance = covariance
        self.log_priors = log_priors
        self._make_pair = covariance.pairs()
        is_full = isinstance(covariance, Dense) and not covariance.tied
        self._factored = FactoredClasses(means, covariance.factors()) if is_full else None

    @property
    def pair_values(self) -> int:
        return self.covariance.pair_size

    def pair(self, index: PairIndex) -> GaussianPair:
        return self._make_pair(index, self.means[index[1]] - self.means[index[0]])

    def tilt(self, index: PairIndex, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        return self.means[index[0]][None] + self.pair(index).tilt(beta, white)

    def whitened_means(self) -> Float[Array, "classes whitened"] | None:
        return self.covariance.whiten(self.means) if self.covariance.tied else None

    def factored(self) -> FactoredClasses | None:
        return self._factored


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
        first, second = jnp.where(common[None], self.log_tables, 0)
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
@dataclasses.dataclass
class DiscreteClasses(Classes):
    log_tables: Float[Array, "classes values"]
    log_priors: Float[Array, " classes"]
    sizes: tuple[int, ...]

    @property
    def pair_values(self) -> int:
        return self.log_tables.shape[1]

    def pair(self, index: PairIndex) -> DiscretePair:
        return DiscretePair(self.log_tables[index], self.sizes)

    def tilt(self, index: PairIndex, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        return self.pair(index).tilt(beta, white)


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


@final
@dataclasses.dataclass
class JointClasses(Classes):
    parts: tuple[Classes, ...]
    log_priors: Float[Array, " classes"]
    columns: tuple[tuple[int, ...], ...]

    @property
    def pair_values(self) -> int:
        return sum(part.pair_values for part in self.parts)

    def pair(self, index: PairIndex) -> JointPair:
        return JointPair(tuple(part.pair(index) for part in self.parts))

    def exponents(self, index: Int[Array, "pairs 2"], beta: Float[Array, " pairs"]) -> Float[Array, " pairs"]:
        return jnp.stack([part.exponents(index, beta) for part in self.parts]).sum(axis=0)

    def tilt(self, index: PairIndex, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        blocks = zip(self.parts, self.columns, strict=True)
        return join_columns(
            [part.tilt(index, beta, take_columns(white, columns)) for part, columns in blocks], self.columns
        )


def all_pairs(count: int) -> Int[np.ndarray, "pairs 2"]:
    return np.stack(np.triu_indices(count, 1), axis=1).astype(np.int32)
