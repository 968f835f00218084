"""How far each column is from continuous. Left alone, components would settle on its repeated values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.arrays import as_float, safe_divide
from bayes_jax._families.mixture.sample import Sample
from bayes_jax._families.mixture.spreads import class_spreads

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
    means: Float[Array, "classes d"]
    seed_variances: Float[Array, "classes d"]
    """The clustering's units. No seed goes to a rare flag in them, and no far cluster hides its column."""
    rounding: Float[Array, " d"]
    """A twelfth of the square of the least step between a column's values. That is 1/12 for integers."""
    blur: Float[Array, " d"]


@jax.jit
def grain_of(sample: Sample, means: Float[Array, "classes d"], variances: Float[Array, " d"]) -> Grain:
    """The given `means` and `variances` stand in where the sample shows none."""
    means, spreads = class_spreads(sample, means, variances)
    size = max(16, GRAIN_ROWS // len(sample.x))
    priorities, _, x, noise = (part[:, :size] for part in sample)
    # A value that is mostly error is often a placeholder, which would pass for a spike.
    x = jnp.where((priorities[..., None] > 0) & (noise <= spreads.max(axis=0)[None, None]), x, jnp.nan)
    ordered = jnp.sort(lax.collapse(x, 0, 2), axis=0)
    gaps = jnp.diff(ordered, axis=0, prepend=-jnp.inf)
    rounding = jnp.square(jnp.nan_to_num(gaps.min(axis=0, where=gaps > 0, initial=jnp.inf), posinf=0)) / 12
    of_rounding = ROUNDING_FACTOR * rounding
    of_spike = _spike_blur(x[: len(means)], *_spikes(ordered, gaps))
    spreads = _without_far_clusters(x[: len(means)], spreads)
    units = jnp.maximum(spreads, SEED_ROUNDING_BLURS * of_rounding[None]) + SEED_SPIKE_BLURS * of_spike[None]
    return Grain(means, units, rounding, jnp.maximum(of_rounding, of_spike))


def _spikes(
    ordered: Float[Array, "rows d"], gaps: Float[Array, "rows d"]
) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
    """Each column's commonest value, and its share of the rows beyond twice that of the next commonest."""
    places = jnp.arange(len(ordered), dtype=ordered.dtype)[:, None]
    counts = places + 1 - lax.cummax(jnp.where(gaps == 0, 0, places))
    commonest = jnp.take_along_axis(ordered, counts.argmax(axis=0, keepdims=True), axis=0)
    excess = counts.max(axis=0) - 2 * jnp.where(ordered == commonest, 0, counts).max(axis=0)
    seen = as_float(ordered == ordered, ordered).sum(axis=0)
    return commonest[0], safe_divide(jnp.maximum(excess, 0), seen)


def _spike_blur(
    x: Float[Array, "classes size d"], commonest: Float[Array, " d"], shares: Float[Array, " d"]
) -> Float[Array, " d"]:
    """A spike draws components away from the columns that matter. It stays sharp if the classes differ."""
    is_spike = x == commonest[None, None]
    _, center, of_others = _moments(jnp.where(is_spike, jnp.nan, x), (0, 1))
    # Bounded values keep a long tail from passing for a difference.
    bounded = jnp.tanh(safe_divide(x - center, jnp.sqrt(of_others)))
    traits = jnp.stack([as_float(is_spike, x) + 0 * x, bounded, jnp.square(bounded)], axis=-1)
    counts, by_class, _ = _moments(traits, (1,))
    _, overall, spread = _moments(traits, (0, 1))
    statistics = safe_divide((counts * jnp.square(by_class - overall)).sum(axis=0, keepdims=True), spread)
    dof = as_float(counts > 0, x).sum(axis=0, keepdims=True) - 1
    is_alike = (statistics < dof + CHANCE_DEVIATIONS * jnp.sqrt(2 * dof)).all(axis=-1)
    variances = jnp.where(is_alike, jnp.minimum(of_others, _moments(x, (0, 1))[2]), 0)
    return jnp.minimum(SPIKE_FACTOR * shares, MAX_SPIKE_BLUR) * variances[0, 0]


def _without_far_clusters(
    x: Float[Array, "classes size d"], spreads: Float[Array, "classes d"]
) -> Float[Array, "classes d"]:
    """The variance of a class's central values, if a wide gap parts them from the rest, unlike a tail."""
    _, means, variances = _moments(x, (1,))
    is_far = jnp.square(x - means) > 4 * variances
    _, centers, cores = _moments(jnp.where(is_far, jnp.nan, x), (1,))
    gaps = jnp.square(x - centers).min(axis=1, where=is_far, initial=jnp.inf)
    is_parted = (gaps < jnp.inf) & (gaps > GAP_DEVIATIONS**2 * cores[:, 0]) & (cores[:, 0] > 0)
    return jnp.where(is_parted, cores[:, 0], spreads)


def _moments(values: Float[Array, "..."], axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The counts, means and variances of the values that are not NaN. A constant has the variance 0."""
    is_seen = values == values
    counts = as_float(is_seen, values).sum(axes, keepdims=True)

    def mean(terms: Array) -> Array:
        return safe_divide(terms.sum(axes, keepdims=True, where=is_seen), counts)

    pivots = jnp.where(counts > 0, values.max(axes, keepdims=True, where=is_seen, initial=-jnp.inf), 0)
    shifts = mean(values - pivots)
    return counts, pivots + shifts, mean(jnp.square(values - pivots - shifts))
