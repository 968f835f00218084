"""Gaussian classes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_jax._core.arrays import AnyArray, is_concrete, namespace, nan_unless, narrow, widen
from bayes_jax._core.points import Points
from bayes_jax._core.pytree import pytree, static
from bayes_jax._core.quantiles import chi_square_upper_quantile
from bayes_jax._inputs.schema import Names, pick
from bayes_jax._kernels.xla.distances import Tile
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._models import linear_rule
from bayes_jax._models.base import (
    Continuous,
    Guide,
    NoiseMethod,
    OutlierTest,
    PartialScorer,
    Scorer,
    Scores,
    is_finite,
)
from bayes_jax._models.covariance import Structure, structure_of
from bayes_jax._models.fused_rows import FusedDistances
from bayes_jax._models.gaussian_partial import PartialDistances, partial_row_values
from bayes_jax._models.noise import check_for_measurements
from bayes_jax._models.row_whitening import RowDistances
from bayes_jax._models.whitening import DenseWhitening, Whitening

LOG_SQRT_2PI = math.log(2 * math.pi) / 2


@final
@pytree
class Gaussian(Continuous):
    """See `gaussian`."""

    has_distances = True

    means: Float[Array, "classes d"]
    mean_remainders: Float[Array, "classes d"]
    """What rounding took off the means. It has no gradient."""
    inverse_factors: Float[Array, "..."]
    """Inverse Cholesky factors, in the shape of the covariance type. An upper triangle is never read."""
    column_mask: Float[Array, " d"]
    """Zero for an ignored column. Only ever compared with zero, so it has no gradient."""
    prior_roots: Float[Array, " classes"]
    covariance_type: str = static()
    labels: Names = static()
    feature_names: Names | None = static()

    @property
    def num_features(self) -> int:
        return self.means.shape[-1]

    @property
    def structure(self) -> Structure:
        return structure_of(self.covariance_type)

    @property
    def used(self) -> Bool[AnyArray, " d"]:
        return self.column_mask != 0

    @property
    def covariances(self) -> Float[Array, "..."]:
        """In the shape of the covariance type. An ignored column has variance 0."""
        if self.prior_roots.ndim > 1:
            return jax.vmap(lambda model: model.covariances)(self)
        wide = self.widened()
        return narrow(self.structure.unstack(wide.covariance_stack(), wide.used), self.dtype)

    def widened(self) -> "Gaussian":
        """With float64 NumPy leaves if they are known, for work on the parameters alone."""
        return jax.tree.map(widen, self) if is_concrete(self) else self

    def covariance_stack(self) -> Float[AnyArray, "stack ..."]:
        return self.structure.form.isolate(self.whitening().covariances(), self.used, 0.0)

    def whitening(self) -> Whitening:
        """Together with `centers`, makes each ignored column a standard normal in every class."""
        form = self.structure.form
        factors = self.structure.stack(self.inverse_factors, self.num_features)
        if form is DenseWhitening:
            factors = namespace(factors).tril(factors)
        return form(form.isolate(factors, self.used, 1.0))  # type: ignore[call-arg]

    def centers(self) -> Points:
        """The means, zero in ignored columns. NaN stays NaN."""
        return Points(self.means * self.used, lax.stop_gradient(self.mean_remainders) * self.used)

    def precise_means(self) -> Float[AnyArray, "classes d"]:
        """With all their digits if the model is `widened`."""
        remainders = self.mean_remainders
        return self.means + (remainders if is_concrete(remainders) else lax.stop_gradient(remainders))

    def recentered(self) -> "Gaussian":
        """The same classes moved toward the origin, where the means need no remainders."""
        centers = self.centers()
        moved = centers.minus(centers.corner())
        return dataclasses.replace(self, means=moved, mean_remainders=jnp.zeros_like(moved))

    def scorer(self, plan: Plan) -> Scorer:
        whitening, means = self.whitening(), self.centers()
        count = self.used.sum().astype(self.dtype)
        log_peaks = (whitening.log_determinants() - count * LOG_SQRT_2PI)[:, None, None]
        whitening = whitening.blind_to(~self.used)

        def quadratic(x: Tile) -> Scores:
            distances = measure(x)
            log_likelihood = log_peaks - distances / 2
            return Scores(log_likelihood, log_likelihood, distances)

        def linear(x: Tile) -> Scores:
            relative = measure(x)
            distances = linear_rule.distances_from_scores(whitening, means, plan, x, relative)
            return Scores(relative, log_peaks - distances / 2, distances)

        if self.structure.tied:
            measure = linear_rule.linear_scores(whitening, means, plan)
            return linear
        measure = whitening.distances(means, plan)
        return quadratic

    def rounding(self, plan: Plan) -> Float[Array, ""] | None:
        whitening = self.whitening().blind_to(~self.used)
        if self.structure.tied:
            return linear_rule.linear_rounding(whitening, self.centers())
        return whitening.rounding(self.centers(), plan)

    def row_values(self, plan: Plan) -> int:
        count = linear_rule.linear_row_values if self.structure.tied else self.structure.form.row_values
        return count(self.num_classes, self.num_features, plan)

    def partial_distances(self, plan: Plan) -> Callable[..., tuple[RowDistances, Int[Array, "blocks lanes"]]]:
        """Takes what a partial scorer takes. Also gives the number of features behind each distance."""
        kernel = FusedDistances if plan.fuses(self.num_features) else PartialDistances
        measure = kernel(self.whitening(), self.centers(), self.used, self.structure.tied, plan)

        def distances(x: Tile, visible: Bool[Array, "blocks lanes d"], noise: Any) -> Any:
            columns, seen = (
                plan.fence_in_order(part.reshape(-1, self.num_features).T[None])[0] for part in (x, visible)
            )
            rows = jax.tree.map(
                lambda part: part.reshape(len(part), *x.shape[:2]), measure(columns, seen, noise)
            )
            return rows, plan.fence(plan.count_features(visible & self.used))

        return distances

    def partial_scorer(self, plan: Plan) -> PartialScorer:
        measure = self.partial_distances(plan)

        def score(x: Tile, visible: Bool[Array, "blocks lanes d"], noise: Any) -> Scores:
            rows, dof = measure(x, visible, noise)
            log_likelihood = _log_density(rows.squared, rows.log_dets, dof)
            return Scores(
                log_likelihood if rows.linear is None else rows.linear, log_likelihood, rows.squared, dof
            )

        return score

    def partial_row_values(self, plan: Plan, *, noisy: bool) -> int:
        return partial_row_values(self.num_classes, self.num_features, self.structure, noisy, plan)

    def noise_method(self, noise: Any, *, prefer_sampling: bool = False) -> NoiseMethod:
        check_for_measurements(noise)
        return "exact" if noise.is_gaussian and not prefer_sampling else "guided"

    def guide(self) -> Guide:
        return Guide(self.centers(), self.whitening(), self.used)

    def log_density(
        self, rows: Array, squared: Array, log_dets: Array, count: Array, plan: Plan
    ) -> Float[Array, "classes draws"]:
        return _log_density(squared, log_dets, count)

    def outlier_test(self, level: Float[Array, ""], *, partial: bool, noisy: bool) -> OutlierTest:
        dofs = jnp.arange(self.num_features + 1) if partial else self.used.sum()
        limits = chi_square_upper_quantile(level, dofs.astype(self.dtype))
        return lambda scores, _: scores.squared_distance > (limits[scores.dof] if partial else limits)

    def is_valid(self) -> Bool[Array, ""]:
        return is_finite(self)

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows d"]:
        return self.means[classes] + self.draw_deviations(key, classes)

    def draw_deviations(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows d"]:
        whitening = self.whitening()
        coloring = whitening.coloring()
        white = jax.random.normal(key, (len(classes), self.num_features), self.dtype)
        if self.structure.tied:
            spread = whitening.multiply(coloring[0], white)
        else:
            # In batches, because each row gathers its class's factor.
            color = jax.checkpoint(lambda row: whitening.multiply(coloring[row[0]], row[1]))
            spread = lax.map(color, (classes, white), batch_size=max(1, 2**20 // coloring[0].size))
        return jnp.where(self.used, spread, 0)

    def marginal(self, keep: tuple[int, ...]) -> "Gaussian":
        columns, wide = np.array(keep), self.widened()
        factors = wide.inverse_factors
        if self.structure.rank == 1:
            factors = factors[..., columns]
        elif self.structure.rank == 2:
            block = DenseWhitening.take(wide.whitening().covariances(), columns)
            factors = self.structure.unstack(DenseWhitening.of(block).factors, wide.used[columns])
        valid = is_finite(self)
        return dataclasses.replace(
            self,
            means=nan_unless(valid, self.means[:, columns]),
            mean_remainders=self.mean_remainders[:, columns],
            inverse_factors=narrow(factors, self.dtype),
            column_mask=self.column_mask[columns],
            feature_names=pick(self.feature_names, keep),
        )


def _log_density(
    squared: Float[Array, "classes ..."], log_dets: Float[Array, "stack ..."], count: Int[Array, "..."]
) -> Float[Array, "classes ..."]:
    return log_dets - count.astype(squared.dtype) * LOG_SQRT_2PI - squared / 2
