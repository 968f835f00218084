"""The scikit-learn estimator on wide rows and on counts."""

import pickle
import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn import datasets, naive_bayes
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.utils import estimator_checks

import bayes_jax as bj
from bayes_jax._families.binned import fitter
from bayes_jax._inputs.rows import SparseRows
from bayes_jax.sklearn import BayesClassifier
from tests.oracles import as_effective_rows

pytestmark = pytest.mark.usefixtures("auto")

X, Y = datasets.load_wine(return_X_y=True, as_frame=True)


@pytest.mark.parametrize(
    "name",
    [
        "transformer_general",
        "transformers_unfitted",
        "transformer_get_feature_names_out",
        "set_output_transform",
    ],
)
def test_scikit_learns_own_checks_of_a_transformer(name):
    getattr(estimator_checks, f"check_{name}")("BayesClassifier", BayesClassifier(covariance_type="tied"))


@pytest.mark.parametrize("mean_rank", [None, 1])
def test_transform_gives_fishers_coordinates(mean_rank):
    ours = BayesClassifier(covariance_type="tied", shrinkage=0, mean_rank=mean_rank).set_output(
        transform="pandas"
    )
    found = ours.fit_transform(X, Y)
    theirs = LinearDiscriminantAnalysis(solver="eigen", n_components=mean_rank).fit_transform(X, Y)
    theirs -= theirs.mean(axis=0)
    assert list(found) == [f"bayesclassifier{k}" for k in range(mean_rank or 2)]
    assert_allclose(found.to_numpy() * np.sign(found.to_numpy()[0] * theirs[0]), theirs, atol=1e-8)
    gappy = X.iloc[:2].assign(ash=np.nan)
    with jax.enable_x64(True):
        filled = gappy.assign(ash=np.asarray(bj.impute(ours.model_, gappy).mean)[:, 2])
    assert_allclose(ours.transform(gappy), ours.transform(filled), atol=1e-9)


@pytest.mark.parametrize(
    "options", [{"covariance_type": "tied_low_rank", "rank": 2}, {"covariance_type": "tied", "mean_rank": 1}]
)
def test_the_coefficients_of_the_tied_models_give_their_posteriors(options):
    ours = pickle.loads(pickle.dumps(BayesClassifier(**options).fit(X, Y)))
    assert_allclose(
        special.softmax(X.to_numpy() @ ours.coef_.T + ours.intercept_, axis=1),
        ours.predict_proba(X),
        atol=1e-9,
    )


@pytest.mark.parametrize("options", [{"covariance_type": "low_rank", "rank": 2}, {"mean_rank": 1}])
def test_it_passes_the_options_to_the_fit(options):
    ours = BayesClassifier(pooling=0.4, **options).fit(X, Y).model_
    with jax.enable_x64(True):
        expected = bj.fit_gaussian(X, Y, pooling=0.4, shrinkage="auto", ddof=0, **options)
        assert_allclose(ours.means, expected.means)
        assert_allclose(ours.covariances, expected.covariances)


def test_a_low_rank_fit_takes_a_column_that_varies_only_between_classes():
    model = BayesClassifier(covariance_type="low_rank", rank=1).fit(X.assign(leak=Y), Y).model_
    with jax.enable_x64(True):
        assert_allclose(model.variances[:, -1], 1e-9 * Y.var(ddof=0))


def test_methods_exist_only_where_they_have_a_meaning():
    for options in ({}, {"family": "poisson"}, {"covariance_type": "tied", "binned": True}):
        assert not any(hasattr(BayesClassifier(**options), name) for name in ("transform", "fit_transform"))
    with pytest.raises(AttributeError, match="Call fit"):
        BayesClassifier(covariance_type="low_rank").partial_fit(X, Y, [0, 1, 2])
    for options, message in (
        ({"family": "normal"}, "family must be"),
        ({"num_components": 2, "pooling": 0.5}, "one Gaussian"),
    ):
        with pytest.raises(ValueError, match=message):
            BayesClassifier(**options).fit(X, Y)
    with pytest.raises(ValueError, match="Negative values"):
        BayesClassifier(family="multinomial").fit(-X, Y)


@pytest.mark.parametrize(
    "option", [{"binned": True}, {"rank": 2}, {"pooling": 0.5}, {"mean_rank": 1}, {"num_components": 2}]
)
def test_a_family_for_counts_refuses_what_it_would_ignore(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} .*family='multinomial'"):
        BayesClassifier(family="multinomial", **option).fit(X, Y)


