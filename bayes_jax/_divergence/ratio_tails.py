"""Exact tails and quantiles of the log-likelihood ratio `ln(p1/p0)` of two Gaussians.

In either class the ratio is a quadratic form `q` in standard normals. With `K(s) = ln E exp(s q)`,

    P(q > t) = 1/(2πi) ∫ exp(K(s) - s t) / s ds,    crossing the real axis right of 0.

Each tail has a contour of its own, so that it is accurate relative to itself, however small it is.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Complex, Float

from bayes_jax._core.arrays import Scalar, nan_unless, variation
from bayes_jax._divergence.descent import MAX_LOGIT, Saddle, descend, find_logit, is_on_path
from bayes_jax._divergence.gaussian_pairs import GaussianPair, Spectrum

Statistic: TypeAlias = tuple[tuple[int, int], ...]
"""A sum of independent log-ratios: for each, the class that its row comes from, and its sign."""
IN_CLASS: tuple[Statistic, ...] = (((0, 1),), ((1, 1),))
LEAD: Statistic = ((1, 1), (0, -1))
"""A row of class 1 against one of class 0. The chance that it is positive is the area under the ROC curve."""
LEAST_DEVIATION = 1e-12
"""Gives the ratio of equal classes a spread, which makes their ROC curve the diagonal."""
MAX_CONTOURS = 60
STEEP = 50.0
"""Beyond this saddle, the null's contour serves the signal too, and the two tails share their rounding."""


class Tails(NamedTuple):
    log_upper: Scalar
    log_lower: Scalar
    converged: Bool[Array, ""]


class _Form(NamedTuple):
    """`constant + deviation * Σ (squares z² + √spreads z)`, where the sum has variance 1."""

    squares: Float[Array, " terms"]
    spreads: Float[Array, " terms"]
    constant: Scalar
    deviation: Scalar

    def saddle(self, logit: Scalar, level: Scalar | float) -> tuple[Saddle, Scalar]:
        """The integrand for the sum's tail beyond `level`, and its logarithm, at a point named by `logit`."""
        widest, room = jnp.maximum(self.squares.max(), 0), jnp.exp(-logit)
        point = 1 / (2 * widest + room)
        blend = point * (2 * (widest - self.squares) + room)  # 1 - 2 squares point, without cancelling.
        pulls = self.spreads * (point / blend) / 2
        slope = (self.squares / blend + pulls * (1 + 1 / blend)).sum() - level
        height = (pulls * point - jnp.log(blend) / 2).sum() - point * level - jnp.log(point)
        strengths = self.spreads / blend / blend / blend / 2
        return Saddle(
            point, jnp.full_like(point, jnp.inf), slope, -2 * self.squares / blend, strengths
        ), height

    @property
    def mean(self) -> Scalar:
        return self.constant + self.deviation * self.squares.sum()

    def mirrored(self, sign: Scalar) -> "_Form":
        return self._replace(squares=sign * self.squares, constant=sign * self.constant)


def _form(spectrum: Spectrum, statistic: Statistic) -> _Form:
    ratios, gaps = spectrum.ratios, spectrum.squared_gaps
    terms = [
        ((ratios - 1) / ratios / 2, gaps / ratios / ratios, -(gaps / ratios + jnp.log(ratios)).sum() / 2),
        ((ratios - 1) / 2, gaps * ratios, (gaps - jnp.log(ratios)).sum() / 2),
    ]
    squares = jnp.concatenate([sign * terms[c][0] for c, sign in statistic])
    spreads = jnp.concatenate([terms[c][1] for c, _ in statistic])
    spreads = jnp.where(is_constant(spectrum), LEAST_DEVIATION**2, spreads)
    deviation = jnp.sqrt((2 * squares**2 + spreads).sum())
    constant = jnp.stack([sign * terms[c][2] for c, sign in statistic]).sum()
    return _Form(squares / deviation, spreads / deviation / deviation, constant, deviation)


def is_constant(spectrum: Spectrum) -> Bool[Array, ""]:
    """Whether the classes are the same, so that the ratio is always 0."""
    return (spectrum.ratios == 1).all() & (spectrum.squared_gaps.sum() < LEAST_DEVIATION**2)


