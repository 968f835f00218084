"""Shrinks covariances toward the pooled within-class variances, which keeps the fit free of units."""

import numpy as np
from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, in_common_dtype, namespace, nan_unless, safe_divide, widen
from bayes_jax._core.checks import require
from bayes_jax._core.layout import Layout
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import Names

MIN_AUTO_SHRINKAGE = 1e-4
"""Relative to the class's own variances, this keeps duplicated columns invertible however many the rows."""
MAX_FLOOR = 1e-2
"""This keeps that floor from flattening a rare class that is far wider than the pool."""


def blend(
    covariances: Float[AnyArray, "stack ..."],
    target: Float[AnyArray, "1 ..."],
    amount: Float[AnyArray, "..."],
    layout: Layout,
) -> Float[AnyArray, "stack ..."]:
    """`(1 - amount) Σ + amount target`."""
    if namespace(covariances, target, amount) is np and not amount.any():
        return covariances
    covariances, target, amount = in_common_dtype(covariances, target, layout.per_matrix(amount))
    return (1 - amount) * covariances + amount * target


def checked_pooling(pooling: ArrayInput) -> Float[AnyArray, ""]:
    amount = None if pooling is None or isinstance(pooling, str) else widen(as_array(pooling, "pooling"))
    if amount is None or amount.ndim:
        raise ValueError(f"pooling must be one number from 0 to 1; got {pooling!r}.")
    return nan_unless(require((amount >= 0) & (amount <= 1), "pooling must be from 0 to 1."), amount)


def pooled_dof(dof: Float[AnyArray, " stack"], pooling: Float[AnyArray, "..."]) -> Float[AnyArray, " stack"]:
    """The degrees of freedom that would give a class's own covariance as little noise as its pooled one."""
    dof, pooling = in_common_dtype(dof, pooling)
    xp = namespace(dof, pooling)
    noise = (1 - pooling) ** 2 / xp.maximum(dof, 1) + pooling * (2 - pooling) / xp.maximum(dof.sum(), 1)
    return xp.where(pooling > 0, 1 / noise, dof)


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


def shared_amount(shrinkage: ArrayInput | str, counts: Float[AnyArray, " classes"]) -> ArrayInput | str:
    """The shrinkage of the pooled covariance, where each class may have been given its own."""
    amount = given_amount(shrinkage, counts.shape, "one per covariance")
    if amount is None or amount.ndim == 0:
        return shrinkage
    amount, counts = in_common_dtype(amount, counts)
    return safe_divide((amount * counts).sum(), counts.sum()).clip(max=1)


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
    return balanced_amount(
        noise.sum(axis=axes), ((scaled - target) ** 2).sum(axis=axes), dof, variances.max(axis=-1)
    )


def balanced_amount(
    noise: Float[AnyArray, " stack"],
    distance: Float[AnyArray, " stack"],
    dof: Float[AnyArray, " stack"],
    widest: Float[AnyArray, " stack"],
) -> Float[AnyArray, " stack"]:
    """`noise / (dof * distance)`, from its floor up to 1. `widest` is the largest scaled variance."""
    xp = namespace(noise, distance, dof)
    distance = dof * distance
    amount = xp.where(noise >= distance, 1, safe_divide(noise, distance))
    # Identical rows show no variance to go by, so the target counts as one more row.
    floor = xp.where(widest > 0, xp.minimum(MIN_AUTO_SHRINKAGE * widest, MAX_FLOOR), 1 / (dof + 1))
    return xp.minimum(xp.maximum(amount, floor), 1)


def by_class(shrinkage: NamedInput | str, labels: Names) -> ArrayInput | str:
    return shrinkage if isinstance(shrinkage, str) else by_name(shrinkage, "shrinkage", labels)
