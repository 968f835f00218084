"""A model's classes as the analysis sees them: taken two at a time, in bounded memory."""

import abc
from collections.abc import Callable
from typing import Any, TypeAlias, final

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._core.arrays import (
    AnyArray,
    ArrayInput,
    Scalar,
    as_array,
    cast_floats,
    nan_unless,
    safe_divide,
    safe_log,
)
from bayes_jax._core.checks import require
from bayes_jax._core.pytree import pytree, static
from bayes_jax._divergence.gaussian_pairs import DensePair, DiagonalPair, GaussianPair, TiedPair
from bayes_jax._divergence.pairs import DiscretePair, JointPair, Pair
from bayes_jax._models.base import Model, check_model
from bayes_jax._models.discrete import Discrete
from bayes_jax._models.gaussian import Gaussian
from bayes_jax._models.independent import Independent, join_columns, take_columns, with_families
from bayes_jax._models.whitening import DenseWhitening, Whitening

BATCH_VALUES = 2**20
"""Parameters in one batch of pairs."""

PairIndex: TypeAlias = Int[AnyArray, " 2"]


class Classes(abc.ABC):
    log_priors: Float[Array, " classes"]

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

    def map_pairs(self, function: Callable[[Pair, Float[Array, " 2"]], Any]) -> Any:
        """`function(pair, its log-priors)`, stacked in the order of `all_pairs`."""

        def one(index: PairIndex) -> Any:
            return function(self.pair(index), self.log_priors[index])

        indices = all_pairs(self.count)
        most = max(1, BATCH_VALUES // self.pair_values)
        if len(indices) <= most:
            return jax.vmap(one)(indices)
        # Whole batches, so that one compiled body serves them all.
        batches = -(-len(indices) // most)
        padded = np.resize(indices, (batches, -(-len(indices) // batches), 2))
        results = lax.map(jax.checkpoint(jax.vmap(one), prevent_cse=False), padded)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: len(indices)], results)


@final
@pytree
class GaussianClasses(Classes):
    means: Float[Array, "classes d"]
    """All NaN if the model is invalid."""
    whitening: Whitening
    colorings: Float[Array, "stack ..."]
    log_priors: Float[Array, " classes"]
    tied: bool = static()

    @property
    def pair_values(self) -> int:
        return self.means.shape[1] if self.tied else self.colorings[0].size

    def pair(self, index: PairIndex) -> GaussianPair:
        gap = self.means[index[1]] - self.means[index[0]]
        if self.tied:
            return TiedPair(gap, self.whitening)
        if isinstance(self.whitening, DenseWhitening):
            return DensePair(gap, self.whitening.factors[index], self.colorings[index])
        return DiagonalPair(gap, self.whitening.factors[index])

    def tilt(self, index: PairIndex, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        return self.means[index[0]] + self.pair(index).tilt(beta, white)


@final
@pytree
class DiscreteClasses(Classes):
    log_tables: Float[Array, "classes values"]
    log_priors: Float[Array, " classes"]
    sizes: tuple[int, ...] = static()

    @property
    def pair_values(self) -> int:
        return self.log_tables.shape[1]

    def pair(self, index: PairIndex) -> DiscretePair:
        return DiscretePair(self.log_tables[index], self.sizes)

    def tilt(self, index: PairIndex, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        return self.pair(index).tilt(beta, white)


@final
@pytree
class JointClasses(Classes):
    parts: tuple[Classes, ...]
    log_priors: Float[Array, " classes"]
    columns: tuple[tuple[int, ...], ...] = static()

    @property
    def pair_values(self) -> int:
        return sum(part.pair_values for part in self.parts)

    def pair(self, index: PairIndex) -> JointPair:
        return JointPair(tuple(part.pair(index) for part in self.parts))

    def tilt(self, index: PairIndex, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        blocks = zip(self.parts, self.columns, strict=True)
        return join_columns(
            [part.tilt(index, beta, take_columns(white, own)) for part, own in blocks], self.columns
        )


def all_pairs(count: int) -> Int[np.ndarray, "pairs 2"]:
    return np.stack(np.triu_indices(count, 1), axis=1).astype(np.int32)


def classes_from(
    means: Float[Array, "classes d"], whitening: Whitening, log_priors: Float[Array, " classes"], tied: bool
) -> GaussianClasses:
    return GaussianClasses(means, whitening, whitening.coloring(), log_priors, tied)


def has_chernoff_function(model: Model) -> bool:
    return all(isinstance(block.model, Gaussian | Discrete) for block in model.blocks)


def check_chernoff_function(model: Model, purpose: str) -> None:
    check_model(model)
    if not has_chernoff_function(model):
        raise ValueError(
            f"{purpose} needs ∫ p0^β p1^(1-β) in closed form, which only Gaussian, Bernoulli and categorical "
            "columns have. Use bayes_error with a key; a custom model then needs sample=."
        )


def recentered(model: Model) -> Model:
    """With Gaussian columns moved toward the origin, where rows keep more digits. No error changes."""
    families = (block.model for block in model.blocks)
    return with_families(model, [own.recentered() if isinstance(own, Gaussian) else own for own in families])


def classes_of(model: Model, index: PairIndex | None = None) -> Any:
    """All the classes, or the two of `index` with their priors scaled to sum to 1. NaN if invalid."""
    model, valid, priors = cast_floats(model, model.dtype), model.is_valid(), model.priors
    if index is not None:
        valid, priors = valid & (index[0] >= 0), safe_divide(priors[index], priors[index].sum())
    log_priors = safe_log(priors)

    def chosen(values: Array) -> Array:
        return values if index is None else values[index]

    def of_family(family: Any) -> Classes:
        if isinstance(family, Discrete):
            return DiscreteClasses(nan_unless(valid, chosen(family.log_table())), log_priors, family.sizes)
        whitening, tied = family.whitening(), family.structure.tied
        means = nan_unless(valid, chosen(family.recentered().means))
        return classes_from(means, whitening if tied else jax.tree.map(chosen, whitening), log_priors, tied)

    if isinstance(model, Independent):
        return JointClasses(
            tuple(of_family(block.model) for block in model.blocks), log_priors, model.columns
        )
    return of_family(model)


def checked_pair(model: Model, pair: ArrayInput | None) -> PairIndex:
    """Two different class indices. A bad traced pair is (-1, -1): see `pair_of`."""
    count = model.num_classes
    if pair is None and count != 2:
        raise ValueError(f"This compares two classes, and the model has {count}. Pick two with pair=(i, j).")
    index = np.arange(2) if pair is None else as_array(pair, "pair")
    if index.shape != (2,) or index.dtype.kind not in "iu":
        raise ValueError(f"pair must be two class indices; got {pair!r}.")
    valid = require(
        ((index >= 0) & (index < count)).all() & (index[0] != index[1]),
        f"pair must be two different class indices from 0 to {count - 1}; got {pair!r}.",
    )
    return (index.astype(np.int32) + 1) * valid - 1


def pair_of(model: Model, index: PairIndex) -> tuple[Any, Float[Array, " 2"]]:
    """Two classes, and their log-priors scaled to sum to 1. Only their own factors are inverted."""
    classes = classes_of(model, index)
    return classes.pair(np.arange(2)), classes.log_priors
