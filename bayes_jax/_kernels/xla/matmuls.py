"""Products of rows and weights, which go to tensor cores as float16 halves where the plan says so."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float16

from bayes_jax._core.products import matmul
from bayes_jax._kernels.numerics import halves
from bayes_jax._kernels.numerics.units import powers_of_two
from bayes_jax._kernels.xla.plans import Plan

MAX_SCALE_RATIO = 2.0**16
"""Outputs whose weights in one column differ by more would leave the halves too few bits."""


class Halves(NamedTuple):
    terms: Float16[Array, "*vectors terms"]
    """Three for each value. The small products come first, since an accumulator rounds toward zero."""
    units: Float[Array, "*vectors 1"]


def factors_of(
    weights: Float[Array, "... outputs features"], plan: Plan
) -> tuple[Any, Callable[[Float[Array, "rows features"]], Any]]:
    """The weights as `multiply` takes them, with their leading axes; and what turns rows into the same."""
    if not plan.splits(weights):
        return weights.mT, lambda rows: rows
    # Each column's scale moves from the weights to the rows, whose largest value is then the one that counts.
    exponents = halves.largest_exponents(weights.reshape(-1, weights.shape[-1]), axis=0)
    scales, inverses = (powers_of_two(sign * exponents, weights.dtype) for sign in (1, -1))
    high, low, units = _split(weights * inverses.reshape((1,) * (weights.ndim - 1) + (-1,)))

    def of_rows(rows: Float[Array, "rows features"]) -> Halves:
        high, low, units = _split(rows * scales)
        return Halves(jnp.hstack([low, high, high]), units)

    return Halves(jnp.concatenate([high, low, high], axis=-1), units), of_rows


def _split(vectors: Float[Array, "*vectors d"]) -> tuple[Array, Array, Float[Array, "*vectors 1"]]:
    exponents = halves.largest_exponents(vectors, axis=-1)
    high, low = halves.split(vectors * powers_of_two(-exponents, vectors.dtype))
    return high, low, jnp.asarray(powers_of_two(exponents, vectors.dtype)) * 2.0**-halves.HALF_EXPONENT


def multiply(rows: Any, weights: Any) -> Float[Array, "rows outputs"]:
    if not isinstance(rows, Halves):
        return matmul(rows, weights)
    products = jnp.matmul(
        rows.terms, weights.terms.T, precision=lax.Precision.HIGHEST, preferred_element_type=rows.units.dtype
    )
    return products * weights.units.T * rows.units
