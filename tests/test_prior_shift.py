"""Class shares of unlabeled rows."""

import functools
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import bayes_jax as bj

ROWS = 1000
MEANS = np.array([0.0, 1.5, 3.0, 6.0])
OLD = np.array([0.1, 0.4, 0.3, 0.2])
maximum = functools.partial(bj.estimate_priors, prior_strength=0)
traced = jax.jit(maximum)
both_ways = pytest.mark.parametrize("estimate", [maximum, traced], ids=["known", "traced"])


def scored(rng, shares, means=MEANS, old=OLD, rows=ROWS):
    x = means[rng.choice(len(means), rows, p=shares)] + rng.normal(size=rows)
    return special.log_softmax(stats.norm.logpdf(x[:, None], means) + np.log(old), axis=1).astype(np.float32)


# The oracle's solver, SLSQP, says so in older SciPy when it keeps to the bounds.
pytestmark = pytest.mark.filterwarnings("ignore:Values in x were outside bounds")


def scipy_maximum(scores, old):
    ratios = np.exp(scores.astype(float) - np.log(old))
    ratios /= ratios.max(axis=1, keepdims=True)
    found = optimize.minimize(
        lambda p: -np.log(ratios @ p).mean(),
        np.full(len(old), 1 / len(old)),
        jac=lambda p: -(ratios / (ratios @ p)[:, None]).mean(axis=0),
        bounds=[(1e-14, 1)] * len(old),
        constraints={"type": "eq", "fun": lambda p: p.sum() - 1},
        method="SLSQP",
        options={"ftol": 1e-13, "maxiter": 500},
    )
    assert found.success
    return found.x


@pytest.mark.parametrize(
    ("shares", "old"),
    [
        ([0.4, 0.1, 0.2, 0.3], OLD),
        ([0.5, 0, 0.5, 0], OLD),
        ([0, 1, 0, 0], OLD),
        ([0.6, 0.1, 0.1, 0.2], np.array([1e-9, 0.5, 0.5, 1e-20])),
    ],
)
@pytest.mark.quick
def test_it_matches_a_constrained_maximum(rng, dtype, shares, old):
    scores = scored(rng, shares, old=old).astype(dtype)
    expected, found = scipy_maximum(scores, old), maximum(scores, old)
    assert_allclose(found.priors, expected, atol=1e-6)
    assert_array_equal(found.priors == 0, expected < 1e-10)
    under_jit = traced(scores, old)
    assert_allclose(under_jit.priors, expected, atol=1e-4)
    assert_allclose(under_jit.stderr, found.stderr, rtol=1e-2, atol=1e-5)
    assert all(result.converged and result.identified.all() for result in (found, under_jit))


@both_ways
def test_shares_that_have_not_moved_stay(rng, estimate):
    # Each outcome of a discrete feature occurs exactly as often as the old priors predict.
    counts = np.array([[70, 10, 10, 10], [40, 280, 40, 40], [30, 30, 210, 30], [20, 20, 20, 140]]).T
    scores = np.log(counts).repeat(counts.sum(axis=1), axis=0).astype(np.float32)
    assert_allclose(estimate(scores, OLD).priors, OLD, atol=1e-6)
    blind = estimate(np.tile(np.log(OLD), (ROWS, 1)).astype(np.float32), OLD)
    assert_allclose(blind.priors, OLD, atol=1e-6)
    assert not blind.identified.any()


@both_ways
def test_certain_scores_give_counts_and_their_binomial_errors(rng, estimate):
    y = rng.choice(4, ROWS, p=[0.7, 0, 0.29, 0.01])
    found = estimate(np.where(np.eye(4, dtype=bool)[y], 0, -np.inf).astype(np.float32), OLD)
    shares = np.bincount(y) / ROWS
    assert_allclose(found.priors, shares, rtol=1e-4)
    assert_allclose(
        found.stderr, np.where(shares, np.sqrt(shares * (1 - shares) / ROWS), 1 / ROWS), rtol=1e-4
    )


def test_standard_errors_match_the_spread_between_samples(rng):
    shares = np.array([0.3, 0.25, 0.35, 0.1])
    found = jax.vmap(traced, (0, None))(scored(rng, shares, rows=1000 * ROWS).reshape(-1, ROWS, 4), OLD)
    priors, stderr = np.asarray(found.priors), np.asarray(found.stderr)
    assert_allclose(stderr.mean(axis=0), priors.std(axis=0), rtol=0.12)
    assert_allclose((abs(priors - shares) < 1.96 * stderr).mean(axis=0), 0.95, atol=0.035)


@both_ways
def test_twin_classes_are_flagged_and_the_others_are_unharmed(rng, estimate):
    scores = scored(rng, [0.6, 0.1, 0.1, 0.2], np.array([0.0, 0.0, 3.0, 6.0]))
    found = estimate(scores, OLD)
    merged = np.column_stack([np.logaddexp(scores[:, 0], scores[:, 1]), scores[:, 2:]])
    expected = maximum(merged, [0.5, 0.3, 0.2])
    assert found.converged
    assert_array_equal(found.identified, [False, False, True, True])
    assert_allclose(
        found.priors, [*(expected.priors[0] * np.array([0.2, 0.8])), *expected.priors[1:]], atol=1e-4
    )
    assert_allclose(found.stderr, [np.inf, np.inf, *expected.stderr[1:]], rtol=1e-3)


def test_a_near_twin_at_zero_is_not_taken_for_certain(rng):
    found = maximum(scored(rng, [0.3, 0.3, 0.2, 0.2], np.array([0.0, 0.001, 3.0, 6.0])), OLD)
    assert found.priors[:2].min() == 0
    assert_array_equal(found.identified, [False, False, True, True])


