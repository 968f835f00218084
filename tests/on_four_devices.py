"""Sharded scoring, fitting and streaming. `make test-devices` runs this with four CPU devices."""

import re
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from bayes_jax._kernels.cuda.backend import NativeCuda
from bayes_jax._kernels.dispatch.choice import using
from bayes_jax._scoring import stream
from tests import emulator
from tests.oracles import random_mixtures, random_tables, random_truth, with_gaps

KEY = jax.random.key(0)
ROWS = 4 * 1100


@pytest.fixture(autouse=True)
def _four_devices():
    assert jax.device_count() == 4, "Run this file with `make test-devices`."


@pytest.fixture(params=[AxisType.Explicit, AxisType.Auto], ids=["explicit", "automatic"])
def kind(request):
    return request.param


def put(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, jax.P(*spec)))


def collectives(function, *arguments):
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return set(re.findall(r" (all-gather|all-to-all|all-reduce|collective-permute)", text))


def test_rows_stay_where_they_are(kind, rng):
    mesh, truth = jax.make_mesh((4,), ("rows",), (kind,)), random_truth(rng, "tied")
    x = with_gaps(rng, truth.rows(rng, ROWS)[0])
    priors = rng.dirichlet(np.ones(3), ROWS)
    loss = rng.uniform(size=(ROWS, 2, 3))

    def classify(x, priors, loss):
        return bj.classify(
            truth.model(),
            x,
            bj.min_risk(loss),
            priors=priors,
            missing=True,
            posterior=True,
            memory_budget=10**5,
        )

    sharded = [put(part, mesh, "rows") for part in (x, priors, loss)]
    assert not collectives(classify, *sharded)
    expected = classify(x, priors, loss)
    with jax.set_mesh(mesh):
        inside = classify(*sharded)
    for result in (
        classify(*sharded),
        jax.jit(classify)(*sharded),
        classify(sharded[0], priors, loss),
        classify(x, sharded[1], loss),
        jax.jit(classify)(x, priors, sharded[2]),
        inside,
    ):
        assert_allclose(result.log_posterior, expected.log_posterior, atol=1e-5)
        assert_array_equal(result.action, expected.action)
        assert result.action.sharding.is_equivalent_to(sharded[0].sharding, 1)
        assert result.log_posterior.sharding.is_equivalent_to(sharded[0].sharding, 2)


def test_each_shard_goes_to_the_native_kernels(kind, rng):
    mesh, truth = jax.make_mesh((4,), ("rows",), (kind,)), random_truth(rng)
    model, (x, y) = truth.model(), truth.rows(rng, ROWS)
    sharded = put(x, mesh, "rows")
    with bj.kernels("native"):
        program = jax.jit(bj.decide).lower(model, sharded).compile().as_text()
        assert re.search(rf"s32\[{ROWS // 4}\].*bayes_jax_cpu", program)
        assert not collectives(bj.decide, model, sharded)
        assert_array_equal(bj.decide(model, sharded), truth.posterior(x).argmax(axis=1))
        assert_array_equal(bj.moments(sharded, put(y, mesh, "rows"), 3).counts, np.bincount(y))


@pytest.mark.skipif(sys.platform != "linux", reason="The GPU kernels are built only on Linux.")
def test_each_shard_is_one_launch_of_a_gpu_kernel(kind, rng):
    mesh, truth = jax.make_mesh((4,), ("rows",), (kind,)), random_truth(rng)
    model, x, before = truth.model(), truth.rows(rng, ROWS)[0], emulator.launches()
    with using(NativeCuda(emulator.EmulatedCard())):
        assert not collectives(bj.decide, model, put(x, mesh, "rows"))
        checks = emulator.launches() - before
        assert checks in (0, 8), "The first use checks near and far classes on every device."
        assert_array_equal(bj.decide(model, put(x, mesh, "rows")), truth.posterior(x).argmax(axis=1))
    assert emulator.launches() == before + checks + 4


def test_closures_vmap_and_partly_manual_meshes(kind, rng):
    mesh, truth = jax.make_mesh((2, 2), ("a", "b"), (kind, kind)), random_truth(rng)
    model, (rows, y) = truth.model(), truth.rows(rng, 4 * 8192)
    x, expected = put(rows, mesh, ("a", "b")), bj.decide(model, rows)
    assert_array_equal(jax.jit(lambda model: bj.decide(model, x))(model), expected)
    assert not collectives(jax.vmap(lambda row: bj.decide(model, row)), x)
    with jax.set_mesh(mesh):
        partly = jax.shard_map(
            lambda x: bj.decide(model, x), axis_names={"a"}, in_specs=jax.P("a"), out_specs=jax.P("a")
        )
        assert_array_equal(jax.jit(partly)(x), expected)
        assert_array_equal(next(bj.stream(model, rows)).action, expected)
    whole = jax.P(("a", "b"))
    counts = jax.shard_map(
        lambda x, y: bj.moments(x, y, 3).counts[None], mesh=mesh, in_specs=whole, out_specs=whole
    )
    assert_array_equal(np.sum(jax.jit(counts)(x, put(y, mesh, ("a", "b"))), axis=0), np.bincount(y))


