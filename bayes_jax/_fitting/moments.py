"""Counts, means and scatter of each class: statistics that merge exactly across chunks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from bayes_jax._core.arrays import AnyArray, ArrayInput, as_operand, float_dtype, is_concrete, safe_divide
from bayes_jax._core.products import einsum
from bayes_jax._core.pytree import pytree, static
from bayes_jax._fitting.training_set import TrainingSet, training_set
from bayes_jax._inputs.schema import Names, describe_column
from bayes_jax._kernels.tiling import split_tiles
from bayes_jax._models.covariance import Structure, structure_of
from bayes_jax._scoring.sharding import RowLayout, map_shards, row_layout

TILE_VALUES = 2**19
MAX_MASKED_CLASSES = 32
"""Up to here, one masked matmul per class beats scattering each row's outer product."""


@pytree
class Moments:
    """See `moments`. Leaves computed from host arrays are NumPy float64, even while x64 is off."""

    counts: Float[AnyArray, " classes"]
    means: Float[AnyArray, "classes d"]
    scatter: Float[AnyArray, "stack ..."]
    """Summed products of deviations from the class mean, in the whitening's form; pooled if tied."""
    covariance_type: str = static()
    dtype: np.dtype = static()
    """The precision of the model to be built."""
    feature_names: Names | None = static(default=None)


def moments(
    x: ArrayInput,
    y: ArrayInput,
    num_classes: int,
    *,
    covariance_type: str = "full",
    weights: ArrayInput | None = None,
) -> Moments:
    """The statistics of a chunk of rows, for `merge_moments` and `gaussian_from_moments`.

    `y` holds class indices, and classes may be absent. Weights count as repeated rows; a row of
    weight 0 is not read. Row-sharded arrays are reduced where they lie.

    Returns:
        A pytree with `.counts` `(C,)` and `.means` `(C, d)`.

    >>> first, second = bj.moments([[0.0]], [0], 2), bj.moments([[2.0], [7.0]], [0, 1], 2)
    >>> bj.merge_moments(first, second).means.tolist()
    [[1.0], [7.0]]
    """
    return summarize(training_set(x, y, weights, num_classes, None), structure_of(covariance_type))


def merge_moments(a: Moments, b: Moments) -> Moments:
    """The moments of two chunks together. Any chunking, in any order, gives the whole fit."""
    for what, left, right in (
        ("covariance types", a.covariance_type, b.covariance_type),
        ("shapes (classes, features)", a.means.shape, b.means.shape),
        ("columns", a.feature_names or b.feature_names, b.feature_names or a.feature_names),
    ):
        if left != right:
            raise ValueError(f"Cannot merge moments with different {what}: {left} and {right}.")
    structure = structure_of(a.covariance_type)
    counts, gaps = a.counts + b.counts, b.means - a.means
    share = safe_divide(b.counts, counts)
    return Moments(
        counts,
        a.means + share[:, None] * gaps,
        a.scatter + b.scatter + _scatter_of(gaps, a.counts * share, structure),
        a.covariance_type,
        np.promote_types(a.dtype, b.dtype),
        a.feature_names or b.feature_names,
    )


def _scatter_of(
    gaps: Float[AnyArray, "classes d"], counts: Float[AnyArray, " classes"], structure: Structure
) -> Float[AnyArray, "stack ..."]:
    products = structure.form.outer(gaps)
    products = products * counts.reshape((-1,) + (1,) * (products.ndim - 1))
    return products.sum(axis=0, keepdims=True) if structure.tied else products


def summarize(data: TrainingSet, structure: Structure) -> Moments:
    """On the host in float64 if the rows are there; else where they are, in their precision."""
    if is_concrete(data[:3]) and _on_host(data.x):
        return _summarize_on_host(data.gathered(), structure)
    x = as_operand(data.x, "x")
    result = _summarize_on_device((x, data.classes, data.weights), len(data.labels), structure, row_layout(x))
    return dataclasses.replace(result, feature_names=data.feature_names)


