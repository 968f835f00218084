"""Tables in CSV, TSV, Parquet and `.npy` files, read a batch of rows at a time."""

import abc
import base64
import contextlib
import functools
import glob
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias, final
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from bayes_jax._inputs.frames import saved_index
from bayes_jax._inputs.names import first_few
from bayes_jax._tables.csv_header import TextRecord
from bayes_jax._tables.csv_layout import TextOptions, check_records, find_layout, records, squeezed
from bayes_jax._tables.shutdown import awaited
from bayes_jax._tables.spellings import header_key

MAX_COLUMNS = 2**16
BATCH_CELLS = 2**21
MIN_BATCH_ROWS = 256
"""Each column of a batch has a fixed cost, which fewer rows would not repay."""
SAMPLE_BYTES = 2**20
TEXT_BLOCK_BYTES = 2**22
"""Text is read in blocks of at least this size, so a row may be this long."""
PARQUET_START = re.compile(rb"PAR1[\0-\x08\x0e-\x1f]")
"""A control character follows the signature, unlike in a header that starts with those letters."""
PARQUET_OPTIONS = {
    "buffer_size": 2**16,
    "pre_buffer": False,
    "page_checksum_verification": True,
    "coerce_int96_timestamp_unit": "us",  # Nanoseconds wrap around beyond the year 2262.
}

Batch: TypeAlias = dict[int, Any]
"""Some columns of a batch of rows, as Arrow arrays, by their positions in the table."""


class Reader(abc.ABC):
    path: str
    names: list[str]
    has_header: bool = True
    """If there is no header, the columns are named 0, 1 and so on."""
    index: Collection[str] = ()
    """The columns that are read only on request: pandas' saved index, and the folders above a table."""
    files: Sequence[Path] = ()
    """Its parts."""
    categorical: Collection[str] = ()
    """The columns that the file declares to hold categories."""
    schemas: Sequence[Any] = ()
    """Each part of a Parquet folder has its types."""
    count: int | None = None
    """The number of rows, if it is known without reading them."""
    keeps_blank_rows: bool = False
    blank_rows: int = 0
    """Rows of empty cells that were passed over."""
    delimiter: str | None = None
    """This is None for a file whose columns have types."""

    @abc.abstractmethod
    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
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
            hint = " If they were misread, pass delimiter=, encoding= or header_line=."
            listing = f"{first_few(self.names)[1:-1]}.{hint if self.delimiter else ''}"
            raise ValueError(f"{self.path} has no column {str(name)!r}. Its columns are {listing}")
        return found[0]


def find_files(patterns: Sequence[str]) -> list[str]:
    """Expands the patterns that are no file's name, as some shells do not. Each file comes once."""
    found: dict[Path, str] = {}
    for pattern in patterns:
        is_pattern = glob.escape(pattern) != pattern and not Path(pattern).exists()
        matches = sorted(glob.glob(pattern, recursive=True), key=_natural_order) if is_pattern else [pattern]
        if is_pattern:
            matches = [path for path in matches if not _is_hidden(Path(path), fixed_part(pattern))]
            # A folder whose contents match too, as under **, stands for no more than those.
            parents = {Path(path).parent for path in matches}
            matches = [path for path in matches if Path(path) not in parents]
        if not matches:
            raise ValueError(f"No file matches {pattern}.")
        for path in matches:
            found.setdefault(Path(path).resolve(), path)
    return list(found.values())


def fixed_part(pattern: str) -> Path:
    """The folders before the first wildcard, or all of a plain path."""
    steps = Path(pattern).parts
    return Path(
        *(
            steps
            if Path(pattern).exists()
            else itertools.takewhile(lambda step: glob.escape(step) == step, steps)
        )
    )


def common_folder(paths: Sequence[str]) -> Path:
    return Path(
        os.path.commonpath([path if path.is_dir() else path.parent for path in map(_absolute, paths)])
    )


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))


def is_parquet(path: str) -> bool:
    if Path(path).exists() and not (Path(path).is_file() or Path(path).is_dir()):
        raise ValueError(f"{path} must be a file, as it is read more than once.")
    return Path(path).is_dir() or bool(PARQUET_START.match(_start(path)))


