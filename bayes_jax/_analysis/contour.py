"""The exact error of any two Gaussians, as a contour integral of their Chernoff function.

    error = 1/(2πi) ∫ exp(f(s)) ds,    f(s) = s ln P0 + (1-s) ln P1 - k(s) - ln(s (1-s))

along any path that crosses the real axis between 0 and 1. There `f` has one minimum, the saddle. On
the path of steepest descent from it, `f` falls by `t²/2` and stays real, so nothing cancels:

    error = exp(f(saddle)) / π ∫ exp(-t²/2) Im s'(t) dt,    t from 0 to ∞,

which the midpoint rule integrates to near machine precision.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Complex, Float

from bayes_jax._analysis.gaussian_pairs import GaussianPair, Spectrum
from bayes_jax._analysis.pairs import Scalar
from bayes_jax._numerics.arrays import variation
from bayes_jax._numerics.roots import bisect

NODES_AND_REACH = {4: (24, 8.0), 8: (64, 11.0)}
"""By bytes per float: the number of nodes, and the largest `t`."""
CORRECTIONS = 3
"""Newton steps that put each node on the path."""
MAX_LOGIT = 32.0


class _Saddle(NamedTuple):
    """`f` around a real point, as a function of the step `z` from it."""

    point: Scalar
    complement: Scalar
    """`1 - point`, with its own digits."""
    tilt: Scalar
    """The slope of `f` without its last term."""
    rates: Float[Array, " d"]
    """`k` has a pole and a branch point at each `z = -1/rate`."""
    strengths: Float[Array, " d"]
    """The size of each pole's term."""

    @property
    def slope(self) -> Scalar:
        return self.tilt - 1 / self.point + 1 / self.complement

    @property
    def curvature(self) -> Scalar:
        return (2 * self.strengths + self.rates**2 / 2).sum() + self.point**-2 + self.complement**-2

    def fall(self, z: Complex[Array, ""]) -> tuple[Complex[Array, ""], Complex[Array, ""]]:
        """`f(point + z) - f(point)` and its derivative. With a logarithm per factor, no branch is crossed."""
        scaled = self.rates * z
        damping = 1 / (1 + scaled)
        value = z * self.tilt + (self.strengths * z * z * damping + (scaled - _log1p(scaled)) / 2).sum()
        derivative = self.tilt + (z * damping * (self.strengths * (1 + damping) + self.rates**2 / 2)).sum()
        value -= _log1p(z / self.point) + _log1p(-z / self.complement)
        return value, derivative - 1 / (self.point + z) + 1 / (self.complement - z)


def _log1p(z: Complex[Array, "*shape"]) -> Complex[Array, "*shape"]:
    """From real functions, which is several times faster than XLA's."""
    excess, squared = z.real * (2 + z.real) + z.imag**2, (1 + z.real) ** 2 + z.imag**2
    return lax.complex(
        jnp.where(squared > 0.5, jnp.log1p(excess), jnp.log(squared)) / 2, jnp.arctan2(z.imag, 1 + z.real)
    )


def _expand(spectrum: Spectrum, log_odds: Scalar, logit: Scalar) -> _Saddle:
    point, complement = jax.nn.sigmoid(logit), jax.nn.sigmoid(-logit)
    ratios, blend = spectrum.ratios, complement + point * spectrum.ratios
    rates = (ratios - 1) / blend
    mean_terms = spectrum.squared_gaps * ((complement / blend) ** 2 - (point / blend) ** 2 * ratios)
    tilt = log_odds - (mean_terms + rates - jnp.log(ratios)).sum() / 2
    return _Saddle(
        point, complement, tilt, rates, spectrum.squared_gaps / blend * (ratios / blend) / blend / 2
    )


class Contour(NamedTuple):
    log_error: Scalar
    nodes: Complex[Array, " nodes"]
    complements: Complex[Array, " nodes"]
    weights: Complex[Array, " nodes"]
    """`Im Σ weights * g(nodes)` is the factor by which multiplying the integrand by `g` changes the error."""
    converged: Bool[Array, ""]


