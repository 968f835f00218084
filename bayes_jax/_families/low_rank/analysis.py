"""The factor analysis of each class, or of all together, from their rows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from bayes_jax._core.arrays import (
    AnyArray,
    as_float,
    is_concrete,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.memory import require_memory
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._families.gaussian.column_moments import wide_column_moments
from bayes_jax._families.gaussian.em import SMALL_SHARE, STALLED_SHARE, swamped_message
from bayes_jax._families.gaussian.moments import Moments, merged, summarize
from bayes_jax._families.low_rank.complete import Solution, fit_complete
from bayes_jax._families.low_rank.iteration import Limits
from bayes_jax._families.low_rank.observed import ObservedSolution, fit_observed
from bayes_jax._families.low_rank.observed_rows import ObservedBatch, RowsInPasses
from bayes_jax._families.low_rank.rows import ProblemRows, map_problems
from bayes_jax._families.low_rank.spectrum import as_few_rows, is_tall, roots_of
from bayes_jax._families.low_rank.start import Factors
from bayes_jax._fitting.convergence import FitInfo
from bayes_jax._fitting.fitter import NO_ROWS
from bayes_jax._sources.source import InMemory, Source
from bayes_jax._sources.training_set import Schema

MODEL_COPIES, ROW_COPIES, EM_ROW_COPIES, EM_PRODUCT_COPIES = 10, 3, 10, 4
"""How many copies are alive of all the loadings, of one problem's rows, and of its `d × r²` products."""
MAX_HELD_CELLS = 2**24
"""Rows that are not in memory are gathered there up to this size. More are read again for each update."""
SAMPLE_ROWS_PER_FACTOR = 16
"""The start of such a fit has at least so many rows of each class for each factor."""


class Analysis(NamedTuple):
    means: Float[AnyArray, "classes d"]
    factors: Factors
    """The divisor is the weight of the rows."""
    info: FitInfo


def needs_em(schema: Schema) -> bool:
    return schema.missing or schema.has_noise


def gathered(source: Source) -> Source:
    """The rows as one batch, if they are few enough."""
    if source.whole is None and source.num_rows * source.schema.num_features <= MAX_HELD_CELLS:
        return InMemory(source.sample(1.0))
    return source


def check_size(source: Source, rank: int, *, tied: bool) -> None:
    rows = source.num_rows
    classes, features = source.schema.shape
    data = source.whole
    problems = 1 if tied else classes
    values = features * MODEL_COPIES * (problems * rank + classes)
    if data is None:
        most = problems * _sample_size(source, rank, problems)
    else:
        most = rows if tied or source.is_traced else int(np.bincount(host_value(data.classes)).max(initial=0))
    if _is_summed(source, tied):
        values += features * ROW_COPIES * features * problems
    elif needs_em(source.schema) or data is None:
        at_once = problems if data is None else 1
        values += features * (EM_ROW_COPIES * most + EM_PRODUCT_COPIES * at_once * min(rank, most) ** 2)
    else:
        values += features * ROW_COPIES * most
    simpler = "'tied_diag'" if tied else "'tied_low_rank' or 'diag'"
    is_on_host = not (source.is_traced or source.is_on_accelerator)
    require_memory(
        values * (8 if is_on_host else source.schema.dtype.itemsize),
        f"A fit of rank {rank:,} to {rows:,} rows of {classes:,} classes and {features:,} features",
        f"Use a lower rank, fewer rows, or covariance_type {simpler}.",
        on_host=is_on_host,
    )


