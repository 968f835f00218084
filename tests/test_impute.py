"""The true features behind gaps and noise."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import bayes_jax as bj
from tests.oracles import Truth, all_finite, random_mixtures, random_truth, with_gaps


def expected(components, log_weights, x, noise):
    """By precisions, where the library works with covariances."""
    shares = special.softmax(
        components.partial_log_likelihood(x, noise[..., None] * np.eye(4)) + log_weights, axis=1
    )
    trust = np.where(np.isnan(x), 0, 1 / noise)[:, None]
    precisions = np.linalg.inv(components.dense)[None]
    covariances = np.linalg.inv(precisions + trust[..., None] * np.eye(4))
    pulls = (precisions @ components.means[None, ..., None])[..., 0] + trust * np.nan_to_num(x)[:, None]
    means = (covariances @ pulls[..., None])[..., 0]
    mean = np.einsum("nk,nkj->nj", shares, means)
    spread = np.einsum("nkjj->nkj", covariances) + (means - mean[:, None]) ** 2
    return mean, np.einsum("nk,nkj->nj", shares, spread) ** 0.5


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
@pytest.mark.quick
def test_gaps_and_error_bars_of_any_size(covariance_type, rng):
    truth = random_mixtures(rng, covariance_type)
    x, std = with_gaps(rng, truth.rows(rng, 100)[0]), 10 ** rng.uniform(-4, 2, (100, 4))
    with np.errstate(divide="ignore"):
        log_weights = np.log(truth.priors[:, None] * truth.proportions).ravel()
    found = bj.impute(truth.model(), x, noise=bj.gaussian_noise(std))
    mean, deviation = expected(truth.components, log_weights, x, std**2)
    assert_allclose(found.mean, mean, atol=2e-5)
    assert_allclose(found.std, deviation, rtol=1e-3)


def test_gaps_alone_with_priors_for_each_row(rng):
    truth = random_truth(rng)
    x, priors = np.float32(with_gaps(rng, truth.rows(rng, 100)[0])), rng.dirichlet(np.ones(3), 100)
    found, is_seen = jax.device_get(bj.impute(truth.model(), x, priors=priors)), ~np.isnan(x)
    mean, deviation = expected(truth, np.log(priors), x, np.full(x.shape, 1e-12))
    assert_allclose(found.mean, mean, atol=2e-5)
    assert_allclose(found.std, deviation, atol=2e-5)
    assert_array_equal(found.mean[is_seen], x[is_seen])
    assert not found.std[is_seen].any()


def test_units_origins_constant_columns_and_bad_rows(rng):
    truth, units, origin = random_truth(rng), np.array([2e-19, 3e19, 500, 1]), np.array([0, 0, 1.7e9, 0])
    moved = Truth(truth.means * units + origin, truth.covariances * np.outer(units, units), truth.priors)
    x = with_gaps(rng, truth.rows(rng, 100)[0])
    x[3, 3] = np.inf
    plain, found = bj.impute(truth.model(), x), bj.impute(moved.model(), x * units + origin)
    assert np.flatnonzero(np.isnan(found.mean).any(axis=1)).tolist() == [3]
    assert np.isnan(found.std[3]).all()
    assert_allclose(np.asarray(found.std) / units, plain.std, atol=1e-4)
    assert_allclose(found.mean, np.asarray(plain.mean) * units + origin, rtol=2e-3)
    constant = bj.gaussian([[0.0, 7.0]], [[1.0, 0.0]], covariance_type="diag")
    assert_array_equal(jax.tree.leaves(bj.impute(constant, [np.nan, np.nan])), [[0, 7], [1, 0]])


def test_seen_values_keep_all_their_digits_and_filled_ones_those_of_a_far_origin(rng):
    truth, units, origin = random_truth(rng), np.array([1, 1, 300, 1e7]), np.array([0, 0, 1.7e9, 5e7])
    model = Truth(
        truth.means * units + origin, truth.covariances * np.outer(units, units), truth.priors
    ).model()
    standard = with_gaps(rng, truth.rows(rng, 100)[0])
    x, is_seen = standard * units + origin, ~np.isnan(standard)
    found = bj.impute(model, x)
    assert_array_equal(found.mean[is_seen], x[is_seen])
    assert not found.std[is_seen].any()
    mean, _ = expected(truth, np.log(truth.priors), standard, np.full(x.shape, 1e-12))
    assert_allclose((found.mean - origin) / units, mean, atol=2e-5)
    whole = np.nan_to_num(x).astype(np.int32)
    assert_array_equal(bj.impute(model, whole).mean, whole)


def test_other_blocks_tell_of_the_class():
    size = bj.gaussian([[0.0], [10.0]], 1.0, covariance_type="tied_spherical")
    model = bj.independent([([1], size), ([0], bj.categorical([[[0.8, 0.2], [0.2, 0.8]]]))])
    found = bj.impute(model, [[1, np.nan], [np.nan, np.nan], [5, 0]])
    assert_allclose(found.mean, [[1, 8], [np.nan, 5], [np.nan, np.nan]], rtol=1e-6)
    assert_allclose(found.std[:2, 1], np.sqrt([17, 26]), rtol=1e-6)


def test_the_deviations_are_calibrated_and_differentiable(rng):
    truth = random_truth(rng)
    true = truth.rows(rng, 2000)[0]
    x = with_gaps(rng, true + 0.5 * rng.normal(size=true.shape))
    found = bj.impute(truth.model(), x, noise=bj.gaussian_noise(0.5))
    errors = np.asarray((true - found.mean) / found.std)
    assert_allclose([errors.mean(), errors.var()], [0, 1], atol=0.05)
    gradient = jax.jit(
        jax.grad(lambda model, x: sum(map(jax.numpy.sum, jax.tree.leaves(bj.impute(model, x)))))
    )
    assert all_finite(gradient(truth.model(), x[:100]))


def test_other_families_and_noises_are_refused(rng):
    truth = random_truth(rng)
    with pytest.raises(ValueError, match="needs Gaussian classes"):
        bj.impute(bj.student_t(*truth[:2], 3.0), np.zeros(4))
    with pytest.raises(ValueError, match="no other noise"):
        bj.impute(truth.model(), np.zeros(4), noise=bj.laplace_noise(1.0))
