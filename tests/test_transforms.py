"""jit, vmap and derivatives, training with optax, and working memory."""

import math
import re
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets

import bayes_jax as bj
from bayes_jax._core import lapack
from tests.oracles import Truth, all_finite, directional_difference, random_truth, stack

MIB = 2**20


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_vmap_over_rows(covariance_type, rng):
    truth = random_truth(rng, covariance_type)
    x, priors, loss = truth.rows(rng, 30)[0], rng.dirichlet(np.ones(3), 30), rng.uniform(size=(30, 2, 3))
    actions = jax.jit(jax.vmap(lambda x, p, loss: bj.decide(truth.model(), x, bj.min_risk(loss), priors=p)))(
        x, priors, loss
    )
    assert_array_equal(actions, (loss @ truth.posterior(x, priors)[..., None])[..., 0].argmin(axis=1))


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_vmap_over_models_and_rules(covariance_type, rng):
    truths, losses = [random_truth(rng, covariance_type) for _ in range(3)], rng.uniform(size=(3, 2, 3))
    models, rules = stack([t.model() for t in truths]), stack([bj.min_risk(loss) for loss in losses])
    x = rng.normal(size=(500, 4))
    actions = jax.vmap(lambda model, rule: bj.decide(model, x, rule, memory_budget=10_000))(models, rules)
    assert_array_equal(
        actions, [(t.posterior(x) @ loss.T).argmin(axis=1) for t, loss in zip(truths, losses, strict=True)]
    )
    with pytest.raises(ValueError, match="stack of models"):
        bj.decide(models, x)


def test_vmapped_fits_stack_whatever_their_data(rng):
    x, y = rng.normal(size=(2, 60, 3)), np.tile(np.arange(60) % 2, (2, 1))
    x[1, :, 2] = 7.0
    models = jax.jit(jax.vmap(lambda x, y: bj.fit_gaussian(x, y, num_classes=2)))(x, y)
    for index in range(2):
        assert_allclose(models.covariances[index], bj.fit_gaussian(x[index], y[index]).covariances, atol=1e-5)


@pytest.mark.parametrize(
    ("covariance_type", "budget"), [("full", None), ("tied", None), ("diag", 4000), ("tied_spherical", None)]
)
def test_derivatives_match_differences_of_scipy(covariance_type, budget, x64, rng):
    """The budget cuts the rows into several tiles and a remainder."""
    truth, other = random_truth(rng, covariance_type), random_truth(rng, covariance_type)
    point = (*truth[:3], truth.rows(rng, 37)[0], rng.uniform(size=(2, 3)))
    direction = (
        other.means,
        other.covariances,
        other.priors - 1 / 3,
        rng.normal(size=(37, 4)),
        rng.normal(size=(2, 3)),
    )

    def ours(means, covariances, priors, x, loss):
        model = bj.gaussian(means, covariances, priors, covariance_type=covariance_type)
        result = bj.classify(model, x, bj.min_risk(loss), posterior=True, memory_budget=budget)
        return (result.risk + result.log_evidence + result.confidence + result.log_posterior[:, 0]).sum()

    def theirs(means, covariances, priors, x, loss):
        moved = Truth(means, covariances, priors, covariance_type)
        posterior, evidence = moved.posterior(x), np.log(np.exp(moved.log_likelihood(x)) @ priors)
        return (
            (posterior @ loss.T).min(axis=1) + evidence + posterior.max(axis=1) + np.log(posterior[:, 0])
        ).sum()

    @jax.jit
    def derivatives(point, direction):
        return jax.jvp(ours, point, direction)[1], jax.grad(ours, range(5))(*point)

    forward, gradients = derivatives(point, direction)
    reverse = sum(np.vdot(g, d) for g, d in zip(gradients, direction, strict=True))
    assert_allclose([forward, reverse], directional_difference(theirs, point, direction), rtol=1e-7)


