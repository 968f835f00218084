"""Picks, one at a time, the columns that separate the classes best."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from bayes_jax._bounds.pair_batches import BATCH_VALUES
from bayes_jax._core.actions import INVALID
from bayes_jax._core.arrays import Scalar, as_float
from bayes_jax._core.checks import as_count
from bayes_jax._core.linalg import diagonal_matrices
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree
from bayes_jax._covariance.base import Covariance
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._covariance.types import dense_type_like
from bayes_jax._design.objectives import SURROGATE_WEIGHT, check_objective, objective_and_surrogate
from bayes_jax._divergence.classes import components_of
from bayes_jax._families.gaussian.operations import gaussian_components
from bayes_jax._kernels import scale_columns
from bayes_jax._models.chernoff import GaussianClasses
from bayes_jax._models.density import is_finite
from bayes_jax._models.model import Model, simplified


@pytree
class Selection:
    """What `select_features` returns."""

    indices: Int32[Array, " count"]
    history: Float[Array, " count"]


def select_features(model: Model, count: int, *, objective: str = "bhattacharyya") -> Selection:
    """Greedily adds the column that lowers the objective most, until there are `count`.

    The objectives are those of `optimize_projection`.

    Returns:
        A record with `.indices`, in the order picked, for `marginalize`; and `.history`, the logarithm
        of the objective after each pick. An invalid model gives `INVALID` and NaN.

    >>> model = bj.gaussian([[0, 0, 0], [1, 0, 3]], 1.0, covariance_type="tied_spherical")
    >>> bj.select_features(model, 2).indices.tolist()
    [2, 0]
    """
    model = simplified(model)
    gaussian_components(model, "select_features")
    count = as_count(count, "count")
    if count > model.num_features:
        raise ValueError(f"count must be at most {model.num_features}, the number of columns; got {count}.")
    check_objective(objective, model, count)
    return _select(lax.stop_gradient(model), count, objective)


def _marginals(covariance: Covariance) -> Callable[[Array, Array], Covariance]:
    """Makes the function from columns, and whether each counts, to their covariances."""
    if not isinstance(covariance, LowRank):
        matrices = covariance.matrices()
        return lambda columns, used: covariance.like(covariance.layout.take(matrices, columns), used)
    # The whole matrices may be too large to form.
    loadings = covariance.stacked_loadings() / covariance.scales()[..., None]
    variances = covariance.diagonal_part().variances()

    def of_columns(columns: Array, used: Array) -> Covariance:
        kept_loadings = loadings[:, columns]
        matrices = matmul(kept_loadings, kept_loadings.mT) + diagonal_matrices(variances[:, columns])
        return dense_type_like(covariance).factor(matrices, used)

    return of_columns


@functools.partial(jax.jit, static_argnums=(1, 2))
def _select(model: Model, count: int, objective: str) -> Selection:
    classes = components_of(model)
    exponents = classes.covariance.unit_exponents()
    covariance = classes.covariance.in_units(exponents)
    all_means = scale_columns(classes.means, -exponents)
    covariances_of = _marginals(covariance)
    columns = jnp.arange(model.num_features, dtype=jnp.int32)
    slots = jnp.arange(count)

    def pick(chosen: Int32[Array, " count"], slot: Array) -> tuple[Array, Scalar]:
        def evaluate(column: Int32[Array, ""]) -> tuple[Scalar, Scalar]:
            # Slots not yet filled hold a standard normal in every class, so that shapes stay fixed.
            trial = chosen.at[slot].set(column)
            filled = slots <= slot
            of_trial = covariances_of(trial, filled)
            means = all_means[:, trial] * as_float(filled, all_means)[None]
            marginal = GaussianClasses(means, of_trial, classes.log_priors).as_components(classes.components)
            return objective_and_surrogate(marginal, objective)

        pair_values = classes.count**2 * count ** (1 + covariance.layout.dense)
        max_batch = max(1, min(len(columns), BATCH_VALUES // pair_values))
        batch = next(size for size in range(max_batch, 0, -1) if len(columns) % size == 0)
        values, surrogates = lax.map(evaluate, columns, batch_size=batch if batch > 1 else None)
        largest = jnp.finfo(values.dtype).max
        # Ignored columns and those with a NaN objective rank last. No column is picked twice.
        scores = jnp.nan_to_num(
            jnp.where(covariance.used, values + SURROGATE_WEIGHT * surrogates, largest), nan=largest
        )
        best = jnp.argmin(jnp.where(jnp.isin(columns, chosen), jnp.inf, scores))
        return chosen.at[slot].set(columns[best]), values[best]

    indices, history = lax.scan(pick, jnp.full(count, -1, jnp.int32), slots)
    return Selection(jnp.where(is_finite(model), indices, INVALID), history)
