"""Opens the table that the options name, and finds its columns and error bars."""

import re
import zlib
from argparse import Namespace
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from bayes_jax._cli.tables.cells import Cells
from bayes_jax._cli.tables.csv_layout import TextOptions
from bayes_jax._cli.tables.readers import Reader, open_table
from bayes_jax._cli.tables.spellings import header_key
from bayes_jax._cli.totals import TableBody
from bayes_jax._inputs.names import Names

NAMELESS = r"|__index_level_\d+__|Unnamed: 0(\.\d+)?"
"""These are the names that a column gets from pandas if it has none."""


def open_cells(arguments: Namespace, columns: Iterable[str], feature_names: Names | None = None) -> TableBody:
    """Opens the table. A number among `columns` may be a position, so it is not looked for in the header."""
    wanted = [*map(str, feature_names or ()), *without_numbers(columns)]
    missing = None if arguments.missing is None else listed(arguments.missing)
    options = TextOptions(arguments.encoding, arguments.delimiter, arguments.header_line, missing or ())
    reader = open_table(arguments.table, wanted, options)
    return TableBody(reader, arguments.decimal, missing, arguments.no_data)


def without_numbers(names: Iterable[Any]) -> list[str]:
    return [name for name in map(str, names) if not name.isdigit()]


def listed(values: Iterable[str], whole: Collection[str] = ()) -> list[str]:
    """Splits repeated, comma-separated options into items. One that is among `whole` keeps its commas."""
    keys = set(map(header_key, whole))
    return [
        item.strip()
        for value in values
        for item in ([value] if header_key(value) in keys else value.split(","))
    ]


def find_columns(reader: Reader, values: Iterable[str]) -> list[int]:
    return list(dict.fromkeys(map(reader.find, listed(values, reader.names))))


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


def progress_bar(reader: Reader, title: str) -> Any:
    """Makes a bar that is shown only on a terminal."""
    return tqdm(total=reader.count, desc=title, unit=" rows", unit_scale=True, leave=False, disable=None)


def error_bar_columns(arguments: Namespace, reader: Reader) -> dict[str, int]:
    """Finds the column of each feature's error bars, by the feature's `header_key`."""
    pairs = [item.partition("=") for item in listed(arguments.error_bars)]
    columns = {header_key(feature): reader.find(column) for feature, sign, column in pairs if sign}
    if len(columns) != len(pairs):
        raise ValueError("--error-bars takes one pair FEATURE=COLUMN for each feature.")
    return columns


def place_error_bars(columns: dict[str, int], measurements: dict[int, Any]) -> dict[int, int]:
    """Keys `error_bar_columns` by each feature's position. `measurements` has their names by position."""
    places = {header_key(name): place for place, name in measurements.items()}
    for name in columns.keys() - places.keys():
        raise ValueError(f"--error-bars names {name!r}, which is not one of the model's measurements.")
    return {places[name]: column for name, column in columns.items()}


def read_error_bars(
    cells: Cells, bars: dict[int, int], batch: dict[int, Any], start: int, like: np.ndarray
) -> np.ndarray:
    """Reads bars shaped `like` the rows: 0 for a feature with none, and NaN for a missing or negative one."""
    values = np.zeros(like.shape, like.dtype)
    for place, j in bars.items():
        values[:, place] = cells.numbers({j: batch[j]}, start, like.dtype)[0]
    return np.where(values < 0, np.nan, values)
