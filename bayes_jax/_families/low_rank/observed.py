"""Factor analysis of rows with gaps or error bars, by EM over the factors and the true values.

A gap is an infinite error bar. Each update also refits the mean and covariance of the factors, and folds
them into the means and loadings. That is parameter expansion (Liu, Rubin and Wu, 1998), without which EM
crawls when the unique variances are small.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from bayes_jax._core.arrays import AnyArray, as_float, namespace, safe_divide
from bayes_jax._core.linalg import cholesky, diagonal, invert_lower, outer, sum_of_squares
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree, static
from bayes_jax._families.low_rank.complete import Solution
from bayes_jax._families.low_rank.iteration import Limits, Update, iterate
from bayes_jax._families.low_rank.observed_rows import ObservedBatch, RowsInPasses
from bayes_jax._families.low_rank.spectrum import as_few_rows
from bayes_jax._families.low_rank.start import (
    MIN_INFORMATION,
    Factors,
    floor_ratios,
    principal_start,
    variance_change,
)

REWEIGHTINGS = 8
"""The start discounts the noisier values, so that a wild one with a huge error bar sets no unit."""


class ObservedSolution(NamedTuple):
    solution: Solution
    shifts: Float[AnyArray, "batch count d"]
    """Each fitted mean less the first guess at it."""
    signal_shares: Float[AnyArray, "batch d"]
    """How much of each column's observed variance is not noise."""


class _Sums(NamedTuple):
    """Weighted sums of what is expected of the factors `z`, and of the true rows' unique parts `e`."""

    loss: Any
    z: Any
    """For each class, as is `e`."""
    e: Any
    zz: Any
    ez: Any
    ee: Any
    """The sum of the squared means of `e`."""
    doubt: Any
    """The sum of the variances of `e`."""


@pytree
class _Expansion:
    rows: ObservedBatch | RowsInPasses
    shares: Float[AnyArray, "batch count 1"]
    """The weight of each class. Those of a problem sum to 1."""
    varies: Bool[AnyArray, "batch d"]
    ratios: Float[AnyArray, "batch d"]
    typical: Float[AnyArray, "batch 1"]
    has_noise: bool = static()

    def unpack(self, point: Float[AnyArray, "batch parameters"]) -> tuple[Any, Factors]:
        xp = namespace(point)
        batch, features = self.varies.shape
        count = self.shares.shape[1]
        means, logs, loadings = xp.split(point, [count * features, (count + 1) * features], axis=1)
        variances = self.floored(xp.exp(xp.minimum(logs, 10)))
        return means.reshape(batch, count, features), Factors(
            loadings.reshape(batch, features, -1), variances
        )

    def floored(self, variances: Float[AnyArray, "batch d"]) -> Float[AnyArray, "batch d"]:
        """The start overstates the typical variance, because it counts the gaps and the noise."""
        xp = namespace(variances)
        counted = as_float(self.varies, variances)
        mean = safe_divide(
            (counted * variances).sum(axis=1, keepdims=True), counted.sum(axis=1, keepdims=True)
        )
        mean = xp.maximum(mean, float(np.finfo(variances.dtype).eps) ** 0.75)
        # It falls by halves, because a floor that moved at every update would spoil the extrapolation.
        typical = self.typical * 2 ** xp.minimum(xp.ceil(xp.log2(mean / self.typical)), 0)
        return xp.where(self.varies, xp.maximum(variances, xp.minimum(self.ratios * typical, 1)), 1)

    def update(self, point: Float[AnyArray, "batch parameters"], extras: Any) -> Update:
        xp = namespace(point)
        means, before = self.unpack(point)
        sums = self._expect(means, before)
        z, e = safe_divide(sums.z, self.shares), safe_divide(sums.e, self.shares)
        root = cholesky(sums.zz - matmul(sums.z.mT, z))
        # This regresses the unique parts on the factors, once those have the identity covariance again.
        slopes = matmul(sums.ez - matmul(sums.e.mT, z), invert_lower(root).mT)
        loadings = matmul(before.loadings, root) + slopes
        plain = sums.ee + sums.doubt - (sums.e * e).sum(axis=1) - sum_of_squares(slopes, -1)
        information = xp.maximum(1 - sums.doubt / before.variances, MIN_INFORMATION)
        lengthened = before.variances + (plain - before.variances) / information
        variances = self.floored(xp.minimum(xp.maximum(lengthened, plain / 2), 2 * plain))
        shifts = e + matmul(z, before.loadings.mT)
        moved = xp.maximum(abs(shifts).max(axis=(1, 2)), abs(loadings - before.loadings).max(axis=(1, 2)))
        change = xp.maximum(moved, variance_change(before.variances, variances, self.typical))
        return Update(_pack(means + shifts, Factors(loadings, variances)), extras, sums.loss, change)

    def _expect(self, means: Float[AnyArray, "batch count d"], factors: Factors) -> _Sums:
        batch, features, rank = factors.loadings.shape
        products = outer(factors.loadings).reshape(batch, features, rank**2)
        expect = functools.partial(_expect_rows, has_noise=self.has_noise)
        return self.rows.total(expect, means, factors, products, rank=rank)


