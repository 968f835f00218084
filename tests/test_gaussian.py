"""Building Gaussian models, and new models from old."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayes_jax as bj
from tests.oracles import TYPES, Truth, densify, random_covariance, random_truth, stack

EYE, MEANS = np.eye(2), np.array([[0.0, 0.0], [1.0, 1.0]])
BAD_PARAMETERS = {
    "indefinite": (MEANS, [EYE, [[1, 2], [2, 1]]], "not positive definite"),
    "asymmetric": (MEANS, [EYE, [[1, 0.5], [0.1, 1]]], "not symmetric"),
    "singular": (MEANS, [EYE, [[1, 1], [1, 1]]], "singular"),
    "negative": (MEANS, [EYE, -EYE], "not positive definite"),
    "infinite": (MEANS, [EYE, [[np.inf, 0], [0, 1]]], "NaN or infinity"),
    "NaN mean": ([[0, 0], [np.nan, 1]], [EYE, EYE], "mean of"),
}


@pytest.mark.parametrize("covariance_type", TYPES)
def test_attributes_give_the_parameters_back(covariance_type, rng):
    truth = random_truth(rng, covariance_type, classes=3, features=3)
    traced = jax.jit(lambda *parameters: Truth(*parameters, covariance_type).model())(*truth[:3])
    for model in (truth.model(), traced):
        assert (model.num_classes, model.num_features, model.labels) == (3, 3, (0, 1, 2))
        assert model.covariance_type == covariance_type
        assert model.covariances.shape == np.shape(truth.covariances)
        for got, expected in zip((model.means, model.covariances, model.priors), truth, strict=False):
            assert_allclose(got, expected, rtol=1e-5, atol=1e-6)
    assert_allclose(stack([traced, traced]).covariances[1], truth.covariances, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("case", BAD_PARAMETERS)
def test_bad_parameters_raise_or_give_invalid(case):
    means, covariances, message = BAD_PARAMETERS[case]
    with pytest.raises(ValueError, match=message) as error:
        bj.gaussian(means, covariances, labels=["good", "bad"])
    assert "'bad'" in str(error.value)
    model = jax.jit(bj.gaussian)(jnp.array(means, float), jnp.array(np.array(covariances), float))
    assert_array_equal(bj.decide(model, MEANS), bj.INVALID)
    assert np.isnan(bj.log_likelihood(model, MEANS)).all()


def test_singular_float32_matrices_are_caught_although_they_factor(rng):
    thin = rng.normal(size=(200, 1, 5, 4)).astype(np.float32)
    covariances = thin @ thin.mT
    assert np.isfinite(jnp.linalg.cholesky(covariances)).all(axis=(1, 2, 3)).sum() > 20
    actions = jax.vmap(lambda c: bj.decide(bj.gaussian(np.zeros((1, 5)), c), np.ones(5)))(covariances)
    assert_array_equal(actions, bj.INVALID)
    for covariance in covariances:
        with pytest.raises(ValueError, match="singular"):
            bj.gaussian(np.zeros((1, 5)), covariance)


def test_near_perfect_correlation_needs_x64():
    truth = Truth(MEANS, np.array([EYE, [[1, 1 - 1e-9], [1 - 1e-9, 1]]]), np.array([0.5, 0.5]))
    with pytest.raises(ValueError, match="needs x64"):
        truth.model()
    with jax.enable_x64(True):
        x = np.array([[0.3, 0.3002]])
        assert_allclose(bj.posterior(truth.model(), x), truth.posterior(x), atol=1e-6)


def test_extreme_units_work_or_are_refused():
    model = bj.gaussian(MEANS * [1e-25, 1e25], [np.diag([1e-50, 1e50])] * 2)
    assert_allclose(bj.posterior(model, [0.0, 0.0]), [1 / (1 + np.exp(-1)), 1 / (1 + np.e)], rtol=1e-5)
    with pytest.raises(ValueError, match="column 1 is beyond the range"):
        bj.gaussian(MEANS, [1, 1e-90], covariance_type="tied_diag")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": [1.5, -0.5]}, "class 1 is -0.5"),
        ({"priors": [np.nan, 0.5]}, "class 0 is nan"),
        ({"priors": [1.0]}, "each of 2 classes"),
        ({"priors": [0.2, 0.2]}, "sum to 0.4"),
        ({"priors": {"a": 0.5, "b": 0.5}}, "labels are"),
        ({"labels": ["a", "a"]}, "distinct"),
        ({"labels": ["a"]}, "2 entries"),
        ({"covariance_type": "tied"}, r"must have shape \(2, 2\)"),
        ({"covariance_type": "banded"}, "must be one of"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        bj.gaussian(MEANS, [EYE, EYE], **options)


@pytest.mark.parametrize("priors", [[1.5, -0.5], [0.2, 0.2], [0.0, 0.0]])
def test_bad_traced_priors_give_invalid(priors):
    decide = jax.jit(lambda priors: bj.decide(bj.gaussian(MEANS, [EYE, EYE]), MEANS, priors=priors))
    assert_array_equal(decide(jnp.array(priors)), bj.INVALID)


def test_priors_that_round_and_priors_by_name():
    tenths = bj.gaussian(np.arange(10.0)[:, None], 1.0, [0.1] * 10, covariance_type="tied_spherical")
    assert_allclose(tenths.priors, 0.1, rtol=1e-6)
    model = bj.gaussian(MEANS, [EYE, EYE], labels=["a", "b"])
    for priors in ({"b": 0.75, "a": 0.25}, pd.Series(list("bbba")).value_counts(normalize=True)):
        assert_allclose(bj.with_priors(model, priors).priors, [0.25, 0.75], rtol=1e-6)


def test_from_cholesky(rng):
    truth = random_truth(rng)
    factors, x = np.linalg.cholesky(truth.dense), truth.rows(rng, 20)[0]
    for build in (bj.gaussian_from_cholesky, jax.jit(bj.gaussian_from_cholesky)):
        model = build(truth.means, factors * [1, -1, 1, 1], truth.priors)
        assert_allclose(bj.log_likelihood(model, x), truth.log_likelihood(x), rtol=1e-5)
    with pytest.raises(ValueError, match="class 0 must be finite and lower triangular"):
        bj.gaussian_from_cholesky(truth.means, factors.mT)
    assert bj.decide(jax.jit(bj.gaussian_from_cholesky)(truth.means, factors.mT), x[0]) == bj.INVALID


@pytest.mark.parametrize("covariance_type", TYPES)
def test_marginalize_and_project(covariance_type, x64, rng):
    truth, keep, matrix = random_truth(rng, covariance_type), [3, 1], rng.normal(size=(4, 2))
    x = truth.rows(rng, 10)[0]
    for transform, linear in (
        (lambda m: bj.marginalize(m, keep), np.eye(4)[:, keep]),
        (lambda m: bj.project(m, matrix), matrix),
    ):
        expected = Truth(truth.means @ linear, linear.T @ truth.dense @ linear, truth.priors)
        for model in (transform(truth.model()), jax.jit(transform)(truth.model())):
            assert_allclose(model.means, expected.means, atol=1e-12)
            assert_allclose(
                densify(model.covariances, model.covariance_type, 3, 2), expected.dense, atol=1e-12
            )
            assert model.covariance_type.startswith("tied") == covariance_type.startswith("tied")
        assert_allclose(bj.posterior(model, x @ linear), expected.posterior(x @ linear), atol=1e-12)


def test_marginalize_and_project_refuse_nonsense(rng):
    model = random_truth(rng).model()
    for keep, message in (([4], "0 to 3"), ([-1], "0 to 3"), ([1, 1], "distinct"), ([], "at least one")):
        with pytest.raises(ValueError, match=message):
            bj.marginalize(model, keep)
    with pytest.raises(ValueError, match="linearly independent"):
        bj.project(model, np.ones((4, 2)))
    with pytest.raises(ValueError, match=r"shape \(4, k\)"):
        bj.project(model, np.ones((2, 4)))
    assert_array_equal(bj.marginalize(model, [True, False, False, True]).means, model.means[:, [0, 3]])


@pytest.mark.parametrize("covariance_type", TYPES)
def test_samples_follow_the_model(covariance_type, rng):
    truth = random_truth(rng, covariance_type)._replace(priors=np.array([0.3, 0.0, 0.7]))
    x, y = map(np.asarray, bj.sample(truth.model(), jax.random.key(1), 20_000))
    assert not (y == 1).any()
    assert stats.binomtest((y == 0).sum(), len(y), 0.3).pvalue > 1e-3
    for index in (0, 2):
        white = np.linalg.solve(
            np.linalg.cholesky(truth.dense[index]), (x[y == index] - truth.means[index]).T
        )
        assert_allclose(np.cov(white), np.eye(4), atol=0.06)
        assert stats.kstest(white.ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize("seed", range(5))
def test_posteriors_do_not_change_under_an_affine_map(seed, x64):
    rng = np.random.default_rng(seed)
    truth = random_truth(rng)
    matrix = random_covariance(rng, 4, 1e3) * 10.0 ** rng.integers(-6, 6, 4)
    shift = rng.normal(size=4)
    moved = Truth((truth.means + shift) @ matrix, matrix.T @ truth.dense @ matrix, truth.priors)
    x = truth.rows(rng, 50)[0]
    assert_allclose(
        bj.posterior(moved.model(), (x + shift) @ matrix), bj.posterior(truth.model(), x), atol=1e-7
    )


def test_a_model_prints_in_one_line_and_a_rule_with_what_it_was_given():
    model = bj.gaussian(MEANS, [EYE, EYE], labels=["a", "b"])
    assert repr(model) == "Gaussian(labels=['a', 'b'], num_features=2, covariance_type='full')"
    assert "'means': (2, 2)" in repr(jax.tree.map(np.shape, model))
    assert repr(bj.min_risk(action_labels=["x", "y"])) == "MinRisk(action_labels=('x', 'y'))"
