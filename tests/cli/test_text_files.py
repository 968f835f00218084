"""Text files as people save them."""

import dataclasses
import gzip
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_jax as bj
from bayes_jax._tables.columns import without_numbers
from bayes_jax._tables.csv_layout import TextOptions
from bayes_jax._tables.readers import open_reader
from tests.cli.samples import GAPPY, SPECIES, X, Y, table, write


def saved(**options):
    return GAPPY.to_csv(index=False, **options)


VARIANTS = {
    "semicolons and decimal commas": saved(sep=";", decimal=",").encode(),
    "quoted decimal commas": saved(decimal=",").encode(),
    "thousands": saved(float_format="{:,}".format).encode(),
    "gzipped tabs": gzip.compress(saved(sep="\t").encode()),
    "byte-order mark and CRLF": saved(lineterminator="\r\n").encode("utf-8-sig"),
    "UTF-16": saved(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "CR": saved(lineterminator="\r").encode(),
    "gzip padded with zeros": gzip.compress(saved().encode()) + bytes(512),
    "a header that starts as Parquet does": saved()
    .replace("\n", "\n,")
    .removesuffix(",")
    .join(["PAR1,", ""])
    .encode(),
    "aligned": GAPPY.rename(columns={"sepal length": '"sepal length"'}).to_string(index=False).encode(),
    "title and empty rows": (
        "Flowers, by species\n\nspecies,,,,,\n" + saved().replace("\n07", "\n\n,,,,,\n  \n07")
    ).encode(),
    "spaces and case": saved(header=[f" {name.upper()} " for name in GAPPY])
    .replace("True", " TRUE")
    .encode(),
    "NA": saved(na_rep="NA").encode(),
    "dashes and an index": GAPPY.fillna({"soil": ""}).to_csv(na_rep=" - ").encode(),
    "an index that was saved twice": saved()
    .replace("\n", "\n7,")
    .removesuffix("7,")
    .join(["Unnamed: 0,", ""])
    .encode(),
    "Swiss thousands": saved(sep=";", float_format=lambda value: f"{value:,}".replace(",", "’")).encode(),
    "UTF-16 with no mark": saved().encode("utf-16-be"),
    "a row of dashes": saved().replace("\n", "\n-,[-],-,,---,–\n", 1).encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_save_them(variant, cli, fitted, tmp_path):
    (tmp_path / "other.txt").write_bytes(VARIANTS[variant])
    expected = cli("score model.npz train.csv")[0]
    assert cli("score model.npz other.txt")[0] == expected
    cli("fit other.txt --label species --drop id -o other.npz")
    assert cli("score other.npz train.csv")[0] == expected


def test_late_decimals_words_and_accents(cli, tmp_path, small_batches):
    start = "size;kind\n" + "".join(f"{row % 7};{'ab'[row % 2]}\n" for row in range(1000))
    (tmp_path / "late.csv").write_bytes(f"{start}0,5;é\n\n2,5;é\n".encode())
    cli("fit late.csv --label kind -o model.npz")
    assert (bj.load("model.npz").labels[2], bj.load("model.npz").means[2, 0]) == ("é", 1.5)
    (tmp_path / "late.csv").write_text(f"{start}\noops;a\n")
    for command in ("fit late.csv --label kind -o model.npz", "score model.npz late.csv -o out.csv"):
        assert "line 1003: column 'size' holds numbers, but has 'oops'" in cli(command, status=1)[1]


def test_a_file_with_no_header_keeps_its_first_row(cli, tmp_path):
    bj.save("model.npz", bj.bernoulli([[0.2, 0.5], [0.7, 0.5]]))
    (tmp_path / "rows.csv").write_text(",\n1,NA\n0,true\n,\n-1e30,0\n")
    out, err = cli("score model.npz rows.csv --no-data -1e30")
    assert_allclose(table(out).confidence, [0.5, 7 / 9, 8 / 11, 0.5, 0.5], rtol=1e-5)
    assert "left out" not in err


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


def test_a_row_of_empty_features_has_its_output_row(cli, two_features):
    write("u,v\n0,0\n,\n\n0,0\n")
    out, err = cli("score model.npz rows.csv")
    assert table(out).decision.tolist() == [0, 1, 0]
    assert "which the priors decided: 1." in err
    write("u,v\n0,0\n,\n\n0,oops\n")
    assert "line 5:" in cli("score model.npz rows.csv", status=1)[1]
    write("id,u,v\n1,0,0\n,,\n2,,\n")
    out, err = cli("score model.npz rows.csv")
    assert table(out).decision.tolist() == [0, 1]
    assert "left out: 1." in err


def test_dashes_under_the_header_are_refused_if_they_could_be_gaps(cli, two_features):
    write("u,v\n---,---\n0,0\n-,-\n")
    assert table(cli("score model.npz rows.csv")[0]).decision.tolist() == [0, 1]
    write("u,v\n-,-\n0,0\n-,-\n")
    assert re.search("line 2 has only dashes.* --missing=-$", cli("score model.npz rows.csv", status=1)[1])
    assert table(cli("score model.npz rows.csv --missing=-")[0]).decision.tolist() == [1, 0, 1]


@pytest.mark.parametrize(("delimiter", "value"), [("\t", "2.500"), (";", "2,500"), ("|", "-2.500")])
@pytest.mark.parametrize("order", [1, -1])
def test_thousands_beside_whole_numbers_need_the_decimal_mark(delimiter, value, order, cli, small_batches):
    rows = "".join(f"{cell}{delimiter}a\n" for cell in ([value] * 100 + ["950"] * 100)[::order])
    write(f"u{delimiter}kind\n{rows}")
    command = "fit rows.csv --label kind -o model.npz"
    assert re.search(f"line .*'u' has '{value}'.*--decimal", cli(command, status=1)[1])
    cli(command, "--decimal", "," if "." in value else ".")
    assert bj.load("model.npz").means[0, 0] == (int(re.sub("[.,]", "", value)) + 950) / 2


@pytest.mark.parametrize(
    ("mean", "text", "is_clear"),
    [
        (2500, "u,id\n2.500,1\n", False),
        (2.5, "u,id\n2.500,1\n", True),
        (2.5, "u\tid\n2.500\t1\n3\t2\n", True),
    ],
)
def test_the_model_tells_whether_a_mark_may_be_for_thousands(mean, text, is_clear, cli):
    model = bj.gaussian([[0.0], [mean]], mean**2 / 100, covariance_type="tied_spherical")
    bj.save("model.npz", dataclasses.replace(model, feature_names=("u",)))
    write(text)
    out, err = cli("score model.npz rows.csv", status=int(not is_clear))
    assert table(out).decision[0] == 1 if is_clear else "--decimal" in err


def test_a_mark_that_shows_late_does_not_change_the_earlier_rows(cli, small_batches):
    write("u\tkind\n" + "2.500\ta\n" * 100 + "1.200,5\ta\n")
    assert re.search("line 102.*--decimal", cli("fit rows.csv --label kind -o model.npz", status=1)[1])


@pytest.mark.parametrize("rows_before", [0, 5000])
def test_text_that_is_not_unicode_needs_its_encoding(rows_before, cli, two_features, small_batches):
    write(("id,u,v\n" + "a,0,0\n" * rows_before + "Łódź,0,0\n").encode("cp1250"))
    error = cli("score model.npz rows.csv -o out.csv", status=1)[1]
    assert re.fullmatch(r"bayes-jax: error: rows.csv has b'\\xa3.*not utf-8.*--encoding.*\n", error)
    assert read("id", encoding="cp1250")[-1] == "Łódź"


def read(name, **options):
    """A column of `rows.csv`, as the reader gives it."""
    reader = open_reader("rows.csv", without_numbers([name]), TextOptions(**options))
    return [cell for batch in reader.batches([reader.find(name)]) for cell in batch.popitem()[1].to_pylist()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_letters_survive_the_ends_of_blocks_and_of_the_file(encoding, cli, small_batches):
    write(("u,kind" + "".join(f"\n{2 * row},„Maße“ €€é" for row in range(200))).encode(encoding))
    assert read("kind", encoding=encoding if encoding == "cp1252" else None) == ["„Maße“ €€é"] * 200


@pytest.mark.parametrize("end", ["\r\n", "\r", "\r\r\n"])
def test_a_quoted_line_end_survives_the_end_of_a_block(end, cli, small_batches):
    # A row has an odd length, so over 256 rows a block ends at each of its places.
    note = f"a{end}b".ljust(6, "c")
    write("u,note\r\n" + f'10,"{note}"\r\n' * 300)
    assert read("note") == [note] * 300


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_stray_quote_is_named_whatever_the_line_ends(end, cli, two_features):
    write(end.join(["u,v,id", *["0,0,a"] * 399, '0,0,"b', *["0,0,c"] * 600, ""]))
    assert "line 401 opens a quote" in cli("score model.npz rows.csv", status=1)[1]


def test_a_file_with_no_header_and_words_for_labels_is_fitted_and_scored(cli):
    pd.DataFrame(X[:, :2]).assign(kind=SPECIES).to_csv("iris.data", index=False, header=False)
    cli("fit iris.data --label 2 -o model.npz")
    assert_allclose(bj.load("model.npz").means, X[:, :2].reshape(3, 50, 2).mean(axis=1), rtol=1e-6)
    assert re.search("'0', '1', '2'. .* --drop .* --keep", cli("score model.npz iris.data", status=1)[1])
    kept = table(cli("score model.npz iris.data --keep 2")[0])
    assert kept["2"].tolist() == SPECIES.tolist()
    assert table(cli("score model.npz iris.data --drop 2")[0]).decision.tolist() == kept.decision.tolist()


@pytest.mark.parametrize(
    ("text", "name", "cells"),
    [
        ("p,x,s\ne,x,s\np,b,y\n", "0", ["p", "e", "p"]),
        ("M,0.45,15\nF,0.35,7\nM,0.5,9\n", "0", ["M", "F", "M"]),
        (
            '  18.0   8\t"ford pinto"  \r\n 115.0  10\t"vw"\r\n  9.0 4\t"ford pinto"',
            "2",
            ["ford pinto", "vw", "ford pinto"],
        ),
        ("15.2\t14.8\t1\n14.1\t\t14.5\t2\n13.1\t14.2\t3\n", "2", ["1", "2", "3"]),
        ("   u    v\n" + " 1.5   -2\n" * 200, "v", ["-2"] * 200),
        ("soil type\nred clay\nfine sand\n", "soil type", ["red clay", "fine sand"]),
        ("u, v\n1, 2\n3, 4\n", "u", ["1", "3"]),
        ("u\n1 234\n5 678\n", "u", ["1 234", "5 678"]),
    ],
    ids=range(8),
)
def test_layouts_of_classic_data_sets(text, name, cells, cli, small_batches):
    write(text)
    assert read(name) == cells


def test_a_space_that_is_given_as_the_delimiter_keeps_empty_cells(cli):
    write("u v w\n1  3\n4 5 6\n")
    assert read("v", delimiter=" ") == ["", "5"]


@pytest.mark.parametrize("kept_bytes", [20, 300, -4])
def test_a_file_that_is_cut_off_is_named(kept_bytes, cli, two_features, small_batches):
    write(
        gzip.compress(("u,v\n" + "".join(f"{row},0\n" for row in range(3000))).encode())[:kept_bytes], "a.gz"
    )
    assert re.search(
        "a.gz is damaged or cut off .* again", cli("score model.npz a.gz -o out.csv", status=1)[1]
    )
    assert not Path("out.csv").exists()
