"""The GPU kernels' own source, run on the CPU."""

import ctypes
import dataclasses
import functools
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from bayes_jax._kernels.backend import Target
from bayes_jax._kernels.cuda.backend import NativeCuda
from bayes_jax._kernels.dispatch import choice
from tests import conformance, conformance_gradients, conformance_pairs, conformance_sampled, emulator
from tests.oracles import random_truth, stack, with_gaps

pytestmark = pytest.mark.cuda

CHECKED = NativeCuda(emulator.EmulatedCard())
CASES = conformance.CASES | conformance.GPU_CASES | conformance_sampled.CASES
CASES |= conformance_pairs.GPU_CASES | conformance_gradients.GPU_CASES
LEFT_TO_XLA = {
    "full, float64",
    "sampled, float64",
    "full, groups of classes",
    "diagonal, many features",
    "diagonal, many classes",
    "tied, wide",
    "low rank",
    "low rank, tied",
    "the best classes",
    "gaps, many features",
    "error bars, many features",
    "moments, float64",
    *(name for name in conformance.CASES if name.startswith(("categorical", "outside scores"))),
}
CHECKED_CASES = {
    "full, costs by row",
    "full, uint8 rows",
    "tied, few features",
    "Student-t, tied, gaps",
    "error bars",
    "error covariances",
    "binary, gaps",
    "counts, gaps",
    "components",
    "moments",
    "pairs, few features",
    "moments of components, error bars",
    "gradient, tied",
    "gradient, Student-t",
    "gradient, gaps",
    "gradient, mixtures, tied, error bars",
    "gradient, binary, gaps",
    "gradient, categorical, gaps",
    "gradient, moments",
    "sampled, Laplace noise, gaps",
    "sampled, uniform noise",
}
"""They also pass the check on first use, which makes up its own operands for each kind of call."""


@pytest.fixture
def kernels():
    """Takes the GPU kernels, and fails a test that launches none."""
    before = emulator.launches()
    with choice.using(emulator.UNCHECKED):
        yield
    assert emulator.launches() > before


@pytest.mark.parametrize("name", [name for name in CASES if name not in LEFT_TO_XLA])
def test_the_kernels_conform(name):
    backend, before = CHECKED if name in CHECKED_CASES else emulator.UNCHECKED, emulator.launches()
    conformance.check(name, backend, cases=CASES)
    assert backend.why_unavailable(Target("cpu")) is None
    assert emulator.launches() > before


@pytest.mark.parametrize("name", sorted(LEFT_TO_XLA))
def test_the_kernels_decline(name, monkeypatch):
    monkeypatch.setattr(choice, "BACKENDS", (emulator.UNCHECKED,))
    case = CASES[name]
    with jax.enable_x64(case.dtype is np.float64), bj.kernels("native"):
        trial = next(case.trials(case, np.random.default_rng(0)))
        with pytest.raises(ValueError, match="No native kernel serves"):
            trial.compute()


@pytest.mark.parametrize("rows", [1, 128, 255, 256, 257])
def test_batches_around_the_edges_of_a_block(rows, kernels, rng):
    truth = random_truth(rng)
    x, y = np.float32(truth.rows(rng, rows)[0]), np.zeros(rows, np.int32)
    assert_allclose(bj.posterior(truth.model(), x), truth.posterior(x), atol=1e-5)
    found = jax.jit(bj.moments, static_argnums=2)(x + 100, y, 2)
    assert_array_equal(found.counts, [rows, 0])
    assert_allclose(found.scatter[0] / rows, np.cov((x + 100).T, ddof=0), atol=2e-5)


def test_a_constant_column_has_no_scatter_in_any_block(kernels, rng):
    x = np.float32(np.c_[rng.normal(size=(2000, 3)), np.full(2000, 0.1)])
    found = jax.jit(bj.moments, static_argnums=2)(x, np.int32(rng.integers(2, size=2000)), 2)
    assert_array_equal(found.scatter[:, 3], 0)
    assert_array_equal(found.means[:, 3], np.float32(0.1))


def test_an_empty_batch(rng):
    with choice.using(emulator.UNCHECKED):
        assert bj.posterior(random_truth(rng).model(), np.zeros((0, 4), np.float32)).shape == (0, 3)