def open_reader(path: str, wanted: Collection[str], options: TextOptions, *others: str) -> Reader:
    """Picks a reader by the file's content, not its name. The `wanted` names help to find a text header.

    A Parquet table may have `others` as further parts.
    """
    reader: Reader
    if is_parquet(path):
        reader = _Parquet([path, *others])
    elif (start := _start(path)) == b"\x93NUMPY":
        reader = _Numpy(path)
    else:
        reader = _Text(path, start.startswith(b"\x1f\x8b"), wanted, options)
    reader.files = reader.files or [Path(path)]
    if len(reader.names) > MAX_COLUMNS:
        raise ValueError(f"{path} has {len(reader.names):,} columns; the limit is {MAX_COLUMNS:,}.")
    return reader


def name_for(paths: Sequence[str]) -> str:
    return paths[0] + f" (and {len(paths) - 1:,} more)" * (len(paths) > 1)


def _start(path: str | Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(6)


@contextlib.contextmanager
def _reading(path: str | Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} has {error.object[error.start : error.end + 9]!r}, which is not {error.encoding}. "
            "Save it as UTF-8, or pass a table's encoding=, such as cp1252 for Western Windows."
        ) from None
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise ValueError(f"{path} is damaged or cut off ({error}). Copy or export it again.") from None


def _declared_categories(file: Any) -> set[str]:
    """Arrow reads categories of numbers back as plain numbers, so only the writer's notes tell."""
    noted = (file.schema_arrow.pandas_metadata or {}).get("columns", ())
    stored = (file.metadata.metadata or {}).get(b"ARROW:schema")
    fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))) if stored else ()
    names = {column["name"] for column in noted if column["pandas_type"] == "categorical"}
    return names | {field.name for field in fields if pa.types.is_dictionary(field.type)}


def _is_hidden(part: Path, root: Path) -> bool:
    return any(step[0] in "._" and "=" not in step for step in part.relative_to(root).parts)


def _natural_order(path: str | Path) -> str:
    return re.sub(r"\d+", lambda run: run[0].zfill(20), str(path))


def folder_keys(folder: Path) -> dict[str, str]:
    """The columns that folders called `name=value` give."""
    found = re.findall(r"([^/=]+)=(?:__HIVE_DEFAULT_PARTITION__)?([^/]*)/", f"{folder.as_posix()}/")
    return {unquote(name): unquote(value) for name, value in found}


@contextlib.contextmanager
def _opened(fragment: Any, part: Path) -> Iterator[Any]:
    """A fragment's scanner would read a whole row group ahead, which may be larger than the memory."""
    with _reading(part), fragment.open() as data, pq.ParquetFile(data, **PARQUET_OPTIONS) as file:
        yield file


