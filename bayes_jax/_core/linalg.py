"""Factorizations and checks of matrices, in NumPy or JAX, that give NaN instead of raising."""

import contextlib

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Inexact

from bayes_jax._core import lapack
from bayes_jax._core.arrays import SameArray, namespace


def diagonal(matrices: Inexact[SameArray, "*batch d d"]) -> Inexact[SameArray, "*batch d"]:
    """As a strided slice, which XLA fuses; `jnp.diagonal` is a gather."""
    size = matrices.shape[-1]
    return matrices.reshape(*matrices.shape[:-2], size * size)[..., :: size + 1]


def is_symmetric(matrices: Float[SameArray, "*batch d d"]) -> Bool[SameArray, " *batch"]:
    """Whether each correlation is within 1e-3 of its mirror image."""
    deviations = abs(diagonal(matrices)) ** 0.5
    allowed = 1e-3 * deviations[..., None] * deviations[..., None, :]
    return (abs(matrices - matrices.mT) <= allowed).all(axis=(-2, -1))


def cholesky(matrices: Float[SameArray, "*batch d d"]) -> Float[SameArray, "*batch d d"]:
    """Lower factors of the symmetric parts; NaN for each matrix that is not positive definite."""
    if namespace(matrices) is jnp:
        return lapack.cholesky((matrices + matrices.mT) / 2)
    factors = np.full_like(matrices, np.nan)
    for index in np.ndindex(matrices.shape[:-2]):
        with contextlib.suppress(np.linalg.LinAlgError):
            factors[index] = np.linalg.cholesky((matrices[index] + matrices[index].T) / 2)
    return factors


def invert_lower(factors: Float[SameArray, "*batch d d"]) -> Float[SameArray, "*batch d d"]:
    if namespace(factors) is jnp:
        return lapack.invert_lower(factors)
    # As an upper triangle it is solved without pivoting, which keeps the result free of units.
    return np.linalg.inv(factors.mT).mT
