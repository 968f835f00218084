"""The accumulator of the Bernoulli and categorical families, which counts each value in each class."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from bayes_jax import _kernels as kernels
from bayes_jax._core import segments
from bayes_jax._core.arrays import (
    AnyArray,
    ArrayInput,
    PriorsInput,
    as_array,
    as_float,
    as_operand,
    default_float,
    float_dtype,
    in_common_dtype,
    is_concrete,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import as_count, host_value, require
from bayes_jax._fitting.accumulator import Accumulator, check_mergeable
from bayes_jax._fitting.training_set import TrainingSet, class_priors
from bayes_jax._inputs.schema import Categories, Names, describe_column
from bayes_jax._kernels import as_codes, is_visible
from bayes_jax._models.discrete import D, from_table

MAX_CATEGORIES = 2**16
"""The most values that one feature may have. A feature with more is usually an ID or a measurement."""
BATCH_ROWS = 4096


class _Counts(NamedTuple):
    rows: Float[AnyArray, " classes"]
    """The total weight of each class."""
    values: Float[AnyArray, "classes values"]
    """The weight of each value within each class. The features' tables lie side by side."""
    sizes: segments.Sizes
    labels: Names
    feature_names: Names | None
    categories: Categories | None
    dtype: np.dtype
    """The precision of the model to be built."""


@final
@dataclasses.dataclass(frozen=True, eq=False)
class CountAccumulator(Accumulator[D]):
    """Counts how often each class has each value. The options are those of `fit_categorical`.

    Without `num_categories`, each update sizes the tables from its own rows, and all sizes must agree.
    """

    family: type[D]
    num_categories: int | Sequence[int] | None = None
    smoothing: ArrayInput = 1.0
    _: dataclasses.KW_ONLY
    statistics: _Counts | None = None

    def update(self, data: TrainingSet) -> Self:
        sizes = _table_sizes(data, self.num_categories)
        count = _count_on_host if is_concrete(data[:3]) else _count_traced
        rows, values = count(data.gathered(), sizes, self.family.missing_code)
        dtype = float_dtype(data.x) if data.categories is None else default_float()
        counts = _Counts(rows, values, sizes, data.labels, data.feature_names, data.categories, dtype)
        return self.merge(dataclasses.replace(self, statistics=counts))

    def merge(self, other: "CountAccumulator[D]") -> Self:
        ours, theirs = self.statistics, other.statistics
        merged = (ours or theirs) if ours is None or theirs is None else _merge_counts(ours, theirs)
        return dataclasses.replace(self, statistics=merged)

    def finish(self, priors: PriorsInput | None = None) -> D:
        if self.statistics is None:
            raise ValueError("There are no rows to fit.")
        return _from_counts(self.family, self.statistics, self.smoothing, priors)


def _merge_counts(a: _Counts, b: _Counts) -> _Counts:
    check_mergeable("labels", a.labels, b.labels)
    check_mergeable("columns", a.feature_names, b.feature_names)
    check_mergeable("categories", a.categories, b.categories)
    check_mergeable("numbers of categories", a.sizes, b.sizes)
    a_rows, b_rows, a_values, b_values = in_common_dtype(a.rows, b.rows, a.values, b.values)
    return a._replace(
        rows=a_rows + b_rows, values=a_values + b_values, dtype=np.promote_types(a.dtype, b.dtype)
    )


def _table_sizes(data: TrainingSet, given: int | Sequence[int] | None) -> segments.Sizes:
    """Returns the number of values that each feature can take."""
    features = data.x.shape[1]
    if given is not None:
        listed = [given] * features if np.ndim(given) == 0 else list(given)  # type: ignore[arg-type]
        if len(listed) != features:
            raise ValueError(
                f"num_categories must have one entry for each of {features} categorical columns."
            )
        sizes = [as_count(size, "num_categories") for size in listed]
    elif is_concrete(data.x):
        x = host_value(data.x)
        if data.weights is not None and is_concrete(data.weights):
            x = x[host_value(data.weights) != 0]
        sizes = [int(code) + 1 for code in x.max(axis=0, initial=x.dtype == bool, where=np.isfinite(x))]
    else:
        raise ValueError("A traced x needs num_categories.")
    for j, values in enumerate(data.categories or (None,) * features):
        if values is not None:
            if given is not None and np.ndim(given) and sizes[j] != len(values):
                raise ValueError(
                    f"num_categories gives {sizes[j]} for {describe_column(j, data.feature_names)}, "
                    f"which has {len(values)} values. "
                    "To add values that no row has, use pandas' category type."
                )
            sizes[j] = len(values)
        if sizes[j] > MAX_CATEGORIES:
            raise ValueError(
                f"The {describe_column(j, data.feature_names)} would have {sizes[j]:,} categories; the "
                f"limit is {MAX_CATEGORIES:,}. Numbers are read as codes from 0: "
                "if these are names, pass them as text."
            )
    return tuple(sizes)


