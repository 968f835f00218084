"""Ragged tables stored flat: along the last axis come `sizes[0]` values, then `sizes[1]`, and so on."""

from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Int32, Shaped

from bayes_jax._core.arrays import AnyArray, namespace

Sizes: TypeAlias = tuple[int, ...]


def starts(sizes: Sizes) -> Int32[np.ndarray, " segments"]:
    return (np.cumsum(sizes) - sizes).astype(np.int32)


def owners(sizes: Sizes) -> Int32[np.ndarray, " values"]:
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def split(values: Shaped[AnyArray, "... values"], sizes: Sizes) -> list[AnyArray]:
    return list(namespace(values).split(values, starts(sizes)[1:], axis=-1))


def repeat(values: Shaped[AnyArray, "... segments"], sizes: Sizes) -> Shaped[AnyArray, "... values"]:
    """Each segment's value, at each of its places."""
    if len(set(sizes)) == 1:
        return values.repeat(sizes[0], axis=-1)
    return values[..., owners(sizes)]


def total(values: Float[AnyArray, "... values"], sizes: Sizes) -> Float[AnyArray, "... segments"]:
    if len(set(sizes)) == 1:
        return values.reshape(*values.shape[:-1], len(sizes), sizes[0]).sum(axis=-1)
    if namespace(values) is np:
        return np.add.reduceat(values, starts(sizes), axis=-1)
    return jnp.zeros_like(values[..., : len(sizes)]).at[..., owners(sizes)].add(values)


def log_total(terms: Float[Array, "... values"], sizes: Sizes) -> Float[Array, "... segments"]:
    """The `logsumexp` of each segment, which must have a finite term."""
    frozen = lax.stop_gradient(terms)
    top = jnp.full_like(frozen[..., : len(sizes)], -jnp.inf).at[..., owners(sizes)].max(frozen)
    return top + jnp.log(total(jnp.exp(terms - repeat(top, sizes)), sizes))


def quantiles(
    weights: Float[Array, "tables values"],
    sizes: Sizes,
    table_of: Int[Array, " rows"],
    levels: Float[Array, "rows segments"],
) -> Int[Array, "rows segments"]:
    """Where in each segment the running share of the weights passes `levels`. Never at a weight of 0."""
    first, running = starts(sizes), jnp.zeros_like(weights)
    for size in set(sizes):
        places = first[np.equal(sizes, size), None] + np.arange(size)
        part = weights[:, places]
        # A parallel running sum may round upward at a weight of 0.
        running = running.at[:, places].set(lax.cummax(jnp.where(part > 0, part.cumsum(axis=2), 0), axis=2))
    low = jnp.zeros_like(levels, jnp.int32) + first
    high = low + np.array(sizes, np.int32) - 1
    whole = running[table_of[:, None], high]
    targets = jnp.minimum(levels * whole, jnp.nextafter(whole, 0))
    for _ in range((max(sizes) - 1).bit_length()):
        middle = (low + high) // 2
        past = running[table_of[:, None], middle] > targets
        low, high = jnp.where(past, low, jnp.minimum(middle + 1, high)), jnp.where(past, middle, high)
    return high - first
