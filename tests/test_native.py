"""The native CPU kernels, for each instruction set that this machine can run, at the edges of their loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import bayes_jax as bj
from bayes_jax._kernels.cpu.backend import NativeCpu
from bayes_jax._kernels.dispatch.choice import using
from bayes_jax._kernels.native import library
from tests import conformance
from tests.instruction_sets import NAMES, on_each_set
from tests.oracles import random_tables, random_truth, with_gaps

EDGES = [
    (1, 2),
    (2, 1),
    (3, 5),
    (5, 6),
    (6, 7),
    (7, 8),
    (8, 9),
    (9, 3),
    (12, 13),
    (15, 16),
    (16, 17),
    (17, 4),
    (33, 2),
]
"""Features and classes on each side of the sizes of vectors, and of the blocks of six sums."""


@pytest.fixture(params=NAMES)
def each_library(request):
    """Only a real `NativeCpu` is handed NumPy's own memory."""
    with using(NativeCpu(request.param)):
        yield


def test_the_kernels_were_built():
    assert NAMES, library.installation().problem


def test_each_set_runs_its_own_library(rng):
    model, x = random_truth(rng).model(), np.float32(rng.normal(size=(67, 4)))
    results = on_each_set(bj.log_likelihood, model, x)
    for name, found in zip(NAMES, results, strict=True):
        with using(NativeCpu(name)):
            assert_array_equal(found, bj.log_likelihood(model, x))
    if "avx2" in NAMES:
        assert (results[0] != results[-1]).any(), "Only the plain code rounds each product."


@pytest.mark.parametrize("path", ["full", "tied", "diag", "gaps and error bars"])
def test_gaussians_around_every_edge(path, dtype, rng):
    tolerance = 2e-5 if dtype is np.float32 else 1e-12
    for features, classes in EDGES[:: 1 if dtype is np.float32 else 3]:
        truth = random_truth(rng, path if path in ("tied", "diag") else "full", classes, features)
        model, x = truth.model(), truth.rows(rng, 67)[0]
        trials = [(x, {}, truth.log_likelihood(x))]
        if path == "gaps and error bars":
            x, gappy, std = x[:19], with_gaps(rng, x[:19]), rng.random((19, features))
            noisy = truth.partial_log_likelihood(x, std[:, None] ** 2 * np.eye(features))
            trials = [
                (gappy, {"missing": True}, truth.partial_log_likelihood(gappy)),
                (x, {"noise": bj.gaussian_noise(std)}, noisy),
            ]
        for rows, options, expected in trials:
            for found in on_each_set(bj.log_likelihood, model, rows.astype(dtype), **options):
                assert_allclose(found, expected, tolerance, tolerance, err_msg=f"{features} x {classes}")


def test_tables_around_every_edge(rng):
    for features, classes in EDGES[::2]:
        for size in 2, 3:
            tables = rng.dirichlet(np.ones(size), (features, classes))
            model = bj.bernoulli(tables[..., 1].T) if size == 2 else bj.categorical(list(tables))
            x = rng.integers(size, size=(67, features), dtype=np.uint8)
            expected = np.log(tables[np.arange(features), :, x]).sum(axis=1)
            for found in on_each_set(bj.log_likelihood, model, x):
                assert_allclose(found, expected, rtol=2e-5, atol=2e-5)


def test_moments_around_every_edge(rng):
    for features, rows in (1, 1), (3, 127), (4, 128), (5, 129), (8, 4097), (9, 9000), (17, 257):
        x, y = np.float32(rng.normal(100, 1, (rows, features))), np.zeros(rows, np.int32)
        for found in on_each_set(jax.jit(bj.moments, static_argnums=2), x, y, 2):
            assert_array_equal(found.counts, [rows, 0])
            assert_allclose(found.means[0], x.mean(axis=0, dtype=float), rtol=1e-7)
            assert_allclose(found.scatter[0] / rows, np.cov(x.T, ddof=0), atol=1e-6)


