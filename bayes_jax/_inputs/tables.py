"""Whatever has columns of their own types: data frames, record arrays, and arrays or lists of objects."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Shaped

from bayes_jax._core.arrays import is_concrete
from bayes_jax._inputs import frames
from bayes_jax._inputs.columns import Column, as_numbers, from_array
from bayes_jax._inputs.names import Names, as_names, is_numbered, pick


@dataclasses.dataclass(frozen=True)
class Table:
    """A view of users' columns, each of which is converted only when it is read."""

    keys: Names
    """The columns' names, or 0, 1, ... if they have none."""
    row_shape: tuple[int, ...]
    column: Callable[[int], Column]
    """It takes a position, and gives the cells with the row axes flattened."""
    pandas: Any = None
    """The frame itself, if it may hold its numbers in one block already."""

    @property
    def names(self) -> Names | None:
        return None if is_numbered(self.keys) else as_names(self.keys, None, "column names")

    def select(self, positions: Sequence[int]) -> "Table":
        if tuple(positions) == tuple(range(len(self.keys))):
            return self
        pandas = None if self.pandas is None else self.pandas.iloc[:, list(positions)]
        return Table(
            pick(self.keys, positions) or (), self.row_shape, lambda j: self.column(positions[j]), pandas
        )

    def maybe_text(self) -> Sequence[int]:
        """The positions of the columns, less any that are known to hold numbers without reading them."""
        if self.pandas is None:
            return range(len(self.keys))
        return [j for j, kind in enumerate(self.pandas.dtypes) if kind.kind not in "iufb"]

    def numbers(self, what: str) -> Shaped[np.ndarray, "*rows columns"]:
        kinds = () if self.pandas is None else set(self.pandas.dtypes)
        if kinds and all(isinstance(kind, np.dtype) and kind.kind in "iuf" for kind in kinds):
            return self.pandas.to_numpy()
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
    keys, rows, column = frames.open_frame(x)
    return Table(keys, (rows,), column, x if frames.is_pandas(x) else None)


def _field(records: Any, name: str) -> Column:
    if records.dtype[name].shape:
        raise ValueError(f"The field {name!r} holds arrays. Pass it alone, or give each entry a field.")
    return from_array(np.ma.ravel(records[name]))


def any_table(x: Any) -> Table | None:
    """Also opens a Series, as one row, and arrays and lists that hold anything but numbers."""
    if (table := named_table(x)) is not None:
        return table
    if frames.is_pandas(x):
        cells = x.to_numpy(object)
        return Table(tuple(x.index.tolist()), (), lambda j: from_array(cells[j : j + 1]))
    is_list = isinstance(x, list | tuple)
    if not (is_list or frames.is_series(x) or getattr(getattr(x, "dtype", None), "kind", "f") in "OUST"):
        return None
    if not is_concrete(x):
        return None
    cells = with_masks(x, object)
    if cells.ndim == 0 or cells.shape[-1] == 0 or (is_list and all(map(_is_numeric, np.asarray(cells).flat))):
        return None
    columns = cells.reshape(-1, cells.shape[-1]).T
    return Table(tuple(range(len(columns))), cells.shape[:-1], lambda j: from_array(columns[j]))


def with_masks(value: Any, dtype: Any = None) -> np.ndarray:
    """`np.asarray`, except that it keeps a mask, and those of the rows in a list."""
    is_list = isinstance(value, list | tuple)
    if any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, value if is_list else [value]))):
        return (
            np.ma.stack([np.ma.asarray(row, dtype) for row in value])
            if is_list
            else np.ma.asarray(value, dtype)
        )
    return np.asarray(value, dtype)


def _is_numeric(value: Any) -> bool:
    """A ragged row counts as numeric, so that it gets the error for ragged numbers."""
    is_number = isinstance(value, numbers.Real | list | tuple | np.ndarray | jax.Array)
    return is_number and not isinstance(value, bool) and value is not np.ma.masked


def column_names(x: Any) -> Names | None:
    """A table's column names. Columns numbered 0, 1, ... count as unnamed."""
    table = named_table(x)
    return None if table is None else table.names
