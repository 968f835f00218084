"""Scores of rows under noise that has no closed form."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import as_float, cast_floats, nan_unless
from bayes_jax._core.products import einsum, matmul
from bayes_jax._covariance.dense import Dense
from bayes_jax._kernels import (
    Channel,
    Forms,
    Head,
    NoisyRows,
    Rows,
    Sampling,
    Scores,
    average,
    chunk_draws,
    integrate,
)
from bayes_jax._models.abilities import Proposal
from bayes_jax._models.base import Family
from bayes_jax._noise.base import Noise
from bayes_jax._scoring.observation import Observation


class _Estimate(NamedTuple):
    log_likelihood: Float[Array, "... classes"]
    sampling: Sampling | None


_RowScorer: TypeAlias = Callable[[Array, Array, Any, Array], _Estimate]
"""It takes one row that is 0 where hidden, which features are visible, the cleaned noise, and a key."""


def sampled_scores(
    family: Family,
    x: Shaped[Array, "rows features"],
    seen: Observation,
    noise: Noise,
    keys: Key[Array, " rows"],
    head: Head,
    with_errors: bool,
) -> tuple[Scores, Sampling | None]:
    """The scores that `head` needs, and their errors if those are wanted."""
    clean = Rows(x, missing=seen.missing).cleaned(family.dtype, family.missing_code)
    noise, noise_is_good = cast_floats(noise, family.dtype).cleaned(clean.visible)
    is_additive, is_elliptical = noise.additive() is not None, family.ellipsoids() is not None

    def each_row(function: Callable[[Array, Array, Any, Array], Any]) -> Any:
        return jax.vmap(function, (0, 0, 0 if is_additive else None, 0))(clean.x, clean.visible, noise, keys)

    # Other noise on other classes may be for counts or codes, where Gaussian draws would be wrong.
    proposal = family.proposal() if is_additive or is_elliptical else None
    squared = outlying = None
    if proposal is None:
        found = each_row(_from_guesses(family, seen.num_samples, seen.missing))
    else:
        rows = noise.noisy_rows(clean.x, jax.vmap(jax.random.split)(keys)[:, 1], seen.num_samples)
        if proposal.forms is None or rows is None or seen.missing:
            found = each_row(_from_proposal(proposal, seen.num_samples, seen.missing))
        else:
            found = _from_kernels(rows, proposal.forms, head, with_errors)
        if is_elliptical and (head.outlier_level is not None or "squared_mahalanobis" in head.outputs):
            squared, counted = each_row(functools.partial(_matched_distances, proposal))
            if head.outlier_level is not None and proposal.outlying is not None:
                outlying = proposal.outlying(squared, counted, head.outlier_level)
    # Reduced by itself, constant noise would be folded by XLA, which takes a minute for a large batch.
    nan_if_bad = dataclasses.replace(clean, good=clean.good & noise_is_good).nan_if_bad()[:, None]
    scores = Scores(found.log_likelihood + nan_if_bad, None, squared, outlying, may_overflow=is_elliptical)
    return scores, found.sampling if with_errors else None


def _from_kernels(rows: NoisyRows, forms: Forms, head: Head, with_errors: bool) -> _Estimate:
    errors = ("error_covariance", "ess") if with_errors else ()
    found = kernels.quadratic_sampled(rows, forms, head.for_scores("log_likelihood", *errors))
    return _Estimate(found["log_likelihood"], Sampling(*(found[name] for name in errors)) if errors else None)


def _observed(
    proposal: Proposal,
    x: Float[Array, " features"],
    seen: Bool[Array, " features"],
    noise: Noise,
    key: PRNGKeyArray,
) -> tuple[Channel, Float[Array, "classes features"], Bool[Array, " features"]]:
    """A row's noise, its center's residuals, and the features that count."""
    visible = seen & proposal.covariance.used
    channel = noise.channel(x, visible, jax.random.split(key)[0])
    return channel, -proposal.means.minus(channel.center) * as_float(visible, x)[None], visible


def _from_proposal(proposal: Proposal, num_samples: int, missing: bool) -> _RowScorer:
    """Draws true rows from the noise, and from a fit to each class's posterior of them."""
    means, covariance = proposal.means, proposal.covariance
    matrices = covariance.layout.to_dense(covariance.matrices())
    whole = covariance.layout.to_dense(covariance.factors()), jnp.asarray(covariance.log_dets())
    shape = (*means.high.shape, means.high.shape[1])

    def one_row(
        x: Float[Array, " features"], seen: Bool[Array, " features"], noise: Noise, key: PRNGKeyArray
    ) -> _Estimate:
        channel, residuals, visible = _observed(proposal, x, seen, noise, key)
        factors, log_dets = whole
        if missing:
            marginal = Dense.from_matrices(matrices, visible)
            factors, log_dets = marginal.factors(), jnp.asarray(marginal.log_dets())

        def log_density(draws: Array, squared: Array) -> Array:
            return proposal.log_density(draws, squared, log_dets[:, None], visible.sum()[None])

        factors, key = jnp.broadcast_to(factors, shape), jax.random.split(key)[1]
        return _Estimate(*integrate(channel, factors, residuals, log_density, key, num_samples))

    return one_row


