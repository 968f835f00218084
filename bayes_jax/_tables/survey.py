"""A first pass over a training table: its classes, and what each column holds."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayes_jax._inputs.names import Names
from bayes_jax._inputs.schema import MAX_CATEGORIES, MAX_LEVELS, categories_of
from bayes_jax._tables.cells import Cells, category_key, is_number, is_text, plain
from bayes_jax._tables.identifiers import MIN_ROWS_FOR_AN_ID, MIN_ROWS_PER_VALUE, IdEvidence
from bayes_jax._tables.spellings import NUMBER, header_key
from bayes_jax._tables.totals import TableBody

MAX_CLASSES = 2**16
WORDS_PER_NUMBER = 4
"""A column with fewer words for each number is taken to hold numbers, and its words to be mistakes."""

_MONTH = r"(?i:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-zA-Z]*\.?"
_DIGITS = r"[-+−]?\.?\d[\d.,'’ ]*"
_CURRENCY = r"([A-Z]{0,2}[$¢£¥€₹₩₽₺₪₫₴₦₱฿]|(CHF|EUR|USD|GBP|JPY|Fr\.|kr\.?|Rs\.?) ?)"
_DATE = (
    r"(\d{1,4}[-./] ?\d\d?[-./] ?\d{1,4}|\d\d?:\d\d|"
    rf"(\d\d?\.?[- ])?{_MONTH}[- ](\d\d?,? )?\d{{2,4}})([ ,:T].*|[ap]m)?"
)
_AMOUNT = (
    rf"[-+−(]?{_CURRENCY} ?\(?{_DIGITS}\)?|\({_DIGITS}\)|\d\d?(,\d\d)+,\d{{3}}(\.\d+)?|"
    rf"{_DIGITS}([%‰°]|{_CURRENCY}|\s\D{{1,7}}|[kmcµ]?[gmlsW])[CF]?"
)
DISGUISES = (
    (_DATE, "dates or times", "Convert it to numbers"),
    (_AMOUNT, "numbers with a currency or a unit", "Save it as plain numbers"),
    (r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?", "numbers that are stored as text", "Name it in numeric="),
)
"""Measurements that are written so would turn into categories, each seen once or twice."""


@dataclasses.dataclass
class Column:
    name: str
    is_categorical: bool | None
    """This is None until the cells decide it."""
    evidence: IdEvidence | None = None
    """This is None if an option says how to take the column."""
    is_typed_text: bool = False
    has_leading_zeros: bool = False
    numbers: int = 0
    words: int = 0
    first_word: tuple[str, int] | None = None
    values: set[str] = dataclasses.field(default_factory=set)
    gap_words: set[str] = dataclasses.field(default_factory=set)
    why_left_out: str | None = None
    lacks_values: bool = False
    """Whether any batch went by before the column was known to hold categories."""

    @property
    def categories(self) -> Names:
        """Booleans and whole numbers get their type back, so that the model matches typed tables too."""
        if self.values <= {"false", "true"}:
            return categories_of([value == "true" for value in self.values], self.name)
        is_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) for value in self.values)
        return categories_of(list(map(int, self.values)) if is_whole else self.values, self.name)

    def drop_gaps(self, words: Collection[str]) -> None:
        self.gap_words |= {value for value in self.values if value.lower() in words}
        self.values -= self.gap_words


def survey(
    cells: TableBody,
    label: int,
    features: Sequence[int],
    categorical: Collection[int],
    numeric: Collection[int],
    check_size: Callable[[int, list[int]], None],
) -> tuple[Column, dict[int, Column]]:
    """Finds the classes and the kind of each feature. One that is left out has `is_categorical` None.

    `check_size` gets the number of classes and the columns of numbers so far, so that it can refuse early.
    """
    reader = cells.reader
    classes = Column(reader.names[label], True)
    columns = {j: Column(reader.names[j], j in categorical) for j in features}
    for j in columns.keys() - {*categorical, *numeric}:
        name = reader.names[j]
        columns[j] = Column(name, name in reader.categorical or None, IdEvidence(name))
    start = 0
    for batch in cells.batches([label, *features], "reading"):
        classes.values.update(cells.distinct(batch[label])[1])
        classes.drop_gaps(cells.never_a_value)
        _check_classes(classes, None)
        for j, column in columns.items():
            if not column.why_left_out:
                _survey_batch(cells, j, column, plain(batch[j]), start)
        check_size(
            len(classes.values), [j for j, column in columns.items() if column.numbers and not column.values]
        )
        start += len(batch[label])
    if not classes.values:
        raise ValueError(f"{reader.path} has no row with a value in {classes.name!r}.")
    _check_classes(classes, start)
    classes.words = start
    for j, column in columns.items():
        if column.is_categorical is None and not column.why_left_out:
            _guess_kind(cells, j, column)
    late = [j for j, column in columns.items() if column.is_categorical and column.lacks_values]
    for batch in cells.batches(late) if late else ():
        for j in late:
            if not columns[j].why_left_out:
                _add_values(cells, j, columns[j], batch[j])
    for column in columns.values():
        _settle(cells, column)
    for j, column in {label: classes, **columns}.items():
        if j not in categorical and column.name not in reader.categorical:
            _check_letter_case(column)
    return classes, columns


def _check_classes(classes: Column, rows: int | None) -> None:
    count = len(classes.values)
    if count > MAX_CLASSES or (rows is not None and rows >= MIN_ROWS_FOR_AN_ID and 2 * count > rows):
        raise ValueError(
            f"The label {classes.name!r} has {count:,} or more values, like an ID or a measurement. "
            f"There may be {MAX_CLASSES:,} classes at most, with two rows each on average. "
            "Is it the right column?"
        )


def _survey_batch(cells: Cells, j: int, column: Column, values: Any, start: int) -> None:
    if values.type == pa.bool_() and column.is_categorical is False:
        values = values.cast(pa.int8())
    if is_number(values) or values.type == pa.null():
        _add_numbers(column, values)
    elif is_text(values):
        column.is_typed_text = cells.reader.delimiter is None
        _survey_text(cells, column, values, start)
        if column.is_categorical is False and column.first_word:
            raise ValueError(cells.stray_word(j, *column.first_word))
    elif values.type == pa.bool_() or column.is_categorical:
        column.words += len(values) - values.null_count
    else:
        raise ValueError(
            f"Column {column.name!r} of {cells.reader.path} holds {values.type}. "
            f"Pass drop=[{column.name!r}], or convert it to numbers."
        )
    if column.is_categorical or (column.is_categorical is None and (column.is_typed_text or column.words)):
        _add_values(cells, j, column, values)
    else:
        column.lacks_values = True


def _add_numbers(column: Column, numbers: Any) -> None:
    is_decimal = pa.types.is_decimal(numbers.type) or numbers.type == pa.null()
    values = (numbers.cast(pa.float64()) if is_decimal else numbers).to_numpy(False)
    if values.dtype.kind == "f" and (gaps := np.isnan(values)).any():
        values = values[~gaps]
    column.numbers += len(values)
    if column.evidence:
        column.evidence.add(values)


def _survey_text(cells: Cells, column: Column, values: Any, start: int) -> None:
    if not column.words and cells.decimal != "," and (numbers := cells.plain_numbers(values)) is not None:
        _add_numbers(column, numbers)
    else:
        text = cells.trimmed(values)
        words = pc.invert(pc.match_substring_regex(text, NUMBER))
        if count := pc.sum(words).as_py():
            row = pc.index(words, True).as_py()
            column.words += count
            column.first_word = column.first_word or (values[row].as_py(), start + row)
        column.numbers += len(words) - words.null_count - (count or 0)
        if column.evidence and column.evidence.are_whole:
            numerals = text.filter(pc.invert(words))
            # A numeral with a sign or a mark is an amount, as a fraction is.
            digits = pc.if_else(pc.ascii_is_decimal(numerals), numerals, "0.5")
            column.evidence.add(digits.cast(pa.float64()).to_numpy())
    if column.evidence and column.evidence.are_whole and not column.has_leading_zeros:
        column.has_leading_zeros = _has_leading_zeros(values)


def _has_leading_zeros(text: Any) -> bool:
    """A look at each cell's first byte spares most columns the pattern, which takes longer than parsing."""
    offsets = np.frombuffer(text.buffers()[1], np.int32)[text.offset : text.offset + len(text) + 1]
    starts = offsets[:-1][offsets[1:] - offsets[:-1] > 1]
    if not len(starts) or np.frombuffer(text.buffers()[2], np.uint8)[starts].min() > ord("0"):
        return False
    return bool(pc.any(pc.match_substring_regex(text, r"^\s*0\d+\s*$")).as_py())


