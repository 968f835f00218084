"""The leading eigenpairs of `R R'`, for a stack of roots `R` whose `R' R` are covariances."""

from typing import Any

import numpy as np
from jaxtyping import Float

from bayes_jax._core import lapack
from bayes_jax._core.arrays import AnyArray, as_float, namespace, safe_divide
from bayes_jax._core.linalg import diagonal, falling_eigenpairs, outer
from bayes_jax._core.loops import repeat
from bayes_jax._core.products import matmul

MAX_SQUARE_FEATURES = 2048
MAX_DIRECT_SIZE = 256
"""For more rows than this, a few leading pairs are found by iteration, and `R R'` is never formed."""
SPARE_VECTORS, KRYLOV_DEPTH, MAX_RESTARTS, RITZ_TOLERANCE = 8, 4, 6, 1e-7


def roots_of(scatter: Float[AnyArray, "batch d d"]) -> Float[AnyArray, "batch d d"]:
    """Works on the correlations, so that no column's unit costs another its digits."""
    xp = namespace(scatter)
    deviations = diagonal(scatter) ** 0.5
    values, vectors = falling_eigenpairs(safe_divide(scatter, outer(deviations)))
    return xp.sqrt(xp.maximum(values, 0))[..., None] * vectors.mT * deviations[:, None]


def as_few_rows(roots: Float[AnyArray, "batch rows d"]) -> Float[AnyArray, "batch m d"]:
    """Roots of the same covariances, with no more rows than columns unless that would take too long."""
    return roots_of(matmul(roots.mT, roots)) if is_tall(*roots.shape[1:]) else roots


def is_tall(rows: float, features: int) -> bool:
    """Whether a `d × d` matrix is smaller than the rows, and quick to decompose."""
    return features < rows and features <= MAX_SQUARE_FEATURES


def first_vectors(roots: Float[AnyArray, "batch m d"], count: int) -> Float[AnyArray, "batch m k"]:
    """Where `leading_pairs` starts, if it is to find `count` pairs."""
    batch, rows, _ = roots.shape
    if not _is_iterated(roots, count + SPARE_VECTORS):
        return namespace(roots).zeros((batch, rows, min(count, rows)), roots.dtype)
    # A fixed seed keeps the fit a function of the rows alone.
    vectors = np.linalg.qr(np.random.default_rng(0).standard_normal((rows, count + SPARE_VECTORS)))[0]
    return namespace(roots).broadcast_to(vectors.astype(roots.dtype), (batch, *vectors.shape))


def leading_pairs(
    roots: Float[AnyArray, "batch m d"],
    weights: Float[AnyArray, "batch d"],
    guess: Float[AnyArray, "batch m k"],
) -> tuple[Float[AnyArray, "batch k"], Float[AnyArray, "batch m k"]]:
    """Those of `R diag(weights) R'`, largest first."""
    count = guess.shape[-1]
    if _is_iterated(roots, count):
        return _block_krylov(roots, as_float(weights, roots), guess)
    scaled = roots * as_float(weights, roots)[:, None] ** 0.5
    values, vectors = falling_eigenpairs(matmul(scaled, scaled.mT))
    return values[:, :count], vectors[..., :count]


def _is_iterated(roots: Float[AnyArray, "batch m d"], count: int) -> bool:
    return roots.shape[1] > max(MAX_DIRECT_SIZE, 2 * KRYLOV_DEPTH * count)


def _block_krylov(
    roots: Float[AnyArray, "batch m d"],
    weights: Float[AnyArray, "batch d"],
    vectors: Float[AnyArray, "batch m k"],
) -> tuple[Float[AnyArray, "batch k"], Float[AnyArray, "batch m k"]]:
    """Each call starts from the vectors of the call before, so a few restarts are enough."""
    xp = namespace(roots)
    count = vectors.shape[-1]
    tolerance = max(RITZ_TOLERANCE, 32 * float(np.finfo(roots.dtype).eps))
    orthonormal = np.linalg.qr if xp is np else lapack.qr

    def apply(block: Float[AnyArray, "batch m k"]) -> Float[AnyArray, "batch m k"]:
        return matmul(roots, weights[..., None] * matmul(roots.mT, block))

    def restart(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        _, basis, restarts_left = state
        images = apply(basis)
        for _ in range(KRYLOV_DEPTH - 1):
            block = orthonormal(xp.concatenate([basis, images[..., -count:]], axis=-1))[0][..., -count:]
            basis = xp.concatenate([basis, block], axis=-1)
            images = xp.concatenate([images, apply(block)], axis=-1)
        projected = matmul(basis.mT, images)
        values, mixing = (part[..., :count] for part in falling_eigenpairs(projected))
        is_steady = abs(values - diagonal(projected)[:, :count]) <= tolerance * abs(values)
        is_done = is_steady[:, : max(1, count - SPARE_VECTORS)].all()
        return values, matmul(basis, mixing), xp.where(is_done, 0, restarts_left - 1)

    first = vectors[:, 0], vectors, xp.asarray(MAX_RESTARTS, np.int32)
    return repeat(restart, lambda state: state[2] > 0, first)[:2]
