"""A float32 as the sum of two float16s, for tensor cores.

Three products of such halves, high by high, high by low and low by high, have about float32's accuracy.
Float16 has little range, so a power of two first brings the largest value just under 2¹⁵. Values down to 2⁻¹⁸
of that keep 22 bits.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float16, Int32

from bayes_jax._kernels.numerics.units import exponents_of

HALF_EXPONENT = 14
"""That of the largest value, once it is scaled."""
MAX_EXPONENT = 126
"""Such a power of two and its inverse are both normal float32s."""


def largest_exponents(values: Float[Array, "*shape"], axis: int) -> Int32[Array, "..."]:
    """The exponent of the largest size along the axis, which is kept with a length of 1."""
    return jnp.clip(exponents_of(abs(values).max(axis=axis, keepdims=True)), -MAX_EXPONENT, MAX_EXPONENT)


def split(values: Float[Array, "*shape"]) -> tuple[Float16[Array, "*shape"], Float16[Array, "*shape"]]:
    """The high and the low halves of values that are below 2 in size, times `2 ** HALF_EXPONENT`."""
    scaled = values * 2.0**HALF_EXPONENT
    # XLA may drop a conversion to float16 and back, which would leave no low half.
    high = lax.reduce_precision(scaled, jnp.finfo(np.float16).nexp, jnp.finfo(np.float16).nmant)
    return high.astype(np.float16), (scaled - high).astype(np.float16)
