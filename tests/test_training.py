"""Training a model's leaves with optax: free of units, and with what must not train out of reach."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import bayes_jax as bj
from tests.families import COVARIANCES, LOADINGS, MEANS, PRIORS, ROWS, VARIANCES
from tests.oracles import Truth, directional_difference, random_truth, stack

pytestmark = pytest.mark.usefixtures("auto")

STEPS = 20
Y = np.arange(ROWS) % 3
# Eighths are exact in float32 in each of the frames below, so the rows themselves are the same in all.
X = np.round(8 * (1.3 * MEANS[Y] + np.random.default_rng(0).normal(size=(ROWS, 2)))) / 8
FRAMES = [
    (np.array([3.0 * 2**-12, 700.0]), np.array([0.0, -5000.0])),
    (np.array([5.0 * 2**-90, 3.0 * 2**90]), np.zeros(2)),
    (np.array([3072.0, 1.0]), np.array([1.7e9, 2.0**19])),
]
"""Each column's unit and origin: ordinary ones, extreme units, and timestamps."""


def dense(unit, origin):
    return MEANS * unit + origin, COVARIANCES * np.outer(unit, unit)


def gaussian(covariance_type, unit, origin):
    means, covariances = dense(unit, origin)
    covariances = VARIANCES * unit**2 if "diag" in covariance_type else covariances
    covariances = covariances[0] if "tied" in covariance_type else covariances
    return bj.gaussian(means, covariances, PRIORS, covariance_type=covariance_type)


def mixture(unit, origin):
    means, covariances = dense(unit, origin)
    means, covariances = np.stack([means, means + unit], 1), np.stack([covariances, covariances[::-1]], 1)
    return bj.gaussian_mixture([[0.6, 0.4]] * 3, means, covariances, PRIORS)


def fitted(fit, unit, origin, **options):
    return fit(X[:60] * unit + origin, Y[:60], **options)


BUILDERS = {
    **{name: functools.partial(gaussian, name) for name in ("full", "tied", "diag", "tied_diag")},
    "low rank": lambda unit, origin: bj.low_rank_gaussian(
        MEANS * unit + origin, LOADINGS * unit[:, None], VARIANCES * unit**2, PRIORS
    ),
    "reduced rank": functools.partial(fitted, bj.fit_gaussian, covariance_type="tied", mean_rank=1),
    "mixture": mixture,
    "Student-t": lambda unit, origin: bj.student_t(*dense(unit, origin), 6.0, PRIORS),
    "binned blocks": functools.partial(fitted, bj.fit_independent, binned=[0], num_bins=3),
    "calibrated": lambda unit, origin: bj.calibrate(gaussian("full", unit, origin), X * unit + origin, Y),
}
ADAMW = optax.adamw(1e-2, weight_decay=0.5)


def log_loss(model, x, y):
    return -jnp.take_along_axis(bj.log_posterior(model, x), y[:, None], axis=1).mean()


def descend(optimizer, loss, model, steps):
    def step(state, _):
        model, moments = state
        value, gradient = jax.value_and_grad(loss)(model)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # optax needs them.
            updates, moments = optimizer.update(gradient, moments, model)
            return (optax.apply_updates(model, updates), moments), value

    (model, _), losses = jax.lax.scan(step, (model, optimizer.init(model)), length=steps)
    return model, losses


@jax.jit
def train(model, x, y):
    return descend(ADAMW, lambda model: log_loss(model, x, y), model, STEPS)


@pytest.mark.parametrize("family", BUILDERS)
def test_units_and_origins_change_no_trajectory(family):
    _, expected = train(BUILDERS[family](np.ones(2), np.zeros(2)), np.float32(X), Y)
    assert (np.diff(expected[:5]) < 0).all()
    for unit, origin in FRAMES:
        origin = np.float64(np.float32(origin))
        _, losses = train(BUILDERS[family](unit, origin), np.float32(X * unit + origin), Y)
        assert_allclose(losses, expected, atol=1e-5)


