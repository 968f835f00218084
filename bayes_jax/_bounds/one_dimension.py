"""The exact error of any number of Gaussian classes on a line, from the regions where each one wins.

A narrow class may lie millions of its deviations from 0, so positions are held to twice the working
precision, and only their differences are ever rounded.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._core.arrays import Scalar, nan_unless, safe_divide, safe_log, variation
from bayes_jax._core.logspace import log_normal_mass, log_sum_exp
from bayes_jax._core.points import Points
from bayes_jax._kernels import LOG_SQRT_2PI
from bayes_jax._models.chernoff import all_pairs

QUICK_LINE_CLASSES, MAX_LINE_CLASSES = 1024, 4096
TAIL_DEVIATIONS = 30.0
"""Mass is ignored from this many standard deviations beyond the nearest class boundary."""


def is_exact_on_a_line(num_classes: int, can_sample: bool) -> bool:
    """The exact methods take time cubic in the classes, so sampling takes over early where there is a key."""
    return num_classes <= (QUICK_LINE_CLASSES if can_sample else MAX_LINE_CLASSES)


def log_line_error(
    means: Points, scales: Float[Array, " classes"], log_priors: Float[Array, " classes"]
) -> Scalar:
    """Returns the logarithm of the error. `scales` are the inverse standard deviations."""
    log_peaks = log_priors + jnp.log(scales)
    frozen_means, frozen_scales = lax.stop_gradient((means, scales))
    edges, winners = _regions(frozen_means, frozen_scales, lax.stop_gradient(log_peaks))

    # An edge moves with the narrower class that meets there. Else large terms would cancel in a gradient.
    before = jnp.append(winners[0], winners)
    after = jnp.append(winners, winners[-1])
    anchors = _narrower(frozen_scales, before, after)
    mean_shifts = variation(means.high[:, 0])
    classes = jnp.arange(len(scales))

    def shifts_between(first: Int[Array, "..."], second: Int[Array, "..."]) -> Float[Array, "..."]:
        return jnp.where(first == second, 0, mean_shifts[first] - mean_shifts[second])

    distances = _differences(edges, frozen_means) + shifts_between(anchors[:, None], classes[None])

    # The rest is differentiated implicitly: the two densities that meet at an edge stay equal.
    def log_density_and_slope(contenders: Int[Array, " edges"]) -> tuple[Array, Array]:
        z = _standardized(
            jnp.take_along_axis(distances, contenders[:, None], axis=1)[:, 0], scales[contenders]
        )
        return log_peaks[contenders] - z * z / 2, -z * scales[contenders]

    (left, left_slope), (right, right_slope) = map(log_density_and_slope, (before, after))
    shifts = safe_divide(variation(left - right), lax.stop_gradient(right_slope - left_slope))
    widths = _widths(edges) + shifts_between(anchors[1:], anchors[:-1]) + jnp.diff(shifts)

    log_masses = _log_masses(_standardized(distances + shifts[:, None], scales[None]), widths, scales)
    wrong = (winners[:, None] != classes[None]) & (widths > 0)[:, None]
    return log_sum_exp(jnp.where(wrong, log_priors[None] + log_masses, -jnp.inf))


def _log_masses(
    z: Float[Array, "edges classes"], widths: Float[Array, " edges-1"], scales: Float[Array, " classes"]
) -> Float[Array, "edges-1 classes"]:
    """Each class's mass in each region. A thin one takes a series, as its two tails would cancel."""
    middles = (z[:-1] + z[1:]) / 2
    lengths = widths[:, None] * scales[None]
    is_thin = lengths * jnp.maximum(abs(middles), 1) < 4 * float(jnp.finfo(z.dtype).eps) ** (1 / 6)
    square, tilt = (jnp.where(is_thin, part, 0) ** 2 for part in (lengths, lengths * middles))
    series = (tilt - square) / 24 + (tilt**2 - 6 * tilt * square + 3 * square**2) / 1920
    log_lengths = safe_log(jnp.maximum(widths, 0))[:, None] + jnp.log(scales)[None]
    thin = log_lengths - middles**2 / 2 - LOG_SQRT_2PI + jnp.log1p(series)
    return jnp.where(
        is_thin, thin, log_normal_mass(jnp.where(is_thin, 0, z[:-1]), jnp.where(is_thin, 1, z[1:]))
    )


