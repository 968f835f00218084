"""Fits to rows with gaps and with known noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import bayes_jax as bj
from bayes_jax._families.gaussian.fitter import GaussianFitter
from bayes_jax._fitting import observed_rows
from tests.fitters import batch, in_passes, in_turn
from tests.oracles import Truth, all_finite, densify, random_truth, with_gaps

TRUTH = Truth(
    np.array([[0.0, 0, 0], [2, 1, 0]]),
    np.array([0.7 + 0.3 * np.eye(3), 0.5 + np.eye(3)]),
    np.array([0.5, 0.5]),
)


def misfit(model, truth=TRUTH):
    means, covariances = np.asarray(model.means), np.asarray(model.covariances)
    return max(abs(means - truth.means).max(), abs(covariances - truth.covariances).max())


def test_em_recovers_what_dropping_rows_does_not(rng, auto):
    x, y = TRUTH.rows(rng, 30_000)
    x[(x[:, 0] > 0.5) & (rng.random(len(x)) < 0.7), 1] = np.nan  # Missing at random, given the first column.
    x[rng.random(len(x)) < 0.3, 2] = np.nan
    whole = np.isfinite(x).all(axis=1)
    model, info = bj.fit_gaussian(x, y, missing=True, return_info=True)
    assert info.converged
    assert misfit(model) < 0.06 < 0.2 < misfit(bj.fit_gaussian(x[whole], y[whole]))


def test_deconvolution_recovers_what_ignoring_the_noise_does_not(rng, auto):
    x, y = TRUTH.rows(rng, 30_000)
    std = rng.lognormal(-0.7, 1, x.shape)
    x += std * rng.normal(size=x.shape)
    assert misfit(bj.fit_gaussian(x, y)) > 1
    x[rng.random(x.shape) < 0.1] = np.nan
    assert misfit(bj.fit_gaussian(x, y, missing=True, noise=bj.gaussian_noise(std + 0 * x))) < 0.06


@pytest.mark.parametrize(
    ("covariance_type", "correlated"),
    [("full", True), ("tied", False), ("diag", True), ("tied_spherical", False)],
)
@pytest.mark.quick
def test_em_reaches_the_maximum_that_scipy_finds(covariance_type, correlated, rng):
    truth = random_truth(rng, covariance_type, 2, 2, condition=2)
    x, y = truth.rows(rng, 60)
    roots = rng.normal(size=(60, 2, 2)) * (0.3 if correlated else 0.5 * np.eye(2))
    x, spread = x + (roots @ rng.normal(size=(60, 2, 1)))[..., 0], roots @ roots.mT
    x[rng.random(x.shape) < 0.2] = np.nan
    noise = (
        bj.gaussian_noise(covariance=spread)
        if correlated
        else bj.gaussian_noise(abs(np.einsum("nii->ni", roots)))
    )
    options = {"covariance_type": covariance_type, "ddof": 0, "tolerance": 1e-8, "max_steps": 5000}
    model = bj.fit_gaussian(x, y, missing=True, noise=noise, **options)
    seen = np.isfinite(x)

    def unpack(vector):
        values = vector[4:].reshape(np.shape(truth.covariances))
        return vector[:4].reshape(2, 2), values @ values.mT if covariance_type in (
            "full",
            "tied",
        ) else values**2

    def deviance(vector):
        means, covariances = unpack(vector)
        blocks = np.where(
            seen[:, None] & seen[..., None],
            densify(covariances, covariance_type, 2, 2)[y] + spread,
            np.eye(2),
        )
        residuals = np.nan_to_num(x - means[y])[..., None]
        return np.linalg.slogdet(blocks)[1].sum() + (residuals * np.linalg.solve(blocks, residuals)).sum()

    start = np.r_[truth.means.ravel(), np.ravel(truth.covariances)]
    for fitted, best in zip(
        (model.means, model.covariances), unpack(optimize.minimize(deviance, start).x), strict=True
    ):
        assert_allclose(fitted, best, atol=1e-4)


def test_without_gaps_em_is_the_direct_fit(rng):
    x, y = TRUTH.rows(rng, 50)
    x = np.c_[x * [1e7, 1, 1e-3], np.full(50, 0.1)]
    options = {"shrinkage": "auto", "weights": rng.integers(0, 3, 50)}
    assert_allclose(
        bj.fit_gaussian(x, y, missing=True, **options).covariances,
        bj.fit_gaussian(x, y, **options).covariances,
        rtol=1e-6,
    )
    model = bj.fit_gaussian(with_gaps(rng, x), y, missing=True, **options)
    assert_array_equal(model.covariances[:, 3], 0)


def test_em_says_when_it_has_not_converged(rng):
    x, y = TRUTH.rows(rng, 100)
    x = with_gaps(rng, x)
    with pytest.warns(RuntimeWarning, match="did not converge in 2 steps"):
        bj.fit_gaussian(x, y, missing=True, max_steps=2)
    with pytest.warns(RuntimeWarning, match="did not converge in 2 steps"):
        bj.fit_independent(x, y, missing=True, max_steps=2)
    _, info = bj.fit_gaussian(x, y, missing=True, max_steps=2, return_info=True)
    assert (info.converged, info.steps) == (False, 2)


def test_fits_by_em_merge_with_each_other_and_with_direct_fits(rng):
    x, y = TRUTH.rows(rng, 100)
    gappy = np.where(rng.random(x.shape) < 0.2, np.nan, x)
    complete, incomplete = (batch(rows, y, None, 2, missing=True) for rows in (x, gappy))
    fitter = GaussianFitter(ddof=0, tolerance=1e-9)
    twice = in_turn(fitter, incomplete, incomplete)
    assert twice.info.converged
    assert twice.summary.counts.sum() == 200
    # Two copies of the rows have the same maximum of the likelihood as one.
    expected = bj.fit_gaussian(gappy, y, missing=True, ddof=0, tolerance=1e-9)
    assert_allclose(twice.model().covariances, expected.covariances, rtol=1e-6)
    assert in_turn(fitter, complete).info is None
    expected = bj.fit_gaussian(np.r_[x, gappy], np.r_[y, y], missing=True, ddof=0, tolerance=1e-9)
    assert_allclose(
        in_turn(fitter, complete, incomplete).model().covariances, expected.covariances, rtol=1e-6
    )
    stopped = in_turn(GaussianFitter(max_steps=2), incomplete)
    assert not in_turn(fitter.continuing(stopped), incomplete).info.converged


def test_em_under_jit_and_grad_with_an_absent_class(rng):
    x, y = TRUTH.rows(rng, 100)
    x[rng.random(x.shape) < 0.2] = np.nan

    def total_variance(x, y):
        return jnp.trace(bj.fit_gaussian(x, y, num_classes=3, missing=True, max_steps=60).covariances[0])

    value, gradient = jax.jit(jax.value_and_grad(total_variance))(x, y)
    value, gradient = np.asarray(value), np.asarray(gradient)
    assert all_finite(gradient)
    assert not gradient[np.isnan(x)].any()
    assert_allclose(value, np.trace(bj.fit_gaussian(x, y, missing=True).covariances[0]), rtol=1e-4)
    # Scaling the rows by s scales the variances by s².
    assert_allclose(np.nansum(gradient * x), 2 * value, rtol=1e-3)


def test_bad_input(rng):
    x, y = TRUTH.rows(rng, 100)
    unseen = np.where((y == 1)[:, None] & (np.arange(3) == 2), np.nan, x)
    for rows, options, message in (
        (unseen, {"missing": True}, "Class 1 has no value in column 2"),
        (unseen, {}, "missing=True"),
        (unseen, {"noise": bj.gaussian_noise(0.1)}, "missing=True"),
        (np.where(np.isnan(unseen), np.inf, x), {"missing": True}, "x is inf"),
        (x, {"noise": bj.laplace_noise(0.1)}, "Only Gaussian noise"),
        (x, {"noise": bj.gaussian_noise(np.ones((5, 3)))}, "do not match the rows"),
        (x, {"noise": bj.gaussian_noise(0 * unseen)}, "noise of row"),
        (x[:, [0, 0, 1]], {"missing": True}, "singular"),
    ):
        with pytest.raises(ValueError, match=message):
            bj.fit_gaussian(rows, y, **options)


def test_ddof_and_shrinkage_do_not_compound(rng):
    x, y = TRUTH.rows(rng, 2000)
    x += rng.normal(size=x.shape)
    noise = bj.gaussian_noise(1.0)
    best = np.array([np.cov(x[y == c].T, ddof=0) - np.eye(3) for c in range(2)])
    assert_allclose(bj.fit_gaussian(x, y, noise=noise, ddof=0).covariances, best, atol=1e-3)
    counts = np.bincount(y)[:, None, None]
    shrunk = bj.fit_gaussian(x, y, noise=noise, ddof=20, shrinkage=0.3).covariances
    assert_allclose(np.asarray(shrunk)[:, 0, 1], (0.7 * best * counts / (counts - 20))[:, 0, 1], rtol=0.02)


def chunks(x, y, stops, deviations=None):
    parts = np.split(np.arange(len(x)), stops)
    noises = [None if deviations is None else bj.gaussian_noise(deviations[part]) for part in parts]
    return (
        batch(x[part], y[part], None, 2, None, missing=True, noise=noise)
        for part, noise in zip(parts, noises, strict=True)
    )


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_em_over_chunks_is_the_fit_of_the_whole(covariance_type, monkeypatch, rng):
    """With gaps in the last column only, the maximum of the likelihood is a regression (Anderson, 1957)."""
    x, y = TRUTH.rows(rng, 100)
    order = np.argsort(x[:, 0])
    x, y = x[order], y[order]
    x[70:, 2] = np.nan
    design = np.c_[np.eye(2)[y], x[:, :2]]
    groups = [np.ones(100, bool)] if covariance_type == "tied" else [y == 0, y == 1]
    filled = x[:, 2].copy()
    for group in groups:
        seen = group & ~np.isnan(x[:, 2])
        filled[group] = design[group] @ np.linalg.lstsq(design[seen], x[seen, 2])[0]
    expected = [filled[y == c].mean() for c in (0, 1)]
    fitter = GaussianFitter(covariance_type, ddof=0, tolerance=1e-7)
    # The last chunk has no value in that column, so EM could not run on it alone.
    chunked = in_passes(fitter, *chunks(x, y, [1, 40, 70])).model()
    assert_allclose(chunked.means[:, 2], expected, atol=1e-5)
    monkeypatch.setattr(observed_rows, "PIECE_CELLS", 64 * 3)
    options = {"covariance_type": covariance_type, "ddof": 0, "tolerance": 1e-7}
    pieces = bj.fit_gaussian(x, y, missing=True, **options)
    assert_allclose(pieces.means[:, 2], expected, atol=1e-5)
    assert_allclose(pieces.covariances, chunked.covariances, atol=1e-5)


def test_error_bars_over_chunks(rng):
    x, y = TRUTH.rows(rng, 100)
    deviations = rng.uniform(0, 0.2, x.shape).astype(np.float32)
    chunked = in_passes(GaussianFitter(), *chunks(x, y, [40, 70], deviations)).model()
    whole = bj.fit_gaussian(x, y, noise=bj.gaussian_noise(deviations))
    assert_allclose(chunked.covariances, whole.covariances, atol=1e-6)


@pytest.mark.parametrize("ddof", [0, 1])
def test_each_column_of_a_diagonal_fit_has_the_variance_of_its_own_values(ddof, rng):
    x, y = TRUTH.rows(rng, 100)
    x[np.flatnonzero(y == 1)[3:], 1] = np.nan
    whole = bj.fit_gaussian(x, y, covariance_type="diag", missing=True, ddof=ddof)
    merged = in_turn(GaussianFitter("diag", ddof=ddof), *chunks(x, y, [40, 70]))
    for model in (whole, merged.model()):
        assert_allclose(model.means, [np.nanmean(x[y == c], axis=0) for c in (0, 1)], rtol=1e-6)
        assert_allclose(
            model.covariances, [np.nanvar(x[y == c], axis=0, ddof=ddof) for c in (0, 1)], rtol=1e-5
        )


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_error_bars_wider_than_the_rows_are_named(covariance_type, rng):
    x, y = TRUTH.rows(rng, 100)
    options = {"covariance_type": covariance_type, "noise": bj.gaussian_noise([0.1, 5, 0.1])}
    with pytest.warns(RuntimeWarning, match="error bars are too large.* column 1"):
        bj.fit_gaussian(x, y, **options)
    info = bj.fit_gaussian(x, y, return_info=True, **options)[1]
    assert not info.converged
    assert "too large" in info.cause