def trace_contour(spectrum: Spectrum, log_priors: Float[Array, " 2"]) -> Contour:
    """The log-priors must be finite, and need not sum to 1."""
    log_odds, precision = log_priors[0] - log_priors[1], jnp.finfo(log_priors.dtype)
    edge = jnp.full_like(log_odds, MAX_LOGIT)
    # The saddle may lie within 1e-13 of either end, so it is sought as a logit.
    logit, _ = bisect(
        lambda u: _expand(spectrum, log_odds, u).slope > 0, -edge, edge, min(precision.nmant + 5, 44)
    )
    saddle = _expand(spectrum, log_odds, logit)
    count, reach = NODES_AND_REACH[precision.dtype.itemsize]
    spacing = reach / count

    def advance(z: Complex[Array, ""], relative_step: Complex[Array, ""]) -> Complex[Array, ""]:
        """Steps in `ln z`, as the path spans many decades; by a bounded amount, and above the real axis."""
        z *= jnp.exp(relative_step / jnp.maximum(1, abs(relative_step) / 2))
        return lax.complex(z.real, abs(z.imag))

    def place_node(guess: Complex[Array, ""], t: Scalar) -> tuple[Any, Any]:
        def correct(_: Any, z: Complex[Array, ""]) -> Complex[Array, ""]:
            fall, derivative = saddle.fall(z)
            return advance(z, -(fall + t * t / 2) / (z * derivative))

        z = lax.fori_loop(0, CORRECTIONS, correct, guess)
        fall, derivative = saddle.fall(z)
        velocity = -t / derivative
        weight = jnp.exp(-t * t / 2) * velocity * spacing / jnp.pi
        return advance(z, t * velocity / z * jnp.log1p(spacing / t)), (z, weight, abs(fall + t * t / 2))

    times = (jnp.arange(count, dtype=precision.dtype) + 0.5) * spacing
    first_guess: Array = 1j * times[0] * lax.rsqrt(saddle.curvature)
    _, (steps, weights, misses) = lax.scan(place_node, first_guess, times)
    point, complement, total = saddle.point, saddle.complement, weights.imag.sum()
    peak = point * log_priors[0] + complement * log_priors[1] - spectrum.k(point, complement)
    converged = (abs(weights.imag) * misses).sum() < jnp.sqrt(precision.eps) * total * jnp.maximum(
        1, abs(peak)
    )
    log_error = peak + jnp.log(total / (point * complement))
    return Contour(log_error, point + steps, complement - steps, weights / total, converged)


@jax.custom_jvp
def log_contour_error(pair: GaussianPair, log_priors: Float[Array, " 2"]) -> tuple[Scalar, Bool[Array, ""]]:
    """`ln ∫ min(P0 p0, P1 p1)`, and whether every node reached the path. Differentiable to any order."""
    contour = trace_contour(pair.continuation()[0], log_priors)
    return contour.log_error, contour.converged


@log_contour_error.defjvp
def _log_contour_error_jvp(primals: Any, tangents: Any) -> Any:
    return jax.jvp(_on_a_frozen_contour, primals, tangents)


def _on_a_frozen_contour(
    pair: GaussianPair, log_priors: Float[Array, " 2"]
) -> tuple[Scalar, Bool[Array, ""]]:
    """The integral does not depend on the path, so only the integrand is differentiated."""
    spectrum, k = pair.continuation()
    contour = trace_contour(spectrum, lax.stop_gradient(log_priors))
    nodes, complements = contour.nodes, contour.complements
    change = variation(nodes * log_priors[0] + complements * log_priors[1] - jax.vmap(k)(nodes, complements))
    return contour.log_error + jnp.log((contour.weights * jnp.exp(change)).imag.sum()), contour.converged
