"""The GPU kernels as NVRTC compiles them, and the programs that call them."""

import itertools
import math
import re
import shutil
import sysconfig
from pathlib import Path

import jax
import numpy as np
import pytest

import bayes_jax as bj
from bayes_jax._kernels.cuda import card, compiler
from bayes_jax._kernels.cuda.backend import NativeCuda
from bayes_jax._kernels.dispatch import choice
from benchmarks import gpu_kernels
from tests.oracles import random_truth, stack

pytestmark = pytest.mark.cuda


# Each kernel is compiled for an H100, and for one of the other kinds of card in turn.
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        (name, architecture)
        for name, other in zip(gpu_kernels.CASES, itertools.cycle(["sm_75", "sm_80", "sm_100"]))
        for architecture in ("sm_90", other)
    ],
)
def test_no_register_spills(name, architecture):
    image, log = compiler.find_compiler().compile(gpu_kernels.lowered(name).program.source(), architecture)
    assert image.startswith(b"\x7fELF")
    assert gpu_kernels.resources(log).spilled_bytes == 0


def test_nvcc_serves_where_there_is_no_nvrtc(monkeypatch):
    (nvcc,) = Path(sysconfig.get_path("purelib"), "nvidia").glob("*/bin/nvcc")
    monkeypatch.setattr(compiler, "_nvrtc_paths", tuple)
    monkeypatch.setenv("PATH", str(nvcc.parent), prepend=":")
    image, log = compiler.find_compiler.__wrapped__().compile(
        gpu_kernels.lowered("tied, 16 × 10").program.source(), "sm_90"
    )
    assert image.startswith(b"\x7fELF")
    assert gpu_kernels.resources(log).spilled_bytes == 0
    monkeypatch.setattr(shutil, "which", lambda name: "false")
    assert compiler.find_compiler.__wrapped__() is None


def large_buffers(text):
    """The bytes of each value that an operation makes, if it has a million entries or more."""
    made = [
        line.rpartition("->")[2].rpartition(" : ")[2] for line in text.splitlines() if "= stablehlo." in line
    ]
    tensors = re.findall(r"tensor<([\dx]+)x[a-z]+(\d+)>", " ".join(made))
    sizes = [(math.prod(map(int, shape.split("x"))), int(bits)) for shape, bits in tensors]
    return [count * -(-bits // 8) for count, bits in sizes if count >= 10**6]


@pytest.mark.parametrize(
    "name",
    [name for name in gpu_kernels.CASES if not name.startswith(("Monte", "`mom", "pairs", "gradient", "EM"))],
)
def test_the_lowered_program_is_one_kernel_and_holds_little_else(name):
    program, text, least = gpu_kernels.lowered(name)
    assert text.count("custom_call @bayes_jax_cuda") == 1
    assert program.rows == gpu_kernels.ROWS
    results = sum(math.prod(own.shape) * own.dtype.itemsize for own in program.outputs.values() if own)
    assert results <= sum(large_buffers(text)) <= results + least / 4


@pytest.mark.parametrize("name", [name for name in gpu_kernels.CASES if name.startswith("gradient")])
def test_a_gradient_is_fused_and_holds_nothing_larger_than_the_scores(name):
    program, text, _ = gpu_kernels.lowered(name)
    assert program.file.endswith("sums.cuh")
    assert program.rows == gpu_kernels.ROWS
    assert max(large_buffers(text)) <= 4 * gpu_kernels.ROWS * program.constants["kClasses"]


def test_a_step_of_em_is_fused():
    assert gpu_kernels.lowered("EM step, gaps, 16 × 10").program.file == "observed_sums.cuh"


def test_the_lowered_programs_hold_no_draws_and_no_outer_products():
    _, text, least = gpu_kernels.lowered("`moments`, 16 × 10")
    assert max(large_buffers(text)) <= least / 8
    _, text, least = gpu_kernels.lowered("Monte Carlo, 16 × 10")
    assert "custom_call @bayes_jax_cuda" in text
    assert max(large_buffers(text)) <= least


@pytest.fixture
def h100(auto, monkeypatch, tmp_path):
    """Has "auto" see an H100, for lowering alone."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(choice, "BACKENDS", (NativeCuda(card.Card("sm_90")), *choice.BACKENDS[2:]))
    compiler.machine_code.cache_clear()
    jax.clear_caches()
    yield
    jax.clear_caches()


def is_fused(function, *arguments):
    return (
        "bayes_jax_cuda" in jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    )


def test_auto_leaves_small_calls_and_exports_to_xla(h100, rng):
    model, x = random_truth(rng).model(), np.zeros((1024, 4), np.float32)
    assert is_fused(bj.decide, model, x)
    assert not is_fused(bj.decide, model, x[1:])
    assert is_fused(jax.vmap(bj.decide, (None, 0)), model, x)
    over_models, many = jax.vmap(bj.decide, (0, None)), jax.ShapeDtypeStruct((2**17, 4), np.float32)
    assert not is_fused(over_models, stack([model] * 2), x)
    assert is_fused(over_models, stack([model] * 2), many)
    exported = jax.export.export(jax.jit(lambda x: bj.decide(model, x)), platforms=["cuda"])(x)
    assert "bayes_jax_cuda" not in exported.mlir_module()


def test_machine_code_is_kept_on_disk_unless_it_is_damaged(h100, monkeypatch):
    source, compilations = gpu_kernels.lowered("full, 4 × 3").program.source(), []
    original = compiler.Nvrtc.compile
    monkeypatch.setattr(compiler.Nvrtc, "compile", lambda *given: compilations.append(0) or original(*given))
    from_disk = compiler.machine_code.__wrapped__
    image = from_disk(source, "sm_90")
    assert (from_disk(source, "sm_90"), len(compilations)) == (image, 1)
    (file,) = compiler.cache_folder().iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert (from_disk(source, "sm_90"), len(compilations)) == (image, 2)
    assert from_disk(source, "sm_80") != image


def test_a_header_in_the_working_directory_is_not_taken_for_ours(tmp_path, monkeypatch):
    source = gpu_kernels.lowered("full, 4 × 3").program.source()
    (tmp_path / "quadratic.cuh").write_text("#error A user's file was compiled.")
    monkeypatch.chdir(tmp_path)
    assert b"bayes_jax_kernel" in compiler.find_compiler().compile(source, "sm_90").image


def test_an_image_with_no_kernel_is_refused_and_not_kept(h100):
    with pytest.raises(RuntimeError, match="holds no kernel"):
        compiler.machine_code("", "sm_90")
    assert not compiler.cache_folder().exists()


def test_a_folder_that_cannot_be_written_costs_only_the_cache(h100, tmp_path):
    (tmp_path / "bayes_jax").touch()
    assert compiler.machine_code(gpu_kernels.lowered("full, 4 × 3").program.source(), "sm_90")


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.setattr(card, "_local_architectures", lambda: ["sm_80", "sm_90"])
    assert "cards of one kind" in card.Card().problem()
    monkeypatch.setattr(compiler, "find_compiler", lambda: None)
    assert "need NVRTC or nvcc" in card.Card("sm_90").problem()
