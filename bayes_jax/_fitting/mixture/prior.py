"""What keeps the components' covariances from collapsing. It is fixed before the first step.

An inverse-Wishart prior acts as `rows` more rows in each component, which add `scatter` to its diagonal. The
`blur` is a variance that every row adds: a component's weight in the objective falls by `exp(-½ tr(blur
Σ⁻¹))`. All scales come from the data's own columns, so it is free of units.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._core.arrays import as_float, safe_divide
from bayes_jax._fitting.mixture.sample import Sample
from bayes_jax._fitting.mixture.seeding import Clusters
from bayes_jax._fitting.mixture.spreads import borrowed, median
from bayes_jax._fitting.shrinkage import MIN_AUTO_SHRINKAGE

AUTO_ROWS, AUTO_ROWS_PER_FEATURE = 2.0, 1 / 8
"""By default, the variances within the first clusters count for this many rows, added up."""
ROUNDING_FACTOR = 1.5
"""The blur is this many times the variance of the rounding."""
STEP_ROWS = 2048
"""So many sampled rows show a column's step."""
MIN_STEP_ULPS = 16
"""No step is taken to be finer than this many roundings of the column's largest value."""
MAX_SHRINKAGE = 1 - 1e-6


class Prior(NamedTuple):
    rows: Float[Array, "classes components"]
    scatter: Float[Array, "classes components d"]
    blur: Float[Array, "classes d"]


def rounding_variances(sample: Sample) -> Float[Array, " d"]:
    """A twelfth of the square of the least step between a column's values. That is 1/12 for integers."""
    size = max(16, STEP_ROWS // len(sample.x))
    values = jnp.where(sample.priorities[:, :size, None] > 0, sample.x[:, :size], jnp.nan)
    values = jnp.sort(values.reshape(-1, values.shape[-1]), axis=0)
    gaps = jnp.diff(values, axis=0)
    steps = jnp.nan_to_num(gaps.min(axis=0, where=gaps > 0, initial=jnp.inf), posinf=0)
    resolution = MIN_STEP_ULPS * jnp.finfo(values.dtype).eps * jnp.nan_to_num(abs(values)).max(axis=0)
    return jnp.where(steps > 0, jnp.square(jnp.maximum(steps, resolution)) / 12, 0)


def typical_variances(
    clusters: Clusters, rounding: Float[Array, " d"], variances: Float[Array, " d"]
) -> Float[Array, "classes d"]:
    """Those of each class's median cluster. Where the clusters show none, the `variances` stand in."""
    own = safe_divide(clusters.squares, clusters.seen).swapaxes(0, 1)
    own = median(own, jnp.where(own > 0, clusters.seen.swapaxes(0, 1), 0))
    return borrowed(own, jnp.where(own.any() & (rounding > 0), rounding, variances))


def make_prior(
    clusters: Clusters,
    is_present: Array,
    class_weights: Float[Array, " classes"],
    typical: Float[Array, "classes d"],
    rounding: Float[Array, " d"],
    shrinkage: Float[Array, " #classes"] | None,
) -> Prior:
    """`shrinkage` is the prior's share in a component of its class's mean size, or None for "auto".

    The default blurs each value by its rounding. Without that, components settle on single values of integer
    features.
    """
    present = as_float(is_present, typical)
    if shrinkage is None:
        rows = (AUTO_ROWS + AUTO_ROWS_PER_FEATURE * as_float(typical[0] > 0, typical).sum()) * present
        return Prior(
            rows,
            rows[..., None] * typical[:, None],
            ROUNDING_FACTOR * rounding[None] + MIN_AUTO_SHRINKAGE * typical,
        )
    # As in `fit_gaussian`, the target is pooled over the classes.
    pooled = safe_divide(clusters.squares.sum(axis=(0, 1)), clusters.seen.sum(axis=(0, 1)))
    amount = jnp.minimum(shrinkage, MAX_SHRINKAGE)[:, None]
    rows = present * safe_divide(class_weights, present.sum(axis=1))[:, None] * amount / (1 - amount)
    scatter = rows[..., None] * jnp.where(pooled > 0, pooled, typical[0])[None, None]
    return Prior(rows, scatter, jnp.zeros_like(typical))
