"""Neyman-Pearson, ROC, constrained and minimax rules, and the performance that a model expects."""

import dataclasses

import gx2
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from sklearn import metrics

import bayes_jax as bj
from tests.oracles import (
    Tables,
    Truth,
    directional_difference,
    random_tables,
    random_truth,
    reference_cases,
    stack,
)
from tests.padding import padded

pytestmark = pytest.mark.usefixtures("auto")

KEY, COIN = jax.random.key(0), jax.random.key(1)


def standard_pair(means, covariances, covariance_type="full"):
    """Builds two Gaussian classes in the one shape for which the solvers are compiled."""
    truth = Truth(np.array(means, float), np.array(covariances, float), np.full(2, 0.5), covariance_type)
    return padded(truth).model()


def at_each_rate(model, alphas):
    """Stacks what `neyman_pearson` finds at each rate. A `vmap` would compile the solver again."""
    results = [dataclasses.replace(bj.neyman_pearson(model, alpha), rule=None) for alpha in alphas]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def simulated(model, rule, rows=50_000):
    """`evaluate` on rows from the model, with equal priors."""
    count = model.num_classes
    x, y = bj.sample(bj.with_priors(model, np.full(count, 1 / count)), jax.random.key(2), rows)
    return bj.evaluate(bj.decide(model, x, rule, key=COIN), y, num_classes=count, rule=rule)


def assert_rates(result, expected, stderr=0.0, rows=slice(None)):
    expected, stderr = np.asarray(expected), np.asarray(stderr)
    spread = np.sqrt(np.abs(expected * (1 - expected)) / result.counts.sum(axis=0) + stderr**2)
    assert (abs(result.rates[rows] - expected) <= 4.5 * spread + 2e-5).all(), (result.rates[rows], expected)


def assert_risks(model, solution, loss):
    result = simulated(model, solution.rule)
    risks, squares = ((result.rates[: len(loss)] * loss**power).sum(axis=0) for power in (1, 2))
    spread = np.sqrt((squares - risks**2) / result.counts.sum(axis=0) + np.square(solution.stderr))
    assert (abs(risks - np.asarray(solution.class_risks)) <= 4.5 * spread + 2e-5).all()
    assert not result.counts[len(loss) :].any()


def closeness(dtype):
    return 3e-5 if dtype is np.float32 else 1e-7


@reference_cases("neyman_pearson")
def test_reference_gaussian_detectors(inputs, expected, dtype):
    model = standard_pair(inputs["means"], inputs["covariances"])
    result = bj.neyman_pearson(model, inputs["alpha"])
    assert result.converged
    for name, value in expected.items():
        assert_allclose(getattr(result, name), value, rtol=closeness(dtype))
    if dtype is np.float32:
        other_priors = bj.with_priors(model, [1, 0])
        assert_rates(
            simulated(other_priors, result.rule), np.array([result.false_alarm, result.detection]), rows=1
        )


@pytest.mark.parametrize("features", [1, 3, 10])
@pytest.mark.quick
def test_tails_down_to_1e_9_match_noncentral_chi_squares(features, dtype):
    alphas = np.array([1e-9, 1e-5, 0.01, 0.4, 0.7, 0.95])
    for variance, gap in [(4.0, 0.0), (1.2, 1.0), (30.0, 5.0), (0.8, 3.0)]:
        model = standard_pair(np.outer([0, gap], np.eye(features)[0]), [1, variance], "spherical")
        # The ratio depends on the distance from one point alone.
        center = gap / (1 - variance)
        null = stats.ncx2(features, center**2)
        signal = stats.ncx2(features, (center - gap) ** 2 / variance, 0, variance)
        detection = signal.sf(null.isf(alphas)) if variance > 1 else signal.cdf(null.ppf(alphas))
        results = at_each_rate(model, alphas)
        assert results.converged.all()
        assert_allclose(results.detection, detection, rtol=1e-4 if dtype is np.float32 else 1e-6)
        assert_allclose(results.false_alarm, alphas, rtol=1e-4 if dtype is np.float32 else 1e-6)


