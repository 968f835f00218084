"""EM for all classes' mixtures at once. It climbs the log-likelihood less the penalties of `prior.py`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from bayes_jax._core.arrays import AnyArray, as_float, safe_divide, safe_log
from bayes_jax._core.layout import Layout
from bayes_jax._core.points import Points
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.types import CovarianceType
from bayes_jax._families.gaussian.expectations import expect, forms_of
from bayes_jax._families.mixture.prior import Prior
from bayes_jax._fitting.driver import EM
from bayes_jax._fitting.observed_rows import Batch, Pieces
from bayes_jax._kernels import Expectations, Statistics

HELD_OUT_SHARE = 0.2
ALL_ROWS, TRAINING_ROWS, HELD_OUT_ROWS = np.array([[True, True], [True, False], [False, True]])
GOLDEN_STEP = np.uint32(2654435769)
"""Multiples of 2³² over the golden ratio pick evenly spread rows, even if classes repeat in a cycle."""
EMPTIED_SHARE, COLLAPSED_SHARE = 1e-3, 0.05
"""A class collapses if one step leaves the first share of their rows to components that held the second."""
MIN_DEVIATION_ULPS = 6
"""Under the default prior, a component is no narrower than this many roundings of its mean."""
MAX_INFLATION_ULPS = 32
"""Under the default prior, a covariance stays this many roundings away from singular."""


class Parameters(NamedTuple):
    proportions: Float[Array, "classes components"]
    frequencies: Float[Array, " classes"]
    """The classes' shares of the rows, which weigh the unlabeled ones."""
    means: Points
    covariances: Float[Array, "stack ..."]
    factors: Float[Array, "stack ..."]


@pytree
class Task:
    used: Bool[Array, " d"]
    class_weights: Float[Array, " classes"]
    """The weights of the labeled rows."""
    tolerance: Float[Array, " classes"]
    is_wanted: Bool[AnyArray, " classes"]
    """The other classes are left as they start."""
    reads: Bool[AnyArray, " 2"]
    """Whether it reads the rows that are not held out, and those that are."""
    min_steps: Int32[AnyArray, ""]
    """A start that was made from a sample takes a step at least, so that every row counts."""
    covariance_type: CovarianceType = static()
    is_auto: bool = static()
    has_unlabeled: bool = static()

    @property
    def is_joint(self) -> bool:
        """Whether each class's fit depends on the others'."""
        return self.has_unlabeled or self.covariance_type.tied


class State(NamedTuple):
    """Once the search has ended, the log-likelihoods and the objectives are those of the `parameters`.

    The log-likelihoods include the cost of the prior's blur.
    """

    parameters: Parameters
    log_likelihoods: Float[Array, " classes"]
    objectives: Float[Array, " classes"]
    """The objectives are NaN for a class that has turned singular."""
    changes: Float[Array, " classes"]
    is_done: Bool[Array, " classes"]
    has_collapsed: Bool[Array, " classes"]
    steps: Int32[Array, ""]
    history: Float[Array, "steps classes"]


@pytree
class MixtureEM(EM):
    task: Task
    prior: Prior

    @property
    def layout(self) -> Layout:
        return self.task.covariance_type.layout

    def statistics(self, state: State, batch: Batch) -> Expectations:
        blur = self.prior.blur if self.task.is_auto else None
        return _expect(batch, (self.task, state.parameters, ~state.is_done, blur))

    def update(self, state: State, total: Expectations) -> State:
        return _advance(self.task, self.prior, state, total)

    def goes_on(self, state: State) -> Bool[AnyArray, ""]:
        return ~state.is_done.all() & (state.steps + 1 < len(state.history))


def parameters_of(
    task: Task, proportions: Array, frequencies: Array, means: Points, covariances: Array
) -> Parameters:
    kind, used = task.covariance_type, task.used
    layout = kind.layout
    eps = float(jnp.finfo(covariances.dtype).eps)
    covariances = layout.isolate(kind.constrain(covariances, used), used, 1.0)
    if task.is_auto and not layout.tied:
        least = jnp.square(MIN_DEVIATION_ULPS * eps * means.high)
        covariances += layout.from_diagonals(jnp.maximum(least - layout.diagonals(covariances), 0))
        covariances = kind.constrain(covariances, used)
    found = kind.factor(covariances, used)
    if not (task.is_auto and layout.dense):
        return Parameters(proportions, frequencies, means, covariances, found.factors())
    # A few far rows can make a component so long that rounding hides its width.
    variances = layout.diagonals(covariances)
    is_thin = ~((found.precision_diagonals() * variances).sum(axis=1) < 1 / (MAX_INFLATION_ULPS * eps))
    extra = jnp.where(is_thin[:, None] & used[None], MAX_INFLATION_ULPS * eps * len(used) * variances, 0)
    covariances += layout.from_diagonals(extra)
    factors = lax.cond(is_thin.any(), lambda: kind.factor(covariances, used).factors(), found.factors)
    return Parameters(proportions, frequencies, means, covariances, factors)


