"""`bayes-jax fit`: what it takes each column for, and that it gives the fit of all the rows."""

import json
import re

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import discriminant_analysis

import bayes_jax as bj
from bayes_jax._cli import deciding
from bayes_jax._sources import spool
from tests.cli.samples import FLOWERS, GAPPY, X, Y, table, write


def test_numbers_alone_give_quadratic_discriminant_analysis(cli, small_batches, monkeypatch):
    monkeypatch.setattr(deciding, "CHUNK_CELLS", 200)
    np.save("train.npy", np.c_[Y, X])
    np.save("rows.npy", X)
    cli("fit train.npy --label 0 -o model.npz --priors 2=0.5,0=0.25,1=0.25 --float64")
    cli("score model.npz rows.npy --posteriors -o out.parquet")
    # Repeating each row makes scikit-learn's divisor, whichever it is, that of maximum likelihood.
    peer = discriminant_analysis.QuadraticDiscriminantAnalysis(priors=[0.25, 0.25, 0.5])
    means = np.stack([X[c == Y].mean(axis=0) for c in range(3)])[Y]
    peer.fit(np.tile(means + (X - means) * (50 / 49) ** 0.5, (2000, 1)), np.tile(Y, 2000))
    result = pd.read_parquet("out.parquet")
    assert_allclose(result[["posterior_0", "posterior_1", "posterior_2"]], peer.predict_proba(X), atol=1e-4)
    assert_array_equal(result.decision.astype(int), peer.predict(X))
    assert result.confidence.dtype == float


def test_error_bars_are_taken_out_of_a_fit(cli, rng):
    bars = rng.uniform(0, 0.2, 150)
    pd.DataFrame({"du": bars, "g": X[:, 1], "u": X[:, 0], "kind": Y}).to_parquet("train.parquet")
    assert "error bars" in cli("fit train.parquet --label kind --error-bars U=du -o model.npz")[0]
    expected = bj.fit_gaussian(X[:, [1, 0]], Y, noise=bj.gaussian_noise(np.c_[0 * bars, bars]))
    assert_allclose(bj.load("model.npz").covariances, expected.covariances, rtol=1e-4)


def test_priors_name_classes_that_have_commas_or_equals_signs(cli):
    names = np.array(["<=50K", "high, rising", "x"])
    FLOWERS[["width"]].assign(income=names[Y]).to_csv("train.csv", index=False)
    cli("fit train.csv --label income -o model.npz --priors", "high, rising=0.2,x=0.3,<=50K=0.5")
    assert_allclose(bj.load("model.npz").priors, [0.5, 0.2, 0.3], rtol=1e-6)
    cli("fit train.csv --label income -o model.npz --priors X=0.1,<=50K=0.6")
    assert_allclose(bj.load("model.npz").priors, [0.6, 0.3, 0.1], rtol=1e-6)
    for priors, message in (("x=0.6,<=50K=0.6", "sum to"), ("y=0.1,<=50K=0.6", "each class once")):
        assert message in cli(f"fit train.csv --label income -o model.npz --priors {priors}", status=1)[1]


def fit(cli, rows, options="", status=0, **saving):
    rows.to_csv("train.csv", index=False, **saving)
    return cli(f"fit train.csv --label kind -o model.npz {options}", status=status)


def beside_width(values):
    return pd.DataFrame({"width": X[:, 1], "extra": np.resize(np.array(values, object), 150), "kind": Y})


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("gaps", ["in a small class", "in every second row"])
def test_a_fit_in_pieces_is_the_fit_of_all_rows(gaps, covariance_type, cli, small_batches, monkeypatch, rng):
    x = rng.normal(size=(600, 2)) @ [[1, 0.8], [0, 0.6]]
    y = np.arange(600) // 584
    x[np.r_[:64, 584:590] if gaps == "in a small class" else slice(None, None, 2), 1] = np.nan
    np.save("train.npy", np.c_[x, y])
    monkeypatch.setattr(spool, "CHUNK_CELLS", 3 * 34)
    cli(f"fit train.npy --label 2 -o model.npz --covariance-type {covariance_type}")
    expected = bj.fit_gaussian(x, y, missing=True, covariance_type=covariance_type)
    assert_allclose(bj.load("model.npz").means, expected.means, atol=1e-4)
    assert_allclose(bj.load("model.npz").covariances, expected.covariances, atol=1e-4)


