"""The least time that the hardware allows, from its measured rates of arithmetic and of reading."""

import concurrent.futures
import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness

ROUNDS = 15


def report(seconds, *, operations, moved):
    """Prints the floor's share of a time, given the float32 operations and the bytes read and written."""
    operation_rate, byte_rate = rates()
    floor = max(operations / operation_rate, moved / byte_rate)
    print(
        f"  => {floor / seconds:.0%} of the hardware floor "
        f"({floor * 1e3:.1f} ms at {operation_rate / 1e9:.0f} GFLOP/s and {byte_rate / 1e9:.0f} GB/s)"
    )


@functools.cache
def rates():
    """Float32 operations a second, and bytes read a second."""
    return _cpu_rates() if jax.default_backend() == "cpu" else _device_rates()


def _best_rate(work):
    return max(amount / seconds for seconds, amount in (harness.timed(work) for _ in range(ROUNDS)))


def _device_rates():
    size = min(8192, harness.rows(8192))
    matrix, stream = jnp.ones((size, size), jnp.float32), jnp.ones((32 * size, 1024), jnp.float32)
    multiply = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    add = jax.jit(lambda a: a.sum(axis=1))
    return (
        2 * size**3 / min(harness.timed(lambda: multiply(matrix))[0] for _ in range(ROUNDS)),
        stream.nbytes / min(harness.timed(lambda: add(stream))[0] for _ in range(ROUNDS)),
    )


def _cpu_rates():
    """XLA's own code does not reach a CPU's limits, so two small C++ loops measure them on every core."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("peaks.cc"), Path(folder, "peaks.so")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX") or "c++", *flags, source, "-o", built], check=True)
        peaks = ctypes.CDLL(str(built))
    peaks.multiply_add.restype = peaks.read_all.restype = ctypes.c_double
    cores = os.cpu_count()
    parts = np.split(np.ones(cores * harness.rows(2**28 // cores // 2), np.float32), cores)

    def multiply_add(_):
        steps = ctypes.c_int64(harness.rows(10**7))
        return peaks.multiply_add(steps, ctypes.c_float(0.5), np.ones(64, np.float32).ctypes)

    def read_all(part):
        return peaks.read_all(part.ctypes, ctypes.c_int64(part.nbytes), np.ones(64, np.float32).ctypes)

    with concurrent.futures.ThreadPoolExecutor(cores) as pool:
        return tuple(
            _best_rate(lambda run=run: sum(pool.map(run, parts))) for run in (multiply_add, read_all)
        )
