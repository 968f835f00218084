"""The quality of posteriors, their calibration, and calibrated models."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special, stats
from sklearn import calibration, metrics

import bayes_jax as bj
from bayes_jax._core.quantiles import chi_square_upper_quantile, student_upper_quantile
from bayes_jax._validation import curve_search, outlier_levels
from tests.families import case
from tests.oracles import random_truth, with_gaps

pytestmark = pytest.mark.usefixtures("auto")

ROWS = 4000


def bent(logs, slope, scale, biases):
    gaps = logs.max(axis=1, keepdims=True) - logs
    return special.log_softmax(biases - slope * scale * np.log1p(gaps / scale), axis=1)


def drawn(rng, log_posterior):
    return (log_posterior + rng.gumbel(size=log_posterior.shape)).argmax(axis=1)


def heavy_tailed(rng, truth, count=ROWS):
    x, y = truth.rows(rng, count)
    return truth.means[y] + (x - truth.means[y]) / np.sqrt(rng.chisquare(3, (count, 1)) / 3), y


@pytest.fixture(scope="module")
def problem():
    """A Gaussian model of heavy-tailed rows, its calibrated version, and fresh rows."""
    rng = np.random.default_rng(0)
    truth = random_truth(rng, spread=4.0)
    base = truth.model(labels=list("abc"))
    x, y = heavy_tailed(rng, truth)
    base = bj.with_priors(base, [0.33, 0.33, 0.34])
    return base, bj.calibrate(base, x, np.array(list("abc"))[y]), *heavy_tailed(rng, truth)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_the_metrics_are_those_of_scikit_learn(wrap, rng):
    logits, weights = rng.normal(size=(ROWS, 3)) * 2, rng.integers(3, size=ROWS).astype(float)
    y, posterior = drawn(rng, logits / 2), special.softmax(logits, axis=1)
    logits[weights == 0] = np.nan
    found = wrap(bj.evaluate_posterior)(logits, y, weights=weights)
    assert_allclose(found.log_loss, metrics.log_loss(y, posterior, sample_weight=weights), rtol=1e-5)
    brier = sum(metrics.brier_score_loss(y == c, posterior[:, c], sample_weight=weights) for c in range(3))
    assert_allclose(found.brier, brier, rtol=1e-5)
    repeated = (
        values.repeat(weights.astype(int))
        for values in (posterior.argmax(axis=1) == y, posterior.max(axis=1))
    )
    right, promised = calibration.calibration_curve(*repeated, n_bins=15)
    counts = np.asarray(found.bin_counts)
    assert_allclose(np.asarray(found.bin_accuracy)[counts > 0], right, rtol=1e-5)
    assert_allclose(np.asarray(found.bin_confidence)[counts > 0], promised, rtol=1e-5)
    assert_allclose(
        found.calibration_error, np.average(abs(right - promised), weights=counts[counts > 0]), 1e-4
    )


def test_labels_and_named_columns_are_matched():
    scores = pd.DataFrame(np.log([[0.2, 0.8], [0.6, 0.4]]), columns=["b", "a"])
    found = bj.evaluate_posterior(scores, ["a", "b"], labels=["a", "b"])
    assert_allclose(found.log_loss, -np.log(0.8 * 0.6) / 2)
    assert "calibration_error" in str(found)


@pytest.mark.parametrize("function", [bj.evaluate_posterior, bj.fit_calibration])
def test_bad_scores_are_refused_or_give_nan(function):
    for scores, y, message in [
        ([[0.0, np.nan]], [0], "Row 0"),
        ([[0.0, 1.0]], [2], "indices run from 0 to 1"),
        ([[0.0, 1.0]], ["a"], "pass labels"),
        ([[0.0, 1.0]], [0, 1], "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(scores, y)
    assert np.isnan(
        jax.tree.leaves(jax.jit(function)(jnp.full((ROWS, 3), jnp.nan), jnp.zeros(ROWS, int)))[0]
    ).all()


@pytest.mark.quick
def test_the_fit_finds_the_curve_that_drew_the_classes(rng):
    logits = np.float32(rng.standard_t(3, size=(ROWS, 3)) * 6)
    right = bent(logits, 0.6, 3.0, np.array([0.8, 0, -0.4]))
    y = drawn(rng, right)
    found = jax.jit(bj.fit_calibration)(logits, y)

    def loss(logs):
        return -np.asarray(logs)[np.arange(ROWS), y].mean()

    best = optimize.minimize(lambda p: loss(bent(logits, *np.exp(p[:2]), p[2:])), np.zeros(5))
    assert found.converged
    assert best.fun - 1e-5 < loss(found(logits)) < best.fun + 1e-3
    assert abs(np.exp(found(logits)) - np.exp(right)).mean() < 0.015
    assert_allclose(
        found(logits), bent(logits, *map(np.asarray, (found.slope, found.scale, found.biases))), 1e-5, 1e-5
    )


def test_far_rows_do_not_drag_it_and_no_errors_do_not_sharpen_it(rng):
    logits = np.float32(rng.normal(size=(ROWS, 3)) * 4)
    y, far = drawn(rng, logits), logits.copy()
    far[:5] = -1e6 * np.eye(3)[y[:5]]
    slope = optimize.minimize_scalar(
        lambda slope: -special.log_softmax(slope * far, axis=1)[np.arange(ROWS), y].mean(), bounds=(0, 2)
    ).x
    ours, temperature = (
        abs(special.softmax(scores, axis=1) - special.softmax(logits, axis=1)).mean()
        for scores in (np.asarray(bj.fit_calibration(far, y)(logits)), slope * logits)
    )
    assert ours < temperature / 10
    assert bj.fit_calibration(np.float32(30 * np.eye(3)[y]), y).slope < 1.1


def test_a_class_stays_ruled_out_unless_it_turned_out_true(rng):
    scores, y = np.float32(np.tile([0, 0, -np.inf], (ROWS, 1))), np.arange(ROWS) % 2
    assert_allclose(np.exp(bj.fit_calibration(scores, y)(scores[0])), [0.5, 0.5, 0], atol=1e-6)
    y[:400] = 2
    assert_allclose(np.exp(bj.fit_calibration(scores, y)(scores[0])), [0.45, 0.45, 0.1], atol=3e-3)


@pytest.mark.quick
def test_a_calibrated_model_keeps_its_promises_on_fresh_rows(problem):
    base, model, x, y = problem
    before, after = (bj.evaluate_posterior(bj.log_posterior(fitted, x), y) for fitted in (base, model))
    assert after.log_loss < 0.7 * before.log_loss
    assert after.calibration_error < 0.02 < before.calibration_error
    for level in 0.01, 0.2:
        flagged = [
            np.mean(bj.decide(fitted, x, bj.min_risk(outlier_level=level)) == bj.OUTLIER)
            for fitted in problem[:2]
        ]
        assert level / 1.5 < flagged[1] < 1.5 * level < flagged[0]
    assert not (bj.decide(model, x, bj.min_risk(outlier_level=0.0)) == bj.OUTLIER).any()


def test_priors_multiply_in_afterwards_and_densities_are_the_bases(problem, rng):
    base, model, x, _ = problem
    x, priors = with_gaps(rng, x[:64]), np.array([0.7, 0.3, 0])
    options = {"missing": True, "noise": bj.gaussian_noise(rng.random(x.shape))}
    assert_array_equal(model.priors, base.priors)
    expected = bj.posterior(model, x, **options) * (priors / np.asarray(model.calibration_priors))[None]
    for found in (
        bj.posterior(bj.with_priors(model, priors), x, **options),
        bj.posterior(model, x, priors=np.tile(priors, (64, 1)), **options),
    ):
        assert_allclose(found, expected / expected.sum(axis=1, keepdims=True), atol=1e-5)
    for function in bj.log_likelihood, bj.log_evidence:
        assert_allclose(function(model, x, **options), function(base, x, **options), 1e-6, 1e-6)
    assert_allclose(bj.error_bounds(model).upper, bj.error_bounds(base).upper, rtol=1e-6)
    hidden = np.where([True, False, True, False], x, np.nan)
    marginal = bj.posterior(bj.marginalize(model, [0, 2]), hidden[:, ::2], missing=True)
    assert_allclose(marginal, bj.posterior(model, hidden, missing=True), atol=1e-5)


def test_the_model_keeps_its_priors_whatever_the_rows_shares(rng):
    truth = random_truth(rng)
    x, y = truth.rows(rng, ROWS)
    base = bj.with_priors(truth.model(), [0.99, 0.01, 0])
    model = bj.calibrate(base, x, y)
    assert_array_equal(model.priors, base.priors)
    assert np.mean(bj.decide(model, x) == bj.decide(base, x)) > 0.97
    assert abs(bj.posterior(model, x, priors=truth.priors) - np.float32(truth.posterior(x))).mean() < 0.01


def test_a_class_that_the_rows_lack_is_found_as_before(rng):
    truth = random_truth(rng)
    x, _ = truth.rows(rng, ROWS)
    y = drawn(rng, np.log(truth.posterior(x)))
    model, scores = bj.calibrate(truth.model(), x, y, weights=y != 2), bj.log_posterior(truth.model(), x)
    calibration = bj.fit_calibration(scores, y, weights=y != 2)
    assert_allclose(model.priors, truth.priors, rtol=1e-6)
    assert calibration.biases[2] == 0
    for found in bj.posterior(model, x), np.exp(calibration(scores)):
        recalls = [np.mean(np.argmax(shares, axis=1)[y == 2] == 2) for shares in (found, scores)]
        assert recalls[0] > recalls[1] - 0.02 > 0.5


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1e3, 1e6, 1e20])
def test_true_logits_are_recovered_at_any_scale(scale, rng):
    logits = np.float32(rng.normal(size=(ROWS, 3)) * 4)
    y, scaled = drawn(rng, logits), logits * np.float32(scale)
    found = bj.fit_calibration(scaled, y)
    assert found.converged
    assert abs(np.exp(found(scaled)) - special.softmax(logits, axis=1)).mean() < 0.01


SCORE_CALLS = {
    "apply_rule": lambda scores, y: bj.apply_rule(bj.min_risk(), scores),
    "conditional_risk": lambda scores, y: bj.conditional_risk(1 - np.eye(3), scores),
    "evaluate_posterior": bj.evaluate_posterior,
    "fit_calibration": bj.fit_calibration,
    "a calibration": lambda scores, y: bj.fit_calibration(np.zeros((ROWS, 3), np.float32), y)(scores),
    "estimate_priors": lambda scores, y: bj.estimate_priors(scores, [0.2, 0.3, 0.5]),
    "tune_reject": lambda scores, y: bj.tune_reject(scores, max_rate=0.1),
    "reject_curve": bj.reject_curve,
}


@pytest.mark.parametrize("call", SCORE_CALLS)
def test_probabilities_are_not_taken_for_logits(call, rng):
    shares, y = np.float32(rng.dirichlet(np.ones(3), ROWS)), np.arange(ROWS) % 3
    for given in shares, jnp.asarray(shares), pd.DataFrame(shares.round(2)):
        with pytest.raises(ValueError, match=r"holds probabilities.*logarithms"):
            SCORE_CALLS[call](given, y)


def test_many_rounded_probabilities_are_refused(rng):
    with pytest.raises(ValueError, match="holds probabilities"):
        bj.evaluate_posterior(rng.dirichlet(np.ones(30), ROWS).round(2), np.zeros(ROWS, int))


def test_logits_that_begin_like_probabilities_are_taken(rng):
    logits = np.float32(rng.dirichlet(np.ones(3), ROWS))
    logits[-1] *= 2
    assert_array_equal(bj.apply_rule(bj.min_risk(), logits), logits.argmax(axis=1))


def test_it_is_saved_streamed_and_scored_natively(problem, tmp_path):
    _, model, x, _ = problem
    bj.save(tmp_path / "model.npz", model)
    loaded, rule = bj.load(tmp_path / "model.npz"), bj.min_risk(reject_cost=0.1, outlier_level=0.05)
    jax.tree.map(assert_array_equal, loaded, model)
    with bj.kernels("native"):
        (found,) = bj.stream(loaded, x[:64], rule, posterior=True)
    assert_array_equal(found.action, bj.decide(model, x[:64], rule))
    assert_allclose(found.log_posterior, bj.log_posterior(model, x[:64]), 1e-5, 1e-5)


def test_repeated_words_are_calibrated_on_sparse_rows(rng):
    """Each word is counted four times, so the multinomial's log-odds are four times too large."""
    truth = bj.multinomial(rng.dirichlet(np.full(4, 9.0), 3), total=9)
    x, y = bj.sample(truth, jax.random.key(0), ROWS)
    rows = sparse.csr_array(4 * np.asarray(x))
    model = bj.calibrate(truth, rows, y)
    assert abs(bj.posterior(model, rows) - bj.posterior(truth, x)).mean() < 0.02
    with pytest.raises(ValueError, match="outlier"):
        bj.decide(model, rows, bj.min_risk(outlier_level=0.1))


