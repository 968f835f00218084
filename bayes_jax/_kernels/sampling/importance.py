"""`∫ p(observed | true) p(true | class) d true` for one row, by importance sampling.

The true row is written as `center + root @ u`, so that zero noise and hidden features need no special
case. Half of the draws of `u` follow the noise, which suits narrow noise and bounds every weight. The
others follow a heavy-tailed fit to each class's posterior of `u`, which suits wide noise and outliers.
Each draw is weighed against both densities. Classes share the random numbers, so much of the error
cancels in the posterior.

Derivatives hold `u` fixed. That is unbiased even for uniform noise, whose density has no slope.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from bayes_jax._core.arrays import as_float, nan_unless, safe_divide, safe_log, variation
from bayes_jax._core.linalg import diagonal, outer
from bayes_jax._core.products import einsum, matmul
from bayes_jax._kernels.operands import Summary
from bayes_jax._kernels.sampling.channel import Channel
from bayes_jax._kernels.sampling.posterior_fit import fit_posterior
from bayes_jax._kernels.sampling.shapes import StudentTShape
from bayes_jax._kernels.sampling.small_arrays import (
    product_over_features,
    stored,
    sum_over_features,
    times_draws,
)

CHUNK_VALUES = 2**16
BATCHES = 64
"""With more classes than this, the errors come from this many batches of draws, and not from a covariance."""

ChunkWeigher: TypeAlias = Callable[[Any], tuple[Array, Array]]
"""Takes a chunk's key, and gives the `(classes, pairs)` log-weights of the two draws of each pair."""


class Sampling(NamedTuple):
    """How far Monte Carlo likelihoods can be trusted.

    The relative errors have the covariance `covariance + deviations deviations' + diag(variances)`.
    The first term serves few classes, and the others many. A term that is None is 0.
    """

    covariance: Float[Array, "... classes classes"] | None
    ess: Float[Array, "... classes"]
    """The effective sample size."""
    deviations: Float[Array, "... classes batches"] | None = None
    variances: Float[Array, "... classes"] | None = None

    @classmethod
    def of_summary(cls, found: Summary) -> "Sampling":
        terms = (found.get(name) for name in ("error_deviations", "error_variances"))
        return cls(found.get("error_covariance"), found["ess"], *terms)

    def times(self, other: "Sampling") -> "Sampling":
        """The errors of the product of two independent estimates."""

        def joined(join: Callable[[Array, Array], Array], first: Any, second: Any) -> Any:
            return second if first is None else first if second is None else join(first, second)

        return Sampling(
            joined(jnp.add, self.covariance, other.covariance),
            jnp.minimum(self.ess, other.ess),
            joined(lambda *both: jnp.concatenate(both, axis=-1), self.deviations, other.deviations),
            joined(jnp.add, self.variances, other.variances),
        )


def has_error_covariance(classes: int) -> bool:
    return classes <= BATCHES


def error_outputs(classes: int) -> tuple[str, ...]:
    """The outputs of `quadratic_sampled` that hold the terms of `Sampling`."""
    return ("error_covariance",) if has_error_covariance(classes) else ("error_deviations", "error_variances")


