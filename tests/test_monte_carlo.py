"""Importance sampling under noise, against references, quadrature and the closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import bayes_jax as bj
from bayes_jax._kernels.sampling import groups
from tests.oracles import (
    Truth,
    all_finite,
    directional_difference,
    random_covariance,
    random_truth,
    reference_cases,
    reference_truth,
    with_gaps,
)
from tests.scores import scores

KEY = jax.random.key(0)
ERRORS = ["posterior", "stderr", "ess"]
FAMILIES = {
    "laplace": (bj.laplace_noise, stats.laplace()),
    "uniform": (bj.uniform_noise, stats.uniform(-1, 2)),
    "student_t": (lambda scale: bj.student_t_noise(3.0, scale), stats.t(3)),
}


def convolved(truth, x, scale, distribution):
    """Log-likelihoods of diagonal classes, by quadrature over each visible feature's noise."""
    result = np.zeros((len(x), len(truth.means)))
    for (row, j), value in np.ndenumerate(x):
        if not np.isnan(value):
            width = np.broadcast_to(scale, x.shape)[row, j]
            reach = min(distribution.support()[1], (abs(value) + 12) / width)
            step = 2 * reach / 100_000
            u, deviations = (
                np.linspace(step / 2 - reach, reach - step / 2, 100_000),
                truth.covariances[:, j] ** 0.5,
            )
            # SciPy's normal density and `logsumexp` would take most of these tests' time.
            logs = (
                distribution.logpdf(u)
                - ((value - width * u - truth.means[:, j, None]) / deviations[:, None]) ** 2 / 2
            )
            top = logs.max(axis=1)
            total = np.exp(np.maximum(logs - top[:, None], -100)).sum(axis=1)
            result[row] += top + np.log(total * step / (deviations * np.sqrt(2 * np.pi)))
    return result


def assert_within_error(result, expected):
    assert (abs(np.asarray(result.posterior) - expected) <= 4.5 * np.asarray(result.stderr) + 1e-6).all()