def _add_values(cells: Cells, j: int, column: Column, values: Any) -> None:
    column.values.update(cells.distinct(values)[1])
    column.drop_gaps({*cells.never_a_value, *map(category_key, cells.no_data)})
    if len(column.values) > MAX_CATEGORIES:
        if column.is_categorical is None:
            _guess_kind(cells, j, column)
        if not _leave_out_if_unique(column):
            raise ValueError(
                f"Column {column.name!r} has more than {MAX_CATEGORIES:,} categories, which is the limit. "
                f"If it is an ID or a date, pass drop=[{column.name!r}]."
            )


def _leave_out_if_unique(column: Column) -> bool:
    if column.evidence and not column.why_left_out:
        column.why_left_out = column.evidence.against_categories(
            len(column.values), column.words + column.numbers
        )
    return bool(column.why_left_out)


def _guess_kind(cells: Cells, j: int, column: Column) -> None:
    """Tells measurements from categories, for a column that neither an option nor the file declares."""
    evidence = column.evidence
    assert evidence is not None
    if column.has_leading_zeros and evidence.are_whole:
        column.is_categorical = True
    elif column.words or column.is_typed_text:
        if not (evidence.has_id_name and _leave_out_if_unique(column)):
            _check_text(cells, j, column)
        column.is_categorical = True
    else:
        column.why_left_out = evidence.against_numbers()
        column.is_categorical = evidence.has_id_name and evidence.are_whole and not column.why_left_out


