"""Finds how a delimited text file was saved: its encoding, its delimiter, and where its header is."""

import codecs
import csv
import gzip
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

SAMPLE_BYTES = 2**20
SAMPLE_RECORDS = 200
DELIMITERS = "\t;|,"
"""A tie goes to the earlier one, as commas also occur in numbers and in prose."""
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
GROUP_MARKS = "' \u00a0\u202f"
NUMBER_LIKE = rf"^[-+−]?(\d[\d.,{GROUP_MARKS}]*|[.,]\d+)([eE][-+]?\d+)?$"
NEVER_A_VALUE = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n", "?")
MISSING = (*NEVER_A_VALUE, "none", "nil", "missing", "-", "--", "–", "—", ".")
"""The later ones may still name a class."""


class Layout(NamedTuple):
    encoding: str | None
    """None for text that is UTF-8, or Windows-1252 wherever it cannot be."""
    delimiter: str
    skipped_lines: int
    names: list[str] | None
    """None if the file has no header."""
    width: int


def header_key(name: Any) -> str:
    """Names match whatever their letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "").casefold().split())


def open_bytes(path: str) -> Any:
    with open(path, "rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzipped else open(path, "rb")


def decoded(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def records(text: Iterable[str], delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """Each record that is not blank, with its first and last line."""
    csv.field_size_limit(2**31 - 1)
    reader, last = csv.reader(text, delimiter=delimiter), 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield last + 1, reader.line_num, cells
        last = reader.line_num


def find_layout(path: str, wanted: Collection[str], encoding: str | None, delimiter: str | None) -> Layout:
    """The header is the record with the most `wanted` names; failing that, the first of the usual width."""
    with open_bytes(path) as file:
        sample = file.read(SAMPLE_BYTES)
    encoding = encoding or _wide_encoding(sample)
    if encoding is None and len(sample) == SAMPLE_BYTES:
        sample = re.sub(rb"[\x80-\xff]+$", b"", sample)  # Half a character.
    text = decoded(sample) if encoding is None else sample.decode(encoding, "replace")
    if "\0" in text:
        raise ValueError(f"{path} is not a text, Parquet or .npy file. From a spreadsheet, save it as CSV.")
    keys = set(map(header_key, wanted))
    trials = [_trial(text, own, keys) for own in delimiter or DELIMITERS]
    if not any(trials):
        raise ValueError(f"{path} is empty.")
    return max(filter(None, trials), key=lambda trial: trial[0])[1]._replace(encoding=encoding)


def _wide_encoding(sample: bytes) -> str | None:
    for mark, encoding in MARKS:
        if sample.startswith(mark):
            return encoding
    even, odd = sample[:2000:2], sample[1:2000:2]
    if max(even.count(0), odd.count(0)) > 0.8 * len(odd) > 0:
        return "utf-16-be" if even.count(0) > odd.count(0) else "utf-16-le"
    return None


def _trial(text: str, delimiter: str, keys: set[str]) -> tuple[tuple[int, ...], Layout] | None:
    """How well this delimiter fits, and the layout that it implies."""
    found = [
        record
        for record, _ in zip(
            records(io.StringIO(text, newline=""), delimiter), range(SAMPLE_RECORDS), strict=False
        )
    ]
    if not found:
        return None
    widths = Counter(len(cells) for _, _, cells in found)
    usual = max(widths, key=lambda width: (widths[width], width))

    def merit(cells: list[str]) -> tuple[int, int]:
        names = keys.intersection(key for key in map(header_key, cells) if not re.match(NUMBER_LIKE, key))
        filled = sum(bool(cell.strip()) for cell in cells)
        is_full = len(cells) >= usual - 1 and 2 * filled > usual
        return len(names), filled if names else is_full or (len(cells) == usual and _is_numbers(cells))

    first, last, cells = max(found, key=lambda record: merit(record[2]))
    matches = merit(cells)[0]
    below = Counter(len(own) for start, _, own in found if start > last)
    width, agreeing = below.most_common(1)[0] if below else (len(cells), 0)
    # Some programs end each row but the header with a delimiter.
    padded = all(not "".join(own[len(cells) :]).strip() for start, _, own in found if start > last)
    fits = padded if width > len(cells) else not "".join(cells[width:]).strip()
    is_data = _is_numbers(cells) and [cell.strip() for cell in cells] != list(map(str, range(len(cells))))
    names = None if is_data else [cell.replace("\ufeff", "").strip() for cell in cells]
    layout = Layout(None, delimiter, first - 1 if is_data else last, names, width if fits else len(cells))
    return (matches, fits, agreeing * (len(cells) > 1), len(cells) > 1), layout


def _is_numbers(cells: list[str]) -> bool:
    return all(re.match(NUMBER_LIKE, cell.strip()) or cell.strip().lower() in MISSING for cell in cells)


def unclosed_quote(text: Iterable[str], delimiter: str) -> int | None:
    """The first line of a record whose stray quote swallows the lines after it."""
    reader = csv.reader(text, delimiter=delimiter, strict=True)
    while True:
        first = reader.line_num + 1
        try:
            if next(reader, None) is None:
                return None
        except csv.Error:
            if reader.line_num > first:
                return first
