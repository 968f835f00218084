"""One way to refuse bad values: an error if they are known, NaN if they are traced."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Bool

from bayes_jax._core.arrays import AnyArray, is_concrete

MAX_FETCHED_FLAGS = 2**20


def require(valid: Bool[AnyArray, "..."], message: str | Callable[..., str]) -> Bool[AnyArray, ""]:
    """Raises `ValueError` if `valid` is known and false anywhere; else returns whether all of it holds.

    A callable `message` gets the index of the first failure. Under tracing nothing can be raised, so
    the caller must pass the result to `nan_unless`.
    """
    if not is_concrete(valid):
        return cast(AnyArray, valid.all())
    # A few flags are fetched, which compiles nothing.
    is_large = isinstance(valid, jax.Array) and valid.size > MAX_FETCHED_FLAGS
    stays = is_large or not getattr(valid, "is_fully_replicated", True)
    with jax.ensure_compile_time_eval() if stays else contextlib.nullcontext():
        holds = (valid if stays else np.asarray(valid)).all()
    if not holds:
        raise ValueError(
            message if isinstance(message, str) else message(*map(int, np.argwhere(~host_value(valid))[0]))
        )
    return cast(AnyArray, np.True_)


def host_value(value: Any) -> np.ndarray:
    """Brings `value` to the host, as for an error message.

    Under `grad` alone, tracers still have values to check and to print.
    """
    value = value.to_concrete_value() if isinstance(value, jax.core.Tracer) else value
    if not getattr(value, "is_fully_addressable", True):
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(value, tiled=True)
    return np.asarray(value)


def as_count(value: Any, name: str, *, minimum: int = 1) -> int:
    """A whole number that decides shapes, and so cannot be traced."""
    try:
        count = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be an integer, and static under jit; got {value!r}.") from None
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {count}.")
    return count


def key_data(key: Any) -> jax.Array:
    """The words of a random key, or of an array of keys."""
    try:
        return jax.random.key_data(key)
    except TypeError:
        raise ValueError(f"key must come from jax.random.key; got {key!r}.") from None


def one_key(key: Any, subject: str, hint: str = "") -> jax.Array:
    """The single key that Monte Carlo needs to find `subject`."""
    if key is None:
        raise ValueError(
            f"{subject} is found by Monte Carlo, which needs a key: pass key=jax.random.key(0){hint}."
        )
    if key_data(key).ndim != 1:
        raise ValueError(f"This takes one key; got shape {key.shape}.")
    return key


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def refuse_derivatives(message: str, tree: Any) -> Any:
    """Returns `tree`, and raises if it is differentiated. It guards work whose derivative would be wrong."""
    return tree


@refuse_derivatives.defjvp
def _refuse(message: str, primals: Any, tangents: Any) -> Any:
    raise ValueError(message)