def _regions(
    means: Points, scales: Float[Array, " classes"], log_peaks: Float[Array, " classes"]
) -> tuple[Points, Int[Array, " regions"]]:
    """Returns the sorted edges of the regions, and each region's winner. Spare regions come last, empty."""
    first, second = all_pairs(len(scales)).T
    gaps = _differences(means, means)
    possible = jnp.isfinite(log_peaks[first] + log_peaks[second])
    separations = abs(gaps[first, second]) / (1 / scales[first] + 1 / scales[second])
    nearest = jnp.where(possible.any(), separations.min(where=possible, initial=jnp.inf), 0)
    reaches = jnp.where(log_peaks == -jnp.inf, 0, (TAIL_DEVIATIONS + nearest) / scales)
    lowest = jnp.argmin(means.high[:, 0] - reaches)
    highest = jnp.argmax(means.high[:, 0] + reaches)

    anchors, roots = _crossing_offsets(gaps, scales, log_peaks)
    is_inside = (roots > gaps[lowest, anchors][None] - reaches[lowest]) & (
        roots < gaps[highest, anchors][None] + reaches[highest]
    )
    cuts = _sorted_points(
        means,
        jnp.append(jnp.where(is_inside, anchors[None], highest), jnp.stack([lowest, highest])),
        jnp.append(
            jnp.where(is_inside, roots, reaches[highest]), jnp.stack([-reaches[lowest], reaches[highest]])
        ),
    )

    def winner(point: Points) -> Int[Array, ""]:
        distances = (point.high - means.high[:, 0]) + (point.low - means.low[:, 0])
        z = _standardized(distances, scales)
        rival = jnp.argmax(log_peaks - z * z / 2)
        # Far from two similar classes their distances round to one number, so the difference is formed apart.
        narrower = jnp.where(scales > scales[rival], distances, distances[rival])
        excess = narrower * (scales - scales[rival]) + gaps[rival] * jnp.minimum(scales, scales[rival])
        is_similar = abs(z - z[rival]) < abs(z[rival]) / 2
        return jnp.argmax(log_peaks - jnp.where(is_similar, excess, z - z[rival]) * (z + z[rival]) / 2)

    middles = Points(cuts.high[:-1], cuts.low[:-1] + _widths(cuts)[:, None] / 2)
    winners = lax.map(winner, middles, batch_size=max(1, 2**20 // len(scales)))
    # Parabolas cross twice at most, so there are under 2C boundaries; the rest allows for rounding.
    changes = winners[1:] != winners[:-1]
    capacity = 4 * len(scales)
    (starts,) = jnp.nonzero(changes, size=capacity, fill_value=len(changes))
    places = jnp.pad(starts + 1, 1, constant_values=(0, len(winners)))
    edges = Points(nan_unless(changes.sum() <= capacity, cuts.high[places]), cuts.low[places])
    return edges, winners[jnp.minimum(places[:-1], len(changes))]


def crossings(
    means: Float[Array, " classes"], scales: Float[Array, " classes"], log_peaks: Float[Array, " classes"]
) -> Float[Array, "2 pairs"]:
    """Returns the points where two weighted densities are equal. One that does not exist is not finite."""
    anchors, offsets = _crossing_offsets(means[:, None] - means[None], scales, log_peaks)
    return means[None, anchors] + offsets


def _crossing_offsets(
    gaps: Float[Array, "classes classes"],
    scales: Float[Array, " classes"],
    log_peaks: Float[Array, " classes"],
) -> tuple[Int[Array, " pairs"], Float[Array, "2 pairs"]]:
    """Returns the narrower class of each pair, and the pair's `crossings` less that class's mean."""
    first, second = jnp.asarray(all_pairs(len(scales)).T, int)
    narrow = _narrower(scales, first, second)
    wide = first + second - narrow
    # In the narrow class's standard units, two densities are equal where `a z² + 2 b z + c = 0`.
    ratio = scales[wide] / scales[narrow]
    gap = gaps[wide, narrow] * scales[wide]
    log_peak_ratio = 2 * (log_peaks[narrow] - log_peaks[wide])
    a = (scales[wide] - scales[narrow]) / scales[narrow] * (ratio + 1)
    b = -ratio * gap
    c = gap * gap + log_peak_ratio
    larger = -b - jnp.where(b < 0, -1, 1) * jnp.sqrt(gap * gap - a * log_peak_ratio)
    return narrow, jnp.stack([larger / a, c / larger]) / scales[None, narrow]


def _narrower(
    scales: Float[Array, " classes"], first: Int[Array, " pairs"], second: Int[Array, " pairs"]
) -> Int[Array, " pairs"]:
    return jnp.where(scales[first] >= scales[second], first, second)


def _sorted_points(means: Points, anchors: Int[Array, " points"], offsets: Float[Array, " points"]) -> Points:
    """The points at `offsets` from the `anchors`' means. Knuth's two-sum finds what rounding takes off."""
    start = means.high[anchors, 0]
    step = means.low[anchors, 0] + offsets
    high = start + step
    taken = high - start
    low = (start - (high - taken)) + (step - taken)
    return Points(*(part[:, None] for part in lax.sort((high, low), num_keys=2)))


def _differences(points: Points, origins: Points) -> Float[Array, "points origins"]:
    return (points.high - origins.high.T) + (points.low - origins.low.T)


def _widths(edges: Points) -> Float[Array, " regions"]:
    return jnp.diff(edges.high[:, 0]) + jnp.diff(edges.low[:, 0])


def _standardized(distances: Float[Array, "..."], scales: Float[Array, "..."]) -> Float[Array, "..."]:
    """A class that is far out has no mass that counts, and the limit keeps its squares finite."""
    limit = float(jnp.finfo(scales.dtype).max) ** 0.25
    return jnp.clip(distances * scales, -limit, limit)