class _Contour(NamedTuple):
    log_tail: Scalar
    nodes: Complex[Array, " nodes"]
    weights: Complex[Array, " nodes"]
    """Their imaginary parts sum to 1."""
    converged: Bool[Array, ""]


def _trace(form: _Form, threshold: Scalar) -> _Contour:
    """For the upper tail."""
    level = (threshold - form.constant) / form.deviation
    logit = find_logit(lambda logit: form.saddle(logit, level)[0].slope > 0, level)
    # With no saddle, the threshold is past the greatest value, or the tail underflows by far.
    beyond = logit > MAX_LOGIT[level.dtype.itemsize] - 1
    saddle, height = form.saddle(jnp.where(beyond, 0, logit), level)
    steps, weights, miss = descend(saddle._replace(tilt=1 / saddle.point))
    total = weights.imag.sum()
    return _Contour(
        jnp.where(beyond, -jnp.inf, jnp.minimum(height + jnp.log(total), 0)),
        (saddle.point + steps) / form.deviation,
        weights / total,
        beyond | is_on_path(miss, total, height),
    )


def _smaller_side(form: _Form, threshold: Scalar) -> tuple[_Contour, Scalar]:
    sign = jnp.where(threshold >= form.mean, 1, -1).astype(threshold.dtype)
    return _trace(form.mirrored(sign), sign * threshold), sign


def _both_sides(log_tail: Scalar, sign: Scalar, converged: Bool[Array, ""]) -> Tails:
    rest = jnp.log1p(-jnp.exp(log_tail))
    return Tails(jnp.where(sign > 0, log_tail, rest), jnp.where(sign > 0, rest, log_tail), converged)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def tails(statistic: Statistic, pair: GaussianPair, threshold: Scalar) -> Tails:
    """The chances that the statistic is above and below a finite `threshold`. Differentiable to any order."""
    contour, sign = _smaller_side(_form(pair.continuation()[0], statistic), threshold)
    return _both_sides(contour.log_tail, sign, contour.converged)


@tails.defjvp
def _tails_jvp(statistic: Statistic, primals: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_on_a_frozen_contour, statistic), primals, tangents)


def _on_a_frozen_contour(statistic: Statistic, pair: GaussianPair, threshold: Scalar) -> Tails:
    spectrum, k = pair.continuation()
    contour, sign = _smaller_side(_form(spectrum, statistic), lax.stop_gradient(threshold))

    def exponent(s: Complex[Array, ""]) -> Complex[Array, ""]:
        return -s * threshold - sum(k(1 - c - own * s, c + own * s) for c, own in statistic)

    change = variation(jax.vmap(exponent)(sign * contour.nodes))
    log_tail = contour.log_tail + jnp.log((contour.weights * jnp.exp(change)).imag.sum())
    return _both_sides(log_tail, sign, contour.converged)


class Quantile(NamedTuple):
    threshold: Scalar
    false_alarm: Scalar
    """What the threshold gives. It has the derivatives of the rate that was asked for."""
    steepness: Scalar
    """How fast the logarithm of the smaller tail changes with the threshold. It has no derivative."""
    steep_detection: Scalar
    """Detection at exactly the rate asked for, where the tail is `STEEP`; else NaN. It has no derivative."""
    converged: Bool[Array, ""]


class _Search(NamedTuple):
    following: Scalar
    low: Scalar
    high: Scalar
    threshold: Scalar
    contour: _Contour
    steps: Array


