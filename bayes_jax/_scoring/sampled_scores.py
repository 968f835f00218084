"""Scores of a tile under noise that has no closed form."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Key, PRNGKeyArray

from bayes_jax._models.base import Scores
from bayes_jax._models.gaussian import LOG_SQRT_2PI, Gaussian
from bayes_jax._models.noise import AdditiveNoise, CustomNoise, Noise
from bayes_jax._models.noise_shapes import Normal
from bayes_jax._models.whitening import DenseWhitening
from bayes_jax._numerics.arrays import safe_divide
from bayes_jax._numerics.distances import Tile
from bayes_jax._numerics.linalg import einsum, matmul
from bayes_jax._numerics.logspace import log_sum_exp
from bayes_jax._numerics.plans import Plan
from bayes_jax._scoring.importance import Channel, chunk_draws, integrate

PILOT_DRAWS = 128
"""Draws that find where custom noise puts the true row."""


def sampled_row_values(model: Gaussian, num_samples: int) -> int:
    classes, features = model.num_classes, model.num_features
    draws = chunk_draws(classes, features, num_samples)[1]
    return (
        classes * (features * (3 * draws + 8 * features + 48) + 6 * draws + 4 * classes)
        + 3 * PILOT_DRAWS * features
    )


def sampled_scores(
    model: Gaussian,
    x: Tile,
    visible: Bool[Array, "blocks lanes features"],
    noise: Noise,
    keys: Key[Array, "blocks lanes"],
    num_samples: int,
    plan: Plan,
    *,
    missing: bool,
) -> Scores:
    """`noise` is cleaned, and `x` is 0 where hidden."""
    whitening, means = model.whitening(), model.centers()
    covariances = whitening.dense(whitening.covariances())
    shape = (model.num_classes, model.num_features, model.num_features)

    def one_row(
        x: Float[Array, " features"], seen: Bool[Array, " features"], noise: Any, key: PRNGKeyArray
    ) -> Any:
        pilot_key, key = jax.random.split(key)
        visible = seen & model.used
        if isinstance(noise, CustomNoise):
            channel = _custom_channel(noise, x, visible, pilot_key)
        else:
            channel = _additive_channel(noise, x, visible)
        own = DenseWhitening(whitening.dense(whitening.factors))
        if missing:
            own = DenseWhitening.of(DenseWhitening.isolate(covariances, visible, 1.0))
        residuals = -means.seen_from(channel.center) * visible
        log_mean, sampling = integrate(
            channel, jnp.broadcast_to(own.factors, shape), residuals, key, num_samples, plan
        )
        log_likelihood = log_mean + own.log_determinants() - visible.sum(dtype=x.dtype) * LOG_SQRT_2PI

        # Distances are those under Gaussian noise with the same moments. Without moments, none is far.
        variance = jnp.broadcast_to(jnp.asarray(channel.shape.variance(), x.dtype), x.shape)
        bounded = visible & ((variance < jnp.inf) | ~channel.root.any(axis=0))
        spread = matmul(channel.root * jnp.where(variance < jnp.inf, variance, 0), channel.root.T)
        matched = DenseWhitening.of(DenseWhitening.isolate(covariances + spread, bounded, 1.0))
        distances = jnp.square(
            einsum("cij,cj->ci", jnp.broadcast_to(matched.factors, shape), residuals * bounded)
        ).sum(axis=-1)
        return log_likelihood, distances, bounded.sum(dtype=jnp.int32), sampling

    rows = jax.vmap(one_row, (0, 0, None if isinstance(noise, CustomNoise) else 0, 0), -1)
    flat = jax.tree.map(
        lambda leaf: leaf.reshape(-1, *leaf.shape[2:]),
        (x, visible, None if isinstance(noise, CustomNoise) else noise, keys),
    )
    outputs = rows(flat[0], flat[1], flat[2] or noise, flat[3])
    log_likelihood, distances, dof, sampling = jax.tree.map(
        lambda leaf: leaf.reshape(leaf.shape[:-1] + x.shape[:2]), outputs
    )
    return Scores(log_likelihood, log_likelihood, distances, dof, sampling)


def _additive_channel(
    noise: AdditiveNoise, x: Float[Array, " features"], visible: Bool[Array, " features"]
) -> Channel:
    shape, mask = noise.shape, visible[:, None]

    def log_density(u: Float[Array, "... features draws"]) -> Float[Array, "... draws"]:
        return jnp.where(mask, shape.log_density(u.mT).mT, 0).sum(axis=-2)

    def draw(key: PRNGKeyArray, count: int) -> tuple[Float[Array, "features draws"], None]:
        return jnp.where(mask, shape.draw(key, (count, len(x)), x.dtype).T, 0), None

    return Channel(x, noise.root() * mask, visible, shape, log_density, 0.0, draw)


def _custom_channel(
    noise: CustomNoise, x: Float[Array, " features"], visible: Bool[Array, " features"], key: PRNGKeyArray
) -> Channel:
    """Centers and scales `u` by a pilot sample. The estimate uses other draws, so it stays unbiased."""
    probe = jax.eval_shape(noise.log_prob, noise.params, x, x)
    guess, guess_density = jax.eval_shape(noise.sample, noise.params, key, x)
    if probe.shape not in ((), x.shape) or guess.shape != x.shape or guess_density.shape not in ((), x.shape):
        raise ValueError(
            f"Custom noise must guess rows of shape {x.shape}, with log-densities that are scalar or of that "
            f"shape. Its log_prob gave {probe.shape}, and its sample {guess.shape} and {guess_density.shape}."
        )

    def observed_for(result: jax.ShapeDtypeStruct) -> Float[Array, " features"]:
        return jnp.where(visible, x, 1 if result.shape else jnp.nan)

    def total(terms: Array) -> Float[Array, ""]:
        return (jnp.where(visible, terms, 0).sum() if terms.ndim else terms).astype(x.dtype)

    def log_prob(true: Float[Array, " features"]) -> Float[Array, ""]:
        return total(noise.log_prob(noise.params, observed_for(probe), jnp.where(visible, true, 1)))

    def guesses(
        key: PRNGKeyArray, count: int
    ) -> tuple[Float[Array, "draws features"], Float[Array, " draws"]]:
        true, densities = jax.vmap(noise.sample, (None, 0, None))(
            noise.params, jax.random.split(key, count), observed_for(guess_density)
        )
        return jnp.where(visible, true, 0).astype(x.dtype), jax.vmap(total)(densities)

    pilot, pilot_densities = guesses(key, PILOT_DRAWS)
    pilot, log_weights = lax.stop_gradient((pilot, jax.vmap(log_prob)(pilot) - pilot_densities))
    log_total = log_sum_exp(log_weights)
    found = log_total > -jnp.inf
    weights = jnp.where(found, jnp.exp(log_weights - log_total), 1 / PILOT_DRAWS)
    # A feature that the noise leaves exact is no part of the integral.
    free = (pilot != pilot[0]).any(axis=0)
    center = jnp.where(free, matmul(weights, pilot), jnp.where(pilot[0] == x, x, pilot[0]))
    variance = matmul(weights, (pilot - lax.stop_gradient(center)) ** 2) + pilot.var(axis=0) * matmul(
        weights, weights
    )
    scale = jnp.where(free, jnp.sqrt(variance), 0)
    log_volume = jnp.where(free, jnp.log(scale), 0).sum()

    def log_density(u: Float[Array, "... features draws"]) -> Float[Array, "... draws"]:
        return jnp.vectorize(log_prob, signature="(d)->()")(center + scale * u.mT) + log_volume

    def draw(key: PRNGKeyArray, count: int) -> tuple[Float[Array, "features draws"], Float[Array, " draws"]]:
        true, densities = guesses(key, count)
        return safe_divide(true - center, scale).T, densities + log_volume

    log_mass = jnp.where(found, log_total - jnp.log(PILOT_DRAWS), 0).astype(x.dtype)
    return Channel(center, jnp.diag(scale), free, Normal(), log_density, log_mass, draw)
