"""The parameters of the classes, as the operations take them."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int32

from bayes_jax._core.layout import Layout
from bayes_jax._core.low_rank import basis_log_dets
from bayes_jax._core.points import Points
from bayes_jax._core.pytree import pytree, static
from bayes_jax._core.segments import Sizes

MAX_ROUNDING_ERROR = 1e-3
"""A back end gives up a shortcut that would add this error to a log-likelihood."""


@pytree
class Scale:
    """Inverse Cholesky factors `W`, such that `W (x - mean)` has the identity covariance."""

    factors: Float[Array, "stack ..."]
    """Lower triangular or diagonal. A column that is not `used` is that of the identity."""
    covariances: Float[Array, "stack ..."] | None
    """`(W' W)⁻¹`, which the operations need only for gaps and errors."""
    used: Bool[Array, " features"]
    layout: Layout = static()
    unit_exponents: Int32[Array, " features"] | None = None
    """With `covariances`, the means and matrices are in units of 2 to these powers."""
    loadings: Float[Array, "stack features rank"] | None = None
    """With these, diagonal factors leave the covariance `I + G G'`. `quadratic_observed` takes them."""
    basis: Float[Array, "stack _ rank"] | None = None
    """`quadratic` takes their `orthonormal_basis` instead."""

    @property
    def is_low_rank(self) -> bool:
        return self.loadings is not None or self.basis is not None

    def log_dets(self) -> Float[Array, " stack"]:
        """`-½ ln |Σ|`. Training may flip the sign of a row of `W`, to no effect."""
        of_factors = jnp.log(abs(self.layout.diagonals(self.factors))).sum(axis=-1)
        return of_factors if self.basis is None else of_factors + basis_log_dets(self.basis)

    def triangular(self) -> "Scale":
        """The same, with no derivative in the zeros above the diagonal."""
        return dataclasses.replace(self, factors=jnp.tril(self.factors)) if self.layout.dense else self

    def used_factors(self) -> Float[Array, "stack ..."]:
        """The factors that whiten an unused column to 0, whatever it holds."""
        return self.layout.isolate(self.factors, self.used, 0.0)


@pytree
class Hyperplanes:
    """Tied classes' scores `weights · (directions (x - center)) + bias`. See `tied.py`."""

    center: Float[Array, " features"]
    weights: Float[Array, "classes width"]
    bias: Float[Array, " classes"]
    directions: Float[Array, "width features"] | None = None
    """None stands for the identity."""

    def rounding_error(self) -> Float[Array, ""]:
        """The scores of a class far from the center are huge, and their differences get lost."""
        return -2 * self.bias.min() * float(jnp.finfo(self.bias.dtype).eps)


@pytree
class Forms:
    """Gaussian or Student-t classes, whose densities depend on the quadratic forms `|W (x - mean)|²`."""

    means: Points
    """The means are 0 in the columns that are not used."""
    scale: Scale
    df: Float[Array, " classes"] | None = None
    """Degrees of freedom, or None for Gaussians."""
    log_proportions: Float[Array, "mixtures components"] | None = None
    """If given, each class mixes this many forms, side by side. Minus infinity pads a smaller class."""
    mixing: Float[Array, "sources features"] | None = None
    """The direction of each of the rows' `sources` of error."""
    hyperplanes: Hyperplanes | None = None
    """The hyperplanes follow from the rest, and a back end may take them instead of working them out."""

    def of_classes(self, index: Int[Array, " kept"] | slice) -> "Forms":
        """Each class must have one form, and there must be no covariances and no loadings."""
        scale = self.scale
        return Forms(
            Points(*(part[index] for part in self.means)),
            scale if scale.layout.tied else dataclasses.replace(scale, factors=scale.factors[index]),
            None if self.df is None else self.df[index],
        )

    def with_fixed_covariances(self) -> "Forms":
        """The covariances follow from the factors, which take all the derivatives."""
        scale = dataclasses.replace(self.scale, covariances=lax.stop_gradient(self.scale.covariances))
        return dataclasses.replace(self, scale=scale)

    def nan_if_invalid(self) -> Float[Array, ""]:
        """0, or NaN if a parameter is. A row with nothing visible would not otherwise meet any."""
        return lax.stop_gradient((0 * self.means.high).sum() + (0 * self.scale.factors).sum())


@pytree
class Weights:
    """The coefficients of `linear`. A weight of minus infinity rules a class out wherever it counts."""

    weights: Float[Array, "classes features"]
    bias: Float[Array, " classes"] | None = None
    complement: Float[Array, "classes features"] | None = None
    """The weights of `1 - x`. If they are given, a value other than 0 and 1 makes a bad row."""
    nonnegative: bool = static(default=False)
    """Whether a negative value makes a bad row."""


@pytree
class Table:
    """The entries of `lookup`: each feature's values side by side."""

    entries: Float[Array, "classes values"]
    sizes: Sizes = static()


@pytree
class Groups:
    """What `moments` sums the rows into."""

    num_classes: int = static()
    layout: Layout = static()
    dtype: np.dtype = static()
    """The precision of the statistics."""