def test_a_threshold_that_cannot_be_held_rounds_toward_fewer_alarms(dtype):
    model = standard_pair([[0], [0]], [1, 0.25], "spherical")
    result = bj.neyman_pearson(model, 1e-9)
    assert not result.converged
    assert result.false_alarm == result.detection == 0
    assert_array_equal(
        bj.decide(model, np.outer(np.linspace(-1e-3, 1e-3, 101), np.eye(10)[0]), result.rule), 0
    )
    assert_allclose(
        bj.neyman_pearson(model, 0.05).detection, 2 * stats.norm.cdf(2 * stats.norm.ppf(0.525)) - 1, rtol=1e-4
    )


def test_equal_classes_are_told_apart_by_a_coin_alone(dtype):
    same = standard_pair([[0], [0]], [1, 1], "spherical")
    assert_allclose(
        bj.expected_performance(same, bj.neyman_pearson(same, 0.05).rule).rates[1], 0.05, rtol=1e-6
    )
    alphas = np.array([0.01, 0.1, 0.3, 0.6, 0.9])
    curve = bj.roc(same, false_alarm=alphas)
    assert_allclose(np.append(curve.detection, curve.auc), [*alphas, 0.5], rtol=1e-4)


def test_thresholds_in_the_bulk_of_mixed_ratios(dtype, rng):
    variances = np.r_[[[1.28, 0.84, 1.17, 0.68], [0.98, 1.04, 1.01, 1]], rng.lognormal(0, 0.2, (40, 4))]
    alphas = np.linspace(0.2, 0.8, 7)
    squares = rng.normal(size=(100_000, 4)) ** 2
    for variance in variances:
        results = at_each_rate(standard_pair(np.zeros((2, 4)), [np.ones(4), variance], "diag"), alphas)
        assert results.converged.all()
        assert_allclose(results.false_alarm, alphas, rtol=1e-4)
        ratios = (squares @ (1 - 1 / variance) - np.log(variance).sum()) / 2
        assert_allclose((ratios > results.log_threshold[:, None]).mean(axis=1) - alphas, 0, atol=0.007)


def test_the_curve_holds_where_its_thresholds_cannot(dtype):
    alphas = np.array([1e-9, 1e-8, 1e-6, 1e-4, 1e-2])
    for mean, variance in ((0.5, 0.1), (1.0, 0.25)):
        curve = bj.roc(standard_pair([[0], [mean]], [1, variance], "spherical"), false_alarm=alphas)
        center, signal = mean / (1 - variance), stats.norm(mean, variance**0.5)
        reach = np.sqrt(stats.ncx2(1, center**2).ppf(alphas))
        assert curve.converged
        assert_allclose(curve.detection, signal.cdf(center + reach) - signal.cdf(center - reach), rtol=1e-4)


def gx2_rates(truth, threshold):
    boundary = gx2.norm_class_opt_bd(truth.means[1], truth.dense[1], truth.means[0], truth.dense[0])
    forms = (gx2.norm_quad_to_gx2_params(truth.means[c], truth.dense[c], boundary) for c in (0, 1))
    return np.array([gx2.cdf(threshold, *form, side="upper") for form in forms])


