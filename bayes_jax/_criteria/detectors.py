"""The best tests between two classes: exact for Gaussians, and from a ranked population for the rest."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._core.arrays import Scalar, safe_divide, variation
from bayes_jax._divergence.gaussian_pairs import GaussianPair
from bayes_jax._divergence.ratio_tails import IN_CLASS, is_constant, null_quantile, tails
from bayes_jax._evaluation.population import Population

TIE_WINDOW = 32
"""How far tied rows may reach, in units of rounding. A crowd of near ties is cut at its widest gap."""


class Detector(NamedTuple):
    log_threshold: Scalar
    false_alarm: Scalar
    detection: Scalar
    randomization: Scalar
    cuts: Float[Array, " parts"]
    """The threshold to use, or those above and below the tied rows."""
    stderr: Float[Array, " 2"]
    converged: Bool[Array, ""]


def rate_tolerance(dtype: Any) -> float:
    """The relative error within which a solver has met its target."""
    return 1e-3 if dtype == jnp.float32 else 1e-6


def gaussian_detector(pair: GaussianPair, alpha: Scalar, *, with_coin: bool) -> Detector:
    # Equal classes sit at a kink, where no derivative exists.
    equal = is_constant(lax.stop_gradient(pair).continuation()[0])
    pair = jax.tree.map(lambda leaf: jnp.where(equal, lax.stop_gradient(leaf), leaf), pair)
    found = null_quantile(pair, alpha)
    threshold, asked = lax.stop_gradient((found.threshold, alpha))
    blur = 2 * jnp.finfo(alpha.dtype).eps * (1 + abs(threshold))
    tolerance = rate_tolerance(alpha.dtype)
    sharp = (found.steepness * blur < tolerance) & (
        abs(found.false_alarm - asked) < tolerance * jnp.minimum(asked, 1 - asked)
    )
    # The values are those of the rounded threshold, and the derivatives those of the ideal one.
    both = jnp.stack([threshold + jnp.where(sharp, 0, 2 * blur), found.threshold])
    null, signal = (jax.vmap(functools.partial(tails, statistic, pair))(both) for statistic in IN_CLASS)
    threshold, false_alarm, detection = (
        lax.stop_gradient(part[0]) + variation(part[1])
        for part in (both, jnp.exp(null.log_upper), jnp.exp(signal.log_upper))
    )
    converged = sharp & null.converged[0] & signal.converged[0]
    tosses = equal & with_coin
    coin = jnp.where(tosses, alpha, 0)
    cuts = jnp.where(tosses, jnp.array([1, -1], alpha.dtype), threshold)[: 1 + with_coin]
    rates = jnp.where(tosses, alpha, false_alarm), jnp.where(tosses, alpha, detection)
    return Detector(
        jnp.where(tosses, 0, threshold), *rates, coin, cuts, jnp.zeros(2, alpha.dtype), converged | tosses
    )


class Ranking(NamedTuple):
    """A population's rows by falling likelihood ratio."""

    rows: Population
    ratios: Float[Array, " rows"]
    totals: Float[Array, "2 rows+1"]
    """Each class's mass in the first so many rows."""

    def boundary(self, alpha: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
        """The row in which the null's mass passes `alpha`."""
        rising = lax.cummax(lax.stop_gradient(self.totals[0, 1:]), axis=0)
        return jnp.minimum(jnp.searchsorted(rising, alpha, side="right"), len(self.ratios) - 1)

    def detection(self, alpha: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """With a coin for the boundary row."""
        row = self.boundary(alpha)
        share = safe_divide(alpha - self.totals[0, row], self.rows.masses[0, row])
        return jnp.minimum(self.totals[1, row] + jnp.where(share > 1, 1, share) * self.rows.masses[1, row], 1)

    def area(self) -> Scalar:
        return (self.rows.masses[0] * (self.totals[1, :-1] + self.totals[1, 1:])).sum() / 2


def rank(rows: Population) -> Ranking:
    null, signal = rows.log_likelihood
    ratios = jnp.where(signal == -jnp.inf, -jnp.inf, signal - null)
    order = jnp.argsort(-lax.stop_gradient(ratios))
    ranked = Population(
        rows.rows[order],
        rows.log_likelihood[:, order],
        rows.masses[:, order],
        rows.blur[order],
        rows.is_sample,
    )
    return Ranking(ranked, ratios[order], jnp.pad(ranked.masses.cumsum(axis=1), ((0, 0), (1, 0))))


def ranked_detector(ranking: Ranking, alpha: Scalar, *, with_coin: bool) -> Detector:
    masses, ratios = ranking.rows.masses, lax.stop_gradient(ranking.ratios)
    finite, places = jnp.isfinite(ratios), jnp.arange(len(ratios))
    # Rows that class 1 cannot give are never worth an alarm, even if `alpha` has room for them.
    row = jnp.minimum(ranking.boundary(alpha), jnp.maximum((ratios > -jnp.inf).sum() - 1, 0))
    level = jnp.where(finite.any(), ranking.ratios[row], 0)
    blur = ranking.rows.blur[row] + 4 * jnp.finfo(alpha.dtype).eps * abs(level)
    padded = jnp.concatenate([jnp.full(1, jnp.inf, alpha.dtype), ratios, jnp.full(1, -jnp.inf, alpha.dtype)])
    near = abs(ratios - level) <= TIE_WINDOW * blur

    def cut(gaps: Float[Array, " rows"], side: int) -> Scalar:
        """Halfway across the nearest gap on that side which rounding cannot bridge."""
        clear = jnp.where(near & (side * (row - places) >= 0), jnp.minimum(gaps, 4 * blur), -1)
        edge = jnp.argmin(jnp.where(clear == clear.max(), abs(places - row), len(ratios)))
        return jnp.where(finite.any(), ratios[edge] + side * jnp.minimum(gaps[edge] / 2, 1), 0)

    cuts = jnp.stack([cut(padded[:-2] - ratios, 1), cut(ratios - padded[2:], -1)])
    above, tied = ratios > cuts[0], (ratios <= cuts[0]) & (ratios > cuts[1])
    sure, at_stake = (jnp.where(mask, masses, 0).sum(axis=1) for mask in (above, tied))
    coin = jnp.clip(safe_divide(alpha - sure[0], at_stake[0]), 0, 1)
    # The threshold limits the null's share of an alarm's density, and the signal's of a miss's.
    stderr = ranking.rows.stderr((above + coin * tied)[None], jax.nn.sigmoid(jnp.stack([-level, level])))
    # A coin that matters less than rounding or sampling does is left out.
    slack = 8 * jnp.finfo(alpha.dtype).eps * alpha
    idle = (coin * at_stake[0] <= slack + stderr[0] / 4) | (not with_coin)
    coin = jnp.where(idle, 0, jnp.where((1 - coin) * at_stake[0] <= slack, 1, coin))
    rates = jnp.minimum(lax.stop_gradient(sure + coin * at_stake), 1)
    spent = lax.stop_gradient(ranking.totals[0, (ratios > -jnp.inf).sum()]) > alpha
    false_alarm = rates[0] + variation(jnp.where(spent, alpha, sure[0] + at_stake[0]))
    converged = (stderr[0] <= alpha / 4) & (~spent | (rates[0] > alpha * (1 - 1e-3) - stderr[0]))
    detection = rates[1] + variation(ranking.detection(alpha))
    return Detector(level, false_alarm, detection, coin, cuts if with_coin else cuts[:1], stderr, converged)
