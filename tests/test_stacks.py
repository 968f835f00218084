"""Stacks: what they compute from their members, and how `fit_best` weighs them."""

import functools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn.linear_model import LogisticRegression

import bayes_jax as bj
from bayes_jax._validation.stacking import weigh
from bayes_jax.sklearn import BayesClassifier
from tests.families import KEY, case, stack_of

pytestmark = pytest.mark.usefixtures("auto")


def from_members(model, x, **options):
    """The stack's log-posteriors, less its biases."""
    each = [np.asarray(bj.log_posterior(member, x, **options), float) for member in model.members]
    return np.tensordot(np.asarray(model.weights), each, 1)


@pytest.mark.parametrize("seen", ["whole", "gaps", "noise"])
def test_a_stack_adds_the_log_posteriors_of_its_members(seen):
    model, x = case("stack").model, case("stack").gappy if seen == "gaps" else case("stack").x
    options = {"gaps": {"missing": True}, "noise": {"noise": bj.gaussian_noise([0.5, 0.2])}}.get(seen, {})
    biases = np.asarray(bj.log_posterior(model, case("stack").x))[0] - from_members(model, case("stack").x)[0]
    expected = special.log_softmax(from_members(model, x, **options) + biases, axis=1)
    assert_allclose(bj.log_posterior(model, x, **options), expected, atol=2e-5)
    assert_allclose(
        bj.log_likelihood(model, x, **options), bj.log_likelihood(model.base, x, **options), atol=2e-5
    )


def test_no_member_overrules_the_others_and_a_bad_row_stays_bad():
    model = case("stack").model
    assert np.asarray(bj.log_posterior(model, [1e6, 0.0])).min() > -30 * model.weights.sum() - 2
    assert bj.decide(model, [[np.nan, 0], [np.inf, 0]]).tolist() == [bj.INVALID] * 2


def test_its_weights_of_evidence_are_the_falls_of_its_odds():
    model, x = case("stack").model, case("stack").x

    def odds(rows):
        logs = np.asarray(bj.log_posterior(model, rows, missing=True))
        return logs[:, 0] - logs[:, 2]

    expected = np.stack([odds(x) - odds(np.where(np.arange(2) == j, np.nan, x)) for j in range(2)], axis=1)
    assert_allclose(bj.weight_of_evidence(model, x, pair=(0, 2)), expected, atol=1e-4)