def test_the_roc_curve_of_a_pair_matches_gx2_and_its_area(x64, rng):
    truth = random_truth(rng, features=5)
    curve = jax.device_get(bj.roc(truth.model(), pair=(2, 0), num_points=1001))
    pair = Truth(truth.means[[2, 0]], truth.covariances[[2, 0]], truth.priors)
    assert curve.converged
    for point in (250, 350, 450):
        assert_allclose(
            gx2_rates(pair, float(curve.thresholds[point])),
            [curve.false_alarm[point], curve.detection[point]],
            atol=1e-6,
        )
    assert_allclose(curve.auc, np.trapezoid(curve.detection, curve.false_alarm), atol=1e-5)
    assert_array_equal([curve.detection[0], curve.detection[-1], curve.thresholds[0]], [0, 1, np.inf])
    result = bj.neyman_pearson(truth.model(), 0.1, pair=(2, 0))
    rates = simulated(truth.model(), result.rule, 200_000).rates
    assert_allclose(
        rates[:3, [2, 0]], [[0.1, result.detection], [0, 0], [0.9, 1 - result.detection]], atol=0.006
    )


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_detection_has_derivatives(covariance_type, x64, rng):
    truth, other = (random_truth(rng, covariance_type, 2, 3) for _ in range(2))

    def results(step):
        means, covariances = (part + step * move for part, move in zip(truth[:2], other[:2], strict=True))
        model = bj.gaussian(means, covariances, covariance_type=covariance_type)
        alpha = 1e-3 * (1 + step)
        found = bj.neyman_pearson(model, alpha)
        cost = bj.expected_performance(model, bj.min_risk(reject_cost=100 * alpha))
        auc = bj.roc(model, num_points=2).auc
        values = jnp.stack([found.detection, found.log_threshold, auc, cost.error_rate])
        return values, values

    slopes_and_values = jax.jit(jax.jacrev(results, has_aux=True))
    difference = directional_difference(lambda step: np.asarray(slopes_and_values(step)[1]), [0.0], [1.0])
    assert_allclose(slopes_and_values(0.0)[0], difference, rtol=1e-5)


@reference_cases("neyman_pearson_discrete")
def test_the_reference_coin_keeps_tied_outcomes_together(inputs, expected, dtype):
    model = bj.bernoulli(inputs["probabilities"])
    result = bj.neyman_pearson(model, inputs["alpha"])
    assert result.converged
    for name in ("log_threshold", "randomization", "detection"):
        assert_allclose(getattr(result, name), expected[name], rtol=closeness(dtype))
    promised = np.array([inputs["alpha"], expected["detection"]])
    assert_allclose(bj.expected_performance(model, result.rule).rates[1], promised, rtol=closeness(dtype))
    if dtype is np.float32:
        assert_rates(simulated(model, result.rule), promised, rows=1)
    exactly = bj.neyman_pearson(model, expected["false_alarm_without_ties"])
    assert not exactly.rule.is_randomized
    assert_allclose(exactly.detection, expected["detection_without_ties"], rtol=closeness(dtype))


TWENTY_COINS = np.tile([[0.2], [0.7]], 20)


def test_the_randomization_over_a_million_outcomes():
    expected = (0.01 - stats.binom.sf(8, 20, 0.2)) / stats.binom.pmf(8, 20, 0.2)
    assert_allclose(bj.neyman_pearson(bj.bernoulli(TWENTY_COINS), 0.01).randomization, expected, atol=2e-6)


@pytest.fixture(scope="module")
def randomized_rule():
    """Raises an alarm for 40% of the rows with 8 heads."""
    alpha = stats.binom.sf(8, 20, 0.2) + 0.4 * stats.binom.pmf(8, 20, 0.2)
    return bj.neyman_pearson(bj.bernoulli(TWENTY_COINS), alpha).rule


def test_a_randomized_rule_on_rows_and_on_outside_scores(randomized_rule):
    model = bj.bernoulli(TWENTY_COINS)
    tied = np.random.default_rng(0).permuted(np.tile(np.arange(20) < 8, (4000, 1)), axis=1)
    actions = bj.decide(model, tied, randomized_rule, key=KEY, memory_budget=200_000)
    actions = np.asarray(actions)
    assert_allclose(actions.mean(), 0.4, atol=0.03)
    assert_array_equal(
        bj.apply_rule(randomized_rule, log_likelihood=bj.log_likelihood(model, tied), key=KEY), actions
    )
    posterior = special.softmax(stats.binom.logpmf(8, 20, [0.2, 0.7]))
    assert_allclose(
        bj.classify(model, tied, randomized_rule, key=KEY).risk, posterior[1 - actions], atol=1e-5
    )


