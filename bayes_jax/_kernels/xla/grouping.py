"""Runs rows through a kernel of the size that they need, by sorting them within a tile."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from bayes_jax._kernels.xla.plans import Plan

GROUPS = 16
"""A tile has this many groups. Only one group's intermediates are in memory at a time."""


def map_by_size(
    kernel: Callable[[int, Any], Any], sizes: Sequence[int], needs: Int[Array, " rows"], rows: Any, plan: Plan
) -> Any:
    """`kernel(size, group)`, with the least of the ascending `sizes` that covers each row of the group.

    The leaves of `rows` and of the result have the rows on their last axis.
    """
    count = len(needs)
    length = -(-count // GROUPS)
    buckets = (needs[:, None] > jnp.array(sizes[:-1], jnp.int32)[None]).sum(axis=1, dtype=jnp.int32)
    # One array of packed keys sorts several times faster than keys with values.
    keys = jnp.sort(buckets * count + jnp.arange(count, dtype=jnp.int32), stable=False)
    keys = jnp.pad(keys, (0, -count % length), mode="edge").reshape(-1, length)
    branches = [lambda group, size=size: kernel(size, group) for size in sizes]

    def run(keys: Int[Array, " length"]) -> Any:
        return lax.switch(
            keys[-1] // count,
            branches,
            jax.tree.map(lambda leaf: plan.fence(_take(leaf, keys % count)), rows),
        )

    places = (
        jnp.zeros(count, jnp.int32).at[keys.ravel()[:count] % count].set(jnp.arange(count, dtype=jnp.int32))
    )
    outputs = lax.map(run, keys)
    return jax.tree.map(
        lambda leaf: _take(jnp.moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], -1), places), outputs
    )


def _take(values: Array, rows: Int[Array, " taken"]) -> Array:
    return values.at[..., rows].get(mode="promise_in_bounds")
