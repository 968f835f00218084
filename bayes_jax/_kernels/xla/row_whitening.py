"""The whitening of rows with gaps or error bars, as in the reference, with the rows on the last axis."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from bayes_jax._core.arrays import as_float
from bayes_jax._core.points import Points
from bayes_jax._core.products import einsum
from bayes_jax._kernels.operands import Scale
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._kernels.xla.row_cholesky import row_cholesky

Residuals: TypeAlias = Float[Array, "classes features rows"]
Visible: TypeAlias = Bool[Array, "features rows"]


class RowWhitening(NamedTuple):
    """A linear map for each row, under which its visible residuals have the Mahalanobis length."""

    apply: Callable[[Residuals], Residuals]
    """Whitens residuals that are 0 where hidden."""
    log_dets: Float[Array, "stack rows"]
    """`-½ ln |Σ|` of the visible block."""


class RowDistances(NamedTuple):
    log_dets: Float[Array, "stack rows"]
    squared: Float[Array, "classes rows"]
    linear: Float[Array, "classes rows"] | None
    """Minus half the distances less a term that they share, if the classes are tied."""


def measure(
    means: Points,
    tied: bool,
    plan: Plan,
    whitening: RowWhitening,
    x: Float[Array, "features rows"],
    visible: Visible,
) -> RowDistances:
    def whiten_from(origins: Float[Array, "features rows"]) -> Residuals:
        return whitening.apply(
            jnp.where(visible[None], (means.high[..., None] - origins[None]) + means.low[..., None], 0)
        )

    whitened = whiten_from(x)
    squared = plan.fence(plan.sum(jnp.square(whitened).swapaxes(0, 1)))
    if not tied:
        return RowDistances(whitening.log_dets, squared, None)
    # The distances of a far row all round to one number. Steps from the nearest mean keep their gaps.
    nearest = plan.argmax(-squared[:, None])[0]
    steps = whiten_from(means.high[nearest].T)
    to_row = jnp.take_along_axis(steps - whitened, nearest[None, None], axis=0)
    return RowDistances(whitening.log_dets, squared, plan.sum((steps * (to_row - steps / 2)).swapaxes(0, 1)))


def diagonal_whitening(variances: Float[Array, "stack features #rows"], visible: Visible) -> RowWhitening:
    scales = lax.rsqrt(variances)
    return RowWhitening(
        lambda residuals: residuals * scales, jnp.where(visible[None], jnp.log(scales), 0).sum(axis=1)
    )


def dense_whitening(
    covariances: Float[Array, "features features stack #rows"], visible: Visible, plan: Plan
) -> RowWhitening:
    """Factors each row's covariances, with the identity where features are hidden."""
    identity = jnp.eye(len(visible), dtype=covariances.dtype)[..., None, None]
    factor = row_cholesky(
        jnp.where((visible[None] & visible[:, None])[:, :, None], covariances, identity), plan
    )
    return RowWhitening(
        lambda residuals: factor.forward(residuals.swapaxes(0, 1)).swapaxes(0, 1), -factor.half_log_det
    )


def solve_size(visible: Visible) -> Array:
    """How many features are hidden or how many are visible, whichever is fewer."""
    count = visible.sum(axis=0, dtype=jnp.int32)
    return jnp.minimum(count, len(visible) - count)


def gap_whitening(scale: Scale, plan: Plan) -> Callable[[int, Visible], RowWhitening]:
    """Integrates the gaps out with one solve for each row. The first argument must cover its `solve_size`."""
    assert scale.covariances is not None
    factors, log_dets = scale.factors, scale.log_dets()[:, None]
    precisions = einsum("cki,ckj->cij", factors, factors)
    table = jnp.stack([scale.covariances, precisions], axis=1).reshape(len(factors), -1)
    features = factors.shape[-1]

    def times(matrices: Float[Array, "stack features features"], residuals: Residuals) -> Residuals:
        subscripts, matrices = (
            ("ij,cjr->cir", matrices[0]) if len(matrices) == 1 else ("cij,cjr->cir", matrices)
        )
        return plan.fence(einsum(subscripts, matrices, plan.fence(residuals)))

    def for_rows(size: int, visible: Visible) -> RowWhitening:
        if size == 0:
            return RowWhitening(functools.partial(times, factors), jnp.where(visible, log_dets, 0))
        fill = 2 * visible.sum(axis=0, keepdims=True) >= features
        in_block = as_float(visible != fill, factors)
        # The block's t-th feature is the one with t before it. Spare slots point past the end.
        ranks = einsum("ij,jr->ir", jnp.tri(features, dtype=factors.dtype), in_block)
        slots = jnp.arange(size, dtype=factors.dtype)[None, :, None]
        columns = plan.fence((ranks[:, None] <= slots).sum(axis=0, dtype=jnp.int32))
        real, clipped = columns < features, jnp.minimum(columns, features - 1)
        entries = (fill.astype(jnp.int32) * features + clipped)[:, None] * features + clipped[None]
        blocks = jnp.where(
            (real[None] & real[:, None])[None],
            table.at[:, entries].get(mode="promise_in_bounds"),
            jnp.eye(size, dtype=factors.dtype)[None, ..., None],
        )
        factor = row_cholesky(jnp.moveaxis(blocks, 0, 2), plan)
        places = columns[:, None] == jnp.arange(features, dtype=jnp.int32)[None, :, None]

        def in_place(values: Float[Array, "size classes rows"]) -> Residuals:
            return plan.sum(jnp.where(places[:, None], values[:, :, None], 0))

        def apply(residuals: Residuals) -> Residuals:
            sources = jnp.where(fill[None], times(precisions, residuals), residuals)
            picked = jnp.take_along_axis(sources, clipped[None], axis=1, mode="promise_in_bounds")
            halfway = factor.forward(plan.fence(jnp.where(real[None], picked, 0).swapaxes(0, 1)))
            solved = plan.fence(
                in_place(plan.fence(jnp.where(fill[None], factor.backward(halfway), halfway)))
            )
            return jnp.where(fill[None], times(factors, residuals - solved), solved)

        return RowWhitening(apply, jnp.where(fill, log_dets, 0) - factor.half_log_det)

    return for_rows
