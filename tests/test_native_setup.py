"""Building and finding the native kernels, and what stands in for them."""

import json
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayes_jax as bj
from bayes_jax._kernels.native import build, library
from tests.oracles import random_truth


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-c++", "no C.. compiler"), ("false", "compiler failed")]
)
def test_without_a_compiler_the_xla_code_serves_and_the_report_says_why(
    compiler, reason, tmp_path, monkeypatch, auto, rng
):
    monkeypatch.setenv("CXX", compiler)
    build.build(tmp_path)
    monkeypatch.setattr(library, "installation", lambda: library.inspect(tmp_path))
    info = bj.kernel_info()
    assert info.available == ("xla", "reference")
    assert f"native is not available: {info.unavailable['native']}" in str(info)
    truth, x = random_truth(rng), np.float32(rng.normal(size=(3, 3, 3, 3, 4)))
    assert_allclose(bj.posterior(truth.model(), x), truth.posterior(x), atol=1e-5)
    with pytest.raises(ValueError, match=reason), bj.kernels("native"):
        bj.decide(random_truth(rng).model(), np.zeros((3, 3, 3, 3, 4), np.float32))


def test_kernels_that_were_never_built(tmp_path):
    assert "have not been built" in library.inspect(tmp_path).problem


def test_kernels_from_other_sources_are_not_used(tmp_path):
    folder = shutil.copytree(library.installation().folder, tmp_path / "lib")
    assert library.inspect(folder).problem is None
    manifest = json.loads((folder / build.MANIFEST).read_text())
    (folder / build.MANIFEST).write_text(json.dumps(manifest | {"sources": "0"}))
    assert "other sources" in library.inspect(folder).problem


@pytest.mark.parametrize("version", [(0, 0), (99, 99), None])
def test_kernels_for_another_version_of_the_interface_are_not_registered(version, monkeypatch):
    monkeypatch.setattr(library, "ffi_version", lambda: version)
    found = library.inspect(library.installation().folder)
    assert found.instruction_sets == ()
    assert "version" in found.problem


def test_an_export_gets_portable_code_even_when_native_is_chosen(rng):
    truth = random_truth(rng)
    x = np.float32(truth.rows(rng, 64)[0])
    with bj.kernels("native"):
        exported = jax.export.export(jax.jit(lambda x: bj.posterior(truth.model(), x)))(x)
    assert "bayes_jax_cpu" not in exported.mlir_module()
    assert_allclose(exported.call(x), truth.posterior(x), atol=1e-5)
