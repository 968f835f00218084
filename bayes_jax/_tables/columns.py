"""Finds the columns of a table that hold features, error bars and groups."""

import re
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float

from bayes_jax._tables.cells import Cells
from bayes_jax._tables.readers import Batch, Reader
from bayes_jax._tables.totals import TableBody

NAMELESS = r"|__index_level_\d+__|Unnamed: 0(\.\d+)?"
"""These are the names that a column gets from pandas if it has none."""


def without_numbers(names: Iterable[Any]) -> list[str]:
    return [name for name in map(str, names) if not name.isdigit()]


def data_columns(reader: Reader) -> list[int]:
    """The columns that are neither a saved row index, nor the nameless one after a last delimiter."""
    return [
        j for j, name in enumerate(reader.names) if not (name in reader.index or re.fullmatch(NAMELESS, name))
    ]


def group_keys(cells: TableBody, column: Any) -> Float[np.ndarray, "rows 1"]:
    """A number for each value of the column of groups, with no table of them. An empty cell is NaN."""
    places, values = cells.distinct(column)
    keys = [
        zlib.crc32(value.encode()) if value.lower() not in cells.never_a_value else np.nan for value in values
    ]
    return np.array([*keys, np.nan])[places, None]


def read_error_bars(
    cells: Cells, bars: dict[int, int], batch: Batch, start: int, like: np.ndarray
) -> np.ndarray:
    """Reads bars shaped `like` the rows: 0 for a feature with none, and NaN for a missing or negative one."""
    values = np.zeros(like.shape, like.dtype)
    for place, j in bars.items():
        values[:, place] = cells.numbers({j: batch[j]}, start, like.dtype)[0]
    return np.where(values < 0, np.nan, values)
