"""Places quantile bins, and chooses their number."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.checks import host_value
from bayes_jax._families.binned.density import Bins
from bayes_jax._fitting.copies import copied_weights, find_copies
from bayes_jax._inputs.names import describe_column
from bayes_jax._inputs.rows import SparseRows
from bayes_jax._models.tiny_values import needs_lift, positions
from bayes_jax._sources.training_set import TrainingSet

CANDIDATES = (2, 4, 8, 16, 32, 64, 128, 256)
"""The numbers of bins that `"auto"` tries."""
HELD_OUT_TERMS = 2**23
"""The choice holds out as many rows as give so many terms, which is all of them in most tables."""
MIN_HELD_OUT = 256


class Ranges(NamedTuple):
    """One column's bins, as `Bins` keeps them."""

    origin: float
    lows: Float[np.ndarray, " bins"]
    highs: Float[np.ndarray, " bins"]
    is_lifted: bool


class _Column(NamedTuple):
    origin: float
    values: Float[np.ndarray, " distinct"]
    """The distinct values rise, are measured from the origin, and have the model's dtype."""
    masses: Float[np.ndarray, " distinct"]
    places: Int[np.ndarray, " rows"]
    """Where each row's value is among them, or -1 for a gap or a row of weight 0."""
    is_lifted: bool

    def ranges(self, starts: Int[np.ndarray, " bins"]) -> Ranges:
        lows = self.values[starts]
        highs = self.values[np.append(starts[1:], 0) - 1]
        return Ranges(self.origin, lows, highs, self.is_lifted)


def place_bins(data: TrainingSet, num_bins: int | None, smoothing: Float[AnyArray, ""]) -> list[Ranges]:
    """Each column's bins. Without `num_bins`, it takes the number that best predicts rows left out."""
    weights = np.ones(len(data.x)) if data.weights is None else host_value(data.weights).astype(np.float64)
    if num_bins is not None:
        return [column.ranges(bin_starts(column.masses, num_bins)) for column in _columns(data, weights)]
    trial = _BinTrials(data, weights, float(smoothing))
    found = []
    for column in _columns(data, weights):
        candidates = [bin_starts(column.masses, count) for count in CANDIDATES]
        trial.add(column, candidates)
        found.append([column.ranges(starts) for starts in candidates])
    best = trial.best()
    return [by_candidate[best] for by_candidate in found]


def bin_starts(masses: Float[np.ndarray, " distinct"], count: int) -> Int[np.ndarray, " bins"]:
    """Cuts rising values into `count` bins at most, of about equal weight, and gives each bin's first.

    A spike, which is a value with a bin's share of the weight or more, gets a bin to itself. The other
    values share the bins that are left.
    """
    if len(masses) <= count:
        return np.arange(len(masses))
    # Each spike may cost two bins, since it also parts its neighbors.
    most = (count - 1) // 2
    least = np.partition(masses, -most - 1)[-most - 1]
    heaviest = np.flatnonzero(masses > least)
    heaviest = heaviest[np.argsort(-masses[heaviest], kind="stable")]
    left = masses[masses <= least].sum() + masses[heaviest][::-1].cumsum()[::-1]
    is_spike = np.zeros(len(masses), bool)
    is_spike[heaviest] = np.logical_and.accumulate(masses[heaviest] * (count - np.arange(len(left))) >= left)
    is_start = is_spike | np.append(True, is_spike[:-1])
    others = np.flatnonzero(~is_spike)
    ends = masses[others].cumsum()
    shares = (ends - masses[others] / 2) / ends[-1]
    free = count - is_start.sum() + 1
    # The nudge settles exact ties, which rounding would settle by the weights' scale.
    is_start[others[1:]] |= np.diff(np.minimum(np.floor(shares * free + 1e-9), free - 1)) > 0
    return np.flatnonzero(is_start)


def column_cells(data: TrainingSet, weights: Float[np.ndarray, " rows"]) -> Iterator[tuple[Any, Any]]:
    """Each column in float64, and which of its cells count. Sparse rows are made dense a column at a time."""
    x = data.x.matrix.tocsc() if isinstance(data.x, SparseRows) else host_value(data.x)
    for j in range(x.shape[1]):
        cells = x[:, j] if isinstance(x, np.ndarray) else x[:, [j]].toarray()[:, 0]
        cells = cells.astype(np.float64)
        is_read = weights != 0
        check_column(cells, is_read, data, j)
        yield cells, is_read & ~np.isnan(cells)


def _columns(data: TrainingSet, weights: Float[np.ndarray, " rows"]) -> Iterator[_Column]:
    for cells, is_read in column_cells(data, weights):
        wide, places = np.unique(cells[is_read], return_inverse=True)
        # Of the rising values, only those beside 0 can tell whether any is too small.
        zero = wide.searchsorted(0)
        is_lifted = data.x.dtype.itemsize > 4 and needs_lift(wide[max(zero - 1, 0) : zero + 2], data.dtype)
        origin = _origin(wide, np.bincount(places, weights[is_read]), is_lifted, data.dtype)
        is_lifted &= origin == 0
        values, merged = np.unique(positions(wide, origin, is_lifted, data.dtype), return_inverse=True)
        all_places = np.full(len(cells), -1)
        all_places[is_read] = merged[places]
        masses = np.bincount(merged[places], weights[is_read], 1).astype(float)
        yield _Column(
            origin, values if len(values) else np.zeros(1, data.dtype), masses, all_places, is_lifted
        )


