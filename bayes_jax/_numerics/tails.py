"""Quantiles that JAX lacks."""

import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaincc
from jaxtyping import Array, Float

from bayes_jax._numerics.roots import bisect


def chi_square_upper_quantile(level: Float[Array, ""], dof: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The value exceeded with probability `level`. Infinite at level 0 or without degrees of freedom."""
    level, dof = lax.stop_gradient((level, dof))
    unbounded = (level <= 0) | (dof == 0)
    level, dof = jnp.where(level > 0, level, 0.5), jnp.maximum(dof, 1)
    ceiling = 2 * dof - 4 * jnp.log(level)  # Above the Laurent-Massart bound.
    steps = jnp.finfo(ceiling.dtype).nmant + 4
    _, quantile = bisect(lambda q: gammaincc(dof / 2, q / 2) < level, jnp.zeros_like(ceiling), ceiling, steps)
    return jnp.where(unbounded, jnp.inf, quantile)
