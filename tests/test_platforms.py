"""What can be checked of GPUs and TPUs without one: lowering, export, and the last rows of large batches."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import bayes_jax as bj
from bayes_jax._estimator.batches import score_in_batches
from bayes_jax._kernels.memory import devices
from bayes_jax._kernels.numerics import units
from tests.oracles import random_tables, random_truth, with_gaps

pytestmark = pytest.mark.usefixtures("auto")

KEY = jax.random.key(0)
RULE = bj.min_risk(np.arange(60.0).reshape(20, 3) % 7, reject_cost=0.2, outlier_level=0.01)
LABELS = np.arange(2000) % 3


def mixed(model):
    parts = [
        (range(19), bj.bernoulli(np.full((3, 19), 0.5))),
        ([19], bj.categorical(np.full((1, 3, 4), 0.25))),
    ]
    return bj.independent([*parts, (range(20, 40), bj.student_t(model.means, model.covariances, 5.0))])


def tied(model):
    return bj.gaussian(model.means, model.covariances[0], covariance_type="tied")


def two(model):
    return bj.gaussian(model.means[:2], model.covariances[:2])


CALLS = {
    "classify": lambda m, x: [bj.classify(variant, x, RULE, posterior=True) for variant in (m, tied(m))],
    "gradient": jax.grad(lambda m, x: bj.log_evidence(m, jnp.tile(x, (9, 1))).sum()),
    "gaps": lambda m, x: [bj.posterior(m, x, missing=True), bj.posterior(m, x, noise=bj.gaussian_noise(x))],
    "sampling": lambda m, x: [
        bj.monte_carlo_posterior(m, x, bj.laplace_noise(1.0), KEY),
        bj.sample(m, KEY, 9),
    ],
    "families": lambda m, x: bj.classify(mixed(m), jnp.tile(x, 2), RULE, missing=True),
    "rules": lambda m, x: [
        bj.apply_rule(bj.min_risk(RULE.loss), x[:, :3]),
        bj.conditional_risk(RULE.loss, x[:, :3]),
    ],
    "fits": lambda m, x: [
        bj.fit_gaussian(x, LABELS, num_classes=3, shrinkage="auto", missing=True),
        bj.fit_predictive(x, LABELS, num_classes=3),
        bj.fit_independent(x, LABELS, num_classes=3, categorical=[0], num_categories=2),
    ],
    "bounds": lambda m, x: [
        bj.error_bounds(m),
        bj.bayes_error(m, key=KEY),
        jax.grad(lambda m: bj.bayes_error(two(m)).value)(m),
    ],
    "design": lambda m, x: [
        bj.optimize_projection(m, 2),
        bj.select_features(m, 2),
        bj.project(m, x[:20, :2]),
    ],
    "criteria": lambda m, x: [
        bj.roc(two(m)),
        bj.minimax(m, key=KEY),
        bj.constrained_risk(two(m), None, 0, 0.1),
    ],
    "geometry": lambda m, x: [
        bj.whitening(m),
        bj.decision_boundary(two(m)),
        bj.expected_performance(m, RULE, key=KEY),
    ],
}


def faults(text):
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", text)
    assert products
    return [line for line in products if line.count("HIGHEST") != 2] + re.findall(
        r"@\w*callback|stablehlo.send", text
    )


def wide_bitcasts(text):
    """A TPU emulates float64, and refuses to take its bits."""
    return re.findall(r"bitcast_convert.*f64>", text)


@pytest.mark.parametrize("name", CALLS)
def test_lowering_has_full_precision_no_callback_and_no_float64(name, rng):
    traced = jax.jit(CALLS[name]).trace(
        random_truth(rng, features=20).model(), jax.ShapeDtypeStruct((2000, 20), np.float32)
    )
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert faults(text) == []
    assert "f64>" not in text
    assert wide_bitcasts(text) == []


def test_float64_lowers_for_a_tpu_without_its_bits(x64, rng):
    def calls(model, x):
        return bj.impute(model, x, noise=bj.gaussian_noise(x)), bj.posterior(model, x, missing=True)

    traced = jax.jit(calls).trace(random_truth(rng).model(), np.zeros((1, 4)))
    assert wide_bitcasts(traced.lower(lowering_platforms=("tpu",)).as_text()) == []
    assert wide_bitcasts(jax.jit(units.exponents_of).lower(np.ones(1)).as_text())
    exponents = np.arange(-1022, 1024, dtype=np.int32)
    powers = np.ldexp(1.0, exponents)
    assert_array_equal(jax.jit(units.powers_by_lookup)(exponents), powers)
    values = np.concatenate([powers, -1.999 * powers, [0, np.inf, np.nan]])
    assert_array_equal(
        jax.jit(units.exponents_by_search)(values), [*exponents, *exponents, -1023, 1024, 1024]
    )


def test_what_needs_float64_leaves_a_tpu_or_says_why_it_cannot(x64, monkeypatch):
    model = bj.gaussian(np.eye(2, 13), [1.0, 2.0], covariance_type="spherical")
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.raises(ValueError, match=r"complex128.*default_device"):
        bj.bayes_error(model)
    with jax.default_device("cpu"):
        assert devices.has_float64()

    def report_the_device(model, rows, missing):
        return np.full(rows.shape[0], jax.default_device.value)

    assert score_in_batches(report_the_device, model, np.full(13, np.inf), np.zeros((1, 13))) == ["cpu"]


def test_that_check_finds_a_default_product_and_a_callback():
    def careless(x):
        jax.debug.print("{}", x)
        return x @ x

    assert len(faults(jax.jit(careless).lower(np.eye(2)).as_text())) == 2


def test_a_decision_function_survives_export(rng):
    truth, loss = random_truth(rng, features=30), rng.uniform(size=(4, 3))
    model, rule, x = truth.model(), bj.min_risk(loss), truth.rows(rng, 3000)[0].astype(np.float32)
    exported = jax.export.export(
        jax.jit(lambda x: bj.decide(model, x, rule)), platforms=("cpu", "cuda", "tpu")
    )(x)
    restored = jax.export.deserialize(exported.serialize())
    assert_array_equal(restored.call(x), (truth.posterior(x) @ loss.T).argmin(axis=1))


def test_an_export_may_leave_the_number_of_rows_open(rng):
    truth = random_truth(rng)

    def classify(x, priors):
        return bj.classify(truth.model(), x, priors=priors, missing=True, posterior=True, memory_budget=10**5)

    (rows,) = jax.export.symbolic_shape("rows")
    shapes = (jax.ShapeDtypeStruct((rows, width), np.float32) for width in (4, 3))
    exported = jax.export.export(jax.jit(classify), platforms=("cpu", "cuda", "tpu"))(*shapes)
    restored = jax.export.deserialize(exported.serialize())
    for count in (1, 777):
        x, priors = with_gaps(rng, truth.rows(rng, count)[0]), rng.dirichlet(np.ones(3), count)
        expected = special.softmax(truth.partial_log_likelihood(x) + np.log(priors), axis=1)
        result = restored.call(np.float32(x), np.float32(priors))
        assert_allclose(np.exp(result.log_posterior), expected, atol=1e-5)
        assert_array_equal(result.action, expected.argmax(axis=1))


@pytest.mark.parametrize("path", ["few", "many", "tied", "gaps", "error bars", "codes"])
def test_the_last_rows_of_a_large_batch(path, rng):
    """Batched GPU solvers have gone wrong past 2²⁰ matrices."""
    truth = random_truth(
        rng, "tied" if path == "tied" else "full", features={"few": 4, "many": 40}.get(path, 10)
    )
    truth = random_tables(rng) if path == "codes" else truth
    x, options = truth.rows(rng, 257)[0], {}
    if path == "gaps":
        x, options = with_gaps(rng, x), {"missing": True}
    expected = (
        truth.posterior(x)
        if path == "codes"
        else truth.partial_posterior(x, 0.25 * np.eye(10) if path == "error bars" else 0)
    )
    repeats = 4100
    if path == "error bars":
        options = {"noise": bj.gaussian_noise(np.full((repeats * 257, 1), 0.5, np.float32))}
    posterior = np.asarray(
        bj.posterior(truth.model(), jax.device_put(np.tile(np.float32(x), (repeats, 1))), **options)
    )
    assert_allclose(abs(posterior.reshape(repeats, 257, 3) - expected).max(axis=0), 0, atol=1e-4)


@pytest.mark.parametrize("kernels", ["reference", "xla"])
def test_many_narrow_rows_have_the_right_scores_and_gradients(kernels, rng, dtype):
    """Narrow rows make long tiles, whose products one release of jaxlib sums wrongly."""
    truth = random_truth(rng, features=3)
    model, x = truth.model(), truth.rows(rng, 40_960)[0].astype(dtype)
    with bj.kernels(kernels):
        assert_allclose(bj.log_likelihood(model, x), truth.log_likelihood(x), rtol=1e-4, atol=1e-4)
        slopes = jax.jit(jax.grad(lambda x, model: bj.log_likelihood(model, x)[:, 0].sum()))(x, model)
    assert_allclose(slopes, np.linalg.solve(truth.dense[0], (truth.means[0] - x).T).T, rtol=1e-3, atol=1e-3)
