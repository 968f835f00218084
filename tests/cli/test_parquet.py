"""Parquet files and folders, as pandas, Spark and DuckDB write them."""

import datetime
import decimal
import json
import re
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from tests.cli.samples import FLOWERS, GAPPY, X, Y, table, write


def test_the_index_of_pandas_is_no_feature(cli, rng):
    rows = pd.DataFrame(
        {"u": X[:, 0], "v": X[:, 1], "kind": Y}, pd.Index(rng.permutation(150), name="row_id")
    )
    rows.to_parquet("rows.parquet")
    assert re.search("row_id +left out", cli("fit rows.parquet --label kind -o model.npz")[0])
    assert bj.load("model.npz").feature_names == ("u", "v")
    result = table(cli("score model.npz rows.parquet --keep row_id")[0])
    assert_array_equal(result.row_id, rows.index)
    bj.save("nameless.npz", bj.fit_gaussian(X[:, :2], Y))
    assert_array_equal(table(cli("score nameless.npz rows.parquet --keep kind")[0]).decision, result.decision)
    cli("fit rows.parquet --label kind -o model.npz --numeric row_id")
    assert bj.load("model.npz").feature_names == ("u", "v", "row_id")


def test_decimal_labels_are_integers(cli, no_bounds):
    labels = pa.array(list(map(decimal.Decimal, Y.tolist())), pa.decimal128(38, 18))
    pq.write_table(pa.table({"u": X[:, 0], "v": X[:, 1], "kind": labels}), "rows.parquet")
    cli("fit rows.parquet --label kind -o model.npz")
    assert bj.load("model.npz").labels == (0, 1, 2)
    command = "report model.npz rows.parquet --label kind --json"
    counts = json.loads(cli(command)[0])["test"]["counts"]
    bj.save("model.npz", bj.fit_gaussian(X[:, :2], np.array(list(map(str, labels.to_pylist())))))
    assert json.loads(cli(command)[0])["test"]["counts"] == counts


def test_a_flipped_bit_fails_its_checksum(cli, two_features):
    rows = pa.table({"u": [1.0, 2.0, 3.0], "v": [0.0] * 3})
    pq.write_table(rows, "rows.parquet", compression="none", write_page_checksum=True)
    data = bytearray(Path("rows.parquet").read_bytes())
    write(bytes(data[:-9]), "cut.parquet")
    data[data.index(np.float64(2).tobytes()) + 6] ^= 1
    write(bytes(data), "rows.parquet")
    for name in ("rows.parquet", "cut.parquet"):
        assert re.search(f"{name} is damaged .* again", cli(f"score model.npz {name}", status=1)[1])


def write_parts(parts):
    for name, columns in parts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), name)


def test_the_parts_of_a_folder_come_in_their_natural_order(cli, two_features):
    write_parts({f"rows/data_{k}.parquet": {"id": [k], "u": [4.0 * (k % 2)], "v": [0.0]} for k in range(12)})
    write_parts(
        {"rows/data_12.parquet": {"v": [0], "u": [0], "id": [12.0]}, "rows/_temporary/0/a": {"x": [1]}}
    )
    for name in ("_SUCCESS", ".data_0.parquet.crc"):
        write("", f"rows/{name}")
    cli("score model.npz rows --keep id -o out.parquet")
    result = pd.read_parquet("out.parquet")
    assert (result.id.tolist(), result.decision.tolist()) == (list(range(13)), list("0101010101010"))
    assert "would become a part of rows" in cli("score model.npz rows -o rows/out.parquet", status=1)[1]


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ([None], ["a"], [None, "a"]),
        ([None], [[1]], [None, [1]]),
        ([1], [2.5], [1, 2.5]),
        (np.float32([1]), [0.1], [1, 0.1]),
        ([1], ["a"], ["1", "a"]),
    ],
)
def test_a_kept_column_may_change_its_type_between_parts(first, second, kept, cli, two_features):
    write_parts({f"rows/{k}": {"id": ids, "u": [0], "v": [0]} for k, ids in enumerate([first, second])})
    cli("score model.npz rows --keep id -o out.parquet")
    assert pq.read_table("out.parquet")["id"].to_pylist() == kept


