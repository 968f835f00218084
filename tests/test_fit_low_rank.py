"""Factor analysis, against scikit-learn's and against likelihoods that are maximized by brute force."""

import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats
from sklearn.datasets import load_wine
from sklearn.decomposition import FactorAnalysis

import bayes_jax as bj
from bayes_jax._families.low_rank import analysis, spectrum
from bayes_jax._families.low_rank.fitter import LowRankFitter
from tests.fitters import batch, in_passes

TYPES = ["low_rank", "tied_low_rank"]


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True):
        yield


def draw(sizes=(150, 120, 200), features=6, rank=2, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    # Every factor shows in many columns, so that the maximum is no Heywood case.
    angles = np.pi * np.arange(features) / features
    loadings, means = (
        2 * np.stack([np.cos(angles), np.sin(angles)])[:rank],
        2 * rng.normal(size=(len(sizes), features)),
    )
    unique = rng.uniform(0.7, 1.3, features) * rng.normal(size=(len(y), features))
    return means[y] + rng.normal(size=(len(y), rank)) @ loadings + unique, y


def with_gaps(x, share=0.15):
    return np.where(np.random.default_rng(1).random(x.shape) < share, np.nan, x)


def fit(x, y, covariance_type="low_rank", rank=2, **options):
    return bj.fit_gaussian(x, y, covariance_type=covariance_type, rank=rank, **options)


def matrices(model):
    loadings, variances = np.asarray(model.loadings), np.asarray(model.variances)
    stack = loadings @ loadings.mT + variances[..., None] * np.eye(variances.shape[-1])
    return np.broadcast_to(stack, (model.num_classes, *stack.shape[-2:]))


def assert_same(a, b, tolerance=1e-7):
    np.testing.assert_allclose(a.means, b.means, atol=tolerance)
    np.testing.assert_allclose(matrices(a), matrices(b), atol=tolerance)


def residuals(x, y):
    return x - np.stack([x[y == c].mean(axis=0) for c in range(y.max() + 1)])[y]


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize(("sizes", "features"), [((150, 120, 200), 6), ((30, 31, 33), 120)])
@pytest.mark.quick
def test_it_finds_scikit_learns_maximum(covariance_type, sizes, features):
    x, y = draw(sizes, features)
    found = matrices(fit(x, y, covariance_type, ddof=0, tolerance=1e-8))
    for c in range(3 if covariance_type == "low_rank" else 1):
        rows = x[y == c] if covariance_type == "low_rank" else residuals(x, y)
        theirs = FactorAnalysis(2, tol=1e-8, max_iter=3000, svd_method="lapack").fit(rows)
        ours = stats.multivariate_normal(rows.mean(axis=0), found[c]).logpdf(rows).mean()
        assert ours == pytest.approx(theirs.score(rows), abs=1e-5)


@pytest.mark.parametrize("missing", [False, True])
def test_it_converges_quickly_at_a_heywood_case(missing):
    x, y = load_wine(return_X_y=True)
    assert fit(with_gaps(x) if missing else x, y, rank=3, missing=missing, max_steps=40, return_info=True)[
        1
    ].converged


def test_the_iterated_eigenpairs_give_the_same_fit(monkeypatch):
    x, y = draw((60, 70), 150)
    direct = fit(x, y, "tied_low_rank", tolerance=1e-9)
    monkeypatch.setattr(spectrum, "MAX_DIRECT_SIZE", 0)
    assert_same(fit(x, y, "tied_low_rank", tolerance=1e-9), direct, 1e-6)


@pytest.mark.parametrize("missing", [False, True])
def test_units_change_nothing(missing):
    x, y = draw()
    x, units = with_gaps(x) if missing else x, 10.0 ** np.arange(-6, 9, 2.5)
    options = {"shrinkage": "auto", "pooling": 0.3, "mean_rank": 1, "missing": missing, "tolerance": 1e-9}
    plain, scaled = fit(x, y, **options), fit(x * units, y, **options)
    np.testing.assert_allclose(matrices(scaled) / np.outer(units, units), matrices(plain), atol=1e-6)
    np.testing.assert_allclose(np.asarray(scaled.means) / units, plain.means, atol=1e-6)


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize(
    ("sizes", "features", "missing"),
    [((150, 120, 200), 6, False), ((150, 120, 200), 6, True), ((9, 12), 60, False)],
)
def test_weights_are_repeated_rows_and_0_leaves_no_trace(covariance_type, sizes, features, missing):
    x, y = draw(sizes, features)
    x = with_gaps(x) if missing else x
    weights = np.random.default_rng(2).integers(0, 3, len(x))
    options = {"missing": missing, "shrinkage": "auto", "tolerance": 1e-9}
    weighted = fit(np.where(weights[:, None] > 0, x, np.inf), y, covariance_type, weights=weights, **options)
    assert_same(weighted, fit(x.repeat(weights, axis=0), y.repeat(weights), covariance_type, **options), 1e-6)


@pytest.mark.parametrize(("covariance_type", "dense"), [("low_rank", "full"), ("tied_low_rank", "tied")])
def test_a_rank_past_the_features_gives_the_dense_fit(covariance_type, dense):
    x, y = draw()
    model = fit(x, y, covariance_type, rank=10**6, shrinkage=0.2)
    expected = np.asarray(bj.fit_gaussian(x, y, covariance_type=dense, shrinkage=0.2).covariances)
    assert model.loadings.shape[-2:] == (6, 6)
    np.testing.assert_allclose(matrices(model), np.broadcast_to(expected, (3, 6, 6)), atol=1e-8)


def test_pooling_runs_from_the_classes_own_fit_to_the_tied_one():
    x, y = draw()
    separate, shared = fit(x, y), fit(x, y, "tied_low_rank")
    assert_same(fit(x, y, pooling=1), shared)
    halfway, blend = matrices(fit(x, y, pooling=0.5)), (matrices(separate) + matrices(shared)) / 2
    np.testing.assert_allclose(np.einsum("cii->ci", halfway), np.einsum("cii->ci", blend), rtol=1e-9)
    assert abs(halfway - blend).max() < 0.2 * abs(matrices(separate) - blend).max()


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("rank", [8, 19, 20, 50])
def test_few_rows_for_each_factor_still_score_new_rows(rank, missing):
    x, y = draw((220,), 60)
    model = fit(
        with_gaps(x[:20]) if missing else x[:20], y[:20], rank=rank, missing=missing, return_info=True
    )[0]
    ours = stats.multivariate_normal(model.means[0], matrices(model)[0]).logpdf(x[20:]).mean()
    unguarded = FactorAnalysis(min(rank, 18), svd_method="lapack").fit(x[:20]).score(x[20:])
    diagonal = stats.norm(x[:20].mean(axis=0), x[:20].std(axis=0, ddof=1)).logpdf(x[20:]).sum(axis=1).mean()
    assert ours > unguarded + 20
    assert ours > diagonal - 30


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("covariance_type", TYPES)
def test_a_constant_column_is_ignored(covariance_type, missing):
    x, y = draw()
    x[:, 5] = 0.1
    x = with_gaps(x) if missing else x
    model = fit(x, y, covariance_type, missing=missing, tolerance=1e-9)
    assert not matrices(model)[:, 5].any()
    expected = matrices(fit(x[:, :5], y, covariance_type, missing=missing, tolerance=1e-9))
    np.testing.assert_allclose(matrices(model)[:, :5, :5], expected, atol=1e-5)


def test_awkward_classes_are_named_or_regularized():
    x, y = draw((30, 1, 30))
    with pytest.raises(ValueError, match=r"class 1.*1 row against 6 features.*shrinkage"):
        fit(x, y)
    for remedy in ({"shrinkage": "auto"}, {"pooling": 0.5}):
        assert np.linalg.eigvalsh(matrices(fit(x, y, **remedy))).min() > 0.05
    absent = fit(x[y != 1], y[y != 1], num_classes=3, priors=[0.5, 0, 0.5])
    assert np.linalg.eigvalsh(matrices(absent)).min() > 0.05
    x[4, 2] = np.nan
    with pytest.raises(ValueError, match="row 4, column 2"):
        fit(x, y)


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize("has_noise", [False, True])
def test_em_reaches_the_maximum_of_what_was_observed(covariance_type, has_noise):
    x, y = draw((90, 80), 5, rank=1, seed=3)
    rng = np.random.default_rng(4)
    bars = rng.uniform(0.1, 1, x.shape) * has_noise
    x = with_gaps(x + bars * rng.normal(size=x.shape))
    noise = bj.gaussian_noise(bars) if has_noise else None
    model = fit(x, y, covariance_type, 1, missing=True, noise=noise, ddof=0, tolerance=1e-8)
    seen, stack = ~np.isnan(x), 2 if covariance_type == "low_rank" else 1

    def loss(point):
        means, loadings, roots = np.split(point.reshape(-1, 5), [2, 2 + stack])
        owners = y % stack
        total = loadings[owners, :, None] * loadings[owners, None] + (roots[owners] ** 2 + bars**2)[
            ..., None
        ] * np.eye(5)
        total = np.where(seen[:, None] & seen[..., None], total, np.eye(5))
        gaps = np.where(seen, x - means[y], 0)[..., None]
        return (np.linalg.slogdet(total)[1] + (gaps * np.linalg.solve(total, gaps)).sum(axis=(1, 2))).mean()

    ours = np.concatenate(
        [np.ravel(part) for part in (model.means, model.loadings, np.sqrt(model.variances))]
    )
    best = optimize.minimize(loss, ours + 0.1 * rng.normal(size=ours.shape))
    assert loss(ours) == pytest.approx(best.fun, abs=1e-5)


def test_a_wild_value_with_a_huge_error_bar_counts_as_a_gap():
    x, y = draw()
    is_wild = np.isnan(with_gaps(x, 0.03))
    bars = np.where(is_wild, 1e9, 0.2)
    noisy = fit(x + 1e9 * is_wild, y, noise=bj.gaussian_noise(bars), tolerance=1e-8)
    gappy = fit(np.where(is_wild, np.nan, x), y, noise=bj.gaussian_noise(0.2), missing=True, tolerance=1e-8)
    assert_same(noisy, gappy, 1e-3)


def test_it_reports_how_em_ended():
    x, y = draw()
    assert fit(x, y, return_info=True)[1].converged
    with pytest.warns(RuntimeWarning, match="did not converge in 1 steps"):
        fit(x, y, max_steps=1)
    info = fit(x, y, noise=bj.gaussian_noise(30.0), max_steps=30, return_info=True)[1]
    assert not info.converged
    assert "error bars are too large" in info.cause


@pytest.mark.parametrize(
    ("covariance_type", "sizes", "features", "missing"),
    [
        ("low_rank", (9, 12, 10), 20, False),
        ("tied_low_rank", (150, 120, 200), 6, True),
    ],
)
def test_a_traced_fit_is_the_same(covariance_type, sizes, features, missing):
    x, y = draw(sizes, features)
    x = with_gaps(x) if missing else x

    def fitted(x, y):
        return fit(x, y, covariance_type, num_classes=3, missing=missing, shrinkage="auto", tolerance=1e-9)

    traced = jax.jit(fitted)
    assert_same(traced(x, y), fitted(x, y), 1e-6)
    assert np.isnan(traced(x, np.where(np.arange(len(y)) == 0, 7, y)).means).all()
    x[0, 0] = np.inf
    assert np.isnan(traced(x, y).means).all()


def test_sparse_rows_and_chunks_give_the_same_fit():
    x, y = draw((9, 12, 10), 20)
    whole = fit(x, y)
    assert_same(fit(sparse.csr_array(x), y), whole)
    assert_same(
        in_passes(LowRankFitter("low_rank", rank=2), batch(x[:11], y[:11]), batch(x[11:], y[11:])).model(),
        whole,
    )


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize("rows", ["tall", "too wide for matrices", "with gaps and error bars"])
def test_rows_beyond_the_memory_give_the_fit_of_all(covariance_type, rows, monkeypatch, rng):
    x, y = draw((150, 200, 250), 12)
    x, y, bars = x[np.argsort(y)], np.sort(y), None
    if "gaps" in rows:
        x, bars = np.where(rng.random(x.shape) < 0.1, np.nan, x), rng.uniform(0, 0.1, x.shape) * x.std(axis=0)

    def options(part):
        return {"missing": bars is not None, "noise": None if bars is None else bj.gaussian_noise(bars[part])}

    whole = fit(x, y, covariance_type, tolerance=1e-7, **options(slice(None)))
    monkeypatch.setattr(analysis, "MAX_HELD_CELLS", 0)
    monkeypatch.setattr(spectrum, "MAX_SQUARE_FEATURES", 2048 * ("wide" not in rows))
    chunks = (batch(x[part], y[part], **options(part)) for part in np.split(np.arange(600), [100, 400]))
    fitter = in_passes(LowRankFitter(covariance_type, rank=2, tolerance=1e-7), *chunks)
    assert fitter.info.converged
    assert_allclose(
        bj.log_likelihood(fitter.model(), whole.means), bj.log_likelihood(whole, whole.means), rtol=1e-3
    )


@pytest.mark.parametrize("covariance_type", TYPES)
def test_wide_rows_take_memory_in_proportion(covariance_type):
    x, y = draw((20, 20), 5000)
    tracemalloc.start()
    model = fit(x, y, covariance_type, mean_rank=1, pooling=0.2, shrinkage="auto")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * x.nbytes
    assert np.isfinite(model.loadings).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: fit(x, y, rank=0), "rank must be at least 1"),
        (lambda x, y: fit(x, y, "full"), "rank is for covariance_type 'low_rank'"),
        (lambda x, y: fit(x, y, unlabeled=np.arange(len(y)) < 5), "cannot take unlabeled rows"),
        (lambda x, y: fit(x, y, noise=bj.gaussian_noise(np.ones(2), mixing=np.ones((2, 6)))), "correlated"),
        (lambda x, y: bj.moments(x, y, 3, covariance_type="low_rank"), "Pass all the rows to fit_gaussian"),
        (
            lambda x, y: bj.fit_mixture(
                x, y, num_components=2, key=jax.random.key(0), covariance_type="low_rank"
            ),
            "fit_gaussian",
        ),
        (lambda x, y: jax.grad(lambda x: fit(x, y).variances.sum())(x), "cannot be differentiated"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(*draw())


def test_a_class_with_no_rows_beside_gaps():
    x, y = draw((20, 20), 6)
    x[::5, 0] = np.nan
    model = fit(x, y, missing=True, labels=[0, 1, 5], priors=[0.5, 0.5, 0])
    assert_allclose(model.covariances[:2], fit(x, y, missing=True).covariances, rtol=1e-5, atol=1e-6)