@jax.custom_jvp
def null_quantile(pair: GaussianPair, alpha: Scalar) -> Quantile:
    """The threshold that the ratio exceeds with chance `alpha` in class 0."""
    form = _form(pair.continuation()[0], IN_CLASS[0])
    # Short of the mean a contour may run off the end of the support, so the search starts from the far side.
    at_mean = _trace(form, form.mean)
    sign = jnp.where(jnp.log(alpha) <= at_mean.log_tail, 1, -1).astype(alpha.dtype)
    form = form.mirrored(sign)
    target, eps = jnp.where(sign > 0, jnp.log(alpha), jnp.log1p(-alpha)), jnp.finfo(alpha.dtype).eps

    def laplace_estimate(logit: Scalar) -> tuple[Scalar, Scalar]:
        """The level whose saddle is there, and roughly its tail."""
        saddle, height = form.saddle(logit, 0.0)
        return saddle.slope, height - saddle.point * saddle.slope - jnp.log(2 * jnp.pi * saddle.curvature) / 2

    def improve(search: _Search) -> _Search:
        """A contour also serves for nearby thresholds, so Newton's steps along it cost next to nothing."""
        threshold, contour = search.following, _trace(form, search.following)

        def newton(_: Any, move: Scalar) -> Scalar:
            weights = contour.weights * jnp.exp(-contour.nodes * move)
            excess = contour.log_tail + jnp.log(weights.imag.sum()) - target
            return move + excess * weights.imag.sum() / (weights * contour.nodes).imag.sum()

        first = newton(0, jnp.zeros_like(threshold))
        move = lax.fori_loop(0, 4, newton, first)
        following = threshold + jnp.where(abs(move - first) <= abs(first) / 2, move, first)
        short = contour.log_tail > target
        low, high = jnp.where(short, threshold, search.low), jnp.where(short, search.high, threshold)
        # Past the greatest value there is no slope, and that value is most likely just behind.
        behind = threshold - 4.0**search.steps * eps * (abs(threshold) + abs(form.constant) + form.deviation)
        fallback = jnp.where(high == jnp.inf, low + form.deviation, (low + high) / 2)
        fallback = jnp.where(contour.log_tail == -jnp.inf, jnp.maximum(fallback, behind), fallback)
        following = jnp.where((following >= low) & (following <= high), following, fallback)
        return _Search(following, low, high, threshold, contour, search.steps + 1)

    def unsettled(search: _Search) -> Bool[Array, ""]:
        far = abs(search.contour.log_tail - target) > (16 * eps if eps > 1e-10 else 1e-11) * (1 - target)
        grain = 2 * eps * (abs(search.threshold) + abs(form.constant))
        moves = (abs(search.following - search.threshold) > grain) | (search.contour.log_tail == -jnp.inf)
        return (search.steps == 0) | (far & moves & (search.steps < MAX_CONTOURS))

    level = laplace_estimate(find_logit(lambda logit: laplace_estimate(logit)[1] < target, alpha))[0]
    guess = jnp.maximum(form.constant + form.deviation * level, form.mean)
    start = _Search(guess, form.mean, guess + jnp.inf, guess, at_mean, jnp.zeros_like(guess))
    *_, threshold, contour, count = lax.while_loop(unsettled, improve, start)
    converged = contour.converged & (count < MAX_CONTOURS)
    false_alarm = jnp.exp(_both_sides(contour.log_tail, sign, converged).log_upper)
    nodes, weights = contour.nodes, contour.weights
    signal = jnp.exp(target + sign * threshold) * (weights * nodes / (nodes - sign)).imag.sum()
    steep_detection = nan_unless(nodes[0].real > STEEP, jnp.where(sign > 0, signal, 1 - signal))
    return Quantile(sign * threshold, false_alarm, (weights * nodes).imag.sum(), steep_detection, converged)


@null_quantile.defjvp
def _null_quantile_jvp(primals: Any, tangents: Any) -> Any:
    """The rate stays `alpha` as the classes move."""
    (pair, _), found = primals, null_quantile(*primals)

    def rate(pair: GaussianPair, threshold: Scalar) -> Scalar:
        return jnp.exp(tails(IN_CLASS[0], pair, threshold).log_upper)

    _, drift = jax.jvp(lambda pair: rate(pair, found.threshold), (pair,), tangents[:1])
    slope = jax.grad(rate, 1)(pair, found.threshold)
    move = (tangents[1] - drift) * jnp.where(slope < 0, 1 / jnp.where(slope < 0, slope, 1), 0)
    return found, Quantile(
        move, tangents[1], jnp.zeros_like(move), jnp.zeros_like(move), jnp.zeros_like(move, jax.dtypes.float0)
    )