@pytest.mark.parametrize("rows_dtype", [bool, np.int8, np.uint16, np.int32, np.float16, jnp.bfloat16])
def test_narrow_rows_are_widened_exactly(rows_dtype, rng):
    model = random_truth(rng).model()
    x = (rng.normal(size=(67, 4)) * 30).clip(0 if rows_dtype is np.uint16 else -128, 127).astype(rows_dtype)
    if rows_dtype is np.float16:
        x[:4, 0] = 6e-8, 65504, np.inf, np.nan
    assert_array_equal(*(on_each_set(bj.log_likelihood, model, rows) for rows in (x, np.float32(x))))


def test_every_finite_float16_is_widened_exactly():
    """The mean of one row is that row."""
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = values[None, np.isfinite(values)]
    for found in on_each_set(bj.moments, x, np.zeros(1, np.int32), 2, covariance_type="diag"):
        assert_array_equal(found.means[0], np.float32(x[0]))


@pytest.mark.parametrize("k", [3, 32, 33])
def test_the_best_classes_in_short_and_long_lists(k, dtype, rng):
    """Few distinct probabilities make many ties, and some rows have fewer possible classes than `k`."""
    table = rng.integers(1, 5, (50, 67)) / 512 * (rng.random((50, 67)) > np.linspace(0, 0.98, 67))
    table[45], table[:, 6] = 1 / 512, 0
    model = bj.categorical([np.column_stack([table, 1 - table.sum(axis=1)])])
    x = np.arange(67, dtype=dtype)[:, None]
    x[5] = np.nan
    good = ~np.isin(np.arange(67), [5, 6])
    posterior = table.T[good] / table.T[good].sum(axis=1, keepdims=True)
    order = np.argsort(-posterior, axis=1, kind="stable")[:, :k]
    for found in on_each_set(bj.top_classes, model, x, k):
        assert_array_equal(found.indices[good], order)
        assert_allclose(np.exp(found.log_posterior[good]), np.take_along_axis(posterior, order, 1), 1e-5)
        assert_array_equal(found.indices[~good], np.full((2, k), bj.INVALID))
        assert np.isnan(found.log_posterior[~good]).all()


@pytest.mark.parametrize("path", ["full", "tied", "Student-t", "gaps", "error bars", "codes", "binary"])
def test_a_row_gets_the_same_bits_in_any_batch_and_place(path, rng):
    """The whole batch makes several tasks, which threads share. The parts of it run on one thread."""
    count = 20_011
    truth = random_truth(rng, "tied" if path == "tied" else "full", features=7)
    truth = {"codes": random_tables(rng), "binary": random_tables(rng, (2,) * 5)}.get(path, truth)
    model = bj.student_t(*truth[:2], 4.0) if path == "Student-t" else truth.model()
    x, std = np.float32(truth.rows(rng, count)[0]), np.float32(rng.random((count, 1)))
    x = np.float32(with_gaps(rng, x)) if path == "gaps" else x
    rule = bj.min_risk(rng.random((4, 3)), reject_cost=0.3)

    def results(rows):
        noise = bj.gaussian_noise(std[rows]) if path == "error bars" else None
        return jax.tree.leaves(
            on_each_set(
                bj.classify, model, x[rows], rule, posterior=True, missing=path == "gaps", noise=noise
            )
        )

    whole = results(np.arange(count))
    for size in 0, 1, 17, 65, count:
        rows = rng.permutation(count)[:size]
        for found, expected in zip(results(rows), whole, strict=True):
            assert_array_equal(found, expected[rows], strict=True)


def test_exponentials_and_logarithms_keep_their_digits(dtype):
    """The two classes' log-odds equal the row, exactly."""
    model = bj.bernoulli([[0.5], [0.5]])
    odds = np.geomspace(1e-6, 80 if dtype is np.float32 else 700, 999)
    priors = np.stack([special.expit(-odds), special.expit(odds)], axis=1).astype(dtype)
    for found in on_each_set(bj.posterior, model, np.zeros((999, 1), dtype), priors=priors):
        assert (abs(found / priors - 1) / np.finfo(dtype).eps < 4 + 2 * odds[:, None]).all()


