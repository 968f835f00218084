"""The kernels of pairs of classes, under JAX's transformations and on hard classes."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import bayes_jax as bj
from bayes_jax._bounds import pair_batches
from bayes_jax._kernels import FactoredClasses, pair_best_betas, pair_exponents
from tests.oracles import Truth, random_covariance, random_truth, stack
from tests.test_bounds import k_from_densities, least_log_bound

pytestmark = pytest.mark.usefixtures("auto")

PAIRS = [(0, 1), (0, 2), (1, 2)]


def log_union(truth, beta):
    if beta is None:
        return np.logaddexp.reduce([least_log_bound(truth, pair) for pair in PAIRS])
    log_priors = np.log(truth.priors)[PAIRS,] @ [beta, 1 - beta]
    return np.logaddexp.reduce(log_priors - [k_from_densities(truth, beta, pair) for pair in PAIRS])


def a_line_of_models(rng, **options):
    """Gives the function from a step to the parameters, all of which change along the line."""
    start, end = (random_truth(rng, spread=4, **options)[:3] for _ in range(2))
    return lambda step: [a + step * (b - a) for a, b in zip(start, end, strict=True)]


def differences(function, step=1e-3):
    """The value, and the first and second derivatives, at ½."""
    values = np.array([function(0.5 + step * offset) for offset in range(-2, 3)])
    return (
        values[2],
        values @ [1, -8, 0, 8, -1] / (12 * step),
        values @ [-1, 16, -30, 16, -1] / (12 * step**2),
    )


def kernel_pairs(compiled):
    """How many pairs each call of a native kernel takes."""
    calls = re.findall(r'custom_call_target="bayes_jax.*?s32\[(\d+),2]', compiled.as_text())
    return list(map(int, calls))


@pytest.mark.parametrize("beta", [0.3, None])
def test_every_kind_of_derivative_of_the_union(beta, x64, rng):
    line = a_line_of_models(rng)

    def union(step):
        return bj.error_bounds(bj.gaussian(*line(step)), beta=beta).log_union

    value, slope, curvature = differences(lambda step: log_union(Truth(*line(step)), beta))
    assert_allclose(jax.jit(jax.value_and_grad(jax.checkpoint(union)))(0.5), [value, slope], rtol=1e-8)
    assert_allclose(jax.jit(jax.jacfwd(union))(0.5), slope, rtol=1e-8)
    assert_allclose(jax.jit(jax.hessian(union))(0.5), curvature, rtol=1e-6)
    exported = jax.export.export(jax.jit(jax.grad(union)))(0.5)
    assert_allclose(exported.call(0.5), slope, rtol=1e-8)


def test_the_best_beta_has_two_derivatives(x64, rng):
    line = a_line_of_models(rng, classes=2)

    def best_beta(step):
        truth = Truth(*line(step))

        def slope(beta):
            rise = differences(lambda moved: k_from_densities(truth, beta + moved - 0.5))[1]
            return np.log(truth.priors[0] / truth.priors[1]) - rise

        return optimize.brentq(slope, 0.01, 0.99, xtol=1e-14)

    slope = jax.value_and_grad(lambda step: bj.chernoff_bound(bj.gaussian(*line(step))).beta)
    (value, first), (_, second) = jax.jit(lambda step: jax.jvp(slope, (step,), (1.0,)))(0.5)
    assert_allclose([value, first, second], differences(best_beta, 1e-2), rtol=1e-4)


def test_maps_become_one_call_and_each_keeps_its_gradient(x64, rng):
    truths, betas = [random_truth(rng, spread=4) for _ in range(2)], np.array([0.2, 0.5, 0.9])

    def union(beta, parameters):
        return bj.error_bounds(bj.gaussian(*parameters), beta=beta).log_union

    mapped = jax.vmap(jax.vmap(jax.value_and_grad(union, (0, 1)), (0, None)), (None, 0))
    parameters = stack([truth[:3] for truth in truths])
    compiled = jax.jit(mapped).lower(betas, parameters).compile()
    values, (of_betas, (of_means, _, _)) = compiled(betas, parameters)
    assert kernel_pairs(compiled) == [2 * 3 * 3] * 2
    for i, j in np.ndindex(2, 3):
        truth, beta, direction = truths[i], betas[j], rng.normal(size=truths[i].means.shape)
        expected = differences(lambda step, truth=truth, beta=beta: log_union(truth, beta + step - 0.5))
        assert_allclose([values[i, j], of_betas[i, j]], expected[:2], rtol=1e-7)

        def moved(step, truth=truth, beta=beta, direction=direction):
            return log_union(truth._replace(means=truth.means + (step - 0.5) * direction), beta)

        assert_allclose((of_means[i, j] * direction).sum(), differences(moved)[1], rtol=1e-7)
    bounds = jax.jit(jax.vmap(lambda model: bj.chernoff_bound(model, pair=(0, 1))))
    assert kernel_pairs(bounds.lower(stack([truth.model() for truth in truths])).compile()) == [2]


def test_one_class_and_an_empty_map_have_no_pairs():
    def union(means):
        covariances = np.broadcast_to(np.eye(4, dtype=np.float32), (len(means), 4, 4))
        return bj.error_bounds(bj.gaussian(means, covariances), beta=0.5).log_union

    value, gradient = jax.jit(jax.value_and_grad(union))(np.ones((1, 4), np.float32))
    assert value == -np.inf
    assert not gradient.any()
    assert jax.jit(jax.vmap(jax.grad(union)))(np.ones((0, 3, 4), np.float32)).shape == (0, 3, 4)


def test_a_gradient_holds_no_matrix_for_each_pair():
    shapes = jax.ShapeDtypeStruct((300, 32), np.float32), jax.ShapeDtypeStruct((300, 32, 32), np.float32)
    gradient = jax.grad(lambda model: bj.error_bounds(model).log_union)
    compiled = jax.jit(gradient).lower(jax.eval_shape(bj.gaussian, *shapes)).compile()
    assert "lapack" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 4 * 300 * 32 * 32


@jax.jit
def best_and_gradient(classes, index):
    best = pair_best_betas(index, jnp.zeros(len(index)), classes)
    return best, jax.grad(lambda classes: pair_exponents(index, best.beta, classes).sum())(classes)


@pytest.mark.parametrize(
    ("widths", "condition", "tolerance"), [(1e4, 3, 1e-5), (1e12, 3, 1e-5), (1, 1e6, 1e-3), (30, 1e6, 1e-3)]
)
def test_unlike_classes_keep_their_digits_in_float32(widths, condition, tolerance, rng):
    """The narrower class comes first, because β cannot be held as near to 1 as to 0."""
    covariances = np.stack([random_covariance(rng, 4, condition) * scale**2 for scale in (1, widths)])
    factors = np.float32(np.linalg.inv(np.linalg.cholesky(covariances)))
    means = np.float32(rng.normal(size=(2, 4)) * [[0], [3 * widths]])
    best, gradient = best_and_gradient(FactoredClasses(means, np.tril(factors)), np.int32([[0, 1]]))
    colorings = np.linalg.inv(np.tril(np.float64(factors)))
    first, second = colorings @ colorings.mT
    gap, log_dets = np.float64(means[1]), np.linalg.slogdet([first, second])[1]

    def k(beta):
        blend = (1 - beta) * first + beta * second
        log_ratio = np.linalg.slogdet(blend)[1] - log_dets @ [1 - beta, beta]
        return (beta * (1 - beta) * gap @ np.linalg.solve(blend, gap) + log_ratio) / 2

    most = optimize.minimize_scalar(lambda log: -k(np.exp(log)), bounds=(-30, 0), options={"xatol": 1e-9})
    beta = float(best.beta[0])
    assert best.converged.all()
    assert_allclose([best.k[0], k(beta)], -most.fun, rtol=tolerance)
    of_mean = beta * (1 - beta) * np.linalg.solve((1 - beta) * first + beta * second, gap)
    assert_allclose(gradient.means, [-of_mean, of_mean], atol=tolerance * abs(of_mean).max())


def test_sums_have_the_same_bits_in_every_run(rng):
    model = random_truth(rng, classes=40).model()
    classes = FactoredClasses(model.means, model.density.covariance.factors())
    index = np.int32(np.transpose(np.triu_indices(40, 1))).repeat(8, axis=0)
    first, *others = (jax.tree.leaves(best_and_gradient(classes, index)) for _ in range(5))
    for other in others:
        for found, expected in zip(other, first, strict=True):
            assert_array_equal(found, expected)
    # A pair's answer does not depend on the lane that it falls in, or on its neighbors.
    shifted, _ = best_and_gradient(classes, np.roll(index, 3, axis=0))
    assert_array_equal(np.roll(shifted.k, -3), first[1])


@pytest.mark.parametrize("components", [1, 3])
def test_each_place_has_its_pair_in_the_longest_lists(components):
    count = 65_532
    partners = count - (np.arange(count) // components + 1) * components
    rows = np.flatnonzero(partners)
    # A root that is rounded the wrong way would show at the ends of the rows.
    at_ends = (partners.sum() - partners.cumsum())[rows]
    later = np.int32(np.append(at_ends, at_ends + partners[rows] - 1))
    first, second = jax.jit(pair_batches._from_the_end, static_argnums=(1, 2))(later, count, components)
    assert_array_equal(first, np.tile(rows, 2))
    assert_array_equal(second, np.append(np.full(len(rows), count - 1), count - partners[rows]))


def test_batches_of_a_mixtures_pairs_are_factored_once(x64, rng, monkeypatch):
    monkeypatch.setattr(pair_batches, "MAX_BATCH_PAIRS", 5)
    truth = random_truth(rng, classes=6, spread=4)._replace(priors=np.full(6, 1 / 6))
    pairs = [(i, j) for i, j in itertools.combinations(range(6), 2) if i // 2 != j // 2]

    def union(scale):
        means, covariances = truth.means.reshape(3, 2, 4), truth.covariances.reshape(3, 2, 4, 4)
        return bj.error_bounds(
            bj.gaussian_mixture(np.full((3, 2), 0.5), means * scale, covariances), beta=0.5
        ).log_union

    def expected(scale):
        scaled = truth._replace(means=truth.means * scale)
        return np.logaddexp.reduce([-k_from_densities(scaled, 0.5, pair) for pair in pairs]) - np.log(6)

    compiled = jax.jit(jax.value_and_grad(union)).lower(0.5).compile()
    assert_allclose(compiled(0.5), differences(expected)[:2], rtol=1e-8)
    assert kernel_pairs(compiled) == [4]
