"""The command line, on files as people save them."""

import contextlib
import functools
import gzip
import io
import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, discriminant_analysis, metrics

import bayes_jax as bj
from bayes_jax._cli import deciding, demo, score, table_fit
from bayes_jax._cli.main import main
from bayes_jax._cli.tables import readers

X, Y = datasets.load_iris(return_X_y=True)
SPECIES = np.array(["setosa", "versicolor", "virgínica"])[Y]
FLOWERS = (
    pd.DataFrame(
        {
            "id": [f"{row:03}" for row in range(150)],
            "sepal length": X[:, 0] * 301,
            "width": X[:, 1],
            "species": SPECIES,
        }
    )
    .assign(soil=np.array(["clay", "lœss", "sand"])[(X[:, 2] // 2.5).astype(int)], wet=X[:, 3] > 1.5)
    .round(1)
)
GAPPY = FLOWERS.assign(
    width=FLOWERS.width.mask(np.arange(150) % 9 == 0), soil=FLOWERS.soil.mask(np.arange(150) % 7 == 0)
)


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command in an empty folder, and gives its standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(command, *more, status=0):
        code = main([*command.split(), *more])
        out, err = capfd.readouterr()
        assert code == status, err
        return out, err

    return run


@pytest.fixture(scope="module")
def fitted_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    GAPPY.to_csv(folder / "train.csv", index=False)
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        assert main(["fit", "train.csv", "--label", "species", "--drop", "id", "-o", "model.npz"]) == 0
    return folder


@pytest.fixture
def fitted(cli, fitted_folder):
    """Copies `train.csv` and its `model.npz` into the test's folder."""
    shutil.copytree(fitted_folder, ".", dirs_exist_ok=True)
    return bj.load("model.npz")


def table(output):
    return pd.read_csv(io.StringIO(output), dtype={"id": str})


def test_numbers_alone_give_quadratic_discriminant_analysis(cli, monkeypatch):
    monkeypatch.setattr(readers, "BATCH_CELLS", 200)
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


def test_a_mixed_table_with_gaps_costs_and_kept_columns(cli, fitted):
    model = bj.fit_independent(GAPPY.drop(columns=["id", "species"]), SPECIES, missing=True)
    assert (fitted.feature_names, fitted.categories, fitted.labels) == (
        model.feature_names,
        model.categories,
        model.labels,
    )
    rows = GAPPY.iloc[:, ::-1].assign(soil=GAPPY.soil.replace("sand", "peat"))
    rows.to_parquet("rows.parquet")
    costs = pd.DataFrame(
        [[9, 1, 0], [0, 1, 2], [0.3, 0.3, 0.3]], ["keep", "sell", "Reject"], model.labels[::-1]
    )
    costs.to_csv("costs.csv", sep=";", decimal=",")
    out, err = cli("score model.npz rows.parquet --loss costs.csv --keep id --priors equal")
    rule = bj.min_risk([[0, 1, 9], [2, 1, 0]], reject_cost=0.3, action_labels=["keep", "sell"])
    expected = bj.classify(model, rows.assign(soil=rows.soil.replace("peat", None)), rule, missing=True)
    result = table(out)
    assert list(result) == ["id", "decision", "confidence", "risk"]
    assert_array_equal(result.id, FLOWERS.id)
    assert_array_equal(result.decision, bj.to_labels(model, expected.action, rule))
    assert_allclose(result.risk, expected.risk, atol=1e-4)
    assert f"'soil' unseen in fitting, and taken as missing: {(rows.soil == 'peat').sum()}." in err
    assert "rows a second" in err


def test_em_in_parts_is_close_to_em_on_all_rows(cli, monkeypatch, rng):
    x = rng.normal(size=(3000, 2)) @ [[1, 0.8], [0, 0.6]]
    x[x[:, 0] > 0.5, 1] = np.nan
    np.save("train.npy", np.c_[x, np.arange(3000) // 1500])
    monkeypatch.setattr(table_fit, "EM_CELLS", 3000)
    cli("fit train.npy --label 2 -o model.npz")
    assert_allclose(
        bj.load("model.npz").covariances,
        bj.fit_gaussian(x, np.arange(3000) // 1500, missing=True).covariances,
        atol=0.02,
    )


def saved(**options):
    return GAPPY.to_csv(index=False, **options)


VARIANTS = {
    "semicolons and decimal commas": saved(sep=";", decimal=",").encode(),
    "quoted decimal commas": saved(decimal=",").encode(),
    "thousands": saved(float_format="{:,}".format).encode(),
    "gzipped tabs": gzip.compress(saved(sep="\t").encode()),
    "byte-order mark and CRLF": saved(lineterminator="\r\n").encode("utf-8-sig"),
    "UTF-16": saved(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "Windows-1252": saved().encode("cp1252"),
    "title and empty rows": (
        "Flowers, by species\n\nspecies,,,,,\n" + saved().replace("\n07", "\n\n,,,,,\n  \n07")
    ).encode(),
    "spaces and case": saved(header=[f" {name.upper()} " for name in GAPPY])
    .replace("True", " TRUE")
    .encode(),
    "NA": saved(na_rep="NA").encode(),
    "dashes and an index": GAPPY.to_csv(na_rep=" - ").encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_save_them(variant, cli, fitted, tmp_path):
    (tmp_path / "other.txt").write_bytes(VARIANTS[variant])
    expected = cli("score model.npz train.csv")[0]
    assert cli("score model.npz other.txt")[0] == expected
    cli("fit other.txt --label species --drop id -o other.npz")
    assert cli("score other.npz train.csv")[0] == expected


def test_late_decimals_words_and_accents(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "TEXT_BLOCK_BYTES", 256)
    monkeypatch.setattr("bayes_jax._cli.tables.csv_layout.SAMPLE_BYTES", 256)
    start = "size;kind\n" + "".join(f"{row % 7};{'ab'[row % 2]}\n" for row in range(1000))
    (tmp_path / "late.csv").write_bytes(f"{start}0,5;é\n\n2,5;é\n".encode("cp1252"))
    cli("fit late.csv --label kind -o model.npz")
    assert (bj.load("model.npz").labels[2], bj.load("model.npz").means[2, 0]) == ("é", 1.5)
    (tmp_path / "late.csv").write_text(f"{start}\noops;a\n")
    for command in ("fit late.csv --label kind -o model.npz", "score model.npz late.csv -o out.csv"):
        assert "line 1003: column 'size' holds numbers, but has 'oops'" in cli(command, status=1)[1]


def test_no_data_error_bars_and_formulas(cli, tmp_path):
    model = bj.fit_gaussian(pd.DataFrame({"u": X[:, 0], "g": X[:, 1]}), np.array(["=1+1", "reject", "c"])[Y])
    bj.save("model.npz", model, rule=bj.min_risk(reject_cost=0.01))
    (tmp_path / "rows.csv").write_text(
        'id,g,u,du\n007,3.6,5,0.1\n@sum,-999,6,2\n-5,3,5,-1\n"a,""b""",3,-999,\n'
    )
    cli("score model.npz rows.csv --keep id --no-data -999 --error-bars u=du -o out.csv.gz --posteriors")
    result = pd.read_csv("out.csv.gz", dtype={"id": str})
    assert result.id.tolist() == ["007", "'@sum", "-5", 'a,"b"']
    assert result.decision.tolist() == ["'=1+1", "(reject)", "invalid", "(reject)"]
    x, bars = [[5, 3.6], [6, np.nan], [np.nan, 3]], bj.gaussian_noise([[0.1, 0], [2, 0], [0, 0]])
    assert_allclose(result.iloc[[0, 1, 3], -3:], bj.posterior(model, x, noise=bars, missing=True), atol=1e-6)
    (tmp_path / "rows.csv").write_text("g,u\n")
    assert cli("score model.npz rows.csv")[0] == "decision,confidence,risk\n"


def test_a_file_with_no_header_keeps_its_first_row(cli, tmp_path):
    bj.save("model.npz", bj.bernoulli([[0.2, 0.5], [0.7, 0.5]]))
    (tmp_path / "rows.csv").write_text("1,NA\n0,true\n,\n-1e30,0\n")
    out, err = cli("score model.npz rows.csv --no-data -1e30")
    assert_allclose(table(out).confidence, [7 / 9, 8 / 11, 0.5], rtol=1e-5)
    assert "left out: 1." in err


@pytest.mark.parametrize("names", [["u", "v"], ["400", "500"]])
def test_a_class_with_the_name_of_its_column_is_not_taken_for_the_header(names, cli):
    rows = pd.DataFrame(X[:, :2], columns=names).assign(fraud=np.where(Y == 2, "fraud", "ok"))
    rows.to_csv("train.csv")
    assert "Fitted 150 rows" in cli("fit train.csv --label fraud -o model.npz")[0]
    assert bj.load("model.npz").feature_names == tuple(names)
    rows[names[::-1]].to_csv("swapped.csv", index=False)
    assert cli("score model.npz swapped.csv")[0] == cli("score model.npz train.csv")[0]
    rows.rename(columns={"fraud": "kind"}).to_csv("train.csv")
    assert "no column 'fraud'" in cli("fit train.csv --label fraud -o model.npz", status=1)[1]


@pytest.mark.parametrize(("first", "rows"), [("ND,2", None), ("0,1", None), ("-inf,2", 3), ("a,b", 2)])
def test_a_first_line_that_could_be_a_header_or_a_row(first, rows, cli, tmp_path):
    bj.save("model.npz", bj.gaussian(np.eye(2), 1.0, covariance_type="tied_spherical"))
    (tmp_path / "rows.csv").write_text(f"{first}\n2,3\n0,0\n")
    command = "score model.npz rows.csv --missing ND,a,b"
    if rows is None:
        assert "line 1 could be a header or a row. Pass --header-line" in cli(command, status=1)[1]
    else:
        assert len(table(cli(command)[0])) == rows
    assert [len(table(cli(command, "--header-line", line)[0])) for line in "012"] == [3, 2, 1]
    assert "no header at line 7" in cli(command, "--header-line", "7", status=1)[1]


def test_gaps_in_a_file_of_one_column(cli, tmp_path):
    bj.save("model.npz", bj.gaussian([[0.0], [4.0]], 1.0, [0.3, 0.7], covariance_type="tied_spherical"))
    (tmp_path / "rows.csv").write_text('u\n0\n""\n\n \n0\n')
    out, err = cli("score model.npz rows.csv")
    assert table(out).decision.tolist() == [0, 1, 0]
    assert "left out: 2." in err
    (tmp_path / "rows.csv").write_text('u\n0\n""\n\noops\n')
    assert "line 5:" in cli("score model.npz rows.csv", status=1)[1]


def test_a_ragged_line_that_is_not_utf8_gives_one_line(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)  # pytest's own would print nothing.
    (tmp_path / "rows.csv").write_bytes("x,y,k\n1,2,a\n2,5,a\n1,né\n".encode("cp1252"))
    error = cli("fit rows.csv --label k -o model.npz", status=1)[1]
    assert re.fullmatch("bayes-jax: error: rows.csv, line 4 has 2 cells.*\n", error)


def test_error_bars_are_taken_out_of_a_fit(cli, rng):
    bars = rng.uniform(0, 0.2, 150)
    pd.DataFrame({"du": bars, "g": X[:, 1], "u": X[:, 0], "kind": Y}).to_parquet("train.parquet")
    assert "error bars" in cli("fit train.parquet --label kind --error-bars U=du -o model.npz")[0]
    expected = bj.fit_gaussian(X[:, [1, 0]], Y, noise=bj.gaussian_noise(np.c_[0 * bars, bars]))
    assert_allclose(bj.load("model.npz").covariances, expected.covariances, rtol=1e-4)


def test_the_commands_of_the_manual_run(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "run", functools.partial(demo.run, batch_rows=284))
    root = Path(__file__).parent.parent
    text = (root / "README.md").read_text("utf-8") + (root / "docs/command-line.md").read_text("utf-8")
    rows = pd.DataFrame({"id": range(150), "width": X[:, 1], "species": np.where(Y, "ill", "well")})
    for name in ("train.csv", "test.csv"):
        rows.to_csv(name, index=False)
    rows.to_parquet("rows.parquet")
    (tmp_path / "costs.csv").write_text(re.findall(r"```text\n(.*?)```", text, re.DOTALL)[0])
    for command in re.findall(r"^bayes-jax (.*)", text, re.MULTILINE):
        cli(command)
    assert len(pd.read_csv("decisions.csv")) == len(pd.read_parquet("decisions.parquet")) == 150


def test_reports(cli, fitted):
    report = json.loads(cli("report model.npz train.csv --label species --json")[0])
    decisions = table(cli("score model.npz train.csv")[0]).decision
    assert_array_equal(report["test"]["counts"][:3], metrics.confusion_matrix(SPECIES, decisions).T)
    assert_allclose(report["test"]["expected_cost"], 1 - metrics.accuracy_score(SPECIES, decisions))
    assert_allclose(report["error_bounds"]["upper"], bj.error_bounds(fitted).upper)
    text = cli("report model.npz train.csv --label species")[0]
    assert all(part in text for part in ("versicolor / virgínica", "errs on at least", "precision"))


@pytest.mark.parametrize(
    ("command", "content", "message"),
    [
        ("fit train.csv --label kind -o m", "", "no column 'kind'. Its columns are 'id'"),
        ("fit train.csv --label id -o m", "", "like an ID"),
        ("fit train.csv --label species -o train.csv", "", "also an input"),
        ("fit absent.csv --label species -o m", "", "absent.csv: No such file"),
        ("fit bad --label k -o m", "", "is empty"),
        (
            "fit bad --label k -o m",
            'x,k\n"1,234",a\n"2,500",a\n',
            "line 2: column 'x' has '1,234'.*--decimal",
        ),
        ("fit bad --label k -o m", "x;k\n1,5;a\n2,5;a\n2.5;a\n", "line 4.*decimal mark"),
        ("fit bad --label k -o m", "x,k\n1,a\n2,a\n3,a,4\n", "line 4 has 3 cells"),
        ("fit bad --label k -o m", 'x,k\n1,a\n2,"a\n3,a\n4,a\n', "line 3 opens a quote"),
        ("score model.npz bad", "1,2,3\n", "matched by position"),
        ("fit bad --label k -o m", "x,x,k\n1,2,a\n", "2 columns named 'x'"),
        ("fit bad --label k -o m", "x,y,k\n1,2,a\n2,5,a\n", "--shrinkage auto"),
        (
            "fit bad --label k -o m",
            "x,k\n" + "".join(f"w{row},a\n" for row in range(10_001)),
            "10,000 categories",
        ),
        ("score model.npz bad", "width,soil\n1,clay\n", "no column 'sepal length'"),
        ("score bad train.csv", "x\n", "not a bayes_jax model file"),
        ("score model.npz train.csv -o out.xlsx", "", "must end in"),
        ("score model.npz train.csv --reject-cost nan", "", "--reject-cost must be"),
        ("score model.npz train.csv --priors setosa=1", "", "each class once"),
        ("score model.npz train.csv --error-bars soil=width", "", "not one of the model's measurements"),
        ("score model.npz train.csv --loss bad", "0,1,1\n1,0,1\n1,1,0\n", "a row for each action"),
        (
            "score model.npz train.csv --loss bad",
            "true class,setosa,versicolor,virgínica\nsetosa,0,1,1\n",
            "a row for each action",
        ),
        (
            "score model.npz train.csv --loss bad",
            "Class\\Action,setosa,versicolor,virgínica\nsetosa,0,1,1\n",
            "a row for each action",
        ),
        ("score model.npz train.csv --loss bad", ",keep,sell\nsetosa,0,1\n", "must name each class"),
        ("report model.npz train.csv --label soil", "", "line 3: the label 'clay' is not a class"),
    ],
    ids=range(24),
)
def test_errors_are_one_line(command, content, message, cli, fitted, tmp_path):
    (tmp_path / "bad").write_text(content, "utf-8")
    out, err = cli(command, status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert re.search(message, err), err
    assert sorted(os.listdir()) == ["bad", "model.npz", "train.csv"]


def test_an_interrupt_leaves_the_earlier_output(tmp_path, monkeypatch, capfd, request):
    monkeypatch.chdir(tmp_path)
    bj.save("model.npz", bj.gaussian([[0.0], [1.0]], 1.0, covariance_type="tied_spherical"))
    np.save("rows.npy", np.zeros((100_000, 1), np.uint8))
    (tmp_path / "out.csv").write_text("earlier")

    def terminate_once_a_draft_has_rows(*arguments, original=score.confusion_rows):
        if any(draft.stat().st_size for draft in tmp_path.glob(".*.part")):
            signal.raise_signal(signal.SIGTERM)
        return original(*arguments)

    # Should the command not handle the signal, it must fail this test rather than end the process.
    request.addfinalizer(
        functools.partial(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_IGN))
    )
    monkeypatch.setattr(score, "confusion_rows", terminate_once_a_draft_has_rows)
    monkeypatch.setattr(deciding, "CHUNK_CELLS", 3 * 64)
    monkeypatch.setattr(sys, "argv", ["bayes-jax", "score", "model.npz", "rows.npy", "-o", "out.csv"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(Path(bj.__file__).with_name("__main__.py")), run_name="__main__")
    assert capfd.readouterr().err == "bayes-jax: error: Interrupted.\n"
    assert stopped.value.code == 130
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert sorted(os.listdir()) == ["model.npz", "out.csv", "rows.npy"]


def test_info_prints_the_kernel_report_without_any_extra(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "bayes_jax._cli.info", raising=False)
    for name in ("pyarrow", "tqdm", "sklearn"):
        monkeypatch.setitem(sys.modules, name, None)
    assert cli("info") == (f"{bj.kernel_info()}\n", "")


def test_the_demo_names_the_extra_that_it_needs(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert cli("demo", status=1)[1] == "bayes-jax: error: This needs sklearn: pip install 'bayes-jax[demo]'\n"


def test_help_has_examples_and_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bayes_jax", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "bayes-jax fit train.csv" in result.stdout
    assert not re.search(r"\| +(jax|numpy|pyarrow)$", result.stderr, re.MULTILINE)


def test_priors_name_classes_that_have_commas_or_equals_signs(cli):
    names = np.array(["<=50K", "high, rising", "x"])
    FLOWERS[["width"]].assign(income=names[Y]).to_csv("train.csv", index=False)
    cli("fit train.csv --label income -o model.npz --priors", "high, rising=0.2,x=0.3,<=50K=0.5")
    assert_allclose(bj.load("model.npz").priors, [0.5, 0.2, 0.3], rtol=1e-6)
