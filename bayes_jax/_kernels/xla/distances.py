"""Tuned kernels from a tile of rows to one number per class and row.

Each function does the work that depends on the classes alone, and returns the function of a tile.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.points import Points
from bayes_jax._core.products import einsum
from bayes_jax._kernels.memory.tiling import even_part
from bayes_jax._kernels.numerics.centers import common_center
from bayes_jax._kernels.xla.matmuls import MAX_SCALE_RATIO, factors_of, multiply
from bayes_jax._kernels.xla.plans import Plan

Tile: TypeAlias = Float[Array, "blocks lanes features"]
ClassScores: TypeAlias = Float[Array, "classes blocks lanes"]
TileFunction: TypeAlias = Callable[[Tile], ClassScores]

MAX_STACKED_OUTPUTS = 4096
"""Whitened values per row in one round of matmuls. More classes than that go in groups."""
MIN_BAND_OUTPUTS = 128
"""A matmul with fewer outputs for each row spends its time on reading the rows."""
MAX_BANDS = 6
"""More bands skip more zeros, but each one adds kernels to compile."""
MAX_UNROLLED_FEATURES = 40
"""LLVM stops vectorizing a loop with many more loads than this takes."""
MAX_UNROLLED_PRODUCT = 16


def triangular_distances(
    factors: Float[Array, "classes features features"], means: Points, plan: Plan
) -> TileFunction:
    """`|factors[c] (x - means[c])|²`, for lower triangular factors."""
    if not plan.fenced and factors.size <= plan.max_unrolled_terms:
        # With no class axis to broadcast along, a GPU reads each row once for all classes.
        each = [(factors[c, None], Points(*(part[c, None] for part in means))) for c in range(len(factors))]
        return lambda x: jnp.concatenate([_unrolled_triangular(*operands, plan, x) for operands in each])
    if _unrolls_triangle(means.high.shape[1], plan):
        return functools.partial(_unrolled_triangular, factors, means, plan)
    return _stacked_triangular(factors, means, plan)


def triangular_rounding_error(
    factors: Float[Array, "classes features features"], means: Points, plan: Plan
) -> Float[Array, ""] | None:
    """The error that `triangular_distances` adds to a typical row by its shortcut; None if it takes none.

    Stacked factors need one center for all classes. A class far from it, in its own units, loses digits.
    """
    if _unrolls_triangle(means.high.shape[1], plan):
        return None
    error = 8 * common_center(factors, means).distances.max() * float(jnp.finfo(means.high.dtype).eps)
    if not plan.splits(factors):
        return error
    scales = abs(factors).max(axis=1)
    return jnp.where((scales.max(axis=0) / MAX_SCALE_RATIO <= scales.min(axis=0)).all(), error, jnp.inf)


def triangular_row_values(classes: int, features: int, plan: Plan) -> int:
    """The intermediate values for each row in `triangular_distances`."""
    copies = 3 if plan.min_split_width is None else 6
    return features * (1 if _unrolls_triangle(features, plan) else _group_size(classes, features) + copies)


def diagonal_distances(scales: Float[Array, "classes features"], means: Points, plan: Plan) -> TileFunction:
    """`|scales[c] * (x - means[c])|²`. Expanding the square into matmuls would cancel for narrow classes."""
    # The means' low parts are whitened once, for all rows.
    corrections = scales * means.low

    def unrolled(columns: Sequence[Array]) -> Array:
        return _sum_of_squares(
            (column - means.high[None, :, j, None]) * scales[None, :, j, None] - corrections[None, :, j, None]
            for j, column in enumerate(columns)
        )

    if _unrolls_features(means.high.shape[1], plan):
        return lambda x: _over_columns(unrolled, x, plan)

    def reduced(x: Tile) -> ClassScores:
        rows = plan.fence(x).reshape(-1, x.shape[-1])
        distances = jnp.square(means.minus(rows) * scales[:, None]).sum(axis=-1)
        return plan.fence(distances).reshape(len(scales), *x.shape[:2])

    return reduced


def diagonal_row_values(classes: int, features: int, plan: Plan) -> int:
    """The intermediate values for each row in `diagonal_distances`."""
    return features if _unrolls_features(features, plan) else (classes + 1) * features


def inner_products(weights: Float[Array, "classes features"], plan: Plan) -> TileFunction:
    """`weights[c] · x`. If the plan splits them, a term far below the row's largest may be lost."""

    def unrolled(columns: Sequence[Array]) -> Array:
        return _sum(weights[None, :, j, None] * column for j, column in enumerate(columns))

    if weights.shape[1] <= min(MAX_UNROLLED_PRODUCT, plan.max_unrolled_terms):
        return lambda x: _over_columns(unrolled, x, plan)
    # Whole vectors of outputs are faster than fewer outputs.
    padded, of_rows = factors_of(jnp.pad(weights, ((0, -len(weights) % 8), (0, 0))), plan)
    padded = jax.tree.map(plan.fence, padded)

    def multiplied(x: Tile) -> ClassScores:
        products = plan.fence(multiply(of_rows(plan.fence(x.reshape(-1, x.shape[-1]))), padded))
        return plan.fence_scores(
            jnp.moveaxis(products.reshape(*x.shape[:2], products.shape[1])[..., : len(weights)], -1, 0)
        )

    return multiplied


