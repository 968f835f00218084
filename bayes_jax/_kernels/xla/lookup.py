"""The tuned kernel that adds up one table entry for each feature of a row."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from bayes_jax._core import segments
from bayes_jax._kernels.xla.distances import ClassScores
from bayes_jax._kernels.xla.plans import Plan

Codes = Int32[Array, "blocks lanes features"]


MAX_JOINT_VALUES = 2**13
"""Entries in the joint table of a few neighboring features, over all classes. It should stay in the cache."""


def table_sums(
    table: Float[Array, "classes values"], sizes: segments.Sizes, plan: Plan
) -> Callable[[Codes], ClassScores]:
    """`Σ_i table[c, start_i + code_i]`, for codes that are within their segments.

    Small features are joined in groups, so that one look-up serves several.
    """
    group, size = _group_size(len(table), sizes, plan), max(sizes)
    if group > 1:
        table, sizes = _joint_table(table, sizes, group), (size**group,) * -(-len(sizes) // group)
    first, entries = segments.starts(sizes), plan.fence(table.T)

    def add_up(codes: Codes) -> ClassScores:
        columns = plan.fence_in_order(jnp.moveaxis(codes, -1, 0))
        digits = jnp.pad(columns, ((0, -len(columns) % group), (0, 0), (0, 0)))
        places = sum(digits[k::group] * size ** (group - 1 - k) for k in range(group)) + first[:, None, None]
        found = plan.fence(entries.at[plan.fence(places)].get(mode="promise_in_bounds"))
        return plan.fence_scores(jnp.moveaxis(plan.fence(plan.sum(found)), -1, 0))

    return add_up


def table_row_values(classes: int, sizes: segments.Sizes, plan: Plan) -> int:
    """Intermediate values per row."""
    return classes * -(-len(sizes) // _group_size(classes, sizes, plan)) + 2 * len(sizes)


def _group_size(classes: int, sizes: segments.Sizes, plan: Plan) -> int:
    if plan.differentiable:
        return 1
    return max(1, min(len(sizes), int(math.log(MAX_JOINT_VALUES / classes, max(2, *sizes)))))


def _joint_table(
    table: Float[Array, "classes values"], sizes: segments.Sizes, group: int
) -> Float[Array, "classes joint"]:
    """Every feature gets the largest size, and the last group is filled up with features that add 0."""
    size = max(sizes)
    places = segments.starts(sizes)[:, None] + np.minimum(np.arange(size), np.array(sizes)[:, None] - 1)
    square = jnp.pad(table[:, places], ((0, 0), (0, -len(sizes) % group), (0, 0)))
    joint = square[:, ::group]
    for k in range(1, group):
        joint = (joint[..., None] + square[:, k::group, None]).reshape(*joint.shape[:2], -1)
    return joint.reshape(len(table), -1)
