"""The whitened coordinates in which a projection is sought, and where the search starts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayes_jax._core import lapack
from bayes_jax._core.arrays import AnyArray, as_float, safe_divide
from bayes_jax._core.products import einsum, matmul
from bayes_jax._covariance.base import Covariance
from bayes_jax._covariance.dense import Dense

MAX_NARROW_FEATURES = 32
"""Up to here a search in all features is quick, so tied models take it too."""


class Space(NamedTuple):
    axes: Float[Array, "size d"]
    """A row's coordinates are its products with these."""
    means: Float[Array, "classes size"]
    covariances: Float[Array, "stack size size"]
    used: Bool[AnyArray, " size"]
    starts: Float[Array, "starts size dim"]


def search_space(
    means: Float[Array, "classes d"], covariance: Covariance, priors: Float[AnyArray, " classes"], dim: int
) -> Space:
    centered = (means - matmul(priors, means)[None]) * as_float(covariance.used, means)[None]
    is_wide = covariance.tied and means.shape[1] > MAX_NARROW_FEATURES
    return (_span_of_means if is_wide else _all_features)(centered, covariance, priors, dim)


def _span_of_means(
    means: Float[Array, "classes d"], covariance: Covariance, priors: Float[AnyArray, " classes"], dim: int
) -> Space:
    """With one covariance, only the span of the means tells classes apart. Fisher's axes are the start."""
    size = max(dim, min(means.shape))
    weighted = jnp.sqrt(priors)[:, None] * means
    left, values = _left_singular_vectors(covariance.whiten(weighted))
    values = jnp.pad(values, (0, max(0, size - len(values))))[:size]
    left = jnp.pad(left, ((0, 0), (0, max(0, size - left.shape[1]))))[:, :size]
    is_real = (values > 16 * jnp.finfo(values.dtype).eps * values[0])[:, None]
    real = jnp.where(is_real, safe_divide(matmul(left.T, weighted), values[:, None]), 0)
    # Where the means span too few directions, any others will do. These are drawn from the shared covariance.
    white = (
        jax.random.normal(jax.random.key(0), real.shape, real.dtype) * as_float(covariance.used, real)[None]
    )
    spare = covariance.color(white, jnp.zeros(size, jnp.int32))
    spare -= matmul(matmul(covariance.whiten(spare), covariance.whiten(real).T), real)
    spare = safe_divide(spare, jnp.linalg.norm(covariance.whiten(spare), axis=1, keepdims=True))
    directions = jnp.where(is_real, real, spare)
    whitened = covariance.whiten(directions)
    return Space(
        covariance.solve(directions),
        matmul(covariance.whiten(means), whitened.T),
        matmul(whitened, whitened.T)[None],
        is_real[:, 0] | (jnp.arange(size) < dim),
        jnp.eye(size, dim, dtype=means.dtype)[None],
    )


def _left_singular_vectors(matrix: Float[Array, "m n"]) -> tuple[Float[Array, "m k"], Float[Array, " k"]]:
    """Also gives the singular values. A QR factorization first drops the longer axis."""
    if matrix.shape[0] <= matrix.shape[1]:
        return lapack.svd(lapack.qr(matrix.T)[1].T)[:2]
    rotation, root = lapack.qr(matrix)
    left, values, _ = lapack.svd(root)
    return matmul(rotation, left), values


def _all_features(
    means: Float[Array, "classes d"], covariance: Covariance, priors: Float[AnyArray, " classes"], dim: int
) -> Space:
    roots = covariance.dense_colorings()
    whiten = Dense.inverse_roots(einsum("c,cij,ckj->ik", priors, roots, roots)[None])[0]
    means = matmul(means, whiten.T)
    roots = matmul(whiten, roots)
    covariances = matmul(roots, roots.mT)
    used = covariance.used
    return Space(whiten, means, covariances, used, _starts(means, covariances, priors, used, dim))


def _starts(
    means: Float[Array, "classes d"],
    covariances: Float[Array, "stack d d"],
    priors: Float[AnyArray, " classes"],
    used: Bool[AnyArray, " d"],
    dim: int,
) -> Float[Array, "3 d dim"]:
    """Returns the leading axes of three scatter matrices.

    They are the scatter of the means (Fisher's), that of the log-covariances, and the sum of both.
    """
    mean_scatter = einsum("c,ci,cj->ij", priors, means, means)
    variances, axes = lapack.eigh(covariances)
    logs = jnp.log(jnp.maximum(variances, jnp.finfo(variances.dtype).eps))
    covariance_scatter = einsum("cik,ck,cjk->ij", axes, priors[: len(logs), None] * logs**2 / 2, axes)
    # Each takes a little of the other, to order the axes that it leaves tied.
    blends = jnp.stack(
        [
            mean_scatter + 1e-3 * covariance_scatter,
            mean_scatter + covariance_scatter,
            1e-3 * mean_scatter + covariance_scatter,
        ]
    )
    return lapack.eigh(blends - jnp.diag(as_float(~used, blends))[None])[1][..., ::-1][..., :dim]
