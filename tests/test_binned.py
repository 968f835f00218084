"""Binned columns."""

import json

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import naive_bayes

import bayes_jax as bj
from bayes_jax._families.binned.fitter import BinnedFitter
from tests.fitters import batch, in_turn
from tests.oracles import with_gaps

pytestmark = pytest.mark.usefixtures("auto")

KEY = jax.random.key(0)


def rows(rng):
    """A skewed column, one with a spike at 0.1, one of a few values, and a constant."""
    y = rng.integers(3, size=300)
    spiky = np.where(rng.uniform(size=300) < 0.5 + 0.1 * y, 0.1, rng.normal(y))
    return np.column_stack([rng.lognormal(y, 2), spiky, rng.binomial(3, 0.2 + 0.2 * y), np.full(300, 7)]), y


def fit(x, y, num_bins=8, **options):
    return bj.fit_independent(x, y, binned=True, num_bins=num_bins, **options)


def digitized(model, x):
    edges = model.blocks[-1].model.edges
    return np.column_stack([np.digitize(column, edge) for column, edge in zip(x.T, edges, strict=True)])


@pytest.mark.quick
def test_scores_match_scikit_learn_on_the_bins_also_beyond_the_ends(dtype, rng):
    x, y = rows(rng)
    model = fit(x, y, smoothing=0.5)
    peer = naive_bayes.CategoricalNB(alpha=0.5).fit(digitized(model, x), y)
    new = rows(rng)[0]
    new[:3] = [[-1e30], [1e30], [-1]]
    assert_allclose(
        bj.log_discriminant(model, new), peer.predict_joint_log_proba(digitized(model, new)), 1e-5
    )
    new[:3, 0] = np.inf, -np.inf, np.nan
    assert (bj.decide(model, new)[:3] == bj.INVALID).all()


def test_bins_have_equal_weight_and_a_spike_has_its_own(rng):
    x, y = rows(rng)
    codes = digitized(fit(x, y), x)
    assert set(np.bincount(codes[:, 0])) == {37, 38}
    assert_array_equal(codes[:, 1] == codes[x[:, 1] == 0.1, 1][0], x[:, 1] == 0.1)
    assert codes.max(axis=0).tolist() == [7, 7, 3, 0]
    for count in range(2, 30):
        x = np.round(rng.standard_t(2, (300, 4)) * rng.uniform(1, 9, 4))
        assert max(map(len, fit(x, y, count).blocks[0].model.edges)) < count


@pytest.mark.parametrize("num_bins", [8, "auto"])
def test_weights_count_as_repeated_rows_and_zero_leaves_no_trace(num_bins, rng):
    (x, y), weights = rows(rng), rng.integers(4, size=300)
    x = with_gaps(rng, x)
    x[weights == 0] = np.inf
    repeated = fit(x.repeat(weights, axis=0), y.repeat(weights), num_bins, missing=True)
    for given in (x, sparse.csr_array(x)):
        chex.assert_trees_all_close(
            fit(given, y, num_bins, weights=weights, missing=True), repeated, atol=1e-6
        )


def test_gaps_are_left_out(rng):
    x, y = rows(rng)
    x[::3, 0], x[:, 3] = np.nan, np.nan
    model, is_seen = fit(x, y, missing=True), ~np.isnan(x[:, 0])
    alone = fit(x[is_seen, :1], y[is_seen])
    assert_allclose(model.blocks[0].model.probabilities[0], alone.blocks[0].model.probabilities[0], rtol=1e-6)
    x[:, 0] = np.nan
    expected = bj.log_likelihood(bj.marginalize(model, [2, 1]), x[:, [2, 1]])
    assert_allclose(bj.log_likelihood(model, x, missing=True), expected, atol=1e-6)


def test_neighboring_floats_stay_in_their_bins():
    y = np.arange(300) % 3
    x = np.array([1, -1, 1e-30, 2**24], np.float32).view(np.int32) + y[:, None].astype(np.int32)
    model = fit(x.view(np.float32), y, smoothing=0)
    assert_array_equal(bj.posterior(model, x.view(np.float32)), np.eye(3)[y])


def test_a_large_offset_does_not_merge_the_bins(rng):
    y = np.arange(300) % 3
    x = 1.7e9 + 10 * y[:, None] + rng.uniform(size=(300, 4))
    model = fit(x, y, 3, smoothing=0)
    assert_allclose(model.blocks[0].model.edges[0] - 1.7e9, [5.5, 15.5], atol=0.1)
    assert_array_equal(bj.posterior(model, x), np.eye(3)[y])
    assert bj.bayes_error(model, key=KEY, num_samples=64).value == 0


def test_values_too_small_for_float32_stay_apart(rng, tmp_path):
    y = np.arange(300) % 3
    sizes = np.array([[1e-80, -1e-300, 1, 1e-60], [1e-50, 0, 3, 1e-35], [0.3, 1e-300, 9, 1e-33]])
    x = sizes[y] * rng.uniform(1, 2, (300, 4))
    model = fit(x, y, 3, smoothing=0)
    assert_array_equal(digitized(model, x), y[:, None].repeat(4, axis=1))
    bj.save(tmp_path / "model", model)
    with np.load(tmp_path / "model") as file:
        assert json.loads(file["header"].tobytes())["version"] == 3
    model = bj.load(tmp_path / "model")
    assert_array_equal(bj.posterior(model, x), np.eye(3)[y])
    assert_array_equal(np.concatenate([part.action for part in bj.stream(model, x)]), y)
    assert bj.bayes_error(model, key=KEY, num_samples=64).value == 0
    last = bj.marginalize(model, [3])
    for given in (x[:, 3:], np.float32(x[:, 3:])):
        assert_array_equal(bj.decide(last, given), y)


