"""Rows that lie on an accelerator stay there, and those bound for one go in parts. A CPU stands in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from bayes_jax import _kernels as kernels
from bayes_jax._families.binned import fitter as binned
from bayes_jax._families.low_rank import spectrum
from bayes_jax._fitting.copies import hashes_on_device
from bayes_jax._kernels.dispatch import binding
from bayes_jax._kernels.memory import devices
from bayes_jax._scoring import engine
from bayes_jax._validation import candidates
from bayes_jax.sklearn import BayesClassifier
from tests.oracles import random_truth, with_gaps

ROWS = 1500
KEY = jax.random.key(0)
FITS = {
    "whole rows": lambda x, y: bj.fit_gaussian(x, y).covariances,
    "labels in another order": lambda x, y: bj.fit_gaussian(x, y, labels=[9, -1, 4]).means,
    "gaps": lambda x, y: bj.fit_gaussian(x, y, missing=True).covariances,
    "error bars": lambda x, y: bj.fit_gaussian(x, y, noise=bj.gaussian_noise(0.1)).covariances,
    "a mixture": lambda x, y: bj.fit_mixture(x, y, 1, key=jax.random.key(0)).means,
    "codes": lambda x, y: bj.fit_categorical(x, y).probabilities[0],
    "counts": lambda x, y: bj.fit_poisson(x, y).rates,
    "weights": lambda x, y: bj.fit_gaussian(x, y, weights=abs(x[:, 0])).covariances,
    "bins": lambda x, y: bj.fit_independent(x, y, binned=True, num_bins=3, smoothing=0).priors,
    "low rank": lambda x, y: bj.fit_gaussian(x, y, covariance_type="low_rank", rank=1).covariances,
}


@pytest.fixture
def accelerator(auto, monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)


def watch_rows(monkeypatch, least_rank=1):
    """Fails on any array of the rows' length that is fetched, and notes the dtypes that operations get."""
    dtypes = set()

    def guarded(fetch):
        def checked(value, *arguments, **options):
            if isinstance(value, jax.Array) and value.ndim >= least_rank and value.dtype != bool:
                assert len(value) != ROWS or (least_rank > 1 and value.dtype == np.uint32)
            return fetch(value, *arguments, **options)

        return checked

    def noting(self, leaves, call=binding.Binding.call):
        dtypes.update(leaf.dtype for leaf in leaves if hasattr(leaf, "dtype"))
        return call(self, leaves)

    for module, name in (np, "asarray"), (np, "array"), (jax, "device_get"):
        monkeypatch.setattr(module, name, guarded(getattr(module, name)))
    monkeypatch.setattr(binding.Binding, "call", noting)
    return dtypes


@pytest.mark.parametrize("name", FITS)
def test_a_fit_neither_fetches_nor_widens_the_rows(name, accelerator, monkeypatch, rng):
    x, y = random_truth(rng).rows(rng, ROWS)
    x = with_gaps(rng, x) if name == "gaps" else np.round(abs(x)) if name in ("codes", "counts") else x
    x, y = np.float32(x), np.int32(5 * y - 1)
    expected = FITS[name](x, y)
    on_device = jax.device_put((x, y))
    monkeypatch.setattr(binned, "DEVICE_SAMPLE_ROWS", 100)
    dtypes = watch_rows(monkeypatch, 1 + (name == "low rank"))
    found = FITS[name](*on_device)
    assert np.dtype(np.float64) not in dtypes
    assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def _cheapest(x, y):
    return np.array([trial.log_loss for trial in bj.fit_best(x, y, KEY, num_folds=2).table])


WITH_LABELS_FETCHED = {
    "low rank with gaps": lambda x, y: (
        bj.fit_gaussian(x, y, covariance_type="low_rank", rank=1, missing=True).covariances
    ),
    "copies in folds": lambda x, y: bj.cross_validate(bj.fit_gaussian, x, y, KEY).log_posterior,
    "fit_best": _cheapest,
    "the estimator": lambda x, y: BayesClassifier().fit(x, y).predict_proba(x[:99]),
}


@pytest.mark.parametrize("name", WITH_LABELS_FETCHED)
def test_what_sorts_rows_by_class_fetches_only_labels_and_hashes(name, accelerator, monkeypatch, rng):
    x, y = random_truth(rng).rows(rng, ROWS)
    x = with_gaps(rng, x) if "gaps" in name else x
    x[:50], y[:50] = x[50:100], y[50:100]
    x, y = np.float32(x), np.int32(y)
    monkeypatch.setattr(candidates, "FAMILIES", ["poisson", "gaussian"])
    expected = WITH_LABELS_FETCHED[name](x, y)
    on_device = jax.device_put((x, y))
    watch_rows(monkeypatch, 2)
    assert_allclose(WITH_LABELS_FETCHED[name](*on_device), expected, rtol=2e-3, atol=2e-3)


