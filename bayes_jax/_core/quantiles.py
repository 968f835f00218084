"""Quantiles that JAX lacks."""

import jax.numpy as jnp
from jax import lax
from jax.scipy.special import betainc, gammaincc
from jaxtyping import Array, Float

from bayes_jax._core.roots import bisect


def chi_square_upper_quantile(level: Float[Array, ""], dof: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the value exceeded with probability `level`. It is infinite if `level` or `dof` is 0."""
    level, dof = lax.stop_gradient((level, dof))
    unbounded = (level <= 0) | (dof == 0)
    level, dof = jnp.where(level > 0, level, 0.5), jnp.maximum(dof, 1)
    ceiling = 2 * dof - 4 * jnp.log(level)  # This is above the Laurent-Massart bound.
    steps = jnp.finfo(ceiling.dtype).nmant + 4
    _, quantile = bisect(lambda q: gammaincc(dof / 2, q / 2) < level, jnp.zeros_like(ceiling), ceiling, steps)
    return jnp.where(unbounded, jnp.inf, quantile)


def student_upper_quantile(
    level: Float[Array, ""], dof: Float[Array, "..."], df: Float[Array, "..."]
) -> Float[Array, "..."]:
    """Like `chi_square_upper_quantile`, for the squared distance of a Student-t row of `dof` features."""
    level, dof, df = lax.stop_gradient((level, *jnp.broadcast_arrays(dof, df)))
    gaussian = chi_square_upper_quantile(level, dof)
    # The incomplete beta function loses digits at large `df`, where Bartlett's correction is exact enough.
    bartlett = df > (30 if df.dtype == jnp.float32 else 3000) * (dof + 10)
    ceiling = (2 * dof + 2 - 4 * jnp.log(jnp.where(level > 0, level, 0.5))) / df

    def is_past(log_ratio: Array) -> Array:
        return betainc(jnp.where(bartlett, 1, df) / 2, jnp.maximum(dof, 1) / 2, jnp.exp(-log_ratio)) < level

    _, log_ratio = bisect(is_past, jnp.zeros_like(ceiling), ceiling, jnp.finfo(df.dtype).nmant + 4)
    log_ratio = jnp.where(bartlett, gaussian / (df + dof / 2 - 1), log_ratio)
    return jnp.where(gaussian == jnp.inf, gaussian, df * jnp.expm1(log_ratio))
