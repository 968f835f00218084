"""Trees, against sums over every possible row."""

import functools
import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import bayes_jax as bj
from bayes_jax._families.tree.fitter import TreeFitter
from bayes_jax.sklearn import BayesClassifier
from tests.families import KEY, case
from tests.fitters import batch, in_passes

pytestmark = pytest.mark.usefixtures("auto")

SIZES = 3, 2, 20, 3
"""The third column has more values than a node has states."""
EVERY_ROW = np.array(list(itertools.product(*map(range, SIZES))), float)
ROWS = 6000
SMOOTHING = 7.0


@functools.cache
def rows():
    """The links are 0-2, 2-1 and 0-3."""
    rng = np.random.default_rng(0)
    y = np.arange(ROWS) % 3
    first = (y * rng.integers(2, size=ROWS) + rng.binomial(2, 0.3, ROWS)) % 3
    third = (5 * first + rng.binomial(12 + 2 * y, 0.4)) % 20
    second = (third + (rng.random(ROWS) < 0.1 + 0.2 * y)) % 2
    fourth = (first + y * (rng.random(ROWS) < 0.7) + (rng.random(ROWS) < 0.1)) % 3
    return np.stack([first, second, third, fourth], axis=1).astype(float), y


@functools.cache
def tree(has_hub=False):
    if has_hub:
        fitter = TreeFitter(4, SMOOTHING, has_hub=True, coded=(0, 1, 2, 3), category_counts=SIZES)
        return in_passes(fitter, batch(*rows())).model()
    return bj.fit_tree(*rows(), categorical=range(4), num_categories=SIZES, smoothing=SMOOTHING)


with_and_without_hub = pytest.mark.parametrize("hub", [False, True])


@functools.cache
def joint(hub=False):
    """`p(row | class)`, with an axis for each column and then the classes."""
    return np.exp(np.asarray(bj.log_likelihood(tree(hub), EVERY_ROW), float)).reshape(*SIZES, 3)


def summed(row, hub):
    return joint(hub)[tuple(slice(None) if np.isnan(v) else int(v) for v in row)].reshape(-1, 3).sum(axis=0)


def gappy():
    x = rows()[0][:64]
    return np.where(np.random.default_rng(1).random(x.shape) < 0.4, np.nan, x)


def test_it_finds_the_links_and_is_a_distribution():
    assert tree().parents.tolist() == [-1, 2, 0, 0]
    assert_allclose(joint().sum(axis=(0, 1, 2, 3)), 1, rtol=1e-5)


def test_a_link_is_the_counts_smoothed_toward_the_column():
    x, y = rows()
    counts = pd.crosstab(x[y == 1, 0], x[y == 1, 3]).to_numpy()
    smoothed = counts + SMOOTHING * (counts.sum(axis=0) + 1) / (counts.sum() + 3)
    found = joint()[..., 1].sum(axis=(1, 2))
    assert_allclose(
        found / found.sum(axis=1, keepdims=True), smoothed / smoothed.sum(axis=1, keepdims=True), rtol=1e-4
    )


def test_columns_that_share_nothing_are_mostly_not_linked_and_predict_as_naive_bayes():
    x = np.array(list(itertools.product(range(3), range(2), range(2))) * 20, float)
    y = np.arange(len(x)) // 120
    model = bj.fit_tree(x, y, categorical=[0, 1, 2])
    assert model.parents.tolist() == [-1, -1, -1]
    assert_allclose(
        bj.log_likelihood(model, x[:4]), bj.log_likelihood(bj.fit_categorical(x, y), x[:4]), rtol=1e-5
    )


@with_and_without_hub
def test_gaps_are_summed_out(hub):
    expected = np.log([summed(row, hub) for row in gappy()])
    for x in gappy(), np.nan_to_num(gappy(), nan=-1):
        assert_allclose(bj.log_likelihood(tree(hub), x, missing=True), expected, atol=2e-5)


def test_a_bad_code_or_a_gap_that_was_not_allowed_is_invalid():
    x = [[0, 0, 20, 0], [0.5, 0, 0, 0], [np.inf, 0, 0, 0], [np.nan, 0, 0, 0], [-1, 0, 0, 0]]
    assert bj.decide(tree(), x).tolist() == [bj.INVALID] * 5
    assert (np.asarray(bj.decide(tree(), x, missing=True)) == bj.INVALID).tolist() == [True] * 3 + [False] * 2