def chunk_draws(classes: int, features: int, num_samples: int) -> tuple[int, int]:
    """The number of chunks, and the pairs of draws in each. Neither may depend on the tiling."""
    pairs = -(-num_samples // 2)
    chunks = -(-pairs // max(16, min(512, CHUNK_VALUES // (classes * features))))
    return chunks, -(-pairs // chunks)


def fitted_df(features: int) -> int:
    """A Student-t in each direction covers the target's tails. Lighter ones waste less in many dimensions."""
    return max(3, math.isqrt(2 * features))


def as_summary(
    log_likelihood: Float[Array, "... classes"], sampling: Sampling, outputs: tuple[str, ...]
) -> Summary:
    found: Any = {
        "log_likelihood": log_likelihood,
        "error_covariance": sampling.covariance,
        "ess": sampling.ess,
        "error_deviations": sampling.deviations,
        "error_variances": sampling.variances,
    }
    assert all(found[name] is not None for name in outputs)
    return {name: found[name] for name in outputs}


class _Origin(NamedTuple):
    """The point that draws step from."""

    u: Float[Array, "#classes features"]
    true: Float[Array, "#classes features"]
    whitened: Float[Array, "classes features"]


def chunk_weigher(
    channel: Channel,
    factors: Float[Array, "classes features features"],
    means: Float[Array, "classes features"],
    residuals: Float[Array, "classes features"],
    log_class_density: Callable[[Array, Array], Array],
    size: int,
) -> ChunkWeigher:
    """Fits a proposal to each class, for chunks of `size` pairs.

    `log_class_density` takes true rows and their distances `|factors (residuals + root u)|²`.
    """
    features = residuals.shape[1]
    dtype = residuals.dtype
    free = as_float(channel.free, residuals)
    slopes = matmul(factors, channel.root)
    mode, at_mode, precision_root, coloring = fit_posterior(channel, factors, residuals)
    log_peak = jnp.where(channel.free[None], jnp.log(diagonal(precision_root)), 0).sum(axis=-1, keepdims=True)
    df = fitted_df(features)
    heavy_tailed = StudentTShape(jnp.full(1, df, dtype))
    log_peak += free.sum() * heavy_tailed.log_density(jnp.zeros((1, 1), dtype))
    moved = matmul(mode, channel.root.T)
    # The fit's draws start from its mode. There the smaller terms give the more precise true row.
    true = channel.center[None] + moved
    precise = jnp.where(abs(means) + abs(at_mode) < abs(moved), means + at_mode, true)
    # The fit has no derivatives, so they come from the plain sums.
    true = lax.stop_gradient(precise) + variation(true)
    at_mode = at_mode + variation(residuals + moved)
    center = _Origin(jnp.zeros_like(mode[:1]), channel.center[None], einsum("cij,cj->ci", factors, residuals))
    peak = _Origin(mode, true, einsum("cij,cj->ci", factors, at_mode))

    def log_weights(
        origin: _Origin,
        steps: Float[Array, "#classes features draws"],
        white: Float[Array, "#classes features draws"],
        draw_density: Array | None,
    ) -> Float[Array, "classes draws"]:
        log_noise = channel.log_density(origin.u[..., None] + steps)
        log_ideal = lax.stop_gradient(log_noise) - channel.log_mass
        log_fitted = log_peak - (df + 1) / 2 * jnp.log(product_over_features(1 + white * white / df))
        true = origin.true[..., None] + times_draws(channel.root[None], steps)
        whitened = origin.whitened[..., None] + times_draws(slopes, steps)
        log_class = log_class_density(true, sum_over_features(jnp.square(whitened)))
        log_weight = log_noise + log_class - jnp.logaddexp(log_ideal, log_fitted)
        return (log_weight if draw_density is None else log_weight + log_ideal - draw_density[None]).astype(
            dtype
        )

    def weigh_chunk(key: PRNGKeyArray) -> tuple[Array, Array]:
        noise_key, fit_key = jax.random.split(key)
        u, draw_density = lax.stop_gradient(channel.draw(noise_key, size))
        u = stored(u)[None]
        from_noise = log_weights(center, u, times_draws(precision_root.mT, u - mode[..., None]), draw_density)
        white = stored(free[:, None] * heavy_tailed.draw(fit_key, (features, size), dtype))[None]
        from_fit = log_weights(peak, stored(times_draws(coloring, white)), white, None)
        return stored(from_noise), stored(from_fit)

    return weigh_chunk


def average(
    weigh_chunk: ChunkWeigher,
    keys: Shaped[Array, "chunks ..."],
    pairs: int,
    zeros: Float[Array, " classes"],
    padding: int = 0,
) -> tuple[Float[Array, " classes"], Sampling]:
    """The logarithm of the mean sum of a pair of weights. The chunks hold `pairs`, and then `padding`."""

    def add_chunk(sums: Sums, key: Array) -> tuple[Sums, None]:
        return sums.plus(*weigh_chunk(key)), None

    if has_error_covariance(len(zeros)):
        start = Sums(zeros - jnp.inf, zeros, zeros, outer(zeros))
    else:
        batches = jnp.broadcast_to(zeros[:, None], (len(zeros), min(BATCHES, pairs)))
        start = Sums(zeros - jnp.inf, zeros, zeros, None, batches)
    sums, _ = lax.scan(jax.checkpoint(add_chunk, prevent_cse=False), start, keys)
    if sums.batches is not None:
        sums = sums._replace(batches=jnp.roll(sums.batches, pairs + padding, axis=1))
    return sums.estimate(pairs)


class Sums(NamedTuple):
    """Running sums of the weights, in units of `exp(scale)` for each class."""

    scale: Float[Array, " classes"]
    total: Float[Array, " classes"]
    squares: Float[Array, " classes"]
    products: Float[Array, "classes classes"] | None = None
    """The products of the pairs' sums. Those sums are independent and alike, unlike single weights."""
    batches: Float[Array, "classes batches"] | None = None
    """In place of `products`, sums that the pairs are dealt out to in turn. `plus` puts the next first."""

    def plus(self, first: Float[Array, "classes draws"], second: Float[Array, "classes draws"]) -> "Sums":
        scale = lax.stop_gradient(jnp.maximum(self.scale, jnp.maximum(first, second).max(axis=-1)))
        unit = jnp.where(scale == -jnp.inf, 0, scale)
        rescale = jnp.exp(self.scale - unit)
        first = jnp.exp(first - unit[:, None])
        second = jnp.exp(second - unit[:, None])
        both = first + second
        frozen = lax.stop_gradient(first + second)
        return Sums(
            scale,
            self.total * rescale + both.sum(axis=-1),
            self.squares * rescale**2 + lax.stop_gradient(first**2 + second**2).sum(axis=-1),
            None if self.products is None else self.products * outer(rescale) + matmul(frozen, frozen.T),
            None if self.batches is None else _dealt(self.batches * rescale[:, None], frozen),
        )

    def estimate(self, pairs: int) -> tuple[Float[Array, " classes"], Sampling]:
        """The logarithm of the mean sum of a pair, and its error. The batch of the first pair is first."""
        total = lax.stop_gradient(self.total)
        log_means = self.scale + safe_log(self.total / pairs)
        # Far from the classes, rounding outweighs the sampling error, and may hide which class leads.
        frozen = lax.stop_gradient(log_means)
        rounding = float(jnp.finfo(total.dtype).eps) * jnp.where(jnp.isfinite(frozen), abs(frozen), 0)
        leader_rounding = rounding[jnp.argmax(frozen)]
        lost = (leader_rounding > 0.25) & ((frozen >= frozen.max() - 4 * leader_rounding).sum() > 1)
        variances = jnp.where(leader_rounding < 0.25, jnp.minimum(rounding, 1) ** 2, 0)
        ess = safe_divide(total**2, self.squares)
        if self.products is not None:
            covariance = (safe_divide(self.products, outer(total)) - 1 / pairs) * (pairs / (pairs - 1))
            sampling = Sampling(covariance + jnp.diag(variances), ess)
        elif self.batches is None:
            sampling = Sampling(None, ess, None, variances)
        else:
            count = self.batches.shape[1]
            shares = (np.bincount(np.arange(pairs) % count) / pairs).astype(total.dtype)
            excess = safe_divide(self.batches - total[:, None] * shares[None], total[:, None])
            sampling = Sampling(None, ess, excess * (count / (count - 1)) ** 0.5, variances)
        return nan_unless(~lost, log_means), sampling


def _dealt(
    batches: Float[Array, "classes batches"], values: Float[Array, "classes draws"]
) -> Float[Array, "classes batches"]:
    """Adds the values to the batches in turn, and then puts the batch that is next first."""
    count, draws = batches.shape[1], values.shape[1]
    rounds = jnp.pad(values, ((0, 0), (0, -draws % count))).reshape(len(values), -1, count)
    return jnp.roll(batches + rounds.sum(axis=1), -draws, axis=1)
