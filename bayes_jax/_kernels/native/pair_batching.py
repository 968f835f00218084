"""`vmap` for the operations on pairs. The classes of all its calls go in one list, and so do their pairs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from bayes_jax._kernels.operations import PAIR_UNION, Call


def pairs_as_one_call(kernel: Callable[[Call], Any], call: Call, is_batched: Call) -> Any:
    """The mapped axes come first, in the call and in its results."""
    if call.operation is PAIR_UNION:
        # Each call has a sum of its own, but its two passes fold.
        axes = jax.tree.map(lambda batched: 0 if batched else None, is_batched)
        return jax.vmap(lambda one: PAIR_UNION.in_two_passes(one, kernel), (axes,))(call)
    leaves = zip(jax.tree.leaves(call), jax.tree.leaves(is_batched), strict=True)
    size = next(leaf.shape[0] for leaf, batched in leaves if batched)

    def stacked(leaf: Array, batched: bool) -> Array:
        return leaf if batched else jnp.broadcast_to(leaf[None], (size, *leaf.shape))

    stacks = jax.tree.map(stacked, call, is_batched)
    count = stacks.parameters.means.shape[1]
    # In a backward pass each call sums for itself, so it needs classes of its own even if they are equal.
    shares_classes = call.backward is None and not any(jax.tree.leaves(is_batched.parameters))
    if not shares_classes:
        index = stacks.rows.index + count * jnp.arange(size, dtype=jnp.int32)[:, None, None]
        stacks = dataclasses.replace(stacks, rows=dataclasses.replace(stacks.rows, index=index))
    folded = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), stacks)
    results = kernel(dataclasses.replace(folded, parameters=call.parameters) if shares_classes else folded)
    one_call = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stacks)
    types = zip(jax.tree.leaves(results), one_call.result_types().values(), strict=True)
    unfolded = [result.reshape(size, *kind.shape) for result, kind in types]
    return jax.tree.unflatten(jax.tree.structure(results), unfolded)
