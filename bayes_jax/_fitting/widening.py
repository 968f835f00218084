"""Makes room for new classes in what a model's classes share: the span of the means, categories and bins."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy import special

from bayes_jax._core import segments
from bayes_jax._core.anchors import unpacked
from bayes_jax._core.arrays import cast_floats, widen
from bayes_jax._fitting.binned import joined_bins
from bayes_jax._fitting.bins import Ranges, bin_starts, column_cells, positions
from bayes_jax._fitting.column_moments import ColumnMoments
from bayes_jax._fitting.tallies import largest_codes
from bayes_jax._fitting.training_set import TrainingSet
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.columns import as_coded
from bayes_jax._inputs.names import Categories, describe_column
from bayes_jax._inputs.rows import find_columns
from bayes_jax._inputs.schema import MAX_CATEGORIES, categories_of
from bayes_jax._inputs.tables import any_table
from bayes_jax._models.base import Model
from bayes_jax._models.binned import Binned
from bayes_jax._models.categorical import Categorical
from bayes_jax._models.priors import probability_roots
from bayes_jax._models.reduced_rank import ReducedRankGaussian
from bayes_jax._models.tiny_values import KNEE, needs_lift

SPAN_LEVEL = 1e-3
"""A mean that truly lies in the span widens it this often."""


class Smoothing(NamedTuple):
    """What a fit of all classes would have given an old class for a value that it never had."""

    amount: float
    rows: Float[np.ndarray, " classes"]
    """A guess at each old class's rows, which a model does not keep."""


def with_wider_span(
    family: ReducedRankGaussian, columns: ColumnMoments
) -> tuple[ReducedRankGaussian, Float[np.ndarray, "new_classes rank"]]:
    """Adds a direction for each mean that lies off the span by more than its sampling noise.

    Also gives the coordinates of each mean's nearest point in that span, by Mahalanobis distance.
    """
    wide = jax.tree.map(widen, unpacked(family))
    used, whiten, basis = wide.core.used, wide.core.covariance.whiten, wide.basis
    offsets = (columns.means - wide.core.precise_means()) * used

    def nearest(basis: Float[np.ndarray, "rank d"]) -> Float[np.ndarray, "new_classes rank"]:
        return np.linalg.lstsq(whiten(basis).T, whiten(offsets).T)[0].T

    left = (offsets - nearest(basis) @ basis) * used
    white, added = whiten(left), []
    mean_variances = (1 / columns.seen[:, used]).sum(axis=1) / max(used.sum(), 1)
    for free in range(used.sum() - np.linalg.matrix_rank(whiten(basis)), 0, -1):
        squares = (white**2).sum(axis=1)
        farthest = np.argmax(squares / mean_variances)
        if squares[farthest] <= mean_variances[farthest] * special.chdtri(free, SPAN_LEVEL):
            break
        direction, white_direction = (part[farthest] / squares[farthest] ** 0.5 for part in (left, white))
        along = (white @ white_direction)[:, None]
        left, white = left - along * direction, white - along * white_direction
        added.append(direction)
    basis, coordinates = np.vstack([basis, *added]), np.pad(wide.coordinates, ((0, 0), (0, len(added))))
    return family.with_span(basis, coordinates), nearest(basis)


def categories_with_unseen(model: Model, x: ArrayInput, data: TrainingSet) -> Categories | None:
    """The model's categories, and then those that only `x` has. `data` holds `x` in the old codes."""
    if model.categories is None or (table := any_table(x)) is None:
        return model.categories
    table, found = table.select(find_columns(table, model.feature_names)), list(model.categories)
    is_read = data.with_labels_on_host().weights != 0
    for j, known in enumerate(model.categories):
        if known and (is_unseen := is_read & (data.x[:, j] == len(known))).any():
            places, values, _ = as_coded(table.column(j))
            unseen = {values[place] for place in np.unique(places[is_unseen])}
            in_order = categories_of({*known, *unseen}, table.keys[j])
            if not unseen <= set(in_order):
                raise ValueError(f"The {describe_column(j, model.feature_names)} must hold Booleans.")
            found[j] = known + tuple(value for value in in_order if value in unseen)
    return tuple(found)


