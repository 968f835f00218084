"""The one compiled path: rows → log-likelihoods → posteriors → actions, a tile at a time."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

from bayes_jax._core.arrays import cast_floats, float_dtype, nan_unless, safe_divide, safe_log
from bayes_jax._core.logspace import safe_sqrt
from bayes_jax._core.products import einsum
from bayes_jax._core.pytree import per_row, pytree
from bayes_jax._core.rowwise import (
    check_row_fields,
    join_per_row,
    per_row_bytes,
    rows_last,
    split_per_row,
)
from bayes_jax._kernels.tiling import Kernel, map_rows
from bayes_jax._kernels.xla.distances import ClassScores
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._models.base import Model, Scores
from bayes_jax._models.noise import Noise
from bayes_jax._models.priors import is_distribution
from bayes_jax._rules.base import INVALID, Beliefs, Rule
from bayes_jax._scoring import blocks
from bayes_jax._scoring.keys import RowKeys
from bayes_jax._scoring.sharding import RowLayout, map_shards


class Request(NamedTuple):
    """The part of a call that is static."""

    outputs: tuple[str, ...]
    """Attributes of `_TileOutputs`."""
    observations: blocks.Observations
    memory_budget: int | None
    layout: RowLayout | None


@pytree
class RowPriors:
    priors: Float[Array, "... classes"] | None = per_row(1, default=None)


class Settings(NamedTuple):
    """The records whose fields may differ from row to row."""

    rule: Rule
    priors: RowPriors
    noises: tuple[Noise | None, ...]
    """One for each block of the model."""
    keys: RowKeys | None


class _Shared(NamedTuple):
    model: Model
    settings: Settings


class _Rows(NamedTuple):
    x: Array
    settings: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _TileOutputs:
    """Everything that can be asked of a tile. Only what is read gets computed."""

    scores: Scores
    outlying: Bool[Array, "classes blocks lanes"] | None
    log_priors: Float[Array, "classes ..."]
    rule: Rule
    coin: Float[Array, "blocks lanes"] | None
    plan: Plan

    @functools.cached_property
    def _beliefs(self) -> Beliefs:
        discriminant, outlier = self.scores.relative + self.log_priors, None
        if self.outlying is not None:
            outlier = self.plan.max(jnp.where(self.outlying, -jnp.inf, discriminant)) == -jnp.inf
        return Beliefs(discriminant, self.plan, outlier, self.scores.relative, self.coin)

    @functools.cached_property
    def _choice(self) -> tuple[Array, Array]:
        return self.rule.choose(self._beliefs)

    @functools.cached_property
    def _scored(self) -> Bool[Array, "blocks lanes"]:
        return self.plan.fence(self._is_known(Beliefs(self.scores.log_likelihood, self.plan)))

    def _is_known(self, beliefs: Beliefs) -> Bool[Array, "blocks lanes"]:
        """Minus infinity means that the row is impossible, unless a distance may have overflowed."""
        return beliefs.top < jnp.inf if self.scores.squared_distance is None else beliefs.valid

    @property
    def log_likelihood(self) -> ClassScores:
        return nan_unless(self._scored, self.scores.log_likelihood)

    @property
    def squared_mahalanobis(self) -> ClassScores:
        if self.scores.squared_distance is None:
            raise ValueError(
                "squared_mahalanobis needs Gaussian or Student-t columns. Use log_likelihood for this model."
            )
        return nan_unless(self._scored, self.scores.squared_distance)

    @property
    def log_discriminant(self) -> ClassScores:
        return self.log_likelihood + self.log_priors

    @property
    def log_posterior(self) -> ClassScores:
        return nan_unless(self._beliefs.valid, self._beliefs.log_posterior)

    @property
    def posterior(self) -> ClassScores:
        return nan_unless(self._beliefs.valid, self._beliefs.posterior)

    @property
    def log_evidence(self) -> Float[Array, "blocks lanes"]:
        same = self.scores.log_likelihood is self.scores.relative
        joint = self._beliefs if same else Beliefs(self.scores.log_likelihood + self.log_priors, self.plan)
        return nan_unless(self._is_known(joint), joint.log_total)

    @property
    def stderr(self) -> ClassScores:
        """By the delta method: a posterior moves by its class's relative error, less their weighted mean."""
        if self.scores.sampling is None:
            return 0 * self.posterior
        covariance, posterior = self.scores.sampling.covariance, self.posterior
        with_mean = einsum("jk...,k...->j...", covariance, posterior)
        own, of_mean = einsum("jj...->j...", covariance), (posterior * with_mean).sum(axis=0)
        # Shared draws can make the terms cancel to within their rounding, which must not pass for 0.
        variance = jnp.maximum(own - 2 * with_mean + of_mean, 0) + 4 * jnp.finfo(own.dtype).eps * (
            own + of_mean
        )
        return lax.stop_gradient(posterior * safe_sqrt(variance))

    @property
    def ess(self) -> Float[Array, "blocks lanes"]:
        if self.scores.sampling is None:
            return lax.stop_gradient(self.posterior[0]) + jnp.inf
        inverse = safe_divide(self.posterior, self.scores.sampling.ess).sum(axis=0)
        return lax.stop_gradient(safe_divide(jnp.ones_like(inverse), inverse))

    @property
    def action(self) -> Array:
        return self._choice[0]

    @property
    def risk(self) -> Float[Array, "blocks lanes"]:
        return nan_unless((self.action != INVALID) & self._beliefs.valid, self._choice[1])

    @property
    def confidence(self) -> Float[Array, "blocks lanes"]:
        valid = (self.action != INVALID) & self._beliefs.valid
        return nan_unless(valid, self.plan.max(self._beliefs.weights) / self._beliefs.total)


