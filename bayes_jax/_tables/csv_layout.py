"""Finds how a delimited text file was saved: its delimiter, and where its header and its rows start."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from bayes_jax._tables.csv_header import TextRecord, find_top
from bayes_jax._tables.spellings import MISSING, header_key

SAMPLE_RECORDS = 200
DELIMITERS = "\t;|, "
"""A tie goes to the earlier one, as commas and spaces also occur in numbers and in prose."""
ARFF_START = r"(?i)(\s|%[^\r\n]*+)*+@relation\s"


class TextOptions(NamedTuple):
    """What the user says of a text file. The rest is found from its first lines."""

    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    """This is 0 if there is no header."""
    missing: Collection[str] = ()


class TextLayout(NamedTuple):
    delimiter: str
    skipped_lines: int
    names: list[str]
    has_header: bool
    is_aligned: bool
    """Whether runs of spaces and tabs part the cells. Such lines are read once they are `squeezed`."""


def squeezed(line: str) -> str:
    """Leaves one space between cells, and none around them. Quoted spaces stay."""
    return " ".join(re.findall(r'(?:[^ \t\r\n"]+|"[^"]*"|")+', line)) + "\n"


def records(text: Iterable[str], delimiter: str, blank_width: int = 0) -> Iterator[TextRecord]:
    """Yields the records that have a value, and those of `blank_width` empty cells."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(text, delimiter=delimiter)
    last = 0
    for cells in reader:
        if "".join(cells).strip() or (len(cells) == blank_width and (cells[1:] or cells == [""])):
            yield TextRecord(last + 1, reader.line_num, cells)
        last = reader.line_num


def find_layout(path: str, sample: str, wanted: Collection[str], options: TextOptions) -> TextLayout:
    """Tries each delimiter on the start of the file. `wanted` has names that the header should hold."""
    if re.match(ARFF_START, sample):
        raise ValueError(f"{path} is an ARFF file. Save it as CSV, which Weka's viewer can do.")
    keys = set(map(header_key, wanted))
    trials = []
    for delimiter in options.delimiter or DELIMITERS:
        is_aligned = delimiter == " " and not options.delimiter
        text = io.StringIO(sample, newline="")
        lines = map(squeezed, text) if is_aligned else text
        found = list(itertools.islice(records(lines, delimiter), SAMPLE_RECORDS))
        if top := find_top(found, keys, options.header_line):
            cells = top.record.cells
            below = [record.cells for record in found if record.first_line > top.record.last_line]
            width, agreeing = Counter(map(len, below)).most_common(1)[0] if below else (len(cells), 0)
            # Some programs end each row but the header with a delimiter.
            padded = all(not "".join(row[len(cells) :]).strip() for row in below)
            fits = padded if width > len(cells) else not "".join(cells[width:]).strip()
            # An aligned file may have a tab too, which leaves several numbers in one cell.
            is_split = len(cells) > 1 and not any(re.search(r"\d {2,}-?\d", cell) for cell in cells)
            rank = top.matches, fits, agreeing * (len(cells) > 1), is_split
            trials.append((rank, delimiter, is_aligned, found, top, width if fits else len(cells)))
    if not trials:
        problem = f"has no header at line {options.header_line}" if options.header_line else "is empty"
        raise ValueError(f"{path} {problem}.")
    _, delimiter, is_aligned, found, top, width = max(trials, key=lambda trial: trial[0])
    first, last, cells = top.record
    if top.is_ambiguous:
        raise ValueError(
            f"{path}, line {first} could be a header or a row. "
            f"Pass header_line={first}, or header_line=0 if there is no header."
        )
    if not top.is_header:
        title_lines = max((record.last_line for record in found if record.last_line < first), default=0)
        return TextLayout(delimiter, title_lines, list(map(str, range(width))), False, is_aligned)
    for units in [record for record in found if record.first_line > last][:1]:
        words = {cell.strip() for cell in units.cells} - {""}
        if all(re.fullmatch(r"[\[(]?[-–—]+[\])]?", word) and word not in options.missing for word in words):
            last = units.last_line
            if words.issubset(MISSING):
                raise ValueError(
                    f"{path}, line {last} has only dashes. If they underline the header, delete that line. "
                    f"If it is a row of gaps, pass missing_values={sorted(words)}"
                )
    names = [cell.replace("\ufeff", "").strip() for cell in cells]
    return TextLayout(delimiter, last, (names + [""] * width)[:width], True, is_aligned)


def check_records(path: str, text: Iterable[str], layout: TextLayout, most_bytes: int) -> None:
    """Names the first line that is too long or ragged, or whose stray quote swallows the lines after it."""
    reader = csv.reader(text, delimiter=layout.delimiter, strict=True)
    width = len(layout.names)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if reader.line_num > line:
                raise ValueError(f"{path}, line {line} opens a quote that it never closes.") from None
            continue
        if len((content := "".join(cells)).encode()) + len(cells) > most_bytes:
            raise ValueError(f"{path}, line {line} is over the limit of {most_bytes:,} bytes. Shorten it.")
        if len(cells) != width and line > layout.skipped_lines and content.strip(" \t\x1a"):
            raise ValueError(
                f"{path}, line {line} has {len(cells)} cells, and the header has {width}. "
                f"Mend that line, or pass delimiter= if {layout.delimiter!r} was a wrong guess."
            )
