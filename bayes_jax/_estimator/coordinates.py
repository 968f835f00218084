"""Fisher's discriminant coordinates, which the estimator's `transform` gives."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from bayes_jax._core.arrays import widen
from bayes_jax._core.products import matmul
from bayes_jax._estimator.batches import BATCH_CELLS, score_in_batches
from bayes_jax._estimator.coefficients import tied_gaussian
from bayes_jax._families.gaussian.discriminants import discriminants
from bayes_jax._families.gaussian.reduced_rank import ReducedRankGaussian
from bayes_jax._inputs.rows import Rows
from bayes_jax._models.model import Model
from bayes_jax._scoring.imputation import impute


class Projection(NamedTuple):
    center: Float[np.ndarray, " d"]
    directions: Float[np.ndarray, "k d"]

    @staticmethod
    def of(model: Model) -> "Projection":
        """Without a `mean_rank` it has all the discriminants, and weighs the classes by their priors."""
        shared = tied_gaussian(model, "transform needs")
        if isinstance(model.density, ReducedRankGaussian):
            center, basis = np.asarray(model.center), np.asarray(model.basis)
        else:
            center, basis, _ = map(np.asarray, discriminants(shared, widen(model.priors), model.num_features))
        return Projection(center, shared.covariance.solve(basis * shared.used))

    def apply(self, model: Model, limits: Float[np.ndarray, " d"], x: Rows) -> Float[np.ndarray, "rows k"]:
        """A gap counts as the value that the model expects there."""
        result = np.empty((len(x), len(self.directions)))
        size = max(1, BATCH_CELLS // x.shape[1])
        for start in range(0, len(x), size):
            rows = np.array(x[start : start + size], np.float64)
            if (has_gap := np.isnan(rows).any(axis=1)).any():
                rows[has_gap] = score_in_batches(_expected_rows, model, limits, rows[has_gap])
            rows -= self.center
            result[start : start + size] = matmul(rows, self.directions.T)
        return result


def _expected_rows(model: Model, x: Any, *, missing: bool) -> Any:
    return impute(model, x).mean
