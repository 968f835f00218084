"""A model's classes as the analysis sees them: taken two at a time, in bounded memory."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._analysis.pairs import DensePair, DiagonalPair, Pair, TiedPair
from bayes_jax._models.base import Model, is_finite
from bayes_jax._models.gaussian import Gaussian
from bayes_jax._models.whitening import DenseWhitening, Whitening
from bayes_jax._numerics.arrays import AnyArray, ArrayInput, as_array, nan_unless, safe_divide, safe_log
from bayes_jax._numerics.checks import require
from bayes_jax._numerics.pytree import pytree, static

BATCH_VALUES = 2**20
"""Parameters in one batch of pairs."""

PairIndex: TypeAlias = Int[AnyArray, " 2"]


@pytree
class Classes:
    means: Float[Array, "classes d"]
    """All NaN if the model is invalid."""
    whitening: Whitening
    colorings: Float[Array, "stack ..."]
    log_priors: Float[Array, " classes"]
    tied: bool = static()

    @property
    def count(self) -> int:
        return len(self.means)

    def pair(self, index: PairIndex) -> Pair:
        gap = self.means[index[1]] - self.means[index[0]]
        if self.tied:
            return TiedPair(gap, self.whitening)
        if isinstance(self.whitening, DenseWhitening):
            return DensePair(gap, self.whitening.factors[index], self.colorings[index])
        return DiagonalPair(gap, self.whitening.factors[index])

    def map_pairs(self, function: Callable[[Pair, Float[Array, " 2"]], Any]) -> Any:
        """`function(pair, its log-priors)`, stacked in the order of `all_pairs`."""

        def one(index: PairIndex) -> Any:
            return function(self.pair(index), self.log_priors[index])

        indices = all_pairs(self.count)
        most = max(1, BATCH_VALUES // (self.means.shape[1] if self.tied else self.colorings[0].size))
        if len(indices) <= most:
            return jax.vmap(one)(indices)
        # Whole batches, so that one compiled body serves them all.
        batches = -(-len(indices) // most)
        padded = np.resize(indices, (batches, -(-len(indices) // batches), 2))
        results = lax.map(jax.checkpoint(jax.vmap(one), prevent_cse=False), padded)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: len(indices)], results)


def all_pairs(count: int) -> Int[np.ndarray, "pairs 2"]:
    return np.stack(np.triu_indices(count, 1), axis=1).astype(np.int32)


def classes_from(
    means: Float[Array, "classes d"], whitening: Whitening, log_priors: Float[Array, " classes"], tied: bool
) -> Classes:
    return Classes(means, whitening, whitening.coloring(), log_priors, tied)


def classes_of(model: Gaussian) -> Classes:
    means = nan_unless(is_finite(model), model.recentered().means)
    return classes_from(means, model.whitening(), safe_log(model.priors), model.structure.tied)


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


def pair_of(model: Gaussian, index: PairIndex) -> tuple[Pair, Float[Array, " 2"]]:
    """Two classes, and their log-priors scaled to sum to 1. Only their own factors are inverted."""
    whitening, tied = model.whitening(), model.structure.tied
    if not tied:
        whitening = jax.tree.map(lambda factors: factors[index], whitening)
    means = nan_unless(is_finite(model) & (index[0] >= 0), model.recentered().means[index])
    priors = model.priors[index]
    classes = classes_from(means, whitening, safe_log(safe_divide(priors, priors.sum())), tied)
    return classes.pair(np.arange(2)), classes.log_priors
