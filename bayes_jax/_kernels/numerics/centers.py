"""One center for the rows under all classes, so that a product can serve them all."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._core.arrays import safe_divide
from bayes_jax._core.layout import DENSE
from bayes_jax._core.points import Points
from bayes_jax._kernels.numerics.units import column_exponents, scale_columns


class Center(NamedTuple):
    point: Float[Array, " features"]
    distances: Float[Array, " classes"]
    """The size of the terms that cancel when a class whitens its mean's step from the point."""


def common_center(factors: Float[Array, "classes features features"], means: Points) -> Center:
    """The mean of the means, weighted toward narrow classes."""
    exponents = column_exponents(factors, DENSE)
    sensitivity = jnp.square(scale_columns(factors, exponents)).sum(axis=1)
    center = (safe_divide(sensitivity, sensitivity.sum(axis=0, keepdims=True)) * means.high).sum(axis=0)
    squares = sensitivity * jnp.square(scale_columns(means.minus(center), -exponents))
    return Center(center, jnp.sqrt(squares.sum(axis=1)))
