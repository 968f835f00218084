"""A zero-sum game against an opponent with a few pure strategies, solved from best responses alone.

Each step asks for the best response to some weights, which bounds the game's value from below. A small
linear program mixes the responses so far, which bounds it from above, and its dual suggests the next weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._core import lapack
from bayes_jax._core.products import matmul

LEAST_WEIGHT = 1e-20
"""Every strategy keeps some weight, so that no response gives away what costs it nothing."""
PULLS = (0.8, 0.5, 0.0)
"""How far each step in turn stays with the best weights so far. The duals alone would swing wildly."""


class Solution(NamedTuple):
    shares: Float[Array, " strategies"]
    queries: Float[Array, "strategies strategies"]
    """The weights whose best responses are mixed in those `shares`."""
    weights: Float[Array, " strategies"]
    lower: Float[Array, ""]
    """The cost of the best response to `weights`."""


class _Search(NamedTuple):
    step: Array
    queries: Array
    costs: Array
    basis: Array
    duals: Array
    upper: Array
    best: Solution


def solve_game(
    respond: Callable[[Array], tuple[Array, Array]],
    start: Float[Array, " strategies"],
    *,
    jitter: float,
    tolerance: float,
    max_steps: int,
) -> Solution:
    """`respond` gives a best response's costs, 0 or more, and what rounding may raise them to.

    The duals often sit exactly on a tie between responses, so most queries are moved by `jitter`.
    """
    count = len(start)

    def advance(search: _Search) -> _Search:
        step, best = search.step, search.best
        pull = jnp.array(PULLS, start.dtype)[step % len(PULLS)]
        shake = jitter * jax.random.normal(jax.random.fold_in(jax.random.key(0), step), (count,), start.dtype)
        query = (pull * best.weights + (1 - pull) * search.duals) * jnp.exp(shake * (pull > 0))
        query = jnp.maximum(query / query.sum(), LEAST_WEIGHT)
        exact, cautious = respond(query)
        queries, costs = search.queries.at[step].set(query), search.costs.at[step].set(cautious)

        first = jnp.arange(count).at[jnp.argmax(cautious)].set(count)
        scale = jnp.maximum(jnp.minimum(search.upper, cautious.max()), jnp.finfo(start.dtype).tiny ** 0.5)
        basis, shares, duals = _best_mixture(
            costs / scale, step + 1, jnp.where(step == 0, first, search.basis)
        )
        mixed = jnp.maximum(basis - count, 0)
        upper, lower = matmul(shares, costs[mixed]).max(), (query * exact).sum()
        best = Solution(
            *_either(upper < search.upper, (shares, queries[mixed]), best[:2]),
            *_either(lower > best.lower, (query, lower), best[2:]),
        )
        return _Search(step + 1, queries, costs, basis, duals, jnp.minimum(upper, search.upper), best)

    def unsettled(search: _Search) -> Array:
        return (search.step < max_steps) & (search.upper * (1 - tolerance) > search.best.lower)

    pool, infinity = jnp.zeros((max_steps, count), start.dtype), jnp.full_like(start[0], jnp.inf)
    nothing = Solution(start, start + jnp.zeros_like(start)[:, None], start, -infinity)
    search = _Search(jnp.int32(0), pool, pool, jnp.arange(count), start, infinity, nothing)
    return lax.while_loop(unsettled, advance, search).best


def _either(condition: Array, new: tuple[Array, ...], old: tuple[Array, ...]) -> list[Array]:
    return [jnp.where(condition, *pair) for pair in zip(new, old, strict=True)]


def _best_mixture(
    costs: Float[Array, "responses strategies"], known: Int[Array, ""], basis: Int[Array, " strategies"]
) -> tuple[Int[Array, " strategies"], Float[Array, " strategies"], Float[Array, " strategies"]]:
    """The simplex method for `min v` with `shares @ costs + slacks = v` and `Σ shares = 1`, from a basis.

    The slacks are numbered first. It returns the new basis, its shares, and the duals.
    """
    count, dtype = costs.shape[1], costs.dtype
    noise = 4 * jnp.finfo(dtype).eps
    sizes = jnp.concatenate([jnp.ones(count, dtype), jnp.maximum(costs.max(axis=1), 1)])
    responses = jnp.pad(costs, ((0, 0), (0, 1)), constant_values=1)
    columns = jnp.concatenate([jnp.eye(count, count + 1, dtype=dtype), responses]) / sizes[:, None]
    value_column = jnp.full((1, count + 1), -1, dtype).at[0, count].set(0)

    def invert(basis: Array) -> Array:
        return lapack.inverse(jnp.concatenate([columns[basis], value_column]).T)

    def pivot(state: Any) -> Any:
        basis, inverse, pivots, _ = state
        allowed = (jnp.arange(len(columns)) < count + known).at[basis].set(False)
        gains = jnp.where(allowed, matmul(columns, inverse[count]), 0)
        entering = jnp.argmax(gains)
        direction = matmul(inverse[:count], columns[entering])
        steep = direction > noise * abs(direction).max()
        leaving = jnp.argmin(
            jnp.where(steep, (jnp.maximum(inverse[:count, count], 0) + noise) / direction, jnp.inf)
        )
        moved = basis.at[leaving].set(entering)
        updated = invert(moved)
        improves = (gains[entering] > noise) & steep.any() & jnp.isfinite(updated).all()
        return *_either(improves, (moved, updated), (basis, inverse)), pivots + 1, improves

    start = (basis, invert(basis), jnp.int32(0), jnp.asarray(True))
    basis, inverse, _, _ = lax.while_loop(lambda state: state[3] & (state[2] < 10 + 2 * count), pivot, start)
    shares = jnp.where(basis >= count, jnp.maximum(inverse[:count, count], 0) / sizes[basis], 0)
    duals = jnp.maximum(-inverse[count, :count], 0)
    return basis, shares / shares.sum(), duals / duals.sum()