def test_weights_repeat_rows_and_names_are_matched(rng):
    scores, weights = scored(rng, [0.4, 0.1, 0.2, 0.3]), rng.integers(0, 4, ROWS)
    scores[weights == 0] = np.nan
    expected = maximum(scores.repeat(weights, axis=0), OLD)
    named = dict(zip("dcba", OLD[::-1], strict=True))
    for found in (
        maximum(scores.reshape(10, -1, 4) + 7, named, weights=weights.reshape(10, -1), labels=list("abcd")),
        maximum(pd.DataFrame(scores, columns=list("abcd")), named, weights=weights),
        traced(scores, OLD, weights=weights),
    ):
        assert_allclose([found.priors, found.stderr], [expected.priors, expected.stderr], atol=1e-4)


@both_ways
def test_a_class_that_was_ruled_out_stays_so(rng, estimate):
    scores = scored(rng, [0.4, 0.1, 0.2, 0.3])
    scores[:, 1] = -np.inf
    found = estimate(scores, OLD * [1, 0, 1, 1] / 0.6)
    assert_allclose(
        found.priors, np.insert(scipy_maximum(scores[:, [0, 2, 3]], OLD[[0, 2, 3]]), 1, 0), rtol=1e-4
    )
    assert_array_equal(found.identified, [True, False, True, True])


def test_bad_input_is_refused_or_gives_nan(rng):
    scores = scored(rng, OLD)
    spoiled = np.where(np.arange(ROWS)[:, None] == 3, np.nan, scores)
    for message, *arguments in [
        ("Row 3", spoiled, OLD),
        ("sum to", scores, 2 * OLD),
        ("Class 3 has the prior 0", scores, np.array([0.3, 0.3, 0.4, 0])),
    ]:
        with pytest.raises(ValueError, match=message):
            maximum(*arguments)
        found = traced(*arguments)
        assert np.isnan([found.priors, found.stderr]).all()
        assert not found.converged
    with pytest.raises(ValueError, match="at most 5,000"):
        maximum(np.zeros((1, 5001)), np.full(5001, 1 / 5001))
    with pytest.raises(ValueError, match="no derivative"):
        jax.grad(lambda scores: maximum(scores, OLD).priors[0])(scores)
    assert not maximum(scores, OLD, max_steps=1).converged


def test_many_rows_converge_in_float32_and_take_linear_memory(rng):
    means = np.arange(4) * 20.0
    scores = scored(rng, [0.05, 0.15, 0.8, 0], means, rows=200_000)
    tracemalloc.start()
    expected = maximum(scores, OLD)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * scores.nbytes
    found = traced(scores, OLD)
    assert found.converged
    assert_allclose(found.priors, expected.priors, atol=1e-5)


def test_a_share_that_the_rows_cannot_rule_out_stays_useful(rng):
    """Four frauds in 200 rows, whose plain maximum is often 0, and a miss costs 200."""

    def cost(share):
        threshold = np.log((1 - share) / (200 * share)) / 1.5 + 0.75
        return 0.98 * stats.norm.sf(threshold) + 0.02 * 200 * stats.norm.cdf(threshold - 1.5)

    x = rng.normal(1.5 * (np.arange(200) < 4), size=(150, 200))
    samples = stats.norm.logpdf(x[..., None], [0, 1.5]) + np.log([0.98, 0.02])
    shares = np.array([bj.estimate_priors(scores, [0.98, 0.02]).priors[1] for scores in samples])
    assert np.mean([maximum(scores, [0.98, 0.02]).priors[1] == 0 for scores in samples[:50]]) > 0.2
    assert cost(shares).mean() < 1.1 * cost(0.02)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["known", "traced"])
def test_the_default_prior_moves_a_clear_share_by_under_two_rows(wrap, rng):
    estimate, old = wrap(bj.estimate_priors), np.array([1e-6, 0.5, 0.3, 0.2 - 1e-6])
    y = rng.choice(4, ROWS, p=[0.7, 0, 0.29, 0.01])
    found = estimate(np.where(np.eye(4, dtype=bool)[y], 0, -np.inf).astype(np.float32), old)
    assert found.converged
    assert found.identified.all()
    assert found.priors[1] > 0
    assert_allclose(ROWS * found.priors[1:], np.bincount(y)[1:], atol=2)
    blind = estimate(np.tile(np.log(OLD), (ROWS, 1)).astype(np.float32), OLD)
    assert_allclose(blind.priors, OLD, atol=1e-4)
    assert not blind.identified.any()


def test_many_absent_classes_take_little_from_the_present_ones():
    scores = np.where(np.arange(150) == np.arange(200)[:, None] % 2, 0, -30.0)
    assert bj.estimate_priors(scores, np.full(150, 1 / 150)).priors[:2].sum() > 200 / 206


def test_a_given_strength_counts_as_rows_of_the_old_shares(rng):
    scores = scored(rng, [0.5, 0, 0.5, 0])
    known = np.where(np.eye(4), 0, -np.inf).repeat([5, 20, 15, 10], axis=0)
    found = bj.estimate_priors(scores, OLD, prior_strength=50)
    assert_allclose(found.priors, scipy_maximum(np.r_[scores, known], OLD), atol=1e-6)
    for bad in (-1, "weak", [1, 2]):
        with pytest.raises(ValueError, match="prior_strength must be"):
            bj.estimate_priors(scores, OLD, prior_strength=bad)
