"""What eager calls keep of a model must never outlive it, or go stale."""

import dataclasses
import gc
import weakref

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayes_jax as bj
from bayes_jax._scoring import prepared
from tests.oracles import random_truth, with_gaps


@pytest.fixture
def preparations(monkeypatch):
    calls, prepare = [], prepared._prepare
    monkeypatch.setattr(
        prepared, "_prepare", lambda model, *rest: calls.append(rest) or prepare(model, *rest)
    )
    return calls


def test_a_model_is_prepared_once_for_whole_rows_and_once_for_gaps(preparations, rng):
    truth = random_truth(rng)
    model, x = truth.model(), np.float32(truth.rows(rng, 64)[0])
    gappy = with_gaps(rng, x)
    for _ in range(2):
        assert_allclose(bj.posterior(model, x), truth.posterior(x), atol=1e-5)
        assert_allclose(bj.posterior(model, gappy, missing=True), truth.partial_posterior(gappy), atol=1e-5)
    assert len(preparations) == 2


def test_a_changed_copy_is_not_taken_for_its_original(rng):
    truth = random_truth(rng)
    model, x, priors = truth.model(), np.float32(truth.rows(rng, 64)[0]), np.float32([0.8, 0.1, 0.1])
    bj.posterior(model, x)
    changed = dataclasses.replace(model, prior_roots=jax.numpy.sqrt(priors))
    assert_allclose(bj.posterior(changed, x), truth.posterior(x, priors), atol=1e-5)


def test_numpy_leaves_are_read_on_every_call(rng):
    truth = random_truth(rng)
    model, x = jax.tree.map(np.array, truth.model()), np.float32(truth.rows(rng, 64)[0])
    bj.posterior(model, x)
    model.prior_roots[:] = np.sqrt([0.8, 0.1, 0.1])
    assert_allclose(bj.posterior(model, x), truth.posterior(x, np.array([0.8, 0.1, 0.1])), atol=1e-5)


def test_nothing_traced_is_kept(rng):
    truth = random_truth(rng)
    model, x = truth.model(), np.float32(truth.rows(rng, 64)[0])
    with jax.checking_leaks():
        inside = jax.jit(lambda: bj.posterior(model, x))()
    assert_allclose([inside, bj.posterior(model, x)], [truth.posterior(x)] * 2, atol=1e-5)


def test_a_model_and_what_was_kept_of_it_are_freed_together(rng):
    model, x = random_truth(rng).model(), np.zeros((64, 4), np.float32)
    bj.posterior(model, x)
    references = weakref.ref(model), weakref.ref(prepared.prepared(model, x, whole=True))
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_large_model_is_not_held_twice(preparations, monkeypatch, rng):
    monkeypatch.setattr(prepared, "MAX_KEPT_BYTES", 10)
    truth = random_truth(rng)
    x = np.float32(truth.rows(rng, 64)[0])
    assert_allclose(bj.posterior(truth.model(), x), truth.posterior(x), atol=1e-5)
    assert not preparations
