"""The analyst's job at the command line: choosing, calibrating, testing, and deciding with reasons."""

import functools
import json
import shlex

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special
from sklearn import metrics, naive_bayes

import bayes_jax as bj
from bayes_jax._cli import first_pass, held_out, reasons
from bayes_jax._families.binned.fitter import BinnedFitter
from bayes_jax._families.discrete.bernoulli import BernoulliFitter
from bayes_jax._families.gaussian.fitter import GaussianFitter
from bayes_jax._sources.sampling import RowSample
from tests.cli.samples import GAPPY, X, Y, table, write
from tests.oracles import Truth

pytestmark = pytest.mark.usefixtures("no_bounds")
KEY = jax.random.key(0)
FIT = "fit train.csv --label kind -o model.npz"
REPORT = "report model.npz train.csv --label kind"
LOSS = np.array([[0.0, 1.0, 9.0], [1.0, 0.5, 0.0]])


@pytest.fixture
def flowers(cli):
    frame = pd.DataFrame(X).add_prefix("x")
    frame.assign(kind=Y).to_csv("train.csv", index=False)
    write("action,0,1,2\nkeep,0,1,9\ncull,1,0.5,0\n", "loss.csv")
    return frame


def outcome(cli, command):
    return json.loads(cli(f"{command} --json")[0])["test"]


def posterior_of(model):
    parts = (np.asarray(parameter, float) for parameter in (model.means, model.covariances, model.priors))
    return Truth(*parts, model.covariance_type).posterior(X)


@pytest.mark.quick
def test_costs_are_saved_with_the_model(cli, flowers):
    cli(f"{FIT} --covariance-type diag --loss loss.csv --reject-cost 0.4")
    risks = posterior_of(bj.load("model.npz")) @ LOSS.T
    found = table(cli("score model.npz train.csv")[0]).decision
    expected = np.array(["keep", "cull"])[risks.argmin(axis=1)]
    assert_array_equal(found, np.where(risks.min(axis=1) > 0.4, "reject", expected))
    assert set(found) == {"keep", "cull", "reject"}
    assert "also an input" in cli(f"{FIT} --loss loss.csv -o loss.csv", status=1)[1]


def test_auto_chooses_as_the_library_does_and_prints_options_that_repeat_it(cli, flowers, small_batches):
    printed = cli(f"{FIT} --auto --loss loss.csv")[0]
    expected = bj.fit_best(flowers, Y, KEY, rule=bj.load_rule("model.npz"))
    assert all(f"{trial.log_loss:#.4g}" in printed for trial in expected.table)
    model = bj.load("model.npz")
    assert_allclose(bj.posterior(model, flowers), bj.posterior(expected.model, flowers), atol=1e-4)
    cli(f"{FIT} -o again.npz", *shlex.split(printed.split("Chose ")[1].split(", by")[0].split(";")[0]))
    jax.tree.map(assert_array_equal, model.base, bj.load("again.npz"))
    found = outcome(cli, f"{REPORT} --cross-validate")
    assert (
        abs(found["expected_cost"] - expected.validation.expected_cost)
        < expected.validation.stderr.expected_cost
    )
    assert found["baseline"] == {"action": "cull", "expected_cost": pytest.approx(0.5)}


def test_auto_chooses_the_smoothing_of_a_table_without_measurements(cli, rng):
    frame = pd.DataFrame(
        np.array(list("abcdefgh"))[rng.binomial(7, 0.3 + 0.2 * Y, (2, 150)).T], columns=["u", "v"]
    )
    frame.assign(kind=Y).to_csv("train.csv", index=False)
    printed, expected = cli(f"{FIT} --auto")[0], bj.fit_best(frame, Y, KEY)
    assert "--smoothing 0.1 " in printed
    assert all(f"{trial.log_loss:#.4g}" in printed for trial in expected.table)
    jax.tree.map(assert_array_equal, bj.load("model.npz"), expected.model)


def test_auto_tries_every_candidate_of_the_library_on_flags(cli, rng, monkeypatch):
    flags = (rng.random(X.shape) < 0.2 + 0.3 * Y[:, None]).astype(int)
    pd.DataFrame(flags).add_prefix("x").assign(kind=Y).to_csv("train.csv", index=False)
    # The other candidates have their test, and take long.
    every = held_out.default_candidates
    monkeypatch.setattr(
        held_out,
        "default_candidates",
        lambda *given: [one for one in every(*given) if type(one) is BernoulliFitter],
    )
    printed = cli(f"{FIT} --auto")[0]
    assert sum(line.startswith("--bernoulli all") for line in printed.split("member")[0].splitlines()) == 2
    smoothing = 0.1 if "Chose --bernoulli all --smoothing 0.1," in printed else 1
    expected = naive_bayes.BernoulliNB(alpha=smoothing).fit(flags, Y).predict_proba(flags)
    assert_allclose(bj.posterior(bj.load("model.npz").base, flags), expected, atol=1e-5)