@pytest.mark.parametrize("kind", ["full", "tied"])
def test_components_mix_as_in_scipy(kind, rng):
    truth = random_truth(rng, kind, classes=6)
    x, shares = np.float32(truth.rows(rng, conformance.ROWS)[0]), np.array([[0.3, 0.7], [0.5, 0.5], [1, 0]])
    expected = special.logsumexp(truth.log_likelihood(x).reshape(-1, 3, 2), axis=2, b=shares)
    for found in on_each_set(
        conformance.mixed, x, truth.model(), jnp.log(jnp.float32(shares)), missing=False
    ):
        assert_allclose(found["log_likelihood"], expected, rtol=1e-5)
        assert_allclose(found["posterior"], special.softmax(expected - [0, 0.05, 0.1], axis=1), atol=1e-5)


@pytest.mark.parametrize("rows_dtype", [np.float32, np.uint8])
def test_numpy_rows_are_read_where_they_lie(rows_dtype, each_library, rng):
    model, size = random_truth(rng).model(), 4 * 70_001
    memory = rng.uniform(0, 4, size + 200).astype(rows_dtype)
    for past_boundary in 0, 1, 4, 15:
        start = -memory.ctypes.data % 64 // memory.itemsize + past_boundary
        x = memory[start : start + size].reshape(-1, 4)
        expected = np.asarray(bj.log_evidence(model, jnp.array(x)))
        found = bj.log_evidence(model, x)
        memory[:] = memory[::-1]  # The call must have finished with the rows.
        assert_array_equal(found, expected)


def test_a_large_fit_on_the_host_is_summed_in_float64(each_library, rng):
    x, y = rng.normal(1e6, 1, (2**18 + 1, 16))[1:], rng.integers(2, size=2**18)
    weights = rng.integers(3, size=len(y))
    found = bj.moments(x, y, 2, weights=weights)
    assert_allclose(found.means[1], np.average(x[y == 1], 0, weights[y == 1]), rtol=1e-13)
    covariance = np.cov(x[y == 1].T, fweights=weights[y == 1], ddof=0)
    assert_allclose(found.scatter[1] / found.counts[1], covariance, atol=1e-10)
    x[5, 3] = np.inf
    with pytest.raises(ValueError, match="x is inf in row 5"):
        bj.moments(x, y, 2)


GOOD = {
    "x": np.zeros((5, 4), np.float32),
    "means": np.zeros((3, 4), np.float32),
    "mean_remainders": np.zeros((3, 4), np.float32),
    "factors": np.ones((3, 4), np.float32),
    "used": np.ones(4, bool),
    "log_priors": np.float32([0, 1, 0]),
}


def call_handler(operands, rows=5, operation="quadratic"):
    assert library.why_unusable("cpu") is None
    handler = jax.ffi.ffi_call(library.target_name(NAMES[0], "cpu"), jax.ShapeDtypeStruct((rows,), np.int32))
    given = {name: value for name, value in operands.items() if value is not None}
    return handler(
        *given.values(), operation=operation, inputs=" ".join(given), outputs="action", flags=""
    ).tolist()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"x": np.zeros((5, 3), np.float32)}, {}, "means has the wrong shape"),
        ({"x": np.zeros((5, 4), np.complex64)}, {}, "a dtype that no kernel reads"),
        ({"factors": np.ones((2, 4), np.float32)}, {}, "factors has the wrong shape"),
        ({"factors": np.ones((3, 4), np.int32)}, {}, "factors has the wrong dtype"),
        ({"used": None}, {}, "used is missing"),
        ({"log_priors": np.zeros((4, 3), np.float32)}, {}, "log_priors has the wrong shape"),
        ({"loss": np.zeros((3, 2), np.float32)}, {}, "loss must have a column for each class"),
        ({}, {"rows": 6}, "action has the wrong shape"),
        ({}, {"operation": "cubic"}, "cubic is no operation"),
    ],
)
def test_operands_that_do_not_fit_give_an_error(changes, options, message):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        call_handler(GOOD | changes, **options)
    assert call_handler(GOOD) == [1] * 5
