"""Cross-validation, and the choice of a model by its held-out cost."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import metrics, model_selection, naive_bayes

import bayes_jax as bj
from bayes_jax._sources.training_set import TrainingSet
from bayes_jax._validation.candidates import candidate_name, default_candidates
from tests.oracles import random_truth, with_gaps

pytestmark = pytest.mark.usefixtures("auto")
ROWS = 300
KEY = jax.random.key(0)
LOSS = np.array([[0.0, 5.0, 2.0], [1.0, 0.0, 3.0], [1.0, 4.0, 0.0]])
NAIVE = functools.partial(bj.fit_gaussian, covariance_type="diag", ddof=0)


@pytest.fixture
def rows(rng):
    x, y = random_truth(rng, spread=0.8).rows(rng, ROWS)
    return x.astype(np.float32), y


@pytest.fixture
def compilations():
    found = []

    def listen(event, duration, **_):
        found.extend([event] * ("jaxpr_to_mlir" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield found
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.quick
def test_held_out_scores_match_scikit_learn_on_the_same_folds(rows):
    x, y = rows
    found = bj.cross_validate(NAIVE, x, y, KEY, rule=bj.min_risk(LOSS, reject_cost=0.8))
    split = model_selection.PredefinedSplit(found.folds)
    peer = naive_bayes.GaussianNB(var_smoothing=0)
    expected = model_selection.cross_val_predict(peer, x.astype(float), y, cv=split, method="predict_proba")
    assert_allclose(np.exp(found.log_posterior), expected, atol=1e-5)
    risks = expected @ LOSS.T
    costs = np.where(risks.min(axis=1) > 0.8, 0.8, LOSS[risks.argmin(axis=1), y])
    assert 0 < (found.actions == bj.REJECT).mean() < 1
    assert_allclose([found.expected_cost, found.stderr.expected_cost], [costs.mean(), stats.sem(costs)], 1e-5)
    assert_allclose(found.log_loss, metrics.log_loss(y, expected), 1e-5)
    assert_allclose(found.stderr.log_loss, stats.sem(np.log(expected[np.arange(ROWS), y])), 1e-4)
    assert f"{costs.mean():.4g}" in str(found)


def test_each_fold_has_its_share_of_each_class(rows):
    x, y = rows
    weights = np.arange(ROWS) % 3
    first, second = (
        bj.cross_validate(NAIVE, x, y, key, weights=weights).folds for key in jax.random.split(KEY)
    )
    table = pd.crosstab(first[weights > 0], y[weights > 0]).to_numpy()
    assert table.shape == (5, 3)
    assert np.ptp(table, axis=0).max() <= 1
    assert np.ptp(table.sum(axis=1)) <= 1
    assert (first != second).mean() > 0.5


def test_folds_of_unequal_size_score_each_row_once(rows):
    x, y = (row[:298] for row in rows)
    found = bj.cross_validate(NAIVE, x, y, KEY)
    assert np.bincount(found.folds).tolist() == [60, 60, 60, 59, 59]
    peer, split = naive_bayes.GaussianNB(var_smoothing=0), model_selection.PredefinedSplit(found.folds)
    expected = model_selection.cross_val_predict(peer, x.astype(float), y, cv=split, method="predict_proba")
    assert_allclose(np.exp(found.log_posterior), expected, atol=1e-5)


def test_a_row_of_weight_zero_is_not_read(rows):
    x, y = rows
    weights = np.arange(ROWS) % 3
    found = bj.cross_validate(NAIVE, np.where(weights[:, None] > 0, x, np.nan), y, KEY, weights=weights)
    kept = weights > 0
    posterior = np.exp(found.log_posterior[kept].astype(float))
    posterior /= posterior.sum(axis=1, keepdims=True)
    assert_allclose(found.log_loss, metrics.log_loss(y[kept], posterior, sample_weight=weights[kept]), 1e-5)


@pytest.mark.parametrize(
    "fit",
    [
        functools.partial(bj.fit_gaussian, shrinkage="auto", pooling=0.5, mean_rank="auto"),
        functools.partial(bj.fit_gaussian, covariance_type="tied_low_rank", rank=1),
        functools.partial(bj.fit_independent, binned=[0, 1]),
        functools.partial(bj.fit_mixture, num_components=2, key=KEY),
    ],
    ids=["discriminants", "low rank", "bins", "mixture"],
)
def test_held_out_rows_leave_no_trace_in_their_scores(rng, rows, fit):
    x, y = rows
    first = bj.cross_validate(fit, x, y, KEY)
    others = (first.folds == 0) & (np.arange(ROWS) % 2 == 0)
    second = bj.cross_validate(fit, np.where(others[:, None], 3 * x[::-1] + 5, x), y, KEY)
    same = (first.folds == 0) & ~others
    assert_allclose(second.log_posterior[same], first.log_posterior[same], rtol=1e-5, atol=1e-5)
    assert abs(second.log_posterior - first.log_posterior)[first.folds == 1].max() > 0.5


@pytest.mark.parametrize("fit", [NAIVE, functools.partial(bj.fit_mixture, num_components=2, key=KEY)])
def test_only_the_first_fold_compiles(rows, compilations, fit):
    seen = []

    def counted(x, y, weights):
        seen.append(len(compilations))
        return fit(x, y, weights=weights)

    bj.cross_validate(counted, *rows, KEY)
    assert [*seen[1:], len(compilations)] == [seen[1]] * 5
    jax.jit(lambda x: x)(1.0)
    assert len(compilations) > seen[1]


def test_the_held_out_log_loss_can_be_traced_and_differentiated(rows):
    x, y = rows

    def log_loss(pooling, key):
        fit = functools.partial(bj.fit_gaussian, pooling=pooling)
        return bj.cross_validate(fit, x, y, key, num_folds=2).log_loss

    value, slope = jax.jit(jax.value_and_grad(log_loss))(jnp.float32(0.5), KEY)
    assert_allclose(value, log_loss(0.5, KEY), 1e-5)
    assert_allclose(slope, (log_loss(0.51, KEY) - log_loss(0.49, KEY)) / 0.02, 2e-3)


def test_sparse_rows_are_folded_under_jit(rows):
    x, y = sparse.csr_array(abs(rows[0]).round()), rows[1]

    def log_loss(smoothing, key=KEY):
        fit = functools.partial(bj.fit_multinomial, smoothing=smoothing)
        return bj.cross_validate(fit, x, y, key, num_folds=2).log_loss

    assert_allclose(jax.jit(log_loss)(2.0), log_loss(2.0), 1e-5)
    with pytest.raises(ValueError, match="known key"):
        jax.jit(log_loss)(2.0, KEY)


def test_labels_follow_the_models_order(rows):
    x, y = rows
    names = np.array(["a", "b", "c"])[y]
    found = bj.cross_validate(functools.partial(NAIVE, labels=["c", "a", "b"]), x, names, KEY)
    plain = bj.cross_validate(NAIVE, x, y, KEY)
    assert found.labels == ("c", "a", "b")
    assert_allclose(found.log_posterior, plain.log_posterior[:, [2, 0, 1]], atol=1e-5)
    assert_allclose([found.expected_cost, found.log_loss], [plain.expected_cost, plain.log_loss], 1e-5)


def test_each_row_keeps_its_own_gaps_noise_and_costs(rng, rows):
    x, y = with_gaps(rng, rows[0]), rows[1]
    noise, amounts = bj.gaussian_noise(rng.uniform(size=x.shape)), rng.uniform(1, 9, ROWS)
    rule, fit = bj.min_risk(amounts[:, None, None] * LOSS), functools.partial(NAIVE, missing=True)
    found = bj.cross_validate(fit, x, y, KEY, rule=rule, missing=True, noise=noise)
    model = fit(x, y, weights=found.folds != 3)
    assert_array_equal(
        found.actions[found.folds == 3],
        np.asarray(bj.decide(model, x, rule, missing=True, noise=noise))[found.folds == 3],
    )
    assert_allclose(found.expected_cost, (amounts * LOSS[found.actions, y]).mean(), 1e-5)


def test_a_category_that_the_other_folds_lack_is_a_gap(rows):
    x, y = rows
    table = pd.DataFrame(x).add_prefix("x").assign(color=["rare", *np.array(["red", "blue"])[y[1:] % 2]])
    found = bj.cross_validate(bj.fit_independent, table, y, KEY)
    model = bj.fit_gaussian(x, y, weights=found.folds != found.folds[0])
    assert_allclose(found.log_posterior[0], np.asarray(bj.log_posterior(model, x))[0], atol=1e-5)


def test_bad_input_is_refused(rows):
    x, y = rows
    with pytest.raises(ValueError, match="class 7 is singular"):
        bj.cross_validate(NAIVE, x, np.r_[7, y[1:]], KEY)
    with pytest.raises(ValueError, match="num_folds must be at most"):
        bj.cross_validate(NAIVE, x, y, KEY, num_folds=10**9)
    with pytest.raises(ValueError, match="num_folds"):
        bj.cross_validate(NAIVE, x, y, KEY, num_folds=1)
    with pytest.raises(ValueError, match=r"Row 0 was invalid.*missing=True"):
        bj.cross_validate(functools.partial(NAIVE, missing=True), np.r_[x[:1] * np.nan, x[1:]], y, KEY)
    with pytest.raises(ValueError, match="dict"):
        bj.fit_best(x, y, KEY, candidates={})
    with pytest.raises(ValueError, match="for the default candidates"):
        bj.fit_best(x, y, KEY, candidates={"naive": NAIVE}, priors=[0.2, 0.3, 0.5])
    with pytest.raises(ValueError, match=r"No candidate.*pooling"):
        bj.fit_best(x, y, KEY, candidates={"bad": functools.partial(NAIVE, pooling=2)})


def test_the_rule_decides_which_candidate_is_best(rows):
    x, y = rows
    fits = {
        "honest": NAIVE,
        "wary of 0": functools.partial(NAIVE, priors=[0.9, 0.05, 0.05]),
        "broken": functools.partial(NAIVE, pooling=2),
    }
    found = bj.fit_best(x, y, KEY, candidates=fits)
    assert [trial.name for trial in found.table] == list(fits)
    assert found.name == "honest"
    assert_array_equal(found.single.means, NAIVE(x, y).means)
    assert found.table[1].expected_cost == bj.cross_validate(fits["wary of 0"], x, y, KEY).expected_cost
    assert found.validation.log_loss < found.table[0].log_loss
    assert "broken failed: pooling" in str(found)
    assert f"{found.table[1].stderr.expected_cost:#.2g}" in str(found).splitlines()[2]
    # A model that is too sure never asks for a review, however cheap.
    fits = {
        "sure": lambda x, y, weights: bj.gaussian(
            NAIVE(x, y, weights=weights).means, 1e-3, covariance_type="tied_spherical"
        ),
        "honest": NAIVE,
    }
    costly = bj.fit_best(x, y, KEY, candidates=fits, rule=bj.min_risk(reject_cost=0.01))
    assert (costly.name, costly.table[0].expected_cost < 0.02) == ("honest", True)


def test_the_defaults_find_classes_of_several_clusters_in_a_mixed_table(rng):
    y = np.arange(ROWS) % 2
    # Each class has two clusters, and all four lie on one line.
    signs = rng.choice([-1, 1], (ROWS, 1))
    centers = signs * np.where(y[:, None], 6.0, 2.0) * np.ones(4)
    x = centers + 0.5 * rng.normal(size=(ROWS, 4))
    table = pd.DataFrame(x, columns=list("abcd")).assign(
        color=["rare", *rng.choice(["red", "blue"], ROWS - 1)]
    )
    found = bj.fit_best(table, np.array(["in", "out"])[y], KEY, priors={"in": 0.4, "out": 0.6})
    assert "num_components" in found.name or found.name.startswith(("binned", "tree"))
    assert {trial.name: trial for trial in found.table}["full, num_components=2"].expected_cost == 0
    assert [trial.failure for trial in found.table if trial.failure] == []
    assert_allclose(found.model.priors, [0.4, 0.6], 1e-6)
    losses = -found.validation.log_posterior[np.arange(ROWS), y].astype(float)
    assert_allclose(found.validation.log_loss, 0.4 * losses[y == 0].mean() + 0.6 * losses[y == 1].mean())
    assert (bj.decide(found.model, table[["color", *"dcba"]]) == y).mean() > 0.99


def test_the_defaults_for_sparse_counts_are_models_of_counts(rng):
    y = np.arange(ROWS) % 3
    words = rng.dirichlet(np.ones(4), 3)
    x = sparse.csr_array(rng.multinomial(rng.integers(1, 40, ROWS), words[y]))
    found = bj.fit_best(x, y, KEY)
    assert {trial.name.split(",")[0] for trial in found.table} == {"multinomial", "poisson"}
    split = model_selection.PredefinedSplit(found.validation.folds)
    right = model_selection.cross_val_score(naive_bayes.MultinomialNB(), x, y, cv=split).mean()
    assert_allclose({trial.name: trial for trial in found.table}["multinomial"].expected_cost, 1 - right)


@pytest.mark.parametrize(
    ("shape", "wanted", "unwanted"),
    [
        (
            (20_000, 16, 26),
            {"full, num_components=16", "full, pooling=0.5", "binned, num_bins=8", "tree, num_bins=16"},
            {"low_rank, rank=4"},
        ),
        (
            (30_000, 768, 1000),
            {"tied, mean_rank=auto", "tied_low_rank, rank=16"},
            {"full", "low_rank, rank=4"},
        ),
        ((40, 50_000, 2), {"diag", "tied_low_rank, rank=4", "low_rank, rank=4"}, {"tied", "full"}),
        (
            (20, 3, 2),
            {"tied, shrinkage=0.5"},
            {"binned, num_bins=8", "full, num_components=2", "tied, mean_rank=auto"},
        ),
    ],
)
def test_the_defaults_suit_the_size_of_the_table(shape, wanted, unwanted):
    count, features, classes = shape
    x = np.broadcast_to(np.float32(-0.5), (count, features))
    data = TrainingSet(x, np.arange(count) % classes, None, tuple(range(classes)), None, (count,))
    names = {candidate_name(fitter) for fitter in default_candidates(data, tuple(range(features)), 0, KEY)}
    assert wanted <= names
    assert not unwanted & names


def test_a_gap_that_was_not_announced_is_named_before_any_fit(rows):
    x, y = rows
    x[7, 1] = np.nan
    with pytest.raises(ValueError, match=r"^x is nan in row 7, column 1\. For gaps, pass missing=True"):
        bj.fit_best(x, y, KEY)