def test_a_tree_takes_the_categories_too_and_is_scored_with_error_bars(cli):
    frame = GAPPY.drop(columns="id").rename(columns={"species": "kind"})
    frame.assign(error=0.3).to_csv("train.csv", index=False)
    assert "binned, in a tree" in cli(f"{FIT} --tree all --bins 4 --drop error")[0]
    x = frame.drop(columns="kind")
    model = bj.fit_tree(x, frame.kind, num_bins=4, missing=True)
    assert bj.load("model.npz").parents.tolist() == model.parents.tolist()
    found = table(cli("score model.npz train.csv --posteriors --error-bars width=error")[0])
    bars = {name: 0.3 * (name == "width") for name in x.select_dtypes("number")}
    expected = bj.posterior(model, x, missing=True, noise=bj.gaussian_noise(bars))
    assert_allclose(found.filter(like="posterior_"), expected, atol=1e-4)


def test_a_calibrated_level_holds_on_a_few_discrete_rows(cli):
    y = np.arange(60) % 2
    codes = np.random.default_rng(14).binomial(2, 0.3 + 0.4 * y, (2, 60)).T
    pd.DataFrame(np.array(list("abc"))[codes]).add_prefix("x").assign(kind=y).to_csv("train.csv", index=False)
    cli(f"{FIT} --calibrate --folds 2")
    rates = [outcome(cli, f"{REPORT} --outlier-level {level}")["outlier_rate"] for level in (0.15, 0.25)]
    assert 0 < rates[0] <= 0.15 < rates[1] <= 0.25


def test_report_measures_the_posteriors_as_scikit_learn_does(cli, flowers, small_batches):
    cli(f"{FIT} --covariance-type tied_spherical")
    found = outcome(cli, REPORT)["posteriors"]
    logs = np.log(posterior_of(bj.load("model.npz")))
    assert_allclose(found["log_loss"], metrics.log_loss(Y, np.exp(logs)), 1e-4)
    odds = [logs[:, c] - special.logsumexp(np.delete(logs, c, 1), axis=1) for c in range(3)]
    assert_allclose(found["auc"], np.mean([metrics.roc_auc_score(c == Y, odds[c]) for c in range(3)]), 1e-4)
    assert 0.9 < found["auc"] < 1
    assert_allclose(found["calibration_error"], bj.evaluate_posterior(logs, Y).calibration_error, 1e-3)
    assert ["auc", f"{found['auc']:.4g}"] in [line.split() for line in cli(REPORT)[0].splitlines()]


def test_cross_validation_repeats_the_fit_of_a_mixed_table_with_gaps(cli, small_batches):
    frame = GAPPY.drop(columns="id").rename(columns={"species": "kind"})
    frame.to_csv("train.csv", index=False)
    cli(f"{FIT} --covariance-type diag --shrinkage 0.3 --binned width --bins 4 --smoothing 2")
    found = outcome(cli, f"{REPORT} --cross-validate --folds 3 --reject-cost 0.2")
    options = {
        "covariance_type": "diag",
        "shrinkage": 0.3,
        "binned": ["width"],
        "num_bins": 4,
        "smoothing": 2,
    }
    fit = functools.partial(bj.fit_independent, missing=True, **options)
    rule = bj.min_risk(reject_cost=0.2)
    expected = bj.cross_validate(
        fit, frame.drop(columns="kind"), frame.kind, KEY, rule=rule, num_folds=3, missing=True
    )
    assert_allclose(found["expected_cost"], expected.expected_cost, 1e-5)
    assert_allclose(found["posteriors"]["log_loss"], expected.log_loss, 1e-4)
    assert_allclose(found["cross_validation"]["log_loss_stderr"], expected.stderr.log_loss, 1e-4)


def test_cross_validation_keeps_each_rows_error_bars(cli, flowers, rng):
    bars = np.zeros_like(X)
    bars[:, 2] = rng.uniform(0, 0.2, len(X))
    flowers.assign(kind=Y, error=bars[:, 2]).to_csv("train.csv", index=False)
    cli(f"{FIT} --covariance-type tied --error-bars x2=error")
    found = outcome(cli, f"{REPORT} --cross-validate --folds 2 --error-bars x2=error")
    noise = bj.gaussian_noise(bars)
    fit = functools.partial(bj.fit_gaussian, covariance_type="tied", noise=noise)
    expected = bj.cross_validate(fit, flowers, Y, KEY, num_folds=2, noise=noise)
    assert_allclose(found["posteriors"]["log_loss"], expected.log_loss, 1e-3)