def test_its_gradient_under_jit_is_that_of_differences():
    model, x = case("stack").model, case("stack").x
    total = jax.jit(
        lambda model, std: bj.log_posterior(model, x, noise=bj.gaussian_noise(std * np.float32([1, 0])))[
            :, 0
        ].sum()
    )
    plain = stack_of(case("dense").model, case("diagonal").model)
    assert_allclose(
        jax.grad(total, 1)(plain, 0.5), (total(plain, 0.51) - total(plain, 0.49)) / 0.02, rtol=0.01
    )
    gradient = jax.grad(lambda model: bj.log_posterior(model, x)[:, 0].sum())(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert np.any(gradient.density.densities[1].link_roots)


def test_the_weights_are_those_of_logistic_regression_and_a_useless_model_is_dropped():
    rng = np.random.default_rng(0)
    odds = rng.normal(0, 2, (3, 20_000))
    classes = (rng.random(20_000) < special.expit(0.7 * odds[0] + 0.3 * odds[2] - 0.5)).astype(int)
    found = weigh(np.stack([odds.clip(0), (-odds).clip(0)], axis=1), classes, np.ones(20_000), 6)
    oracle = LogisticRegression(C=1e6).fit(odds[[0, 2]].T, classes)
    assert found.members.tolist() == [0, 2]
    assert_allclose(
        [*found.weights, *np.diff(found.biases)], [*oracle.coef_[0], *oracle.intercept_], atol=0.01
    )


def table(rows, seed):
    """A Gaussian sees what the sum of `a` and `b` says, and only a tree what `c` says with its color."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, rows))
    is_red = rng.random(rows) < 0.5
    y = rng.random(rows) < special.expit(2 * (a + b) + 2 * np.sign(c) * (2 * is_red - 1))
    return pd.DataFrame({"a": a, "b": b, "c": c + 1e6, "color": np.where(is_red, "red", "blue")}), y


FITS = {
    "tied": functools.partial(bj.fit_independent, covariance_type="tied"),
    "tree": functools.partial(bj.fit_tree, num_bins=2, smoothing=20.0),
    "blind": functools.partial(bj.fit_independent, binned=True, num_bins=2, smoothing=1e6),
}


@functools.cache
def best():
    return bj.fit_best(*table(2000, 0), KEY, candidates=FITS)


def log_loss(model, x, y):
    return -np.asarray(bj.log_posterior(model, x))[np.arange(len(y)), y.astype(int)].mean()


def test_the_stack_beats_its_members_and_keeps_its_promise_on_new_rows():
    found, (x, y) = best(), table(20_000, 1)
    assert sorted(found.member_names) == ["tied", "tree"]
    assert_array_equal(bj.log_posterior(found.model.base, x), bj.log_posterior(found.single, x))
    assert log_loss(found.model, x, y) < min(log_loss(member, x, y) for member in found.model.members) - 0.03
    promise = found.validation
    assert abs(log_loss(found.model, x, y) - promise.log_loss) < 3 * promise.stderr.log_loss
    assert (
        abs((np.asarray(bj.decide(found.model, x)) != y).mean() - promise.expected_cost)
        < 3 * promise.stderr.expected_cost
    )
    assert 0.05 < (bj.decide(found.model, x, bj.min_risk(outlier_level=0.3)) == bj.OUTLIER).mean() < 0.3


def test_a_stack_is_saved_streamed_and_takes_the_noise_of_its_measurements(tmp_path):
    model, (x, _) = best().model, table(2000, 0)
    bj.save(tmp_path / "stack.npz", model)
    loaded = bj.load(tmp_path / "stack.npz")
    assert_array_equal(bj.log_posterior(loaded, x), bj.log_posterior(model, x))
    assert_array_equal(np.concatenate([part.action for part in bj.stream(loaded, x)]), bj.decide(model, x))
    noise = bj.gaussian_noise([0, 0, 1e4])
    hidden = bj.posterior(model, x.assign(c=np.nan), missing=True)
    for given in noise, [noise, None]:
        assert_allclose(bj.posterior(model, x, noise=given), hidden, atol=1e-3)


def test_the_promise_does_not_gain_from_choosing_among_useless_candidates():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(256, 2)), np.arange(256) % 2
    guesses = {
        str(k): functools.partial(
            lambda means, x, y, weights: bj.gaussian(means, [np.eye(2)] * 2), rng.normal(size=(2, 2))
        )
        for k in range(12)
    }
    assert bj.fit_best(x, y, KEY, candidates=guesses).validation.log_loss > np.log(2) - 0.005


def test_one_member_is_the_plain_calibrated_model():
    found = bj.fit_best(*table(2000, 0), KEY, candidates=FITS, max_members=1)
    assert found.member_names == (found.name,)
    assert found.model.weights.tolist() == [1]
    assert repr(found.model) == f"Calibrated({found.single!r})"


@pytest.mark.parametrize("priors", [[0.9, 0.1], [1.0, 0.0]])
def test_the_candidates_priors_are_kept_and_do_not_change_what_later_ones_give(priors):
    x, y = table(2000, 0)
    fits = {name: functools.partial(fit, priors=priors) for name, fit in FITS.items()}
    model = bj.fit_best(x, y, KEY, candidates=fits).model
    assert_allclose(model.priors, priors, atol=1e-6)
    assert_allclose(*(bj.posterior(one, x, priors=[0.5, 0.5]) for one in (model, best().model)), atol=2e-3)


def test_noise_follows_the_columns_of_a_marginal():
    x = table(2000, 0)[0]
    reordered = bj.marginalize(best().model, ["color", "b", "a"])
    found = bj.posterior(reordered, x, noise=bj.gaussian_noise({"a": 0.1, "b": 2.0}))
    expected = bj.posterior(
        best().model, x.assign(c=np.nan), missing=True, noise=bj.gaussian_noise([0.1, 2.0, 0])
    )
    assert_allclose(found, expected, atol=1e-4)


def test_no_rows_give_no_results():
    model, x = case("stack").model, np.zeros((0, 2))
    assert bj.posterior(model, x, missing=True).shape == (0, 3)
    assert bj.sample_features(case("tree").model, x, KEY, 8).shape == (0, 8, 2)


@pytest.mark.docs
def test_the_estimator_gives_the_model_of_fit_best_and_pickles_it():
    x, y = table(400, 0)
    estimator = BayesClassifier(family="best", random_state=0).fit(x, y)
    assert len(estimator.model_.members) > 1
    assert not hasattr(estimator, "partial_fit")
    expected = bj.posterior(bj.fit_best(x, y, jax.random.key(0)).model, x)
    assert_allclose(pickle.loads(pickle.dumps(estimator)).predict_proba(x), expected, atol=5e-3)
