"""The accumulator of the Bernoulli and categorical families, which counts each value in each class."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self, final

import numpy as np
from jaxtyping import Bool, Float

from bayes_jax._core import segments
from bayes_jax._core.arrays import (
    AnyArray,
    as_float,
    default_float,
    in_common_dtype,
    is_concrete,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import as_count, host_value, require
from bayes_jax._fitting.accumulator import Accumulator, check_mergeable
from bayes_jax._fitting.moments import device_dtype
from bayes_jax._fitting.sizes import check_table_size
from bayes_jax._fitting.tallies import count_bits, count_values, largest_codes
from bayes_jax._fitting.training_set import TrainingSet, class_priors
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import Categories, Names, describe_column
from bayes_jax._inputs.rows import SparseRows
from bayes_jax._inputs.schema import MAX_CATEGORIES, categories_of
from bayes_jax._models.discrete import D, from_table

MAX_UNUSED, MAX_UNUSED_PER_USED = 32, 2
"""Up to so many codes that no row has, and so many more for each that is used, are smoothed like the rest."""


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

    Without `num_categories`, each update sizes the tables from its own rows, and merging widens them.
    """

    family: type[D]
    num_categories: int | NamedInput | None = None
    smoothing: ArrayInput = 1.0
    _: dataclasses.KW_ONLY
    statistics: _Counts | None = None
    has_all_classes: bool = True
    """Otherwise a value that no row has may still belong to another class."""

    def update(self, data: TrainingSet) -> Self:
        sizes = _table_sizes(data, self.num_categories)
        check_table_size(len(data.labels), sum(sizes), device_dtype(data))
        if isinstance(data.x, SparseRows) and self.family.fixed_size == 2:
            rows, values = count_bits(data)
        else:
            parts = (count_values(piece, sizes, self.family.missing_code) for piece in data.dense_pieces())
            rows, values = functools.reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), parts)
        dtype = data.dtype if data.categories is None else default_float()
        counts = _Counts(rows, values, sizes, data.labels, data.feature_names, data.categories, dtype)
        return self.merge(dataclasses.replace(self, statistics=counts))

    def scaled(self, factor: float) -> Self:
        """The accumulator of the same rows with `factor` times the weights."""
        counts = self.statistics
        scaled = counts and counts._replace(rows=counts.rows * factor, values=counts.values * factor)
        return dataclasses.replace(self, statistics=scaled)

    def merge(self, other: "CountAccumulator[D]") -> Self:
        ours, theirs = self.statistics, other.statistics
        merged = (ours or theirs) if ours is None or theirs is None else _merge_counts(ours, theirs)
        return dataclasses.replace(self, statistics=merged)

    def finish(self, priors: NamedInput | None = None) -> D:
        if self.statistics is None:
            raise ValueError("There are no rows to fit.")
        return _from_counts(self.family, self.statistics, self.smoothing, priors, self.has_all_classes)


def _merge_counts(a: _Counts, b: _Counts) -> _Counts:
    check_mergeable("labels", a.labels, b.labels)
    check_mergeable("columns", a.feature_names, b.feature_names)
    if (a.categories, a.sizes) != (b.categories, b.sizes):
        categories = tuple(_joint_categories(a, b, j) for j in range(len(a.sizes)))
        sizes = tuple(
            len(own) if own else max(pair) for own, *pair in zip(categories, a.sizes, b.sizes, strict=True)
        )
        _check_sizes(sizes, a.feature_names)
        a, b = (_widened(own, categories, sizes) for own in (a, b))
    a_rows, b_rows, a_values, b_values = in_common_dtype(a.rows, b.rows, a.values, b.values)
    return a._replace(
        rows=a_rows + b_rows, values=a_values + b_values, dtype=np.promote_types(a.dtype, b.dtype)
    )


def _joint_categories(a: _Counts, b: _Counts, j: int) -> Names | None:
    """A chunk in which the column is all gaps has no categories for it."""
    ours, theirs = (own.categories and own.categories[j] for own in (a, b))
    if ours and theirs and ours != theirs:
        return categories_of({*ours, *theirs}, j if a.feature_names is None else a.feature_names[j])
    if (
        bool(ours) != bool(theirs)
        and segments.split((b if ours else a).values, (b if ours else a).sizes)[j].any()
    ):
        raise ValueError(
            f"The {describe_column(j, a.feature_names)} has numbers in one chunk and text in another."
        )
    return ours or theirs or None


