"""The scikit-learn estimator."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, model_selection, naive_bayes, pipeline, preprocessing
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.utils.estimator_checks import parametrize_with_checks

import bayes_jax as bj
from bayes_jax._scoring import engine
from bayes_jax.sklearn import BayesClassifier

X, Y = datasets.load_wine(return_X_y=True, as_frame=True)


@parametrize_with_checks([BayesClassifier()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("covariance_type", "peer"),
    [("tied", LinearDiscriminantAnalysis(solver="lsqr")), ("diag", naive_bayes.GaussianNB(var_smoothing=0))],
)
def test_it_matches_scikit_learn_whole_and_in_chunks(covariance_type, peer):
    whole, chunked = (BayesClassifier(covariance_type=covariance_type, shrinkage=0) for _ in range(2))
    for rows in np.split(np.arange(178), [1, 50, 51]):
        chunked = pickle.loads(pickle.dumps(chunked.partial_fit(X.iloc[rows], Y[rows], classes=[2, 0, 1])))
    for ours in (pickle.loads(pickle.dumps(whole.fit(X, Y))), chunked):
        assert_allclose(ours.predict_proba(X), peer.fit(X, Y).predict_proba(X), atol=1e-9)
    with pytest.raises(ValueError, match="feature names"):
        whole.predict(X.iloc[:, ::-1])


def test_weights_that_sum_to_one_are_not_a_single_row():
    weighted = BayesClassifier().fit(X, Y, np.full(len(X), 1 / len(X)))
    assert_allclose(weighted.predict_proba(X), BayesClassifier().fit(X, Y).predict_proba(X), atol=1e-9)


def test_a_grid_search_over_a_pipeline_with_gaps(rng):
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), BayesClassifier())
    x = X.iloc[:, [0, 6, 9, 12]].mask(rng.random((178, 4)) < 0.1)
    search = model_selection.GridSearchCV(
        steps, {"bayesclassifier__priors": [[1, 0, 0], None]}, cv=2, error_score="raise"
    )
    assert search.fit(x, Y).best_params_ == {"bayesclassifier__priors": None}
    assert search.best_score_ > 0.88


def test_costs_and_rejections():
    x, loss = X.iloc[:, :2], [[0, 1, 1], [1, 0, 1], [9, 9, 0]]
    for y, marker in ((Y, -1), (Y.map({0: "a", 1: "b", 2: "c"}), "reject")):
        classifier = BayesClassifier(loss=loss, reject_cost=0.3).fit(x, y)
        risks = classifier.predict_proba(x) @ np.transpose(loss)
        expected = np.where(risks.min(axis=1) > 0.3, marker, classifier.classes_[risks.argmin(axis=1)])
        assert_array_equal(classifier.predict(x), expected)
        assert 0.3 < classifier.score(x, y) == np.mean(expected == y) < 0.8
    assert_array_equal(classifier.set_params(reject_cost=None).predict(x), expected)
    assert_allclose(bj.posterior(classifier.model_, x.iloc[:, ::-1]), classifier.predict_proba(x), atol=1e-5)
    with pytest.raises(ValueError, match="must not be a class"):
        BayesClassifier(reject_cost=0.3).fit(x, Y - 1)


def test_varying_batch_sizes_share_their_compilations(monkeypatch, rng):
    classifier, traces = BayesClassifier().fit(rng.normal(size=(90, 7)), np.arange(90) % 9), []

    def spy(*arguments, original=engine._score_rows):
        traces.append(None)
        return original(*arguments)

    monkeypatch.setattr(engine, "_score_rows", spy)
    for rows in (1, 2, 63, 65, 300, 700, 2049, 5000):
        assert classifier.predict(rng.normal(size=(rows, 7))).shape == (rows,)
    assert len(traces) == 2
