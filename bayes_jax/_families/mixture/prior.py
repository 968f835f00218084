"""What keeps the components' covariances from collapsing. It is fixed before the first step.

An inverse-Wishart prior acts as `rows` more rows in each component, which add `scatter` to its diagonal. The
`blur` is a variance that every row adds: a component's weight in the objective falls by `exp(-½ tr(blur
Σ⁻¹))`. All scales come from the data's own columns, so it is free of units.
"""

from typing import NamedTuple

from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, as_float, namespace, safe_divide
from bayes_jax._families.gaussian.shrinkage import MIN_AUTO_SHRINKAGE
from bayes_jax._families.mixture.seeding import Clusters
from bayes_jax._families.mixture.spreads import borrowed, median

AUTO_ROWS, AUTO_ROWS_PER_FEATURE = 2.0, 1 / 8
"""By default, the variances within the first clusters count for this many rows, added up."""
MAX_SHRINKAGE = 1 - 1e-6


class Prior(NamedTuple):
    rows: Float[AnyArray, "classes components"]
    scatter: Float[AnyArray, "classes components d"]
    blur: Float[AnyArray, "classes d"]


def typical_variances(
    clusters: Clusters, rounding: Float[AnyArray, " d"], variances: Float[AnyArray, " d"]
) -> Float[AnyArray, "classes d"]:
    """Those of each class's median cluster. Where the clusters show none, the `variances` stand in."""
    xp = namespace(clusters)
    cluster_variances = safe_divide(clusters.squares, clusters.seen).swapaxes(0, 1)
    cluster_variances = median(
        cluster_variances, xp.where(cluster_variances > 0, clusters.seen.swapaxes(0, 1), 0)
    )
    return borrowed(
        cluster_variances, xp.where(cluster_variances.any() & (rounding > 0), rounding, variances)
    )


def make_prior(
    clusters: Clusters,
    is_present: AnyArray,
    class_weights: Float[AnyArray, " classes"],
    typical: Float[AnyArray, "classes d"],
    blur: Float[AnyArray, " d"],
    shrinkage: Float[AnyArray, " #classes"] | None,
    copies: Float[AnyArray, ""],
) -> Prior:
    """`shrinkage` is the prior's share in a component of its class's mean size, or None for "auto".

    Only the default takes the `blur`, and gives its own rows as many `copies` as the data's have.
    """
    xp = namespace(clusters)
    present = as_float(is_present, typical)
    if shrinkage is None:
        rows = (
            (AUTO_ROWS + AUTO_ROWS_PER_FEATURE * as_float(typical[0] > 0, typical).sum()) * copies * present
        )
        return Prior(
            rows,
            rows[..., None] * typical[:, None],
            blur[None] + MIN_AUTO_SHRINKAGE * typical,
        )
    # As in `fit_gaussian`, the target is pooled over the classes.
    pooled = safe_divide(clusters.squares.sum(axis=(0, 1)), clusters.seen.sum(axis=(0, 1)))
    amount = xp.minimum(shrinkage, MAX_SHRINKAGE)[:, None]
    rows = present * safe_divide(class_weights, present.sum(axis=1))[:, None] * amount / (1 - amount)
    scatter = rows[..., None] * xp.where(pooled > 0, pooled, typical[0])[None, None]
    return Prior(rows, scatter, xp.zeros_like(typical))
