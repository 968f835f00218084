"""Points held to twice the working precision, because a mean may lie far out in its own deviations."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


class Points(NamedTuple):
    """Each point is `high + low`, where `low` is what rounding took off `high`."""

    high: Float[Array, "points features"]
    low: Float[Array, "points features"]

    def minus(self, origins: Float[Array, "... features"]) -> Float[Array, "points ... features"]:
        """Each point minus each origin. The large parts cancel first, and exactly."""
        spread = (slice(None),) + (None,) * (origins.ndim - 1)
        return (self.high[spread] - origins) + self.low[spread]

    def corner(self) -> Float[Array, " features"]:
        """The corner of the points' bounding box nearest to 0. Seen from it, no point gets larger."""
        return lax.stop_gradient(jnp.clip(0, self.high.min(axis=0), self.high.max(axis=0)))
