"""Classes that share a covariance have a common quadratic term, so their rule is linear."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._kernels.operands import Forms


class LinearRule:
    """`weights · (x - center) + bias` is minus half of each squared distance, up to a term for the row."""

    def __init__(self, forms: Forms) -> None:
        self.means = forms.means
        self.layout = forms.scale.layout
        self.factor = forms.scale.used_factors()[0]
        self.center = lax.stop_gradient(forms.means.high.mean(axis=0))
        offsets = forms.means.minus(self.center)
        self.weights = self.solve(offsets)
        self.bias = -(self.weights * offsets).sum(axis=-1) / 2

    def solve(self, vectors: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
        """`Σ⁻¹ v`, as two products with `W`. Forming the precision would square its condition number."""
        return self.layout.multiply(self.factor.T, self.layout.multiply(self.factor, vectors))

    def rounding_error(self) -> Float[Array, ""]:
        """The scores of a class far from the center are huge, and their differences get lost."""
        return -2 * self.bias.min() * float(jnp.finfo(self.bias.dtype).eps)

    def distances(
        self, x: Float[Array, "*rows d"], scores: Float[Array, "classes ..."], nearest: Int[Array, " *rows"]
    ) -> Float[Array, "classes ..."]:
        """Measures the squared distance to the nearest mean. The linear scores give the others from there."""
        residuals = (x - self.means.high[nearest]) - self.means.low[nearest]
        least = jnp.square(self.layout.multiply(self.factor, residuals)).sum(axis=-1)
        return least[None] + 2 * (jnp.take_along_axis(scores, nearest[None], axis=0) - scores)
