"""Keeps the digits that float32 takes off costs which share a large part. Only their differences decide."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float, Shaped

from bayes_jax._core.arrays import AnyArray, float_dtype, is_concrete, narrow

MAX_REGRET_ERROR = 1e-4
"""Rounding may change a regret, which is a cost above the class's least, by this share of it."""
SAMPLED_LOSSES = 256
"""If each row has its loss, this many are examined."""


def loses_differences(loss: Shaped[AnyArray, "... actions classes"], reject_cost: Any) -> bool:
    """Whether narrowing would round away differences between these costs."""
    if not isinstance(loss, np.ndarray) or loss.dtype == float_dtype(loss) or not loss.size:
        return False
    costs = _sample(loss, 2)
    if (
        isinstance(reject_cost, np.ndarray)
        and reject_cost.ndim <= 1
        and reject_cost.size in (1, loss.shape[-1])
    ):
        costs = np.concatenate([costs, np.broadcast_to(reject_cost, costs[:, :1].shape)], axis=1)
    with np.errstate(all="ignore"):
        exact, rounded = (
            table - table.min(axis=1, keepdims=True) for table in (costs, _rounded(costs, loss))
        )
        # Two nearly equal costs do not count, if the class's other actions differ by more.
        usual = np.sort(exact, axis=1)[:, None, (costs.shape[1] - 1) // 2]
        allowed = MAX_REGRET_ERROR * np.maximum(exact, usual) + 1e-15 * abs(costs)
        return bool((abs(rounded - exact) > allowed).any(axis=(1, 2)).mean() > 0.1)


def _sample(values: Shaped[np.ndarray, "..."], rank: int) -> Float[np.ndarray, "samples ..."]:
    flat = values.reshape(-1, *values.shape[-rank:])
    return flat[:: max(1, len(flat) // SAMPLED_LOSSES)].astype(np.float64)


def _rounded(costs: Shaped[np.ndarray, "*shape"], like: np.ndarray) -> Float[np.ndarray, "*shape"]:
    return costs.astype(float_dtype(like)).astype(np.float64)


def remainder(given: Shaped[AnyArray, "..."], narrowed: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """What narrowing took off. It is 0 for a cost that is traced or not finite."""
    lost = np.zeros(narrowed.shape)
    if is_concrete(given):
        wide = np.asarray(given, np.float64).reshape(narrowed.shape)
        with np.errstate(all="ignore"):
            lost = np.nan_to_num(wide - wide.astype(narrowed.dtype), posinf=0, neginf=0)
    return narrow(lost, narrowed.dtype)


def without_common_part(scores: Shaped[AnyArray, "... classes"]) -> Shaped[AnyArray, "... classes"]:
    """Subtracts the largest from each row of wide scores that are too large to be narrowed as they are."""
    if not isinstance(scores, np.ndarray) or scores.dtype.itemsize <= float_dtype(scores).itemsize:
        return scores
    # A part that all classes share shows in the first.
    first = scores[..., 0]
    if not first.size or -1024 < first.min() <= first.max() < 1024:
        return scores
    top = scores.max(axis=-1, keepdims=True)
    return scores - np.where(np.isfinite(top), top, 0)
