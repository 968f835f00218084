"""Gaussian and Student-t densities, and their tails, as functions of the squared Mahalanobis distance."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._core.arrays import as_float
from bayes_jax._core.logspace import log_gamma_ratio
from bayes_jax._core.quantiles import chi_square_upper_quantile, student_upper_quantile
from bayes_jax._kernels.numerics.components import mix_components
from bayes_jax._kernels.operands import Forms, Scores

LOG_SQRT_2PI = math.log(2 * math.pi) / 2


class RadialDensity:
    """Holds tables by the number of visible features, so that they are computed once for all rows.

    Unless `partial` is set, every row has all the used features, and the tables have one column. The
    methods take class-major arrays, and a `count` of features that broadcasts against their row axes.
    """

    def __init__(
        self, forms: Forms, log_outlier_level: Float[Array, ""] | None = None, *, partial: bool
    ) -> None:
        used, means = forms.scale.used, forms.means.high
        counts = as_float(jnp.arange(len(used) + 1) if partial else used.sum()[None], means)[None]
        self.partial = partial
        self.df = forms.df
        self.log_proportions = forms.log_proportions
        self.log_peaks = -counts * LOG_SQRT_2PI
        """The log-density at the mean, with a unit scale."""
        self.limits = None
        """The squared distance beyond which a row is an outlier."""
        log_level = None if log_outlier_level is None else as_float(log_outlier_level, means)
        if forms.df is not None:
            self.log_peaks += log_gamma_ratio(forms.df[:, None] / 2, counts / 2)
            self.limits = (
                None if log_level is None else student_upper_quantile(log_level, counts, forms.df[:, None])
            )
        elif log_level is not None:
            self.limits = chi_square_upper_quantile(log_level, counts)

    def log_density(
        self,
        squared: Float[Array, "classes ..."],
        log_dets: Float[Array, "stack ..."],
        count: Int[Array, "..."],
    ) -> Float[Array, "classes ..."]:
        """`log_dets` is `-½ ln |Σ|` of the visible features."""
        dimensions = as_float(count, squared)[None]
        if self.df is None:
            return log_dets - dimensions * LOG_SQRT_2PI - squared / 2
        df = self.df.reshape((-1,) + (1,) * count.ndim)
        return self._at(self.log_peaks, count) + log_dets - (df + dimensions) / 2 * jnp.log1p(squared / df)

    def outlying(
        self, squared: Float[Array, "classes ..."], count: Int[Array, "..."]
    ) -> Bool[Array, "classes ..."] | None:
        return None if self.limits is None else squared > self._at(self.limits, count)

    def _at(self, table: Float[Array, "stack counts"], count: Int[Array, "..."]) -> Float[Array, "stack ..."]:
        return table[:, count] if self.partial else table.reshape((-1,) + (1,) * count.ndim)

    def scores(
        self,
        squared: Float[Array, "classes ..."],
        log_dets: Float[Array, "stack ..."],
        count: Int[Array, "..."],
        linear: Float[Array, "classes ..."] | None = None,
    ) -> Scores:
        """Tied Gaussians take their posteriors from `linear` scores, which stay apart however far the row."""
        log_likelihood = self.log_density(squared, log_dets, count)
        outlying = self.outlying(squared, count)
        if linear is None or self.df is not None:
            scores = Scores(log_likelihood, None, squared, outlying, may_overflow=True)
        else:
            scores = Scores(linear, log_likelihood, squared, outlying, may_overflow=True)
        return mix_components(scores, self.log_proportions)
