"""Fits the curve that turns any classifier's scores into probabilities that hold."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import as_float, cast_floats, float_dtype, nan_unless, narrow, safe_divide
from bayes_jax._core.checks import refuse_derivatives
from bayes_jax._core.pytree import pytree
from bayes_jax._inputs.arrays import ArrayInput, as_array, as_operand
from bayes_jax._inputs.scores import check_not_probabilities
from bayes_jax._rules.remainders import without_common_part
from bayes_jax._sources.weights import as_row_counts
from bayes_jax._validation.scores import ScoredRows, scored_rows

CURVE_CENTERS = np.log([1.0, 10.0, 30.0])
CURVE_WIDTHS = np.array([0.25, 1.5, 1.5])
"""The widths of the prior on the logarithms of the slope, the scale, and a ruled-out class's gap."""
BIAS_WIDTH = 0.5
MAX_UNIT_PRICE = 10.0
"""No scale of the scores is less likely than this many nats, however extreme."""
MAX_STEPS, MAX_SOLVER_STEPS = 100, 30
TOLERANCE = 1e-6
"""The search ends when a whole step promises to lower the mean log loss by less."""


@pytree
class Calibration:
    """What `fit_calibration` returns. Call it on scores `(..., C)` for calibrated log-posteriors."""

    curve: Float[Array, " 3"]
    biases: Float[Array, " classes"]
    converged: Bool[Array, ""]

    @property
    def slope(self) -> Float[Array, "..."]:
        """The slope, which is the inverse of a temperature."""
        return self.curve[..., 0]

    @property
    def scale(self) -> Float[Array, "..."]:
        """Gaps beyond this are flattened."""
        return self.curve[..., 1]

    def __call__(self, log_posterior: ArrayInput) -> Float[Array, "... classes"]:
        scores = as_array(log_posterior, "log_posterior")
        check_not_probabilities(scores, "log_posterior")
        scores = as_operand(without_common_part(scores), "log_posterior")
        if scores.shape[-1:] != self.biases.shape:
            raise ValueError(
                f"log_posterior must have shape (..., {self.biases.shape[-1]}); got {scores.shape}."
            )
        return _apply(self, scores)


@jax.jit
def _apply(calibration: Calibration, scores: Array) -> Float[Array, "... classes"]:
    curve, biases = cast_floats(
        (calibration.curve, calibration.biases), float_dtype(scores, calibration.biases)
    )
    zeros = jnp.zeros_like(biases)
    head = kernels.Head(
        zeros, calibration=kernels.Calibration(curve, biases, zeros), outputs=("log_posterior",)
    )
    return kernels.reduce(kernels.Scores(scores.reshape(-1, len(biases))), head)["log_posterior"].reshape(
        scores.shape
    )


def fit_calibration(
    log_posterior: ArrayInput,
    y: ArrayInput,
    *,
    weights: ArrayInput | None = None,
    labels: Iterable[Any] | None = None,
) -> Calibration:
    """Learns from held-out rows how to correct any classifier's scores.

    With `g` each class's gap below its row's best score, the result is the softmax of
    `bias - slope scale ln(1 + g / scale)`, fitted by log loss. A weak prior keeps it sane on few rows.
    A score of minus infinity stays so, unless such a class turned out true in these rows. A class that
    they lack gets no bias.

    The arguments are those of `evaluate_posterior`, and weights count as in `fit_gaussian`. The rows must
    have played no part in training. It can be traced, and has no derivative.

    Returns:
        A pytree to call on new scores. It has `.slope`, `.scale`, `.biases` and `.converged`.

    >>> logits = [[0.0, 9.0], [9.0, 0.0]] * 500
    >>> calibration = bj.fit_calibration(logits, ([1, 0] * 4 + [0, 1]) * 100)
    >>> np.exp(calibration([0.0, 9.0])).round(2)
    array([0.2, 0.8], dtype=float32)
    """
    rows = scored_rows(log_posterior, y, weights, labels)
    if weights is not None:
        rows = rows._replace(weights=as_row_counts(rows.weights, rows.classes, len(rows.labels)))
    return calibration_of(rows)


def calibration_of(rows: ScoredRows) -> Calibration:
    """The weights must be numbers of rows."""
    logs, weights = narrow(rows.logits, rows.dtype), narrow(rows.weights, rows.dtype)
    message = "fit_calibration has no derivative. The calibration that it returns has."
    return _fit(*refuse_derivatives(message, (logs, weights)), jnp.asarray(rows.classes))


class _Search(NamedTuple):
    point: Float[Array, " 3+classes"]
    """The logarithms of the curve, and then the biases."""
    promise: Float[Array, ""]
    steps: Int[Array, ""]


