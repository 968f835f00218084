"""Scores of a tile under noise that has no closed form."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Key, PRNGKeyArray

from bayes_jax._core.arrays import nan_unless
from bayes_jax._core.products import einsum, matmul
from bayes_jax._kernels.xla.distances import Tile
from bayes_jax._kernels.xla.plans import PLAIN, Plan
from bayes_jax._models.base import Continuous, Family, Scores
from bayes_jax._models.noise import CustomNoise, Noise
from bayes_jax._models.whitening import DenseWhitening
from bayes_jax._scoring.channels import PILOT_DRAWS, additive_channel, custom_channel, custom_densities
from bayes_jax._scoring.importance import average, chunk_draws, integrate

SampledScorer: TypeAlias = Callable[[Tile, Array, Noise, Array], Scores]
"""Takes rows that are 0 where hidden, which features are visible, the cleaned noise, and the rows' keys."""


def sampled_row_values(model: Family, num_samples: int, plan: Plan) -> int:
    classes, features = model.num_classes, model.num_features
    draws = chunk_draws(classes, features, num_samples)[1]
    own = 0 if model.has_distances else 2 * draws * model.row_values(PLAIN)
    return (
        classes * (features * (3 * draws + 8 * features + 48) + 6 * draws + 4 * classes)
        + 3 * PILOT_DRAWS * features
        + own
    )


def guided_scorer(model: Continuous, num_samples: int, plan: Plan, *, missing: bool) -> SampledScorer:
    if missing and not model.has_distances:
        model.partial_scorer(plan)  # Raises unless the family has marginals of its own.
    means, whitening, used = model.guide()
    covariances = whitening.dense(whitening.covariances())
    shape = (model.num_classes, model.num_features, model.num_features)

    def one_row(
        x: Float[Array, " features"], seen: Bool[Array, " features"], noise: Any, key: PRNGKeyArray
    ) -> Any:
        pilot_key, key = jax.random.split(key)
        visible = seen & used
        if isinstance(noise, CustomNoise):
            channel = custom_channel(noise, x, visible, pilot_key)
        else:
            channel = additive_channel(noise, x, visible)
        own = DenseWhitening(whitening.dense(whitening.factors))
        if missing:
            own = DenseWhitening.of(DenseWhitening.isolate(covariances, visible, 1.0))
        residuals = -means.minus(channel.center) * visible
        density = functools.partial(
            model.log_density, log_dets=own.log_determinants()[:, None], count=visible.sum(), plan=plan
        )
        log_likelihood, sampling = integrate(
            channel, jnp.broadcast_to(own.factors, shape), residuals, density, key, num_samples, plan
        )
        if not model.has_distances:
            return log_likelihood, None, None, sampling

        # Distances are those under Gaussian noise with the same moments. Without moments, none is far.
        variance = jnp.broadcast_to(jnp.asarray(channel.shape.variance(), x.dtype), x.shape)
        bounded = visible & ((variance < jnp.inf) | ~channel.root.any(axis=0))
        spread = matmul(channel.root * jnp.where(variance < jnp.inf, variance, 0), channel.root.T)
        matched = DenseWhitening.of(DenseWhitening.isolate(covariances + spread, bounded, 1.0))
        distances = jnp.square(
            einsum("cij,cj->ci", jnp.broadcast_to(matched.factors, shape), residuals * bounded)
        ).sum(axis=-1)
        return log_likelihood, distances, bounded.sum(dtype=jnp.int32), sampling

    return functools.partial(_score_each_row, one_row)


def direct_scorer(model: Family, num_samples: int, plan: Plan, *, missing: bool) -> SampledScorer:
    """Weighs custom noise's own guesses alone, which needs no density over real rows."""
    whole, partial = model.scorer(PLAIN), model.partial_scorer(PLAIN) if missing else None
    chunks, size = chunk_draws(model.num_classes, model.num_features, num_samples)
    marks = nan_unless(model.is_valid(), jnp.zeros(model.num_classes, model.dtype))

    def one_row(
        x: Float[Array, " features"], visible: Bool[Array, " features"], noise: CustomNoise, key: PRNGKeyArray
    ) -> Any:
        log_prob, guesses = custom_densities(noise, x, visible, key)

        def weigh_chunk(key: PRNGKeyArray) -> tuple[Array, Array]:
            true, log_proposal = lax.stop_gradient(guesses(key, 2 * size))
            seen = jnp.broadcast_to(visible, true.shape)[None]
            scores = whole(true[None]) if partial is None else partial(true[None], seen, None)
            # A guess that the model cannot score, such as a code beyond its table, cannot be the truth.
            log_class = jnp.where(jnp.isnan(scores.log_likelihood), -jnp.inf, scores.log_likelihood)[:, 0]
            log_weights = log_class + jax.vmap(log_prob)(true) - log_proposal - math.log(2)
            return log_weights[:, :size], log_weights[:, size:]

        log_likelihood, sampling = average(
            weigh_chunk, jax.random.split(key, chunks), size, jnp.zeros_like(marks) * x[0]
        )
        return log_likelihood + marks, None, None, sampling

    return functools.partial(_score_each_row, one_row)


def _score_each_row(
    one_row: Callable[..., Any],
    x: Tile,
    visible: Bool[Array, "blocks lanes features"],
    noise: Noise,
    keys: Key[Array, "blocks lanes"],
) -> Scores:
    def flat(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)

    shared = isinstance(noise, CustomNoise)
    rows = jax.vmap(one_row, (0, 0, None if shared else 0, 0), -1)
    log_likelihood, *rest = jax.tree.map(
        lambda leaf: leaf.reshape(leaf.shape[:-1] + x.shape[:2]),
        rows(flat(x), flat(visible), noise if shared else flat(noise), flat(keys)),
    )
    return Scores(log_likelihood, log_likelihood, *rest)
