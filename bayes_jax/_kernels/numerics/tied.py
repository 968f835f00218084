"""Classes that share a covariance have a common quadratic term, so their rule is linear."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._core import low_rank
from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.points import Points
from bayes_jax._core.products import matmul
from bayes_jax._kernels.operands import Forms, Hyperplanes, Scale

MIN_PREPARED_FEATURES = 65
"""With fewer features, a kernel solves for the hyperplanes sooner than it could be handed them."""


class SharedScale:
    """The algebra of a tied covariance, under which an unused column counts for nothing."""

    def __init__(self, scale: Scale) -> None:
        self.layout = scale.layout
        self.factor = scale.used_factors()[0]
        self.basis = None if scale.basis is None else scale.basis[0]

    def whiten(self, vectors: Float[Array, "*batch d"]) -> Float[AnyArray, "..."]:
        scaled = self.layout.multiply(self.factor, vectors)
        return scaled if self.basis is None else low_rank.whitened(self.basis, scaled)

    def solve(self, vectors: Float[Array, "*batch d"]) -> Any:
        """`Σ⁻¹ v`, as two products with `W`. Forming the precision would square its condition number."""
        scaled: Any = self.layout.multiply(self.factor, vectors)
        scaled = scaled if self.basis is None else low_rank.solved(self.basis, scaled)
        return self.layout.multiply(self.factor.T, scaled)


class LinearRule(SharedScale):
    """`weights · (x - center) + bias` is minus half of each squared distance, up to a term for the row."""

    def __init__(self, forms: Forms) -> None:
        super().__init__(forms.scale)
        self.means = forms.means
        self.center = lax.stop_gradient(forms.means.high.mean(axis=0))
        offsets = forms.means.minus(self.center)
        self.weights = self.solve(offsets)
        self.bias = -(self.weights * offsets).sum(axis=-1) / 2

    def hyperplanes(self) -> Hyperplanes:
        return Hyperplanes(self.center, self.weights, self.bias)

    def distances(
        self, x: Float[Array, "*rows d"], scores: Float[Array, "classes ..."], nearest: Int[Array, " *rows"]
    ) -> Float[Array, "classes ..."]:
        """Measures the squared distance to the nearest mean. The linear scores give the others from there."""
        residuals = (x - self.means.high[nearest]) - self.means.low[nearest]
        least = jnp.square(self.whiten(residuals)).sum(axis=-1)
        return least[None] + 2 * (jnp.take_along_axis(scores, nearest[None], axis=0) - scores)


def with_hyperplanes(forms: Forms) -> Forms:
    """Solves for the linear rule of wide tied classes, so that a model that is kept does so only once."""
    is_wide = forms.scale.layout.tied and len(forms.scale.used) >= MIN_PREPARED_FEATURES
    if not is_wide or forms.hyperplanes is not None:
        return forms
    return dataclasses.replace(forms, hyperplanes=LinearRule(lax.stop_gradient(forms)).hyperplanes())


def with_subspace(
    forms: Forms, center: Points, basis: Float[Array, "rank d"], coordinates: Float[Array, "classes rank"]
) -> Forms:
    """Tells the kernels that the means of these tied forms are `center + coordinates @ basis`."""
    directions = SharedScale(forms.scale).solve(basis)
    # These are the means as the directions see them, measured from the rounded center.
    seen = matmul(coordinates, matmul(basis, directions.T)) + 2 * matmul(center.low, directions.T)
    planes = Hyperplanes(center.high[0], coordinates, -(seen * coordinates).sum(axis=1) / 2, directions)
    return dataclasses.replace(forms, hyperplanes=lax.stop_gradient(planes))
