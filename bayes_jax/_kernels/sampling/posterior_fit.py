"""A Gaussian that resembles each class's posterior of the noise `u`, for placing draws."""

from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.arrays import as_float
from bayes_jax._core.linalg import cholesky, diagonal, diagonal_matrices, invert_lower
from bayes_jax._core.products import einsum, matmul
from bayes_jax._kernels.sampling.channel import Channel
from bayes_jax._kernels.sampling.shapes import Site

NEWTON_STEPS = 4
"""The first finds the mode. Each of the others removes nearly all of the rounding that is left."""

Vectors: TypeAlias = Float[Array, "classes features"]
Matrices: TypeAlias = Float[Array, "classes features features"]


class PosteriorFit(NamedTuple):
    mode: Vectors
    residuals: Vectors
    """The true row at the mode, less the class's mean.

    They are summed apart from the mode, whose last digit may span the whole class if the noise is wide.
    """
    precision_root: Matrices
    """The Cholesky factor of the precision."""
    coloring: Matrices
    """The transpose of its inverse."""


def fit_posterior(channel: Channel, factors: Matrices, residuals: Vectors) -> PosteriorFit:
    """Fits a proposal, with no derivatives, as if the noise were Gaussian. `residuals` are the center's."""
    root, factors, residuals = lax.stop_gradient((channel.root, factors, residuals))
    shape = channel.shape
    free = as_float(channel.free, residuals)[None]
    slopes = matmul(factors, root)
    curvature = matmul(slopes.mT, slopes)
    # This keeps the factorization alive where the classes are far narrower than the noise.
    curvature += diagonal_matrices(4 * float(jnp.finfo(slopes.dtype).eps) * diagonal(curvature))

    def solve(site: Site, mode: Vectors, residuals: Vectors, steps: int) -> PosteriorFit:
        precision_root = cholesky(curvature + diagonal_matrices(site.precision))
        inverse = invert_lower(precision_root)

        def newton_step(_: Array, state: tuple[Vectors, Vectors]) -> tuple[Vectors, Vectors]:
            mode, residuals = state
            pull = site.shift - site.precision * mode - _times(slopes.mT, _times(factors, residuals))
            step = _times(inverse.mT, _times(inverse, pull)) * free
            return mode + step, residuals + matmul(step, root.T)

        mode, residuals = lax.fori_loop(0, steps, newton_step, (mode, residuals))
        return PosteriorFit(mode, residuals, precision_root, inverse.mT)

    def refine(_: Array, state: tuple[Site, PosteriorFit]) -> tuple[Site, PosteriorFit]:
        site, fit = state
        site = lax.stop_gradient(shape.refine(site, fit.mode, jnp.square(fit.coloring).sum(axis=2)))
        return site, solve(site, fit.mode, fit.residuals, 1)

    zeros = jnp.zeros_like(residuals)
    # From a wide start, heavy-tailed noise gets the blame for an outlier, if it deserves it.
    site = Site(zeros + (1e-4 if shape.refinements else 1), zeros)
    fit = solve(site, zeros, residuals, NEWTON_STEPS)
    return lax.fori_loop(0, shape.refinements, refine, (site, fit))[1] if shape.refinements else fit


def _times(matrices: Matrices, vectors: Vectors) -> Vectors:
    return einsum("cij,cj->ci", matrices, vectors)
