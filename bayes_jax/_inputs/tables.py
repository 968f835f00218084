"""Whatever has columns of their own types: data frames, record arrays, and arrays or lists of objects."""

import collections
import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Shaped

from bayes_jax._core.arrays import is_concrete
from bayes_jax._inputs import frames
from bayes_jax._inputs.columns import Column, as_numbers, from_array
from bayes_jax._inputs.names import Axis, Names, as_names, find_names, is_numbered, pick


@dataclasses.dataclass(frozen=True)
class Table:
    """A view of users' columns, each of which is converted only when it is read."""

    keys: Names
    """The columns' names, or 0, 1, ... if they have none."""
    row_shape: tuple[int, ...]
    column: Callable[[int], Column]
    """Takes a position, and gives the cells with the row axes flattened."""
    frame: frames.Frame | None = None
    """The data frame, which may read its numbers in one go."""
    kept: list[int] | None = None
    """The positions of these columns in that frame, unless they are all of them."""

    @property
    def names(self) -> Names | None:
        return None if is_numbered(self.keys) else as_names(self.keys, None, "column names")

    def select(self, positions: Sequence[int]) -> "Table":
        if tuple(positions) == tuple(range(len(self.keys))):
            return self
        kept = [j if self.kept is None else self.kept[j] for j in positions]
        keys = pick(self.keys, positions) or ()
        return Table(keys, self.row_shape, lambda j: self.column(positions[j]), self.frame, kept)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numbers("x"), dtype, copy=copy)

    def cached(self) -> "Table":
        return dataclasses.replace(self, column=functools.cache(self.column))

    def maybe_text(self) -> Sequence[int]:
        """The positions of the columns, less any that are known to hold numbers without reading them."""
        if self.frame is None:
            return range(len(self.keys))
        flags = self.frame.are_numbers()
        return [j for j, place in enumerate(self.kept or range(len(self.keys))) if not flags[place]]

    def numbers(self, what: str) -> Shaped[np.ndarray, "*rows columns"]:
        if self.frame is not None and self.keys and not self.maybe_text():
            return self.frame.block(self.kept or slice(None))
        return self.stack(lambda j: as_numbers(self.column(j), f"Column {self.keys[j]!r} of {what}"))

    def stack(self, read: Callable[[int], np.ndarray]) -> Shaped[np.ndarray, "*rows columns"]:
        """Puts columns of numbers side by side. Each stays in one piece, which is the quickest to write."""
        columns = [read(j) for j in range(len(self.keys))]
        for key, column in zip(self.keys, columns, strict=True):
            if column.ndim != 1:
                raise ValueError(f"Column {key!r} holds lists. Pass it alone, or give each entry a column.")
        return np.array(columns).T.reshape(*self.row_shape, len(columns))


def named_table(x: Any) -> Table | None:
    """Opens a data frame or a record array, and gives None for anything else."""
    if isinstance(x, Table):
        return x
    if isinstance(x, np.ndarray | np.void):
        fields = x.dtype.names
        return Table(fields, x.shape, lambda j: _field(x, fields[j])) if fields else None
    if isinstance(x, jax.Array | list | tuple) or not frames.is_frame(x):
        return None
    frame = frames.open_frame(x)
    return Table(frame.names, (frame.rows,), frame.column, frame)


def _field(records: Any, name: str) -> Column:
    if records.dtype[name].shape:
        raise ValueError(f"The field {name!r} holds arrays. Pass it alone, or give each entry a field.")
    return from_array(np.ma.ravel(records[name]))


def any_table(x: Any) -> Table | None:
    """Also opens named rows, one or a list of them, and arrays and lists that hold anything but numbers."""
    if (table := named_table(x)) is not None:
        return table
    names = names_of_rows(x)
    is_list = isinstance(x, list | tuple)
    is_other = frames.is_series(x) or getattr(getattr(x, "dtype", None), "kind", "f") in "OUST"
    if not (is_list or is_other) or (is_list and (_is_plain_matrix(x) or not is_concrete(x))):
        return None
    cells = with_masks(x, object)
    if cells.ndim == 0 or cells.shape[-1] == 0:
        return None
    if is_list and not names and all(map(_is_numeric, set(map(type, np.asarray(cells).ravel().tolist())))):
        return None
    columns = cells.reshape(-1, cells.shape[-1]).T
    return Table(names or tuple(range(len(columns))), cells.shape[:-1], lambda j: from_array(columns[j]))


def _is_plain_matrix(rows: Any) -> bool:
    """A quick test for the commonest list."""
    return set(map(type, rows)) <= {list, tuple} and set(map(type, itertools.chain(*rows))) <= {float, int}


def names_of_rows(x: Any) -> Names | None:
    """The names of a row's entries, or of those of the first row in a list."""
    if (names := frames.row_names(x)) is not None:
        return names
    return frames.row_names(x[0]) if isinstance(x, list | tuple) and x else None


def with_masks(value: Any, dtype: Any = None) -> np.ndarray:
    """`np.asarray`, except that it keeps masks, and puts a list's named rows in the order of the first."""
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.asarray(value, dtype)
    if not isinstance(value, list | tuple | collections.deque) or not value:
        return np.asarray(value, dtype)
    if frames.is_pandas(value[0]) and (names := frames.row_names(value[0])):
        value = [_in_order(row, names) for row in value]
    return (
        np.ma.stack([with_masks(row, dtype) for row in value])
        if _has_mask(value)
        else np.asarray(value, dtype)
    )


def _in_order(row: Any, names: Names) -> Any:
    keys_of_row = frames.row_names(row)
    places = None if keys_of_row in (None, names) else find_names(Axis(keys_of_row), names, "A row")
    return row if places is None else [list(row)[place] for place in places]


def _has_mask(rows: Any) -> bool:
    """The cells of a list of plain rows are not searched."""
    if any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, rows))):
        return True
    first = rows[0] if len(rows) else None
    is_deep = isinstance(first, list | tuple) and first and isinstance(first[0], list | tuple | np.ndarray)
    return bool(is_deep) and any(_has_mask(row) for row in rows if isinstance(row, list | tuple))


def _is_numeric(kind: type) -> bool:
    """A ragged row counts as numeric, so that it gets the error for ragged numbers."""
    is_number = issubclass(kind, numbers.Real | list | tuple | np.ndarray | jax.Array)
    return is_number and kind not in (bool, np.timedelta64, type(np.ma.masked))


def column_names(x: Any) -> Names | None:
    """A table's column names. Columns numbered 0, 1, ... count as unnamed."""
    table = named_table(x)
    return None if table is None else table.names
