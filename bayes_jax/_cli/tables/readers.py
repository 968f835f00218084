"""Tables in CSV, TSV, Parquet and `.npy` files, read a batch of rows at a time."""

import abc
import codecs
import contextlib
import functools
import io
import itertools
import json
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, final
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from bayes_jax._cli.shutdown import awaited
from bayes_jax._cli.tables.csv_header import Record
from bayes_jax._cli.tables.csv_layout import TextOptions, check_records, find_layout, records
from bayes_jax._cli.tables.spellings import header_key
from bayes_jax._inputs.frames import saved_index
from bayes_jax._inputs.names import first_few

MAX_COLUMNS = 2**16
BATCH_CELLS = 2**21
MIN_BATCH_ROWS = 256
"""Each column of a batch has a fixed cost, which fewer rows would not repay."""
SAMPLE_BYTES = 2**20
TEXT_BLOCK_BYTES = 2**22
"""Text is read in blocks of at least this size, so a row may be this long."""
PARQUET_OPTIONS = {"buffer_size": 2**16, "pre_buffer": False, "page_checksum_verification": True}
TOTAL = r"(?i)\W*((grand |sub-?)?total(s|e|es| g.n.ral)?|sum(me|ma)?|gesamt\w*|all|average|mean)\W*"


def _as_windows_1252(path: str, error: Any) -> tuple[str, int]:
    """A codec's error handler. It takes the rest of the cell, so that it is not called for every byte."""
    message = f"{path} is not UTF-8, and was read as Windows-1252. If it is neither, pass --encoding."
    warnings.warn(message, stacklevel=1)
    rest: Any = re.compile(rb"[^,;|\t\r\n]*").match(error.object, error.start)
    return rest[0].decode("cp1252", "replace"), rest.end()


class Reader(abc.ABC):
    path: str
    names: list[str]
    has_header: bool = True
    """If there is no header, the columns are named 0, 1 and so on."""
    index: Collection[str] = ()
    """The columns in which pandas saved its index."""
    count: int | None = None
    """The number of rows, if it is known without reading them."""
    keeps_blank_rows: bool = False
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

    @functools.cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for j, name in enumerate(self.names):
            places.setdefault(header_key(name), []).append(j)
        return places

    def find(self, name: Any) -> int:
        alike = self._places.get(header_key(name), [])
        found = [j for j in alike if self.names[j] == str(name)] or alike
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {str(name)!r}. Rename all but one.")
        if not found:
            hint = " If they were misread, pass --delimiter, --encoding or --header-line."
            listing = f"{first_few(self.names)[1:-1]}.{hint if self.delimiter else ''}"
            raise ValueError(f"{self.path} has no column {str(name)!r}. Its columns are {listing}")
        return found[0]


def open_table(path: str, wanted: Collection[str], options: TextOptions) -> Reader:
    """Picks a reader by the file's content, not its name. The `wanted` names help to find a text header."""
    if Path(path).exists() and not (Path(path).is_file() or Path(path).is_dir()):
        raise ValueError(f"{path} must be a file, as it is read more than once.")
    start = b"PAR1" if Path(path).is_dir() else _start(path)
    codecs.register_error(ascii(path), functools.partial(_as_windows_1252, path))
    reader: Reader
    if start.startswith(b"PAR1"):
        reader = _Parquet(path)
    elif start == b"\x93NUMPY":
        reader = _Numpy(path)
    else:
        reader = _Text(path, start.startswith(b"\x1f\x8b"), wanted, options)
    if len(reader.names) > MAX_COLUMNS:
        raise ValueError(f"{path} has {len(reader.names):,} columns; the limit is {MAX_COLUMNS:,}.")
    return reader


