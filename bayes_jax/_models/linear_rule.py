"""Scores for classes that share a covariance. The quadratic term is common, so the rule is linear."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.points import Points
from bayes_jax._kernels.xla.distances import ClassScores, Tile, TileFunction, inner_products
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._models.whitening import Whitening


def linear_scores(whitening: Whitening, means: Points, plan: Plan) -> TileFunction:
    """Minus half the squared distance to each mean, up to a term that a row's classes share."""
    solve = _solver(whitening)
    center, weights, squared_radii = _about_center(whitening, means)
    # Scaled so, values near the largest float, which often mean "no data", overflow and spoil their row.
    eps = float(jnp.finfo(weights.dtype).eps)
    products = inner_products(weights * eps, plan)

    def about_center(x: Tile) -> ClassScores:
        return products((x - center) / eps) - squared_radii[:, None, None] / 2

    def about_nearest_mean(x: Tile) -> ClassScores:
        nearest = plan.argmax(about_center(x))
        anchor, corner = means.high[nearest], means.corner()
        # Seen from the corner, a class's weights are as precise as its mean.
        own, anchors = solve(means.minus(corner)), solve(means.high - corner)[nearest]
        return (means.minus(anchor) * (solve(x - anchor) - (own[:, None, None] - anchors) / 2)).sum(axis=-1)

    return about_nearest_mean if plan.differentiable else about_center


def linear_rounding(whitening: Whitening, means: Points) -> Float[Array, ""]:
    """The error of scores taken about the center. Far from it they are huge, and their gaps get lost."""
    return _about_center(whitening, means)[2].max() * jnp.finfo(means.high.dtype).eps


def _about_center(
    whitening: Whitening, means: Points
) -> tuple[Float[Array, " d"], Float[Array, "classes d"], Float[Array, " classes"]]:
    """The mean of the means, each class's weights about it, and its squared distance from it."""
    center = lax.stop_gradient(means.high.mean(axis=0))
    weights = _solver(whitening)(means.minus(center))
    return center, weights, (weights * (means.minus(center))).sum(axis=-1)


def distances_from_scores(
    whitening: Whitening, means: Points, plan: Plan, x: Tile, scores: ClassScores
) -> ClassScores:
    """Measures the distance to the nearest mean; the linear scores give the others from there."""
    nearest = plan.argmax(scores)
    whitened = whitening.multiply(whitening.factors[0], (x - means.high[nearest]) - means.low[nearest])
    best = jnp.take_along_axis(scores, nearest[None], axis=0)
    return jnp.square(whitened).sum(axis=-1) + 2 * (best - scores)


def linear_row_values(classes: int, features: int, plan: Plan) -> int:
    """Intermediate values per row."""
    return (2 * classes + 4) * features if plan.differentiable else features + 8


def _solver(whitening: Whitening) -> Callable[[Array], Array]:
    """`v ↦ Σ⁻¹ v`, as two products with `W`: forming the precision would square its condition number."""
    factor = whitening.factors[0]
    return lambda vectors: whitening.multiply(factor.T, whitening.multiply(factor, vectors))