def test_sparks_timestamps_keep_their_year(cli, two_features):
    times = [
        datetime.datetime(9999, 12, 31),
        datetime.datetime(1500, 1, 2),
        datetime.datetime(2024, 1, 2, 3, 4, 5, 6),
    ]
    rows = pa.table({"until": times, "u": [0] * 3, "v": [0] * 3})
    pq.write_table(rows, "rows.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    kept = table(cli("score model.npz rows.parquet --keep until")[0]).until
    assert list(map(datetime.datetime.fromisoformat, kept)) == times


UUIDS = [uuid.UUID(int=k * 2**120 + 255) for k in range(3)]
TYPES = {
    "large_binary": ([b"a", b"b", "é".encode()], (), ["a", "b", "é"]),
    "binary": ([b"\xfe", b"\xff", b"a"], (), ["\\xfe", "\\xff", "a"]),
    "uuid": ([value.bytes for value in UUIDS], (), list(map(str, UUIDS))),
    "json_": (['"a"', "[]", "{}"], (), ['"a"', "[]", "{}"]),
    "decimal32": (list(map(decimal.Decimal, "123")), (5, 0), ["1", "2", "3"]),
}


@pytest.mark.parametrize("name", [name for name in TYPES if hasattr(pa, name)])
def test_labels_features_and_kept_columns_of_rarer_types(name, cli):
    values, parameters, texts = TYPES[name]
    cells = pa.array(values, getattr(pa, name)(*parameters)).take(Y)
    pq.write_table(pa.table({"code": cells, "kind": cells}), "rows.parquet")
    cli("fit rows.parquet --label kind -o model.npz" + " --categorical code" * (name == "decimal32"))
    cli("score model.npz rows.parquet --keep kind -o out.csv")
    result = pd.read_csv("out.csv", dtype=str)
    assert result.decision.tolist() == result.kind.tolist() == [texts[c] for c in Y]
    cli("score model.npz rows.parquet --keep kind -o out.parquet")
    assert pq.read_table("out.parquet")["kind"] == pq.read_table("rows.parquet")["kind"]


def test_the_names_of_subfolders_are_columns(cli, fitted):
    rows = pa.Table.from_pandas(GAPPY, preserve_index=False)
    pq.write_to_dataset(rows, "a=b/parts", ["species", "soil"])
    cli("fit a=b/parts --label species --drop id -o parts.npz")
    expected = table(cli("score model.npz train.csv --keep id")[0])
    result = table(cli("score parts.npz a=b/parts --keep id")[0]).sort_values("id")
    assert_array_equal(result.decision, expected.decision)
    assert_allclose(result.risk, expected.risk, atol=1e-5)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("rows/b.parquet", "b.parquet has other columns than"),
        ("rows/_delta_log/0.checkpoint.parquet", "Delta table"),
        ("rows/notes.txt", "notes.txt is not a Parquet file"),
    ],
)
def test_a_folder_that_is_not_one_table_is_refused(other, message, cli, two_features):
    write_parts({"rows/a.parquet": {"u": [1.0], "v": [1.0]}, other: {"u": [1.0]}})
    if other.endswith(".txt"):
        write("These are the rows of March.", other)
    assert message in cli("score model.npz rows", status=1)[1]


def test_a_column_of_dates_is_named_with_a_remedy(cli):
    FLOWERS[["width", "species"]].assign(day=datetime.date(2024, 3, 1)).to_parquet("rows.parquet")
    error = cli("fit rows.parquet --label species -o model.npz", status=1)[1]
    assert re.search("'day' of rows.parquet .* --drop 'day'", error)
