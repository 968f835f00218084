"""Monte Carlo on the CPU kernels, against the closed form for Gaussian noise, and under transformations."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from bayes_jax._scoring.inputs import Options, run
from tests.instruction_sets import on_each_set
from tests.oracles import random_truth, with_gaps

KEY = jax.random.key(0)


def assert_matches_the_closed_form(truth, x, std, samples):
    options = Options(None, True, bj.gaussian_noise(std), KEY, samples, None, always_sample=True)
    noise, outputs = std[..., None] ** 2 * np.eye(x.shape[1]), ["log_likelihood", "posterior", "stderr"]
    expected = truth.partial_log_likelihood(x, noise), truth.partial_posterior(x, noise)
    for log_likelihood, posterior, stderr in on_each_set(run, outputs, truth.model(), x, None, options):
        assert_allclose(log_likelihood, expected[0], atol=6 / samples**0.5)
        assert (abs(posterior - expected[1]) <= 5 * stderr + 1e-5).all()


@pytest.mark.parametrize(
    ("features", "classes", "kind"), [(1, 2, "full"), (5, 17, "full"), (12, 1, "tied"), (20, 3, "full")]
)
def test_shapes_around_the_edges_of_blocks_and_lanes(features, classes, kind, rng):
    truth = random_truth(rng, kind, classes, features)
    x = np.float32(with_gaps(rng, truth.rows(rng, 9)[0]))
    assert_matches_the_closed_form(truth, x, np.float32(rng.uniform(0, 2, x.shape)), 10_001)


def test_more_classes_than_a_thread_fits_at_once(x64, rng):
    truth = random_truth(rng, classes=70, features=33)
    x = with_gaps(rng, truth.rows(rng, 2)[0])
    assert_matches_the_closed_form(truth, x, rng.uniform(0, 1, x.shape), 3000)


def test_gaps_in_ill_conditioned_classes(rng):
    """Their covariances are singular in float32, so the kernel must never form them."""
    truth = random_truth(rng, condition=1e8, spread=0.0)
    x = np.float32(truth.rows(rng, 9)[0])
    x[np.arange(9), np.arange(9) % 4] = np.nan
    options = {"noise": bj.laplace_noise(0.0), "key": KEY, "missing": True}
    for found in on_each_set(bj.log_likelihood, truth.model(), x, num_samples=2**16, **options):
        assert_allclose(found, truth.partial_log_likelihood(x), rtol=1e-3, atol=0.02)


def test_a_row_gets_the_same_bits_in_any_batch_and_place(rng):
    """Its neighbors in the lanes hide other features, and the whole batch makes tasks that threads share."""
    truth, keys = random_truth(rng), jax.random.split(KEY, 600)
    x = np.float32(with_gaps(rng, truth.rows(rng, 600)[0]))

    def results(rows):
        options = {"noise": bj.student_t_noise(3.0, 0.7), "missing": True, "num_samples": 300}
        return on_each_set(bj.log_likelihood, truth.model(), x[rows], key=keys[rows], **options)

    whole = results(np.arange(600))
    for size in 0, 1, 600:
        rows = rng.permutation(600)[:size]
        for found, expected in zip(results(rows), whole, strict=True):
            assert_array_equal(found, expected[rows], strict=True)


def test_maps_derivatives_exports_and_streams(rng):
    truth, keys = random_truth(rng), jax.random.split(KEY, 40)
    model, x = truth.model(), np.float32(with_gaps(rng, truth.rows(rng, 40)[0]))
    options = {"noise": bj.laplace_noise(0.7), "missing": True, "num_samples": 64}

    def evidence(x, keys):
        return bj.log_evidence(model, x, key=keys, **options)

    def with_gradient(x):
        found, pull_back = jax.vjp(functools.partial(evidence, keys=keys), x)
        return found, *pull_back(np.ones(40, np.float32))

    expected, gradient = jax.jit(with_gradient)(x)
    with bj.kernels("native"):
        mapped = jax.jit(jax.vmap(evidence))
        assert mapped.lower(x, keys).as_text().count('operation = "quadratic_sampled"') == 1
        assert_allclose(mapped(x, keys), expected, atol=1e-4)
        assert_allclose(jax.jit(with_gradient)(x)[1], gradient, atol=1e-4)
        exported = jax.export.export(jax.jit(evidence))(x, keys)
        assert "quadratic_sampled" not in exported.mlir_module()
        streamed = bj.stream(model, x, chunk_rows=20, key=keys, **options)
        assert_allclose(np.concatenate([chunk.log_evidence for chunk in streamed]), expected, atol=1e-4)


def test_draws_that_the_kernels_cannot_repeat_are_declined(rng):
    model, x = random_truth(rng).model(), np.zeros((1, 4), np.float32)
    with (
        jax.threefry_partitionable(False),
        bj.kernels("native"),
        pytest.raises(ValueError, match="No native"),
    ):
        bj.posterior(model, x, noise=bj.laplace_noise(1.0), key=KEY)
