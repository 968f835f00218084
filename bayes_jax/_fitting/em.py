"""Expectation-maximization for rows with gaps, with known Gaussian noise, or both.

With noise this is extreme deconvolution (Bovy, Hogg and Roweis, 2011), and a gap is its limit of
infinite noise. Each step replaces a row by the mean of its true value, given what was seen, and adds
that value's covariance to the scatter. The result stays positive definite, which subtracting the mean
noise from the scatter would not.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from bayes_jax._core.arrays import (
    AnyArray,
    as_float,
    is_concrete,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import host_value
from bayes_jax._core.layout import Layout
from bayes_jax._core.linalg import diagonal
from bayes_jax._core.points import Points
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.types import CovarianceType, covariance_type_of
from bayes_jax._fitting.column_moments import BY_CELL, ColumnMoments, by_cell, from_cells
from bayes_jax._fitting.estimates import estimate
from bayes_jax._fitting.expectations import expect, forms_of
from bayes_jax._fitting.moments import Moments
from bayes_jax._fitting.observed_rows import Batch, ObservedRows, Pieces, summer
from bayes_jax._fitting.shrinkage import checked_pooling
from bayes_jax._inputs.arrays import ArrayInput, as_array, as_operand
from bayes_jax._inputs.names import Names, describe_column
from bayes_jax._kernels import Statistics
from bayes_jax._scoring.sharding import RowLayout, row_layout

SMALL_SHARE = 0.05
"""If EM has not converged, and less than this share of the variance is a class's own, noise is the cause."""
STALLED_SHARE = 1e-3
"""Below this share the steps are so short that they pass for convergence."""


@pytree
class FitInfo:
    """What `fit_gaussian` adds with `return_info`."""

    converged: Bool[Array, ""]
    steps: Int32[Array, ""]
    cause: str | None = static(default=None)
    """Why EM did not converge, if more steps are not the remedy."""


class Schedule(NamedTuple):
    shrinkage: ArrayInput | str
    max_steps: int
    tolerance: ArrayInput
    pooling: ArrayInput = 0.0


_Parameters: TypeAlias = tuple[Array, Array]
"""The means and the covariances."""


class _State(NamedTuple):
    statistics: Statistics
    change: Any
    steps: Any


@pytree
class _Problem:
    origin: Float[AnyArray, "1 d"]
    """Deviations from a mean in each column keep digits, and are exactly 0 in a constant one."""
    earlier: Statistics
    """Of rows that are no longer at hand. Their means, like all others here, are measured from `origin`."""
    shrinkage: Any
    """None stands for "auto"."""
    tolerance: Any
    pooling: Any
    """None stands for 0."""
    covariance_type: CovarianceType = static()
    has_unlabeled: bool = static()