@pytest.mark.parametrize("covariance_type", ["spherical", "tied_spherical"])
def test_spherical_classes_train_alike_in_any_common_unit(covariance_type):
    def losses(unit):
        variances = unit**2 * (1.0 if "tied" in covariance_type else VARIANCES[:, 0])
        model = bj.gaussian(MEANS * unit, variances, covariance_type=covariance_type)
        return train(model, np.float32(X * unit), Y)[1]

    assert (np.diff(losses(1.0)[:5]) < 0).all()
    assert_allclose(losses(3e-4), losses(1.0), atol=1e-5)


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_a_step_is_small_for_nearly_collinear_columns_and_for_classes_of_any_width(covariance_type, rng):
    widths = np.array([1, 1e-3, 1e3]) if covariance_type == "full" else np.ones(3)
    root = np.array([[1.0, 0.0], [1.0, 1e-3]])
    covariances = root @ root.T * widths[:, None, None] ** 2
    truth = Truth(1e-3 * MEANS, covariances if widths.std() else covariances[0], PRIORS, covariance_type)
    x = truth.means[Y] + widths[Y, None] * rng.normal(size=(ROWS, 2)) @ root.T
    model = truth.model()
    stepped = jax.tree.map(lambda leaf: leaf + 1e-2, model)
    before, after = (
        np.asarray(bj.log_likelihood(either, x))[np.arange(ROWS), Y] for either in (model, stepped)
    )
    for c in range(3):
        assert 1e-3 < abs(after - before)[c == Y].mean() < 0.05


