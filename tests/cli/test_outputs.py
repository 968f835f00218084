"""What the commands write, and what they refuse to write over."""

import contextlib
import errno
import functools
import io
import os
import re
import runpy
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_jax as bj
from bayes_jax._cli import deciding, score
from tests.cli.samples import X, Y, table, write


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


@pytest.mark.parametrize("name", [name for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)])
def test_an_interrupt_leaves_the_earlier_output(name, tmp_path, monkeypatch, capfd, request):
    monkeypatch.chdir(tmp_path)
    bj.save("model.npz", bj.gaussian([[0.0], [1.0]], 1.0, covariance_type="tied_spherical"))
    np.save("rows.npy", np.zeros((100_000, 1), np.uint8))
    (tmp_path / "out.csv").write_text("earlier")
    number = getattr(signal, name)

    def terminate_once_a_draft_has_rows(*arguments, original=score.confusion_rows):
        if any(draft.stat().st_size for draft in tmp_path.glob(".*.part")):
            signal.raise_signal(number)
        return original(*arguments)

    # Should the command not handle the signal, it must fail this test rather than end the process.
    request.addfinalizer(functools.partial(signal.signal, number, signal.signal(number, lambda *_: None)))
    monkeypatch.setattr(score, "confusion_rows", terminate_once_a_draft_has_rows)
    monkeypatch.setattr(deciding, "CHUNK_CELLS", 3 * 64)
    monkeypatch.setattr(sys, "argv", ["bayes-jax", "score", "model.npz", "rows.npy", "-o", "out.csv"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(Path(bj.__file__).with_name("__main__.py")), run_name="__main__")
    assert capfd.readouterr().err == "bayes-jax: error: Interrupted.\n"
    assert stopped.value.code == 130
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert sorted(os.listdir()) == ["model.npz", "out.csv", "rows.npy"]


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs hangups")
def test_a_hangup_stays_ignored_under_nohup(cli, two_features, monkeypatch, request):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request.addfinalizer(functools.partial(signal.signal, signal.SIGHUP, earlier))
    monkeypatch.setattr(score, "check_output", lambda *_: signal.raise_signal(signal.SIGHUP))
    write("u,v\n0,0\n")
    assert table(cli("score model.npz rows.csv")[0]).decision.tolist() == [0]


def test_closed_streams_lose_only_the_messages(cli, two_features):
    write("u,v\n0,0\n4,0\n")
    expected = cli("score model.npz rows.csv")[0]
    with contextlib.redirect_stderr(None):
        assert cli("score model.npz rows.csv") == (expected, "")
    with contextlib.redirect_stderr(None), contextlib.redirect_stdout(None):
        cli("score model.npz rows.csv -o out.csv")
    assert Path("out.csv").read_text() == expected
    with contextlib.redirect_stdout(None):
        assert "Standard output is closed" in cli("score model.npz rows.csv", status=1)[1]


def test_a_label_that_the_locale_lacks_is_printed_escaped(cli, fitted):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as printed:
        cli("fit train.csv --label species -o model.npz")
    assert rb"virg\xednica" in printed.buffer.getvalue()


def test_only_numbers_may_start_as_a_formula_does(cli, two_features):
    guarded = ["+44 20 7946 0958", "+33 123 456", "+1.555.123.4567", "-1-2", "-1'000", " =1", "＝1", "-"]
    bare = ["-5", "+1", "-2,5", "-1e-3", "-1,234.50", "a=1"]
    pd.DataFrame({"id": guarded + bare, "u": 0, "v": 0}).to_csv("rows.csv", index=False)
    result = table(cli("score model.npz rows.csv --keep id")[0])
    assert result.id.tolist() == [f"'{text}" for text in guarded] + bare


def test_a_name_of_250_bytes_is_written(cli, fitted):
    name = "é" * 123
    cli(f"fit train.csv --label species --drop id -o {name}.npz")
    cli(f"score {name}.npz train.csv -o {name}.csv")
    assert len(pd.read_csv(f"{name}.csv")) == 150


def test_a_model_replaces_only_a_model_or_an_empty_file(cli, fitted):
    shutil.copy("train.csv", "test.csv")
    np.savez("data.npz", x=X)
    command = "fit train.csv --label species --drop id,soil -o"
    for name in ("test.csv", "data.npz"):
        before = Path(name).read_bytes()
        assert f"{name} exists, and is not a model file" in cli(command, name, status=1)[1]
        assert Path(name).read_bytes() == before
    write("", "empty")
    for name in ("model.npz", "empty"):
        cli(command, name)
        assert bj.load(name).num_features == 3


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("command", "failing", "message"),
    [
        ("score model.npz train.csv -o out.csv", "os.fsync", "out.csv cannot be written"),
        ("score model.npz train.csv -o out.parquet", "os.fsync", "out.parquet cannot be written"),
        ("fit train.csv --label species --drop id -o new.npz", "os.fsync", "new.npz cannot be written"),
        (
            "fit train.csv --label species --drop id -o new.npz",
            "tempfile.TemporaryFile",
            "temporary file .*TMPDIR",
        ),
    ],
)
def test_a_full_disk_is_named(command, failing, message, cli, fitted, monkeypatch):
    monkeypatch.setattr(failing, no_space)
    monkeypatch.setattr("bayes_jax._sources.spool.CHUNK_CELLS", 1)
    error = cli(command, status=1)[1]
    assert re.search(message, error)
    assert "No space left on device. Free some space" in error
    assert sorted(os.listdir()) == ["model.npz", "train.csv"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_standard_output_is_named(cli, fitted):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        error = cli("score model.npz train.csv", status=1)[1]
    assert "Standard output cannot be written: No space left" in error
