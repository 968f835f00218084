"""Tables in CSV, TSV, Parquet and `.npy` files, read a batch of rows at a time."""

import abc
import functools
import io
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any, final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from bayes_jax._cli.tables.csv_header import Record
from bayes_jax._cli.tables.csv_layout import (
    TextOptions,
    decoded,
    find_layout,
    open_bytes,
    records,
    unclosed_quote,
)
from bayes_jax._cli.tables.spellings import header_key

MAX_COLUMNS = 10_000
BATCH_CELLS = 2**21
TEXT_BLOCK_BYTES = 2**22
"""Text is read in blocks of this size, so no row may be longer."""


class Reader(abc.ABC):
    path: str
    names: list[str]
    has_header: bool = True
    """If there is no header, the columns are named 0, 1 and so on."""
    count: int | None = None
    """The number of rows, if it is known without reading them."""
    blank_rows: int = 0
    """Rows of empty cells that were passed over."""
    delimiter: str | None = None
    """This is None for a file whose columns have types."""

    @abc.abstractmethod
    def batches(self, columns: Sequence[int]) -> Iterator[dict[int, Any]]:
        """Yields the given columns of each batch, as Arrow arrays."""

    def place(self, row: int) -> str:
        """Says where a row is, for an error message. `row` counts from 0."""
        return f"{self.path}, row {row + 1:,}"

    def find(self, name: Any) -> int:
        exact = [j for j, own in enumerate(self.names) if own == str(name)]
        found = exact or [j for j, own in enumerate(self.names) if header_key(own) == header_key(name)]
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {str(name)!r}. Rename all but one.")
        if not found:
            listing = ", ".join(map(repr, self.names[:12])) + ", ..." * (len(self.names) > 12)
            hint = (
                " If they were misread, pass --delimiter, --encoding or --header-line."
                if self.delimiter
                else ""
            )
            raise ValueError(f"{self.path} has no column {str(name)!r}. Its columns are {listing}.{hint}")
        return found[0]


