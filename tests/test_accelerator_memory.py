"""Rows that lie on an accelerator stay there, and those bound for one go in parts. A CPU stands in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from bayes_jax import _kernels as kernels
from bayes_jax._fitting.copies import hashes_on_device
from bayes_jax._kernels.dispatch import binding
from bayes_jax._kernels.memory import devices
from bayes_jax._scoring import engine
from tests.oracles import random_truth, with_gaps

ROWS = 1500
FITS = {
    "whole rows": lambda x, y: bj.fit_gaussian(x, y).covariances,
    "labels in another order": lambda x, y: bj.fit_gaussian(x, y, labels=[9, -1, 4]).means,
    "gaps": lambda x, y: bj.fit_gaussian(x, y, missing=True).covariances,
    "error bars": lambda x, y: bj.fit_gaussian(x, y, noise=bj.gaussian_noise(0.1)).covariances,
    "a mixture": lambda x, y: bj.fit_mixture(x, y, 1, key=jax.random.key(0)).means,
    "codes": lambda x, y: bj.fit_categorical(x, y).probabilities[0],
    "counts": lambda x, y: bj.fit_poisson(x, y).rates,
}


@pytest.fixture
def accelerator(auto, monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)


def watch_rows(monkeypatch):
    """Fails on any array of the rows' length that is fetched, and notes the dtypes that operations get."""
    dtypes = set()

    def guarded(fetch):
        def checked(value, *arguments, **options):
            assert not (isinstance(value, jax.Array) and value.shape[:1] == (ROWS,) and value.dtype != bool)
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
    dtypes = watch_rows(monkeypatch)
    found = FITS[name](*on_device)
    assert np.dtype(np.float64) not in dtypes
    assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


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
    hashes = hashes_on_device(x).tolist()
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
