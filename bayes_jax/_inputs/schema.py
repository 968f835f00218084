"""Which columns hold categories, and what those are. Fits, the estimator and the command line share it."""

import numbers
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from bayes_jax._inputs.columns import Coded, Column, as_coded, as_numbers, holds_words, refuse_times
from bayes_jax._inputs.names import Categories, Names, as_names
from bayes_jax._inputs.tables import Table

MAX_CATEGORIES = 2**16
"""The most values that one feature may have. A feature with more is usually an ID or a measurement."""
MAX_LEVELS = 12
"""So few numerals, dates or amounts may well be meant as categories, such as the doses of a trial."""


def categories_of(values: Collection[Hashable], name: Hashable) -> Names:
    """The categories of a column that has these distinct values, in the order of their codes."""
    if values and all(isinstance(value, bool) for value in values):
        return (False, True)
    try:
        return tuple(sorted(values))  # type: ignore[type-var]
    except TypeError:
        kinds = {type(value).__name__: value for value in values}
        raise ValueError(
            f"The column {name!r} mixes kinds of values, such as {list(kinds.values())}."
        ) from None


def stray_words(categories: Names) -> list[Any]:
    """The few words, such as "?", that keep a column of many numerals from being one of numbers."""
    words = [value for value in categories if holds_words(Coded(np.zeros(0, int), [value]))]
    return words if len(categories) - len(words) > MAX_LEVELS * len(words) else []


def infer_categories(
    column: Column, name: Hashable, is_read: Bool[np.ndarray, " rows"] | None
) -> Names | None:
    """None for a column of numbers. A row that is not read adds no value."""
    if isinstance(column, np.ndarray):
        if column.dtype.kind in "Mm":
            refuse_times([column.dtype.type], f"The column {name!r}")
        return (False, True) if column.dtype.kind == "b" else None
    if column.is_declared:
        return as_names(column.values, None, "categories") or None
    refuse_times(map(type, column.values), f"The column {name!r}")
    values: Any = column.values
    if is_read is not None:
        values = [values[place] for place in np.unique(column.places[is_read]) if place >= 0]
    are_numbers = all(isinstance(value, numbers.Number) for value in values)
    if are_numbers and not (values and all(isinstance(value, bool) for value in values)):
        return None
    return categories_of(values, name)


def encode(table: Table, categories: Categories) -> Float[np.ndarray, "*rows features"]:
    """Looks values up in `categories`. One that is not there gets a code beyond the table, and a null NaN."""

    def read(j: int) -> np.ndarray:
        known = categories[j]
        column = table.column(j)
        return as_numbers(column, f"The column {table.keys[j]!r}") if known is None else _codes(column, known)

    return table.stack(read)


def _codes(column: Column, categories: Names) -> Float[np.ndarray, " rows"]:
    places, values, _ = as_coded(column)
    # Record arrays often hold their text as bytes.
    code_of = {_as_bytes(value): code for code, value in enumerate(categories)}
    codes = (code_of.get(_as_bytes(value), len(categories)) for value in values)
    return np.array([*codes, np.nan], np.float32)[places]


def _as_bytes(value: Hashable) -> Hashable:
    return value.encode(errors="surrogatepass") if isinstance(value, str) else value
