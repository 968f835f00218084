"""What a table's cells mean: numbers as people write them, categories, and the spellings of "missing"."""

import contextlib
import re
import unicodedata
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int

from bayes_jax._tables.readers import Reader
from bayes_jax._tables.spellings import GROUP_MARKS, MISSING, NEVER_A_VALUE, NUMBER, NUMBER_WITH

MISSING_CODE = -1
UNKNOWN_CODE = -2
"""The code of a value that is not among the known categories."""
LIKELY_SIZE, POSSIBLE_SIZE = 5, 100
"""How many times the usual size of its column in the model a value is likely to be, and can be, at most."""


def category_key(value: Any) -> str:
    """Gives a value one spelling, whether it came typed or as text. The text 1.000 may be a thousand."""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if isinstance(value, Decimal) or re.fullmatch(r"-?\d{1,38}(\.\d{4,}|(\.\d+)?[eE][-+]\d\d)", text):
        fraction = text.rstrip("0") if isinstance(value, Decimal) and "E" not in text else text
        return str(int(Decimal(text))) if Decimal(text) == int(Decimal(text)) else fraction
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def plain(cells: Any) -> Any:
    """Unwraps dictionaries and extension types, and turns bytes into text. Sixteen of them are a UUID."""
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    cells = cells.storage if isinstance(cells, pa.ExtensionArray) else cells
    if cells.type == pa.binary(16):
        return pa.array([value and str(uuid.UUID(bytes=value)) for value in cells.to_pylist()], pa.string())
    if re.match(r"\w*binary", str(cells.type)):
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.string())
        return pa.array([value and category_key(value) for value in cells.to_pylist()], pa.string())
    if pa.types.is_decimal(cells.type) and cells.type.bit_width < 128:
        return cells.cast(pa.decimal128(38, cells.type.scale))  # Arrow cannot hash the narrow ones.
    return cells.cast(pa.string()) if cells.type in (pa.large_string(), pa.string_view()) else cells


def is_text(cells: Any) -> bool:
    return bool(cells.type == pa.string())


def is_number(cells: Any) -> bool:
    return any(test(cells.type) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal))


