"""Scores of rows under noise that has no closed form."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Key, PRNGKeyArray, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import as_float, cast_floats, nan_unless
from bayes_jax._core.linalg import diagonal
from bayes_jax._core.logspace import safe_sqrt
from bayes_jax._core.points import Points
from bayes_jax._core.products import matmul
from bayes_jax._covariance.base import Covariance
from bayes_jax._covariance.dense import Dense
from bayes_jax._kernels import (
    Channel,
    ChunkWeigher,
    ClassIndex,
    Forms,
    Head,
    NoisyRows,
    Rows,
    Sampling,
    Scores,
    average,
    chunk_draws,
    chunk_weigher,
    error_outputs,
    group_size,
    integrate,
    map_classes,
)
from bayes_jax._models.abilities import Proposal
from bayes_jax._models.density import Density
from bayes_jax._noise.base import Noise
from bayes_jax._scoring.monte_carlo.components import mixed
from bayes_jax._scoring.monte_carlo.wide_noise import Extent, extent_of, narrowed
from bayes_jax._scoring.observation import Observation


class _Estimate(NamedTuple):
    log_likelihood: Float[Array, "... classes"]
    sampling: Sampling | None


class _Observed(NamedTuple):
    """One row, as the classes' proposals see it."""

    channel: Channel
    residuals: Float[Array, "classes features"]
    """The residuals of the channel's center."""
    visible: Bool[Array, " features"]
    """The features that count."""
    log_narrowing: Float[Array, ""]
    """The term that turns log-likelihoods under the channel into those under the noise."""


_RowScorer: TypeAlias = Callable[[Array, Array, Any, Array], _Estimate]
"""A function of one row that is 0 where hidden, its visible features, the cleaned noise, and a key."""


def sampled_scores(
    density: Density,
    x: Shaped[Array, "rows features"],
    seen: Observation,
    noise: Noise,
    keys: Key[Array, " rows"],
    head: Head,
    with_errors: bool,
) -> tuple[Scores, Sampling | None]:
    """The scores that `head` needs, and their errors if those are wanted."""
    if (log_proportions := density.log_proportions()) is not None:
        components = density.ellipsoids()
        flat_head = dataclasses.replace(head, log_priors=jnp.zeros(components.num_classes, head.dtype))
        return mixed(
            *sampled_scores(components, x, seen, noise, keys, flat_head, with_errors), log_proportions
        )
    clean = Rows(x, missing=seen.missing).cleaned(density.dtype, density.missing_code)
    noise, noise_is_good = cast_floats(noise, density.dtype).cleaned(clean.visible)
    is_additive, is_elliptical = noise.additive() is not None, density.ellipsoids() is not None

    def each_row(function: Callable[[Array, Array, Any, Array], Any]) -> Any:
        return jax.vmap(function, (0, 0, 0 if is_additive else None, 0))(clean.x, clean.visible, noise, keys)

    # Other noise on other classes may be for counts or codes, where Gaussian draws would be wrong.
    proposal = density.proposal() if is_additive or is_elliptical else None
    squared = outlying = None
    if proposal is None:
        found = each_row(_from_guesses(density, seen.num_samples, seen.missing))
    else:
        group = density.num_classes
        if proposal.of_classes is not None:
            group = group_size(
                group, density.num_features, seen.num_samples, density.dtype, head.memory_budget
            )
        extent = extent_of(proposal, group) if is_additive else None
        found = None
        if proposal.forms is not None and extent is not None:
            rows = noise.noisy_rows(clean.x, jax.vmap(jax.random.split)(keys)[:, 1], seen.num_samples)
            if rows is not None:
                rows = dataclasses.replace(rows, visible=clean.visible if seen.missing else None)
                found = _from_kernels(rows, proposal.forms, extent, head, with_errors)

        def observed(x: Array, visible: Array, noise: Noise, key: PRNGKeyArray) -> _Observed:
            return _observed(proposal, extent, x, visible, noise, jax.random.split(key)[0])

        def estimate(x: Array, visible: Array, noise: Noise, key: PRNGKeyArray) -> _Estimate:
            row = observed(x, visible, noise, key)
            return _from_proposal(proposal, group, row, jax.random.split(key)[1], seen)

        found = found or each_row(estimate)
        if is_elliptical and (head.log_outlier_level is not None or "squared_mahalanobis" in head.outputs):
            is_correlated = is_additive and noise.additive().rank == 2
            matched = each_row(lambda *given: _matched(observed(*given), is_correlated))
            squared = _distances(proposal, group if is_correlated else density.num_classes, matched, head)
            if head.log_outlier_level is not None and proposal.outlying is not None:
                counts = (~jnp.isnan(matched.x)).sum(axis=1)
                outlying = proposal.outlying(squared, counts, head.log_outlier_level)
    # Reduced by itself, constant noise would be folded by XLA, which takes a minute for a large batch.
    nan_if_bad = dataclasses.replace(clean, good=clean.good & noise_is_good).nan_if_bad()[:, None]
    scores = Scores(found.log_likelihood + nan_if_bad, None, squared, outlying, may_overflow=is_elliptical)
    return scores, found.sampling if with_errors else None


def _from_kernels(rows: NoisyRows, forms: Forms, extent: Extent, head: Head, with_errors: bool) -> _Estimate:
    shape = kernels.noise_shape(rows.family, rows.df)
    x, roots, log_narrowing = jax.vmap(functools.partial(narrowed, extent, shape))(
        rows.x, rows.scales[..., None]
    )
    errors = ("ess", *error_outputs(len(forms.means.high))) if with_errors else ()
    found = kernels.quadratic_sampled(
        dataclasses.replace(rows, x=x, scales=roots[..., 0]),
        forms,
        head.for_scores("log_likelihood", *errors),
    )
    sampling = Sampling.of_summary(found) if errors else None
    return _Estimate(found["log_likelihood"] + log_narrowing[:, None], sampling)


