"""Runs the command line in the test's own process and folder."""

import contextlib
import dataclasses
import io
import shutil

import pytest

import bayes_jax as bj
from bayes_jax._cli import report
from bayes_jax._cli.main import main
from bayes_jax._tables import readers
from tests.cli.samples import GAPPY


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd, auto):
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
    with bj.kernels("auto"), contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        assert main(["fit", "train.csv", "--label", "species", "--drop", "id", "-o", "model.npz"]) == 0
    return folder


@pytest.fixture
def fitted(cli, fitted_folder):
    """Copies `train.csv` and its `model.npz` into the test's folder."""
    shutil.copytree(fitted_folder, ".", dirs_exist_ok=True)
    return bj.load("model.npz")


@pytest.fixture
def small_batches(monkeypatch):
    """Makes a file of a few hundred rows come in several batches."""
    for name, value in {"TEXT_BLOCK_BYTES": 256, "SAMPLE_BYTES": 256, "BATCH_CELLS": 200}.items():
        monkeypatch.setattr(readers, name, value)
    monkeypatch.setattr(readers, "MIN_BATCH_ROWS", 1)


@pytest.fixture
def two_features(cli):
    """Saves as `model.npz` a model whose decision is 0 near u = 0, and 1 near u = 4 or without u."""
    model = bj.gaussian([[0.0, 0.0], [4.0, 0.0]], 1.0, [0.3, 0.7], covariance_type="tied_spherical")
    bj.save("model.npz", dataclasses.replace(model, feature_names=("u", "v")))


@pytest.fixture
def no_bounds(monkeypatch):
    """Leaves the error bounds out of `report`, since they take seconds to compile for each kind of model."""
    monkeypatch.setattr(report, "MAX_PAIR_WORK", -1)