def linear_program(masses, loss, priors=None, limit=None):
    """The least worst class risk; or with `priors`, the least expected cost with class 0's risk limited."""
    (outcomes, classes), actions = masses.shape, len(loss)
    risks = np.einsum("xc,ac->cxa", masses, loss).reshape(classes, -1)
    one_action = np.c_[np.kron(np.eye(outcomes), np.ones(actions)), np.zeros(outcomes)]
    bounds = [(0, 1)] * risks.shape[1] + [(None, None)]
    if priors is None:
        problem = np.eye(len(bounds))[-1], np.c_[risks, -np.ones(classes)], np.zeros(classes)
    else:
        problem = np.append(priors @ risks, 0), np.append(risks[0], 0)[None], [limit]
    return optimize.linprog(*problem, one_action, np.ones(outcomes), bounds).fun


@pytest.mark.quick
def test_discrete_detectors_with_impossible_outcomes_match_linprog(x64, rng):
    truth = random_tables(rng, classes=2)
    truth.tables[2][:] = [[0, 0.5, 0.2, 0.3, 0], [0.1, 0, 0.5, 0.4, 0]]
    alphas = np.array([1e-6, 0.05, 0.3, 0.8])
    best = [1 - linear_program(truth.masses, 1 - np.eye(2), np.array([0, 1]), alpha) for alpha in alphas]
    results = jax.vmap(bj.neyman_pearson, (None, 0))(truth.model(), alphas)
    curve = bj.roc(truth.model(), false_alarm=alphas)
    assert_allclose([results.detection, curve.detection], [best, best], atol=1e-9)
    assert_allclose(results.false_alarm, np.minimum(alphas, 0.5))
    achieved = jax.vmap(bj.expected_performance, (None, 0))(truth.model(), results.rule).rates[:, 1]
    assert_allclose(achieved, np.c_[results.false_alarm, best], atol=1e-9)
    scores = np.tile(truth.masses[:, 1] / (truth.masses.sum(axis=1) + 1e-300), 2)
    assert_allclose(
        curve.auc, metrics.roc_auc_score(np.arange(240) >= 120, scores, sample_weight=truth.masses.T.ravel())
    )

    @jax.jit
    @jax.value_and_grad
    def detection(table):
        return bj.neyman_pearson(bj.categorical([table, *truth.tables[1:]]), 0.05).detection

    direction = np.array([[1.0, -1.0, 0.0], [0.5, 0.5, -1.0]])
    difference = directional_difference(
        lambda table: detection(table)[0], truth.tables[:1], [direction], 1e-7
    )
    assert_allclose(np.vdot(detection(truth.tables[0])[1], direction), difference, rtol=1e-5)


FEWER = {"key": KEY, "num_samples": 25_000}


def test_monte_carlo_detectors_keep_their_promises(rng):
    truth = random_truth(rng, classes=2, features=2)
    for model, has_ties in (
        (bj.student_t(truth.means, truth.covariances, 4.0), False),
        (bj.bernoulli(np.tile([[0.3], [0.5]], 30)), True),
    ):
        result = bj.neyman_pearson(model, 0.05, **FEWER)
        assert result.converged
        assert result.rule.is_randomized == has_ties
        assert_rates(simulated(model, result.rule), np.array([0.05, result.detection]), result.stderr, 1)
    assert_allclose(bj.roc(model, false_alarm=0.05, **FEWER).detection, result.detection, atol=2e-3)
    assert not bj.neyman_pearson(bj.student_t(truth.means, truth.covariances, 4.0), 1e-9, **FEWER).converged


