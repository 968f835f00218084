"""`error_bounds` for mixtures, and under a loss, against sums over a grid or over all outcomes."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_jax as bj
from tests.oracles import directional_difference, random_mixtures, random_tables, random_truth

GRID = np.linspace(-30, 30, 12001)[:, None]


def joint_masses(family, rng):
    """A model of three classes, and the probability of each class together with each outcome."""
    if family == "categorical":
        truth = random_tables(rng)
        return truth.model(), truth.masses * truth.priors
    truth = (random_mixtures if family == "mixture" else random_truth)(
        rng, features=1, spread=rng.uniform(0.1, 5)
    )
    return truth.model(), np.exp(truth.log_likelihood(GRID)) * truth.priors * (GRID[1] - GRID[0])


@pytest.mark.parametrize("family", ["gaussian", "mixture", "categorical"])
def test_the_bounds_hold_the_least_risk(family, rng):
    for trial in range(20):
        model, joint = joint_masses(family, rng)
        loss = np.r_[(1 - np.eye(3)) * rng.uniform(0, 5, (3, 3)), rng.uniform(0, 2, (1, 3))]
        loss = rng.normal(size=(4, 3)) if trial % 2 else loss
        for given, costs in ((None, 1 - np.eye(3)), (loss, loss)):
            bounds, risk = bj.error_bounds(model, loss=given), (joint @ costs.T).min(axis=1).sum()
            perfect, guessing = costs.min(axis=0) @ joint.sum(axis=0), (costs @ joint.sum(axis=0)).min()
            assert perfect - 1e-6 < bounds.lower < risk + 1e-6 < bounds.upper + 2e-6 < guessing + 4e-6


def test_a_zero_one_loss_changes_nothing_and_costs_scale_and_shift(rng):
    model = random_mixtures(rng, features=1, spread=8).model(labels=list("abc"))
    plain, named = bj.error_bounds(model), pd.DataFrame(1 - np.eye(3), list("abc"), list("abc"))
    for factor, shift in ((1, 0), (7, 2)):
        found = bj.error_bounds(model, loss=(factor * named + shift)[list("cab")])
        assert_allclose(
            [found.lower, found.upper], factor * np.array([plain.lower, plain.upper]) + shift, rtol=1e-5
        )
        assert_allclose(np.exp(found.log_upper), found.upper, rtol=1e-5)


def test_two_classes_under_a_loss_are_two_classes_under_other_priors(rng):
    truth = random_truth(rng, classes=2, spread=4)
    weights = truth.priors * [5, 2]
    found = bj.error_bounds(truth.model(), loss=[[0, 2], [5, 0]])
    expected = bj.error_bounds(bj.with_priors(truth.model(), weights / weights.sum()))
    assert_allclose(
        [found.lower, found.upper], weights.sum() * np.array([expected.lower, expected.upper]), rtol=1e-4
    )


def test_pairs_of_components_that_lie_apart_add_up():
    """Two copies of a problem, far from each other, have the bounds of one."""
    pair = bj.error_bounds(bj.gaussian([[0.0], [2.0]], [1.0, 2.0], covariance_type="spherical"))
    means = [[[0.0], [100.0]], [[102.0], [2.0]]]
    found = bj.error_bounds(
        bj.gaussian_mixture([[0.3, 0.7], [0.7, 0.3]], means, [[1, 1], [2, 2]], covariance_type="spherical")
    )
    assert_allclose([found.lower, found.upper], [pair.lower, pair.upper], rtol=1e-5)


def test_gradients_match_differences(x64, rng):
    truth = random_mixtures(rng, "diag", features=1, spread=8)
    loss = (1 - np.eye(3)) * rng.uniform(1, 2, (3, 3))

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1, 2))
    def total(means, variances, loss):
        model = bj.gaussian_mixture(truth.proportions, means, variances, covariance_type="diag")
        bounds = bj.error_bounds(model, loss=loss)
        return bounds.log_union + bounds.lower

    point = [truth.components.means.reshape(3, 2, 1), truth.components.covariances.reshape(3, 2, 1), loss]
    direction = [rng.normal(size=parameter.shape) for parameter in point]
    slope = sum(
        (np.asarray(gradient) * step).sum()
        for gradient, step in zip(total(*point)[1], direction, strict=True)
    )
    assert_allclose(
        slope, directional_difference(lambda *given: total(*given)[0], point, direction), rtol=1e-5
    )
