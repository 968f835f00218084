"""Parameters that are either shared by all rows or given for each: priors, costs, noise."""

import dataclasses
import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

T = TypeVar("T")


def split_per_row(record: T, row_shape: tuple[int, ...]) -> tuple[T, dict[str, Any]]:
    """Takes out the `per_row` fields that have row axes, each flattened to one row axis.

    `dataclasses.replace(shared, **tile)` puts a tile of them back.
    """
    rows = {}
    for field in dataclasses.fields(record):  # type: ignore[arg-type]
        value, rank = getattr(record, field.name), field.metadata.get("rank")
        if rank is not None and value is not None and value.ndim > rank:
            rows[field.name] = flatten_rows(value, rank, row_shape, field.name)
    return dataclasses.replace(record, **dict.fromkeys(rows)), rows  # type: ignore[type-var]


def flatten_rows(
    value: Shaped[Array, "..."], rank: int, row_shape: tuple[int, ...], name: str
) -> Shaped[Array, "rows ..."]:
    """Broadcasts all but the last `rank` axes of `value` to the rows, and joins them into one."""
    leading, core = value.shape[: value.ndim - rank], value.shape[value.ndim - rank :]
    try:
        matches = np.broadcast_shapes(leading, row_shape) == row_shape
    except ValueError:
        matches = False
    if not matches:
        raise ValueError(
            f"{name} has shape {value.shape}, whose axes {leading} do not match the rows' {row_shape}."
        )
    return jnp.broadcast_to(value, row_shape + core).reshape(math.prod(row_shape), *core)


def rows_last(value: Shaped[Array, "..."], rank: int) -> Shaped[Array, "... #blocks #lanes"]:
    """A shared value or a tile of per-row values, laid out to broadcast against class-major scores."""
    return value[..., None, None] if value.ndim == rank else jnp.moveaxis(value, (0, 1), (-2, -1))


def per_row_bytes(rows: Any) -> int:
    """The size of one row of a tree of flattened per-row arrays, once widened to floats."""
    return sum(math.prod(leaf.shape[1:]) * max(4, leaf.dtype.itemsize) for leaf in jax.tree.leaves(rows))
