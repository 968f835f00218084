"""Importance sampling of one row, with its classes taken a group at a time.

Each class fits a dense proposal, whatever its own covariance, so all at once may not fit in memory. Every
group gets the same draws, and so the grouping changes a result only by rounding.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_jax._kernels.memory.devices import MIB
from bayes_jax._kernels.sampling.importance import ChunkWeigher, Sampling, average, chunk_draws

MIN_GROUP_BYTES, MAX_GROUP_BYTES = 4 * MIB, 8 * MIB
"""A `memory_budget` sets a group's working memory within these limits."""
MATRICES_PER_CLASS, CHUNKS_PER_CLASS = 12, 8
"""A class holds about this many dense matrices, and this many copies of a chunk of draws."""
ROUND_WEIGHTS = 2**19
"""The pairs of weights that wait for the other groups. Each further round must fit the proposals again."""

ClassIndex: TypeAlias = Int[Array, " group"] | slice


def group_size(
    classes: int, features: int, num_samples: int, dtype: np.dtype, memory_budget: int | None
) -> int:
    """The most classes to take at once."""
    size = chunk_draws(classes, features, num_samples)[1]
    class_bytes = features * (MATRICES_PER_CLASS * features + CHUNKS_PER_CLASS * size) * dtype.itemsize
    return max(1, min(max(memory_budget or MAX_GROUP_BYTES, MIN_GROUP_BYTES), MAX_GROUP_BYTES) // class_bytes)


def map_classes(function: Callable[[ClassIndex], Any], classes: int, group: int) -> Any:
    """Joins the results of `function` for each group. Their leaves have the classes first."""
    if group >= classes:
        return function(slice(None))
    # The groups are filled up, so that one compiled body serves them all.
    results = lax.map(jax.checkpoint(function, prevent_cse=False), _even_parts(classes, group) % classes)
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:classes], results)


def integrate(
    weigher_of: Callable[[ClassIndex, int], ChunkWeigher],
    residuals: Float[Array, "classes features"],
    key: PRNGKeyArray,
    num_samples: int,
    group: int,
) -> tuple[Float[Array, " classes"], Sampling]:
    """The logarithm of each class's mean density over the noise.

    `weigher_of` takes some of the classes, and the pairs of draws in a chunk.
    """
    classes = len(residuals)
    zeros = jnp.zeros_like(residuals[:, 0])
    chunks, size = chunk_draws(classes, residuals.shape[1], num_samples)
    keys = jax.random.split(key, chunks)
    if group >= classes:
        return average(weigher_of(slice(None), size), keys, chunks * size, zeros)

    def weigh_round(places: Int[Array, " chunks"]) -> tuple[Array, Array]:
        def side_by_side(log_weights: Float[Array, "chunks group size"]) -> Float[Array, "group draws"]:
            kept = jnp.where((places < chunks)[:, None, None], log_weights, -jnp.inf)
            return lax.collapse(kept.swapaxes(0, 1), 1, 3)

        def weigh_group(index: ClassIndex) -> Any:
            weigh_chunk = jax.checkpoint(weigher_of(index, size), prevent_cse=False)
            return jax.tree.map(side_by_side, lax.map(weigh_chunk, keys[places % chunks]))

        return map_classes(weigh_group, classes, group)

    rounds = _even_parts(chunks, max(1, ROUND_WEIGHTS // (classes * size)))
    return average(weigh_round, jnp.asarray(rounds), chunks * size, zeros, (rounds.size - chunks) * size)


def _even_parts(count: int, most: int) -> Int[np.ndarray, "parts size"]:
    """Numbers from 0 in the fewest equal parts that cover `count`. The last may pass it."""
    parts = -(-count // most)
    return np.arange(parts * -(-count // parts), dtype=np.int32).reshape(parts, -1)
