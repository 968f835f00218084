"""Which columns of a table the estimator takes for categories, and which for measurements."""

import dataclasses
import re
from collections.abc import Collection
from typing import Literal, TypeAlias

import numpy as np

from bayes_jax._inputs.columns import Column, as_numbers, holds_words
from bayes_jax._inputs.tables import Table

Kind: TypeAlias = Literal["numbers", "booleans", "digits", "decimals", "categories"]
"""`"digits"` is text that spells whole numbers, and `"decimals"` text that spells others."""

LEADING_ZERO = re.compile(r"\n0\d")


def column_kinds(table: Table | None) -> list[Kind]:
    if table is None:
        return []
    kinds: list[Kind] = ["numbers"] * len(table.keys)
    for j in table.maybe_text():
        kinds[j] = _kind_of(table.column(j))
    return kinds


def _kind_of(column: Column) -> Kind:
    if isinstance(column, np.ndarray):
        return "booleans" if column.dtype == bool else "numbers"
    if column.is_declared or holds_words(column):
        return "categories"
    types = set(map(type, column.values))
    if types.isdisjoint((str, bytes)):
        return "booleans" if types == {bool} else "numbers"
    texts = column.values if types == {str} else [_as_text(value) for value in column.values]
    lines = "\n".join(["", *texts])  # type: ignore[list-item]
    if LEADING_ZERO.search(lines):
        return "categories"
    return "decimals" if "." in lines or not types <= {str, bytes} else "digits"


def _as_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value if isinstance(value, str) else ""


def has_categories(kinds: list[Kind], *, counts_booleans: bool) -> bool:
    """Whole numbers that were left as text are codes, unless the table is nothing but numerals."""
    found = set(kinds)
    has_codes = "digits" in found and not found <= {"digits", "decimals"}
    return "categories" in found or has_codes or (counts_booleans and "booleans" in found)


def with_numerals_parsed(table: Table, positions: Collection[int]) -> Table:
    def read(j: int) -> Column:
        return (
            as_numbers(table.column(j), f"The column {table.keys[j]!r}")
            if j in positions
            else table.column(j)
        )

    return dataclasses.replace(table, column=read) if positions else table
