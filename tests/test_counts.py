"""Multinomial and Poisson classes, and sparse rows for them and for Bernoulli classes."""

import functools
import itertools
import tracemalloc

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from jax.experimental import sparse as jax_sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special, stats
from sklearn import naive_bayes

import bayes_jax as bj
from bayes_jax._bounds import sampled_error
from bayes_jax._core import memory
from bayes_jax._families.counts.multinomial import MultinomialFitter
from bayes_jax._families.counts.poisson import PoissonFitter
from tests.fitters import batch, in_turn
from tests.oracles import all_finite, directional_difference, normalized, with_gaps

KEY = jax.random.key(0)
RATES = np.array([[1.0, 0.5, 0.0, 2.0], [2.5, 0.2, 0.7, 0.6], [0.3, 1.5, 1.0, 1.2]])
PRIORS = np.array([0.5, 0.3, 0.2])
TOTAL = 6
families = pytest.mark.parametrize("family", ["multinomial", "poisson"])


def build(family, rates=RATES, priors=PRIORS):
    if family == "poisson":
        return bj.poisson(rates, priors)
    return bj.multinomial(rates / rates.sum(axis=1, keepdims=True), priors, total=TOTAL)


def scipy_logs(family, x, rates=RATES):
    """`(rows, classes)`, for whole counts and any gaps."""
    if family == "poisson":
        return np.nansum(stats.poisson.logpmf(x[:, None], rates), axis=-1)
    seen = ~np.isnan(x)[:, None]
    x, rates = np.nan_to_num(x), rates * seen + 1.0 * ~(rates * seen).any(axis=-1, keepdims=True) * ~seen
    return stats.multinomial.logpmf(x[:, None], x.sum(axis=1)[:, None], rates / rates.sum(-1, keepdims=True))


def rows(rng):
    y = rng.integers(3, size=300)
    return rng.poisson(RATES[y]).astype(float), y


def outcomes(family):
    grid = np.array(list(itertools.product(range(17 if family == "poisson" else TOTAL + 1), repeat=4)), float)
    return grid if family == "poisson" else grid[grid.sum(axis=1) == TOTAL]


@families
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.quick
def test_scores_match_scipy_with_gaps_and_row_priors(family, container, rng):
    model, x, priors = build(family), rows(rng)[0], rng.dirichlet(np.ones(3), 300)
    expected = scipy_logs(family, x)
    assert_allclose(bj.log_likelihood(model, container(x)), expected, atol=2e-5)
    assert_allclose(bj.posterior(model, container(x)), normalized(np.exp(expected) * PRIORS), atol=1e-5)
    x = with_gaps(rng, x)
    expected, x = scipy_logs(family, x), container(x)
    assert_allclose(bj.log_likelihood(model, x, missing=True), expected, atol=2e-5)
    ours = bj.posterior(model, x, missing=True, priors=priors)
    assert_allclose(ours, normalized(np.exp(expected) * priors), atol=1e-5)


@families
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_fractional_counts_are_legal_and_negative_ones_are_not(family, container, rng):
    model, x = build(family), rng.uniform(0, 2, (300, 4))
    x[:3, 0] = -0.5, np.inf, np.nan
    good, table = x[3:, None], RATES / (RATES.sum(axis=1, keepdims=True) if family == "multinomial" else 1)
    expected = (special.xlogy(good, table) - special.gammaln(good + 1)).sum(axis=-1)
    expected += special.gammaln(good.sum(axis=-1) + 1) if family == "multinomial" else -RATES.sum(axis=1)
    ours = bj.log_likelihood(model, container(x))
    assert_allclose(ours[3:], expected, atol=2e-5)
    assert np.isnan(ours[:3]).all()
    assert np.isnan(bj.posterior(model, container(x))[:3]).all()
    ours = bj.log_likelihood(model, container(x), missing=True)
    assert np.isnan(ours[:3]).all(axis=1).tolist() == [True, True, False]
    broken = jax.tree.map(lambda leaf: leaf * np.nan if leaf.ndim == 2 else leaf, model)
    assert np.isnan(bj.posterior(broken, container(0 * rows(rng)[0]))).all()


@families
def test_large_counts_keep_their_digits_in_float32(family, rng):
    rates = np.array([[1, 2, 3, 4]]) * 1e5 + rng.normal(0, 300, (3, 4))
    model, x = build(family, rates), rng.poisson(rates[0], (300, 4)).astype(float)
    held = np.asarray(model.density.roots, float) ** 2
    assert_allclose(bj.log_likelihood(model, x), scipy_logs(family, x, held), atol=2e-3)


