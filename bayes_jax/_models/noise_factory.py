"""Builds noise from checked parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_jax._core.arrays import ArrayInput, as_operand, float_dtype, is_concrete, narrow, widen
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.linalg import diagonal
from bayes_jax._models.noise import (
    CorrelatedNoise,
    CustomNoise,
    FlipNoise,
    IndependentNoise,
    Noise,
    is_covariance,
)


def _as_parameter(value: ArrayInput, name: str, *, positive: bool = False) -> Float[Array, "... #features"]:
    """NaN passes: it makes a bad row, unless that feature is missing."""
    array = as_operand(value, name)
    allowed = ~(array <= 0 if positive else array < 0)
    require(
        allowed,
        lambda *at: f"{name} must be {'positive' if positive else '0 or more'}; got {host_value(array)[at]}.",
    )
    return narrow(array if array.ndim else array[None], float_dtype(array))


def gaussian_noise(std: ArrayInput | None = None, *, covariance: ArrayInput | None = None) -> Noise:
    """Additive Gaussian noise, which Gaussian classes handle in closed form.

    Args:
        std: standard deviations that broadcast against `x`: a scalar, `(d,)`, or error bars for each row.
        covariance: instead of `std`: `(d, d)`, or `(..., d, d)` for each row. It may be singular.

    >>> model = bj.gaussian([[0.0], [2.0]], [1.0, 0.25], [0.7, 0.3], covariance_type="spherical")
    >>> print(f"{bj.posterior(model, [4.0], noise=bj.gaussian_noise(1.5))[1]:.3f}")
    0.720
    """
    if (std is None) == (covariance is None):
        raise ValueError("gaussian_noise takes either std or covariance.")
    if covariance is None:
        return IndependentNoise(_as_parameter(std, "std"), None, "gaussian")
    matrices = as_operand(covariance, "covariance")
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(f"The noise covariance must have shape (..., d, d); got {matrices.shape}.")
    require(~(diagonal(matrices) < 0), "The noise covariance has a negative variance.")
    if matrices.ndim == 2 and is_concrete(matrices) and np.isfinite(matrices).all():
        require(
            is_covariance(widen(matrices), float_dtype(matrices)),
            "The noise covariance must be symmetric and positive semidefinite.",
        )
    return CorrelatedNoise(narrow(matrices, float_dtype(matrices)))


def laplace_noise(scale: ArrayInput) -> Noise:
    """Additive noise with density `exp(-|v| / scale) / (2 scale)` in each feature. Scoring needs a key.

    `scale` broadcasts against `x`.

    >>> model = bj.gaussian([[0.0], [2.0]], [1.0, 0.25], [0.7, 0.3], covariance_type="spherical")
    >>> int(bj.decide(model, [3.0], noise=bj.laplace_noise(1.5), key=jax.random.key(0)))
    1
    """
    return IndependentNoise(_as_parameter(scale, "scale"), None, "laplace")


def uniform_noise(half_width: ArrayInput) -> Noise:
    """Additive noise that is uniform within `±half_width` in each feature, as from rounding.

    `half_width` broadcasts against `x`. Scoring needs a key.
    """
    return IndependentNoise(_as_parameter(half_width, "half_width"), None, "uniform")


def student_t_noise(df: ArrayInput, scale: ArrayInput) -> Noise:
    """Additive noise that is `scale` times an independent Student-t variable in each feature.

    `df` and `scale` broadcast against `x`. Scoring needs a key. With `df` of 2 or less the noise has no
    variance, and that feature adds nothing to distances or to the outlier test.
    """
    return IndependentNoise(
        _as_parameter(scale, "scale"), _as_parameter(df, "df", positive=True), "student_t"
    )


def flip_noise(probability: ArrayInput) -> Noise:
    """Each binary feature is reported wrongly with this `probability`, which broadcasts against `x`.

    A categorical feature changes to one of its other values, each as likely as the next. Both have a
    closed form.

    >>> model = bj.bernoulli([[0.0], [1.0]])
    >>> print(f"{bj.posterior(model, [1], noise=bj.flip_noise(0.1))[1]:.2f}")
    0.90
    """
    values = as_operand(probability, "probability")
    require(~(values > 1), lambda *at: f"probability must be at most 1; got {host_value(values)[at]}.")
    return FlipNoise(_as_parameter(values, "probability"))


def custom_noise(log_prob: Callable[..., Any], sample: Callable[..., Any], params: Any = None) -> Noise:
    """Any noise, given by two JAX functions of one row. Scoring needs a key.

    Args:
        log_prob: `log_prob(params, observed, true)` is `ln p(observed | true)`: a scalar, or one term
            for each feature.
        sample: `sample(params, key, observed)` returns `(true, log_proposal)`: a guess at the true row,
            and its log-density in the same form. The guesses must cover every row that could have
            given `observed`.
        params: a pytree of arrays that all rows share.

    With `missing=True`, terms for each feature are dropped where it is missing. Scalar functions get
    NaN in `observed` there, and must leave those features out themselves.
    """
    if not (callable(log_prob) and callable(sample)):
        raise ValueError("custom_noise takes two functions, log_prob and sample, and then their params.")
    return CustomNoise(jax.tree.map(jnp.asarray, params), log_prob, sample)
