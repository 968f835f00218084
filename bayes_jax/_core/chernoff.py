"""Two classes, and their Chernoff function `k(β) = -ln ∫ p0^β p1^(1-β)`."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact

from bayes_jax._core.arrays import Scalar, as_float
from bayes_jax._core.pytree import pytree
from bayes_jax._core.roots import newton


class Pair(abc.ABC):
    """The first class's density takes the exponent β."""

    @abc.abstractmethod
    def k(self, beta: Scalar) -> Scalar:
        """The Chernoff exponent: differentiable to any order, and infinite if the classes never overlap."""

    @abc.abstractmethod
    def quick_k(self) -> tuple[Callable[[Scalar], Scalar], int]:
        """A cheap `k` for searches, to be differentiated in β alone; and the number of terms that it adds."""


@final
@pytree
class Spectrum:
    """`N(0, I)` against `N(m, diag(ratios))`, which any two Gaussians are in a suitable basis."""

    ratios: Float[Array, " d"]
    squared_gaps: Float[Array, " d"]

    def k(self, beta: Inexact[Array, ""], complement: Inexact[Array, ""]) -> Inexact[Array, ""]:
        """`complement` is `1 - beta`, which the caller may know to more digits."""
        ratios, gaps, log_ratios = (
            as_float(part, beta) for part in (self.ratios, self.squared_gaps, jnp.log(self.ratios))
        )
        blend = complement + beta * ratios
        return (beta * complement * gaps / blend + jnp.log(blend) - beta * log_ratios).sum() / 2

    def quick_k(self) -> tuple[Callable[[Scalar], Scalar], int]:
        return lambda beta: self.k(beta, 1 - beta), len(self.ratios)


def log_weights(beta: Array, first: Array, second: Array) -> Float[Array, "..."]:
    """`ln P0^β P1^(1-β)`, from the two log-priors."""
    vanishes = (first == -jnp.inf) & (beta > 0) | (second == -jnp.inf) & (beta < 1)
    weighted = beta * finite_logs(first) + (1 - beta) * finite_logs(second)
    return jnp.where(vanishes & ~jnp.isnan(weighted), -jnp.inf, weighted)


def finite_logs(log_priors: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Puts 0 in the place of a zero prior's logarithm."""
    return jnp.where(log_priors == -jnp.inf, 0, log_priors)


class BestBeta(NamedTuple):
    """Each field has an entry for each pair."""

    beta: Float[Array, "..."]
    k: Float[Array, "..."]
    converged: Bool[Array, "..."]


def best_beta(pair: Pair, log_odds: Scalar) -> BestBeta:
    """The β in [0, 1] that minimizes `β log_odds - k(β)`. Infinite log-odds put it at an end."""
    is_certain = jnp.isinf(log_odds)
    beta, converged, expected_k = _minimize(pair, jnp.where(is_certain, 0, log_odds))
    beta = jnp.where(is_certain, as_float(log_odds < 0, beta), beta)
    k = jnp.where(jnp.isnan(log_odds), jnp.nan, pair.k(beta))
    # The search and `pair.k` use different formulas. If they disagree, precision has run out.
    converged &= is_certain | (k == expected_k) | (abs(k - expected_k) <= 1e-3 * (1 + k))
    return BestBeta(jnp.where(jnp.isnan(k), jnp.nan, beta), k, converged & ~jnp.isnan(k))


@jax.custom_jvp
def _minimize(pair: Pair, log_odds: Scalar) -> tuple[Scalar, Bool[Array, ""], Scalar]:
    """Returns the best β, whether it was found, and the search's own `k` there, which has no derivative."""
    k, terms = pair.quick_k()
    slope = jax.grad(lambda beta: beta * log_odds - k(beta))
    zero, half, one = jnp.array([0, 0.5, 1], log_odds.dtype)
    # The log-bound is convex, so its slopes at the ends tell whether the minimum lies between them.
    at_zero, at_half, at_one = jax.vmap(slope)(jnp.stack([zero, half, one]))
    flat = abs(at_half) <= 4 * terms * jnp.finfo(half.dtype).eps
    fixed_beta = jnp.where(flat, half, jnp.where(at_zero >= 0, zero, one))
    search = ~flat & (at_zero < 0) & (at_one > 0)
    beta, found = newton(slope, jnp.where(search, zero, fixed_beta), jnp.where(search, one, fixed_beta))
    return beta, found, k(beta)


@_minimize.defjvp
def _minimize_jvp(primals: tuple[Pair, Scalar], tangents: Any) -> Any:
    """Differentiates implicitly: the slope in β stays 0 as the classes move.

    The rule calls `_minimize` itself, so it holds at every order.
    """
    beta, converged, k = _minimize(*primals)

    def slope(beta: Scalar, pair: Pair, log_odds: Scalar) -> Scalar:
        return log_odds - jax.grad(pair.k)(beta)

    curvature = jax.grad(slope)(beta, *primals)
    is_interior = (beta > 0) & (beta < 1) & (curvature > 64 * jnp.finfo(beta.dtype).eps)
    _, slope_change = jax.jvp(lambda *parameters: slope(beta, *parameters), primals, tangents)
    rate = jnp.where(is_interior, -1 / jnp.where(is_interior, curvature, 1), 0)
    return (beta, converged, k), (
        rate * slope_change,
        jnp.zeros_like(converged, jax.dtypes.float0),
        jnp.zeros_like(k),
    )