def test_rounding_does_not_add_up_over_columns_of_zeros():
    rates, x = np.full((1, 5000), 1e-4), np.eye(1, 5000)
    assert_allclose(bj.log_likelihood(bj.poisson(rates), x), scipy_logs("poisson", x, rates), atol=1e-4)


@families
@pytest.mark.parametrize(
    "values",
    [np.ones(4, bool), np.float32([2, 1, -1, 3]), np.float32([2, 1, 1, 3]), np.uint8([200, 1, 58, 3])],
    ids=["Boolean", "negative", "positive", "wrapping"],
)
def test_entries_that_share_a_cell_count_as_scipy_joins_them(family, values):
    x = sparse.csr_array((values.copy(), [1, 3, 1, 0], [0, 3, 4]), (2, 4))
    dense, model = x.toarray().astype(float), build(family)
    expected = special.softmax(scipy_logs(family, dense) + np.log(PRIORS), axis=1)
    assert_allclose(bj.posterior(model, x), expected, atol=1e-6)
    assert_allclose(
        getattr(bj, f"fit_{family}")(x, [0, 1]).density.table(),
        getattr(bj, f"fit_{family}")(dense, [0, 1]).density.table(),
    )
    assert_array_equal(x.data, values)
    if family == "poisson":
        entries = jax_sparse.BCOO((values, np.int32([[0, 1], [0, 3], [0, 1], [1, 0]])), shape=(2, 4))
        assert_allclose(jax.jit(bj.posterior)(model, entries), expected, atol=1e-6)


def test_sparse_gaps_may_hide_nearly_all_the_probability():
    table = np.array([[0.7, 0.3, 1e-7, 2e-7], [0.2, 0.8, 3e-8, 1e-8], [0.1, 0.2, 0.3, 0.4]])
    x = np.tile([np.nan, np.nan, 3, 2], (300, 1))
    ours = bj.log_likelihood(build("multinomial", table), sparse.csr_array(x), missing=True)
    assert_allclose(ours, scipy_logs("multinomial", x, table), atol=1e-4)


def test_sparse_binary_rows_match_scipy_with_certain_features_gaps_and_bad_values(rng):
    table = np.array([[0.9, 0.0, 1.0, 0.3], [0.2, 0.5, 0.4, 1.0], [0.5, 0.1, 0.6, 0.7]])
    model, x = bj.bernoulli(table), with_gaps(rng, 1.0 * rng.integers(2, size=(300, 4)))
    x[-1, 0] = 2
    expected = np.nansum(stats.bernoulli.logpmf(x[:, None], table), axis=-1)
    expected[-1] = np.nan
    assert_allclose(bj.log_likelihood(model, sparse.csr_array(x), missing=True), expected, atol=1e-5)
    rule = bj.min_risk(outlier_level=0.5)
    expected = bj.decide(model, x, rule, missing=True)
    assert bj.OUTLIER in expected
    assert_array_equal(bj.decide(model, sparse.csr_array(x), rule, missing=True), expected)


def scrambled(x, rng):
    """The same rows, with each value split over two entries, out of order."""
    columns = np.concatenate([rng.permutation(np.tile(np.arange(4), 2)) for _ in x]).reshape(len(x), 8)
    values = np.take_along_axis(x, columns, axis=1) / 2
    return sparse.csr_array((values.ravel(), columns.ravel(), 8 * np.arange(len(x) + 1)), x.shape)


@pytest.mark.parametrize("name", ["multinomial", "bernoulli"])
@pytest.mark.quick
def test_fits_match_scikit_learn_in_every_container(name, rng):
    (x, y), weights = rows(rng), rng.integers(4, size=300)
    x = x if name == "multinomial" else 1.0 * (x > 0)
    peer = getattr(naive_bayes, f"{name.title()}NB")(alpha=0.3).fit(x, y, weights)
    untidy = scrambled(x, rng)
    before = untidy.data.copy(), untidy.indices.copy()
    in_jax = jax_sparse.BCOO.fromdense(x), jax_sparse.BCSR.fromdense(x)
    for given in (x.astype(np.uint8), untidy, sparse.coo_matrix(x.astype(int)), *in_jax):
        model = getattr(bj, f"fit_{name}")(given, y, smoothing=0.3, weights=weights)
        assert_allclose(np.log(model.probabilities), peer.feature_log_prob_, atol=1e-6)
        assert_allclose(bj.posterior(model, given), peer.predict_proba(x), atol=1e-5)
    assert_allclose(bj.log_likelihood(model, untidy), bj.log_likelihood(model, x), atol=2e-5)
    chex.assert_trees_all_equal((untidy.data, untidy.indices), before)


