"""`moments`: the statistics of each class, or what they are expected to be behind gaps and noise."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayes_jax._core import lapack
from bayes_jax._core.arrays import as_float, safe_divide
from bayes_jax._core.linalg import diagonal, diagonal_matrices, outer
from bayes_jax._core.products import einsum
from bayes_jax._kernels.memory.tiling import fold_rows
from bayes_jax._kernels.numerics.statistics import Statistics, center_by_class
from bayes_jax._kernels.operands import Groups, Members

TILE_VALUES, MAX_TILE_VALUES = 2**21, 2**25
MAX_MASKED_CLASSES = 32
"""Up to here, one masked matmul for each class beats scattering each row's outer product."""

InverseProducts: TypeAlias = Callable[[Array, Array], Array]
"""From positive definite matrices `A` and columns `B` to `B' A⁻¹ B`, for each row."""


def inverse_products(
    matrices: Float[Array, "rows d d"], columns: Float[Array, "rows d k"]
) -> Float[Array, "rows k k"]:
    solved = lapack.solve_lower(lapack.cholesky(matrices), columns)
    return einsum("nki,nkj->nij", solved, solved)


def moments(members: Members, groups: Groups, products: InverseProducts = inverse_products) -> Statistics:
    features, layout = members.x.shape[1], groups.layout
    dtype = groups.dtype

    def add(total: Statistics, tile: Members) -> Statistics:
        x = tile.x.astype(dtype)
        weights = jnp.ones(len(x), dtype) if tile.weights is None else tile.weights.astype(dtype)
        if groups.current is None:
            return total.merge(_summarize(x, tile.classes, weights, groups), layout)
        filled, uncertainty = _posterior_of_true_rows(tile, groups, products)
        own = _summarize(filled, tile.classes, weights, groups)
        extra = jax.ops.segment_sum(
            uncertainty * layout.per_matrix(weights), layout.matrix_index(tile.classes), len(own.scatter)
        )
        return total.merge(own._replace(scatter=own.scatter + extra), layout)

    copies = groups.num_classes if groups.num_classes <= MAX_MASKED_CLASSES else features
    row_values = features * (copies if layout.dense and not layout.tied else 1)
    row_values += 0 if groups.current is None else 6 * features**2
    tile_rows = min(4096, max(64, TILE_VALUES // row_values), max(1, MAX_TILE_VALUES // row_values))
    return fold_rows(add, Statistics.zeros(groups, features), members, tile_rows)


def _summarize(
    x: Float[Array, "rows d"], classes: Array, weights: Float[Array, " rows"], groups: Groups
) -> Statistics:
    count, layout = groups.num_classes, groups.layout
    by_class = functools.partial(jax.ops.segment_sum, segment_ids=classes, num_segments=count)
    x = jnp.where((weights[:, None] == 0) & ~jnp.isfinite(x), 0, x)
    counts, means, deviations = center_by_class(x, classes, weights[:, None], count)
    weighted = weights[:, None] * deviations
    if not layout.dense:
        scatter = (layout.pool if layout.tied else by_class)(weighted * deviations)
    elif layout.tied:
        scatter = einsum("ni,nj->ij", weighted, deviations)[None]
    elif count <= MAX_MASKED_CLASSES:
        is_member = classes[:, None] == jnp.arange(count, dtype=classes.dtype)[None]
        scatter = einsum("nci,nj->cij", jnp.where(is_member[..., None], weighted[:, None], 0), deviations)
    else:
        scatter = by_class(weighted[:, :, None] * deviations[:, None])
    return Statistics(counts[:, 0], means, scatter)


def _posterior_of_true_rows(
    tile: Members, groups: Groups, products: InverseProducts
) -> tuple[Float[Array, "rows d"], Float[Array, "rows ..."]]:
    """The mean and covariance of each true row, given its class and what was observed."""
    assert groups.current is not None
    assert tile.visible is not None
    layout, noise = groups.layout, tile.noise
    means = groups.current[0][tile.classes]
    prior = groups.current[1][layout.matrix_index(tile.classes)]
    informative = tile.visible & (layout.diagonals(prior) > 0)
    residuals = jnp.where(informative, tile.x - means, 0)
    if layout.dense or (noise is not None and noise.ndim == 3):
        shifts, covariances = _condition(layout.to_dense(prior), noise, residuals, informative, products)
        covariances = covariances if layout.dense else diagonal(covariances)
    else:
        gains = jnp.where(informative, safe_divide(prior, prior if noise is None else prior + noise), 0)
        shifts, covariances = gains * residuals, (1 - gains) * prior
    if noise is not None:
        return means + shifts, covariances
    # What was observed exactly stays exactly as it was.
    hidden = as_float(layout.outer(~tile.visible), covariances)
    return jnp.where(tile.visible, tile.x, means + shifts), covariances * hidden


def _condition(
    prior: Float[Array, "rows d d"],
    noise: Float[Array, "rows d ..."] | None,
    residuals: Float[Array, "rows d"],
    visible: Bool[Array, "rows d"],
    products: InverseProducts,
) -> tuple[Float[Array, "rows d"], Float[Array, "rows d d"]]:
    """The mean and covariance of each true residual, given the visible ones."""
    observed = prior if noise is None else prior + (noise if noise.ndim == 3 else diagonal_matrices(noise))
    observed = jnp.where(outer(visible), observed, jnp.eye(prior.shape[-1], dtype=prior.dtype)[None])
    columns = jnp.concatenate([prior * as_float(visible, prior)[..., None], residuals[..., None]], axis=-1)
    explained = products(observed, columns)[:, :-1]
    return explained[..., -1], prior - explained[..., :-1]
