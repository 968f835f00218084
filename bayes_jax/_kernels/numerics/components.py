"""From the scores of a mixture's components to those of its classes."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._core.logspace import largest, log_sum_exp
from bayes_jax._kernels.operands import Scores


def mix_components(scores: Scores, log_proportions: Float[Array, "classes components"] | None) -> Scores:
    """A class's distance is that of its nearest component, and a row is outlying if it is for all of them."""
    if log_proportions is None:
        return scores
    weights = log_proportions.reshape(log_proportions.shape + (1,) * (scores.relative.ndim - 1))
    is_padding = weights == -jnp.inf

    def by_class(values: Array) -> Array:
        return values.reshape(log_proportions.shape + values.shape[1:])

    log_likelihood = scores.log_likelihood
    squared = scores.squared_distance
    outlying = scores.outlying
    return Scores(
        log_sum_exp(by_class(scores.relative) + weights, axis=1),
        None if log_likelihood is None else log_sum_exp(by_class(log_likelihood) + weights, axis=1),
        None if squared is None else -largest(jnp.where(is_padding, -jnp.inf, -by_class(squared)), 1),
        None if outlying is None else (by_class(outlying) | is_padding).all(axis=1),
        scores.may_overflow,
    )
