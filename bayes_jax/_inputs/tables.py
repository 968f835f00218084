"""Turns tables that hold text beside numbers into rows of numbers and codes, on the host."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped

from bayes_jax._core.arrays import AnyArray, ArrayInput, as_array, is_concrete
from bayes_jax._inputs.schema import AnyTable, Categories, Names, as_names, column_names, describe_column


class Table(NamedTuple):
    x: Shaped[AnyArray, "... features"]
    feature_names: Names | None
    categories: Categories | None


def read_table(x: ArrayInput, weights: ArrayInput | None) -> Table:
    """A column of anything but numbers becomes codes into its sorted distinct values. Nulls become NaN.

    A row of weight 0 adds no value.
    """
    names = column_names(x)
    split = _columns(x)
    if split is None:
        return Table(as_array(x, "x"), names, None)
    columns, shape = split
    if weights is not None and is_concrete(weights) and np.shape(weights) == shape[:-1]:
        columns = [column[np.ravel(weights) != 0] for column in columns]
    categories = tuple(_categories(column, describe_column(j, names)) for j, column in enumerate(columns))
    return (
        Table(encode(x, categories, names), names, categories)
        if any(categories)
        else Table(as_array(x, "x"), names, None)
    )


def encode(x: AnyTable, categories: Categories, names: Names | None) -> AnyTable:
    """Looks values up in `categories`. One that is not there gets a code beyond the table.

    An array of numbers is taken to hold codes already.
    """
    split = _columns(x.astype(object) if hasattr(x, "iloc") and x.ndim == 1 else x)
    if split is None and not isinstance(x, jax.Array) and is_concrete(x):
        for j, values in enumerate(categories):
            if any(
                isinstance(value, numbers.Real) and value != code for code, value in enumerate(values or ())
            ):
                raise ValueError(
                    f"The categories of {describe_column(j, names)} are numbers, so a bare number could be a "
                    "value or a code. Pass values in a DataFrame, or codes in a jax.Array."
                )
    if split is None or len(split[0]) != len(categories):
        return x
    encoded = [
        as_array(column, f"The {describe_column(j, names)}") if values is None else _codes(column, values)
        for j, (column, values) in enumerate(zip(split[0], categories, strict=True))
    ]
    return np.stack(encoded, axis=-1).reshape(split[1])


def _columns(x: AnyTable) -> tuple[Sequence[Any], tuple[int, ...]] | None:
    """Returns the columns and the shape of a table, or None for an array of numbers."""
    if hasattr(x, "columns"):
        return [x.iloc[:, j] for j in range(x.shape[1])], x.shape
    if (hasattr(x, "dtype") and x.dtype.kind not in "OUST") or not is_concrete(x):
        return None
    cells = np.asarray(x, object)
    if cells.ndim == 0 or cells.shape[-1] == 0:
        return None
    if isinstance(x, list | tuple) and all(map(_is_numeric, cells.flat)):
        return None
    return list(cells.reshape(-1, cells.shape[-1]).T), cells.shape


def _is_numeric(value: Any) -> bool:
    """A ragged row counts as numeric, so that it gets the error for ragged numbers."""
    return isinstance(value, numbers.Real | list | tuple | np.ndarray | jax.Array) and not isinstance(
        value, bool
    )


def _distinct(column: Any) -> tuple[Int[np.ndarray, " rows"], list[Hashable]]:
    """Returns each cell's place among the distinct values, which is -1 for a null, and those values."""
    if hasattr(column, "factorize"):
        places, values = column.factorize()
        return places, list(values)
    seen: dict[Hashable, int] = {}
    places = (-1 if _is_null(cell) else seen.setdefault(cell, len(seen)) for cell in column)
    return np.fromiter(places, np.intp, len(column)), list(seen)


def _is_null(cell: Any) -> bool:
    # A comparison with pandas' NA is neither true nor false.
    same = cell == cell
    return cell is None or not (same is True or same is np.True_)


def _categories(column: Any, name: str) -> Names | None:
    """Returns the column's categories, or None if it holds numbers."""
    if column.dtype.name == "category":
        return as_names(column.cat.categories, None, "categories") or None
    if column.dtype.kind in "iuf":
        return None
    if column.dtype.kind in "Mm":
        raise ValueError(f"The {name} holds dates or durations. Convert it to numbers, or leave it out.")
    values = as_names(_distinct(column)[1], None, "categories")
    if values and all(isinstance(value, bool) for value in values):
        return (False, True)
    if all(isinstance(value, numbers.Number) for value in values):
        return None
    try:
        return tuple(sorted(values))  # type: ignore[type-var]
    except TypeError:
        kinds = {type(value).__name__: value for value in values}
        raise ValueError(f"The {name} mixes kinds of values, such as {list(kinds.values())}.") from None


def _codes(column: Any, categories: Names) -> Float[np.ndarray, " rows"]:
    places, values = _distinct(column)
    code_of = {value: code for code, value in enumerate(categories)}
    return np.array([*(code_of.get(value, len(categories)) for value in values), np.nan], np.float32)[places]
