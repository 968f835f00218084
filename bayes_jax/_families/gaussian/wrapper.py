"""What the densities that are built around Gaussians have in common."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float

from bayes_jax._families.gaussian.density import Gaussian
from bayes_jax._families.gaussian.elliptical import Elliptical
from bayes_jax._models.density import Density


class GaussianWrapper(Elliptical):
    """Densities whose classes lie where the Gaussians of their `core` do, and move with them."""

    core: Gaussian

    @property
    def num_features(self) -> int:
        return self.core.num_features

    @property
    def dtype(self) -> np.dtype:
        return self.core.dtype

    @property
    def covariance_type(self) -> str:
        return self.core.covariance_type

    def with_core(self, core: Gaussian) -> Self:
        return dataclasses.replace(self, core=core)  # type: ignore[type-var]

    def ellipsoids(self) -> Gaussian:
        return self.core

    def marginal(self, keep: tuple[int, ...]) -> Self:
        return self.with_core(self.core.marginal(keep))

    def recentered(self) -> Density:
        return self.with_core(self.core.recentered())

    def moved(self, shift: Float[np.ndarray, " features"]) -> Self:
        return self.with_core(self.core.moved(shift))
