"""Pooling and shrinkage of covariances that are a diagonal plus a few factors, and stay so."""

from typing import Any

from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, as_float, namespace, safe_divide
from bayes_jax._core.linalg import falling_eigenpairs, sum_of_squares
from bayes_jax._core.products import matmul
from bayes_jax._families.gaussian.shrinkage import balanced_amount, given_amount
from bayes_jax._families.low_rank.start import Factors
from bayes_jax._inputs.arrays import ArrayInput


def pool(separate: Factors, shared: Factors, amount: Float[AnyArray, ""]) -> Factors:
    """`(1 - amount) own + amount shared` has twice the factors. The weaker half joins the diagonal."""
    xp = namespace(separate, shared, amount)
    rank = separate.loadings.shape[-1]
    amount = as_float(amount, separate.variances)
    variances = (1 - amount) * separate.variances + amount * shared.variances
    borrowed = xp.broadcast_to(amount**0.5 * shared.loadings, separate.loadings.shape)
    both = xp.concatenate([(1 - amount) ** 0.5 * separate.loadings, borrowed], axis=-1)
    precisions = safe_divide(xp.ones_like(variances), variances)
    rotation = falling_eigenpairs(matmul(both.mT, both * precisions[..., None]))[1]
    dropped = sum_of_squares(matmul(both, rotation[..., rank:]), -1)
    return Factors(matmul(both, rotation[..., :rank]), variances + dropped)


def shrink(
    factors: Factors,
    dof: Float[AnyArray, " stack"],
    pooled: Float[AnyArray, "1 d"],
    shrinkage: ArrayInput | str,
    *,
    tied: bool,
) -> tuple[Factors, Any]:
    """`(1 - s) Σ + s diag(pooled)`, and `s`."""
    amount = given_amount(shrinkage, dof.shape, "one per covariance")
    if amount is None:
        amount = _least_squares_amount(factors, dof, pooled, tied)
    amount = as_float(amount, pooled).reshape(-1, 1)
    loadings, variances = factors.times(1 - amount)
    return Factors(loadings, variances + amount * pooled), amount


def _least_squares_amount(
    factors: Factors, dof: Float[AnyArray, " stack"], pooled: Float[AnyArray, "1 d"], tied: bool
) -> Float[AnyArray, " stack"]:
    """As for the other types, but only the entries that the factors and the diagonal can move have noise."""
    scaled = factors.times(safe_divide(namespace(pooled).ones_like(pooled), pooled))
    common = sum_of_squares(scaled.loadings, -1)
    diagonals = scaled.diagonals()
    products = (matmul(scaled.loadings.mT, scaled.loadings) ** 2).sum(axis=(1, 2))
    off_diagonal = products - (common**2).sum(axis=1)
    noise = diagonals.sum(axis=1) ** 2 - scaled.variances.sum(axis=1) ** 2 + off_diagonal
    noise -= (diagonals**2 - scaled.variances**2).sum(axis=1)
    distance = off_diagonal
    if not tied:  # The target of a tied covariance has the same diagonal.
        noise += 2 * (diagonals**2).sum(axis=1)
        distance = distance + ((diagonals - as_float(pooled > 0, pooled)) ** 2).sum(axis=1)
    return balanced_amount(noise, distance, dof, diagonals.max(axis=1))
