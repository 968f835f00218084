"""What depends on the history of a process: a fork, a loaded executable, and a refused handler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="The programs need fork and POSIX signals.")

FORKS_AND_A_LOADED_EXECUTABLE = """
import os, pickle, signal, tempfile
import jax, numpy as np
from jax.experimental import serialize_executable
settings = dict(jax.config.values)
from bayes_jax import decide, fit_gaussian, gaussian, impute, stream

def in_a_fork(**calls):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    signal.alarm(40)
    for name, call in calls.items():
        try:
            print(name, jax.block_until_ready(call()), flush=True)
        except RuntimeError as error:
            print(name, "refused" if "'spawn'" in str(error) else error, flush=True)
    os._exit(0)

def make_model():
    return gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")

def save_executable():
    jax.config.update("jax_enable_compilation_cache", False)  # JAX cannot save what it has read from there.
    model, rows = make_model(), np.float32([[3], [0]])
    compiled = jax.jit(lambda x: decide(model, x)).lower(rows).compile()
    assert "bayes_jax_cpu" in compiled.as_text()
    pickle.dump(serialize_executable.serialize(compiled), file)
    file.seek(0)
    return compiled(rows)

# The import has started nothing, so this fork starts threads of its own.
file = tempfile.TemporaryFile()
in_a_fork(settings=lambda: dict(jax.config.values) == settings, early=save_executable)

loaded = serialize_executable.deserialize_and_load(*pickle.load(file))
print("loaded", loaded(np.float32([[0], [3]])), flush=True)

model, x = make_model(), np.zeros((2**18, 1), np.float32)
unrelated = jax.jit(lambda x: x + 1)
jax.block_until_ready((decide(model, x), unrelated(1)))
in_a_fork(
    compiled=lambda: decide(model, x),
    new=lambda: impute(model, x),
    traced=lambda: jax.jit(decide)(model, x),
    stream=lambda: list(stream(model, x[1:])),
    fit=lambda: fit_gaussian(x + np.arange(len(x))[:, None] % 7, np.arange(len(x)) % 2, missing=True),
    unrelated=lambda: unrelated(1),
    means=lambda: np.ravel(pickle.loads(pickle.dumps(model)).means),
)
print("parent", decide(model, x + 3)[0])
"""

REFUSED_HANDLERS = """
import ctypes
from bayes_jax._kernels.native import library

# A handler gives its version in the metadata that is the frame's first extension. None is as old as 0.0.
@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def too_old(frame):
    def pointer_at(address):
        return ctypes.c_void_p.from_address(address).value
    ctypes.memset(pointer_at(pointer_at(frame + 8) + 24) + 24, 0, 8)

import jax
capsule = jax.ffi.pycapsule(too_old)
jax.ffi.pycapsule = lambda handler: capsule
library.ffi_version = lambda: (0, 99)

import bayes_jax as bj
print(bj.decide(bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical"), [3.0]))
print(bj.kernel_info())
"""


def output_of(program):
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"BAYES_JAX_KERNELS": "auto", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
    )
    assert result.returncode == 0, (result.stdout + result.stderr).decode()
    return result.stdout.decode()


def test_a_fork_is_refused_and_a_loaded_executable_runs():
    text = output_of(FORKS_AND_A_LOADED_EXECUTABLE)
    assert dict(line.split(" ", 1) for line in text.splitlines()) == {
        "settings": "True",
        "early": "[1 0]",
        "loaded": "[0 1]",
        **dict.fromkeys(["compiled", "new", "traced", "stream", "fit"], "refused"),
        "unrelated": "2",
        "means": "[0. 2.]",
        "parent": "1",
    }


def test_xla_serves_if_it_refuses_the_handlers():
    decision, report = output_of(REFUSED_HANDLERS).split("\n", 1)
    assert decision == "1"
    assert "fastest first: xla, reference" in report
    assert "XLA refused the native kernels" in report
