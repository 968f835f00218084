"""The prior on the components' covariances. It is inverse-Wishart, and fixed before the first step.

It acts as `rows` more rows in each component, which add `scatter` to its diagonal. Both of its scales come
from the data's own columns, so it is free of units.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._core.arrays import as_float, safe_divide
from bayes_jax._fitting.mixture.sample import Sample
from bayes_jax._fitting.mixture.seeding import Clusters
from bayes_jax._fitting.shrinkage import MIN_AUTO_SHRINKAGE

AUTO_ROWS, AUTO_ROWS_PER_FEATURE = 1.0, 1 / 8
"""By default, the variances within the first clusters count for this many rows, added up."""
ROUNDING_FACTOR = 1.5
"""A component of its class's mean size gets this many times the variance of the rounding."""
STEP_ROWS = 2048
"""So many sampled rows show a column's step."""
MIN_STEP_ULPS = 16
"""No step is taken to be finer than this many roundings of the column's largest value."""
MAX_SHRINKAGE = 1 - 1e-6


class Prior(NamedTuple):
    rows: Float[Array, "classes components"]
    scatter: Float[Array, "classes components d"]


def rounding_variances(sample: Sample) -> Float[Array, " d"]:
    """A twelfth of the square of the least step between a column's values. That is 1/12 for integers."""
    size = max(16, STEP_ROWS // len(sample.x))
    values = jnp.where(sample.priorities[:, :size, None] > 0, sample.x[:, :size], jnp.nan)
    values = jnp.sort(values.reshape(-1, values.shape[-1]), axis=0)
    gaps = jnp.diff(values, axis=0)
    steps = jnp.nan_to_num(gaps.min(axis=0, where=gaps > 0, initial=jnp.inf), posinf=0)
    resolution = MIN_STEP_ULPS * jnp.finfo(values.dtype).eps * jnp.nan_to_num(abs(values)).max(axis=0)
    return jnp.where(steps > 0, jnp.square(jnp.maximum(steps, resolution)) / 12, 0)


def cluster_variances(
    clusters: Clusters, rounding: Float[Array, " d"], variances: Float[Array, " d"]
) -> Float[Array, " d"]:
    """The pooled variances within the clusters. Where those show none, the classes' `variances` stand in."""
    within = safe_divide(clusters.squares.sum(axis=0), clusters.seen.sum(axis=0))
    return jnp.where(within.any() & (within + rounding > 0), jnp.maximum(within, rounding), variances)


def make_prior(
    is_present: Array,
    class_weights: Float[Array, " classes"],
    within: Float[Array, " d"],
    rounding: Float[Array, " d"],
    shrinkage: Float[Array, " #classes"] | None,
) -> Prior:
    """`shrinkage` is the prior's share in a component of its class's mean size, or None for "auto".

    The default also gives such a component the variance of the rounding. Without that, components settle on
    single values of integer features.
    """
    present = as_float(is_present, within)
    sizes = present * safe_divide(class_weights, present.sum(axis=1))[:, None]
    if shrinkage is None:
        floor = ROUNDING_FACTOR * rounding + MIN_AUTO_SHRINKAGE * within
        rows = (AUTO_ROWS + AUTO_ROWS_PER_FEATURE * as_float(within > 0, within).sum()) * present
        return Prior(rows, rows[..., None] * within[None, None] + sizes[..., None] * floor[None, None])
    amount = jnp.minimum(shrinkage, MAX_SHRINKAGE)[:, None]
    rows = sizes * amount / (1 - amount)
    return Prior(rows, rows[..., None] * within[None, None])
