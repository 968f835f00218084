"""Finds how a delimited text file was saved: its encoding, its delimiter, and where its header is."""

import codecs
import csv
import gzip
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from bayes_jax._cli.tables.csv_header import Record, find_top
from bayes_jax._cli.tables.spellings import header_key

SAMPLE_BYTES = 2**20
SAMPLE_RECORDS = 200
DELIMITERS = "\t;|,"
"""A tie goes to the earlier one, as commas also occur in numbers and in prose."""
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class TextOptions(NamedTuple):
    """What the user says of a text file. The rest is found from its first lines."""

    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    """This is 0 if there is no header."""


class Layout(NamedTuple):
    encoding: str | None
    """None means UTF-8, with Windows-1252 for any text that is not valid UTF-8."""
    delimiter: str
    skipped_lines: int
    names: list[str] | None
    """This is None if the file has no header."""
    width: int
    ambiguous_line: int | None
    """A line that could be the header or the first row."""


def open_bytes(path: str) -> Any:
    with open(path, "rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzipped else open(path, "rb")


def decoded(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def records(text: Iterable[str], delimiter: str, *, one_column: bool = False) -> Iterator[Record]:
    """Yields the records that are not blank. In a file of `one_column`, a pair of quotes is a gap."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(text, delimiter=delimiter)
    last = 0
    for cells in reader:
        if any(cell.strip() for cell in cells) or (one_column and cells == [""]):
            yield Record(last + 1, reader.line_num, cells)
        last = reader.line_num


def find_layout(path: str, wanted: Collection[str], options: TextOptions) -> Layout:
    """Tries each delimiter on the start of the file. `wanted` has names that the header should hold."""
    with open_bytes(path) as file:
        sample = file.read(SAMPLE_BYTES)
    encoding = options.encoding or _wide_encoding(sample)
    if encoding is None and len(sample) == SAMPLE_BYTES:
        sample = re.sub(rb"[\x80-\xff]+$", b"", sample)  # The sample may end inside a character.
    text = decoded(sample) if encoding is None else sample.decode(encoding, "replace")
    if "\0" in text:
        raise ValueError(f"{path} is not a text, Parquet or .npy file. From a spreadsheet, save it as CSV.")
    keys = set(map(header_key, wanted))
    trials = [_trial(text, own, keys, options.header_line) for own in options.delimiter or DELIMITERS]
    if not any(trials):
        problem = f"has no header at line {options.header_line}" if options.header_line else "is empty"
        raise ValueError(f"{path} {problem}.")
    layout = max(filter(None, trials), key=lambda trial: trial[0])[1]
    if layout.ambiguous_line:
        raise ValueError(
            f"{path}, line {layout.ambiguous_line} could be a header or a row. "
            f"Pass --header-line {layout.ambiguous_line}, or --header-line 0 if there is no header."
        )
    return layout._replace(encoding=encoding)


def _wide_encoding(sample: bytes) -> str | None:
    for mark, encoding in BYTE_ORDER_MARKS:
        if sample.startswith(mark):
            return encoding
    even, odd = sample[:2000:2], sample[1:2000:2]
    if max(even.count(0), odd.count(0)) > 0.8 * len(odd) > 0:
        return "utf-16-be" if even.count(0) > odd.count(0) else "utf-16-le"
    return None


def _trial(
    text: str, delimiter: str, keys: set[str], header_line: int | None
) -> tuple[tuple[int, ...], Layout] | None:
    """Returns how well this delimiter fits, and the layout that it implies."""
    found = list(itertools.islice(records(io.StringIO(text, newline=""), delimiter), SAMPLE_RECORDS))
    top = find_top(found, keys, header_line)
    if top is None:
        return None
    first, last, cells = top.record
    below = [own.cells for own in found if own.first_line > last]
    width, agreeing = Counter(map(len, below)).most_common(1)[0] if below else (len(cells), 0)
    # Some programs end each row but the header with a delimiter.
    padded = all(not "".join(own[len(cells) :]).strip() for own in below)
    fits = padded if width > len(cells) else not "".join(cells[width:]).strip()
    layout = Layout(
        encoding=None,
        delimiter=delimiter,
        skipped_lines=last if top.is_header else first - 1,
        names=[cell.replace("\ufeff", "").strip() for cell in cells] if top.is_header else None,
        width=width if fits else len(cells),
        ambiguous_line=first if top.is_ambiguous else None,
    )
    return (top.matches, fits, agreeing * (len(cells) > 1), len(cells) > 1), layout


def unclosed_quote(text: Iterable[str], delimiter: str) -> int | None:
    """Finds the first line of a record whose stray quote swallows the lines after it."""
    reader = csv.reader(text, delimiter=delimiter, strict=True)
    while True:
        first = reader.line_num + 1
        try:
            if next(reader, None) is None:
                return None
        except csv.Error:
            if reader.line_num > first:
                return first
