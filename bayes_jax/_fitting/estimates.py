"""Means and covariances from moments."""

from jaxtyping import Bool, Float

from bayes_jax._core.arrays import AnyArray, ArrayInput, as_array, namespace, safe_divide
from bayes_jax._core.checks import require
from bayes_jax._fitting.moments import Moments
from bayes_jax._fitting.shrinkage import shrink
from bayes_jax._models.covariance import structure_of


def estimate(
    moments: Moments, shrinkage: ArrayInput | str, ddof: ArrayInput, *, lightly: bool = False
) -> tuple[Float[AnyArray, "classes d"], Float[AnyArray, "stack ..."], Bool[AnyArray, ""]]:
    """The means, the shrunk covariances in the whitening's form, and whether the counts allow them."""
    structure, counts, scatter = structure_of(moments.covariance_type), moments.counts, moments.scatter
    xp = namespace(moments, ddof)
    valid = require(as_array(ddof, "ddof") >= 0, "ddof must be 0 or more.")
    class_dof = xp.maximum(counts - ddof, 0)
    dof = class_dof.sum(keepdims=True) if structure.tied else class_dof
    per_matrix = (-1,) + (1,) * (scatter.ndim - 1)
    valid &= require(
        (dof > 0) | (structure.form.diagonals(scatter) == 0).all(axis=-1),
        "A class's weights sum to no more than ddof. They count as repeated rows: "
        "scale them up, or pass ddof=0.",
    )
    valid &= require(
        class_dof.sum() > 0,
        "No class has more rows than ddof, so there is no spread to fit or for shrinkage to borrow.",
    )
    pooled = safe_divide(scatter.sum(axis=0), class_dof.sum())
    covariances = safe_divide(scatter, dof.reshape(per_matrix))
    if not structure.tied:
        covariances = xp.where((counts == 0).reshape(per_matrix), pooled, covariances)
    covariances = shrink(
        covariances, dof, structure.form.diagonals(pooled[None])[0], shrinkage, structure, lightly=lightly
    )
    return xp.where(counts[:, None] == 0, overall_mean(moments), moments.means), covariances, valid


def overall_mean(moments: Moments) -> Float[AnyArray, " d"]:
    """Taken so that a constant column stays exactly constant."""
    counts, means = moments.counts[:, None], moments.means
    pivot = means[namespace(moments).argmax(counts)]
    return pivot + safe_divide((counts * (means - pivot)).sum(axis=0), counts.sum())