def _on_host(x: AnyArray) -> bool:
    """The `device` of an array on several devices is its sharding, which has no platform."""
    return not isinstance(x, jax.Array) or getattr(x.device, "platform", None) == "cpu"


def _empty(classes: int, features: int, structure: Structure, dtype: np.dtype, working: np.dtype) -> Moments:
    scatter = structure.form.from_diagonals(np.zeros((1 if structure.tied else classes, features), working))
    return Moments(
        np.zeros(classes, working), np.zeros((classes, features), working), scatter, structure.name, dtype
    )


def _summarize_on_host(data: TrainingSet, structure: Structure) -> Moments:
    x, classes, count = np.asarray(data.x), data.classes, len(data.labels)
    nothing = functools.partial(
        _empty, features=x.shape[1], structure=structure, dtype=float_dtype(x), working=np.dtype(float)
    )
    if data.weights is not None:
        classes = np.where(data.weights > 0, classes, count)
    # Small integers are sorted by radix.
    order = np.argsort(classes.astype(np.min_scalar_type(count)), kind="stable")
    ends = np.cumsum(np.bincount(classes, minlength=count))
    total, size = nothing(count), max(256, TILE_VALUES // 8 // x.shape[1])
    for index, members in enumerate(np.split(order, ends)[:count]):
        one_class = nothing(1)
        for start in range(0, len(members), size):
            chunk = _summarize_members(x, members[start : start + size], data, structure)
            one_class = merge_moments(one_class, chunk)
        total.counts[index], total.means[index] = one_class.counts[0], one_class.means[0]
        total.scatter[0 if structure.tied else index] += one_class.scatter[0]
    return dataclasses.replace(total, feature_names=data.feature_names)


def _summarize_members(
    x: Shaped[np.ndarray, "rows d"],
    members: Int[np.ndarray, " members"],
    data: TrainingSet,
    structure: Structure,
) -> Moments:
    rows = (x.take(members, axis=0) if x.flags.c_contiguous else x[members]).astype(np.float64, copy=False)
    if not np.isfinite(rows).all():
        row, column = map(int, np.argwhere(~np.isfinite(rows))[0])
        raise ValueError(
            f"x is {rows[row, column]} in row {members[row]}, {describe_column(column, data.feature_names)}. "
            "For gaps, use fit_gaussian or fit_independent with missing=True; otherwise drop that row."
        )
    weights = np.ones(len(rows)) if data.weights is None else data.weights[members]
    # Deviations from one of the rows are exactly 0 in a constant column, which a mean would not be.
    pivot = rows[0].copy()
    rows -= pivot
    shift = weights @ rows / weights.sum()
    rows -= shift
    if data.weights is not None:
        rows *= np.sqrt(weights)[:, None]
    scatter = rows.T @ rows if structure.rank == 2 else np.einsum("ij,ij->j", rows, rows)
    return Moments(weights.sum()[None], (pivot + shift)[None], scatter[None], structure.name, float_dtype(x))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _summarize_on_device(
    rows: tuple[Any, ...], count: int, structure: Structure, layout: RowLayout | None
) -> Moments:
    """`rows` holds `x`, the classes, and the weights or None."""

    def of_shard(rows: tuple[Any, ...], _: None) -> Moments:
        x, classes, weights = rows
        weights = (
            jnp.ones_like(classes, float_dtype(x)) if weights is None else weights.astype(float_dtype(x))
        )
        own = accumulate(
            lambda tile: summarize_tile(*tile, count=count, structure=structure),
            (x, classes, weights),
            count,
            structure,
        )
        return _merge_shards(own, layout.mesh_axes) if layout and layout.mesh_axes else own

    return map_shards(of_shard, layout, rows, None, reduces=True)


def _merge_shards(own: Moments, axes: tuple[str, ...]) -> Moments:
    counts, present = lax.psum(own.counts, axes), own.counts[:, None]
    pivots = lax.pmax(lax.stop_gradient(jnp.where(present > 0, own.means, -jnp.inf)), axes)
    pivots = jnp.where(counts[:, None] > 0, pivots, 0)
    means = pivots + safe_divide(lax.psum(present * (own.means - pivots), axes), counts[:, None])
    scatter = own.scatter + _scatter_of(own.means - means, own.counts, structure_of(own.covariance_type))
    return dataclasses.replace(own, counts=counts, means=means, scatter=lax.psum(scatter, axes))


def accumulate(
    summary: Callable[[Any], Moments], rows: Any, count: int, structure: Structure, extra_row_values: int = 0
) -> Moments:
    """Merges the `summary` of each tile, which bounds memory and keeps float32 sums short.

    The first leaf of `rows` is `x`.
    """
    features, dtype = rows[0].shape[1], float_dtype(rows[0])
    copies = count if count <= MAX_MASKED_CLASSES else features
    row_values = features * (copies if structure.name == "full" else 1) + extra_row_values

    def add(total: Moments, tile: Any) -> tuple[Moments, None]:
        return merge_moments(total, summary(tile)), None

    whole, rest = split_tiles(rows, min(4096, max(64, TILE_VALUES * 4 // row_values)))
    # Made like the rows, so that it varies as they do inside a `shard_map`.
    total = jax.tree.map(
        lambda zeros: zeros + rows[0][:0].sum(dtype=dtype), _empty(count, features, structure, dtype, dtype)
    )
    if len(rest[0]):
        total, _ = add(total, rest)
    return lax.scan(jax.checkpoint(add, prevent_cse=False), total, whole)[0] if len(whole[0]) else total


def summarize_tile(
    x: Shaped[Array, "rows d"],
    classes: Int[Array, " rows"],
    weights: Float[Array, " rows"],
    *,
    count: int,
    structure: Structure,
) -> Moments:
    by_class = functools.partial(jax.ops.segment_sum, segment_ids=classes, num_segments=count)
    x, weights = x.astype(weights.dtype), weights[:, None]
    x = jnp.where((weights == 0) & ~jnp.isfinite(x), 0, x)
    counts, means, deviations = center_by_class(x, classes, weights, count)
    weighted = weights * deviations
    if structure.rank < 2:
        products = weighted * deviations
        scatter = products.sum(axis=0, keepdims=True) if structure.tied else by_class(products)
    elif structure.tied:
        scatter = einsum("ni,nj->ij", weighted, deviations)[None]
    elif count <= MAX_MASKED_CLASSES:
        masked = jnp.where((classes[:, None] == jnp.arange(count))[..., None], weighted[:, None], 0)
        scatter = einsum("nci,nj->cij", masked, deviations)
    else:
        scatter = by_class(weighted[:, :, None] * deviations[:, None])
    return Moments(counts[:, 0], means, scatter, structure.name, x.dtype)


def center_by_class(
    x: Float[Array, "rows d"],
    classes: Int[Array, " rows"],
    weights: Float[Array, "rows weighted"],
    count: int,
) -> tuple[Float[Array, "classes weighted"], Float[Array, "classes d"], Float[Array, "rows d"]]:
    """Each class's weight and mean, and the rows less their means: exactly 0 in a constant column.

    There is one weight for each row, or for each entry.
    """
    totals = jax.ops.segment_sum(weights, classes, count)
    largest = jax.ops.segment_max(lax.stop_gradient(jnp.where(weights > 0, x, -jnp.inf)), classes, count)
    pivots = jnp.where(totals > 0, largest, 0)
    deviations = x - pivots[classes]
    shifts = safe_divide(jax.ops.segment_sum(weights * deviations, classes, count), totals)
    return totals, pivots + shifts, deviations - shifts[classes]