def test_calibration_mends_a_model_that_is_too_sure(cli, rng, monkeypatch):
    def rows(count):
        y = (rng.random(count) < 0.3).astype(int)
        # Four copies of one measurement, which a diagonal model counts four times.
        x = (rng.normal(size=count) + y)[:, None] + 0.05 * rng.normal(size=(count, 4))
        return pd.DataFrame(x).add_prefix("x").assign(kind=y)

    rows(6000).to_csv("train.csv", index=False)
    rows(6000).to_csv("test.csv", index=False)
    monkeypatch.setattr(held_out, "MAX_ROWS", 3000)
    command = "report model.npz test.csv --label kind --outlier-level 0.05"
    cli(f"{FIT} --covariance-type diag")
    before = outcome(cli, command)
    printed = cli(f"{FIT} --covariance-type diag --calibrate --folds 2")[0]
    assert "Calibrated on 2 folds of a sample of 3,000 rows" in printed
    after = outcome(cli, command)
    assert after["posteriors"]["calibration_error"] < 0.03 < 0.1 < before["posteriors"]["calibration_error"]
    assert abs(after["outlier_rate"] - 0.05) < 0.015 < abs(before["outlier_rate"] - 0.05)
    assert outcome(cli, f"{REPORT} --cross-validate --folds 2")["posteriors"]["calibration_error"] < 0.04
    cli(f"{FIT} --covariance-type diag --calibrate --folds 2 --priors 0=0.1,1=0.9")
    assert_allclose(bj.load("model.npz").priors, [0.1, 0.9], 1e-6)


@pytest.fixture
def shifted(two_features, rng):
    """Rows for that model, a tenth of which are of class 1."""
    u = (rng.normal(size=400) + 4 * (rng.random(400) < 0.1)).round(5)
    pd.DataFrame({"u": u, "v": 0}).to_csv("rows.csv", index=False)
    return np.stack([np.exp(-0.5 * u**2), np.exp(-0.5 * (u - 4) ** 2)], axis=1)


def test_priors_are_estimated_from_the_scored_rows(cli, shifted, small_batches):
    out, err = cli("score model.npz rows.csv --estimate-priors --posteriors")
    share = bj.estimate_priors(np.log(shifted * [0.3, 0.7]), [0.3, 0.7]).priors[1]
    plain = optimize.minimize_scalar(lambda p: -np.log(shifted @ [1 - p, p]).sum(), bounds=(0, 1)).x
    assert plain < share < plain + 3 / 400
    assert_allclose(table(out).posterior_1, share * shifted[:, 1] / (shifted @ [1 - share, share]), atol=1e-4)
    assert f"{share:.4g}" in err
    assert "--calibrate" in err


@pytest.mark.parametrize(("rate", "count"), [("0", 0), ("0.07", 28), ("5%", 20), ("1", 400)])
def test_the_riskiest_rows_go_to_review(cli, shifted, small_batches, rate, count):
    write("action,0,1\n0,0,8\n1,1,0\nreject,0.01,0.01\n", "loss.csv")
    found = table(cli(f"score model.npz rows.csv --loss loss.csv --review-rate {rate}")[0])
    joint = shifted * [0.3, 0.7]
    risks = np.minimum(8 * joint[:, 1], joint[:, 0]) / joint.sum(axis=1)
    assert set(np.flatnonzero(found.decision == "reject")) == set(np.argsort(-risks)[:count])
    assert_allclose(found.risk, risks, rtol=1e-3)


def test_an_action_called_reject_is_not_dropped_in_silence(cli, shifted):
    command = "score model.npz rows.csv --loss loss.csv --review-rate 0.1"
    write("action,0,1\naccept,0,5\nreject,1,0\n", "loss.csv")
    assert "give it another name" in cli(command, status=1)[1]
    write("action,0,1\n0,0,5\n1,2,2\nreject,1,0\n", "loss.csv")
    assert "warning: The loss's row 'reject'" in cli(command)[1]


def test_the_threshold_is_exact_with_ties_gains_and_invalid_rows(rng, monkeypatch):
    risks = np.r_[rng.normal(size=40), np.zeros(20), np.full(20, 0.25), -np.ones(10), np.full(10, np.nan)]
    ranked = np.sort(np.nan_to_num(risks, nan=-np.inf))[::-1]
    for budget in range(0, 100, 7):
        assert (
            first_pass.review_threshold(np.split(rng.permutation(risks), 4), budget / 100) == ranked[budget]
        )


