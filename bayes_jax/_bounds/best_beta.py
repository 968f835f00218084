"""The Chernoff bound of each pair, `P0^β P1^(1-β) exp(-k(β))`, and the β that minimizes it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._core.arrays import Scalar, variation
from bayes_jax._core.chernoff import BestBeta, Pair, best_beta, finite_logs, log_weights
from bayes_jax._kernels import FactoredClasses, pair_best_betas, pair_exponents
from bayes_jax._models.chernoff import Classes


class PairBound(NamedTuple):
    """Each field has an entry for each pair."""

    log_bound: Float[Array, "..."]
    beta: Float[Array, "..."]
    k: Float[Array, "..."]
    converged: Bool[Array, "..."]


def at_least(value: Float[Array, "*shape"], least: Float[Array, "*shape"] | float) -> Float[Array, "*shape"]:
    """Puts back what rounding took below a value's known limit, and leaves its derivatives as they are."""
    return jnp.where(
        value < least, lax.stop_gradient(least) + variation(jnp.where(value < least, value, 0)), value
    )


def pair_bounds(
    classes: Classes,
    index: Int[Array, "pairs 2"],
    first: Float[Array, " pairs"],
    second: Float[Array, " pairs"],
    beta: Scalar | None,
) -> PairBound:
    """Each pair's bound at `beta`, or at its best β if that is None.

    `first` and `second` are the log-priors of its two classes. A zero prior makes the bound 0.
    """
    if beta is not None:
        betas = jnp.broadcast_to(beta, first.shape)
        return _bound_at(
            betas, at_least(classes.exponents(index, betas), 0), first, second, jnp.asarray(True)
        )
    if (factored := classes.factored()) is not None:
        return _least_bounds(factored, index, first, second)
    return jax.vmap(lambda pair, *logs: _least_bound(classes.pair(pair), *logs))(index, first, second)


@jax.jit  # Bounds, tables and sampling then share one trace.
def _least_bound(pair: Pair, first: Scalar, second: Scalar) -> PairBound:
    return _bound_of(best_beta(pair, _log_odds(first, second)), first, second)


@jax.custom_jvp
def _least_bounds(classes: FactoredClasses, index: Array, first: Array, second: Array) -> PairBound:
    return _bound_of(pair_best_betas(index, _log_odds(first, second), classes), first, second)


@_least_bounds.defjvp
def _least_bounds_jvp(primals: Any, tangents: Any) -> tuple[PairBound, PairBound]:
    """The bound is flat in β at its minimum, so its derivative is that at a fixed β, which kernels serve.

    That β still has its own derivative, so the rule holds at every order.
    """
    bounds, changes = jax.jvp(_least_bounds.fun, primals, tangents)

    def at_fixed_beta(classes: FactoredClasses, index: Array, first: Array, second: Array) -> Array:
        return log_weights(bounds.beta, first, second) - pair_exponents(index, bounds.beta, classes)

    change = jax.jvp(at_fixed_beta, primals, tangents)[1]
    return bounds, changes._replace(log_bound=jnp.where(bounds.log_bound == -jnp.inf, 0, change))


def _log_odds(first: Float[Array, "*shape"], second: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """If neither class is possible, the first takes all of the exponent."""
    finite = finite_logs(first) - finite_logs(second)
    return jnp.where(first == -jnp.inf, -jnp.inf, jnp.where(second == -jnp.inf, jnp.inf, finite))


def _bound_of(best: BestBeta, first: Array, second: Array) -> PairBound:
    return _bound_at(best.beta, at_least(best.k, 0), first, second, best.converged)


def tied_bounds(
    squared: Float[Array, "..."], first: Float[Array, "..."], second: Float[Array, "..."], beta: Array | None
) -> PairBound:
    """`pair_bounds` for pairs that share a covariance, from their squared distances and their log-priors.

    The log-bound is then a parabola in β.
    """
    if beta is None:
        log_odds = finite_logs(first) - finite_logs(second)
        is_interior = 2 * abs(log_odds) < squared
        at_an_end = (1 - jnp.sign(log_odds)) / 2
        beta = jnp.where(is_interior, 0.5 - log_odds / jnp.where(is_interior, squared, 1), at_an_end)
        beta = jnp.where(first == -jnp.inf, 1, jnp.where(second == -jnp.inf, 0, beta))
    beta = jnp.broadcast_to(beta, squared.shape)
    return _bound_at(beta, beta * (1 - beta) / 2 * squared, first, second, jnp.asarray(True))


def _bound_at(beta: Array, k: Array, first: Array, second: Array, converged: Bool[Array, "..."]) -> PairBound:
    log_bound = log_weights(beta, first, second) - k
    invalid = jnp.isnan(log_bound)
    return PairBound(log_bound, jnp.where(invalid, jnp.nan, beta), k, converged & ~invalid)
