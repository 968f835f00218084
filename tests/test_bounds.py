"""Chernoff and Bhattacharyya bounds, against 32-digit references, quadrature and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize
from scipy.spatial.distance import mahalanobis

import bayes_jax as bj
from tests.oracles import (
    TYPES,
    Truth,
    all_finite,
    random_covariance,
    random_truth,
    reference_cases,
    reference_truth,
)
from tests.padding import padded


def k_from_densities(truth, beta, pair=(0, 1)):
    """`p^β q^(1-β)` is a Gaussian times `exp(-k)`, so `k` shows in its height at the mode."""
    means = truth.means[list(pair)]
    precisions = np.linalg.inv(truth.dense[list(pair)]) * np.array([beta, 1 - beta])[:, None, None]
    mode = np.linalg.solve(precisions.sum(axis=0), np.einsum("cij,cj->i", precisions, means))
    height = truth.log_likelihood(mode)[list(pair)] @ [beta, 1 - beta]
    return np.linalg.slogdet(precisions.sum(axis=0) / (2 * np.pi))[1] / 2 - height


def least_log_bound(truth, pair=(0, 1), priors=None):
    log_priors = np.log(truth.priors[list(pair)] if priors is None else priors)

    def log_bound(beta):
        return log_priors @ [beta, 1 - beta] - k_from_densities(truth, beta, pair)

    inside = optimize.minimize_scalar(log_bound, bounds=(0, 1), options={"xatol": 1e-10}).fun
    return min(inside, *log_priors)


@reference_cases("gaussian_chernoff")
@pytest.mark.quick
def test_reference_values(inputs, expected, dtype):
    model = padded(reference_truth(inputs), 4).model()
    tolerance = 1e-4 if dtype is np.float32 else 1e-9
    best = bj.chernoff_bound(model)
    assert best.converged
    assert_allclose(bj.chernoff_k(model, inputs["betas"]), expected["k"], rtol=tolerance)
    assert_allclose(
        [best.beta, best.bound], [expected["optimal_beta"], expected["chernoff_bound"]], rtol=tolerance
    )
    assert_allclose(bj.bhattacharyya_bound(model).bound, expected["bhattacharyya_bound"], rtol=tolerance)
    swapped = bj.chernoff_bound(model, pair=(1, 0))
    assert_allclose([swapped.beta, swapped.bound], [1 - best.beta, best.bound], rtol=tolerance)


def test_k_is_the_integral_that_defines_it(x64):
    truth = Truth(np.array([[0.0], [1.5]]), np.array([0.3, 4.0]), np.array([0.5, 0.5]), "spherical")
    for beta in (0.0, 0.2, 0.9, 1.0):
        integral, _ = integrate.quad(
            lambda x, b=beta: np.exp(truth.log_likelihood([x]) @ [b, 1 - b]), -30, 30
        )
        assert_allclose(bj.chernoff_k(truth.model(), beta), -np.log(integral), atol=1e-9)


@pytest.mark.parametrize("covariance_type", TYPES)
def test_pairs_tables_and_sums_of_every_type(covariance_type, x64, rng):
    truth = random_truth(rng, covariance_type, spread=4)
    model, pairs = truth.model(), [(0, 1), (0, 2), (1, 2)]
    information, distance = (
        np.asarray(bj.chernoff_information(model)),
        np.asarray(bj.bhattacharyya_distance(model)),
    )
    assert_allclose(np.diag(information), 0)
    for i, j in [*pairs, (2, 0)]:
        pair_priors = truth.priors[[i, j]] / truth.priors[[i, j]].sum()
        assert_allclose(
            bj.chernoff_bound(model, pair=(i, j)).log_bound,
            least_log_bound(truth, (i, j), pair_priors),
            rtol=1e-10,
        )
        assert_allclose(information[i, j], -least_log_bound(truth, (i, j), [1, 1]), rtol=1e-10)
        assert_allclose(distance[i, j], k_from_densities(truth, 0.5, (i, j)), rtol=1e-10)
        precision = np.linalg.inv(truth.dense[[i, j]].mean(axis=0))
        assert_allclose(
            bj.d_prime(model, pair=(i, j)), mahalanobis(*truth.means[[i, j]], precision), rtol=1e-10
        )
    assert_allclose(
        bj.error_bounds(model).log_union,
        np.logaddexp.reduce([least_log_bound(truth, p) for p in pairs]),
        rtol=1e-10,
    )


@reference_cases("d_prime")
def test_error_from_d_prime(inputs, expected, x64):
    assert_allclose(bj.error_from_d_prime(inputs["d_prime"]), expected["error"], rtol=1e-12)
    assert_allclose(bj.error_from_d_prime([0, 1e-30, np.inf], [0.3, 0.7]), [0.3, 0.3, 0])
    assert_allclose(bj.error_from_d_prime([0, 1], [0, 1]), 0)
    assert all_finite(jax.jit(jax.jacrev(bj.error_from_d_prime))(np.array([0.0, 1.0, 80.0])))


def ladder(model):
    """Returns the logarithms of a lower bound, the error and two upper bounds, and which converged."""
    results = (
        bj.error_bounds(model),
        bj.bayes_error(model),
        bj.chernoff_bound(model),
        bj.bhattacharyya_bound(model),
    )
    values = jnp.stack(
        [results[0].log_lower, results[1].log_value, results[2].log_bound, results[3].log_bound]
    )
    return values, jnp.stack([result.converged for result in results])


def ladders(truths):
    models = jax.tree.map(lambda *leaves: np.stack(leaves), *(truth.model() for truth in truths))
    return jax.device_get(jax.jit(jax.vmap(ladder))(jax.device_put(models)))


@jax.jit
def ladder_and_gradient(model):
    def total(model):
        values, converged = ladder(model)
        return jnp.exp(values).sum() + bj.d_prime(model) + bj.chernoff_bound(model).beta, (values, converged)

    gradient, (values, converged) = jax.grad(total, has_aux=True)(model)
    return values, converged, gradient


def test_bounds_are_ordered_and_invariant(x64, rng):
    truths, moved, swapped = [], [], []
    for _ in range(200):
        truth = random_truth(
            rng, classes=2, condition=10 ** rng.uniform(0, 4), spread=10 ** rng.uniform(-1, 1.5)
        )
        odds = 10 ** rng.uniform(-3, 3)
        truth = truth._replace(
            priors=np.array([odds, 1]) / (odds + 1),
            covariances=truth.covariances * 10 ** rng.uniform(-1, 1, (2, 1, 1)),
        )
        matrix = random_covariance(rng, 4) * 10.0 ** rng.integers(-4, 4, 4)
        truths.append(truth)
        moved.append(Truth((truth.means + 3) @ matrix, matrix.T @ truth.dense @ matrix, truth.priors))
        swapped.append(Truth(*(part[::-1] for part in truth[:3])))
    values, converged = (np.split(part, 3) for part in ladders(truths + moved + swapped))
    values, *variants = values
    assert converged[0].all()
    assert (np.diff(values) >= -1e-12).all()
    assert_allclose(values[:, 2], [least_log_bound(truth) for truth in truths], rtol=1e-9)
    for variant in variants:
        assert_allclose(variant, values, rtol=1e-8)


def test_logarithms_stay_finite_where_values_underflow():
    model = bj.gaussian(np.outer([0, 400], [1, 0, 0, 0]), [np.eye(4), np.diag([1, 1.001, 1, 1])])
    values, converged, _ = ladder_and_gradient(model)
    assert converged.all()
    assert bj.chernoff_bound(model).bound == 0
    assert_allclose(values, [-40001.386, -20006.217, -20000.693, -20000.693], rtol=1e-6)


def test_the_upper_bound_is_capped_and_the_union_is_not(rng):
    model = random_truth(rng, "diag", classes=10, spread=0.3).model()

    def log_union(model):
        bounds = bj.error_bounds(model, beta=0.5)
        return bounds.log_union, bounds

    gradient, bounds = jax.jit(jax.grad(log_union, has_aux=True))(model)
    assert_allclose(bounds.upper, 1 - model.priors.max(), rtol=1e-6)
    assert bounds.log_union > 0
    assert np.abs(gradient.density.arrays.steps["means"]).min() > 0


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_identical_classes_zero_priors_and_invalid_models(covariance_type, rng):
    one = random_truth(rng, covariance_type, classes=1)
    covariances = one.covariances if covariance_type == "tied" else one.covariances.repeat(2, axis=0)

    for priors in ([0.3, 0.7], [0.5, 0.5], [0.0, 1.0]):
        model = Truth(one.means.repeat(2, axis=0), covariances, np.array(priors), covariance_type).model()
        values, _, gradient = jax.device_get(ladder_and_gradient(model))
        assert_allclose(np.exp(values[:3]), min(priors), rtol=1e-3)
        assert_allclose(np.exp(values[1]), min(priors), rtol=1e-5)
        assert all_finite(gradient)
    broken = jax.tree.map(lambda leaf: leaf.at[..., 0].set(jnp.nan), model)
    values, converged, _ = ladder_and_gradient(broken)
    assert np.isnan(values).all()
    assert not converged.any()


def test_a_pair_of_impossible_classes_has_bound_zero(rng):
    model = random_truth(rng, "diag")._replace(priors=np.array([1.0, 0, 0])).model()
    assert bj.chernoff_bound(model, pair=(1, 2)).bound == 0


def test_one_class_never_errs():
    model = bj.gaussian([[0.0, 0.0]], [np.eye(2)])
    bounds = bj.error_bounds(model)
    assert bounds.lower == bounds.upper == bj.bayes_error(model).value == 0
    assert bj.chernoff_information(model).tolist() == [[0]]


def test_ignored_columns_play_no_part(rng):
    x, y = random_truth(rng, classes=2).rows(rng, 200)
    models = [
        bj.fit_gaussian(rows, y, covariance_type="spherical") for rows in (x, np.c_[x, np.full(200, 5.0)])
    ]
    assert_allclose(*(bj.chernoff_bound(model).bound for model in models), rtol=1e-6)


def test_bad_arguments(rng):
    model = random_truth(rng, "diag").model()
    for beta in (-0.1, 1.1, np.nan):
        with pytest.raises(ValueError, match="from 0 to 1"):
            bj.chernoff_k(model, beta, pair=(0, 1))
        with pytest.raises(ValueError, match="from 0 to 1"):
            bj.error_bounds(model, beta=beta)
    for pair, message in (
        (None, "Pick two"),
        ((0, 3), "0 to 2"),
        ((-1, 0), "0 to 2"),
        ((1, 1), "different"),
        ((0.5, 1), "not among the labels"),
    ):
        with pytest.raises(ValueError, match=message):
            bj.chernoff_bound(model, pair=pair)
    with pytest.raises(ValueError, match="0 or more"):
        bj.error_from_d_prime(-1.0)
    traced = jax.jit(jax.vmap(lambda beta, pair: bj.chernoff_k(model, beta, pair=pair)))
    values = traced(np.array([0.5, 1.5, 0.5]), np.array([[0, 1], [0, 1], [0, 3]]))
    assert np.isnan(values).tolist() == [False, True, True]


def test_tables_are_built_in_batches(rng):
    truth = random_truth(rng, classes=24, features=64)
    assert_allclose(
        bj.bhattacharyya_distance(truth.model())[23, 22], k_from_densities(truth, 0.5, (22, 23)), rtol=1e-4
    )
    shapes = jax.ShapeDtypeStruct((100, 256), np.float32), jax.ShapeDtypeStruct((100, 256, 256), np.float32)
    compiled = jax.jit(bj.chernoff_information).lower(jax.eval_shape(bj.gaussian, *shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**28


@pytest.mark.parametrize("family", ["full", "diag", "tables"])
def test_equal_classes_are_no_less_than_0_apart(family, rng):
    for _ in range(20):
        if family == "tables":
            model = bj.categorical([rng.dirichlet(np.ones(size), 1)[[0, 0, 0]] for size in (3, 2, 5, 4)])
        else:
            truth = random_truth(rng, family)
            model = bj.gaussian(*(part[[0, 0, 0]] for part in truth[:2]), covariance_type=family)
        for distances in (
            bj.bhattacharyya_distance(model),
            bj.chernoff_information(model),
            bj.chernoff_k(model, np.linspace(0, 1, 11), pair=(0, 1)),
            bj.bhattacharyya_bound(model, pair=(0, 1)).k,
        ):
            assert 0 <= distances.min() <= distances.max() < 1e-5
        bounds = bj.error_bounds(model)
        assert bounds.lower <= bounds.upper


def test_a_distance_of_0_keeps_its_curvature(rng):
    """The distance is `gap' Σ⁻¹ gap / 8`, also where it had rounded to less than 0."""

    @jax.jit
    @jax.hessian
    def curvature(gap, covariance):
        model = bj.gaussian(jnp.stack([0 * gap, gap]), jnp.stack([covariance] * 2))
        return bj.bhattacharyya_distance(model)[0, 1]

    for covariance in (random_covariance(rng, 4) for _ in range(10)):
        assert_allclose(curvature(np.zeros(4), covariance), np.linalg.inv(covariance) / 4, atol=1e-5)
