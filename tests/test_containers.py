"""The same rows, through every container and every public entry, give the same answer."""

import functools
import inspect

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from bayes_jax._inputs import rows
from bayes_jax.sklearn import BayesClassifier
from tests.containers import COLUMNS, NAMED, NUMERIC, UNNAMED, memory_map
from tests.oracles import random_truth

pytestmark = pytest.mark.usefixtures("auto")

RNG, KEY, NAMES = np.random.default_rng(0), jax.random.key(0), list("abcd")
TRUTH = random_truth(RNG)
X, Y = TRUTH.rows(RNG, 100)
X = X.astype(np.float32).astype(np.float64)
GAPPY = np.where(RNG.random(X.shape) < 0.1, np.nan, X)
BITS = np.where(np.isnan(GAPPY), np.nan, GAPPY > 0)
WEIGHTS = RNG.integers(1, 5, 100) / 2
MODEL = bj.fit_gaussian(pd.DataFrame(X, columns=NAMES), Y)
COINS = bj.fit_bernoulli(pd.DataFrame(BITS, columns=NAMES), Y, missing=True)
NOISE = bj.gaussian_noise(0.5)


def streamed(model, x):
    return np.concatenate([chunk.risk for chunk in bj.stream(model, x, missing=True, chunk_rows=64)])


def scoring(function, **options):
    return GAPPY, lambda x: function(MODEL, x, missing=True, **options)


def estimated(x):
    return BayesClassifier().fit(x, Y).predict_proba(x)


ENTRIES = {
    **{
        function.__name__: scoring(function)
        for function in (
            bj.decide,
            bj.classify,
            bj.posterior,
            bj.log_posterior,
            bj.log_likelihood,
            bj.log_discriminant,
            bj.log_evidence,
            bj.squared_mahalanobis,
        )
    },
    "monte_carlo_posterior": scoring(bj.monte_carlo_posterior, noise=NOISE, key=KEY, num_samples=16),
    "probit_posterior": (
        GAPPY,
        lambda x: bj.probit_posterior(
            bj.fit_gaussian(pd.DataFrame(X, columns=NAMES), Y > 0, covariance_type="tied"),
            x,
            NOISE,
            missing=True,
        ),
    ),
    "stream": (GAPPY, lambda x: streamed(MODEL, x)),
    "stream, in chunks": (GAPPY, lambda x: streamed(MODEL, [x, {"x": x}])),
    "fit_gaussian": (GAPPY, lambda x: bj.fit_gaussian(x, Y, missing=True)),
    "fit_gaussian, diagonal": (GAPPY, lambda x: bj.fit_gaussian(x, Y, covariance_type="diag", missing=True)),
    "fit_independent": (GAPPY, lambda x: bj.fit_independent(x, Y, missing=True)),
    "impute": (GAPPY, lambda x: bj.impute(MODEL, x)),
    "fit_tree": (
        GAPPY,
        lambda x: bj.fit_tree(x, Y, num_bins=3, smoothing=5, missing=True).density.link_roots,
    ),
    "sample_features": (GAPPY, lambda x: bj.sample_features(MODEL, x, KEY, 2)),
    "marginal_log_posterior": (
        GAPPY,
        lambda x: bj.marginal_log_posterior(
            lambda rows: bj.log_posterior(MODEL, rows), MODEL, x, KEY, num_samples=2
        ),
    ),
    "fine_tune": (X, lambda x: bj.fine_tune(MODEL, x, Y, KEY, max_steps=2).means),
    "fit_mixture": (GAPPY, lambda x: bj.fit_mixture(x, Y, 1, KEY, missing=True)),
    "fit_predictive": (X, lambda x: bj.fit_predictive(x, Y)),
    "moments": (X, lambda x: bj.gaussian_from_moments(bj.moments(x, Y, 3))),
    "fit_bernoulli": (BITS, lambda x: bj.fit_bernoulli(x, Y, missing=True)),
    "fit_categorical": (BITS, lambda x: bj.fit_categorical(x, Y, missing=True)),
    "fit_poisson": (BITS, lambda x: bj.fit_poisson(x, Y, missing=True)),
    "fit_multinomial": (BITS, lambda x: bj.fit_multinomial(x, Y, missing=True)),
    "add_classes": (X, lambda x: bj.add_classes(MODEL, x, Y + 3, None)),
    "top_classes": scoring(bj.top_classes, k=2),
    "weight_of_evidence": scoring(bj.weight_of_evidence),
    "value_of_information": (BITS, lambda x: bj.value_of_information(COINS, x)),
    "calibrate": (BITS, lambda x: bj.calibrate(COINS, x, Y, missing=True).corrections().calibration.biases),
    "cross_validate": (X, lambda x: bj.cross_validate(bj.fit_gaussian, x, Y, KEY, num_folds=2)),
    "fit_best": (X, lambda x: bj.fit_best(x, Y, KEY, candidates={"a": bj.fit_gaussian}, num_folds=2).model),
    "BayesClassifier": (GAPPY, estimated),
    "error bars": (
        abs(GAPPY),
        lambda std: bj.posterior(MODEL, GAPPY, missing=True, noise=bj.gaussian_noise(std)),
    ),
}


