"""The Poisson distribution, in forms that keep their digits at large counts."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_jax._core.arrays import safe_log, variation

STIRLING_COUNT = 16
"""From this count on, four terms of Stirling's series are exact in float64."""
LARGE_RATE = 1000
"""Above this rate, JAX's sampler loses digits in float32, and the normal expansion is the more exact."""
TAIL_EXPONENTS = np.array([0.01, 0.025, 0.06, 0.14, 0.3, 0.5, 0.7, 0.85, 0.95])
"""The values of `t` in `surprisal_cumulants`."""
LOG_RATES = np.linspace(-88, 6, 8 * 94 + 1)
"""The cumulants are tabulated here."""


def log_ratio(
    value: Float[Array, "..."], base: Float[Array, "..."], difference: Float[Array, "..."]
) -> Float[Array, "..."]:
    """`ln(value / base)` for positive numbers. Where they are near, their `difference` has more digits."""
    is_near = abs(difference) < base / 2
    near = jnp.log1p(jnp.where(is_near, difference, 0) / jnp.where(is_near, base, 1))
    return jnp.where(is_near, near, jnp.log(value) - jnp.log(base))


def log_factorial(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`ln x!`, which is exact at 0 and 1, where the rounding of `lgamma` would add up over many columns."""
    logs = lax.lgamma(x + 1)
    return jnp.where((x == 0) | (x == 1), variation(logs), logs)


def log_poisson(x: Float[Array, "*shape"], rates: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`x ln λ - λ - ln x!`. For a large count those terms would cancel, so the deviance is used there."""
    is_large = (x >= STIRLING_COUNT) & (rates > 0)
    small = jnp.where(is_large, 0, x)
    direct = small * safe_log(jnp.where((rates == 0) & (small == 0), 1, rates)) - log_factorial(small)
    large, rate = jnp.where(is_large, x, STIRLING_COUNT), jnp.where(is_large, rates, STIRLING_COUNT)
    series = jnp.polyval(jnp.array([-1 / 1680, 1 / 1260, -1 / 360, 1 / 12], x.dtype), (1 / large) ** 2)
    deviance = large * log_ratio(large, rate, large - rate) - (large - rate)
    stirling = -deviance - jnp.log(2 * np.pi * large) / 2 - series / large
    return jnp.where(is_large, stirling, direct - rates)


def draw_poisson(key: PRNGKeyArray, rates: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """One count for each rate. It has no derivative."""
    rates = lax.stop_gradient(rates)
    small_key, large_key = jax.random.split(key)
    # JAX's sampler takes only this kind of key.
    small_key = jax.random.wrap_key_data(jax.random.bits(small_key, (2,), jnp.uint32), impl="threefry2x32")
    is_small = rates <= LARGE_RATE
    with jax.numpy_dtype_promotion("standard"):
        small = jax.random.poisson(small_key, jnp.where(is_small, rates, 0)).astype(rates.dtype)
    # This is the expansion of the quantile in Giles (2016), whose error is of the order of 1 / rate.
    z = jax.random.normal(large_key, rates.shape, rates.dtype)
    root = jnp.sqrt(rates)
    whole = jnp.floor(rates)
    offset = (rates - whole) + root * z + (2 + z**2) / 6 - z * (2 + z**2) / (72 * root)
    return jnp.where(is_small, small, whole + jnp.floor(offset))


def surprisal_cumulants(rates: Float[Array, "*shape"]) -> Float[Array, "*shape exponents"]:
    """`ln Σ p(x)^(1-t)` for each of the `TAIL_EXPONENTS`. It has no derivative."""
    rates = lax.stop_gradient(rates)
    logs = jnp.log(rates)[..., None]
    table = jnp.asarray(_cumulant_table(), rates.dtype)
    low, high = LOG_RATES[[0, -1]].tolist()
    place = (jnp.clip(logs, low, high) - low) * ((len(table) - 1) / (high - low))
    below = jnp.minimum(jnp.floor(place), len(table) - 2)
    index = below[..., 0].astype(jnp.int32)
    inside = table[index] + (place - below) * (table[index + 1] - table[index])
    # Beyond the table the counts are nearly normal, and their spread grows as the root of the rate.
    slopes = jnp.broadcast_to((TAIL_EXPONENTS / 2).astype(rates.dtype), inside.shape)
    return jnp.where(rates[..., None] == 0, 0, inside + slopes * jnp.maximum(logs - high, 0))


@functools.cache
def _cumulant_table() -> Float[np.ndarray, "rates exponents"]:
    counts = np.arange(4 * math.ceil(math.exp(LOG_RATES[-1])))
    log_factorials = np.log(np.maximum(counts, 1)).cumsum()
    logs = counts * LOG_RATES[:, None] - np.exp(LOG_RATES)[:, None] - log_factorials
    return np.stack([np.log(np.exp(np.maximum((1 - t) * logs, -99)).sum(axis=1)) for t in TAIL_EXPONENTS], 1)
