"""Root finding in a bounded number of steps, so that NaN input cannot make it loop forever."""

from collections.abc import Callable
from typing import NamedTuple

import jax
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


class _Search(NamedTuple):
    point: Array
    low: Array
    high: Array
    move: Array
    previous_move: Array
    steps: Array
    done: Array


def newton(
    function: Callable[[Array], Array], low: Float[Array, ""], high: Float[Array, ""], max_steps: int = 100
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """Returns the root of an increasing function between `low` and `high`, and whether it was found.

    A Newton step that would leave the bracket, or that shrinks too slowly, gives way to bisection.
    """
    eps = jnp.finfo(low.dtype).eps

    def step(search: _Search) -> _Search:
        point = search.point
        value, slope = jax.jvp(function, (point,), (jnp.ones_like(point),))
        below = jnp.where(value < 0, point, search.low)
        above = jnp.where(value < 0, search.high, point)
        move = jnp.where(value == 0, 0, -value / slope)
        # Newton squares the error, so a move this small leaves one of about `eps`.
        done = abs(move) <= jnp.sqrt(eps) * jnp.minimum(point - low, high - point)
        safe = (point + move > below) & (point + move < above) & (abs(move) <= abs(search.previous_move) / 2)
        move = jnp.where(safe | done, move, (below + above) / 2 - point)
        done |= above - below <= eps * abs(above)
        return _Search(point + move, below, above, move, search.move, search.steps + 1, done)

    start = _Search(
        (low + high) / 2, low, high, high - low, high - low, jnp.zeros_like(low, int), low == high
    )
    end = lax.while_loop(lambda search: ~search.done & (search.steps < max_steps), step, start)
    return end.point, end.done