@with_and_without_hub
@pytest.mark.parametrize("keep", [(3, 1), (2, 0, 3, 1)])
def test_a_marginal_sums_out_the_other_columns_and_is_saved(hub, keep, tmp_path):
    bj.save(tmp_path / "tree.npz", bj.marginalize(tree(hub), keep))
    x = rows()[0][:64]
    hidden = np.where(np.isin(range(4), keep), x, np.nan)
    found = bj.log_likelihood(bj.load(tmp_path / "tree.npz"), x[:, keep])
    assert_allclose(found, np.log([summed(row, hub) for row in hidden]), atol=2e-5)


@with_and_without_hub
def test_the_chernoff_bound_is_the_least_sum_over_all_rows(hub):
    first, second = joint(hub)[..., 0], joint(hub)[..., 2]
    least = optimize.minimize_scalar(lambda b: (first**b * second ** (1 - b)).sum() / 2, bounds=(0, 1))
    found = bj.chernoff_bound(bj.select_classes(tree(hub), [0, 2]))
    assert_allclose([found.bound, found.beta], [least.fun, least.x], rtol=1e-3)


@with_and_without_hub
def test_weights_of_evidence_are_the_falls_of_the_odds(hub):
    def odds(row):
        return np.log(summed(row, hub)[0] / summed(row, hub)[2])

    expected = [
        [odds(row) - odds(np.where(np.arange(4) == j, np.nan, row)) for j in range(4)] for row in gappy()
    ]
    assert_allclose(bj.weight_of_evidence(tree(hub), gappy(), pair=(0, 2), missing=True), expected, atol=5e-5)


def assert_drawn_from(drawn, chances):
    counts = np.bincount(np.ravel_multi_index(np.asarray(drawn, int).T, SIZES), minlength=chances.size)
    expected = chances.ravel() / chances.sum() * len(drawn)
    is_common = expected > 5
    assert not counts[expected == 0].any()
    assert (
        stats.chi2.sf(((counts - expected)[is_common] ** 2 / expected[is_common]).sum(), is_common.sum())
        > 1e-3
    )


@with_and_without_hub
def test_samples_and_true_features_follow_the_tree(hub):
    assert_drawn_from(bj.sample(tree(hub), KEY, 20_000)[0], joint(hub).sum(axis=-1))
    drawn = bj.sample_features(tree(hub), np.tile([np.nan, 1, np.nan, 2], (64, 1)), KEY, 200)
    is_seen = (EVERY_ROW[:, 1] == 1) & (EVERY_ROW[:, 3] == 2)
    assert_drawn_from(drawn.reshape(-1, 4), joint(hub).sum(axis=-1).ravel() * is_seen)


@with_and_without_hub
def test_no_more_than_the_outlier_level_is_flagged(hub):
    flagged = np.asarray(bj.decide(tree(hub), EVERY_ROW, bj.min_risk(outlier_level=0.05))) == bj.OUTLIER
    assert flagged.any()
    assert (joint(hub).reshape(-1, 3)[flagged].sum(axis=0) <= 0.05).all()


@with_and_without_hub
def test_batches_weights_and_gaps_give_the_fit_of_the_rows_that_they_stand_for(hub):
    x, y = rows()
    x = np.where(np.random.default_rng(2).random(x.shape) < 0.1, np.nan, x)
    weights = np.arange(ROWS) // 3 % 3
    fitter = TreeFitter(4, SMOOTHING, has_hub=hub, coded=(0, 1, 2, 3), category_counts=SIZES)
    halves = (
        batch(x[part], y[part], weights[part], missing=True) for part in (slice(3000), slice(3000, None))
    )
    repeated = batch(x.repeat(weights, axis=0), y.repeat(weights), missing=True)
    found, expected = (
        bj.log_likelihood(fit.model(), EVERY_ROW)
        for fit in (in_passes(fitter, *halves), in_passes(fitter, repeated))
    )
    assert_allclose(found, expected, rtol=1e-5)


@functools.cache
def mixed():
    rng = np.random.default_rng(3)
    size, color = rng.normal(size=2000), rng.choice(["red", "blue"], 2000)
    table = pd.DataFrame({"color": color, "size": size, "time": 1.7e9 + rng.normal(size=2000)})
    return table, np.where((size > 0) == (color == "red"), "yes", "no")


def test_a_mixed_table_gives_one_model_through_the_function_the_estimator_and_a_file(tmp_path):
    table, y = mixed()
    model = bj.fit_tree(table, y)
    assert model.parents[1] == 0
    assert model.edges[0] is None
    assert (bj.to_labels(model, bj.decide(model, table)) == y).mean() > 0.97
    expected = bj.posterior(model, table)
    assert_allclose(BayesClassifier(family="tree").fit(table, y).predict_proba(table), expected, atol=1e-5)
    table.assign(y=y).to_parquet(tmp_path / "rows.parquet")
    assert_allclose(
        bj.posterior(bj.fit_tree(bj.open_table(tmp_path / "rows.parquet"), "y"), table), expected, atol=1e-5
    )


