"""One column of any table, as NumPy arrays."""

import datetime
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int, Shaped

from bayes_jax._inputs.names import NUMPY_TIMES, plain

PLAIN_NUMBERS = {int, float, np.int32, np.int64, np.float32, np.float64, type(None)}
TIMES = (datetime.date, datetime.time, datetime.timedelta, *NUMPY_TIMES)
TIME_ATTRIBUTES = ("freqstr", "timetuple", "months")
"""These attributes mark pandas' periods and offsets, the dates of other calendars, and Arrow's intervals."""


class Coded(NamedTuple):
    """A column as its distinct values, and each cell's place among them, which is -1 for a null."""

    places: Int[np.ndarray, " rows"]
    values: Sequence[Hashable]
    is_declared: bool = False
    """Whether the column's type lists these values as its categories, in this order."""


Column: TypeAlias = np.ndarray | Coded
"""An array holds numbers, with NaN for a null, or else Booleans or dates."""


def from_array(cells: Shaped[np.ndarray, " rows"]) -> Column:
    """Reads a column of any dtype. A masked cell is a null."""
    if cells.dtype.kind in "iufcMm" or (cells.dtype.kind == "b" and not np.ma.is_masked(cells)):
        return unmasked(cells)
    values = cells.tolist()
    return np.array(values, np.float64) if set(map(type, values)) <= PLAIN_NUMBERS else from_values(values)


def unmasked(cells: Shaped[np.ndarray, "*shape"]) -> Shaped[np.ndarray, "*shape"]:
    """Puts NaN in place of masked numbers."""
    if not np.ma.is_masked(cells):
        return np.asarray(cells)
    data = np.asarray(cells)
    gap = np.array("NaT", data.dtype) if data.dtype.kind in "Mm" else np.nan
    return np.where(np.ma.getmaskarray(cells), gap, data)


def from_values(cells: Sequence[Any]) -> Coded:
    seen: dict[Hashable, int] = {}
    places = (-1 if is_null(cell) else seen.setdefault(cell, len(seen)) for cell in cells)
    try:
        return Coded(np.fromiter(places, np.intp, len(cells)), list(map(plain, seen)))
    except TypeError as error:
        raise ValueError(f"A cell must hold one number or category: {error}.") from None


def is_null(cell: Any) -> bool:
    # A comparison with pandas' NA, or with NumPy's masked constant, is neither true nor false.
    same = cell == cell
    if isinstance(same, np.ndarray) and same.ndim:
        raise ValueError("A cell holds an array. Give each of its entries a column.")
    return cell is None or not (same is True or same is np.True_)


def as_coded(column: Column) -> Coded:
    if isinstance(column, Coded):
        return column
    is_present = column == column
    values = np.unique(column[is_present])
    return Coded(np.where(is_present, np.searchsorted(values, column), -1), list(map(plain, values)))


def as_numbers(column: Column, what: str) -> Shaped[np.ndarray, "rows ..."]:
    """Text that spells numbers counts as those numbers."""
    if isinstance(column, Coded):
        if (
            all(type(value) is int and abs(value) < 2**63 for value in column.values)
            and (column.places >= 0).all()
        ):
            return np.array(column.values, np.int64)[column.places]
        refuse_times(map(type, column.values), what)
        try:
            return np.array([*map(float, column.values), np.nan])[column.places]  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise ValueError(f"{what} must hold numbers: {error}.") from None
    if column.dtype.kind in "Mm":
        refuse_times([column.dtype.type], what)
    return column


def refuse_times(kinds: Iterable[type], what: str) -> None:
    """As categories they would never recur, and as numbers they would depend on a unit that can vary."""
    for kind in set(kinds) - PLAIN_NUMBERS - {str, bool}:
        if issubclass(kind, TIMES) or any(hasattr(kind, name) for name in TIME_ATTRIBUTES):
            held = "times of day" if kind is datetime.time else "dates or durations"
            raise ValueError(f"{what} holds {held}. Convert it to numbers, or leave it out.")


def holds_words(column: Column) -> bool:
    """Whether it has text that spells no number."""
    if isinstance(column, np.ndarray):
        return False
    text = str | bytes
    texts = [value for value in column.values if isinstance(value, text)]
    try:
        np.array(texts, object).astype(np.float64)
    except ValueError:
        return True
    return False
