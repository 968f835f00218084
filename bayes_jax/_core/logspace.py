"""Sums and normal probabilities that stay finite, in value and gradient, where they would underflow."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float

from bayes_jax._core.arrays import safe_log


def log_sum_exp(terms: Float[Array, "..."], axis: int | None = None) -> Float[Array, "..."]:
    """Like `logsumexp`, but the gradient is 0, not NaN, where no term is above minus infinity."""
    top = lax.stop_gradient(terms).max(axis, keepdims=True, initial=-jnp.inf)
    top = jnp.where(jnp.isfinite(top), top, 0)
    return safe_log(jnp.exp(terms - top).sum(axis)) + top.squeeze(axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def largest(values: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """`values.max(axis)`, with the derivative of the first largest value.

    JAX finds that value by comparing each with the result. XLA may compute it twice, round it in two ways,
    and so lose the derivative.
    """
    return values.max(axis)


@largest.defjvp
def _largest_jvp(axis: int, primals: Any, tangents: Any) -> Any:
    (values,), (changes,) = primals, tangents
    places = lax.broadcasted_iota(jnp.int32, values.shape, axis % values.ndim)
    is_first = places == jnp.expand_dims(lax.argmax(values, axis % values.ndim, jnp.int32), axis)
    return largest(values, axis), jnp.where(is_first, changes, 0).sum(axis)


def log_normal_cdf(z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return log_ndtr(z, series_order=8)  # The default series is good to 4e-9 only.


def log_normal_mass(low: Float[Array, "*shape"], high: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns `ln P(low < Z < high)` for a standard normal `Z`. Both ends must be finite."""
    mirrored = low + high > 0  # The lower tail is the precise one.
    near, far = jnp.where(mirrored, -low, high), jnp.where(mirrored, -high, low)
    log_near = log_normal_cdf(near)
    return log_near + safe_log(jnp.maximum(-jnp.expm1(log_normal_cdf(far) - log_near), 0))


def safe_sqrt(value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The square root, with a zero gradient at 0. Values that rounding took below 0 count as 0."""
    zero = value <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, value)))


def log_gamma_ratio(base: Float[Array, "..."], step: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns `ln Γ(base + step) - ln Γ(base) - step ln base`.

    For a large `base` those terms would cancel, so Stirling's series is used there.
    """

    base, step = jnp.broadcast_arrays(base, step)

    def remainder(z: Array) -> Array:
        series = jnp.array([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], z.dtype)
        return jnp.polyval(series, z**-2) / z

    small = jnp.where(base < 10, base, 1)
    large = jnp.where(base < 10, 10, base)
    direct = lax.lgamma(small + step) - lax.lgamma(small) - step * jnp.log(small)
    stirling = (
        (large + step - 0.5) * jnp.log1p(step / large) - step + remainder(large + step) - remainder(large)
    )
    return jnp.where(base < 10, direct, stirling)