@pytest.mark.parametrize("family", ["multinomial", "poisson"])
def test_a_family_for_counts_gives_its_own_causes(family):
    x, y = np.array([[3.0, 0], [2, 1], [0, 4], [1, 2]]), [0, 0, 1, 1]
    fitted, bad = BayesClassifier(family=family).fit(x, y), np.array([[1.0, 1], [2, -1]])
    for rows in (bad, sparse.csr_array(bad)):
        with pytest.raises(ValueError, match="Row 1 of X has a negative count"):
            fitted.predict(rows)
    with pytest.raises(AttributeError, match=r"need Gaussian classes\. For counts"):
        fitted.coef_  # noqa: B018
    with pytest.raises(ValueError, match="Negative values"):
        BayesClassifier(family=family, binned=[0]).fit(x * [1, -1], y)
    assert BayesClassifier(family=family, binned=[1]).fit(x * [1, -1], y).n_features_in_ == 2


@pytest.mark.parametrize(
    ("family", "peer"),
    [("multinomial", naive_bayes.MultinomialNB), ("bernoulli", naive_bayes.BernoulliNB), ("poisson", None)],
)
def test_sparse_counts_stay_sparse(family, peer, rng, monkeypatch):
    x = sparse.csr_array(rng.poisson(0.2, (90, 40)).clip(max=1 if family == "bernoulli" else 9))
    y, weights = np.arange(90) % 3, rng.random(90)
    if peer is None:
        with jax.enable_x64(True):
            expected = bj.posterior(
                bj.fit_poisson(x.toarray(), y, smoothing=0.5, weights=weights), x.toarray()
            )
    else:
        expected = peer(alpha=0.5).fit(x, y, as_effective_rows(weights, y)).predict_proba(x)
    monkeypatch.setattr(SparseRows, "__getitem__", lambda *_: pytest.fail("The rows were made dense."))
    whole, chunked = (BayesClassifier(family=family, smoothing=0.5) for _ in range(2))
    for rows in (slice(2), slice(2, None)):
        chunked.partial_fit(x[rows], y[rows], [0, 1, 2], weights[rows])
    for ours in (whole.fit(x, y, weights), chunked):
        assert_allclose(ours.predict_proba(x), expected, atol=1e-9)


def test_binned_columns_are_those_of_fit_independent():
    options = {
        "binned": ["proline", "ash"],
        "num_bins": 4,
        "covariance_type": "diag",
        "shrinkage": 0.0,
        "ddof": 0,
    }
    with jax.enable_x64(True):
        expected = bj.posterior(bj.fit_independent(X, Y, **options), X)
    assert_allclose(BayesClassifier(**options).fit(X, Y).predict_proba(X), expected, atol=1e-9)


@pytest.mark.parametrize("weight", [1, 1e-3])
def test_bins_in_chunks_are_those_of_the_whole_fit_though_the_rows_are_sorted(weight):
    x, y, chunked = X.to_numpy(), Y.to_numpy(), BayesClassifier(binned=True)
    for rows in np.split(np.arange(178), [40, 41, 42, 59, 130]):
        buffer = x[rows]
        chunked.partial_fit(buffer, y[rows], [0, 1, 2], np.full(len(rows), weight))
        buffer[:] = 0
        chunked = pickle.loads(pickle.dumps(chunked))
    assert_allclose(
        chunked.predict_proba(x), BayesClassifier(binned=True).fit(x, y).predict_proba(x), atol=1e-9
    )
    assert chunked.score(x, y) > 0.97


def test_more_binned_rows_than_can_be_held_get_a_remedy_that_works(monkeypatch):
    monkeypatch.setattr(fitter, "MAX_HELD_CELLS", 100 * 13)
    classifier = BayesClassifier(binned=True, num_bins=4).partial_fit(X[:100], Y[:100], [0, 1, 2])
    with pytest.raises(ValueError, match="Call fit on a random sample"):
        classifier.partial_fit(X[100:], Y[100:])
    is_sampled = np.arange(178) % 3 == 0
    classifier.fit(X[is_sampled], Y[is_sampled]).partial_fit(X[~is_sampled], Y[~is_sampled])
    with jax.enable_x64(True):
        block = classifier.model_.blocks[0].model
        counts = np.zeros((3, 4))
        np.add.at(counts, (Y, np.digitize(X["magnesium"], block.edges[4])), 1)
        assert_allclose(block.probabilities[4], (counts + 1) / (counts + 1).sum(axis=1, keepdims=True))


def test_wide_rows_are_scored_in_small_batches_and_a_huge_model_is_refused(rng):
    x, y = rng.normal(size=(6, 20_000)), np.arange(6) % 2
    ours = BayesClassifier(covariance_type="tied_diag").fit(x, y)
    rows = sparse.eye_array(600, 20_000, format="csr")
    tracemalloc.start()
    ours.predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 600 * 20_000 / 2
    with pytest.raises(ValueError, match="TB of memory"):
        BayesClassifier().fit(sparse.eye_array(6, 10**6, format="csr"), y)