def _widened(counts: _Counts, categories: Categories, sizes: segments.Sizes) -> _Counts:
    """Moves the counts into tables that have room for more values."""
    sources = np.full(sum(sizes), sum(counts.sizes))
    for j, (old, new) in enumerate(zip(segments.starts(counts.sizes), segments.starts(sizes), strict=True)):
        code_of = {value: code for code, value in enumerate(categories[j] or ())}
        own = counts.categories and counts.categories[j]
        codes = np.array([code_of[value] for value in own] if own else range(min(counts.sizes[j], sizes[j])))
        sources[new + codes] = old + np.arange(len(codes))
    values = namespace(counts.values).pad(counts.values, ((0, 0), (0, 1)))[:, sources]
    return counts._replace(values=values, sizes=sizes, categories=categories if any(categories) else None)


def _check_sizes(sizes: Sequence[int], names: Names | None) -> None:
    for j, size in enumerate(sizes):
        if size > MAX_CATEGORIES:
            raise ValueError(
                f"The {describe_column(j, names)} would have {size:,} categories; the limit is "
                f"{MAX_CATEGORIES:,}. Numbers are read as codes from 0: "
                "if these are names, pass them as text."
            )


def _table_sizes(data: TrainingSet, given: int | NamedInput | None) -> segments.Sizes:
    """Returns the number of values that each feature can take."""
    features = data.x.shape[1]
    if given is not None:
        if not is_concrete(given):
            raise ValueError("num_categories must be integers, and static under jit.")
        given = by_name(given, "num_categories", data.feature_names)
        listed = [given.item()] * features if given.ndim == 0 else given.tolist()
        if len(listed) != features:
            raise ValueError(
                f"num_categories must have one entry for each of {features} categorical columns."
            )
        sizes = [as_count(size, "num_categories") for size in listed]
    elif is_concrete(data.x):
        sizes = [
            int(code) + 1 for code in functools.reduce(np.maximum, map(largest_codes, data.dense_pieces()))
        ]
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
    _check_sizes(sizes, data.feature_names)
    return tuple(sizes)


def checked_smoothing(given: ArrayInput) -> tuple[Float[AnyArray, ""], Bool[AnyArray, ""]]:
    """The smoothing, and whether it is valid."""
    smoothing = widen(as_array(given, "smoothing"))
    if smoothing.ndim:
        raise ValueError(f"smoothing must be a scalar; got shape {smoothing.shape}.")
    return smoothing, require(
        (smoothing >= 0) & (smoothing < np.inf),
        lambda: f"smoothing must be finite and 0 or more; got {host_value(smoothing)}.",
    )


def _smoothing_shares(
    values: Float[AnyArray, "classes values"], sizes: segments.Sizes
) -> Float[AnyArray, " values"]:
    """It is 1, unless most of a feature's codes are unused, as postcodes are. Those then share one value's.

    Otherwise their smoothing would outweigh the rows, and make the larger classes likelier for every value.
    """
    xp, is_unused = namespace(values), (values == 0).all(axis=0)
    unused = segments.total(as_float(is_unused, values), sizes)
    is_sparse = unused > MAX_UNUSED + MAX_UNUSED_PER_USED * (np.array(sizes, values.dtype) - unused)
    return xp.where(is_unused, segments.repeat(1 / xp.where(is_sparse, unused, 1), sizes), 1)


def _from_counts(
    family: type[D], counts: _Counts, smoothing: ArrayInput, priors: NamedInput | None, has_all_classes: bool
) -> D:
    rows, values, sizes, labels, feature_names, categories, dtype = counts
    smoothing, valid = checked_smoothing(smoothing)
    valid &= require(rows.sum() > 0, "There are no rows to fit.")
    priors = class_priors(rows, priors, labels, traced=not is_concrete(values, smoothing, priors))
    # A class with no rows takes the counts of all classes together.
    values = namespace(values).where(rows[:, None] == 0, values.sum(axis=0, keepdims=True), values)
    values, smoothing = in_common_dtype(values, smoothing)
    if has_all_classes and max(sizes) > MAX_UNUSED:
        smoothing = smoothing * _smoothing_shares(values, sizes)[None]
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
