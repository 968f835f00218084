"""Counts the values of coded rows where they lie: on the host, on their devices, or under tracing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from bayes_jax import _kernels as kernels
from bayes_jax._core import segments
from bayes_jax._core.arrays import (
    AnyArray,
    as_float,
    float_dtype,
    is_concrete,
    namespace,
    nan_unless,
)
from bayes_jax._core.checks import host_value
from bayes_jax._fitting.column_sums import BATCH_ROWS, BITS, sum_columns, sum_on_devices
from bayes_jax._inputs.names import describe_column
from bayes_jax._kernels import as_codes, is_visible
from bayes_jax._sources.training_set import TrainingSet


def largest_codes(data: TrainingSet) -> Float[np.ndarray, " features"]:
    """The largest finite value that is read in each column. It is at least 0, or 1 for Booleans."""
    x: Any = np.asarray(data.x) if kernels.is_on_host(data.x) else data.x
    xp = namespace(x)
    weights = data.weights if is_concrete(data.weights) else None
    initial = np.array(x.dtype == bool, x.dtype)
    # They decide shapes, so they must be known even within a caller's jit.
    with jax.ensure_compile_time_eval():
        is_read = xp.isfinite(x) if weights is None else xp.isfinite(x) & (weights != 0)[:, None]
        return host_value(x.max(axis=0, initial=initial, where=is_read)).astype(np.float64)


def count_values(
    data: TrainingSet, sizes: segments.Sizes, missing_code: int | None
) -> tuple[Float[AnyArray, " classes"], Float[AnyArray, "classes values"]]:
    """Returns the weight of each class, and of each value within it."""
    if not kernels.is_on_host(data.arrays):
        rows, values = sum_on_devices(_count_traced, data, sizes, missing_code)
        if not is_concrete(rows, values) or np.isfinite(values).all():
            return rows, values
    # Rows on devices come here only to have their bad value named.
    x, classes, weights = jax.tree.map(host_value, data.arrays)
    return _count_on_host(data._replace(x=x, classes=classes, weights=weights), sizes, missing_code)


def count_bits(data: TrainingSet) -> tuple[Float[AnyArray, " classes"], Float[AnyArray, "classes values"]]:
    """`count_values` for sparse binary rows. The zeros are what the ones leave."""
    rows, ones, seen = sum_columns(data, BITS)
    xp = namespace(ones)
    return rows, xp.stack([xp.where(seen < ones, 0, seen - ones), ones], axis=-1).reshape(len(rows), -1)


def _count_on_host(
    data: TrainingSet, sizes: segments.Sizes, missing_code: int | None
) -> tuple[Float[np.ndarray, " classes"], Float[np.ndarray, "classes values"]]:
    x = np.asarray(data.x)
    classes = np.asarray(data.classes, np.intp)
    count = len(data.labels)
    weights = np.ones(len(x)) if data.weights is None else data.weights
    first = segments.starts(sizes)
    width = sum(sizes)
    counts = np.zeros(count * width)
    step = max(1, max(2**16, counts.size) // len(sizes))
    for start in range(0, len(x), step):
        part = slice(start, start + step)
        values = x[part].astype(np.float64)
        read = _is_read(values, weights[part], missing_code, data.missing)
        codes, known = as_codes(values, sizes)
        if (read & ~known).any():
            row, j = map(int, np.argwhere(read & ~known)[0])
            raise ValueError(
                f"x is {values[row, j]:g} in row {data.first_row + start + row}, "
                f"{describe_column(j, data.feature_names)}, whose codes are the "
                f"whole numbers from 0 to {sizes[j] - 1}."
                + ("" if is_visible(values[row, j], missing_code) else " For gaps, pass missing=True.")
            )
        places = classes[part, None] * width + first + codes
        counts += np.bincount(places.ravel(), (weights[part, None] * read).ravel(), counts.size)
    return np.bincount(classes, weights, count).astype(float), counts.reshape(count, width)


def _count_traced(
    x: jax.Array,
    classes: jax.Array,
    weights: jax.Array | None,
    count: int,
    missing: bool,
    sizes: segments.Sizes,
    missing_code: int | None,
) -> tuple[Float[jax.Array, " classes"], Float[jax.Array, "classes values"]]:
    """Counts in batches, because float32 cannot count past 2²⁴ one row at a time."""
    dtype = float_dtype(x)
    weights = jnp.ones(len(x), dtype) if weights is None else weights.astype(dtype)

    def add(totals: Any, batch: Any) -> Any:
        class_totals, value_totals = totals
        values, classes, weights = batch
        values = values.astype(dtype)
        read = _is_read(values, weights, missing_code, missing)
        codes, known = as_codes(values, sizes)
        places = classes[:, None], segments.starts(sizes)[None] + codes
        added = nan_unless(known | ~read, weights[:, None] * as_float(read, weights))
        counts = jnp.zeros_like(value_totals).at[places].add(added)
        return class_totals + jax.ops.segment_sum(weights, classes, count), value_totals + counts

    zeros = jnp.zeros(count, dtype), jnp.zeros((count, sum(sizes)), dtype)
    return kernels.fold_rows(add, zeros, (x, classes, weights), BATCH_ROWS)


def _is_read(
    x: Float[AnyArray, "rows features"],
    weights: Float[AnyArray, " rows"],
    missing_code: int | None,
    missing: bool,
) -> Bool[AnyArray, "rows features"]:
    """Tells which cells are counted: all but gaps, and rows of weight 0."""
    return (weights != 0)[:, None] & (is_visible(x, missing_code) | (not missing))
