"""Fits with few labels among many rows."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import bayes_jax as bj
from tests.oracles import Truth, all_finite, random_mixtures, random_truth

pytestmark = pytest.mark.usefixtures("auto")
KEY = jax.random.key(0)
TRUTH = random_truth(np.random.default_rng(0), features=3, spread=4)
X, Y = TRUTH.rows(np.random.default_rng(1), 600)
UNLABELED = np.arange(600) >= 30


def objective(model, x):
    """The mean of ln p(x, y) over the labeled rows and of ln p(x) over the others, by SciPy."""
    truth = Truth(
        *(np.asarray(parameter, float) for parameter in (model.means, model.covariances, model.priors)),
        model.covariance_type,
    )
    joint = truth.partial_log_likelihood(x) + np.log(truth.priors)
    return np.where(UNLABELED, special.logsumexp(joint, axis=1), joint[np.arange(600), Y]).mean(), joint


@pytest.mark.parametrize("covariance_type", ["full", "tied_diag"])
@pytest.mark.quick
def test_the_fit_is_the_fit_of_its_own_soft_labels(covariance_type, rng):
    x = np.where(rng.random(X.shape) < 0.1, np.nan, X)
    options = {"covariance_type": covariance_type, "missing": True}
    model = bj.fit_gaussian(x, Y, unlabeled=UNLABELED, ddof=0, **options)
    value, joint = objective(model, x)
    shares = np.where(UNLABELED[:, None], special.softmax(joint, axis=1), np.eye(3)[Y])
    soft = bj.fit_gaussian(
        np.repeat(x, 3, axis=0), np.tile([0, 1, 2], 600), weights=shares.ravel(), ddof=0, **options
    )
    for name in ("means", "covariances", "priors"):
        assert_allclose(getattr(model, name), getattr(soft, name), atol=2e-4)
    single, info = bj.fit_mixture(x, Y, 1, KEY, unlabeled=UNLABELED, shrinkage=0, return_info=True, **options)
    assert_allclose(np.asarray(single.means)[:, 0], model.means, atol=1e-3)
    assert_allclose(info.log_likelihood, value, rtol=1e-5)


def test_one_label_for_each_class_is_usually_enough(rng):
    shortfalls = []
    for _ in range(9):
        truth = random_truth(rng, "tied", features=3, spread=4)
        x, y = truth.rows(rng, 600)
        unlabeled = ~np.isin(np.arange(600), [np.argmax(y == c) for c in range(3)])
        model = bj.fit_gaussian(x, y, unlabeled=unlabeled, covariance_type="tied")
        shortfalls.append(
            np.mean(truth.posterior(x).argmax(axis=1) == y) - np.mean(np.asarray(bj.decide(model, x)) == y)
        )
    assert np.median(shortfalls) < 0.01


def test_unlabeled_rows_improve_a_mixture(rng):
    truth = random_mixtures(rng, features=3, spread=7)
    x, y = truth.rows(rng, 600)
    model, info = bj.fit_mixture(x, y, 2, KEY, unlabeled=UNLABELED, return_info=True)
    alone = bj.fit_mixture(x, y, 2, KEY, weights=~UNLABELED)
    assert np.diff(info.history).min() > -2e-5
    ours, theirs = (
        np.asarray(bj.log_likelihood(fitted, x))[np.arange(600), y].mean() for fitted in (model, alone)
    )
    assert ours > truth.log_likelihood(x)[np.arange(600), y].mean() - 0.1 > theirs


@pytest.mark.parametrize(
    "y",
    [
        np.where(UNLABELED, -1, Y),
        np.where(UNLABELED, np.nan, Y),
        np.ma.array(Y, mask=UNLABELED),
        np.where(UNLABELED, None, Y).tolist(),
        np.where(UNLABELED, "?", Y.astype(object)),
        pd.Series(Y, dtype="Int64").mask(UNLABELED),
        pd.Series(Y, dtype="category").mask(UNLABELED),
        jax.numpy.where(UNLABELED, 99, Y.astype(np.int32)),
    ],
    ids=lambda y: type(y).__name__,
)
def test_the_label_of_an_unlabeled_row_is_not_read(y):
    model = bj.fit_gaussian(X, y, unlabeled=UNLABELED)
    assert model.labels == (0, 1, 2)
    assert_allclose(model.means, bj.fit_gaussian(X, Y, unlabeled=UNLABELED).means)


def test_a_traced_mask_and_a_gradient():
    def total_variance(x, y, unlabeled):
        return bj.fit_gaussian(x, y, unlabeled=unlabeled, num_classes=3, max_steps=60).covariances[0].trace()

    value, gradient = jax.jit(jax.value_and_grad(total_variance))(X, np.where(UNLABELED, -1, Y), UNLABELED)
    assert all_finite(gradient)
    assert_allclose(value, total_variance(X, Y, UNLABELED), rtol=1e-3)
    # Scaling the rows by s scales the variances by s².
    assert_allclose((np.asarray(gradient) * X).sum(), 2 * value, rtol=1e-3)


@pytest.mark.parametrize(
    ("unlabeled", "message"),
    [
        (np.arange(30), "Boolean mask"),
        (np.ones(600, bool), "Every row is unlabeled"),
        (Y == 2, "Class 2 has no rows"),
    ],
)
def test_bad_masks(unlabeled, message):
    with pytest.raises(ValueError, match=message):
        bj.fit_gaussian(X, Y, unlabeled=unlabeled, num_classes=3)
    with pytest.raises(ValueError, match=message):
        bj.fit_mixture(X, Y, 2, KEY, unlabeled=unlabeled, num_classes=3)
