"""Scores a large batch with few gaps as whole rows, and then only the rows that have gaps again.

Whole rows are several times as quick, and one with a gap comes back invalid, so no pass looks for gaps.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from bayes_jax import _kernels as kernels
from bayes_jax._core.actions import INVALID
from bayes_jax._core.arrays import aligned_copy
from bayes_jax._core.rowwise import per_row_bytes
from bayes_jax._models.model import Model
from bayes_jax._scoring.driver import Settings
from bayes_jax._scoring.windows import can_join_on_host

MIN_VALUES = 2**18
"""A smaller batch would not repay a second program."""
PROBED_ROWS, MAX_GAPPY_SHARE = 256, 0.4


def has_few_gaps(model: Model, x: Any, settings: Settings) -> bool:
    """Whether a sample of the rows says so, and they can be scored in two parts."""
    if not isinstance(x, np.ndarray | jax.Array) or x.ndim < 2 or not can_join_on_host(model, settings, x):
        return False
    is_plain = settings.keys is None and not any(settings.noises) and not per_row_bytes(settings)
    if x.size < MIN_VALUES or not is_plain or kernels.needs_transfers() or not kernels.is_on_host(x):
        return False
    rows = np.asarray(x)
    places = np.linspace(0, x.size // x.shape[-1] - 1, PROBED_ROWS).astype(int)
    probed = rows[np.unravel_index(places, x.shape[:-1])]
    return bool((probed != probed).any(axis=1).mean() <= MAX_GAPPY_SHARE)


def in_two_parts(score: Callable[[Any, bool], list[Array]], x: Any) -> list[Array]:
    """`score` takes rows, and whether they may have gaps."""
    outputs = score(x, False)
    first = np.asarray(outputs[0])
    first = first[..., 0] if first.ndim == x.ndim else first
    places = np.nonzero(first == INVALID if first.dtype.kind == "i" else np.isnan(first))
    if not places[0].size:
        return outputs
    joined = []
    for whole, part in zip(outputs, score(np.asarray(x)[places], True), strict=True):
        values = aligned_copy(np.asarray(whole), whole.dtype)
        values[places] = part
        joined.append(jax.device_put(values, whole.sharding if whole.committed else None))
    return joined