@dataclasses.dataclass(frozen=True)
class _ScoringJob:
    outputs: tuple[str, ...]
    observations: blocks.Observations
    row_shape: tuple[int, ...]
    other_bytes_per_row: int

    def row_bytes(self, shared: _Shared, plan: Plan) -> int:
        values = blocks.row_values(shared.model, self.observations, plan)
        return values * shared.model.dtype.itemsize + self.other_bytes_per_row

    def rounding(self, shared: _Shared, plan: Plan) -> Float[Array, ""] | None:
        return blocks.rounding(shared.model, self.observations, plan)

    def kernel(self, shared: _Shared, plan: Plan) -> Kernel:
        model = shared.model
        read = blocks.row_reader(model, self.observations, shared.settings.rule.outlier_level, plan)
        log_priors = rows_last(safe_log(model.priors), 1)

        def score_tile(tile: _Rows, index: Array) -> list[Array]:
            own = join_per_row(shared.settings, tile.settings, index, self.row_shape)
            priors = own.priors.priors
            results = _TileOutputs(
                *read(
                    tile.x.astype(model.dtype),
                    own.noises,
                    None if own.keys is None else own.keys.for_rows(index),
                ),
                log_priors if priors is None else _log_priors(priors.astype(model.dtype), plan),
                own.rule,
                own.keys.coins(index, model.dtype) if own.keys and own.rule.is_randomized else None,
                plan,
            )
            return [_rows_first(getattr(results, name), plan) for name in self.outputs]

        return score_tile


def _log_priors(priors: Float[Array, "blocks lanes classes"], plan: Plan) -> ClassScores:
    valid = plan.fence(is_distribution(priors))
    priors = jnp.where(valid, plan.fence_scores(rows_last(priors, 1)), 1)
    return plan.fence_scores(nan_unless(valid, safe_log(priors / plan.fence(plan.sum(priors)))))


def _rows_first(output: Shaped[Array, "... blocks lanes"], plan: Plan) -> Shaped[Array, "blocks lanes ..."]:
    return output if output.ndim == 2 else jnp.moveaxis(plan.fence_scores(output), 0, -1)


@functools.partial(jax.jit, static_argnums=0)
def score(
    request: Request, model: Model, x: Shaped[Array, "*rows features"], settings: Settings
) -> list[Array]:
    """The requested outputs, with the leading shape and the sharding of `x`."""
    check_row_fields(settings, x.shape[:-1])
    return map_shards(functools.partial(_score_shard, request), request.layout, x, _Shared(model, settings))


def _score_shard(request: Request, x: Shaped[Array, "*rows features"], given: _Shared) -> list[Array]:
    model, settings = given
    if request.layout and settings.keys:
        settings = settings._replace(keys=settings.keys.in_shard(request.layout))
    row_shape, dtype = x.shape[:-1], float_dtype(x, model.prior_roots)
    model = cast_floats(model, dtype)
    shared, per_row_values = split_per_row(settings, row_shape)
    values = 2 * model.num_classes + settings.rule.num_actions(model.num_classes)
    job = _ScoringJob(
        request.outputs,
        request.observations,
        row_shape,
        values * dtype.itemsize + 2 * per_row_bytes(settings),
    )
    rows = _Rows(x.reshape(-1, x.shape[-1]), per_row_values)
    outputs = map_rows(job, request.memory_budget, _Shared(model, shared), rows)
    return [output.reshape(row_shape + output.shape[1:]) for output in outputs]
