"""Reads the labeled rows of a surveyed table, a batch at a time, and refuses values that no fit can take."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_jax._cli.options import (
    error_bar_columns,
    group_keys,
    place_error_bars,
    progress_bar,
    read_error_bars,
)
from bayes_jax._cli.survey import Column
from bayes_jax._cli.tables.cells import MISSING_CODE, code_table
from bayes_jax._cli.totals import TableBody
from bayes_jax._inputs.names import Names

BLOCK_ORDER = "gaussian", "categorical", "binned", "counts", "multinomial", "bernoulli"
"""A model's blocks come in this order. The first has the error bars."""


class LabeledRows(NamedTuple):
    blocks: dict[str, Float[np.ndarray, "rows _"]]
    """Each family's columns. Categories are codes, and a gap is NaN."""
    bars: Float[np.ndarray, "rows measurements"] | None
    groups: Float[np.ndarray, "rows _"]
    """It has one column, or none."""
    classes: Int[np.ndarray, " rows"]


def columns_by_family(families: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """The places of each family's features among all."""
    return {
        family: tuple(k for k, own in enumerate(families) if own == family)
        for family in BLOCK_ORDER
        if family in families
    }


class TrainingTable:
    """`label` and the keys of `columns` are positions in the table. `families` has one for each column."""

    def __init__(
        self,
        arguments: Namespace,
        cells: TableBody,
        label: int,
        labels: Names,
        columns: dict[int, Column],
        families: Sequence[str],
    ) -> None:
        self.cells, self.label, self.labels = cells, label, labels
        self.columns = list(columns)
        self.names: Names = tuple(own.name for own in columns.values())
        self.blocks = columns_by_family(families)
        categories = {j: own.categories for j, own in columns.items() if own.is_categorical}
        self.categories = tuple(categories.values())
        self.tables = {j: code_table(own) for j, own in categories.items()}
        measured = [self.names[k] for k in self.blocks.get("gaussian", ())]
        self.bars = place_error_bars(error_bar_columns(arguments, cells.reader), dict(enumerate(measured)))
        """The column of error bars, by a measurement's place in its block."""
        self.groups = [] if arguments.groups is None else [cells.reader.find(arguments.groups)]
        self.rows, self.gaps, self.unlabeled = np.zeros(len(labels), int), np.zeros(len(columns), int), 0
        """What has been read so far: the rows of each class, each feature's gaps, and rows with no label."""

    def batches(self, title: str) -> Iterator[LabeledRows]:
        start, class_of = 0, code_table(self.labels)
        with progress_bar(self.cells.reader, title) as bar:
            for batch in self.cells.batches([self.label, *self.columns, *self.bars.values(), *self.groups]):
                classes = self.cells.codes(batch[self.label], class_of, labels=True)
                labeled = classes >= 0
                self.unlabeled += int((~labeled).sum())
                self.rows += np.bincount(classes[labeled], minlength=len(self.labels))
                blocks, bars = {}, None
                for family, places in self.blocks.items():
                    x = self._values(family, batch, start, labeled)
                    if family == "gaussian" and self.bars:
                        bars = self._error_bars(x, batch, start, labeled)[labeled]
                    blocks[family] = x[labeled]
                    self.gaps[list(places)] += np.isnan(blocks[family]).sum(axis=0)
                groups = np.hstack(
                    [np.zeros((len(classes), 0)), *(group_keys(self.cells, batch[j]) for j in self.groups)]
                )
                yield LabeledRows(blocks, bars, groups[labeled], classes[labeled])
                start += len(classes)
                bar.update(len(classes))

    def _values(
        self, family: str, batch: dict[int, Any], start: int, labeled: Bool[np.ndarray, " rows"]
    ) -> Float[np.ndarray, "rows columns"]:
        places = self.blocks[family]
        if family == "categorical":
            codes = np.stack([self.cells.codes(batch[j], own) for j, own in self.tables.items()], axis=1)
            return np.where(codes == MISSING_CODE, np.nan, codes)
        x = self.cells.numbers({self.columns[k]: batch[self.columns[k]] for k in places}, start, float).T
        is_bad = np.isinf(x) | (x < 0) if family in ("counts", "multinomial") else np.isinf(x)
        if family == "bernoulli":
            is_bad = (x != 0) & (x != 1) & ~np.isnan(x)
        for row, k in np.argwhere(is_bad & labeled[:, None]):
            taker = "a fit" if family == "gaussian" else f"--{family}"
            raise ValueError(
                f"{self._cell(start + row, places[k])} has {x[row, k]:g}, which {taker} cannot take. "
                "For a gap, pass --no-data."
            )
        return x

    def _error_bars(
        self,
        x: Float[np.ndarray, "rows columns"],
        batch: dict[int, Any],
        start: int,
        labeled: Bool[np.ndarray, " rows"],
    ) -> Float[np.ndarray, "rows columns"]:
        bars = read_error_bars(self.cells, self.bars, batch, start, x)
        for row, k in np.argwhere(~np.isfinite(bars) & ~np.isnan(x) & labeled[:, None]):
            raise ValueError(
                f"{self._cell(start + row, self.blocks['gaussian'][k])} lacks a usable error bar."
            )
        return bars

    def _cell(self, row: Any, feature: int) -> str:
        return f"{self.cells.reader.place(int(row))}: column {self.names[feature]!r}"

    def whole_rows(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Yields rows and any error bars, with their features in the table's order, groups and classes."""
        for blocks, own_bars, groups, classes in self.batches("sampling"):
            x = np.empty((len(classes), len(self.names)))
            for family, places in self.blocks.items():
                x[:, places] = blocks[family]
            bars = np.zeros((len(x), len(self.names) * bool(self.bars)))
            if own_bars is not None:
                bars[:, self.blocks["gaussian"]] = own_bars
            yield x, bars, groups, classes