def test_reasons_speak_for_the_action_under_the_loss(cli, two_features, monkeypatch):
    monkeypatch.setattr(reasons, "CHUNK_CELLS", 8)
    write("u,v\n0,1\n1.5,1\n5,1\n,1\ninf,1\n")
    write("action,0,1\napprove,0,50\nrefuse,1,0\n", "loss.csv")
    found = table(cli("score model.npz rows.csv --loss loss.csv --reasons 2")[0])
    assert found.decision.tolist() == ["approve", "refuse", "refuse", "refuse", "invalid"]
    assert_array_equal(found.reasons_for, [0, 1, 1, 1, np.nan])
    # The log-likelihood ratio is 4u - 8. The second row is refused for the stakes, against its evidence.
    assert_allclose(found.reason_1_weight, [8, np.nan, 12, np.nan, np.nan], 1e-5)
    assert found.reason_1.fillna("").tolist() == ["u", "", "u", "", ""]
    assert_array_equal(found.reason_1_value, [0, np.nan, 5, np.nan, np.nan])
    assert found.reason_2.isna().all()


def test_reasons_have_their_values_as_given(cli, two_features):
    values = ["54978725.7", "-16777217", "0.123456789012"]
    write("u,v\n" + "".join(f" {value},1\n" for value in values))
    pd.DataFrame({"u": list(map(float, values)), "v": 1}).to_parquet("rows.parquet")
    for name in ("rows.csv", "rows.parquet"):
        cli(f"score model.npz {name} --reasons 1 -o out.parquet")
        assert pd.read_parquet("out.parquet").reason_1_value.tolist() == values


def test_reasons_are_the_features_whose_hiding_matters_most(cli, fitted):
    found = table(cli("score model.npz train.csv --reasons 2")[0])
    names = list(fitted.feature_names)
    logs = np.asarray(bj.log_posterior(fitted, GAPPY, missing=True))
    rows, (first, second) = np.arange(len(logs)), np.argsort(-logs, axis=1)[:, :2].T
    falls = np.stack(
        [
            logs - np.asarray(bj.log_posterior(fitted, GAPPY.assign(**{name: np.nan}), missing=True))
            for name in names
        ]
    )
    weights = (falls[:, rows, first] - falls[:, rows, second]).T
    assert_array_equal(found.reasons_against, np.array(fitted.labels)[second])
    assert_array_equal(found.reason_1, np.array(names)[weights.argmax(axis=1)])
    values = [str(GAPPY[name][row]) for row, name in enumerate(found.reason_1)]
    assert set(found.reason_1) >= {"sepal length", "soil", "wet"}
    assert values == found.reason_1_value.tolist()
    assert_allclose(found.reason_2_weight.fillna(0), np.sort(weights)[:, -2].clip(0), atol=1e-3)


def test_a_sample_is_even_over_the_table_and_keeps_a_rare_class():
    sample, rows = RowSample(1000, 0, least_per_class=3), np.arange(100_000.0)
    for part in np.split(rows, 200):
        sample.add(part[:, None], (part % 25_000 == 7).astype(int))
        assert sum(len(part[0]) for part in sample.parts) <= 2503
    kept, classes = sample.result()
    assert len(kept) in range(1000, 1004)
    assert classes.sum() >= 3
    assert_array_equal(classes, kept[:, 0] % 25_000 == 7)
    assert abs(np.histogram(kept, 4, (0, 1e5))[0] - 250).max() < 50


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{FIT} --auto --components 1", "--auto chooses --components"),
        (f"{FIT} --folds 3", "--folds is for"),
        (f"{REPORT} --folds 3", "--folds is for"),
        ("report model.npz --cross-validate", "needs a table"),
        (f"{REPORT} --cross-validate", "does not say how it was fitted"),
        ("score model.npz train.csv --review-rate 0.1 --reject-cost 1", "Leave out --reject-cost"),
        ("score model.npz train.csv --estimate-priors --priors equal", "does not go with --priors"),
        ("score model.npz train.csv --reasons 5", "4 at most"),
    ],
)
def test_options_that_do_not_go_together_are_refused(cli, flowers, command, message):
    bj.save("model.npz", bj.fit_gaussian(flowers, Y))
    assert message in cli(command, status=1)[1]


