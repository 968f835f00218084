"""What the rest of the package may ask about the devices at hand."""

from typing import Any

import jax

from bayes_jax._core.arrays import is_concrete

MIB = 2**20


def is_on_host(rows: Any) -> bool:
    """Whether all values are known, and the first array of the pytree `rows` lies in the host's memory."""
    x = jax.tree.leaves(rows)[0]
    # The `device` of an array on several devices is its sharding, which has no platform.
    return is_concrete(rows) and (
        not isinstance(x, jax.Array) or getattr(x.device, "platform", None) == "cpu"
    )


def has_float64() -> bool:
    return jax.default_backend() != "tpu"


def batch_bytes() -> int:
    """How much to send to one device at a time, so that the cost of each call is negligible."""
    return (32 if jax.default_backend() == "cpu" else 256) * MIB
