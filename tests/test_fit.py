"""Fits against scikit-learn and NumPy, on real and on awkward data."""

import functools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB

import bayes_jax as bj
from bayes_jax._core.anchors import unpacked
from bayes_jax._families.blocks.fitter import BlocksFitter
from bayes_jax._families.discrete.bernoulli import BernoulliFitter
from bayes_jax._families.discrete.categorical import CategoricalFitter
from bayes_jax._families.gaussian.fitter import GaussianFitter
from bayes_jax._families.student_t.fitter import PredictiveFitter
from tests.fitters import batch, in_passes, in_turn
from tests.oracles import TYPES, Truth, all_finite, densify, random_truth


class MaximumLikelihoodQDA(QuadraticDiscriminantAnalysis):
    """Some releases of scikit-learn divide the scatter by n - 1, and others by n."""

    def fit(self, x, y):
        super().fit(x, y)
        self.scalings_ = [
            scaling * x[y == c].var(axis=0).sum() / scaling.sum() for c, scaling in enumerate(self.scalings_)
        ]
        return self


EACH_KIND = ["full", "tied_diag", "spherical"]
PEERS = {
    "full": lambda: MaximumLikelihoodQDA(tol=0),
    "tied": lambda: LinearDiscriminantAnalysis(solver="lsqr"),
    "diag": lambda: GaussianNB(var_smoothing=0),
}


@functools.cache
def load(name):
    return getattr(datasets, f"load_{name}")(return_X_y=True)


@functools.cache
def jitted_fit(**static):
    return jax.jit(functools.partial(bj.fit_gaussian, **static))


def traced_fit(x, y, num_classes=3, **options):
    """Numbers are traced, so that cases which differ only in them share a compilation."""
    static = {name: options.pop(name) for name in list(options) if isinstance(options[name], str)}
    return jitted_fit(num_classes=num_classes, **static)(x, y, **options)


def iris_with_constant_columns():
    """In millimeters, no log-evidence is near 0, where a relative tolerance would mean nothing."""
    x, y = load("iris")
    return np.insert(10 * x, [0, 2, 4], 0.1, axis=1), y


