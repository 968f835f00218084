"""The interface behind every fit: add rows, merge partial fits, and build the model.

The fitting functions, the scikit-learn estimator and the command line all drive an `Accumulator`, so a new
family needs one subclass and no driver of its own.
"""

import abc
import dataclasses
import warnings
from typing import Generic, Self, TypeVar

import jax.numpy as jnp

from bayes_jax._core.arrays import is_concrete
from bayes_jax._fitting.em import FitInfo
from bayes_jax._fitting.training_set import TrainingSet
from bayes_jax._inputs.arrays import NamedInput
from bayes_jax._models.base import Model

MAX_STEPS = 500
"""The default limit on the steps of EM."""
TOLERANCE = 1e-5
"""By default, EM stops when no parameter moves by more than this many standard deviations."""

M = TypeVar("M", bound=Model)
A = TypeVar("A")


class Accumulator(abc.ABC, Generic[M]):
    """The options of a fit, and the sufficient statistics of the rows that it has seen.

    An accumulator starts empty and never changes: `update` and `merge` return a new one. Its statistics
    may be traced, so a fit works under `jit`, `vmap` and `grad`.
    """

    @abc.abstractmethod
    def update(self, data: TrainingSet) -> Self:
        """Returns an accumulator that has also seen `data`."""

    @abc.abstractmethod
    def merge(self: A, other: A) -> A:
        """Returns an accumulator with the options of this one, which has seen the rows of both."""

    @abc.abstractmethod
    def finish(self, priors: NamedInput | None = None) -> M:
        """Builds the model. Its priors are the class frequencies by default."""

    @property
    def info(self) -> FitInfo | None:
        """How EM ended, or None if no rows needed it."""
        return None


def fit_and_report(
    accumulator: Accumulator[M], data: TrainingSet, priors: NamedInput | None, return_info: bool
) -> M | tuple[M, FitInfo]:
    """Fits `data` for a public function that may run EM, and tells its caller how EM ended."""
    accumulator = accumulator.update(data)
    model = accumulator.finish(priors)
    if return_info:
        info = accumulator.info or FitInfo(jnp.asarray(True), jnp.asarray(0, jnp.int32))
        if not is_concrete(model):  # What would have raised an error has made the model invalid.
            info = dataclasses.replace(info, converged=info.converged & model.is_valid())
        return model, info
    warn_unless_converged(accumulator.info)
    return model


def warn_unless_converged(info: FitInfo | None) -> None:
    """Call this from a helper of a public function. The warning points at that function's caller."""
    if info is not None and is_concrete(info) and not info.converged:
        warnings.warn(
            info.cause or f"EM did not converge in {info.steps} steps. Raise max_steps or tolerance.",
            RuntimeWarning,
            stacklevel=4,
        )


def merge_info(a: FitInfo | None, b: FitInfo | None) -> FitInfo | None:
    """Two runs of EM have converged if both have, and count the steps of the longer."""
    if a is None or b is None:
        return a or b
    return FitInfo(a.converged & b.converged, jnp.maximum(a.steps, b.steps), a.cause or b.cause)


def check_mergeable(what: str, left: object, right: object) -> None:
    if left != right:
        raise ValueError(f"Cannot merge fits with different {what}: {left} and {right}.")
