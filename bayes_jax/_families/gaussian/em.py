"""Expectation-maximization for rows with gaps, with known Gaussian noise, or both.

With noise this is extreme deconvolution (Bovy, Hogg and Roweis, 2011), and a gap is its limit of
infinite noise. Each step replaces a row by the mean of its true value, given what was seen, and adds
that value's covariance to the scatter. The result stays positive definite, which subtracting the mean
noise from the scatter would not.
"""

import dataclasses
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
from bayes_jax._families.gaussian.column_moments import BY_CELL, ColumnMoments, by_cell, from_cells
from bayes_jax._families.gaussian.estimates import estimate
from bayes_jax._families.gaussian.expectations import expect, forms_of
from bayes_jax._families.gaussian.moments import Moments
from bayes_jax._families.gaussian.shrinkage import checked_pooling
from bayes_jax._fitting.convergence import FitInfo
from bayes_jax._fitting.driver import EM, run_em
from bayes_jax._fitting.observed_rows import Batch, Pieces
from bayes_jax._inputs.arrays import ArrayInput, as_array, as_operand
from bayes_jax._inputs.names import Names, describe_column
from bayes_jax._kernels import Statistics

SMALL_SHARE = 0.05
"""If EM has not converged, and less than this share of the variance is a class's own, noise is the cause."""
STALLED_SHARE = 1e-3
"""Below this share the steps are so short that they pass for convergence."""


class Schedule(NamedTuple):
    shrinkage: ArrayInput | str
    max_steps: int
    tolerance: ArrayInput
    pooling: ArrayInput = 0.0


_Parameters: TypeAlias = tuple[Array, Array]
"""The means and the covariances."""


class _State(NamedTuple):
    statistics: Statistics
    parameters: _Parameters
    """The parameters that maximize the likelihood of the `statistics`."""
    change: Float[AnyArray, ""]
    steps: Int32[AnyArray, ""]


@pytree
class _GaussianEM(EM):
    origin: Float[AnyArray, "1 d"]
    """Deviations from a mean in each column keep digits, and are exactly 0 in a constant one."""
    earlier: Statistics
    """The statistics of rows that are no longer at hand. All means here are measured from `origin`."""
    shrinkage: Any
    """None stands for "auto"."""
    tolerance: Any
    pooling: Any
    """None stands for 0."""
    covariance_type: CovarianceType = static()
    has_unlabeled: bool = static()
    max_steps: int = static()

    @property
    def layout(self) -> Layout:
        return self.covariance_type.layout

    def statistics(self, state: _State, batch: Batch) -> Statistics:
        means, covariances = state.parameters
        counts = state.statistics.counts
        frequencies = counts / counts.sum() if self.has_unlabeled else None
        rows, layout = batch.rows, self.layout
        # Each class is a mixture of one component. One that is constant in a column stays as it is there.
        varies = layout.diagonals(covariances) > 0
        used = varies.any(axis=0)
        varies = varies if frequencies is None else jnp.broadcast_to(used[None], varies.shape)
        is_estimated = layout.outer(varies)
        covariances = jnp.where(is_estimated, covariances, layout.from_diagonals(as_float(~varies, means)))
        centers = jnp.where(used[None], means, 0)
        factors = self.covariance_type.kind.inverse_roots(covariances)
        points = Points(centers, jnp.zeros_like(centers))
        forms = forms_of(points, covariances, factors, used, layout, jnp.ones_like(means[:, :1]))
        moved = dataclasses.replace(rows, x=jnp.asarray(rows.x, rows.dtype) - self.origin)
        counts, shifts, scatter = expect(moved, forms, frequencies).statistics
        return Statistics(counts, means + jnp.where(varies, shifts, 0), jnp.where(is_estimated, scatter, 0))

    def update(self, state: _State, total: Statistics) -> _State:
        statistics = self.earlier.merge(total, self.layout)
        proposed = statistics, _maximize(self, statistics)
        change = _largest_change(*lax.stop_gradient((state.parameters, proposed[1])), self.layout)
        # A covariance that turns singular ends the search, and its moments then give the error.
        kept = jax.tree.map(lambda old, new: jnp.where(jnp.isnan(change), old, new), state[:2], proposed)
        return _State(kept[0], kept[1], change, state.steps + 1)

    def goes_on(self, state: _State) -> Bool[AnyArray, ""]:
        return (state.change > self.tolerance) & (state.steps < self.max_steps)


