"""Metrics, curves and thresholds from labeled rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn import metrics

import bayes_jax as bj


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.quick
def test_metrics_match_scikit_learn(traced, weighted, rng):
    actions, y = rng.choice([-3, -2, -1, 0, 1, 2], 5000), rng.integers(4, size=5000)
    weights, loss = rng.uniform(size=5000) if weighted else None, rng.uniform(size=(4, 4))

    def evaluate(actions, y, weights, rule):
        return bj.evaluate(actions, y, num_classes=4, weights=weights, rule=rule)

    result = (jax.jit(evaluate) if traced else evaluate)(
        actions, y, weights, bj.min_risk(loss, reject_cost=0.3)
    )
    matrix = metrics.confusion_matrix(y, actions, labels=[0, 1, 2, 3, -1, -2, -3], sample_weight=weights).T[
        :, :4
    ]
    assert_allclose(result.counts, matrix, rtol=1e-5)
    assert_allclose(result.rates, matrix / matrix.sum(axis=0), rtol=1e-5)
    options = {"labels": range(4), "sample_weight": weights}
    expected = metrics.precision_recall_fscore_support(y, actions, average=None, zero_division=0, **options)[
        :3
    ]
    assert_allclose([result.precision, result.recall, result.f_score], expected, rtol=1e-5)
    negatives = metrics.multilabel_confusion_matrix(y, actions, **options)[:, 0]
    assert_allclose(
        np.c_[result.specificity, result.false_alarm], negatives / negatives.sum(axis=1)[:, None], atol=1e-6
    )
    by_row = (
        (actions >= 0) & (actions != y),
        actions == -1,
        actions == -2,
        actions == -3,
        np.where(actions < 0, 0.3, loss[actions, y]),
    )
    overall = (
        result.error_rate,
        result.reject_rate,
        result.outlier_rate,
        result.invalid_rate,
        result.expected_cost,
    )
    assert_allclose(overall, np.average(by_row, axis=1, weights=weights), rtol=1e-5)


def test_costs_for_each_row_and_actions_that_are_no_classes():
    loss = np.array([[0, 10], [1, 1], [10, 0]]) * np.array([1, 2, 3, 4])[:, None, None]
    rule = bj.min_risk(loss, action_labels=["discharge", "test", "treat"])
    result = bj.evaluate(
        [0, 1, 2, bj.OUTLIER], [0, 0, 1, 1], num_classes=2, rule=rule, labels=["well", "ill"]
    )
    assert_allclose([result.expected_cost, result.error_rate, *result.recall], [42 / 4, 0.25, 0.5, 0.5])
    lines = [line.split() for line in str(result).splitlines()]
    assert lines[0][-2:] == ["well", "ill"]
    assert lines[1:5] == [
        ["discharge", "1", "0"],
        ["test", "1", "0"],
        ["treat", "0", "1"],
        ["outlier", "0", "1"],
    ]
    assert lines[-1] == ["expected_cost", "10.5"]


def test_labels_are_looked_up():
    assert bj.evaluate([1, 1, 0], ["low", "high", "high"], labels=["low", "high"]).counts[:2].tolist() == [
        [0, 1],
        [1, 1],
    ]
    assert bj.evaluate([0, 1], [1, 2], labels=[1, 2]).error_rate == 0


def test_every_cheapest_action_is_right():
    result = bj.evaluate([1, 1, 2], [0, 0, 1], num_classes=2, rule=bj.min_risk([[0, 5], [0, 1], [3, 0]]))
    assert_array_equal([result.error_rate, *result.recall], [0, 1, 1])


def test_counts_are_exact_beyond_float32():
    zeros = np.zeros(2**24 + 3, np.int8)
    for evaluate in (bj.evaluate, jax.jit(bj.evaluate, static_argnames="num_classes")):
        assert evaluate(zeros, zeros, num_classes=2).counts[0, 0] == 2**24 + 3


def test_the_empirical_roc_matches_scikit_learn_with_ties(rng):
    y, weights = rng.integers(2, size=500), rng.uniform(size=500)
    scores = np.round(y + rng.normal(size=500), 1)
    for amounts in (None, weights):
        curve = bj.empirical_roc(scores, y, weights=amounts)
        expected = metrics.roc_curve(y, scores, sample_weight=amounts, drop_intermediate=False)
        assert_allclose([curve.false_alarm, curve.detection, curve.thresholds], expected, atol=1e-12)
        traced = jax.device_get(jax.jit(bj.empirical_roc)(scores, y, weights=amounts))
        assert_allclose(
            [curve.auc, traced.auc], metrics.roc_auc_score(y, scores, sample_weight=amounts), rtol=1e-6
        )
        firsts = np.unique(-traced.thresholds, return_index=True)[1]
        assert_allclose(traced.detection[firsts], curve.detection, atol=1e-6)


def test_each_point_of_the_reject_curve_is_a_rule(x64, rng):
    y = rng.integers(3, size=60)
    logits = np.round(2 * np.eye(3)[y] + rng.normal(size=(60, 3)) * 2) + np.array([0, 0.125, 0.25])
    logits[0] = np.nan
    curve, error_chance = bj.reject_curve(logits, y), 1 - special.softmax(logits, axis=1).max(axis=1)
    accepted = error_chance <= curve.thresholds[:, None] + 1e-12
    distinct = np.append(-np.diff(curve.thresholds) > 1e-9, True) & np.append(
        True, -np.diff(curve.thresholds) > 1e-9
    )
    assert distinct.sum() > 10
    assert_allclose(curve.reject_rate[distinct], 1 - accepted[distinct].mean(axis=1))
    assert_allclose(
        curve.error_rate[distinct], (accepted & (logits.argmax(axis=1) != y))[distinct].mean(axis=1)
    )
    assert_allclose(curve.accepted_error_rate * (1 - curve.reject_rate), curve.error_rate)
    assert_allclose(np.unique(jax.jit(bj.reject_curve)(logits, y).error_rate), np.unique(curve.error_rate))


def test_the_reject_curve_matches_a_named_loss_to_the_labels_or_refuses_it():
    loss = pd.DataFrame([[0, 1], [5, 0]], ["bad", "good"], ["bad", "good"])
    scores = np.log([[0.99, 0.01], [0.9, 0.1]])
    # Both rows are taken for good, and the second is bad.
    curve = bj.reject_curve(scores, ["good", "bad"], loss=loss, labels=["good", "bad"])
    assert_allclose(curve.cost, [2.5, 0, 0])
    with pytest.raises(ValueError, match="Pass labels="):
        bj.reject_curve(scores, [0, 1], loss=loss)
    with pytest.raises(ValueError, match="3"):
        bj.reject_curve(scores, ["good", "bad"], labels=["good", "bad", "ugly"])


@pytest.mark.parametrize(
    ("count", "alpha", "delta"), [(59, 0.05, 0.05), (1000, 0.1, 0.01), (100_000, 0.3, 0.2)]
)
def test_the_threshold_from_data_is_the_lowest_with_the_guarantee(count, alpha, delta, rng):
    scores = rng.permutation(count) + 1.0
    rank = bj.neyman_pearson_threshold(scores, alpha, delta=delta)
    # The mass above the k-th lowest of n scores has a Beta(n + 1 - k, k) distribution.
    assert (
        stats.beta(count + 1 - rank, rank).sf(alpha)
        <= delta
        < stats.beta(count + 2 - rank, rank - 1).sf(alpha)
    )
    assert jax.jit(bj.neyman_pearson_threshold)(scores, alpha, delta=delta) == rank


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bj.neyman_pearson_threshold(np.arange(58.0), 0.05), "at least 59 null scores; got 58"),
        (lambda: bj.neyman_pearson_threshold([0.0, np.nan], 0.9), "score 1 is NaN"),
        (lambda: bj.evaluate([0, 2], [0, 1], num_classes=2), "Action 2"),
        (lambda: bj.evaluate([0, 1], [0, -1], num_classes=2), "class indices"),
        (lambda: bj.evaluate([0, 1], [0], num_classes=2), "same shape"),
        (lambda: bj.evaluate([0.5], [0], num_classes=2), "integers"),
        (lambda: bj.empirical_roc([0.1, 0.2], [1, 1]), "both class"),
        (lambda: bj.empirical_roc([0.1, np.nan], [0, 1]), "row 1 is NaN"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bad_traced_rows_give_nan():
    result = jax.jit(lambda actions: bj.evaluate(actions, [0, 1], num_classes=2))(jnp.array([0, 7]))
    assert_array_equal([result.error_rate, result.reject_rate, *result.recall, *result.precision], np.nan)
