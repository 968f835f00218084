"""Prior probabilities of the classes."""

import numpy as np
from jaxtyping import Array, Bool, Float

from bayes_jax._core.arrays import AnyArray, namespace, nan_unless, narrow, widen
from bayes_jax._core.checks import host_value, require
from bayes_jax._inputs.arrays import NamedInput
from bayes_jax._inputs.matching import as_prior_array
from bayes_jax._inputs.names import Names

SUM_TOLERANCE = 0.0101
"""This admits probabilities rounded to two decimals, such as three times 0.33."""


def is_distribution(probabilities: Float[AnyArray, "*batch outcomes"]) -> Bool[AnyArray, " *batch"]:
    return (probabilities >= 0).all(axis=-1) & (abs(probabilities.sum(axis=-1) - 1) <= SUM_TOLERANCE)


def checked_priors(priors: NamedInput | None, labels: Names) -> Float[AnyArray, " classes"]:
    """One prior per class, scaled to sum to exactly 1. Equal by default."""
    if priors is None:
        return np.full(len(labels), 1 / len(labels))
    values = widen(as_prior_array(priors, labels))
    if values.ndim != 1:
        raise ValueError(f"A model's priors must have shape ({len(labels)},); got {values.shape}.")
    require(
        values >= 0,
        lambda c: f"The prior of class {labels[c]!r} is {host_value(values)[c]}; it must be 0 or more.",
    )
    valid = require(
        is_distribution(values),
        lambda: f"priors sum to {host_value(values).sum():g}; divide them by their sum.",
    )
    return nan_unless(valid, values / values.sum())


def prior_roots(priors: NamedInput | None, labels: Names, dtype: np.dtype) -> Float[Array, " classes"]:
    return probability_roots(checked_priors(priors, labels), dtype)


def probability_roots(values: Float[AnyArray, "*shape"], dtype: np.dtype) -> Float[Array, "*shape"]:
    """Probabilities as a model stores them.

    Any nonzero vector of square roots stands for a distribution, and a zero root has a zero gradient,
    so an optimizer can neither break the distribution nor revive what was ruled out.
    """
    xp = namespace(values)
    return narrow(xp.where(values == 0, 0, xp.sqrt(xp.where(values == 0, 1, values))), dtype)