@reference_cases("noisy_features")
@pytest.mark.quick
def test_reference_values(inputs, expected, x64):
    model, family = reference_truth(inputs).model(), inputs["noise"]
    if family == "gaussian":
        noise = bj.gaussian_noise(inputs.get("scale"), covariance=inputs.get("noise_covariance"))
        assert_allclose(bj.posterior(model, inputs["x"], noise=noise), expected["posterior"], rtol=1e-12)
    else:
        noise = FAMILIES[family][0](inputs["scale"])
    result = bj.monte_carlo_posterior(model, inputs["x"], noise, KEY, num_samples=100_000)
    assert_within_error(result, expected["posterior"])
    assert_allclose(result.posterior, expected["posterior"], rtol=0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_narrow_and_wide_noise_outliers_and_gaps(family, rng):
    truth, (build, distribution) = random_truth(rng, "diag", features=5, condition=3), FAMILIES[family]
    scale = np.repeat([0.02, 0.3, 1, 50], 4)[:, None] * np.ones(5)
    scale[-1] = [0.02, 50, 1, 0.02, 50]
    x = truth.rows(rng, 16)[0] + scale * distribution.rvs((16, 5), random_state=rng)
    x[1::4, 0] += 20 + 2 * scale[1::4, 0]
    x[2::4, 1:3] = np.nan
    expected = convolved(truth, x, scale, distribution)
    options = {"noise": build(scale + 0 * x), "key": KEY, "missing": True, "num_samples": 2048}
    for choice in "reference", "auto":
        with bj.kernels(choice):
            result = scores([*ERRORS, "log_likelihood"], truth.model(), x, **options)
        assert result.ess.min() > 30, "below this the manual says to distrust a row"
        assert np.median(result.ess) > 500
        assert_within_error(result, special.softmax(expected + np.log(truth.priors), axis=1))
        assert_allclose(result.log_likelihood, expected, atol=0.2, rtol=1e-5)


def test_the_standard_error_has_its_coverage(rng):
    truth, covariance = random_truth(rng), random_covariance(rng, 4)
    x = with_gaps(rng, truth.rows(rng, 1000)[0])
    x = x[np.isfinite(x).any(axis=1)]
    result = bj.monte_carlo_posterior(
        truth.model(), x, bj.gaussian_noise(covariance=covariance), KEY, missing=True, num_samples=1200
    )
    deviations = (result.posterior - truth.partial_posterior(x, covariance))[:, 0] / result.stderr[:, 0]
    assert 0.925 < np.mean(abs(deviations) < 1.96) < 0.975
    assert abs(deviations.mean()) < 0.15


def test_a_rows_result_depends_on_the_key_and_its_index_alone(rng):
    model, x = random_truth(rng).model(), rng.normal(size=(40, 4))

    def posterior(x, key, **options):
        return bj.posterior(model, x, noise=bj.laplace_noise(1.0), key=key, num_samples=64, **options)

    whole = np.asarray(posterior(x, KEY))
    assert_allclose(
        posterior(x[:35].reshape(5, 7, 4), KEY, memory_budget=100_000).reshape(35, 3), whole[:35], atol=1e-5
    )
    assert abs(posterior(x, jax.random.PRNGKey(1)) - whole).max() > 1e-3
    keys = jax.random.split(KEY, 40)
    assert_allclose(posterior(x, keys), jax.vmap(posterior)(x, keys), atol=1e-5)


def test_zero_noise_and_rules(rng):
    truth = random_truth(rng)
    x, rule = truth.rows(rng, 50)[0] * 2, bj.min_risk(reject_cost=0.1, outlier_level=0.05)
    expected = bj.classify(truth.model(), x, rule)
    assert {bj.REJECT, bj.OUTLIER} < set(expected.action.tolist())
    result = bj.classify(truth.model(), x, rule, noise=bj.uniform_noise(0.0), key=KEY)
    assert_array_equal(result.action, expected.action)
    assert_allclose(result.confidence, expected.confidence, atol=1e-5)


@pytest.mark.parametrize("is_correlated", [False, True])
def test_distances_are_those_under_gaussian_noise_of_the_same_variance(is_correlated, auto, rng):
    truth, df, scale = random_truth(rng), np.array([1.5, 3, 4, 9]), np.array([0.5, 1, 2, 0])
    x, covariance = with_gaps(rng, truth.rows(rng, 16)[0]), random_covariance(rng, 4)
    noise, counted = bj.gaussian_noise(covariance=covariance), ~np.isnan(x)
    if not is_correlated:
        noise, covariance = bj.student_t_noise(df, scale), np.diag(scale**2 * df / (df - 2))
        counted[:, 0] = False
    model = bj.student_t(truth.means, truth.covariances, 5.0)
    found = bj.squared_mahalanobis(model, x, noise=noise, key=KEY, missing=True)
    for row, seen, distances in zip(x, counted, np.asarray(found), strict=True):
        residuals = (row - truth.means)[:, seen, None]
        solved = np.linalg.solve((truth.dense + covariance)[:, seen][:, :, seen], residuals)
        assert_allclose(distances, (residuals * solved).sum(axis=(1, 2)), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("family", ["laplace", "uniform"])
def test_gradients_estimate_the_true_ones(family, rng):
    truth, (build, distribution) = random_truth(rng, "diag", features=2), FAMILIES[family]
    point = (truth.means, truth.covariances, np.array([[0.5, 1.0], [np.nan, -1]]), np.array([0.7, 1.2]))

    def ours(means, variances, x, scale):
        model = bj.gaussian(means, variances, covariance_type="diag")
        return bj.log_likelihood(
            model, x, noise=build(scale), key=KEY, missing=True, num_samples=200_000
        ).sum()

    def theirs(means, variances, x, scale):
        return convolved(Truth(means, variances, None), x, scale, distribution).sum()

    gradients = jax.jit(jax.grad(ours, range(4)))(*point)
    assert all_finite(gradients)
    assert gradients[2][1, 0] == 0
    for index, gradient in enumerate(gradients):
        direction = [np.full(part.shape, float(i == index)) for i, part in enumerate(point)]
        assert_allclose(gradient.sum(), directional_difference(theirs, point, direction, 1e-3), atol=0.03)


def gain_log_prob(spread, observed, true):
    """`observed = true * exp(spread * z)`."""
    ratio = jnp.where(true > 0, observed / true, 1)
    return jnp.where(
        true > 0, jax.scipy.stats.norm.logpdf(jnp.log(ratio), 0, spread) - jnp.log(observed), -jnp.inf
    )


def gain_sample(spread, key, observed):
    true = observed * jnp.exp(spread * jax.random.normal(key, observed.shape))
    return true, gain_log_prob(spread, true, observed)


@pytest.mark.parametrize("summed", [False, True])
def test_multiplicative_noise_with_gaps(summed):
    truth = Truth(
        np.array([[4.0, 5], [6, 6]]), np.array([[0.3, 1], [0.1, 0.5]]), np.array([0.6, 0.4]), "diag"
    )
    x, grid = np.array([[5, 5], [3, 12], [6, np.nan]]), np.linspace(0.01, 15, 3000)[:, None, None, None]
    terms = stats.lognorm.pdf(x[:, None], 0.3, scale=grid) * stats.norm.pdf(
        grid, truth.means, truth.covariances**0.5
    )
    joint = np.nanprod(np.trapezoid(terms, grid.ravel(), axis=0), axis=-1) * truth.priors
    noise = bj.custom_noise(gain_log_prob, gain_sample, 0.3)
    if summed:

        def sample(spread, key, observed):
            true, terms = gain_sample(spread, key, observed)
            return true, jnp.where(jnp.isnan(observed), 0, terms).sum()

        noise = bj.custom_noise(lambda *arguments: jnp.nansum(gain_log_prob(*arguments)), sample, 0.3)
    result = scores(
        [*ERRORS, "log_evidence"], truth.model(), x, noise=noise, key=KEY, missing=True, num_samples=20_000
    )
    assert_within_error(result, joint / joint.sum(axis=1, keepdims=True))
    assert result.stderr.max() < 0.005
    assert_allclose(result.log_evidence, np.log(joint.sum(axis=1)), atol=0.03)


def test_quantizing_noise_and_rows_that_it_cannot_give():
    def log_prob(_, observed, true):
        return jnp.where((jnp.floor(true) == observed).all(), 0.0, -jnp.inf)

    def sample(_, key, observed):
        return observed + jax.random.uniform(key, observed.shape), jnp.zeros(())

    model = bj.gaussian([[0.0], [1.0]], [1.0, 0.01], covariance_type="spherical")
    result = bj.monte_carlo_posterior(model, [[0.0], [0.5]], bj.custom_noise(log_prob, sample, None), KEY)
    mass = np.diff(stats.norm.cdf([[0], [1]], [0, 1], [1, 0.1]), axis=0)[0]
    assert abs(result.posterior[0, 0] - mass[0] / mass.sum()) < 4 * result.stderr[0, 0] < 0.08
    assert np.isnan(result.posterior[1]).all()
    assert result.ess[1] == 0
    with pytest.raises(ValueError, match="must guess rows of shape"):
        bj.decide(
            model, [0.0], noise=bj.custom_noise(log_prob, lambda *_: (jnp.zeros(2), 0.0), None), key=KEY
        )


def test_memory_is_bounded_whatever_the_rows_and_samples(rng):
    model = random_truth(rng, classes=10, features=10).model()
    x = jax.ShapeDtypeStruct((10**6, 10), np.float32)
    decide = jax.jit(lambda x: bj.decide(model, x, noise=bj.laplace_noise(1.0), key=KEY, num_samples=10**6))
    assert decide.lower(x).compile().memory_analysis().temp_size_in_bytes < 2**26


@pytest.mark.parametrize(("function", "missing"), [(bj.posterior, False), (bj.squared_mahalanobis, True)])
def test_memory_is_bounded_whatever_the_classes(function, missing, rng):
    model, budget = (
        bj.gaussian(rng.normal(size=(1000, 256)), np.ones((1000, 256)), covariance_type="diag"),
        2**24,
    )
    options = {"noise": bj.laplace_noise(1.0), "key": KEY, "missing": missing, "memory_budget": budget}
    compiled = jax.jit(lambda *given: function(*given, **options)).lower(model, model.means[:1]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < budget


@pytest.mark.parametrize("missing", [False, True])
def test_classes_in_groups_get_the_results_of_all_at_once(missing, monkeypatch, rng):
    """Three classes make two groups and three chunks make two rounds, so that both are filled up."""
    truth, (build, distribution) = random_truth(rng, "diag"), FAMILIES["laplace"]
    x, samples = truth.rows(rng, 4)[0], 3000
    x = with_gaps(rng, x) if missing else x

    def results(budget):
        options = {"missing": missing, "num_samples": samples, "memory_budget": budget}
        names = [*ERRORS, "log_posterior", "squared_mahalanobis"]
        return scores(names, truth.model(), x, noise=build(0.7), key=KEY, **options)

    whole, (chunks, size) = results(None), groups.chunk_draws(3, 4, samples)
    budget = 2 * 4 * (groups.MATRICES_PER_CLASS * 4 + groups.CHUNKS_PER_CLASS * size) * 4
    monkeypatch.setattr(groups, "MIN_GROUP_BYTES", 1)
    monkeypatch.setattr(groups, "ROUND_WEIGHTS", 2 * 3 * size)
    assert (groups.group_size(3, 4, samples, np.dtype(np.float32), budget), chunks) == (2, 3)
    grouped = results(budget)
    for found, expected in zip(vars(grouped).values(), vars(whole).values(), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    joint = convolved(truth, x, 0.7, distribution) + np.log(truth.priors)
    assert_within_error(grouped, special.softmax(joint, axis=1))


def test_custom_noise_that_leaves_a_feature_exact():
    def log_prob(_, observed, true):
        return jax.scipy.stats.norm.logpdf(observed[0], true[0])

    def sample(_, key, observed):
        step = jax.random.normal(key)
        return observed.at[0].add(step), jax.scipy.stats.norm.logpdf(step)

    truth = Truth(np.array([[0.0, 0], [2, 1]]), np.array(1.0), np.array([0.5, 0.5]), "tied_spherical")
    x = np.array([[1.5, 1], [1.5, 0.3], [1.5, 0]])
    likelihood = bj.log_likelihood(truth.model(), x, noise=bj.custom_noise(log_prob, sample), key=KEY)
    assert_allclose(likelihood, truth.partial_log_likelihood(x, np.diag([1, 0])), atol=0.06)


def test_a_row_too_far_to_resolve_is_invalid():
    model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    result = jax.device_get(bj.monte_carlo_posterior(model, [[1e3], [1e9]], bj.laplace_noise(1.0), KEY))
    assert abs(result.posterior[0, 1] - special.expit(2)) < 4 * result.stderr[0, 1] < 0.01
    assert np.isnan(result.posterior[1]).all()
