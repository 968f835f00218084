"""Several files as one table, and a folder of outputs in which a stopped run goes on."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_jax as bj
from bayes_jax._cli import score

ROWS = pd.DataFrame({"id": range(60), "u": np.linspace(-1, 5, 60), "v": np.arange(60) % 7 / 3})
DECISIONS = np.where(ROWS["u"] > 2 - np.log(7 / 3) / 4, 1, 0)


@pytest.fixture
def hive(two_features):
    ROWS.assign(day=ROWS["id"] // 20).to_parquet(
        "rows", partition_cols=["day"], basename_template="part{i}.parquet"
    )


def write_days():
    """The second has its columns in another order, and the first a row of totals."""
    Path("days").mkdir()
    table = ROWS.assign(kind=np.where(DECISIONS, "high", "low"))
    totals = pd.DataFrame(
        [{"id": "Total", "u": table["u"][:20].sum(), "v": table["v"][:20].sum(), "kind": "low"}]
    )
    pd.concat([table[:20], totals]).to_csv("days/1.csv", index=False)
    table[20:40].iloc[:, ::-1].to_csv("days/2.csv", index=False)
    table[40:].to_csv("days/10.csv.gz", index=False)
    return table


@pytest.mark.parametrize("files", ["days/*", "days/1.csv days/2.csv days/10.csv.gz days/1.csv"])
def test_text_files_are_one_table(cli, two_features, files):
    table = write_days()
    _, remarks = cli(f"score model.npz {files} --keep id -o out.csv")
    assert pd.read_csv("out.csv")[["id", "decision"]].T.to_numpy().tolist() == [
        list(range(60)),
        list(DECISIONS),
    ]
    assert "last row of days/1.csv" in remarks
    cli(f"fit {files} --label kind --drop id -o fitted.npz")
    expected = bj.fit_gaussian(table[["u", "v"]], table["kind"]).means
    assert_allclose(bj.load("fitted.npz").blocks[0].model.means, expected, rtol=1e-5)


def test_an_error_names_the_file_and_its_line(cli, two_features):
    Path("a.csv").write_text("u,v\n1,2\n3,4\n")
    Path("b.csv").write_text("u,v\n1,2\n3,oops\n")
    Path("c.csv").write_text("u,w\n1,2\n")
    assert "b.csv, line 3" in cli("score model.npz a.csv b.csv", status=1)[1]
    assert "than a.csv: only one has ['w', 'v']" in cli("score model.npz a.csv c.csv", status=1)[1]
    assert "No file matches d*.csv" in cli("score model.npz d*.csv", status=1)[1]


def test_a_folder_mirrors_the_parts(cli, hive):
    cli("score model.npz rows --keep id,day -o out/")
    assert sorted(path.relative_to("out").as_posix() for path in Path("out").rglob("*.parquet")) == [
        f"day={day}/part0.parquet" for day in range(3)
    ]
    found = pd.read_parquet("out")
    assert found["decision"].astype(int).tolist() == list(DECISIONS)
    assert found["day"].astype(int).tolist() == (ROWS["id"] // 20).tolist()


def test_a_stopped_run_goes_on_and_keeps_one_review_threshold(cli, hive, monkeypatch):
    command = "score model.npz rows --keep id --review-rate 0.2 -o"
    cli(command, "whole.parquet")
    write = score._Scorer.write

    def until_the_second(self, decider, output, *rest):
        if "day=1" in output:
            raise KeyboardInterrupt
        write(self, decider, output, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(score._Scorer, "write", until_the_second)
        cli(command, "out/", status=130)
    assert "1 of the 3 parts were done" in cli(command, "out")[1]
    pd.testing.assert_frame_equal(
        pd.read_parquet("out").drop(columns="day"), pd.read_parquet("whole.parquet")
    )


def test_a_changed_part_is_scored_again_and_another_run_is_refused(cli, hive):
    cli("score model.npz rows -o out/")
    ROWS[-5:].to_parquet("rows/day=0/part0.parquet")
    assert "Scored 5 rows" in cli("score model.npz rows -o out/")[1]
    assert "differed in its reject-cost" in cli("score model.npz rows --reject-cost 0.1 -o out/", status=1)[1]
    bj.save("model.npz", bj.with_priors(bj.load("model.npz"), [0.5, 0.5]))
    assert "differed in its model" in cli("score model.npz rows -o out/", status=1)[1]
    assert "overlaps the input" in cli("score model.npz rows -o rows/out/", status=1)[1]
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    assert "holds other files" in cli("score model.npz rows -o mine", status=1)[1]


@pytest.mark.parametrize("part", ["rows/day=1", "rows/day=1/part0.parquet"])
def test_one_partition_has_its_folders_columns_on_request(cli, hive, part):
    cli(f"score model.npz {part} --keep day -o out.csv")
    assert pd.read_csv("out.csv")["day"].tolist() == [1] * 20
    ROWS[20:40].assign(kind=DECISIONS[20:40]).to_parquet("rows/day=1/part0.parquet")
    assert bj.fit_gaussian(bj.open_table(part, drop=["id"]), "kind").feature_names == ("u", "v")


def test_a_folder_that_was_swapped_in_is_scored_and_stale_outputs_are_named(cli, hive):
    Path("newer/day=0").mkdir(parents=True)
    ROWS[-5:].to_parquet("newer/day=0/part0.parquet")
    cli("score model.npz rows -o out/")
    Path("rows").rename("older")
    Path("newer").rename("rows")
    remarks = cli("score model.npz rows -o out/")[1]
    assert "Scored 5 rows" in remarks
    assert "also holds ['out/day=1/part0.parquet'" in remarks


@pytest.mark.parametrize(
    ("pattern", "rows"), [("rows/**", 60), ("rows/**/*.parquet", 60), ("rows/day=1/*", 20)]
)
def test_a_pattern_passes_over_a_writers_leftovers(cli, hive, pattern, rows):
    Path("rows/_temporary").mkdir()
    ROWS.to_parquet("rows/_temporary/part.parquet")
    Path("rows/day=1/_SUCCESS").touch()
    assert f"Scored {rows} rows" in cli(f"score model.npz {pattern} -o out.csv")[1]


def test_a_pattern_may_match_more_folders_later(cli, two_features):
    for day in "a", "b":
        Path(f"days/{day}").mkdir(parents=True)
        ROWS.to_csv(f"days/{day}/rows.csv", index=False)
        assert "Scored 60 rows" in cli("score model.npz days/** -o out/")[1]
    assert Path("out/b/rows.csv").read_text() == Path("out/a/rows.csv").read_text()