def test_levels_too_small_for_a_float_have_quantiles():
    logs, dof = np.float32([-1, -69, -71, -600]), np.float32([[1], [16], [768]])
    gaussian = jax.jit(jax.vmap(chi_square_upper_quantile, (0, None), 1))(logs, jnp.array(dof[:, 0]))
    assert_allclose(gaussian, stats.chi2.isf(np.exp(np.float64(logs)), dof), rtol=1e-3)
    student = jax.jit(jax.vmap(student_upper_quantile, (0, None, None), 1))(
        logs[:3], jnp.array(dof[:, 0]), jnp.float32(30)
    )
    assert_allclose(stats.f.logsf(np.float64(student) / dof, dof, 30), np.tile(logs[:3], (3, 1)), rtol=2e-3)


def test_calls_that_would_describe_the_base_refuse(problem):
    model = problem[1]
    for call in (
        lambda: bj.expected_performance(model, key=jax.random.key(0)),
        lambda: bj.decision_boundary(model, pair=(0, 1)),
        lambda: bj.select_classes(model, ["a"]),
        lambda: bj.independent([(range(4), model)]),
    ):
        with pytest.raises(ValueError, match=r"calibrated model.*base"):
            call()


def test_the_reliability_plot_draws_the_bins():
    from matplotlib.figure import Figure

    quality = bj.evaluate_posterior(np.log([[0.9, 0.1], [0.9, 0.1], [0.4, 0.6]]), [0, 1, 1])
    ax = bj.plot.reliability(quality, ax=Figure().subplots())
    assert_allclose(ax.lines[1].get_xydata(), [[0.6, 1], [0.9, 0.5]])