def test_failures_on_folds_are_told_in_the_commands_own_terms(cli, flowers):
    pairs = np.arange(200) // 2
    pd.DataFrame({"u": np.sqrt(np.arange(200) + 0.5) % 1, "kind": pairs}).to_csv("train.csv", index=False)
    error = cli(f"{FIT} --calibrate", status=1)[1]
    assert "With a fold of the rows held out" in error
    assert "--shrinkage auto" in error
    flowers.assign(kind=Y)[::3].to_csv("train.csv", index=False)
    assert "--folds must be at most" in cli(f"{FIT} --calibrate --folds 100", status=1)[1]
    pd.DataFrame({"word": ["once", *"ab" * 7], "kind": np.arange(15) % 2}).to_csv("train.csv", index=False)
    error = cli(f"{FIT} --calibrate --smoothing 0", status=1)[1]
    assert "calibrate. If every class rules it out, fit with a larger --smoothing." in error


def test_classes_of_one_and_two_rows_are_calibrated_and_tested(cli, flowers):
    kinds = np.r_[3, 4, 4, Y[3:]]
    flowers.assign(x3=np.arange(len(Y)) == 1, kind=kinds).astype({"x3": int}).to_csv("train.csv", index=False)
    cli(f"{FIT} --covariance-type tied --calibrate")
    assert_allclose(bj.load("model.npz").priors, np.bincount(kinds) / len(Y), rtol=1e-5)
    out, err = cli(f"{REPORT} --cross-validate --json")
    assert "2 rows were not held out" in err
    assert json.loads(out)["test"]["error_rate"] < 0.2


def test_copies_and_groups_share_a_fold(cli, rng):
    patients = np.arange(120) % 40
    copies = pd.DataFrame(rng.normal(size=(40, 12))[patients]).add_prefix("x").assign(kind=patients % 2)
    copies.to_csv("train.csv", index=False)
    cli(f"{FIT} --shrinkage auto")
    honest = outcome(cli, f"{REPORT} --cross-validate")["error_rate"]
    visits = copies.assign(x0=copies.x0 + rng.normal(0, 1e-3, 120), patient=[f"p{n}" for n in patients])
    visits.to_csv("train.csv", index=False)
    assert outcome(cli, f"{REPORT} --cross-validate")["error_rate"] < 0.2 < 0.3 < honest
    assert outcome(cli, f"{REPORT} --cross-validate --groups patient")["error_rate"] > 0.3
    assert "in 40 groups" in cli(f"{FIT} --shrinkage auto --calibrate --groups patient")[0]
    model = bj.load("model.npz")
    assert "patient" not in model.feature_names
    assert bj.posterior(model, visits).max(axis=1).mean() < 0.8


def test_each_fold_of_a_report_makes_its_own_choice(cli, flowers, monkeypatch):
    rows_seen = []

    def candidates(data, *_):
        rows_seen.append(len(Y) if data.weights is None else np.count_nonzero(data.weights))
        return [GaussianFitter(shrinkage="auto", covariance_type="tied"), BinnedFitter(num_bins=8)]

    monkeypatch.setattr(held_out, "default_candidates", candidates)
    cli(f"{FIT} --auto")
    assert outcome(cli, f"{REPORT} --cross-validate")["error_rate"] < 0.1
    assert_allclose(rows_seen, [len(Y)] + [0.8 * len(Y)] * 5, atol=1)


def test_a_candidate_that_fails_under_auto_names_flags(cli, flowers, monkeypatch):
    flowers.assign(x3=flowers.x0, kind=Y).to_csv("train.csv", index=False)
    monkeypatch.setattr(
        held_out, "default_candidates", lambda *_: [GaussianFitter(shrinkage="auto"), GaussianFitter()]
    )
    (failure,) = (line for line in cli(f"{FIT} --auto")[0].splitlines() if "failed" in line)
    assert "Pass --shrinkage auto" in failure


def test_folds_that_lack_the_fits_error_bars_are_refused(cli, flowers):
    flowers.assign(kind=Y, error=0.1).to_csv("train.csv", index=False)
    cli(f"{FIT} --covariance-type tied --error-bars x2=error")
    assert "fitted with --error-bars" in cli(f"{REPORT} --cross-validate", status=1)[1]
    cli(f"{FIT} --covariance-type tied --drop error")
    error = cli(f"{REPORT} --cross-validate --error-bars x2=error", status=1)[1]
    assert "fitted without --error-bars" in error


def test_estimated_priors_warn_of_a_rule_that_ignores_them(cli):
    model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    bj.save("model.npz", model, rule=bj.neyman_pearson(model, 0.05).rule)
    np.save("rows.npy", X[:, :1] - 5)
    assert "changes no decision" in cli("score model.npz rows.npy --estimate-priors")[1]
