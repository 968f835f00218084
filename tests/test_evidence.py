"""`weight_of_evidence`, against hiding each feature and scoring the rows again."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_jax as bj
from tests.oracles import (
    Truth,
    directional_difference,
    random_covariance,
    random_mixtures,
    random_tables,
    random_truth,
    with_gaps,
)

pytestmark = pytest.mark.usefixtures("auto")

ROWS = 12


def by_hiding(score, x, pair=None):
    """`score` gives the log-posteriors of rows with gaps, up to a constant for each."""
    whole = np.asarray(score(x), float)
    pair = np.argsort(-whole, kind="stable")[:, :2] if pair is None else np.broadcast_to(pair, (len(x), 2))

    def odds(scores):
        return -np.diff(np.take_along_axis(np.asarray(scores, float), pair, axis=1))[:, 0]

    hidden = [np.where(np.arange(x.shape[1]) == j, np.nan, x) for j in range(x.shape[1])]
    return np.stack([odds(whole) - odds(score(rows)) for rows in hidden], axis=1)


def by_scipy(truth, x, noise=0.0):
    return by_hiding(lambda rows: truth.partial_log_likelihood(rows, noise) + np.log(truth.priors), x)


def by_rescoring(model, x, pair=None, **options):
    return by_hiding(lambda rows: bj.log_posterior(model, rows, missing=True, **options), x, pair)


def check(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def low_rank(rng, tied=False, variances=None):
    means, loadings = rng.normal(size=(3, 4)), rng.normal(size=(1 if tied else 3, 4, 1))
    variances = np.broadcast_to(
        rng.uniform(0.3, 1, 4) if variances is None else variances, (len(loadings), 4)
    )
    dense = np.broadcast_to(loadings @ loadings.mT + variances[..., None] * np.eye(4), (3, 4, 4))
    parts = (loadings[0], variances[0]) if tied else (loadings, variances)
    model = bj.low_rank_gaussian(means, *parts, covariance_type="tied_" * tied + "low_rank")
    return Truth(means, dense, np.full(3, 1 / 3)), model


def gaussians(rng, kind):
    if kind.endswith("low_rank"):
        return low_rank(rng, kind.startswith("tied"))
    truth = random_truth(rng, kind)
    return truth, truth.model()


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "tied_spherical", "low_rank", "tied_low_rank"])
def test_gaussians_match_scipy(rng, kind):
    truth, model = gaussians(rng, kind)
    x = truth.rows(rng, ROWS)[0]
    check(bj.weight_of_evidence(model, x), by_scipy(truth, x))
    x, std = with_gaps(rng, x), rng.uniform(0, 1, x.shape)
    noise = bj.gaussian_noise(np.where(np.isnan(x), np.nan, std))
    found = bj.weight_of_evidence(model, x, missing=True, noise=noise)
    check(found, by_scipy(truth, x, std[..., None] ** 2 * np.eye(4)))
    assert (np.asarray(found)[np.isnan(x)] == 0).all()


@pytest.mark.parametrize("kind", ["shared", "correlated", "mixed"])
def test_other_gaussian_noise(rng, kind):
    truth, model = gaussians(rng, {"shared": "full", "correlated": "diag", "mixed": "low_rank"}[kind])
    x, std, mixing = with_gaps(rng, truth.rows(rng, ROWS)[0]), rng.random((ROWS, 2)), rng.normal(size=(2, 4))
    matrices = np.einsum("nk,ki,kj->nij", std**2, mixing, mixing)
    noise, matrices = {
        "shared": (bj.gaussian_noise(0.5), np.eye(4) / 4),
        "correlated": (bj.gaussian_noise(covariance=matrices), matrices),
        "mixed": (bj.gaussian_noise(std, mixing=mixing), matrices),
    }[kind]
    check(bj.weight_of_evidence(model, x, missing=True, noise=noise), by_scipy(truth, x, matrices))


def test_a_source_of_error_may_be_huge_or_infinite(rng):
    truth, model = gaussians(rng, "low_rank")
    x, std, mixing = with_gaps(rng, truth.rows(rng, ROWS)[0]), rng.random((ROWS, 2)), rng.normal(size=(2, 4))
    std[:, 0] = np.resize([np.inf, 1e3, 1e30], ROWS)
    matrices = np.einsum("nk,ki,kj->nij", np.minimum(std, 1e4) ** 2, mixing, mixing)
    expected = by_hiding(lambda rows: truth.partial_log_likelihood(rows, matrices), x, (0, 1))
    noise = bj.gaussian_noise(std, mixing=mixing)
    check(bj.weight_of_evidence(model, x, pair=(0, 1), missing=True, noise=noise), expected, 1e-3)


@pytest.mark.quick
def test_mixtures_match_scipy(rng):
    truth = random_mixtures(rng)
    x = truth.rows(rng, ROWS)[0]
    for rows, missing in (x, False), (with_gaps(rng, x), True):
        expected = by_hiding(lambda rows: np.log(truth.posterior(rows)), rows)
        check(bj.weight_of_evidence(truth.model(), rows, missing=missing), expected)


def test_student_t_matches_scipy_beside_a_wild_value(rng):
    truth, df = random_truth(rng), [2.5, 6.0, 40.0]
    x = with_gaps(rng, truth.rows(rng, ROWS)[0])
    x[0] = 1e4, 0.3, -0.2, 1.0

    def score(row, c):
        if not (seen := ~np.isnan(row)).any():
            return 0.0
        return stats.multivariate_t(truth.means[c, seen], truth.dense[c][seen][:, seen], df[c]).logpdf(
            row[seen]
        )

    expected = by_hiding(lambda rows: [[score(row, c) for c in range(3)] for row in rows], x, (2, 0))
    model = bj.student_t(truth.means, truth.dense, df)
    check(bj.weight_of_evidence(model, x, pair=(2, 0), missing=True), expected)


def test_nearly_singular_covariances_keep_their_digits(rng):
    dense = np.stack([random_covariance(rng, 4, 1e7)] * 3)
    steep = Truth(np.linalg.cholesky(dense[0]).dot(rng.normal(size=(4, 3))).T, dense, np.full(3, 1 / 3))
    for truth, model in (steep, steep.model()), low_rank(rng, True, [1e-7, 1, 1, 1]):
        x = with_gaps(rng, truth.rows(rng, ROWS)[0]).astype(np.float32)
        check(bj.weight_of_evidence(model, x, missing=True), by_scipy(truth, x), 5e-3)


def test_units_and_ignored_columns_change_nothing(rng):
    truth, units = random_truth(rng), np.array([1e-25, 1, 1e25, 0])
    x = truth.rows(rng, ROWS)[0]
    model = bj.gaussian(truth.means * units, truth.dense * np.outer(units, units), truth.priors)
    expected = by_scipy(truth, np.where(units > 0, x, np.nan))
    for missing in False, True:
        check(bj.weight_of_evidence(model, x * units, missing=missing), expected)


@pytest.mark.parametrize("sizes", [(2, 2, 2, 2), (3, 2, 5, 4)])
def test_discrete_features_match_enumeration(rng, sizes):
    truth = random_tables(rng, sizes)
    x, flips = with_gaps(rng, truth.rows(rng, ROWS)[0]), rng.uniform(0, 0.3, (ROWS, 4))
    found = bj.weight_of_evidence(truth.model(), x, missing=True, noise=bj.flip_noise(flips))
    check(found, by_hiding(lambda rows: np.log(truth.posterior(rows, flips)), x))


def test_a_value_that_rules_a_class_out_weighs_infinity():
    found = bj.weight_of_evidence(bj.bernoulli([[0.0, 0.2], [0.5, 0.4]]), [1, 1])
    check(found, [np.inf, np.log(2)])


@pytest.mark.parametrize("family", [bj.poisson, bj.multinomial])
def test_counts(rng, family):
    model, x = family(rng.dirichlet(np.ones(4), 3)), with_gaps(rng, rng.poisson(2, (ROWS, 4)).astype(float))
    check(bj.weight_of_evidence(model, x, pair=(0, 2), missing=True), by_rescoring(model, x, (0, 2)))


def test_reduced_rank(rng):
    x, y = random_truth(rng).rows(rng, 60)
    model = bj.fit_gaussian(x, y, covariance_type="tied", mean_rank=1)
    check(bj.weight_of_evidence(model, x[:ROWS]), by_rescoring(model, x[:ROWS]))


@functools.cache
def table_models():
    """Rows with gaps; Gaussian, binary and binned blocks; and those calibrated, with new priors."""
    rng = np.random.default_rng(0)
    x, y = random_truth(rng).rows(rng, 200)
    table = pd.DataFrame(x, columns=list("abcd")).assign(b=np.where(x[:, 1] > 0, "high", "low"))
    base = bj.fit_independent(table, y, binned=["c"])
    rows = table[:ROWS].mask(rng.random((ROWS, 4)) < 0.4)
    return rows, base, bj.with_priors(bj.calibrate(base, table, y), [0.6, 0.3, 0.1])


def test_blocks_of_a_table_before_and_after_calibration():
    rows, *models = table_models()
    for model in models:

        def score(mask, model=model):
            return bj.log_posterior(model, rows.mask(np.isnan(mask)), missing=True)

        found = np.asarray(bj.weight_of_evidence(model, rows[list("dcba")], missing=True))
        check(found, by_hiding(score, np.zeros(rows.shape)))
        assert (found[rows.isna()] == 0).all()


def test_calibrated_mixture(rng):
    truth = random_mixtures(rng)
    x, y = truth.rows(rng, 200)
    model = bj.calibrate(truth.model(), 2 * x, y)
    check(bj.weight_of_evidence(model, x[:ROWS]), by_rescoring(model, x[:ROWS]))


def test_custom_models_of_one_feature():
    def laplace(width):
        return bj.custom(
            lambda center, row: -abs(row - center).sum(), jnp.array([0.0, 1.0]), num_features=width
        )

    model = bj.independent([([0], laplace(1)), ([1], laplace(1))])
    check(bj.weight_of_evidence(model, [0.25, 3.0], pair=(0, 1)), [0.5, -1])
    with pytest.raises(ValueError, match="join them with independent"):
        bj.weight_of_evidence(laplace(2), [0.25, 3.0])


def test_pairs_and_bad_rows(rng):
    truth = random_truth(rng)
    model, x = truth.model(labels=["a", "b", "c"]), truth.rows(rng, ROWS)[0]
    check(bj.weight_of_evidence(model, x, pair=("c", "a")), by_rescoring(model, x, (2, 0)))
    pairs = rng.integers(3, size=(ROWS, 2))
    expected = by_rescoring(model, x, pairs)
    pairs[0, 0], pairs[1, 1], x[2, 0], x[3, 1], expected[:4] = bj.REJECT, 3, np.nan, np.inf, np.nan
    traced = jax.jit(lambda model, x, pair: bj.weight_of_evidence(model, x, pair=pair, memory_budget=1))
    check(traced(model, x.reshape(3, 4, 4), pairs.reshape(3, 4, 2)), expected.reshape(3, 4, 4))
    for pair in ("a", "z"), (0, 0), (0, -1), (0, 1, 2), pairs, pairs[4:], np.zeros((ROWS, 2)):
        with pytest.raises(ValueError, match="pair"):
            bj.weight_of_evidence(model, x, pair=pair)


def test_priors_choose_the_pair(rng):
    truth = random_truth(rng)
    x = truth.rows(rng, ROWS)[0]
    expected = by_rescoring(truth.model(), x, priors=[0.5, 0, 0.5])
    check(bj.weight_of_evidence(truth.model(), x, priors=[0.5, 0, 0.5]), expected)


def test_derivative_through_error_bars(rng):
    truth = random_truth(rng)
    x, std = truth.rows(rng, 2)[0], rng.uniform(0.5, 1, (2, 4))
    direction = rng.normal(size=std.shape)
    model = truth.model()
    slope = jax.jit(
        jax.grad(lambda bars: bj.weight_of_evidence(model, x, noise=bj.gaussian_noise(bars)).sum())
    )
    expected = directional_difference(
        lambda bars: by_scipy(truth, x, bars[..., None] ** 2 * np.eye(4)).sum(), [std], [direction]
    )
    check((np.asarray(slope(jnp.asarray(std))) * direction).sum(), expected)


def test_wide_rows_need_no_matrix_and_little_memory(rng):
    width, count = 20_000, 2_000
    model = bj.low_rank_gaussian(
        rng.normal(size=(2, width)), rng.normal(size=(2, width, 2)), np.ones((2, width))
    )
    traced = jax.jit(lambda model, x: bj.weight_of_evidence(model, x, missing=True))
    program = traced.lower(model, jax.ShapeDtypeStruct((count, width), np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * count * width


def test_refusals(rng):
    model, x = random_truth(rng).model(), np.zeros(4)
    with pytest.raises(ValueError, match="closed form"):
        bj.weight_of_evidence(model, x, noise=bj.laplace_noise(1.0))
    with pytest.raises(ValueError, match="two classes"):
        bj.weight_of_evidence(bj.poisson([[1.0]]), [1])


def test_the_plot_shows_the_heaviest_features_first():
    from matplotlib.figure import Figure

    from bayes_jax import plot

    model = bj.bernoulli([[0.5, 0.0, 0.2, 0.5], [0.4, 0.5, 0.8, 0.5]], labels=["good", "bad"])
    ax = plot.evidence(model, [1, 1, 0, np.nan], top=3, missing=True, ax=Figure().subplots())
    assert [tick.get_text() for tick in ax.get_yticklabels()] == [
        "feature 1 = 1",
        "feature 2 = 0",
        "feature 0 = 1",
    ]
    check([bar.get_width() for bar in ax.patches[1:]], np.log([0.25, 0.8]))
    assert ax.texts[0].get_text() == "∞"
    assert ax.get_xlabel().startswith("← for good   |   for bad →")
    for rows, message in ([1, 1, 0, np.nan], "missing=True"), (np.ones((2, 4)), "one row"):
        with pytest.raises(ValueError, match=message):
            plot.evidence(model, rows)
