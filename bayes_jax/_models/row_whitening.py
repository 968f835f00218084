"""Gaussian scores where each row has its own covariances, because of gaps or error bars."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from bayes_jax._core.points import Points
from bayes_jax._core.products import einsum
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._kernels.xla.row_cholesky import row_cholesky
from bayes_jax._models.whitening import DenseWhitening, Whitening

Residuals: TypeAlias = Float[Array, "classes features rows"]
Visible: TypeAlias = Bool[Array, "features rows"]


class RowWhitening(NamedTuple):
    """For each row, a linear map under which its visible residuals have the Mahalanobis length."""

    apply: Callable[[Residuals], Residuals]
    """Takes residuals that are 0 where hidden."""
    log_dets: Float[Array, "stack rows"]
    """`-½ ln |Σ|` of the visible block."""


class RowDistances(NamedTuple):
    log_dets: Float[Array, "stack rows"]
    squared: Float[Array, "classes rows"]
    linear: Float[Array, "classes rows"] | None
    """For tied classes: minus half the distances, less a term that they share."""


def measure(
    whitening: RowWhitening,
    means: Points,
    x: Float[Array, "features rows"],
    visible: Visible,
    tied: bool,
    plan: Plan,
) -> RowDistances:
    def whiten_from(origins: Float[Array, "features rows"]) -> Residuals:
        return whitening.apply(
            jnp.where(visible, (means.high[..., None] - origins) + means.low[..., None], 0)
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
        lambda residuals: residuals * scales, jnp.where(visible, jnp.log(scales), 0).sum(axis=1)
    )


def dense_whitening(
    covariances: Float[Array, "features features stack #rows"], visible: Visible, plan: Plan
) -> RowWhitening:
    """Factors each row's covariances, with the identity where features are hidden."""
    identity = jnp.eye(len(visible), dtype=covariances.dtype)[..., None, None]
    factor = row_cholesky(jnp.where((visible & visible[:, None])[:, :, None], covariances, identity), plan)
    return RowWhitening(
        lambda residuals: factor.forward(residuals.swapaxes(0, 1)).swapaxes(0, 1), -factor.half_log_det
    )


def small_side(visible: Visible) -> Array:
    """How many features are hidden or how many are visible, whichever is fewer."""
    count = visible.sum(axis=0, dtype=jnp.int32)
    return jnp.minimum(count, len(visible) - count)


def gap_whitening(whitening: Whitening, plan: Plan) -> Callable[[int, Visible], RowWhitening]:
    """Marginalizes with one solve the size of a row's `small_side`, which the first argument must cover.

    With few features visible, it factors their block of the covariance. With few hidden, it factors
    their block of the precision, fills them in with their conditional mean, and whitens the whole row.
    An error in the filled values then matters only to second order.
    """
    assert isinstance(whitening, DenseWhitening)
    factors, log_dets = whitening.factors, whitening.log_determinants()[:, None]
    precisions = einsum("cki,ckj->cij", factors, factors)
    table = jnp.stack([whitening.covariances(), precisions], axis=1).reshape(len(factors), -1)
    features = factors.shape[-1]

    def times(matrices: Float[Array, "stack features features"], residuals: Residuals) -> Residuals:
        subscripts, matrices = (
            ("ij,cjr->cir", matrices[0]) if len(matrices) == 1 else ("cij,cjr->cir", matrices)
        )
        return plan.fence(einsum(subscripts, matrices, plan.fence(residuals)))

    def for_rows(size: int, visible: Visible) -> RowWhitening:
        if size == 0:
            whole = visible[0]
            return RowWhitening(functools.partial(times, factors), jnp.where(whole, log_dets, 0))
        fill = 2 * visible.sum(axis=0) >= features
        listed = visible != fill
        # The t-th listed feature is the one with t listed before it. Spare slots point past the end.
        ranks = einsum("ij,jr->ir", jnp.tri(features, dtype=factors.dtype), listed.astype(factors.dtype))
        columns = plan.fence((ranks[:, None] <= jnp.arange(size)[:, None]).sum(axis=0, dtype=jnp.int32))
        real, clipped = columns < features, jnp.minimum(columns, features - 1)
        entries = (fill * features + clipped[:, None]) * features + clipped
        blocks = jnp.where(
            real & real[:, None],
            table.at[:, entries].get(mode="promise_in_bounds"),
            jnp.eye(size, dtype=factors.dtype)[..., None],
        )
        factor = row_cholesky(jnp.moveaxis(blocks, 0, 2), plan)
        picks = columns[:, None] == jnp.arange(features)[:, None]

        def spread(values: Float[Array, "size classes rows"]) -> Residuals:
            return plan.sum(jnp.where(picks[:, None], values[:, :, None], 0))

        def apply(residuals: Residuals) -> Residuals:
            sources = jnp.where(fill, times(precisions, residuals), residuals)
            picked = jnp.take_along_axis(sources, clipped[None], axis=1, mode="promise_in_bounds")
            halfway = factor.forward(plan.fence_in_order(jnp.where(real, picked, 0).swapaxes(0, 1)))
            solved = plan.fence(spread(plan.fence(jnp.where(fill, factor.backward(halfway), halfway))))
            return jnp.where(fill, times(factors, residuals - solved), solved)

        return RowWhitening(apply, jnp.where(fill, log_dets, 0) - factor.half_log_det)

    return for_rows
