"""Scores for classes that share a covariance. The quadratic term is common, so the rule is linear."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._models.whitening import Whitening
from bayes_jax._numerics.distances import MAX_ROUNDING, ClassScores, Tile, TileFunction, inner_products
from bayes_jax._numerics.plans import Plan


def linear_scores(whitening: Whitening, means: Float[Array, "classes d"], plan: Plan) -> TileFunction:
    """Minus half the squared distance to each mean, up to a term that a row's classes share."""
    solve = _solver(whitening)
    center = lax.stop_gradient(means.mean(axis=0))
    weights = solve(means - center)
    squared_radii = (weights * (means - center)).sum(axis=-1)
    products = inner_products(weights, plan)

    def about_center(x: Tile) -> ClassScores:
        return products(x - center) - squared_radii[:, None, None] / 2

    def about_nearest_mean(x: Tile, rough: ClassScores) -> ClassScores:
        """Far from the center the scores are huge, and rounding swamps the gap between close classes."""
        nearest = plan.argmax(rough)
        anchor = means[nearest]
        pull = solve(x - anchor)
        anchor_weights = weights[nearest]

        def one_class(parameters: tuple[Array, Array]) -> Float[Array, "blocks lanes"]:
            mean, weight = parameters
            return ((mean - anchor) * (pull - (weight - anchor_weights) / 2)).sum(axis=-1)

        return plan.map_classes(one_class, (means, weights))

    if plan.differentiable:
        return lambda x: about_nearest_mean(x, about_center(x))
    too_far = squared_radii.max() * jnp.finfo(means.dtype).eps > MAX_ROUNDING
    return lambda x: lax.cond(too_far, lambda x: about_nearest_mean(x, about_center(x)), about_center, x)


def distances_from_scores(
    whitening: Whitening, means: Float[Array, "classes d"], plan: Plan, x: Tile, scores: ClassScores
) -> ClassScores:
    """Measures the distance to the nearest mean; the linear scores give the others from there."""
    nearest = plan.argmax(scores)
    whitened = whitening.multiply(whitening.factors[0], x - means[nearest])
    best = jnp.take_along_axis(scores, nearest[None], axis=0)
    return jnp.square(whitened).sum(axis=-1) + 2 * (best - scores)


def linear_row_values(classes: int, features: int, plan: Plan) -> int:
    """Intermediate values per row."""
    return (2 * classes + 4) * features if plan.differentiable else 4 * features


def _solver(whitening: Whitening) -> Callable[[Array], Array]:
    """`v ↦ Σ⁻¹ v`, as two products with `W`: forming the precision would square its condition number."""
    factor = whitening.factors[0]
    return lambda vectors: whitening.multiply(factor.T, whitening.multiply(factor, vectors))
