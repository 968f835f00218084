"""How well the rows determine estimated class shares."""

import numpy as np
from jaxtyping import Float

from bayes_jax._core import linalg
from bayes_jax._core.arrays import AnyArray, as_float, namespace, safe_divide
from bayes_jax._core.products import matmul

FIRM_DEVIATIONS = 3.0
"""A share stays at 0 from sample to sample if its gradient points outward by this many standard errors."""
MIN_PUSH = 1e-3
"""A share that only the prior holds above 0 also needs this much of a gradient. Less may be rounding."""


def share_errors(
    shares: Float[AnyArray, " classes"],
    old: Float[AnyArray, " classes"],
    gradient: Float[AnyArray, " classes"],
    curvature: Float[AnyArray, "classes classes"],
    total: Float[AnyArray, ""],
) -> tuple[Float[AnyArray, " classes"], Float[AnyArray, " classes"]]:
    """Returns the shares, with ties between classes settled by the `old` ones, and their standard errors.

    The gradient and the curvature are those of the mean log-likelihood of `total` rows, near its maximum.
    """
    xp = namespace(curvature)
    diagonal = linalg.diagonal(curvature)
    eps = float(np.finfo(curvature.dtype).eps)
    noise = xp.sqrt(xp.maximum(diagonal - gradient**2, 0) / total)
    is_firm = (old == 0) | (
        1 - gradient > FIRM_DEVIATIONS * noise + xp.where(shares == 0, 100 * eps, MIN_PUSH)
    )
    is_firm |= diagonal == 0
    scales = xp.where(is_firm, 0, xp.where(is_firm, 1, diagonal) ** -0.5)
    scaled = curvature * linalg.outer(scales) + linalg.diagonal_matrices(as_float(is_firm, diagonal))
    values, vectors = linalg.falling_eigenpairs(xp.nan_to_num(scaled))
    is_flat = values < max(1e-9, 32 * eps) * values[0]
    is_tied = (xp.where(is_flat[None], vectors, 0) ** 2).sum(axis=1) > 1e-4
    directions = vectors * scales[:, None]

    # This root of the inverse curvature loses its part along the sum of the shares, which is fixed.
    root = directions * xp.where(is_flat, 0, xp.where(is_flat, 1, values) ** -0.5)[None]
    of_sum = root.sum(axis=0)
    root -= safe_divide(matmul(root, of_sum), (of_sum**2).sum())[:, None] * of_sum[None]
    stderr = xp.sqrt((root**2).sum(axis=1) / total)
    # Away from a firm 0 the likelihood falls exponentially, at this scale.
    stderr = xp.where(is_firm, safe_divide(as_float(old > 0, diagonal), total * (1 - gradient)), stderr)
    flat_directions = xp.where(is_flat[None] & is_tied[:, None], directions, 0)
    return _nearest(shares, old, flat_directions), xp.where(is_tied, np.inf, stderr)


def _nearest(
    shares: Float[AnyArray, " classes"],
    old: Float[AnyArray, " classes"],
    directions: Float[AnyArray, "classes classes"],
) -> Float[AnyArray, " classes"]:
    """Moves along the columns of `directions` to lower `Σ shares² / old`, while no share turns negative."""
    xp = namespace(shares)
    eps = float(np.finfo(shares.dtype).eps)
    roots = xp.sqrt(xp.maximum(old, 1e-4 * old.max()))
    basis = directions / roots[:, None]
    basis = safe_divide(basis, xp.sqrt((basis**2).sum(axis=0, keepdims=True)))
    values, vectors = linalg.falling_eigenpairs(xp.nan_to_num(matmul(basis.T, basis)))
    along = matmul(vectors.T, matmul(basis.T, shares / roots))
    along = safe_divide(along, xp.where(values > 32 * eps * values[0], values, 0))
    move = -roots * matmul(basis, matmul(vectors, along))
    is_blocked = shares + move < -100 * eps
    length = xp.where(is_blocked, safe_divide(shares, -move), 1).min()
    moved = xp.maximum(shares + length * move, 0)
    return moved / moved.sum()
