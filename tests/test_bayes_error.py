"""The exact and the sampled Bayes error, and the derivatives of errors and bounds."""

import functools
import itertools
from decimal import Decimal, localcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from scipy.spatial.distance import mahalanobis

import bayes_jax as bj
from tests.oracles import (
    TYPES,
    Truth,
    all_finite,
    gx2_error,
    random_covariance,
    random_truth,
    reference_cases,
    reference_truth,
)
from tests.padding import padded

pytestmark = pytest.mark.usefixtures("auto")


@reference_cases("gaussian_bayes_error", "gaussian_chernoff", "regions_1d")
@pytest.mark.quick
def test_reference_values(inputs, expected, dtype):
    truth = reference_truth(inputs)
    result = bj.bayes_error((padded(truth) if len(truth.means) == 2 else truth).model())
    assert result.converged
    assert result.stderr == 0
    # The logarithm's absolute error is the value's relative one, and 1e-40 is no normal float32.
    assert_allclose(
        result.log_value, np.log(expected["bayes_error"]), atol=1e-4 if dtype is np.float32 else 1e-9, rtol=0
    )


@pytest.mark.parametrize("covariance_type", TYPES)
def test_two_classes_of_every_type_match_gx2(covariance_type, x64, rng):
    for _ in range(3):
        truth = random_truth(rng, covariance_type, classes=2)
        # gx2 integrates each distribution function to 1e-6; the reference values hold us to 1e-9.
        assert_allclose(bj.bayes_error(truth.model()).value, gx2_error(truth), atol=1e-6, rtol=0)


def line_error_by_quadrature(truth):
    grid = np.linspace(-40, 40, 400_001)
    joint = np.exp(truth.log_likelihood(grid[:, None])) * truth.priors
    return integrate.trapezoid(np.sort(joint)[:, :-1].sum(axis=1), grid)


@pytest.mark.parametrize("covariance_type", ["full", "tied_spherical"])
def test_many_classes_on_a_line(covariance_type, dtype, rng):
    for trial in range(4):
        truth = random_truth(rng, covariance_type, classes=7, features=1, spread=4)
        if trial == 1:
            truth.means[1], truth.priors[:] = truth.means[0], [0.25, 0.25, 0, 0.2, 0.1, 0.1, 0.1]
        if covariance_type == "full":
            truth.covariances[:] = 1 + 1e-7 * truth.covariances if trial == 2 else truth.covariances**5
        assert_allclose(bj.bayes_error(truth.model()).value, line_error_by_quadrature(truth), rtol=1e-5)


def test_a_line_far_into_the_tails(x64):
    model = bj.gaussian([[0.0], [100.0], [200.0]], 1.0, covariance_type="tied_spherical")
    assert_allclose(bj.bayes_error(model).log_value, np.log(4 / 3) + stats.norm.logsf(50), rtol=1e-13)


def log_line_error_from_crossings(truth):
    """The regions are found to 80 digits. Thin ones are integrated by Gauss-Legendre, and others by tails."""
    nodes, weights = np.polynomial.legendre.leggauss(20)

    def log_mass(low, high):
        if (high - low) * max(abs(low), abs(high), 1) < 1:
            half = float(high - low) / 2
            return special.logsumexp(stats.norm.logpdf(float(low) + half * (1 + nodes)), b=half * weights)
        far, near = special.log_ndtr(sorted(map(float, (low, high) if low + high < 0 else (-low, -high))))
        return near + np.log1p(-np.exp(far - near)) if near > -1e12 else -np.inf

    with localcontext(prec=80):
        classes = [
            (Decimal(mean), Decimal(variance), Decimal(prior).ln() - Decimal(variance).ln() / 2)
            for mean, variance, prior in zip(
                truth.means[:, 0], truth.dense.ravel(), truth.priors, strict=True
            )
        ]
        cuts = [Decimal("-1e60"), Decimal("1e60")]
        for (m0, v0, peak0), (m1, v1, peak1) in itertools.combinations(classes, 2):
            a, b, c = 1 / v1 - 1 / v0, m0 / v0 - m1 / v1, m1**2 / v1 - m0**2 / v0 + 2 * (peak0 - peak1)
            cuts += [(sign * (b * b - a * c).sqrt() - b) / a for sign in (1, -1) if b * b > a * c]
        terms = []
        for low, high in itertools.pairwise(sorted(cuts)):
            winner = np.argmax([peak - ((low + high) / 2 - m) ** 2 / v / 2 for m, v, peak in classes])
            terms += [
                np.log(truth.priors[c]) + log_mass((low - m) / v.sqrt(), (high - m) / v.sqrt())
                for c, (m, v, _) in enumerate(classes)
                if c != winner
            ]
    return special.logsumexp(terms)


