"""The factor analysis of each class, or of all together, from their rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bayes_jax._core.arrays import (
    AnyArray,
    is_concrete,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import require
from bayes_jax._core.memory import require_memory
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._fitting.column_moments import wide_column_moments
from bayes_jax._fitting.em import SMALL_SHARE, STALLED_SHARE, FitInfo, swamped_message
from bayes_jax._fitting.low_rank.complete import Solution, fit_complete
from bayes_jax._fitting.low_rank.iteration import Limits
from bayes_jax._fitting.low_rank.observed import ObservedBatch, ObservedSolution, fit_observed
from bayes_jax._fitting.low_rank.rows import Block, map_problems
from bayes_jax._fitting.low_rank.spectrum import as_few_rows, is_tall, roots_of
from bayes_jax._fitting.low_rank.start import Factors
from bayes_jax._fitting.moments import Moments, summarize
from bayes_jax._fitting.training_set import TrainingSet

MODEL_COPIES, ROW_COPIES, EM_ROW_COPIES, EM_PRODUCT_COPIES = 10, 3, 10, 4
"""How many copies are alive of all the loadings, of one problem's rows, and of its `d × r²` products."""


class Analysis(NamedTuple):
    means: Float[AnyArray, "classes d"]
    factors: Factors
    """The divisor is the weight of the rows."""
    info: FitInfo


def needs_em(data: TrainingSet) -> bool:
    return data.missing or data.noise is not None


def check_size(data: TrainingSet, rank: int, *, tied: bool) -> None:
    (rows, features), classes, is_known = data.x.shape, len(data.labels), is_concrete(data[:3])
    values = features * (MODEL_COPIES * (1 if tied else classes) * rank + MODEL_COPIES * classes)
    most = rows if tied or not is_known else int(np.bincount(data.classes).max(initial=0))
    if needs_em(data):
        values += features * (EM_ROW_COPIES * most + EM_PRODUCT_COPIES * min(rank, most) ** 2)
    else:
        values += (
            features * ROW_COPIES * (features * (1 if tied else classes) if _is_summed(data, tied) else most)
        )
    simpler = "'tied_diag'" if tied else "'tied_low_rank' or 'diag'"
    require_memory(
        values * (8 if is_known else data.dtype.itemsize),
        f"A fit of rank {rank:,} to {rows:,} rows of {classes:,} classes and {features:,} features",
        f"Use a lower rank, fewer rows, or covariance_type {simpler}.",
        on_host=is_known,
    )


def column_statistics(data: TrainingSet) -> Moments:
    """The counts, means and squares of the values seen. This pass also refuses any bad value."""
    kind, is_known = covariance_type_of("diag"), is_concrete(data[:3])
    if not needs_em(data):
        found = summarize(data, kind)
    else:
        columns = wide_column_moments(data, is_eager=is_known)
        means = nan_unless(columns.check_seen(data.labels, data.feature_names), columns.means)
        found = Moments(columns.counts, means, columns.squares, kind.name, data.dtype, data.feature_names)
    found = jax.tree.map(widen, found)
    require(found.counts.sum() != 0, "There are no rows to fit.")
    require(namespace(found).isfinite(found.scatter), "The rows or weights have NaN or infinity.")
    return found


def analyze(data: TrainingSet, columns: Moments, rank: int, limits: Limits, *, tied: bool) -> Analysis:
    if needs_em(data):
        return _analyze_observed(data, columns, rank, limits, tied)
    xp = namespace(columns)
    counts, dof = columns.counts, xp.maximum(columns.counts - 1, 0)
    if tied:
        counts, dof = counts.sum(keepdims=True), dof.sum(keepdims=True)

    def solve(block: Block) -> Solution:
        total = block.weights.sum(axis=1)
        roots = block.deviations(columns.means)
        roots *= xp.sqrt(safe_divide(block.weights, total[:, None]))[..., None]
        return fit_complete(as_few_rows(roots), dof if tied else total - 1, rank, limits)

    if _is_summed(data, tied):
        scatter = widen(summarize(data, covariance_type_of("tied" if tied else "full")).scatter)
        solution = fit_complete(roots_of(safe_divide(scatter, counts[:, None, None])), dof, rank, limits)
    else:
        solution = map_problems(solve, data, tied=tied, least_rows=rank)
    return Analysis(columns.means, solution.factors, _info(solution, limits))


def _is_summed(data: TrainingSet, tied: bool) -> bool:
    """Whether the rows are first summed to `d × d` matrices, which are then smaller than they."""
    return is_tall(len(data.x) / (1 if tied else len(data.labels)), data.x.shape[1])


def _analyze_observed(data: TrainingSet, columns: Moments, rank: int, limits: Limits, tied: bool) -> Analysis:
    xp = namespace(columns)

    def solve(block: Block) -> ObservedSolution:
        deviations = block.deviations(columns.means)
        is_seen = ~xp.isnan(deviations) & (block.weights != 0)[..., None]
        bars = (
            xp.zeros((), deviations.dtype)
            if block.error_bars is None
            else block.error_bars.astype(deviations.dtype)
        )
        noise, deviations = xp.where(is_seen, bars, np.inf) ** 2, xp.where(is_seen, deviations, 0)
        rows = ObservedBatch(
            deviations, noise, block.weights, block.classes if tied else xp.zeros_like(block.classes)
        )
        return fit_observed(
            rows, len(data.labels) if tied else 1, rank, limits, has_noise=data.noise is not None
        )

    solution, shifts, shares = map_problems(solve, data, tied=tied, least_rows=rank**2)
    info = _info(solution, limits)
    if data.noise is not None and xp is np:
        least = np.where(solution.change <= limits.tolerance, STALLED_SHARE, SMALL_SHARE)
        for c, column in np.argwhere(shares < least[:, None])[:1].tolist():
            cause = swamped_message(
                column, data.feature_names, "" if tied else f" in class {data.labels[c]!r}"
            )
            info = FitInfo(jnp.asarray(False), info.steps, cause)
    return Analysis(columns.means + shifts.reshape(columns.means.shape), solution.factors, info)


def _info(solution: Solution, limits: Limits) -> FitInfo:
    return FitInfo(
        jnp.asarray((solution.change <= limits.tolerance).all()), jnp.asarray(solution.steps.max())
    )
