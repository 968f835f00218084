"""A rising map that lifts values too small for float32, such as p-values, into its range."""

from typing import Any

import numpy as np
from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, SameArray, namespace

KNEE = 2.0**-100
"""Values of this size or more stay as they are."""
ROOT = 40
"""This root takes the least float64 to 2^-125, which float32 holds."""


def needs_lift(x: Float[np.ndarray, " values"], dtype: np.dtype) -> bool:
    """Whether `dtype` would read one of the values as 0, though it is not."""
    return dtype == np.float32 and bool(((abs(x) < float(np.finfo(dtype).tiny)) & (x != 0)).any())


def lifted(x: Float[SameArray, "*shape"]) -> Float[SameArray, "*shape"]:
    return _power_below_knee(x, 1 / ROOT)


def lowered(x: Float[SameArray, "*shape"]) -> Float[SameArray, "*shape"]:
    """The way back from `lifted`."""
    return _power_below_knee(x, ROOT)


def _power_below_knee(x: Float[AnyArray, "*shape"], exponent: float) -> Any:
    xp = namespace(x)
    power = (xp.minimum(xp.abs(x), KNEE) / KNEE) ** exponent * KNEE
    return xp.where(xp.abs(x) < KNEE, xp.copysign(power, x), x)


def positions(
    x: Float[np.ndarray, "*shape"], origin: Any, is_lifted: bool, dtype: np.dtype
) -> Float[np.ndarray, "*shape"]:
    """The values as scoring will see them. Devices read subnormal numbers as 0."""
    with np.errstate(over="ignore"):
        values = (lifted(x) if is_lifted else x - origin).astype(dtype)
    return np.where(abs(values) < np.finfo(dtype).tiny, dtype.type(0), values)