def _expect_rows(
    rows: ObservedBatch,
    means: Float[AnyArray, "..."],
    factors: Factors,
    products: Float[AnyArray, "batch d pairs"],
    has_noise: bool,
) -> _Sums:
    xp = namespace(means)
    loadings = factors.loadings
    variances = factors.variances[:, None]
    batch, features, rank = loadings.shape
    weights = rows.weights[..., None]
    precisions = 1 / (variances + rows.noise)
    deviations = rows.less(means)
    information = matmul(precisions, products).reshape(batch, -1, rank, rank)
    whitener = invert_lower(cholesky(information + xp.eye(rank, dtype=means.dtype)[None, None]))
    covariances = matmul(whitener.mT, whitener)
    z = matmul(covariances, matmul(precisions * deviations, loadings)[..., None])[..., 0]
    residuals = deviations - matmul(z, loadings.mT)
    # A gain is the share of a residual that belongs to the true value, and not to the noise.
    gains = variances * precisions
    e = gains * residuals
    costs = (precisions * residuals**2 - xp.log(xp.where(precisions > 0, precisions, 1))).sum(axis=-1)
    costs += sum_of_squares(z, -1) - 2 * xp.log(diagonal(whitener)).sum(axis=-1)
    weighted = weights * covariances.reshape(batch, -1, rank**2)
    spread = matmul(matmul(gains.mT, weighted).reshape(batch, features, rank, rank), loadings[..., None])[
        ..., 0
    ]
    # Without noise each gain is 0 or 1, and so equals its square.
    doubt = (matmul((gains**2).mT, weighted) * products if has_noise else spread * loadings).sum(axis=-1)
    return _Sums(
        (rows.weights * costs).sum(axis=1),
        rows.class_sums(z, means.shape[1]),
        rows.class_sums(e, means.shape[1]),
        matmul(z.mT, weights * z) + weighted.sum(axis=1).reshape(batch, rank, rank),
        matmul(e.mT, weights * z) - spread,
        rows.class_sums(e**2, 1)[:, 0],
        factors.variances * rows.class_sums(1 - gains, 1)[:, 0] + doubt,
    )


def _pack(means: Float[AnyArray, "..."], factors: Factors) -> Float[AnyArray, "batch parameters"]:
    xp = namespace(means, factors)
    parts = means, xp.log(factors.variances), factors.loadings
    return xp.concatenate([part.reshape(len(means), -1) for part in parts], axis=1)


