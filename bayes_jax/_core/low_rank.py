"""The algebra of `I + G G'`, for loadings `G` with few columns, in NumPy or JAX.

The squared distance of `z` is the least `|z - G t|² + |t|²` over `t`. That is the squared length of what is
left of `[z; 0]` once the columns of `[G; I]` are projected out. Woodbury's shorter `|z|² - |t|²` cancels when
the loadings are large, and this does not.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core import lapack
from bayes_jax._core.arrays import AnyArray, namespace, with_rank
from bayes_jax._core.linalg import cholesky, diagonal
from bayes_jax._core.products import matmul

MAX_DENSE_VALUES = 2**28
"""What has no low-rank form may expand the covariances to this many entries."""


def orthonormal_basis(loadings: Float[AnyArray, "*batch d r"]) -> Any:
    """The `Q` of `[G; I] = Q R`, as `(*batch, d + r, r)`. Its last `r` rows are `R⁻¹`."""
    xp = namespace(loadings)
    rank = loadings.shape[-1]
    identity = xp.zeros_like(loadings[..., :1, :]) + with_rank(
        np.eye(rank, dtype=loadings.dtype), loadings.ndim
    )
    stacked = xp.concatenate([loadings, identity], axis=-2)
    if xp is np:
        basis = np.linalg.qr(stacked)[0]
        return basis * np.sign(diagonal(basis[..., -rank:, :]))[..., None, :]
    # QR has no derivative here, so it only makes the columns nearly orthonormal. Cholesky does the rest.
    upper = lapack.qr(lax.stop_gradient(stacked))[1]
    rough = _over(stacked, upper * jnp.sign(diagonal(upper))[..., None])
    return _over(rough, lapack.cholesky(matmul(rough.mT, rough)).mT)


def _over(
    columns: Float[Array, "*batch n r"], upper: Float[Array, "*batch r r"]
) -> Float[Array, "*batch n r"]:
    return matmul(columns, lapack.invert_lower(upper.mT).mT)


def basis_log_dets(basis: Float[AnyArray, "*batch n r"]) -> Float[AnyArray, " *batch"]:
    """`-½ ln |I + G G'|`."""
    return namespace(basis).log(diagonal(basis[..., -basis.shape[-1] :, :])).sum(axis=-1)


def whitened(basis: Float[AnyArray, "*batch n r"], z: Float[AnyArray, "..."]) -> Any:
    """Maps the rows `(*batch, rows, d)` of `z` to `d + r` values that have their Mahalanobis length."""
    rank = basis.shape[-1]
    padded = namespace(z).pad(z, [(0, 0)] * (z.ndim - 1) + [(0, rank)])
    return padded - matmul(matmul(z, basis[..., :-rank, :]), basis.mT)


def solved(basis: Float[AnyArray, "n r"], z: Float[AnyArray, "*rows d"]) -> Float[AnyArray, "*rows d"]:
    """`(I + G G')⁻¹ z`. It projects twice, since a row's large part along `G` multiplies any error there."""
    rest = whitened(basis, z)
    return (rest - matmul(matmul(rest, basis), basis.T))[..., : z.shape[-1]]


def colored(
    loadings: Float[AnyArray, "*batch d r"], mixing: Float[AnyArray, "*batch r r"], white: Float[Array, "..."]
) -> Any:
    """Gives standard normal rows `(*batch, rows, d)` the covariance `I + G G'`. See `coloring_mix`."""
    return white + matmul(matmul(matmul(white, loadings), mixing), loadings.mT)


def coloring_mix(basis: Float[Array, "*batch n r"]) -> Float[Array, "*batch r r"]:
    """`X = (I + R)⁻¹`, for which `I + G X G'` is a square root of `I + G G'`."""
    rank = basis.shape[-1]
    inverse = basis[..., -rank:, :]
    plus_one = inverse + with_rank(jnp.eye(rank, dtype=basis.dtype), basis.ndim)
    return matmul(lapack.invert_lower(plus_one.mT).mT, inverse)


def dense_root(loadings: Float[AnyArray, "*batch d r"]) -> Any:
    """The Cholesky factor of `I + G G'`. It raises `ValueError` if that would be too large."""
    features = loadings.shape[-2]
    size = math.prod(loadings.shape[:-1]) * features
    if size > MAX_DENSE_VALUES:
        raise ValueError(
            f"This call needs each low-rank covariance as a {features:,} x {features:,} matrix, which makes "
            f"{size:,} entries; the limit is {MAX_DENSE_VALUES:,}. First use project, marginalize or "
            "select_classes. Scoring, gaps, gaussian_noise(std), sample and the bounds need no such matrix."
        )
    identity = with_rank(namespace(loadings).eye(features, dtype=loadings.dtype), loadings.ndim)
    return cholesky(identity + matmul(loadings, loadings.mT))
