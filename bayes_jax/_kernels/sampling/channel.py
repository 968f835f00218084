"""One row's noise, in the terms that importance sampling needs."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_jax._core.arrays import as_float
from bayes_jax._kernels.sampling.shapes import NoiseShape


class Channel(NamedTuple):
    """The true row is `center + root @ u`. Draws of `u` are `(..., features, draws)`, 0 where not free."""

    center: Float[Array, " features"]
    root: Float[Array, "features features"]
    free: Bool[Array, " features"]
    """The entries of `u` that are drawn."""
    shape: NoiseShape
    """The noise's shape, which guides the fitted proposal."""
    log_density: Callable[[Array], Array]
    """`ln p(observed | true)`, times the volume that a unit of `u` has in true rows."""
    log_mass: Float[Array, ""] | float
    """Roughly the logarithm of its integral. An error here costs efficiency, and adds no bias."""
    draw: Callable[[PRNGKeyArray, int], tuple[Array, Array | None]]
    """Gives draws, with their log-density unless that is `log_density` itself."""


def additive_channel(
    shape: NoiseShape,
    root: Float[Array, "features features"],
    x: Float[Array, " features"],
    visible: Bool[Array, " features"],
) -> Channel:
    """For `x = true + root @ u`, where the entries of `u` are independent and have one `shape`."""
    mask = visible[:, None]

    def log_density(u: Float[Array, "stack features draws"]) -> Float[Array, "stack draws"]:
        return jnp.where(mask[None], shape.log_density(u.mT).mT, 0).sum(axis=-2)

    def draw(key: PRNGKeyArray, count: int) -> tuple[Float[Array, "features draws"], None]:
        return jnp.where(mask, shape.draw(key, (count, len(x)), x.dtype).T, 0), None

    return Channel(x, root * as_float(mask, x), visible, shape, log_density, 0.0, draw)
