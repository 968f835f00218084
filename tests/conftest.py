import gc
import itertools
from pathlib import Path

import jax
import numpy as np
import pytest

import bayes_jax as bj
from bayes_jax._scoring.windows import lengths_seen

MAX_MEMORY_MAPS = 40_000
"""Each compiled kernel holds memory maps, and Linux allows a process 65,530 of them."""
_finished = itertools.count()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def auto():
    """The kernels that users get. What builds on scores is tested with them, since they compile sooner."""
    with bj.kernels("auto"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _free_executables():
    yield
    lengths_seen.clear()  # Otherwise the order of the tests would decide which path a call takes.
    maps = Path("/proc/self/maps")
    if next(_finished) % 10 == 0 and maps.exists() and maps.read_bytes().count(b"\n") > MAX_MEMORY_MAPS:
        jax.clear_caches()


def pytest_collection_finish():
    # Tracing makes many small objects, and each full collection would visit all that were imported.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
