"""Sends a function to Dask's workers once, with the settings of the thread that it came from."""

import pickle
import uuid
from collections.abc import Callable
from typing import Any

import jax

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import is_concrete


class Job:
    """A function with its first arguments. A worker keeps one, so it prepares a model once."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        if not is_concrete(arguments):
            raise ValueError("Work on a Dask collection cannot be traced. Call it outside jit and grad.")
        self.function = function
        self.arguments = arguments
        self.x64 = jax.enable_x64.value
        self.choice = kernels.current_choice()

    def __call__(self, *arguments: Any) -> Any:
        with jax.enable_x64(self.x64), kernels.using(self.choice):
            return self.function(*self.arguments, *arguments)

    def __reduce__(self) -> Any:
        import cloudpickle

        return _unpickled, (cloudpickle.dumps(vars(self)), self.x64)

    def as_task(self) -> Any:
        """One key of a graph, which all its other tasks share."""
        from dask import delayed

        return delayed(self, name=f"bayes-jax-job-{uuid.uuid4().hex}", traverse=False)


def _unpickled(state: bytes, x64: bool) -> Job:
    """JAX would narrow its float64 arrays, if they were unpickled without x64."""
    job = Job.__new__(Job)
    with jax.enable_x64(x64):
        vars(job).update(pickle.loads(state))
    return job