def with_more_categories(family: Categorical, data: TrainingSet, smoothing: Smoothing) -> Categorical:
    """It gets the categories of `data`, and in a column of bare codes, all up to the largest there."""
    largest = np.max([largest_codes(piece) for piece in data.dense_pieces()], axis=0)
    names = data.categories or (None,) * len(largest)
    # A code beyond the limit is left for the fit to refuse.
    sizes = tuple(
        len(values) if values else max(size, int(code) + 1) if code < MAX_CATEGORIES else size
        for values, size, code in zip(names, family.sizes, largest, strict=True)
    )
    if sizes == family.sizes:
        return family
    roots = _roots_with_room(family, [np.arange(size) for size in family.sizes], sizes, smoothing)
    return dataclasses.replace(family, roots=roots, sizes=sizes, value_names=family.value_names and names)


def with_more_bins(family: Binned, data: TrainingSet, smoothing: Smoothing) -> Binned:
    """Where the new classes have a bin's share of their rows outside all ranges, they get bins there."""
    bins, data = jax.device_get(family.bins), data.with_labels_on_host()
    weights: Any = data.weights
    lows, highs = (segments.split(ends, bins.sizes) for ends in (bins.lows, bins.highs))
    columns, places = [], []
    for j, (cells, is_read) in enumerate(column_cells(data, weights)):
        x, classes = cells[is_read], data.classes[is_read]
        shares = weights[is_read] / np.bincount(classes, weights[is_read])[classes]
        old = Ranges(bins.origins[j], lows[j], highs[j], j in bins.lifted_columns)  # type: ignore[arg-type]
        ends = abs(np.append(old.lows, old.highs))
        if old.origin == 0 and not ((ends > 0) & (ends < KNEE)).any() and data.x.dtype.itemsize > 4:
            old = old._replace(is_lifted=old.is_lifted or needs_lift(x, ends.dtype))
        column, old_places = _with_more_ranges(
            old, positions(x, old.origin, old.is_lifted, ends.dtype), shares, len(data.labels)
        )
        columns.append(column)
        places.append(old_places)
    wider = cast_floats(joined_bins(columns, family.dtype), family.dtype)
    if wider.sizes == bins.sizes:
        return family.with_bins(wider, family.roots)
    return family.with_bins(wider, _roots_with_room(family, places, wider.sizes, smoothing))


def _with_more_ranges(
    old: Ranges, x: Float[np.ndarray, " rows"], shares: Float[np.ndarray, " rows"], num_classes: int
) -> tuple[Ranges, Int[np.ndarray, " bins"]]:
    """Also gives the old bins' places among all. Each class's `shares` sum to 1."""
    size = len(old.lows)
    is_outside = x < np.append(old.lows, np.inf)[old.highs.searchsorted(x)]
    values, inverse = np.unique(x[is_outside], return_inverse=True)
    masses, gaps = np.bincount(inverse, shares[is_outside]), old.highs.searchsorted(values)
    counts = np.rint(size * np.bincount(gaps, masses))
    lows, highs = [old.lows], [old.highs]
    for gap in np.flatnonzero(counts):
        in_gap = gaps == gap
        starts = bin_starts(masses[in_gap], min(int(counts[gap]), max(size, 2 * num_classes)))
        lows.append(values[in_gap][starts])
        highs.append(values[in_gap][np.append(starts[1:], 0) - 1])
    all_lows, all_highs = np.sort(np.concatenate(lows)), np.sort(np.concatenate(highs))
    places = all_lows.searchsorted(old.lows)
    # The end bins take in the few values that are left, which must not be outliers.
    all_lows[0], all_highs[-1] = values.min(initial=all_lows[0]), values.max(initial=all_highs[-1])
    return old._replace(lows=all_lows, highs=all_highs), places


def _roots_with_room(
    family: Categorical | Binned,
    places: Sequence[Int[np.ndarray, " _"]],
    sizes: segments.Sizes,
    smoothing: Smoothing,
) -> Any:
    """The old values go to their `places`. No new one is likelier in an old class than its rarest old one."""
    tables = []
    for old, old_places, size in zip(jax.tree.map(widen, family).probabilities, places, sizes, strict=True):
        unseen = smoothing.amount / np.maximum(smoothing.rows + old.shape[1] * smoothing.amount, 1e-300)
        table = np.minimum(unseen, old.min(axis=1))[:, None].repeat(size, axis=1)
        table[:, old_places] = old
        tables.append(table / table.sum(axis=1, keepdims=True))
    return probability_roots(np.hstack(tables), family.dtype)
