"""What measuring a hidden feature may give in each class, given the rest of its row."""

import abc
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, final

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from bayes_jax._core.arrays import with_rank
from bayes_jax._core.logspace import log_gamma_ratio
from bayes_jax._core.poisson import log_poisson
from bayes_jax._core.pytree import pytree
from bayes_jax._core.segments import Sizes
from bayes_jax._kernels import LOG_SQRT_2PI

Values: TypeAlias = Float[Array, "..."]
Tails: TypeAlias = tuple[Values, Bool[Array, "..."]]

TAIL_NODES = 24
"""This many Gauss-Legendre nodes integrate a tail."""
TAIL_DEPTH = 24.0
"""A tail is followed until its density has fallen by this many nats."""


class Listed(NamedTuple):
    """The outcomes of features that each take one of a few values."""

    probabilities: Float[Array, "#rows classes values"]
    sizes: Sizes


class Curves(abc.ABC):
    """Outcomes along a line. Each leaf is `(rows, components, features)`, with length 1 where it is shared.

    A class's components lie side by side. The methods work entry by entry.
    """

    log_shares: Values
    """Each component's share of its class."""

    @abc.abstractmethod
    def at_score(self, z: Values) -> Values:
        """Roughly the quantile at which a standard normal is `z`."""

    @abc.abstractmethod
    def log_density(self, values: Values) -> Values: ...

    @abc.abstractmethod
    def tails(self, cuts: Values) -> Tails:
        """The mass on the side of each cut that is away from the center, and whether that is above it."""


@final
@pytree
class NormalCurves(Curves):
    log_shares: Values
    centers: Values
    deviations: Values

    def at_score(self, z: Values) -> Values:
        return self.centers + self.deviations * z

    def log_density(self, values: Values) -> Values:
        z = (values - self.centers) / self.deviations
        return -jnp.square(z) / 2 - (jnp.log(self.deviations) + LOG_SQRT_2PI)

    def tails(self, cuts: Values) -> Tails:
        z = (cuts - self.centers) / self.deviations
        return lax.erfc(abs(z) * 0.5**0.5) / 2, z > 0


@final
@pytree
class StudentCurves(Curves):
    """The variable `w = √(df ln(1 + t² / df))` is nearly normal, whatever `df` is."""

    log_shares: Values
    centers: Values
    scales: Values
    df: Values

    def at_score(self, z: Values) -> Values:
        # The limit keeps the squares of very heavy tails in range.
        stretch = jnp.expm1(jnp.minimum(jnp.square(z) / self.df, 40))
        return self.centers + self.scales * jnp.sign(z) * jnp.sqrt(self.df * stretch)

    def _log_peaks(self) -> Values:
        return log_gamma_ratio(self.df / 2, jnp.full_like(self.df, 0.5)) - LOG_SQRT_2PI

    def _logs(self, values: Values) -> Values:
        return jnp.log1p(jnp.square((values - self.centers) / self.scales) / self.df)

    def log_density(self, values: Values) -> Values:
        return (self._log_peaks() - jnp.log(self.scales)) - (self.df + 1) / 2 * self._logs(values)

    def tails(self, cuts: Values) -> Tails:
        """Integrates the tails in `w`. JAX's incomplete beta function loses its digits at large `df`."""

        def density(w: Values) -> Values:
            logs = jnp.maximum(jnp.square(w) / self.df[None], 1e-20)
            return jnp.exp(-jnp.square(w) / 2) * jnp.sqrt(logs / -jnp.expm1(-logs))

        squared = jnp.minimum(self.df * self._logs(cuts), 1e4)
        total = _integral(density, jnp.sqrt(squared), jnp.sqrt(squared + 2 * TAIL_DEPTH))
        return jnp.exp(self._log_peaks()) * total, cuts > self.centers


@final
@pytree
class PoissonCurves(Curves):
    """A value stands for the count at or below it."""

    log_shares: Values
    rates: Values

    def at_score(self, z: Values) -> Values:
        return jnp.maximum(self.rates + (jnp.sqrt(self.rates) + 1) * z, 0)

    def log_density(self, values: Values) -> Values:
        return log_poisson(*jnp.broadcast_arrays(jnp.floor(values), self.rates))

    def tails(self, cuts: Values) -> Tails:
        """The chance of `k` or fewer is the integral of that of `k` over all higher rates.

        JAX's incomplete gamma function loses its digits at large counts.
        """
        counts, rates = jnp.broadcast_arrays(jnp.floor(cuts), self.rates)
        is_above = counts >= rates
        reach = jnp.sqrt(2 * TAIL_DEPTH * counts)
        low = jnp.where(is_above, jnp.maximum(rates - reach, 0), rates)
        high = jnp.where(is_above, rates, rates + reach + TAIL_DEPTH)
        return _integral(
            lambda rate: jnp.exp(log_poisson(*jnp.broadcast_arrays(counts[None], rate))), low, high
        ), is_above


def _integral(function: Callable[[Values], Values], low: Values, high: Values) -> Values:
    """`function` gets the nodes along a new first axis."""
    nodes, weights = (
        with_rank(values.astype(low.dtype), low.ndim + 1).T
        for values in np.polynomial.legendre.leggauss(TAIL_NODES)
    )
    half = (high - low) / 2
    return half * (weights * function(low[None] + half[None] * (1 + nodes))).sum(axis=0)
