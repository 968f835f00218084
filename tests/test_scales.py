"""Float32 columns and error bars whose squares are out of range, against SciPy in ordinary units."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import bayes_jax as bj
from tests.oracles import Truth, all_finite, random_truth, with_gaps
from tests.scores import scores

KEY = jax.random.key(0)
UNITS = np.array([[2e-19, 1, 1, 1], [1, 3e19, 1, 1], [1e-28, 1e28, 3e19, 2e-19]])
ROWS = 40


@pytest.fixture(params=["reference", "xla", "auto"])
def kernels(request):
    with bj.kernels(request.param):
        yield


def in_units(truth, units):
    squares = np.outer(units, units) if truth.covariance_type in ("full", "tied") else units**2
    return truth._replace(means=truth.means * units, covariances=truth.covariances * squares)


def as_matrices(std):
    return std[..., None] ** 2 * np.eye(std.shape[-1])


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
@pytest.mark.parametrize("observed", ["whole", "gaps", "error bars"])
def test_a_column_scores_as_in_any_other_unit(observed, covariance_type, kernels, rng):
    truth, missing = random_truth(rng, covariance_type), observed != "whole"
    x, std = truth.rows(rng, ROWS)[0], rng.random((ROWS, 4)) * (observed == "error bars")
    x = with_gaps(rng, x) if missing else x
    expected = truth.partial_log_likelihood(x, as_matrices(std))
    for units in UNITS:
        model, rows = in_units(truth, units).model(), np.float32(x * units)
        options = {"missing": missing, "noise": bj.gaussian_noise(std * units) if std.any() else None}
        found = scores(["posterior", "log_likelihood"], model, rows, **options)
        assert_allclose(found.posterior, special.softmax(expected + np.log(truth.priors), axis=1), atol=1e-5)
        log_volumes = ~np.isnan(x) @ np.log(units)
        assert_allclose(found.log_likelihood, expected - log_volumes[:, None], 2e-6, 2e-5)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_an_enormous_error_bar_drops_its_feature(covariance_type, kernels, rng):
    truth = random_truth(rng, covariance_type)
    x, std = truth.rows(rng, ROWS)[0], rng.random((ROWS, 4))
    wide = np.eye(ROWS, 4, dtype=bool) | (np.arange(ROWS) == 4)[:, None]
    expected = truth.partial_log_likelihood(np.where(wide, np.nan, x), as_matrices(std))
    for units, bar in (np.ones(4), 1e20), (np.ones(4), 3e38), (UNITS[0], 1e20), (UNITS[1], 1e30):
        model, rows = in_units(truth, units).model(), np.float32(x * units)
        options = {"missing": True, "noise": bj.gaussian_noise(np.where(wide, bar, std * units))}
        found = scores(["posterior", "log_likelihood"], model, rows, **options)
        assert_allclose(found.posterior, special.softmax(expected + np.log(truth.priors), axis=1), atol=2e-5)
        rest = np.where(wide, stats.norm.logpdf(0, 0, bar), -np.log(units)).sum(axis=1, keepdims=True)
        assert_allclose(found.log_likelihood, expected + rest, 2e-6, 2e-5)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_shared_error_bars(covariance_type, traced, rng):
    def posterior(model, x, std):
        return bj.posterior(model, x, noise=bj.gaussian_noise(std))

    truth, score = random_truth(rng, covariance_type), jax.jit(posterior) if traced else posterior
    x, std = truth.rows(rng, ROWS)[0], rng.random(4)
    for units in UNITS:
        found = score(in_units(truth, units).model(), np.float32(x * units), np.float32(std * units))
        assert_allclose(found, truth.partial_posterior(x, as_matrices(std)), atol=1e-5)
    expected = truth.partial_posterior(x * [np.nan, 1, 1, 1], as_matrices(std))
    for bar in 1e20, 1e35:
        assert_allclose(score(truth.model(), np.float32(x), np.float32([bar, *std[1:]])), expected, atol=1e-5)


def test_error_covariances(kernels, rng):
    truth, units = random_truth(rng), np.array([1e-15, 1e18, 1, 1])
    x, roots = truth.rows(rng, ROWS)[0], rng.normal(size=(ROWS, 4, 4)) / 2
    noise = bj.gaussian_noise(covariance=roots @ roots.mT * np.outer(units, units))
    found = bj.posterior(in_units(truth, units).model(), np.float32(x * units), noise=noise)
    assert_allclose(found, truth.partial_posterior(x, roots @ roots.mT), atol=1e-5)


def test_an_error_covariance_that_float32_cannot_hold_is_refused():
    for variance in 4e-39, 9e38:
        with pytest.raises(ValueError, match="column 1 is beyond the range of float32"):
            bj.gaussian_noise(covariance=np.diag([1, variance])[None])
    bj.gaussian_noise(covariance=[np.diag([0, 1e-50]), np.diag([np.inf, 1])])


def test_gradients(rng):
    truth = random_truth(rng)
    x, std = with_gaps(rng, truth.rows(rng, ROWS)[0]), rng.random((ROWS, 4))

    @jax.jit
    @jax.grad
    def gradient(given, model):
        return bj.log_likelihood(model, given[0], missing=True, noise=bj.gaussian_noise(given[1]))[:, 0].sum()

    expected = np.zeros_like(x)
    for slopes, row, matrix in zip(expected, x, truth.dense[0] + as_matrices(std), strict=True):
        seen = ~np.isnan(row)
        slopes[seen] = np.linalg.solve(matrix[seen][:, seen], (truth.means[0] - row)[seen])
    for units in UNITS:
        found = gradient(np.float32([x * units, std * units]), in_units(truth, units).model())
        assert all_finite(found)
        assert_allclose(np.asarray(found[0]) * units, expected, atol=2e-5)
    assert all_finite(gradient(np.float32([x, std + 1e20 * np.eye(ROWS, 4)]), truth.model()))


@pytest.mark.parametrize("missing", [False, True])
def test_monte_carlo(missing, rng):
    truth = random_truth(rng)
    x, std = truth.rows(rng, ROWS)[0], rng.random((ROWS, 4))
    x, wide = with_gaps(rng, x) if missing else x, np.eye(ROWS, 4, dtype=bool)
    expected = truth.partial_posterior(np.where(wide, np.nan, x), as_matrices(std))
    for units in np.ones(4), *UNITS[:2]:
        noise = bj.gaussian_noise(np.where(wide, 1e30, std * units))
        model, rows = in_units(truth, units).model(), np.float32(x * units)
        result = bj.monte_carlo_posterior(model, rows, noise, KEY, missing=missing)
        assert result.ess.min() > 100
        assert (abs(result.posterior - expected) <= 4.5 * result.stderr + 1e-6).all()


@pytest.mark.parametrize(
    ("build", "distribution"), [(bj.laplace_noise, stats.laplace()), (bj.uniform_noise, stats.uniform(-1, 2))]
)
def test_enormous_noise_gives_every_class_its_own_density(build, distribution, rng):
    truth = random_truth(rng)
    x, scales = np.tile(truth.rows(rng, 1)[0], (4, 1)), np.zeros((4, 4))
    expected = truth.partial_log_likelihood(x * [np.nan, 1, 1, 1])
    scales[:, 0], offsets = [1e8, 1e20, 1e20, 1e30], np.array([0, 0, 0.5, -0.9])
    x[:, 0] += offsets * scales[:, 0]
    found = bj.log_likelihood(truth.model(), np.float32(x), noise=build(scales), key=KEY, num_samples=20_000)
    assert_allclose(
        found, expected + (distribution.logpdf(offsets) - np.log(scales[:, 0]))[:, None], atol=0.03
    )


@pytest.mark.parametrize("is_custom", [False, True])
def test_wide_noise_resolves_classes_that_are_narrow_beside_the_others(is_custom, rng):
    """The wide class sets how far the noise is narrowed, so the others lie many deviations from the row."""
    truth = random_truth(rng, "diag")
    x, scales = np.tile(truth.rows(rng, 1)[0], (4, 1)), np.zeros((4, 4))
    expected = truth.partial_log_likelihood(x * [np.nan, 1, 1, 1])
    scales[:, 0], offsets = [1e14, 1e20, 1e20, 1e30], np.array([1, 0, 0.5, -0.9])
    x[:, 0] += offsets * scales[:, 0]
    truth.means[2, 0], truth.covariances[2, 0] = 1e8, 1e12
    model = truth.model()
    if is_custom:
        model = bj.custom(
            lambda params, row: jax.scipy.stats.norm.logpdf(row, *params).sum(),
            (np.float32(truth.means), np.float32(np.sqrt(truth.covariances))),
            num_features=4,
            sample=lambda params, key: params[0] + params[1] * jax.random.normal(key, (4,)),
        )
    found = bj.log_likelihood(
        model, np.float32(x), noise=bj.laplace_noise(scales), key=KEY, num_samples=20_000
    )
    assert_allclose(found, expected + stats.laplace.logpdf(x[:, :1], 0, scales[:, :1]), atol=0.03)


def test_what_is_computed_from_a_model_has_no_unit(rng):
    truth = random_truth(rng, classes=2)
    tied = Truth(truth.means, truth.covariances[0], truth.priors, "tied")
    x, std = truth.rows(rng, ROWS)[0], rng.random((ROWS, 4))
    marginal = jax.jit(lambda model, x: bj.posterior(bj.marginalize(model, [0, 1]), x[:, :2]))

    def results(units):
        model, rows, noise = (
            in_units(truth, units).model(),
            np.float32(x * units),
            bj.gaussian_noise(std * units),
        )
        heavy = bj.student_t(*in_units(truth, units)[:2], 4.0)
        selection = bj.select_features(model, 2)
        return selection.indices, [
            selection.history,
            marginal(model, rows),
            bj.bhattacharyya_distance(model),
            bj.bayes_error(model).value,
            bj.posterior(heavy, rows * np.float32([1, 1, np.nan, 1]), missing=True),
            bj.probit_posterior(in_units(tied, units).model(), rows, noise),
        ]

    columns, expected = results(np.ones(4))
    for units in UNITS:
        chosen, found = results(units)
        assert_array_equal(chosen, columns)
        for value, right in zip(found, expected, strict=True):
            assert_allclose(value, right, atol=1e-5)


@pytest.mark.usefixtures("auto")
@pytest.mark.parametrize(
    "fit",
    [
        lambda x, y: bj.fit_gaussian(x, y),
        lambda x, y: bj.fit_gaussian(x, y, covariance_type="low_rank", rank=1),
        lambda x, y: bj.fit_gaussian(x, y, covariance_type="tied_low_rank", rank=1, mean_rank=2),
        lambda x, y: bj.fit_predictive(x, y),
    ],
    ids=["full", "low rank", "reduced", "predictive"],
)
def test_timestamps_that_move_together_fit_as_they_do_near_zero(fit, rng):
    y = np.arange(300) % 3
    x = 300 * rng.normal(size=(300, 1)) + 30 * rng.normal(np.eye(4)[y])
    expected = bj.posterior(fit(x, y), x[:ROWS])
    assert_allclose(bj.posterior(fit(x + 1.7e9, y), x[:ROWS] + 1.7e9), expected, atol=1e-4)
