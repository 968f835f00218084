"""Decisions that are exported, or converted, and run without JAX."""

import functools
import re

import jax
import numpy as np
import pytest
from iree import compiler, runtime
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from bayes_jax._core import plain_linalg
from tests.families import BUILDERS, case

pytestmark = pytest.mark.usefixtures("auto")
WITH_GAPS = [name for name in BUILDERS if name != "custom"]


def with_gaps(name):
    x = np.array(case(name).x, np.float32)
    x[np.random.default_rng(0).random(x.shape) < 0.3] = np.nan
    return x


def decider(name):
    def decide(x):
        found = bj.classify(case(name).model, x, bj.min_risk(reject_cost=0.3), missing=True)
        return found.action, found.risk

    return jax.jit(decide)


@pytest.mark.parametrize("name", WITH_GAPS)
def test_an_export_calls_nothing_outside_itself(name):
    text = jax.export.export(decider(name))(with_gaps(name)).mlir_module()
    assert not re.findall(r"custom_call @\w+|stablehlo\.(?:cholesky|triangular_solve)", text)


@pytest.mark.parametrize("name", WITH_GAPS)
def test_the_reference_traces_no_primitive_of_ours_and_no_lapack(name):
    with bj.kernels("reference"):
        text = str(jax.make_jaxpr(decider(name))(with_gaps(name)))
    assert not re.findall(r"= (bayes_jax_\w+|cholesky|triangular_solve|qr|custom_vmap_call)\b", text)


@pytest.mark.parametrize("name", ["dense", "mixture", "independent"])
def test_iree_gives_the_same_decisions(name):
    x = with_gaps(name)
    exported = jax.export.export(decider(name))(x)
    flags = ["--iree-llvmcpu-target-cpu=host"]
    program = compiler.compile_str(
        exported.mlir_module(), input_type="stablehlo", target_backends=["llvm-cpu"], extra_args=flags
    )
    actions, risks = runtime.load_vm_flatbuffer(program, driver="local-sync").main(x)
    expected = decider(name)(x)
    assert_array_equal(actions.to_host(), expected[0])
    assert_allclose(risks.to_host(), expected[1], atol=1e-5)


def test_the_plain_factorizations_are_numpys(rng):
    tall = rng.normal(size=(3, 9, 5)).astype(np.float32)
    matrices = tall.mT @ tall
    lower = np.linalg.cholesky(matrices)
    check = functools.partial(assert_allclose, atol=1e-5)
    check(jax.jit(plain_linalg.cholesky)(matrices), lower)
    check(jax.jit(plain_linalg.solve_lower)(lower, tall.mT), np.linalg.solve(lower, tall.mT))
    basis, upper = jax.jit(plain_linalg.qr)(tall)
    check(upper, lower.mT)
    check(basis @ np.asarray(upper), tall)
    assert np.isnan(jax.jit(plain_linalg.cholesky)(-matrices)).all()
