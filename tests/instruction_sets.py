"""Runs one compiled program on each instruction set of the CPU kernels.

A program names its library, so each set would be traced and compiled anew. These programs name a handler
that passes every call on to the library of the moment.
"""

import contextlib
import ctypes
import dataclasses
import functools

import jax

from bayes_jax._kernels.backend import Backend
from bayes_jax._kernels.cpu.backend import call_handler
from bayes_jax._kernels.cpu.kernels import KERNELS
from bayes_jax._kernels.dispatch.choice import NATIVE_CPU, using
from bayes_jax._kernels.native import library

NAMES = library.installation().instruction_sets
HANDLER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_handlers = []


@HANDLER
def _forward(call_frame):
    return _handlers[-1](call_frame)


@functools.cache
def _target_name():
    jax.ffi.register_ffi_target("any_instruction_set", jax.ffi.pycapsule(_forward), platform="cpu")
    return "any_instruction_set"


@dataclasses.dataclass(frozen=True)
class _AnySet(Backend):
    name = "native"

    def why_unavailable(self, target):
        return None

    def supports(self, call, target):
        if call.operation not in KERNELS:
            return False
        assert NATIVE_CPU.supports(call, target), f"{call.operation} would fall back to the reference."
        return True

    def run(self, call, target):
        return call_handler(_target_name(), call)


@contextlib.contextmanager
def instruction_set(name):
    """Results must be fetched within the block."""
    _handlers.append(HANDLER(("bayes_jax_handler", ctypes.CDLL(str(library.path_of(name))))))
    try:
        with using(_AnySet()):
            yield
    finally:
        _handlers.pop()


def on_each_set(function, *arguments, **options):
    """Returns what the function gives on each instruction set, as NumPy arrays."""
    results = []
    for name in NAMES:
        with instruction_set(name):
            results.append(jax.device_get(function(*arguments, **options)))
    assert results, library.installation().problem
    return results
