"""Which back end computes a call."""

import contextlib
import os
from collections.abc import Iterator

import jax

from bayes_jax._core import lapack
from bayes_jax._kernels.backend import Backend, Target
from bayes_jax._kernels.cpu.backend import NativeCpu
from bayes_jax._kernels.cuda.backend import NativeCuda
from bayes_jax._kernels.operations import Call
from bayes_jax._kernels.reference.backend import Reference
from bayes_jax._kernels.xla.backend import Xla

REFERENCE = Reference()
NATIVE_CPU = NativeCpu()
BACKENDS: tuple[Backend, ...] = (NATIVE_CPU, NativeCuda(), Xla(), REFERENCE)
"""The fastest comes first."""
CHOICES = ("auto", "reference", "xla", "native")
VARIABLE = "BAYES_JAX_KERNELS"

# A user context is part of jit's cache key, so a function that was compiled under one choice is traced again.
_choice = jax.make_user_context(os.environ.get(VARIABLE) or "auto")


@contextlib.contextmanager
def kernels(choice: str) -> Iterator[None]:
    """Chooses the code that scores and fits rows, within a `with` block and on this thread.

    The answers differ only by rounding. The default is the environment variable `BAYES_JAX_KERNELS`, or else
    `"auto"`. A jitted function compiles again for each choice.

    Args:
        choice: `"auto"` takes the fastest code for each call. `"reference"` is plain `jax.numpy`, which
            converters can read, and defines the answer.
            `"xla"` is tuned for XLA's compilers. `"native"` raises `ValueError` for a
            call that no native kernel serves, so that a benchmark cannot time a fallback by mistake.
            Derivatives and bounds may still fall back.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> with bj.kernels("reference"):
    ...     bj.decide(model, [[0.9], [1.1]]).tolist()
    [0, 1]
    """
    with using(_checked(choice, "kernels")):
        yield


@contextlib.contextmanager
def using(choice: str | Backend) -> Iterator[None]:
    """A back end serves every call that it supports, whether or not it is in `BACKENDS`."""
    with _choice(choice), lapack.is_plain(choice == "reference"):
        yield


def current_choice() -> str | Backend:
    choice = _choice.value
    return choice if isinstance(choice, Backend) else _checked(choice, VARIABLE)


def prefers_native_cpu() -> bool:
    """Whether a call on the default device would go to the native CPU kernels, if they serve its shapes."""
    choice = current_choice()
    target = Target(jax.default_backend())
    is_allowed = choice in ("auto", "native") or isinstance(choice, NativeCpu)
    return is_allowed and NATIVE_CPU.why_unavailable(target) is None


def prefers_native_cuda() -> bool:
    """Whether a call for an NVIDIA card would go to its kernels, if they serve its shapes."""
    choice = current_choice()
    if choice not in ("auto", "native"):
        return isinstance(choice, NativeCuda)
    backends = [backend for backend in BACKENDS if isinstance(backend, NativeCuda)]
    return any(backend.why_unavailable(Target(backend.card.platform)) is None for backend in backends)


def _checked(choice: object, name: str) -> str:
    if not isinstance(choice, str) or choice not in CHOICES:
        raise ValueError(f"{name} must be one of {CHOICES}; got {choice!r}.")
    return choice


def backends_for(target: Target) -> list[Backend]:
    """One back end of each name: that of the target's platform, if there is one."""
    named: dict[str, Backend] = {}
    for backend in BACKENDS:
        if backend.name not in named or backend.platform == target.platform:
            named[backend.name] = backend
    return list(named.values())


def choose(choice: str | Backend, call: Call, target: Target) -> Backend:
    """The first back end that the choice allows and that can serve the call, or else the reference."""
    if choice == "native" and (target.exported or call.operation.may_fall_back):
        choice = "auto"
    if isinstance(choice, Backend):
        candidates = [choice]
    else:
        candidates = [backend for backend in backends_for(target) if choice in ("auto", backend.name)]
    for backend in candidates:
        is_wanted = backend.why_unavailable(target) is None and (
            choice != "auto" or backend.is_worthwhile(call, target)
        )
        if is_wanted and backend.supports(call, target):
            return backend
    if choice == "native":
        x = call.first_operand
        reason = " ".join(filter(None, (backend.why_unavailable(target) for backend in candidates)))
        raise ValueError(
            f"No native kernel serves {call.operation} on {x.dtype} rows of shape {x.shape} on "
            f"{target.platform}, so use kernels('auto'). {reason}".strip()
        )
    return REFERENCE
