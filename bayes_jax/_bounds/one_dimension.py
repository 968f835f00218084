"""The exact error of any number of Gaussian classes on a line, from the regions where each one wins."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._core.arrays import Scalar, nan_unless, safe_divide, variation
from bayes_jax._core.logspace import log_normal_mass, log_sum_exp
from bayes_jax._divergence.classes import all_pairs

TAIL_DEVIATIONS = 30.0
"""How far beyond the nearest class boundary, in standard deviations, mass stops mattering."""


def log_line_error(
    means: Float[Array, " classes"], scales: Float[Array, " classes"], log_priors: Float[Array, " classes"]
) -> Scalar:
    """`scales` are inverse standard deviations."""
    log_peaks = log_priors + jnp.log(scales)
    edges, winners = _regions(*lax.stop_gradient((means, scales, log_peaks)))

    # A boundary moves so that the two classes that meet there stay level.
    def height(classes: Int[Array, " boundaries"]) -> tuple[Array, Array]:
        z = (edges[1:-1] - means[classes]) * scales[classes]
        return log_peaks[classes] - z * z / 2, -z * scales[classes]

    (left, left_slope), (right, right_slope) = height(winners[:-1]), height(winners[1:])
    edges += jnp.pad(safe_divide(variation(left - right), lax.stop_gradient(right_slope - left_slope)), 1)

    z = (edges[:, None] - means) * scales
    wrong = (winners[:, None] != jnp.arange(len(means))) & (edges[1:] > edges[:-1])[:, None]
    return log_sum_exp(jnp.where(wrong, log_priors + log_normal_mass(z[:-1], z[1:]), -jnp.inf))


def _regions(
    means: Float[Array, " classes"], scales: Float[Array, " classes"], log_peaks: Float[Array, " classes"]
) -> tuple[Float[Array, " edges"], Int[Array, " edges-1"]]:
    """The edges of the regions in order, and each region's winner. Spare regions at the end are empty."""
    first, second = all_pairs(len(means)).T
    possible = jnp.isfinite(log_peaks[first] + log_peaks[second])
    separations = abs(means[first] - means[second]) / (1 / scales[first] + 1 / scales[second])
    reach = (
        TAIL_DEVIATIONS + jnp.where(possible.any(), separations.min(where=possible, initial=jnp.inf), 0)
    ) / scales
    low, high = (means - reach).min(), (means + reach).max()

    roots = crossings(means, scales, log_peaks)
    cuts = jnp.sort(jnp.where(jnp.isnan(roots), high, jnp.clip(roots, low, high)).ravel())
    cuts = jnp.concatenate([low[None], cuts, high[None]])

    def winner(point: Scalar) -> Int[Array, ""]:
        return jnp.argmax(log_peaks - jnp.square((point - means) * scales) / 2)

    winners = lax.map(winner, (cuts[:-1] + cuts[1:]) / 2, batch_size=max(1, 2**20 // len(means)))
    # Parabolas cross twice at most, so there are under 2C boundaries; the rest is room for rounding.
    changes, room = winners[1:] != winners[:-1], 4 * len(means)
    (starts,) = jnp.nonzero(changes, size=room, fill_value=len(changes))
    inner = nan_unless(changes.sum() <= room, cuts[starts + 1])
    kept = jnp.concatenate([winners[:1], winners[jnp.minimum(starts + 1, len(changes))]])
    return jnp.concatenate([low[None], inner, high[None]]), kept


def crossings(
    means: Float[Array, " classes"], scales: Float[Array, " classes"], log_peaks: Float[Array, " classes"]
) -> Float[Array, "2 pairs"]:
    """Where each two weighted densities are equal. Not finite where there is no such point."""
    first, second = all_pairs(len(means)).T
    # In the first class's standard units, two classes are level where `a z² + 2 b z + c = 0`.
    ratio, gap = scales[second] / scales[first], (means[second] - means[first]) * scales[second]
    lead = 2 * (log_peaks[first] - log_peaks[second])
    a, b, c = (ratio - 1) * (ratio + 1), -ratio * gap, gap * gap + lead
    larger = -b - jnp.where(b < 0, -1, 1) * jnp.sqrt(gap * gap - a * lead)
    return means[first] + jnp.stack([larger / a, c / larger]) / scales[first]
