"""Runs every fit, and every EM."""

import abc
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jaxtyping import Bool

from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.layout import Layout
from bayes_jax._core.loops import repeat
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._fitting.observed_rows import Batch, ObservedRows, Pieces, Summarizer, summer
from bayes_jax._inputs.sharding import RowLayout, row_layout
from bayes_jax._sources.source import Source

State = TypeVar("State")
F = TypeVar("F", bound=Fitter)


def run_fitter(fitter: F, source: Source) -> F:
    """The fitter, once it has also read the `source`."""

    def step(fitter: F) -> F:
        return fitter.update(source.reduce(fitter.statistics, fitter.merge))

    return repeat(step, lambda fitter: fitter.goes_on, fitter.start(source))


class EM(abc.ABC):
    """The steps of an EM that is compiled: a pytree of all that stays fixed from one step to the next."""

    @property
    @abc.abstractmethod
    def layout(self) -> Layout:
        """That of the scatter matrices, by which its statistics merge."""

    @abc.abstractmethod
    def statistics(self, state: Any, batch: Batch) -> Any: ...

    @abc.abstractmethod
    def update(self, state: Any, total: Any) -> Any: ...

    @abc.abstractmethod
    def goes_on(self, state: Any) -> Bool[AnyArray, ""]: ...


def run_em(em: EM, state: State, pieces: Pieces, *, differentiable_steps: int | None = None) -> State:
    """Rows that are one piece take a single compiled call. Others are read again for each step."""
    if pieces.only is not None:
        return _run_compiled(em, state, pieces.only, row_layout(pieces.only.x), differentiable_steps)
    return repeat(functools.partial(_step, pieces.sum, em), em.goes_on, state)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _run_compiled(
    em: EM, state: State, rows: ObservedRows, shards: RowLayout | None, differentiable_steps: int | None
) -> State:
    step = functools.partial(_step, summer(rows, shards), em)
    if differentiable_steps is None:
        return repeat(step, em.goes_on, state)

    def maybe_step(state: State, _: None) -> tuple[State, None]:
        return lax.cond(em.goes_on(state), step, lambda state: state, state), None

    # This is a scan, because reverse differentiation cannot go through a loop of unknown length.
    return lax.scan(jax.checkpoint(maybe_step, prevent_cse=False), state, length=differentiable_steps)[0]


def _step(total: Callable[[Summarizer, Any, Layout], Any], em: EM, state: State) -> State:
    return _update(em, state, total(_statistics, (em, state), em.layout))


def _statistics(batch: Batch, given: tuple[EM, Any]) -> Any:
    em, state = given
    return em.statistics(state, batch)


@jax.jit
def _update(em: EM, state: State, total: Any) -> State:
    return em.update(state, total)