def _check_text(cells: Cells, j: int, column: Column) -> None:
    """Refuses to take a column of text for categories, if it looks like something else."""
    name = column.name
    rows = column.words + column.numbers
    if column.first_word and column.words < WORDS_PER_NUMBER * column.numbers:
        raise ValueError(
            f"{cells.stray_word(j, *column.first_word)} For categories, pass categorical=[{name!r}]."
        )
    choices = f"or pass drop=[{name!r}], or categorical=[{name!r}]."
    for pattern, kind, remedy in DISGUISES:
        found = sorted(filter(re.compile(pattern).fullmatch, column.values))
        # A few amounts that recur, such as terms of 36 and 60 months, are sound categories.
        if 2 * len(found) > len(column.values) and len(found) > min(MAX_LEVELS, rows / 2):
            raise ValueError(
                f"Column {name!r} of {cells.reader.path} holds {kind}, such as {found[0]!r}. "
                f"{remedy}, {choices}"
            )
    if _leave_out_if_unique(column):
        return
    with_digits = sorted(filter(re.compile(r"\d").search, column.values))
    if len(with_digits) > max(MAX_LEVELS, len(column.values) / 2, rows / MIN_ROWS_PER_VALUE):
        raise ValueError(
            f"Column {name!r} has {len(with_digits):,} values such as {with_digits[0]!r}, which could be "
            f"amounts, IDs or categories. Save it as plain numbers, {choices}"
        )


def _settle(cells: Cells, column: Column) -> None:
    """Only now is it known whether a word such as "none" stands among other words, or marks a gap."""
    others = (value for value in column.values if value.lower() not in cells.missing)
    if all(value in ("true", "false") or re.match(NUMBER, value) for value in others):
        column.drop_gaps(cells.missing)
    if _leave_out_if_unique(column):
        column.values.clear()
    if column.why_left_out or not (column.values if column.is_categorical else column.numbers):
        column.is_categorical = None


def _check_letter_case(column: Column) -> None:
    seen: dict[str, str] = {}
    for value in sorted(column.values):
        if (other := seen.setdefault(header_key(value), value)) != value:
            raise ValueError(
                f"Column {column.name!r} has {other!r} and {value!r}. If they are one value, spell them "
                f"alike. If they are two, pass categorical=[{column.name!r}]."
            )
