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
from bayes_jax._kernels.cuda.program import Block, Program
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
    "moments, float64",
    *(name for name in conformance.CASES if name.startswith("outside scores") or "split" in name),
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
    "full, an odd width",
    "gaps, many features",
    "mixing",
    "true rows, mixing",
    "categorical, gaps",
    "a table",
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


@pytest.mark.parametrize("name", ["full, the widest", "full, half-precision rows"])
def test_a_card_without_tensor_cores_conforms(name):
    backend, before = NativeCuda(FaultyCard("sm_75", "#define Mma not_on_this_card")), emulator.launches()
    conformance.check(name, backend, cases=CASES)
    assert emulator.launches() > before


def test_the_fragments_are_laid_out_as_the_manual_says(rng):
    a, b = (np.float32(rng.integers(-9, 9, shape)) for shape in ((16, 16), (16, 8)))
    outputs = {"c": jax.ShapeDtypeStruct((16, 8), np.float32)}
    program = Program("mma_by_the_manual.h", {}, {"a": a, "b": b}, outputs, 1, 1, block=Block(32))
    assert_array_equal(emulator.UNCHECKED.card.launch(program)["c"], a @ b)
    with pytest.raises(jax.errors.JaxRuntimeError, match="asking for shared memory failed"):
        emulator.UNCHECKED.card.launch(dataclasses.replace(program, block=Block(32, 2**17)))["c"].item(0)


@pytest.mark.parametrize("features", [16, 40, 256])
def test_tensor_cores_err_at_most_five_times_as_much_as_float32(features, kernels, rng):
    """The classes go from overlapping, through the limit of a shared center, to far apart."""
    y = np.arange(256) % 2
    for thinnest, spacing in (1, 0.3), (1, 2), (1, 3.5), (1, 5), (1, 200), (0.01, 1), (0.01, 200):
        axes = np.linalg.qr(rng.normal(size=(features, features)))[0] * np.geomspace(1, thinnest, features)
        roots = axes @ (np.eye(features) + rng.normal(size=(2, features, features)) * 0.3 / features**0.5)
        means = np.float32(spacing * rng.normal(size=(2, features)) @ axes.T)
        x = np.float32(means[y] + np.einsum("nij,nj->ni", roots[y], rng.normal(size=(len(y), features))))
        model = bj.gaussian(means, roots @ roots.mT)
        factors = np.linalg.inv(np.linalg.cholesky(roots @ roots.mT))

        def log_likelihood(dtype, factors=factors, means=means, x=x):
            whitened = (x.astype(dtype)[None] - means[:, None]) @ factors.astype(dtype).mT
            peaks = np.log(factors.diagonal(axis1=1, axis2=2) / np.sqrt(2 * np.pi)).sum(axis=1)
            return peaks.astype(dtype)[None] - np.square(whitened).sum(axis=2).T / 2

        exact = log_likelihood(np.float64)
        ours, plain = (
            abs(np.float64(found) - exact)
            for found in (bj.log_likelihood(model, x), log_likelihood(np.float32))
        )
        assert ours.max() <= 5 * plain.max()
        assert ours[np.arange(len(y)), y].max() <= 5 * plain[np.arange(len(y)), y].max()


def test_a_huge_or_bad_value_leaves_the_rest_of_its_tile_as_it_was(kernels, rng):
    model, x = random_truth(rng, features=20).model(), np.float32(rng.normal(size=(64, 20)))
    spoiled = x.copy()
    spoiled[[1, 9, 17, 18, 40], [0, 19, 5, 16, 3]] = np.nan, np.inf, 3e38, 1e25, 1e9
    found, is_spoiled = np.asarray(bj.log_likelihood(model, spoiled)), (spoiled != x).any(axis=1)
    assert_array_equal(found[~is_spoiled], np.asarray(bj.log_likelihood(model, x))[~is_spoiled])
    with bj.kernels("reference"):
        assert_allclose(found, bj.log_likelihood(model, spoiled), rtol=1e-5)


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_moments_of_thousands_of_classes(covariance_type, kernels, rng):
    classes = 2100
    x, y = np.float32(rng.normal(size=(3000, 4)) + 50), np.int32(rng.integers(classes, size=3000))
    y[:700] = 7
    summing = functools.partial(bj.moments, num_classes=classes, covariance_type=covariance_type)
    found, expected = jax.jit(summing)(x, y), summing(x, y)
    assert_array_equal(found.counts, expected.counts)
    assert_allclose(found.means, expected.means, rtol=1e-6)
    assert_allclose(found.scatter, expected.scatter, rtol=1e-4, atol=1e-3)


