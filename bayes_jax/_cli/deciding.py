"""Runs a saved model over a table's rows, for `score` and `report`."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from bayes_jax._cli.options import error_bar_columns, find_columns, listed, open_cells, place_error_bars
from bayes_jax._cli.rule_options import read_priors, read_rule
from bayes_jax._files.model_files import load, load_rule
from bayes_jax._inputs.names import Names, first_few, pick
from bayes_jax._kernels import in_float64
from bayes_jax._models.model import Model
from bayes_jax._models.operations import with_priors
from bayes_jax._noise.additive import gaussian_noise
from bayes_jax._rules.base import Rule
from bayes_jax._scoring.centering import needs_wide_rows
from bayes_jax._scoring.stream import stream
from bayes_jax._tables.cells import UNKNOWN_CODE, code_table, unpadded
from bayes_jax._tables.columns import data_columns, read_error_bars
from bayes_jax._tables.readers import Batch

CHUNK_CELLS = 2**22
MIN_CHUNK_ROWS = 512
"""Short tables are padded to this, so that they share their compiled programs."""
MAX_COUNTED_CLASSES = 256
"""Scores that are not written take no room, so more classes than this do not shorten a chunk."""
BINARY_CODES = {"0": 0, "1": 1, "false": 0, "true": 1}


@contextlib.contextmanager
def model_and_rule(arguments: Namespace) -> Iterator[tuple[Model, Rule]]:
    """Loads the model and the rule, and keeps x64 on for as long as a float64 model needs it."""
    with in_float64():
        model = load(arguments.model)
        saved = load_rule(arguments.model)
    with in_float64() if model.dtype == np.float64 else jax.enable_x64(False):
        priors = read_priors(arguments.priors, model.labels)
        yield (
            model if priors is None else with_priors(model, priors),
            read_rule(arguments, model.labels, saved),
        )


class Chunk(NamedTuple):
    x: Float[np.ndarray, "rows features"]
    """Categories are codes."""
    bars: Float[np.ndarray, "rows features"] | None
    has_gaps: bool
    others: dict[int, Any]
    given: list[Any]
    """Each feature's cells as the table has them, if `--reasons` needs them."""


