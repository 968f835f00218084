"""The exact error of any two Gaussians, as a contour integral of their Chernoff function.

    error = 1/(2πi) ∫ exp(f(s)) ds,    f(s) = s ln P0 + (1-s) ln P1 - k(s) - ln(s (1-s))

along any path that crosses the real axis between 0 and 1. There `f` has one minimum, the saddle, from
which `descend` follows the path of steepest descent.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Complex, Float

from bayes_jax._core.arrays import Scalar, as_float, variation
from bayes_jax._core.chernoff import Spectrum
from bayes_jax._covariance.pairs import GaussianPair
from bayes_jax._divergence.descent import Saddle, descend, find_logit, is_on_path


def _saddle_at(spectrum: Spectrum, log_odds: Scalar, logit: Scalar) -> Saddle:
    """Expands `f` at `s = sigmoid(logit)`."""
    point = jax.nn.sigmoid(logit)
    complement = jax.nn.sigmoid(-logit)
    ratios = spectrum.ratios
    blended = complement + point * spectrum.ratios
    rates = (ratios - 1) / blended
    # A ratio may be so large that the square of `blended` is out of range.
    mean_terms = spectrum.squared_gaps / blended * (complement**2 / blended - point**2 * (ratios / blended))
    cumulant_slope = log_odds - (mean_terms + rates - jnp.log(ratios)).sum() / 2
    pole_weights = spectrum.squared_gaps / blended * (ratios / blended) / blended / 2
    return Saddle(point, complement, cumulant_slope, rates, pole_weights)


class Contour(NamedTuple):
    """The error, and the quadrature nodes `s` and `1 - s` that gave it."""

    log_error: Scalar
    nodes: Complex[Array, " nodes"]
    complements: Complex[Array, " nodes"]
    weights: Complex[Array, " nodes"]
    """`Im Σ weights * g(nodes)` is the factor by which multiplying the integrand by `g` changes the error."""
    converged: Bool[Array, ""]


def trace_contour(spectrum: Spectrum, log_priors: Float[Array, " 2"]) -> Contour:
    """Integrates along the path of steepest descent. The log-priors must be finite, with any sum."""
    log_odds = log_priors[0] - log_priors[1]
    # The saddle may lie within 1e-13 of either end, so it is sought as a logit.
    logit = find_logit(lambda u: _saddle_at(spectrum, log_odds, u).slope > 0, log_odds)
    saddle = _saddle_at(spectrum, log_odds, logit)
    offsets, weights, residual = descend(saddle)
    point = saddle.point
    complement = saddle.complement
    total = weights.imag.sum()
    peak = point * log_priors[0] + complement * log_priors[1] - spectrum.k(point, complement)
    converged = is_on_path(residual, total, peak)
    log_error = peak + jnp.log(total / (point * complement))
    nodes = as_float(point, offsets) + offsets
    complements = as_float(complement, offsets) - offsets
    return Contour(log_error, nodes, complements, weights / as_float(total, weights), converged)


@jax.custom_jvp
def log_contour_error(pair: GaussianPair, log_priors: Float[Array, " 2"]) -> tuple[Scalar, Bool[Array, ""]]:
    """Returns `ln ∫ min(P0 p0, P1 p1)` and whether it converged. It has derivatives of any order."""
    contour = trace_contour(pair.continuation()[0], log_priors)
    return contour.log_error, contour.converged


@log_contour_error.defjvp
def _log_contour_error_jvp(primals: Any, tangents: Any) -> Any:
    return jax.jvp(_on_a_fixed_contour, primals, tangents)


def _on_a_fixed_contour(pair: GaussianPair, log_priors: Float[Array, " 2"]) -> tuple[Scalar, Bool[Array, ""]]:
    """The integral does not depend on the path, so only the integrand is differentiated."""
    spectrum, k = pair.continuation()
    contour = trace_contour(spectrum, lax.stop_gradient(log_priors))
    nodes, complements = contour.nodes, contour.complements
    first, second = as_float(log_priors, nodes)
    change = variation(nodes * first + complements * second - jax.vmap(k)(nodes, complements))
    return contour.log_error + jnp.log((contour.weights * jnp.exp(change)).imag.sum()), contour.converged