def _from_counts(family: type[D], counts: _Counts, smoothing: ArrayInput, priors: PriorsInput | None) -> D:
    rows, values, sizes, labels, feature_names, categories, dtype = counts
    smoothing = widen(as_array(smoothing, "smoothing"))
    if smoothing.ndim:
        raise ValueError(f"smoothing must be a scalar; got shape {smoothing.shape}.")
    valid = require(
        (smoothing >= 0) & (smoothing < np.inf),
        lambda: f"smoothing must be finite and 0 or more; got {host_value(smoothing)}.",
    )
    valid &= require(rows.sum() > 0, "There are no rows to fit.")
    priors = class_priors(rows, priors, labels, traced=not is_concrete(values, smoothing, priors))
    # A class with no rows takes the counts of all classes together.
    values = namespace(values).where(rows[:, None] == 0, values.sum(axis=0, keepdims=True), values)
    values, smoothing = in_common_dtype(values, smoothing)
    smoothed = values + smoothing
    totals = segments.total(smoothed, sizes)
    valid &= require(
        totals > 0,
        lambda c, j: (
            f"Class {labels[c]!r} has no value in {describe_column(j, feature_names)}. "
            "Pass a positive smoothing, or drop that column."
        ),
    )
    table = nan_unless(valid, safe_divide(smoothed, segments.repeat(totals, sizes)))
    return from_table(family, table, sizes, priors, labels, dtype, feature_names, categories)


def _count_on_host(
    data: TrainingSet, sizes: segments.Sizes, missing_code: int | None
) -> tuple[Float[np.ndarray, " classes"], Float[np.ndarray, "classes values"]]:
    """Returns the weight of each class, and of each value within it."""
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
                f"x is {values[row, j]:g} in row {start + row}, {describe_column(j, data.feature_names)}, "
                f"whose codes are the whole numbers from 0 to {sizes[j] - 1}."
                + ("" if is_visible(values[row, j], missing_code) else " For gaps, pass missing=True.")
            )
        places = classes[part, None] * width + first + codes
        counts += np.bincount(places.ravel(), (weights[part, None] * read).ravel(), counts.size)
    return np.bincount(classes, weights, count).astype(float), counts.reshape(count, width)


def _count_traced(
    data: TrainingSet, sizes: segments.Sizes, missing_code: int | None
) -> tuple[Float[jax.Array, " classes"], Float[jax.Array, "classes values"]]:
    """Counts in batches, because float32 cannot count past 2²⁴ one row at a time."""
    x = jnp.asarray(as_operand(data.x, "x"))
    count = len(data.labels)
    dtype = float_dtype(x)
    weights = jnp.ones(len(x), dtype) if data.weights is None else jnp.asarray(data.weights, dtype)

    def add(totals: Any, batch: Any) -> Any:
        class_totals, value_totals = totals
        values, classes, weights = batch
        values = values.astype(dtype)
        read = _is_read(values, weights, missing_code, data.missing)
        codes, known = as_codes(values, sizes)
        places = classes[:, None], segments.starts(sizes)[None] + codes
        added = nan_unless(known | ~read, weights[:, None] * as_float(read, weights))
        counts = jnp.zeros_like(value_totals).at[places].add(added)
        return class_totals + jax.ops.segment_sum(weights, classes, count), value_totals + counts

    zeros = jnp.zeros(count, dtype), jnp.zeros((count, sum(sizes)), dtype)
    return kernels.fold_rows(add, zeros, (x, jnp.asarray(data.classes), weights), BATCH_ROWS)


def _is_read(
    x: Float[AnyArray, "rows features"],
    weights: Float[AnyArray, " rows"],
    missing_code: int | None,
    missing: bool,
) -> Bool[AnyArray, "rows features"]:
    """Tells which cells are counted: all but gaps, and rows of weight 0."""
    return (weights != 0)[:, None] & (is_visible(x, missing_code) | (not missing))
