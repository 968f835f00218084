"""Dask collections give the model and the scores of all their rows."""

import functools
import os
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import jax
import numpy as np
import pandas as pd
import pytest
from dask.distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from tests.families import KEY, ROWS, case

pytestmark = pytest.mark.usefixtures("auto")

PART = 64


def by_class(name, gaps=False):
    """Sorted rows, so that most parts lack a class."""
    order = np.argsort(case(name).y, kind="stable")
    return np.float32(case(name).gappy if gaps else case(name).x)[order], case(name).y[order]


def lazy(array):
    return da.from_array(array, (PART, 1)[: array.ndim])


FITS = {
    "Gaussian": ("dense", bj.fit_gaussian, False),
    "EM with gaps": ("dense", functools.partial(bj.fit_gaussian, missing=True), True),
    "noise": ("dense", functools.partial(bj.fit_gaussian, noise=bj.gaussian_noise(0.3)), False),
    "low rank": ("dense", functools.partial(bj.fit_gaussian, covariance_type="low_rank", rank=1), False),
    "mixture": ("mixture", functools.partial(bj.fit_mixture, num_components=2, key=KEY), False),
    "predictive": ("dense", bj.fit_predictive, False),
    "bins": ("dense", functools.partial(bj.fit_independent, binned=[1], num_bins=3), False),
    "tree": ("tree", functools.partial(bj.fit_tree, num_bins=3, smoothing=5.0), False),
    "Bernoulli": ("Bernoulli", bj.fit_bernoulli, False),
    "categorical": ("categorical", bj.fit_categorical, False),
    "multinomial": ("multinomial", bj.fit_multinomial, False),
    "Poisson": ("Poisson", bj.fit_poisson, False),
}


def assert_alike(found, expected, x):
    assert (found.labels, found.feature_names, found.categories) == (
        expected.labels,
        expected.feature_names,
        expected.categories,
    )
    assert_allclose(bj.log_discriminant(found, x), bj.log_discriminant(expected, x), atol=1e-4)


@pytest.mark.parametrize("name", FITS)
def test_a_fit_gives_the_model_of_all_rows(name):
    family, fit, gaps = FITS[name]
    x, y = by_class(family, gaps)
    assert_alike(fit(lazy(x), lazy(y)), fit(x, y), case(family).x)


def table():
    x, y = by_class("dense")
    color = np.array(["red", "green", "blue"])[(y + (np.arange(ROWS) % 5 == 0)) % 3]
    columns = {"u": x[:, 0], "color": color, "v": x[:, 1], "kind": np.array(list("cab"))[y]}
    return pd.DataFrame(columns | {"weight": np.linspace(0.01, 0.03, ROWS)}, np.arange(ROWS) * 2)


def fit_table(frame):
    return bj.fit_independent(frame[["u", "color", "v"]], frame["kind"], weights=frame["weight"])


def test_the_parts_of_a_frame_agree_on_categories_and_on_the_scale_of_weights():
    frame = dd.from_pandas(table(), npartitions=4)
    assert_alike(bj.fit_independent(frame, "kind", weights="weight"), fit_table(table()), table())
    is_kept = frame["weight"] >= table()["weight"].iloc[PART]  # It leaves the first part empty.
    assert_alike(fit_table(frame[is_kept]), fit_table(table()[PART:]), table()[PART:])


def test_a_parquet_folder_is_read_whole_though_the_survey_takes_few_columns(tmp_path):
    dd.from_pandas(table(), npartitions=4).to_parquet(tmp_path)
    found = bj.fit_gaussian(dd.read_parquet(tmp_path)[["u", "v", "kind"]], "kind")
    assert_alike(found, bj.fit_gaussian(table()[["u", "v"]], table()["kind"]), table())


