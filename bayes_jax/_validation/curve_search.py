"""Finds a calibration's curve and biases, by Gauss-Newton steps on the log loss."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_jax._core.arrays import AnyArray, as_float, is_concrete, namespace, nan_unless, safe_divide
from bayes_jax._core.loops import repeat
from bayes_jax._core.products import matmul

CURVE_CENTERS = np.log([1.0, 10.0, 30.0])
CURVE_WIDTHS = np.array([0.25, 1.5, 1.5])
"""The widths of the prior on the logarithms of the slope, the scale, and a ruled-out class's gap."""
BIAS_WIDTH = 0.5
MAX_UNIT_PRICE = 10.0
"""No scale of the scores is less likely than this many nats, however extreme."""
MAX_STEPS, MAX_SOLVER_STEPS = 100, 30
TOLERANCE = 1e-6
"""The search ends when a whole step promises to lower the mean log loss by less."""
SAMPLE_SCORES, LEAST_CLASS_ROWS = 2**19, 64
"""A longer table is sampled down to about so many scores, with so many rows in a class at least."""
MAX_HOST_SCORES = 2**21
"""NumPy is done with so many scores before a compiler would be."""

Scores = Float[AnyArray, "classes rows"]


class _Search(NamedTuple):
    point: Float[AnyArray, " 3+classes"]
    """The logarithms of the curve, and then the biases."""
    promise: Float[AnyArray, ""]
    steps: Int[AnyArray, ""]


def best_curve(
    logs: Float[AnyArray, "rows classes"], weights: Float[AnyArray, " rows"], classes: Any, dtype: np.dtype
) -> tuple[Float[AnyArray, " 3"], Float[AnyArray, " classes"], Bool[AnyArray, ""]]:
    """The curve, the biases, and whether the search converged. The best score of a row is 0."""
    if namespace(logs, weights, classes) is np and is_concrete(jax.numpy.zeros(())):
        logs, weights, classes = _telling_rows(logs, weights, classes)
        if logs.size <= MAX_HOST_SCORES:
            with np.errstate(all="ignore"):
                return _search(logs, weights, classes)
    return _compiled_search(logs.astype(dtype), weights.astype(dtype), classes)


def _telling_rows(logs: Any, weights: Any, classes: Any) -> tuple[Any, Any, Any]:
    """A sample that favors rare classes and rows that were scored badly, with weights that undo that."""
    count = logs.shape[1]
    size = max(SAMPLE_SCORES / count, LEAST_CLASS_ROWS * count)
    if len(logs) <= 2 * size:
        return logs, weights, classes
    gaps = -logs[np.arange(len(logs)), classes]
    totals = np.bincount(classes, weights, count)
    by_class = safe_divide(weights, totals[classes]) / np.count_nonzero(totals)
    # A row's pull on the curve grows with its gap, as slowly as the curve does.
    pulls = weights * np.log1p(np.minimum(gaps, 1e30))
    chances = np.minimum(size * (by_class + safe_divide(pulls, pulls.sum())) / 2, 1)
    chances[(gaps == np.inf) & (weights > 0)] = 1
    rows = np.flatnonzero(np.random.default_rng(0).random(len(logs)) < chances)
    amounts = weights[rows] / chances[rows]
    amounts *= safe_divide(totals, np.bincount(classes[rows], amounts, count))[classes[rows]]
    return logs[rows], amounts, classes[rows]


