"""Hundreds and thousands of classes: the same answers as for few, with no array of all their pairs."""

import dataclasses
import itertools
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize, special, stats
from scipy.spatial import distance
from sklearn import metrics

import bayes_jax as bj
from bayes_jax._bounds import one_dimension, pair_batches
from bayes_jax._bounds.bounds import closest_pairs
from bayes_jax._criteria import responses
from tests.oracles import random_covariance

pytestmark = pytest.mark.usefixtures("auto")

KEY = jax.random.key(0)
CLASSES, FEATURES = 300, 12


def tied_classes(rng, spread=2.0):
    means = spread * rng.normal(size=(CLASSES, FEATURES)).astype(np.float32)
    return means, random_covariance(rng, FEATURES), rng.dirichlet(np.full(CLASSES, 2))


def squared_distances(means, covariance):
    return distance.pdist(np.float64(means), "mahalanobis", VI=np.linalg.inv(covariance)) ** 2


def log_union(means, covariance, priors):
    first, second = np.log(priors)[np.array(np.triu_indices(len(means), 1))]
    return special.logsumexp((first + second) / 2 - squared_distances(means, covariance) / 8)


def test_tied_distances_hold_for_near_classes_far_from_the_others(rng):
    means, covariance, priors = tied_classes(rng)
    means[1], means[2], means[7] = means[0], means[0] + np.float32(0.01), 1e4
    model = bj.gaussian(means, covariance, priors, covariance_type="tied")
    expected = squared_distances(means, covariance) / 8
    for table in (bj.bhattacharyya_distance, bj.chernoff_information):
        assert_allclose(table(model), distance.squareform(expected), rtol=3e-4)
    pairs, distances = closest_pairs(model, 5)
    assert_array_equal(
        pairs, np.transpose(np.triu_indices(CLASSES, 1))[np.argsort(expected, stable=True)[:5]]
    )
    assert_allclose(distances, np.sort(expected)[:5], rtol=3e-4)


@pytest.mark.parametrize("covariance_type", ["tied_diag", "diag"])
def test_bounds_over_several_batches_match_a_search_for_each_pair(covariance_type, x64, rng, monkeypatch):
    monkeypatch.setattr(pair_batches, "MAX_BATCH_PAIRS", 150)
    means, priors = 0.7 * rng.normal(size=(35, 9)), np.append(0, rng.dirichlet(np.full(34, 0.3)))
    variances = np.ones(9 if covariance_type == "tied_diag" else (35, 9))
    uppers, lowers = [], []
    for i, j in itertools.combinations(range(1, 35), 2):
        squared, (p, q) = ((means[i] - means[j]) ** 2).sum(), priors[[i, j]]
        found = optimize.minimize_scalar(
            lambda beta, p=p, q=q, squared=squared: (
                p**beta * q ** (1 - beta) * np.exp(-beta * (1 - beta) * squared / 2)
            ),
            bounds=(0, 1),
            options={"xatol": 1e-9},
        )
        uppers.append(min(found.fun, p, q))
        rho = np.sqrt(p * q) * np.exp(-squared / 8)
        lowers.append((p + q - np.sqrt((p + q) ** 2 - 4 * rho**2)) / 2)
    bounds = bj.error_bounds(bj.gaussian(means, variances, priors, covariance_type=covariance_type))
    assert bounds.converged
    assert_allclose([np.exp(bounds.log_union), bounds.lower], [sum(uppers), max(lowers)], rtol=1e-9)


def test_the_gradient_of_the_tied_union_matches_differences(x64, rng):
    means, covariance, priors = tied_classes(rng)
    means, direction = np.float64(means), rng.normal(size=means.shape)
    means[1] = means[0]

    def union(means):
        return bj.error_bounds(
            bj.gaussian(means, covariance, priors, covariance_type="tied"), beta=0.5
        ).log_union

    ahead, behind = (log_union(means + step * direction, covariance, priors) for step in (1e-5, -1e-5))
    assert_allclose((jax.jit(jax.grad(union))(means) * direction).sum(), (ahead - behind) / 2e-5, rtol=1e-6)


def test_a_tied_projection_beats_fishers_and_is_white(rng, monkeypatch):
    monkeypatch.setattr("bayes_jax._design.spaces.MAX_NARROW_FEATURES", 0)
    means, covariance, priors = tied_classes(rng)
    result = bj.optimize_projection(
        bj.gaussian(means, covariance, priors, covariance_type="tied"), 9, steps=40
    )
    matrix = np.float64(result.matrix)
    fisher = linalg.eigh(np.cov(means.T, aweights=priors), covariance)[1][:, -9:]
    ours, theirs = (
        log_union(means @ projection, projection.T @ covariance @ projection, priors)
        for projection in (matrix, fisher)
    )
    assert_allclose([result.history.min(), result.history[0]], [ours, theirs], atol=1e-4)
    assert ours < theirs - 1e-3
    assert_allclose(matrix.T @ covariance @ matrix, np.eye(9), atol=1e-5)


