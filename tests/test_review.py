"""Reject thresholds from held-out rows, and the reject curve under a loss."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import bayes_jax as bj
from bayes_jax._validation.mean_tests import log_p_values

pytestmark = pytest.mark.usefixtures("auto")

ROWS = 1000
LOSS = np.array([[0.0, 1.0, 6.0], [2.0, 0.0, 3.0], [1.0, 1.5, 0.0]])
BANK = np.array([[-1.0, 4.0, 9.0], [0.5, 0.0, 2.0], [1.0, 0.5, 0.1], [0.7, 0.7, 0.7]])
LOSSES = {"zero_one": None, "square": LOSS, "gains": BANK, "offset": LOSS + 1e9, "tiny": LOSS * 1e-12}


def scored(rng, rows=ROWS, spread=3.0):
    logits = rng.normal(size=(rows, 3)) * spread
    return logits.astype(np.float32), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def risks_of(logits, loss):
    return special.softmax(logits.astype(float), axis=1) @ (1 - np.eye(3) if loss is None else loss).T


def rejected(rule, logits):
    return np.asarray(bj.apply_rule(rule, logits)) == bj.REJECT


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.quick
def test_a_budget_goes_to_the_rows_of_most_risk(rng, loss):
    logits, _ = scored(rng)
    order = np.argsort(-risks_of(logits, None if loss is None else loss - loss.min()).min(axis=1))
    for count in (0, 1, 290, 570, ROWS):
        rule = bj.tune_reject(logits, loss=loss, max_rate=count / ROWS)
        found = np.flatnonzero(rejected(rule, logits))
        if loss is BANK and 0 < count < 400:  # The last action's risk is a constant, which most rows share.
            assert set(found) <= set(order[:count])
        else:
            assert set(found) == set(order[:count])


@pytest.mark.parametrize("loss", [None, LOSS], ids=["zero_one", "square"])
def test_a_budget_holds_despite_ties_and_rounding(rng, loss):
    base = rng.integers(0, 3, size=(ROWS, 3)) * 1.1
    cases = [
        base.astype(np.float32),
        (base + rng.normal(size=(ROWS, 1)) * 5).astype(np.float32),  # Rounding splits these ties.
        base + 900 + rng.normal(size=(ROWS, 3)) * 1e-5,
        scored(rng, spread=150)[0],  # Most risks underflow.
        np.where(np.eye(3, dtype=bool)[rng.integers(0, 3, ROWS)], 0, -np.inf).astype(np.float32),
    ]
    traced = jax.jit(lambda logits, rate: bj.tune_reject(logits, loss=loss, max_rate=rate))
    risks = risks_of(base, loss).min(axis=1).round(9)
    allowed = max(share for level in np.unique(risks) if (share := (risks > level).mean()) <= 0.5)
    # Each trial has scores, a rule, and the least and the most that it may reject.
    trials = [(cases[1], bj.tune_reject(cases[1], loss=loss, max_rate=0.5), allowed, allowed)]
    for logits in cases:
        trials.append((logits, bj.tune_reject(logits, loss=loss, max_rate=1), 1, 1))
        for rate in np.arange(1, 20) / 20:
            trials.append((logits, bj.tune_reject(logits, loss=loss, max_rate=rate), 0, rate))
            trials.append((logits, traced(logits, rate), 0, rate))
    for kernels in ("auto", "reference", "xla"):
        with bj.kernels(kernels):
            for logits, rule, least, most in trials:
                assert least <= rejected(rule, logits).mean() <= most, kernels


@pytest.mark.parametrize("limit", [{"max_rate": 0.2}, {"max_cost": 0.2}, {"max_cost": 0.0}], ids=str)
def test_the_rule_saves_and_decides_with_its_model(rng, tmp_path, limit):
    model = bj.gaussian(
        [[0.0], [2.0], [5.0]], [1.0, 1.0, 2.0], covariance_type="spherical", labels=["a", "b", "c"]
    )
    y = rng.integers(0, 3, ROWS)
    x = np.array([0, 2, 5])[y, None] + rng.normal(size=(ROWS, 1))
    scores, names = bj.log_posterior(model, x), np.array(model.labels)
    named = pd.DataFrame(LOSS, index=names, columns=names).iloc[:, ::-1]
    rule = bj.tune_reject(scores, names[y], loss=named, labels=model.labels, **limit)
    bj.save(tmp_path / "model.npz", model, rule=rule)
    rule = bj.load_rule(tmp_path / "model.npz")
    assert_array_equal(
        bj.decide(model, x, rule), bj.apply_rule(bj.tune_reject(scores, y, loss=LOSS, **limit), scores)
    )


@pytest.mark.parametrize("limit", [{"max_rate": 0.3}, {"max_cost": 0.15}], ids=str)
@pytest.mark.parametrize("loss", [None, LOSS], ids=["zero_one", "square"])
def test_weights_repeat_rows_and_tracing_changes_nothing(rng, dtype, loss, limit):
    (logits, y), weights = scored(rng), rng.integers(0, 4, ROWS)
    logits = np.where(weights[:, None] > 0, logits, np.nan).astype(dtype)
    found = bj.tune_reject(logits, y, loss=loss, weights=weights, **limit)
    assert 0 < found.reject_cost[0] < np.inf
    traced = jax.jit(bj.tune_reject)(logits, y, loss=loss, weights=weights, **limit)
    assert_allclose(traced.reject_cost, found.reject_cost, rtol=1e-5)
    repeated = bj.tune_reject(logits.repeat(weights, axis=0), y.repeat(weights), loss=loss, **limit)
    assert_allclose(repeated.reject_cost, found.reject_cost, rtol=1e-6)


def test_each_row_may_have_its_own_loss(rng):
    (logits, y), amounts = scored(rng), rng.lognormal(size=ROWS)
    loss = amounts[:, None, None] * LOSS
    risks = amounts * risks_of(logits, LOSS).min(axis=1)
    found = rejected(bj.tune_reject(logits, loss=loss, max_rate=0.1), logits)
    assert_array_equal(found, risks > np.quantile(risks, 0.9))
    costs = amounts * LOSS[risks_of(logits, LOSS).argmin(axis=1), y]
    assert_allclose(bj.reject_curve(logits, y, loss=loss).accepted_cost[100], costs[~found].mean(), rtol=1e-6)


@pytest.mark.parametrize(("loss", "limit"), [(None, 0.1), (LOSS, 0.2)], ids=["zero_one", "square"])
def test_the_promise_holds_for_overconfident_scores(rng, loss, limit):
    logits, _ = scored(rng, 200_000)
    table = 1 - np.eye(3) if loss is None else loss
    claimed = risks_of(2 * logits, loss)
    order = np.argsort(claimed.min(axis=1))
    true_costs = risks_of(logits, loss)[order, claimed.argmin(axis=1)[order]].cumsum() / np.arange(
        1, len(order) + 1
    )
    samples, y = scored(rng, 400 * ROWS)
    tune = jax.jit(
        jax.vmap(lambda logits, y: bj.tune_reject(2 * logits, y, loss=loss, max_cost=limit, delta=0.1))
    )
    thresholds = tune(samples.reshape(400, ROWS, 3), y.reshape(400, ROWS)).reject_cost
    accepted = np.searchsorted(claimed.min(axis=1)[order], np.ravel(thresholds))
    broken = (accepted > 0) & (true_costs[accepted - 1] > limit)
    assert stats.binomtest(int(broken.sum()), len(broken), 0.1, alternative="greater").pvalue > 0.01
    # It accepts nearly as many rows as a test with a fifth of delta could, at the best size for the truth.
    sizes = np.arange(1, ROWS + 1)
    totals = sizes * true_costs[199::200] / table.max()
    tails = stats.binom.cdf(np.ceil(totals), sizes, limit / table.max()) * (1 if loss is None else np.e)
    assert accepted.mean() / 200 > 0.9 * sizes[tails <= 0.1 / 5].max()


def test_the_promise_needs_rows_and_survives_an_early_error():
    logits = np.stack([np.linspace(9, 3, ROWS), np.zeros(ROWS), np.zeros(ROWS)], axis=1).astype(np.float32)
    y = np.zeros(ROWS, int)
    for count, share in ((58, 1), (59, 0)):
        assert rejected(bj.tune_reject(logits[:count], y[:count], max_cost=0.05), logits).mean() == share
    y[:5] = 1
    assert not rejected(bj.tune_reject(logits, y, max_cost=0.05), logits).any()
    certain = np.where(logits > 0, logits, -np.inf)
    assert rejected(bj.tune_reject(certain, y + 1, max_cost=0.05), certain).all()
    assert not rejected(bj.tune_reject(certain, y + 1, max_cost=1), certain).any()


@pytest.mark.parametrize("chance", [0.001, 0.05, 0.7])
def test_p_values_are_close_above_the_binomial_tail(chance):
    counts = np.repeat([30.0, 1e3, 1e5, 1e7], 4)
    errors = np.maximum(stats.binom.ppf(np.tile([1e-6, 1e-3, 0.01, 0.05], 4), counts, chance) - 1, 0)
    exact = stats.binom.logcdf(errors, counts, chance)
    for function in (log_p_values, jax.jit(log_p_values)):
        excess = np.asarray(function(counts, errors, np.float64(chance), np.True_)) - exact
        assert (excess > -2e-3).all()
        assert (excess < np.where(counts <= 1e3, 0.01, 0.25)).all()


def test_bad_arguments_are_refused_or_make_rows_invalid(rng):
    logits, y = scored(rng)
    for message, options in [
        ("one of max_rate", {}),
        ("one of max_rate", {"y": y, "max_rate": 0.1, "max_cost": 0.1}),
        ("true classes", {"max_cost": 0.1}),
        ("from 0 to 1", {"max_rate": 10}),
        ("NaN", {"max_rate": np.nan}),
        ("scalar", {"max_rate": [0.1, 0.2]}),
        ("cost less than 0", {"y": y, "max_cost": -0.1}),
        ("delta", {"y": y, "max_cost": 0.1, "delta": 0}),
        ("one column", {"max_rate": 0.1, "loss": LOSS[:, :2]}),
        ("one loss", {"y": y, "max_cost": 0.1, "loss": np.tile(LOSS, (ROWS, 1, 1))}),
    ]:
        with pytest.raises(ValueError, match=message):
            bj.tune_reject(logits, **options)
    traced = jax.jit(bj.tune_reject)
    spoiled = np.where(np.arange(ROWS)[:, None] == 3, np.nan, logits)
    for rule in (
        traced(logits, max_rate=1.5),
        traced(spoiled, max_rate=0.1),
        traced(logits, y + 1, max_cost=0.1),
    ):
        assert (bj.apply_rule(rule, logits) == bj.INVALID).all()


@pytest.mark.parametrize("loss", [LOSS, BANK], ids=["square", "gains"])
def test_each_point_of_the_curve_is_a_rule_with_that_loss(x64, rng, loss):
    (logits, y), weights = scored(rng), rng.uniform(size=ROWS)
    logits = logits.astype(float)
    logits[7] = np.nan
    curve = bj.reject_curve(logits, y, loss=loss, weights=weights)
    for point in range(0, len(curve.thresholds) - 1, 97):
        rule = bj.min_risk(loss, reject_cost=curve.thresholds[point] + 1e-12)
        actions = np.asarray(bj.apply_rule(rule, logits))
        kept, found = actions >= 0, bj.evaluate(actions, y, rule=rule, weights=weights, num_classes=3)
        assert_allclose(curve.reject_rate[point], np.average(~kept, weights=weights))
        assert_allclose(curve.error_rate[point], found.error_rate)
        assert_allclose(
            curve.accepted_cost[point], np.average(loss[actions[kept], y[kept]], weights=weights[kept])
        )
    assert_allclose(curve.cost, curve.accepted_cost * (1 - curve.reject_rate), atol=1e-12)
    traced = jax.jit(bj.reject_curve)(logits, y, loss=loss, weights=weights)
    assert_allclose(traced.cost[::-1][:100], curve.cost[::-1][:100], atol=1e-12)


def test_without_a_loss_the_cost_is_the_error(rng):
    logits, y = scored(rng)
    plain, priced = bj.reject_curve(logits, y), bj.reject_curve(logits, y, loss=1 - np.eye(3))
    assert_array_equal(plain.accepted_cost, plain.accepted_error_rate)
    jax.tree.map(assert_allclose, plain, priced)


def test_a_loss_with_names_needs_the_order_of_the_scores(rng):
    model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical", labels=["bad", "good"])
    loss = pd.DataFrame([[0, 5], [1, 0]], ["good", "bad"], ["good", "bad"])
    x = rng.normal(1, 1.5, (200, 1))
    scores = bj.log_posterior(model, x)
    with pytest.raises(ValueError, match=r"labels=model\.labels"):
        bj.tune_reject(scores, loss=loss, max_rate=0.1)
    rule = bj.tune_reject(scores, loss=loss, max_rate=0.1, labels=model.labels)
    assert (np.asarray(bj.decide(model, x, rule)) == bj.REJECT).sum() == 20