@final
class _Parquet(Reader):
    """Files, or folders of parts. A folder called `name=value` gives its rows that column."""

    def __init__(self, paths: Sequence[str]) -> None:
        import pyarrow.dataset as ds  # It takes a while to import, which text files should not wait for.

        self.path = path = name_for(paths)
        self.count = 0
        root = common_folder(paths)
        # Arrow's listing would follow a link such as `latest`, and read the same rows twice.
        self.files = files = list(
            dict.fromkeys(
                part
                for given in map(Path, paths)
                for part in sorted([given, *given.rglob("*")], key=_natural_order)
                if part.is_file() and not _is_hidden(part, given)
            )
        )
        # With a schema, no part is opened yet. Each may have its own types.
        dataset = ds.dataset([str(part) for part in files], pa.schema([]), "parquet")
        self.parts: dict[Path, tuple[Any, dict[str, str]]] = {}
        for part, fragment in zip(files, dataset.get_fragments(), strict=True):
            if _start(part)[:4] != b"PAR1":
                raise ValueError(f"{part} is not a Parquet file, as each part of a folder must be.")
            with _opened(fragment, part) as file:
                self.count = self.count + file.metadata.num_rows
                schema = file.schema_arrow
                if schema not in self.schemas:
                    self.schemas = [*self.schemas, schema]
                    self.categorical = {*self.categorical, *_declared_categories(file)}
            keys = {
                name: value
                for name, value in folder_keys(_absolute(part).parent).items()
                if name not in schema.names
            }
            is_alone = [part] == list(map(Path, paths))
            names = [
                name
                for name in (*schema.names, *keys)
                if is_alone or not re.fullmatch(r"__index_level_\d+__", name)
            ]
            if self.parts and sorted(names) != sorted(self.names):
                raise ValueError(f"{part} has other columns than {next(iter(self.parts))}. Move one out.")
            self.names = names
            self.index = {*saved_index(schema), *(keys.keys() & folder_keys(root).keys())}
            self.parts[part] = fragment, keys
        if not self.parts or any(Path(given, "_delta_log").exists() for given in paths):
            raise ValueError(f"{path} is empty, or a Delta table with stale parts. Export it as Parquet.")

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        names = {j: self.names[j] for j in columns}
        size = max(MIN_BATCH_ROWS, BATCH_CELLS // len(names))
        for part, (fragment, keys) in self.parts.items():
            with _opened(fragment, part) as file:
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
        self.path = path
        self.count = len(array)
        self.names = list(array.dtype.names or map(str, range(array.shape[1] if array.ndim == 2 else 1)))

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        size = max(MIN_BATCH_ROWS, BATCH_CELLS // len(self.names))
        for start in range(0, self.count or 0, size):
            # The file is mapped anew, so that the pages of earlier batches are freed.
            rows = np.asarray(np.load(self.path, mmap_mode="r")[start : start + size])
            table = rows.reshape(len(rows), -1)
            by_column = {j: rows[self.names[j]] if self.has_header else table[:, j] for j in columns}
            yield {
                j: pa.array(values.astype(values.dtype.newbyteorder("="))) for j, values in by_column.items()
            }


@final
class _Text(Reader):
    """Every cell is read as text, so that no type is guessed from the first rows."""

    def __init__(self, path: str, is_gzipped: bool, wanted: Collection[str], options: TextOptions) -> None:
        self.path = path
        self.bytes: Any = functools.partial(gzip.open if is_gzipped else open, path, "rb")
        with _reading(path), self.bytes() as file:
            start = file.read(4096)
            self.encoding = options.encoding or json.detect_encoding(start)
            if "\0" in start.decode(self.encoding, "replace"):
                raise ValueError(f"{path} has NUL bytes, so it is not text. Save a spreadsheet as CSV.")
            with self._open() as text:
                sample = text.read(SAMPLE_BYTES) + "".join(text.readline(TEXT_BLOCK_BYTES) for _ in range(2))
        self.layout = find_layout(path, sample.removeprefix("\ufeff"), wanted, options)
        self.delimiter, _, self.names, self.has_header, _ = self.layout

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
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
        check = functools.cache(lambda: check_records(self.path, self._lines(), self.layout, size))
        blocks = self._blocks(size)
        source = SimpleNamespace(read=awaited(lambda _: next(blocks, "").encode()), closed=False)
        self.blank_rows = 0
        with _reading(self.path):
            try:
                for batch in pyarrow.csv.open_csv(source, *options) if any(self._records()) else ():
                    contents = (column.buffers()[2].to_pybytes() for column in batch.columns)
                    if any(b"\n" in content or b"\r" in content for content in contents):
                        check()
                    cells = self._without_blank_rows(batch.columns)
                    self.blank_rows += len(batch) - len(cells[0])
                    yield {j: cells[j] for j in columns}
            except pa.ArrowInvalid:
                check()
                raise

    def _blocks(self, size: int) -> Iterator[str]:
        """No block ends between a CR and its LF, since Arrow would drop that LF from a quoted cell."""
        with self._open() as text:
            while block := text.read(size):
                if self.layout.is_aligned or block.endswith("\r"):
                    block += text.readline(size)
                if self.layout.is_aligned:
                    block = "".join(map(squeezed, io.StringIO(block, newline="")))
                yield block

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

    def _open(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.bytes(), self.encoding, newline="")

    def _lines(self) -> Iterator[str]:
        with self._open() as text:
            yield from map(squeezed, text) if self.layout.is_aligned else text

    def _records(self) -> Iterator[TextRecord]:
        width = len(self.names) if self.keeps_blank_rows or len(self.names) == 1 else 0
        found = records(self._lines(), self.layout.delimiter, width)
        return (record for record in found if record.first_line > self.layout.skipped_lines)

    def place(self, row: int) -> str:
        found = next(itertools.islice(self._records(), row, None), None)
        return super().place(row) if found is None else f"{self.path}, line {found.first_line}"
