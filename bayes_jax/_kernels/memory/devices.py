"""What the rest of the package may ask about the devices at hand."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from bayes_jax._core.arrays import is_concrete

MIB = 2**20


def is_accelerator(device: Any) -> bool:
    """Whether a device, or a platform by its name, has memory of its own."""
    return bool(getattr(device, "platform", device) != "cpu")


def is_on_host(rows: Any) -> bool:
    """Whether all values are known, and the first array of the pytree `rows` lies in the host's memory."""
    x = jax.tree.leaves(rows)[0]
    if not is_concrete(rows):
        return False
    return not isinstance(x, jax.Array) or (len(x.devices()) == 1 and not is_on_accelerator(x))


def is_on_accelerator(x: Any) -> bool:
    """Whether `x` is an array whose values are known, and lie in the memory of a GPU or TPU."""
    is_array = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_array and is_accelerator(next(iter(x.devices())))


def needs_transfers() -> bool:
    """Whether NumPy rows must be copied to reach the default device."""
    return is_accelerator(jax.default_device.value or jax.default_backend())


def has_float64() -> bool:
    """Whether the default device does. A TPU only emulates a part of it."""
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen) != "tpu"


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Turns x64 on, and works on the CPU if the default device lacks float64."""
    with jax.enable_x64(True), contextlib.nullcontext() if has_float64() else jax.default_device("cpu"):
        yield


def batch_bytes() -> int:
    """How much to send to one device at a time, so that the cost of each call is negligible."""
    return (32 if jax.default_backend() == "cpu" else 256) * MIB
