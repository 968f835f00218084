"""Turns the deadlock of a forked process into an error.

A fork keeps JAX's queues and loses the threads that serve them. All of this is set up in the new process, so
the calls of other processes check nothing. What needs no compiled code, such as reading a model, still works.
"""

import sys
import traceback
from typing import Any

import jax

PACKAGE = __name__.partition(".")[0]

_has_lost_threads = False


def refuse_if_forked() -> None:
    """Also guards what JAX does not announce: a large transfer, and a trace within a caller's jit."""
    if _has_lost_threads:
        raise RuntimeError(
            "This process was forked after JAX had started, so it lacks JAX's threads, and the call would "
            "never return. Start workers with multiprocessing.get_context('spawn'), or use threads."
        )


def guard_forked_process() -> None:
    """Makes the package's compiled calls trace again, and has that raise. Other code is left alone."""
    global _has_lost_threads
    if _has_lost_threads or not _has_jax_started():
        return
    _has_lost_threads = True
    jax.monitoring.register_scalar_listener(_refuse_compilation)
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{PACKAGE}.")]
    jitted: Any = type(jax.jit(abs))
    for function in {value for module in modules for value in vars(module).values() if type(value) is jitted}:
        function.clear_cache()


def _has_jax_started() -> bool:
    """JAX has no public way to ask, but from then on it refuses to change the number of devices."""
    name = "jax_num_cpu_devices"
    count = getattr(jax.config, name)
    try:
        jax.config.update(name, abs(count) + 1)
    except RuntimeError:
        return True
    jax.config.update(name, count)
    return False


def _refuse_compilation(event: str, value: float, **details: Any) -> None:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    if event.startswith("/jax/core/compile/") and any(name.startswith(f"{PACKAGE}.") for name in callers):
        refuse_if_forked()
