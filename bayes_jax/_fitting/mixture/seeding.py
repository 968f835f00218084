"""Where EM starts: greedy k-means++ (Arthur and Vassilvitskii, 2007), and a few of Lloyd's steps.

Distances are in pooled standard deviations, so units do not matter. A gap adds nothing to them, and a value
with a large error bar little.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import as_float, safe_divide, safe_log
from bayes_jax._fitting.mixture.sample import Sample

LLOYD_STEPS = 10


class Clusters(NamedTuple):
    weights: Float[Array, "*classes components"]
    """It is 0 for a cluster that found no row of its own."""
    centers: Float[Array, "*classes components d"]
    seen: Float[Array, "*classes d"]
    """The weight of the values in each column."""
    squares: Float[Array, "*classes d"]
    """Their squared deviations from their clusters' centers."""


class _Rows(NamedTuple):
    x: Float[Array, "*classes size d"]
    """A gap holds its class's mean."""
    weights: Float[Array, "*classes size"]
    trust: Float[Array, "*classes size d"]
    """It is 1 for an exact value and 0 for a gap."""


@functools.partial(jax.jit, static_argnums=5)
def cluster(
    key: PRNGKeyArray,
    sample: Sample,
    means: Float[Array, "classes d"],
    variances: Float[Array, " d"],
    counts: Int32[Array, " classes"],
    most: int,
) -> Clusters:
    """Finds `counts` clusters in each class, or as many as it has distinct rows. They are padded to `most`.

    If the sample has one class more, that is of unlabeled rows. Each joins the class of the nearest cluster.
    """
    classes, precisions = len(means), safe_divide(jnp.ones_like(variances), variances)
    is_seen = ~jnp.isnan(sample.x)
    trust = as_float(is_seen, means) / (1 + sample.noise * precisions[None, None])
    everyone = _Rows(jnp.where(is_seen, sample.x, 0), sample.adjusted_weights(), trust)

    def of_class(rows: _Rows, key: PRNGKeyArray, mean: Array, count: Array) -> Clusters:
        rows = rows._replace(x=jnp.where(rows.trust > 0, rows.x, mean[None]))
        return _lloyd(rows, *_seeds(key, rows, precisions, count, most), precisions)

    labeled = _Rows(*(part[:classes] for part in everyone))
    each = jax.random.split(key, classes), means, counts
    found = lax.map(lambda own: of_class(*own), (labeled, *each))
    if len(sample.x) == classes:
        return found
    unlabeled = _Rows(*(part[-1] for part in everyone))

    def least(own: Clusters) -> Float[Array, " size"]:
        distances = _distances(unlabeled, own.centers, precisions)
        return jnp.where(own.weights[:, None] > 0, distances, jnp.inf).min(axis=0)

    owners = lax.map(least, found).argmin(axis=0)

    def with_unlabeled(c: Array, rows: _Rows, *rest: Array) -> Clusters:
        joining = unlabeled._replace(weights=jnp.where(owners == c, unlabeled.weights, 0))
        return of_class(jax.tree.map(lambda *parts: jnp.concatenate(parts), rows, joining), *rest)

    return lax.map(lambda own: with_unlabeled(*own), (jnp.arange(classes), labeled, *each))


def _distances(
    rows: _Rows, centers: Float[Array, "centers d"], precisions: Float[Array, " d"]
) -> Float[Array, "centers size"]:
    """The differences come first, so that equal rows are exactly 0 apart."""
    terms = jnp.square(rows.x.T[:, None] - centers.T[..., None]) * (rows.trust * precisions[None]).T[:, None]
    return terms.sum(axis=0)


def _seeds(
    key: PRNGKeyArray, rows: _Rows, precisions: Float[Array, " d"], count: Int32[Array, ""], most: int
) -> tuple[Float[Array, "components d"], Array]:
    """Each seed is the best of a few rows, drawn by weight times squared distance from the others."""
    trials = 2 + int(math.log(most))

    def add(nearest: Float[Array, " size"], place: Array) -> tuple[Array, tuple[Array, Array]]:
        chances = rows.weights * jnp.where(place == 0, 1, nearest)
        drawn = jax.random.categorical(jax.random.fold_in(key, place), safe_log(chances), shape=(trials,))
        after = jnp.minimum(nearest[None], _distances(rows, rows.x[drawn], precisions))
        # The first seed is left to chance, so that restarts differ.
        best = jnp.where(place == 0, 0, (after * rows.weights[None]).sum(axis=1).argmin())
        return after[best], (rows.x[drawn[best]], (place < count) & (chances.sum() > 0))

    return lax.scan(add, jnp.full_like(rows.weights, jnp.inf), jnp.arange(most, dtype=jnp.int32))[1]


def _lloyd(
    rows: _Rows, seeds: Float[Array, "components d"], is_seeded: Array, precisions: Float[Array, " d"]
) -> Clusters:
    weights = rows.weights[:, None] * rows.trust

    def step(_: Array, found: Clusters) -> Clusters:
        distances = _distances(rows, found.centers, precisions)
        owners = jnp.where(is_seeded[:, None], distances, jnp.inf).argmin(axis=0)
        seen, means, deviations = kernels.center_by_class(rows.x, owners, weights, len(seeds))
        return Clusters(
            jax.ops.segment_sum(rows.weights, owners, len(seeds)),
            jnp.where(seen > 0, means, found.centers),
            seen.sum(axis=0),
            jnp.where(weights > 0, weights * jnp.square(deviations), 0).sum(axis=0),
        )

    start = Clusters(jnp.zeros_like(seeds[:, 0]), seeds, jnp.zeros_like(seeds[0]), jnp.zeros_like(seeds[0]))
    return lax.fori_loop(0, LLOYD_STEPS if len(seeds) > 1 else 1, step, start)
