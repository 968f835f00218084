"""Building and finding the native kernels, and what stands in for them."""

import json
import platform
import re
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
    assert re.search("have not been built.*uv cache clean bayes-jax", library.inspect(tmp_path).problem)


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


@pytest.mark.parametrize(
    ("target", "machine", "tag"),
    [
        ("10.15", "arm64", "macosx_11_0_arm64"),
        ("10.15", "x86_64", "macosx_10_15_x86_64"),
        ("14.2.1", "arm64", "macosx_14_0_arm64"),
        ("12", "x86_64", "macosx_12_0_x86_64"),
    ],
)
def test_a_wheel_for_macos_has_a_tag_that_installers_take(target, machine, tag, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", target)
    assert build.wheel_platform() == tag


def test_the_compiler_command_keeps_its_paths(tmp_path, monkeypatch):
    compiler = tmp_path / "my c++"
    compiler.touch(0o700)
    assert build.words(str(compiler)) == [str(compiler)]
    assert build.words(r"ccache my\ c++ -DA='#1 2'") == ["ccache", "my c++", "-DA=#1 2"]
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    assert build.words(r'"C:\My Tools\clang++.exe" -IC:\new') == [r"C:\My Tools\clang++.exe", r"-IC:\new"]


def test_an_export_gets_portable_code_even_when_native_is_chosen(rng):
    truth = random_truth(rng)
    x = np.float32(truth.rows(rng, 64)[0])
    with bj.kernels("native"):
        exported = jax.export.export(jax.jit(lambda x: bj.posterior(truth.model(), x)))(x)
    assert "bayes_jax_cpu" not in exported.mlir_module()
    assert_allclose(exported.call(x), truth.posterior(x), atol=1e-5)
