"""Quantiles that JAX lacks."""

import jax.numpy as jnp
from jax import lax
from jax.scipy.special import betainc, betaln, gammaincc
from jaxtyping import Array, Float

from bayes_jax._core.roots import bisect

LOG_TINY = -70.0
"""Below this, a tail comes from the start of its continued fraction, since it would underflow."""


def chi_square_upper_quantile(
    log_level: Float[Array, ""], dof: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """Returns the value exceeded with probability `exp(log_level)`. It is infinite if that or `dof` is 0."""
    log_level, dof = lax.stop_gradient((log_level, dof))
    unbounded = (log_level == -jnp.inf) | (dof == 0)
    log_level = jnp.where(log_level > -jnp.inf, log_level, -1)
    half = jnp.maximum(dof, 1) / 2
    ceiling = 2 * half - 2 * log_level  # This is above the Laurent-Massart bound on half the quantile.

    def is_past(x: Array) -> Array:
        far = half * jnp.log(x) - x - lax.lgamma(half) - jnp.log(x + 1 - half + (half - 1) / (x + 3 - half))
        return jnp.where(
            log_level > LOG_TINY, gammaincc(half, x) < jnp.exp(log_level), (x > half) & (far < log_level)
        )

    _, quantile = bisect(is_past, jnp.zeros_like(ceiling), ceiling, jnp.finfo(ceiling.dtype).nmant + 4)
    return jnp.where(unbounded, jnp.inf, 2 * quantile)


def student_upper_quantile(
    log_level: Float[Array, ""], dof: Float[Array, "..."], df: Float[Array, "..."]
) -> Float[Array, "..."]:
    """Like `chi_square_upper_quantile`, for the squared distance of a Student-t row of `dof` features."""
    log_level, dof, df = lax.stop_gradient((log_level, *jnp.broadcast_arrays(dof, df)))
    gaussian = chi_square_upper_quantile(log_level, dof)
    # The incomplete beta function loses digits at large `df`, where Bartlett's correction is exact enough.
    bartlett = df > (30 if df.dtype == jnp.float32 else 3000) * (dof + 10)
    ceiling = (2 * dof + 2 - 4 * jnp.where(log_level > -jnp.inf, log_level, -1)) / df
    a = jnp.where(bartlett, 1, df) / 2
    b = jnp.maximum(dof, 1) / 2

    def is_past(log_ratio: Array) -> Array:
        x = jnp.exp(-log_ratio)
        far = (
            b * jnp.log(-jnp.expm1(-log_ratio))
            - a * log_ratio
            - betaln(a, b)
            - jnp.log(a - a * (a + b) * x / (a + 1))
        )
        return jnp.where(log_level > LOG_TINY, betainc(a, b, x) < jnp.exp(log_level), far < log_level)

    _, log_ratio = bisect(is_past, jnp.zeros_like(ceiling), ceiling, jnp.finfo(df.dtype).nmant + 4)
    log_ratio = jnp.where(bartlett, gaussian / (df + dof / 2 - 1), log_ratio)
    return jnp.where(gaussian == jnp.inf, gaussian, df * jnp.expm1(log_ratio))
