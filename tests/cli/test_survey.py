"""Which columns and rows of a table are taken for data. Nothing here is fitted."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bayes_jax._cli.arguments import build_parser
from bayes_jax._cli.options import open_cells
from bayes_jax._tables import survey
from tests.cli.samples import X, write

pytestmark = pytest.mark.usefixtures("cli", "small_batches")
COUNT = np.arange(150)
SHUFFLED = COUNT * 7 % 150
WORDS = np.array([f"{chr(97 + k % 26)}{'z' * (k // 26)} y" for k in COUNT])


def opened(path):
    return open_cells(build_parser().parse_args(["score", "model.npz", path]), [])


def surveyed(path):
    """How the second column is taken: its categories, why it is left out, or "numbers"."""
    column = survey.survey(opened(path), 0, [1], (), (), lambda *_: None)[1][1]
    return column.categories if column.is_categorical else column.why_left_out or "numbers"


COLUMNS = {
    "a counter": ("n", COUNT + 1, "counts the rows"),
    "a short counter": ("x", COUNT[:20], "counts the rows"),
    "a falling counter": ("x", COUNT[::-1], "counts the rows"),
    "a counter with an offset": ("loan", COUNT + 1001, "counts the rows"),
    "a shuffled counter": ("index", SHUFFLED, "counts the rows"),
    "a named counter in a small table": ("No.", COUNT[:6] + 1, "counts the rows"),
    "an ID": ("PassengerId", 7 * SHUFFLED, "an ID"),
    "an ID that recurs": ("patient_id", COUNT // 5, "an ID"),
    "an ID in a small table": ("id", [17, 4, 9, 30], "an ID"),
    "an ID of numerals and words": ("id", [*COUNT[:99], "x7"], "an ID"),
    "a padded counter": ("x", [f"{k:04}" for k in COUNT], "seldom repeats"),
    "free text": ("message", WORDS[COUNT % 139], "seldom repeats"),
    "years": ("x", COUNT + 1870, "numbers"),
    "days": ("day", COUNT + 1, "numbers"),
    "a short range": ("x", COUNT[:60] + 18, "numbers"),
    "a small table": ("dose", COUNT[:12] + 1, "numbers"),
    "a sorted measurement": ("x", np.sort(X[:, 0] * 10).round(), "numbers"),
    "one that starts as a counter": ("x", np.r_[COUNT, 149, 160], "numbers"),
    "a counter that lost rows": ("x", np.delete(COUNT, [3, 50, 51]), "counts the rows"),
    "a run-on ID": ("customerid", 1000 + 7 * COUNT, "an ID"),
    "a numbered ID": ("ID2", 5 + 2 * COUNT, "an ID"),
    "ranks": ("rank", SHUFFLED, "numbers"),
    "an index that recurs": ("index", COUNT % 40, "numbers"),
    "a name that ends in id": ("Acid", 7 * COUNT, "numbers"),
    "an inner diameter": ("ID", X[:, 0], "numbers"),
    "zeros and fractions": ("x", ["0", "0.5", "10", "0.25"] * 9, "numbers"),
    "padded fractions": ("x", ["007", "012"] * 60 + ["003.5"], "numbers"),
    "a few IDs": ("store_id", COUNT % 3 + 5, (5, 6, 7)),
    "words that recur": ("x", WORDS[COUNT % 75], tuple(sorted(WORDS[:75]))),
    "words in a small table": ("x", WORDS[:8], tuple(WORDS[:8])),
    "a late leading zero": ("x", ["10115"] * 149 + [" 01067"], ("01067", "10115")),
    "codes with and without letters": ("x", ["01067", "10115", "K1A"] * 9, ("01067", "10115", "K1A")),
}


@pytest.mark.parametrize("case", COLUMNS)
def test_how_a_column_is_taken(case):
    name, values, expected = COLUMNS[case]
    pd.DataFrame({"kind": "a", name: values}).to_csv("rows.csv", index=False)
    assert surveyed("rows.csv") == expected


def test_text_beyond_the_limit_of_categories_is_left_out_if_it_seldom_repeats(monkeypatch):
    monkeypatch.setattr(survey, "MAX_CATEGORIES", 50)
    pd.DataFrame({"kind": "a", "x": WORDS}).to_csv("rows.csv", index=False)
    assert surveyed("rows.csv") == "seldom repeats"


@pytest.mark.parametrize("values", [[30, 10], ["1.5", "2.5"]])
def test_a_dictionary_of_numbers_is_categorical(values):
    pq.write_table(pa.table({"kind": ["a", "a"], "x": pa.array(values).dictionary_encode()}), "rows.parquet")
    assert surveyed("rows.parquet") == tuple(sorted(values))


def rows_read(path):
    body = opened(path)
    counts = [sum(len(batch[1]) for batch in body.batches([1])) for _ in range(2)]
    assert counts[0] == counts[1]
    return counts[0]


@pytest.mark.parametrize(
    ("last", "is_data"),
    [
        ("Total,876.5,458.6", False),
        ("Grand total:,877,", False),
        ("Mean,5.8,3.1", False),
        (",876.5,458.6", False),
        ("x,876.5,458.6", False),
        ("Total,7.1,2.2", True),
        ("x,5.84,3.06", True),
        ("x,800,400", True),
    ],
)
def test_a_last_row_is_left_out_if_it_sums_up_the_others(last, is_data):
    text = "name,u,v\n" + "".join(f"a,{u},{v}\n" for u, v in X[:, :2]) + f"{last}\n,,\n"
    write(text)
    write(text.replace(",", ";").replace(".", ","), "german.csv")
    assert rows_read("rows.csv") == rows_read("german.csv") == 150 + is_data


def test_totals_in_parquet_are_left_out():
    pd.DataFrame(np.r_[X, X.sum(axis=0, keepdims=True)]).add_prefix("x").to_parquet("rows.parquet")
    assert rows_read("rows.parquet") == 150


@pytest.mark.parametrize(
    "text", ["a,1,1\nb,2,2\nc,3,3\n", "a,1,7\nb,9,7\nAll,2,7\n", "Sum,1,1\nb,1,1\nSum,2,2\n"]
)
def test_rows_that_look_like_totals_by_chance_stay(text):
    write(f"name,u,v\n{text}")
    assert rows_read("rows.csv") == 3


def test_totals_that_do_not_add_up_are_refused():
    write("name,u,v\na,1,2\nb,3,4\nTotal,40,60\n")
    with pytest.raises(ValueError, match=re.escape("line 4 has 'Total'") + ".*delete it.*move it up"):
        rows_read("rows.csv")