def test_coins_do_not_depend_on_the_mesh(kind, rng):
    mesh, model = jax.make_mesh((2, 2), ("a", "b"), (kind, kind)), bj.bernoulli([[0.4], [0.6]])
    rule, x = bj.neyman_pearson(model, 0.2).rule, np.ones((6, 10, 1))
    expected = bj.decide(model, x, rule, key=KEY)
    assert 0 < np.mean(np.asarray(expected)) < 1
    for spec in [("a", "b"), (None, "a"), ("b",), ()]:
        actions = bj.decide(model, put(x, mesh, *spec), rule, key=KEY)
        assert_array_equal(actions, expected)
        assert actions.sharding.is_equivalent_to(NamedSharding(mesh, jax.P(*spec)), 2)
    scores = put(bj.log_likelihood(model, x), mesh, "b", "a")
    assert_array_equal(bj.apply_rule(rule, log_likelihood=scores, key=KEY), expected)
    keys = jax.random.split(KEY, (6, 10))
    by_row = jax.vmap(jax.vmap(lambda x, key: bj.decide(model, x, rule, key=key)))
    assert_array_equal(by_row(put(x, mesh, "a"), put(keys, mesh, "a")), bj.decide(model, x, rule, key=keys))


def test_gradients_sum_over_the_shards(kind, rng):
    mesh, truth = jax.make_mesh((4,), ("rows",), (kind,)), random_truth(rng)
    x = truth.rows(rng, 400)[0]
    gradient = jax.grad(lambda model, x: bj.log_evidence(model, x).sum())
    with jax.set_mesh(mesh):
        assert collectives(gradient, truth.model(), put(x, mesh, "rows")) == {"all-reduce"}
        sharded = jax.jit(gradient)(truth.model(), put(x, mesh, "rows"))
    whole = jax.jit(gradient)(truth.model(), x)
    assert abs(whole.density.arrays.steps["means"]).min() > 0
    for found, right in zip(*map(jax.tree.leaves, (sharded, whole)), strict=True):
        assert_allclose(found, right, atol=1e-5 * abs(right).max(), equal_nan=False)


