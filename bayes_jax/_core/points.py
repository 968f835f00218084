"""Points held to twice the working precision, because a mean may lie far out in its own deviations."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.arrays import AnyArray, is_concrete


class Points(NamedTuple):
    """Each point is `high + low`, where `low` is what rounding took off `high`."""

    high: Float[Array, "points features"]
    low: Float[Array, "points features"]

    def minus(self, origins: Float[Array, "... features"]) -> Float[Array, "points ... features"]:
        """Subtracts each origin from each point. The large parts cancel first, and exactly."""
        expand = (slice(None),) + (None,) * (origins.ndim - 1)
        return (self.high[expand] - origins[None]) + self.low[expand]

    def corner(self) -> Float[Array, " features"]:
        """The corner of the points' bounding box nearest to 0. Subtracting it makes no point larger."""
        return lax.stop_gradient(jnp.clip(0, self.high.min(axis=0), self.high.max(axis=0)))


def rounded(points: Float[AnyArray, "points features"], dtype: np.dtype) -> Points:
    """Narrows the points. Known ones keep what rounding takes off."""
    high: Any = points.astype(dtype)
    return Points(high, (points - high).astype(dtype) if is_concrete(points) else jnp.zeros_like(high))