def test_the_monte_carlo_gradient_of_detection_estimates_the_exact_one():
    means = np.array([[0.0, 0.3], [1.2, -0.6]])
    variances = np.array([[1.0, 0.8], [1.7, 1.1]])

    def sampled(means):
        # A lone block would be solved exactly, so each feature is a block of its own.
        blocks = [
            ([j], bj.gaussian(means[:, [j]], variances[:, [j]], covariance_type="diag")) for j in (0, 1)
        ]
        result = bj.neyman_pearson(bj.independent(blocks), 0.05, key=KEY)
        return result.detection, result.stderr

    def exact(means):
        return float(bj.neyman_pearson(standard_pair(means, variances, "diag"), 0.05).detection)

    gradient, stderr = jax.jit(jax.grad(sampled, has_aux=True))(means)
    slopes = [directional_difference(exact, [means], [unit], 0.01) for unit in np.eye(4).reshape(4, 2, 2)]
    assert np.all(stderr), "the result must come from samples"
    assert np.abs(slopes).min() > 0.1
    assert_allclose(np.ravel(gradient), slopes, atol=0.01)


@reference_cases("minimax")
def test_reference_gaussian_minimax(inputs, expected, dtype):
    model = bj.gaussian(inputs["means"], inputs["covariances"])
    result = bj.minimax(model, inputs["loss"])
    assert result.converged
    assert result.gap < closeness(dtype)
    assert_allclose(result.class_risks, expected["risk"], atol=closeness(dtype))
    assert_allclose(result.least_favorable_prior, expected["least_favorable_prior"], atol=closeness(dtype))
    boundaries = np.array(expected["boundaries"])[:, None]
    beside = boundaries + abs(boundaries) * 5 * closeness(dtype) * np.array([-1, 1])
    actions = bj.decide(model, beside[..., None], result.rule)
    assert_array_equal(actions, np.c_[expected["labels"][:-1], expected["labels"][1:]])
    if dtype is np.float32 and model.num_classes == 2:
        regions = bj.decision_regions_1d(model, result.rule)
        assert_allclose(regions.boundaries, expected["boundaries"], rtol=5 * closeness(dtype))


@reference_cases("minimax_discrete")
def test_reference_discrete_minimax(inputs, expected, dtype):
    model = bj.categorical([inputs["likelihoods"]])
    result = bj.minimax(model, inputs["loss"])
    assert result.converged
    for name in ("risk", "least_favorable_prior", "class_risks"):
        assert_allclose(getattr(result, name), expected[name], atol=closeness(dtype))
    chances = np.array(expected["rule"])
    assert result.rule.is_randomized == bool((chances % 1).any())
    outcomes = np.tile(np.arange(len(chances))[:, None], (20_000, 1, 1))
    actions = np.asarray(bj.decide(model, outcomes, result.rule, key=KEY))
    assert_allclose([(actions == action).mean(axis=0) for action in range(len(chances))], chances, atol=0.012)


def with_parts(rule, count):
    """Pads a randomized rule with parts of probability 0, so that all such rules have one shape."""
    spare = (0, count - len(rule.shares))
    log_weights = jax.device_put(np.pad(rule.log_weights, (spare, (0, 0))))
    return dataclasses.replace(
        rule, log_weights=log_weights, shares=jax.device_put(np.pad(rule.shares, spare))
    )


