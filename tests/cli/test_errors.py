"""Errors are one line that names the cause, and the limits are as the manual states them."""

import os
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_jax as bj
from bayes_jax._cli import fit_settings
from bayes_jax._inputs.schema import MAX_CATEGORIES
from bayes_jax._tables import readers, shutdown
from tests.cli.samples import table, write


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
        ("score model.npz bad", "PK\3\4\0\0", "Save a spreadsheet as CSV"),
        ("score model.npz bad", "% Iris\n\n@RELATION iris\n@ATTRIBUTE u REAL\n@DATA\n1\n", "ARFF.*as CSV"),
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
    ids=range(25),
)
def test_errors_are_one_line(command, content, message, cli, fitted, tmp_path):
    (tmp_path / "bad").write_text(content, "utf-8")
    out, err = cli(command, status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert re.search(message, err), err
    assert sorted(os.listdir()) == ["bad", "model.npz", "train.csv"]


@pytest.mark.parametrize("name", ["covariance_type", "reject_cost", "min_margin must be 0", "two  spaces"])
def test_an_error_leaves_the_users_text_alone(name, cli):
    write(f"{name},y,k\n1,2,a\n1,5,a\n1,3,a\n2,2,b\n3,1,b\n5,5,b\n", "outlier_level")
    error = cli("fit outlier_level --label kind -o m", status=1)[1]
    assert f"outlier_level has no column 'kind'. Its columns are {name!r}" in error
    error = cli("fit outlier_level --label k -o m", status=1)[1]
    assert re.search(f"column {name!r} is constant.*--shrinkage auto.*simpler --covariance-type", error)


def test_a_table_may_have_more_than_ten_thousand_columns(cli, rng):
    x = rng.integers(0, 99, (4, 10_001))
    pd.DataFrame(x).add_prefix("gene ").assign(kind=list("aabb")).to_csv("rows.csv", index=False)
    cli("fit rows.csv --label kind -o model.npz --covariance-type tied_spherical")
    assert_allclose(bj.load("model.npz").means, x.reshape(2, 2, -1).mean(axis=1))


def test_a_model_with_too_many_parameters_is_refused(cli, monkeypatch):
    monkeypatch.setattr(fit_settings, "MAX_PARAMETERS", 7)
    write("u,v,kind\n1,2,a\n2,5,b\n")
    error = cli("fit rows.csv --label kind -o model.npz", status=1)[1]
    assert "8 parameters; the limit is 7. Pass --covariance-type diag" in error


def test_too_many_columns_are_refused(cli):
    np.save("rows.npy", np.zeros((1, readers.MAX_COLUMNS + 1), np.int8))
    assert "65,537 columns; the limit is 65,536" in cli("fit rows.npy --label 0 -o m", status=1)[1]


@pytest.mark.parametrize(("label", "message"), [("k", "65,536 categories"), ("x", "65,536 classes")])
def test_too_many_values_are_refused_before_the_end_of_the_file(label, message, cli, monkeypatch):
    monkeypatch.setattr(readers, "TEXT_BLOCK_BYTES", 2**18)
    rows = "".join(f"w{row},a\n" for row in range(MAX_CATEGORIES + 1))
    write(f"x,k\nw0,a\n{rows}{rows}a,ragged,line\n")
    assert message in cli(f"fit rows.csv --label {label} --categorical x -o m", status=1)[1]


def test_a_row_that_is_too_long_is_named(cli, two_features, small_batches):
    start = "id,u,v\n" + "a,0,0\n" * 100
    write(f"{start}{'x' * 250},0,0\n")
    assert len(table(cli("score model.npz rows.csv")[0])) == 101
    write(f"{start}{'x' * 600},0,0\n")
    assert "line 102 is over the limit of 256 bytes" in cli("score model.npz rows.csv", status=1)[1]


def test_arrow_lets_go_of_a_half_read_table_before_the_exit(cli, two_features, small_batches):
    write("u,v\n" + "0,0\n" * 200 + "oops,0\n" + "0,0\n" * 20_000)
    assert "line 202" in cli("score model.npz rows.csv -o out.csv", status=1)[1]
    assert shutdown.wait_for_arrow()
