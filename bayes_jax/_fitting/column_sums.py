"""Sums columns of counts by class where they lie: in sparse entries, on the host, on devices, or traced."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import (
    AnyArray,
    as_float,
    float_dtype,
    in_common_dtype,
    is_concrete,
    namespace,
    nan_unless,
)
from bayes_jax._core.checks import host_value, require
from bayes_jax._fitting.fitter import ValueRange
from bayes_jax._inputs.arrays import as_operand
from bayes_jax._inputs.names import describe_column
from bayes_jax._inputs.rows import SparseRows
from bayes_jax._inputs.sharding import RowLayout, map_shards, row_layout
from bayes_jax._sources.training_set import TrainingSet

BATCH_ROWS = 4096
BATCH_CELLS = 2**18


class Sums(NamedTuple):
    counts: Float[AnyArray, " classes"]
    """The total weight of each class."""
    values: Float[AnyArray, "classes features"]
    """The weighted sum of each column."""
    seen: Float[AnyArray, "classes _"]
    """The weight of the rows that have a value there. Without gaps, one column stands for all."""

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*(a + b for a, b in map(in_common_dtype, self, other)))


COUNTS = ValueRange(lambda x: (x >= 0) & (x < np.inf), "counts must be finite and 0 or more")
BITS = ValueRange(lambda x: (x == 0) | (x == 1), "codes are the whole numbers from 0 to 1")


def sum_columns(data: TrainingSet, allowed: ValueRange) -> Sums:
    """A value that is not allowed raises `ValueError`, or if it is traced makes the sums NaN."""
    if not isinstance(data.x, SparseRows) and not kernels.is_on_host(data.arrays):
        found = sum_on_devices(_sum_traced, data, allowed)
        if not is_concrete(found) or np.isfinite(found.values).all():
            return found
        # Rows on devices go on only to have their bad value named.
        data = data._replace(x=host_value(data.x))
    data = data.with_labels_on_host()
    return functools.reduce(Sums.plus, (_sum_cells(data, cells, allowed) for cells in _batches(data)))


class _Cells(NamedTuple):
    """The stored cells of some rows, row by row. Any others are 0."""

    rows: slice
    lengths: Int[np.ndarray, " rows"]
    columns: Int[np.ndarray, " cells"]
    values: Float[np.ndarray, " cells"]


def _batches(data: TrainingSet) -> Iterator[_Cells]:
    count, width = data.x.shape
    # Each batch costs as much as the sums that it adds to. Traced ones would each be compiled.
    size = (
        max(BATCH_CELLS, 2 * len(data.labels) * width) if is_concrete(data.arrays[1:]) else count * width + 1
    )
    if isinstance(data.x, SparseRows):
        matrix = data.x.canonical().matrix
        ends = matrix.indptr
        starts = np.unique(np.append(0, ends.searchsorted(np.arange(0, ends[-1], size)))).tolist()
        for start, stop in zip(starts, [*starts[1:], count], strict=True):
            stored = slice(ends[start], ends[stop])
            values = matrix.data[stored].astype(np.float64)
            yield _Cells(slice(start, stop), np.diff(ends[start : stop + 1]), matrix.indices[stored], values)
        return
    x = np.asarray(data.x)
    step = size // width + 1
    for start in range(0, max(1, count), step):
        part = x[start : start + step]
        is_stored = part != 0
        columns = np.nonzero(is_stored)[1]
        values = part[is_stored].astype(np.float64)
        yield _Cells(slice(start, start + step), is_stored.sum(axis=1), columns, values)


def _sum_cells(data: TrainingSet, cells: _Cells, allowed: ValueRange) -> Sums:
    """The cells are known, but their classes and weights may be traced."""
    count = len(data.labels)
    width = data.x.shape[1]
    classes, weights = data.classes[cells.rows], data.weights[cells.rows]  # type: ignore[index]
    xp = namespace(classes, weights)
    owners = np.repeat(np.arange(len(cells.lengths)), cells.lengths)
    is_value = allowed.test(cells.values)
    is_gap = np.isnan(cells.values) & data.missing
    valid = _check_cells(data, cells, owners, is_value | is_gap, allowed)

    def add_up(kept: Any, values: Any) -> Any:
        terms = weights[owners[kept]] * np.asarray(values, weights.dtype)
        if xp is np:
            places = (classes.astype(np.intp) * width)[owners[kept]] + cells.columns[kept]
            return np.bincount(places, terms, count * width).astype(float, copy=False).reshape(count, width)
        zeros = jnp.zeros((count, width), terms.dtype)
        return zeros.at[classes[owners[kept]], cells.columns[kept].astype(np.int32)].add(terms)

    rows: Any
    if xp is np:
        rows = np.bincount(classes, weights, count).astype(float)
    else:
        weights = jnp.asarray(weights)
        rows = jax.ops.segment_sum(weights, classes, count)
    values = add_up(slice(None), np.where(is_value, cells.values, 0))
    # Both sums run in the order of the rows, so a column that is all gaps comes to exactly 0.
    seen = xp.maximum(rows[:, None] - add_up(is_gap, 1), 0) if is_gap.any() else rows[:, None]
    return Sums(rows, values if is_concrete(valid) else nan_unless(valid, values), seen)


def _check_cells(
    data: TrainingSet,
    cells: _Cells,
    owners: Int[AnyArray, "..."],
    is_good: Bool[np.ndarray, " cells"],
    allowed: ValueRange,
) -> Bool[AnyArray, ""]:
    """A row of weight 0 may hold anything."""
    bad = np.flatnonzero(~is_good)

    def message(index: int) -> str:
        cell = bad[index]
        return (
            f"x is {cells.values[cell]:g} in row {data.first_row + cells.rows.start + owners[cell]}, "
            f"{describe_column(int(cells.columns[cell]), data.feature_names)}, whose {allowed.description}."
            + (" For gaps, pass missing=True." if np.isnan(cells.values[cell]) else "")
        )

    return require(data.weights[cells.rows][owners[bad]] == 0, message)  # type: ignore[index]


def sum_on_devices(add_up: Callable[..., Any], data: TrainingSet, *options: Any) -> Any:
    """Sums `add_up(x, classes, weights, count, missing, *options)` over shards. Known sums become float64."""
    x = as_operand(data.x, "x")
    fixed = (len(data.labels), data.missing, *options)
    found = _sum_shards(add_up, (x, data.classes, data.weights), fixed, row_layout(x))
    return jax.tree.map(lambda part: host_value(part).astype(float), found) if is_concrete(found) else found


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _sum_shards(
    add_up: Callable[..., Any],
    rows: tuple[Shaped[AnyArray, "..."], Int[AnyArray, "..."], Float[AnyArray, "..."] | None],
    options: Any,
    shards: RowLayout | None,
) -> Any:
    def on_shard(rows: Any, _: None) -> Any:
        local = add_up(*rows, *options)
        return jax.lax.psum(local, shards.mesh_axes) if shards and shards.mesh_axes else local

    return map_shards(on_shard, shards, rows, None, reduces=True)


def _sum_traced(
    x: jax.Array,
    classes: jax.Array,
    weights: jax.Array | None,
    count: int,
    missing: bool,
    allowed: ValueRange,
) -> Sums:
    """Sums in batches, because float32 cannot count past 2²⁴ one row at a time."""
    dtype = float_dtype(x)
    weights = jnp.ones(len(x), dtype) if weights is None else weights.astype(dtype)

    def add(totals: Sums, batch: Any) -> Sums:
        values, classes, weights = batch
        values = values.astype(dtype)
        column = weights[:, None]
        is_value = allowed.test(values)
        is_gap = jnp.isnan(values) & missing
        added = nan_unless(is_value | is_gap | (column == 0), column * jnp.where(is_value, values, 0))
        terms = weights, added, column * as_float(~is_gap, weights) if missing else column
        return totals.plus(Sums(*(jax.ops.segment_sum(term, classes, count) for term in terms)))

    shapes = count, (count, x.shape[1]), (count, x.shape[1] if missing else 1)
    zeros = Sums(*(jnp.zeros(shape, dtype) for shape in shapes))
    return kernels.fold_rows(add, zeros, (x, classes, weights), BATCH_ROWS)