def _search(
    logs: Float[AnyArray, "rows classes"],
    weights: Float[AnyArray, " rows"],
    classes: Int[AnyArray, " rows"],
) -> tuple[Float[AnyArray, " 3"], Float[AnyArray, " classes"], Bool[AnyArray, ""]]:
    xp = namespace(logs)
    count, dtype, total = logs.shape[1], logs.dtype, weights.sum()
    # With the classes first, each sum over them runs along the rows.
    gaps = -logs.T.copy()
    shares = (weights / total)[None]
    is_true = (xp.arange(count, dtype=classes.dtype)[:, None] == classes[None]) & (shares > 0)
    is_infinite = gaps == np.inf
    # If a class that was ruled out turned out true, such classes get a finite gap.
    is_softened = (is_true & is_infinite).any()
    # The rows say nothing of a class that they lack, so the others are compared among themselves.
    is_kept = (is_true.any(axis=1, keepdims=True) & (is_softened | ~is_infinite)) | (shares == 0)
    centers = xp.asarray(np.append(CURVE_CENTERS, np.zeros(count)), dtype)
    widths = np.append(CURVE_WIDTHS, np.full(count, BIAS_WIDTH)).astype(dtype)

    def penalties(point: Any) -> Float[AnyArray, " 3+classes"]:
        """Penalties that grow only linearly beyond a width, so that clear evidence soon outweighs them."""
        return xp.sqrt(1 + ((point - centers) / widths) ** 2)

    def scored(point: Any, unit: Any) -> tuple[Float[AnyArray, ""], Scores, Scores, Scores]:
        """The log loss, the posteriors, the bent gaps, and their slopes in the gaps' logarithms."""
        slope, scale, for_infinity = xp.exp(point[:3])
        ratios = xp.where(is_infinite, for_infinity / scale, gaps / (unit * scale))
        bent = slope * scale * xp.log1p(ratios)
        logits = xp.where(is_kept, point[3:, None] - bent, -np.inf)
        logits -= logits.max(axis=0, keepdims=True)
        odds = xp.exp(logits)
        sums = odds.sum(axis=0, keepdims=True)
        loss = (shares * (xp.log(sums) - xp.where(is_true, logits, 0).sum(axis=0, keepdims=True))).sum()
        return loss, odds / sums, bent, slope * scale * ratios / (1 + ratios)

    # Scores on another scale get a unit of their own, if the rows pay the prior's price for that.
    typical = _typical_gap(gaps, shares)
    price = xp.minimum(abs(xp.log(typical)) / widths[0], MAX_UNIT_PRICE) / total
    unit = xp.where(scored(centers, typical)[0] + price < scored(centers, 1)[0], typical, 1)

    def objective(point: Any) -> Float[AnyArray, ""]:
        return scored(point, unit)[0] + (penalties(point) - 1).sum() / total

    def step(search: _Search) -> _Search:
        point = search.point
        precisions = 1 / (widths**2 * penalties(point) * total)
        loss, posterior, bent, slopes = scored(point, unit)
        # These are the logits' derivatives in the curve, each less its mean under the posterior.
        changes = [-bent, slopes - bent, xp.where(is_infinite, -slopes, 0)]
        changes = [change - (posterior * change).sum(axis=0, keepdims=True) for change in changes]
        expected, observed = posterior * shares, as_float(is_true, shares) * shares
        of_curve = xp.stack([-(observed * change).sum() for change in changes])
        gradient = xp.append(of_curve, (expected - observed).sum(axis=1)) + precisions * (point - centers)
        corner = xp.stack([xp.stack([(expected * a * b).sum() for a in changes]) for b in changes])
        side = xp.stack([(expected * change).sum(axis=1) for change in changes])
        masses = expected.sum(axis=1)

        def curvature(direction: Any) -> Float[AnyArray, " 3+classes"]:
            """The biases' block is never formed, so that nothing is quadratic in the classes."""
            curve, biases = direction[:3], direction[3:]
            of_biases = matmul(curve, side) + masses * biases - matmul(expected, matmul(biases, posterior))
            return xp.append(matmul(corner, curve) + matmul(side, biases), of_biases) + precisions * direction

        diagonal = xp.append(xp.diagonal(corner), (expected * (1 - posterior)).sum(axis=1)) + precisions
        move = _solve(curvature, diagonal, -gradient)
        promise = -(move * gradient).sum() / 2
        move /= xp.maximum(xp.abs(move[:3]).max(), 1)
        before = loss + (penalties(point) - 1).sum() / total
        # The step is halved until it gains, or until rounding hides what it could gain.
        length, _ = repeat(
            lambda trial: (trial[0] / 2, objective(point + trial[0] / 2 * move)),
            lambda trial: (
                (trial[0] / (1 + (trial[0] > 1).astype(dtype)) * promise > TOLERANCE) & ~(trial[1] < before)
            ),
            (2 + 0 * promise, before),
        )
        length = xp.minimum(length, 1)
        return _Search(
            point + length * move,
            promise * xp.where(length * promise > TOLERANCE, 1, length),
            search.steps + 1,
        )

    point, promise, _ = repeat(
        step,
        lambda search: (search.promise > TOLERANCE) & (search.steps < MAX_STEPS),
        _Search(centers + 0 * total, np.inf + 0 * unit, xp.zeros((), np.int32)),
    )
    for_infinity = xp.where(is_softened, unit, np.inf)
    curve = xp.exp(point[:3]) * xp.stack([1 / unit, unit, for_infinity])
    return nan_unless(total > 0, curve), point[3:], promise <= TOLERANCE


_compiled_search = jax.jit(_search)


def _typical_gap(gaps: Scores, shares: Float[AnyArray, "1 rows"]) -> Float[AnyArray, ""]:
    """The geometric mean of the runner-up's gap."""
    xp = namespace(gaps)
    nearest = xp.where(gaps > 0, gaps, np.inf).min(axis=0, keepdims=True)
    shares = xp.where(nearest < np.inf, shares, 0)
    return xp.exp(safe_divide((shares * xp.log(xp.where(shares > 0, nearest, 1))).sum(), shares.sum()))


def _solve(
    multiply: Any, diagonal: Float[AnyArray, " n"], right: Float[AnyArray, " n"]
) -> Float[AnyArray, " n"]:
    """Conjugate gradients, preconditioned by the matrix's diagonal. Any iterate is a way downhill."""

    def step(state: Any) -> Any:
        solution, residual, direction, size, steps = state
        image = multiply(direction)
        length = safe_divide(size, (direction * image).sum())
        residual = residual - length * image
        after = (residual * residual / diagonal).sum()
        return (
            solution + length * direction,
            residual,
            residual / diagonal + after / size * direction,
            after,
            steps + 1,
        )

    first = (right * right / diagonal).sum()
    start = 0 * right, right, right / diagonal, first, namespace(right).zeros((), np.int32)
    return repeat(step, lambda state: (state[3] > 1e-6 * first) & (state[4] < MAX_SOLVER_STEPS), start)[0]
