"""The contour integral `1/(2πi) ∫ exp(f(s)) ds`.

`f` is a Gaussian quadratic form's cumulant function, less `ln s` and perhaps `ln(1 - s)`. These
logarithms give the integrand a pole to the left of its saddle point, and perhaps one to the right.

On the path of steepest descent from the saddle, `f` falls by `t²/2` and stays real, so nothing cancels:

    integral = exp(f(saddle)) / π ∫ exp(-t²/2) Im s'(t) dt,    t from 0 to ∞,

which the midpoint rule integrates to near machine precision.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Complex, Float

from bayes_jax._core.arrays import Scalar, as_float
from bayes_jax._core.roots import bisect
from bayes_jax._kernels import has_float64

NODES_AND_MAX_T = {4: (24, 8.0), 8: (64, 11.0)}
"""Maps the bytes per float to the number of quadrature nodes and the largest `t`."""
MAX_MULTIPLIED_FACTORS = 24
"""A product of more factors than this could overflow, so their logarithms are summed instead."""
NEWTON_STEPS = 3
"""This many corrections put each node on the path."""
MAX_LOGIT = {4: 32.0, 8: 48.0}
"""Maps the bytes per float to the half-width of the bracket in which a saddle point is sought."""


class Saddle(NamedTuple):
    """The exponent `f` near a real point, as a function of the complex offset `z` from that point."""

    point: Scalar
    complement: Scalar
    """The distance to the pole on the right, or infinity. The pole on the left is `point` away."""
    cumulant_slope: Scalar
    """The slope of `f` without those poles' terms."""
    rates: Float[Array, " d"]
    """The cumulant function has a pole and a branch point at each `z = -1/rate`."""
    pole_weights: Float[Array, " d"]
    """The coefficient of `z² / (1 + rate z)` for each rate."""

    @property
    def slope(self) -> Scalar:
        return self.cumulant_slope - 1 / self.point + 1 / self.complement

    @property
    def curvature(self) -> Scalar:
        return (2 * self.pole_weights + self.rates**2 / 2).sum() + self.point**-2 + self.complement**-2

    def change(self, z: Complex[Array, ""]) -> tuple[Complex[Array, ""], Complex[Array, ""]]:
        """Returns `f(point + z) - f(point)` and its derivative.

        Each factor keeps its own branch of the logarithm, so that `f` is continuous along the path.
        """
        end_rates = as_float(jnp.stack([1 / self.point, -(1 / self.complement)]), z)
        rates = as_float(self.rates, z)
        pole_weights = as_float(self.pole_weights, z)
        slope = as_float(self.cumulant_slope, z)
        scaled = rates * z
        damping = _reciprocal(1 + scaled)
        pole_terms = pole_weights * z * z * damping
        curvatures = pole_weights * (1 + damping) + as_float(self.rates**2 / 2, z)
        derivative = slope + (z * damping * curvatures).sum()
        derivative -= (end_rates * _reciprocal(1 + end_rates * z)).sum()
        if self.rates.dtype == jnp.float64 and len(rates) <= MAX_MULTIPLIED_FACTORS:
            logarithm = _log_product(1 + jnp.concatenate([rates, end_rates, end_rates]) * z)
            linear = z * as_float(self.cumulant_slope + self.rates.sum() / 2, z)
            return linear + pole_terms.sum() - logarithm / 2, derivative
        nonlinear = ((scaled - _log1p(scaled)) / 2 + pole_terms).sum() - _log1p(end_rates * z).sum()
        return z * slope + nonlinear, derivative


def _reciprocal(z: Complex[Array, "*shape"]) -> Complex[Array, "*shape"]:
    return z.conj() * as_float(1 / (z.real**2 + z.imag**2), z) if z.dtype == jnp.complex128 else 1 / z


