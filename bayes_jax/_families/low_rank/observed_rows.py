"""The rows of a factor analysis with gaps or error bars, in memory or read anew for each sum."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, Int

from bayes_jax._core.arrays import AnyArray, namespace
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree, static
from bayes_jax._families.low_rank.rows import ProblemRows, map_problems
from bayes_jax._sources.source import Source
from bayes_jax._sources.training_set import TrainingSet

CHUNK_VALUES = 2**19
"""NumPy sums so many values at a time."""


class ObservedBatch(NamedTuple):
    """Each problem is one class; or there is one problem, with the rows of all classes in their order."""

    deviations: Float[AnyArray, "batch rows d"]
    """From a first guess at their class's mean. They are 0 in a gap."""
    noise: Float[AnyArray, "batch rows d"]
    """The variance of each error, which is infinite in a gap."""
    weights: Float[AnyArray, "batch rows"]
    owners: Int[AnyArray, "batch rows"]
    """Each row's class within its problem. It is the same for all problems."""

    @staticmethod
    def of(rows: ProblemRows, means: Float[AnyArray, "classes d"], *, tied: bool) -> "ObservedBatch":
        deviations = rows.deviations(means)
        xp = namespace(deviations)
        dtype = deviations.dtype
        is_seen = ~xp.isnan(deviations) & (rows.weights != 0)[..., None]
        bars = xp.zeros((), dtype) if rows.error_bars is None else rows.error_bars.astype(dtype)
        owners = rows.classes if tied else xp.zeros_like(rows.classes)
        noise = xp.where(is_seen, bars, np.inf) ** 2
        return ObservedBatch(xp.where(is_seen, deviations, 0), noise, rows.weights, owners)

    @property
    def sample(self) -> "ObservedBatch":
        return self

    def changed(self, change: Callable[..., "ObservedBatch"], *parameters: Any) -> "ObservedBatch":
        """The rows after `change(rows, *parameters)`. The parameters' first axis runs over the problems."""
        return change(self, *parameters)

    def total(self, summarize: Callable[..., Any], *parameters: Any, rank: int = 1) -> Any:
        """The sum of `summarize(chunk, *parameters)`, which takes `rank²` values for each row."""
        batch, rows, features = self.noise.shape
        size = max(rank**2, 64, CHUNK_VALUES // (batch * max(features, rank**2)))
        size = size if namespace(self) is np else rows
        chunks = (ObservedBatch(*(part[:, at : at + size] for part in self)) for at in range(0, rows, size))
        return functools.reduce(_plus, (summarize(chunk, *parameters) for chunk in chunks))

    def class_sums(
        self, values: Float[AnyArray, "batch rows k"], count: int
    ) -> Float[AnyArray, "batch count k"]:
        """The weighted sums of each class's values."""
        if count == 1:
            return matmul(self.weights[:, None], values)
        weighted = (self.weights[..., None] * values)[0]
        owners = self.owners[0]
        if namespace(weighted) is not np:
            return jax.ops.segment_sum(weighted, owners, count)[None]
        sums = np.zeros((1, count, values.shape[-1]))
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        sums[0, owners[starts]] = np.add.reduceat(weighted, starts, axis=0)
        return sums

    def less(self, means: Float[AnyArray, "batch count d"]) -> Float[AnyArray, "batch rows d"]:
        return self.deviations - (means if means.shape[1] == 1 else means[:, self.owners[0]])


@pytree
class RowsInPasses:
    """Stands for an `ObservedBatch` of all problems, whose rows are too many for the memory."""

    sample: ObservedBatch
    places: Int[np.ndarray, " batch"]
    """The problems that are still in the batch."""
    changes: tuple[Any, ...]
    """Each is a `Partial`, whose arguments run over the problems."""
    read: Callable[[Callable[..., Any], np.ndarray], Any] = static()

    @staticmethod
    def of(
        source: Source, sample: ObservedBatch, means: Float[np.ndarray, "classes d"], *, tied: bool
    ) -> "RowsInPasses":
        def read(summarize: Callable[..., Any], places: Int[np.ndarray, " batch"]) -> Any:
            kept = np.arange(len(means)) if tied else places
            position = np.full(len(means), len(kept))
            position[kept] = np.arange(len(kept))

            def solve(rows: ProblemRows) -> Any:
                chosen = slice(None) if tied else rows.classes[:, 0]
                return summarize(ObservedBatch.of(rows, means[kept], tied=tied), chosen)

            def of_batch(data: TrainingSet) -> Any:
                data = data._replace(classes=position[data.classes], labels=tuple(kept))
                return map_problems(solve, data, tied=tied, least_rows=1)

            return source.reduce(of_batch, _plus)

        return RowsInPasses(sample, np.arange(len(sample.noise)), (), read)

    def changed(self, change: Callable[..., ObservedBatch], *parameters: Any) -> "RowsInPasses":
        step = Partial(lambda parameters, rows: change(rows, *parameters), parameters)
        return dataclasses.replace(self, sample=step(self.sample), changes=(*self.changes, step))

    def total(self, summarize: Callable[..., Any], *parameters: Any, rank: int = 1) -> Any:
        def of_problems(rows: ObservedBatch, chosen: Any) -> Any:
            changes, given = jax.tree.map(lambda leaf: leaf[chosen], (self.changes, parameters))
            for change in changes:
                rows = change(rows)
            return rows.total(summarize, *given, rank=rank)

        return self.read(of_problems, self.places)


def _plus(first: Any, second: Any) -> Any:
    return jax.tree.map(operator.add, first, second)
