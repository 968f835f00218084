"""`moments`: the statistics of each class."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._core.products import einsum
from bayes_jax._kernels.memory.tiling import fold_rows
from bayes_jax._kernels.numerics.statistics import Statistics, center_by_class
from bayes_jax._kernels.operands import Groups, Members

TILE_VALUES, MAX_TILE_VALUES = 2**21, 2**25
MAX_MASKED_CLASSES = 32
"""Up to here, one masked matmul for each class beats scattering each row's outer product."""


def moments(members: Members, groups: Groups) -> Statistics:
    features = members.x.shape[1]
    layout = groups.layout
    dtype = groups.dtype

    def add(total: Statistics, tile: Members) -> Statistics:
        x = tile.x.astype(dtype)
        weights = jnp.ones(len(x), dtype) if tile.weights is None else tile.weights.astype(dtype)
        return total.merge(_summarize(x, tile.classes, weights, groups), layout)

    copies = groups.num_classes if groups.num_classes <= MAX_MASKED_CLASSES else features
    row_values = features * (copies if layout.dense and not layout.tied else 1)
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
