"""Tables in files, as the rows of the library's fits."""

import functools

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_jax as bj
from bayes_jax._core.disk import temporary_files
from bayes_jax._sources import spool
from bayes_jax._tables import readers
from tests.fitters import batch
from tests.oracles import random_truth, with_gaps

FITS = {
    "gaussian": functools.partial(bj.fit_gaussian, labels=["c", "a", "b"]),
    "gaps": functools.partial(bj.fit_gaussian, missing=True, tolerance=1e-7),
    "noise": functools.partial(bj.fit_gaussian, noise=bj.gaussian_noise(0.1)),
    "low rank": functools.partial(bj.fit_gaussian, covariance_type="low_rank", rank=1),
    "mixture": lambda x, y: bj.fit_mixture(x, y, 1, jax.random.key(0)),
    "predictive": bj.fit_predictive,
    "counts": bj.fit_poisson,
    "mixed": functools.partial(bj.fit_independent, binned=["u"], num_bins=4),
}


@pytest.mark.parametrize("name", FITS)
def test_a_file_in_many_batches_gives_the_fit_of_its_frame(name, tmp_path, monkeypatch, rng, auto):
    x, y = random_truth(rng).rows(rng, 300)
    x = with_gaps(rng, x) if name == "gaps" else np.round(abs(x)) if name == "counts" else x
    frame, kinds = pd.DataFrame(x, columns=list("tuvw")), np.array(list("abc"))[y]
    if name == "mixed":
        frame["w"] = np.where(frame.w > 0, "high", "low")
    frame.assign(kind=kinds).to_parquet(tmp_path / "rows.parquet", row_group_size=64)
    monkeypatch.setattr(spool, "CHUNK_CELLS", 400)
    monkeypatch.setattr(readers, "MIN_BATCH_ROWS", 1)
    found, expected = FITS[name](bj.open_table(tmp_path / "rows.parquet"), "kind"), FITS[name](frame, kinds)
    chex.assert_trees_all_equal_structs(found, expected)
    found, expected = (bj.log_discriminant(model, frame, missing=True) for model in (found, expected))
    assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def test_what_is_left_out_is_said_and_errors_name_the_keywords(tmp_path):
    path = tmp_path / "rows.csv"
    lines = (f"{k};{k % 7},5;{'rb'[k % 3 == 0]};{'xy'[k % 2] * (k > 0)}" for k in range(30))
    path.write_text("\n".join(["id;size;color;kind", *lines]))
    with pytest.warns(UserWarning, match="Left out") as caught:
        model = bj.fit_independent(bj.open_table(path), "kind")
    assert [str(warning.message)[:15] for warning in caught if warning.category is UserWarning] == [
        "Left out 'id', ",
        "Left out 1 rows",
    ]
    assert (model.feature_names, model.categories) == (("size", "color"), (None, ("b", "r")))
    for options, arguments, message in [
        ({}, {}, r"'color' has categories. Use fit_independent, or drop=\['color'\]"),
        ({"numeric": ["color"]}, {}, "line 2: column 'color' holds numbers.* pass missing_values= if"),
        ({"drop": "color"}, {}, "drop must be a list"),
        ({"drop": ["color"]}, {"labels": ["x", "z"]}, r"has \['y'\], which labels lacks"),
        ({}, {"weights": np.ones(30)}, "takes no weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            bj.fit_gaussian(bj.open_table(path, **options), "kind", **arguments)


def test_a_linked_folder_is_not_read_twice_and_flags_are_numbers(tmp_path):
    (tmp_path / "v1").mkdir()
    pd.DataFrame({"flag": [True, False, True], "kind": list("aab")}).to_parquet(tmp_path / "v1" / "0.parquet")
    (tmp_path / "latest").symlink_to(tmp_path / "v1")
    assert_allclose(
        bj.fit_bernoulli(bj.open_table(tmp_path), "kind").probabilities[:, 0], [2 / 4, 2 / 3], 1e-6
    )


def test_a_spool_has_gaps_only_if_its_rows_do(monkeypatch):
    monkeypatch.setattr(spool, "CHUNK_CELLS", 1)
    with temporary_files() as open_file:
        rows = spool.Spool(open_file)
        for value, has_gaps in (1.0, False), (np.nan, True), (2.0, True):
            rows.plus(batch([[value]], [0], missing=True).take(np.arange(1)))
            assert {rows.schema.missing, *(chunk.missing for chunk in rows.batches())} == {has_gaps}