def largest_value(dtype: np.dtype) -> float:
    """Scoring takes a larger one for a bad value."""
    return float(np.finfo(dtype).max) * float(np.finfo(dtype).eps)


def check_column(x: Float[np.ndarray, " rows"], is_read: Any, data: TrainingSet, column: int) -> None:
    """Refuses what would make a bad row in scoring."""
    is_bad = is_read & ~(abs(x) < largest_value(data.dtype)) & ~(np.isnan(x) & data.missing)
    if is_bad.any():
        row = int(is_bad.argmax())
        remedy = "For gaps, pass missing=True." if np.isnan(x[row]) else "Clip it, or make it a gap."
        raise ValueError(
            f"x is {x[row]:g} in row {data.first_row + row}, {describe_column(column, data.feature_names)}, "
            f"which is binned. {remedy}"
        )


def _origin(
    values: Float[np.ndarray, " distinct"], masses: Shaped[AnyArray, "..."], is_lifted: bool, dtype: np.dtype
) -> float:
    """The median, if clearly more of the values stay distinct in `dtype` when measured from there."""
    if len(values) < 2:
        return 0.0
    median = float(dtype.type(values[masses.cumsum().searchsorted(masses.sum() / 2)]))
    plain, centered = (
        1 + np.count_nonzero(np.diff(positions(values, origin, lifts, dtype)))
        for origin, lifts in ((0, is_lifted), (median, False))
    )
    return median if centered > 1.05 * plain else 0.0


class LeaveOneOut:
    """The rows that a choice of bins holds out, each with its own count taken out of the tables.

    It compares Brier scores. Log loss would favor few bins merely because they make a model of dependent
    columns less sure of itself.
    """

    def __init__(
        self, data: TrainingSet, weights: Float[np.ndarray, " rows"], terms: int = HELD_OUT_TERMS
    ) -> None:
        self.classes = host_value(data.classes).astype(np.intp)
        self.weights = weights
        count = len(data.labels)
        rows = np.flatnonzero(weights)
        most = max(MIN_HELD_OUT, terms // (count * max(8, data.x.shape[1])))
        self.rows = rows if len(rows) <= most else np.random.default_rng(0).choice(rows, most, replace=False)
        self.is_true_class = self.classes[self.rows, None] == np.arange(count)
        # A weight counts as so many rows, of which one is left out, unless they are copies.
        firsts = find_copies(data.x, self.classes, weights)
        removed = np.maximum(np.minimum(weights, 1), 0 if firsts is None else copied_weights(firsts, weights))
        self.removed = self.is_true_class * removed[self.rows, None]
        totals = np.bincount(self.classes, weights, count)
        self.log_priors = np.log(np.maximum(totals - self.removed, 1e-300))

    def brier(self, log_likelihood: Float[np.ndarray, "rows classes"]) -> float:
        scores = log_likelihood + self.log_priors
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        errors = ((odds / odds.sum(axis=1, keepdims=True) - self.is_true_class) ** 2).sum(axis=1)
        return float((errors * self.weights[self.rows]).sum())


class _BinTrials(LeaveOneOut):
    """Scores the rows under each of the `CANDIDATES`, a column at a time."""

    def __init__(self, data: TrainingSet, weights: Float[np.ndarray, " rows"], smoothing: float) -> None:
        super().__init__(data, weights)
        self.smoothing = max(smoothing, 1e-6 * weights.max(initial=1e-30))
        self.scores = np.zeros((len(CANDIDATES), *self.removed.shape))

    def add(self, column: _Column, candidates: list[Int[np.ndarray, " _"]]) -> None:
        is_read = column.places >= 0
        count = self.is_true_class.shape[1]
        classes = self.classes[is_read]
        weights = self.weights[is_read]
        places = column.places[is_read]
        held = column.places[self.rows]
        seen = np.flatnonzero(held >= 0)
        removed = self.removed[seen]
        totals = np.bincount(classes, weights, count) - removed
        for scores, starts in zip(self.scores, candidates, strict=True):
            size = len(starts)
            bin_of = np.repeat(np.arange(size), np.diff(starts, append=len(column.values)))
            counts = np.bincount(bin_of[places] * count + classes, weights, size * count).reshape(size, count)
            bins = bin_of[held[seen]]
            # A bin that holds only this row would not exist without it, and the row would fall in a neighbor.
            is_alone = (counts.sum(axis=1)[bins] < 1.5 * removed.sum(axis=1)) & (size > 1)
            neighbors = np.where(bins > 0, bins - 1, size > 1)
            others = np.where(is_alone[:, None], counts[neighbors], np.maximum(counts[bins] - removed, 0))
            scores[seen] += np.log((others + self.smoothing) / (totals + size * self.smoothing))

    def best(self) -> int:
        """The place among the `CANDIDATES`. A tie goes to the fewest bins."""
        return int(np.argmin(list(map(self.brier, self.scores))))


def joined_bins(columns: Sequence[Ranges], dtype: np.dtype) -> Bins:
    origins, lows, highs, are_lifted = zip(*columns, strict=True)
    arrays: Any = np.array(origins, dtype), np.concatenate(lows), np.concatenate(highs)
    return Bins(
        arrays[0], arrays[1], arrays[2], tuple(map(len, lows)), tuple(np.flatnonzero(are_lifted).tolist())
    )
