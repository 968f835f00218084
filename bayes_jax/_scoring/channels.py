"""One row's noise, in the terms that importance sampling needs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_jax._core.arrays import safe_divide
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._core.products import matmul
from bayes_jax._models.noise import AdditiveNoise, CustomNoise
from bayes_jax._models.noise_shapes import Normal
from bayes_jax._scoring.importance import Channel

PILOT_DRAWS = 128
"""Draws that find where custom noise puts the true row."""


def additive_channel(
    noise: AdditiveNoise, x: Float[Array, " features"], visible: Bool[Array, " features"]
) -> Channel:
    shape, mask = noise.shape, visible[:, None]

    def log_density(u: Float[Array, "... features draws"]) -> Float[Array, "... draws"]:
        return jnp.where(mask, shape.log_density(u.mT).mT, 0).sum(axis=-2)

    def draw(key: PRNGKeyArray, count: int) -> tuple[Float[Array, "features draws"], None]:
        return jnp.where(mask, shape.draw(key, (count, len(x)), x.dtype).T, 0), None

    return Channel(x, noise.root() * mask, visible, shape, log_density, 0.0, draw)


def custom_densities(
    noise: CustomNoise, x: Float[Array, " features"], visible: Bool[Array, " features"], key: PRNGKeyArray
) -> tuple[Callable[[Array], Array], Callable[[PRNGKeyArray, int], tuple[Array, Array]]]:
    """`ln p(x | true)` as a function of a true row; and a source of guesses with their log-densities."""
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

    return log_prob, guesses


def custom_channel(
    noise: CustomNoise, x: Float[Array, " features"], visible: Bool[Array, " features"], key: PRNGKeyArray
) -> Channel:
    """Centers and scales `u` by a pilot sample. The estimate uses other draws, so it stays unbiased."""
    log_prob, guesses = custom_densities(noise, x, visible, key)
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
