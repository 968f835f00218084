"""Minimum risk and the reject options, against brute force in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import bayes_jax as bj
from tests.oracles import random_truth

LINE = {"means": [[0.0], [2.0]], "covariances": 1.0, "covariance_type": "tied_spherical"}


@pytest.mark.parametrize(("actions", "classes", "per_row"), [(3, 2, False), (2, 5, True), (40, 35, False)])
@pytest.mark.quick
def test_least_risk_with_reject(actions, classes, per_row, rng):
    truth = random_truth(rng, "diag", classes)
    x, lead = truth.rows(rng, 700)[0], (700,) * per_row
    loss = rng.uniform(-1, 5, (*lead, actions, classes))
    risks = (loss @ truth.posterior(x)[..., None])[..., 0]
    cost = np.median(risks.min(axis=1)) + rng.uniform(-0.1, 0.1, (*lead, classes))
    risks = np.c_[risks, (cost * truth.posterior(x)).sum(axis=1)]
    expected = np.where(risks.argmin(axis=1) == actions, bj.REJECT, risks.argmin(axis=1))
    assert 0.1 < np.mean(expected == bj.REJECT) < 0.9
    rule = bj.min_risk(loss, reject_cost=cost)
    result = bj.classify(truth.model(), x, rule, memory_budget=30_000)
    assert_array_equal(result.action, expected)
    assert_allclose(result.risk, risks.min(axis=1), atol=1e-5)
    logits = np.log(truth.posterior(x)) + rng.normal(size=(700, 1))
    assert_array_equal(bj.apply_rule(rule, logits), expected)
    assert_allclose(bj.conditional_risk(loss, logits), risks[:, :-1], atol=1e-5)


@pytest.mark.quick
def test_chows_threshold_and_margin(rng):
    logits = rng.normal(size=(500, 4))
    ranked, best = np.sort(logits), logits.argmax(axis=1)
    doubtful = special.softmax(logits, axis=1).max(axis=1) < 1 - 2 / 5
    for rule in (bj.min_risk(bj.zero_one_loss(4, 5.0), reject_cost=2.0), bj.min_risk(reject_cost=0.4)):
        assert_array_equal(bj.apply_rule(rule, logits), np.where(doubtful, bj.REJECT, best))
    close = ranked[:, -1] - ranked[:, -2] < 0.5
    assert_array_equal(bj.apply_rule(bj.min_risk(min_margin=0.5), logits), np.where(close, bj.REJECT, best))


def test_ties_go_to_the_lowest_action_and_beat_reject(rng):
    logits = rng.uniform(-2, 0, (300, 7))
    logits[:, [1, 5]] = 0.3
    for rule in (bj.min_risk(), bj.min_risk(bj.zero_one_loss(7))):
        assert_array_equal(bj.apply_rule(rule, logits), 1)
    assert bj.apply_rule(bj.min_risk(reject_cost=0.5), [0.0, 0.0]) == 0


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
@pytest.mark.quick
def test_outliers_are_beyond_every_chi_square_tail(covariance_type, rng):
    truth = random_truth(rng, covariance_type)
    x = rng.normal(size=(800, 4)) * 3
    residuals = x[:, None] - truth.means
    distances = np.einsum("nci,cij,ncj->nc", residuals, np.linalg.inv(truth.dense), residuals)
    for level in (0.0, 1e-12, 0.001, 0.5):
        beyond = (stats.chi2.sf(distances, 4) < level).all(axis=1)
        assert beyond.any() == (level > 0)
        actions = bj.decide(truth.model(), x, bj.min_risk(reject_cost=0.1, outlier_level=level))
        assert_array_equal(actions == bj.OUTLIER, beyond)


def test_a_class_with_no_prior_shelters_no_outlier():
    model = bj.gaussian([[0.0], [50.0]], 1.0, [1.0, 0.0], covariance_type="tied_spherical")
    assert bj.decide(model, [50.0], bj.min_risk(outlier_level=0.01)) == bj.OUTLIER


def test_infinite_reject_cost_means_never():
    logits = np.array([[0.0, 0.0], [0.0, -200.0], [0.0, -np.inf]])
    assert_array_equal(bj.apply_rule(bj.min_risk(reject_cost=np.inf), logits), 0)
    assert_array_equal(bj.apply_rule(bj.min_risk(reject_cost=[-1, np.inf]), logits), [0, 0, bj.REJECT])


def test_bad_per_row_costs_spoil_their_rows_alone():
    loss, cost, margin = np.tile(1 - np.eye(2), (5, 1, 1)), np.full((5, 1), 0.4), np.zeros(5)
    loss[1, 1, 0], cost[2], margin[3] = np.nan, np.nan, np.nan
    result = bj.classify(
        bj.gaussian(**LINE), np.full((5, 1), 3.0), bj.min_risk(loss, reject_cost=cost, min_margin=margin)
    )
    assert_array_equal(result.action, [1, bj.INVALID, bj.INVALID, bj.INVALID, 1])
    assert_array_equal(np.isnan(result.risk), result.action == bj.INVALID)


@pytest.mark.parametrize("classes", [3, 300])
def test_outside_scores_that_mean_nothing_are_invalid(classes):
    scores = np.zeros((5, classes), np.float32)
    scores[0, 1], scores[1, -1], scores[2], scores[3, 0] = np.nan, np.inf, -np.inf, -np.inf
    assert_array_equal(bj.apply_rule(bj.min_risk(), scores), [bj.INVALID] * 3 + [1, 0])
    assert_array_equal(np.isnan(bj.conditional_risk(np.ones((2, classes)), scores)[:, 0]), [1, 1, 1, 0, 0])


@pytest.mark.parametrize("name", ["loss", "reject_cost", "min_margin", "outlier_level"])
def test_a_bad_traced_rule_gives_invalid(name):
    value = jnp.full((2, 2) if name == "loss" else (), jnp.nan)
    assert (
        jax.jit(lambda v: bj.decide(bj.gaussian(**LINE), [0.0], bj.min_risk(**{name: v})))(value)
        == bj.INVALID
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": np.ones((2, 3))}, "one column for each of 2 classes"),
        ({"loss": [[0, np.nan], [1, 0]]}, r"loss\[0, 1\] is nan"),
        ({"loss": [[0, np.inf], [1, 0]]}, "must be finite"),
        ({"loss": [1, 2]}, "actions, classes"),
        ({"loss": np.ones((4, 2, 2))}, "do not match the rows"),
        ({"reject_cost": np.nan}, "reject_cost must be a number"),
        ({"reject_cost": np.ones(5)}, r"reject_cost\[\.\.\., None\]"),
        ({"min_margin": -1}, "0 or more"),
        ({"outlier_level": 1.5}, r"\[0, 1\)"),
        ({"action_labels": ["a", "b", "c"]}, "2 entries"),
    ],
)
def test_bad_rules(options, message):
    with pytest.raises(ValueError, match=message):
        bj.decide(bj.gaussian(**LINE), np.zeros((5, 1)), bj.min_risk(**options))


def test_apply_rule_says_what_it_lacks():
    with pytest.raises(ValueError, match="needs log_posterior"):
        bj.apply_rule(bj.min_risk(), log_likelihood=[0.0, 1.0])
    with pytest.raises(ValueError, match="needs a model's distances"):
        bj.apply_rule(bj.min_risk(outlier_level=0.01), [0.0, 2.0])


def test_three_actions_for_two_classes_have_their_own_names():
    model = bj.gaussian(**LINE, labels=["well", "ill"])
    rule = bj.min_risk([[0, 10], [1, 1], [10, 0]], action_labels=["discharge", "test", "treat"])
    actions = bj.decide(model, [[-2.0], [1.0], [4.0], [np.nan]], rule)
    assert bj.to_labels(model, actions, rule).tolist() == ["discharge", "test", "treat", "invalid"]
    assert bj.to_labels(model, actions[:3], bj.min_risk(rule.loss)).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="Pass the rule"):
        bj.to_labels(model, actions)


def test_labels_keep_their_type_and_are_never_confused_with_codes():
    model = bj.gaussian(**LINE, labels=[7, 9])
    assert bj.to_labels(model, [[1], [0]]).dtype.kind == "i"
    assert bj.to_labels(model, [1, -1, -2, -3]).tolist() == [9, "reject", "outlier", "invalid"]
    with pytest.raises(ValueError, match="both a label"):
        bj.to_labels(bj.gaussian(**LINE, labels=["accept", "reject"]), [1, bj.REJECT])


@pytest.mark.parametrize("kernels", ["reference", "xla"])
def test_one_nan_among_many_classes_spoils_its_row(kernels):
    """XLA's vectorized maximum and minimum, which large arrays get on a CPU, skip NaN."""
    scores = np.zeros((1237, 40), np.float32)
    scores[0, 0] = scores[1, -1] = np.nan
    with bj.kernels(kernels):
        assert_array_equal(bj.apply_rule(bj.min_risk(), scores)[:3], [bj.INVALID, bj.INVALID, 0])


def test_an_invalid_model_spoils_even_a_row_with_nothing_visible(rng):
    truth = random_truth(rng)
    model = jax.jit(bj.gaussian)(truth.means * np.nan, truth.covariances)
    assert bj.decide(model, np.full(4, np.nan), missing=True) == bj.INVALID


def test_costs_named_out_of_order_are_not_applied_by_position():
    loss = pd.DataFrame([[0, 1], [9, 0]], index=["pass", "stop"], columns=["bad", "good"])
    scores = np.log([[0.5, 0.5]])
    assert bj.apply_rule(bj.min_risk(loss), scores).tolist() == [0]
    swapped = bj.min_risk(loss[["good", "bad"]])
    assert bj.apply_rule(swapped, scores, labels=["bad", "good"]).tolist() == [0]
    for call in (
        lambda: bj.apply_rule(swapped, scores),
        lambda: bj.evaluate([0], [1], num_classes=2, rule=swapped),
    ):
        with pytest.raises(ValueError, match=r"out of order.*Pass labels="):
            call()
