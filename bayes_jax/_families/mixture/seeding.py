"""Where EM starts: greedy k-means++ (Arthur and Vassilvitskii, 2007), and a few of Lloyd's steps.

Distances are in the class's standard deviations, so units do not matter. A gap adds nothing to them, and a
value with a large error bar little.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int32

from bayes_jax._core.arrays import AnyArray, as_float, namespace, safe_divide
from bayes_jax._core.loops import compiled_unless, each, times
from bayes_jax._core.products import matmul
from bayes_jax._families.mixture.sample import Sample
from bayes_jax._families.mixture.spreads import median, trust

LLOYD_STEPS = 10
MAX_HOST_TERMS, LEAST_CLASS_TERMS = 2**21, 2**15
"""NumPy clusters a sample whose distances have so many terms. Its calls for a class cost as much as those."""


class Clusters(NamedTuple):
    weights: Float[AnyArray, "*classes components"]
    """The weight is 0 for a cluster that found no row of its own."""
    centers: Float[AnyArray, "*classes components d"]
    seen: Float[AnyArray, "*classes components d"]
    """The weight of the values in each column."""
    squares: Float[AnyArray, "*classes components d"]
    """The values' squared deviations from the center."""


class _Rows(NamedTuple):
    x: Float[AnyArray, "size d"]
    """A gap holds its class's mean."""
    weights: Float[AnyArray, " size"]
    trust: Float[AnyArray, "size d"]
    """The trust is 1 for an exact value and 0 for a gap."""


def cluster(
    start: int,
    sample: Sample,
    means: Float[AnyArray, "classes d"],
    spreads: Float[AnyArray, "classes d"],
    counts: Int32[AnyArray, " classes"],
    most: int,
) -> Clusters:
    """Finds `counts` clusters in each class, or as many as it has distinct rows. They are padded to `most`.

    If the sample has one class more, that is of unlabeled rows. Each joins the class of the nearest cluster.
    """
    # The key has shuffled the sample, so fixed levels draw random rows, and no generator is compiled.
    levels = np.random.default_rng(start).random((len(means), most, 2 + int(math.log(most))))
    return _cluster(sample, levels.astype(means.dtype), means, spreads, counts)


def _is_small(sample: Sample, levels: Float[AnyArray, "classes components trials"], *_: Any) -> bool:
    return max(sample.x.size * levels.shape[1], len(levels) * LEAST_CLASS_TERMS) <= MAX_HOST_TERMS


@compiled_unless(_is_small)
def _cluster(
    sample: Sample,
    levels: Float[AnyArray, "classes components trials"],
    means: Float[AnyArray, "classes d"],
    spreads: Float[AnyArray, "classes d"],
    counts: Int32[AnyArray, " classes"],
) -> Clusters:
    xp = namespace(sample)
    classes = len(means)
    everyone = sample.x, sample.noise, sample.adjusted_weights()

    def of_class(given: Any, levels: AnyArray, mean: AnyArray, spread: AnyArray, count: AnyArray) -> Clusters:
        rows = _trusted(given, mean, spread)
        precisions = safe_divide(xp.ones_like(spread), spread)
        # A seed takes only as much of a noisy value as is likely to be true.
        guesses = xp.where(rows.trust == 1, rows.x, mean[None] + xp.sqrt(rows.trust) * (rows.x - mean[None]))
        return _lloyd(rows, *_seeds(levels, rows._replace(x=guesses), precisions, count), precisions)

    by_class = tuple(part[:classes] for part in everyone), levels, means, spreads, counts
    found = each(of_class, *by_class)
    if len(sample.x) == classes:
        return found
    x, noise, weights = (part[-1] for part in everyone)
    shared = median(spreads, xp.ones_like(spreads))
    unlabeled = _trusted((x, noise, weights), means[0], shared)

    def least(clusters: Clusters) -> Float[AnyArray, " size"]:
        distances = _distances(unlabeled, clusters.centers, safe_divide(xp.ones_like(shared), shared))
        return xp.where(clusters.weights[:, None] > 0, distances, np.inf).min(axis=0)

    owners = each(least, found).argmin(axis=0)

    def with_unlabeled(c: AnyArray, given: Any, *rest: AnyArray) -> Clusters:
        joining = x, noise, xp.where(owners == c, weights, 0)
        return of_class(jax.tree.map(lambda *parts: xp.concatenate(parts), given, joining), *rest)

    return each(with_unlabeled, xp.arange(classes), *by_class)


