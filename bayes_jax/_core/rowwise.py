"""Parameters that are either shared by all rows or given for each: priors, costs, noise."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Int

T = TypeVar("T")
Shape: TypeAlias = tuple[Any, ...]
"""A shape holds integers, or the symbols that stand for them in an export."""


def split_per_row(record: T, row_shape: Shape) -> tuple[T, Any]:
    """Takes out the `per_row` fields that have a value for every row, each flattened to one row axis.

    Fields that broadcast along some row axes stay behind, so that they are never expanded in full.
    Here and below, a tuple of records may stand for a record.
    """
    if isinstance(record, tuple):
        parts = [split_per_row(part, row_shape) for part in record]
        return _same_tuple_type(record, [shared for shared, _ in parts]), tuple(by_row for _, by_row in parts)
    rows: dict[str, Any] = {}
    for name, value, rank in _row_fields(record):
        leading, core = value.shape[: value.ndim - rank], value.shape[value.ndim - rank :]
        if math.prod(leading) == math.prod(row_shape):
            rows[name] = value.reshape(math.prod(leading), *core)
    return _replace(record, dict.fromkeys(rows)), rows


def join_per_row(record: T, tile: Any, index: Int[Array, "..."], row_shape: Shape) -> T:
    """Builds the record for one tile, from the two parts of `split_per_row` and the rows' flat indices."""
    if isinstance(record, tuple):
        return _same_tuple_type(
            record, [join_per_row(*parts, index, row_shape) for parts in zip(record, tile, strict=True)]
        )
    gathered = {}
    for name, value, rank in _row_fields(record):
        position = []
        rest = index
        for axis in range(1, value.ndim - rank + 1):
            rest, coordinate = jnp.divmod(rest, max(1, row_shape[-axis]))
            position.append(coordinate % max(1, value.shape[-rank - axis]))
        gathered[name] = value[tuple(position[::-1])]
    return _replace(record, gathered | tile)


def map_row_fields(function: Callable[[Any, int], Any], record: T) -> T:
    """Puts `function(value, rank)` in place of each field that has row axes."""
    if isinstance(record, tuple):
        return _same_tuple_type(record, [map_row_fields(function, part) for part in record])
    return _replace(record, {name: function(value, rank) for name, value, rank in _row_fields(record)})


def check_row_fields(record: Any, row_shape: Shape) -> None:
    for part in record if isinstance(record, tuple) else ():
        check_row_fields(part, row_shape)
    for name, value, rank in () if isinstance(record, tuple) else _row_fields(record):
        check_row_axes(value.shape, rank, row_shape, name)


def per_row_bytes(record: Any) -> int:
    """Returns the size of one row's own values, once widened to floats."""
    if isinstance(record, tuple):
        return sum(map(per_row_bytes, record))
    sizes = (
        math.prod(value.shape[value.ndim - rank :]) * max(4, value.dtype.itemsize)
        for _, value, rank in _row_fields(record)
    )
    return sum(sizes)


def check_row_axes(shape: Shape, rank: int, row_shape: Shape, name: str) -> None:
    """Checks that all but the last `rank` axes broadcast to the rows."""
    leading = shape[: len(shape) - rank]
    pairs = zip(leading[::-1], row_shape[::-1], strict=False)
    if len(leading) > len(row_shape) or any(length not in (1, size) for length, size in pairs):
        raise ValueError(
            f"{name} has shape {shape}, whose axes {leading} do not match the rows' {row_shape}."
        )


def _row_fields(record: Any) -> Iterator[tuple[str, Any, int]]:
    """Yields the name, value and rank of each field that has row axes."""
    for name, rank in () if record is None else _ranks(record.__class__):
        value = getattr(record, name)
        if value is not None and value.ndim > rank:
            yield name, value, rank


@functools.cache
def _ranks(kind: Any) -> tuple[tuple[str, int], ...]:
    fields = dataclasses.fields(kind)
    return tuple((field.name, field.metadata["rank"]) for field in fields if "rank" in field.metadata)


def _replace(record: Any, values: dict[str, Any]) -> Any:
    return dataclasses.replace(record, **values) if values else record


def _same_tuple_type(records: tuple[Any, ...], parts: Any) -> Any:
    return getattr(records, "_make", tuple)(parts)