def _sample_size(source: Source, rank: int, problems: int) -> int:
    return max(MAX_HELD_CELLS // (4 * problems * source.schema.num_features), SAMPLE_ROWS_PER_FACTOR * rank)


def _moments(source: Source, covariance_type: str) -> Moments:
    kind = covariance_type_of(covariance_type)
    return jax.tree.map(widen, source.reduce(lambda batch: summarize(batch, kind), merged))


def column_statistics(source: Source) -> Moments:
    """The counts, means and squares of the values seen. This pass also refuses any bad value."""
    schema = source.schema
    if not needs_em(schema):
        found = _moments(source, "diag")
    else:
        columns = wide_column_moments(source)
        means = nan_unless(columns.check_seen(schema.labels, schema.feature_names), columns.means)
        found = Moments(columns.counts, means, columns.squares, "diag", schema.dtype, schema.feature_names)
    require(found.counts.sum() != 0, NO_ROWS)
    require(namespace(found).isfinite(found.scatter), "The rows or weights have NaN or infinity.")
    return found


def analyze(source: Source, columns: Moments, rank: int, limits: Limits, *, tied: bool) -> Analysis:
    counts = columns.counts
    dof = namespace(columns).maximum(columns.counts - 1, 0)
    if tied:
        counts, dof = counts.sum(keepdims=True), dof.sum(keepdims=True)

    def solve(rows: ProblemRows) -> Solution:
        total = rows.weights.sum(axis=1)
        roots = rows.deviations(columns.means)
        roots *= safe_divide(rows.weights, total[:, None])[..., None] ** 0.5
        return fit_complete(as_few_rows(roots), as_float(dof, total) if tied else total - 1, rank, limits)

    if _is_summed(source, tied):
        scatter = _moments(source, "tied" if tied else "full").scatter
        solution = fit_complete(roots_of(safe_divide(scatter, counts[:, None, None])), dof, rank, limits)
    elif needs_em(source.schema) or source.whole is None:
        return _analyze_observed(source, columns, rank, limits, tied)
    else:
        solution = map_problems(solve, source.whole, tied=tied, least_rows=rank)
    return Analysis(columns.means, solution.factors, _info(solution, limits))


def _is_summed(source: Source, tied: bool) -> bool:
    """Whether the rows are first summed to `d × d` matrices, which are then smaller than they."""
    classes, features = source.schema.shape
    return not needs_em(source.schema) and is_tall(source.num_rows / (1 if tied else classes), features)


def _analyze_observed(source: Source, columns: Moments, rank: int, limits: Limits, tied: bool) -> Analysis:
    schema = source.schema
    count = len(source.schema.labels)

    def solve(given: ProblemRows) -> ObservedSolution:
        rows: ObservedBatch | RowsInPasses = ObservedBatch.of(given, columns.means, tied=tied)
        if source.whole is None:
            rows = RowsInPasses.of(source, rows.sample, np.asarray(columns.means), tied=tied)
        return fit_observed(rows, count if tied else 1, rank, limits, has_noise=schema.has_noise)

    if source.whole is not None:
        solution, shifts, shares = map_problems(solve, source.whole, tied=tied, least_rows=rank**2)
    else:
        sizes = source.num_rows * columns.counts / columns.counts.sum()
        size = _sample_size(source, rank, 1 if tied else count)
        sample = source.sample(size / source.num_rows if tied else size / np.maximum(sizes, 1))
        solution, shifts, shares = map_problems(solve, sample, tied=tied, least_rows=None)
    if not tied:
        # A class with no rows has no fit of its own, and borrows one later.
        solution, shifts = jax.tree.map(
            functools.partial(_zero_unless, columns.counts != 0), (solution, shifts)
        )
    info = _info(solution, limits)
    if schema.has_noise and is_concrete(shares):
        least = np.where(solution.change <= limits.tolerance, STALLED_SHARE, SMALL_SHARE)
        for c, column in np.argwhere(shares < least[:, None])[:1].tolist():
            in_class = "" if tied else f" in class {schema.labels[c]!r}"
            info = FitInfo(
                jnp.asarray(False), info.steps, swamped_message(column, schema.feature_names, in_class)
            )
    return Analysis(columns.means + shifts.reshape(columns.means.shape), solution.factors, info)


def _info(solution: Solution, limits: Limits) -> FitInfo:
    return FitInfo(
        jnp.asarray((solution.change <= limits.tolerance).all()), jnp.asarray(solution.steps.max())
    )


def _zero_unless(
    flags: Bool[AnyArray, " classes"], values: Shaped[AnyArray, "classes ..."]
) -> Shaped[AnyArray, "classes ..."]:
    return namespace(flags, values).where(flags.reshape(-1, *(1,) * (values.ndim - 1)), values, 0)