def _matched_distances(
    proposal: Proposal,
    x: Float[Array, " features"],
    seen: Bool[Array, " features"],
    noise: Noise,
    key: PRNGKeyArray,
) -> tuple[Float[Array, " classes"], Int[Array, ""]]:
    """The distances under Gaussian noise with the same moments. A feature with no moments does not count."""
    channel, residuals, visible = _observed(proposal, x, seen, noise, key)
    covariances = proposal.covariance.layout.to_dense(proposal.covariance.matrices())
    variance = jnp.broadcast_to(jnp.asarray(channel.shape.variance(), residuals.dtype), visible.shape)
    counted = visible & ((variance < jnp.inf) | ~channel.root.any(axis=0))
    added = matmul(channel.root * jnp.where(variance < jnp.inf, variance, 0)[None], channel.root.T)
    factors = Dense.from_matrices(covariances + added[None], counted).factors()
    factors = jnp.broadcast_to(factors, (len(residuals), *factors.shape[1:]))
    whitened = einsum("cij,cj->ci", factors, residuals * as_float(counted, residuals)[None])
    return jnp.square(whitened).sum(axis=-1), counted.sum()


def _from_guesses(family: Family, num_samples: int, missing: bool) -> _RowScorer:
    """Weighs custom noise's own guesses alone, which needs no density over real rows."""
    chunks, size = chunk_draws(family.num_classes, family.num_features, num_samples)
    zeros = jnp.zeros(family.num_classes, family.dtype)
    head = Head(zeros, outputs=("log_likelihood",))
    nan_if_invalid = nan_unless(family.is_valid(), zeros)

    def one_row(
        x: Float[Array, " features"], visible: Bool[Array, " features"], noise: Noise, key: PRNGKeyArray
    ) -> _Estimate:
        log_prob, guesses = noise.densities(x, visible, key)

        def weigh_chunk(key: PRNGKeyArray) -> tuple[Array, Array]:
            true, log_proposal = lax.stop_gradient(guesses(key, 2 * size))
            # A guess that the model cannot score, such as a code beyond its table, cannot be the truth.
            is_gap = ~kernels.is_visible(true, family.missing_code)
            rows = jnp.where(visible[None], jnp.where(is_gap, jnp.inf, true), jnp.nan)
            with kernels.kernels("reference"):
                log_class = family.score(rows, head, missing, None)["log_likelihood"].T
            log_class = jnp.where(jnp.isnan(log_class), -jnp.inf, log_class)
            log_weights = log_class + jax.vmap(log_prob)(true)[None] - log_proposal[None] - math.log(2)
            return log_weights[:, :size], log_weights[:, size:]

        log_likelihood, sampling = average(weigh_chunk, jax.random.split(key, chunks), size, zeros * x[0])
        return _Estimate(log_likelihood + nan_if_invalid, sampling)

    return one_row