@pytest.mark.parametrize("fit", [bj.fit_tree, functools.partial(bj.fit_independent, binned=True)])
def test_error_bars_on_bins_give_the_density_of_noisy_samples(fit):
    table, _ = mixed()
    model = fit(table[["size"]].to_numpy(), table["size"] + np.arange(2000) % 3 > 1, num_bins=4)
    drawn, classes = map(np.asarray, bj.sample(model, KEY, 20_000))
    seen, std = np.linspace(-2, 2, 64)[:, None], np.linspace(0.3, 1.5, 64)[:, None]
    expected = np.stack(
        [stats.norm.pdf(seen, drawn[classes == c].T, std).mean(axis=1) for c in (0, 1)], axis=1
    )
    assert_allclose(np.exp(bj.log_likelihood(model, seen, noise=bj.gaussian_noise(std))), expected, atol=0.01)
    for tiny in 0, 1e-6, 1e-30:
        found = bj.posterior(model, seen, noise=bj.gaussian_noise(0 * std + tiny))
        assert_allclose(found, bj.posterior(model, seen), atol=1e-5)
    likelihoods = stats.norm.pdf(0.3, drawn[:, 0], 0.5)
    true = bj.sample_features(model, 0 * seen + 0.3, KEY, 200, noise=bj.gaussian_noise(0.5))
    assert_allclose(
        [true.mean(), (true**2).mean()],
        [np.average(drawn[:, 0] ** p, weights=likelihoods) for p in (1, 2)],
        atol=0.03,
    )


def test_the_gradient_with_gaps_is_that_of_differences():
    def total(shift):
        model = jax.tree.map_with_path(
            lambda path, leaf: leaf + shift * leaf**2 if "roots" in str(path[-1]) else leaf, tree()
        )
        return bj.log_posterior(model, gappy(), missing=True)[:, 0].sum()

    assert_allclose(jax.grad(total)(0.0), (total(0.01) - total(-0.01)) / 0.02, rtol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"smoothing": 0}, "smoothing must be a positive"),
        ({"num_bins": 1}, "num_bins"),
        ({"x": np.full((4, 2), np.nan)}, "nan in row 0.*missing=True"),
        ({"x": np.zeros((4, 9000))}, "fewer columns"),
    ],
)
def test_what_cannot_be_fitted_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bj.fit_tree(**{"x": np.eye(4), "y": [0, 0, 1, 1]} | options)


@with_and_without_hub
def test_the_value_of_a_gap_is_the_fall_in_risk_over_its_outcomes(hub):
    masses = joint(hub)[:, 1, :, 2] / joint(hub)[:, 1, :, 2].sum()
    expected = [masses.sum(axis=other).max(axis=1).sum() - masses.sum(axis=(0, 1)).max() for other in (1, 0)]
    found = bj.value_of_information(tree(hub), [[np.nan, 1, -1, 2]])
    assert_allclose(found[0], [expected[0], 0, expected[1], 0], atol=1e-5)


def test_monte_carlo_on_bins_gives_the_exact_posterior():
    model, x, noise = case("stack").model, case("stack").x, bj.gaussian_noise(0.5)
    found = bj.monte_carlo_posterior(model, x, noise, KEY)
    assert_allclose(found.posterior, bj.posterior(model, x, noise=noise), atol=1e-6)
    assert not found.stderr.any()


def test_a_hub_lets_a_column_depend_on_two_others():
    assert tree().hub == -1
    assert_allclose(joint(True).sum(axis=(0, 1, 2, 3)), 1, rtol=1e-5)
    rng = np.random.default_rng(0)
    y, first = np.arange(ROWS) % 3, rng.integers(2, size=ROWS)
    # The first column agrees with two others, which makes it the hub. The class lies in a triple.
    second, third = (first ^ (rng.random(ROWS) < 0.3) for _ in range(2))
    x = np.stack([first, second, third, ((first ^ second) + y) % 3], axis=1).astype(float)
    fitter = functools.partial(TreeFitter, 4, SMOOTHING, coded=(0, 1, 2, 3), category_counts=3)
    plain, with_hub = (in_passes(fitter(has_hub=has), batch(x, y)).model() for has in (False, True))
    assert (bj.decide(with_hub, x) == y).all()
    assert (np.asarray(bj.decide(plain, x)) == y).mean() < 0.9
