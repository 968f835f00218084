"""Costs around any scikit-learn classifier, and scoring by cost."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, metrics
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV, cross_validate
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from bayes_jax._estimator.min_risk import MinRiskClassifier
from bayes_jax._estimator.scorers import cost_scorer
from bayes_jax.sklearn import BayesClassifier

pytestmark = pytest.mark.usefixtures("auto")

X, Y = datasets.load_wine(return_X_y=True, as_frame=True)
X, Y = X.iloc[:, :2], Y.to_numpy()
NAMES = np.array(["a", "b", "c"])
LOSS = np.array([[0.0, 1.0, 6.0], [2.0, 0.0, 3.0], [1.0, 1.5, 0.0]])
NAMED_LOSS = pd.DataFrame(LOSS, index=NAMES, columns=NAMES).iloc[[2, 0, 1], ::-1]
WEIGHTS = np.arange(len(Y)) % 3


def least_risk(probabilities, reject_cost=np.inf):
    risks = probabilities @ LOSS.T
    return np.where(risks.min(axis=1) > reject_cost, -1, risks.argmin(axis=1))


@parametrize_with_checks(
    [
        MinRiskClassifier(LinearDiscriminantAnalysis()),
        MinRiskClassifier(DecisionTreeClassifier(random_state=0)),
    ]
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "inner",
    [
        make_pipeline(StandardScaler(), LinearDiscriminantAnalysis()),
        CalibratedClassifierCV(RidgeClassifier(), cv=3),
        DecisionTreeClassifier(max_depth=3, random_state=0),
    ],
    ids=["pipeline", "calibrated", "tree"],
)
def test_it_takes_the_action_of_least_risk(inner):
    many = pd.concat([X] * 70)
    fitted = pickle.loads(pickle.dumps(MinRiskClassifier(inner, LOSS, 0.41).fit(X, Y)))
    probabilities = sklearn.clone(inner).fit(X, Y).predict_proba(many)
    expected = least_risk(probabilities, 0.41)
    assert {-1, 1} <= set(expected)
    assert_array_equal(fitted.predict(many), expected)
    assert_allclose(fitted.predict_proba(many), probabilities)
    assert_array_equal(fitted.feature_names_in_, X.columns)
    assert_allclose(fitted.score(X, Y), (expected[: len(Y)] == Y).mean())


def test_costs_go_by_label_and_weights_reach_the_estimator():
    inner = GaussianNB().fit(X, NAMES[Y], sample_weight=WEIGHTS)
    expected = np.append(NAMES, "ask")[least_risk(inner.predict_proba(X), 0.4)]
    options = {"loss": NAMED_LOSS, "reject_cost": dict.fromkeys("cab", 0.4), "reject_label": "ask"}
    fitted = MinRiskClassifier(GaussianNB(), **options).fit(X, NAMES[Y], sample_weight=WEIGHTS)
    assert_array_equal(fitted.predict(X), expected)
    frozen = MinRiskClassifier(FrozenEstimator(inner), **options).fit(X[:2], NAMES[:2])
    assert_array_equal(frozen.predict(X), expected)


def test_bad_settings_and_probabilities_are_refused():
    for message, classifier, y in [
        ("no predict_proba", MinRiskClassifier(RidgeClassifier()), Y),
        ("one column for each|on both axes", MinRiskClassifier(GaussianNB(), LOSS[:2, :2]), Y),
        ("must not be a class", MinRiskClassifier(GaussianNB(), reject_cost=0.1), Y - 1),
        ("1d array", MinRiskClassifier(DecisionTreeClassifier()), np.eye(3)[Y]),
    ]:
        with pytest.raises(ValueError, match=message):
            classifier.fit(X, y)
    constant = MinRiskClassifier(GaussianNB()).fit(0 * X, Y)
    with np.errstate(all="ignore"), pytest.raises(ValueError, match="row 0 of X are NaN"):
        constant.predict(X)
    with pytest.raises(ValueError, match="square"):
        cost_scorer(LOSS[:2])
    with pytest.raises(ValueError, match="no classes_"):
        cost_scorer(LOSS)(LinearRegression().fit(X, Y), X, Y)
    with pytest.raises(ValueError, match="Mix of label"):
        cost_scorer(LOSS)(GaussianNB().fit(X, Y), X, NAMES[Y])


@pytest.mark.parametrize(
    "classifier",
    [
        RidgeClassifier(),
        make_pipeline(StandardScaler(), MinRiskClassifier(GaussianNB(), LOSS, 0.4, reject_label="?")),
        BayesClassifier(loss=LOSS, reject_cost=0.4),
    ],
    ids=["plain", "wrapped", "bayes"],
)
def test_the_scorer_prices_what_is_predicted(classifier):
    y = NAMES[Y]
    predicted = classifier.fit(X, y).predict(X)
    outcomes = [*NAMES, "?" if "?" in predicted else "reject"]
    counts = metrics.confusion_matrix(y, predicted, labels=outcomes, sample_weight=WEIGHTS).T[:, :3]
    assert counts[3].any() != isinstance(classifier, RidgeClassifier)
    for scorer, rejections in [
        (cost_scorer(LOSS, 0.3), [0.3] * 3),
        (cost_scorer(NAMED_LOSS, {"c": 0.3, "a": 0.1, "b": 0.2}), [0.1, 0.2, 0.3]),
        (cost_scorer(LOSS), LOSS.max(axis=0)),
    ]:
        expected = (counts * np.vstack([LOSS, rejections])).sum() / WEIGHTS.sum()
        assert_allclose(scorer(classifier, X, y, sample_weight=WEIGHTS), -expected)
    assert_allclose(cost_scorer(None)(classifier, X, y), (predicted == y).mean() - 1)


def test_the_scorer_copes_with_a_class_that_a_fold_lacks():
    always_c = DummyClassifier(strategy="constant", constant="c")
    without_a = Y > 0
    assert_allclose(cost_scorer(LOSS)(always_c.fit(X, NAMES[Y]), X[:1], ["b"]), -1.5)
    always_c.fit(X[without_a], NAMES[Y[without_a]])
    assert_allclose(cost_scorer(LOSS)(always_c, X[:2], ["a", "b"]), -1.25)
    assert_allclose(cost_scorer(NAMED_LOSS)(always_c, X[:1], ["b"]), -1.5)


def test_a_search_by_cost_finds_the_cheaper_model_and_accuracy_does_not(rng):
    y = rng.random(600) < 0.3
    x, loss = rng.normal(size=(600, 1)) + y[:, None], [[0, 5], [1, 0]]
    scoring = {"cost": cost_scorer(loss), "accuracy": "accuracy"}
    search = GridSearchCV(
        MinRiskClassifier(GaussianNB()),
        {"loss": [None, loss]},
        scoring=scoring,
        refit="cost",
        error_score="raise",
    )
    search = pickle.loads(pickle.dumps(search.fit(x, y, sample_weight=np.ones(600))))
    assert search.best_params_ == {"loss": loss}
    assert search.cv_results_["rank_test_accuracy"].tolist() == [1, 2]
    assert search.best_score_ > search.cv_results_["mean_test_cost"][0] + 0.2


def test_weights_are_routed_to_the_fit_and_to_the_scorer():
    rows = np.arange(len(Y))
    with sklearn.config_context(enable_metadata_routing=True):
        classifier = MinRiskClassifier(GaussianNB().set_fit_request(sample_weight=True), LOSS)
        found = cross_validate(
            classifier, X, Y, cv=[(rows, rows)], scoring=cost_scorer(LOSS), params={"sample_weight": WEIGHTS}
        )
    actions = least_risk(GaussianNB().fit(X, Y, sample_weight=WEIGHTS).predict_proba(X))
    assert_allclose(found["test_score"], -np.average(LOSS[actions, Y], weights=WEIGHTS))


@pytest.mark.parametrize("is_routed", [False, True])
def test_a_threshold_is_tuned_by_cost(is_routed):
    y, rows = NAMES[Y // 2], np.arange(len(Y))
    inner, thresholds = GaussianNB().fit(X, y), np.linspace(0.05, 0.95, 19)
    alarms = inner.predict_proba(X)[:, 1] >= thresholds[:, None]
    costs = np.average(LOSS[alarms.astype(int), Y // 2], axis=1, weights=WEIGHTS if is_routed else None)
    for loss in LOSS[:2, :2], NAMED_LOSS.loc[["b", "a"], ["b", "a"]]:
        with sklearn.config_context(enable_metadata_routing=is_routed):
            tuned = TunedThresholdClassifierCV(
                GaussianNB().set_fit_request(sample_weight=False) if is_routed else GaussianNB(),
                scoring=cost_scorer(loss),
                thresholds=thresholds,
                cv=[(rows, rows)],
            )
            tuned.fit(X, y, **{"sample_weight": WEIGHTS} if is_routed else {})
        assert_allclose(
            [tuned.best_threshold_, tuned.best_score_], [thresholds[costs.argmin()], -costs.min()]
        )


def test_ensembles_pass_weights_only_to_an_estimator_that_takes_them():
    ours, theirs = (
        AdaBoostClassifier(inner, n_estimators=4).fit(X, Y)
        for inner in (MinRiskClassifier(GaussianNB()), GaussianNB())
    )
    assert len(set(theirs.estimator_errors_)) > 1
    assert_allclose(ours.estimator_errors_, theirs.estimator_errors_)
    ours, theirs = (
        BaggingClassifier(inner, n_estimators=2, random_state=0).fit(X, Y)
        for inner in (MinRiskClassifier(LinearDiscriminantAnalysis()), LinearDiscriminantAnalysis())
    )
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X))


def test_named_costs_and_priors_are_cut_to_the_classes_of_a_fold():
    x, y = X[Y != 1], NAMES[Y[Y != 1]]
    rejects, cut = {"a": 0.2, "b": 0.9, "c": 0.4}, LOSS[::2, ::2]
    named = BayesClassifier(loss=NAMED_LOSS, reject_cost=rejects, priors={"c": 0.1, "b": 0.5, "a": 0.4})
    expected = BayesClassifier(loss=cut, reject_cost=[0.2, 0.4], priors=[0.8, 0.2]).fit(x, y)
    assert_array_equal(named.fit(x, y).predict(X), expected.predict(X))
    wrapped = (MinRiskClassifier(GaussianNB(), loss).fit(x, y).predict(X) for loss in (NAMED_LOSS, cut))
    assert_array_equal(*wrapped)
