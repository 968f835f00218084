"""Exact tails and quantiles of the log-likelihood ratio `ln(p1/p0)` of two Gaussians.

In either class the ratio is a quadratic form `q` in standard normals. With `K(s) = ln E exp(s q)`,

    P(q > t) = 1/(2πi) ∫ exp(K(s) - s t) / s ds,    crossing the real axis right of 0.

Each tail has a contour of its own, so that it is accurate relative to itself, however small it is.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Complex, Float, Int

from bayes_jax._core.arrays import AnyArray, Scalar, as_float, nan_unless, variation
from bayes_jax._core.chernoff import Spectrum
from bayes_jax._covariance.pairs import GaussianPair
from bayes_jax._divergence.descent import MAX_LOGIT, Saddle, descend, find_logit, is_on_path

Statistic: TypeAlias = Int[AnyArray, "summands 2"]
"""A sum of independent log-ratios. Each summand is the class that its row comes from, and its sign."""
IN_CLASS = np.array([[[0, 1]], [[1, 1]]], np.int32)
"""`IN_CLASS[c]` is the log-ratio of one row from class `c`."""
PAIRED_DIFFERENCE = np.array([[1, 1], [0, -1]], np.int32)
"""A class 1 row's log-ratio less a class 0 row's. The AUC is the chance that it is positive."""
MIN_DEVIATION = 1e-12
"""The ratio of equal classes is given this standard deviation, which makes their ROC curve the diagonal."""
MAX_CONTOURS = 60
STEEP_SADDLE = 50.0
"""Past this saddle point, the null's contour also gives the signal's tail, so rounding errors cancel."""


class Tails(NamedTuple):
    log_upper: Float[Array, "..."]
    log_lower: Float[Array, "..."]
    converged: Bool[Array, "..."]


class _QuadraticForm(NamedTuple):
    """`constant + deviation * Σ (squares z² + √linear_variances z)`, where the sum has variance 1."""

    squares: Float[Array, " terms"]
    linear_variances: Float[Array, " terms"]
    constant: Scalar
    deviation: Scalar

    def saddle(self, logit: Scalar, level: Scalar | float) -> tuple[Saddle, Scalar]:
        """Expands the log-integrand of the sum's tail beyond `level`, and returns its value too.

        As `logit` runs over the real line, the point of expansion runs from 0 to the nearest singularity.
        """
        largest = jnp.maximum(self.squares.max(), 0)
        slack = jnp.exp(-logit)
        point = 1 / (2 * largest + slack)
        # This is `1 - 2 squares point`, written so that nothing cancels.
        blended = point * (2 * (largest - self.squares) + slack)
        linear_terms = self.linear_variances * (point / blended) / 2
        slope = (self.squares / blended + linear_terms * (1 + 1 / blended)).sum() - level
        height = (linear_terms * point - jnp.log(blended) / 2).sum() - point * level - jnp.log(point)
        pole_weights = self.linear_variances / blended / blended / blended / 2
        rates = -2 * self.squares / blended
        return Saddle(point, jnp.full_like(point, jnp.inf), slope, rates, pole_weights), height

    @property
    def mean(self) -> Scalar:
        return self.constant + self.deviation * self.squares.sum()

    def mirrored(self, sign: Scalar) -> "_QuadraticForm":
        return self._replace(squares=sign * self.squares, constant=sign * self.constant)


def _quadratic_form(spectrum: Spectrum, statistic: Statistic) -> _QuadraticForm:
    """Writes the statistic in standard normals."""
    ratios, gaps = spectrum.ratios, spectrum.squared_gaps
    # Each class has coefficients of z², squared coefficients of z, and a constant.
    null = (ratios - 1) / ratios / 2, gaps / ratios / ratios, -(gaps / ratios + jnp.log(ratios)).sum() / 2
    signal = (ratios - 1) / 2, gaps * ratios, (gaps - jnp.log(ratios)).sum() / 2
    is_null = statistic[:, :1] == 0
    signs = jnp.asarray(statistic[:, 1:], ratios.dtype)
    squares, linear_variances, constants = (
        jnp.where(is_null, first.reshape(1, -1), second.reshape(1, -1))
        for first, second in zip(null, signal, strict=True)
    )
    squares = (signs * squares).ravel()
    constant = (signs * constants).sum()
    linear_variances = jnp.where(is_constant(spectrum), MIN_DEVIATION**2, linear_variances.ravel())
    deviation = jnp.sqrt((2 * squares**2 + linear_variances).sum())
    return _QuadraticForm(squares / deviation, linear_variances / deviation / deviation, constant, deviation)


def is_constant(spectrum: Spectrum) -> Bool[Array, ""]:
    """Tells whether the classes are the same, so that the log-ratio is always 0."""
    return (spectrum.ratios == 1).all() & (spectrum.squared_gaps.sum() < MIN_DEVIATION**2)


class _Contour(NamedTuple):
    log_tail: Scalar
    nodes: Complex[Array, " nodes"]
    weights: Complex[Array, " nodes"]
    """The weights' imaginary parts sum to 1."""
    converged: Bool[Array, ""]


