"""The scikit-learn estimator."""

import io
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import datasets, model_selection, naive_bayes, pipeline, preprocessing
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.utils.estimator_checks import parametrize_with_checks

import bayes_jax as bj
from bayes_jax._families.gaussian import fitter
from bayes_jax._scoring import engine
from bayes_jax.sklearn import BayesClassifier

pytestmark = pytest.mark.usefixtures("auto")

X, Y = datasets.load_wine(return_X_y=True, as_frame=True)


@parametrize_with_checks([BayesClassifier()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("covariance_type", "peer"),
    [("tied", LinearDiscriminantAnalysis(solver="lsqr")), ("diag", naive_bayes.GaussianNB(var_smoothing=0))],
)
@pytest.mark.quick
def test_it_matches_scikit_learn_whole_and_in_chunks(covariance_type, peer):
    whole, chunked = (BayesClassifier(covariance_type=covariance_type, shrinkage=0) for _ in range(2))
    for rows in np.split(np.arange(178), [1, 50, 51]):
        chunked = pickle.loads(pickle.dumps(chunked.partial_fit(X.iloc[rows], Y[rows], classes=[2, 0, 1])))
    for ours in (pickle.loads(pickle.dumps(whole.fit(X, Y))), chunked):
        assert_allclose(ours.predict_proba(X), peer.fit(X, Y).predict_proba(X), atol=1e-9)
    with pytest.raises(ValueError, match="feature names"):
        whole.predict(X.iloc[:, ::-1])


@pytest.mark.parametrize("share_of_gaps", [0, 0.1])
def test_weights_that_sum_to_one_are_not_a_single_row(share_of_gaps, rng):
    x = X.iloc[:, :4].mask(rng.random((178, 4)) < share_of_gaps)
    weighted, chunked = BayesClassifier().fit(x, Y, np.full(178, 1 / 178)), BayesClassifier()
    for rows in np.split(np.arange(178), [100]):
        chunked.partial_fit(x.iloc[rows], Y[rows], [0, 1, 2], np.full(len(rows), 1 / 178))
    expected = BayesClassifier().fit(x, Y).predict_proba(x)
    assert_allclose(weighted.predict_proba(x), expected, atol=1e-9)
    assert_allclose(chunked.predict_proba(x), expected, atol=1e-4 if share_of_gaps else 1e-9)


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


def mixed_table(rng):
    """Two measurements, a column of text and one of Booleans, which all depend on the class."""
    y = np.arange(120) % 2
    table = pd.DataFrame(
        {
            "size": rng.normal(y),
            "color": np.array(["red", "blue", "none"], object)[rng.binomial(2, 0.3 + 0.4 * y)],
            "age": rng.normal(-y, 2),
            "is_new": rng.random(120) < 0.3 + 0.3 * y,
        }
    )
    return table, y


def test_a_raw_table_is_naive_bayes_over_its_blocks(rng):
    table, y = mixed_table(rng)
    measured, codes = (
        table[["size", "age"]],
        preprocessing.OrdinalEncoder().fit_transform(table.iloc[:, 1::2]),
    )
    joint = naive_bayes.GaussianNB(var_smoothing=0).fit(measured, y).predict_joint_log_proba(measured)
    joint += naive_bayes.CategoricalNB(alpha=0.5).fit(codes, y).predict_joint_log_proba(codes)
    classifier = BayesClassifier(covariance_type="diag", shrinkage=0, smoothing=0.5)
    for x in (table, pl.from_pandas(table), table.to_numpy(), table.to_records(index=False)):
        assert_allclose(classifier.fit(x, y).predict_proba(x), special.softmax(joint, axis=1), atol=1e-9)
    x = np.c_[measured, codes]
    classifier.set_params(categorical=[2, 3]).fit(x, y, np.full(120, 1e-3))
    assert_allclose(classifier.predict_proba(x), special.softmax(joint, axis=1), atol=1e-9)


def test_a_raw_table_with_gaps_whole_and_in_chunks(rng, x64):
    table, y = mixed_table(rng)
    table = table.astype({"is_new": "boolean"}).mask(rng.random(table.shape) < 0.15).sort_values("color")
    y = y[table.index]
    options = {"covariance_type": "tied", "shrinkage": 0, "ddof": 0}
    expected = bj.posterior(bj.fit_independent(table, y, missing=True, **options), table, missing=True)
    whole, chunked = BayesClassifier(**options).fit(table, y), BayesClassifier(**options)
    for rows in np.split(np.arange(120), [20, 21, 119]):
        chunked.partial_fit(table.iloc[rows], y[rows], classes=[0, 1])
    for classifier in (whole, chunked):
        assert_allclose(classifier.predict_proba(table), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"'age' has categories here.*categorical"):
        chunked.partial_fit(table.assign(age="old"), y)


@pytest.mark.parametrize(
    "as_column",
    [
        pd.Categorical,
        lambda codes: [f"{code:05}" for code in codes],
        lambda codes: np.array([f"{code:05}".encode() for code in codes], object),
        lambda codes: codes.astype(str),
        lambda codes: codes == 2000,
    ],
    ids=["declared", "leading zeros", "bytes", "digits", "Booleans"],
)
def test_codes_are_categories_with_or_without_words_beside_them(as_column, rng):
    table, y = mixed_table(rng)
    codes = np.where(rng.random(120) < 0.1 + 0.8 * y, 2000, rng.choice([1067, 9000], 120))
    x = table[["size", "age"]].assign(code=as_column(codes))
    places = pd.factorize(x["code"])[0][:, None]
    joint = (
        naive_bayes.GaussianNB(var_smoothing=0).fit(x.iloc[:, :2], y).predict_joint_log_proba(x.iloc[:, :2])
    )
    joint += naive_bayes.CategoricalNB().fit(places, y).predict_joint_log_proba(places)
    classifier = BayesClassifier(covariance_type="diag", shrinkage=0)
    assert_allclose(classifier.fit(x, y).predict_proba(x), special.softmax(joint, axis=1), atol=1e-9)
    categories = classifier.model_.categories
    assert classifier.fit(x.assign(note="same"), y).model_.categories[:3] == categories


def test_numerals_that_are_measurements_stay_so(rng):
    table, y = mixed_table(rng)
    text = table.assign(age=table["age"].astype(str))
    chunked = BayesClassifier().partial_fit(text[:60], y[:60], [0, 1]).partial_fit(text[60:], y[60:])
    for fitted in BayesClassifier().fit(text, y), chunked:
        assert_allclose(fitted.predict_proba(text), BayesClassifier().fit(table, y).predict_proba(table))
    assert BayesClassifier(categorical=["age"]).fit(text, y).model_.num_categories[2] == 120
    numbers = table[["size"]].assign(count=rng.integers(100, size=120))
    assert_allclose(BayesClassifier().fit(numbers.astype(str), y).model_.means, numbers.groupby(y).mean())
    with pytest.raises(ValueError, match="'count' has categories here"):
        BayesClassifier().partial_fit(numbers, y, [0, 1]).partial_fit(numbers.assign(count="007"), y)


def test_a_tied_covariance_is_linear_in_booleans(rng):
    table, y = mixed_table(rng)
    x = table.drop(columns="color")
    ours = BayesClassifier(covariance_type="tied", shrinkage=0).fit(x, y)
    assert_allclose(ours.coef_, LinearDiscriminantAnalysis(solver="lsqr").fit(x, y).coef_)


def test_a_table_of_only_durations_is_not_read_in_its_own_unit():
    durations = pd.DataFrame({"wait": pd.to_timedelta([1, 3, None, 6, 8], "s")})
    for x in durations, durations.to_numpy():
        with pytest.raises(ValueError, match=r"holds dates or durations|has dtype timedelta"):
            BayesClassifier().fit(x, [0, 0, 0, 1, 1])


def test_a_category_that_the_fit_did_not_see_is_a_gap(rng):
    table, y = mixed_table(rng)
    options = {"covariance_type": "diag", "shrinkage": 0}
    rest = table.drop(columns="color")
    expected = BayesClassifier(**options).fit(rest, y).predict_proba(rest)
    fitted = BayesClassifier(**options).fit(table, y)
    assert_allclose(fitted.predict_proba(table.assign(color="green")), expected, atol=1e-9)
    with pytest.raises(ValueError, match=r"X has 3 in column 'color'.*another type"):
        fitted.predict(table.assign(color=3))
    x = table.assign(color=pd.factorize(table["color"])[0]).to_numpy(float)
    fitted = BayesClassifier(categorical=[1, 3], **options).fit(x, y)
    expected[::2] = fitted.predict_proba(x)[::2]
    x[1::2, 1] = 3
    for rows in x, sparse.csr_array(x):
        assert_allclose(fitted.predict_proba(rows), expected, atol=1e-9)
        assert_array_equal(fitted.predict(rows), expected.argmax(axis=1))
    x[1, 1] = 3.5
    with pytest.raises(ValueError, match=r"Row 1 .* no whole number"):
        fitted.predict(x)


@pytest.mark.parametrize(
    "options", [{}, {"covariance_type": "tied"}, {"family": "poisson"}, {"binned": True}]
)
def test_an_estimator_with_too_few_rows_can_be_inspected(options):
    classifier = BayesClassifier(**options).partial_fit(X[:1], Y[:1], [0, 1, 2])
    assert "predict" in dir(classifier)
    assert not hasattr(classifier, "coef_")
    assert "BayesClassifier" in classifier._repr_html_()
    if not options:
        with pytest.raises(ValueError, match=r"rows so far give no model\. There is 1 sample"):
            classifier.predict(X)


def test_columns_are_matched_by_names_that_scikit_learn_overlooks():
    expected = BayesClassifier().fit(X, Y).predict_proba(X)
    for convert in (lambda x: x.to_records(index=False), lambda x: x.rename(columns=X.columns.get_loc)):
        classifier = BayesClassifier().fit(convert(X), Y)
        assert_allclose(classifier.predict_proba(convert(X.iloc[:, ::-1])), expected, atol=1e-9)


@pytest.mark.parametrize("covariance_type", ["tied", "tied_diag"])
@pytest.mark.parametrize("rows", [130, 178], ids=["two classes", "three classes"])
def test_coefficients_give_the_posteriors(covariance_type, rows):
    x, y = X[:rows].assign(ash=1.0), Y[:rows]
    classifier = BayesClassifier(covariance_type=covariance_type, shrinkage=0).fit(x, y)
    scores = x.to_numpy() @ classifier.coef_.T + classifier.intercept_
    scores = np.c_[np.zeros(rows), scores] if rows == 130 else scores
    assert_allclose(special.softmax(scores, axis=1), classifier.predict_proba(x), atol=1e-9)
    if covariance_type == "tied":
        peer = LinearDiscriminantAnalysis(solver="lsqr").fit(x, y)
        assert_allclose(classifier.coef_, peer.coef_, atol=1e-6)
        assert_allclose(classifier.intercept_, peer.intercept_, atol=1e-6)
    assert not hasattr(classifier, "decision_function")


def test_a_curved_or_mixed_rule_has_no_coefficients(rng):
    assert not hasattr(BayesClassifier().fit(X, Y), "coef_")
    assert not hasattr(BayesClassifier(covariance_type="tied").fit(*mixed_table(rng)), "intercept_")
    assert not hasattr(BayesClassifier(covariance_type="tied"), "coef_")


def test_diagonal_chunks_with_gaps_are_exact(rng):
    x, y = rng.normal(size=(1000, 2)), np.arange(1000) % 2
    x[505:, 1] = np.nan
    x[500:505, 1] += 10
    classifier = BayesClassifier(covariance_type="diag", shrinkage=0)
    for rows in np.split(np.arange(1000), [500, 999]):
        classifier.partial_fit(x[rows], y[rows], classes=[0, 1])
    assert_allclose(classifier.model_.means, [np.nanmean(x[y == c], axis=0) for c in (0, 1)])
    assert_allclose(classifier.model_.covariances, [np.nanvar(x[y == c], axis=0) for c in (0, 1)], rtol=1e-6)


@pytest.mark.parametrize(("held", "tolerance"), [(2**20, 1e-4), (64, 0.05)], ids=["held", "settled"])
def test_correlated_chunks_with_gaps_approach_the_whole_fit(monkeypatch, rng, held, tolerance):
    monkeypatch.setattr(fitter, "MAX_HELD_CELLS", held)
    y = np.arange(600) % 2
    x = rng.normal(size=(600, 2)) @ [[1, 0.8], [0, 0.6]] + y[:, None]
    x[60:, 1][x[60:, 0] > 1] = np.nan
    x[60, 0] = np.nan
    whole, chunked = BayesClassifier(shrinkage=0).fit(x, y), BayesClassifier(shrinkage=0)
    for rows in np.split(np.arange(600), [60, 61, 200, 400]):
        chunked.partial_fit(x[rows], y[rows], classes=[0, 1])
    assert_allclose(chunked.model_.means, whole.model_.means, atol=tolerance)
    assert abs(np.nanmean(x[y == 1, 1]) - whole.model_.means[1, 1]) > 0.3
    with pytest.raises(ValueError, match=r"y has \[2\], but classes has only \[0, 1\]"):
        chunked.partial_fit(x[:2], [0, 2])


@pytest.mark.parametrize("marker", [np.finfo(np.float32).min, np.finfo(np.float32).max, 9.96921e36])
def test_a_no_data_row_gets_no_class(marker):
    classifier, x = BayesClassifier().fit(X.to_numpy(), Y), X.to_numpy(np.float32)[:3].copy()
    x[1] = marker
    assert np.isnan(classifier.predict_proba(x)).all(axis=1).tolist() == [False, True, False]
    with pytest.raises(ValueError, match=r"Row 1 .* no data"):
        classifier.predict(x)
    assert BayesClassifier().fit(X * 1e36, Y).score(X * 1e36, Y) > 0.98


def test_score_refuses_labels_of_another_kind():
    for y, other in ((Y, Y.astype(str)), (Y.astype(str), Y)):
        with pytest.raises(ValueError, match="Mix of label input types"):
            BayesClassifier().fit(X, y).score(X, other)
    with pytest.raises(ValueError, match="y is masked"):
        BayesClassifier().fit(X, np.ma.masked_equal(Y.to_numpy(), 2))


def test_named_costs_are_matched_on_both_axes_and_kept():
    x, y, names = X.iloc[:, :2], Y.map({0: "a", 1: "b", 2: "c"}), list("abc")
    loss, priors = np.array([[0.0, 1, 2], [3, 0, 1], [9, 7, 0]]), np.array([0.2, 0.3, 0.5])
    classifier = BayesClassifier(loss=loss, priors=priors, reject_cost=[0.3, 2, 1]).partial_fit(x, y, names)
    named = pd.DataFrame(loss, names, names, copy=True)
    loss[:], priors[:] = 0, [1, 0, 0]
    expected = classifier.predict(x)
    assert set(expected) == {*names, "reject"}
    options = {"priors": {"c": 0.5, "a": 0.2, "b": 0.3}, "reject_cost": {"b": 2, "a": 0.3, "c": 1}}
    for rows, columns in (("cab", "abc"), ("abc", "bca"), ("cab", "cba")):
        ours = BayesClassifier(loss=named.loc[list(rows), list(columns)], **options)
        assert_array_equal(ours.fit(x, y).predict(x), expected)
    with pytest.raises(ValueError, match="order is unclear"):
        BayesClassifier(loss=pd.DataFrame(named.to_numpy(), index=list("cab"))).fit(x, y)
    for option in ({"priors": options["priors"]}, {"loss": named}):
        with pytest.raises(ValueError, match=r"cross_val_predict replaces the labels.*as an array"):
            model_selection.cross_val_predict(BayesClassifier(**option), x, y, method="predict_proba")


def test_rows_that_are_all_equal_give_the_priors():
    x = np.ones((8, 2))
    assert_allclose(BayesClassifier().fit(x, [0, 0, 0, 1] * 2).predict_proba(x), [[0.75, 0.25]] * 8)


def test_a_saved_fit_decides_as_the_estimator_does(tmp_path):
    fitted, path = BayesClassifier(reject_cost=0.01).fit(X, Y), tmp_path / "model.npz"
    bj.save(path, fitted.model_, rule=fitted.rule_)
    with jax.enable_x64(True):
        assert_array_equal(bj.decide(bj.load(path), X, bj.load_rule(path)), fitted.predict(X))


def test_mixtures_on_a_raw_table(rng):
    """Each class has two opposite corners of a square, which no pair of diagonal Gaussians can separate."""
    table, y = mixed_table(rng)
    side = rng.choice([-4, 4], 120)
    table = table.assign(size=side + rng.normal(size=120), age=side * (2 * y - 1) + rng.normal(size=120))
    table.iloc[0, 0] = np.nan
    options = {"covariance_type": "diag", "num_components": 2, "random_state": 0}
    classifier = pickle.loads(pickle.dumps(BayesClassifier(**options).fit(table, y)))
    assert (
        classifier.score(table, y)
        > 0.98
        > 0.8
        > BayesClassifier(covariance_type="diag").fit(table, y).score(table, y)
    )
    assert_array_equal(
        classifier.predict_proba(table), BayesClassifier(**options).fit(table, y).predict_proba(table)
    )
    assert not hasattr(classifier, "partial_fit")
    with pytest.raises(ValueError, match="cannot take more rows"):
        classifier.set_params(num_components=1).partial_fit(table, y)


class OnlyPublicNames(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith(("bayes_jax._", "jax")), (module, name)
        return super().find_class(module, name)


def test_a_later_release_opens_a_pickle(monkeypatch):
    table = X.assign(band=pd.cut(X.iloc[:, 0], 3))
    fitted = BayesClassifier(reject_cost=0.01).fit(table, Y)
    stored = pickle.dumps(fitted)
    more = pickle.loads(stored).partial_fit(table, Y)
    assert more.model_.blocks[0].model.means == pytest.approx(fitted.model_.blocks[0].model.means)
    monkeypatch.setattr("bayes_jax.sklearn.__version__", "99.0")
    with monkeypatch.context() as patch:
        patch.setattr(jax, "device_put", None)  # A server that loads it may still fork.
        later = OnlyPublicNames(io.BytesIO(stored)).load()
    for estimator in (later, pickle.loads(pickle.dumps(later))):
        assert np.array_equal(estimator.predict_proba(table), fitted.predict_proba(table))
        assert np.array_equal(estimator.predict(table), fitted.predict(table))
        with pytest.raises(ValueError, match="pickled by another release"):
            estimator.partial_fit(table, Y)


def test_a_subclass_may_have_fewer_parameters():
    class Linear(BayesClassifier):
        def __init__(self):
            super().__init__(covariance_type="tied")

    assert_allclose(Linear().fit(X, Y).coef_, BayesClassifier(covariance_type="tied").fit(X, Y).coef_)
