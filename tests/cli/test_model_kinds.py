"""The command line with many classes, wide rows, counts and bins."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from scipy.spatial import distance
from sklearn import metrics, naive_bayes

import bayes_jax as bj
from bayes_jax._cli import report
from bayes_jax._families.binned import fitter
from bayes_jax._sources import spool
from bayes_jax._tables import readers
from tests.cli.samples import X, Y, table, write
from tests.oracles import Truth


def save_table(x, y):
    pd.DataFrame(x).add_prefix("x").assign(kind=y).to_csv("train.csv", index=False)


def posteriors(cli):
    return table(cli("score model.npz train.csv --posteriors")[0]).filter(like="posterior_").to_numpy()


@pytest.mark.parametrize(
    "options",
    [
        {"covariance_type": "low_rank", "rank": 1},
        {"covariance_type": "tied_low_rank", "rank": 1, "mean_rank": 1},
        {"covariance_type": "full", "pooling": 0.5, "mean_rank": "auto"},
    ],
    ids=lambda options: options["covariance_type"],
)
def test_gaussian_options_give_the_librarys_fit(cli, small_batches, options):
    save_table(X, Y)
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    cli(f"fit train.csv --label kind -o model.npz {flags}")
    found, expected = (
        jax.tree.leaves(fitted) for fitted in (bj.load("model.npz"), bj.fit_gaussian(X, Y, **options))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


def test_low_rank_covariances_and_means_are_scored_and_reported(cli):
    save_table(X, Y)
    cli("fit train.csv --label kind -o model.npz --covariance-type tied_low_rank --rank 1 --mean-rank 1")
    model = bj.load("model.npz")
    truth = Truth(
        *(np.asarray(parameter, float) for parameter in (model.means, model.covariances, model.priors)),
        "tied",
    )
    assert_allclose(posteriors(cli), truth.posterior(X), atol=1e-3)
    found = json.loads(cli("report model.npz train.csv --label kind --json")[0])
    assert_allclose(found["test"]["error_rate"], np.mean(truth.posterior(X).argmax(axis=1) != Y))
    distances = distance.cdist(truth.means, truth.means, "mahalanobis", VI=np.linalg.inv(truth.covariances))
    assert_allclose(found["bhattacharyya_distance"], distances**2 / 8, rtol=1e-3)


def test_words_match_scikit_learn(cli, small_batches, monkeypatch, rng):
    monkeypatch.setattr(readers, "TEXT_BLOCK_BYTES", 2**13)
    x = rng.poisson(rng.uniform(0, 2, (3, 60))[Y])
    save_table(x, Y)
    printed = cli("fit train.csv --label kind -o model.npz --multinomial all --smoothing 0.5")[0]
    assert ["(50", "more)", "multinomial"] in [line.split() for line in printed.splitlines()]
    assert_allclose(
        posteriors(cli), naive_bayes.MultinomialNB(alpha=0.5).fit(x, Y).predict_proba(x), atol=1e-4
    )
    assert "no error bounds" in cli("report model.npz train.csv --label kind")[0]


def test_counts_beside_bins_that_are_placed_on_all_rows(cli, small_batches, monkeypatch, rng):
    monkeypatch.setattr(spool, "CHUNK_CELLS", 100)
    counts, skewed = rng.poisson(1.0 + Y), np.sort(rng.lognormal(size=150))
    save_table(np.c_[counts, skewed], Y)
    cli("fit train.csv --label kind -o model.npz --counts x0 --binned all --bins 5 --smoothing 0")
    bins = np.arange(150) // 30
    likelihoods = (
        stats.poisson.pmf(counts[:, None], np.bincount(Y, counts) / 50)
        * pd.crosstab(bins, Y).to_numpy()[bins]
    )
    assert_allclose(posteriors(cli), likelihoods / likelihoods.sum(axis=1, keepdims=True), atol=1e-5)
    assert "errs on at least" in cli("report model.npz train.csv --label kind")[0]
    monkeypatch.setattr(fitter, "SAMPLE_CELLS", 75)
    cli("fit train.csv --label kind -o model.npz --drop x0 --binned x1 --bins 2 --smoothing 0")
    block = bj.load("model.npz").blocks[0].model
    above = skewed >= block.edges[0][0]
    assert 0.35 < above.mean() < 0.65
    assert_allclose(block.probabilities[0][:, 1], np.bincount(Y, above) / 50, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--counts v", "line 3: column 'v' has -1, which --counts cannot take"),
        ("--bernoulli u", "line 3: column 'u' has 2, which --bernoulli cannot take"),
        ("--counts u --binned u", "both --binned and --counts"),
        ("--counts all --binned all", "can take all"),
        ("--bins 4", "needs --binned"),
        ("--rank 1", "--rank needs --covariance-type low_rank"),
        ("--pooling 2", "from 0 to 1"),
        ("--components 2 --mean-rank 1", "does not go with --mean-rank"),
        ("--binned all --pooling 0.5", "the table has none"),
    ],
)
def test_options_that_do_not_fit_are_refused(cli, options, message):
    write("u,v,kind\n1,2,a\n2,-1,a\n3,0,b\n5,1,b\n")
    assert message in cli(f"fit rows.csv --label kind -o model.npz {options}", status=1)[1]


def test_top_classes_stay_text_and_are_empty_for_a_bad_row(cli):
    means = np.array([[0.0], [1.0], [3.0]])
    bj.save("model.npz", bj.gaussian(means, 1.0, covariance_type="tied_spherical", labels=["=a", "b", "c"]))
    write("u\n0.2\ninf\n2.5\n")
    found = table(cli("score model.npz rows.csv --top 2")[0])
    assert found[["top_1", "top_2"]].fillna("").to_numpy().tolist() == [["'=a", "b"], ["", ""], ["c", "b"]]
    expected = np.sort(special.softmax(-((np.array([[0.2], [np.nan], [2.5]]) - means.T) ** 2) / 2, axis=1))
    assert_allclose(found[["top_1_posterior", "top_2_posterior"]], expected[:, :0:-1], rtol=1e-5)
    assert "3 at most" in cli("score model.npz rows.csv --top 4", status=1)[1]


def test_many_classes_are_fitted_scored_and_reported_briefly(cli, monkeypatch, rng):
    monkeypatch.setattr(report, "MAX_MATRIX_CLASSES", 100)
    y = np.arange(1500) % 300
    save_table(4 * rng.normal(size=(300, 3))[y] + rng.normal(size=(1500, 3)), y)
    fitted = cli("fit train.csv --label kind -o model.npz --covariance-type tied")[0]
    scored, summary = cli("score model.npz train.csv")
    text = cli("report model.npz train.csv --label kind")[0]
    assert max(output.count("\n") for output in (fitted, summary, text)) < 85
    found = json.loads(cli("report model.npz train.csv --label kind --json")[0])
    assert found["bhattacharyya_distance"] is found["test"]["counts"] is None
    matrix = metrics.confusion_matrix(y, table(scored).decision).T
    assert_array_equal(found["test"]["cells"], np.c_[np.argwhere(matrix), matrix[matrix > 0]])
    distances = np.asarray(bj.bhattacharyya_distance(bj.load("model.npz")))
    least = np.sort(distances[np.triu_indices(300, 1)])[:20]
    assert_allclose([distances[*entry["pair"]] for entry in found["closest_pairs"]], least, rtol=1e-5)
    monkeypatch.setattr(report, "MAX_PAIR_WORK", 1000)
    assert "left out" in cli("report model.npz")[0]
