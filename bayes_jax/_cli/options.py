"""Opens the table that the options name, and finds its columns and error bars."""

import functools
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tqdm import tqdm

from bayes_jax._inputs.names import Names
from bayes_jax._tables.columns import without_numbers
from bayes_jax._tables.csv_layout import TextOptions
from bayes_jax._tables.readers import Batch, Reader
from bayes_jax._tables.several import open_body
from bayes_jax._tables.spellings import header_key
from bayes_jax._tables.totals import TableBody


def open_cells(arguments: Namespace, columns: Iterable[str], feature_names: Names | None = None) -> TableBody:
    """Opens the table. A number among `columns` may be a position, so it is not looked for in the header."""
    wanted = [*map(str, feature_names or ()), *without_numbers(columns)]
    missing = None if arguments.missing is None else listed(arguments.missing)
    options = TextOptions(arguments.encoding, arguments.delimiter, arguments.header_line, missing or ())
    cells = open_body(arguments.table, wanted, options, arguments.decimal, missing, arguments.no_data)
    cells.progress = functools.partial(_with_progress_bar, cells.reader)
    return cells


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


def _with_progress_bar(reader: Reader, batches: Iterator[Batch], title: str) -> Iterator[Batch]:
    """The bar is shown only on a terminal."""
    with tqdm(
        total=reader.count, desc=title, unit=" rows", unit_scale=True, leave=False, disable=None
    ) as bar:
        for batch in batches:
            yield batch
            bar.update(len(next(iter(batch.values()))))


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
