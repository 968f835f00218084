"""A mixture is a model like any other."""

import chex
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import bayes_jax as bj
from tests.oracles import TYPES, Mixtures, Truth, all_finite, random_mixtures, random_tables, stack, with_gaps

KEY = jax.random.key(0)
LINE = Mixtures(
    np.array([[0.4, 0.6], [0.7, 0.3]]),
    Truth(np.array([[-3.0], [2], [0], [5]]), np.array([1, 0.5, 0.8, 2]), None, "spherical"),
    np.array([0.45, 0.55]),
)
GRID = np.linspace(-12, 16, 20001)
DENSITIES = np.exp(LINE.log_likelihood(GRID[:, None]))


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.quick
def test_scores_match_scipy(covariance_type, rng):
    truth = random_mixtures(rng, covariance_type)
    model, x = truth.model(), truth.rows(rng, 100)[0]
    assert_allclose(bj.log_likelihood(model, x), truth.log_likelihood(x), rtol=1e-5)
    assert_allclose(bj.posterior(model, x), truth.posterior(x), atol=1e-5)
    assert (model.num_components, model.covariance_type) == (2, covariance_type)
    again = bj.gaussian_mixture(
        model.proportions, model.means, model.covariances, covariance_type=covariance_type
    )
    assert_allclose(bj.log_likelihood(again, x), truth.log_likelihood(x), rtol=1e-5)


@pytest.mark.parametrize("covariance_type", ["full", "tied_diag"])
@pytest.mark.quick
def test_gaps_and_gaussian_noise_in_closed_form(covariance_type, rng):
    truth = random_mixtures(rng, covariance_type)
    model, x = truth.model(), with_gaps(rng, truth.rows(rng, 100)[0])
    for std in (rng.uniform(0, 1, x.shape), rng.uniform(0, 1, 4)):
        found = bj.log_likelihood(model, x, missing=True, noise=bj.gaussian_noise(std))
        assert_allclose(found, truth.log_likelihood(x, std[..., None] ** 2 * np.eye(4)), atol=2e-5)
    noisy = bj.add_noise(model, bj.gaussian_noise(std))
    assert_allclose(bj.log_likelihood(noisy, x, missing=True), found, atol=2e-5)


def test_monte_carlo_covers_every_mode():
    """The noise reaches both modes of a class, which lie hundreds of their deviations apart."""
    far = LINE._replace(components=LINE.components._replace(covariances=np.full(4, 1e-4)))
    x, means = np.array([[-0.5], [1.0], [30.0]]), LINE.components.means[:, 0]
    expected = far.mix(stats.laplace.logpdf(x, means, 3.0))
    found = bj.monte_carlo_posterior(far.model(), x, bj.laplace_noise(3.0), KEY)
    assert_allclose(
        bj.log_likelihood(far.model(), x, noise=bj.laplace_noise(3.0), key=KEY), expected, atol=0.05
    )
    joint = np.exp(expected) * LINE.priors
    assert (abs(found.posterior - joint / joint.sum(axis=1, keepdims=True)) < 4 * found.stderr).all()
    assert found.stderr.max() < 0.01 < 100 < found.ess.min()


def test_distances_and_outliers_are_those_of_the_nearest_component():
    x, (means, variances, _, _) = np.array([[-3.0], [-7.0], [9.0], [12.0]]), LINE.components
    squared = ((x - means.T) ** 2 / variances).reshape(4, 2, 2).min(axis=2)
    assert_allclose(bj.squared_mahalanobis(LINE.model(), x), squared, rtol=1e-5)
    rule = bj.min_risk(outlier_level=1e-3)
    assert bj.decide(LINE.model(), x, rule).tolist() == [0, bj.OUTLIER, 1, bj.OUTLIER]
    sampled = bj.decide(LINE.model(), x, rule, noise=bj.laplace_noise(0.01), key=KEY)
    assert sampled.tolist() == [0, bj.OUTLIER, 1, bj.OUTLIER]


def test_padding_is_not_read(rng):
    truth = random_mixtures(rng)
    x = truth.rows(rng, 100)[0]
    expected = truth.log_likelihood(x)
    truth.components.means[4], truth.components.covariances[4] = np.nan, 0
    for model in (
        truth.model(),
        jax.jit(lambda proportions: bj.gaussian_mixture(proportions, *padded(truth)))(truth.proportions),
    ):
        assert_allclose(bj.log_likelihood(model, x), expected, rtol=1e-5)


def padded(truth):
    return truth.components.means.reshape(3, 2, 4), truth.components.covariances.reshape(3, 2, 4, 4)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda p, m, c: (p / 2, m, c), "proportions of class 0 must be 0 or more and sum to 1"),
        (lambda p, m, c: (p + [2, -2], m, c), "proportions of class 0"),  # noqa: RUF005
        (lambda p, m, c: (p, m[:, 0], c), r"means \(classes, components, features\)"),
        (lambda p, m, c: (p, m, c[:, 0]), r"must have shape \(3, 2, 4, 4\)"),
        (lambda p, m, c: (p, m, c * [[[[1]], [[-1]]]]), r"class 0 \(component 1\) is singular"),
    ],
)
def test_bad_parameters(edit, message, rng):
    truth = random_mixtures(rng)
    with pytest.raises(ValueError, match=message):
        bj.gaussian_mixture(*edit(truth.proportions, *padded(truth)))