def test_error_bars_that_explain_all_the_spread_are_named(cli):
    rows = pd.DataFrame({"du": 9.0, "g": X[:, 1], "u": X[:, 0], "kind": Y})
    assert "error bars are too large" in fit(cli, rows, "--error-bars u=du")[1]


@pytest.mark.parametrize("has_gaps", [False, True])
def test_wide_values_keep_their_digits(has_gaps, cli, rng):
    y = np.arange(150) % 2
    z = rng.normal(size=(150, 2)) + 2 * y[:, None]
    z[::9, 1] = np.nan if has_gaps else 0
    fit(cli, pd.DataFrame({"time": 1.7e9 + 300 * z[:, 0], "v": z[:, 1], "kind": y}))
    result = table(cli("score model.npz train.csv --posteriors")[0])
    expected = bj.posterior(bj.fit_gaussian(z, y, missing=has_gaps), z, missing=has_gaps)
    assert_allclose(result[["posterior_0", "posterior_1"]], expected, atol=1e-4)


@pytest.mark.parametrize("word", ["none", "nil", "missing", "-", "."])
def test_a_word_for_nothing_is_a_category_among_words(word, cli, small_batches):
    rows = beside_width([word] * 50 + ["bank", "stores", "NA", "bank"] * 25)
    assert f"Took {word!r} for classes or categories" in fit(cli, rows)[0]
    expected = bj.fit_independent(rows[["width", "extra"]].replace("NA", None), Y, missing=True)
    assert bj.load("model.npz").categories == (None, tuple(sorted([word, "bank", "stores"])))
    assert_allclose(
        bj.load("model.npz").blocks[1][1].probabilities[0], expected.blocks[1][1].probabilities[0]
    )


@pytest.mark.parametrize(
    ("values", "options", "categories"),
    [
        ([1, 2, "none"], "", None),
        ([1, 2, "-"], "--categorical extra", (None, (1, 2))),
        (["TRUE", "false", "missing"], "", (None, (False, True))),
        (["a", "b", "none"], "--missing none", (None, ("a", "b"))),
    ],
)
def test_a_word_for_nothing_is_a_gap_among_numbers_and_booleans(values, options, categories, cli):
    assert re.search(r"extra .* 50\n", fit(cli, beside_width(values), options)[0])
    assert bj.load("model.npz").categories == categories


def test_a_model_without_the_category_none_takes_it_for_a_gap(cli, fitted):
    GAPPY.fillna({"soil": "none"}).to_csv("rows.csv", index=False)
    out, err = cli("score model.npz rows.csv")
    assert out == cli("score model.npz train.csv")[0]
    assert "unseen" not in err


@pytest.mark.parametrize(
    "form",
    ["${}", "-$1,{}.50", "{},5 €", "CHF {}", "{}.1%", "{} kg", "({})", "1,23,{}", "01.03.2{}",
     "2{}-03-01T10:00:00", "3/1/2{} 10:00", "1 Mar 2{}", "March 1, 2{}"],
)  # fmt: skip
def test_amounts_and_dates_do_not_become_categories(form, cli):
    rows = beside_width([form.format(number) for number in range(100, 130)])
    error = fit(cli, rows, status=1)[1]
    assert re.search("Column 'extra' of train.csv holds .* --drop 'extra', or --categorical 'extra'", error)
    assert "line 2: column 'extra' holds numbers, but has" in fit(cli, rows, "--numeric extra", status=1)[1]
    assert "categorical, 30 values" in fit(cli, rows, "--categorical extra")[0]


