"""Finds wild values, such as a slip of the keyboard or a code for "no data", and what stands in for them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayes_jax._core.arrays import AnyArray, as_float, namespace, safe_divide, with_rank

FENCE_RANGES = 3.0
"""A wild value lies beyond the range of all classes' other values, by this many times that range."""
ERROR_BARS = 5.0
"""A value is not wild if so many of its error bars reach back to the fence."""


class Fences(NamedTuple):
    """The first axis holds the lower end of a column, and then the upper one."""

    limits: Float[AnyArray, "2 d"]
    stand_ins: Float[AnyArray, "2 classes d"]
    """Each class's farthest value within the limits."""

    def tamed(
        self, x: Float[AnyArray, "*rows d"], classes: Int[AnyArray, "..."], noise: Float[AnyArray, "..."]
    ) -> Float[AnyArray, "*rows d"]:
        """`noise` has the variances of the errors. A gap or an infinite value stays as it is."""
        xp = namespace(self, x, classes)
        (low, high), stand_ins = (xp.asarray(part, x.dtype) for part in self)
        low, high = with_rank(low, x.ndim), with_rank(high, x.ndim)
        with np.errstate(invalid="ignore"):
            is_wild = xp.isfinite(x) & (xp.maximum(low - x, x - high) > ERROR_BARS * xp.sqrt(noise))
        return xp.where(is_wild, xp.where(x < low, *stand_ins[:, classes]), x)


def _most_wild(values: Int[AnyArray, "*shape"]) -> Int[AnyArray, "*shape"]:
    """How many of a class's values at one end of a column may be wild. More are a cluster."""
    xp = namespace(values)
    return xp.minimum(xp.minimum((values + 10) // 20, 4 + values // 100), 16)


def fences_of(x: Float[AnyArray, "classes size d"], weights: Float[AnyArray, "classes size"]) -> Fences:
    """From a sample of each class. NaN is a gap, and a row of weight 0 is not read."""
    xp = namespace(x, weights)
    values = xp.where((weights[..., None] > 0) & xp.isfinite(x), x, np.nan).swapaxes(1, 2)
    ordered, is_seen = xp.sort(values, axis=-1), values == values
    seen = is_seen.sum(axis=-1, keepdims=True, dtype=np.int32)
    aside = _most_wild(seen)
    lows, highs = (
        xp.take_along_axis(ordered, place, -1) for place in (aside, xp.maximum(seen - 1 - aside, 0))
    )
    low = lows.min(axis=0, keepdims=True, where=seen > 0, initial=np.inf)
    high = highs.max(axis=0, keepdims=True, where=seen > 0, initial=-np.inf)
    # A column that is nearly constant, such as a rare flag, takes the step to its nearest other value.
    steps = abs(values - low)
    step = steps.min(axis=(0, 2), keepdims=True, where=steps > 0, initial=np.inf)
    margin = FENCE_RANGES * xp.maximum(high - low, step)

    def limit_of(limit: AnyArray, sign: int) -> Float[AnyArray, "1 d 1"]:
        """Rows that are few may still carry much of their class's weight, and are then no accident."""
        beyond = xp.where(sign * values > sign * limit, weights[:, None], 0).sum(axis=-1, keepdims=True)
        mean = safe_divide(weights.sum(axis=1), as_float(weights > 0, weights).sum(axis=1))[:, None, None]
        is_heavy = (beyond > 2 * as_float(aside, mean) * mean).any(axis=0, keepdims=True)
        return xp.where(is_heavy | ~xp.isfinite(margin), sign * np.inf, limit)

    with np.errstate(invalid="ignore"):
        low, high = limit_of(low - margin, -1), limit_of(high + margin, 1)
    is_inside = (values >= low) & (values <= high)
    least = values.min(axis=-1, where=is_inside, initial=np.inf)
    largest = values.max(axis=-1, where=is_inside, initial=-np.inf)
    limits, stand_ins = xp.concatenate([low, high])[..., 0], xp.stack([least, largest])
    return Fences(limits, xp.where(xp.isfinite(stand_ins), stand_ins, limits[:, None]))
