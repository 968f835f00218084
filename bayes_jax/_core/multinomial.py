"""Draws from multinomial distributions, in time that hardly depends on the total."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_jax._core import segments
from bayes_jax._core.poisson import draw_poisson

MAX_ROUNDS = 64
"""Six or so are needed. The limit ends the loop for probabilities that are NaN."""


def draw_multinomial(
    key: PRNGKeyArray, tables: Float[Array, "tables d"], table_of: Int[Array, " rows"], total: int
) -> Float[Array, "rows d"]:
    """Row `i` shares `total` out by the probabilities `tables[table_of[i]]`. It has no derivative.

    Given their sum, Poisson counts are multinomial. So rounds of them place most of a large total, and the
    rest is placed one at a time.
    """
    tables = lax.stop_gradient(tables)
    rows = len(table_of)
    width = tables.shape[1]
    dtype = tables.dtype
    if total > 2 / float(jnp.finfo(dtype).eps):
        raise ValueError(f"{dtype} cannot count to a total of {total:,}. Enable x64 to draw such rows.")
    singles = min(total, max(32, width))
    round_key, single_key = jax.random.split(key)

    def add_round(state: Any) -> Any:
        step, counts, left = state
        mean = jnp.maximum(left - 2 * jnp.sqrt(left), 0)
        drawn = draw_poisson(jax.random.fold_in(round_key, step), mean[:, None] * tables[table_of])
        drawn = jnp.where(drawn.sum(axis=1, keepdims=True) <= left[:, None], drawn, 0)
        return step + 1, counts + drawn, left - drawn.sum(axis=1)

    counts = jnp.zeros((rows, width), dtype)
    left = jnp.full(rows, total, dtype)
    if total > singles:
        _, counts, left = lax.while_loop(
            lambda state: (state[0] < MAX_ROUNDS) & (state[2] > singles).any(), add_round, (0, counts, left)
        )
    levels = jax.random.uniform(single_key, (rows * singles, 1), dtype)
    columns = segments.quantiles(tables, (width,), table_of.repeat(singles), levels).reshape(rows, singles)
    is_needed = jnp.arange(singles, dtype=dtype)[None] < left[:, None]
    return counts.at[jnp.arange(rows, dtype=columns.dtype)[:, None], columns].add(is_needed.astype(dtype))
