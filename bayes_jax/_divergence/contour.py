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

from bayes_jax._core.arrays import Scalar, variation
from bayes_jax._divergence.descent import Saddle, descend, find_logit, is_on_path
from bayes_jax._divergence.gaussian_pairs import GaussianPair, Spectrum


def _expand(spectrum: Spectrum, log_odds: Scalar, logit: Scalar) -> Saddle:
    point, complement = jax.nn.sigmoid(logit), jax.nn.sigmoid(-logit)
    ratios, blend = spectrum.ratios, complement + point * spectrum.ratios
    rates = (ratios - 1) / blend
    mean_terms = spectrum.squared_gaps * ((complement / blend) ** 2 - (point / blend) ** 2 * ratios)
    tilt = log_odds - (mean_terms + rates - jnp.log(ratios)).sum() / 2
    return Saddle(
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
    log_odds = log_priors[0] - log_priors[1]
    # The saddle may lie within 1e-13 of either end, so it is sought as a logit.
    logit = find_logit(lambda u: _expand(spectrum, log_odds, u).slope > 0, log_odds)
    saddle = _expand(spectrum, log_odds, logit)
    steps, weights, miss = descend(saddle)
    point, complement, total = saddle.point, saddle.complement, weights.imag.sum()
    peak = point * log_priors[0] + complement * log_priors[1] - spectrum.k(point, complement)
    converged = is_on_path(miss, total, peak)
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