@jax.jit  # A solver calls this many times, and `jit` traces it only once.
def _upper_tail_contour(form: _QuadraticForm, threshold: Scalar) -> _Contour:
    """Integrates the chance that the form exceeds `threshold`."""
    level = (threshold - form.constant) / form.deviation
    logit = find_logit(lambda logit: form.saddle(logit, level)[0].slope > 0, level)
    # No saddle point exists if the threshold is past the form's maximum, or the tail underflows by far.
    beyond = logit > MAX_LOGIT[level.dtype.itemsize] - 1
    saddle, height = form.saddle(jnp.where(beyond, 0, logit), level)
    steps, weights, residual = descend(saddle._replace(cumulant_slope=1 / saddle.point))
    total = weights.imag.sum()
    return _Contour(
        jnp.where(beyond, -jnp.inf, jnp.minimum(height + jnp.log(total), 0)),
        (as_float(saddle.point, steps) + steps) / as_float(form.deviation, steps),
        weights / as_float(total, weights),
        beyond | is_on_path(residual, total, height),
    )


def _smaller_tail(form: _QuadraticForm, threshold: Scalar) -> tuple[_Contour, Scalar]:
    """Integrates the tail away from the mean. The sign is 1 for the upper tail and -1 for the lower."""
    sign = jnp.where(threshold >= form.mean, 1, -1).astype(threshold.dtype)
    return _upper_tail_contour(form.mirrored(sign), sign * threshold), sign


def _both_tails(log_tail: Scalar, sign: Scalar, converged: Bool[Array, ""]) -> Tails:
    rest = jnp.log1p(-jnp.exp(log_tail))
    return Tails(jnp.where(sign > 0, log_tail, rest), jnp.where(sign > 0, rest, log_tail), converged)


@jax.custom_jvp
def tails(statistic: Statistic, pair: GaussianPair, threshold: Scalar) -> Tails:
    """Returns the chances of being above and below a finite `threshold`, with derivatives of any order."""
    contour, sign = _smaller_tail(_quadratic_form(pair.continuation()[0], statistic), threshold)
    return _both_tails(contour.log_tail, sign, contour.converged)


@tails.defjvp
def _tails_jvp(primals: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_on_a_fixed_contour, primals[0]), primals[1:], tangents[1:])


def tails_in_each_class(pair: GaussianPair, thresholds: Float[Array, " thresholds"]) -> Tails:
    """Each field is `(thresholds, 2)`. One map over both classes compiles one contour, and not two."""
    in_both = jax.vmap(tails, (0, None, None))
    return jax.vmap(functools.partial(in_both, jnp.asarray(IN_CLASS), pair))(thresholds)


def _on_a_fixed_contour(statistic: Statistic, pair: GaussianPair, threshold: Scalar) -> Tails:
    """The integral does not depend on the path, so only the integrand is differentiated."""
    spectrum, k = pair.continuation()
    contour, sign = _smaller_tail(_quadratic_form(spectrum, statistic), lax.stop_gradient(threshold))

    def exponent(s: Complex[Array, ""]) -> Complex[Array, ""]:
        summands = as_float(statistic, s)
        return -s * as_float(threshold, s) - sum(k(1 - c - side * s, c + side * s) for c, side in summands)

    change = variation(jax.vmap(exponent)(as_float(sign, contour.nodes) * contour.nodes))
    log_tail = contour.log_tail + jnp.log((contour.weights * jnp.exp(change)).imag.sum())
    return _both_tails(log_tail, sign, contour.converged)


class Quantile(NamedTuple):
    threshold: Scalar
    false_alarm: Scalar
    """The rate that the threshold achieves. It has the derivatives of the rate that was asked for."""
    steepness: Scalar
    """How fast the logarithm of the smaller tail changes with the threshold. It has no derivative."""
    steep_detection: Scalar
    """The detection at exactly the rate asked for, past `STEEP_SADDLE`; else NaN. It has no derivative."""
    converged: Bool[Array, ""]


class _Search(NamedTuple):
    """The state of a bracketed Newton search. `contour` belongs to `threshold`, the last one tried."""

    next_threshold: Scalar
    low: Scalar
    high: Scalar
    threshold: Scalar
    contour: _Contour
    steps: Array


