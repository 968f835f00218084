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
from bayes_jax._core.arrays import as_float
from bayes_jax._core.products import matmul

MIN_WEIGHT = 1e-20
"""Every strategy keeps some weight, so that a best response never accepts a needless cost against it."""
SMOOTHING = (0.8, 0.5, 0.0)
"""Steps take turns to mix these shares of the best weights so far into the duals, which alone oscillate."""


class Solution(NamedTuple):
    shares: Float[Array, " strategies"]
    queries: Float[Array, "strategies strategies"]
    """The weights whose best responses are mixed in those `shares`."""
    weights: Float[Array, " strategies"]
    lower: Float[Array, ""]
    """The cost of the best response to `weights`."""


class _Search(NamedTuple):
    """The queries and their costs so far, the linear program's state, and the best bounds."""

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
    """Solves the game by column generation, from the weights `start`.

    `respond(weights)` returns the costs of a best response, which must be 0 or more, and the worst that
    rounding could make them. The duals often sit exactly on a tie between responses, so most queries are
    perturbed by `jitter`.
    """
    count = len(start)

    def advance(search: _Search) -> _Search:
        step = search.step
        best = search.best
        smoothing = jnp.array(SMOOTHING, start.dtype)[step % len(SMOOTHING)]
        perturbation = jitter * jax.random.normal(
            jax.random.fold_in(jax.random.key(0), step), (count,), start.dtype
        )
        query = (smoothing * best.weights + (1 - smoothing) * search.duals) * jnp.exp(
            perturbation * as_float(smoothing > 0, start)
        )
        query = jnp.maximum(query / query.sum(), MIN_WEIGHT)
        exact, worst_case = respond(query)
        queries = search.queries.at[step].set(query)
        costs = search.costs.at[step].set(worst_case)

        # The first basis holds the one response, and every slack but that of its greatest cost.
        first = jnp.arange(count).at[jnp.argmax(worst_case)].set(count)
        scale = jnp.maximum(jnp.minimum(search.upper, worst_case.max()), jnp.finfo(start.dtype).tiny ** 0.5)
        basis, shares, duals = _best_mixture(
            costs / scale, step + 1, jnp.where(step == 0, first, search.basis)
        )
        mixed = jnp.maximum(basis - count, 0)
        upper = matmul(shares, costs[mixed]).max()
        lower = (query * exact).sum()
        best = Solution(
            *_select(upper < search.upper, (shares, queries[mixed]), best[:2]),
            *_select(lower > best.lower, (query, lower), best[2:]),
        )
        return _Search(step + 1, queries, costs, basis, duals, jnp.minimum(upper, search.upper), best)

    def should_continue(search: _Search) -> Array:
        return (search.step < max_steps) & (search.upper * (1 - tolerance) > search.best.lower)

    pool = jnp.zeros((max_steps, count), start.dtype)
    infinity = jnp.full_like(start[0], jnp.inf)
    initial = Solution(start, jnp.broadcast_to(start, (count, count)), start, -infinity)
    search = _Search(jnp.int32(0), pool, pool, jnp.arange(count), start, infinity, initial)
    return lax.while_loop(should_continue, advance, search).best


def _select(condition: Array, new: tuple[Array, ...], old: tuple[Array, ...]) -> list[Array]:
    return [jnp.where(condition, *pair) for pair in zip(new, old, strict=True)]


def _best_mixture(
    costs: Float[Array, "responses strategies"],
    num_responses: Int[Array, ""],
    basis: Int[Array, " strategies"],
) -> tuple[Int[Array, " strategies"], Float[Array, " strategies"], Float[Array, " strategies"]]:
    """Minimizes `v` with `shares @ costs + slacks = v` and `Σ shares = 1`, by the simplex method.

    It starts from `basis`, in which the slacks are numbered first. Only the first `num_responses` rows of
    `costs` count. It returns the new basis, its shares, and the duals.
    """
    count = costs.shape[1]
    dtype = costs.dtype
    tolerance = 4 * jnp.finfo(dtype).eps
    sizes = jnp.concatenate([jnp.ones(count, dtype), jnp.maximum(costs.max(axis=1), 1)])
    responses = jnp.pad(costs, ((0, 0), (0, 1)), constant_values=1)
    columns = jnp.concatenate([jnp.eye(count, count + 1, dtype=dtype), responses]) / sizes[:, None]
    value_column = jnp.full((1, count + 1), -1, dtype).at[0, count].set(0)

    def invert(basis: Array) -> Array:
        return lapack.inverse(jnp.concatenate([columns[basis], value_column]).T)

    def pivot(state: Any) -> Any:
        basis, inverse, pivots, _ = state
        indices = jnp.arange(len(columns), dtype=num_responses.dtype)
        allowed = (indices < count + num_responses).at[basis].set(False)
        gains = jnp.where(allowed, matmul(columns, inverse[count]), 0)
        entering = jnp.argmax(gains)
        direction = matmul(inverse[:count], columns[entering])
        eligible = direction > tolerance * abs(direction).max()
        leaving = jnp.argmin(
            jnp.where(eligible, (jnp.maximum(inverse[:count, count], 0) + tolerance) / direction, jnp.inf)
        )
        moved = basis.at[leaving].set(entering)
        updated = invert(moved)
        improves = (gains[entering] > tolerance) & eligible.any() & jnp.isfinite(updated).all()
        return *_select(improves, (moved, updated), (basis, inverse)), pivots + 1, improves

    start = (basis, invert(basis), jnp.int32(0), jnp.asarray(True))
    basis, inverse, _, _ = lax.while_loop(lambda state: state[3] & (state[2] < 10 + 2 * count), pivot, start)
    shares = jnp.where(basis >= count, jnp.maximum(inverse[:count, count], 0) / sizes[basis], 0)
    duals = jnp.maximum(-inverse[count, :count], 0)
    return basis, shares / shares.sum(), duals / duals.sum()