def test_a_projection_wider_than_the_span_of_the_means_loses_nothing(rng):
    means, loadings, variances = rng.normal(size=(3, 40)), rng.normal(size=(40, 2)), rng.uniform(1, 2, 40)
    means[:, 5] = loadings[5] = variances[5] = 0
    model = bj.low_rank_gaussian(means, loadings, variances, covariance_type="tied_low_rank")
    matrix, covariance = (
        np.float64(bj.optimize_projection(model, 5, steps=10).matrix),
        loadings @ loadings.T + np.diag(variances),
    )
    assert not matrix[5].any()
    assert_allclose(matrix.T @ covariance @ matrix, np.eye(5), atol=1e-5)
    covariance[5, 5] = 1
    assert_allclose(distance.pdist(means @ matrix) ** 2, squared_distances(means, covariance), rtol=1e-4)
    dense = bj.select_features(bj.gaussian(means, covariance, covariance_type="tied"), 3)
    assert_array_equal(bj.select_features(model, 3).indices, dense.indices)


def on_a_grid(gap, covariance_type="tied_diag", side=9):
    """Classes on a square grid. Their decisions separate by axis, so each has its chance of being right."""
    means = gap * np.indices((side, side)).reshape(2, -1).T
    covariances = (
        np.ones(2) if covariance_type == "tied_diag" else np.broadcast_to(np.eye(2), (side**2, 2, 2))
    )
    neighbors = 2 - np.isin(means, (0, means.max()))
    log_recall = np.log1p(-neighbors * stats.norm.sf(gap / 2)).sum(axis=1)
    return bj.gaussian(means, covariances, covariance_type=covariance_type), -np.expm1(log_recall)


@pytest.mark.parametrize("covariance_type", ["tied_diag", "full"])
def test_the_sampled_error_is_precise_whether_common_or_rare(covariance_type, monkeypatch):
    monkeypatch.setattr(pair_batches, "MAX_BATCH_PAIRS", 900)
    for gap in (2.0, 5.0, 12.0):
        model, errors = on_a_grid(gap, covariance_type)
        result = bj.bayes_error(model, key=KEY, num_samples=20_000)
        assert abs(result.value - errors.mean()) < 4 * result.stderr < 0.05 * errors.mean()


def test_the_gradient_of_the_sampled_error_estimates_the_true_one():
    grid = np.indices((6, 6), np.float32).reshape(2, -1).T - 2.5

    def log_error(variance):
        return bj.bayes_error(
            bj.gaussian(6 * grid, variance, covariance_type="tied_spherical"), key=KEY, num_samples=20_000
        ).log_value

    ahead, behind = (on_a_grid(6 / ratio**0.5, side=6)[1].mean() for ratio in (1.001, 0.999))
    assert_allclose(jax.jit(jax.grad(log_error))(1.0), np.log(ahead / behind) / 0.002, rtol=0.03)
    with pytest.raises(ValueError, match="no second derivative"):
        jax.eval_shape(jax.hessian(log_error), 1.0)


def test_counted_performance_knows_its_error():
    model, errors = on_a_grid(3.0)
    result = jax.device_get(bj.expected_performance(model, key=KEY))
    assert result.converged
    assert result.counts is None
    assert abs(result.error_rate - errors.mean()) < 4 * result.stderr.error_rate
    assert_allclose(result.stderr.error_rate, np.sqrt((errors * (1 - errors)).mean() / 1e5), rtol=0.1)
    assert_allclose(np.std((result.recall - 1 + errors) / result.stderr.recall), 1, atol=0.25)
    assert_allclose(np.diag(result.rates), result.recall, rtol=1e-5)
    assert_allclose(np.diag(result.stderr.rates), result.stderr.recall, rtol=1e-4)
    assert_allclose(
        np.diag(result.confusion) / result.confusion[:81].sum(axis=1), result.precision, rtol=1e-5
    )
    assert_allclose(result.expected_cost, result.error_rate, rtol=1e-5)
    assert "share of rows" in str(result)


def test_the_listed_performance_of_many_discrete_classes_is_exact(x64, rng):
    chances, priors = rng.uniform(0.05, 0.95, (70, 11)), rng.dirichlet(np.ones(70))
    rows = np.array(list(itertools.product((0, 1), repeat=11)))
    joint = stats.bernoulli.pmf(rows[:, None], chances).prod(axis=2) * priors
    expected = np.zeros((73, 70))
    np.add.at(expected, joint.argmax(axis=1), joint)
    assert_allclose(bj.expected_performance(bj.bernoulli(chances, priors)).confusion, expected, atol=1e-12)


