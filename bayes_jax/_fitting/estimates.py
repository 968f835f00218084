"""Means and covariances from moments."""

from jaxtyping import Bool, Float

from bayes_jax._core.arrays import AnyArray, as_float, namespace, safe_divide
from bayes_jax._core.checks import require
from bayes_jax._fitting.moments import Moments
from bayes_jax._fitting.shrinkage import shrink
from bayes_jax._inputs.arrays import ArrayInput, as_array

FEW_WEIGHTS = (
    "A class's weights sum to no more than ddof. They count as repeated rows: scale them up, or pass ddof=0."
)


def estimate(
    moments: Moments, shrinkage: ArrayInput | str, ddof: ArrayInput, *, within_em: bool = False
) -> tuple[Float[AnyArray, "classes d"], Float[AnyArray, "stack ..."], Bool[AnyArray, ""]]:
    """The means, the shrunk covariances in the moments' layout, and whether the counts allow them."""
    layout, counts, scatter = moments.layout, moments.counts, moments.scatter
    xp = namespace(moments, ddof)
    lost = as_array(ddof, "ddof")
    valid = require(lost >= 0, "ddof must be 0 or more.")
    class_dof = xp.maximum(counts - as_float(lost, counts), 0)
    dof = layout.pool(class_dof)
    valid &= require(
        (dof > 0) | (layout.diagonals(scatter) == 0).all(axis=-1),
        FEW_WEIGHTS,
    )
    valid &= require(
        class_dof.sum() > 0,
        "No class has more rows than ddof, so there is no spread to fit or for shrinkage to borrow.",
    )
    pooled = safe_divide(scatter.sum(axis=0, keepdims=True), class_dof.sum())
    covariances = safe_divide(scatter, layout.per_matrix(dof))
    # A class with no rows borrows the pooled covariance.
    covariances = xp.where(layout.per_matrix(layout.pool(counts) == 0), pooled, covariances)
    covariances = shrink(covariances, dof, layout.diagonals(pooled), shrinkage, layout, within_em=within_em)
    return xp.where(counts[:, None] == 0, overall_mean(moments)[None], moments.means), covariances, valid


def overall_mean(moments: Moments) -> Float[AnyArray, " d"]:
    """It is measured from one class's mean, so that a constant column stays exactly constant."""
    counts, means = moments.counts[:, None], moments.means
    pivot = means[namespace(moments).argmax(counts)]
    return pivot + safe_divide((counts * (means - pivot[None])).sum(axis=0), counts.sum())
