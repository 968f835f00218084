"""Bernoulli and categorical models: scores, noise, fits, bounds and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from sklearn import datasets, naive_bayes

import bayes_jax as bj
from tests.oracles import (
    Tables,
    all_finite,
    as_effective_rows,
    directional_difference,
    random_tables,
    reference_cases,
    stack,
    with_gaps,
)

KEY = jax.random.key(0)
both_families = pytest.mark.parametrize("sizes", [(2,) * 6, (3, 2, 5, 4)], ids=["bernoulli", "categorical"])


@both_families
@pytest.mark.quick
def test_scores_match_enumeration_with_gaps_flips_and_row_priors(sizes, rng):
    truth = random_tables(rng, sizes)
    model, x = truth.model(), truth.rows(rng, 300)[0]
    assert_allclose(bj.log_likelihood(model, x.astype(np.uint8)), np.log(truth.likelihood(x)), atol=1e-5)
    gappy, priors, flips = with_gaps(rng, x), rng.dirichlet(np.ones(3), 300), rng.uniform(size=x.shape)
    ours = bj.posterior(model, gappy, missing=True, priors=priors)
    assert_allclose(ours, truth.posterior(gappy, priors=priors), atol=1e-5)
    ours = bj.posterior(
        model, gappy, missing=True, noise=bj.flip_noise(np.where(np.isnan(gappy), np.nan, flips))
    )
    assert_allclose(ours, truth.posterior(gappy, flips), atol=1e-5)


@both_families
def test_shared_flips_make_a_model(sizes, rng):
    truth = random_tables(rng, sizes)
    x, flips = truth.rows(rng, 50)[0], rng.uniform(size=len(sizes))
    noisy = bj.add_noise(truth.model(), bj.flip_noise(flips))
    assert_allclose(bj.posterior(noisy, x), truth.posterior(x, flips), atol=1e-5)
    x[:25, 0], flips[0] = np.nan, np.nan
    result = bj.monte_carlo_posterior(truth.model(), x, bj.flip_noise(flips), KEY, missing=True)
    assert_allclose(result.posterior[:25], truth.posterior(x[:25], flips), atol=1e-5)
    assert_array_equal(result.stderr[:25], 0)
    assert np.isnan(result.posterior[25:]).all()


def test_custom_noise_on_codes(rng):
    def log_prob(params, observed, true):
        return jnp.log(jnp.where(observed == true, 0.8, 0.1))

    def guess(params, key, observed):
        return jax.random.randint(key, observed.shape, 0, 4), jnp.full(observed.shape, -np.log(4))

    truth = random_tables(rng, (3, 3))
    x = with_gaps(rng, truth.rows(rng, 20)[0])
    noise = bj.custom_noise(log_prob, guess)
    result = bj.monte_carlo_posterior(truth.model(), x, noise, KEY, num_samples=8192, missing=True)
    assert (abs(result.posterior - truth.posterior(x, 0.2)) < 4.5 * result.stderr + 1e-6).all()
    assert result.stderr.max() < 0.02


@pytest.mark.parametrize("missing", [False, True])
def test_bad_codes_are_invalid(missing, rng):
    values = np.array([1, 2, 3, -2, 0.5, np.inf, 2.0**32, -1, np.nan])
    gap = 0 if missing else 1
    for features in (2, 20):
        x = np.c_[np.zeros((9, features - 1)), values]
        model = bj.bernoulli(np.full((2, features), 0.5))
        assert_array_equal(bj.decide(model, x, missing=missing) == bj.INVALID, [0, 1, 1, 1, 1, 1, 1, 1, gap])
    model = random_tables(rng, (5,) * 19 + (3,)).model()
    assert_array_equal(bj.decide(model, x, missing=missing) == bj.INVALID, [0, 0, 1, 1, 1, 1, 1, gap, gap])


@pytest.mark.parametrize("binary", [True, False])
def test_certain_and_impossible_values(binary):
    ones = np.c_[[[0.0, 1.0, 0.3], [0.5, 1.0, 1.0]], np.full((2, 17), 0.5)]
    model = Tables([np.c_[1 - p, p] for p in ones.T], np.array([0.5, 0.5]), binary).model()
    x = np.c_[[[1, 1, 1], [0, 1, 0], [0, 1, 1], [0, 0, 1], [1, 1, 0], [0, 1, 7]], np.ones((6, 17))]
    assert_allclose(bj.posterior(model, x)[:3], [[0, 1], [1, 0], [0.375, 0.625]], rtol=1e-5)
    assert_array_equal(bj.decide(model, x), [1, 0, 1, -3, -3, -3])
    assert_array_equal(bj.log_evidence(model, x)[3:], [-np.inf, -np.inf, np.nan])
    gradient = jax.jit(
        jax.grad(lambda model, x: jnp.nansum(bj.log_evidence(model, x) + bj.posterior(model, x)[:, 0]))
    )
    assert all_finite(gradient(model, x))
    assert_allclose(gradient(model, x).density.roots, gradient(model, x[:3]).density.roots, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: bj.bernoulli([[0.5, 0.2], [0.1, 1.2]], labels=["a", "b"]),
            "feature 1 in class 'b' is 1.2",
        ),
        (lambda: bj.bernoulli([0.5, 0.2]), "shape"),
        (
            lambda: bj.categorical([[[1.0], [1.0]], [[0.5, 0.5], [0.5, 0.6]]]),
            "feature 1 in class 1 sum to 1.1",
        ),
        (lambda: bj.categorical([[[1.5, -0.5]]]), "-0.5 in class 0"),
        (lambda: bj.categorical([[[1.0]], [[1.0], [1.0]]]), "one table of shape"),
        (lambda: bj.flip_noise(1.5), "at most 1"),
        (lambda: bj.decide(bj.bernoulli([[0.5]]), [1], noise=bj.gaussian_noise(1.0)), "flip_noise"),
        (lambda: bj.decide(bj.gaussian([[0]], [[[1]]]), [1], noise=bj.flip_noise(0.1)), "bernoulli or categ"),
        (lambda: bj.fit_bernoulli([[0], [2]], [0, 1]), "2 in row 1, column 0"),
        (lambda: bj.fit_bernoulli([[0], [np.nan]], [0, 1]), "missing=True"),
        (lambda: bj.fit_categorical([[0], [1.5]], [0, 1]), "1.5 in row 1"),
        (lambda: bj.fit_categorical([[0], [3]], [0, 1], num_categories=3), "from 0 to 2"),
        (lambda: bj.fit_categorical([[0], [10**7]], [0, 1]), "limit"),
        (lambda: bj.fit_categorical([[0], [1]], [0, 1], smoothing=-1), "smoothing"),
        (lambda: bj.fit_categorical([[0], [-1]], [0, 1], smoothing=0, missing=True), "Class 1 has no value"),
        (lambda: bj.fit_categorical([["a"], [1]], [0, 1]), "mixes"),
        (lambda: bj.bayes_error(bj.bernoulli(np.full((2, 21), 0.5))), "needs a key"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bad_traced_tables_give_invalid():
    decide = jax.jit(lambda table: bj.decide(bj.categorical([table]), jnp.array([[0], [-1]]), missing=True))
    assert_array_equal(decide(np.array([[0.5, 0.5], [0.9, 0.9]])), bj.INVALID)
    assert_array_equal(decide(np.array([[0.5, 0.5], [0.9, 0.1]])), [1, 0])
    fit = jax.jit(lambda x: bj.decide(bj.fit_bernoulli(x, jnp.arange(2), num_classes=2), jnp.ones(1)))
    assert [fit(np.array([[0], [value]])) for value in (1, 2)] == [1, bj.INVALID]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.quick
def test_digits_match_scikit_learn(binary, dtype, rng):
    x, y = datasets.load_digits(return_X_y=True)
    x, weights = (x > 7 if binary else x // 4).astype(np.int8), rng.uniform(size=len(y))
    peer = (naive_bayes.BernoulliNB if binary else naive_bayes.CategoricalNB)(alpha=0.5)
    peer.fit(x, y, as_effective_rows(weights, y))
    model = (bj.fit_bernoulli if binary else bj.fit_categorical)(x, y, smoothing=0.5, weights=weights)
    assert_allclose(
        bj.posterior(model, x), peer.predict_proba(x), atol=2e-5 if dtype is np.float32 else 1e-12
    )


@pytest.mark.parametrize("traced", [False, True])
def test_fits_count_what_is_visible(traced, rng):
    x, y = random_tables(rng).rows(rng, 5000)
    x = with_gaps(rng, x)

    def fit(x, y):
        return bj.fit_categorical(
            x, y, smoothing=0, missing=True, num_classes=3 + traced, num_categories=(3, 2, 5, 4)
        )

    model = (jax.jit(fit) if traced else fit)(np.where(np.isnan(x) & (y == 0)[:, None], -1, x), y)
    for table, column in zip(model.probabilities, x.T, strict=True):
        assert_allclose(table[:3], pd.crosstab(y, column, normalize="index"), rtol=1e-5)
        assert_allclose(table.sum(axis=1), 1, rtol=1e-5)
    assert_allclose(model.priors, np.bincount(y, minlength=3 + traced) / 5000, rtol=1e-5)


@pytest.mark.parametrize("table", [list, pd.DataFrame])
@pytest.mark.parametrize("fit", [bj.fit_categorical, bj.fit_independent])
def test_a_row_of_weight_zero_adds_no_category(fit, table):
    rows = table([["red"], ["red"], ["padding"], ["blue"]])
    model = fit(rows, [0, 0, 0, 1], weights=[1, 1, 0, 1])
    assert model.categories == (("blue", "red"),)
    assert_allclose(np.exp(bj.log_likelihood(model, ["red"])), [3 / 4, 1 / 3], rtol=1e-6)


def test_words_are_coded_and_matched_by_name():
    frame = pd.DataFrame(
        {
            "color": ["red", "red", None, "blue"],
            "size": pd.Categorical([30, 10, 10, 30], [30, 20, 10]),
            "ripe": pd.array([True, None, False, False], "boolean"),
            "code": [0, 1, 2, 2],
        }
    )
    model = bj.fit_categorical(frame, ["a", "a", "b", "b"], missing=True)
    assert model.categories == (("blue", "red"), (30, 20, 10), (False, True), None)
    codes = [[1, 0, 1, 0], [1, 2, -1, 1], [-1, 2, 0, 2], [0, 0, 0, 2]]
    expected = bj.posterior(model, jnp.array(codes), missing=True)
    with pytest.raises(ValueError, match="a value or a code"):
        bj.posterior(model, codes)
    sizes = bj.marginalize(model, ["size"])
    assert_array_equal(
        bj.posterior(sizes, frame[["size"]].astype(int).iloc[1]), bj.posterior(sizes, frame)[1]
    )
    for x in (frame[frame.columns[::-1]], frame.to_numpy(), frame.to_numpy().tolist()):
        assert_array_equal(bj.posterior(model, x, missing=True), expected)
    assert_array_equal(bj.posterior(model, frame.iloc[0], missing=True), expected[0])
    assert_array_equal(bj.decide(model, frame.assign(color="green"), missing=True), bj.INVALID)
    assert bj.marginalize(model, ["ripe", "color"]).categories == ((False, True), ("blue", "red"))


def test_samples_follow_the_tables_and_outliers_are_rare(rng):
    truth = random_tables(rng, classes=2)
    truth.tables[2][:] = [[0, 0.5, 0, 0.499, 0.001], [0.2, 0, 0.799, 0, 0.001]]
    x, y = bj.sample(truth.model(), KEY, 200_000)
    cells = np.ravel_multi_index((*np.asarray(x, int).T, y), (3, 2, 5, 4, 2))
    counts, expected = np.bincount(cells, minlength=240), (truth.masses * truth.priors).ravel() * len(x)
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3
    for missing in (False, True):
        flagged = bj.decide(truth.model(), x, bj.min_risk(outlier_level=0.05), missing=missing) == bj.OUTLIER
        assert 0 < flagged.mean() < 0.05
        assert flagged[x[:, 2] == 4].mean() > 0.9


@both_families
def test_derivatives_vmap_and_training(sizes, x64, rng):
    truth, other = random_tables(rng, sizes), random_tables(rng, sizes)
    x = with_gaps(rng, truth.rows(rng, 40)[0])

    def ours(*tables):
        model = bj.bernoulli(jnp.stack(tables, 1)[..., 1]) if truth.binary else bj.categorical(tables)
        results = bj.log_evidence(model, x, missing=True).sum(), bj.bayes_error(model).value
        return sum(results) + bj.chernoff_bound(model, pair=(0, 1)).bound

    def theirs(*tables):
        moved = Tables(tables, truth.priors)
        error = 1 - moved.masses.max(axis=1).sum() / 3
        return np.log(moved.likelihood(x).mean(axis=1)).sum() + error + least_bound(moved.masses[:, :2] / 2)

    direction = [b - a for a, b in zip(truth.tables, other.tables, strict=True)]
    gradients = jax.jit(jax.grad(ours, range(len(sizes))))(*truth.tables)
    slope = sum(map(np.vdot, gradients, direction))
    assert_allclose(slope, directional_difference(theirs, truth.tables, direction, 1e-6), rtol=1e-6)

    posteriors = jax.vmap(lambda model: bj.posterior(model, x, missing=True))(
        stack([truth.model(), other.model()])
    )
    assert_allclose(posteriors, [truth.posterior(x), other.posterior(x)], atol=1e-12)

    gradient = jax.jit(jax.grad(lambda model: -bj.log_evidence(model, x, missing=True).mean()))(truth.model())
    stepped = optax.apply_updates(truth.model(), jax.tree.map(lambda leaf: -50 * leaf, gradient))
    assert_allclose(np.exp(bj.log_evidence(stepped, truth.outcomes)).sum(), 1)


def least_bound(joint):
    def bound(beta):
        return (joint[:, 0] ** beta * joint[:, 1] ** (1 - beta)).sum()

    return optimize.minimize_scalar(bound, bounds=(0, 1), options={"xatol": 1e-12}).fun


@reference_cases("bernoulli_chernoff", "categorical_chernoff")
def test_reference_bounds_and_errors(inputs, expected, dtype):
    given, tolerance = inputs["probabilities"], 2e-5 if dtype is np.float32 else 1e-9
    if isinstance(given[0][0], float):
        model = bj.bernoulli(given, inputs["priors"])
    else:
        model = bj.categorical(list(zip(*given, strict=True)), inputs["priors"])
    best, error = bj.chernoff_bound(model), bj.bayes_error(model)
    assert best.converged
    assert error.stderr == 0
    assert_allclose(bj.chernoff_k(model, inputs["betas"]), expected["k"], rtol=tolerance)
    assert_allclose(
        [best.beta, best.bound, bj.bhattacharyya_bound(model).bound, error.value],
        [expected[name] for name in ("optimal_beta", "chernoff_bound", "bhattacharyya_bound", "bayes_error")],
        rtol=tolerance,
    )


def test_classes_that_never_overlap():
    model = bj.bernoulli([[0.0, 0.3] + [0.5] * 20, [1.0, 0.6] + [0.5] * 20])
    bounds = bj.error_bounds(model)
    assert (bounds.lower, bounds.upper, bounds.converged) == (0, 0, True)
    assert bj.chernoff_information(model)[0, 1] == np.inf
    error = bj.bayes_error(model, key=KEY, num_samples=100)
    assert (error.value, error.stderr) == (0, 0)
    assert all_finite(jax.jit(jax.grad(lambda model: bj.chernoff_bound(model).bound))(model))


@pytest.mark.parametrize("features", [20, 200])
def test_the_error_of_many_coins_is_a_binomial_sum(features):
    chances, priors = np.array([0.2, 0.5, 0.9]), np.array([0.5, 0.3, 0.2])
    model = bj.bernoulli(np.tile(chances[:, None], features), priors)
    joint = np.sort(stats.binom.pmf(np.arange(features + 1)[:, None], features, chances) * priors)
    result = bj.bayes_error(model, key=KEY, num_samples=20_000)
    exact = joint[:, :2].sum()
    bounds = bj.error_bounds(model)
    assert (result.stderr == 0) == (features == 20)
    assert abs(result.value - exact) < 4 * result.stderr + 1e-5 * exact < 0.08 * exact
    assert bounds.lower < exact < bounds.upper


def test_no_array_of_rows_features_and_values_is_formed(rng):
    model = random_tables(rng, (5000,) * 8).model()
    compiled = jax.jit(bj.decide).lower(model, jax.ShapeDtypeStruct((10**7, 8), np.int16)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * 2**20


def test_unused_codes_do_not_favor_the_larger_class(rng):
    y = (np.arange(1000) < 100).astype(int)
    places = np.where(rng.random(1000) < 0.3, y, rng.integers(20, size=1000))[:, None]
    postcodes = 1067 + 3000 * places
    expected = naive_bayes.CategoricalNB().fit(places, y).predict_proba(places)
    assert_allclose(bj.posterior(bj.fit_categorical(postcodes, y), postcodes), expected, atol=5e-3)
