"""Gaussian densities from the moments of their classes."""

import dataclasses

import jax
import numpy as np

from bayes_jax._core.arrays import namespace, nan_unless
from bayes_jax._core.checks import host_value, require
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._families.gaussian.density import Gaussian, assemble
from bayes_jax._families.gaussian.discriminants import Uncertainty, checked_mean_rank, discriminants
from bayes_jax._families.gaussian.estimates import Estimates, estimate
from bayes_jax._families.gaussian.moments import Moments
from bayes_jax._families.gaussian.options import GaussianOptions
from bayes_jax._families.gaussian.reduced_rank import ReducedRankGaussian, with_reduced_rank
from bayes_jax._families.gaussian.shrinkage import by_class, shared_amount
from bayes_jax._inputs.names import describe_column


def gaussians_of(
    moments: Moments, options: GaussianOptions, precision: np.dtype
) -> Gaussian | ReducedRankGaussian:
    """`precision` is that in which the moments were summed, and decides what counts as singular."""
    naming = options.schema.naming
    kind = covariance_type_of(moments.covariance_type)
    ddof = options.ddof
    xp = namespace(moments)
    require(
        xp.isfinite(moments.means).all() & xp.isfinite(moments.scatter).all(),
        "The rows or weights have NaN or infinity.",
    )

    def assembled(moments: Moments, found: Estimates) -> Gaussian:
        return assemble(
            nan_unless(found.valid, found.means),
            found.covariances,
            covariance_type_of(moments.covariance_type),
            naming,
            given_dtype=precision,
            may_be_constant=True,
            advice=lambda index: singular_advice(moments, index),
        )

    amounts = by_class(options.shrinkage, naming.labels)
    found = estimate(moments, amounts, ddof, options.pooling)
    if (mean_rank := checked_mean_rank(options.mean_rank)) is None:
        return assembled(moments, found)
    pooled, of_pooled = moments, found
    if not kind.tied:
        pooled = dataclasses.replace(
            moments,
            scatter=moments.scatter.sum(axis=0, keepdims=True),
            covariance_type=dataclasses.replace(kind, tied=True).name,
        )
        of_pooled = estimate(pooled, shared_amount(amounts, moments.counts), ddof)
    shared = assembled(pooled, of_pooled)
    uncertainty = Uncertainty(shared.used.sum() if kind.layout.dense else 1, of_pooled.shrinkage.mean(), ddof)
    kept = discriminants(shared, moments.counts, mean_rank, uncertainty)
    if kind.tied:
        return with_reduced_rank(shared, *kept)
    return assembled(moments, found._replace(means=kept.means()))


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
