"""A Gaussian model from the moments of its classes."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from bayes_jax._core.arrays import is_concrete, namespace, nan_unless, widen
from bayes_jax._core.checks import host_value, require
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._fitting.discriminants import Uncertainty, checked_mean_rank, discriminants
from bayes_jax._fitting.estimates import Estimates, estimate
from bayes_jax._fitting.moments import Moments
from bayes_jax._fitting.shrinkage import by_class, shared_amount
from bayes_jax._fitting.sizes import FIT_COPIES, check_size
from bayes_jax._fitting.training_set import class_priors
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.names import as_labels, describe_column
from bayes_jax._models.gaussian import Gaussian, assemble
from bayes_jax._models.reduced_rank import with_reduced_rank


def gaussian_from_moments(
    moments: Moments,
    *,
    shrinkage: NamedInput | str = 0.0,
    ddof: ArrayInput = 1,
    pooling: ArrayInput = 0.0,
    mean_rank: int | str | None = None,
    priors: NamedInput | None = None,
    labels: Iterable[Any] | None = None,
) -> Any:
    """The model that `fit_gaussian` gives for the rows behind `moments`. It has the same arguments.

    >>> bj.gaussian_from_moments(bj.moments([[0.0], [4.0]], [0, 0], 1), ddof=0).covariances.tolist()
    [[[4.0]]]
    """
    if not isinstance(moments, Moments) or moments.counts.ndim != 1:
        raise ValueError("Expected one result of moments or merge_moments. Map over a stack with jax.vmap.")
    precision, kind = moments.scatter.dtype, covariance_type_of(moments.covariance_type)
    check_size(kind, moments.means.shape, FIT_COPIES, None if is_concrete(moments) else precision)
    if is_concrete(moments):
        moments = jax.tree.map(widen, moments)
    if moments.weight_sums is not None:
        moments = moments.scaled(moments.weight_sums.factor())
    names = as_labels(labels, len(moments.counts))
    xp = namespace(moments)
    require(
        xp.isfinite(moments.means).all() & xp.isfinite(moments.scatter).all(),
        "The rows or weights have NaN or infinity.",
    )
    traced = not is_concrete(moments, shrinkage, priors, ddof, pooling)
    priors = class_priors(moments.counts, priors, names, traced=traced)

    def model_of(own: Moments, found: Estimates) -> Gaussian:
        return assemble(
            nan_unless(found.valid, found.means),
            found.covariances,
            priors,
            covariance_type=covariance_type_of(own.covariance_type),
            labels=names,
            dtype=jax.dtypes.canonicalize_dtype(own.dtype),
            feature_names=own.feature_names,
            given_dtype=precision,
            may_be_constant=True,
            advice=lambda index: singular_advice(own, index),
        )

    amounts = by_class(shrinkage, names)
    found = estimate(moments, amounts, ddof, pooling)
    if (mean_rank := checked_mean_rank(mean_rank)) is None:
        return model_of(moments, found)
    pooled, of_pooled = moments, found
    if not kind.tied:
        pooled = dataclasses.replace(
            moments,
            scatter=moments.scatter.sum(axis=0, keepdims=True),
            covariance_type=dataclasses.replace(kind, tied=True).name,
        )
        of_pooled = estimate(pooled, shared_amount(amounts, moments.counts), ddof)
    shared = model_of(pooled, of_pooled)
    uncertainty = Uncertainty(shared.used.sum() if kind.layout.dense else 1, of_pooled.shrinkage.mean(), ddof)
    kept = discriminants(shared, moments.counts, mean_rank, uncertainty)
    if kind.tied:
        return with_reduced_rank(shared, *kept)
    return model_of(moments, found._replace(means=kept.means()))


def singular_advice(moments: Moments, index: int) -> str:
    """Says why a fitted covariance is singular, and what to do about it."""
    moments = jax.tree.map(host_value, moments)
    rows = moments.layout.pool(moments.counts)[index]
    variances = moments.layout.diagonals(moments.scatter)
    constant = np.flatnonzero((variances[index] == 0) & variances.any(axis=0))
    cause = f"It comes from {rows:g} row{'s' * bool(rows != 1)} against {moments.means.shape[1]} features"
    if constant.size and rows > 1:
        cause += f", and {describe_column(int(constant[0]), moments.feature_names)} is constant in them"
    return f"{cause}. Pass shrinkage='auto' or a larger shrinkage, or use a simpler covariance_type."
