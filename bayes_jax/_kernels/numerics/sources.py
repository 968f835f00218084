"""Gaussian errors that come from independent sources, each of which moves a row along a direction of its own.

Summed into one covariance matrix, a large error would round the small ones away, and an infinite one could
not be held. So the sources are integrated out after whitening, by least squares: the squared distance is the
least `|W (residual - Σ v length direction)|² + Σ (v slack)²` over `v`. A source's deviation is `length /
slack`.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.arrays import as_float, safe_divide, with_rank
from bayes_jax._core.logspace import safe_sqrt
from bayes_jax._kernels.numerics.units import scale_columns
from bayes_jax._kernels.operands import Forms, Rows

ROUNDING_MARGIN = 32
"""An error bar counts as infinite once the narrowest class is only this many of its roundings wide."""


def with_sources(
    rows: Rows, forms: Forms, deviations: Float[Array, "... #sources"], mixing: Float[Array, "sources d"]
) -> tuple[Rows, Forms]:
    """Adds the error `v @ mixing` to what is known of the rows, where `v` has these standard deviations."""
    scale = forms.scale
    dtype = forms.means.high.dtype
    assert scale.unit_exponents is not None
    x = rows.x.astype(dtype)
    given = mixing.astype(dtype) * as_float(scale.used, forms.means.high)[None]
    deviations = jnp.broadcast_to(deviations.astype(dtype), (len(x), len(mixing)))
    visible = as_float((x == x) | (not rows.missing), x)[:, None]
    mixing = scale_columns(given, -scale.unit_exponents)
    precisions = abs(scale.layout.diagonals(scale.factors)).max(axis=0)
    sizes = lax.stop_gradient((abs(mixing * precisions[None])[None] * visible).max(axis=2))
    is_good = (deviations >= 0) | (sizes == 0)
    is_flat = (sizes > 0) & (deviations * sizes > 1 / (ROUNDING_MARGIN * float(jnp.finfo(dtype).eps)))
    deviations = jnp.where(is_good & ~is_flat & (sizes > 0), deviations, 0)
    slacks = lax.stop_gradient(1 / jnp.maximum(deviations * sizes, 1))

    # A direction that other infinite errors span adds nothing. Scaling the columns makes that free of units.
    flat = as_float(is_flat, x)[..., None] * visible
    shapes = lax.stop_gradient(safe_divide(given, abs(given).max(axis=0, keepdims=True)))
    is_lost = orthonormalize(_unit_vectors(shapes[None] * flat)[0], float(jnp.finfo(dtype).eps) ** 0.5)[1] > 0
    lengths = jnp.where(is_lost, safe_divide(jnp.ones_like(sizes), sizes), deviations * slacks)
    # The density is that of orthonormal coordinates across the lost directions.
    units, norms = _unit_vectors(given[None] * visible * jnp.where(is_lost, lengths, 0)[..., None])
    heights = jnp.maximum(orthonormalize(units)[1], float(jnp.finfo(dtype).eps))
    log_dets = jnp.log(jnp.where(is_lost, heights * norms, slacks)).sum(axis=1, keepdims=True)
    sources = jnp.concatenate([lengths, jnp.where(is_lost, 0, slacks), log_dets], axis=1)
    x = jnp.where(is_good.all(axis=1, keepdims=True), x, jnp.inf)
    return dataclasses.replace(rows, x=x, sources=sources), dataclasses.replace(forms, mixing=mixing)


def split_sources(
    sources: Float[Array, "rows columns"],
) -> tuple[Float[Array, "rows sources"], Float[Array, "rows sources"], Float[Array, " rows"]]:
    """The lengths, the slacks, which are 0 for an infinite error, and a term of `-½ ln |Σ|`."""
    count = sources.shape[1] // 2
    return sources[:, :count], sources[:, count:-1], sources[:, -1]


def _unit_vectors(
    vectors: Float[Array, "*batch n"],
) -> tuple[Float[Array, "*batch n"], Float[Array, " *batch"]]:
    """Scales each vector to a largest entry of 1, and gives that scale."""
    largest = lax.stop_gradient(abs(vectors).max(axis=-1))
    return safe_divide(vectors, largest[..., None]), largest


def orthonormalize(
    vectors: Float[Array, "*batch k n"], threshold: float = 0.0
) -> tuple[Float[Array, "*batch k n"], Float[Array, "*batch k"]]:
    """Modified Gram-Schmidt. It gives each vector's height above the earlier ones, or 0 up to `threshold`."""
    places = jnp.arange(vectors.shape[-2])

    def step(rest: Array, place: Array) -> Any:
        pivot_row = lax.dynamic_index_in_dim(rest, place, -2)
        height = safe_sqrt(jnp.square(pivot_row).sum(axis=-1, keepdims=True))
        height = jnp.where(height <= threshold, 0, height)
        unit = safe_divide(pivot_row, height)
        parts = jnp.where(
            with_rank(places[:, None] > place, rest.ndim), (rest * unit).sum(-1, keepdims=True), 0
        )
        return rest - parts * unit, (unit[..., 0, :], height[..., 0, 0])

    found: Any = lax.scan(step, vectors, places)
    basis, heights = found[1]
    return jnp.moveaxis(basis, 0, -2), jnp.moveaxis(heights, 0, -1)