def assert_same(found, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.isfinite(theirs).all()
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_every_function_that_takes_rows_is_an_entry():
    functions = {name for name in bj.__all__ if inspect.isfunction(getattr(bj, name))}
    takers = {
        name for name in functions if {"x", "source"} & set(inspect.signature(getattr(bj, name)).parameters)
    }
    assert len(takers) > 15
    assert takers <= set(ENTRIES)


def test_the_plain_array_gives_the_right_answer():
    assert_allclose(
        bj.posterior(TRUTH.model(), GAPPY, missing=True), TRUTH.partial_posterior(GAPPY), atol=1e-5
    )


@pytest.mark.parametrize("entry", ENTRIES)
def test_numbers_in_every_container(entry, subtests, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BATCH_CELLS", 64 * 4)
    values, call = ENTRIES[entry]
    expected, frame = call(values), pd.DataFrame(values, columns=NAMES)
    containers = NAMED | UNNAMED | NUMERIC | {"memory map": functools.partial(memory_map, folder=tmp_path)}
    for name, convert in containers.items():
        if entry == "stream" and isinstance(convert(frame), list):
            continue  # A list is a source of chunks.
        with subtests.test(name):
            assert_same(call(convert(frame)), expected)


@pytest.mark.parametrize("container", NAMED)
def test_columns_are_matched_by_name(container):
    frame = pd.DataFrame(GAPPY, columns=NAMES).assign(note="other")[["d", "note", "b", "a", "c"]]
    x, expected = NAMED[container](frame), bj.classify(MODEL, GAPPY, missing=True).risk
    assert_same(bj.classify(MODEL, x, missing=True).risk, expected)
    assert_same(streamed(MODEL, x), expected)
    assert bj.fit_independent(x, Y, missing=True).feature_names == tuple(frame)
    with pytest.raises(ValueError, match=r"lacks the model's columns \['c'\]"):
        bj.decide(MODEL, NAMED[container](frame.iloc[:, :4]))


@pytest.mark.parametrize("container", NAMED | UNNAMED)
def test_text_in_every_container(container):
    codes = np.digitize(GAPPY[:, 3], [-0.5, 0.5]) + 0 * GAPPY[:, 3]
    words = pd.Series(codes).map({0: "blue", 1: "none", 2: "red"})
    frame, coded = pd.DataFrame(GAPPY, columns=NAMES).assign(d=words), np.c_[GAPPY[:, :3], codes]
    convert, options = (NAMED | UNNAMED)[container], {"missing": True, "weights": WEIGHTS}
    x = convert(frame)
    model = bj.fit_independent(x, Y, **options)
    assert model.categories == (None, None, None, ("blue", "none", "red"))
    expected = bj.classify(bj.fit_independent(coded, Y, categorical=[3], **options), coded, missing=True)
    assert_same(bj.classify(model, x, missing=True), expected)
    assert_same(streamed(model, [x]), expected.risk)
    assert_same(estimated(x), BayesClassifier(categorical=[3]).fit(coded, Y).predict_proba(coded))
    assert_same(
        bj.fit_categorical(convert(frame[["d"]]), Y, **options),
        bj.fit_categorical(coded[:, 3:], Y, **options),
    )
    unseen = convert(frame.assign(d=words.replace("red", "green")))
    assert_array_equal(
        bj.decide(model, unseen, missing=True), np.where(codes == 2, bj.INVALID, expected.action)
    )


@pytest.mark.parametrize("container", COLUMNS)
def test_labels_weights_and_scores_in_every_container(container):
    actions, log_posterior = np.asarray(bj.decide(MODEL, X)), np.asarray(bj.log_posterior(MODEL, X))
    words = np.array(["x", "y", "z"])[Y]

    def answers(convert):
        y, weights = convert(Y), convert(WEIGHTS)
        named = bj.fit_gaussian(X, convert(words), weights=weights)
        assert named.labels == ("x", "y", "z")
        return (
            named,
            bj.fit_categorical(BITS, y, weights=weights, missing=True),
            bj.moments(X, y, 3, weights=weights),
            bj.evaluate(convert(actions), y, num_classes=3, weights=weights).confusion,
            bj.evaluate(actions, convert(words), labels=named.labels).confusion,
            bj.reject_curve(log_posterior, y, weights=weights),
            bj.empirical_roc(convert(X[:, 0]), convert(Y % 2), weights=weights),
            bj.neyman_pearson_threshold(convert(X[:, 0]), 0.2),
            # scikit-learn's conventions refuse integer labels that are held as objects.
            BayesClassifier().fit(X, Y if container == "objects" else y, weights).score(X, y, weights),
        )

    for ours, theirs in zip(
        *(jax.tree.leaves(answers(convert)) for convert in (COLUMNS[container], np.asarray)), strict=True
    ):
        assert_allclose(ours, theirs, rtol=1e-6)