@pytest.mark.quick
def test_discrete_minimax_and_constrained_rules_match_linprog(dtype, rng):
    classes = 8
    for trial in range(4):
        truth, loss = random_tables(rng, (3, 4, 2), classes), rng.uniform(-1, 3, (classes + 1, classes))
        if trial == 0:  # Symmetric, so full of ties.
            truth = Tables(
                [np.eye(classes)[:, np.arange(size) % classes] + 1 for size in (3, 4, 2)],
                np.full(classes, 1 / classes),
            )
            truth = truth._replace(
                tables=[table / table.sum(axis=1, keepdims=True) for table in truth.tables]
            )
            loss = np.r_[1 - np.eye(classes), np.ones((1, classes))]
        model, limit = truth.model(), loss[:, 0].min() + 0.1
        for result, best in (
            (bj.minimax(model, loss), linear_program(truth.masses, loss)),
            (
                bj.constrained_risk(model, loss, 0, limit),
                linear_program(truth.masses, loss, truth.priors, limit),
            ),
        ):
            assert result.converged
            assert_allclose(result.risk, best, atol=10 * closeness(dtype))
            rates = np.asarray(bj.expected_performance(model, with_parts(result.rule, classes + 1)).rates)
            achieved = (rates[: classes + 1] * loss).sum(axis=0)
            assert_allclose(achieved, result.class_risks, atol=closeness(dtype))
        assert result.class_risks[0] < limit + closeness(dtype)
    if dtype is np.float32:
        assert_risks(model, result, loss)


def test_monte_carlo_minimax_and_constrained_rules_keep_their_promises(rng):
    model = random_truth(rng, classes=5, features=3).model()
    loss = rng.uniform(1, 2, (5, 5)) * (1 - np.eye(5))
    result = bj.minimax(model, loss, **FEWER)
    assert result.converged
    assert not result.rule.is_randomized
    assert_risks(model, result, loss)
    floor = bj.expected_performance(
        bj.with_priors(model, result.least_favorable_prior), bj.min_risk(loss), key=COIN
    )
    assert abs(floor.expected_cost - result.risk) < 4.5 * floor.stderr.expected_cost + result.gap < 0.02
    result = bj.constrained_risk(model, loss, 2, 0.05, **FEWER)
    assert result.converged
    assert_allclose(result.class_risks[2], 0.05, atol=1e-3)
    assert_risks(model, result, loss)


GAPS = np.array([0.5, 3.0, 11.0])


def pairs_at_the_gaps():
    return stack(
        [bj.gaussian([[0, 0], [gap, 0]], 1.0, [0.3, 0.7], covariance_type="tied_spherical") for gap in GAPS]
    )


@jax.jit
@jax.vmap
def traced_constrained_risk(model, limit):
    return bj.constrained_risk(model, None, 0, limit)


def test_two_gaussians_under_jit_and_vmap():
    models = pairs_at_the_gaps()
    results = jax.jit(jax.vmap(bj.minimax))(models)
    assert results.converged.all()
    assert_allclose(results.risk, stats.norm.cdf(-GAPS / 2), rtol=1e-3)
    results = jax.device_get(traced_constrained_risk(models, np.full(3, 0.01)))
    assert results.converged.all()
    assert_allclose(results.class_risks[:2, 1], stats.norm.cdf(stats.norm.isf(0.01) - GAPS[:2]), rtol=1e-4)
    assert_allclose(results.risk[2], bj.error_from_d_prime(11.0, [0.3, 0.7]), rtol=1e-3)
    assert results.multiplier[2] == 0
    same = bj.gaussian([[0.0], [0.0]], np.ones((2, 1, 1)))
    assert_allclose(bj.minimax(same, 1 - np.eye(2)).class_risks, 0.5, atol=1e-5)


@pytest.mark.parametrize(("classes", "features"), [(2, 3), (4, 1), (3, 2)])
def test_expected_performance_matches_simulation(classes, features, rng):
    truth = random_truth(rng, classes=classes, features=features, spread=3.0)
    model = truth.model()
    loss = np.r_[rng.uniform(1, 3, (classes, classes)) * (1 - np.eye(classes)), np.full((1, classes), 0.5)]
    for rule in (
        bj.min_risk(loss, min_margin=0.3),
        bj.min_risk(reject_cost=0.2, outlier_level=None if classes == 2 else 0.05),
    ):
        result = jax.device_get(bj.expected_performance(model, rule, key=KEY))
        x, y = bj.sample(model, COIN, 300_000)
        observed = bj.evaluate(bj.decide(model, x, rule), y, num_classes=classes, rule=rule)
        assert result.converged
        assert result.stderr.rates.any() == (features == 2)
        assert_rates(observed, result.rates, result.stderr.rates)
        assert_allclose(
            [observed.expected_cost, *observed.f_score], [result.expected_cost, *result.f_score], atol=0.012
        )
    if classes == 2:
        assert_allclose(bj.expected_performance(model).error_rate, bj.bayes_error(model).value, rtol=2e-5)


