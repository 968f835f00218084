"""Fits rows that come only once, as those of a text file or of `partial_fit` do."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bayes_jax._core.arrays import is_concrete
from bayes_jax._core.disk import temporary_files
from bayes_jax._fitting.convergence import FitInfo, warn_unless_converged
from bayes_jax._fitting.driver import run_fitter
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._inputs.arrays import NamedInput
from bayes_jax._sources.source import InMemory, Source
from bayes_jax._sources.spool import HeldRows, Spool
from bayes_jax._sources.training_set import TrainingSet


@dataclasses.dataclass(frozen=True, eq=False)
class RunningFit:
    """Merges at once what it can. The rows that need all the others wait, each block's in its store."""

    fitter: Fitter
    stores: tuple[Any, ...]
    """Each is `HeldRows` or a `Spool`."""

    def add(self, batch: TrainingSet) -> "RunningFit":
        def take_in(columns: tuple[int, ...] | None, fitter: Fitter, store: Any) -> tuple[Fitter, Any]:
            ready, waiting = fitter.split(batch if columns is None else batch.select(columns))
            return _run_on(fitter, ready), store if waiting is None else store.plus(waiting)

        return self._for_each_block(take_in)

    def relieved(self) -> "RunningFit":
        """The fit with no more rows in memory than its fitters allow."""

        def relieve(_: object, fitter: Fitter, held: HeldRows) -> tuple[Fitter, HeldRows]:
            ready, held = fitter.relieve(held)
            return _run_on(fitter, ready), held

        return self._for_each_block(relieve)

    def scaled(self, factor: float) -> "RunningFit":
        """The fit of the same rows with `factor` times the weights."""
        if factor == 1:
            return self
        return self._for_each_block(lambda _, fitter, held: (fitter.scaled(factor), held.scaled(factor)))

    def result(self) -> Fitter:
        """The fitter of all the rows so far."""

        def complete(_: object, fitter: Fitter, store: Any) -> tuple[Fitter, Any]:
            source = store.source()
            return fitter if source is None else run_fitter(fitter, source), store

        return self._for_each_block(complete).fitter

    def _for_each_block(self, change: Callable[..., tuple[Fitter, Any]]) -> "RunningFit":
        each = zip(self.fitter.parts, self.stores, strict=True)
        fitters, stores = zip(*(change(*part, store) for part, store in each), strict=True)
        return RunningFit(self.fitter.with_parts(fitters), stores)


def _run_on(fitter: Fitter, rows: TrainingSet | None) -> Fitter:
    return fitter if rows is None else run_fitter(fitter, InMemory(rows))


def _run_on_any(fitter: Fitter, source: Source) -> Fitter:
    """Like `run_fitter`, but a source that is slow to read is read once."""
    if not source.is_slow_to_read:
        return run_fitter(fitter, source)
    with temporary_files() as open_file:
        fit = RunningFit(fitter, tuple(Spool(open_file) for _ in fitter.parts))
        return functools.reduce(RunningFit.add, source.batches(), fit).result()


def fit_model(fitter: Fitter, source: Source, priors: NamedInput | None, return_info: bool = False) -> Any:
    """The result of a public fit: the model, and if asked how EM ended. Otherwise that may be a warning."""
    fitter = _run_on_any(fitter, source)
    model = fitter.model(priors)
    if not return_info:
        warn_unless_converged(fitter.info)
        return model
    info = fitter.info or FitInfo(*jax.device_put((np.True_, np.int32(0))))
    if not is_concrete(model):  # What would have raised an error has made the model invalid.
        info = dataclasses.replace(info, converged=info.converged & model.is_valid())
    return model, info
