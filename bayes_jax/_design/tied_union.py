"""The summed Bhattacharyya bounds of many classes that share a covariance, with the gradient in one pass."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._bounds.pair_batches import Pairs, square_batches
from bayes_jax._core.arrays import Scalar, safe_divide, safe_log
from bayes_jax._core.products import matmul


def log_tied_union(
    points: Float[Array, "classes d"], log_priors: Float[Array, " classes"], components: int
) -> Scalar:
    """`log_union` at β = ½, for whitened means. It has a first derivative in them, and no other."""

    @jax.custom_jvp
    def union(points: Array, log_priors: Array) -> Scalar:
        return _with_gradient(points, log_priors, components, wanted=False)[0]

    @union.defjvp
    def union_jvp(primals: Any, tangents: Any) -> tuple[Scalar, Scalar]:
        value, gradient = _with_gradient(primals[0], primals[1], components, wanted=True)
        return value, (gradient * tangents[0]).sum()

    return union(points, lax.stop_gradient(log_priors))


def _with_gradient(points: Array, log_priors: Array, components: int, *, wanted: bool) -> tuple[Scalar, Any]:
    """Each class sums its pairs' bounds, and the other classes' points weighted by them."""
    batches = square_batches(points, components)
    ones = jnp.ones_like(points[:, :1])
    values = jnp.concatenate([ones, points], axis=1) if wanted else ones

    def add_batch(state: tuple[Scalar, Array], number: Array) -> tuple[tuple[Scalar, Array], None]:
        pairs: Pairs = batches.batch(number)
        first = pairs.first[:, 0]
        second = pairs.second[0]
        logs = pairs.masked((log_priors[first][:, None] + log_priors[second][None]) / 2 - pairs.squared / 8)
        top = jnp.maximum(state[0], logs.max(axis=0).max())
        bounds = jnp.exp(logs - top)
        sums = state[1] * jnp.exp(state[0] - top)
        sums = sums.at[first].add(matmul(bounds, values[second]))
        return (top, sums.at[second].add(matmul(values[first].T, bounds).T)), None

    start = jnp.asarray(jnp.finfo(points.dtype).min), jnp.zeros_like(values)
    (top, sums), _ = lax.scan(add_batch, start, jnp.arange(batches.num_batches, dtype=jnp.int32))
    total = sums[:, 0].sum() / 2
    gradient = safe_divide(sums[:, 1:] - sums[:, :1] * points, 4 * total) if wanted else None
    return top + safe_log(total), gradient
