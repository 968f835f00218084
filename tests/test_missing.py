"""Missing features and closed-form Gaussian noise, against SciPy row by row."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayes_jax as bj
from bayes_jax._kernels.dispatch.choice import using
from bayes_jax._kernels.xla import plans
from bayes_jax._kernels.xla.backend import Xla
from bayes_jax._scoring import few_gaps
from bayes_jax._scoring.driver import RowPriors, Settings
from tests.families import case
from tests.oracles import (
    TYPES,
    Truth,
    all_finite,
    densify,
    directional_difference,
    random_covariance,
    random_truth,
    reference_cases,
    reference_truth,
    with_gaps,
)


def assert_scores_match(truth, x, noise_covariance=0.0, tolerance=2e-5, **options):
    result = bj.classify(truth.model(), x, missing=True, posterior=True, **options)
    joint = truth.partial_log_likelihood(x, noise_covariance) + np.log(truth.priors)
    evidence = np.logaddexp.reduce(joint, axis=1)
    assert_allclose(result.log_evidence, evidence, rtol=tolerance, atol=tolerance)
    assert_allclose(np.exp(result.log_posterior), np.exp(joint - evidence[:, None]), atol=tolerance)


@reference_cases("missing_features")
@pytest.mark.quick
def test_reference_values(inputs, expected, x64):
    assert_allclose(
        bj.posterior(reference_truth(inputs).model(), inputs["x"], missing=True),
        expected["posterior"],
        rtol=1e-12,
    )


@pytest.mark.parametrize("covariance_type", TYPES)
def test_every_type_with_a_pattern_for_each_row(covariance_type, x64, rng):
    truth = random_truth(rng, covariance_type)
    assert_scores_match(truth, with_gaps(rng, truth.rows(rng, 60)[0]), tolerance=1e-11)


@pytest.mark.parametrize(
    ("covariance_type", "features"), [("full", 7), ("tied", 6), ("full", 1), ("diag", 3)]
)
def test_gaps_over_several_tiles(covariance_type, features, rng):
    truth = random_truth(rng, covariance_type, features=features)
    assert_scores_match(
        truth, with_gaps(rng, truth.rows(rng, 701)[0]).astype(np.float32), memory_budget=100_000
    )


@pytest.mark.parametrize("kernels", ["reference", "xla"])
def test_float32_at_a_condition_number_of_1e5(kernels, rng):
    truth = random_truth(rng, classes=2, features=10, condition=1e5, spread=0.05)
    truth = truth._replace(covariances=truth.covariances[0] * np.array([1, 1.3])[:, None, None])
    with bj.kernels(kernels):
        assert_scores_match(truth, with_gaps(rng, truth.rows(rng, 300)[0]).astype(np.float32), tolerance=5e-4)


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_the_fused_kernel_on_hard_rows(covariance_type, rng):
    truth = random_truth(rng, covariance_type, classes=2, features=4, condition=1e4, spread=0.05)
    x, y = truth.rows(rng, 400)
    model = bj.fit_gaussian(np.c_[x + 100, np.ones(400)], y, covariance_type=covariance_type)
    scatters = [np.cov(x[y == c].T) for c in range(2)]
    counts = np.bincount(y)
    if covariance_type == "tied":
        scatters = np.average(scatters, axis=0, weights=counts - 1)
    means = np.array([x[y == c].mean(axis=0) + 100 for c in range(2)])
    fitted = Truth(means, np.array(scatters), counts / 400, covariance_type)
    rows = with_gaps(rng, np.c_[x + 100, rng.normal(size=400)]).astype(np.float32)
    rows[0], rows[1, 0] = np.nan, np.inf
    std = np.full((400, 5), 0.01, np.float32)
    for noise, added in ((None, 0), (bj.gaussian_noise(std), 1e-4 * np.eye(4))):
        with using(Xla(plans.GPU)):
            posterior = np.asarray(bj.posterior(model, rows, missing=True, noise=noise))
        assert np.isnan(posterior[1]).all()
        assert_allclose(posterior[0], fitted.priors, rtol=1e-6)
        assert_allclose(posterior[2:], fitted.partial_posterior(rows[2:, :4].astype(float), added), atol=5e-4)


def test_nothing_visible_gives_the_prior_and_infinity_is_not_missing(rng):
    truth = random_truth(rng)
    x = np.array([[np.nan] * 4, [np.nan, np.inf, 0, 0], [np.nan, 1, 0, 0]])
    result = bj.classify(truth.model(), x, bj.min_risk(outlier_level=0.99), missing=True, posterior=True)
    assert_allclose(np.exp(result.log_posterior[0]), truth.priors, rtol=1e-6)
    assert_array_equal(result.action[:2], [truth.priors.argmax(), bj.INVALID])
    assert_array_equal(bj.decide(truth.model(), x), bj.INVALID)


def test_outliers_use_the_visible_degrees_of_freedom(rng):
    x, y = random_truth(rng, classes=1).rows(rng, 100)
    model = bj.fit_gaussian(np.c_[x, np.ones(100)], y)
    rows = with_gaps(rng, rng.normal(size=(300, 5)) * 2)
    distances = np.asarray(bj.squared_mahalanobis(model, rows, missing=True))[:, 0]
    truth = Truth(x.mean(axis=0)[None], np.cov(x.T)[None], np.ones(1))
    at_mean = truth.partial_log_likelihood(rows[:, :4] * 0 + truth.means)
    assert_allclose(
        distances, 2 * (at_mean - truth.partial_log_likelihood(rows[:, :4]))[:, 0], rtol=1e-4, atol=1e-5
    )
    beyond = stats.chi2.sf(distances, np.isfinite(rows[:, :4]).sum(axis=1)) < 0.01
    assert 0.1 < beyond.mean() < 0.9
    assert_array_equal(
        bj.decide(model, rows, bj.min_risk(outlier_level=0.01), missing=True) == bj.OUTLIER, beyond
    )


@pytest.mark.parametrize("covariance_type", ["tied", "tied_diag"])
def test_tied_classes_stay_right_far_away(covariance_type):
    model = bj.gaussian(
        [[0, 0], [1, 1]],
        np.eye(2) if covariance_type == "tied" else np.ones(2),
        covariance_type=covariance_type,
    )
    x = np.array([[1e8, np.nan], [np.nan, -1e8]])
    assert_allclose(bj.log_posterior(model, x, missing=True), [[-1e8, 0], [0, -1e8]], rtol=1e-6)
    assert_allclose(
        bj.log_posterior(model, x, missing=True, noise=bj.gaussian_noise(np.ones((2, 1)))),
        [[-5e7, 0], [0, -5e7]],
        rtol=1e-6,
    )


@pytest.mark.parametrize(("covariance_type", "noisy"), [("full", False), ("tied", True), ("diag", True)])
def test_gradients_match_differences_and_vanish_where_missing(covariance_type, noisy, x64, rng):
    truth, other = random_truth(rng, covariance_type), random_truth(rng, covariance_type)
    x = with_gaps(rng, truth.rows(rng, 12)[0])
    point = (*truth[:2], x, rng.uniform(size=x.shape) * noisy + 0 * x)
    direction = (*other[:2], rng.normal(size=x.shape), rng.normal(size=x.shape) * noisy)

    def ours(means, covariances, x, std):
        model = Truth(means, covariances, truth.priors, covariance_type).model()

        def one(x, std):
            return bj.log_posterior(model, x, missing=True, noise=bj.gaussian_noise(std) if noisy else None)

        return (jax.vmap(one) if covariance_type == "diag" else one)(x, std)[:, 0].sum()

    def theirs(means, covariances, x, std):
        moved = Truth(means, covariances, truth.priors, covariance_type)
        return np.log(moved.partial_posterior(x, np.nan_to_num(std)[..., None] ** 2 * np.eye(4))[:, 0]).sum()

    gradients = jax.jit(jax.grad(ours, range(4)))(*point)
    assert all_finite(gradients)
    assert not np.asarray(gradients[2:])[:, np.isnan(x)].any()
    assert_allclose(
        sum(map(np.vdot, gradients, direction)), directional_difference(theirs, point, direction), rtol=1e-6
    )


@pytest.mark.parametrize("covariance_type", TYPES)
def test_shared_noise_is_a_model_of_the_simplest_type(covariance_type, x64, rng):
    truth = random_truth(rng, covariance_type)
    std = rng.uniform(size=4)
    covariance = random_covariance(rng, 4)
    tied, kind = covariance_type.startswith("tied"), covariance_type.removeprefix("tied_")
    for noise, added, least in (
        (bj.gaussian_noise(0.5), np.eye(4) / 4, kind),
        (bj.gaussian_noise(std), np.diag(std**2), kind.replace("spherical", "diag")),
        (bj.gaussian_noise(covariance=covariance), covariance, "tied" if tied else "full"),
    ):
        model = bj.add_noise(truth.model(), noise)
        assert model.covariance_type == (f"tied_{least}" if tied and least != "tied" else least)
        assert_allclose(
            densify(model.covariances, model.covariance_type, 3, 4), truth.dense + added, atol=1e-12
        )
    assert_scores_match(truth, with_gaps(rng, truth.rows(rng, 60)[0]), added, 1e-11, noise=noise)


@pytest.mark.parametrize(
    ("covariance_type", "correlated"), [("full", False), ("tied", True), ("diag", False), ("spherical", True)]
)
@pytest.mark.quick
def test_noise_for_each_row_with_gaps(covariance_type, correlated, rng):
    truth = random_truth(rng, covariance_type, features=3)
    x = with_gaps(rng, truth.rows(rng, 300)[0]).astype(np.float32)
    roots = rng.normal(size=(300, 3, 2)) if correlated else rng.uniform(size=(300, 3, 1)) * np.eye(3)
    covariances = roots @ roots.mT
    unknown = covariances + 0 * x[:, :, None] + 0 * x[:, None]
    noise = (
        bj.gaussian_noise(covariance=unknown)
        if correlated
        else bj.gaussian_noise(np.einsum("nii->ni", unknown) ** 0.5)
    )
    assert_scores_match(truth, x, covariances, noise=noise, memory_budget=50_000)


def test_zero_noise_equals_none_and_bad_noise_spoils_its_row(rng):
    truth = random_truth(rng)
    model, x = truth.model(), truth.rows(rng, 4)[0]
    for noise in (
        bj.gaussian_noise(0.0),
        bj.gaussian_noise(np.zeros((4, 1))),
        bj.gaussian_noise(covariance=np.zeros((4, 4, 4))),
    ):
        assert_allclose(bj.posterior(model, x, noise=noise), truth.posterior(x), atol=2e-6)
    covariances = np.tile(np.eye(4) / 100, (4, 1, 1))
    covariances[1, 0, 0], covariances[2, 0, 1], covariances[3, [0, 1], [1, 0]] = np.nan, 0.005, 0.02
    assert np.isnan(
        bj.posterior(model, x, noise=bj.gaussian_noise(covariance=covariances))[:, 0]
    ).tolist() == [0, 1, 1, 1]
    traced = jax.jit(lambda std: bj.decide(model, x, noise=bj.gaussian_noise(std)) == bj.INVALID)
    assert traced(jnp.array([[1], [-1], [jnp.inf], [jnp.nan]])).tolist() == [0, 1, 1, 1]
    assert traced(-1.0).all()


def test_one_rows_error_bars_may_be_nan_where_it_has_gaps(rng):
    truth, noise = random_truth(rng), bj.gaussian_noise([0.5, np.nan, 0.5, 0.5])
    x = np.array([[1, np.nan, 0, 0], [1, 1, 0, 0]])
    result = bj.posterior(truth.model(), x, missing=True, noise=noise)
    assert_allclose(result, [truth.partial_posterior(x, np.eye(4) / 4)[0], [np.nan] * 3], atol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bj.gaussian_noise([0.1, -0.1]), "0 or more; got -0.1"),
        (lambda: bj.laplace_noise(-1), "scale must be 0 or more"),
        (lambda: bj.student_t_noise(0, 1), "df must be positive"),
        (lambda: bj.gaussian_noise(), "either std or covariance"),
        (lambda: bj.gaussian_noise(covariance=[[1, 2], [2, 1]]), "semidefinite"),
        (lambda: bj.gaussian_noise(covariance=[1, 2]), r"\(\.\.\., d, d\)"),
        (lambda: bj.gaussian_noise(covariance=np.eye(3)), r"\(2, 2\)"),
        (lambda: bj.gaussian_noise(np.ones(5)), "does not broadcast"),
        (lambda: bj.gaussian_noise(np.ones((4, 2))), "do not match the rows"),
        (lambda: bj.gaussian_noise(np.nan), "NaN"),
        (lambda: bj.uniform_noise(1.0), "needs a key"),
    ],
)
def test_bad_noise(build, message, rng):
    with pytest.raises(ValueError, match=message):
        bj.decide(random_truth(rng, features=2).model(), np.zeros((5, 2)), noise=build())


def test_noise_is_never_matched_to_the_wrong_column(rng):
    frame = pd.DataFrame(rng.normal(size=(20, 2)), columns=["a", "b"])
    model = bj.fit_gaussian(frame, np.arange(20) % 2)
    with pytest.raises(ValueError, match="in the order"):
        bj.decide(model, frame[["b", "a"]], noise=bj.gaussian_noise([1, 2]))
    with pytest.raises(ValueError, match="all rows share"):
        bj.add_noise(model, bj.laplace_noise(1.0))


@pytest.mark.parametrize(("std", "gap"), [(0.1, (0, 0.002)), (0.3, (0.003, 0.01)), (1.0, (0.04, 0.07))])
def test_the_probit_formula_holds_for_small_noise_only(std, gap):
    model = bj.gaussian([[0, 0], [2, 0]], 1.0, covariance_type="tied_spherical")
    x, noise = np.c_[np.linspace(-4, 6, 101), np.full(101, np.nan)], bj.gaussian_noise([std, np.nan])
    approximate = bj.probit_posterior(model, x, noise, missing=True)
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    plain_average = stats.logistic.cdf(2 * (x[:, :1] + std * nodes) - 2) @ weights / weights.sum()
    # A sigmoid and its probit stand-in differ by up to 0.0177.
    assert_allclose(approximate[:, 1], plain_average, atol=0.0177)
    assert gap[0] < np.abs(approximate - bj.posterior(model, x, missing=True, noise=noise)).max() < gap[1]
    with pytest.raises(ValueError, match="tied covariance"):
        bj.probit_posterior(bj.gaussian([[0], [2]], [1, 2], covariance_type="spherical"), [0], noise)


@pytest.mark.parametrize("name", ["dense", "categorical", "tree", "stack"])
def test_a_batch_with_few_gaps_gets_the_answers_of_one_pass(name, auto, monkeypatch):
    model, x = case(name).model, np.array(case(name).x)
    x[::9, 1], x[5, 0] = np.nan, np.inf
    if name == "categorical":
        x[7, 0] = -1
    expected = bj.classify(model, x, posterior=True, missing=True)
    monkeypatch.setattr(few_gaps, "MIN_VALUES", 0)
    assert few_gaps.has_few_gaps(model, x, Settings(bj.min_risk(), RowPriors(), (None,), None))
    found = bj.classify(model, x, posterior=True, missing=True)
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=2e-5), found, expected)
    np.testing.assert_allclose(
        bj.posterior(model, x, missing=True), np.exp(expected.log_posterior), atol=1e-5
    )