def test_criteria_with_more_classes_than_can_be_held(monkeypatch):
    monkeypatch.setattr(responses, "MAX_HELD_CLASSES", 32)
    model, errors = on_a_grid(3.0, side=6)
    result = bj.constrained_risk(model, None, 7, 0.1, key=KEY, num_samples=10_000)
    assert errors[7] > 0.2
    assert result.multiplier > 0
    assert_allclose(result.class_risks[7], 0.1, atol=0.01)
    assert abs(result.risk - errors.mean()) < 4 * np.linalg.norm(result.stderr) / 36 < 0.02


def test_minimax_takes_hundreds_of_classes_and_refuses_a_full_search_of_thousands():
    model, errors = on_a_grid(2.0, side=23)
    result = bj.minimax(model, key=KEY, num_samples=2, max_steps=1)
    assert not result.converged
    assert abs(result.class_risks.mean() - errors.mean()) < 4 * np.linalg.norm(result.stderr) / 23**2 < 0.05
    with pytest.raises(ValueError, match="up to 2,048 classes"):
        bj.minimax(on_a_grid(3.0, side=46)[0], key=KEY)


def test_many_classes_on_a_line_are_sampled_only_with_a_key(monkeypatch):
    monkeypatch.setattr(one_dimension, "QUICK_LINE_CLASSES", 4)
    model = bj.gaussian(2.0 * np.arange(7)[:, None], 1.0, covariance_type="tied_spherical")
    error = 12 / 7 * stats.norm.sf(1)
    assert_allclose([bj.bayes_error(model).value, bj.expected_performance(model).error_rate], error, 1e-5)
    sampled = bj.bayes_error(model, key=KEY, num_samples=2000)
    assert abs(sampled.value - error) < 4 * sampled.stderr
    monkeypatch.setattr(one_dimension, "MAX_LINE_CLASSES", 6)
    with pytest.raises(ValueError, match="key"):
        bj.bayes_error(model)


@pytest.mark.parametrize("count", [3, CLASSES])
def test_the_matrices_are_fields_of_the_record(count, rng, monkeypatch):
    actions, y = rng.integers(count, size=(2, 500))
    counts = np.pad(metrics.confusion_matrix(y, actions, labels=range(count)).T, ((0, 3), (0, 0)))
    result = bj.evaluate(actions, y, num_classes=count)
    fields = dataclasses.asdict(result)
    assert list(fields)[:3] == ["confusion", "rates", "error_rate"]
    assert_array_equal(fields["counts"], counts)
    changed = dataclasses.replace(result, counts=None)
    assert changed.counts is None
    assert_allclose(changed.confusion, counts / 500)
    assert_array_equal(pickle.loads(pickle.dumps(result)).counts, counts)
    assert_array_equal(jax.tree.map(np.add, result, result).counts, 2 * counts)
    if count == 3:
        return
    monkeypatch.setattr("bayes_jax._evaluation.performance.MAX_LEAF_CELLS", 100)
    # These leaves are the rows' classes, whose sums and means mean nothing.
    for combine in (np.add, lambda *both: np.mean(both, axis=0)):
        with pytest.raises(ValueError, match="Combine the matrices themselves"):
            _ = jax.tree.map(combine, result, result).counts


@pytest.mark.parametrize("components", [1, 2])
def test_monte_carlo_errors_from_batches_match_the_spread_between_keys(components, rng):
    means = rng.normal(size=(70, components, 2))
    model = bj.gaussian_mixture(
        np.full((70, components), 1 / components), means, np.ones(2), covariance_type="tied_diag"
    )
    model = model if components > 1 else bj.gaussian(means[:, 0], np.ones(2), covariance_type="tied_diag")
    result = bj.monte_carlo_posterior(model, np.zeros((150, 2)), bj.gaussian_noise(1.0), KEY, num_samples=200)
    exact = special.softmax(special.logsumexp(-(means**2).sum(axis=2) / 4, axis=1))
    errors = np.sqrt(np.mean((result.posterior - exact[None]) ** 2, axis=0))
    assert_allclose(np.sqrt(np.mean(result.stderr**2, axis=0)), errors, rtol=0.25)


