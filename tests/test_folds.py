"""What shares a fold: copies and groups. And the rows that no fit can do without."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import bayes_jax as bj
from bayes_jax._validation.folds import read_folds

pytestmark = pytest.mark.usefixtures("auto")
ROWS = 300
KEY = jax.random.key(0)
FULL = functools.partial(bj.fit_gaussian, shrinkage="auto")
TIED = functools.partial(bj.fit_gaussian, covariance_type="tied", shrinkage="auto")
ORIGINALS = np.arange(ROWS) % 100


def splits(folds, groups):
    """How many of the groups lie in more than one fold."""
    return int((pd.Series(folds).groupby(groups).nunique() > 1).sum())


@pytest.mark.quick
def test_copies_do_not_make_noise_look_learnable(rng):
    x, y = rng.normal(size=(100, 20))[ORIGINALS], ORIGINALS % 2
    found = bj.cross_validate(FULL, x, y, KEY)
    assert 0.4 < found.expected_cost < 0.6
    assert bj.cross_validate(FULL, x, y, KEY, groups=np.arange(ROWS)).expected_cost < 0.3
    # The copies add no evidence, so the standard error is that of a hundred rows.
    errors = (found.actions != y)[:100]
    assert_allclose(found.stderr.expected_cost, errors.std(ddof=1) / 10, rtol=1e-6)
    best = bj.fit_best(x, y, KEY, candidates={"full": FULL})
    assert_array_equal(best.validation.folds, found.folds)


COPIED = {
    "one measurement": lambda rng: rng.normal(size=(100, 1)),
    "rounded measurements": lambda rng: rng.normal(size=(100, 2)).round(2),
    "many small integers": lambda rng: rng.integers(5, size=(100, 20)),
    "gaps": lambda rng: np.where(rng.random((100, 4)) < 0.1, np.nan, rng.normal(size=(100, 4))),
    "text and dates": lambda rng: pd.DataFrame(
        {"a": rng.normal(size=100), "b": rng.choice(["u", "v"], 100), "c": pd.date_range("2001", periods=100)}
    ),
    "sparse words": lambda rng: sparse.csr_array(rng.random((100, 200)) < 0.06),
}
RECURRING = {
    "flags": lambda rng: rng.integers(2, size=(ROWS, 6)),
    "a rounded measurement": lambda rng: rng.normal(size=(ROWS, 1)).round(1),
    "postcodes": lambda rng: rng.choice(rng.integers(99999, size=30), (ROWS, 1)),
    "a few patterns": lambda rng: rng.normal(size=(8, 5))[rng.integers(8, size=ROWS)],
    "cities": lambda rng: rng.normal(size=(40, 2))[rng.integers(40, size=ROWS)],
    "a default record": lambda rng: np.where(rng.random((ROWS, 1)) < 0.3, 1, rng.normal(size=(ROWS, 3))),
    "dummies": lambda rng: np.eye(5)[rng.integers(5, size=(ROWS, 3))].reshape(ROWS, -1),
}


@pytest.mark.parametrize("kind", COPIED)
def test_copies_share_a_fold(kind, rng):
    distinct, oversampled = COPIED[kind](rng), np.r_[np.arange(100), 2 * rng.integers(50, size=200)]
    for originals in [ORIGINALS] + [oversampled] * (kind != "rounded measurements"):
        x = distinct.iloc[originals] if isinstance(distinct, pd.DataFrame) else distinct[originals]
        folds = read_folds(x, originals % 2, None, None, 5, KEY).places
        assert splits(folds, originals) == 0
        assert_allclose(np.bincount(folds), 60, atol=8)


def test_common_types_with_slips_are_dealt_out_one_by_one(rng):
    types = rng.integers(25, size=3000)
    x = rng.integers(2, size=(25, 30))[types] ^ (rng.random((3000, 30)) < 0.01)
    assert np.bincount(read_folds(x, types % 2, None, None, 5, KEY).groups).max() < 12


@pytest.mark.parametrize("kind", RECURRING)
def test_rows_that_recur_are_dealt_out_one_by_one(kind, rng):
    x = RECURRING[kind](rng)
    y = np.unique(x, axis=0, return_inverse=True)[1].ravel() % 2
    assert_array_equal(read_folds(x, y, None, None, 5, KEY).groups, np.arange(ROWS))


def test_groups_share_a_fold_and_every_fold_gets_the_rare_class(rng):
    x, patients = rng.normal(size=(ROWS, 4)).astype(np.float32), rng.integers(40, size=ROWS)
    y = ((patients < 5) & (rng.random(ROWS) < 0.7)).astype(int)
    found = bj.cross_validate(TIED, x, y, KEY, groups=[f"p{patient}" for patient in patients])
    assert splits(found.folds, patients) == 0
    assert set(found.folds[y == 1]) == set(range(5))
    for fold in range(5):
        model, is_held_out = TIED(x[found.folds != fold], y[found.folds != fold]), found.folds == fold
        assert_allclose(
            found.log_posterior[is_held_out], np.asarray(bj.log_posterior(model, x))[is_held_out], atol=1e-4
        )
    for groups, message in ([1, 2], "one value for each row"), (patients % 3, "number of groups"):
        with pytest.raises(ValueError, match=message):
            bj.cross_validate(TIED, x, y, KEY, groups=groups)


def test_a_traced_key_gives_the_same_folds_of_groups(rng):
    groups, y = rng.integers(40, size=ROWS), np.arange(ROWS) % 2

    def dealt(key):
        folds = read_folds(None, y, None, groups, 5, key)
        return folds.places, folds.joined([folds.rows(fold)[0] for fold in range(5)])

    places, rows = jax.jit(dealt)(KEY)
    assert_array_equal(places, dealt(KEY)[0])
    assert_array_equal(rows, np.arange(ROWS))


@pytest.mark.parametrize("fit", [FULL, TIED], ids=["full", "tied"])
@pytest.mark.parametrize("case", ["a class of one row", "a flag in a class of two", "one value seen"])
def test_a_fit_that_works_on_all_rows_works_in_every_fold(case, fit, rng):
    y = np.arange(ROWS) % 2
    y[: 1 if case == "a class of one row" else 2] = 2
    x = (rng.normal(size=(ROWS, 4)) + y[:, None]).astype(np.float32)
    if case == "a flag in a class of two":
        x[:, 3] = np.arange(ROWS) == 1
    if missing := case == "one value seen":
        x[1, 3], fit = np.nan, functools.partial(fit, covariance_type="diag", missing=True)
    found = bj.cross_validate(fit, x, y, KEY, missing=missing)
    assert np.flatnonzero(found.folds < 0).tolist() == [0]
    assert_allclose(found.log_loss, -found.log_posterior[np.arange(ROWS), y][1:].mean(), rtol=1e-5)
    assert "rows that the fit needs: 1." in repr(found)


def test_a_fit_that_needs_every_row_is_refused(rng):
    x, y = rng.normal(size=(ROWS, 4)).astype(np.float32), np.arange(ROWS) // 2
    with pytest.raises(ValueError, match=r"With a fold of the rows held out.*singular"):
        bj.cross_validate(functools.partial(bj.fit_gaussian, covariance_type="diag"), x, y, KEY)


def test_copies_do_not_buy_components(rng):
    y, corners = np.arange(60) % 3, 40 * np.eye(2, 3)[np.arange(60) // 30]
    x = (corners + rng.normal(size=(60, 3))).round(1)
    model = bj.fit_mixture(np.tile(x, (10, 1)), np.tile(y, 10), "auto", KEY)
    assert np.count_nonzero(model.proportions, axis=1).tolist() == [2, 2, 2]


@pytest.mark.parametrize("copies", [1, 3])
def test_weak_columns_do_not_get_a_bin_for_each_row(copies, rng):
    y = np.arange(4200) % 2
    x = rng.normal(size=(4200, 20)) + 0.15 * y[:, None]
    model = bj.fit_independent(np.tile(x[:200], (copies, 1)), np.tile(y[:200], copies), binned=True)
    assert max(map(len, model.blocks[0].model.edges)) < 4
    assert bj.evaluate_posterior(bj.log_posterior(model, x[200:]), y[200:]).log_loss < 0.75
