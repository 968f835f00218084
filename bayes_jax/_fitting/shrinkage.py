"""Shrinks covariances toward the pooled within-class variances, which keeps the fit free of units."""

from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, namespace, nan_unless, safe_divide, widen
from bayes_jax._core.checks import require
from bayes_jax._core.layout import Layout
from bayes_jax._inputs.arrays import ArrayInput, as_array

MIN_AUTO_SHRINKAGE = 1e-4
"""Relative to the class's own variances, this keeps duplicated columns invertible however many the rows."""
MAX_FLOOR = 1e-2
"""This keeps that floor from flattening a rare class that is far wider than the pool."""


def shrink(
    covariances: Float[AnyArray, "stack ..."],
    dof: Float[AnyArray, " stack"],
    pooled: Float[AnyArray, "1 d"],
    shrinkage: ArrayInput | str,
    layout: Layout,
    *,
    within_em: bool = False,
) -> Float[AnyArray, "stack ..."]:
    """`(1 - s) Σ + s diag(pooled)`, for covariances that were estimated with `dof` degrees of freedom."""
    amount = layout.per_matrix(
        shrinkage_amount(covariances, dof, pooled, shrinkage, layout, within_em=within_em)
    )
    return (1 - amount) * covariances + amount * layout.from_diagonals(pooled)


def given_amount(
    shrinkage: ArrayInput | str, shape: tuple[int, ...], shape_in_words: str
) -> Float[AnyArray, "..."] | None:
    """The checked numbers, a scalar or of this `shape`, or None for "auto"."""
    if isinstance(shrinkage, str):
        if shrinkage != "auto":
            raise ValueError(f"shrinkage must be a number from 0 to 1, or 'auto'; got {shrinkage!r}.")
        return None
    amount = widen(as_array(shrinkage, "shrinkage"))
    if amount.shape not in ((), shape):
        raise ValueError(f"shrinkage must be a scalar, or {shape_in_words}; got shape {amount.shape}.")
    return nan_unless(require((amount >= 0) & (amount <= 1), "shrinkage must be from 0 to 1."), amount)


def shrinkage_amount(
    covariances: Float[AnyArray, "stack ..."],
    dof: Float[AnyArray, " stack"],
    pooled: Float[AnyArray, "1 d"],
    shrinkage: ArrayInput | str,
    layout: Layout,
    *,
    within_em: bool,
) -> Float[AnyArray, "..."]:
    """The checked `s`. `within_em`, it is applied at every step, so the target counts for one row at most."""
    amount = given_amount(shrinkage, dof.shape, "one per covariance")
    if amount is None:
        amount = _least_squares_amount(covariances, dof, pooled, layout)
    return namespace(amount, dof).minimum(amount, 1 / (dof + 1)) if within_em else amount


def _least_squares_amount(
    covariances: Float[AnyArray, "stack ..."],
    dof: Float[AnyArray, " stack"],
    pooled: Float[AnyArray, "1 d"],
    layout: Layout,
) -> Float[AnyArray, " stack"]:
    """The estimate's sampling variance over its squared distance from the target, in pooled units.

    That ratio minimizes the expected squared error. For Gaussian rows an entry's variance is
    `(S_ii S_jj + S_ij²) / dof`, so counts and second moments are all that it takes.
    """
    xp = namespace(covariances, pooled)
    used = pooled > 0
    scaled = covariances * layout.outer(xp.where(used, pooled, 1) ** -0.5)
    variances = layout.diagonals(scaled)
    target = layout.from_diagonals(used.astype(scaled.dtype))
    noise = layout.outer(variances) + scaled**2
    if layout.tied:
        noise = noise * (1 - target)  # The target has the same diagonal.
    axes = tuple(range(1, scaled.ndim))
    noise, distance = noise.sum(axis=axes), dof * ((scaled - target) ** 2).sum(axis=axes)
    amount = xp.where(noise >= distance, 1, safe_divide(noise, distance))
    widest = variances.max(axis=-1)
    # Identical rows show no variance to go by, so the target counts as one more row.
    floor = xp.where(widest > 0, xp.minimum(MIN_AUTO_SHRINKAGE * widest, MAX_FLOOR), 1 / (dof + 1))
    return xp.minimum(xp.maximum(amount, floor), 1)