def _observed(
    proposal: Proposal,
    extent: Extent | None,
    x: Float[Array, " features"],
    seen: Bool[Array, " features"],
    noise: Noise,
    key: PRNGKeyArray,
) -> _Observed:
    """The `extent` is None unless the noise is additive."""
    visible = seen & proposal.covariance.used
    channel = noise.channel(x, visible, key)
    log_narrowing = jnp.zeros((), x.dtype)
    if extent is not None:
        center, root, log_narrowing = narrowed(extent, channel.shape, channel.center, channel.root)
        channel = channel._replace(center=center, root=root)
    residuals = -proposal.means.minus(channel.center) * as_float(visible, x)[None]
    return _Observed(channel, residuals, visible, log_narrowing)


def _from_proposal(
    proposal: Proposal, group: int, row: _Observed, key: PRNGKeyArray, seen: Observation
) -> _Estimate:
    """Draws true rows from the noise, and from a fit to each class's posterior of them."""

    def weigher_of(index: ClassIndex, size: int) -> ChunkWeigher:
        of_group = proposal if proposal.of_classes is None else proposal.of_classes(index)
        covariance = _marginal(of_group.covariance, row.visible) if seen.missing else of_group.covariance
        residuals = row.residuals[index]
        log_dets = jnp.asarray(covariance.log_dets())[:, None]

        def log_density(draws: Array, squared: Array) -> Array:
            return of_group.log_density(draws, squared, log_dets, row.visible.sum()[None])

        factors = _each_factor(covariance, len(residuals))
        return chunk_weigher(row.channel, factors, of_group.means.high, residuals, log_density, size)

    log_likelihood, sampling = integrate(weigher_of, row.residuals, key, seen.num_samples, group)
    return _Estimate(log_likelihood + row.log_narrowing, sampling)


def _matched(row: _Observed, is_correlated: bool) -> Rows:
    """The row under Gaussian noise with the same moments. A feature with no moments becomes a gap."""
    channel = row.channel
    dtype = row.residuals.dtype
    variance = jnp.broadcast_to(jnp.asarray(channel.shape.variance(), dtype), row.visible.shape)
    counted = row.visible & ((variance < jnp.inf) | ~channel.root.any(axis=0))
    root = channel.root * safe_sqrt(jnp.where(variance < jnp.inf, variance, 0))[None]
    errors = matmul(root, root.T) if is_correlated else diagonal(root)
    return Rows(jnp.where(counted, channel.center, jnp.nan), errors, missing=True)


def _distances(proposal: Proposal, group: int, rows: Rows, head: Head) -> Float[Array, "rows classes"]:
    def of_group(index: ClassIndex) -> Float[Array, "group rows"]:
        means = Points(*(part[index] for part in proposal.means))
        forms = proposal.covariance.of_classes(index).forms(means, with_covariances=True)
        wanted = dataclasses.replace(head, log_priors=means.high[:, 0]).for_scores("squared_mahalanobis")
        return kernels.quadratic_observed(rows, forms, wanted)["squared_mahalanobis"].T

    return map_classes(of_group, len(proposal.means.high), group).T


def _marginal(covariance: Covariance, kept: Bool[Array, " features"]) -> Dense:
    exponents = covariance.unit_exponents()
    matrices = covariance.layout.to_dense(covariance.in_units(exponents).matrices())
    return Dense.from_matrices(matrices, kept).in_units(-exponents)


def _each_factor(covariance: Covariance, classes: int) -> Float[Array, "classes features features"]:
    factors = covariance.layout.to_dense(covariance.factors())
    return jnp.broadcast_to(factors, (classes, *factors.shape[1:]))


def _from_guesses(density: Density, num_samples: int, missing: bool) -> _RowScorer:
    """Weighs custom noise's own guesses alone, which needs no density over real rows."""
    chunks, size = chunk_draws(density.num_classes, density.num_features, num_samples)
    zeros = jnp.zeros(density.num_classes, density.dtype)
    head = Head(zeros, outputs=("log_likelihood",))
    nan_if_invalid = nan_unless(density.is_valid(), zeros)

    def one_row(
        x: Float[Array, " features"], visible: Bool[Array, " features"], noise: Noise, key: PRNGKeyArray
    ) -> _Estimate:
        log_prob, guesses = noise.densities(x, visible, key)

        def weigh_chunk(key: PRNGKeyArray) -> tuple[Array, Array]:
            true, log_proposal = lax.stop_gradient(guesses(key, 2 * size))
            # A guess that the model cannot score, such as a code beyond its table, cannot be the truth.
            is_gap = ~kernels.is_visible(true, density.missing_code)
            rows = jnp.where(visible[None], jnp.where(is_gap, jnp.inf, true), jnp.nan)
            with kernels.kernels("reference"):
                log_class = density.score(rows, head, missing, None)["log_likelihood"].T
            log_class = jnp.where(jnp.isnan(log_class), -jnp.inf, log_class)
            log_weights = log_class + jax.vmap(log_prob)(true)[None] - log_proposal[None] - math.log(2)
            return log_weights[:, :size], log_weights[:, size:]

        log_likelihood, sampling = average(
            weigh_chunk, jax.random.split(key, chunks), chunks * size, zeros * x[0]
        )
        return _Estimate(log_likelihood + nan_if_invalid, sampling)

    return one_row
