"""Reject intervals, boundaries, regions and ellipsoids."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import bayes_jax as bj
from tests.oracles import TYPES, random_tables, random_truth, reference_cases, reference_truth

pytestmark = pytest.mark.usefixtures("auto")


@reference_cases("reject_interval")
def test_reference_reject_intervals(inputs, expected, x64):
    for find in (bj.reject_interval, jax.jit(bj.reject_interval)):
        result = find(np.array(inputs["loss"]), np.array(inputs["reject_loss"]))
        assert result.exists == (expected["reject_interval"] is not None)
        assert_allclose([result.lower, result.upper], expected["reject_interval"] or np.nan, atol=1e-12)
        if "critical_reject_cost" in expected:
            assert_allclose(result.critical_cost, expected["critical_reject_cost"], rtol=1e-12)


def test_intervals_and_thresholds_are_where_rules_switch(rng):
    q = np.linspace(0.0005, 0.9995, 1000)
    scores = np.log(np.c_[q, 1 - q])
    for _ in range(30):
        loss, cost = rng.uniform(size=(3, 2)), rng.uniform(0, 0.6, 2)
        interval = bj.reject_interval(loss, cost)
        rejected = np.asarray(bj.apply_rule(bj.min_risk(loss, reject_cost=cost), scores)) == bj.REJECT
        assert_array_equal(rejected, (q > interval.lower) & (q < interval.upper))
        assert_allclose(interval.critical_cost, (np.exp(scores) @ loss.T).min(axis=1).max(), atol=1e-3)
    loss, priors = [[0.2, 3], [2, 0.1]], np.array([0.3, 0.7])
    actions = bj.apply_rule(bj.min_risk(loss), scores + np.log(priors))
    assert_array_equal(actions == 0, q / (1 - q) >= bj.likelihood_ratio_threshold(loss, priors))


def value(quadric, x):
    quadric = jax.device_get(quadric)
    return np.einsum("ni,...ij,nj->n...", x, quadric.quadratic, x) + x @ quadric.linear.T + quadric.constant


@reference_cases("boundary")
def test_the_reference_boundary(inputs, expected, x64):
    boundary = bj.decision_boundary(reference_truth(inputs).model())
    assert_allclose(value(boundary, np.c_[inputs["x0"], expected["x1"]]), 0, atol=1e-12)
    terms = np.array([boundary.constant, boundary.linear[0], boundary.quadratic[0, 0]])
    assert_allclose(-terms / boundary.linear[1], expected["coefficients"])
    assert np.isnan(boundary.point).all()


@pytest.mark.parametrize("covariance_type", TYPES)
def test_coefficients_reproduce_the_discriminants(covariance_type, x64, rng):
    truth = random_truth(rng, covariance_type, features=2)
    tables = random_tables(rng, (3, 4))
    coins = random_tables(rng, (2,))
    model = bj.independent([([3, 0], truth.model()), ([4, 1], tables.model()), ([2], coins.model())])
    real, codes, bits = (part.rows(rng, 20)[0] for part in (truth, tables, coins))
    rows = np.c_[real[:, 1], codes[:, 1], bits, real[:, 0], codes[:, 0]]
    x = np.c_[real[:, 1], codes[:, [1]] == np.arange(4), bits, real[:, 0], codes[:, [0]] == np.arange(3)]
    expected = np.asarray(bj.log_discriminant(model, rows))
    assert_allclose(value(bj.discriminant_coefficients(model), x), expected, rtol=1e-11)
    assert_allclose(
        value(jax.jit(bj.decision_boundary)(model, pair=(2, 0)), x),
        expected[:, 2] - expected[:, 0],
        atol=1e-11,
    )
    point = np.asarray(bj.decision_boundary(truth.model(), pair=(0, 1)).point)
    if covariance_type.startswith("tied"):
        assert_allclose(*truth.posterior(point)[:2])
        assert_allclose(*((point - truth.means[0]) / (truth.means[1] - truth.means[0])))
    else:
        assert np.isnan(point).all()


def test_regions_match_a_fine_grid(rng):
    grid = np.linspace(-30, 30, 60_001)
    for _ in range(8):
        model = bj.gaussian(
            rng.normal(size=(4, 1)) * 3,
            rng.lognormal(size=4),
            rng.dirichlet(np.ones(4)),
            covariance_type="spherical",
        )
        rule = bj.min_risk(
            rng.uniform(1, 3, (4, 4)) * (1 - np.eye(4)), reject_cost=rng.uniform(0.1, 1), outlier_level=1e-3
        )
        for decision_rule in (None, rule):
            regions = bj.decision_regions_1d(model, decision_rule)
            found = regions.labels[np.searchsorted(regions.boundaries, grid)]
            assert (found != np.asarray(bj.decide(model, grid[:, None], decision_rule))).sum() <= 1
            assert np.diff(regions.labels).all()


def test_narrow_and_empty_regions():
    model = bj.gaussian(
        [[0.0], [2.0], [1.0], [5.0]], np.ones(4), [0.5, 0.5, 0, 0], covariance_type="spherical"
    )
    regions = bj.decision_regions_1d(model, bj.min_risk(reject_cost=0.4999))
    assert_array_equal(regions.labels, [0, bj.REJECT, 1])
    assert_allclose(regions.boundaries, 1 + special.logit([0.4999, 0.5001]) / 2, atol=1e-6)
    regions = bj.decision_regions_1d(bj.with_priors(model, [0, 1, 0, 0]))
    assert (regions.boundaries.size, regions.labels.tolist()) == (0, [1])
    far = bj.gaussian([[0.0], [0.01]], 1.0, [0.95, 0.05], covariance_type="tied_spherical")
    assert_allclose(bj.decision_regions_1d(far).boundaries, [100 * np.log(19) + 0.005], rtol=1e-5)
    regions = bj.decision_regions_1d(bj.student_t([[0.0], [0.0]], np.ones((2, 1, 1)), [1, 30]))
    assert_array_equal(regions.labels, [0, 1, 0])
    assert_allclose(stats.t.pdf(regions.boundaries, 1), stats.t.pdf(regions.boundaries, 30), rtol=1e-5)


@reference_cases("ellipsoid_volume")
def test_reference_volumes(inputs, expected, x64):
    model = bj.gaussian(
        np.zeros((2, len(inputs["covariance"]))), inputs["covariance"], covariance_type="tied"
    )
    assert_allclose(
        jax.jit(bj.ellipsoid_volume)(model, np.array([inputs["radius"], 0.0])),
        [[expected["volume"]] * 2, [0, 0]],
        rtol=1e-12,
    )


def test_the_log_volume_in_many_dimensions_obeys_the_recurrence():
    log_volume = jax.jit(lambda model: bj.ellipsoid_volume(model, 1.0, log=True))
    models = (bj.gaussian(np.zeros((1, d)), 9.0, covariance_type="tied_spherical") for d in (998, 1000))
    volumes = [np.asarray(log_volume(model)) for model in models]
    assert_allclose(volumes[1] - volumes[0], np.log(2 * np.pi * 9 / 1000), atol=1e-3)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_axes_and_whitening(covariance_type, rng):
    truth = random_truth(rng, covariance_type)
    variances, vectors = np.linalg.eigh(truth.dense)
    for wrap in (lambda function: function, jax.jit):
        both = wrap(lambda model: (bj.principal_axes(model), bj.whitening(model)))
        result, matrices = jax.device_get(both(truth.model()))
        assert_allclose(result.variances, variances[:, ::-1], rtol=1e-5)
        assert_allclose(abs(result.axes), abs(vectors[..., ::-1]), atol=1e-4)
        assert_allclose(matrices, result.axes / np.sqrt(result.variances)[:, None], atol=1e-5)


def test_whitening_survives_units_and_ignored_columns(rng):
    x = np.c_[rng.normal(size=(99, 3)) @ rng.normal(size=(3, 3)) * [1e-6, 1, 1e6], np.ones(99)]
    matrix = bj.whitening(bj.fit_gaussian(x, np.zeros(99)))[0]
    assert_allclose(np.cov((x @ np.float64(matrix)).T), np.diag([1, 1, 1, 0]), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bj.discriminant_coefficients(bj.bernoulli([[1.0]])), "smoothing"),
        (lambda: bj.decision_boundary(bj.student_t([[0.0]], [[[1.0]]], 3)), "log_discriminant"),
        (lambda: bj.decision_regions_1d(bj.poisson([[1.0, 2.0]])), "one measurement"),
        (lambda: bj.likelihood_ratio_threshold([[1, 0], [0, 1]], [0.5, 0.5]), "Each mistake"),
        (lambda: bj.reject_interval(np.ones((3, 3)), 0.1), "shape"),
        (lambda: bj.ellipsoid_volume(bj.gaussian([[0.0]], [[[1.0]]]), -1), "0 or more"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_boundary_ignores_the_classes_outside_its_pair():
    model = bj.bernoulli([[0.2], [0.7], [1.0]])
    for boundary in (bj.decision_boundary, jax.jit(bj.decision_boundary)):
        assert_allclose(boundary(model, pair=(0, 1)).linear, [special.logit(0.2) - special.logit(0.7)], 1e-5)
    with pytest.raises(ValueError, match="Class 2 rules out"):
        bj.decision_boundary(model, pair=(0, 2))