class Cells:
    """Reads one file's cells. It learns the decimal mark from the first numbers that show it."""

    def __init__(
        self, reader: Reader, decimal: str | None, missing: Collection[str] | None, no_data: Collection[float]
    ) -> None:
        self.reader = reader
        self.decimal = decimal
        self.usual_decimal = "," if reader.delimiter == ";" else "."
        self.no_data = list(no_data)
        self.missing = MISSING if missing is None else ("", *(word.strip().lower() for word in missing))
        self.never_a_value = NEVER_A_VALUE if missing is None else self.missing
        self.sizes: Callable[[], dict[int, float]] = dict
        """Gives the usual size of each column's values, if a model knows it. Few files need that."""
        self._doubts: dict[int, tuple[str, int, float]] = {}
        """A column's smallest cell such as 1.234, its row, and its size if that mark is for thousands."""
        self._with_whole_numbers: set[int] = set()

    def trimmed(self, cells: Any) -> Any:
        """Strips the space around each cell, and makes the missing ones null."""
        text = pc.utf8_trim_whitespace(cells)
        return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(self.missing)), None, text)

    def plain_numbers(self, cells: Any) -> Any:
        """The quick way to parse text. It gives None unless all numbers are as programs write them."""
        for is_trimmed in (False, True) if self.missing is MISSING else (True,):
            with contextlib.suppress(pa.ArrowException):
                return (self.trimmed(cells) if is_trimmed else cells).cast(pa.float64())
        return None

    def numbers(
        self, columns: Mapping[int, Any], start: int, dtype: Any
    ) -> Float[np.ndarray, "columns rows"]:
        """Parses numbers, with NaN for a missing cell. `start` is the batch's first row in the file."""
        columns = {j: plain(cells) for j, cells in columns.items()}
        if self.decimal is None:
            self._find_decimal({j: cells for j, cells in columns.items() if is_text(cells)}, start)
        values = np.empty((len(columns), len(next(iter(columns.values())))), dtype)
        for row, (j, cells) in zip(values, columns.items(), strict=True):
            if is_text(cells):
                cells = self._parse(j, cells, start)
            elif not (is_number(cells) or cells.type in (pa.bool_(), pa.null())):
                raise ValueError(
                    f"Column {self.reader.names[j]!r} of {self.reader.path} holds {cells.type}, not numbers."
                )
            cells = cells if pa.types.is_floating(cells.type) else cells.cast(pa.float64(), safe=False)
            parsed = cells.to_numpy(False)
            with np.errstate(over="ignore"):
                row[:] = parsed
                if self.no_data:
                    row[np.isin(parsed, np.array(self.no_data, parsed.dtype))] = np.nan
        return values

    def _find_decimal(self, columns: Mapping[int, Any], start: int) -> None:
        """Sets the decimal mark, if a cell shows it. A cell such as 1,234 could have either."""
        doubts = {}
        for j, cells in columns.items():
            is_unknown = self.reader.delimiter != "," and j not in self._with_whole_numbers
            if is_unknown and pc.any(pc.ascii_is_decimal(pc.utf8_trim(cells, " -−"))).as_py():
                self._with_whole_numbers.add(j)
            if not any(pc.any(pc.match_substring(cells, mark)).as_py() for mark in ".,"):
                continue
            text = pc.utf8_trim_whitespace(cells).fill_null("")
            point, comma = (
                pc.match_substring_regex(text, NUMBER_WITH[mark]).to_numpy(False) for mark in ".,"
            )
            if (point != comma).any():
                # Once a doubtful cell has been read with the usual mark, the other mark is an error.
                self.decimal = self.usual_decimal if self._doubts else ".,"[int(comma.sum() > point.sum())]
                return
            if len(rows := np.flatnonzero(point & pc.match_substring_regex(text, "[.,]").to_numpy(False))):
                sizes = pc.replace_substring_regex(text.take(rows), r"\D", "").cast(pa.float64()).to_numpy()
                row = int(rows[sizes.argmin()])
                doubts[j] = text[row].as_py(), start + row, sizes.min() / self.sizes().get(j, np.nan)
        self._doubts |= doubts
        for j, (word, row, size) in self._doubts.items():
            is_mixed = j in self._with_whole_numbers and not size > POSSIBLE_SIZE
            if self.usual_decimal not in word or size < LIKELY_SIZE or is_mixed:
                remedy = "Pass decimal='.' or decimal=','"
                raise ValueError(
                    f"{self._cell(j, word, row)}, with a mark of decimals or thousands. {remedy}"
                )

    def _parse(self, j: int, cells: Any, start: int) -> Any:
        mark, group = ",." if (self.decimal or self.usual_decimal) == "," else ".,"
        if (mark == "." or self.decimal is None) and (parsed := self.plain_numbers(cells)) is not None:
            return parsed
        text = self.trimmed(cells)
        if (row := pc.index(pc.match_substring_regex(text, NUMBER_WITH[mark]), False).as_py()) >= 0:
            if re.match(NUMBER, word := text[row].as_py()):
                raise ValueError(
                    f"{self._cell(j, word, start + row)}, but the file's decimal mark is taken to be "
                    f"{mark!r}. Mend that cell, or pass decimal=."
                )
            raise ValueError(self.stray_word(j, word, start + row))
        text = pc.replace_substring_regex(text, f"[{group}{GROUP_MARKS}]", "")
        return pc.replace_substring(pc.replace_substring(text, "−", "-"), mark, ".").cast(pa.float64())

    def _cell(self, j: int, word: str, row: int, note: str = "") -> str:
        return f"{self.reader.place(row)}: column {self.reader.names[j]!r} {note}has {word[:60]!r}"

    def stray_word(self, j: int, word: str, row: int) -> str:
        remedy = "Write it as a plain number, or pass missing_values= if it means a gap."
        return f"{self._cell(j, word, row, 'holds numbers, but ')}. {remedy}"

    def distinct(self, cells: Any) -> tuple[Int[np.ndarray, " rows"], list[str]]:
        """Returns each cell's place in a list of keys, and that list. A null's place lies beyond it."""
        if pa.types.is_nested(cells.type):
            raise ValueError(f"{self.reader.path} has a column of {cells.type}, which cannot be categories.")
        encoded = plain(cells).dictionary_encode()
        keys = list(map(category_key, encoded.dictionary.to_pylist()))
        return encoded.indices.fill_null(len(keys)).to_numpy(), keys

    def codes(
        self, cells: Any, code_of: Mapping[str, int], *, labels: bool = False
    ) -> Int[np.ndarray, " rows"]:
        """Looks each cell up in `code_of`. The others get `MISSING_CODE` or `UNKNOWN_CODE`."""
        places, keys = self.distinct(cells)
        gaps = {*(self.never_a_value if labels else self.missing), *map(category_key, self.no_data)}
        keys = [key if key in code_of else unpadded(key) for key in keys]
        codes = [code_of.get(key, MISSING_CODE if key.lower() in gaps else UNKNOWN_CODE) for key in keys]
        return np.array([*codes, MISSING_CODE], np.int32)[places]


def unpadded(key: str) -> str:
    """A code such as 01067 loses its zero in a spreadsheet, or in a column of integers."""
    return (key.lstrip("0") or "0") if key.isdigit() else key


def code_table(values: Iterable[Any]) -> dict[str, int]:
    return {category_key(value): code for code, value in enumerate(values)}
