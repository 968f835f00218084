"""How far each column is from continuous. Left alone, components would settle on its repeated values."""

from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.arrays import AnyArray, as_float, namespace, safe_divide
from bayes_jax._core.loops import compiled_unless
from bayes_jax._families.mixture.sample import Sample
from bayes_jax._families.mixture.spreads import class_spreads

MAX_HOST_CELLS = 2**20
GRAIN_ROWS = 2048
"""So many sampled rows are examined."""
ROUNDING_FACTOR = 1.5
"""The blur is at least this many times the variance of the rounding."""
SPIKE_FACTOR, MAX_SPIKE_BLUR = 8.0, 2.0
"""A spike's share of the rows, times the factor and up to the limit, gives its blur in column variances."""
CHANCE_DEVIATIONS = 6.0
"""Classes differ in a column if a chi-square statistic lies so far above its mean."""
SEED_ROUNDING_BLURS, SEED_SPIKE_BLURS = 3.0, 8.0
"""For the seeds, a column is at least so many blurs wide."""
GAP_DEVIATIONS = 100.0
"""Values so far from a class's central ones, with none between, are a cluster apart."""


class Grain(NamedTuple):
    means: Float[AnyArray, "classes d"]
    seed_variances: Float[AnyArray, "classes d"]
    """The clustering's units. No seed goes to a rare flag in them, and no far cluster hides its column."""
    rounding: Float[AnyArray, " d"]
    """A twelfth of the square of the least step between a column's values. That is 1/12 for integers."""
    blur: Float[AnyArray, " d"]


@compiled_unless(lambda sample, *_: sample.x.size <= MAX_HOST_CELLS)
def grain_of(sample: Sample, means: Float[AnyArray, "classes d"], variances: Float[AnyArray, " d"]) -> Grain:
    """The given `means` and `variances` stand in where the sample shows none."""
    xp = namespace(sample)
    means, spreads = class_spreads(sample, means, variances)
    size = max(16, GRAIN_ROWS // len(sample.x))
    priorities, _, x, noise = (part[:, :size] for part in sample)
    # A value that is mostly error is often a placeholder, which would pass for a spike.
    x = xp.where((priorities[..., None] > 0) & (noise <= spreads.max(axis=0)[None, None]), x, np.nan)
    ordered = xp.sort(x.reshape(-1, x.shape[2]), axis=0)
    gaps = xp.diff(ordered, axis=0, prepend=-np.inf)
    rounding = xp.square(xp.nan_to_num(gaps.min(axis=0, where=gaps > 0, initial=np.inf), posinf=0)) / 12
    of_rounding = ROUNDING_FACTOR * rounding
    of_spike = _spike_blur(x[: len(means)], *_spikes(ordered, gaps))
    spreads = _without_far_clusters(x[: len(means)], spreads)
    units = xp.maximum(spreads, SEED_ROUNDING_BLURS * of_rounding[None]) + SEED_SPIKE_BLURS * of_spike[None]
    return Grain(means, units, rounding, xp.maximum(of_rounding, of_spike))


def _spikes(
    ordered: Float[AnyArray, "rows d"], gaps: Float[AnyArray, "rows d"]
) -> tuple[Float[AnyArray, " d"], Float[AnyArray, " d"]]:
    """Each column's commonest value, and its share of the rows beyond twice that of the next commonest."""
    xp = namespace(ordered)
    places = xp.arange(len(ordered), dtype=ordered.dtype)[:, None]
    counts = places + 1 - (np.maximum.accumulate if xp is np else lax.cummax)(xp.where(gaps == 0, 0, places))
    commonest = xp.take_along_axis(ordered, counts.argmax(axis=0, keepdims=True), axis=0)
    excess = counts.max(axis=0) - 2 * xp.where(ordered == commonest, 0, counts).max(axis=0)
    seen = as_float(ordered == ordered, ordered).sum(axis=0)
    return commonest[0], safe_divide(xp.maximum(excess, 0), seen)


def _spike_blur(
    x: Float[AnyArray, "classes size d"], commonest: Float[AnyArray, " d"], shares: Float[AnyArray, " d"]
) -> Float[AnyArray, " d"]:
    """A spike draws components away from the columns that matter. It stays sharp if the classes differ."""
    xp = namespace(x)
    is_spike = x == commonest[None, None]
    _, center, of_others = _moments(xp.where(is_spike, np.nan, x), (0, 1))
    # Bounded values keep a long tail from passing for a difference.
    bounded = xp.tanh(safe_divide(x - center, xp.sqrt(of_others)))
    traits = xp.stack([as_float(is_spike, x) + 0 * x, bounded, xp.square(bounded)], axis=-1)
    counts, by_class, _ = _moments(traits, (1,))
    _, overall, spread = _moments(traits, (0, 1))
    statistics = safe_divide((counts * xp.square(by_class - overall)).sum(axis=0, keepdims=True), spread)
    dof = as_float(counts > 0, x).sum(axis=0, keepdims=True) - 1
    is_alike = (statistics < dof + CHANCE_DEVIATIONS * xp.sqrt(2 * dof)).all(axis=-1)
    variances = xp.where(is_alike, xp.minimum(of_others, _moments(x, (0, 1))[2]), 0)
    return xp.minimum(SPIKE_FACTOR * shares, MAX_SPIKE_BLUR) * variances[0, 0]


def _without_far_clusters(
    x: Float[AnyArray, "classes size d"], spreads: Float[AnyArray, "classes d"]
) -> Float[AnyArray, "classes d"]:
    """The variance of a class's central values, if a wide gap parts them from the rest, unlike a tail."""
    xp = namespace(x)
    _, means, variances = _moments(x, (1,))
    is_far = xp.square(x - means) > 4 * variances
    _, centers, cores = _moments(xp.where(is_far, np.nan, x), (1,))
    gaps = xp.square(x - centers).min(axis=1, where=is_far, initial=np.inf)
    is_parted = (gaps < np.inf) & (gaps > GAP_DEVIATIONS**2 * cores[:, 0]) & (cores[:, 0] > 0)
    return xp.where(is_parted, cores[:, 0], spreads)


def _moments(values: Float[AnyArray, "..."], axes: tuple[int, ...]) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The counts, means and variances of the values that are not NaN. A constant has the variance 0."""
    xp = namespace(values)
    is_seen = values == values
    counts = as_float(is_seen, values).sum(axes, keepdims=True)

    def mean(terms: AnyArray) -> Array:
        return safe_divide(terms.sum(axes, keepdims=True, where=is_seen), counts)

    pivots = xp.where(counts > 0, values.max(axes, keepdims=True, where=is_seen, initial=-np.inf), 0)
    shifts = mean(values - pivots)
    return counts, pivots + shifts, mean(xp.square(values - pivots - shifts))
