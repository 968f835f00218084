"""Host rows of many lengths share a few programs, and get the answers that they would get alone."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats

import bayes_jax as bj
from bayes_jax._scoring import windows
from tests.oracles import random_truth

pytestmark = pytest.mark.usefixtures("auto")


@pytest.fixture
def compilations():
    """A list that grows with each program that is compiled, or read from the cache on disk."""
    found = []

    def note(event, seconds, **details):
        found.extend([details] * event.endswith("backend_compile_duration"))

    windows.lengths_seen.clear()
    jax.monitoring.register_event_duration_secs_listener(note)
    yield found
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture
def all_rare(monkeypatch):
    windows.lengths_seen.clear()
    monkeypatch.setattr(windows._Lengths, "earns_program", lambda *_: False)


def test_two_hundred_lengths_compile_a_few_programs_and_a_frequent_one_gets_its_own(compilations, rng):
    truth = random_truth(rng)
    model, x = truth.model(), truth.rows(rng, 1100)[0].astype(np.float32)
    expected = truth.posterior(x)
    for count in range(101, 1100, 5):
        found = bj.posterior(model, x[:count])
        assert isinstance(found, jax.Array)
        assert not found.committed
        assert_allclose(found, expected[:count], atol=1e-5)
    assert len(compilations) <= 10
    compilations.clear()
    in_windows = bj.posterior(model, x[:777])
    bj.posterior(model, x[:777])
    assert not compilations
    assert_array_equal(bj.posterior(model, x[:777]), in_windows)
    assert len(compilations) == 1


@pytest.mark.parametrize("call", ["mixed", "sparse", "impute", "probit"])
def test_a_new_length_compiles_nothing(call, all_rare, compilations, rng):
    truth, rates = random_truth(rng), np.array([[0.5], [1.0], [2.0]])
    x, priors = truth.rows(rng, 700)[0], rng.dirichlet(np.ones(3), 700)
    counts = rng.poisson(0.7, (700, 1)).astype(np.float32)
    of_counts = stats.poisson.logpmf(counts, rates.T) + np.log(priors)
    model, poisson = truth.model(), bj.poisson(rates, truth.priors)
    mixed, two = (
        bj.independent([(range(4), model), ([4], poisson)]),
        bj.gaussian([[0], [2]], [[1]], covariance_type="tied"),
    )
    run, expected = {
        "mixed": (
            lambda n: bj.posterior(mixed, np.hstack([x, counts])[:n], priors=priors[:n]),
            special.softmax(truth.log_likelihood(x) + of_counts, axis=1),
        ),
        "sparse": (
            lambda n: bj.posterior(poisson, sparse.csr_array(counts[:n]), priors=priors[:n]),
            special.softmax(of_counts, axis=1),
        ),
        "impute": (lambda n: bj.impute(model, x[:n]).mean, x),
        "probit": (
            lambda n: bj.probit_posterior(two, x[:n, :1], bj.gaussian_noise(priors[:n, :1])),
            special.expit([-1, 1] * (2 * x[:, :1] - 2) / np.sqrt(1 + np.pi / 2 * priors[:, :1] ** 2)),
        ),
    }[call]
    run(300)
    compilations.clear()
    for count in (70, 257, 700):
        assert_allclose(run(count), expected[:count], atol=1e-5)
    assert not compilations


def test_windows_keep_the_draws_and_the_settings_of_each_row(all_rare, rng):
    """Rows in a JAX array are never cut. The classes are the same, so that the coins alone decide."""
    model, key = bj.bernoulli([[0.5], [0.5]]), jax.random.key(0)
    rule, x = bj.neyman_pearson(model, 0.5).rule, rng.integers(0, 2, (3, 100, 1)).astype(np.float32)
    assert rule.is_randomized
    found = bj.decide(model, x, rule, key=key)
    assert 0.4 < np.mean(np.asarray(found)) < 0.6
    assert_array_equal(found, bj.decide(model, jax.device_put(x), rule, key=key))
    priors = rng.dirichlet(np.ones(2), (3, 1))
    assert_allclose(bj.posterior(model, x, priors=priors), np.broadcast_to(priors, (3, 100, 2)), atol=1e-6)
    with pytest.raises(ValueError, match=r"do not match the rows' \(3, 100\)"):
        bj.posterior(model, x, priors=priors[:2])


def test_a_trace_takes_host_rows_whole(all_rare, rng):
    truth = random_truth(rng)
    model, x = truth.model(), truth.rows(rng, 100)[0]
    assert_allclose(jax.jit(lambda: bj.posterior(model, x))(), truth.posterior(x), atol=1e-5)
