"""Runs EM on a batch of separate problems, with the extrapolation of Varadhan and Roland (2008).

Plain EM for factor analysis often takes thousands of steps, because it creeps along flat ridges.
"""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Bool, Float

from bayes_jax._core.arrays import AnyArray, namespace
from bayes_jax._core.loops import repeat

REACH_FACTOR = 4
"""The longest extrapolation grows by this factor after a success, and shrinks by it after a failure."""


class Limits(NamedTuple):
    max_steps: int
    tolerance: Any


class Update(NamedTuple):
    """The result of one update of EM. The first axis of every leaf runs over the problems."""

    point: Float[AnyArray, "batch parameters"]
    extras: Any
    """What goes with the point, and is not extrapolated."""
    loss: Float[AnyArray, " batch"]
    """The loss at the point that the update started from."""
    change: Float[AnyArray, " batch"]
    """The most that any parameter moved, in standard deviations."""


@runtime_checkable
class Updater(Protocol):
    """A pytree whose leaves' first axis runs over the problems."""

    def update(self, point: Float[AnyArray, "batch parameters"], extras: Any) -> Update: ...


class State(NamedTuple):
    point: Float[AnyArray, "batch parameters"]
    extras: Any
    change: Float[AnyArray, " batch"]
    reach: Float[AnyArray, " batch"]
    steps: Any


def iterate(
    problem: Updater, point: Float[AnyArray, "batch parameters"], extras: Any, limits: Limits
) -> State:
    """Each problem stops on its own, so its result does not depend on the others in the batch."""
    xp = namespace(point)
    ones = xp.ones_like(point[:, 0])
    state = State(point, extras, np.inf * ones, REACH_FACTOR * ones, xp.zeros(len(point), np.int32))

    def is_running(state: State) -> Any:
        return (state.change > limits.tolerance) & (state.steps < limits.max_steps)

    if xp is not np:
        return repeat(
            lambda state: _choose(is_running(state), _step(problem, state), state),
            lambda state: is_running(state).any(),
            state,
        )
    result = jax.tree.map(np.array, state)

    def step_and_retire(active: tuple[Updater, State, np.ndarray]) -> tuple[Updater, State, np.ndarray]:
        """With known shapes, the problems that are done leave the batch."""
        problem, state, places = active
        state = _step(problem, state)
        if (running := is_running(state)).all():
            return problem, state, places
        for whole, part in zip(jax.tree.leaves(result), jax.tree.leaves(state), strict=True):
            whole[places] = part
        return _take((problem, state, places), running)

    repeat(step_and_retire, lambda active: len(active[2]) > 0, (problem, state, np.arange(len(point))))
    return result


def _step(problem: Updater, state: State) -> State:
    """Two updates, a jump along the curve through them, and a third update if the jump did no harm."""
    xp = namespace(state.point)
    first = problem.update(state.point, state.extras)
    second = problem.update(first.point, first.extras)
    slope = first.point - state.point
    bend = second.point - first.point - slope
    slopes, bends = (slope**2).sum(axis=1), (bend**2).sum(axis=1)
    is_limited = slopes >= state.reach**2 * bends
    length = xp.where(
        is_limited, state.reach, xp.sqrt(xp.maximum(slopes / xp.where(is_limited, 1, bends), 1))
    )
    third = problem.update(
        state.point + 2 * length[:, None] * slope + length[:, None] ** 2 * bend, second.extras
    )
    is_better = (third.loss <= second.loss) & xp.isfinite(third.change)
    point, extras = _choose(is_better, third[:2], second[:2])
    grown = xp.where(is_limited, REACH_FACTOR * state.reach, state.reach)
    reach = xp.where(is_better, grown, xp.maximum(length / REACH_FACTOR, 1))
    return State(point, extras, second.change, reach, state.steps + 1)


def _choose(flags: Bool[AnyArray, "..."], chosen: Any, other: Any) -> Any:
    where = namespace(flags).where
    return jax.tree.map(lambda a, b: where(flags.reshape(-1, *(1,) * (a.ndim - 1)), a, b), chosen, other)


def _take(tree: Any, flags: np.ndarray) -> Any:
    return jax.tree.map(lambda leaf: leaf[flags], tree)
