"""Makes room for new classes' bins, for `add_classes`."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from bayes_jax._core import segments
from bayes_jax._core.arrays import cast_floats
from bayes_jax._families.binned.density import Binned
from bayes_jax._families.binned.placing import Ranges, bin_starts, column_cells, joined_bins
from bayes_jax._families.discrete.more_classes import roots_with_room
from bayes_jax._fitting.family import NewClasses
from bayes_jax._models.tiny_values import KNEE, needs_lift, positions


def with_more_bins(density: Binned, new: NewClasses) -> Binned:
    """Where the new classes have a bin's share of their rows outside all ranges, they get bins there."""
    bins = jax.device_get(density.bins)
    data = new.data.with_labels_on_host()
    weights: Any = data.weights
    lows, highs = (segments.split(ends, bins.sizes) for ends in (bins.lows, bins.highs))
    columns, places = [], []
    for j, (cells, is_read) in enumerate(column_cells(data, weights)):
        x = cells[is_read]
        classes = data.classes[is_read]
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
    wider = cast_floats(joined_bins(columns, density.dtype), density.dtype)
    if wider.sizes == bins.sizes:
        return Binned.of(density.roots, wider)
    return Binned.of(roots_with_room(density.of_codes(), places, wider.sizes, new), wider)


def _with_more_ranges(
    old: Ranges, x: Float[np.ndarray, " rows"], shares: Float[np.ndarray, " rows"], num_classes: int
) -> tuple[Ranges, Int[np.ndarray, " bins"]]:
    """Also gives the old bins' places among all. Each class's `shares` sum to 1."""
    size = len(old.lows)
    is_outside = x < np.append(old.lows, np.inf)[old.highs.searchsorted(x)]
    values, inverse = np.unique(x[is_outside], return_inverse=True)
    masses = np.bincount(inverse, shares[is_outside])
    gaps = old.highs.searchsorted(values)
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
    all_lows[0] = values.min(initial=all_lows[0])
    all_highs[-1] = values.max(initial=all_highs[-1])
    return old._replace(lows=all_lows, highs=all_highs), places
