"""Means and covariances from moments."""

from typing import NamedTuple

from jaxtyping import Bool, Float

from bayes_jax._core.arrays import AnyArray, as_float, is_concrete, namespace, safe_divide
from bayes_jax._core.checks import require
from bayes_jax._families.gaussian.moments import Moments
from bayes_jax._families.gaussian.shrinkage import blend, checked_pooling, pooled_dof, shrinkage_amount
from bayes_jax._inputs.arrays import ArrayInput, as_array

FEW_WEIGHTS = "A class's weights are worth no more rows than ddof. Give it more weight, or pass ddof=0."


class Estimates(NamedTuple):
    means: Float[AnyArray, "classes d"]
    covariances: Float[AnyArray, "stack ..."]
    """The covariances are pooled and shrunk, in the moments' layout."""
    valid: Bool[AnyArray, ""]
    """Whether the counts allow them."""
    shrinkage: Float[AnyArray, "..."]
    """The amount that was applied."""


def degrees_of_freedom(
    moments: Moments, ddof: ArrayInput
) -> tuple[Float[AnyArray, " stack"], Bool[AnyArray, ""]]:
    """The divisor of each scatter matrix, and whether the counts allow an estimate."""
    layout = moments.layout
    counts = moments.counts
    scatter = moments.scatter
    xp = namespace(moments, ddof)
    lost = as_array(ddof, "ddof")
    valid = require(lost >= 0, "ddof must be 0 or more.")
    class_dof = xp.maximum(counts - as_float(lost, counts), 0)
    dof = layout.pool(class_dof)
    valid &= require((dof > 0) | (layout.diagonals(scatter) == 0).all(axis=-1), FEW_WEIGHTS)
    valid &= require(
        class_dof.sum() > 0,
        "No class has more rows than ddof, so there is no spread to fit or for shrinkage to borrow.",
    )
    return dof, valid


def estimate(
    moments: Moments,
    shrinkage: ArrayInput | str,
    ddof: ArrayInput,
    pooling: ArrayInput = 0.0,
    *,
    within_em: bool = False,
) -> Estimates:
    """`within_em`, pooling and shrinkage are applied at every step, so each counts for one row at most."""
    layout = moments.layout
    counts = moments.counts
    scatter = moments.scatter
    xp = namespace(moments, ddof, pooling)
    share = checked_pooling(pooling)
    dof, valid = degrees_of_freedom(moments, ddof)
    pooled = safe_divide(scatter.sum(axis=0, keepdims=True), dof.sum())
    covariances = safe_divide(scatter, layout.per_matrix(dof))
    # A class with no rows borrows the pooled covariance.
    covariances = xp.where(layout.per_matrix(layout.pool(counts) == 0), pooled, covariances)
    if not layout.tied and (not is_concrete(share) or share > 0):
        share = xp.minimum(as_float(share, dof), 1 / (dof + 1)) if within_em else share
        covariances = blend(covariances, pooled, share, layout)
        dof = dof if within_em else pooled_dof(dof, share)
    variances = layout.diagonals(pooled)
    amount = shrinkage_amount(covariances, dof, variances, shrinkage, layout, within_em=within_em)
    covariances = blend(covariances, layout.from_diagonals(variances), amount, layout)
    return Estimates(filled_means(moments), covariances, valid & (share >= 0).all(), amount)


def filled_means(moments: Moments) -> Float[AnyArray, "classes d"]:
    """A class with no rows borrows the mean of all."""
    return namespace(moments).where(moments.counts[:, None] == 0, overall_mean(moments)[None], moments.means)


def overall_mean(moments: Moments) -> Float[AnyArray, " d"]:
    return weighted_mean(moments.means, moments.counts)


def weighted_mean(
    means: Float[AnyArray, "classes d"], counts: Float[AnyArray, " classes"]
) -> Float[AnyArray, " d"]:
    """The mean of all, measured from one class's mean, so that a constant column stays exactly constant."""
    pivot = namespace(means, counts).asarray(means)[counts.argmax()]
    return pivot + safe_divide((counts[:, None] * (means - pivot[None])).sum(axis=0), counts.sum())