def first_state(task: Task, start: Parameters, max_steps: int) -> State:
    zeros = jnp.zeros_like(task.class_weights)
    history = jnp.full((max_steps + 1, len(zeros)), jnp.nan, zeros.dtype)
    is_done = jnp.logical_not(task.is_wanted)
    has_collapsed = jnp.zeros_like(task.is_wanted)
    return State(
        start, zeros, zeros - jnp.inf, zeros + jnp.inf, is_done, has_collapsed, jnp.int32(-1), history
    )


def expectations(
    pieces: Pieces, task: Task, current: Parameters, is_read: Bool[AnyArray, " classes"]
) -> Expectations:
    """One E-step on the classes that are read, with no blur."""
    return pieces.sum(_expect, (task, current, is_read, None), task.covariance_type.layout)


def _expect(batch: Batch, given: tuple[Task, Parameters, Any, Any]) -> Expectations:
    rows = batch.rows
    task, current, is_class_read, blur = given
    layout = task.covariance_type.layout
    proportions = current.proportions
    forms = forms_of(current.means, current.covariances, current.factors, task.used, layout, proportions)
    if blur is not None:
        # Blurring a row takes this off its log-density, on average.
        costs = (_blurs(task, blur, current) * _precisions(task, current)).sum(axis=1) / 2
        forms = dataclasses.replace(
            forms, log_proportions=safe_log(proportions) - costs.reshape(proportions.shape)
        )
    is_held_out = jnp.asarray(rows.index) * GOLDEN_STEP >= np.uint32((1 - HELD_OUT_SHARE) * 2**32)
    is_read = jnp.append(is_class_read, is_class_read.any())[rows.classes]
    is_read &= jnp.where(is_held_out, task.reads[1], task.reads[0])
    rows = dataclasses.replace(rows, classes=jnp.where(is_read, rows.classes, -1))
    return expect(rows, forms, current.frequencies if task.has_unlabeled else None)


def _blurs(task: Task, blur: Float[AnyArray, "classes d"], current: Parameters) -> Float[Array, "forms d"]:
    return jnp.repeat(jnp.where(task.used[None], blur, 0), current.proportions.shape[1], axis=0)


def _precisions(task: Task, current: Parameters) -> Float[Array, "stack d"]:
    squares = jnp.square(current.factors)
    return squares.sum(axis=1) if task.covariance_type.layout.dense else squares


def _advance(task: Task, prior: Prior, state: State, expected: Expectations) -> State:
    """Scores the current parameters, and moves on from them in each class that is not done."""
    current = state.parameters
    layout = task.covariance_type.layout
    proposed = _maximize(task, prior, current, expected.statistics)
    log_likelihoods = jnp.where(state.is_done, state.log_likelihoods, expected.log_likelihoods)
    objectives = jnp.where(
        state.is_done, state.objectives, log_likelihoods + _log_prior(task, prior, current)
    )
    changes = _changes(task, current, proposed)
    gains = objectives - state.objectives
    if task.is_joint:
        changes, gains = jnp.full_like(changes, changes.max()), jnp.full_like(gains, gains.sum())
    # Once neither the objective nor the steps improve, only rounding is left.
    is_level = (gains <= 0) & (changes >= state.changes)
    is_failed = ~state.is_done & ~jnp.isfinite(changes + (objectives.sum() if task.is_joint else objectives))
    objectives = jnp.where(is_failed, jnp.nan, objectives)
    steps = state.steps + 1
    is_settled = (changes <= task.tolerance) & (steps >= task.min_steps)
    is_done = state.is_done | is_failed | is_level | is_settled
    kept = by_class(is_done | (steps + 1 == len(state.history)), current, proposed, tied=layout.tied)
    is_emptied = proposed.proportions < EMPTIED_SHARE * current.proportions
    lost = jnp.where(is_emptied, current.proportions, 0).sum(axis=1)
    has_collapsed = state.has_collapsed | (~state.is_done & (lost > COLLAPSED_SHARE))
    history = state.history.at[steps].set(objectives)
    return State(kept, log_likelihoods, objectives, changes, is_done, has_collapsed, steps, history)


