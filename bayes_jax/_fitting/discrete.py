"""Bernoulli and categorical models from labeled rows, by counting."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from bayes_jax._core import segments
from bayes_jax._core.arrays import (
    AnyArray,
    ArrayInput,
    PriorsInput,
    as_array,
    as_operand,
    default_float,
    float_dtype,
    is_concrete,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import as_count, host_value, require
from bayes_jax._fitting.training_set import TrainingSet, class_priors, training_set
from bayes_jax._inputs.schema import describe_column
from bayes_jax._kernels.tiling import split_tiles
from bayes_jax._models.base import is_visible
from bayes_jax._models.discrete import Bernoulli, Categorical, as_codes
from bayes_jax._models.discrete_factory import D, from_table

MAX_CATEGORIES = 2**16
"""Values of one feature. More usually means an identifier or a measurement."""
TILE_ROWS = 4096


def fit_bernoulli(
    x: ArrayInput,
    y: ArrayInput,
    *,
    smoothing: ArrayInput = 1.0,
    priors: PriorsInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
    missing: bool = False,
) -> Bernoulli:
    """Fits independent binary features: `(ones + smoothing) / (rows + 2 smoothing)` in each class.

    `x` holds 0 and 1, or Booleans. With `missing`, a NaN is left out of its feature's counts. The other
    arguments are those of `fit_gaussian`.

    >>> model = bj.fit_bernoulli([[1], [1], [0], [1]], ["a", "a", "b", "b"])
    >>> np.asarray(model.probabilities).round(2).tolist()
    [[0.75], [0.5]]
    """
    data = training_set(x, y, weights, num_classes, labels)
    return count_fit(Bernoulli, data, (2,) * data.x.shape[1], smoothing, priors, missing)


def fit_categorical(
    x: ArrayInput,
    y: ArrayInput,
    *,
    smoothing: ArrayInput = 1.0,
    num_categories: int | Sequence[int] | None = None,
    priors: PriorsInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
    missing: bool = False,
) -> Categorical:
    """Fits independent categorical features: `(count + smoothing) / (rows + M smoothing)` in each class.

    Args:
        x: a column of numbers holds codes from 0. Any other column (text, Booleans, pandas' `category`)
            is coded by its sorted values, which the model keeps in `.categories`.
        smoothing: a count added to each value. With 0, a value that a class never had is impossible in it.
        num_categories: `M`, for all columns of codes or for each feature. By default, one more than the
            largest code. A traced `x` needs it.
        missing: leaves NaN, nulls and the code -1 out of their feature's counts.

    The other arguments are those of `fit_gaussian`.

    >>> model = bj.fit_categorical([["red"], ["red"], ["blue"]], [0, 0, 1])
    >>> model.categories, bj.decide(model, [["blue"], ["green"]]).tolist()
    ((('blue', 'red'),), [1, -3])
    """
    data = training_set(x, y, weights, num_classes, labels, words=True)
    return count_fit(Categorical, data, category_counts(data, num_categories), smoothing, priors, missing)


def category_counts(data: TrainingSet, given: int | Sequence[int] | None) -> segments.Sizes:
    features, categories = data.x.shape[1], data.categories or (None,) * data.x.shape[1]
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
    for j, values in enumerate(categories):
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


def count_fit(
    family: type[D],
    data: TrainingSet,
    sizes: segments.Sizes,
    smoothing: ArrayInput,
    priors: PriorsInput | None,
    missing: bool,
) -> D:
    count = count_on_host if is_concrete(data[:3]) else _count_traced
    rows, counts = count(data.gathered(), sizes, family.missing_code, missing)
    return from_counts(family, rows, counts, data, sizes, smoothing, priors)


def from_counts(
    family: type[D],
    rows: Float[AnyArray, " classes"],
    counts: Float[AnyArray, "classes values"],
    data: TrainingSet,
    sizes: segments.Sizes,
    smoothing: ArrayInput,
    priors: PriorsInput | None,
) -> D:
    """Of `data`, only the names and the precision matter."""
    smoothing = widen(as_array(smoothing, "smoothing"))
    if smoothing.ndim:
        raise ValueError(f"smoothing must be a scalar; got shape {smoothing.shape}.")
    valid = require(
        (smoothing >= 0) & (smoothing < np.inf),
        lambda: f"smoothing must be finite and 0 or more; got {host_value(smoothing)}.",
    )
    valid &= require(rows.sum() > 0, "There are no rows to fit.")
    priors = class_priors(rows, priors, data.labels, traced=not is_concrete(counts, smoothing, priors))
    counts = namespace(counts).where(rows[:, None] == 0, counts.sum(axis=0), counts) + smoothing
    totals = segments.total(counts, sizes)
    valid &= require(
        totals > 0,
        lambda c, j: (
            f"Class {data.labels[c]!r} has no value in {describe_column(j, data.feature_names)}. "
            "Pass a positive smoothing, or drop that column."
        ),
    )
    table = nan_unless(valid, safe_divide(counts, segments.repeat(totals, sizes)))
    dtype = float_dtype(data.x) if data.categories is None else default_float()
    return from_table(family, table, sizes, priors, data.labels, dtype, data.feature_names, data.categories)


def count_on_host(
    data: TrainingSet, sizes: segments.Sizes, missing_code: int | None, missing: bool
) -> tuple[Float[np.ndarray, " classes"], Float[np.ndarray, "classes values"]]:
    """The weight of each class, and of each value within it."""
    x, classes, count = np.asarray(data.x), np.asarray(data.classes, np.intp), len(data.labels)
    weights = np.ones(len(x)) if data.weights is None else data.weights
    first, width = segments.starts(sizes), sum(sizes)
    counts = np.zeros(count * width)
    step = max(1, max(2**16, counts.size) // len(sizes))
    for start in range(0, len(x), step):
        part = slice(start, start + step)
        values = x[part].astype(np.float64)
        read = _is_read(values, weights[part], missing_code, missing)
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
    data: TrainingSet, sizes: segments.Sizes, missing_code: int | None, missing: bool
) -> tuple[Float[jax.Array, " classes"], Float[jax.Array, "classes values"]]:
    """Tile by tile, as float32 cannot count past 2²⁴ one row at a time."""
    x, count = jnp.asarray(as_operand(data.x, "x")), len(data.labels)
    dtype = float_dtype(x)
    weights = jnp.ones(len(x), dtype) if data.weights is None else jnp.asarray(data.weights, dtype)

    def add(totals: Any, tile: Any) -> tuple[Any, None]:
        values, classes, weights = tile[0].astype(dtype), tile[1], tile[2]
        read = _is_read(values, weights, missing_code, missing)
        codes, known = as_codes(values, sizes)
        places = classes[:, None], segments.starts(sizes) + codes
        counts = jnp.zeros_like(totals[1]).at[places].add(nan_unless(known | ~read, weights[:, None] * read))
        return (totals[0] + jax.ops.segment_sum(weights, classes, count), totals[1] + counts), None

    whole, rest = split_tiles((x, jnp.asarray(data.classes), weights), TILE_ROWS)
    start, _ = add((jnp.zeros(count, dtype), jnp.zeros((count, sum(sizes)), dtype)), rest)
    return jax.lax.scan(add, start, whole)[0]


def _is_read(
    x: Float[AnyArray, "rows features"],
    weights: Float[AnyArray, " rows"],
    missing_code: int | None,
    missing: bool,
) -> Bool[AnyArray, "rows features"]:
    return (weights != 0)[:, None] & (is_visible(x, missing_code) | (not missing))
