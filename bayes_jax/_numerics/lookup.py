"""The tuned kernel that adds up one table entry for each feature of a row."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from bayes_jax._numerics import segments
from bayes_jax._numerics.distances import ClassScores
from bayes_jax._numerics.plans import Plan

Codes = Int32[Array, "blocks lanes features"]


def table_sums(
    table: Float[Array, "classes values"], sizes: segments.Sizes, plan: Plan
) -> Callable[[Codes], ClassScores]:
    """`Σ_i table[c, start_i + code_i]`, for codes that are within their segments."""
    first, entries = segments.starts(sizes), plan.fence(table.T)

    def add_up(codes: Codes) -> ClassScores:
        found = entries.at[plan.fence(codes + first)].get(mode="promise_in_bounds")
        return plan.fence_scores(jnp.moveaxis(plan.fence(found.sum(axis=2)), -1, 0))

    return add_up


def table_row_values(classes: int, features: int, plan: Plan) -> int:
    """Intermediate values per row."""
    return (classes + 2) * features
