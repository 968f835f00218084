"""Loops that run in Python on NumPy arrays, and are compiled on JAX's. So one formula serves both."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayes_jax._core.arrays import cast_floats, float_dtype, is_concrete, namespace
from bayes_jax._core.checks import host_value

State = TypeVar("State")
Function = TypeVar("Function", bound=Callable[..., Any])


def repeat(step: Callable[[State], State], goes_on: Callable[[State], Any], state: State) -> State:
    """Steps in Python for as long as `goes_on` is known, and otherwise in a compiled loop."""
    while is_concrete(is_running := goes_on(state)):
        if not is_running:
            return state
        state = step(state)
    return lax.while_loop(goes_on, step, state)


def times(count: Any, step: Callable[[Any, State], State], state: State) -> State:
    """As `lax.fori_loop` from 0, but `step` takes its turn first."""
    if namespace(count, state) is np:
        return functools.reduce(lambda state, turn: step(turn, state), range(count), state)
    return lax.fori_loop(0, count, step, state)


def each(function: Callable[..., State], *stacks: Any) -> State:
    """As `lax.map`, for a function of several arguments."""
    if namespace(stacks) is not np:
        return lax.map(lambda arguments: function(*arguments), stacks)
    leaves, structure = jax.tree.flatten(stacks)
    found = [function(*jax.tree.unflatten(structure, parts)) for parts in zip(*leaves, strict=True)]
    return jax.tree.map(lambda *parts: np.stack(parts), *found)


def compiled_unless(is_small: Callable[..., bool]) -> Callable[[Function], Function]:
    """As `jax.jit`, but small, known arguments go through NumPy, which is done before a compiler would be."""

    def decorate(function: Function) -> Function:
        compiled = jax.jit(function)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if not (is_concrete(arguments, jnp.zeros(())) and is_small(*arguments)):
                return compiled(*arguments)
            known = jax.tree.map(host_value, arguments)
            with np.errstate(all="ignore"):
                return cast_floats(function(*known), float_dtype(*jax.tree.leaves(known)))

        return cast(Function, call)

    return decorate
