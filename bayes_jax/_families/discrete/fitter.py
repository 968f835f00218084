"""The fitter of the Bernoulli and categorical families, which counts each value in each class."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float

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
)
from bayes_jax._core.checks import as_count, require
from bayes_jax._families.discrete.density import Discrete
from bayes_jax._families.discrete.tallies import count_bits, count_values, largest_codes
from bayes_jax._fitting.count_tables import check_table_size, checked_smoothing
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import Categories, Names, describe_column
from bayes_jax._inputs.rows import SparseRows
from bayes_jax._inputs.schema import MAX_CATEGORIES, categories_of
from bayes_jax._models.priors import probability_roots
from bayes_jax._sources.source import InMemory
from bayes_jax._sources.training_set import TrainingSet

MAX_UNUSED, MAX_UNUSED_PER_USED = 32, 2
"""Up to so many codes that no row has, and so many more for each that is used, are smoothed like the rest."""


class ValueCounts(NamedTuple):
    counts: Float[AnyArray, " classes"]
    """The total weight of each class."""
    values: Float[AnyArray, "classes values"]
    """The weight of each value within each class. The features' tables lie side by side."""
    sizes: segments.Sizes
    categories: Categories | None


@dataclasses.dataclass(frozen=True, eq=False)
class DiscreteFitter(Fitter):
    """Counts how often each class has each value. The options are those of `fit_categorical`.

    Without `num_categories`, each batch sizes the tables from its rows, and merging widens them.
    """

    density: ClassVar[type[Discrete]]

    smoothing: ArrayInput = 1.0
    num_categories: int | NamedInput | None = None
    has_all_classes: bool = True
    """Otherwise a value that no row has may still belong to another class."""

    def statistics(self, batch: TrainingSet) -> ValueCounts:
        sizes = _table_sizes(batch, self.density.fixed_size or self.num_categories)
        check_table_size(len(batch.labels), sum(sizes), InMemory(batch).device_dtype)
        if isinstance(batch.x, SparseRows) and self.density.fixed_size == 2:
            return ValueCounts(*count_bits(batch), sizes, batch.categories)
        parts = (count_values(piece, sizes, self.density.missing_code) for piece in batch.dense_pieces())
        counts, values = functools.reduce(super().merge, parts)
        return ValueCounts(counts, values, sizes, batch.categories)

    def merge(self, first: ValueCounts, second: ValueCounts) -> ValueCounts:
        if (first.categories, first.sizes) != (second.categories, second.sizes):
            names = self.schema.feature_names
            categories = tuple(_joint_categories(first, second, j, names) for j in range(len(first.sizes)))
            each = zip(categories, first.sizes, second.sizes, strict=True)
            sizes = tuple(len(values) if values else max(pair) for values, *pair in each)
            _check_sizes(sizes, names)
            first, second = _widened(first, categories, sizes), _widened(second, categories, sizes)
        counts, values = super().merge(first[:2], second[:2])
        return first._replace(counts=counts, values=values)

    def update(self, total: ValueCounts) -> Self:
        fitter = super().update(total)
        if fitter.summary.categories is None:
            return fitter
        # Codes of text say nothing of the precision that is wanted.
        schema = self.schema._replace(categories=fitter.summary.categories, dtype=default_float())
        return dataclasses.replace(fitter, schema=schema)

    def scaled(self, factor: float) -> Self:
        found = self.summary
        scaled = found and found._replace(counts=found.counts * factor, values=found.values * factor)
        return dataclasses.replace(self, summary=scaled)

    def finish(self) -> Any:
        return self.density(self.roots(), self.summary.sizes)  # type: ignore[call-arg]

    def roots(self) -> Float[Array, "classes values"]:
        """The smoothed probabilities, as a density holds them."""
        counts, values, sizes, _ = self.summary
        smoothing, valid = checked_smoothing(self.smoothing)
        # A class with no rows takes the counts of all classes together.
        values = namespace(values).where(counts[:, None] == 0, values.sum(axis=0, keepdims=True), values)
        values, smoothing = in_common_dtype(values, smoothing)
        if self.has_all_classes and max(sizes) > MAX_UNUSED:
            smoothing = smoothing * _smoothing_shares(values, sizes)[None]
        smoothed = values + smoothing
        totals = segments.total(smoothed, sizes)
        valid &= require(
            totals > 0,
            lambda c, j: (
                f"Class {self.schema.labels[c]!r} has no value in "
                f"{describe_column(j, self.schema.feature_names)}. "
                "Pass a positive smoothing, or drop that column."
            ),
        )
        table = nan_unless(valid, safe_divide(smoothed, segments.repeat(totals, sizes)))
        return probability_roots(table, self.schema.dtype)


def _joint_categories(a: ValueCounts, b: ValueCounts, j: int, names: Names | None) -> Names | None:
    """A chunk in which the column is all gaps has no categories for it."""
    ours, theirs = (side.categories and side.categories[j] for side in (a, b))
    if ours and theirs and ours != theirs:
        return categories_of({*ours, *theirs}, j if names is None else names[j])
    if (
        bool(ours) != bool(theirs)
        and segments.split((b if ours else a).values, (b if ours else a).sizes)[j].any()
    ):
        raise ValueError(f"The {describe_column(j, names)} has numbers in one chunk and text in another.")
    return ours or theirs or None


def _widened(counts: ValueCounts, categories: Categories, sizes: segments.Sizes) -> ValueCounts:
    """Moves the counts into tables that have room for more values."""
    sources = np.full(sum(sizes), sum(counts.sizes))
    for j, (old, new) in enumerate(zip(segments.starts(counts.sizes), segments.starts(sizes), strict=True)):
        code_of = {value: code for code, value in enumerate(categories[j] or ())}
        old_values = counts.categories and counts.categories[j]
        codes = np.array(
            [code_of[value] for value in old_values] if old_values else range(min(counts.sizes[j], sizes[j]))
        )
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


def _smoothing_shares(
    values: Float[AnyArray, "classes values"], sizes: segments.Sizes
) -> Float[AnyArray, " values"]:
    """Each value's share of the smoothing: 1, unless most of a feature's codes are unused, and share one.

    Otherwise their smoothing would outweigh the rows, and make the larger classes likelier for every value.
    """
    xp = namespace(values)
    is_unused = (values == 0).all(axis=0)
    unused = segments.total(as_float(is_unused, values), sizes)
    is_sparse = unused > MAX_UNUSED + MAX_UNUSED_PER_USED * (np.array(sizes, values.dtype) - unused)
    return xp.where(is_unused, segments.repeat(1 / xp.where(is_sparse, unused, 1), sizes), 1)