def test_the_hessian_of_a_log_likelihood_is_minus_the_precision(x64, rng):
    for covariance_type in ("full", "tied"):
        truth = random_truth(rng, covariance_type)
        hessians = jax.jit(jax.hessian(bj.log_likelihood, argnums=1))(truth.model(), jnp.ones(4))
        assert_allclose(hessians, -np.linalg.inv(truth.dense), atol=1e-11)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_gradients_stay_finite_beside_zero_priors_and_bad_rows(covariance_type, rng):
    truth = random_truth(rng, covariance_type)._replace(priors=np.array([0.5, 0.5, 0.0]))
    clean = truth.rows(rng, 6)[0]
    x = clean.copy()
    x[0, 1:3], x[1, 2] = (np.nan, np.inf), -3e38

    def objective(parameters, x, cost, counted):
        model = Truth(*parameters, covariance_type).model()
        result = bj.classify(model, x, bj.min_risk(1 - np.eye(3), reject_cost=cost), posterior=True)
        terms = result.risk + result.log_evidence + result.log_posterior[:, 0] + bj.posterior(model, x)[:, 2]
        return jnp.nansum(terms, where=counted)

    gradient = jax.jit(jax.grad(objective, (0, 1, 2)))
    gradients = gradient(truth[:3], x, jnp.inf, np.full(6, True))
    assert all_finite(gradients)
    assert_array_equal(gradients[1][:2], 0)
    without_them = gradient(truth[:3], clean, jnp.inf, np.arange(6) >= 2)
    chex.assert_trees_all_close(gradients[0], without_them[0], atol=1e-5, rtol=1e-5)


def train(loss, parameters, optimizer, steps):
    def step(state, _):
        parameters, moments = state
        value, gradient = jax.value_and_grad(loss)(parameters)
        with jax.numpy_dtype_promotion("standard"):  # optax needs it.
            updates, moments = optimizer.update(gradient, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), value

    (parameters, _), history = jax.lax.scan(step, (parameters, optimizer.init(parameters)), length=steps)
    return parameters, history


def test_a_network_trains_through_log_posterior(rng):
    x, y = datasets.make_circles(400, noise=0.05, factor=0.5, random_state=0)
    head = bj.gaussian([[-1.0, 0.0], [1.0, 0.0]], np.eye(2), covariance_type="tied")

    @jax.jit
    def embed(layers):
        return jnp.tanh(x @ layers[0] + layers[1][None]) @ layers[2]

    layers = [jnp.asarray(rng.normal(size=shape) / 2) for shape in [(2, 16), (16,), (16, 2)]]
    assert np.mean(bj.decide(head, embed(layers)) == y) < 0.7
    layers, _ = train(
        lambda p: -bj.log_posterior(head, embed(p))[np.arange(400), y].mean(), layers, optax.adam(0.05), 200
    )
    assert np.mean(bj.decide(head, embed(layers)) == y) > 0.99


@pytest.mark.parametrize("covariance_type", ["full", "tied_diag", "spherical"])
def test_a_models_leaves_train_to_the_maximum_likelihood_fit(covariance_type, rng):
    x, y = random_truth(rng, classes=2, features=2).rows(rng, 300)
    x, y = np.c_[x, np.full(300, 3.0)], np.where(np.arange(300) < 100, 0, y)
    options = {"covariance_type": covariance_type, "num_classes": 3, "ddof": 0}
    start = bj.fit_gaussian(x[::-1] * [2, 2, 1], y, priors=[0.2, 0.8, 0.0], **options)
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.1, 600))
    model, _ = train(lambda m: -bj.log_discriminant(m, x)[np.arange(300), y].mean(), start, optimizer, 600)
    best = bj.fit_gaussian(x, y, priors=np.bincount(y, minlength=3) / 300, **options)
    assert all_finite(model)
    assert model.priors[2] == 0
    assert_allclose(
        bj.log_discriminant(model, x + np.array([0, 0, 50])), bj.log_discriminant(best, x), atol=0.02
    )