def test_a_table_is_one_launch_and_keeps_its_derivatives_and_its_portable_form(kernels, rng):
    x, y = random_truth(rng).rows(rng, 300)
    x = np.float32(np.c_[x[:, :3], x[:, 3] > 0])
    model, before = bj.fit_independent(x, y, categorical=[3], binned=[1]), emulator.launches()

    def results():
        return (
            jax.vmap(bj.log_posterior, (None, 0))(model, x.reshape(3, 100, 4)).block_until_ready(),
            emulator.launches(),
            jax.grad(lambda *given: bj.log_posterior(*given)[:, 0].mean(), (0, 1))(model, x),
            jax.export.export(jax.jit(functools.partial(bj.log_posterior, model)))(x).call(x),
        )

    scores, launches, *others = results()
    assert launches == before + 1
    with bj.kernels("reference"):
        expected, _, *expected_others = results()
    jax.tree.map(
        functools.partial(assert_allclose, rtol=1e-4, atol=1e-5),
        (scores, others),
        (expected, expected_others),
    )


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


@pytest.mark.parametrize(
    ("barrier", "name"),
    [
        ("__syncthreads()", "full, one class"),
        ("__syncwarp()", "error bars, many features"),
        ("WaitForCopies() Pending().count = 0", "full, a narrow matmul"),
    ],
)
def test_the_table_notices_a_missing_barrier(barrier, name):
    with pytest.raises(AssertionError, match="bad rows"):
        conformance.check(name, NativeCuda(FaultyCard("sm_90", f"#define {barrier}")))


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
    with pytest.warns(RuntimeWarning, match=f"{reason}.*goes on without that kernel") as warnings:
        found = jax.jit(bj.posterior)(model, x), bj.posterior(model, np.tile(x, (2, 1)))[1024:]
    assert len(warnings) == 1
    assert_allclose(found, [truth.posterior(x)] * 2, atol=1e-5)
    assert reason in bj.kernel_info().details["native"]
    with pytest.raises(ValueError, match="No native kernel serves"), bj.kernels("native"):
        bj.posterior(model, x)
    jax.clear_caches()


def test_a_faulty_kernel_disables_only_itself(rng):
    """The float32 kernel takes over from the tensor cores', and other operations keep theirs."""
    truth = random_truth(rng, features=20)
    model, x = truth.model(), np.float32(truth.rows(rng, 64)[0])
    with choice.using(NativeCuda(FaultyCard(fault="#define WidenPair(pair, a, b) a = b = 0"))):
        with pytest.warns(RuntimeWarning, match="a kernel for quadratic failed its check"):
            bj.posterior(model, x).block_until_ready()
        before = emulator.launches()
        assert_allclose(bj.posterior(model, x), truth.posterior(x), atol=1e-4)
        assert emulator.launches() == before + 1
        assert_allclose(bj.posterior(model, x, missing=True), truth.posterior(x), atol=1e-4)
        assert emulator.launches() == before + 3


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_a_blocks_own_scores_pass_the_check(covariance_type, rng):
    """The test for outliers takes a table apart. Any failed check would warn, and so raise here."""
    x, y = random_truth(rng).rows(rng, 300)
    x = np.float32(np.c_[x[:, :3], x[:, 3] > 0])
    model, before = (
        bj.fit_independent(x, y, categorical=[3], covariance_type=covariance_type),
        emulator.launches(),
    )
    expected = bj.decide(model, x, bj.min_risk(outlier_level=0.1))
    with choice.using(CHECKED):
        assert_array_equal(bj.decide(model, x, bj.min_risk(outlier_level=0.1)), expected)
    assert emulator.launches() > before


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
