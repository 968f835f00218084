"""Finds where a table starts among a text file's first records, and whether it starts with a header."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from bayes_jax._tables.spellings import MISSING, NUMBER, header_key

MAX_CHANCE_COUNT = 3
"""A row of whole numbers may count 0, 1, 2 by chance. A longer count is the header that pandas writes."""


class TextRecord(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def has_numbers(self) -> bool:
        return any(map(_is_number, self.cells))

    @property
    def is_values(self) -> bool:
        return all(map(_is_value, self.cells))


class Top(NamedTuple):
    """A table's first record."""

    record: TextRecord
    is_header: bool
    matches: int = 0
    """How many of the wanted names it has."""
    is_ambiguous: bool = False
    """Whether it could be either the header or the first row."""


def find_top(found: Sequence[TextRecord], keys: set[str], header_line: int | None) -> Top | None:
    """Picks the record at `header_line`; else that with the most wanted `keys`; else the first full one."""
    if not found:
        return None
    if header_line == 0:
        return Top(found[0], False)
    if header_line is not None:
        given = [record for record in found if record.first_line == header_line]
        return Top(given[0], True, len(keys & set(map(header_key, given[0].cells)))) if given else None
    widths = Counter(len(record.cells) for record in found)
    usual = max(widths, key=lambda width: (widths[width], width))
    opening = next((record for record in found if _is_full(record, usual)), found[0])

    def rank(top: Top) -> tuple[int, bool, int]:
        """Ranks by wanted names, then by width and words, because a title may have a wanted name too."""
        record = top.record
        # A saved index leaves the header's first cell empty.
        words = 0 if record.has_numbers else record.filled + (not record.cells[0].strip())
        return top.matches, len(record.cells) >= usual - 1 and record.filled > 1, words

    if named := _with_wanted_names(found, opening, keys):
        return max(named, key=rank)
    below = [record for record in found if record.first_line > opening.first_line]
    # If names are wanted, taking a row for the header ends in an error anyway.
    if _counts_from_zero(opening):
        return Top(opening, True, is_ambiguous=not keys and _could_be_a_row(opening, below))
    is_row = opening.is_values or _recurs(opening, below)
    return Top(opening, not is_row, is_ambiguous=not (keys or is_row) and opening.has_numbers)


def _recurs(opening: TextRecord, below: Sequence[TextRecord]) -> bool:
    """Whether its words come again in their columns, as classes do. Beside numbers, one is enough."""
    rows = [record.cells for record in below if record.cells != opening.cells]
    words = [(j, cell) for j, cell in enumerate(opening.cells) if not _is_value(cell)]
    repeats = (any(row[j : j + 1] == [word] for row in rows) for j, word in words)
    return any(repeats) if opening.has_numbers else all(repeats)


def _with_wanted_names(found: Sequence[TextRecord], opening: TextRecord, keys: set[str]) -> list[Top]:
    """Finds the records that have a wanted name, and so could be the header.

    Inside the table, a number is a value, and so is a word that recurs in its column, as a class does.
    """
    places = [
        {pair for pair in enumerate(map(header_key, record.cells)) if pair[1] in keys} for record in found
    ]
    times = Counter(pair for place in places for pair in place)
    tops = []
    begun_widths = set[int]()
    for record, matches in zip(found, places, strict=True):
        if record is not opening:
            is_inside = len(record.cells) in begun_widths
            matches = {
                pair for pair in matches if not (_is_number(pair[1]) or (is_inside and times[pair] > 1))
            }
        if matches:
            tops.append(Top(record, True, len({key for _, key in matches})))
        if record.filled > 1:
            begun_widths.add(len(record.cells))
    return tops


def _is_number(cell: str) -> bool:
    """A date such as 01.03.2024 counts too, since it is no name."""
    return bool(re.match(rf"{NUMBER}|\d[\d., ]*$", cell.strip()))


def _is_value(cell: str) -> bool:
    return _is_number(cell) or cell.strip().lower() in (*MISSING, "true", "false")


def _is_full(record: TextRecord, usual: int) -> bool:
    width = len(record.cells)
    return (width >= usual - 1 and 2 * record.filled > usual) or (width == usual and record.is_values)


def _counts_from_zero(record: TextRecord) -> bool:
    cells = [cell.strip() for cell in record.cells]
    numbered = cells if cells[0] else cells[1:]
    return numbered == list(map(str, range(len(numbered))))


def _could_be_a_row(count: TextRecord, below: Sequence[TextRecord]) -> bool:
    columns = zip(*(record.cells for record in below), strict=False)
    has_whole_numbers = (any(cell.strip().isdigit() for cell in column) for column in columns)
    return count.filled <= MAX_CHANCE_COUNT and all(has_whole_numbers)
