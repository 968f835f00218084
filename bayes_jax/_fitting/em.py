"""Expectation-maximization for rows with gaps, with known Gaussian noise, or both.

With noise this is extreme deconvolution (Bovy, Hogg and Roweis, 2011), and a gap is its limit of
infinite noise. Each step replaces a row by the mean of its true value, given what was seen, and adds
that value's covariance to the scatter. The result stays positive definite, which subtracting the mean
noise from the scatter would not.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import (
    AnyArray,
    ArrayInput,
    as_float,
    as_operand,
    cast_floats,
    default_float,
    float_dtype,
    is_concrete,
    nan_unless,
    safe_divide,
)
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.layout import Layout
from bayes_jax._core.pytree import pytree
from bayes_jax._core.rowwise import check_row_axes
from bayes_jax._covariance.types import CovarianceType
from bayes_jax._fitting.estimates import estimate
from bayes_jax._fitting.moments import Moments
from bayes_jax._fitting.training_set import TrainingSet
from bayes_jax._inputs.schema import describe_column
from bayes_jax._kernels import Members, Statistics
from bayes_jax._noise.additive import AdditiveNoise


@pytree
class FitInfo:
    """What `fit_gaussian` adds with `return_info`."""

    converged: Bool[Array, ""]
    steps: Int32[Array, ""]


class Schedule(NamedTuple):
    shrinkage: ArrayInput | str
    max_steps: int
    tolerance: ArrayInput


def expected_moments(
    data: TrainingSet,
    covariance_type: CovarianceType,
    missing: bool,
    noise: AdditiveNoise | None,
    schedule: Schedule,
) -> tuple[Moments, FitInfo]:
    """The moments that the true rows would have had, at the last step of EM."""
    data, dtype = data.gathered(), float_dtype(data.x)
    # Outside any trace, and on hardware that has it, work in float64 as the direct fit does.
    eager = is_concrete(data[:3], noise, schedule, jnp.zeros(())) and kernels.has_float64()
    with jax.enable_x64(eager or default_float() == np.float64):
        x = jnp.asarray(as_operand(data.x, "x"), jnp.float64 if eager else dtype)
        rows, valid = _checked_rows(data, x, missing, noise)
        automatic = isinstance(schedule.shrinkage, str)
        shrinkage = None if automatic else as_operand(schedule.shrinkage, "shrinkage")
        (counts, means, scatter), info = _iterate(
            rows, shrinkage, schedule.tolerance, len(data.labels), covariance_type, schedule.max_steps
        )
        moments = Moments(
            counts, nan_unless(valid, means), scatter, covariance_type.name, dtype, data.feature_names
        )
        return (jax.tree.map(np.asarray, moments) if eager else moments), info


def _checked_rows(
    data: TrainingSet, x: Float[Array, "rows features"], missing: bool, noise: AdditiveNoise | None
) -> tuple[Members, Bool[AnyArray, ""]]:
    weights = jnp.ones(len(x), x.dtype) if data.weights is None else jnp.asarray(data.weights, x.dtype)
    visible = (weights != 0)[:, None] & (~jnp.isnan(x) if missing else jnp.ones(x.shape, bool))
    valid = require(
        jnp.isfinite(x) | ~visible,
        lambda row, column: (
            f"x is {host_value(x)[row, column]} in row {row}, {describe_column(column, data.feature_names)}. "
            "Only NaN counts as missing, and only with missing=True."
        ),
    )
    by_class = functools.partial(jax.ops.segment_sum, segment_ids=data.classes, num_segments=len(data.labels))
    valid &= require(
        (by_class(weights[:, None] * as_float(visible, x)) > 0) | (by_class(weights) == 0)[:, None],
        lambda c, column: (
            f"Class {data.labels[c]!r} has no value in {describe_column(column, data.feature_names)}, "
            "so its mean there is unknown. Drop that column."
        ),
    )
    covariances = None
    if noise is not None:
        covariances, rank = noise.covariances()
        check_row_axes(covariances.shape, rank, data.row_shape, "noise")
        noise, good = cast_floats(noise, x.dtype).cleaned(visible.reshape(*data.row_shape, x.shape[1]))
        valid &= require(
            good.all(axis=-1).ravel(),
            lambda row: f"The noise of row {row} is not finite, or is no covariance.",
        )
        covariances, rank = noise.covariances()
        covariances = covariances.reshape(len(x), *covariances.shape[-rank:])
    return Members(jnp.where(visible, x, 0), jnp.asarray(data.classes), weights, visible, covariances), valid


_Parameters: TypeAlias = tuple[Array, Array]
"""The means and the covariances."""


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _iterate(
    rows: Members,
    shrinkage: Array | None,
    tolerance: Any,
    count: int,
    covariance_type: CovarianceType,
    max_steps: int,
) -> tuple[Statistics, FitInfo]:
    assert rows.visible is not None
    layout, dtype = covariance_type.layout, rows.x.dtype
    # Deviations from a value in each column keep digits, and are exactly 0 in a constant one.
    largest = rows.x.max(axis=0, where=rows.visible, initial=-jnp.inf)
    origin = lax.stop_gradient(jnp.where(rows.visible.any(axis=0), largest, 0))[None]
    rows = dataclasses.replace(rows, x=jnp.where(rows.visible, rows.x - origin, 0))
    tolerance = jnp.maximum(jnp.asarray(tolerance, dtype), 32 * float(jnp.finfo(dtype).eps))
    amount = "auto" if shrinkage is None else shrinkage.astype(dtype)

    def maximize(statistics: Statistics) -> _Parameters:
        # A correction made at every step would compound, so ddof and the full shrinkage wait for the end.
        moments = Moments(
            statistics.counts, statistics.means, statistics.scatter, covariance_type.name, dtype
        )
        means, covariances, _ = estimate(moments, amount, 0, within_em=True)
        used = jnp.any(layout.diagonals(covariances), axis=0)
        return jnp.asarray(means), layout.isolate(covariance_type.constrain(covariances, used), used, 0.0)

    def step(state: tuple[Statistics, Array, Array]) -> tuple[Statistics, Array, Array]:
        statistics, _, steps = state
        before = maximize(statistics)
        updated = kernels.moments(rows, count, layout, before)
        change = _largest_change(*lax.stop_gradient((before, maximize(updated))), layout)
        # A covariance that turns singular ends the search, and its moments then give the error.
        kept = jax.tree.map(lambda old, new: jnp.where(jnp.isnan(change), old, new), statistics, updated)
        return kept, change, steps + 1

    def maybe_step(state: tuple[Statistics, Array, Array], _: None) -> tuple[Any, None]:
        return lax.cond(state[1] > tolerance, step, lambda state: state, state), None

    # This is a scan, because reverse differentiation cannot go through a loop of unknown length.
    start = (_first_guess(rows, count, layout), jnp.array(jnp.inf, dtype), jnp.int32(0))
    (last, change, steps), _ = lax.scan(
        jax.checkpoint(maybe_step, prevent_cse=False), start, length=max_steps
    )
    return last._replace(means=last.means + origin), FitInfo(change <= tolerance, steps)


def _first_guess(rows: Members, count: int, layout: Layout) -> Statistics:
    """The mean and variance of the values seen in each column, with no correlations."""
    by_class = functools.partial(jax.ops.segment_sum, segment_ids=rows.classes, num_segments=count)
    weights = rows.weights[:, None] * jnp.asarray(rows.visible, rows.x.dtype)
    counts = by_class(rows.weights)
    seen, means, deviations = kernels.center_by_class(rows.x, rows.classes, weights, count)
    squares = safe_divide(by_class(weights * deviations**2), seen) * counts[:, None]
    return Statistics(counts, means, layout.from_diagonals(layout.pool(squares)))


def _largest_change(before: _Parameters, after: _Parameters, layout: Layout) -> Float[Array, ""]:
    """The most that any mean or covariance moved, in standard deviations. It is NaN if the step failed."""
    variances = layout.diagonals(after[1])
    scales = jnp.where(variances == 0, 0, lax.rsqrt(variances))
    of_means = (after[0] - before[0]) * scales
    of_covariances = (after[1] - before[1]) * layout.outer(scales)
    changes = jnp.concatenate([of_means.ravel(), of_covariances.ravel()])
    return nan_unless(jnp.isfinite(changes).all(), abs(changes).max())
