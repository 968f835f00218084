"""Random keys for rows, which do not depend on how the rows are tiled."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from bayes_jax._numerics.checks import key_data
from bayes_jax._numerics.pytree import per_row, pytree, static

COIN_STREAM = 2**16
"""Keeps a rule's coin apart from the draws that score the same row."""


@pytree
class RowKeys:
    """One key for the batch, or one for each row."""

    data: UInt32[Array, "... words"] = per_row(1)
    implementation: object = static()

    def for_tile(self, index: Int[Array, "blocks lanes"]) -> Array:
        """A row's own key is folded with 0, so that it gives what it would under `vmap`."""
        counters = index if self.data.ndim == 1 else jnp.zeros_like(index)
        data = jnp.broadcast_to(self.data, index.shape + self.data.shape[-1:])
        keys = jax.random.wrap_key_data(data, impl=self.implementation)  # type: ignore[arg-type]
        return jax.vmap(jax.vmap(jax.random.fold_in))(keys, counters.astype(jnp.uint32))

    def coins(self, index: Int[Array, "blocks lanes"], dtype: np.dtype) -> Float[Array, "blocks lanes"]:
        """Uniform on [0, 1)."""
        toss = jax.vmap(
            jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, COIN_STREAM), dtype=dtype))
        )
        return toss(self.for_tile(index))


def as_row_keys(key: Any, reason: str) -> RowKeys:
    if key is None:
        raise ValueError(f"{reason} needs a key: pass key=jax.random.key(0).")
    return RowKeys(key_data(key), jax.random.key_impl(key))
