"""Error bars on what was measured, of which the features are combinations: differences of five bands."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

import bayes_jax as bj
from tests.oracles import Truth, all_finite, directional_difference, random_truth
from tests.scores import scores

DIFFERENCES = np.eye(5, 4) - np.eye(5, 4, -1)
KEY = jax.random.key(0)


def projected_log_likelihood(truth, x, std):
    """Projects each row, and the classes, on the directions that no lost band or gap touches."""
    for row, errors in zip(x, std, strict=True):
        is_lost = np.isinf(errors)
        basis = linalg.null_space(np.r_[DIFFERENCES[is_lost], np.eye(4)[np.isnan(row)], np.zeros((1, 4))])
        roots = DIFFERENCES[~is_lost] * errors[~is_lost, None]
        projected = Truth(
            truth.means @ basis, basis.T @ (truth.dense + roots.T @ roots) @ basis, truth.priors
        )
        yield (
            projected.log_likelihood(np.nan_to_num(row) @ basis) if basis.size else np.zeros(len(truth.means))
        )


def observe(rng, x, share=0.3):
    """A lost band holds 0 in the place of about 20."""
    std = np.where(rng.random((len(x), 5)) < share, np.inf, rng.uniform(0, 0.5, (len(x), 5)))
    return x + np.where(np.isinf(std), -20, rng.normal(size=std.shape) * std) @ DIFFERENCES, std


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_a_lost_band_is_integrated_out(covariance_type, rng):
    truth = random_truth(rng, covariance_type)
    x, std = observe(rng, truth.rows(rng, 100)[0])
    x[rng.random(x.shape) < 0.1], std[0], std[1] = np.nan, np.inf, 0
    noise = bj.gaussian_noise(std, mixing=DIFFERENCES)
    found = scores(["log_likelihood", "posterior"], truth.model(), x, noise=noise, missing=True)
    assert_allclose(found.log_likelihood, list(projected_log_likelihood(truth, x, std)), rtol=2e-5, atol=5e-5)
    assert_allclose(found.posterior[0], truth.priors, atol=1e-5)


@pytest.mark.parametrize("large", [100, 1e4, 1e30])
def test_a_large_error_bar_spoils_no_other(large, rng):
    truth = random_truth(rng)
    truth = truth._replace(means=truth.means / 10, covariances=truth.covariances / 100)
    x, std = observe(rng, truth.rows(rng, 100)[0] * 10)
    x, std = x / 10, std / 10
    noise = bj.gaussian_noise(np.minimum(std, large), mixing=DIFFERENCES)
    expected = np.exp(list(projected_log_likelihood(truth, x, std))) * truth.priors
    assert_allclose(
        bj.posterior(truth.model(), x, noise=noise), expected / expected.sum(axis=1, keepdims=True), atol=2e-3
    )


def test_finite_error_bars_are_a_covariance(rng):
    truth, std = random_truth(rng), rng.uniform(0, 1, 5)
    x, roots = truth.rows(rng, 100)[0], DIFFERENCES * std[:, None]
    noise, expected = bj.gaussian_noise(std, mixing=DIFFERENCES), truth.partial_posterior(x, roots.T @ roots)
    assert_allclose(bj.posterior(truth.model(), x, noise=noise), expected, atol=1e-5)
    assert_allclose(bj.posterior(bj.add_noise(truth.model(), noise), x), expected, atol=1e-5)
    sampled = bj.monte_carlo_posterior(truth.model(), x[:5], noise, KEY)
    assert (abs(sampled.posterior - expected[:5]) < 5 * sampled.stderr + 1e-5).all()


def test_sampling_refuses_a_lost_band(rng):
    noise = bj.gaussian_noise([0.1, np.inf, 0.1, 0.1, 0.1], mixing=DIFFERENCES)
    with pytest.raises(ValueError, match="Monte Carlo needs finite error bars"):
        bj.monte_carlo_posterior(random_truth(rng).model(), np.zeros(4), noise, KEY)


def test_units_names_and_bad_error_bars(rng):
    truth, units = random_truth(rng), np.array([2e-19, 3e19, 1e-3, 1])
    x, std = observe(rng, truth.rows(rng, 100)[0])
    std[4, 2] = np.nan
    expected = bj.posterior(truth.model(), x, noise=bj.gaussian_noise(std, mixing=DIFFERENCES))
    assert np.flatnonzero(np.isnan(expected).any(axis=1)).tolist() == [4]
    scaled = Truth(truth.means * units, truth.covariances * np.outer(units, units), truth.priors).model()
    mixing = pd.DataFrame(DIFFERENCES * units, list("ugriz"), list("abcd"))[list("cadb")]
    noise = bj.gaussian_noise(pd.DataFrame(std, columns=list("ugriz"))[list("zgiru")], mixing=mixing)
    assert_allclose(
        bj.posterior(scaled, pd.DataFrame(x * units, columns=list("abcd")), noise=noise), expected, atol=1e-4
    )


def test_gradients(x64, rng):
    truth = random_truth(rng)
    x, std = observe(rng, truth.rows(rng, 20)[0])

    def total(x, std, means):
        noise = bj.gaussian_noise(std, mixing=DIFFERENCES)
        return bj.log_evidence(bj.gaussian(means, truth.covariances), x, noise=noise).sum()

    point = [x, std, truth.means]
    direction = [rng.normal(size=parameter.shape) for parameter in point]
    gradients = jax.jit(jax.grad(total, (0, 1, 2)))(*point)
    assert all_finite(gradients)
    slope = sum(
        (np.asarray(gradient) * step).sum() for gradient, step in zip(gradients, direction, strict=True)
    )
    assert_allclose(slope, directional_difference(total, point, direction), rtol=1e-5)


def test_fits_and_imputation_see_through_lost_bands(auto, rng):
    truth = random_truth(rng, classes=2)
    true, y = truth.rows(rng, 4000)
    x, std = observe(rng, true, 0.2)
    noise, clean = bj.gaussian_noise(std, mixing=DIFFERENCES), bj.fit_gaussian(true, y)
    model, single = (
        bj.fit_gaussian(x, y, noise=noise, ddof=0),
        bj.fit_mixture(x, y, 1, KEY, noise=noise, shrinkage=0),
    )
    assert_allclose(model.means, clean.means, atol=0.1)
    assert_allclose(model.covariances, clean.covariances, atol=0.2)
    assert_allclose(single.covariances[:, 0], model.covariances, atol=1e-3)
    found = bj.impute(truth.model(), x, noise=noise)
    assert_allclose(np.std((true - found.mean) / found.std), 1, atol=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"std": np.ones(4), "mixing": DIFFERENCES}, r"std \(..., k\)"),
        ({"covariance": np.eye(5), "mixing": DIFFERENCES}, "no covariance"),
        ({"std": 1.0, "mixing": DIFFERENCES * np.nan}, "NaN"),
        ({"std": 1.0, "mixing": DIFFERENCES.T}, "a column for each of 4 features"),
    ],
)
def test_bad_arguments(options, message, rng):
    with pytest.raises(ValueError, match=message):
        bj.decide(random_truth(rng).model(), np.zeros(4), noise=bj.gaussian_noise(**options))