def test_a_value_far_beyond_the_range_is_an_outlier(rng):
    (x, y), (new, new_y) = rows(rng), rows(rng)
    x[:, 1], new[:, 1] = 1e3 + x[:, 1], 1e3 + new[:, 1]
    far, rule = new.copy(), bj.min_risk(outlier_level=0.01)
    far[:4, :3] = [[1e15, 1e3, 1], [-1e15, 1e3, 1], [1, 1e3, 1e6], [1, np.nan, 1]]
    binned, mixed = fit(x, y), bj.fit_independent(x, y, binned=[0, 2], num_bins=8)
    # These wild cells in the Gaussian block drive the calibrated level far below any float.
    new[:30, 1] += 300 * rng.normal(size=30)
    for model in binned, mixed, bj.calibrate(mixed, new, new_y, missing=True):
        is_outlier = np.asarray(bj.decide(model, far, rule, missing=True)) == bj.OUTLIER
        assert is_outlier[:4].tolist() == [True, True, True, False]
        assert is_outlier[4:].mean() <= 0.01


def test_auto_takes_as_many_bins_as_the_classes_need(rng):
    x = rng.uniform(size=(4096, 1))
    is_flipped = rng.uniform(size=4096) < 0.1
    for stripes in (2, 32):
        y = (x[:, 0].argsort().argsort() * stripes // 4096 + is_flipped) % 2
        assert len(fit(x, y, "auto").blocks[0].model.edges[0]) + 1 == stripes


def test_samples_bounds_and_errors_are_those_of_the_bins(rng):
    x, y = rows(rng)
    model = fit(x, y)
    tables = model.blocks[0].model.probabilities
    codes = bj.categorical(tables, model.priors)
    drawn, classes = map(np.asarray, bj.sample(model, KEY, 20_000))
    for column, table in zip(digitized(model, drawn[classes == 1]).T, tables, strict=True):
        assert_allclose(np.bincount(column) / len(column), table[1], atol=0.025)
    assert set(drawn[:, 2]) == {0, 1, 2, 3}
    assert (drawn[:, 1] == np.float32(0.1)).mean() > 0.5
    assert_allclose(bj.chernoff_k(model, 0.3, pair=(0, 2)), bj.chernoff_k(codes, 0.3, pair=(0, 2)), rtol=1e-5)
    error = bj.bayes_error(model, key=KEY, num_samples=20_000)
    assert abs(error.value - bj.bayes_error(codes).value) < 4 * error.stderr < 0.01


def test_a_mixed_table_is_saved_and_streamed(rng, tmp_path):
    x, y = rows(rng)
    table = pd.DataFrame({"size": x[:, 0], "kind": np.array(list("abcd"))[x[:, 2].astype(int)], "z": x[:, 1]})
    model = bj.fit_independent(table, y, binned=["size"])
    assert [columns for columns, _ in model.blocks] == [(2,), (1,), (0,)]
    rest = bj.log_likelihood(bj.fit_independent(table[["kind", "z"]], y), table)
    expected = rest + bj.log_likelihood(fit(table[["size"]], y, "auto"), table)
    assert_allclose(bj.log_likelihood(model, table), expected, atol=1e-5)
    bj.save(tmp_path / "model", model)
    chex.assert_trees_all_equal(bj.load(tmp_path / "model"), model, strict=True)
    streamed = np.concatenate([part.action for part in bj.stream(model, table, chunk_rows=100)])
    assert_array_equal(streamed, bj.decide(model, table))
    with np.load(tmp_path / "model") as file:
        np.savez(tmp_path / "damaged", **{**file, "block2.lows": file["block2.lows"][::-1]})
    with pytest.raises(ValueError, match="invalid"):
        bj.load(tmp_path / "damaged.npz")


def test_later_rows_are_counted_in_the_first_bins(rng):
    x, y = rows(rng)
    first, second = (batch(x[part], y[part]) for part in (slice(100), slice(100, None)))
    started = in_turn(BinnedFitter(num_bins=8), first)
    model = in_turn(started, second).model()
    chex.assert_trees_all_equal(model.edges, started.model().edges)
    chex.assert_trees_all_close(model.probabilities, bj.fit_categorical(digitized(model, x), y).probabilities)
    chex.assert_trees_all_close(in_turn(started, first).model(), started.scaled(2.0).model())


X, Y = np.array([[0.0], [1.0]]), np.arange(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(X, Y, 1), "num_bins must be at least 2"),
        (lambda: fit(X, Y, "many"), 'integer or "auto"'),
        (lambda: fit(X, Y, 10**6), "at most 65,536"),
        (lambda: fit(X, Y, weights=[0, 0]), "no rows"),
        (lambda: fit([[0, 1], [0, np.inf]], Y), "inf in row 1, column 1"),
        (lambda: fit([[0], [np.nan]], Y), "missing=True"),
        (lambda: bj.fit_independent(X, Y, categorical=[0], binned=[0]), "column 0 is categorical"),
        (lambda: jax.jit(lambda x: fit(x, Y))(X), "outside jit"),
        (lambda: jax.jit(lambda weights: fit(X, Y, weights=weights))(Y), "outside jit"),
        (lambda: bj.decision_regions_1d(fit(X, Y)), "needs a density"),
        (lambda: bj.decide(fit(X, Y), X, noise=bj.laplace_noise(1.0)), "take no noise but"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
