"""Scores of rows under noise that has no closed form."""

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
from bayes_jax._kernels import Head, Rows, Scores
from bayes_jax._models.abilities import Proposal
from bayes_jax._models.base import Family
from bayes_jax._noise.base import Noise
from bayes_jax._noise.channel import Channel
from bayes_jax._scoring.monte_carlo.importance import Sampling, average, chunk_draws, integrate


class _Estimate(NamedTuple):
    log_likelihood: Float[Array, "... classes"]
    sampling: Sampling
    squared_distance: Float[Array, "... classes"] | None = None
    num_counted: Int[Array, "..."] | None = None
    """The number of features behind the distances."""


_RowScorer: TypeAlias = Callable[[Array, Array, Any, Array], _Estimate]
"""It takes one row that is 0 where hidden, which features are visible, the cleaned noise, and a key."""


def sampled_scores(
    family: Family,
    x: Shaped[Array, "rows features"],
    missing: bool,
    noise: Noise,
    keys: Key[Array, " rows"],
    num_samples: int,
    outlier_level: Float[Array, ""] | None,
) -> tuple[Scores, Sampling]:
    clean = Rows(x, missing=missing).cleaned(family.dtype, family.missing_code)
    noise, noise_is_good = cast_floats(noise, family.dtype).cleaned(clean.visible)
    is_additive, ellipsoids = noise.additive() is not None, family.ellipsoids()
    # Other noise on other classes may be for counts or codes, where Gaussian draws would be wrong.
    proposal = family.proposal() if is_additive or ellipsoids is not None else None
    if proposal is None:
        one_row = _from_guesses(family, num_samples, missing)
    else:
        one_row = _from_proposal(proposal, num_samples, missing, with_distances=ellipsoids is not None)
    found = jax.vmap(one_row, (0, 0, 0 if is_additive else None, 0))(clean.x, clean.visible, noise, keys)
    outlying = None
    if outlier_level is not None and proposal is not None and proposal.outlying is not None:
        assert found.squared_distance is not None
        assert found.num_counted is not None
        outlying = proposal.outlying(found.squared_distance, found.num_counted, outlier_level)
    nan_if_bad = nan_unless(noise_is_good.all(axis=1), clean.nan_if_bad())[:, None]
    scores = Scores(
        found.log_likelihood + nan_if_bad,
        None,
        found.squared_distance,
        outlying,
        may_overflow=ellipsoids is not None,
    )
    return scores, found.sampling


def _from_proposal(
    proposal: Proposal, num_samples: int, missing: bool, *, with_distances: bool
) -> _RowScorer:
    """Draws true rows from the noise, and from a fit to each class's posterior of them."""
    means, covariance = proposal.means, proposal.covariance
    matrices = covariance.layout.to_dense(covariance.matrices())
    whole = covariance.layout.to_dense(covariance.factors()), jnp.asarray(covariance.log_dets())
    shape = (*means.high.shape, means.high.shape[1])

    def one_row(
        x: Float[Array, " features"], seen: Bool[Array, " features"], noise: Noise, key: PRNGKeyArray
    ) -> _Estimate:
        pilot_key, key = jax.random.split(key)
        visible = seen & covariance.used
        channel = noise.channel(x, visible, pilot_key)
        factors, log_dets = whole
        if missing:
            marginal = Dense.from_matrices(matrices, visible)
            factors, log_dets = marginal.factors(), jnp.asarray(marginal.log_dets())
        residuals = -means.minus(channel.center) * as_float(visible, x)[None]

        def log_density(draws: Array, squared: Array) -> Array:
            return proposal.log_density(draws, squared, log_dets[:, None], visible.sum()[None])

        estimate = _Estimate(
            *integrate(channel, jnp.broadcast_to(factors, shape), residuals, log_density, key, num_samples)
        )
        if not with_distances:
            return estimate
        return _Estimate(*estimate[:2], *_matched_distances(channel, matrices, residuals, visible))

    return one_row


def _matched_distances(
    channel: Channel,
    covariances: Float[Array, "stack features features"],
    residuals: Float[Array, "classes features"],
    visible: Bool[Array, " features"],
) -> tuple[Float[Array, " classes"], Int[Array, ""]]:
    """The distances under Gaussian noise with the same moments. A feature with no moments does not count."""
    variance = jnp.broadcast_to(jnp.asarray(channel.shape.variance(), residuals.dtype), visible.shape)
    counted = visible & ((variance < jnp.inf) | ~channel.root.any(axis=0))
    noise = matmul(channel.root * jnp.where(variance < jnp.inf, variance, 0)[None], channel.root.T)
    factors = Dense.from_matrices(covariances + noise[None], counted).factors()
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
