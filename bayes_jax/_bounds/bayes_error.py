"""The error of the best classifier: exact where a method exists, and sampled elsewhere."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from bayes_jax._bounds.d_prime import log_tied_error
from bayes_jax._bounds.one_dimension import is_exact_on_a_line, log_line_error
from bayes_jax._bounds.outcomes import count_outcomes, map_outcomes
from bayes_jax._bounds.sampled_error import log_error_density, log_sampled_error
from bayes_jax._core.arrays import Scalar, cast_floats, nan_unless, safe_log
from bayes_jax._core.checks import as_count, one_key
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._core.points import Points
from bayes_jax._core.pytree import pytree
from bayes_jax._divergence.classes import classes_of, has_error_bounds
from bayes_jax._divergence.contour import log_contour_error
from bayes_jax._models.chernoff import GaussianClasses, PairIndex
from bayes_jax._models.model import Model, simplified

MIN_SAMPLED_ERRORS = 10


@pytree
class BayesError:
    """What `bayes_error` returns."""

    value: Scalar
    log_value: Scalar
    stderr: Scalar
    converged: Bool[Array, ""]


def bayes_error(model: Model, *, key: PRNGKeyArray | None = None, num_samples: int = 100_000) -> BayesError:
    """The probability that the most probable class is the wrong one.

    It is exact for two Gaussian classes, for up to 1,024 of them with one feature (4,096 without `key`), and
    for binary and categorical features with up to 2²⁰ outcomes. Otherwise it is estimated by Monte Carlo,
    which needs `key`.

    The estimate's gradient holds the samples fixed. It is an unbiased estimate of the true error's
    gradient, and not the slope of the estimate at a fixed key. Its second derivative raises an error.

    Returns:
        A record with `.value`, `.log_value`, `.stderr` (0 where exact) and `.converged`. That is false if the
        error is too rare for `num_samples` to resolve.

    >>> model = bj.gaussian([[3, 6], [3, -2]], [[0.5, 2], [2, 2]], covariance_type="diag")
    >>> print(f"{bj.bayes_error(model).value:.6f}")
    0.002073
    """
    model = simplified(model)
    num_samples = as_count(num_samples, "num_samples", minimum=2)
    is_exact = has_exact_error(model.num_classes, model.num_features, can_sample=key is not None)
    if model.density.as_gaussian() is not None and is_exact:
        return _exact(model)
    if count_outcomes(model):
        return _enumerated(model)
    hint = ", or use error_bounds" if has_error_bounds(model) else ""
    subject = f"The error of these {model.num_classes} classes in {model.num_features} dimensions"
    return _sampled(model, one_key(key, subject, hint), num_samples)


def log_pair_error(model: Model, index: PairIndex) -> Scalar | None:
    """Returns the log-error of two classes, with their priors scaled to sum to 1.

    The result is None where there is no exact method.
    """
    model = simplified(model)
    if model.density.as_gaussian() is not None:
        return _exact(model, index).log_value
    kept = jnp.zeros_like(model.prior_roots).at[index].set(model.prior_roots[index])
    return (
        _enumerated(dataclasses.replace(model, prior_roots=kept)).log_value if count_outcomes(model) else None
    )


def has_exact_error(num_classes: int, num_features: int, *, can_sample: bool = False) -> bool:
    return num_classes <= 2 or (num_features == 1 and is_exact_on_a_line(num_classes, can_sample))


def log_exact_error(classes: GaussianClasses, means: Points | None = None) -> tuple[Scalar, Bool[Array, ""]]:
    """Returns the logarithm of the error, and whether its method converged.

    On a line it takes the `means` in place of the classes' own, which have been rounded.
    """
    converged = jnp.asarray(True)
    if classes.count == 1:
        return jnp.full_like(classes.log_priors[0], -jnp.inf), converged
    if classes.count > 2:
        scales = jnp.broadcast_to(jnp.abs(classes.covariance.factors()).ravel(), classes.count)
        means = Points(classes.means, jnp.zeros_like(classes.means)) if means is None else means
        return log_line_error(means, scales, classes.log_priors), converged
    pair = classes.pair(np.arange(2))
    absent = classes.log_priors == -jnp.inf
    log_priors = jnp.where(absent, 0, classes.log_priors)
    if (distance := pair.common_distance()) is not None:
        log_error = log_tied_error(distance, log_priors)
    else:
        log_error, converged = log_contour_error(pair, log_priors)
    return jnp.where(absent.any(), -jnp.inf, log_error), converged


def _result(
    model: Model, log_error: Scalar, relative_stderr: Scalar | float, converged: Bool[Array, ""] | bool
) -> BayesError:
    log_error = nan_unless(model.is_valid(), log_error)
    value = jnp.exp(log_error)
    return BayesError(value, log_error, value * relative_stderr, converged & ~jnp.isnan(log_error))


@jax.jit
def _exact(model: Model, index: PairIndex | None = None) -> BayesError:
    log_error, converged = log_exact_error(
        classes_of(model, index), cast_floats(model.density, model.dtype).centers()
    )
    return _result(model, log_error, 0.0, converged)


@jax.jit
def _enumerated(model: Model) -> BayesError:
    log_priors = safe_log(jnp.asarray(model.priors))
    chunks = map_outcomes(lambda _, scores: log_sum_exp(log_error_density(scores + log_priors[None])), model)
    return _result(model, log_sum_exp(chunks), 0.0, True)


@functools.partial(jax.jit, static_argnames="num_samples")
def _sampled(model: Model, key: PRNGKeyArray, num_samples: int) -> BayesError:
    result = _result(model, *log_sampled_error(model, key, num_samples), True)
    if model.density.chernoff_classes() is not None:
        return result
    # These samples come from the classes, so their variance says nothing of errors too rare for them.
    is_resolved = result.value * num_samples >= MIN_SAMPLED_ERRORS
    stderr = jnp.maximum(result.stderr, 1 / num_samples)
    return BayesError(result.value, result.log_value, stderr, result.converged & is_resolved)
