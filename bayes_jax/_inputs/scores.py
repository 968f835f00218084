"""Any classifier's scores. Probabilities would pass for logits, and give plausible wrong answers."""

import jax
import numpy as np
from jaxtyping import Shaped

from bayes_jax._core.arrays import AnyArray

ROUNDING, MAX_SUM_ERROR = 0.0051, 0.3
"""Probabilities may have two decimals, so each may move their sum by the first, up to the second in all."""
FIRST_ROWS = 16
MAX_COPIED_VALUES = 2**20
"""Fewer scores come from a device in less time than it takes to pick one out there."""


def check_not_probabilities(scores: Shaped[AnyArray, "..."], name: str) -> None:
    """Refuses known scores `(..., C)` that have no negative entry, and whose rows all sum to 1."""
    if isinstance(scores, jax.core.Tracer) or scores.ndim == 0 or scores.shape[-1] < 2 or not scores.size:
        return
    if isinstance(scores, jax.Array):
        # The first value settles it for log-posteriors, so many need not leave their device.
        shard = scores if len(scores.sharding.device_set) == 1 else scores.addressable_data(0)
        if shard.size > MAX_COPIED_VALUES and _first_value(shard) < 0:
            return
        scores = np.asarray(shard)
    if scores.item(0) < 0:
        return
    rows = np.atleast_2d(scores)
    first_rows = rows[(0,) * (rows.ndim - 2)][:FIRST_ROWS]
    if _may_be_probabilities(first_rows) and _may_be_probabilities(rows) and (rows > 0).any():
        raise ValueError(
            f"{name} holds probabilities: no entry is negative, and each row sums to 1. "
            "Pass their logarithms. If they really are logits, subtract 1 from all of them."
        )


def _first_value(scores: jax.Array) -> float:
    with jax.core.eval_context():
        return float(scores[(0,) * scores.ndim])


def _may_be_probabilities(rows: Shaped[np.ndarray, "... classes"]) -> bool:
    """A row that is NaN or all 0 is padding, and says nothing."""
    if (rows < 0).any():
        return False
    sums = rows.astype(np.float64).sum(axis=-1)
    return bool((abs(sums[sums > 0] - 1) < min(ROUNDING * rows.shape[-1], MAX_SUM_ERROR)).all())
