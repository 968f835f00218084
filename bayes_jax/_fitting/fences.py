"""Finds wild values, such as a slip of the keyboard or a code for "no data", and what stands in for them."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_jax._core.arrays import AnyArray, as_float, namespace, safe_divide, with_rank

FENCE_RANGES = 3.0
"""A wild value lies beyond the range of all classes' other values, by this many times that range."""
TAIL_STEPS = 6
"""The range takes in the values within its fences so many times, since a long tail has no such gap."""
MAX_WILD, MIN_CLUSTER = 16, 4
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
    return xp.minimum(xp.minimum((values + 10) // 20, 4 + values // 100), MAX_WILD)


def fences_of(x: Float[AnyArray, "classes size d"], weights: Float[AnyArray, "classes size"]) -> Fences:
    """From a sample of each class. NaN is a gap, and a row of weight 0 is not read."""
    xp = namespace(x, weights)
    signs = np.array([-1, 1], x.dtype)[:, None, None, None]
    values = xp.where((weights[..., None] > 0) & xp.isfinite(x), x, np.nan).swapaxes(1, 2)
    ordered = xp.sort(values, axis=-1)
    seen = (values == values).sum(axis=-1, keepdims=True, dtype=np.int32)
    aside = _most_wild(seen)
    depths = xp.minimum(np.arange(MAX_WILD + 1, dtype=np.int32)[None, None], aside)
    places = depths, xp.maximum(seen - 1 - depths, 0)
    # The lower end is mirrored, so that at both the values run inward, down to the first ordinary one.
    ends = signs * xp.stack([xp.take_along_axis(ordered, place, -1) for place in places])
    with np.errstate(invalid="ignore"):
        limits = _limits(ends, is_repeat=(np.arange(MAX_WILD + 1, dtype=np.int32)[None, None] > aside)[None])
    # Rows that are few may still carry much of their class's weight, and are then no accident.
    beyond = xp.where(signs * values[None] > limits, weights[None, :, None], 0).sum(axis=-1, keepdims=True)
    mean = safe_divide(weights.sum(axis=1), as_float(weights > 0, weights).sum(axis=1))[:, None, None]
    is_heavy = (beyond > (2 * as_float(aside, mean) * mean)[None]).any(axis=1, keepdims=True)
    limits = xp.where(is_heavy, np.inf, limits)
    stand_ins = ends.max(axis=-1, keepdims=True, where=ends <= limits, initial=-np.inf)
    stand_ins = xp.where(stand_ins > -np.inf, stand_ins, limits)
    return Fences((signs * limits)[:, 0, :, 0], (signs * stand_ins)[..., 0])


def _limits(
    ends: Float[AnyArray, "2 classes d depth"], is_repeat: Bool[AnyArray, "..."]
) -> Float[AnyArray, "2 1 d 1"]:
    xp = namespace(ends)

    def farthest(values: Any, is_counted: Any) -> Float[AnyArray, "2 1 d 1"]:
        return values.max(axis=(1, 3), keepdims=True, where=is_counted, initial=-np.inf)

    edges = farthest(ends[..., -1:], ends[..., -1:] == ends[..., -1:])
    # A column that is nearly constant, such as a rare flag, takes the step to its nearest other value.
    step = -farthest(edges - ends, ends > edges).max(axis=0, keepdims=True)
    width = edges.sum(axis=0, keepdims=True)
    step = xp.where(width > 0, 0, step)
    for _ in range(TAIL_STEPS):
        limits = edges + FENCE_RANGES * xp.maximum(edges.sum(axis=0, keepdims=True), step)
        edges = farthest(ends, ends <= limits)
    # Several different values that lie close together are a rare cluster, and no slips.
    is_beyond = (ends > limits) & ~is_repeat
    nearest = ends.min(axis=-1, keepdims=True, where=is_beyond, initial=np.inf)
    is_near = is_beyond & (ends - nearest < xp.maximum(width, step))
    is_new = xp.diff(ends, axis=-1, prepend=np.inf) != 0
    is_cluster = ((is_near & is_new).sum(axis=-1, keepdims=True) >= MIN_CLUSTER).any(axis=1, keepdims=True)
    return xp.where(is_cluster | ~xp.isfinite(limits), np.inf, limits)
