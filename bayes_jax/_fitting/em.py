"""Expectation-maximization for rows with gaps, with known Gaussian noise, or both.

With noise this is extreme deconvolution (Bovy, Hogg and Roweis, 2011), and a gap is its limit of
infinite noise. Each step replaces a row by the mean of its true value, given what was seen, and adds
that value's covariance to the scatter. The result stays positive definite, which subtracting the mean
noise from the scatter would not.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int32

from bayes_jax._core.arrays import (
    AnyArray,
    ArrayInput,
    as_operand,
    default_float,
    float_dtype,
    is_concrete,
    nan_unless,
    safe_divide,
)
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.products import einsum
from bayes_jax._core.pytree import pytree
from bayes_jax._core.rowwise import check_row_axes
from bayes_jax._fitting.estimates import estimate
from bayes_jax._fitting.moments import Moments, accumulate, center_by_class, summarize_tile
from bayes_jax._fitting.training_set import TrainingSet
from bayes_jax._inputs.schema import describe_column
from bayes_jax._kernels.xla.plans import CPU, PLAIN, Plan
from bayes_jax._kernels.xla.row_cholesky import row_cholesky
from bayes_jax._models.covariance import Structure
from bayes_jax._models.noise import AdditiveNoise
from bayes_jax._models.whitening import DenseWhitening


@pytree
class FitInfo:
    """What `fit_gaussian` adds with `return_info`."""

    converged: Bool[Array, ""]
    steps: Int32[Array, ""]


class Schedule(NamedTuple):
    shrinkage: ArrayInput | str
    max_steps: int
    tolerance: ArrayInput


class _Rows(NamedTuple):
    x: Float[Array, "rows features"]
    classes: Int[Array, " rows"]
    weights: Float[Array, " rows"]
    visible: Bool[Array, "rows features"]
    spread: Float[Array, "rows ..."] | None


def expected_moments(
    data: TrainingSet, structure: Structure, missing: bool, noise: AdditiveNoise | None, schedule: Schedule
) -> tuple[Moments, FitInfo]:
    """The moments that the true rows would have had, at the last step of EM."""
    data, dtype = data.gathered(), float_dtype(data.x)
    # Outside any trace, and on hardware that has it, work in float64 as the direct fit does.
    eager = is_concrete(data[:3], noise, schedule, jnp.zeros(())) and jax.default_backend() != "tpu"
    with jax.enable_x64(eager or default_float() == np.float64):
        x = jnp.asarray(as_operand(data.x, "x"), jnp.float64 if eager else dtype)
        rows, valid = _checked_rows(data, x, missing, noise)
        automatic = isinstance(schedule.shrinkage, str)
        shrinkage = None if automatic else as_operand(schedule.shrinkage, "shrinkage")
        plan = CPU if eager and jax.default_backend() == "cpu" else PLAIN
        moments, info = _iterate(
            rows, shrinkage, schedule.tolerance, len(data.labels), structure, schedule.max_steps, plan
        )
        moments = dataclasses.replace(
            moments, means=nan_unless(valid, moments.means), dtype=dtype, feature_names=data.feature_names
        )
        return (jax.tree.map(np.asarray, moments) if eager else moments), info


def _checked_rows(
    data: TrainingSet, x: Float[Array, "rows features"], missing: bool, noise: AdditiveNoise | None
) -> tuple[_Rows, Bool[AnyArray, ""]]:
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
        (by_class(weights[:, None] * visible) > 0) | (by_class(weights) == 0)[:, None],
        lambda c, column: (
            f"Class {data.labels[c]!r} has no value in {describe_column(column, data.feature_names)}, "
            "so its mean there is unknown. Drop that column."
        ),
    )
    spread = None
    if noise is not None:
        spread, rank = noise.spread()
        check_row_axes(spread.shape, rank, data.row_shape, "noise")
        noise, good = jax.tree.map(lambda leaf: leaf.astype(x.dtype), noise).cleaned(
            visible.reshape(*data.row_shape, x.shape[1])
        )
        valid &= require(
            good.all(axis=-1).ravel(),
            lambda row: f"The noise of row {row} is not finite, or is no covariance.",
        )
        spread, rank = noise.spread()
        spread = spread.reshape(len(x), *spread.shape[-rank:])
    return _Rows(jnp.where(visible, x, 0), jnp.asarray(data.classes), weights, visible, spread), valid


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _iterate(
    rows: _Rows,
    shrinkage: Array | None,
    tolerance: Any,
    count: int,
    structure: Structure,
    max_steps: int,
    plan: Plan,
) -> tuple[Moments, FitInfo]:
    form, features = structure.form, rows.x.shape[1]
    # Deviations from a value in each column keep digits, and are exactly 0 in a constant one.
    origin = lax.stop_gradient(
        jnp.where(rows.visible.any(axis=0), rows.x.max(axis=0, where=rows.visible, initial=-jnp.inf), 0)
    )
    rows = rows._replace(x=jnp.where(rows.visible, rows.x - origin, 0))
    tolerance = jnp.maximum(tolerance, 32 * jnp.finfo(rows.x.dtype).eps)

    def parameters(moments: Moments) -> tuple[Array, Array]:
        # A correction made at every step would compound, so ddof and the full shrinkage wait for the end.
        means, covariances, _ = estimate(moments, "auto" if shrinkage is None else shrinkage, 0, lightly=True)
        used = form.diagonals(covariances).any(axis=0)
        return means, form.isolate(structure.stack(structure.unstack(covariances, used), features), used, 0.0)

    def step(state: tuple[Moments, Array, Array]) -> tuple[Moments, Array, Array]:
        moments, _, steps = state
        before = parameters(moments)
        tile = functools.partial(_expectation, *before, count=count, structure=structure, plan=plan)
        updated = accumulate(tile, rows, count, structure, 6 * features**2)
        change = _largest_change(*lax.stop_gradient((before, parameters(updated))), structure)
        # A covariance that turns singular ends the search, and its moments then give the error.
        moments = jax.tree.map(lambda old, new: jnp.where(jnp.isnan(change), old, new), moments, updated)
        return moments, change, steps + 1

    def maybe_step(state: tuple[Moments, Array, Array], _: None) -> tuple[tuple[Moments, Array, Array], None]:
        return lax.cond(state[1] > tolerance, step, lambda state: state, state), None

    # A scan, because reverse differentiation cannot go through a loop of unknown length.
    start = (_first_guess(rows, count, structure), jnp.array(jnp.inf, rows.x.dtype), jnp.int32(0))
    (moments, change, steps), _ = lax.scan(
        jax.checkpoint(maybe_step, prevent_cse=False), start, length=max_steps
    )
    return dataclasses.replace(moments, means=moments.means + origin), FitInfo(change <= tolerance, steps)


def _first_guess(rows: _Rows, count: int, structure: Structure) -> Moments:
    """The mean and variance of the values seen in each column, with no correlations."""
    by_class = functools.partial(jax.ops.segment_sum, segment_ids=rows.classes, num_segments=count)
    weights = rows.weights[:, None] * rows.visible
    counts = by_class(rows.weights)
    seen, means, deviations = center_by_class(rows.x, rows.classes, weights, count)
    scatter = safe_divide(by_class(weights * deviations**2), seen) * counts[:, None]
    scatter = structure.form.from_diagonals(scatter.sum(axis=0, keepdims=True) if structure.tied else scatter)
    return Moments(counts, means, scatter, structure.name, rows.x.dtype)


def _expectation(
    means: Float[Array, "classes features"],
    covariances: Float[Array, "stack ..."],
    rows: _Rows,
    *,
    count: int,
    structure: Structure,
    plan: Plan,
) -> Moments:
    form, matrix_of = structure.form, jnp.zeros_like(rows.classes) if structure.tied else rows.classes
    centers, own = means[rows.classes], covariances[matrix_of]
    visible = rows.visible & (form.diagonals(own) > 0)
    residuals = jnp.where(visible, rows.x - centers, 0)
    if form is DenseWhitening or (rows.spread is not None and rows.spread.ndim == 3):
        shifts, doubts = _condition(form.dense(own), rows.spread, residuals, visible, plan)
        doubts = doubts if form is DenseWhitening else DenseWhitening.diagonals(doubts)
    else:
        gains = jnp.where(visible, safe_divide(own, own if rows.spread is None else own + rows.spread), 0)
        shifts, doubts = gains * residuals, (1 - gains) * own
    filled = centers + shifts
    if rows.spread is None:
        # What was seen exactly stays exactly as it was.
        filled, doubts = jnp.where(rows.visible, rows.x, filled), doubts * form.outer(~rows.visible)
    moments = summarize_tile(filled, rows.classes, rows.weights, count=count, structure=structure)
    weighted = doubts * rows.weights.reshape((-1,) + (1,) * (doubts.ndim - 1))
    return dataclasses.replace(
        moments, scatter=moments.scatter + jax.ops.segment_sum(weighted, matrix_of, len(covariances))
    )


def _condition(
    own: Float[Array, "rows d d"],
    spread: Float[Array, "rows ..."] | None,
    residuals: Float[Array, "rows d"],
    visible: Bool[Array, "rows d"],
    plan: Plan,
) -> tuple[Float[Array, "rows d"], Float[Array, "rows d d"]]:
    """The mean and covariance of each true residual, given the visible ones."""
    observed = own
    if spread is not None:
        observed = own + (spread if spread.ndim == 3 else DenseWhitening.from_diagonals(spread))
    observed = jnp.where(DenseWhitening.outer(visible), observed, jnp.eye(own.shape[-1], dtype=own.dtype))
    factor = row_cholesky(plan.fence_in_order(jnp.moveaxis(observed, 0, -1)[:, :, None]), plan)
    columns = jnp.concatenate([own * visible[..., None], residuals[..., None]], axis=-1)
    solved = factor.forward(plan.fence_in_order(jnp.moveaxis(columns, 0, -1)))
    if plan.unrolls_classes(len(solved)):
        products = jnp.moveaxis(plan.fence(plan.sum(solved[:, :-1, None] * solved[:, None])), -1, 0)
    else:
        products = einsum("kir,kjr->rij", solved[:, :-1], solved)
    return products[..., -1], own - products[..., :-1]


def _largest_change(
    before: tuple[Array, Array], after: tuple[Array, Array], structure: Structure
) -> Float[Array, ""]:
    """Of any mean or covariance, in standard deviations. NaN if the step failed."""
    variances = structure.form.diagonals(after[1])
    scales = jnp.where(variances == 0, 0, lax.rsqrt(variances))
    changes = jnp.concatenate(
        [
            ((after[0] - before[0]) * scales).ravel(),
            ((after[1] - before[1]) * structure.form.outer(scales)).ravel(),
        ]
    )
    return nan_unless(jnp.isfinite(changes).all(), abs(changes).max())
