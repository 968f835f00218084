"""Calibration, which bends the gaps between a row's class scores before its priors are added."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, SameArray, namespace, nan_unless
from bayes_jax._core.logspace import largest
from bayes_jax._kernels.operands import Calibration, Scores


def bent_gaps(gaps: Float[SameArray, "*shape"], curve: Float[AnyArray, " 3"]) -> Float[SameArray, "*shape"]:
    """`slope scale ln(1 + gap / scale)`. It is a temperature for small gaps, and far rows cannot drag it."""
    xp = namespace(gaps, curve)
    slope, scale, for_infinity = curve
    gaps = xp.where(gaps == jnp.inf, for_infinity, gaps)
    is_infinite = gaps == jnp.inf
    return xp.where(is_infinite, jnp.inf, slope * scale * xp.log1p(xp.where(is_infinite, 0, gaps) / scale))


def calibrated(scores: Scores, calibration: Calibration | None) -> Scores:
    """Takes class-major scores. The densities among them stay as they are."""
    if calibration is None:
        return scores
    shape = (-1,) + (1,) * (scores.relative.ndim - 1)
    joint = scores.relative + calibration.log_priors.reshape(shape)
    top = largest(joint, 0)[None]
    valid = jnp.isfinite(top) & ~jnp.isnan(joint).any(axis=0, keepdims=True)
    bent = bent_gaps(jnp.where(valid, top - joint, 0), calibration.curve)
    relative = nan_unless(valid, (calibration.biases - calibration.log_priors).reshape(shape) - bent)
    log_likelihood = scores.relative if scores.log_likelihood is None else scores.log_likelihood
    return dataclasses.replace(scores, relative=relative, log_likelihood=log_likelihood)
