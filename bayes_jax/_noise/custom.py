"""Noise with densities of the user's own."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_jax._core.arrays import safe_divide
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree, static
from bayes_jax._inputs.arrays import as_leaf
from bayes_jax._kernels import Channel, NormalShape
from bayes_jax._noise.base import Noise

PILOT_DRAWS = 128
"""This many draws find where custom noise puts the true row."""


class Densities(NamedTuple):
    """The user's functions, for one observed row."""

    log_prob: Callable[[Array], Array]
    """`ln p(observed | true)`, as a function of a true row."""
    guesses: Callable[[PRNGKeyArray, int], tuple[Array, Array]]
    """Draws true rows, and gives their log-densities."""


@final
@pytree
class CustomNoise(Noise):
    params: Any
    log_prob: Callable[..., Any] = static()
    sample: Callable[..., Any] = static()

    @property
    def is_shared(self) -> bool:
        return True

    def check_features(self, count: int) -> None:
        """The shapes of the user's functions are checked when they are traced."""

    def cleaned(self, visible: Bool[Array, "*rows features"]) -> tuple[Any, Bool[Array, "*rows #features"]]:
        return self, jnp.ones_like(visible)

    def densities(
        self, x: Float[Array, " features"], visible: Bool[Array, " features"], key: PRNGKeyArray
    ) -> Densities:
        return _densities(self, x, visible, key)

    def channel(
        self, x: Float[Array, " features"], visible: Bool[Array, " features"], key: PRNGKeyArray
    ) -> Channel:
        return _channel(self, x, visible, key)


def custom_noise(log_prob: Callable[..., Any], sample: Callable[..., Any], params: Any = None) -> Noise:
    """Any noise, given by two JAX functions of one row. Scoring needs a key.

    Args:
        log_prob: `log_prob(params, observed, true)` is `ln p(observed | true)`: a scalar, or one term
            for each feature.
        sample: `sample(params, key, observed)` returns `(true, log_proposal)`: a guess at the true row,
            and its log-density in the same form. The guesses must cover every row that could have
            given `observed`.
        params: a pytree of arrays that all rows share.

    With `missing=True`, terms for each feature are dropped where it is missing. Scalar functions get
    NaN in `observed` there, and must leave those features out themselves.
    """
    if not (callable(log_prob) and callable(sample)):
        raise ValueError("custom_noise takes two functions, log_prob and sample, and then their params.")
    return CustomNoise(jax.tree.map(lambda leaf: as_leaf(leaf, "params"), params), log_prob, sample)


def _densities(
    noise: CustomNoise, x: Float[Array, " features"], visible: Bool[Array, " features"], key: PRNGKeyArray
) -> Densities:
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
        return jnp.where(visible[None], true, 0).astype(x.dtype), jax.vmap(total)(densities)

    return Densities(log_prob, guesses)


def _channel(
    noise: CustomNoise, x: Float[Array, " features"], visible: Bool[Array, " features"], key: PRNGKeyArray
) -> Channel:
    """Centers and scales `u` by a pilot sample. The estimate uses other draws, so it stays unbiased."""
    log_prob, guesses = _densities(noise, x, visible, key)
    pilot, pilot_densities = guesses(key, PILOT_DRAWS)
    pilot, log_weights = lax.stop_gradient((pilot, jax.vmap(log_prob)(pilot) - pilot_densities))
    log_total = log_sum_exp(log_weights)
    found = log_total > -jnp.inf
    weights = jnp.where(found, jnp.exp(log_weights - log_total), 1 / PILOT_DRAWS)
    # A feature that the noise leaves exact is no part of the integral.
    free = (pilot != pilot[:1]).any(axis=0)
    center = jnp.where(free, matmul(weights, pilot), jnp.where(pilot[0] == x, x, pilot[0]))
    variance = matmul(weights, (pilot - lax.stop_gradient(center)[None]) ** 2) + pilot.var(axis=0) * matmul(
        weights, weights
    )
    scale = jnp.where(free, jnp.sqrt(variance), 0)
    log_volume = jnp.where(free, jnp.log(scale), 0).sum()

    def log_density(u: Float[Array, "stack features draws"]) -> Float[Array, "stack draws"]:
        return (
            jnp.vectorize(log_prob, signature="(d)->()")(center[None, None] + scale[None, None] * u.mT)
            + log_volume
        )

    def draw(key: PRNGKeyArray, count: int) -> tuple[Float[Array, "features draws"], Float[Array, " draws"]]:
        true, densities = guesses(key, count)
        return safe_divide(true - center[None], scale[None]).T, densities + log_volume

    log_mass = jnp.where(found, log_total - math.log(PILOT_DRAWS), 0).astype(x.dtype)
    return Channel(center, jnp.diag(scale), free, NormalShape(), log_density, log_mass, draw)
