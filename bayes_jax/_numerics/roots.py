"""Root finding in a fixed number of steps, so that NaN input cannot make it loop forever."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float


def bisect(
    is_past: Callable[[Array], Bool[Array, "..."]],
    low: Float[Array, "*shape"],
    high: Float[Array, "*shape"],
    steps: int,
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """Narrows each bracket around the point where `is_past` turns true."""

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        past = is_past(middle)
        return jnp.where(past, low, middle), jnp.where(past, middle, high)

    return lax.fori_loop(0, steps, halve, (low, high))