def test_standard_errors_match_the_spread_between_keys(rng):
    model = random_truth(rng).model()
    estimate = jax.vmap(lambda key: bj.expected_performance(model, key=key, num_samples=4000))
    results = jax.device_get(estimate(jax.random.split(KEY, 100)))
    for name in ("error_rate", "precision", "recall"):
        assert_allclose(
            getattr(results, name).std(axis=0), getattr(results.stderr, name).mean(axis=0), rtol=0.25
        )


LINE = bj.gaussian([[0.0], [1.0]], 1.0, covariance_type="tied_spherical")
COINS = bj.bernoulli([[0.2], [0.7]])
HEAVY = bj.student_t([[0.0], [1.0]], np.ones((2, 1, 1)), 3.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bj.neyman_pearson(LINE, 0), "between 0 and 1"),
        (lambda: bj.neyman_pearson(LINE, 1.0), "between 0 and 1"),
        (lambda: bj.neyman_pearson(LINE, [0.1, 0.2]), "scalar"),
        (lambda: bj.neyman_pearson(HEAVY, 0.1), "needs a key"),
        (lambda: bj.roc(LINE, false_alarm=[0.5, 1.5]), "from 0 to 1"),
        (lambda: bj.decide(COINS, [1], bj.neyman_pearson(COINS, 0.1).rule), "randomized, and needs a key"),
        (lambda: bj.apply_rule(bj.neyman_pearson(COINS, 0.2).rule, [0.0, 1.0]), "needs log_likelihood"),
        (lambda: bj.constrained_risk(LINE, [[1, 2], [3, 0]], 0, 0.5), "infeasible: class 0 costs at least 1"),
        (lambda: bj.constrained_risk(LINE, None, 2, 0.5), "class index"),
        (lambda: bj.minimax(LINE, np.ones((3, 3))), "one column for each"),
        (lambda: bj.expected_performance(LINE, bj.min_risk(np.ones((5, 2, 2)))), "for each row"),
        (lambda: jax.grad(lambda model: bj.minimax(model).risk)(LINE), "no derivative"),
        (
            lambda: jax.grad(lambda model: bj.expected_performance(model, key=KEY).error_rate)(HEAVY),
            "derivatives only",
        ),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def assert_invalid(model, result):
    assert not result.converged
    assert bj.decide(model, np.ones(model.num_features), result.rule, key=KEY) == bj.INVALID


def test_bad_traced_targets_give_invalid_rules():
    assert_invalid(COINS, jax.jit(bj.neyman_pearson)(COINS, -0.1))
    assert_invalid(COINS, jax.jit(lambda limit: bj.constrained_risk(COINS, None, 0, limit))(-0.1))
    models = pairs_at_the_gaps()
    results = traced_constrained_risk(models, np.full(3, -0.1))
    assert_invalid(*jax.tree.map(lambda leaf: leaf[0], (models, results)))


def test_gaussian_detectors_under_jit_and_vmap():
    apart, same = (standard_pair([[0], [gap]], [1, 1], "spherical") for gap in (1, 0))
    results = jax.jit(jax.vmap(bj.neyman_pearson))(stack([apart, apart, same]), np.array([0.05, -0.1, 0.05]))
    good, bad_rate, needs_a_coin = (jax.tree.map(lambda leaf, i=i: leaf[i], results) for i in range(3))
    assert good.converged
    assert_allclose(good.detection, stats.norm.sf(stats.norm.isf(0.05) - 1), rtol=1e-4)
    assert_invalid(apart, bad_rate)
    assert not needs_a_coin.converged


