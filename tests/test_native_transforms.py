"""JAX's transformations of calls that go to the native kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from bayes_jax._scoring import engine
from tests.oracles import random_truth, stack, with_gaps


@pytest.fixture(autouse=True)
def _native():
    with bj.kernels("native"):
        yield


def test_a_map_over_rows_and_their_settings_is_one_call(rng):
    truth = random_truth(rng)
    x, loss = np.float32(with_gaps(rng, truth.rows(rng, 64)[0])), np.float32(rng.random((64, 2, 3)))
    model = truth.model()
    mapped = jax.jit(jax.vmap(lambda x, loss: bj.decide(model, x, bj.min_risk(loss), missing=True)))
    assert "while" not in mapped.lower(x, loss).as_text()
    assert_array_equal(
        mapped(x, loss), np.einsum("nac,nc->na", loss, truth.partial_posterior(x)).argmin(axis=1)
    )


@pytest.mark.parametrize("rows", [5, 300])
def test_nested_maps_over_models_and_batches(rows, rng):
    truths, x = [random_truth(rng) for _ in range(2)], np.float32(rng.normal(size=(3, rows, 4)))
    models, expected = stack([truth.model() for truth in truths]), [truth.posterior(x) for truth in truths]
    assert_allclose(jax.vmap(jax.vmap(bj.posterior, (None, 0)), (0, None))(models, x), expected, atol=1e-5)
    found = jax.vmap(jax.vmap(bj.posterior, (0, None)), (None, 0), 1)(models, x)
    assert_allclose(found, expected, atol=1e-5)
    assert jax.vmap(bj.posterior, (0, None))(jax.tree.map(lambda leaf: leaf[:0], models), x).shape == (
        0,
        3,
        rows,
        3,
    )


def test_maps_over_priors_and_outlier_levels(rng):
    truth = random_truth(rng)
    model, x, priors = (
        truth.model(),
        np.float32(truth.rows(rng, 64)[0]),
        np.float32(rng.dirichlet([1, 1, 1], 2)),
    )
    found = jax.vmap(lambda priors: bj.posterior(model, x, priors=priors))(priors)
    assert_allclose(found, [truth.posterior(x, prior) for prior in priors], atol=1e-5)
    actions = jax.vmap(lambda level: bj.decide(model, x, bj.min_risk(outlier_level=level)))(
        jnp.array([1e-9, 1 - 1e-6])
    )
    assert (actions == bj.OUTLIER).sum(axis=1).tolist() == [0, 64]


def test_scan_and_second_derivatives(rng):
    truth = random_truth(rng)
    model, x = truth.model(), np.float32(rng.normal(size=(3, 4)))
    _, found = jax.lax.scan(lambda _, row: (None, bj.log_likelihood(model, row)), None, x)
    assert_allclose(found, truth.log_likelihood(x), rtol=1e-5)
    curvature = jax.jit(jax.hessian(bj.log_likelihood, 1))(model, x[0])
    assert_allclose(curvature, -np.linalg.inv(truth.dense), atol=1e-5)


def test_a_map_over_fits(rng):
    x, y = np.float32(rng.normal(size=(2, 64, 4))), np.arange(64) % 2
    found = jax.jit(jax.vmap(lambda x: bj.fit_gaussian(x, y, num_classes=2).covariances[1]))(x)
    assert_allclose(found, [np.cov(rows[1::2].T) for rows in x], atol=1e-5)


def test_numpy_rows_are_never_joined_in_memory(rng, monkeypatch):
    sizes, score = [], engine._score

    def measured(*arguments):
        sizes.append(score.lower(*arguments).compile().memory_analysis().temp_size_in_bytes)
        assert arguments[4].middle.ctypes.data % 64 == 0
        return score(*arguments)

    monkeypatch.setattr(engine, "_score", measured)
    bj.decide(random_truth(rng).model(), np.zeros((70_002, 4), np.float32)[1:])
    assert sizes[0] < 10_000


def test_a_map_over_costs_with_wide_numpy_rows(rng):
    model = bj.gaussian([[0.0] * 784, [0.1] * 784], 1.0, covariance_type="tied_spherical")
    x = np.float32(rng.normal(0.05, 1, (100, 784)))
    found = jax.vmap(lambda cost: bj.decide(model, x, bj.min_risk(reject_cost=cost)))(jnp.array([0.0, 0.5]))
    assert_array_equal(found, [np.full(100, bj.REJECT), x.mean(axis=1) > 0.05])


@pytest.mark.parametrize("priors", [None, np.full((70_001, 3), 1 / 3, np.float32)], ids=["read", "joined"])
def test_numpy_rows_compile_once_wherever_they_start(priors, rng):
    model, memory = random_truth(rng).model(), np.float32(rng.normal(size=4 * 70_001 + 16))
    programs = set()
    for start in range(16):
        x = memory[start : start + 4 * 70_001].reshape(-1, 4)
        assert_array_equal(*(bj.log_evidence(model, rows, priors=priors) for rows in (x, jnp.array(x))))
        programs.add(engine._score._cache_size())
    assert len(programs) == 1


def test_rows_that_bring_more_than_the_memory_budget_are_declined(rng):
    model, x = random_truth(rng).model(), np.zeros((2, 4), np.float32)
    rule = bj.min_risk(np.ones((2, 2000, 3), np.float32))
    assert bj.decide(model, x, rule).tolist() == [0, 0]
    with pytest.raises(ValueError, match="No native kernel serves"):
        bj.decide(model, x, rule, memory_budget=2**22)