def test_more_than_2_to_the_32_values(kernels, rng):
    """Pages that are never touched take no memory, and the stand-in driver runs only the last block."""
    rows, first_block = 2**26 + 5, ctypes.c_uint.in_dll(emulator.driver(), "first_block")
    x = np.frombuffer(mmap.mmap(-1, rows * 64), np.uint8).reshape(rows, 64)
    x[-5:] = np.array([[1], [2], [0], [2], [1]])
    model = bj.gaussian(np.outer([0.0, 1, 2], np.ones(64)), np.ones((3, 64)), covariance_type="diag")
    first_block.value = rows // 256
    try:
        assert_array_equal(np.asarray(bj.decide(model, jax.device_put(x)))[-5:], [1, 2, 0, 2, 1])
    finally:
        first_block.value = 0


def test_maps_scans_and_gradients(kernels, rng):
    truths, x = [random_truth(rng) for _ in range(2)], np.float32(rng.normal(size=(3, 300, 4)))
    models, expected = stack([truth.model() for truth in truths]), [truth.posterior(x) for truth in truths]
    before = emulator.launches()
    assert_allclose(jax.vmap(jax.vmap(bj.posterior, (None, 0)), (0, None))(models, x), expected, atol=1e-5)
    assert emulator.launches() == before + 2
    model = truths[0].model()
    assert_allclose(jax.lax.map(lambda rows: bj.posterior(model, rows), x), expected[0], atol=1e-5)
    curvature = jax.jit(jax.hessian(bj.log_likelihood, 1))(model, x[0, 0])
    assert_allclose(curvature, -np.linalg.inv(truths[0].dense), atol=1e-5)


@dataclasses.dataclass(frozen=True)
class FaultyCard(emulator.EmulatedCard):
    fault: str = ""

    def image(self, source):
        return b"no kernel" if self.fault == "image" else super().image(f"{self.fault}\n{source}")


def test_the_table_notices_a_missing_barrier():
    backend = NativeCuda(FaultyCard("sm_90", "#define __syncthreads()"))
    with pytest.raises(AssertionError, match="bad rows"):
        conformance.check("full, one class", backend)


def install(monkeypatch, card):
    """Has "auto" see this card in the place of the CPU kernels."""
    monkeypatch.setattr(choice, "BACKENDS", (NativeCuda(card), *choice.BACKENDS[2:]))
    jax.clear_caches()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("#define expf exp2f", "values of posterior differ"),
        ("image", "loading the kernel failed: device kernel image is invalid"),
        ("#error on purpose", "on purpose"),
    ],
)
def test_a_faulty_kernel_is_reported_once_and_never_used(fault, reason, auto, monkeypatch, rng):
    install(monkeypatch, FaultyCard(fault=fault))
    truth = random_truth(rng)
    model, x = truth.model(), np.float32(truth.rows(rng, 1024)[0])
    assert "native" in bj.kernel_info().available
    with pytest.warns(RuntimeWarning, match=f"{reason}.*goes on with XLA") as warnings:
        found = jax.jit(bj.posterior)(model, x), bj.decide(model, x)
    assert len(warnings) == 1
    assert_allclose(found[0], truth.posterior(x), atol=1e-5)
    assert_array_equal(found[1], truth.posterior(x).argmax(axis=1))
    assert reason in bj.kernel_info().unavailable["native"]
    with pytest.raises(ValueError, match=reason), bj.kernels("native"):
        bj.decide(model, x)
    jax.clear_caches()


def test_tied_classes_are_checked_both_near_and_far_apart(rng):
    model, before = random_truth(rng, "tied").model(), emulator.launches()
    with choice.using(CHECKED):
        bj.decide(model, np.zeros((64, 4), np.float32)).block_until_ready()
    assert emulator.launches() == before + 3


def test_the_check_is_made_once_for_all_batch_sizes_and_inside_any_trace(rng):
    model, before = random_truth(rng).model(), emulator.launches()
    x = np.float32(with_gaps(rng, rng.normal(size=(64, 4))))
    with choice.using(CHECKED):
        for rows, budget in (63, None), (64, 10**6):
            score = functools.partial(bj.log_evidence, model, missing=True, memory_budget=budget)
            found = jax.jit(jax.vmap(score))(x[:rows])
            assert jnp.isfinite(found).all()
    assert emulator.launches() == before + 3
