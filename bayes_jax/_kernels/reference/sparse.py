"""`sparse_sums`: the product of sparse rows with a table."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._kernels.memory.tiling import fold_rows
from bayes_jax._kernels.operands import Entries, is_usable

BATCH_VALUES = 2**20
"""This many products are held at a time."""


def sparse_sums(entries: Entries, table: Float[Array, "features outputs"]) -> Float[Array, "rows outputs"]:
    def add(totals: Float[Array, "rows outputs"], batch: Any) -> Float[Array, "rows outputs"]:
        rows, columns, values = batch
        values = values.astype(table.dtype)
        good = (values >= 0) & is_usable(values) & (columns >= 0) & (columns < len(table))
        values = jnp.where(good, values, 0)[:, None]
        weights = table[jnp.where(good, columns, 0)]
        # Infinite weights are set apart, so that no NaN reaches a gradient.
        finite = jnp.isfinite(weights)
        terms = values * jnp.where(finite, weights, 0) + jnp.where(finite | (values == 0), 0, weights)
        return totals.at[rows].add(terms + jnp.where(good, 0, jnp.nan)[:, None], mode="drop")

    totals = jnp.zeros((entries.num_rows, table.shape[1]), table.dtype)
    parts = entries.rows(), entries.columns, entries.values
    return fold_rows(add, totals, parts, max(1, BATCH_VALUES // table.shape[1])) if totals.size else totals
