"""Arithmetic on arrays with few features and many draws, for Monte Carlo. XLA needs help to run it fast."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.products import matmul
from bayes_jax._kernels.xla.plans import CPU

MAX_UNROLLED_PRODUCT = 8
MAX_UNROLLED_SUM = 32


@jax.custom_jvp
def stored(array: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Has a CPU compute `array` once, in a loop of its own, instead of again inside each reader."""
    return lax.platform_dependent(array, cpu=CPU.fence, default=lambda same: same)


@stored.defjvp
def _stored_jvp(primals: Any, tangents: Any) -> Any:
    return primals[0], tangents[0]


def times_draws(
    matrices: Float[Array, "#classes features features"], draws: Float[Array, "#classes features draws"]
) -> Float[Array, "#classes features draws"]:
    features = matrices.shape[-1]
    if features > MAX_UNROLLED_PRODUCT:
        return matmul(matrices, draws)
    return functools.reduce(jnp.add, (matrices[:, :, j, None] * draws[:, None, j] for j in range(features)))


def sum_over_features(values: Float[Array, "stack features draws"]) -> Float[Array, "stack draws"]:
    unrolled = values.shape[1] <= MAX_UNROLLED_SUM
    return functools.reduce(lax.add, jnp.unstack(values, axis=1)) if unrolled else values.sum(axis=1)


def product_over_features(values: Float[Array, "stack features draws"]) -> Float[Array, "stack draws"]:
    unrolled = values.shape[1] <= MAX_UNROLLED_SUM
    return functools.reduce(lax.mul, jnp.unstack(values, axis=1)) if unrolled else values.prod(axis=1)
