"""Multivariate Student-t classes: a function of the distances that a Gaussian measures."""

import dataclasses
from collections.abc import Iterable
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_jax._core.arrays import (
    AnyArray,
    ArrayInput,
    PriorsInput,
    as_array,
    namespace,
    nan_unless,
    narrow,
    widen,
)
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.logspace import log_gamma_ratio
from bayes_jax._core.pytree import pytree
from bayes_jax._core.quantiles import student_upper_quantile
from bayes_jax._inputs.schema import Names
from bayes_jax._kernels.xla.distances import Tile
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._models.base import (
    Continuous,
    Guide,
    NoiseMethod,
    OutlierTest,
    PartialScorer,
    Scorer,
    Scores,
    is_finite,
    with_roots,
)
from bayes_jax._models.gaussian import LOG_SQRT_2PI, Gaussian
from bayes_jax._models.gaussian_factory import gaussian
from bayes_jax._models.noise import check_for_measurements


@final
@pytree
class StudentT(Continuous):
    """See `student_t`."""

    has_distances = True

    ellipsoids: Gaussian
    """The means, and the scale matrices as covariances. It has no priors."""
    log_df: Float[Array, " classes"]
    prior_roots: Float[Array, " classes"]

    @property
    def core(self) -> Gaussian:
        return with_roots(self.ellipsoids, self.prior_roots)

    @property
    def labels(self) -> Names:  # type: ignore[override]
        return self.ellipsoids.labels

    @property
    def feature_names(self) -> Names | None:  # type: ignore[override]
        return self.ellipsoids.feature_names

    @property
    def num_features(self) -> int:
        return self.ellipsoids.num_features

    @property
    def means(self) -> Float[Array, "... classes d"]:
        return self.ellipsoids.means

    @property
    def scales(self) -> Float[Array, "..."]:
        return self.core.covariances

    @property
    def covariance_type(self) -> str:
        return self.ellipsoids.covariance_type

    @property
    def df(self) -> Float[Array, "... classes"]:
        return jnp.exp(self.log_df)

    def _log_peaks(self) -> Float[Array, "classes counts"]:
        """At the mean, with unit scales, for each number of features."""
        counts = jnp.arange(self.num_features + 1, dtype=self.dtype)
        return log_gamma_ratio(self.df[:, None] / 2, counts / 2) - counts * LOG_SQRT_2PI

    def _log_shape(
        self, squared: Float[Array, "classes ..."], count: Int[Array, "..."]
    ) -> Float[Array, "classes ..."]:
        df = self.df.reshape((-1,) + (1,) * (squared.ndim - 1))
        return -(df + count) / 2 * jnp.log1p(squared / df)

    def scorer(self, plan: Plan) -> Scorer:
        core = self.core
        measure, count = core.scorer(plan), core.used.sum()
        log_peaks = (self._log_peaks()[:, count] + core.whitening().log_determinants())[:, None, None]

        def score(x: Tile) -> Scores:
            squared = measure(x).squared_distance
            assert squared is not None
            squared = plan.fence_scores(squared)
            log_likelihood = plan.fence_scores(log_peaks + self._log_shape(squared, count))
            return Scores(log_likelihood, log_likelihood, squared)

        return score

    def rounding(self, plan: Plan) -> Float[Array, ""] | None:
        return self.core.rounding(plan)

    def row_values(self, plan: Plan) -> int:
        return self.core.row_values(plan) + self.num_classes

    def partial_scorer(self, plan: Plan) -> PartialScorer:
        measure, log_peaks = self.core.partial_distances(plan), self._log_peaks()

        def score(x: Tile, visible: Bool[Array, "blocks lanes d"], noise: None) -> Scores:
            rows, dof = measure(x, visible, None)
            log_likelihood = plan.fence_scores(
                log_peaks[:, dof] + rows.log_dets + self._log_shape(rows.squared, dof)
            )
            return Scores(log_likelihood, log_likelihood, rows.squared, dof)

        return score

    def partial_row_values(self, plan: Plan, *, noisy: bool) -> int:
        return self.core.partial_row_values(plan, noisy=noisy)

    def noise_method(self, noise: Any, *, prefer_sampling: bool = False) -> NoiseMethod:
        check_for_measurements(noise)
        return "guided"

    def guide(self) -> Guide:
        return self.core.guide()

    def log_density(
        self, rows: Array, squared: Array, log_dets: Array, count: Array, plan: Plan
    ) -> Float[Array, "classes draws"]:
        return self._log_peaks()[:, count, None] + log_dets + self._log_shape(squared, count)

    def outlier_test(self, level: Float[Array, ""], *, partial: bool, noisy: bool) -> OutlierTest:
        dofs = jnp.arange(self.num_features + 1) if partial else self.core.used.sum()[None]
        limits = student_upper_quantile(level, dofs.astype(self.dtype), self.df[:, None])
        return lambda scores, _: (
            scores.squared_distance > (limits[:, scores.dof] if partial else limits[..., None])
        )

    def is_valid(self) -> Bool[Array, ""]:
        return is_finite(self)

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows d"]:
        radius_key, direction_key = jax.random.split(key)
        half = self.df[classes, None] / 2
        stretch = jnp.exp((jnp.log(half) - jax.random.loggamma(radius_key, half, dtype=self.dtype)) / 2)
        return self.means[classes] + stretch * self.core.draw_deviations(direction_key, classes)

    def marginal(self, keep: tuple[int, ...]) -> "StudentT":
        return dataclasses.replace(self, ellipsoids=with_roots(self.core.marginal(keep), None))


def student_t(
    means: ArrayInput,
    scales: ArrayInput,
    df: ArrayInput,
    priors: PriorsInput | None = None,
    *,
    covariance_type: str = "full",
    labels: Iterable[Any] | None = None,
) -> StudentT:
    """A model whose classes are multivariate Student-t, and so less sure of far rows than Gaussians are.

    Args:
        means: `(C, d)`.
        scales: the scale matrices, which are SciPy's `shape`: `(C, d, d)`, or as `covariance_type` sets.
            A class's covariance is `df / (df - 2)` times its scale.
        df: degrees of freedom, positive and finite: a scalar or `(C,)`.
        priors: as in `gaussian`.
        covariance_type: as in `gaussian`.
        labels: as in `gaussian`.

    Returns:
        A `Model` that also has `.means`, `.scales`, `.df` and `.covariance_type`.

    >>> model = bj.student_t([[0.0], [2.0]], [[[1.0]], [[1.0]]], df=3)
    >>> print(f"{bj.posterior(model, [100.0])[1]:.2f}")
    0.52
    """
    core = gaussian(means, scales, priors, covariance_type=covariance_type, labels=labels)
    df = widen(as_array(df, "df"))
    if df.shape not in ((), (core.num_classes,)):
        raise ValueError(f"df must be a scalar or have shape ({core.num_classes},); got {df.shape}.")
    return around(core, namespace(df).broadcast_to(df, (core.num_classes,)))


def around(core: Gaussian, df: Float[AnyArray, " classes"]) -> StudentT:
    """The classes whose scale matrices are the covariances of `core`."""
    valid = require(
        (df > 0) & (df < jnp.finfo(core.dtype).max),
        lambda c: (
            f"The df of class {core.labels[c]!r} is {host_value(df)[c]}; it must be positive and finite. "
            "For the limit of infinite df, use gaussian."
        ),
    )
    log_df = namespace(df).log(nan_unless(valid, df))
    return StudentT(with_roots(core, None), narrow(log_df, core.dtype), core.prior_roots)
