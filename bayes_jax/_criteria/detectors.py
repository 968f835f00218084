"""The best tests between two classes: exact for Gaussians, and from a ranked population for the rest."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._core.arrays import Scalar, as_float, safe_divide, variation
from bayes_jax._covariance.pairs import GaussianPair
from bayes_jax._divergence.ratio_tails import is_constant, null_quantile, tails_in_each_class
from bayes_jax._evaluation.population import Population

TIE_WINDOW = 32
"""Rows may count as tied within this many rounding errors. A run of near ties is cut at its widest gap."""


class Detector(NamedTuple):
    """A likelihood-ratio test, with the fields of `NeymanPearson`."""

    log_threshold: Scalar
    false_alarm: Scalar
    detection: Scalar
    randomization: Scalar
    cuts: Float[Array, " parts"]
    """The threshold of a pure test, or the thresholds above and below the tied rows of a randomized one."""
    stderr: Float[Array, " 2"]
    converged: Bool[Array, ""]


def rate_tolerance(dtype: Any) -> float:
    """Returns the relative error within which a solver has met its target."""
    return 1e-3 if dtype == jnp.float32 else 1e-6


def gaussian_detector(pair: GaussianPair, alpha: Scalar, *, randomize: bool) -> Detector:
    """Finds the exact test. A threshold that floats cannot resolve is rounded toward fewer alarms."""
    # Equal classes sit at a kink, where no derivative exists.
    equal = is_constant(lax.stop_gradient(pair).continuation()[0])
    pair = jax.tree.map(lambda leaf: jnp.where(equal, lax.stop_gradient(leaf), leaf), pair)
    found = null_quantile(pair, alpha)
    threshold, target = lax.stop_gradient((found.threshold, alpha))
    rounding_error = 2 * jnp.finfo(alpha.dtype).eps * (1 + abs(threshold))
    tolerance = rate_tolerance(alpha.dtype)
    is_resolved = (found.steepness * rounding_error < tolerance) & (
        abs(found.false_alarm - target) < tolerance * jnp.minimum(target, 1 - target)
    )
    # The values are those of the rounded threshold, and the derivatives those of the ideal one.
    both = jnp.stack([threshold + jnp.where(is_resolved, 0, 2 * rounding_error), found.threshold])
    log_rates, _, tails_converged = tails_in_each_class(pair, both)
    threshold, false_alarm, detection = (
        lax.stop_gradient(part[0]) + variation(part[1]) for part in (both, *jnp.exp(log_rates).T)
    )
    converged = is_resolved & tails_converged[0].all()
    is_randomized = equal & randomize
    randomization = jnp.where(is_randomized, alpha, 0)
    cuts = jnp.where(is_randomized, jnp.array([1, -1], alpha.dtype), threshold)[: 2 if randomize else 1]
    rates = jnp.where(is_randomized, alpha, false_alarm), jnp.where(is_randomized, alpha, detection)
    return Detector(
        jnp.where(is_randomized, 0, threshold),
        *rates,
        randomization,
        cuts,
        jnp.zeros(2, alpha.dtype),
        converged | is_randomized,
    )


class Ranking(NamedTuple):
    """A population's rows, sorted by falling likelihood ratio."""

    rows: Population
    ratios: Float[Array, " rows"]
    totals: Float[Array, "2 rows+1"]
    """`totals[c, n]` is the mass of class `c` in the first `n` rows."""

    def boundary(self, alpha: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
        """Finds the row in which the null's cumulative mass passes `alpha`."""
        cumulative = lax.cummax(lax.stop_gradient(self.totals[0, 1:]), axis=0)
        return jnp.minimum(jnp.searchsorted(cumulative, alpha, side="right"), len(self.ratios) - 1)

    def detection(self, alpha: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Returns the detection rate of the test that randomizes on the boundary row."""
        row = self.boundary(alpha)
        share = safe_divide(alpha - self.totals[0, row], self.rows.masses[0, row])
        return jnp.minimum(self.totals[1, row] + jnp.where(share > 1, 1, share) * self.rows.masses[1, row], 1)

    def area(self) -> Scalar:
        """Returns the area under the ROC curve, by the trapezoid rule."""
        return (self.rows.masses[0] * (self.totals[1, :-1] + self.totals[1, 1:])).sum() / 2


def rank(rows: Population) -> Ranking:
    null, signal = rows.log_likelihood
    ratios = jnp.where(signal == -jnp.inf, -jnp.inf, signal - null)
    order = jnp.argsort(-lax.stop_gradient(ratios))
    ranked = Population(
        rows.rows[order],
        rows.log_likelihood[:, order],
        rows.masses[:, order],
        rows.rounding_error[order],
        rows.is_sample,
    )
    return Ranking(ranked, ratios[order], jnp.pad(ranked.masses.cumsum(axis=1), ((0, 0), (1, 0))))


def ranked_detector(ranking: Ranking, alpha: Scalar, *, randomize: bool) -> Detector:
    """Raises alarms down the ranking until `alpha` is used up, and randomizes on the rows tied there."""
    masses = ranking.rows.masses
    ratios = lax.stop_gradient(ranking.ratios)
    finite = jnp.isfinite(ratios)
    positions = jnp.arange(len(ratios), dtype=jnp.int32)
    # Rows that class 1 cannot give are never worth an alarm, even if `alpha` has room for them.
    num_possible = (ratios > -jnp.inf).sum(dtype=jnp.int32)
    row = jnp.minimum(ranking.boundary(alpha), jnp.maximum(num_possible - 1, 0))
    level = jnp.where(finite.any(), ranking.ratios[row], 0)
    rounding_error = ranking.rows.rounding_error[row] + 4 * jnp.finfo(alpha.dtype).eps * abs(level)
    padded = jnp.concatenate([jnp.full(1, jnp.inf, alpha.dtype), ratios, jnp.full(1, -jnp.inf, alpha.dtype)])
    near = abs(ratios - level) <= TIE_WINDOW * rounding_error

    def cut(gaps: Float[Array, " rows"], side: int) -> Scalar:
        """Returns a threshold in the nearest gap on that side which is wider than rounding error."""
        on_that_side = near & (side * (row - positions) >= 0)
        clearances = jnp.where(on_that_side, jnp.minimum(gaps, 4 * rounding_error), -1)
        edge = jnp.argmin(jnp.where(clearances == clearances.max(), abs(positions - row), len(ratios)))
        return jnp.where(finite.any(), ratios[edge] + side * jnp.minimum(gaps[edge] / 2, 1), 0)

    cuts = jnp.stack([cut(padded[:-2] - ratios, 1), cut(ratios - padded[2:], -1)])
    above = ratios > cuts[0]
    tied = (ratios <= cuts[0]) & (ratios > cuts[1])
    mass_above, tied_mass = (jnp.where(mask[None], masses, 0).sum(axis=1) for mask in (above, tied))
    randomization = jnp.clip(safe_divide(alpha - mass_above[0], tied_mass[0]), 0, 1)
    alarm_chances = as_float(above, masses) + randomization * as_float(tied, masses)
    # The threshold bounds the null's share of the density at an alarm, and the signal's share at a miss.
    stderr = ranking.rows.stderr(alarm_chances[None], jax.nn.sigmoid(jnp.stack([-level, level])))
    # The test is not randomized if that would matter less than rounding or sampling error does.
    slack = 8 * jnp.finfo(alpha.dtype).eps * alpha
    negligible = (randomization * tied_mass[0] <= slack + stderr[0] / 4) | (not randomize)
    nearly_certain = (1 - randomization) * tied_mass[0] <= slack
    randomization = jnp.where(negligible, 0, jnp.where(nearly_certain, 1, randomization))
    rates = jnp.minimum(lax.stop_gradient(mass_above + randomization * tied_mass), 1)
    is_binding = lax.stop_gradient(ranking.totals[0, num_possible]) > alpha
    false_alarm = rates[0] + variation(jnp.where(is_binding, alpha, mass_above[0] + tied_mass[0]))
    converged = (stderr[0] <= alpha / 4) & (~is_binding | (rates[0] > alpha * (1 - 1e-3) - stderr[0]))
    detection = rates[1] + variation(ranking.detection(alpha))
    return Detector(
        level, false_alarm, detection, randomization, cuts if randomize else cuts[:1], stderr, converged
    )
