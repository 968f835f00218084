"""The sensitivity index d', and the error of two classes that share a covariance."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._core.arrays import Scalar, float_dtype, nan_unless, narrow, safe_log
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.logspace import log_normal_cdf, log_sum_exp, safe_sqrt
from bayes_jax._divergence.classes import checked_pair, pair_of
from bayes_jax._families.gaussian.operations import as_gaussian
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array
from bayes_jax._models.chernoff import PairIndex
from bayes_jax._models.model import Model, simplified
from bayes_jax._models.priors import checked_priors


def d_prime(model: Model, *, pair: ArrayInput | None = None) -> Scalar:
    """The Mahalanobis distance between two class means.

    Unequal covariances are averaged, and d' then no longer determines the error: use `bayes_error`.

    >>> float(bj.d_prime(bj.gaussian([[0, 0], [6, 8]], 4.0, covariance_type="tied_spherical")))
    5.0
    """
    as_gaussian(model, "d_prime", "Use the area under roc to measure how well two classes separate.")
    return _d_prime(simplified(model), checked_pair(model, pair))


def error_from_d_prime(d_prime: ArrayInput, priors: NamedInput | None = None) -> Float[Array, "..."]:
    """The Bayes error of two classes with one covariance, for each `d_prime`. Priors default to equal.

    >>> print(f"{bj.error_from_d_prime(4.7):.5f}")
    0.00939
    """
    distance = as_array(d_prime, "d_prime")
    require(distance >= 0, lambda *index: f"d_prime must be 0 or more; got {host_value(distance)[index]}.")
    dtype = float_dtype(distance)
    return _error(narrow(distance, dtype), narrow(checked_priors(priors, (0, 1)), dtype))


def log_tied_error(distance: Scalar, log_priors: Float[Array, " 2"]) -> Scalar:
    """Returns the log-error of two classes that share a covariance. The log-priors must be finite."""
    log_odds = log_priors[0] - log_priors[1]
    # If the threshold is 40 standard deviations away, the rarer class is in effect never chosen.
    never_chosen = 40 * distance <= abs(log_odds)
    never_chosen &= distance < 1
    distance = jnp.where(never_chosen, 1, distance)
    margins = -distance / 2 - jnp.stack([log_odds, -log_odds]) / distance
    return jnp.where(never_chosen, log_priors.min(), log_sum_exp(log_priors + log_normal_cdf(margins)))


@jax.jit
def _d_prime(model: Model, index: PairIndex) -> Scalar:
    return safe_sqrt(pair_of(model, index)[0].squared_separation())


@jax.jit
def _error(distance: Float[Array, "*shape"], priors: Float[Array, " 2"]) -> Float[Array, "*shape"]:
    never_errs = (priors == 0).any() | (distance == jnp.inf)
    log_priors = safe_log(jnp.where(priors == 0, 1, priors))
    log_error = jnp.vectorize(lambda one: log_tied_error(one, log_priors))(jnp.where(never_errs, 1, distance))
    return nan_unless(distance >= 0, jnp.where(never_errs, 0, jnp.exp(log_error)))