def _log_product(factors: Complex[Array, " factors"]) -> Complex[Array, ""]:
    """Sums the factors' logarithms, from one logarithm of their product and its winding number.

    This is faster than a logarithm for each factor, and costs a few digits.
    """

    def multiply(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        product = left[0] * right[0]
        below = left[0].imag < 0
        crosses_cut = (below == (right[0].imag < 0)) & (below != (product.imag < 0))
        return product, left[1] + right[1] + as_float(crosses_cut, left[1]) * (
            1 - 2 * as_float(below, left[1])
        )

    start = jnp.ones((), factors.dtype), jnp.zeros((), factors.real.dtype)
    product, windings = lax.reduce((factors, jnp.zeros_like(factors.real)), start, multiply, (0,))
    angle = jnp.arctan2(product.imag, product.real) + 2 * jnp.pi * windings
    return lax.complex(jnp.log(product.real**2 + product.imag**2) / 2, angle)


def _log1p(z: Complex[Array, "*shape"]) -> Complex[Array, "*shape"]:
    """Computes `ln(1 + z)` from real functions, which is several times faster than XLA's complex one."""
    excess = z.real * (2 + z.real) + z.imag**2
    squared = (1 + z.real) ** 2 + z.imag**2
    return lax.complex(
        jnp.where(squared > 0.5, jnp.log1p(excess), jnp.log(squared)) / 2, jnp.arctan2(z.imag, 1 + z.real)
    )


def find_logit(is_past: Callable[[Scalar], Bool[Array, ""]], like: Scalar) -> Scalar:
    """Finds where `is_past` turns true, between `-MAX_LOGIT` and `MAX_LOGIT`."""
    edge = jnp.full_like(like, MAX_LOGIT[like.dtype.itemsize])
    return bisect(is_past, -edge, edge, min(jnp.finfo(like.dtype).nmant + 5, 44))[0]


@jax.jit  # Every contour of the same size then shares one trace.
def descend(saddle: Saddle) -> tuple[Complex[Array, " nodes"], Complex[Array, " nodes"], Scalar]:
    """Places the quadrature nodes on the path of steepest descent.

    Returns the nodes' offsets from the saddle point, weights whose imaginary parts sum to the integral, and
    the weighted residual by which the nodes miss the path.
    """
    precision = jnp.finfo(saddle.point.dtype)
    if precision.bits == 64 and not has_float64():
        raise ValueError(
            "The exact errors of a float64 model need complex128, which a TPU lacks. Make the model and the "
            "call within jax.default_device('cpu'), or use a float32 model."
        )
    count, max_t = NODES_AND_MAX_T[precision.dtype.itemsize]
    spacing = max_t / count

    def advance(z: Complex[Array, ""], relative_step: Complex[Array, ""]) -> Complex[Array, ""]:
        """Steps in `ln z`, as the path spans many decades. It stays above the real axis."""
        z *= jnp.exp(relative_step / as_float(jnp.maximum(1, abs(relative_step) / 2), z))
        return lax.complex(z.real, abs(z.imag))

    def place_node(guess: Complex[Array, ""], t: Scalar) -> tuple[Any, Any]:
        """Solves `change(z) = -t²/2`, and extrapolates to a guess for the next node."""
        drop = as_float(t * t / 2, guess)

        def correct(_: Any, z: Complex[Array, ""]) -> Complex[Array, ""]:
            change, derivative = saddle.change(z)
            return advance(z, -(change + drop) / (z * derivative))

        z = lax.fori_loop(0, NEWTON_STEPS, correct, guess)
        change, derivative = saddle.change(z)
        velocity = as_float(-t, z) / derivative
        weight = as_float(jnp.exp(-t * t / 2), z) * velocity * spacing / jnp.pi
        next_guess = advance(z, as_float(t, z) * velocity / z * as_float(jnp.log1p(spacing / t), z))
        return next_guess, (z, weight, abs(change + drop))

    times = (jnp.arange(count, dtype=precision.dtype) + 0.5) * spacing
    first_guess = lax.complex(jnp.zeros_like(times[0]), times[0] * lax.rsqrt(saddle.curvature))
    _, (steps, weights, residuals) = lax.scan(place_node, first_guess, times)
    return steps, weights, (abs(weights.imag) * residuals).sum()


def is_on_path(residual: Scalar, total: Scalar, peak: Scalar) -> Bool[Array, ""]:
    """Tells whether the `residual` of `descend` is negligible beside its integral, `total`."""
    return residual < jnp.sqrt(jnp.finfo(residual.dtype).eps) * total * jnp.maximum(1, abs(peak))