def expected_moments(
    pieces: Pieces,
    columns: ColumnMoments,
    unlabeled: ColumnMoments | None,
    earlier: Moments,
    labels: Names,
    schedule: Schedule,
) -> tuple[Moments, FitInfo]:
    """The moments that the true rows would have had at the last step of EM, with the `earlier` ones.

    `columns` describes all that have labels. Each step merges the expected statistics of all pieces and
    shards.
    """
    kind, xp = covariance_type_of(earlier.covariance_type), namespace(columns)
    layout, dtype = kind.layout, pieces.dtype
    valid = columns.check_seen(labels, earlier.feature_names) & xp.isfinite(columns.means).all()
    largest = columns.means.max(axis=0, where=columns.seen > 0, initial=-np.inf)
    origin = xp.where(largest > -np.inf, largest, 0)[None].astype(dtype)
    origin = origin if xp is np else lax.stop_gradient(origin)
    # The search starts from the mean and variance of the values seen in each column, with no correlations.
    squares = safe_divide(layout.pool(columns.squares), layout.pool(columns.seen))
    if unlabeled is not None:
        # A class may have a single label. So the variances are pooled, with the unlabeled rows as one row.
        spread = safe_divide(unlabeled.squares, unlabeled.seen)
        dof = xp.maximum(columns.seen - 1, 0).sum(axis=0, keepdims=True)
        squares = xp.broadcast_to(
            (columns.squares.sum(axis=0, keepdims=True) + spread) / (dof + 1), squares.shape
        )
    guess = (
        columns.counts,
        columns.means,
        layout.from_diagonals(squares * layout.pool(columns.counts)[:, None]),
    )

    def from_origin(counts: Any, means: Any, scatter: Any) -> Statistics:
        counts, means, scatter = (part.astype(dtype) for part in (counts, means, scatter))
        return Statistics(
            counts, namespace(counts, origin).where(counts[:, None] > 0, means - origin, 0), scatter
        )

    shrinkage = None if isinstance(schedule.shrinkage, str) else as_operand(schedule.shrinkage, "shrinkage")
    tolerance = widen(as_array(schedule.tolerance, "tolerance"))
    tolerance = namespace(tolerance).maximum(tolerance, 32 * float(np.finfo(dtype).eps)).astype(dtype)
    pooling = checked_pooling(schedule.pooling)
    given = None if is_concrete(pooling) and pooling == 0 else pooling.astype(dtype)
    problem = _Problem(
        origin, from_origin(*earlier.statistics), shrinkage, tolerance, given, kind, unlabeled is not None
    )
    state = _State(from_origin(*guess), np.array(np.inf, dtype), np.int32(0))
    if pieces.only is not None:
        state = _search_compiled(problem, state, pieces.only, row_layout(pieces.only.x), schedule.max_steps)
    else:
        while state.steps < schedule.max_steps and state.change > tolerance:
            state = _step(pieces.sum, problem, state)
    if is_concrete(state):
        state = jax.tree.map(host_value, state)
    converged = state.change <= tolerance
    cause = None
    if is_concrete(state) and pieces.has_noise and not np.isnan(state.change):
        cause = _swamped_by_noise(pieces, problem, state, bool(converged), labels, earlier.feature_names)
    counts, means, scatter = state.statistics
    moments = dataclasses.replace(
        earlier, counts=counts, means=nan_unless(valid, means + origin), scatter=scatter
    )
    return moments, FitInfo(jnp.asarray(converged & (cause is None)), jnp.asarray(state.steps), cause)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _search_compiled(
    problem: _Problem, start: _State, rows: ObservedRows, shards: RowLayout | None, max_steps: int
) -> _State:
    step = functools.partial(_step, summer(rows, shards), problem)

    def maybe_step(state: _State, _: None) -> tuple[_State, None]:
        return lax.cond(state.change > problem.tolerance, step, lambda state: state, state), None

    # This is a scan, because reverse differentiation cannot go through a loop of unknown length.
    return lax.scan(jax.checkpoint(maybe_step, prevent_cse=False), start, length=max_steps)[0]


def _step(total: Callable[..., Statistics], problem: _Problem, state: _State) -> _State:
    """`total` sums over all the rows."""
    layout, before = problem.covariance_type.layout, _maximize(problem, state.statistics)
    counts = state.statistics.counts
    given = problem.origin, before, counts / counts.sum() if problem.has_unlabeled else None
    return _advance(problem, state, before, total(_Expectation(problem.covariance_type), given, layout))


@dataclasses.dataclass(frozen=True)
class _Expectation:
    kind: CovarianceType

    def __call__(self, batch: Batch, given: tuple[Array, _Parameters, Array | None]) -> Statistics:
        origin, (means, covariances), frequencies = given
        rows, layout = batch.rows, self.kind.layout
        # Each class is a mixture of one component. One that is constant in a column stays as it is there.
        varies = layout.diagonals(covariances) > 0
        used = varies.any(axis=0)
        varies = varies if frequencies is None else jnp.broadcast_to(used[None], varies.shape)
        is_estimated = layout.outer(varies)
        covariances = jnp.where(is_estimated, covariances, layout.from_diagonals(as_float(~varies, means)))
        centers = jnp.where(used[None], means, 0)
        factors = self.kind.kind.inverse_roots(covariances)
        points = Points(centers, jnp.zeros_like(centers))
        forms = forms_of(points, covariances, factors, used, layout, jnp.ones_like(means[:, :1]))
        moved = dataclasses.replace(rows, x=jnp.asarray(rows.x, rows.dtype) - origin)
        counts, shifts, scatter = expect(moved, forms, frequencies).statistics
        return Statistics(counts, means + jnp.where(varies, shifts, 0), jnp.where(is_estimated, scatter, 0))


