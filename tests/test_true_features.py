"""Draws of the true features, and other classifiers averaged over them."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier

import bayes_jax as bj
from tests.families import KEY, PRIORS, ROWS, TABLE, case

pytestmark = pytest.mark.usefixtures("auto")

NOISE = np.array([[0.5, 0.3], [0.3, 0.8]])


def drawn_for(model, row, **options):
    return np.asarray(bj.sample_features(model, np.tile(row, (ROWS, 1)), KEY, 100, **options)).reshape(-1, 2)


@pytest.mark.parametrize(
    ("family", "row", "noise", "covariance"),
    [
        ("mixture", [1.0, np.nan], bj.gaussian_noise([0.5, np.nan]), np.array([[0.25]])),
        ("low rank", [1.0, 2.0], bj.gaussian_noise([0.5, 2.0]), np.diag([0.25, 4.0])),
        ("diagonal", [1.0, 2.0], bj.gaussian_noise(covariance=NOISE), NOISE),
    ],
)
def test_draws_have_the_moments_of_samples_weighed_by_their_likelihood(family, row, noise, covariance):
    model, seen = case(family).model, len(covariance)
    true = np.asarray(bj.sample(model, KEY, 200_000)[0], float)
    weights = stats.multivariate_normal(row[:seen], covariance).pdf(true[:, :seen])
    drawn = drawn_for(model, row, noise=noise)
    assert_allclose(drawn.mean(axis=0), np.average(true, axis=0, weights=weights), atol=0.03)
    assert_allclose(np.cov(drawn.T), np.cov(true.T, aweights=weights), rtol=0.04, atol=0.015)


def test_flipped_codes_are_drawn_by_bayes_rule():
    drawn = drawn_for(case("categorical").model, [2, -1], noise=bj.flip_noise(0.3))
    joint = np.einsum("c,ca,cb,a->ab", PRIORS, TABLE, TABLE[:, ::-1], [0.15, 0.15, 0.7])
    assert_allclose(pd.crosstab(*drawn.T, normalize=True), joint / joint.sum(), atol=0.01)


def test_a_row_does_not_depend_on_its_batch_and_a_bad_one_is_nan():
    model, x = case("mixture").model, case("mixture").gappy.copy()
    x[-1] = np.inf
    whole, batched = (
        np.asarray(bj.sample_features(model, x, KEY, 8, memory_budget=size)) for size in (None, 2**14)
    )
    assert_allclose(whole, batched, atol=1e-5)
    assert np.isnan(whole[-1]).all()
    assert np.isfinite(whole[:-1]).all()


def test_timestamps_keep_their_digits():
    model = bj.gaussian([[1e6, 0.0]], [[[1.0, 0.8], [0.8, 1.0]]])
    assert_allclose(drawn_for(model, [np.nan, 1.0])[:, 0].mean() - 1e6, 0.8, atol=0.02)
    assert_array_equal(drawn_for(model, [1e6 + 1 / 3, np.nan])[:, 0], 1e6 + 1 / 3)


def test_averaging_the_model_itself_gives_its_exact_posterior_and_gradient():
    model, rows = case("mixture").model, case("mixture").gappy[:1].repeat(ROWS, axis=0).astype(np.float32)

    def averaged(shift):
        logs = bj.marginal_log_posterior(
            lambda x: bj.log_posterior(model, x), model, rows + shift, KEY, num_samples=200
        )
        return jnp.exp(logs[:, 0]).mean()

    exact = jax.value_and_grad(lambda shift: bj.posterior(model, rows + shift, missing=True)[0, 0])(0.0)
    assert_allclose(jax.jit(jax.value_and_grad(averaged))(0.0), exact, atol=0.01)


def test_an_estimator_gets_tables_like_its_own_and_holds_with_gaps():
    rng = np.random.default_rng(0)
    size = rng.normal(size=2000)
    colors = pd.Categorical(np.where(size + rng.normal(0, 0.3, 2000) > 0, "red", "blue"), ["red", "blue"])
    table, y = pd.DataFrame({"color": colors, "size": size}), size + rng.normal(0, 0.3, 2000) > 0
    boosted, model = HistGradientBoostingClassifier(max_iter=30).fit(table, y), bj.fit_tree(table, y)
    hidden = table.assign(
        size=table["size"].mask(table.index < 1000), color=table["color"].mask(table.index % 10 == 0)
    )
    found = np.exp(bj.marginal_log_posterior(boosted, model, hidden, KEY, num_samples=8))
    is_whole = hidden.notna().all(axis=1)
    assert_allclose(found[is_whole], boosted.predict_proba(hidden[is_whole]))
    for color in "red", "blue":
        is_only_color = (hidden["color"] == color) & hidden["size"].isna()
        assert abs(found[is_only_color, 1].mean() - y[table["color"] == color].mean()) < 0.04

    def is_red(rows):
        assert rows.schema == {"color": pl.String, "size": pl.Float64}
        assert rows.null_count().row(0) == (0, 0)
        return np.log(np.where((rows["color"] == "red").to_numpy()[:, None], [0.1, 0.9], [0.9, 0.1]))

    rows = pl.DataFrame({"color": [None, None, "blue"], "size": [3.0, -3.0, None]})
    assert bj.marginal_log_posterior(is_red, model, rows, KEY).argmax(axis=1).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("classifier", "message"),
    [
        (jax.nn.softmax, "holds probabilities"),
        (lambda x: x[:, 0], "must give scores of shape"),
        (3, "must be a function"),
    ],
)
def test_a_classifier_that_gives_no_log_posteriors_is_refused(classifier, message):
    with pytest.raises(ValueError, match=message):
        bj.marginal_log_posterior(classifier, case("tree").model, case("tree").gappy, KEY)
