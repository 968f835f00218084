from pathlib import Path

import jax
import numpy as np
import pytest

import bayes_jax as bj

MAX_MEMORY_MAPS = 40_000
"""Each compiled kernel holds memory maps, and Linux allows a process 65,530 of them."""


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
    """The kernels that users get."""
    with bj.kernels("auto"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _free_executables():
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > MAX_MEMORY_MAPS:
        jax.clear_caches()