def assert_same_model(left, right, tolerance):
    for name in ("means", "covariances", "priors"):
        assert_allclose(getattr(left, name), getattr(right, name), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("covariance_type", PEERS)
@pytest.mark.parametrize("name", ["iris", "breast_cancer"])
def test_posteriors_match_scikit_learn(name, covariance_type, dtype):
    x, y = load(name)
    expected = PEERS[covariance_type]().fit(x, y).predict_proba(x)
    model = bj.fit_gaussian(x.astype(dtype), y, covariance_type=covariance_type, ddof=0)
    assert_allclose(
        bj.posterior(model, x.astype(dtype)), expected, atol=1e-4 if dtype is np.float32 else 1e-7
    )


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize(("ddof", "shrinkage"), [(1, 0.0), (0, 0.3)])
@pytest.mark.quick
def test_covariances_match_numpy(covariance_type, ddof, shrinkage, x64):
    x, y = load("wine")
    by_class = np.stack([np.cov(x[y == c].T, ddof=ddof) for c in range(3)])
    pooled = np.average(by_class, axis=0, weights=np.bincount(y) - ddof)
    expected = np.stack([pooled] * 3) if covariance_type.startswith("tied") else by_class
    expected = (1 - shrinkage) * expected + shrinkage * np.diag(np.diag(pooled))
    if covariance_type.endswith("diag"):
        expected = expected * np.eye(13)
    if covariance_type.endswith("spherical"):
        expected = np.einsum("cii,jk->cjk", expected, np.eye(13)) / 13
    options = {
        "covariance_type": covariance_type,
        "ddof": ddof,
        "shrinkage": shrinkage,
        "priors": [0.1, 0.1, 0.8],
    }
    for fit in (bj.fit_gaussian, traced_fit):
        assert_allclose(
            densify(fit(x, y, **options).covariances, covariance_type, 3, 13), expected, rtol=1e-9
        )


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_weights_count_as_repeated_rows(covariance_type, x64, rng):
    x, y = load("iris")
    weights = rng.integers(0, 4, len(y))
    options = {"covariance_type": covariance_type, "shrinkage": "auto"}
    repeated = bj.fit_gaussian(x.repeat(weights, axis=0), y.repeat(weights), **options)
    padded = np.where(weights[:, None] == 0, np.nan, x)
    for fit in (bj.fit_gaussian, traced_fit):
        assert_same_model(fit(padded, y, weights=weights, **options), repeated, 1e-11)


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize("chunks", [7, 40])  # 40 chunks are 30 single rows, and 10 empty ones.
def test_any_chunking_gives_the_whole_fit(covariance_type, chunks):
    x, y = load("iris")
    x, y = np.c_[x[::5] + 1e4, np.full(30, 0.1)], y[::5]
    parts = [
        bj.moments(x[rows], y[rows], 3, covariance_type=covariance_type)
        for rows in np.array_split(np.arange(30), chunks)
    ]
    merged = bj.gaussian_from_moments(functools.reduce(bj.merge_moments, parts), shrinkage="auto")
    assert_same_model(merged, bj.fit_gaussian(x, y, covariance_type=covariance_type, shrinkage="auto"), 1e-6)


MIXED = BlocksFitter((((0, 2), GaussianFitter("diag")), ((1, 3), CategoricalFitter(0.5, 3))))
FITTERS = {
    "gaussian": (
        GaussianFitter("tied", "auto"),
        functools.partial(bj.fit_gaussian, covariance_type="tied", shrinkage="auto"),
    ),
    "bernoulli": (BernoulliFitter(), bj.fit_bernoulli),
    "student_t": (PredictiveFitter(), bj.fit_predictive),
    "categorical": (
        CategoricalFitter(1.0, 3),
        functools.partial(bj.fit_categorical, num_categories=3),
    ),
    "independent": (
        MIXED,
        functools.partial(
            bj.fit_independent, categorical=[1, 3], covariance_type="diag", num_categories=3, smoothing=0.5
        ),
    ),
}


def assert_same_leaves(left, right, tolerance):
    assert jax.tree.structure(left) == jax.tree.structure(right)
    for ours, theirs in zip(*(jax.tree.leaves(unpacked(tree)) for tree in (left, right)), strict=True):
        assert_allclose(ours, theirs, atol=tolerance)


@pytest.mark.parametrize("kind", FITTERS)
def test_fitters_pickle_and_merge_to_the_fit_of_all_rows(kind, rng):
    empty, fit = FITTERS[kind]
    x, y, weights = rng.integers(0, 2, (64, 4)), np.arange(64) // 22, rng.integers(0, 4, 64)
    # The rows are sorted by class, so each chunk lacks a class.
    first, second, third = (
        batch(x[rows], y[rows], weights[rows], 3, ["a", "b", "c"])
        for rows in np.split(np.arange(64), [1, 30])
    )
    expected = fit(x, y, weights=weights, num_classes=3, labels=["a", "b", "c"])
    start = pickle.loads(pickle.dumps(in_turn(empty, first, second)))
    for fitter in (in_turn(start, third), in_passes(empty, third, first, second)):
        assert_same_leaves(fitter.model(), expected, 1e-6)
    assert_allclose(fitter.model({"c": 0.5, "a": 0.2, "b": 0.3}).priors, [0.2, 0.3, 0.5], rtol=1e-6)
    with pytest.raises(ValueError, match="no rows"):
        empty.model()


def test_fitters_merge_under_jit(rng):
    x, y = rng.integers(0, 3, (64, 4)).astype(np.float32), np.arange(64) % 3

    def fit(x, y):
        return in_turn(MIXED, batch(x[::2], y[::2]), batch(x[1::2], y[1::2])).model()

    assert_same_leaves(jax.jit(fit)(x, y), FITTERS["independent"][1](x, y), 1e-5)


def counted(*chunks):
    return in_passes(CategoricalFitter(), *(batch(rows, [0], None, 1, encode_text=True) for rows in chunks))


def test_counts_of_other_values_merge_into_wider_tables():
    model = counted([[1, "red"]], [[2, "blue"]]).model()
    assert model.categories == (None, ("blue", "red"))
    assert_allclose(np.exp(bj.log_likelihood(model, [[0, "red"], [2, "blue"]])), [[0.1], [0.2]], rtol=1e-6)


def test_a_column_cannot_change_its_kind_between_chunks():
    with pytest.raises(ValueError, match="numbers in one chunk and text in another"):
        counted([["red"]], [[1]])


def test_moments_merge_in_a_scan():
    x, y = load("iris")

    def add(total, row):
        return bj.merge_moments(total, bj.moments(*row, 3)), None

    total, _ = jax.lax.scan(add, bj.moments(x[:0], y[:0], 3), (x, y))
    assert_same_model(bj.gaussian_from_moments(total), bj.fit_gaussian(x, y), 1e-5)


@pytest.mark.parametrize("classes", [3, 40])
def test_many_rows_far_from_the_origin(classes, rng):
    x, y = random_truth(rng, classes=classes).rows(rng, 70_001)
    x = (x + 1e4).astype(np.float32)
    expected = [np.cov(x[y == c].T) for c in range(classes)]
    assert_allclose(bj.fit_gaussian(x, y).covariances, expected, atol=1e-6)
    assert_allclose(traced_fit(x, y, classes).covariances, expected, atol=3e-4)


@pytest.mark.parametrize("covariance_type", PEERS)
@pytest.mark.parametrize("shrinkage", [0.0, 0.2, "auto"])
def test_units_change_nothing(covariance_type, shrinkage):
    for name in ("iris", "breast_cancer"):
        x, y = load(name)
        one_huge = np.r_[1e7, np.ones(x.shape[1] - 1)]
        fit = functools.partial(bj.fit_gaussian, y=y, covariance_type=covariance_type, shrinkage=shrinkage)
        expected = bj.posterior(fit(x), x)
        for units in (0.01, one_huge, 1 / one_huge):
            assert_allclose(bj.posterior(fit(x * units), x * units), expected, atol=2e-4)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_an_offset_of_ten_thousand_deviations(covariance_type):
    x, y = load("breast_cancer")
    x = (x + 1e4 * x.std(axis=0)).astype(np.float32)
    model = bj.fit_gaussian(x, y, covariance_type=covariance_type, ddof=0)
    centered = x.astype(np.float64) - x[0]
    assert_allclose(
        bj.posterior(model, x), PEERS[covariance_type]().fit(centered, y).predict_proba(centered), atol=2e-3
    )


@pytest.mark.parametrize("covariance_type", EACH_KIND)
def test_constant_columns_have_no_effect(covariance_type):
    x, y = iris_with_constant_columns()
    varies = np.ptp(x, axis=0) > 0
    assert (~varies).sum() == 3
    changed = np.where(varies, x, 1e6)
    options = {"covariance_type": covariance_type, "shrinkage": "auto"}
    rule = bj.min_risk(outlier_level=0.2)
    narrow = bj.fit_gaussian(x[:, varies], y, **options)
    truth = Truth(
        *(np.asarray(parameter, float) for parameter in (narrow.means, narrow.covariances, narrow.priors)),
        covariance_type,
    )
    log_likelihood = truth.log_likelihood(x[:, varies])
    squared_distances = 2 * (np.diag(truth.log_likelihood(truth.means)) - log_likelihood)
    is_outlier = (squared_distances > stats.chi2.isf(0.2, 4)).all(axis=1)
    joint = log_likelihood + np.log(truth.priors)
    model = bj.fit_gaussian(x, y, **options)
    rebuilt = bj.gaussian(model.means, model.covariances, model.priors, covariance_type=covariance_type)
    for candidate in [model, traced_fit(x, y, **options)] + [rebuilt] * ("spherical" not in covariance_type):
        result = bj.classify(candidate, changed, rule)
        assert_array_equal(result.action, np.where(is_outlier, bj.OUTLIER, joint.argmax(axis=1)))
        assert_allclose(result.log_evidence, special.logsumexp(joint, axis=1), rtol=1e-4)
    drawn, _ = jax.jit(bj.sample, static_argnums=2)(model, jax.random.key(0), 5)
    assert_array_equal(np.asarray(drawn)[:, ~varies], np.float32(0.1))


def test_constant_columns_have_no_effect_in_float32():
    x, y = load("digits")
    varies = x.std(axis=0) > 0
    model = bj.fit_gaussian(x, y, shrinkage=0.2)
    truth = Truth(
        np.array(model.means)[:, varies], np.array(model.covariances)[:, varies][:, :, varies], model.priors
    )
    assert_allclose(
        bj.log_likelihood(model, np.where(varies, x, 1e20)), truth.log_likelihood(x[:, varies]), rtol=1e-5
    )


@pytest.mark.parametrize("covariance_type", EACH_KIND)
def test_a_column_that_gives_the_class_away_is_named(covariance_type):
    x, y = iris_with_constant_columns()
    frame = pd.DataFrame(x[:, :-1]).add_prefix("x").assign(leak=0.1 * y)
    with pytest.raises(ValueError, match="column 'leak' is constant within every class"):
        bj.fit_gaussian(frame, y, covariance_type=covariance_type, shrinkage=0.5)
    model = traced_fit(frame.to_numpy(), y, covariance_type=covariance_type, shrinkage="auto")
    assert np.isnan(model.means).all()


@pytest.mark.parametrize("case", ["line", "one row", "few rows", "identical rows"])
def test_a_thin_class_is_named_and_shrinkage_fits_it(case, dtype, rng):
    thin = {
        "line": rng.normal(size=(30, 1)) * rng.normal(size=5),
        "one row": rng.normal(size=(1, 5)),
        "few rows": rng.normal(size=(4, 5)),
        "identical rows": np.ones((9, 5)),
    }[case]
    x, y = np.r_[rng.normal(size=(50, 5)), thin + 9].astype(dtype), ["fat"] * 50 + ["thin"] * len(thin)
    with pytest.raises(ValueError, match=rf"class 'thin'.* {len(thin)} rows? against 5 features.*shrinkage"):
        bj.fit_gaussian(x, y)
    for shrinkage in (0.1, "auto"):
        model = bj.fit_gaussian(x, y, shrinkage=shrinkage)
        truth = Truth(
            *(np.asarray(parameter, float) for parameter in (model.means, model.covariances, model.priors))
        )
        assert np.array(model.labels)[truth.posterior(x).argmax(axis=1)].tolist() == y


def test_auto_shrinkage_with_many_features_and_small_classes(rng):
    truth = random_truth(rng, classes=16, features=200, spread=6)
    counts = np.tile([10, 30, 100, 400], 4)
    factors = np.linalg.cholesky(truth.dense)

    def draw(counts):
        x = [rng.normal(size=(n, 200)) @ factors[c].T + truth.means[c] for c, n in enumerate(counts)]
        return np.concatenate(x), np.repeat(np.arange(16), counts)

    (x, y), (x_test, y_test) = draw(counts), draw([50] * 16)
    models = {
        s: bj.fit_gaussian(x, y, shrinkage=s, priors=np.full(16, 1 / 16))
        for s in ("auto", 0.1, 0.5, 0.9, 1.0)
    }
    misfit = {s: np.square(np.asarray(model.covariances) - truth.dense).sum() for s, model in models.items()}
    assert min(misfit, key=misfit.get) == "auto"
    assert np.mean(np.asarray(bj.decide(models["auto"], x_test)) == y_test) > 0.85


def test_auto_shrinkage_fades_with_rows_but_keeps_duplicates_invertible(rng):
    x, y = random_truth(rng).rows(rng, 100_000)
    assert_allclose(
        bj.fit_gaussian(x, y, shrinkage="auto").covariances, bj.fit_gaussian(x, y).covariances, atol=2e-3
    )
    assert all_finite(bj.fit_gaussian(x[:, [0, 1, 1]], y, shrinkage="auto", weights=np.full(len(y), 1e6)))


@pytest.mark.parametrize("shrinkage", [0.0, "auto"])
def test_a_class_absent_from_a_traced_batch(shrinkage):
    x, y = load("iris")
    model = traced_fit(x, y, 4, shrinkage=shrinkage)
    assert_allclose(model.priors, [1 / 3, 1 / 3, 1 / 3, 0], atol=1e-6)
    assert_allclose(model.means[3], x.mean(axis=0), rtol=1e-5)
    assert_allclose(
        np.diag(model.covariances[3]), np.mean([x[y == c].var(0, ddof=1) for c in range(3)], 0), rtol=1e-4
    )

    def loss(x):
        fitted = bj.fit_gaussian(x, y, num_classes=4, shrinkage=shrinkage)
        return -bj.log_posterior(fitted, x)[np.arange(150), y].mean()

    gradient = jax.jit(jax.grad(loss))(x)
    assert all_finite(gradient)
    assert np.abs(gradient).max() > 0
    assert jax.eval_shape(jax.vmap(loss), x[None]).shape == (1,)
    with pytest.raises(ValueError, match="Class 3 has no rows"):
        bj.fit_gaussian(x, y, num_classes=4)


@pytest.mark.parametrize("names", [["setosa", "b", "a"], [1, 2, 3], [2.5, -1.0, 0.0]])
def test_labels_come_back(names):
    x, y = load("iris")
    named = np.array(names)[y]
    model = bj.fit_gaussian(x, pd.Series(named))
    assert model.labels == tuple(sorted(names))
    assert (bj.to_labels(model, bj.decide(model, x)) == named).sum() == 147
    assert_array_equal(bj.fit_gaussian(x, named, labels=names).means, bj.fit_gaussian(x, y).means)


def test_data_frames_match_by_name():
    frame, y = datasets.load_iris(return_X_y=True, as_frame=True)
    model = bj.fit_gaussian(frame, y)
    assert model.feature_names == tuple(frame.columns)
    expected = bj.decide(model, frame.to_numpy())
    shuffled = frame[frame.columns[::-1]].assign(note="text")
    assert_array_equal(bj.decide(model, shuffled), expected)
    assert bj.decide(model, shuffled.iloc[120]) == expected[120]
    with pytest.raises(ValueError, match="sepal length"):
        bj.decide(model, frame.rename(columns={frame.columns[0]: "other"}))
    petals = bj.marginalize(model, frame.columns[2:])
    assert_allclose(
        bj.posterior(petals, shuffled), bj.posterior(bj.fit_gaussian(frame.iloc[:, 2:], y), frame), atol=1e-5
    )
    with pytest.raises(ValueError, match="different columns"):
        bj.merge_moments(bj.moments(frame, y, 3), bj.moments(frame[frame.columns[::-1]], y, 3))


def test_uint8_pixels(rng):
    x, y = rng.integers(0, 256, (20, 30, 3)).astype(np.uint8), rng.integers(0, 2, (20, 30)).astype(np.uint8)
    for fit in (bj.fit_gaussian, functools.partial(traced_fit, num_classes=2)):
        assert_allclose(fit(x, y).covariances[1], np.cov(x[y == 1].T), rtol=1e-4)


X, Y = np.arange(12.0).reshape(6, 2) ** 2, np.array([0, 0, 0, 1, 1, 1])
BAD_DATA = {
    "row 1, column 0": {"x": np.where(X == 4, np.nan, X)},
    "weight of row 2": {"weights": np.array([1.0, 1, -1, 1, 1, 1])},
    "from 0 to 1": {"y": np.array([0, 0, 0, 1, 1, 2])},
    r"y\[0\] is -1": {"y": np.array([-1, 0, 0, 1, 1, 1])},
    r"y\[0\] is 0.5": {"y": np.array([0.5, 0, 0, 1, 1, 1])},
    "pass ddof=0": {"weights": np.repeat([0.01, 0.5], 3)},
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data_raises_or_gives_an_invalid_model(message):
    arguments = {"x": X, "y": Y, "num_classes": 2, "shrinkage": 0.5} | BAD_DATA[message]
    with pytest.raises(ValueError, match=message):
        bj.fit_gaussian(**arguments)
    assert_array_equal(bj.decide(traced_fit(**arguments), X), bj.INVALID)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": Y[:5]}, "must have shape"),
        ({"y": [0, 0, 0, 1, 1, np.nan]}, "missing labels"),
        ({"y": ["a", "a", "a", "b", "b", None]}, "missing labels"),
        ({"y": ["a", "a", "a", "b", "b", np.nan]}, "missing labels"),
        ({"x": X + 1.7e9, "shrinkage": 0.5}, "Center that column"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"labels": ["a", "b"]}, "pass num_classes"),
        ({"shrinkage": 1.5}, "from 0 to 1"),
        ({"shrinkage": "ledoit"}, "'auto'"),
        ({"ddof": -1}, "ddof"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        bj.fit_gaussian(**{"x": X, "y": Y} | options)


def test_auto_shrinkage_spares_a_rare_wide_class(rng):
    x, y = rng.normal(size=(200, 3)), np.arange(200) % 2
    x[y == 1, 0] *= 1000
    model = bj.fit_gaussian(x, y, weights=np.where(y, 1, 1e4), shrinkage="auto")
    assert_allclose(model.covariances[1, 0, 0], x[y == 1, 0].var(), rtol=0.1)


def test_pandas_names_are_never_silently_ignored():
    x, y = load("iris")
    model, frame = bj.fit_gaussian(x, np.array(list("abc"))[y]), pd.DataFrame(x)
    assert_array_equal(bj.decide(model, frame[[3, 2, 1, 0]]), bj.decide(model, x))
    with pytest.raises(ValueError, match="labels are"):
        bj.with_priors(model, pd.Series({"c": 0.8, "b": 0.1, "A": 0.1}))
    loss = pd.DataFrame(1 - np.eye(3), index=list("cba"), columns=list("cba"))
    for rule in (bj.min_risk(loss), bj.min_risk(loss[list("abc")])):
        assert bj.to_labels(model, bj.decide(model, x[[0, 149]], rule), rule).tolist() == ["a", "c"]
    with pytest.raises(ValueError, match="order is unclear"):
        bj.decide(model, x, bj.min_risk(loss.reset_index(drop=True)))
