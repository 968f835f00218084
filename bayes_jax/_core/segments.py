"""Ragged tables stored flat: along the last axis come `sizes[0]` values, then `sizes[1]`, and so on."""

from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Int32, Shaped

from bayes_jax._core.arrays import AnyArray, namespace

Sizes: TypeAlias = tuple[int, ...]


def starts(sizes: Sizes) -> Int32[np.ndarray, " segments"]:
    """Returns the position of each segment's first value."""
    return (np.cumsum(sizes) - sizes).astype(np.int32)


def owners(sizes: Sizes) -> Int32[np.ndarray, " values"]:
    """Returns the segment that each value belongs to."""
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def split(values: Shaped[AnyArray, "... values"], sizes: Sizes) -> list[AnyArray]:
    return list(namespace(values).split(values, starts(sizes)[1:], axis=-1))


def repeat(values: Shaped[AnyArray, "... segments"], sizes: Sizes) -> Shaped[AnyArray, "... values"]:
    """Copies each segment's value to all of that segment's positions."""
    if len(set(sizes)) == 1:
        return values.repeat(sizes[0], axis=-1)
    return values[..., owners(sizes)]


def total(values: Float[AnyArray, "... values"], sizes: Sizes) -> Float[AnyArray, "... segments"]:
    """Sums each segment."""
    if len(set(sizes)) == 1:
        return values.reshape(*values.shape[:-1], len(sizes), sizes[0]).sum(axis=-1)
    if namespace(values) is np:
        return np.add.reduceat(values, starts(sizes), axis=-1)
    return jnp.zeros_like(values[..., : len(sizes)]).at[..., owners(sizes)].add(values)


def log_total(terms: Float[Array, "... values"], sizes: Sizes) -> Float[Array, "... segments"]:
    """Returns the `logsumexp` of each segment, which must have a finite term."""
    frozen = lax.stop_gradient(terms)
    top = jnp.full_like(frozen[..., : len(sizes)], -jnp.inf).at[..., owners(sizes)].max(frozen)
    return top + jnp.log(total(jnp.exp(terms - repeat(top, sizes)), sizes))


def quantiles(
    weights: Float[Array, "tables values"],
    sizes: Sizes,
    table_of: Int[Array, " rows"],
    levels: Float[Array, "rows segments"],
) -> Int[Array, "rows segments"]:
    """Inverts each segment's cumulative distribution at `levels`, by binary search.

    Row `i` uses `weights[table_of[i]]`. A position of weight 0 is never returned.
    """
    first = starts(sizes)
    cumulative = jnp.zeros_like(weights)
    for size in set(sizes):
        positions = first[np.equal(sizes, size), None] + np.arange(size)
        part = weights[:, positions]
        # A parallel cumulative sum may round upward at a weight of 0, so such entries repeat the last sum.
        cumulative = cumulative.at[:, positions].set(
            lax.cummax(jnp.where(part > 0, part.cumsum(axis=2), 0), axis=2)
        )
    low = jnp.zeros_like(levels, jnp.int32) + first[None]
    high = low + np.array(sizes, np.int32)[None] - 1
    totals = cumulative[table_of[:, None], high]
    targets = jnp.minimum(levels * totals, jnp.nextafter(totals, 0))
    for _ in range((max(sizes) - 1).bit_length()):
        middle = (low + high) // 2
        past = cumulative[table_of[:, None], middle] > targets
        low = jnp.where(past, low, jnp.minimum(middle + 1, high))
        high = jnp.where(past, middle, high)
    return high - first[None]