def _start(path: str | Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(6)


@contextlib.contextmanager
def _reading(path: str | Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise ValueError(f"{path} has another encoding, or is cut off: {error}. Pass --encoding.") from None
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"{path} is damaged or cut off ({error}). Copy or export it again.") from None


@final
class _Parquet(Reader):
    """One file, or a folder of parts. A subfolder called `name=value` gives its rows that column."""

    def __init__(self, path: str) -> None:
        self.path, self.count, root = path, 0, Path(path)
        self.parts: dict[Path, dict[str, str]] = {}
        files = filter(Path.is_file, [root, *root.rglob("*")])
        for part in sorted(files, key=lambda own: re.sub(r"\d+", lambda run: run[0].zfill(20), str(own))):
            if any(step[0] in "._" and "=" not in step for step in part.relative_to(root).parts):
                continue
            if _start(part)[:4] != b"PAR1":
                raise ValueError(f"{part} is not a Parquet file, as each part of a folder must be.")
            with _reading(part), pq.ParquetFile(part) as file:
                self.count, schema = self.count + file.metadata.num_rows, file.schema_arrow
            found = re.findall(
                r"([^/=]+)=(?:__HIVE_DEFAULT_PARTITION__)?([^/]*)/", part.relative_to(root).as_posix()
            )
            keys = {unquote(name): unquote(value) for name, value in found if name not in schema.names}
            names = [
                name
                for name in (*schema.names, *keys)
                if part == root or not re.fullmatch(r"__index_level_\d+__", name)
            ]
            if self.parts and sorted(names) != sorted(self.names):
                raise ValueError(f"{part} has other columns than {next(iter(self.parts))}. Move one out.")
            self.names, self.index, self.parts[part] = names, saved_index(schema), keys
        if not self.parts or (root / "_delta_log").exists():
            raise ValueError(f"{path} is empty, or a Delta table with stale parts. Export it as Parquet.")

    def batches(self, columns: Sequence[int]) -> Iterator[dict[int, Any]]:
        names = {j: self.names[j] for j in columns}
        size = max(MIN_BATCH_ROWS, BATCH_CELLS // len(names))
        for part, keys in self.parts.items():
            with _reading(part), pq.ParquetFile(part, **PARQUET_OPTIONS) as file:
                # Each row group is read by itself, because a reader of the whole file keeps those it passed.
                for group in range(file.num_row_groups):
                    for batch in file.iter_batches(size, [group], [*set(names.values()) - keys.keys()]):
                        shared = {name: pa.repeat(value, len(batch)) for name, value in keys.items()}
                        yield {j: shared[name] if name in keys else batch[name] for j, name in names.items()}


@final
class _Numpy(Reader):
    def __init__(self, path: str) -> None:
        try:
            array = np.load(path, mmap_mode="r")
        except Exception as error:  # A damaged header gives errors of several kinds.
            raise ValueError(f"{path} is damaged, or holds Python objects: {error}") from None
        if array.dtype.kind == "c":
            raise ValueError(f"{path} holds complex numbers. Save their parts as columns.")
        self.has_header = array.dtype.names is not None
        if array.ndim not in ((1,) if self.has_header else (1, 2)):
            raise ValueError(f"{path} must hold a table of rows and columns; its shape is {array.shape}.")
        self.path, self.count = path, len(array)
        self.names = list(array.dtype.names or map(str, range(array.shape[1] if array.ndim == 2 else 1)))

    def batches(self, columns: Sequence[int]) -> Iterator[dict[int, Any]]:
        size = max(MIN_BATCH_ROWS, BATCH_CELLS // len(self.names))
        for start in range(0, self.count or 0, size):
            # The file is mapped anew, so that the pages of earlier batches are freed.
            rows = np.asarray(np.load(self.path, mmap_mode="r")[start : start + size])
            table = rows.reshape(len(rows), -1)
            own = {j: rows[self.names[j]] if self.has_header else table[:, j] for j in columns}
            yield {j: pa.array(values.astype(values.dtype.newbyteorder("="))) for j, values in own.items()}


@final
class _Text(Reader):
    """Every cell is read as text, so that no type is guessed from the first rows."""

    def __init__(self, path: str, is_gzipped: bool, wanted: Collection[str], options: TextOptions) -> None:
        self.path = path
        self.bytes = functools.partial(pa.input_stream, Path(path).absolute(), "gzip" if is_gzipped else None)
        with _reading(path):
            start = self.bytes().read(4096)
            self.encoding = options.encoding or json.detect_encoding(start)
            self.errors = "strict" if options.encoding or "utf-8" not in self.encoding else ascii(path)
            if "\0" in start.decode(self.encoding, "replace"):
                raise ValueError(f"{path} has NUL bytes, so it is not text. Save a spreadsheet as CSV.")
            with self._lines() as text:
                sample = text.read(SAMPLE_BYTES) + "".join(text.readline(TEXT_BLOCK_BYTES) for _ in range(2))
        self.layout = find_layout(path, sample.removeprefix("\ufeff"), wanted, options)
        self.delimiter, _, self.names, self.has_header = self.layout

    def batches(self, columns: Sequence[int]) -> Iterator[dict[int, Any]]:
        names = list(map(str, range(len(self.names))))
        size = max(TEXT_BLOCK_BYTES, 2 * MIN_BATCH_ROWS * len(names))
        blank = f'{self.delimiter}" \t\x1a'
        options = (
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=size, skip_rows=self.layout.skipped_lines, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=len(names) > 1,  # In one column they may be gaps, so they get counted.
                invalid_row_handler=awaited(lambda row: "error" if row.text.strip(blank) else "skip"),
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=len(names) == 1,
                quoted_strings_can_be_null=False,
            ),
        )
        decode = codecs.getincrementaldecoder(self.encoding)(self.errors).decode
        recode = awaited(lambda data: decode(bytes(data), not data).encode())
        utf8 = pa.TransformInputStream(self.bytes(), recode)
        check = functools.cache(lambda: check_records(self.path, self._lines(), self.layout, size))
        count, last = 0, list[Any]()
        with _reading(self.path):
            try:
                for batch in pyarrow.csv.open_csv(utf8, *options) if any(self._records()) else ():
                    cells = self._without_blank_rows(batch.columns)
                    self.blank_rows += len(batch) - len(cells[0])
                    if any(pc.any(pc.match_substring(own, "\n")).as_py() for own in cells):
                        check()
                    count, last = count + len(cells[0]), cells if len(cells[0]) else last
                    yield {j: cells[j] for j in columns}
            except pa.ArrowInvalid:
                check()
                raise
        for own in last:
            if re.fullmatch(TOTAL, word := own[-1].as_py()) and pc.index(own, word).as_py() == len(own) - 1:
                message = f"{self.place(count - 1)} has {word!r}. If it only sums up the others, delete it."
                warnings.warn(message, stacklevel=1)

    def _without_blank_rows(self, columns: list[Any]) -> list[Any]:
        if len(columns) == 1:
            # An empty line is null, and a pair of quotes, which pandas writes for a gap, is not.
            return [columns[0].filter(pc.invert(pc.utf8_is_space(columns[0])))]
        blank = pa.scalar(not self.keeps_blank_rows)
        for cells in columns:
            blank = pc.and_(blank, pc.equal(pc.utf8_trim_whitespace(cells), ""))
            if not pc.any(blank).as_py():
                return columns
        return [cells.filter(pc.invert(blank)) for cells in columns]

    def _lines(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.bytes(), self.encoding, self.errors, newline="")

    def _records(self) -> Iterator[Record]:
        width = len(self.names)
        with self._lines() as text:
            found = records(text, self.layout.delimiter, width if self.keeps_blank_rows or width == 1 else 0)
            yield from (own for own in found if own.first_line > self.layout.skipped_lines)

    def place(self, row: int) -> str:
        found = next(itertools.islice(self._records(), row, None), None)
        return super().place(row) if found is None else f"{self.path}, line {found.first_line}"
