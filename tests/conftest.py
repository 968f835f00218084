import jax
import numpy as np
import pytest

from bayes_jax._kernels.tiling import force_plan
from bayes_jax._kernels.xla import plans


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture(params=[plans.PLAIN, plans.CPU, plans.GPU, plans.TPU], ids=lambda plan: plan.name)
def plan(request):
    skipped = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", skipped and request.param is not plans.CPU)
    with force_plan(request.param):
        yield request.param
    jax.config.update("jax_disable_most_optimizations", skipped)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def _free_executables():
    """Each compiled kernel holds memory maps, and a process may have only so many."""
    yield
    jax.clear_caches()