@pytest.mark.parametrize("traced", [False, True])
def test_metrics_of_many_classes_match_scikit_learn(traced, rng):
    y, weights = rng.integers(CLASSES - 1, size=3000), rng.uniform(size=3000)
    actions = np.where(rng.uniform(size=3000) < 0.6, y, rng.integers(-3, CLASSES, size=3000))

    def evaluate(actions, weights):
        return bj.evaluate(
            actions, y, num_classes=CLASSES, weights=weights, rule=bj.min_risk(reject_cost=0.3)
        )

    if traced:
        both = jax.jit(jax.vmap(evaluate, (0, None)))(np.stack([actions, actions + CLASSES]), weights)
        assert np.isnan(both.rates[1]).all()
        assert np.isnan([both.error_rate[1], both.expected_cost[1], both.recall[1, 0]]).all()
        result = jax.tree.map(lambda leaf: leaf[0], both)
        for miss in (lambda result: 1 - result.recall[y[0]], lambda result: 1 - result.rates[y[0], y[0]]):
            slopes = jax.jit(jax.grad(lambda weights, miss=miss: miss(evaluate(actions, weights))))(weights)
            is_member = y == y[0]
            expected = (actions != y) - np.average(actions[is_member] != y[0], weights=weights[is_member])
            assert_allclose(slopes, is_member * expected / weights[is_member].sum(), atol=1e-6)
    else:
        result = evaluate(actions, weights)
    matrix = metrics.confusion_matrix(y, actions, labels=[*range(CLASSES), -1, -2, -3], sample_weight=weights)
    matrix = matrix.T[:, :CLASSES]
    assert_allclose(result.counts, matrix, rtol=1e-5)
    assert_allclose(result.confusion, matrix / matrix.sum(), rtol=1e-5)
    assert_allclose(result.rates, matrix / np.maximum(matrix.sum(axis=0), 1e-30), rtol=1e-5)
    options = {"labels": range(CLASSES), "sample_weight": weights}
    expected = metrics.precision_recall_fscore_support(y, actions, zero_division=0, **options)[:3]
    assert_allclose([result.precision, result.recall, result.f_score], expected, rtol=1e-5)
    negatives = metrics.multilabel_confusion_matrix(y, actions, **options)[:, 0]
    assert_allclose(result.false_alarm, negatives[:, 1] / negatives.sum(axis=1), atol=1e-8, rtol=1e-5)
    by_row = (actions >= 0) & (actions != y), actions == -2, np.where(actions < 0, 0.3, actions != y)
    overall = result.error_rate, result.outlier_rate, result.expected_cost
    assert_allclose(overall, np.average(by_row, axis=1, weights=weights), rtol=1e-5)


def test_many_actions_that_are_no_classes(rng):
    loss, y, actions = rng.integers(50, size=(250, CLASSES)), *rng.integers(250, size=(2, 3000))
    result = bj.evaluate(actions, y, num_classes=CLASSES, rule=bj.min_risk(loss))
    chosen = (loss == loss.min(axis=0))[actions]
    hits = chosen & (y[:, None] == np.arange(CLASSES))
    assert_allclose(result.precision, hits.sum(axis=0) / np.maximum(chosen.sum(axis=0), 1))
    assert_allclose(
        [result.error_rate, result.expected_cost], [1 - hits.sum() / 3000, loss[actions, y].mean()]
    )


def test_ten_thousand_classes_are_evaluated_and_printed_in_little_memory():
    labels = [f"class {c}" for c in range(10_000)]
    y = np.arange(50_000) % 10_000
    actions = np.where(y == 77, 5, y)
    tracemalloc.start()
    lines = str(bj.evaluate(actions, y, num_classes=10_000, labels=labels)).splitlines()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24
    assert len(lines) < 30
    assert lines[1].split()[:3] == ["class", "77", "0"]
    assert ["class", "77", "class", "5", "5"] in [line.split() for line in lines]


@pytest.mark.parametrize(
    "call",
    [
        bj.error_bounds,
        lambda model: bj.bayes_error(model, key=KEY),
        lambda model: bj.expected_performance(model, key=KEY),
        lambda model: bj.neyman_pearson(model, 0.1, pair=(0, 1), key=KEY).detection,
        lambda model: bj.monte_carlo_posterior(model, model.means[:4], bj.laplace_noise(1.0), KEY),
    ],
    ids=["bounds", "error", "performance", "detector", "posterior"],
)
def test_no_program_has_an_array_of_all_pairs(call):
    count = 20_000
    model = bj.gaussian(jnp.zeros((count, 3)), jnp.ones((count, 3)), covariance_type="diag")

    def sizes(program):
        yield from (constvar.aval.size for constvar in program.constvars)
        for equation in program.eqns:
            yield from (getattr(outvar.aval, "size", 0) for outvar in equation.outvars)
            for inner in jax.tree.leaves(equation.params):
                if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                    yield from sizes(inner)

    assert count < max(sizes(jax.make_jaxpr(call)(model).jaxpr)) < count**2 / 8
