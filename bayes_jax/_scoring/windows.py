"""Lets host rows of many lengths share a few compiled programs.

Each length is a program, which takes some tens of milliseconds to compile and a megabyte to keep. So a rare
length is scored in windows of a standard one, which are views of the rows, and the results are joined on the
host. That costs a little in every call, so a length that keeps coming back gets its own program after all.

Rows that are bound for an accelerator go in windows too if they are many, so that one is sent while the last
is scored. XLA stages a transfer in pinned memory, on a thread of its own, only if it is under 1 GiB.
"""

import collections
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import AnyArray, aligned_zeros, is_concrete
from bayes_jax._core.rowwise import Shape, check_row_fields, map_row_fields
from bayes_jax._models.model import Model
from bayes_jax._scoring.driver import Settings

WINDOW_ROWS = {64: 0, 256: 2**6, 1024: 2**10, 4096: 2**14, 16_384: 2**18}
"""Each window, and the fewest rows that take it. They balance the number of calls against the overlap."""
MAX_WINDOWED_VALUES = 2**24
"""With more features and scores than this, a compilation costs less than joining the windows."""
IN_FLIGHT = 2
"""A device works on this many batches while the next one is sent."""
PROGRAMS_PER_TRIPLING = 4
"""The first so many lengths get a program at once, the next so many on their third call, and so on."""


class _Lengths:
    """The lengths that one kind of call has had. Its programs grow as the logarithm of its calls."""

    def __init__(self) -> None:
        self.compiled: set[Shape] = set()
        self.calls: collections.Counter[Shape] = collections.Counter()

    def earns_program(self, shape: Shape) -> bool:
        self.calls[shape] += 1
        if self.calls[shape] >= 3 ** (len(self.compiled) // PROGRAMS_PER_TRIPLING):
            self.compiled.add(shape)
        return shape in self.compiled


lengths_seen: collections.defaultdict[Any, _Lengths] = collections.defaultdict(_Lengths)


def is_rare(call: Hashable, model: Model | None, shape: Shape, width: int, settings: Settings) -> bool:
    """Whether rows with this leading shape, and `width` dense values each, should go in windows."""
    # There are few powers of two, and the windows themselves are among them.
    if len(shape) == 1 and shape[0] & (shape[0] - 1) == 0:
        return False
    lengths = lengths_seen[call, type(model), width]
    if shape in lengths.compiled:
        return False
    values = math.prod(shape) * (width + (0 if model is None else model.num_classes))
    is_small = 0 < values < MAX_WINDOWED_VALUES
    return is_small and can_join_on_host(model, settings) and not lengths.earns_program(shape)


def can_join_on_host(*arguments: Any) -> bool:
    """Whether a call with these arguments gives results that are known, and on no mesh."""
    # Within a caller's jit, even a new constant is traced.
    leaves = jax.tree.leaves((arguments, jnp.zeros(())))
    return is_concrete(leaves) and not any(
        isinstance(getattr(leaf, "sharding", None), jax.NamedSharding) for leaf in leaves
    )


def with_any_length(
    call: Hashable,
    function: Callable[[Any, Settings], list[Array]],
    model: Model | None,
    x: Shaped[AnyArray, "*rows features"],
    settings: Settings,
) -> list[Array]:
    """`function(x, settings)`, which treats each row by itself. `call` tells it from other functions."""
    shape = x.shape[:-1] if isinstance(x, np.ndarray) else ()
    if not shape:
        return function(x, settings)
    count = math.prod(shape)
    is_sent = _is_worth_sending_in_parts(x, model, settings)
    if not (is_sent or is_rare(call, model, shape, x.shape[-1], settings)):
        return function(x, settings)
    x = np.asarray(x)
    check_row_fields(settings, shape)
    size = max(1, kernels.batch_bytes() // (x.shape[-1] * x.itemsize)) if is_sent else window_rows(count)
    settings = with_host_values(settings)
    windows = (
        function(_window(x, 1, shape, start, size), settings_from(settings, shape, start, size))
        for start in window_starts(count, size)
    )
    return (_join_on_device if is_sent else join_on_host)(windows, shape, size)


def _is_worth_sending_in_parts(x: Shaped[AnyArray, "..."], model: Model | None, settings: Settings) -> bool:
    is_large = x.nbytes > 2 * kernels.batch_bytes()
    return is_large and kernels.needs_transfers() and can_join_on_host(model, settings)


def _join_on_device(windows: Iterable[list[Array]], shape: Shape, size: int) -> list[Array]:
    """Joins the outputs of the windows at `window_starts`. Only a few windows' rows are held at a time."""
    found = []
    for outputs in windows:
        found.append(outputs)
        jax.block_until_ready(found[-IN_FLIGHT - 1 : -IN_FLIGHT])
    found[-1] = [output[-math.prod(shape) % size :] for output in found[-1]]
    return [jnp.concatenate(parts).reshape(shape + parts[0].shape[1:]) for parts in zip(*found, strict=True)]


def window_rows(count: int) -> int:
    return max(size for size, fewest in WINDOW_ROWS.items() if count >= fewest)


def window_starts(count: int, size: int) -> list[int]:
    """The last window steps back to end at the last row."""
    return [*range(0, count - size, max(1, size)), max(0, count - size)]


def with_host_values(settings: Settings) -> Settings:
    """Slicing a JAX array would compile."""
    return map_row_fields(lambda value, _: jax.device_get(value), settings)


def settings_from(settings: Settings, shape: Shape, start: int, size: int) -> Settings:
    """The settings of one window."""
    settings = map_row_fields(lambda value, rank: _window(value, rank, shape, start, size), settings)
    return settings._replace(keys=settings.keys and settings.keys.after(start))


def _window(
    values: Shaped[np.ndarray, "..."], rank: int, shape: Shape, start: int, size: int
) -> Shaped[np.ndarray, "size ..."]:
    """Where the rows run out, the last one is repeated."""
    if values.shape[: values.ndim - rank] == shape and len(shape) == 1 and size <= len(values):
        return values[start : start + size]
    places = np.unravel_index(np.arange(start, start + size).clip(max=math.prod(shape) - 1), shape)
    return np.broadcast_to(values, shape + values.shape[values.ndim - rank :])[places]


def join_on_host(windows: Iterable[list[Array]], shape: Shape, size: int) -> list[Array]:
    """Joins the outputs of the windows at `window_starts`, with no compilation. It waits for all of them."""
    count = math.prod(shape)
    windows = iter(windows)
    outputs = first = next(windows)
    joined = [aligned_zeros((count, *output.shape[1:]), output.dtype) for output in first]
    for start in window_starts(count, size):
        following = next(windows, [])  # The device works on this while the last is copied.
        for whole, output in zip(joined, outputs, strict=True):
            whole[start : start + size] = np.asarray(output)[:count]
        outputs = following
    return [
        jax.device_put(whole.reshape(shape + whole.shape[1:]), like.sharding if like.committed else None)
        for whole, like in zip(joined, first, strict=True)
    ]
