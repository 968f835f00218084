"""The contour integral `1/(2πi) ∫ exp(f(s)) ds`.

`f` is a Gaussian quadratic form's cumulant function less one or two logarithms.

On the path of steepest descent from the saddle, `f` falls by `t²/2` and stays real, so nothing cancels:

    integral = exp(f(saddle)) / π ∫ exp(-t²/2) Im s'(t) dt,    t from 0 to ∞,

which the midpoint rule integrates to near machine precision.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Complex, Float

from bayes_jax._core.arrays import Scalar
from bayes_jax._core.roots import bisect

NODES_AND_REACH = {4: (24, 8.0), 8: (64, 11.0)}
"""By bytes per float: the number of nodes, and the largest `t`."""
MAX_MULTIPLIED_FACTORS = 24
CORRECTIONS = 3
"""Newton steps that put each node on the path."""
MAX_LOGIT = {4: 32.0, 8: 48.0}


class Saddle(NamedTuple):
    """`f` around a real point, as a function of the step `z` from it."""

    point: Scalar
    complement: Scalar
    """The distance to the pole on the right, as `point` is to that on the left. Infinite if there is none."""
    tilt: Scalar
    """The slope of `f` without those poles' terms."""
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
        """`f(point + z) - f(point)` and its derivative. Each factor keeps its own branch of the logarithm."""
        scaled, reach = self.rates * z, 1 / self.complement
        damping, poles = _reciprocal(1 + scaled), jnp.stack([1 / self.point, -reach])
        curved = self.strengths * z * z * damping
        derivative = self.tilt + (z * damping * (self.strengths * (1 + damping) + self.rates**2 / 2)).sum()
        derivative -= (poles * _reciprocal(1 + poles * z)).sum()
        if self.rates.dtype == jnp.float64 and len(self.rates) <= MAX_MULTIPLIED_FACTORS:
            logarithm = _log_product(1 + jnp.concatenate([self.rates, poles, poles]) * z)
            return z * (self.tilt + self.rates.sum() / 2) + curved.sum() - logarithm / 2, derivative
        logs = ((scaled - _log1p(scaled)) / 2 + curved).sum() - _log1p(poles * z).sum()
        return z * self.tilt + logs, derivative


def _reciprocal(z: Complex[Array, "*shape"]) -> Complex[Array, "*shape"]:
    return z.conj() * (1 / (z.real**2 + z.imag**2)) if z.dtype == jnp.complex128 else 1 / z


def _log_product(factors: Complex[Array, " factors"]) -> Complex[Array, ""]:
    """Their summed logarithms, from one logarithm and a count of turns. It costs a few digits."""

    def multiply(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        product, below = left[0] * right[0], left[0].imag < 0
        passes = (below == (right[0].imag < 0)) & (below != (product.imag < 0))
        return product, left[1] + right[1] + passes * (1 - 2 * below.astype(left[1].dtype))

    start = jnp.ones((), factors.dtype), jnp.zeros((), factors.real.dtype)
    product, turns = lax.reduce((factors, jnp.zeros_like(factors.real)), start, multiply, (0,))
    angle = jnp.arctan2(product.imag, product.real) + 2 * jnp.pi * turns
    return lax.complex(jnp.log(product.real**2 + product.imag**2) / 2, angle)


def _log1p(z: Complex[Array, "*shape"]) -> Complex[Array, "*shape"]:
    """From real functions, which is several times faster than XLA's."""
    excess, squared = z.real * (2 + z.real) + z.imag**2, (1 + z.real) ** 2 + z.imag**2
    return lax.complex(
        jnp.where(squared > 0.5, jnp.log1p(excess), jnp.log(squared)) / 2, jnp.arctan2(z.imag, 1 + z.real)
    )


def find_logit(is_past: Callable[[Scalar], Bool[Array, ""]], like: Scalar) -> Scalar:
    """Where `is_past` turns true, between `-MAX_LOGIT` and `MAX_LOGIT`."""
    edge = jnp.full_like(like, MAX_LOGIT[like.dtype.itemsize])
    return bisect(is_past, -edge, edge, min(jnp.finfo(like.dtype).nmant + 5, 44))[0]


def descend(saddle: Saddle) -> tuple[Complex[Array, " nodes"], Complex[Array, " nodes"], Scalar]:
    """The steps to the nodes; weights whose imaginary parts sum to the integral; how far the nodes missed."""
    precision = jnp.finfo(saddle.point.dtype)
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
    return steps, weights, (abs(weights.imag) * misses).sum()


def is_on_path(miss: Scalar, total: Scalar, peak: Scalar) -> Bool[Array, ""]:
    return miss < jnp.sqrt(jnp.finfo(miss.dtype).eps) * total * jnp.maximum(1, abs(peak))
