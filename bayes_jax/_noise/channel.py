"""One row's noise, in the terms that importance sampling needs."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_jax._noise.shapes import NoiseShape


class Channel(NamedTuple):
    """The true row is `center + root @ u`. Draws of `u` are `(..., features, draws)`, 0 where not free."""

    center: Float[Array, " features"]
    root: Float[Array, "features features"]
    free: Bool[Array, " features"]
    """The entries of `u` that are drawn."""
    shape: NoiseShape
    """It guides the fitted proposal."""
    log_density: Callable[[Array], Array]
    """`ln p(observed | true)`, times the volume that a unit of `u` has in true rows."""
    log_mass: Float[Array, ""] | float
    """Roughly the logarithm of its integral. An error here costs efficiency, and adds no bias."""
    draw: Callable[[PRNGKeyArray, int], tuple[Array, Array | None]]
    """It gives draws, with their log-density unless that is `log_density` itself."""
