"""The exact error of any number of Gaussian classes on a line, from the regions where each one wins."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._core.arrays import Scalar, nan_unless, safe_divide, variation
from bayes_jax._core.logspace import log_normal_mass, log_sum_exp
from bayes_jax._models.chernoff import all_pairs

TAIL_DEVIATIONS = 30.0
"""Mass is ignored from this many standard deviations beyond the nearest class boundary."""


def log_line_error(
    means: Float[Array, " classes"], scales: Float[Array, " classes"], log_priors: Float[Array, " classes"]
) -> Scalar:
    """Returns the logarithm of the error. `scales` are the inverse standard deviations."""
    log_peaks = log_priors + jnp.log(scales)
    edges, winners = _regions(*lax.stop_gradient((means, scales, log_peaks)))

    # The edges are differentiated implicitly: the two densities that meet at an edge stay equal.
    def log_density_and_slope(classes: Int[Array, " boundaries"]) -> tuple[Array, Array]:
        z = (edges[1:-1] - means[classes]) * scales[classes]
        return log_peaks[classes] - z * z / 2, -z * scales[classes]

    (left, left_slope) = log_density_and_slope(winners[:-1])
    (right, right_slope) = log_density_and_slope(winners[1:])
    edges += jnp.pad(safe_divide(variation(left - right), lax.stop_gradient(right_slope - left_slope)), 1)

    z = (edges[:, None] - means[None]) * scales[None]
    wrong = (winners[:, None] != jnp.arange(len(means))[None]) & (edges[1:] > edges[:-1])[:, None]
    return log_sum_exp(jnp.where(wrong, log_priors[None] + log_normal_mass(z[:-1], z[1:]), -jnp.inf))


def _regions(
    means: Float[Array, " classes"], scales: Float[Array, " classes"], log_peaks: Float[Array, " classes"]
) -> tuple[Float[Array, " edges"], Int[Array, " edges-1"]]:
    """Returns the sorted edges of the regions, and each region's winner. Spare regions come last, empty."""
    first, second = all_pairs(len(means)).T
    possible = jnp.isfinite(log_peaks[first] + log_peaks[second])
    separations = abs(means[first] - means[second]) / (1 / scales[first] + 1 / scales[second])
    nearest = jnp.where(possible.any(), separations.min(where=possible, initial=jnp.inf), 0)
    half_widths = (TAIL_DEVIATIONS + nearest) / scales
    low, high = (means - half_widths).min(), (means + half_widths).max()

    roots = crossings(means, scales, log_peaks)
    cuts = jnp.sort(jnp.where(jnp.isnan(roots), high, jnp.clip(roots, low, high)).ravel())
    cuts = jnp.concatenate([low[None], cuts, high[None]])

    def winner(point: Scalar) -> Int[Array, ""]:
        return jnp.argmax(log_peaks - jnp.square((point - means) * scales) / 2)

    winners = lax.map(winner, (cuts[:-1] + cuts[1:]) / 2, batch_size=max(1, 2**20 // len(means)))
    # Parabolas cross twice at most, so there are under 2C boundaries; the rest allows for rounding.
    changes = winners[1:] != winners[:-1]
    capacity = 4 * len(means)
    (starts,) = jnp.nonzero(changes, size=capacity, fill_value=len(changes))
    inner = nan_unless(changes.sum() <= capacity, cuts[starts + 1])
    kept = jnp.concatenate([winners[:1], winners[jnp.minimum(starts + 1, len(changes))]])
    return jnp.concatenate([low[None], inner, high[None]]), kept


def crossings(
    means: Float[Array, " classes"], scales: Float[Array, " classes"], log_peaks: Float[Array, " classes"]
) -> Float[Array, "2 pairs"]:
    """Returns the points where two weighted densities are equal. One that does not exist is not finite."""
    first, second = all_pairs(len(means)).T
    # In the first class's standard units, two densities are equal where `a z² + 2 b z + c = 0`.
    ratio = scales[second] / scales[first]
    gap = (means[second] - means[first]) * scales[second]
    log_peak_ratio = 2 * (log_peaks[first] - log_peaks[second])
    a = (ratio - 1) * (ratio + 1)
    b = -ratio * gap
    c = gap * gap + log_peak_ratio
    larger = -b - jnp.where(b < 0, -1, 1) * jnp.sqrt(gap * gap - a * log_peak_ratio)
    return means[None, first] + jnp.stack([larger / a, c / larger]) / scales[None, first]
