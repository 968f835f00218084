"""Classes that are new, unseen, or known from a row or two, as among embeddings; and classes that drift."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from scipy.spatial.distance import cdist

import bayes_jax as bj
from bayes_jax.sklearn import BayesClassifier
from tests.families import KEY, ROWS, case

pytestmark = pytest.mark.usefixtures("auto")

FEATURES, OLD, NEW = 48, 60, 20


@functools.cache
def means():
    """Their spectrum falls off with no gap."""
    return np.random.default_rng(0).normal(size=(OLD + NEW, FEATURES)) * 3 / np.arange(1, FEATURES + 1) ** 0.7


def rows_of(classes, each, seed):
    y = np.repeat(classes, each)
    return means()[y] + np.random.default_rng(seed).normal(size=(len(y), FEATURES)), y


def known():
    return bj.gaussian(means()[:OLD], np.eye(FEATURES), covariance_type="tied")


def test_a_mean_from_one_row_is_drawn_toward_the_truth_and_one_from_many_stays():
    for each, most in (1, 0.6), (400, 1.01):
        x, y = rows_of(range(OLD, OLD + NEW), each, 1)
        found = np.asarray(bj.add_classes(known(), x, y, None).means)
        raw = x.reshape(NEW, each, -1).mean(axis=1)
        assert_array_equal(found[:OLD], known().means)
        assert ((found[OLD:] - means()[OLD:]) ** 2).sum() < most * ((raw - means()[OLD:]) ** 2).sum()
    assert_allclose(found[OLD:], raw, atol=0.03)


def test_a_new_class_far_from_close_old_ones_stays_far():
    model = bj.gaussian([[0.0], [0.1]], 1.0, covariance_type="tied_spherical")
    assert_allclose(bj.add_classes(model, [[100.0]], [2], None).means[2], 100, atol=0.02)


def test_auto_keeps_weak_directions_that_add_up_and_shrinks_by_default():
    x, y = rows_of(range(OLD), 5, 2)
    found = bj.fit_gaussian(x, y, covariance_type="tied", mean_rank="auto")
    expected = bj.fit_gaussian(x, y, covariance_type="tied", shrinkage="auto")
    assert_allclose(bj.posterior(found, x), bj.posterior(expected, x), atol=1e-3)


def test_fit_best_takes_the_nearest_of_single_rows():
    x, y = rows_of(range(OLD), 1, 3)
    with pytest.warns(UserWarning, match="Each class has one row"):
        best = bj.fit_best(x, y, KEY)
    new, _ = rows_of(range(OLD), 4, 4)
    assert_array_equal(
        bj.decide(best.model, new), cdist(new, x, "seuclidean", V=x.var(axis=0)).argmin(axis=1)
    )
    assert np.isnan(best.validation.expected_cost)
    assert "nearest row" in repr(best)


@pytest.mark.parametrize("name", ["dense", "tied", "low rank", "reduced rank"])
def test_relative_outliers_are_those_of_the_greatest_relative_distance(name, tmp_path):
    base, x = case(name).model, case(name).x
    bj.save(tmp_path / "model.npz", bj.calibrate(base, x, case(name).y, outlier_score="relative"))
    model, rule = bj.load(tmp_path / "model.npz"), bj.min_risk(outlier_level=0.1)
    drawn = np.asarray(bj.sample(base, KEY, 20_000)[0], float)
    for rows, columns in (x, [0, 1]), (np.where([False, True], np.nan, x), [0]):
        precision = np.linalg.inv(np.cov(drawn.T)[np.ix_(columns, columns)])
        to_all = (
            cdist(x[:, columns], drawn.mean(axis=0)[None, columns], "mahalanobis", VI=precision)[:, 0] ** 2
        )
        relative = np.min(bj.squared_mahalanobis(base, rows, missing=True), axis=1) - to_all
        actions = np.asarray(jax.jit(functools.partial(bj.decide, missing=True))(model, rows, rule))
        flagged = actions == bj.OUTLIER
        assert relative[flagged].min(initial=np.inf) > relative[~flagged].max() - 0.1
        assert_array_equal(actions[~flagged], np.asarray(bj.decide(model, rows, missing=True))[~flagged])
    assert_allclose(np.mean(np.asarray(bj.decide(model, x, rule)) == bj.OUTLIER), 0.1, atol=0.01)
    assert bj.decide(model, [np.nan, 0], rule) == bj.INVALID


def test_the_relative_score_refuses_other_families():
    with pytest.raises(ValueError, match="needs one Gaussian for each class"):
        bj.calibrate(case("mixture").model, case("mixture").x, case("mixture").y, outlier_score="relative")


@pytest.mark.parametrize("by_class", [False, True])
def test_prediction_sets_cover_as_promised_on_average(by_class, rng):
    def draw(y):
        """The scores are too sure, and worse for the last class."""
        return 3 * (rng.normal(size=(len(y), 3)) + np.array([2, 2, 0.5]) * np.eye(3)[y]), y

    y = np.arange(57) % 3 if by_class else None
    hits = []
    for _ in range(400):
        sets = bj.fit_prediction_sets(
            *draw(y if by_class else rng.integers(3, size=19)), coverage=0.9, by_class=by_class
        )
        scores, truth = draw(np.arange(ROWS - 1) % 3)
        hits.append(np.asarray(sets(scores))[np.arange(ROWS - 1), truth].reshape(-1, 3).mean(axis=0))
    # With 19 rows the coverage is exactly 18 in 20 on average, and its deviation is 0.065.
    assert_allclose(np.mean(hits, axis=0 if by_class else None), 0.9, atol=0.012)


def test_prediction_sets_with_ties_few_rows_weights_and_bad_rows():
    logs = special.log_softmax(np.tile([[0.0, 1.0, 3.0], [2.0, 0.0, 0.5]], (20, 1)), axis=1)
    y = np.tile([1, 0], 20)
    sets = bj.fit_prediction_sets(logs, y, coverage=0.9)
    assert np.asarray(jax.jit(sets)(logs))[np.arange(40), y].all()
    assert sets(logs[0]).tolist() == [False, True, True]
    assert_array_equal(
        bj.fit_prediction_sets(logs[:2], y[:2], coverage=0.9, weights=[20, 20]).log_thresholds,
        sets.log_thresholds,
    )
    assert bj.fit_prediction_sets(logs[:8], y[:8], coverage=0.9)(logs).all()
    assert sets([np.nan, 0.0, 0.0]).all()


@pytest.mark.parametrize(("kind", "gaps"), [("full", False), ("diag", True), ("tied_spherical", True)])
def test_decay_is_a_weight_on_the_earlier_rows(kind, gaps):
    x, y = case("dense").gappy[::-1] if gaps else case("dense").x, case("dense").y
    halves = slice(160), slice(160, None)
    # Only whole weights count as rows, so the decay must leave whole ones.
    weights = np.where(np.arange(ROWS) < 160, 1, 2)
    expected = bj.fit_gaussian(x, y, covariance_type=kind, weights=weights, missing=gaps)
    first, second = (
        bj.moments(x[part], y[part], 3, covariance_type=kind, weights=weights[part] * more, missing=gaps)
        for part, more in zip(halves, (4, 1), strict=True)
    )
    found = bj.gaussian_from_moments(jax.jit(bj.merge_moments)(first, second, decay=0.25))
    assert_allclose(found.covariances, expected.covariances, rtol=1e-5)
    assert_allclose(found.means, expected.means, rtol=1e-5)
    estimator = BayesClassifier(covariance_type=kind, shrinkage=0.0, ddof=1)
    estimator.partial_fit(x[halves[0]], y[halves[0]], [0, 1, 2], 4 * weights[halves[0]])
    estimator.partial_fit(x[halves[1]], y[halves[1]], sample_weight=weights[halves[1]], decay=0.25)
    assert_allclose(estimator.predict_proba(x), bj.posterior(expected, x, missing=True), atol=1e-5)


def test_moments_refuse_gaps_that_need_em_and_a_bad_decay():
    with pytest.raises(ValueError, match="needs EM on all the rows"):
        bj.moments(case("dense").gappy, case("dense").y, 3, missing=True)
    found = bj.moments(case("dense").x, case("dense").y, 3)
    with pytest.raises(ValueError, match="decay must be one number from 0 to 1"):
        bj.merge_moments(found, found, decay=1.5)
