"""Factorizations and checks of matrices, in NumPy or JAX, that give NaN instead of raising."""

import math
from typing import cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Inexact, Shaped

from bayes_jax._core import lapack
from bayes_jax._core.arrays import SameArray, as_float, namespace, with_rank
from bayes_jax._core.products import matmul

MAX_SOLVED_BLOCK = 48


def diagonal(matrices: Inexact[SameArray, "*batch d d"]) -> Inexact[SameArray, "*batch d"]:
    """Takes a strided slice, which XLA fuses. `jnp.diagonal` would be a gather."""
    size = matrices.shape[-1]
    return cast(SameArray, matrices.reshape(*matrices.shape[:-2], size * size)[..., :: size + 1])


def is_symmetric(matrices: Float[SameArray, "*batch d d"]) -> Bool[SameArray, " *batch"]:
    """Whether each correlation is within 1e-3 of its mirror image."""
    deviations = namespace(matrices).abs(diagonal(matrices)) ** 0.5
    allowed = 1e-3 * deviations[..., None] * deviations[..., None, :]
    return (abs(matrices - matrices.mT) <= allowed).all(axis=(-2, -1))


def symmetric_part(matrices: Float[SameArray, "*batch d d"]) -> Float[SameArray, "*batch d d"]:
    """The sum of an entry and its mirror image might overflow, and their difference does not."""
    return cast(SameArray, matrices + (matrices.mT - matrices) / 2)


def cholesky(matrices: Float[SameArray, "*batch d d"]) -> Float[SameArray, "*batch d d"]:
    """Lower factors of the symmetric parts; NaN for each matrix that is not positive definite."""
    if namespace(matrices) is jnp:
        return cast(SameArray, lapack.cholesky(jnp.asarray(symmetric_part(matrices))))
    stack = (matrices + matrices.mT).reshape(math.prod(matrices.shape[:-2]), *matrices.shape[-2:])
    stack /= 2
    return cast(SameArray, _cholesky_on_host(np.asarray(stack)).reshape(matrices.shape))


def _cholesky_on_host(stack: Float[np.ndarray, "stack d d"]) -> Float[np.ndarray, "stack d d"]:
    """NumPy refuses a whole stack for one bad matrix, so the bad ones are found by halving it."""
    try:
        return np.linalg.cholesky(stack)
    except np.linalg.LinAlgError:
        if len(stack) == 1:
            return np.full_like(stack, np.nan)
    return np.concatenate([_cholesky_on_host(half) for half in np.array_split(stack, 2)])


def invert_lower(factors: Float[SameArray, "*batch d d"]) -> Float[SameArray, "*batch d d"]:
    if namespace(factors) is jnp:
        return cast(SameArray, lapack.invert_lower(jnp.asarray(factors)))
    inverses = np.zeros(factors.shape, factors.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        _invert_by_blocks(np.asarray(factors), inverses)
    return cast(SameArray, inverses)


def inverse_cholesky(matrices: Float[SameArray, "*batch d d"]) -> Float[SameArray, "*batch d d"]:
    """The inverses of `cholesky`'s factors."""
    if namespace(matrices) is jnp:
        return cast(SameArray, lapack.inverse_cholesky(jnp.asarray(symmetric_part(matrices))))
    return invert_lower(cholesky(matrices))


def _invert_by_blocks(factors: Float[np.ndarray, "*batch d d"], out: Float[np.ndarray, "*batch d d"]) -> None:
    """NumPy has no triangular solver, and its general one does four times the work of this."""
    if factors.shape[-1] <= MAX_SOLVED_BLOCK:
        # As an upper triangle it is solved without pivoting, which keeps the result free of units.
        out[...] = np.linalg.inv(factors.mT).mT
        return
    top = slice(factors.shape[-1] // 2)
    bottom = slice(factors.shape[-1] // 2, None)
    _invert_by_blocks(factors[..., top, top], out[..., top, top])
    _invert_by_blocks(factors[..., bottom, bottom], out[..., bottom, bottom])
    out[..., bottom, top] = -matmul(
        out[..., bottom, bottom], matmul(factors[..., bottom, top], out[..., top, top])
    )


def falling_eigenpairs(
    matrices: Float[SameArray, "*batch d d"],
) -> tuple[Float[SameArray, "*batch d"], Float[SameArray, "*batch d d"]]:
    """Eigenvalues of symmetric matrices, largest first, and vectors as columns. It has no derivative."""
    values, vectors = np.linalg.eigh(matrices) if namespace(matrices) is np else lapack.eigh(matrices)
    return cast(SameArray, values[..., ::-1]), cast(SameArray, vectors[..., ::-1])


def sum_of_squares(values: Float[SameArray, "..."], axis: int) -> Float[SameArray, "..."]:
    if namespace(values) is jnp:
        return cast(SameArray, (values**2).sum(axis=axis))
    # NumPy would write out the squares, and sums a short axis slowly.
    moved = np.moveaxis(np.asarray(values), axis, -1)
    return cast(SameArray, np.einsum("...i,...i->...", moved, moved))


def outer(vectors: Shaped[SameArray, "*batch d"]) -> Shaped[SameArray, "*batch d d"]:
    """`v v'` for each vector. For flags, it marks the entries whose row and column are both set."""
    return cast(SameArray, vectors[..., :, None] * vectors[..., None, :])


def diagonal_matrices(values: Float[SameArray, "*batch d"]) -> Float[SameArray, "*batch d d"]:
    identity = np.eye(values.shape[-1], dtype=values.dtype)
    return cast(SameArray, values[..., None] * with_rank(identity, values.ndim + 1))


def semidefinite_root(
    matrices: Float[SameArray, "*batch d d"], dtype: np.dtype
) -> Float[SameArray, "*batch d d"]:
    """Factors matrices that may be singular, by first adding what rounding to `dtype` may have taken off."""
    xp = namespace(matrices)
    variances = diagonal(matrices)
    slack = xp.where(variances == 0, 1, 4 * matrices.shape[-1] * float(np.finfo(dtype).eps) * variances)
    return cholesky(matrices + diagonal_matrices(slack)) * as_float(variances != 0, matrices)[..., None]


def is_covariance(matrices: Float[SameArray, "*batch d d"], dtype: np.dtype) -> Bool[SameArray, " *batch"]:
    """Whether each matrix is symmetric and positive semidefinite, to the precision of `dtype`."""
    constants_are_uncorrelated = (outer(diagonal(matrices) != 0) | (matrices == 0)).all(axis=(-2, -1))
    has_root = namespace(matrices).isfinite(semidefinite_root(matrices, dtype)).all(axis=(-2, -1))
    return constants_are_uncorrelated & is_symmetric(matrices) & has_root