OPTIMIZERS = {
    "decay": optax.adamw(0.1, weight_decay=0.3),
    "decay of matrices": optax.adamw(0.1, weight_decay=0.3, mask=functools.partial(jax.tree.map, np.ndim)),
    "normalized decay": optax.chain(optax.add_decayed_weights(0.3), optax.adam(0.05)),
    "trust ratios": optax.lamb(0.02, weight_decay=0.3),
    "noise": optax.noisy_sgd(0.05, eta=1.0, key=0),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_optimizer_moves_bins_a_calibration_or_an_ignored_column(name):
    x = np.c_[X * [3e-4, 700] + [0, 1e6], np.full(ROWS, 3.0)]
    model = bj.calibrate(bj.fit_independent(x, Y, binned=[0], num_bins=3), x, Y)
    trained, _ = descend(OPTIMIZERS[name], lambda model: 0 * model.priors.sum(), model, 200)
    binned, measured = sorted(
        (block.model for block in trained.blocks), key=lambda family: family.num_features
    )
    assert_array_equal(binned.edges, bj.marginalize(model.base, [0]).blocks[0].model.edges)
    jax.tree.map(assert_array_equal, trained.corrections(), model.corrections())
    assert_array_equal(measured.covariances[..., -1], 0)
    assert not np.array_equal(trained.prior_roots, model.prior_roots)


def test_weight_decay_pulls_gaussians_toward_where_they_started():
    start = gaussian("full", *FRAMES[2])
    unit, origin = FRAMES[2]
    x = np.float32(X * unit + origin)
    trained, _ = train(start, x, Y)
    decayed, _ = descend(OPTIMIZERS["decay"], lambda model: 0 * model.priors.sum(), trained, 500)
    assert abs(bj.log_likelihood(trained, x) - bj.log_likelihood(start, x)).max() > 0.5
    assert_allclose(bj.log_likelihood(decayed, x), bj.log_likelihood(start, x), atol=2e-4)


@pytest.mark.parametrize("family", ["full", "low rank", "reduced rank", "binned blocks", "calibrated"])
def test_a_trained_model_is_saved_and_stacked_like_any_other(family, tmp_path):
    unit, origin = FRAMES[2]
    start, x = BUILDERS[family](unit, origin), np.float32(X * unit + origin)
    trained, _ = train(start, x, Y)
    bj.save(tmp_path / "model", trained)
    loaded = bj.load(tmp_path / "model")
    assert_array_equal(bj.posterior(loaded, x), bj.posterior(trained, x))
    losses = jax.vmap(log_loss, (0, None, None))(stack([start, trained, loaded]), x, Y)
    assert_allclose(losses, [log_loss(model, x, Y) for model in (start, trained, trained)], atol=1e-6)


def test_trained_parameters_are_those_that_score():
    unit, origin = FRAMES[0]
    x = X * unit + origin
    trained, _ = train(gaussian("full", unit, origin), np.float32(x), Y)
    means, covariances, priors = map(np.float64, (trained.means, trained.covariances, trained.priors))
    truth = Truth((means - origin) / unit, covariances / np.outer(unit, unit), priors)
    assert abs(truth.means - MEANS).max() > 0.1
    assert_allclose(bj.posterior(trained, x), truth.posterior(X), atol=1e-5)


def test_derived_models_can_be_trained_too():
    def derived(unit, origin):
        model = bj.add_noise(gaussian("full", unit, origin), bj.gaussian_noise(unit / 2))
        return bj.select_classes(bj.marginalize(model, [1, 0]), [0, 1, 2])

    (unit, origin), x = FRAMES[0], X[:, ::-1]
    _, expected = train(derived(np.ones(2), np.zeros(2)), np.float32(x), Y)
    _, losses = train(derived(unit, origin), np.float32(x * unit[::-1] + origin[::-1]), Y)
    assert_allclose(losses, expected, atol=1e-5)


def test_derivatives_pass_through_a_model_that_leaves_a_compiled_function(x64, rng):
    """The model's leaves are then all that carries them."""
    truth, other, x = random_truth(rng), random_truth(rng), rng.normal(size=(8, 4))
    unit = np.array([3e-9, 7e11, 1, 0.3])

    def build(means, covariances):
        return bj.gaussian(means * unit[None] + 5 * unit[None], covariances * np.outer(unit, unit)[None])

    def ours(*point):
        return bj.log_posterior(jax.jit(build)(*point), (x + 5) * unit)[:, 0].sum()

    def theirs(means, covariances):
        return special.log_softmax(Truth(means, covariances, truth.priors).log_likelihood(x), 1)[:, 0].sum()

    def slope(*point):
        return sum(map(jnp.vdot, jax.grad(ours, (0, 1))(*point), other[:2]))

    def their_slope(*point):
        return directional_difference(theirs, point, other[:2], 1e-4)

    first, second = jax.jit(lambda: jax.jvp(slope, truth[:2], other[:2]))()
    assert_allclose(first, directional_difference(theirs, truth[:2], other[:2]), rtol=1e-7)
    assert_allclose(second, directional_difference(their_slope, truth[:2], other[:2], 1e-4), rtol=1e-5)


def test_leaves_can_be_averaged_only_among_models_with_one_start():
    def average(*models):
        return jax.tree.map(lambda first, second: (first + second) / 2, *models)

    start = gaussian("full", *FRAMES[2])
    trained, _ = train(start, np.float32(X * FRAMES[2][0] + FRAMES[2][1]), Y)
    shifts = [
        np.asarray(model.density.widened().precise_means()) - start.density.widened().precise_means()
        for model in (trained, average(start, trained))
    ]
    assert_allclose(shifts[1] / FRAMES[2][0], shifts[0] / FRAMES[2][0] / 2, atol=1e-5)
    assert_array_equal(bj.decide(average(start, gaussian("full", *FRAMES[0])), np.float32(X)), bj.INVALID)


def test_an_average_of_models_with_other_starts_is_never_finite_and_wrong():
    """Origins that differ in a single hexadecimal digit are the hardest to tell from equal ones."""
    word = np.float32(1.5).view(np.int32)
    for digit in range(1, 16):
        means = [np.full((3, 2), (word + step).view(np.float32)) for step in np.int32([0, digit << 16])]
        models = jax.device_get([bj.gaussian(value, COVARIANCES) for value in means])
        assert np.isnan(jax.tree.map(lambda first, second: (first + second) / 2, *models).means).all()


def test_a_model_has_shapes_without_values_and_refuses_float16(rng):
    model = random_truth(rng).model()
    assert jax.eval_shape(lambda: model).means.shape == (3, 4)
    with np.errstate(over="ignore"), pytest.raises(ValueError, match="cast only the rows"):
        bj.decide(jax.tree.map(np.float16, jax.device_get(model)), np.zeros(4, np.float32))


def test_a_gradient_has_no_parameters_to_read(rng):
    gradient = jax.grad(bj.log_evidence)(random_truth(rng).model(), np.zeros(4, np.float32))
    with pytest.raises(ValueError, match="call the model's constructor inside"):
        gradient.means  # noqa: B018