def test_new_priors_losses_and_thresholds_recompile_nothing(rng):
    chex.clear_trace_counter()
    decide = jax.jit(chex.assert_max_traces(bj.decide, n=1))
    model, seen = random_truth(rng).model(), set()
    for winner, cost in enumerate((0.1, 2, np.inf)):
        rule = bj.min_risk(
            bj.zero_one_loss(3, cost + 1 if cost < 9 else 1), reject_cost=cost, min_margin=winner
        )
        seen.add(int(decide(bj.with_priors(model, np.eye(3)[winner]), np.zeros(4), rule)))
    assert seen == {0, 1, 2}


def temporaries(function, model, rows, dtype=np.float32):
    x = jax.ShapeDtypeStruct((rows, model.num_features), dtype)
    return jax.jit(function).lower(model, x).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_working_memory_does_not_grow_with_the_rows(covariance_type, auto, rng):
    model = random_truth(rng, covariance_type, 10, 64).model()
    assert temporaries(bj.decide, model, 10**7 + 1) < 64 * MIB


def test_narrow_rows_are_widened_tile_by_tile_and_a_budget_is_kept(auto, rng):
    model = random_truth(rng, "full", 10, 64).model()
    rule = bj.min_risk(bj.zero_one_loss(10), reject_cost=0.2)
    assert (
        temporaries(
            lambda m, x: bj.classify(m, x, rule, posterior=True, memory_budget=MIB), model, 10**7, np.uint8
        )
        < 2 * MIB
    )


def test_gradients_keep_no_array_of_rows_classes_and_features(rng):
    model, rows = random_truth(rng, "full", 10, 64).model(), 10**6 + 1
    gradient = jax.grad(lambda model, x: bj.log_posterior(model, x)[:, 0].sum(), argnums=(0, 1))
    assert temporaries(gradient, model, rows) < rows * 10 * 64 * 4 / 3


def test_importing_changes_no_setting_and_starts_no_backend():
    # A backend that had started would refuse a new device count.
    program = """
import sys, jax
before = dict(jax.config.values)
from bayes_jax import *
assert {name: jax.config.values[name] for name in before} == before
assert not {"sklearn", "pandas", "matplotlib", "pyarrow"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_broadcast_costs_and_bfloat16_rows_are_not_expanded(auto, rng):
    model = random_truth(rng, "diag", 10, 8).model()
    shapes = [
        jax.ShapeDtypeStruct(shape, np.float32)
        for shape in [(1000, 10**4, 8), (1000, 1, 10, 10), (1000, 1, 10)]
    ]
    decide = jax.jit(lambda x, loss, priors: bj.decide(model, x, bj.min_risk(loss), priors=priors))
    assert decide.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 64 * MIB
    assert temporaries(bj.decide, model, 10**7, jnp.bfloat16) < 64 * MIB


def test_errors_are_readable_under_grad(rng):
    model = random_truth(rng).model()
    with pytest.raises(ValueError, match=r"sum to 1\.5;"):
        jax.grad(lambda priors: bj.with_priors(model, priors).priors[0])(jnp.full(3, 0.5))


@pytest.mark.skipif(not lapack.USES_THREAD_POOL, reason="this jaxlib runs every LAPACK batch in place")
def test_no_lapack_batch_is_large_enough_to_deadlock(rng, auto):
    def everything(model, x):
        results = bj.chernoff_bound(model).bound, bj.bayes_error(model).value
        return sum(results) + bj.posterior(model, x, missing=True)[0]

    models = stack([random_truth(rng, classes=2, features=10).model()] * 1000)
    text = jax.jit(jax.vmap(jax.grad(everything))).lower(models, np.zeros((1000, 10))).as_text()
    calls = [line.rpartition(") -> ")[0] for line in text.splitlines() if "@lapack_" in line]
    shapes = [list(map(int, re.findall(r"(\d+)x", call.rpartition("tensor<")[2]))) for call in calls]
    assert all(any(routine in call for call in calls) for routine in ("gesdd", "trsm"))
    assert max(math.prod(shape) * shape[-2] for shape in shapes) < 200_000
