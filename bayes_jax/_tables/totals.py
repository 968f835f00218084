"""Leaves out a last row that only sums up the others, as spreadsheets add one."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Bool, Float

from bayes_jax._tables.cells import Cells, is_number, is_text, plain
from bayes_jax._tables.readers import Batch
from bayes_jax._tables.spellings import NUMBER

TOTAL = re.compile(
    r"(?i)\W*((grand |sub-?)?total(s|e|es| g.n.ral)?|sum(me|ma)?|gesamt\w*|all|average|mean)\W*"
)
TAIL_ROWS = 64
"""The last row must stand out from this many before the whole table is added up."""
MAX_CHECKED_COLUMNS = 16
MIN_TERMS = 5
"""Fewer numbers could add up to the next by chance, which matters if no word marks that row."""
TOLERANCE, TOLERANCE_WITH_A_WORD = 0.001, 0.05
"""The cells are rounded, and so are their totals."""


class TableBody(Cells):
    """The cells of a table's rows, without a last one of totals or means."""

    has_totals: bool | None = None
    """The first pass over the table finds this out."""

    parts: Sequence["TableBody"] = ()
    """Those of several files, which have left out their totals already."""

    progress: Callable[[Iterator[Batch], str], Iterator[Batch]] | None = None
    """Passes on the batches of a pass that has a title, and may show how far that has come."""

    def batches(self, columns: Sequence[int], title: str | None = None) -> Iterator[Batch]:
        found = self._without_totals(columns)
        return self.progress(found, title) if self.progress and title else found

    def _without_totals(self, columns: Sequence[int]) -> Iterator[Batch]:
        # The word may stand in any column, and a text file's are all parsed anyway.
        read = range(len(self.reader.names)) if self.reader.delimiter else columns
        last, rows = None, 0
        for batch in self.reader.batches(read):
            if count := len(batch[columns[0]]):
                if last is not None:
                    yield {j: last[j] for j in columns}
                last = batch
                rows = rows + count
        if last is None:
            return
        if self.has_totals is None:
            self.has_totals = rows > 2 and self._sums_up(last, rows)
        if count := len(last[columns[0]]) - self.has_totals:
            yield {j: last[j][:count] for j in columns}

    def remarks(self) -> list[str]:
        files = [f" of {part.reader.path}" for part in self.parts if part.has_totals]
        return [
            f"Left out the last row{of}, which sums up the others."
            for of in ([""] if self.has_totals else files)
        ]

    def _sums_up(self, batch: Batch, rows: int) -> bool:
        """A word such as Total may be a name, so the numbers must agree in half of the columns."""
        word = next(filter(None, map(_closing_word, batch.values())), None)
        tails = ((j, plain(cells[-TAIL_ROWS:])) for j, cells in batch.items())
        numeric = dict(
            itertools.islice(
                ((j, cells) for j, cells in tails if self._ends_in_numbers(cells)), MAX_CHECKED_COLUMNS
            )
        )
        if not numeric:
            return False
        # What this parser learns from the last rows must not change how the earlier ones are read.
        parser = Cells(self.reader, self.decimal, self.missing, self.no_data)
        try:
            tail = parser.numbers(numeric, 0, float)
            last = tail[:, -1]
            if not word and not _is_half(np.abs(last) > _largest(tail[:, :-1])):
                return False
            sums, counts, terms, largest = _add_up(parser, list(numeric), rows - 1)
        except ValueError:  # The pass that needs such a cell reports it.
            return False
        stands_out = np.abs(last) > largest
        if not word:
            return _is_half(stands_out & (terms >= MIN_TERMS) & np.isclose(last, sums, TOLERANCE, 0))
        means = sums / np.maximum(counts, 1)
        # In a constant column, any row has the mean.
        varies = ~(np.isclose(last, means, 1e-9, 0) & np.isclose(np.abs(last), largest, 1e-9, 0))
        agrees = np.isclose(last, sums, TOLERANCE_WITH_A_WORD, 0)
        agrees |= np.isclose(last, means, TOLERANCE_WITH_A_WORD, 0)
        if varies.any() and _is_half(agrees[varies]):
            return True
        if _is_half(stands_out):
            raise ValueError(
                f"{self.reader.place(rows - 1)} has {word!r} and the largest numbers, but not the sums of "
                "the rows above. If it holds totals, delete it. If it is a row like the others, move it up."
            )
        return False

    def _ends_in_numbers(self, cells: Any) -> bool:
        if not is_text(cells):
            return is_number(cells) and cells[-1].is_valid
        is_numeral = pc.match_substring_regex(self.trimmed(cells), NUMBER)
        return bool(is_numeral[-1].as_py() and pc.all(is_numeral).as_py())


def _closing_word(cells: Any) -> str | None:
    """A word for a total in the last cell, unless the cells above have it too."""
    last = plain(cells[-1:])
    if is_text(last) and TOTAL.fullmatch(word := last[0].as_py() or ""):
        return word if pc.index(plain(cells), word).as_py() == len(cells) - 1 else None
    return None


def _add_up(parser: Cells, columns: list[int], rows: int) -> Float[np.ndarray, "4 columns"]:
    """Each column's sum, its count of numbers with and without zeros, and its largest size, in `rows`."""
    sums, counts, terms, largest = found = np.zeros((4, len(columns)))
    start = 0
    for batch in parser.reader.batches(columns):
        x = parser.numbers(batch, start, float)[:, : max(0, rows - start)]
        start += len(batch[columns[0]])
        sums += x.sum(axis=1, where=np.isfinite(x))
        counts += np.isfinite(x).sum(axis=1)
        terms += (np.abs(x) > 0).sum(axis=1)
        np.maximum(largest, _largest(x), out=largest)
    return found


def _largest(x: Float[np.ndarray, "columns rows"]) -> Float[np.ndarray, " columns"]:
    return np.fmax.reduce(np.abs(x), axis=1, initial=0)


def _is_half(found: Bool[np.ndarray, " columns"]) -> bool:
    return bool(found.mean() >= 0.5)
