"""Shrinks covariances toward the pooled within-class variances, which keeps the fit free of units."""

from jaxtyping import Float

from bayes_jax._core.arrays import (
    AnyArray,
    ArrayInput,
    as_array,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import require
from bayes_jax._models.covariance import Structure

MIN_AUTO_SHRINKAGE = 1e-4
"""Relative to the class's own spread. Keeps duplicated columns invertible however many rows there are."""
MAX_FLOOR = 1e-2
"""Keeps that floor from flattening a rare class that is far wider than the pool."""


def shrink(
    covariances: Float[AnyArray, "stack ..."],
    dof: Float[AnyArray, " stack"],
    pooled: Float[AnyArray, " d"],
    shrinkage: ArrayInput | str,
    structure: Structure,
    *,
    lightly: bool = False,
) -> Float[AnyArray, "stack ..."]:
    """`(1 - s) Σ + s diag(pooled)`, for covariances that were estimated with `dof` degrees of freedom.

    `lightly` lets the target count for one row at most.
    """
    if isinstance(shrinkage, str):
        if shrinkage != "auto":
            raise ValueError(f"shrinkage must be a number from 0 to 1, or 'auto'; got {shrinkage!r}.")
        amount = _least_squares_amount(covariances, dof, pooled, structure)
    else:
        amount = widen(as_array(shrinkage, "shrinkage"))
        if amount.shape not in ((), dof.shape):
            raise ValueError(f"shrinkage must be a scalar, or one per covariance; got shape {amount.shape}.")
        allowed = (amount >= 0) & (amount <= 1)
        amount = nan_unless(require(allowed, "shrinkage must be from 0 to 1."), amount)
    if lightly:
        amount = namespace(amount, dof).minimum(amount, 1 / (dof + 1))
    amount = amount.reshape((-1,) + (1,) * (covariances.ndim - 1))
    return (1 - amount) * covariances + amount * structure.form.from_diagonals(pooled)


def _least_squares_amount(
    covariances: Float[AnyArray, "stack ..."],
    dof: Float[AnyArray, " stack"],
    pooled: Float[AnyArray, " d"],
    structure: Structure,
) -> Float[AnyArray, " stack"]:
    """The estimate's sampling variance over its squared distance from the target, in pooled units.

    That ratio minimizes the expected squared error. For Gaussian rows an entry's variance is
    `(S_ii S_jj + S_ij²) / dof`, so counts and second moments are all that it takes.
    """
    form, xp = structure.form, namespace(covariances, pooled)
    used = pooled > 0
    scaled = covariances * form.outer(xp.where(used, pooled, 1) ** -0.5)
    variances = form.diagonals(scaled)
    target = form.from_diagonals(used.astype(scaled.dtype))
    noise = form.outer(variances) + scaled**2
    if structure.tied:
        noise = noise * (1 - target)  # The target has the same diagonal.
    axes = tuple(range(1, scaled.ndim))
    noise, distance = noise.sum(axis=axes), dof * ((scaled - target) ** 2).sum(axis=axes)
    amount = xp.where(noise >= distance, 1, safe_divide(noise, distance))
    spread = variances.max(axis=-1)
    # Identical rows show no spread to go by: count the target as one more row.
    floor = xp.where(spread > 0, xp.minimum(MIN_AUTO_SHRINKAGE * spread, MAX_FLOOR), 1 / (dof + 1))
    return xp.minimum(xp.maximum(amount, floor), 1)
