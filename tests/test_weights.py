"""Weights that are not whole count as their effective number of rows, whatever their scale."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import bayes_jax as bj
from bayes_jax.sklearn import BayesClassifier
from tests.oracles import random_truth

pytestmark = pytest.mark.usefixtures("auto")
ROWS = 300
TRUTH = random_truth(np.random.default_rng(0), spread=0.8)
X, Y = TRUTH.rows(np.random.default_rng(1), ROWS)
X, BITS = X.astype(np.float32), (X > 0).astype(np.float32)
SCORES = np.log(TRUTH.posterior(X)).astype(np.float32)
WEIGHTS = np.random.default_rng(2).uniform(50, 150, ROWS)


def in_chunks(weights):
    parts = (bj.moments(X[rows], Y[rows], 3, weights=weights[rows]) for rows in np.split(np.arange(ROWS), 3))
    return bj.gaussian_from_moments(functools.reduce(bj.merge_moments, parts), shrinkage="auto")


def online(family, weights):
    estimator = BayesClassifier(family=family)
    for rows in np.split(np.arange(ROWS), 3):
        estimator.partial_fit(BITS[rows], Y[rows], classes=[0, 1, 2], sample_weight=weights[rows])
    return estimator.predict_proba(BITS)


CALLS = {
    "fit_gaussian": lambda weights: bj.fit_gaussian(X, Y, shrinkage="auto", weights=weights),
    "moments": in_chunks,
    "fit_predictive": lambda weights: bj.fit_predictive(X, Y, weights=weights),
    "fit_bernoulli": lambda weights: bj.fit_bernoulli(BITS, Y, weights=weights),
    "fit_multinomial": lambda weights: bj.fit_multinomial(BITS, Y, weights=weights),
    "bins": lambda weights: bj.fit_independent(X, Y, binned=True, weights=weights),
    "partial_fit": functools.partial(online, "gaussian"),
    "partial_fit of counts": functools.partial(online, "multinomial"),
    "calibrate": lambda weights: (
        bj.calibrate(TRUTH.model(), X * 2, Y, weights=weights).corrections().calibration
    ),
    "fit_calibration": lambda weights: bj.fit_calibration(SCORES * 3, Y, weights=weights),
    "estimate_priors": lambda weights: bj.estimate_priors(SCORES, TRUTH.priors, weights=weights),
    "tune_reject": lambda weights: bj.tune_reject(SCORES, Y, max_cost=0.2, weights=weights),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_scale_does_not_matter(call):
    large, small = (jax.tree.leaves(CALLS[call](weights)) for weights in (WEIGHTS, WEIGHTS / WEIGHTS.sum()))
    for ours, theirs in zip(large, small, strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["known", "traced"])
@pytest.mark.quick
def test_one_class_has_numpys_covariance_for_reliability_weights(wrap):
    def covariance(weights):
        return bj.fit_gaussian(X, 0 * Y, num_classes=1, weights=weights).covariances[0]

    weights = np.float32(WEIGHTS**4 / 1e33)
    assert_allclose(wrap(covariance)(weights), np.cov(X.T, aweights=weights), rtol=1e-4, atol=1e-5)
    assert_allclose(wrap(covariance)(np.float32(Y + 1)), np.cov(X.T, fweights=Y + 1), rtol=1e-4, atol=1e-5)


def test_a_lightly_weighted_class_keeps_its_rows():
    model = bj.fit_gaussian(X, Y, weights=np.where(Y == 1, 1, 199.5))
    assert_allclose(model.covariances[1], np.cov(X[Y == 1].T), atol=1e-6)


def test_counts_that_are_whole_up_to_rounding_are_counts():
    model = bj.fit_bernoulli(
        [[0], [1], [0], [1]], [0, 0, 1, 1], weights=np.array([0.57, 0.43, 0.07, 0.29]) * 100
    )
    assert_allclose(model.probabilities[:, 0], [44 / 102, 30 / 38], rtol=1e-6)


def test_chunks_give_the_whole_fit():
    assert_allclose(in_chunks(WEIGHTS).covariances, CALLS["fit_gaussian"](WEIGHTS).covariances, atol=1e-6)


def test_equal_weights_are_no_weights():
    assert_allclose(
        *(CALLS["fit_bernoulli"](weights).probabilities for weights in (np.full(ROWS, 1 / ROWS), None)),
        rtol=1e-6,
    )


def test_survey_weights_keep_the_promise_on_the_cost(rng):
    def scored(rows):
        logits = rng.normal(size=(rows, 3)) * 3
        return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)

    risks, broken = 1 - special.softmax(scored(100_000)[0], axis=1).max(axis=1), 0
    for _ in range(200):
        rule = bj.tune_reject(*scored(1000), max_cost=0.08, weights=rng.uniform(50, 150, 1000))
        accepted = risks[risks <= np.asarray(rule.reject_cost)]
        broken += accepted.size > 0 and accepted.mean() > 0.08
    assert broken <= 10