def test_bad_traced_proportions_give_an_invalid_model(rng):
    truth = random_mixtures(rng)
    model = jax.jit(lambda proportions: bj.gaussian_mixture(proportions, *padded(truth)))(
        truth.proportions / 2
    )
    assert (bj.decide(model, truth.rows(rng, 100)[0]) == bj.INVALID).all()


def test_marginals_projections_and_samples(rng):
    truth, matrix = random_mixtures(rng), rng.normal(size=(4, 2))
    model, x, (means, covariances, _, _) = truth.model(), truth.rows(rng, 100)[0], truth.components
    for subject, found in (
        (matrix, bj.project(model, matrix)),
        (np.eye(4)[:, [3, 1]], bj.marginalize(model, [3, 1])),
    ):
        expected = truth._replace(components=Truth(means @ subject, subject.T @ covariances @ subject, None))
        assert_allclose(bj.posterior(found, x @ subject), expected.posterior(x @ subject), atol=1e-5)
    rows, y = map(np.asarray, bj.sample(LINE.model(), KEY, 5000))
    for c in (0, 1):
        shares = integrate.cumulative_trapezoid(DENSITIES[:, c], GRID, initial=0)
        assert stats.kstest(np.interp(rows[y == c, 0], GRID, shares), "uniform").pvalue > 0.01


def test_a_block_of_an_independent_model_that_is_saved_and_streamed(rng, tmp_path):
    truth, tables = random_mixtures(rng), random_tables(rng)
    model = bj.independent([(range(4), truth.model()), (range(4, 4 + len(tables.tables)), tables.model())])
    x = np.asarray(bj.sample(model, KEY, 100)[0])
    expected = truth.log_likelihood(x[:, :4]) + np.log(tables.likelihood(x[:, 4:]))
    assert_allclose(bj.log_likelihood(model, x), expected, rtol=1e-5)
    assert_array_equal(next(bj.stream(model, x)).action, (expected + np.log(truth.priors)).argmax(axis=1))
    for saved in (model, truth.model(), tables.model()):
        bj.save(tmp_path / "model.npz", saved)
        chex.assert_trees_all_equal(bj.load(tmp_path / "model.npz"), saved)
    bounds, error = bj.error_bounds(model), bj.bayes_error(model, key=KEY, num_samples=5000)
    assert 0 < bounds.lower < error.value < bounds.upper < bj.error_bounds(truth.model()).upper


def test_training_keeps_the_model_valid_and_the_padding_empty(rng):
    truth = random_mixtures(rng)
    (x, y), model, optimizer = truth.rows(rng, 100), random_mixtures(rng).model(), optax.adam(0.1)

    @jax.jit
    def step(model, state):
        loss, gradient = jax.value_and_grad(
            lambda trained: -bj.log_discriminant(trained, x)[np.arange(100), y].mean()
        )(model)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(model, updates), state, loss

    state = optimizer.init(model)
    for _ in range(150):
        model, state, loss = step(model, state)
    assert loss < -(truth.log_likelihood(x) + np.log(truth.priors))[np.arange(100), y].mean()
    assert all_finite(model)
    assert model.proportions[-1].tolist() == [0, 1]


def test_a_stack_of_mixtures(rng):
    truths = [random_mixtures(rng) for _ in range(2)]
    models, x = stack([truth.model() for truth in truths]), truths[0].rows(rng, 100)[0]
    assert_allclose(jax.vmap(bj.posterior, (0, None))(models, x)[1], truths[1].posterior(x), atol=1e-5)
    assert_allclose(models.covariances[1], truths[1].model().covariances, atol=1e-5)


def test_errors_regions_and_criteria_on_a_line():
    model, joint = LINE.model(), DENSITIES * LINE.priors
    error = bj.bayes_error(model, key=KEY)
    assert abs(error.value - np.trapezoid(joint.min(axis=1), GRID)) < 4 * error.stderr
    changes = GRID[1:][np.diff(joint.argmax(axis=1)) != 0]
    boundaries = bj.decision_regions_1d(model).boundaries
    assert_allclose(boundaries[(boundaries > GRID[0]) & (boundaries < GRID[-1])], changes, atol=2e-3)

    def rates(rule):
        actions = np.asarray(bj.decide(model, GRID[:, None], rule, key=KEY))
        return np.trapezoid(DENSITIES * (actions == 1)[:, None], GRID, axis=0)

    false_alarm, detection = rates(bj.neyman_pearson(model, 0.05, key=KEY).rule)
    assert_allclose(false_alarm, 0.05, atol=3e-3)
    assert_allclose(bj.roc(model, false_alarm=[0.05], key=KEY).detection, [detection], atol=0.01)
    false_alarm, detection = rates(bj.minimax(model, key=KEY).rule)
    assert_allclose(false_alarm, 1 - detection, atol=0.005)


def test_design_finds_the_direction_in_which_only_the_modes_differ():
    """The classes have the same mean and covariance, so a single Gaussian for each would find nothing."""
    means = np.zeros((2, 2, 3))
    means[0, :, 1] = -3, 3
    variances = np.array([[[4, 1, 4]] * 2, [[4, 10, 4]] * 2])
    model = bj.gaussian_mixture(np.full((2, 2), 0.5), means, variances, covariance_type="diag")
    matrix = np.asarray(bj.optimize_projection(model, 1).matrix)
    assert abs(matrix[1, 0]) > 0.99 * np.linalg.norm(matrix)
    chosen = bj.select_features(model, 1)
    assert chosen.indices.tolist() == [1]
    assert_allclose(
        chosen.history[0], bj.error_bounds(bj.marginalize(model, [1]), beta=0.5).log_union, rtol=1e-5
    )
