"""A first pass over a training table: its classes, and what each column holds."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bayes_jax._cli.options import progress_bar
from bayes_jax._cli.tables.cells import Cells, is_number, is_text
from bayes_jax._cli.tables.spellings import header_key
from bayes_jax._inputs.names import Names

MAX_CLASSES = 1_000
MAX_CATEGORIES = 10_000
WORDS_PER_NUMBER = 4
"""A column with fewer words for each number is taken to hold numbers, and its words to be mistakes."""
MIN_ROWS_FOR_AN_ID = 20


@dataclasses.dataclass
class Column:
    name: str
    is_categorical: bool | None
    """This is None until the cells decide it."""
    is_typed_text: bool = False
    numbers: int = 0
    words: int = 0
    first_word: tuple[str, int] | None = None
    values: set[str] = dataclasses.field(default_factory=set)

    @property
    def categories(self) -> Names:
        """Booleans and whole numbers get their type back, so that the model matches typed tables too."""
        if self.values <= {"false", "true"}:
            return (False, True)
        is_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) for value in self.values)
        return tuple(sorted(map(int, self.values))) if is_whole else tuple(sorted(self.values))


def survey(
    cells: Cells, label: int, features: Sequence[int], categorical: Collection[int], numeric: Collection[int]
) -> tuple[Names, dict[int, Column]]:
    """Finds the labels and the kind of each feature. An empty column keeps `is_categorical` at None."""
    reader = cells.reader
    classes = Column(cells.reader.names[label], True)
    columns = {
        j: Column(reader.names[j], True if j in categorical else False if j in numeric else None)
        for j in features
    }
    start = 0
    with progress_bar(reader, "reading") as bar:
        for batch in reader.batches([label, *features]):
            classes.values.update(filter(None, cells.distinct(batch[label], labels=True)[1]))
            start += len(batch[label])
            _check_classes(classes, None)
            for j, column in columns.items():
                _survey_batch(cells, j, column, batch[j], start - len(batch[j]))
            bar.update(len(batch[label]))
    if not classes.values:
        raise ValueError(f"{reader.path} has no row with a value in {classes.name!r}.")
    _check_classes(classes, start)
    for j, column in columns.items():
        if column.is_categorical is None and (column.words or column.is_typed_text):
            _check_stray_word(cells, j, column)
            if len(column.values) == column.words + column.numbers >= MIN_ROWS_FOR_AN_ID:
                raise ValueError(
                    f"Column {column.name!r} differs in every row, like an ID. Pass --drop, or "
                    "--numeric if it is a measurement."
                )
        if not (column.numbers or column.values):
            column.is_categorical = None
        elif column.is_categorical is None:
            column.is_categorical = bool(column.words) or column.is_typed_text
    # A column whose first words came late had its earlier values passed over.
    if late := [
        j
        for j, column in columns.items()
        if column.is_categorical and column.first_word and column.first_word[1] and column.numbers
    ]:
        for batch in reader.batches(late):
            for j in late:
                columns[j].values.update(filter(None, cells.distinct(batch[j])[1]))
    for column in (classes, *columns.values()):
        _warn_of_letter_case(column)
    labels = classes.categories
    return labels if len(classes.values) > 1 else tuple(classes.values), columns


def _check_classes(classes: Column, rows: int | None) -> None:
    count = len(classes.values)
    if count > MAX_CLASSES or (rows is not None and rows >= MIN_ROWS_FOR_AN_ID and 2 * count > rows):
        raise ValueError(
            f"The label {classes.name!r} has {count:,} or more values, like an ID or a measurement. "
            f"There may be {MAX_CLASSES:,} classes at most, with two rows each on average. "
            "Is --label right?"
        )


def _survey_batch(cells: Cells, j: int, column: Column, values: Any, start: int) -> None:
    if is_number(values) or values.type == pa.null():
        column.numbers += pc.sum(pc.invert(pc.is_null(values, nan_is_null=True))).as_py() or 0
    elif is_text(values):
        column.is_typed_text = cells.reader.delimiter is None
        words = cells.words(values)
        count = pc.sum(words).as_py() or 0
        column.numbers += len(words) - words.null_count - count
        if count:
            row = pc.index(words, True).as_py()
            column.words += count
            column.first_word = column.first_word or (values[row].as_py(), start + row)
    elif values.type == pa.bool_() or column.is_categorical:
        column.words += len(values) - values.null_count
    else:
        raise ValueError(
            f"Column {column.name!r} holds {values.type}. Pass --drop {column.name!r}, or convert it."
        )
    if column.is_categorical or (column.is_categorical is None and (column.is_typed_text or column.words)):
        column.values.update(filter(None, cells.distinct(values)[1]))
    if len(column.values) > MAX_CATEGORIES:
        if column.is_categorical is None:
            _check_stray_word(cells, j, column)
        raise ValueError(
            f"Column {column.name!r} has more than {MAX_CATEGORIES:,} categories, which is the limit. "
            f"If it is an ID or a date, pass --drop {column.name!r}."
        )


def _check_stray_word(cells: Cells, j: int, column: Column) -> None:
    if column.first_word and column.words < WORDS_PER_NUMBER * column.numbers:
        raise ValueError(
            f"{cells.stray_word(j, *column.first_word)} For categories, pass --categorical {column.name!r}."
        )


def _warn_of_letter_case(column: Column) -> None:
    seen: dict[str, str] = {}
    for value in sorted(column.values):
        if (other := seen.setdefault(header_key(value), value)) != value:
            warnings.warn(
                f"Column {column.name!r} has {other!r} and {value!r}, which count as two values.",
                stacklevel=1,
            )
            return