def open_table(path: str, wanted: Collection[str], options: TextOptions) -> Reader:
    """Picks a reader by the file's content, not its name. The `wanted` names help to find a text header."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{path} must be a file, as it is read more than once.")
    with open(path, "rb") as file:
        start = file.read(6)
    reader: Reader
    if start.startswith(b"PAR1"):
        reader = _Parquet(path)
    elif start == b"\x93NUMPY":
        reader = _Numpy(path)
    else:
        reader = _Text(path, wanted, options)
    if len(reader.names) > MAX_COLUMNS:
        raise ValueError(f"{path} has {len(reader.names):,} columns; the limit is {MAX_COLUMNS:,}.")
    return reader


@final
class _Parquet(Reader):
    def __init__(self, path: str) -> None:
        try:
            self.file = pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False)
        except pa.ArrowException as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        self.path = path
        self.names = self.file.schema_arrow.names
        self.count = self.file.metadata.num_rows

    def batches(self, columns: Sequence[int]) -> Iterator[dict[int, Any]]:
        names = [self.names[j] for j in dict.fromkeys(columns)]
        size = max(1, BATCH_CELLS // len(names))
        # Each row group is read by itself, because a reader of the whole file keeps those it has passed.
        for group in range(self.file.num_row_groups):
            for batch in self.file.iter_batches(size, [group], names):
                yield {j: batch.column(self.names[j]) for j in columns}


@final
class _Numpy(Reader):
    def __init__(self, path: str) -> None:
        try:
            array = np.load(path, mmap_mode="r")
        except ValueError as error:
            raise ValueError(f"{path} is damaged, or holds Python objects: {error}") from None
        if array.dtype.kind == "c":
            raise ValueError(f"{path} holds complex numbers. Save their parts as columns.")
        self.has_header = array.dtype.names is not None
        if array.ndim not in ((1,) if self.has_header else (1, 2)):
            raise ValueError(f"{path} must hold a table of rows and columns; its shape is {array.shape}.")
        self.path = path
        self.count = len(array)
        self.names = list(array.dtype.names or map(str, range(array.shape[1] if array.ndim == 2 else 1)))

    def batches(self, columns: Sequence[int]) -> Iterator[dict[int, Any]]:
        size = max(1, BATCH_CELLS // len(self.names))
        for start in range(0, self.count or 0, size):
            # The file is mapped anew, so that the pages of earlier batches are freed.
            rows = np.load(self.path, mmap_mode="r")[start : start + size]
            own = {
                j: rows[self.names[j]] if self.has_header else rows.reshape(len(rows), -1)[:, j]
                for j in columns
            }
            yield {j: pa.array(values.astype(values.dtype.newbyteorder("="))) for j, values in own.items()}


@final
class _Text(Reader):
    """Every cell is read as text, so that no type is guessed from the first rows."""

    def __init__(self, path: str, wanted: Collection[str], options: TextOptions) -> None:
        self.path = path
        self.layout = find_layout(path, wanted, options)
        names, width = self.layout.names, self.layout.width
        self.delimiter = self.layout.delimiter
        self.has_header = names is not None
        self.names = list(map(str, range(width))) if names is None else (names + [""] * width)[:width]

    def batches(self, columns: Sequence[int]) -> Iterator[dict[int, Any]]:
        if next(self._records(), None) is None:
            return
        names = list(map(str, range(len(self.names))))
        options = (
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=TEXT_BLOCK_BYTES,
                skip_rows=self.layout.skipped_lines,
                column_names=names,
                encoding=self.layout.encoding or "utf8",
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=len(names) > 1,  # In one column they may be gaps, so they get counted.
                invalid_row_handler=self._skip_if_blank,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.binary()),
                null_values=[""],
                strings_can_be_null=len(names) == 1,
                quoted_strings_can_be_null=False,
            ),
        )
        try:
            with open_bytes(self.path) as file, pyarrow.csv.open_csv(file, *options) as batches:
                for batch in batches:
                    cells = _without_blank_rows(list(map(_as_text, batch.columns)))
                    self.blank_rows += len(batch) - len(cells[0])
                    if (
                        any(pc.any(pc.match_substring(own, "\n")).as_py() for own in cells)
                        and self._stray_quote
                    ):
                        raise ValueError(
                            f"{self.path}, line {self._stray_quote} opens a quote that it never closes."
                        )
                    yield {j: cells[j] for j in columns}
        except (pa.ArrowInvalid, UnicodeError) as error:
            raise ValueError(self._explain(error)) from None

    def _skip_if_blank(self, row: Any) -> str:
        return "error" if row.text.strip(f'{self.delimiter}" \t\x1a') else "skip"

    def _lines(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(
            open_bytes(self.path), self.layout.encoding or "utf-8-sig", "replace", newline=""
        )

    def _records(self) -> Iterator[Record]:
        with self._lines() as text:
            found = records(text, self.layout.delimiter, one_column=len(self.names) == 1)
            yield from (own for own in found if own.first_line > self.layout.skipped_lines)

    @functools.cached_property
    def _stray_quote(self) -> int | None:
        with self._lines() as text:
            return unclosed_quote(text, self.layout.delimiter)

    def place(self, row: int) -> str:
        found = next(itertools.islice(self._records(), row, None), None)
        return super().place(row) if found is None else f"{self.path}, line {found.first_line}"

    def _explain(self, error: Exception) -> str:
        for line, _, cells in self._records():
            if len(cells) != len(self.names):
                return (
                    f"{self.path}, line {line} has {len(cells)} cells, and the header has {len(self.names)}. "
                    f"Mend that line, or pass --delimiter if it is not {self.delimiter!r}."
                )
        return f"{self.path} cannot be read: {error}. If it has another encoding, pass --encoding."


def _as_text(cells: Any) -> Any:
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([None if cell is None else decoded(cell) for cell in cells.to_pylist()], pa.string())


def _without_blank_rows(columns: list[Any]) -> list[Any]:
    if len(columns) == 1:
        # An empty line is null, and a pair of quotes, which pandas writes for a gap, is not.
        return [columns[0].filter(pc.invert(pc.utf8_is_space(columns[0])))]
    blank = pa.scalar(True)
    for cells in columns:
        blank = pc.and_(blank, pc.equal(pc.utf8_trim_whitespace(cells), ""))
        if not pc.any(blank).as_py():
            return columns
    return [cells.filter(pc.invert(blank)) for cells in columns]
