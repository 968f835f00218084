"""`vmap` for a kernel that XLA cannot see into."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from bayes_jax._kernels.backend import Map
from bayes_jax._kernels.native.pair_batching import pairs_as_one_call
from bayes_jax._kernels.operands import PairList
from bayes_jax._kernels.operations import Call

MAX_FOLDED_ROWS = 256
"""A call with more rows repays its overhead, so its settings are not worth repeating for each row."""


def with_vmap_rule(kernel: Callable[[Call], Any]) -> Callable[[Call], Any]:
    """Calls under one model become one call on all their rows. Any others go one after another."""
    mapped = jax.custom_batching.custom_vmap(kernel)

    @mapped.def_vmap
    def rule(size: int, flags: list[Call], call: Call) -> Any:
        (is_batched,) = flags
        if can_fold(is_batched, call.first_operand.shape[-2]):
            results = as_one_call(mapped, call, is_batched)
        else:
            results = _one_by_one(mapped, call, is_batched)
        return results, jax.tree.map(lambda _: True, results)

    return mapped


def separate_calls(call: Call, maps: Sequence[Map]) -> tuple[int, int]:
    """How many calls that rule leaves of these maps, and the rows of each."""
    calls = 1
    rows = call.num_rows
    for size, flags in maps:
        if can_fold(jax.tree.unflatten(jax.tree.structure(call), flags), rows):
            rows *= size
        else:
            calls *= size
    return calls, rows


def can_fold(is_batched: Call, count: Any) -> bool:
    """Whether the calls of a map, with `count` rows each, can be made as one."""
    if isinstance(is_batched.rows, PairList):
        return True
    head, backward = is_batched.head, is_batched.backward
    if head is None or any(
        jax.tree.leaves((is_batched.parameters, head.log_outlier_level, head.calibration))
    ):
        return False
    if backward is not None and not all(path.startswith("rows.") for path in backward.wanted):
        return False
    only_rows = all(jax.tree.leaves(is_batched.rows)) and not any(jax.tree.leaves(head))
    return only_rows or (not jax.export.is_symbolic_dim(count) and count <= MAX_FOLDED_ROWS)


def as_one_call(kernel: Callable[[Call], Any], call: Call, is_batched: Call) -> Any:
    """The mapped axes come first, in the call and in its results."""
    if isinstance(call.rows, PairList):
        return pairs_as_one_call(kernel, call, is_batched)
    pairs = zip(jax.tree.leaves(call), jax.tree.leaves(is_batched), strict=True)
    size = next(leaf.shape[0] for leaf, batched in pairs if batched)
    count = call.first_operand.shape[-2]
    results = kernel(_fold(call, is_batched, size, count))
    return jax.tree.map(lambda leaf: leaf.reshape(size, count, *leaf.shape[1:]), results)


def _one_by_one(kernel: Callable[[Call], Any], call: Call, is_batched: Call) -> Any:
    leaves, structure = jax.tree.flatten(call)
    stacks = {place: leaves[place] for place, batched in enumerate(jax.tree.leaves(is_batched)) if batched}

    def run(entries: dict[int, Array]) -> Any:
        return kernel(
            jax.tree.unflatten(structure, [entries.get(place, leaf) for place, leaf in enumerate(leaves)])
        )

    return lax.map(run, stacks)


def _fold(call: Call, is_batched: Call, size: Any, count: Any) -> Call:
    """Merges the mapped axis into the rows. A mapped setting becomes one for each row."""

    def fold(leaf: Array, batched: bool, has_rows: bool = True) -> Array:
        leaf = leaf if batched else leaf[None]
        leaf = leaf if has_rows else leaf[:, None]
        return lax.collapse(jnp.broadcast_to(leaf, (size, count, *leaf.shape[2:])), 0, 2)

    settings = {}
    for field in dataclasses.fields(call.head):
        value, batched = getattr(call.head, field.name), getattr(is_batched.head, field.name)
        if "rank" in field.metadata and value is not None:
            has_rows = value.ndim - batched > field.metadata["rank"]
            settings[field.name] = fold(value, batched, has_rows) if batched or has_rows else value
    rows, backward = jax.tree.map(fold, (call.rows, call.backward), (is_batched.rows, is_batched.backward))
    return Call(
        call.operation, rows, call.parameters, dataclasses.replace(call.head, **settings), None, backward
    )
