"""Where EM starts: greedy k-means++ (Arthur and Vassilvitskii, 2007), and a few of Lloyd's steps.

Distances are in the class's standard deviations, so units do not matter. A gap adds nothing to them, and a
value with a large error bar little.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from bayes_jax._core.arrays import as_float, safe_divide
from bayes_jax._core.products import matmul
from bayes_jax._families.mixture.sample import Sample
from bayes_jax._families.mixture.spreads import median, trust

LLOYD_STEPS = 10


class Clusters(NamedTuple):
    weights: Float[Array, "*classes components"]
    """The weight is 0 for a cluster that found no row of its own."""
    centers: Float[Array, "*classes components d"]
    seen: Float[Array, "*classes components d"]
    """The weight of the values in each column."""
    squares: Float[Array, "*classes components d"]
    """The values' squared deviations from the center."""


class _Rows(NamedTuple):
    x: Float[Array, "size d"]
    """A gap holds its class's mean."""
    weights: Float[Array, " size"]
    trust: Float[Array, "size d"]
    """The trust is 1 for an exact value and 0 for a gap."""


@functools.partial(jax.jit, static_argnums=5)
def cluster(
    key: PRNGKeyArray,
    sample: Sample,
    means: Float[Array, "classes d"],
    spreads: Float[Array, "classes d"],
    counts: Int32[Array, " classes"],
    most: int,
) -> Clusters:
    """Finds `counts` clusters in each class, or as many as it has distinct rows. They are padded to `most`.

    If the sample has one class more, that is of unlabeled rows. Each joins the class of the nearest cluster.
    """
    classes = len(means)
    everyone = sample.x, sample.noise, sample.adjusted_weights()

    def of_class(given: Any, key: PRNGKeyArray, mean: Array, spread: Array, count: Array) -> Clusters:
        rows = _trusted(given, mean, spread)
        precisions = safe_divide(jnp.ones_like(spread), spread)
        # A seed takes only as much of a noisy value as is likely to be true.
        guesses = jnp.where(
            rows.trust == 1, rows.x, mean[None] + jnp.sqrt(rows.trust) * (rows.x - mean[None])
        )
        return _lloyd(rows, *_seeds(key, rows._replace(x=guesses), precisions, count, most), precisions)

    labeled = tuple(part[:classes] for part in everyone)
    each = jax.random.split(key, classes), means, spreads, counts
    found = lax.map(lambda arguments: of_class(*arguments), (labeled, *each))
    if len(sample.x) == classes:
        return found
    x, noise, weights = (part[-1] for part in everyone)
    shared = median(spreads, jnp.ones_like(spreads))
    unlabeled = _trusted((x, noise, weights), means[0], shared)

    def least(clusters: Clusters) -> Float[Array, " size"]:
        distances = _distances(unlabeled, clusters.centers, safe_divide(jnp.ones_like(shared), shared))
        return jnp.where(clusters.weights[:, None] > 0, distances, jnp.inf).min(axis=0)

    owners = lax.map(least, found).argmin(axis=0)

    def with_unlabeled(c: Array, given: Any, *rest: Array) -> Clusters:
        joining = x, noise, jnp.where(owners == c, weights, 0)
        return of_class(jax.tree.map(lambda *parts: jnp.concatenate(parts), given, joining), *rest)

    return lax.map(lambda arguments: with_unlabeled(*arguments), (jnp.arange(classes), labeled, *each))


def _trusted(
    given: tuple[Array, Array, Array], mean: Float[Array, " d"], spread: Float[Array, " d"]
) -> _Rows:
    x, noise, weights = given
    # An empty place of the sample holds any row.
    reliability = jnp.where(~jnp.isnan(x) & (weights[:, None] > 0), trust(noise, spread[None]), 0)
    return _Rows(jnp.where(reliability > 0, x, mean[None]), weights, reliability)


def _distances(
    rows: _Rows, centers: Float[Array, "centers d"], precisions: Float[Array, " d"]
) -> Float[Array, "centers size"]:
    """The differences come first, so that equal rows are exactly 0 apart."""

    def add(total: Array, column: tuple[Array, Array, Array]) -> tuple[Array, None]:
        x, scales, at_centers = column
        return total + jnp.square(x[None] - at_centers[:, None]) * scales[None], None

    # A column at a time is vectorized along the rows, which a reduction over the columns is not.
    zeros = jnp.zeros_like(centers, shape=(len(centers), len(rows.x)))
    return lax.scan(add, zeros, (rows.x.T, (rows.trust * precisions[None]).T, centers.T), unroll=4)[0]


def _seeds(
    key: PRNGKeyArray, rows: _Rows, precisions: Float[Array, " d"], count: Int32[Array, ""], most: int
) -> tuple[Float[Array, "components d"], Array]:
    """Each seed is the best of a few rows, drawn by weight times squared distance from the others."""
    trials = 2 + int(math.log(most))

    def add(place: Array, found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        nearest, seeds, is_seeded = found
        chances = rows.weights * jnp.where(place == 0, 1, nearest)
        totals = jnp.cumsum(chances)
        levels = jax.random.uniform(jax.random.fold_in(key, place), (trials, 1), totals.dtype) * totals[-1]
        drawn = ((totals[None] >= levels) & (chances[None] > 0)).argmax(axis=1)
        after = jnp.minimum(nearest[None], _distances(rows, rows.x[drawn], precisions))
        # The first seed is left to chance, so that restarts differ.
        best = jnp.where(place == 0, 0, (after * rows.weights[None]).sum(axis=1).argmin())
        return after[best], seeds.at[place].set(rows.x[drawn[best]]), is_seeded.at[place].set(totals[-1] > 0)

    start = jnp.full_like(rows.weights, jnp.inf), jnp.zeros_like(rows.x, shape=(most, len(precisions)))
    return lax.fori_loop(0, count, add, (*start, jnp.zeros(most, bool)))[1:]


def _lloyd(
    rows: _Rows, seeds: Float[Array, "components d"], is_seeded: Array, precisions: Float[Array, " d"]
) -> Clusters:
    weights = rows.weights[:, None] * rows.trust

    def assign(centers: Float[Array, "components d"]) -> tuple[Array, Array, Array]:
        """Gives each row's cluster, as an index and as a column of flags, and the clusters' means."""
        owners = jnp.where(is_seeded[:, None], _distances(rows, centers, precisions), jnp.inf).argmin(axis=0)
        members = as_float(owners[None] == jnp.arange(len(centers))[:, None], centers)
        # Deviations from the centers are exactly 0 in a cluster of equal rows.
        sums = matmul(members, jnp.hstack([weights * (rows.x - centers[owners]), weights]))
        return owners, members, centers + safe_divide(*jnp.split(sums, 2, axis=1))

    steps = LLOYD_STEPS if len(seeds) > 1 else 1
    owners, members, centers = assign(lax.fori_loop(0, steps, lambda _, current: assign(current)[2], seeds))
    squares = jnp.where(weights > 0, weights * jnp.square(rows.x - centers[owners]), 0)
    return Clusters(
        matmul(members, rows.weights), centers, matmul(members, weights), matmul(members, squares)
    )
