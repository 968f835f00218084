"""Names of classes and columns: how they are checked, matched and shown in errors."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

Names: TypeAlias = tuple[Hashable, ...]
Categories: TypeAlias = tuple[Names | None, ...]
AnyTable: TypeAlias = Any
"""An array, or a table of pandas or Arrow. Those are not imported, so they are known by their attributes."""


def as_names(values: Iterable[Any], count: int | None, what: str) -> Names:
    """Checks that the names are distinct, and makes them plain Python values, as a tree structure needs."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f"{what} must be a sequence of names; got {values!r}.")
    names = tuple(plain(value) for value in values)
    if count is not None and len(names) != count:
        raise ValueError(f"{what} must have {count} entries; got {len(names)}.")
    repeated = [name for name, times in Counter(names).items() if times > 1]
    if repeated:
        raise ValueError(f"{what} must be distinct, but {repeated[0]!r} occurs more than once.")
    return names


def plain(value: Any) -> Hashable:
    # `item` would turn a NumPy date into an integer.
    return value.item() if hasattr(value, "item") and not isinstance(value, np.datetime64) else value


def as_labels(labels: Iterable[Any] | None, num_classes: int) -> Names:
    return tuple(range(num_classes)) if labels is None else as_names(labels, num_classes, "labels")


def from_arrow(x: AnyTable, wanted: Names | None = None) -> AnyTable:
    """Converts the `wanted` columns of an Arrow table or batch to a DataFrame. Other input passes through."""
    if not (hasattr(x, "column_names") and hasattr(x, "schema")):
        return x
    # Arrow stores names that are not text as text, and only the conversion brings them back.
    if wanted is not None and set(wanted) <= set(x.column_names):
        x = x.select([j for j, name in enumerate(x.column_names) if name in wanted])
    return x.to_pandas()


def column_names(x: AnyTable) -> Names | None:
    """Returns a DataFrame's column names. Columns numbered 0, 1, ... count as unnamed."""
    if not hasattr(x, "columns"):
        return None
    names = as_names(x.columns, None, "column names")
    return None if names == tuple(range(len(names))) else names


def describe_column(index: int, names: Names | None) -> str:
    return f"column {index if names is None else names[index]!r}"


def pick(entries: tuple[Any, ...] | None, keep: Iterable[int]) -> tuple[Any, ...] | None:
    """Returns the kept columns' entries, if there are any."""
    return entries and tuple(entries[column] for column in keep)


def select_columns(x: AnyTable, names: Names | None) -> AnyTable:
    """Picks the columns called `names`, in that order, if both sides have names. A Series is one row."""
    x = from_arrow(x, names)
    if names is None:
        numbered = hasattr(x, "columns") and set(x.columns) == set(range(len(x.columns)))
        return x[sorted(x.columns)] if numbered else x
    if hasattr(x, "columns"):
        present = set(x.columns)
        if list(x.columns) == list(range(len(names))) and present != set(names):
            return x
    elif hasattr(x, "iloc") and not set(x.index).isdisjoint(names):
        present = set(x.index)
    else:
        return x
    absent = [name for name in names if name not in present]
    if absent:
        raise ValueError(f"x lacks the model's columns {absent}. Pass an array to match columns by position.")
    return x[list(names)]


def column_indices(columns: Any, count: int, names: Names | None, what: str) -> tuple[int, ...]:
    """Finds the positions of the columns given by position, by name or by a Boolean mask."""
    try:
        chosen = np.atleast_1d(columns)
    except TypeError:
        raise ValueError(f"{what} decides shapes, so it cannot be traced.") from None
    if chosen.dtype == bool and chosen.shape == (count,):
        chosen = np.flatnonzero(chosen)
    if chosen.ndim != 1 or chosen.size == 0 or chosen.dtype == bool:
        raise ValueError(f"{what} must list at least one column, or be a mask of length {count}.")
    by_position = chosen.dtype.kind in "iu"
    known: Sequence[Hashable] = range(count) if by_position else names or ()
    for column in as_names(chosen, None, what):
        if column not in known:
            raise ValueError(f"{what} has {column!r}, but the columns are {names or f'0 to {count - 1}'}.")
    return tuple(known.index(column) for column in chosen.tolist())