def _unrolls_triangle(features: int, plan: Plan) -> bool:
    return features * (features + 1) // 2 <= plan.max_unrolled_terms


def _unrolls_features(features: int, plan: Plan) -> bool:
    return features <= min(MAX_UNROLLED_FEATURES, plan.max_unrolled_terms)


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(lax.add, terms)


def _sum_of_squares(terms: Iterable[Array]) -> Array:
    return _sum(term * term for term in terms)


def _over_columns(formula: Callable[[Sequence[Array]], Array], x: Tile, plan: Plan) -> ClassScores:
    """Evaluates an elementwise formula of the columns, one block of rows at a time.

    A transposed block stays in the first-level cache while every class reads it.
    """
    blocks = plan.fence(x.mT)
    columns = [lax.slice_in_dim(blocks, j, j + 1, axis=1) for j in range(x.shape[-1])]
    return plan.fence(formula(columns)).swapaxes(0, 1)


def _unrolled_triangular(
    factors: Float[Array, "classes features features"], means: Points, plan: Plan, x: Tile
) -> ClassScores:
    """Multiplies by no zero, and keeps the whitened values in registers."""
    classes, features = means.high.shape
    entries = factors.reshape(1, classes, -1)
    corrections = -(factors * means.low[:, None]).sum(axis=-1)

    def entry(i: int, j: int) -> Float[Array, "1 classes 1"]:
        return lax.slice_in_dim(entries, i * features + j, i * features + j + 1, axis=2)

    def formula(columns: Sequence[Array]) -> Array:
        residuals = [column - means.high[None, :, j, None] for j, column in enumerate(columns)]
        return _sum_of_squares(
            _sum([corrections[None, :, i, None], *(lax.mul(entry(i, j), residuals[j]) for j in range(i + 1))])
            for i in range(features)
        )

    return _over_columns(formula, x, plan)


def _group_size(classes: int, features: int) -> int:
    return even_part(classes, max(1, MAX_STACKED_OUTPUTS // features))


def _stacked_triangular(
    factors: Float[Array, "classes features features"], means: Points, plan: Plan
) -> TileFunction:
    """Whitens a group of classes by one matmul for each band of the triangle, which skips most zeros."""
    classes, features = means.high.shape
    center = common_center(factors, means).point
    group = _group_size(classes, features)
    height = min(features, 8 * -(-max(features // MAX_BANDS, MIN_BAND_OUTPUTS // group) // 8))
    # A matmul with few outputs is faster with them last, at the price of summing across vector lanes.
    rows_first = group * height <= 2 * MIN_BAND_OUTPUTS or plan.splits(factors)
    offsets = einsum("cij,cj->ci", factors, means.minus(center))
    padding = ((0, -classes % group), (-features % height, 0))
    factors, offsets = jnp.pad(factors, (*padding, (0, 0))), jnp.pad(offsets, padding)
    widths = range(features, 0, -height)[::-1]
    weights = [
        factors[:, index * height : (index + 1) * height, :width].reshape(-1, group * height, width)
        for index, width in enumerate(widths)
    ]
    offsets = (
        offsets.reshape(-1, group, len(widths), height)
        .swapaxes(1, 2)
        .reshape(-1, len(widths), group * height)
    )
    operands, converters = zip(*(factors_of(band, plan) for band in weights), strict=True)
    bands = (list(operands) if rows_first else weights, offsets)

    def distances(x: Tile) -> ClassScores:
        rows = (x - center[None, None]).reshape(-1, features)
        leading = [of_rows(rows[:, :width]) for of_rows, width in zip(converters, widths, strict=True)]

        def one_group(bands: tuple[list[Any], Array]) -> Float[Array, "group rows"]:
            if rows_first:
                whitened = (
                    plan.fence(multiply(part, w)) - offset[None]
                    for part, w, offset in zip(leading, *bands, strict=True)
                )
                squares = plan.fence(_sum_of_squares(whitened)).reshape(-1, group, height)
                total = _sum(squares[..., i] for i in range(height)) if height <= 16 else squares.sum(axis=-1)
                return plan.fence(total).T
            whitened = (
                plan.fence(einsum("mk,tk->mt", w, part)) - offset[:, None]
                for part, w, offset in zip(leading, *bands, strict=True)
            )
            return plan.fence(_sum_of_squares(whitened)).reshape(group, height, -1).sum(axis=1)

        return lax.map(one_group, bands).reshape(-1, *x.shape[:2])[:classes]

    return distances
