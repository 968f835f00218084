"""The one compiled path: rows → log-likelihoods → posteriors → actions, a tile at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from bayes_jax._models.base import Model, OutlierTest, Scores
from bayes_jax._models.priors import is_distribution
from bayes_jax._numerics.arrays import float_dtype, nan_unless, safe_log
from bayes_jax._numerics.distances import ClassScores, Tile
from bayes_jax._numerics.plans import Plan
from bayes_jax._numerics.pytree import per_row, pytree
from bayes_jax._numerics.rowwise import join_per_row, per_row_bytes, rows_last, split_per_row
from bayes_jax._numerics.tiling import Kernel, map_rows
from bayes_jax._rules.base import INVALID, Beliefs, Rule


class Request(NamedTuple):
    """The part of a call that is static."""

    outputs: tuple[str, ...]
    """Attributes of `_TileOutputs`."""
    memory_budget: int | None


@pytree
class RowPriors:
    priors: Float[Array, "... classes"] | None = per_row(1, default=None)


class Settings(NamedTuple):
    """The records whose fields may differ from row to row."""

    rule: Rule
    priors: RowPriors


class _Shared(NamedTuple):
    model: Model
    settings: Settings


class _Rows(NamedTuple):
    x: Array
    settings: tuple[dict[str, Any], ...]


@dataclasses.dataclass(frozen=True)
class _TileOutputs:
    """Everything that can be asked of a tile. Only what is read gets computed."""

    scores: Scores
    log_priors: Float[Array, "classes ..."]
    rule: Rule
    outlier_test: OutlierTest | None
    plan: Plan

    @functools.cached_property
    def _beliefs(self) -> Beliefs:
        outlier = None
        if self.outlier_test is not None:
            within_reach = jnp.where(self.outlier_test(self.scores), -jnp.inf, self.log_priors)
            outlier = self.plan.max(within_reach) == -jnp.inf
        return Beliefs(self.scores.relative + self.log_priors, self.plan, outlier)

    @functools.cached_property
    def _choice(self) -> tuple[Array, Array]:
        return self.rule.choose(self._beliefs)

    @functools.cached_property
    def _scored(self) -> Bool[Array, "blocks lanes"]:
        return self.plan.fence(Beliefs(self.scores.log_likelihood, self.plan).valid)

    @property
    def log_likelihood(self) -> ClassScores:
        return nan_unless(self._scored, self.scores.log_likelihood)

    @property
    def squared_mahalanobis(self) -> ClassScores:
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
        return nan_unless(joint.valid, joint.log_total)

    @property
    def action(self) -> Array:
        return self._choice[0]

    @property
    def risk(self) -> Float[Array, "blocks lanes"]:
        return nan_unless(self.action != INVALID, self._choice[1])

    @property
    def confidence(self) -> Float[Array, "blocks lanes"]:
        return nan_unless(self.action != INVALID, self.plan.max(self._beliefs.weights) / self._beliefs.total)


@dataclasses.dataclass(frozen=True)
class _ScoringJob:
    outputs: tuple[str, ...]
    row_shape: tuple[int, ...]
    other_bytes_per_row: int

    def row_bytes(self, shared: _Shared, plan: Plan) -> int:
        return shared.model.row_values(plan) * shared.model.dtype.itemsize + self.other_bytes_per_row

    def rounding(self, shared: _Shared, plan: Plan) -> Float[Array, ""] | None:
        return shared.model.rounding(plan)

    def kernel(self, shared: _Shared, plan: Plan) -> Kernel:
        model = shared.model
        level = shared.settings.rule.outlier_level
        outlier_test = None if level is None else model.outlier_test(level.astype(model.dtype))
        scorer = model.scorer(plan)
        log_priors = rows_last(safe_log(model.priors), 1)

        def score_tile(tile: _Rows, index: Array) -> list[Array]:
            parts: Any = zip(shared.settings, tile.settings, strict=True)
            own = Settings(*(join_per_row(record, values, index, self.row_shape) for record, values in parts))
            priors = own.priors.priors
            results = _TileOutputs(
                _score_finite_rows(scorer, tile.x.astype(model.dtype), plan),
                log_priors if priors is None else _log_priors(priors.astype(model.dtype), plan),
                own.rule,
                outlier_test,
                plan,
            )
            return [_rows_first(getattr(results, name), plan) for name in self.outputs]

        return score_tile


def _score_finite_rows(scorer: Callable[[Tile], Scores], x: Tile, plan: Plan) -> Scores:
    """Keeps NaN and infinity out of the arithmetic wherever they could reach a gradient."""
    if not plan.differentiable:
        return scorer(x)
    # Values near the largest float, which often stand for "no data", would overflow on the way back.
    finite = abs(x) < jnp.finfo(x.dtype).max * jnp.finfo(x.dtype).eps
    marks = jnp.where(finite.all(axis=-1), 0, jnp.nan).astype(x.dtype)
    return scorer(jnp.where(finite, x, 0)).shifted(marks)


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
    """The requested outputs, with the leading shape of `x`."""
    row_shape, dtype = x.shape[:-1], float_dtype(x, model.prior_roots)
    model = jax.tree.map(lambda leaf: leaf.astype(dtype), model)
    shared, per_row_values = zip(*(split_per_row(record, row_shape) for record in settings), strict=True)
    values = 2 * model.num_classes + settings.rule.num_actions(model.num_classes)
    job = _ScoringJob(
        request.outputs, row_shape, values * dtype.itemsize + 2 * sum(map(per_row_bytes, settings))
    )
    rows = _Rows(x.reshape(-1, x.shape[-1]), per_row_values)
    outputs = map_rows(job, request.memory_budget, _Shared(model, Settings(*shared)), rows)
    return [output.reshape(row_shape + output.shape[1:]) for output in outputs]