@jax.jit
def _fit(
    logs: Float[Array, "rows classes"], weights: Float[Array, " rows"], classes: Int[Array, " rows"]
) -> Calibration:
    """Gauss-Newton steps, each solved by conjugate gradients, so that nothing is quadratic in the classes."""
    count = logs.shape[1]
    dtype = logs.dtype
    total = weights.sum()
    gaps = logs.max(axis=1, keepdims=True) - logs
    shares = (weights / total)[:, None]
    is_true = jnp.arange(count, dtype=classes.dtype)[None] == classes[:, None]
    # If a class that was ruled out turned out true, such classes get a finite gap.
    is_ruled_out = (gaps == jnp.inf) & ~(is_true & (gaps == jnp.inf) & (shares > 0)).any()
    # The rows say nothing of a class that they lack, so the others are compared among themselves.
    is_present = (is_true & (shares > 0)).any(axis=0, keepdims=True)
    is_kept = (is_present & ~is_ruled_out) | (shares == 0)
    centers = np.append(CURVE_CENTERS, np.zeros(count)).astype(dtype)
    widths = np.append(CURVE_WIDTHS, np.full(count, BIAS_WIDTH)).astype(dtype)

    def penalties(point: Array) -> Array:
        """Penalties that grow only linearly beyond a width, so that clear evidence soon outweighs them."""
        return jnp.sqrt(1 + ((point - centers) / widths) ** 2)

    def logits_at(point: Array, unit: Array) -> Float[Array, "rows classes"]:
        return point[None, 3:] - kernels.bent_gaps(gaps / unit, jnp.exp(point[:3]))

    def log_loss(point: Array, unit: Array) -> Float[Array, ""]:
        logs = jax.nn.log_softmax(jnp.where(is_kept, logits_at(point, unit), -jnp.inf))
        return -(jnp.where(is_true, logs, 0).sum(axis=1, keepdims=True) * shares).sum()

    # Scores on another scale are measured in a unit of their own, if the rows pay the prior's price for that.
    units = jnp.stack([jnp.ones((), dtype), _typical_gap(gaps, shares)])
    losses = lax.map(functools.partial(log_loss, jnp.asarray(centers)), units)
    unit = units[(losses * total + jnp.minimum(abs(jnp.log(units)) / widths[0], MAX_UNIT_PRICE)).argmin()]

    def objective(point: Array) -> Float[Array, ""]:
        return log_loss(point, unit) + (penalties(point) - 1).sum() / total

    def step(search: _Search) -> _Search:
        point = search.point
        precisions = 1 / (widths**2 * penalties(point) * total)
        logits, along = jax.linearize(functools.partial(logits_at, unit=unit), point)
        back = jax.linear_transpose(along, point)
        posterior = jax.nn.softmax(jnp.where(is_kept, logits, -jnp.inf))
        gradient = back((posterior - as_float(is_true, logits)) * shares)[0] + precisions * (point - centers)

        def curvature(direction: Array) -> Array:
            change = along(direction)
            change -= (posterior * change).sum(axis=1, keepdims=True)
            return back(posterior * change * shares)[0] + precisions * direction

        of_curve = lax.map(lambda unit: (curvature(unit) * unit).sum(), jnp.eye(3, 3 + count, dtype=dtype))
        diagonal = jnp.append(of_curve, (posterior * (1 - posterior) * shares).sum(axis=0) + precisions[3:])
        move = _solve(curvature, diagonal, -gradient)
        promise = -(move * gradient).sum() / 2
        move /= jnp.maximum(abs(move[:3]).max(), 1)
        # The step is halved until it gains, or until rounding hides what it could gain.
        before = objective(point)
        length = lax.while_loop(
            lambda length: (length * promise > TOLERANCE) & ~(objective(point + length * move) < before),
            lambda length: length / 2,
            jnp.ones((), dtype),
        )
        return _Search(
            point + length * move,
            promise * jnp.where(length * promise > TOLERANCE, 1, length),
            search.steps + 1,
        )

    start = _Search(jnp.asarray(centers) + 0 * total, jnp.array(jnp.inf, dtype), jnp.int32(0))
    point, promise, _ = lax.while_loop(
        lambda state: (state.promise > TOLERANCE) & (state.steps < MAX_STEPS), step, start
    )
    curve = jnp.exp(point[:3]) * jnp.stack([1 / unit, unit, unit])
    curve = curve.at[2].set(jnp.where((~is_ruled_out & (gaps == jnp.inf)).any(), curve[2], jnp.inf))
    return Calibration(nan_unless(total > 0, curve), point[3:], promise <= TOLERANCE)


def _typical_gap(gaps: Float[Array, "rows classes"], shares: Float[Array, "rows 1"]) -> Float[Array, ""]:
    """The geometric mean of the runner-up's gap."""
    nearest = gaps.min(axis=1, keepdims=True, where=gaps > 0, initial=jnp.inf)
    shares = jnp.where(nearest < jnp.inf, shares, 0)
    return jnp.exp(safe_divide((shares * jnp.log(jnp.where(shares > 0, nearest, 1))).sum(), shares.sum()))


def _solve(multiply: Any, diagonal: Float[Array, " n"], right: Float[Array, " n"]) -> Float[Array, " n"]:
    """Conjugate gradients, preconditioned by the matrix's diagonal. Any iterate is a way downhill."""
    return jax.scipy.sparse.linalg.cg(
        multiply, right, tol=1e-3, maxiter=MAX_SOLVER_STEPS, M=lambda v: v / diagonal
    )[0]
