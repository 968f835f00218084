"""What a table's cells mean: numbers as people write them, categories, and the spellings of "missing"."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int

from bayes_jax._cli.tables.csv_layout import decoded
from bayes_jax._cli.tables.readers import Reader
from bayes_jax._cli.tables.spellings import GROUP_MARKS, INFINITY, MISSING, NEVER_A_VALUE, NUMBER_LIKE

MISSING_CODE = -1
UNKNOWN_CODE = -2
"""The code of a value that is not among the known categories."""


def category_key(value: Any) -> str:
    """Gives a value one spelling, whether it came typed or as text."""
    text = " ".join(
        unicodedata.normalize("NFC", decoded(value) if isinstance(value, bytes) else str(value)).split()
    )
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def is_text(cells: Any) -> bool:
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary())


def is_number(cells: Any) -> bool:
    return (
        pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)
    )


class Cells:
    """Reads one file's cells. It learns the decimal mark from the first numbers that show it."""

    def __init__(
        self,
        reader: Reader,
        decimal: str | None = None,
        missing: Collection[str] | None = None,
        no_data: Collection[float] = (),
    ) -> None:
        self.reader = reader
        self.decimal = decimal
        self.no_data = list(no_data)
        self.missing = MISSING if missing is None else ("", *(word.strip().lower() for word in missing))
        self.gap_words: set[str] = set()
        """Words among categories or labels that were taken to mean missing."""
        self.unlabeled = NEVER_A_VALUE if missing is None else self.missing

    def trimmed(self, cells: Any) -> Any:
        """Strips the space around each cell, and makes the missing ones null."""
        text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
        return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(self.missing)), None, text)

    def words(self, cells: Any) -> Any:
        """Tells which cells are not numbers. The answer is null for a missing cell."""
        return pc.invert(pc.match_substring_regex(self.trimmed(cells), f"{NUMBER_LIKE}|{INFINITY}"))

    def numbers(
        self, columns: Mapping[int, Any], start: int, dtype: Any
    ) -> Float[np.ndarray, "columns rows"]:
        """Parses numbers, with NaN for a missing cell. `start` is the batch's first row in the file."""
        if self.decimal is None:
            self.decimal = self._find_decimal({j: own for j, own in columns.items() if is_text(own)}, start)
        values = np.empty((len(columns), len(next(iter(columns.values())))), dtype)
        for row, (j, cells) in zip(values, columns.items(), strict=True):
            if is_text(cells):
                cells = self._parse(j, cells, start)
            elif not (is_number(cells) or cells.type in (pa.bool_(), pa.null())):
                raise ValueError(
                    f"Column {self.reader.names[j]!r} of {self.reader.path} holds {cells.type}, not numbers."
                )
            own = (
                cells if pa.types.is_floating(cells.type) else cells.cast(pa.float64(), safe=False)
            ).to_numpy(False)
            with np.errstate(over="ignore"):
                row[:] = own
                if self.no_data:
                    row[np.isin(own, np.array(self.no_data, own.dtype))] = np.nan
        return values

    def _find_decimal(self, columns: Mapping[int, Any], start: int) -> str | None:
        """Finds the decimal mark, if any cell has one. A cell such as 1,234 could have either."""
        certain: dict[str, list[Any]] = {}
        ambiguous: dict[str, list[Any]] = {}
        for j, cells in columns.items():
            cells = cells.cast(pa.string())
            for mark in ".,":
                if pc.any(pc.match_substring(cells, mark)).as_py():
                    text = pc.utf8_trim_whitespace(cells)
                    last = pc.match_substring_regex(
                        text, rf"^[-+−]?[\d{GROUP_MARKS}{'.,'.replace(mark, '')}]*[{mark}]\d+([eE].*)?$"
                    )
                    grouped = pc.match_substring_regex(text, rf"^[-+−]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
                    for found, mask in ((certain, pc.and_not(last, grouped)), (ambiguous, grouped)):
                        if pc.any(mask).as_py():
                            found.setdefault(mark, []).append(
                                (j, pc.index(mask, True).as_py(), pc.sum(mask).as_py())
                            )
        if certain:
            return max(certain, key=lambda mark: sum(count for _, _, count in certain[mark]))
        usual = "," if self.reader.delimiter == ";" else "."
        for mark, ((j, row, _), *_) in ambiguous.items():
            if mark != usual:
                raise ValueError(
                    f"{self._cell(j, columns[j], row, start)}, where {mark!r} may mark decimals or "
                    "thousands. Pass --decimal . or --decimal ,"
                )
        return usual if ambiguous else None

    def _parse(self, j: int, cells: Any, start: int) -> Any:
        if self.decimal != "," and self.missing is MISSING:
            try:
                return cells.cast(pa.float64())
            except pa.ArrowException:
                pass
        mark, group = (",", ".") if self.decimal == "," else (".", ",")
        text = self.trimmed(cells)
        groups = f"[{group}{GROUP_MARKS}]"
        digits = rf"(\d+|[1-9]\d{{0,2}}({groups}\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+"
        wrong = pc.invert(pc.match_substring_regex(text, rf"^[-+−]?({digits})([eE][-+]?\d+)?$|{INFINITY}"))
        if pc.any(wrong).as_py():
            row = pc.index(wrong, True).as_py()
            if re.match(NUMBER_LIKE, text[row].as_py()):
                raise ValueError(
                    f"{self._cell(j, cells, row, start)}, but the file's decimal mark is taken to be "
                    f"{mark!r}. Mend that cell, or pass --decimal."
                )
            raise ValueError(self.stray_word(j, cells[row].as_py(), start + row))
        text = pc.replace_substring(pc.replace_substring_regex(text, groups, ""), "−", "-")
        return pc.replace_substring(text, mark, ".").cast(pa.float64())

    def _cell(self, j: int, cells: Any, row: int, start: int) -> str:
        return f"{self.reader.place(start + row)}: column {self.reader.names[j]!r} has {cells[row].as_py()!r}"

    def stray_word(self, j: int, word: str, row: int) -> str:
        return (
            f"{self.reader.place(row)}: column {self.reader.names[j]!r} holds numbers, but has "
            f"{word[:60]!r}. Mend that cell, or pass --missing if it means a gap."
        )

    def distinct(
        self, cells: Any, *, labels: bool = False, known: Collection[str] = ()
    ) -> tuple[Int[np.ndarray, " rows"], list[str | None]]:
        """Returns each cell's place in a list of keys, and that list, which has None for a missing value."""
        if pa.types.is_nested(cells.type):
            raise ValueError(f"{self.reader.path} has a column of {cells.type}, which cannot be categories.")
        encoded = (
            cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
        ).dictionary_encode()
        gaps = {*(self.unlabeled if labels else self.missing), *map(category_key, self.no_data)}
        keys = list(map(category_key, encoded.dictionary.to_pylist()))
        absent = {key for key in keys if key.lower() in gaps and key not in known}
        self.gap_words |= absent - {"", "nan"}
        places = encoded.indices.fill_null(len(keys)).to_numpy()
        return places, [*(None if key in absent else key for key in keys), None]

    def codes(
        self, cells: Any, code_of: Mapping[str, int], *, labels: bool = False
    ) -> Int[np.ndarray, " rows"]:
        """Looks each cell up in `code_of`. The others get `MISSING_CODE` or `UNKNOWN_CODE`."""
        places, keys = self.distinct(cells, labels=labels, known=code_of)
        codes = [MISSING_CODE if key is None else code_of.get(key, UNKNOWN_CODE) for key in keys]
        return np.array(codes, np.int32)[places]


def code_table(values: Iterable[Any]) -> dict[str, int]:
    return {category_key(value): code for code, value in enumerate(values)}