class Decider:
    """Matches the table's columns to the model's. `others` names columns to be passed along."""

    def __init__(self, arguments: Namespace, model: Model, others: Sequence[str]) -> None:
        self.cells = open_cells(arguments, listed([*others, *arguments.drop]), model.feature_names)
        self.model = model
        self.reader = self.cells.reader
        self.seed = arguments.seed
        self.others = list(dict.fromkeys(map(self.reader.find, listed(others, self.reader.names))))
        bars = error_bar_columns(arguments, self.reader)
        self.features = self._match(
            {*self.others, *bars.values(), *find_columns(self.reader, arguments.drop)}
        )
        self.keeps_given = bool(getattr(arguments, "reasons", None))
        names = model.feature_names or [self.reader.names[j] for j in self.features]
        self.bars = place_error_bars(
            bars, {k: names[k] for k, size in enumerate(model.num_categories) if not size}
        )
        self.tables = {k: BINARY_CODES for k, size in enumerate(model.num_categories) if size == 2}
        self.tables |= {
            k: _category_codes(values)
            for k, values in enumerate(model.categories or ())
            if values not in (None, (False, True))
        }
        self.dtype = np.dtype(np.float64) if needs_wide_rows(model) else model.dtype
        self.cells.sizes = functools.cache(functools.partial(_usual_sizes, model, self.features))
        # Where a row has an ID or the like too, a line of empty cells is a spreadsheet's spacing.
        self.reader.keeps_blank_rows = {*self.features, *bars.values()}.issuperset(
            j for j, name in enumerate(self.reader.names) if name or not j
        )
        self.unseen: collections.Counter[str] = collections.Counter()
        self.rows_with_gaps = 0
        self.rows_without_values = 0

    def _match(self, reserved: set[int]) -> list[int]:
        """Finds the column of each feature: by name, or else by position among those not `reserved`."""
        reader = self.reader
        names = self.model.feature_names
        count = self.model.num_features
        if names is not None and reader.has_header:
            return list(map(reader.find, names))
        columns = [j for j in data_columns(reader) if j not in reserved]
        if len(columns) != count:
            remedy = (
                "Name the others, such as a label, in --drop or in score's --keep."
                if len(columns) > count
                else "Add the others, or pass --delimiter if they were misread."
            )
            raise ValueError(
                f"{'The model' if names is None else reader.path} has no column names, so columns are "
                f"matched by position. The model has {count} features, and the table {len(columns)} "
                f"that no option names: {first_few([reader.names[j] for j in columns])[1:-1]}. {remedy}"
            )
        return columns

    def _features(self, batch: Batch, start: int) -> Float[np.ndarray, "features rows"]:
        measured = {j: batch[j] for k, j in enumerate(self.features) if k not in self.tables}
        if not self.tables:
            return self.cells.numbers(measured, start, self.dtype)
        numbers = iter(self.cells.numbers(measured, start, self.dtype) if measured else ())
        columns = []
        for k, j in enumerate(self.features):
            if k in self.tables:
                codes = self.cells.codes(batch[j], self.tables[k])
                self.unseen[self.reader.names[j]] += int((codes == UNKNOWN_CODE).sum())
                columns.append(np.where(codes < 0, np.nan, codes))
            else:
                columns.append(next(numbers))
        return np.array(columns, self.dtype)

    def noise(self, bars: Float[np.ndarray, "rows features"] | None) -> list[Any] | None:
        if bars is None:
            return None
        return [
            gaussian_noise(bars[:, pick(columns, density.measured_columns)])
            if set(columns) & set(self.bars)
            else None
            for columns, density in self.model.parts
        ]

    def chunks(self, size: int) -> Iterator[Chunk]:
        start = 0
        has_gaps = False
        for whole in self.cells.batches([*self.features, *self.bars.values(), *self.others]):
            for offset in range(0, len(whole[self.features[0]]), size):
                batch = {j: cells[offset : offset + size] for j, cells in whole.items()}
                columns = self._features(batch, start)
                gaps = np.isnan(columns)
                incomplete = int(gaps.any(axis=0).sum())
                self.rows_with_gaps += incomplete
                self.rows_without_values += int(gaps.all(axis=0).sum()) if incomplete else 0
                # Scoring with gaps is slower and compiles separately, so it starts only at the first gap.
                has_gaps = has_gaps or incomplete > 0
                bars = read_error_bars(self.cells, self.bars, batch, start, columns.T) if self.bars else None
                given = [batch[j] for j in self.features] if self.keeps_given else []
                yield Chunk(columns.T, bars, has_gaps, {j: batch[j] for j in self.others}, given)
                start += columns.shape[1]

    def results(
        self, rule: Rule, *, posterior: bool = False, top: int | None = None
    ) -> Iterator[tuple[Any, Chunk]]:
        """Yields each chunk's results, with the chunk."""
        width = self.model.num_classes if posterior else min(self.model.num_classes, MAX_COUNTED_CLASSES)
        size = max(1, CHUNK_CELLS // (self.model.num_features + width + 2 * (top or 0)))
        chunks = self.chunks(size)
        first, size = _first_batch(chunks, size)
        model = without_categories(self.model)
        waiting = collections.deque[Chunk]()

        def source(group: Iterator[Chunk]) -> Iterator[dict[str, Any]]:
            for chunk in group:
                waiting.append(chunk)
                yield {"x": chunk.x, "noise": self.noise(chunk.bars)}

        for has_gaps, group in itertools.groupby(
            itertools.chain(first, chunks), lambda chunk: chunk.has_gaps
        ):
            key = jax.random.fold_in(jax.random.key(self.seed), has_gaps)
            for result in stream(
                model,
                source(group),
                rule,
                chunk_rows=size,
                missing=has_gaps,
                key=key,
                posterior=posterior,
                top=top,
            ):
                yield result, waiting.popleft()

    def remarks(self) -> list[str]:
        return remarks_on_gaps(self.gaps()) + self.cells.remarks()

    def gaps(self) -> dict[str, int]:
        """How many rows had each kind of gap."""
        counts = {
            "missing features": self.rows_with_gaps,
            "every feature missing, which the priors decided": self.rows_without_values,
            "no value at all, which were left out": self.reader.blank_rows,
        }
        for name, count in self.unseen.items():
            counts[f"a category of {name!r} unseen in fitting, and taken as missing"] = count
        return counts


def remarks_on_gaps(counts: dict[str, int]) -> list[str]:
    return [f"Rows with {what}: {count:,}." for what, count in counts.items() if count]


def _category_codes(categories: Names) -> dict[str, int]:
    """A code that has lost its leading zeros is still known, unless it could be one of several."""
    codes = code_table(categories)
    counts = collections.Counter(map(unpadded, codes))
    return codes | {unpadded(key): code for key, code in codes.items() if counts[unpadded(key)] == 1}


def _first_batch(chunks: Iterator[Chunk], size: int) -> tuple[list[Chunk], int]:
    """The chunks that fill a batch of `size` rows, and a size that does not pad a short table by much."""
    first = []
    rows = 0
    while rows < size and (chunk := next(chunks, None)):
        first.append(chunk)
        rows += len(chunk.x)
    # They are all scored alike, so that a table with early gaps compiles once.
    first = [chunk._replace(has_gaps=first[-1].has_gaps) for chunk in first]
    return first, min(size, max(MIN_CHUNK_ROWS, 1 << (rows - 1).bit_length()))


def _usual_sizes(model: Model, features: Sequence[int]) -> dict[int, float]:
    """The root mean square of each measurement, in the class where it is largest, by the table's column."""
    sizes: dict[int, float] = {}
    for columns, density in (part for member in model.members for part in member.parts):
        if (gaussian := density.ellipsoids()) is not None:
            wide = gaussian.widened()
            variances = np.where(wide.used[None], wide.covariance.variances(), 0)
            largest = np.hypot(wide.means, np.sqrt(variances)).max(axis=0)
            sizes |= {features[k]: size for k, size in zip(columns, largest.tolist(), strict=True) if size}
    return sizes


def without_categories(model: Model) -> Model:
    """Drops the names of the model's categories, so that it scores rows that already hold codes."""
    return dataclasses.replace(model, categories=None)