def test_errors_too_rare_for_the_sample_are_not_called_known():
    means = [[0, 0, 0], [12, 0, 0], [0, 10, 0], [0, 0, 20], [0, 0, -20]]
    model = bj.gaussian(means, np.tile(np.eye(3), (5, 1, 1)))
    loss = 1 - np.eye(5)
    assert not bj.constrained_risk(model, loss, 0, 1e-8, **FEWER).converged
    assert not bj.minimax(model, loss, **FEWER).converged
    result = bj.expected_performance(model, bj.min_risk(loss), key=COIN)
    error = 2 / 5 * stats.norm.sf([5, 6]).sum()
    assert abs(result.error_rate - error) < result.stderr.error_rate < 1e-4


def test_rows_that_a_model_cannot_score_count_against_it():
    def log_prob(start, row):  # NaN below `start`.
        return jax.scipy.stats.norm.logpdf(jnp.log(row[0] - start)) - jnp.log(row[0] - start)

    def draw(start, key):
        return start + jnp.exp(jax.random.normal(key, (1,)))

    model = bj.custom(log_prob, jnp.array([0.0, 1.0]), num_features=1, sample=draw)
    expected = bj.expected_performance(model, key=KEY)
    assert_allclose(expected.invalid_rate, 0.25, atol=0.005)
    assert_rates(simulated(model, None), expected.rates, expected.stderr.rates)
    test = bj.neyman_pearson(model, 0.1, key=KEY)
    assert_rates(simulated(model, test.rule), np.array([test.false_alarm, test.detection]), test.stderr, 1)
    safest = bj.minimax(model, key=KEY)
    assert_allclose(1 - simulated(model, safest.rule).recall, safest.class_risks, atol=0.01)
    assert not bj.roc(model, key=KEY).converged


def test_a_reject_that_costs_as_much_as_the_right_action():
    model = bj.gaussian([[0.0], [5.0]], 1.0, covariance_type="tied_spherical")
    rule = bj.min_risk([[0, 5], [5, 1]], reject_cost=1.0)
    assert bj.decide(model, [[0.0], [5.0], [9.0]], rule).tolist() == [0, bj.REJECT, bj.REJECT]
    assert_allclose(bj.classify(model, [9.0], rule).risk, 1, rtol=1e-6)
    assert_rates(simulated(model, rule), bj.expected_performance(model, rule).rates)


def test_a_lone_gaussian_block_keeps_the_exact_methods():
    truth = Truth(np.array([[0.0, 0], [2, 1]]), np.array([np.diag([1.0, 9])] * 2), np.array([0.5, 0.5]))
    model, separation = bj.independent([([1, 0], truth.model())]), np.hypot(2, 1 / 3)
    error = stats.norm.sf(separation / 2)
    line = bj.independent([([0], bj.gaussian([[0.0], [separation]], np.ones((2, 1, 1))))])
    reversed_columns = bj.independent([(range(9, -1, -1), padded(truth).model())])
    wider = bj.independent([([2, 1, 0], padded(truth, 3).model())])
    assert_allclose(bj.bayes_error(wider).value, error, rtol=1e-4)
    assert_allclose(bj.minimax(line, 1 - np.eye(2)).risk, error, rtol=1e-3)
    assert_allclose(bj.expected_performance(wider).error_rate, error, rtol=1e-4)
    assert_allclose(bj.neyman_pearson(reversed_columns, error).detection, 1 - error, rtol=1e-4)
    assert_allclose(bj.whitening(model)[0], np.diag([1 / 3, 1]), atol=1e-6)
    assert_allclose(bj.project(model, [[1.0], [0.0]]).means, [[0], [1]])