@pytest.mark.parametrize("form", ["A{}", "{}-199", "E{}.9", "{}th", "10.0.0.{}"])
def test_codes_with_digits_are_categories(form, cli):
    out, err = fit(cli, beside_width([form.format(number) for number in range(100, 130)]))
    assert ("categorical, 30 values" in out, err) == (True, "")


@pytest.mark.parametrize("form", ["{}GB", "AUD {}", "<{}"])
def test_text_with_digits_that_seldom_repeats_is_refused(form, cli):
    error = fit(cli, beside_width([form.format(number) for number in range(100, 175)]), status=1)[1]
    assert re.search("has 75 values such as .* --drop 'extra', or --categorical 'extra'", error)


def test_what_only_tells_rows_apart_is_left_out_and_listed(cli):
    notes = [f"call me {'abcdefghijklmno'[row % 15]}{'z' * (row // 15)}" for row in range(140)]
    rows = beside_width(notes).assign(loan=np.arange(150), loan_id=7 * np.arange(150))
    rows.loc[150] = [*rows.sum(numeric_only=True).reindex(rows.columns)]
    out, err = fit(cli, rows)
    assert_allclose(bj.load("model.npz").means, X[:, 1].reshape(3, 50, 1).mean(axis=1), rtol=1e-6)
    assert re.search("extra +left out: seldom repeats.*\n *loan +left out: counts the rows.*\n.*: an ID", out)
    assert ("Left out the last row" in out, "--numeric or --categorical" in out, err) == (True, True, "")
    fit(cli, rows, "--numeric loan --categorical extra")
    assert bj.load("model.npz").feature_names == ("width", "extra", "loan")
    error = fit(cli, rows[["loan", "kind"]], status=1)[1]
    assert re.search("no column of features.*'loan'.*--numeric", error)


@pytest.mark.parametrize("form", ["train.csv", "train.parquet"])
def test_postcodes_are_categories_and_are_found_with_or_without_their_zero(form, cli):
    codes = np.array([1067, 99084, 10115])[Y]
    padded = pd.DataFrame({"code": [f"{code:05}" for code in codes], "kind": Y})
    padded.to_csv("train.csv", index=False)
    padded.assign(code=pd.Categorical(codes)).to_parquet("train.parquet")
    padded.assign(code=codes).to_csv("stripped.csv", index=False)
    cli(f"fit {form} --label kind -o model.npz")
    for name in ("train.csv", "train.parquet", "stripped.csv"):
        # With a count of 1 added, a code has 51 of 53 in its class, and 1 of 53 in each other.
        result = table(cli(f"score model.npz {name}")[0])
        assert_array_equal(result.decision, Y)
        assert_allclose(result.confidence, 51 / 53, rtol=1e-5)


def test_a_code_that_could_be_either_of_two_is_unseen(cli):
    fit(cli, pd.DataFrame({"code": np.array(["01", "001", "2"])[Y], "kind": Y}))
    write("code\n001\n01\n1\n")
    out, err = cli("score model.npz rows.csv")
    assert_allclose(table(out).confidence, [51 / 53, 51 / 53, 1 / 3], rtol=1e-5)
    assert (table(out).decision.tolist()[:2], "taken as missing: 1." in err) == ([1, 0], True)


@pytest.mark.parametrize(
    ("u", "du", "message"), [("inf", 1, "has inf, which a fit"), (2, -1, "lacks a usable")]
)
def test_a_value_that_cannot_be_fitted_is_named(u, du, message, cli):
    rows = pd.DataFrame({"color": "red", "u": ["inf", 1, u], "du": [1, 1, du], "kind": [None, "a", "b"]})
    assert f"line 4: column 'u' {message}" in fit(cli, rows, "--error-bars u=du", status=1)[1]


