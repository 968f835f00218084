"""How a block of columns was observed: whole, with gaps, or through noise."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from bayes_jax._core.arrays import cast_floats
from bayes_jax._kernels import Head, Summary, is_visible
from bayes_jax._models.density import Density
from bayes_jax._noise.base import Noise


class Observation(NamedTuple):
    missing: bool = False
    noisy: bool = False
    """This flag is false too for noise that the model already holds."""
    num_samples: int = 0
    """The number of draws, which is 0 unless the noise is integrated out by Monte Carlo."""

    def is_fused(self, density: Density, outliers: bool, noise: Noise | None) -> bool:
        """Whether one operation of the kernel layer does all the work on the rows."""
        return not self.num_samples and (self.noisy or noise is None) and density.is_fused(outliers, noise)

    def score(self, density: Density, x: Shaped[Array, "rows features"], head: Head, noise: Any) -> Summary:
        """Scores rows in closed form."""
        if noise is not None and not self.noisy:
            # The model holds the noise, except in features where it is unknown. A value there spoils its row.
            x = x.astype(head.dtype)
            _, good = cast_floats(noise, head.dtype).cleaned(is_visible(x, density.missing_code))
            x = jnp.where(good, x, jnp.inf)
            noise = None
        return density.score(x, head, self.missing, noise)
