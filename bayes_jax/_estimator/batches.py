"""Scores the estimator's rows in float64, in batches of few shapes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from bayes_jax._inputs.rows import Encoded, Rows, SparseRows, has_nan
from bayes_jax._models.base import Model

BATCH_ROWS = (64, 2048, 65536)
"""Rows are padded to one of these, so that few shapes are ever compiled."""
MAX_PADDING_FACTOR = 4
MAX_DEVIATIONS = float(np.finfo(np.float32).max) ** 0.5
"""Farther than this from every class, float32 overflows and `decide` gives `INVALID`."""


def score_in_batches(function: Callable[..., Any], model: Model, x: Rows, *arguments: Any) -> np.ndarray:
    most = min(MAX_PADDING_FACTOR * len(x), x.batch_rows if isinstance(x, SparseRows) else np.inf)
    size = max(rows for rows in BATCH_ROWS if rows <= max(BATCH_ROWS[0], most))
    missing, parts = has_nan(x), []
    with jax.enable_x64(True):
        placed, arguments = jax.device_put((model, arguments))
        for start in range(0, len(x), size):
            rows = _mark_no_data(model, np.asarray(x[start : start + size]))
            padded = rows if len(rows) == size else np.pad(rows, ((0, size - len(rows)), (0, 0)))
            parts.append(function(placed, Encoded(padded), *arguments, missing=missing))
            jax.block_until_ready(parts[-2:-1])  # This bounds the number of dense batches that are alive.
    return np.concatenate(parts)[: len(x)]


def _mark_no_data(model: Model, x: Float[np.ndarray, "rows features"]) -> Float[np.ndarray, "rows features"]:
    """Makes markers such as float32's minimum infinite. float64 would give them to the widest class."""
    for columns, family in model.blocks:
        if (gaussian := family.ellipsoids()) is None:
            continue
        deviations = np.sqrt(gaussian.covariance.variances().max(axis=0))
        limits = np.full(x.shape[1], np.inf)
        reach = abs(gaussian.means).max(axis=0) + MAX_DEVIATIONS * deviations
        limits[list(columns)] = np.where(gaussian.used, reach, np.inf)
        if max(np.fmax.reduce(x, axis=None), -np.fmin.reduce(x, axis=None)) > limits.min():
            x = np.where(abs(x) > limits, np.inf, x)
    return x