@pytest.mark.parametrize(("decades", "unit"), [(3, 1), (6, 1), (12, 1), (3, 2e-19), (3, 3e19)])
def test_many_classes_on_a_line_at_extreme_variances(decades, unit, rng):
    for _ in range(10):
        deviations = unit * 10 ** rng.uniform(-decades, decades, 7)
        means = rng.normal(size=7) * np.minimum(1e5 * deviations, unit * 10.0 ** rng.integers(decades + 1))
        truth = Truth(means[:, None], deviations[:, None, None] ** 2, rng.dirichlet(np.ones(7)))
        result = bj.bayes_error(truth.model())
        assert result.converged
        assert_allclose(result.log_value, log_line_error_from_crossings(truth), rtol=1e-6, atol=1e-5)


def test_near_classes_on_a_line_beside_a_very_distant_one():
    model = bj.gaussian([[0.0], [0.1], [8e6]], 1.0, covariance_type="tied_spherical")
    assert_allclose(bj.bayes_error(model).value, 2 / 3 * stats.norm.sf(0.05), rtol=1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_two_classes_at_extreme_variances_are_right_or_flagged(order):
    for variance in 1e-10, 1e-20, 1e-32, 1e-40:
        truth = Truth(np.array([[5.0], [0]])[::order], np.array([[[1]], [[variance]]])[::order], [0.4, 0.6])
        result = bj.bayes_error(padded(truth).model())
        assert result.converged == (variance > 1e-38)
        if result.converged:
            assert_allclose(result.log_value, log_line_error_from_crossings(truth), atol=1e-4, rtol=0)


def along(function, covariance_type):
    """Returns functions for the values along a direction, and for their first two derivatives."""

    def results(t, point, direction):
        moved = [p + t * d for p, d in zip(point, direction, strict=True)]
        return function(Truth(*moved, covariance_type).model())

    def values(steps, point, direction):
        return np.array([results(t, point, direction) for t in steps])

    @jax.jit
    def derivatives(point, direction):
        return jax.jvp(jax.jacrev(lambda t: jnp.stack(results(t, point, direction))), (0.0,), (1.0,))

    return values, derivatives


def assert_derivatives_match_differences(functions, point, direction, step=2e-3):
    values, derivatives = functions
    samples = values(step * np.arange(-2, 3), point, direction)
    first, second = derivatives(point, direction)
    assert_allclose(first, np.array([1, -8, 0, 8, -1]) @ samples / (12 * step), rtol=1e-6, atol=1e-8)
    assert_allclose(second, np.array([-1, 16, -30, 16, -1]) @ samples / (12 * step**2), rtol=1e-5, atol=1e-6)


@functools.cache
def two_class_functions(covariance_type):
    def results(model):
        best = bj.chernoff_bound(model)
        return [
            bj.bayes_error(model).log_value,
            best.log_bound,
            best.beta,
            bj.error_bounds(model, beta=0.5).log_lower,
        ]

    return along(results, covariance_type)


@pytest.mark.parametrize("case", ["identity", "equal", "proportional", "different", "diag", "tied"])
def test_first_and_second_derivatives(case, x64, rng):
    covariance_type = case if case in TYPES else "full"
    truth, other = (random_truth(rng, covariance_type, 2, 3, spread=3) for _ in range(2))
    special = {
        "identity": np.stack([np.eye(3)] * 2),
        "equal": truth.dense[[0, 0]],
        "proportional": truth.dense[0] * np.array([1, 2.5])[:, None, None],
    }
    point = truth.means, special.get(case, truth.covariances), truth.priors
    assert 0.1 < bj.chernoff_bound(Truth(*point, covariance_type).model()).beta < 0.9
    direction = other.means, other.covariances / 2, np.array([0.2, -0.2])
    assert_derivatives_match_differences(two_class_functions(covariance_type), point, direction)


@reference_cases("log_error_derivative")
def test_reference_derivatives(inputs, expected, x64):
    direction = *(np.array(inputs["tangent"][name], float) for name in ("means", "covariances")), np.zeros(2)
    first, second = two_class_functions("full")[1](reference_truth(inputs)[:3], direction)
    assert_allclose([first[0], second[0]], [expected["first"], expected["second"]], rtol=1e-9)


def test_derivatives_with_many_classes_on_a_line(x64, rng):
    truth, other = (random_truth(rng, "spherical", 4, 1, spread=3) for _ in range(2))
    functions = along(
        lambda model: [bj.bayes_error(model).log_value, bj.error_bounds(model).log_union], "spherical"
    )
    direction = other.means / 3, other.covariances / 3, other.priors - 0.25
    assert_derivatives_match_differences(
        functions, (np.array([[-2.0], [0], [1.5], [4]]), *truth[1:3]), direction
    )
    assert all_finite(
        functions[1](
            (truth.means, truth.covariances, np.array([0.5, 0, 0.5, 0])), (*direction[:2], np.zeros(4))
        )
    )


@reference_cases("multiclass_bayes_error")
def test_sampling_is_unbiased_and_knows_its_error(inputs, expected):
    model = reference_truth(inputs).model()
    with pytest.raises(ValueError, match="needs a key"):
        bj.bayes_error(model)
    estimate = jax.vmap(lambda key: bj.bayes_error(model, key=key, num_samples=1000))
    results = jax.device_get(estimate(jax.random.split(jax.random.key(0), 300)))
    deviations = (results.value - expected["bayes_error"]) / results.stderr
    assert abs(deviations.mean()) < 0.2
    assert 0.85 < deviations.std() < 1.15


def with_a_distant_class(truth):
    """The third class is never confused, so the error is that of the first two."""
    rows = np.array([0, 1, 0])
    covariances = truth.covariances if truth.covariance_type == "tied" else truth.covariances[rows]
    means = truth.means[rows] + np.array([[0.0], [0.0], [100.0]])
    return Truth(means, covariances, np.append(truth.priors, 1) / 2, truth.covariance_type)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_an_error_near_one_in_a_billion(covariance_type, rng):
    truth = random_truth(rng, covariance_type, 2, 6)
    separation = mahalanobis(*truth.means, np.linalg.inv(truth.dense.mean(axis=0)))
    truth = truth._replace(means=truth.means * 11.8 / separation)
    exact = float(bj.bayes_error(padded(truth).model()).value) / 2
    assert 1e-12 < exact < 1e-8
    result = bj.bayes_error(with_a_distant_class(truth).model(), key=jax.random.key(0))
    assert result.stderr < 0.015 * exact
    assert_allclose(result.value, exact, rtol=0.05)


def test_the_sampled_gradient_estimates_the_true_one(rng):
    truth = random_truth(rng, classes=2, features=2, spread=4)._replace(
        covariances=np.stack([np.eye(2), random_covariance(rng, 2)])
    )

    def sampled(means, covariances):
        model = with_a_distant_class(Truth(means, covariances, truth.priors)).model()
        return bj.bayes_error(model, key=jax.random.key(0), num_samples=400_000).log_value

    def exact(means, covariances):
        return bj.bayes_error(bj.gaussian(means, covariances, truth.priors)).log_value

    gradients = (jax.jit(jax.grad(function, (0, 1)))(*truth[:2]) for function in (sampled, exact))
    for estimate, right in zip(*gradients, strict=True):
        assert_allclose(estimate, right, atol=0.02 * np.abs(right).max())
    with pytest.raises(ValueError, match="no second derivative"):
        jax.eval_shape(jax.hessian(sampled), *truth[:2])


def test_sampling_with_zero_priors_and_invalid_models(rng):
    truth = random_truth(rng, "diag")
    estimate = jax.jit(
        lambda priors: bj.bayes_error(truth._replace(priors=priors).model(), key=jax.random.key(0))
    )
    two = Truth(truth.means[:2], truth.covariances[:2], np.array([0.4, 0.6]), "diag")
    assert_allclose(
        estimate(jnp.array([0.4, 0.6, 0])).value, bj.bayes_error(padded(two).model()).value, rtol=0.01
    )
    assert estimate(jnp.array([0.0, 1, 0])).value == estimate(jnp.array([0.0, 1, 0])).stderr == 0
    assert np.isnan(estimate(jnp.array([1.0, 1, 0])).value)


def test_samples_from_the_classes_allow_for_errors_that_they_miss():
    def estimate(gap):
        model = bj.student_t([[0.0], [gap]], [1.0, 1.0], 1000.0, covariance_type="spherical")
        return bj.bayes_error(model, key=jax.random.key(0), num_samples=1000), stats.t.sf(gap / 2, 1000)

    for gap in (2.0, 12.0):
        result, expected = estimate(gap)
        assert abs(result.value - expected) < 3 * result.stderr < 0.03
        assert result.converged == (gap == 2)