@jax.custom_jvp
def null_quantile(pair: GaussianPair, alpha: Scalar) -> Quantile:
    """Finds the threshold that the log-ratio exceeds with chance `alpha` in class 0."""
    form = _quadratic_form(pair.continuation()[0], IN_CLASS[0])
    # A contour for the larger tail may run off the end of the support, so the search uses the smaller tail.
    at_mean = _upper_tail_contour(form, form.mean)
    sign = jnp.where(jnp.log(alpha) <= at_mean.log_tail, 1, -1).astype(alpha.dtype)
    form = form.mirrored(sign)
    target = jnp.where(sign > 0, jnp.log(alpha), jnp.log1p(-alpha))
    eps = jnp.finfo(alpha.dtype).eps

    def laplace_estimate(logit: Scalar) -> tuple[Scalar, Scalar]:
        """Returns the level whose saddle point is at `logit`, and the Laplace estimate of its log-tail."""
        saddle, height = form.saddle(logit, 0.0)
        return saddle.slope, height - saddle.point * saddle.slope - jnp.log(2 * jnp.pi * saddle.curvature) / 2

    def improve(search: _Search) -> _Search:
        """A contour also serves for nearby thresholds, so Newton's steps along it cost next to nothing."""
        threshold = search.next_threshold
        contour = _upper_tail_contour(form, threshold)

        def newton(_: Any, move: Scalar) -> Scalar:
            weights = contour.weights * jnp.exp(-contour.nodes * as_float(move, contour.nodes))
            excess = contour.log_tail + jnp.log(weights.imag.sum()) - target
            return move + excess * weights.imag.sum() / (weights * contour.nodes).imag.sum()

        first = newton(0, jnp.zeros_like(threshold))
        move = lax.fori_loop(0, 4, newton, first)
        next_threshold = threshold + jnp.where(abs(move - first) <= abs(first) / 2, move, first)
        too_low = contour.log_tail > target
        low = jnp.where(too_low, threshold, search.low)
        high = jnp.where(too_low, search.high, threshold)
        # Past the form's maximum there is no slope to follow, and that maximum is most likely just below.
        magnitude = abs(threshold) + abs(form.constant) + form.deviation
        just_below = threshold - 4.0**search.steps * eps * magnitude
        fallback = jnp.where(high == jnp.inf, low + form.deviation, (low + high) / 2)
        fallback = jnp.where(contour.log_tail == -jnp.inf, jnp.maximum(fallback, just_below), fallback)
        in_bracket = (next_threshold >= low) & (next_threshold <= high)
        next_threshold = jnp.where(in_bracket, next_threshold, fallback)
        return _Search(next_threshold, low, high, threshold, contour, search.steps + 1)

    def should_continue(search: _Search) -> Bool[Array, ""]:
        far = abs(search.contour.log_tail - target) > (16 * eps if eps > 1e-10 else 1e-11) * (1 - target)
        resolution = 2 * eps * (abs(search.threshold) + abs(form.constant))
        past_maximum = search.contour.log_tail == -jnp.inf
        moves = (abs(search.next_threshold - search.threshold) > resolution) | past_maximum
        return (search.steps == 0) | (far & moves & (search.steps < MAX_CONTOURS))

    level = laplace_estimate(find_logit(lambda logit: laplace_estimate(logit)[1] < target, alpha))[0]
    guess = jnp.maximum(form.constant + form.deviation * level, form.mean)
    start = _Search(guess, form.mean, guess + jnp.inf, guess, at_mean, jnp.zeros_like(guess))
    *_, threshold, contour, count = lax.while_loop(should_continue, improve, start)
    converged = contour.converged & (count < MAX_CONTOURS)
    false_alarm = jnp.exp(_both_tails(contour.log_tail, sign, converged).log_upper)
    nodes, weights = contour.nodes, contour.weights
    # Class 1's density is class 0's times `exp(ratio)`, which moves the pole of the integrand by 1.
    shifted = (weights * nodes / (nodes - as_float(sign, nodes))).imag.sum()
    signal = jnp.exp(target + sign * threshold) * shifted
    steep_detection = nan_unless(nodes[0].real > STEEP_SADDLE, jnp.where(sign > 0, signal, 1 - signal))
    return Quantile(sign * threshold, false_alarm, (weights * nodes).imag.sum(), steep_detection, converged)


@null_quantile.defjvp
def _null_quantile_jvp(primals: Any, tangents: Any) -> Any:
    """Differentiates implicitly: the false-alarm rate stays `alpha` as the classes move."""
    pair = primals[0]
    found = null_quantile(*primals)

    def rate(pair: GaussianPair, threshold: Scalar) -> Scalar:
        return jnp.exp(tails(jnp.asarray(IN_CLASS[0]), pair, threshold).log_upper)

    _, rate_change = jax.jvp(lambda pair: rate(pair, found.threshold), (pair,), tangents[:1])
    slope = jax.grad(rate, 1)(pair, found.threshold)
    move = (tangents[1] - rate_change) * jnp.where(slope < 0, 1 / jnp.where(slope < 0, slope, 1), 0)
    return found, Quantile(
        move, tangents[1], jnp.zeros_like(move), jnp.zeros_like(move), jnp.zeros_like(move, jax.dtypes.float0)
    )
