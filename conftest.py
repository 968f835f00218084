"""Set-up shared by the tests and the doctests."""

import os

# The test processes already fill the cores, and spinning BLAS threads would starve them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import jaxtyping
import numpy as np
import pytest

import tests.typecheck  # noqa: F401

# Holds the package to its shape annotations. It must come before the first import of the package.
jaxtyping.install_import_hook("bayes_jax", "tests.typecheck.check_functions")

# Most of the suite's time is compilation. Tests of the CPU plan turn LLVM's optimizations back on.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    import bayes_jax

    doctest_namespace.update(bj=bayes_jax, jax=jax, jnp=jax.numpy, np=np)
