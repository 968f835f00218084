"""The fully Bayesian Gaussian fit: prediction averaged over a normal-inverse-Wishart posterior."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, final

import jax
import numpy as np
from jaxtyping import Float

from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core.arrays import (
    AnyArray,
    in_common_dtype,
    is_concrete,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.layout import DENSE
from bayes_jax._covariance.checks import Naming
from bayes_jax._covariance.types import FULL
from bayes_jax._families.gaussian.chunks import merge_moments
from bayes_jax._families.gaussian.density import assemble
from bayes_jax._families.gaussian.estimates import overall_mean
from bayes_jax._families.gaussian.moments import Moments, summarize
from bayes_jax._families.gaussian.sizes import PREDICTIVE_COPIES, check_size
from bayes_jax._families.student_t.density import StudentT, with_heavy_tails
from bayes_jax._fitting.family import Family
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._fitting.running import fit_model
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array
from bayes_jax._models.model import Model
from bayes_jax._sources.source import Dataset, Source, read_source
from bayes_jax._sources.training_set import TrainingSet

MEAN_STRENGTH = 0.01
"""The prior of a class's mean counts as this many rows."""


@fits_collections(in_tasks=True)
def fit_predictive(
    x: ArrayInput | Dataset,
    y: ArrayInput | str,
    *,
    prior_strength: ArrayInput = 10.0,
    priors: NamedInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
) -> Model:
    """Gaussian classes averaged over what the rows leave unknown of their means and covariances.

    The result is a `student_t` model. With few rows its posteriors are far better calibrated than
    those of `fit_gaussian`, and it fits classes with fewer rows than features. Training rows must have
    no gaps.

    Args:
        prior_strength: the rows that the prior of each covariance is worth. That prior is centered on
            the pooled within-class variances, with no correlations, so units change no decision.

    The other arguments are those of `fit_gaussian`.

    >>> model = bj.fit_predictive([[0.0, 1.0], [1.0, 3.0], [5.0, 0.0]], ["a", "a", "b"], prior_strength=2)
    >>> np.asarray(model.df).round().tolist()
    [6.0, 5.0]
    """
    return fit_model(
        PredictiveFitter(prior_strength), read_source(x, y, weights, num_classes, labels), priors
    )


@final
@dataclasses.dataclass(frozen=True, eq=False)
class PredictiveFitter(Fitter):
    prior_strength: ArrayInput = 10.0

    def start(self, source: Source) -> Self:
        check_size(FULL, source.schema.shape, PREDICTIVE_COPIES, source.device_dtype)
        return super().start(source)

    def statistics(self, batch: TrainingSet) -> Moments:
        return summarize(batch, FULL)

    def merge(self, first: Moments, second: Moments) -> Moments:
        return merge_moments(first, second)

    def finish(self) -> StudentT:
        moments = jax.tree.map(widen, self.summary) if is_concrete(self.summary) else self.summary
        return _predictive(
            moments, widen(as_array(self.prior_strength, "prior_strength")), self.schema.naming
        )


def _predictive(moments: Moments, strength: Float[AnyArray, "..."], naming: Naming) -> StudentT:
    if strength.ndim:
        raise ValueError(f"prior_strength must be a scalar; got shape {strength.shape}.")
    valid = require(
        (strength > 0) & (strength < np.inf),
        lambda: f"prior_strength must be positive and finite; got {host_value(strength)}.",
    )
    counts = moments.counts
    center = overall_mean(moments)[None]
    offsets = moments.means - center
    share = counts / (counts + MEAN_STRENGTH)
    means, prior_scatter, within, between, inflation, counts, strength = in_common_dtype(
        center + share[:, None] * offsets,
        DENSE.from_diagonals(_typical_variances(moments, offsets)[None]),
        moments.scatter,
        (MEAN_STRENGTH * share)[:, None, None] * DENSE.outer(offsets),
        1 + 1 / (counts + MEAN_STRENGTH),  # The mean is uncertain too, which widens the prediction.
        counts,
        strength,
    )
    df = counts + strength + 2
    core = assemble(
        nan_unless(valid, means),
        (strength * prior_scatter + within + between) * (inflation / df)[:, None, None],
        FULL,
        naming,
        may_be_constant=True,
        advice=lambda _: "Fit more rows, or raise prior_strength.",
    )
    return with_heavy_tails(core, df, naming.labels)


def _typical_variances(moments: Moments, offsets: Float[AnyArray, "classes d"]) -> Float[AnyArray, " d"]:
    """Returns the pooled within-class variances. Where one is 0, the between-class variance stands in."""
    xp = namespace(moments)
    counts = moments.counts
    within = safe_divide(
        DENSE.diagonals(moments.scatter).sum(axis=0), xp.maximum(counts - 1, counts / 2).sum()
    )
    return xp.where(within > 0, within, safe_divide((counts[:, None] * offsets**2).sum(axis=0), counts.sum()))


FAMILY = Family(PredictiveFitter, (StudentT,))