@jax.jit
def _maximize(problem: _Problem, statistics: Statistics) -> _Parameters:
    kind, dtype = problem.covariance_type, statistics.means.dtype
    amount = "auto" if problem.shrinkage is None else problem.shrinkage.astype(dtype)
    # A correction made at every step would compound, so ddof and the full shrinkage wait for the end.
    pooling = 0.0 if problem.pooling is None else problem.pooling
    means, covariances, *_ = estimate(
        Moments(*statistics, kind.name, dtype), amount, 0, pooling, within_em=True
    )
    used = jnp.any(kind.layout.diagonals(covariances), axis=0)
    return jnp.asarray(means), kind.layout.isolate(kind.constrain(covariances, used), used, 0.0)


@jax.jit
def _advance(problem: _Problem, state: _State, before: _Parameters, expected: Statistics) -> _State:
    layout = problem.covariance_type.layout
    updated = problem.earlier.merge(expected, layout)
    change = _largest_change(*lax.stop_gradient((before, _maximize(problem, updated))), layout)
    # A covariance that turns singular ends the search, and its moments then give the error.
    kept = jax.tree.map(lambda old, new: jnp.where(jnp.isnan(change), old, new), state.statistics, updated)
    return _State(kept, change, state.steps + 1)


def _swamped_by_noise(
    pieces: Pieces, problem: _Problem, state: _State, converged: bool, labels: Names, names: Names | None
) -> str | None:
    """Says so if the error bars leave a class next to no spread of its own, toward which EM only creeps."""
    kind = problem.covariance_type
    covariances = host_value(_maximize(problem, state.statistics)[1])
    used = np.asarray(kind.layout.diagonals(covariances).any(axis=0))
    # Given the other features, a variance is small if the class is thin along any direction that involves it.
    variances = 1 / kind.factor(covariances, used).precision_diagonals()
    by_class = np.broadcast_to(variances, (len(labels), len(used)))
    found = from_cells(pieces.sum(_own_shares, by_class, BY_CELL), len(labels))
    weights = kind.layout.pool(found.seen)
    shares = safe_divide(kind.layout.pool(found.seen * found.means), weights)
    shares = shares if kind.layout.dense else kind.constrain(shares, used)
    is_swamped = (shares < (STALLED_SHARE if converged else SMALL_SHARE)) & used[None] & (weights > 0)
    for c, column in np.argwhere(is_swamped)[:1].tolist():
        return swamped_message(column, names, "" if kind.tied else f" in class {labels[c]!r}")
    return None


def swamped_message(column: int, names: Names | None, in_class: str) -> str:
    return (
        f"The error bars are too large: they explain all the spread of {describe_column(column, names)}"
        f"{in_class}, or of a combination with other columns. "
        "Check that they are standard deviations, in the unit of the values."
    )


def _own_shares(batch: Batch, variances: Float[Array, "classes d"]) -> Statistics:
    """How much of each value's variance is its class's own, and not noise."""
    members = batch.members
    assert members.noise is not None
    own = variances[members.classes]
    noise = members.noise if members.noise.ndim == 2 else diagonal(members.noise)
    return by_cell(members, safe_divide(own, own + noise), len(variances))


def _largest_change(before: _Parameters, after: _Parameters, layout: Layout) -> Float[Array, ""]:
    """The most that any mean or covariance moved, in standard deviations. It is NaN if the step failed."""
    variances = layout.diagonals(after[1])
    scales = jnp.where(variances == 0, 0, lax.rsqrt(variances))
    of_means = (after[0] - before[0]) * scales
    of_covariances = (after[1] - before[1]) * layout.outer(scales)
    changes = jnp.concatenate([of_means.ravel(), of_covariances.ravel()])
    return nan_unless(jnp.isfinite(changes).all(), abs(changes).max())