@pytest.mark.parametrize("name", ["multinomial", "poisson", "bernoulli"])
def test_sparse_rows_are_never_made_dense(name, rng, monkeypatch):
    y = np.arange(600) % 3
    columns = rng.integers(50, size=(len(y), 3)) + 5_000 * (3 * y[:, None] + np.arange(3))
    x = sparse.csr_array(
        (np.ones(columns.size), columns.ravel(), 3 * np.arange(len(y) + 1)), (len(y), 50_000)
    )
    tracemalloc.start()
    model = getattr(bj, f"fit_{name}")(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32e6
    monkeypatch.setattr(sparse.csr_array, "toarray", None)
    assert_array_equal(bj.decide(model, x), y)


@pytest.mark.parametrize("name", ["multinomial", "poisson", "bernoulli"])
@pytest.mark.quick
def test_fits_agree_on_the_host_in_sparse_rows_and_traced(name, rng):
    (x, y), weights = rows(rng), rng.uniform(size=300)
    x = with_gaps(rng, 1.0 * (x > 0) if name == "bernoulli" else x)
    x[y == 1, 3], x[5], weights[5] = np.nan, -np.inf, 0

    def fit(x, y, weights):
        return getattr(bj, f"fit_{name}")(x, y, weights=weights, num_classes=3, missing=True)

    expected, matrix = fit(np.delete(x, 5, 0), np.delete(y, 5), np.delete(weights, 5)), sparse.csr_array(x)
    traced = jax.jit(fit)(x, y, weights), jax.jit(lambda *given: fit(matrix, *given))(y, weights)
    for model in (fit(x, y, weights), fit(matrix, y, weights), *traced):
        chex.assert_trees_all_close(model, expected, atol=1e-6)
    assert np.isnan(jax.jit(fit)(x, y, weights + 1).density.roots).all()
    with pytest.raises(ValueError, match="x is -inf in row 5, column 0"):
        fit(matrix, y, weights + 1)


@pytest.mark.quick
def test_gaps_do_not_bias_the_fits(rng):
    y = np.arange(30_000) % 3
    x = rng.poisson(RATES[y]).astype(float)
    x[rng.uniform(size=x.shape) < [0.7, 0, 0.2, 0]] = np.nan
    means = [np.nanmean(x[y == c], axis=0) for c in range(3)]
    assert_allclose(bj.fit_poisson(x, y, smoothing=0, missing=True).rates, means, rtol=1e-6)
    assert_allclose(bj.fit_multinomial(x, y, missing=True).probabilities, normalized(RATES), atol=0.015)


def test_poisson_smoothing_does_not_count_against_a_small_class(rng):
    y = np.arange(330) >= 300
    x = rng.poisson(rng.dirichlet(np.full(5_000, 0.2)) * 50, (330, 5_000))
    assert_allclose(bj.fit_poisson(x, y).rates.sum(axis=1), 50 + (~x.any(axis=0)).sum() / 330, rtol=0.02)


@pytest.mark.parametrize("start", [MultinomialFitter(0.5, TOTAL), PoissonFitter(0.5)])
def test_fitters_merge_and_scale(start, rng):
    x, y = rows(rng)
    x[:100] = with_gaps(rng, x[:100])

    first = in_turn(start, batch(x[:100], y[:100], missing=True)).scaled(3.0)
    whole = in_turn(start, batch(x, y, np.where(np.arange(300) < 100, 3, 1), missing=True))
    chex.assert_trees_all_close(in_turn(first, batch(x[100:], y[100:])).model(), whole.model(), atol=1e-6)


@families
def test_bounds_and_errors_match_enumeration(family, x64):
    model, logs = build(family), scipy_logs(family, outcomes(family))
    pair = logs[np.isfinite(logs).all(axis=1), :2]

    def k(beta):
        return -special.logsumexp(pair @ [beta, 1 - beta])

    assert_allclose(bj.chernoff_k(model, [0, 0.3, 1], pair=(0, 1)), [k(0), k(0.3), k(1)], atol=1e-7)
    best = optimize.minimize_scalar(lambda b: np.log([0.625, 0.375]) @ [b, 1 - b] - k(b), bounds=(0, 1))
    bound = bj.chernoff_bound(model, pair=(0, 1))
    assert bound.converged
    assert_allclose(bound.log_bound, best.fun, atol=1e-5)
    error = bj.bayes_error(model, key=KEY, num_samples=20_000)
    assert abs(error.value - (1 - (np.exp(logs) * PRIORS).max(axis=1).sum())) < 4 * error.stderr < 0.01


@families
def test_gradients_match_differences_beside_zeros_and_gaps(family, x64, rng):
    model, x = build(family), with_gaps(rng, 9 * rows(rng)[0])

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def objective(*leaves):
        rebuilt = jax.tree.unflatten(jax.tree.structure(model), leaves)
        return (
            bj.log_evidence(rebuilt, x, missing=True).mean()
            + bj.chernoff_bound(rebuilt, pair=(0, 1)).log_bound
        )

    point = list(map(np.asarray, jax.tree.leaves(model)))
    gradient = objective(*point)[1]
    direction = [rng.normal(size=leaf.shape) * (np.asarray(leaf) != 0) for leaf in point]
    assert all_finite(gradient)
    slope = sum(map(np.vdot, gradient, direction))
    assert_allclose(
        slope, directional_difference(lambda *given: objective(*given)[0], point, direction), rtol=1e-6
    )


def test_chernoff_functions_keep_their_digits_for_near_and_disjoint_classes():
    model = bj.poisson([[1e6], [1.001e6]])
    assert_allclose(
        bj.chernoff_k(model, 0.5), np.diff(np.asarray(model.density.roots, float)[:, 0]) ** 2 / 2, rtol=1e-3
    )
    model = bj.multinomial([[0.5, 0.5], [0.501, 0.499]], total=10**6)
    assert_allclose(bj.chernoff_k(model, 0.5), 0.5, rtol=1e-3)
    assert bj.chernoff_bound(bj.multinomial(np.eye(2), total=10**6)).bound == 0


@pytest.mark.parametrize("total", [TOTAL, 10**7])
def test_multinomial_samples_have_the_total_and_the_right_spread(total):
    table = normalized(RATES)
    x = np.asarray(bj.sample(bj.multinomial(table, [1, 0, 0], total=total), KEY, 20_000)[0], float)
    assert (x.sum(axis=1) == total).all()
    assert not x[:, 2].any()
    truth = stats.multinomial(total, table[0])
    assert_allclose(x.mean(axis=0), truth.mean(), atol=0.015 * total**0.5)
    assert_allclose(np.cov(x.T), truth.cov(), atol=0.01 * total)


def test_poisson_samples_follow_the_distribution_at_any_rate(rng):
    rates = np.array([0.3, 40, 1500, 4e6])
    x = np.asarray(bj.sample(bj.poisson(rates[None]), KEY, 20_000)[0], float)
    levels = stats.poisson.cdf(x - 1, rates) + rng.uniform(size=x.shape) * stats.poisson.pmf(x, rates)
    assert stats.kstest(levels, "uniform").pvalue.min() > 1e-3


def test_poisson_outliers_keep_their_level(rng):
    rates = np.array([[0.01, 3, 50, 1e4]] * 3)
    model, rule = bj.poisson(rates), bj.min_risk(outlier_level=0.1)
    x = with_gaps(rng, rng.poisson(rates[0], (300, 4)).astype(float))
    x[:4] = [3, 3, 50, 1e4], [0, 16, np.nan, 1e4], [np.nan, 3, 15, 1e4], [0, 3, 50, 10_550]
    for given in (x, sparse.csr_array(x)):
        is_outlier = bj.decide(model, given, rule, missing=True) == bj.OUTLIER
        assert is_outlier[:4].all()
        assert is_outlier[4:].mean() < 0.1


def test_custom_noise_that_loses_half_the_events_halves_the_rates(rng):
    def sample(_, key, observed):
        lost = jax.random.randint(key, observed.shape, 0, 8).astype(observed.dtype)
        return observed + lost, jax.numpy.full_like(observed, -np.log(8))

    noise = bj.custom_noise(lambda _, seen, true: jax.scipy.stats.binom.logpmf(seen, true, 0.5), sample)
    x, rates = np.array([[0.0], [1], [3]]), RATES[:, :1]
    found = bj.monte_carlo_posterior(build("poisson", rates), x, noise, KEY, num_samples=4096)
    expected = normalized(np.exp(scipy_logs("poisson", x, rates / 2)) * PRIORS)
    assert (abs(found.posterior - expected) < 4 * found.stderr).all()
    assert found.stderr.max() < 0.02


@families
def test_marginals_polynomials_blocks_and_files(family, rng, tmp_path):
    (x, y), names = rows(rng), list("abcd")
    logs = scipy_logs(family, np.where([True, False, False, True], x, np.nan))
    assert_allclose(bj.log_likelihood(bj.marginalize(build(family), [3, 0]), x[:, [3, 0]]), logs, atol=2e-5)
    model = build(family, RATES + 0.1)
    plane, logs = bj.decision_boundary(model, pair=(0, 2)), scipy_logs(family, x, RATES + 0.1)
    assert_allclose(x @ plane.linear + plane.constant, logs[:, 0] - logs[:, 2] + np.log(2.5), atol=2e-5)
    joined = bj.independent([([1, 2, 3, 4], model), ([0], bj.gaussian([[0.0], [1], [2]], [[[1.0]]] * 3))])
    logs += stats.norm.logpdf(y[:, None], [0, 1, 2])
    assert_allclose(bj.log_likelihood(joined, np.column_stack([y, x])), logs, atol=2e-5)
    for saved in (joined, getattr(bj, f"fit_{family}")(pd.DataFrame(x, columns=names), y)):
        bj.save(tmp_path / "model", saved)
        chex.assert_trees_all_equal(bj.load(tmp_path / "model"), saved, strict=True)


WORDS = bj.multinomial([[0.5, 0.5], [1.0, 0.0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bj.multinomial([[0.5, 0.6]]), "class 0 sum to 1.1"),
        (lambda: bj.multinomial([[1.0]], total=0), "total must be at least 1"),
        (lambda: bj.poisson([[1, -1]], labels=["a"]), "feature 1 in class 'a'"),
        (lambda: bj.poisson([1, 2]), r"shape \(classes, features\)"),
        (lambda: bj.sample(WORDS, KEY, 3), "pass total="),
        (lambda: bj.sample(bj.multinomial([[1.0]], total=2**25), KEY, 3), "Enable x64"),
        (lambda: bj.chernoff_bound(WORDS), "need total="),
        (lambda: bj.marginalize(WORDS, [1]), "Class 1 has probability 0"),
        (lambda: bj.decision_boundary(WORDS), "positive smoothing"),
        (lambda: bj.decide(WORDS, [1, 1], bj.min_risk(outlier_level=0.1)), "Use poisson"),
        (lambda: bj.decide(WORDS, [1, 1], noise=bj.gaussian_noise(1.0)), "Pass custom_noise"),
        (lambda: jax.jit(bj.fit_poisson)(jax_sparse.BCOO.fromdense(np.eye(2)), np.arange(2)), "Close over"),
        (lambda: bj.fit_poisson([[1, np.nan]], [0]), "row 0, column 1.*missing=True"),
        (lambda: bj.fit_poisson([[1, np.nan]], [0], missing=True), "column 1 is all gaps"),
        (lambda: bj.fit_multinomial([[1], [0]], [0, 1], smoothing=0), "Class 1 has no counts"),
        (lambda: bj.fit_bernoulli(sparse.coo_array(([1, 1], ([0, 0], [0, 0]))), [0]), "x is 2 in row 0"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_errors_of_a_large_vocabulary_hold_no_array_of_samples_by_words(monkeypatch):
    model = bj.multinomial(np.full((3, 50_000), 1 / 50_000), total=100)
    for call in (bj.bayes_error, bj.expected_performance):
        compiled = jax.jit(call).lower(model, key=KEY).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 2**29
    monkeypatch.setattr(memory, "host_bytes", lambda: 2**33)
    monkeypatch.setattr(memory, "device_bytes", lambda: None)
    with pytest.raises(ValueError, match="smaller num_samples"):
        bj.minimax(model, key=KEY)


@pytest.mark.parametrize("has_pairs", [True, False])
def test_the_error_sampled_in_chunks_matches_a_sum_over_all_rows(has_pairs, monkeypatch):
    monkeypatch.setattr(sampled_error, "CHUNK_VALUES", 4000)
    rows = np.array(list(itertools.product(range(14), repeat=4)))
    joint = stats.poisson.pmf(rows[:, None], RATES[None]).prod(axis=2) * PRIORS
    model = bj.poisson(RATES, PRIORS)
    if not has_pairs:
        monkeypatch.setattr(type(model.density), "chernoff_classes", lambda _: None)
    result = bj.bayes_error(model, key=KEY, num_samples=9001 + has_pairs)
    assert abs(result.value - (1 - joint.max(axis=1).sum())) < 4 * result.stderr < 0.02


@pytest.mark.parametrize("fit", [bj.fit_multinomial, bj.fit_poisson, bj.fit_bernoulli])
def test_a_table_too_large_for_the_memory_is_refused(fit, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 1e8)
    with pytest.raises(ValueError, match=r"each of 1,000 classes needs about [\d.]+ MB.*fewer classes"):
        fit(sparse.eye_array(1000, 5000, format="csr"), np.arange(1000))