def test_bins_from_a_sample_count_all_rows_and_name_a_bad_one(accelerator, monkeypatch, rng):
    x, y = np.float32(rng.normal(size=(ROWS, 1))), np.arange(ROWS, dtype=np.int32) % 2
    monkeypatch.setattr(binned, "DEVICE_SAMPLE_ROWS", 100)
    block = bj.fit_independent(jnp.asarray(x), y, binned=True, num_bins=2, smoothing=0).blocks[0].model
    assert_allclose(block.probabilities[0][:, 1], np.bincount(y, x[:, 0] >= block.edges[0]) / 750, rtol=1e-5)
    times, weights = jnp.asarray(np.int32(2**30 + 100 * x + 200 * y[:, None])), np.arange(ROWS) < 60
    model = bj.fit_independent(times, y, binned=True, num_bins=4, weights=weights)
    assert np.mean(bj.decide(model, times) == y) > 0.75
    x[1234] = np.inf
    with pytest.raises(ValueError, match="inf in row 1234"):
        bj.fit_independent(jnp.asarray(x), y, binned=True)


def test_wide_classes_are_factored_there_by_iteration(accelerator, monkeypatch, rng):
    x, y = (
        np.float32(rng.normal(size=(90, 2)) @ rng.normal(size=(2, 100)) + rng.normal(size=(90, 100))),
        np.zeros(90, int),
    )
    options = {"covariance_type": "tied_low_rank", "rank": 2}
    expected = bj.fit_gaussian(x, y, **options).covariances
    monkeypatch.setattr(spectrum, "MAX_DIRECT_SIZE", 0)
    assert_allclose(bj.fit_gaussian(jnp.asarray(x), y, **options).covariances, expected, atol=2e-3)


@pytest.mark.parametrize("fit", [bj.fit_gaussian, bj.fit_categorical, bj.fit_poisson, bj.fit_independent])
def test_a_jitted_fit_may_close_over_them(fit, accelerator, rng):
    x, y = np.float32(rng.integers(3, size=(60, 2))), np.arange(60, dtype=np.int32) % 2
    on_device, priors = jax.device_put((x, y)), np.float32([0.3, 0.7])
    found = jax.jit(lambda priors: fit(*on_device, priors=priors))(priors)
    assert_allclose(bj.posterior(found, x), bj.posterior(fit(x, y, priors=priors), x), atol=1e-5)


def test_labels_on_the_device_are_checked_as_others_are(accelerator):
    x = jnp.arange(6.0)[:, None]
    assert bj.fit_gaussian(x, jnp.array([127, -128] * 3, np.int8)).labels == (-128, 127)
    assert bj.fit_gaussian(x, jnp.array([2**30, -(2**30)] * 3)).labels == (-(2**30), 2**30)
    with pytest.raises(ValueError, match="y has 2, which labels lacks"):
        bj.fit_gaussian(x, jnp.array([0, 2] * 3), labels=[0, 1])
    with pytest.raises(ValueError, match=r"y\[1\] is 2, but class indices run from 0 to 1"):
        bj.fit_gaussian(x, jnp.array([0, 2] * 3), num_classes=2)


def test_only_equal_rows_have_equal_hashes():
    x = np.float32([[0, np.nan], [-0.0, -np.nan], [1, 2], [2, 1], [1, 3], [np.nan, 0]])
    hashes = list(map(tuple, hashes_on_device(x).tolist()))
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 5


@pytest.mark.parametrize("shape", [(512,), (700,), (2, 350)])
def test_many_numpy_rows_are_sent_in_parts(shape, accelerator, monkeypatch, rng):
    truth = random_truth(rng)
    model, x = truth.model(), np.float32(rng.normal(size=(*shape, 4)))
    options = {"priors": rng.dirichlet(np.ones(3), shape)}
    whole, lengths, score = bj.posterior(model, x, **options), [], engine._score
    monkeypatch.setattr(kernels, "batch_bytes", lambda: 128 * 4 * x.itemsize)
    monkeypatch.setattr(engine, "_score", lambda *given: lengths.append(len(given[-1])) or score(*given))
    assert_array_equal(bj.posterior(model, x, **options), whole)
    assert lengths == [128] * -(-x[..., 0].size // 128)
