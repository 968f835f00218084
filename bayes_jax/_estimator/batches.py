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


def score_in_batches(
    function: Callable[..., Any],
    model: Model,
    limits: Float[np.ndarray, " features"],
    x: Rows,
    *arguments: Any,
) -> np.ndarray:
    most = min(MAX_PADDING_FACTOR * len(x), x.batch_rows if isinstance(x, SparseRows) else np.inf)
    size = max(rows for rows in BATCH_ROWS if rows <= max(BATCH_ROWS[0], most))
    missing, parts = has_nan(x), []
    with jax.enable_x64(True):
        placed, arguments = jax.device_put((model, arguments))
        for start in range(0, len(x), size):
            rows = np.asarray(x[start : start + size])
            if max(np.fmax.reduce(rows, axis=None), -np.fmin.reduce(rows, axis=None)) > limits.min():
                rows = np.where(abs(rows) > limits, np.inf, rows)
            padded = rows if len(rows) == size else np.pad(rows, ((0, size - len(rows)), (0, 0)))
            parts.append(function(placed, Encoded(padded), *arguments, missing=missing))
            if start:
                parts[-2].block_until_ready()  # This bounds the number of dense batches that are alive.
    return np.concatenate(parts)[: len(x)]


def value_limits(model: Model) -> Float[np.ndarray, " features"]:
    """Beyond these lie markers such as float32's minimum, which float64 would give to the widest class."""
    limits = np.full(model.num_features, np.inf)
    for columns, family in model.blocks:
        if (gaussian := family.ellipsoids()) is not None:
            deviations = np.sqrt(gaussian.covariance.variances().max(axis=0))
            reach = abs(gaussian.means).max(axis=0) + MAX_DEVIATIONS * deviations
            limits[list(columns)] = np.where(gaussian.used, reach, np.inf)
    return limits