def test_inside_a_callers_shard_map(rng):
    mesh, truth, tables = jax.make_mesh((4,), ("rows",)), random_truth(rng, features=6), random_tables(rng)
    model = bj.independent([(range(6), truth.model()), (range(6, 10), tables.model())])
    x, keys = np.c_[truth.rows(rng, ROWS)[0], tables.rows(rng, ROWS)[0]], jax.random.split(KEY, ROWS)

    def scores(x, keys):
        sampled = bj.posterior(model, x, noise=[bj.laplace_noise(0.3), None], key=keys, num_samples=8)
        return bj.posterior(model, x), bj.posterior(model, x, missing=True), sampled

    mapped = jax.shard_map(scores, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    assert_allclose(
        jax.jit(mapped)(put(x, mesh, "rows"), put(keys, mesh, "rows")), scores(x, keys), atol=1e-4
    )


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_several_tiles_on_each_device_of_a_callers_shard_map(covariance_type, rng):
    """The tile loop's carry starts the same on every device, and must come to vary over the mesh."""
    mesh, truth = jax.make_mesh((4,), ("rows",)), random_truth(rng, covariance_type)
    model, x = truth.model(), truth.rows(rng, ROWS)[0]

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))
    def posterior(model, x):
        with bj.kernels("xla"):
            return bj.posterior(model, x, memory_budget=9000)

    sharded = put(x, mesh, "rows")
    assert "stablehlo.while" in posterior.lower(model, sharded).as_text()
    result = posterior(model, sharded)
    assert_allclose(result, truth.posterior(x), atol=1e-5)
    assert [shard.data.shape for shard in result.addressable_shards] == [(ROWS // 4, 3)] * 4


@pytest.mark.parametrize("covariance_type", ["full", "tied_diag"])
def test_moments_reduce_across_shards(covariance_type, kind, rng):
    mesh = jax.make_mesh((4,), ("rows",), (kind,))
    x, y = random_truth(rng).rows(rng, ROWS)
    x, y, weights = np.float32(np.c_[x + 1000, np.full(ROWS, 0.1)]), np.sort(y), rng.uniform(size=ROWS)

    def moments(x, y, weights):
        return bj.moments(x, y, 3, covariance_type=covariance_type, weights=weights)

    sharded = [put(part, mesh, "rows") for part in (x, y, weights)]
    assert collectives(moments, *sharded) == {"all-reduce"}
    expected = bj.fit_gaussian(x, y, covariance_type=covariance_type, weights=weights)
    for result in (moments(*sharded), jax.jit(moments)(*sharded), moments(sharded[0], y, weights)):
        model = bj.gaussian_from_moments(result)
        assert_allclose(model.means, expected.means, rtol=1e-6)
        assert_allclose(model.covariances, expected.covariances, atol=2e-4)
    for fit in (bj.fit_predictive, bj.fit_independent):
        assert_allclose(*(bj.posterior(fit(*rows[:2]), x[:9]) for rows in (sharded, (x, y))), atol=1e-3)
    with pytest.raises(ValueError, match=r"y\[\d+\] is 2"):
        bj.moments(*sharded[:2], 2)


def test_em_and_counting_reduce_across_shards(kind, rng):
    mesh, (x, y) = jax.make_mesh((4,), ("rows",), (kind,)), random_truth(rng, features=2).rows(rng, 400)
    x = with_gaps(rng, np.c_[x, rng.integers(0, 3, 400)])

    def fit(x, y):
        return bj.fit_independent(x, y, categorical=[2], num_categories=3, num_classes=3, missing=True)

    sharded = put(x, mesh, "rows"), put(y, mesh, "rows")
    assert collectives(fit, *sharded) == {"all-reduce"}
    expected = bj.posterior(fit(x, y), x, missing=True)
    for model in (jax.jit(fit)(*sharded), fit(*sharded), fit(sharded[0], y), fit(x, sharded[1])):
        assert_allclose(bj.posterior(model, x, missing=True), expected, atol=1e-4)


def test_an_eager_fit_leaves_sharded_rows_on_their_devices(kind, rng):
    mesh, (x, y) = jax.make_mesh((4,), ("rows",), (kind,)), random_truth(rng, features=2).rows(rng, 400)
    x, deviations = with_gaps(rng, x), np.float32(rng.uniform(0, 0.2, x.shape))
    noises = (bj.gaussian_noise(bars) for bars in (put(deviations, mesh, "rows"), deviations))
    assert_allclose(*(bj.fit_gaussian(x, y, missing=True, noise=noise).means for noise in noises))
    for covariance_type, std in (("diag", None), ("full", deviations)):
        rows = put(x, mesh, "rows")
        found, expected = (
            bj.fit_gaussian(given_rows, y, covariance_type=covariance_type, missing=True, noise=noise)
            for given_rows, noise in (
                (rows, None if std is None else bj.gaussian_noise(put(std, mesh, "rows"))),
                (x, None if std is None else bj.gaussian_noise(std)),
            )
        )
        assert_allclose(found.covariances, expected.covariances, atol=1e-4)
        assert rows._npy_value is None, "JAX keeps the host's copy of an array that was gathered."


def test_sharded_priors_that_broadcast_and_a_sharded_source(kind, rng):
    mesh, truth = jax.make_mesh((4,), ("rows",), (kind,)), random_truth(rng)
    model, x, priors = truth.model(), truth.rows(rng, 400)[0], rng.dirichlet(np.ones(3), (4, 1))
    images = x.reshape(4, 100, 4)
    actions = bj.decide(model, images, priors=put(priors, mesh, "rows"))
    assert_array_equal(actions, bj.decide(model, images, priors=priors))
    results = bj.stream(model, put(x, mesh, "rows"), chunk_rows=150)
    assert_array_equal(
        np.concatenate([result.action for result in results]), truth.posterior(x).argmax(axis=1)
    )


def test_a_stream_uses_every_device(rng, monkeypatch):
    model, used = bj.bernoulli([[0.4], [0.6]]), []
    rule, x = bj.neyman_pearson(model, 0.2).rule, np.ones((1001, 1), np.uint8)
    priors = rng.dirichlet([1, 1], 1001)

    def run(fields, model, x, *arguments, original=stream.run, **options):
        used.append(len(x.devices()))
        return original(fields, model, x, *arguments, **options)

    monkeypatch.setattr(stream, "run", run)
    results = list(bj.stream(model, x, rule, key=KEY, priors=priors, chunk_rows=99))
    expected = bj.classify(model, x, rule, key=KEY, priors=priors)
    assert_array_equal(np.concatenate([result.action for result in results]), expected.action)
    assert_allclose(np.concatenate([result.risk for result in results]), expected.risk, atol=1e-6)
    assert set(used) == {4}


def test_mixtures_are_fitted_and_scored_on_their_shards(kind, rng):
    mesh, (x, y) = (
        jax.make_mesh((4,), ("rows",), (kind,)),
        random_mixtures(rng, features=2, spread=6).rows(rng, 400),
    )
    x, unlabeled = with_gaps(rng, x), np.arange(400) % 3 == 0

    def fit(x, y):
        return bj.fit_mixture(x, y, 2, KEY, num_classes=3, missing=True, unlabeled=unlabeled)

    sharded, model = (put(x, mesh, "rows"), put(y, mesh, "rows")), fit(x, y)
    assert collectives(fit, *sharded) == {"all-reduce"}
    assert_allclose(jax.jit(fit)(*sharded).means, model.means, atol=2e-3)
    if kind is AxisType.Explicit:  # An automatic mesh hides its sharding only under jit.
        assert_allclose(fit(*sharded).means, model.means, atol=2e-3)
    assert not collectives(lambda x: bj.impute(model, x), sharded[0])
    assert_allclose(bj.impute(model, sharded[0]).mean, bj.impute(model, x).mean, atol=1e-5)