def test_calibrate_names_a_row_with_a_gap_that_was_not_announced():
    model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    with pytest.raises(ValueError, match=r"Row 2 of x is invalid.*pass missing=True"):
        bj.calibrate(model, [[np.nan], [0.0], [np.nan], [2.0]], [0, 0, 1, 1], weights=[0, 1, 1, 1])


def test_equal_rows_are_not_flagged_beyond_the_outlier_level(rng):
    base = bj.gaussian([[0.0], [0.0]], 1.0, covariance_type="tied_spherical")
    x = np.repeat([0.2, 1.0, 2.0, 3.0], [120, 60, 16, 4])[:, None]
    model = bj.calibrate(base, x, rng.integers(2, size=len(x)))
    levels = 0.03, 0.05, 0.09, 0.11, 0.2, 0.3, 0.39, 0.45, 0.9
    flagged = [
        (bj.decide(model, x, bj.min_risk(outlier_level=level)) == bj.OUTLIER).sum() for level in levels
    ]
    assert list(map(int, flagged)) == [4] * 3 + [20] * 4 + [80] * 2


def test_a_long_table_is_sampled_and_narrowed_with_next_to_no_loss(auto, monkeypatch):
    model = case("dense").model
    x, y = map(np.asarray, bj.sample(case("Student-t").model, jax.random.key(0), 20_000))
    found = bj.calibrate(model, x, y)
    monkeypatch.setattr(outlier_levels, "WINDOW_ROWS", len(x))
    whole = bj.calibrate(model, x, y)
    np.testing.assert_array_equal(found.corrections().log_levels, whole.corrections().log_levels)
    monkeypatch.setattr(curve_search, "SAMPLE_SCORES", 3 * 4000)
    losses = [
        bj.evaluate_posterior(bj.log_posterior(one, x), y).log_loss
        for one in (model, bj.calibrate(model, x, y), whole)
    ]
    # Five free parameters from 4,000 rows cost about 5 / 8,000.
    assert losses[2] < losses[1] < losses[2] + 0.002 < losses[0]
