"""Saving and loading, and files that must be refused."""

import datetime
import json
import os
import zipfile
from pathlib import Path

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from tests.oracles import TYPES, random_truth

pytestmark = pytest.mark.usefixtures("auto")

RELEASED = Path(__file__).with_name("model_files")
COINS = bj.bernoulli([[0.2], [0.7]])


def assert_identical(loaded, saved):
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    chex.assert_trees_all_equal(loaded, saved, strict=True)


@pytest.mark.quick
def test_every_model_and_rule_comes_back_bit_for_bit(dtype, tmp_path, rng):
    frame = pd.DataFrame(
        {
            "größe": rng.normal(size=9),
            7: rng.normal(size=9),
            "skin": list("abcabcaab"),
            "ripe": np.arange(9) > 3,
        }
    )
    y = list("xxxxyyyyy")
    labels = [(1, "a"), float("inf"), datetime.date(2020, 2, 29)], [b"\xff", None, np.datetime64("2020-02")]
    models = [random_truth(rng, kind).model(labels=labels[index % 2]) for index, kind in enumerate(TYPES)]
    models += [bj.fit_independent(frame, y), bj.fit_predictive(frame.iloc[:, :2], y)]
    models += [bj.fit_categorical(frame[["skin"]], y), bj.fit_bernoulli(frame[["ripe"]], y)]
    for model in models:
        bj.save(tmp_path / "model", model)
        assert_identical(bj.load(tmp_path / "model"), model)
    assert bj.load_rule(tmp_path / "model") is None
    costs = bj.min_risk(
        [[0, 3], [1, 0]], reject_cost=np.inf, min_margin=0.1, outlier_level=0.01, action_labels=["go", "stop"]
    )
    for rule in (costs, bj.min_risk(), bj.neyman_pearson(COINS, 0.1).rule):
        bj.save(tmp_path / "model", COINS, rule=rule)
        assert_identical(bj.load_rule(tmp_path / "model"), rule)
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("family", ["gaussian", "bernoulli", "categorical", "student_t", "independent"])
def test_version_1_files_still_open(family):
    """Never write these files again. Their answers were computed with SciPy."""
    expected = json.loads((RELEASED / "version_1.json").read_text())[family]
    path = RELEASED / f"{family}_1.npz"
    model, rule = bj.load(path), bj.load_rule(path)
    assert model.labels == ("low", "high")
    assert_allclose(bj.posterior(model, expected["rows"])[:, 1], expected["posterior"], atol=1e-6)
    assert_array_equal(bj.decide(model, expected["rows"], rule, key=jax.random.key(0)), expected["actions"])


def rewritten(path, change):
    with np.load(path) as file:
        arrays = dict(file)
    header = json.loads(arrays.pop("header").tobytes())
    change(header, arrays)
    np.savez_compressed(path, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(version=4), "version 4.*Upgrade"),
        (lambda header, _: header.update(format="other"), "not a bayes_jax model file"),
        (lambda header, _: header["model"]["blocks"][0].update(family="weibull"), "weibull"),
        (lambda header, _: header["model"].update(labels=[0, 1]), "prior_roots"),
        (lambda _, arrays: arrays.pop("block0.means"), "lacks 'block0.means'"),
        (lambda _, arrays: arrays["block0.means"].fill(np.nan), "invalid"),
        (lambda _, arrays: arrays["block0.inverse_factors"].fill(0), "invalid"),
        (lambda _, arrays: arrays["prior_roots"].fill(0), "invalid"),
        (lambda _, arrays: arrays.update(prior_roots=np.array([print], object)), "array of numbers"),
        (lambda _, arrays: arrays.update(prior_roots=np.ones(3)), "float64.*x64"),
        (lambda _, arrays: arrays.update(filler=np.zeros(10**6, np.uint8)), "unpacks to 1,00.*max_bytes"),
    ],
)
def test_bad_files_are_refused(change, message, tmp_path, rng):
    bj.save(tmp_path / "model.npz", random_truth(rng).model())
    rewritten(tmp_path / "model.npz", change)
    with pytest.raises(ValueError, match=message):
        bj.load(tmp_path / "model.npz", max_bytes=10**6)


def test_damage_never_gives_another_model(tmp_path, rng):
    path = tmp_path / "model.npz"
    bj.save(path, COINS)
    whole, refused = path.read_bytes(), 0
    for place in range(0, len(whole), 7):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            try:
                loaded = bj.load(path)
            except ValueError:
                refused += 1
            else:
                assert_identical(loaded, COINS)
    assert refused > len(whole) // 7
    np.savez(path, x=np.ones(3))
    with pytest.raises(ValueError, match="not a bayes_jax model file: it has no header"):
        bj.load(path)


def test_an_array_cannot_claim_more_than_it_holds(tmp_path):
    bj.save(tmp_path / "model.npz", COINS)
    with zipfile.ZipFile(tmp_path / "model.npz", "a") as archive, archive.open("huge.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**50,)}
        )
    with pytest.raises(ValueError, match="not a whole array"):
        bj.load(tmp_path / "model.npz")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    bj.save(path, COINS)

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        bj.save(path, bj.with_priors(COINS, [1, 0]))
    with pytest.raises(ValueError, match="holds code"):
        bj.save(path, bj.custom(lambda _, row: row.sum(), np.ones(2), num_features=1))
    with pytest.raises(ValueError, match="invalid"):
        bj.save(path, jax.jit(bj.bernoulli)(np.array([[2.0]])))
    assert_identical(bj.load(path), COINS)
    assert os.listdir(tmp_path) == ["model.npz"]


def test_a_flipped_bit_in_the_header_of_a_large_array(tmp_path, rng):
    """The array is longer than one read of the archive, so its checksum comes after its header is parsed."""
    path = tmp_path / ("m" * 246 + ".npz")
    bj.save(path, bj.bernoulli(rng.uniform(size=(3, 1000))))
    whole = path.read_bytes()
    start = whole.index(b"\x93NUMPY", whole.index(b"block0.roots"))
    for place in range(start, start + 80):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            bj.load(path)


def test_costs_that_need_more_than_float32_are_saved_whole(tmp_path):
    model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical", labels=["n", "p"])
    rule = bj.min_risk(1e8 + 1 - np.eye(2), reject_cost={"p": 1e8 + 0.5, "n": 1e8 + 0.1})
    bj.save(tmp_path / "model.npz", model, rule=rule)
    loaded = bj.load_rule(tmp_path / "model.npz")
    # Rejecting is best where the second class's posterior is between 1/6 and 9/14.
    assert bj.decide(model, [[0.1], [0.3], [1.2], [1.4]], loaded).tolist() == [0, bj.REJECT, bj.REJECT, 1]
