"""The fully Bayesian Gaussian fit: prediction averaged over a normal-inverse-Wishart posterior."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from bayes_jax._core.arrays import (
    AnyArray,
    ArrayInput,
    PriorsInput,
    as_array,
    is_concrete,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import host_value, require
from bayes_jax._fitting.estimates import overall_mean
from bayes_jax._fitting.moments import Moments, summarize
from bayes_jax._fitting.training_set import class_priors, training_set
from bayes_jax._models.covariance import structure_of
from bayes_jax._models.gaussian_factory import assemble
from bayes_jax._models.student_t import StudentT, around
from bayes_jax._models.whitening import DenseWhitening

MEAN_STRENGTH = 0.01
"""The rows that the prior of a class's mean is worth."""


def fit_predictive(
    x: ArrayInput,
    y: ArrayInput,
    *,
    prior_strength: ArrayInput = 10.0,
    priors: PriorsInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
) -> StudentT:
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
    data = training_set(x, y, weights, num_classes, labels)
    strength = widen(as_array(prior_strength, "prior_strength"))
    if strength.ndim:
        raise ValueError(f"prior_strength must be a scalar; got shape {strength.shape}.")
    valid = require(
        (strength > 0) & (strength < np.inf),
        lambda: f"prior_strength must be positive and finite; got {host_value(strength)}.",
    )
    structure = structure_of("full")
    moments = summarize(data, structure)
    if is_concrete(moments):
        moments = jax.tree.map(widen, moments)
    counts, center = moments.counts, overall_mean(moments)
    valid &= require(counts.sum() > 0, "There are no rows to fit.")
    priors = class_priors(counts, priors, data.labels, traced=not is_concrete(moments, strength, priors))

    gaps, share = moments.means - center, counts / (counts + MEAN_STRENGTH)
    scatter = (
        strength * DenseWhitening.from_diagonals(_typical_variances(moments, gaps))
        + moments.scatter
        + (MEAN_STRENGTH * share)[:, None, None] * DenseWhitening.outer(gaps)
    )
    df = counts + strength + 2
    core = assemble(
        nan_unless(valid, center + share[:, None] * gaps),
        scatter * ((1 + 1 / (counts + MEAN_STRENGTH)) / df)[:, None, None],
        priors,
        structure=structure,
        labels=data.labels,
        dtype=jax.dtypes.canonicalize_dtype(moments.dtype),
        feature_names=data.feature_names,
        advice=lambda _: "Fit more rows, or raise prior_strength.",
    )
    return around(core, df)


def _typical_variances(moments: Moments, gaps: Float[AnyArray, "classes d"]) -> Float[AnyArray, " d"]:
    """Pooled within the classes; or between them, for a column that never varies within one."""
    xp, counts = namespace(moments), moments.counts
    within = safe_divide(
        DenseWhitening.diagonals(moments.scatter).sum(axis=0), xp.maximum(counts - 1, counts / 2).sum()
    )
    return xp.where(within > 0, within, safe_divide((counts[:, None] * gaps**2).sum(axis=0), counts.sum()))