def test_a_label_that_equals_no_data_gets_a_warning(cli):
    rows = pd.DataFrame({"u": X[:, 0], "kind": np.where(Y == 2, -999, Y)})
    assert "--missing=-999" in fit(cli, rows, "--no-data -999")[1]
    fit(cli, rows, "--missing=-999")
    assert bj.load("model.npz").labels == (0, 1)


@pytest.mark.parametrize("name", ["extra", "kind"])
def test_values_that_differ_only_in_letter_case_need_a_word_from_the_user(name, cli):
    rows = beside_width(["a", "b", "c"]).assign(**{name: np.array(["AA", "Aa", "b"])[Y]})
    assert re.search(f"'AA' and 'Aa'.*--categorical '{name}'", fit(cli, rows, status=1)[1])
    fit(cli, rows, f"--categorical {name}")
    model = bj.load("model.npz")
    assert (model.labels if name == "kind" else model.categories[1]) == ("AA", "Aa", "b")


def test_a_few_amounts_are_categories_if_they_recur(cli):
    assert "such as '$1'" in fit(cli, beside_width(["$1", "$2", "$3", "$4"])[::25], status=1)[1]
    assert fit(cli, beside_width(["10%", "20%"]))[1] == ""
    assert bj.load("model.npz").categories[1] == ("10%", "20%")


def test_measurements_stored_as_text_are_named(cli):
    beside_width(X[:, 0].astype(str)).to_parquet("train.parquet")
    assert "--numeric" in cli("fit train.parquet --label kind -o model.npz", status=1)[1]
    cli("fit train.parquet --label kind -o model.npz --numeric extra")
    assert_allclose(bj.load("model.npz").means[0, 1], X[:50, 0].mean(), rtol=1e-6)


def test_no_data_leaves_the_labels_alone(cli, no_bounds):
    out = fit(cli, pd.DataFrame({"u": np.r_[0, X[1:, 0]], "kind": Y % 2}), "--no-data 0")[0]
    assert bj.load("model.npz").labels == (0, 1)
    assert_allclose(bj.load("model.npz").means[0, 0], X[1:, 0][Y[1:] != 1].mean(), rtol=1e-6)
    assert "Took '0' for classes" in out
    tested = json.loads(cli("report model.npz train.csv --label kind --no-data 0 --json")[0])["test"]
    assert np.sum(tested["counts"], axis=0).tolist() == [100, 50]


@pytest.mark.parametrize("form", ["%.18e", "%.6f", "%.1f"])
def test_whole_labels_written_as_fractions_are_integers(form, cli):
    np.savetxt("train.csv", np.c_[X[:, :2], Y], form, ",")
    cli("fit train.csv --label 2 -o model.npz")
    assert bj.load("model.npz").labels == (0, 1, 2)


def test_mixtures_in_pieces_are_the_mixtures_of_all_rows(cli, small_batches, monkeypatch):
    rows = beside_width(["red", "blue"]).assign(length=np.where(np.arange(150) % 9, X[:, 2], np.nan))
    monkeypatch.setattr(spool, "CHUNK_CELLS", 3 * 64)
    assert re.search(r"components(\n.* 2){3}\n", fit(cli, rows, "--components 2 --seed 7")[0])
    expected = bj.fit_mixture(rows[["width", "length"]], Y, 2, jax.random.key(7), missing=True)
    assert_allclose(bj.load("model.npz").blocks[0].model.means, expected.means, atol=1e-3)
    report = json.loads(cli("report model.npz train.csv --label kind --json")[0])
    assert 0 < report["error_bounds"]["lower"] < report["error_bounds"]["upper"]
    assert report["test"]["error_rate"] < 0.15
    assert "errs on at least" in cli("report model.npz")[0]
    assert "--shrinkage auto" in fit(cli, rows.round(), "--components 2 --shrinkage 0", status=1)[1]
    assert "has none" in fit(cli, rows[["extra", "kind"]], "--components 2", status=1)[1]
