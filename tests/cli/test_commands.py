"""`score`, `report`, `demo`, `info` and the help."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

import bayes_jax as bj
from bayes_jax._cli import demo, held_out
from bayes_jax._families.gaussian.fitter import GaussianFitter
from bayes_jax._validation import outlier_levels
from tests.cli.samples import FLOWERS, GAPPY, SPECIES, X, Y, table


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


def test_the_commands_of_the_manual_run(cli, no_bounds, tmp_path, monkeypatch):
    monkeypatch.setattr(
        held_out,
        "default_candidates",
        lambda *_: [GaussianFitter(shrinkage="auto"), GaussianFitter(shrinkage="auto", pooling=0.5)],
    )
    monkeypatch.setattr(outlier_levels, "NUM_LEVELS", len(outlier_levels.FIRST_LEVELS))
    monkeypatch.setattr(demo, "run", lambda _: None)  # It has a test of its own.
    root = Path(__file__).parents[2]
    text = (root / "README.md").read_text("utf-8") + (root / "docs/command-line.md").read_text("utf-8")
    rows = pd.DataFrame(
        {"id": range(150), "length": X[:, 0], "width": X[:, 1], "state": np.where(Y, "ill", "well")}
    )
    rows.to_csv("train.csv", index=False)
    rows.to_parquet("rows.parquet")
    (tmp_path / "days").mkdir()
    rows[:100].to_csv("days/monday.csv", index=False)
    rows[100:].to_csv("days/tuesday.csv", index=False)
    (tmp_path / "costs.csv").write_text(re.findall(r"```text\n(.*?)```", text, re.DOTALL)[0])
    for command in re.findall(r"^bayes-jax (.*)", text, re.MULTILINE):
        cli("", *shlex.split(command, comments=True))
    assert len(pd.read_csv("decisions.csv")) == 150
    assert [len(pd.read_csv(f"decisions/{day}.csv")) for day in ("monday", "tuesday")] == [100, 50]


def test_reports(cli, fitted):
    report = json.loads(cli("report model.npz train.csv --label species --json")[0])
    decisions = table(cli("score model.npz train.csv")[0]).decision
    assert_array_equal(report["test"]["counts"][:3], metrics.confusion_matrix(SPECIES, decisions).T)
    assert_allclose(report["test"]["expected_cost"], 1 - metrics.accuracy_score(SPECIES, decisions))
    assert_allclose(report["error_bounds"]["upper"], bj.error_bounds(fitted).upper)
    assert_allclose(report["test"]["baseline"]["expected_cost"], 2 / 3)
    cautious = json.loads(cli("report model.npz train.csv --label species --json --reject-cost 0.25")[0])
    assert cautious["test"]["baseline"] == {"action": "reject", "expected_cost": pytest.approx(0.25)}
    text = cli("report model.npz train.csv --label species")[0]
    assert all(part in text for part in ("versicolor / virgínica", "errs on at least", "precision"))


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