def fit_observed(
    rows: ObservedBatch | RowsInPasses, count: int, rank: int, limits: Limits, *, has_noise: bool
) -> ObservedSolution:
    """Each problem has `count` classes, which share a covariance."""
    xp = namespace(rows.sample)
    seen, weights = rows.total(
        lambda rows: (
            rows.class_sums(_trust(rows, None), count),
            rows.class_sums(xp.ones_like(rows.noise[..., :1]), count),
        )
    )
    dof = xp.maximum(seen - 1, 0).sum(axis=1)
    totals = weights.sum(axis=1)
    rows = rows.changed(lambda rows, totals: rows._replace(weights=safe_divide(rows.weights, totals)), totals)
    means, variances, roots = _standardized(rows, count, has_noise)
    varies = variances > 0
    # The factors must leave most of a column's values unexplained, or its loadings are not determined.
    counted = as_float(varies, dof)
    most = safe_divide((dof * counted).sum(axis=1), counted.sum(axis=1))[:, None] / 2
    start = principal_start(as_few_rows(roots), rank, most)
    del roots
    units = xp.where(varies, variances, 1)[:, None]
    rows = rows.changed(_in_units, units, varies)
    shares = safe_divide(weights, totals[:, None])
    ratios = floor_ratios(dof, start.is_kept)
    problem = _Expansion(rows, shares, varies, ratios, start.typical, has_noise)
    point = _pack(means / units**0.5, Factors(start.loadings, xp.broadcast_to(start.typical, varies.shape)))
    state = iterate(problem, point, (), limits)
    means, factors = problem.unpack(state.point)
    signal_shares = xp.ones_like(variances)
    if has_noise:
        signal_shares = xp.where(varies, safe_divide(*rows.total(_signal, factors.diagonals()[:, None])), 1)
    solution = Solution.of(factors, variances, rank, state)
    return ObservedSolution(solution, means * variances[:, None] ** 0.5, signal_shares)


def _in_units(
    rows: ObservedBatch, units: Float[AnyArray, "batch 1 d"], varies: Bool[AnyArray, "batch d"]
) -> ObservedBatch:
    noise = namespace(rows).where(varies[:, None], rows.noise / units, np.inf)
    return rows._replace(deviations=rows.deviations / units**0.5, noise=noise)


def _signal(
    rows: ObservedBatch, variances: Float[AnyArray, "batch 1 d"]
) -> tuple[Float[AnyArray, "batch d"], Float[AnyArray, "batch d"]]:
    """The summed shares of the values' variances that are not noise, and the weight of those values."""
    shares = variances / (variances + rows.noise)
    return rows.class_sums(shares, 1)[:, 0], rows.class_sums(_trust(rows, None), 1)[:, 0]


def _trust(
    rows: ObservedBatch, variances: Float[AnyArray, "batch d"] | None
) -> Float[AnyArray, "batch rows d"]:
    """A value's weight. It is 0 in a gap, and once the `variances` are known, less for a noisy value."""
    if variances is None:
        return as_float(rows.noise < np.inf, rows.noise)
    return 1 / (1 + rows.noise / namespace(rows).where(variances > 0, variances, 1)[:, None]) ** 2


def _standardized(
    rows: ObservedBatch | RowsInPasses, count: int, has_noise: bool
) -> tuple[Float[AnyArray, "batch count d"], Float[AnyArray, "batch d"], Float[AnyArray, "batch rows d"]]:
    """The means and variances of the values seen, and a root of their correlations with 0 for each gap."""

    def first_moments(rows: ObservedBatch, variances: Any) -> tuple[Any, Any]:
        trust = _trust(rows, variances)
        return rows.class_sums(trust * rows.deviations, count), rows.class_sums(trust, count)

    def roots_of(rows: ObservedBatch, variances: Any, means: Any) -> Any:
        return (rows.weights[..., None] * _trust(rows, variances)) ** 0.5 * rows.less(means)

    variances: Any = None
    for _ in range(REWEIGHTINGS if has_noise else 1):
        sums, totals = rows.total(first_moments, variances)
        before = variances
        means = safe_divide(sums, totals)
        squares = rows.total(lambda *given: sum_of_squares(roots_of(*given), 1), before, means)
        variances = safe_divide(squares, totals.sum(axis=1))
    roots = roots_of(rows.sample, before, means)
    return means, variances, safe_divide(roots, sum_of_squares(roots, 1)[:, None] ** 0.5)
