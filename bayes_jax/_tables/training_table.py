"""A table's labeled rows as the source of a fit."""

import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, final

import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_jax._core.columns import take_columns
from bayes_jax._inputs.names import Names, first_few
from bayes_jax._noise.additive import gaussian_noise
from bayes_jax._sources.source import Source, numbered
from bayes_jax._sources.training_set import Schema, TrainingSet
from bayes_jax._tables.cells import MISSING_CODE, code_table
from bayes_jax._tables.columns import data_columns, group_keys, read_error_bars
from bayes_jax._tables.readers import Batch
from bayes_jax._tables.survey import survey
from bayes_jax._tables.totals import TableBody


class LabeledBatch(NamedTuple):
    x: Float[np.ndarray, "rows features"]
    """Categories are codes, and a gap is NaN."""
    bars: Float[np.ndarray, "rows _"]
    """The error bars of all features, or no column."""
    groups: Float[np.ndarray, "rows _"]
    """One column of groups, or none."""
    classes: Int[np.ndarray, " rows"]


@final
class TrainingTable(Source):
    """Surveys the table, and reads it again for each pass. Columns are given by their positions in it."""

    is_slow_to_read = True
    warns = False
    """Whether a fit's pass ends with warnings of what was left out."""

    def __init__(
        self,
        cells: TableBody,
        label: int,
        left_out: Collection[int],
        categorical: Collection[int],
        numeric: Collection[int],
        check_size: Callable[[int, list[int]], None] = lambda *_: None,
    ) -> None:
        """`check_size` is that of `survey`."""
        reader = cells.reader
        if clash := set(categorical) & set(numeric):
            raise ValueError(
                f"Column {reader.names[min(clash)]!r} is given as both categorical= and numeric=."
            )
        offered = {*data_columns(reader), *categorical, *numeric} - {label, *left_out}
        features = [reader.find(reader.names[j]) for j in sorted(offered)]
        self.cells = cells
        self.label = label
        self.classes, self.surveyed = survey(cells, label, features, categorical, numeric, check_size)
        self.columns = {j: column for j, column in self.surveyed.items() if column.is_categorical is not None}
        if not self.columns:
            message = f"{reader.path} has no column of features beside {reader.names[label]!r}."
            raise ValueError(" ".join([message, *self.remarks_on_identifiers()]))
        self.labels = self.classes.categories if len(self.classes.values) > 1 else tuple(self.classes.values)
        self.names: Names = tuple(column.name for column in self.columns.values())
        self.categories = tuple(
            column.categories if column.is_categorical else None for column in self.columns.values()
        )
        self.num_rows = self.classes.words
        """This number counts the rows with no label too."""
        self.ranges: dict[tuple[int, ...], tuple[Callable[[Any], Any], str]] = {}
        """For the places of some features, a test of their values, and the name of what needs it to hold."""
        self.measured: tuple[int, ...] = ()
        self.bars: dict[int, int] = {}
        """The column of error bars, by the place of a feature that is among the `measured`."""
        self.groups: list[int] = []
        self.template: dict[str, Any] = {"feature_names": self.names, "missing": True}
        """The fields that all its training sets share."""
        self.rows, self.gaps, self.unlabeled = (
            np.zeros(len(self.labels), int),
            np.zeros(len(self.names), int),
            0,
        )
        """What the last pass read: the rows of each class, each feature's gaps, and rows with no label."""

    @property
    def schema(self) -> Schema:  # type: ignore[override]
        x = np.zeros((0, len(self.names)))
        return self._training_set(LabeledBatch(x, x, x, np.zeros(0, np.int32))).schema

    def batches(self) -> Iterator[TrainingSet]:
        yield from numbered(map(self._training_set, self.read("fitting")))
        for remark in (*self.remarks_on_identifiers(), *self.remarks_on_rows()) if self.warns else ():
            warnings.warn(remark, stacklevel=1)

    def order_classes(self, labels: Names) -> None:
        if others := code_table(self.labels).keys() - code_table(labels).keys():
            raise ValueError(
                f"The column {self.classes.name!r} has {first_few(sorted(others))}, which labels lacks."
            )
        self.labels = labels
        self.rows = np.zeros(len(labels), int)

    def _training_set(self, batch: LabeledBatch) -> TrainingSet:
        categories = self.categories if any(self.categories) else None
        data = TrainingSet(batch.x, batch.classes, None, self.labels, None, batch.classes.shape, categories)
        noise = gaussian_noise(batch.bars[:, self.measured]) if self.bars else None
        return data._replace(noise=noise)._replace(**self.template)

    def read(self, title: str) -> Iterator[LabeledBatch]:
        """Refuses values that the fit cannot take, and names their lines."""
        start = 0
        class_of = code_table(self.labels)
        code_tables = [values and code_table(values) for values in self.categories]
        self.rows[:] = self.gaps[:] = self.unlabeled = 0
        for batch in self.cells.batches(
            [self.label, *self.columns, *self.bars.values(), *self.groups], title
        ):
            classes = self.cells.codes(batch[self.label], class_of, labels=True)
            x = self._values(batch, start, code_tables)
            is_labeled = classes >= 0
            bars = read_error_bars(self.cells, self.bars, batch, start, x) if self.bars else x[:, :0]
            self._check(x, bars, is_labeled, start)
            groups = np.hstack([x[:, :0], *(group_keys(self.cells, batch[j]) for j in self.groups)])
            start += len(x)
            found = LabeledBatch(x, bars, groups, classes)
            found = found if is_labeled.all() else LabeledBatch(*(part[is_labeled] for part in found))
            self.unlabeled += len(x) - len(found.x)
            self.rows += np.bincount(found.classes, minlength=len(self.labels))
            self.gaps += np.isnan(found.x).sum(axis=0)
            yield found

    def _values(self, batch: Batch, start: int, code_tables: list[Any]) -> Float[np.ndarray, "rows features"]:
        numeric = {j: batch[j] for j, table in zip(self.columns, code_tables, strict=True) if not table}
        numbers = self.cells.numbers(numeric, start, float) if numeric else ()
        if len(numeric) == len(self.columns):
            return np.transpose(numbers)
        columns = []
        in_turn = iter(numbers)
        for j, table in zip(self.columns, code_tables, strict=True):
            codes = self.cells.codes(batch[j], table) if table else None
            columns.append(next(in_turn) if codes is None else np.where(codes == MISSING_CODE, np.nan, codes))
        return np.transpose(columns)

    def _check(
        self,
        x: Float[np.ndarray, "rows features"],
        bars: Float[np.ndarray, "rows _"],
        is_labeled: Bool[np.ndarray, " rows"],
        start: int,
    ) -> None:
        def cell(row: int, feature: int) -> str:
            return f"{self.cells.reader.place(start + int(row))}: column {self.names[feature]!r}"

        for_all: Any = tuple(range(x.shape[1])), (np.isfinite, "a fit")
        for places, (test, taker) in (*self.ranges.items(), for_all):
            values = take_columns(x, places)
            is_good = test(values) | np.isnan(values)
            for row, k in () if is_good.all() else np.argwhere(~is_good & is_labeled[:, None]):
                raise ValueError(
                    f"{cell(row, places[k])} has {values[row, k]:g}, which {taker} cannot take. "
                    "For a gap, pass no_data=."
                )
        for row, k in (
            np.argwhere(~np.isfinite(bars) & ~np.isnan(x) & is_labeled[:, None]) if self.bars else ()
        ):
            raise ValueError(f"{cell(row, k)} lacks a usable error bar.")

    def remarks_on_identifiers(self) -> list[str]:
        names = [column.name for column in self.surveyed.values() if column.why_left_out]
        remark = f"Left out {first_few(names)[1:-1]}, which would only tell the rows apart."
        return [f"{remark} numeric= or categorical= takes a column in."] if names else []

    def remarks_on_rows(self) -> list[str]:
        """What the last pass left out."""
        return [f"Left out {self.unlabeled:,} rows with no label."] * bool(
            self.unlabeled
        ) + self.cells.remarks()
