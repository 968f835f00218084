"""Scores the estimator's rows in float64, in batches of few shapes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import float_dtype
from bayes_jax._core.forks import refuse_if_forked
from bayes_jax._inputs.rows import Encoded, Rows, SparseRows, has_nan
from bayes_jax._kernels import in_float64
from bayes_jax._models.model import Model

BATCH_ROWS = (64, 2048, 65536)
"""Rows are padded to one of these, so that few shapes are ever compiled."""
BATCH_CELLS = 2**23
"""A batch has no more features, and no more scores, than this, unless it is of the smallest size."""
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
    if kernels.is_on_accelerator(x):
        with in_float64():
            return np.array(function(model, _within(x, limits), *arguments, missing=has_nan(x)))
    # Only measurements have limits. Without any, the scoring calls take sparse rows as they are.
    stays_sparse = isinstance(x, SparseRows) and np.isinf(limits).all()
    width = max(model.num_classes, 1 if stays_sparse else x.shape[1])
    most = min(MAX_PADDING_FACTOR * len(x), BATCH_CELLS // width)
    size = max(rows for rows in BATCH_ROWS if rows <= max(BATCH_ROWS[0], most))
    missing = has_nan(x)
    result = None
    refuse_if_forked()
    with in_float64():
        placed, arguments = jax.device_put((model, arguments))
        for start in range(0, len(x), size):
            batch = _sparse_batch(x, start, size) if stays_sparse else _dense_batch(x, start, size, limits)
            found = np.asarray(function(placed, batch, *arguments, missing=missing))
            result = np.empty((len(x), *found.shape[1:]), found.dtype) if result is None else result
            result[start : start + size] = found[: len(x) - start]
    assert result is not None
    return result


@jax.jit
def _within(
    x: Shaped[Array, "rows features"], limits: Float[Array, " features"]
) -> Float[Array, "rows features"]:
    x = x.astype(float_dtype(x))
    return jnp.where(abs(x) > limits.astype(x.dtype)[None], jnp.inf, x)


def _sparse_batch(x: Any, start: int, size: int) -> Any:
    return SparseRows(x.matrix[start : start + size]).padded(size).matrix


def _dense_batch(x: Rows, start: int, size: int, limits: Float[np.ndarray, " features"]) -> Encoded:
    rows = np.asarray(x[start : start + size])
    if max(np.fmax.reduce(rows, axis=None), -np.fmin.reduce(rows, axis=None)) > limits.min():
        rows = np.where(abs(rows) > limits, np.inf, rows)
    return Encoded(rows if len(rows) == size else np.pad(rows, ((0, size - len(rows)), (0, 0))))


def value_limits(model: Model) -> Float[np.ndarray, " features"]:
    """Beyond these lie markers such as float32's minimum, which float64 would give to the widest class."""
    limits = np.full(model.num_features, np.inf)
    for columns, density in (part for member in model.members for part in member.parts):
        if (gaussian := density.ellipsoids()) is not None:
            deviations = np.sqrt(gaussian.covariance.variances().max(axis=0))
            reach = abs(gaussian.means).max(axis=0) + MAX_DEVIATIONS * deviations
            limits[list(columns)] = np.where(gaussian.used, reach, np.inf)
    return limits
