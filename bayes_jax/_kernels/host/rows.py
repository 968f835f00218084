"""Lets a native kernel read a NumPy array where it lies.

JAX shares memory only from a 64-byte boundary on, and NumPy seldom starts there. A copy can take as long as
the scoring. So the values are cut at the first boundary, and only a few at each end are copied. The parts
have the same lengths wherever that falls, or each address would compile again.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Shaped

from bayes_jax._core.arrays import ALIGNMENT, AnyArray
from bayes_jax._kernels.dispatch.choice import prefers_native_cpu
from bayes_jax._kernels.operands import SplitRows

MIN_BYTES = 2**18
"""A smaller array is copied sooner than it is cut."""

Result = TypeVar("Result")
_joined: contextvars.ContextVar[tuple[Any, Any, SplitRows | None]] = contextvars.ContextVar(
    "joined", default=(None, None, None)
)
"""The array in its shape, the same with one axis of rows, and that one's parts."""


def without_copy(function: Callable[[Any], Result], x: Shaped[AnyArray, "..."]) -> Result:
    """Calls a jitted function of rows, which must open them with `joined`."""
    if not (isinstance(x, np.ndarray) and x.nbytes >= MIN_BYTES and _can_share(x)):
        return function(x)
    values = x.reshape(-1)
    start = -x.ctypes.data % ALIGNMENT // x.itemsize
    end = start + x.size - ALIGNMENT // x.itemsize
    rows = SplitRows(
        values[start:end], np.concatenate([values[:start], values[end:]]), np.int32(start), x.shape
    )
    # The caller may write to the array as soon as this returns.
    return jax.block_until_ready(function(rows))


def _can_share(x: np.ndarray) -> bool:
    return (
        type(x) in (np.ndarray, np.memmap)
        and x.flags.c_contiguous
        and x.flags.aligned
        and prefers_native_cpu()
    )


@contextlib.contextmanager
def joined(rows: SplitRows | Shaped[Array, "..."]) -> Iterator[Shaped[Array, "..."]]:
    """Gives the whole array. If only native kernels read it, they get the parts, and it is never made."""
    if not isinstance(rows, SplitRows):
        yield rows
        return
    # The middle overwrites those of the ends' values that are in the wrong place.
    around = jnp.concatenate([rows.ends, rows.middle[len(rows.ends) :], rows.ends])
    flat = lax.dynamic_update_slice(around, rows.middle, [rows.start]).reshape(-1, rows.shape[-1])
    x = flat.reshape(rows.shape)
    token = _joined.set((x, flat, dataclasses.replace(rows, shape=flat.shape)))
    try:
        yield x
    finally:
        _joined.reset(token)


def parts_of(x: object) -> SplitRows | None:
    """The parts from which this very array was `joined`, if it was."""
    _, flat, parts = _joined.get()
    return parts if x is flat else None


def flat_rows(x: Shaped[Array, "*rows columns"]) -> Shaped[Array, "count columns"]:
    """The rows along one axis. A plain reshape of a `joined` array would lose its parts."""
    whole, flat, _ = _joined.get()
    return flat if x is whole else x.reshape(-1, x.shape[-1])