def by_class(
    takes_first: Bool[Array, " classes"], first: Parameters, second: Parameters, *, tied: bool
) -> Parameters:
    """Takes each class from one or the other. Tied covariances follow the first class."""

    def pick(ours: Array, theirs: Array) -> Array:
        flags = takes_first[:1] if tied and len(ours) == 1 else takes_first
        return jnp.where(jnp.repeat(flags, ours.size // len(flags)).reshape(ours.shape), ours, theirs)

    return jax.tree.map(pick, first, second)


def _maximize(task: Task, prior: Prior, current: Parameters, statistics: Statistics) -> Parameters:
    layout = task.covariance_type.layout
    counts, shifts, scatter = statistics
    by_component = counts.reshape(current.proportions.shape)
    totals = by_component.sum(axis=1, keepdims=True)
    proportions = jnp.where(totals > 0, safe_divide(by_component, totals), current.proportions)
    frequencies = safe_divide(totals[:, 0], totals.sum()) if task.has_unlabeled else current.frequencies
    # The part of a shift that the mean's own digits cannot hold stays in its remainder.
    low = current.means.low + shifts * as_float(task.used, shifts)[None]
    high = lax.optimization_barrier(current.means.high + low)
    means = Points(high, low - (high - current.means.high))
    rows, extra = _pooled(task, prior)
    extra += layout.pool(counts[:, None] * _blurs(task, prior.blur, current))
    weights = layout.per_matrix(layout.pool(counts) + rows)
    covariances = jnp.where(
        weights > 0, safe_divide(scatter + layout.from_diagonals(extra), weights), current.covariances
    )
    return parameters_of(task, proportions, frequencies, means, covariances)


def _pooled(task: Task, prior: Prior) -> tuple[Float[AnyArray, " stack"], Float[AnyArray, "stack d"]]:
    """The prior's rows and scatter, for each covariance."""
    pool = task.covariance_type.layout.pool
    return pool(prior.rows.ravel()), pool(prior.scatter.reshape(prior.rows.size, -1))


def _log_prior(task: Task, prior: Prior, current: Parameters) -> Float[Array, " classes"]:
    """The log-prior, measured from its mode, so that it is free of units, and 0 at most."""
    kind = task.covariance_type
    used = task.used[None]
    layout = kind.layout
    rows, scatter = _pooled(task, prior)
    modes = layout.diagonals(
        kind.constrain(layout.from_diagonals(safe_divide(scatter, rows[:, None])), used[0])
    )
    modes = jnp.where(used & (modes > 0), modes, 1)
    terms = (
        jnp.log(jnp.square(layout.diagonals(current.factors)) * modes)
        - _precisions(task, current) * modes
        + 1
    )
    found = jnp.where(rows > 0, rows * jnp.where(used, terms, 0).sum(axis=1) / 2, 0)
    classes = len(current.proportions)
    return (
        jnp.broadcast_to(found / classes, classes) if layout.tied else found.reshape(classes, -1).sum(axis=1)
    )


def _changes(task: Task, before: Parameters, after: Parameters) -> Float[Array, " classes"]:
    """How far a class's parameters move, in standard deviations: the root mean square over its rows."""
    layout = task.covariance_type.layout
    factors = before.factors
    steps = (after.means.high - before.means.high) + (after.means.low - before.means.low)
    growth = after.covariances - before.covariances
    if layout.dense:
        steps = (factors * steps[:, None]).sum(axis=2)
        growth = matmul(matmul(factors, growth), factors.mT)
    else:
        steps = factors * steps
        growth = factors * growth * factors
    squares = jnp.square(steps).sum(axis=1) + jnp.square(growth).reshape(len(growth), -1).sum(axis=1) / 2
    shares = after.proportions
    moved = (shares - before.proportions) * (safe_log(shares) - safe_log(before.proportions))
    squares = jnp.where(shares == 0, 0, shares * squares.reshape(shares.shape) + moved)
    # A covariance that has turned singular makes its class's change NaN.
    nan_if_singular = 0 * layout.diagonals(after.factors).sum(axis=1)
    return jnp.sqrt(
        (squares + jnp.broadcast_to(nan_if_singular, shares.size).reshape(shares.shape)).sum(axis=1)
    )
