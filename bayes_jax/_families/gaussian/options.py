"""The options that the fits of Gaussians share, whatever their covariance type."""

import dataclasses

import numpy as np
from jaxtyping import Float

from bayes_jax._core.checks import as_count
from bayes_jax._families.gaussian.discriminants import checked_mean_rank
from bayes_jax._families.gaussian.estimates import overall_mean
from bayes_jax._families.gaussian.moments import Moments
from bayes_jax._families.gaussian.shrinkage import checked_pooling
from bayes_jax._fitting.convergence import MAX_STEPS, TOLERANCE
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._inputs.arrays import ArrayInput, NamedInput


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianOptions(Fitter):
    """The fields are the arguments of `fit_gaussian`."""

    covariance_type: str = "full"
    shrinkage: NamedInput | str = 0.0
    ddof: ArrayInput = 1
    rank: int | None = None
    pooling: ArrayInput = 0.0
    mean_rank: int | str | None = None
    max_steps: int = MAX_STEPS
    tolerance: ArrayInput = TOLERANCE
    variance_floor: float = 0.0
    """The share of a column's between-class variance that stands in for a within-class variance of 0."""

    def __post_init__(self) -> None:
        # Bad options are refused before any rows are read.
        as_count(self.max_steps, "max_steps")
        checked_pooling(self.pooling)
        checked_mean_rank(self.mean_rank)

    def lacking_variances(self, moments: Moments) -> Float[np.ndarray, " d"]:
        """What the `variance_floor` adds to each column. The moments must be known."""
        offsets = moments.means - overall_mean(moments)
        between = np.average(offsets**2, axis=0, weights=moments.counts)
        return self.variance_floor * between * (moments.layout.diagonals(moments.scatter) == 0).all(axis=0)