def test_scores_are_lazy_and_keep_the_index():
    model, reads = fit_table(table()), []
    frame = dd.from_pandas(table(), npartitions=4)
    frame = frame.map_partitions(lambda part: reads.append(len(part)) or part, meta=frame._meta)
    found, expected = bj.classify(model, frame, posterior=True), bj.classify(model, table(), posterior=True)
    assert not reads
    labels, logs = dask.compute(bj.to_labels(model, found.action), found.log_posterior)
    assert len(reads) == 4
    assert labels.index.equals(table().index)
    assert labels.tolist() == bj.to_labels(model, expected.action).tolist()
    assert_allclose(logs[["a", "b", "c"]], expected.log_posterior, atol=1e-5)


def test_an_array_of_unknown_length_is_fitted_and_scored():
    frame = dd.from_pandas(table(), npartitions=4)
    x, y = frame[["u", "v"]].to_dask_array(), (frame["kind"] == "a").astype(int).to_dask_array()
    model = bj.fit_gaussian(x, y)
    assert_alike(model, bj.fit_gaussian(x.compute(), y.compute()), x.compute())
    assert_allclose(bj.posterior(model, x).compute(), bj.posterior(model, x.compute()), atol=1e-6)


def test_each_part_has_its_own_random_numbers():
    drawn = bj.sample_features(case("dense").model, lazy(np.full((ROWS, 2), np.nan)), KEY, 2)
    assert len(np.unique(drawn[:, 0, 0].compute())) == ROWS
    assert_array_equal(drawn.compute(), drawn.compute())


def test_bad_arguments_are_refused_at_once_and_a_bad_row_is_named():
    x, y = by_class("dense", gaps=False)
    model = case("dense").model
    with pytest.raises(ValueError, match="must share their priors, noise"):
        bj.decide(model, lazy(x), noise=bj.gaussian_noise(abs(x)))
    with pytest.raises(ValueError, match=r"must have shape \(..., 2\)"):
        bj.decide(model, lazy(x[:, :1]))
    with pytest.raises(ValueError, match="y must have the shape of the rows"):
        bj.fit_gaussian(lazy(x), lazy(y[1:]))
    with pytest.raises(ValueError, match="nan in row 200"):
        bj.fit_gaussian(lazy(np.where(np.arange(ROWS)[:, None] == 200, np.nan, x)), y)


@pytest.fixture
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    # Even with no dashboard, a scheduler serves HTTP, by default on a port that a second test would want too.
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        # A worker would try to reach one that was killed for half a minute.
        dask.config.set({"distributed.comm.timeouts.connect": "3s"}),
        LocalCluster(n_workers=2, processes=True, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def dying_once(block, marker, block_id=None):
    if block_id[0] == 2 and not Path(marker).exists():
        Path(marker).touch()
        os._exit(1)
    return block


def test_a_worker_that_is_killed_changes_no_result(client, tmp_path):
    x, y = by_class("dense", gaps=True)
    fit = functools.partial(bj.fit_gaussian, missing=True, tolerance=0.01)

    def fatal(name):
        return lazy(x).rechunk({1: -1}).map_blocks(dying_once, str(tmp_path / name), meta=x[:0])

    found = fit(fatal("fit"), y)
    scores = bj.posterior(found, fatal("score"), missing=True).compute()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fit", "score"]
    with dask.config.set(scheduler="synchronous"):
        expected = fit(lazy(x), y)
        assert_array_equal(found.covariances, expected.covariances)
        assert_array_equal(scores, bj.posterior(expected, lazy(x), missing=True).compute())


def test_workers_take_the_callers_precision_and_the_model_is_one_task(client):
    x, y = by_class("mixture")
    x = np.float64(x)
    with jax.enable_x64(True):
        model = bj.fit_mixture(lazy(x), y, 2, KEY, max_steps=3, return_info=True)[0]
        scores = bj.log_likelihood(model, lazy(x))
        expected = bj.log_likelihood(bj.fit_mixture(x, y, 2, KEY, max_steps=3, return_info=True)[0], x)
    assert sum("bayes-jax-job" in str(key) for key in scores.dask) == 1
    assert_allclose(client.compute(scores).result(), expected, rtol=1e-9)