def _trusted(
    given: tuple[AnyArray, AnyArray, AnyArray], mean: Float[AnyArray, " d"], spread: Float[AnyArray, " d"]
) -> _Rows:
    xp = namespace(given)
    x, noise, weights = given
    # An empty place of the sample holds any row.
    reliability = xp.where(~xp.isnan(x) & (weights[:, None] > 0), trust(noise, spread[None]), 0)
    return _Rows(xp.where(reliability > 0, x, mean[None]), weights, reliability)


def _distances(
    rows: _Rows, centers: Float[AnyArray, "centers d"], precisions: Float[AnyArray, " d"]
) -> Float[AnyArray, "centers size"]:
    """The differences come first, so that equal rows are exactly 0 apart."""
    scales = rows.trust * precisions[None]
    if namespace(rows) is np:
        differences = rows.x[None] - centers[:, None]
        return np.einsum("crj,crj,rj->cr", differences, differences, scales)

    def add(total: Any, column: Any) -> tuple[Any, None]:
        x, scales, at_centers = column
        return total + jnp.square(x[None] - at_centers[:, None]) * scales[None], None

    # A column at a time is vectorized along the rows, which a reduction over the columns is not.
    zeros = jnp.zeros_like(centers, shape=(len(centers), len(rows.x)))
    return lax.scan(add, zeros, (rows.x.T, scales.T, centers.T), unroll=4)[0]


def _seeds(
    levels: Float[AnyArray, "components trials"],
    rows: _Rows,
    precisions: Float[AnyArray, " d"],
    count: Int32[AnyArray, ""],
) -> tuple[Float[AnyArray, "components d"], AnyArray]:
    """Each seed is the best of a few rows, drawn by weight times squared distance from the others."""
    xp = namespace(rows)
    places = xp.arange(len(levels), dtype=np.int32)

    def add(place: Any, found: tuple[AnyArray, AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray, AnyArray]:
        nearest, seeds, is_seeded = found
        chances = rows.weights * xp.where(place == 0, 1, nearest)
        totals = xp.cumsum(chances)
        drawn = ((totals[None] >= levels[place][:, None] * totals[-1]) & (chances[None] > 0)).argmax(axis=1)
        after = xp.minimum(nearest[None], _distances(rows, rows.x[drawn], precisions))
        # The first seed is left to chance, so that restarts differ.
        best = xp.where(place == 0, 0, (after * rows.weights[None]).sum(axis=1).argmin())
        seeds = xp.where((places == place)[:, None], rows.x[drawn[best]][None], seeds)
        return after[best], seeds, is_seeded | ((places == place) & (totals[-1] > 0))

    start = xp.full_like(rows.weights, np.inf), xp.zeros_like(rows.x, shape=(len(levels), len(precisions)))
    return times(count, add, (*start, xp.zeros(len(levels), bool)))[1:]


def _lloyd(
    rows: _Rows,
    seeds: Float[AnyArray, "components d"],
    is_seeded: AnyArray,
    precisions: Float[AnyArray, " d"],
) -> Clusters:
    xp = namespace(rows)
    weights = rows.weights[:, None] * rows.trust

    def assign(centers: Float[AnyArray, "components d"]) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Gives each row's cluster, as an index and as a column of flags, and the clusters' means."""
        owners = xp.where(is_seeded[:, None], _distances(rows, centers, precisions), np.inf).argmin(axis=0)
        members = as_float(owners[None] == xp.arange(len(centers))[:, None], centers)
        # Deviations from the centers are exactly 0 in a cluster of equal rows.
        sums = matmul(members, xp.hstack([weights * (rows.x - centers[owners]), weights]))
        return owners, members, centers + safe_divide(*xp.split(sums, 2, axis=1))

    steps = LLOYD_STEPS if len(seeds) > 1 else 1
    owners, members, centers = assign(times(steps, lambda _, current: assign(current)[2], seeds))
    squares = xp.where(weights > 0, weights * xp.square(rows.x - centers[owners]), 0)
    return Clusters(
        matmul(members, rows.weights), centers, matmul(members, weights), matmul(members, squares)
    )