@jax.jit
def _maximize(em: _GaussianEM, statistics: Statistics) -> _Parameters:
    kind = em.covariance_type
    dtype = statistics.means.dtype
    amount = "auto" if em.shrinkage is None else em.shrinkage.astype(dtype)
    # A correction made at every step would compound, so ddof and the full shrinkage wait for the end.
    pooling = 0.0 if em.pooling is None else em.pooling
    means, covariances, *_ = estimate(
        Moments(*statistics, kind.name, dtype), amount, 0, pooling, within_em=True
    )
    used = jnp.any(kind.layout.diagonals(covariances), axis=0)
    return jnp.asarray(means), kind.layout.isolate(kind.constrain(covariances, used), used, 0.0)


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
    kind = covariance_type_of(earlier.covariance_type)
    xp = namespace(columns)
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
    has_unlabeled = unlabeled is not None
    max_steps = schedule.max_steps
    em = _GaussianEM(
        origin, from_origin(*earlier.statistics), shrinkage, tolerance, given, kind, has_unlabeled, max_steps
    )
    first = from_origin(*guess)
    state = _State(first, _maximize(em, first), np.array(np.inf, dtype), np.array(0, np.int32))
    state = run_em(em, state, pieces, differentiable_steps=max_steps)
    if is_concrete(state):
        state = jax.tree.map(host_value, state)
    converged = state.change <= tolerance
    cause = None
    if is_concrete(state) and pieces.source.schema.has_noise and not np.isnan(state.change):
        cause = _swamped_by_noise(pieces, em, state, bool(converged), labels, earlier.feature_names)
    counts, means, scatter = state.statistics
    moments = dataclasses.replace(
        earlier, counts=counts, means=nan_unless(valid, means + origin), scatter=scatter
    )
    return moments, FitInfo(jnp.asarray(converged & (cause is None)), jnp.asarray(state.steps), cause)


def _swamped_by_noise(
    pieces: Pieces, em: _GaussianEM, state: _State, converged: bool, labels: Names, names: Names | None
) -> str | None:
    """Says so if the error bars leave a class next to no spread of its own, toward which EM only creeps."""
    kind = em.covariance_type
    covariances = host_value(state.parameters[1])
    used = np.asarray(kind.layout.diagonals(covariances).any(axis=0))
    # Given the other features, a variance is small if the class is thin along any direction that involves it.
    variances = 1 / kind.factor(covariances, used).precision_diagonals()
    by_class = np.broadcast_to(variances, (len(labels), len(used)))
    found = from_cells(pieces.sum(_signal_shares, by_class, BY_CELL), len(labels))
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


def _signal_shares(batch: Batch, variances: Float[Array, "classes d"]) -> Statistics:
    """How much of each value's variance is its class's own, and not noise."""
    members = batch.members
    assert members.noise is not None
    of_class = variances[members.classes]
    noise = members.noise if members.noise.ndim == 2 else diagonal(members.noise)
    return by_cell(members, safe_divide(of_class, of_class + noise), len(variances))


def _largest_change(before: _Parameters, after: _Parameters, layout: Layout) -> Float[Array, ""]:
    """The most that any mean or covariance moved, in standard deviations. It is NaN if the step failed."""
    variances = layout.diagonals(after[1])
    scales = jnp.where(variances == 0, 0, lax.rsqrt(variances))
    of_means = (after[0] - before[0]) * scales
    of_covariances = (after[1] - before[1]) * layout.outer(scales)
    changes = jnp.concatenate([of_means.ravel(), of_covariances.ravel()])
    return nan_unless(jnp.isfinite(changes).all(), abs(changes).max())
