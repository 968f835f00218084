"""The GPU kernels as NVRTC compiles them, and the programs that call them."""

import itertools
import math
import os
import re
import shutil
import subprocess
import sys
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

BATCHED = ("`mixing`", "`impute`")
NEED_TENSOR_CORES = [name for name in gpu_kernels.CASES if re.search(r"(full|reject), (128|256) ×", name)]


# Each kernel is compiled for an H100, and for one of the other kinds of card in turn.
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        (name, architecture)
        for name, other in zip(gpu_kernels.CASES, itertools.cycle(["sm_75", "sm_80", "sm_100"]))
        for architecture in ("sm_90", "sm_80" if other == "sm_75" and name in NEED_TENSOR_CORES else other)
    ],
)
def test_no_register_spills(name, architecture):
    program = gpu_kernels.lowered(name, architecture if architecture == "sm_75" else "sm_90").program
    image, log = compiler.find_compiler().compile(program.source(), architecture)
    assert image.startswith(b"\x7fELF")
    assert gpu_kernels.resources(log).spilled_bytes == 0


@pytest.mark.parametrize("name", ["`posterior` with gaps, 31 × 20", "`posterior` of a table, 14 × 70"])
def test_the_most_shared_memory_fits_on_the_oldest_card(name):
    program = gpu_kernels.lowered(name, "sm_75").program
    log = compiler.find_compiler().compile(program.source(), "sm_75").log
    assert 60 * 1024 < gpu_kernels.resources(log).shared_bytes + program.block.shared_bytes <= 64 * 1024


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
    [
        name
        for name in gpu_kernels.CASES
        if not name.startswith(("Monte", "`mom", "pairs", "gradient", "EM", *BATCHED))
    ],
)
def test_the_lowered_program_is_one_kernel_and_holds_little_else(name):
    program, text, least = gpu_kernels.lowered(name)
    assert text.count("custom_call @bayes_jax_cuda") == 1
    assert program.rows == gpu_kernels.ROWS
    results = sum(
        math.prod(output.shape) * output.dtype.itemsize for output in program.outputs.values() if output
    )
    assert results <= sum(large_buffers(text)) <= results + least / 4


@pytest.mark.parametrize("name", [name for name in gpu_kernels.CASES if name.startswith(BATCHED)])
def test_a_call_that_xla_prepares_in_batches_has_one_kernel(name):
    text = gpu_kernels.lowered(name).text
    assert text.count("custom_call @bayes_jax_cuda") == 1
    assert max(large_buffers(text)) <= gpu_kernels.lowered(name).least_bytes / 2


@pytest.mark.parametrize(
    ("covariance_type", "features", "classes"),
    [("tied", 768, 1000), ("low_rank", 768, 100), ("full", 300, 4)],
)
def test_wide_rows_meet_float16_products_in_tiles(covariance_type, features, classes, h100):
    means, rows = (
        np.zeros((classes, features), np.float32),
        jax.ShapeDtypeStruct((2**22, features), "bfloat16"),
    )
    if covariance_type == "low_rank":
        model = bj.low_rank_gaussian(means, np.ones((classes, features, 2)), np.ones(means.shape))
    else:
        matrices = np.eye(features) + np.zeros((classes, 1, 1) if covariance_type == "full" else ())
        model = bj.gaussian(means, matrices, covariance_type=covariance_type)
    best = jax.jit(lambda model, x: bj.top_classes(model, x, 3).indices)
    text = best.trace(model, rows).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"dot_general.*HIGHEST.*xf16>, .*xf16>\) -> .*xf32>", text)
    assert not re.search(rf"tensor<{rows.shape[0]}x({features}|{classes})xf32>", text)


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
    assert text.count("custom_call @bayes_jax_cuda") == 1
    assert max(large_buffers(text)) <= least / 8
    _, text, least = gpu_kernels.lowered("Monte Carlo, 16 × 10")
    assert "custom_call @bayes_jax_cuda" in text
    assert max(large_buffers(text)) <= least


@pytest.fixture
def h100(auto, monkeypatch, tmp_path):
    """Has "auto" see an H100, for lowering alone."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(card.VARIABLE, "sm_90")
    monkeypatch.setattr(choice, "BACKENDS", (NativeCuda(), *choice.BACKENDS[2:]))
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


def test_the_environment_names_a_card_that_is_not_there(tmp_path):
    program = """if True:
        import jax, numpy as np, bayes_jax as bj
        x = np.float32(np.c_[np.arange(2048), np.arange(2048) % 2])
        model = bj.fit_independent(x, np.arange(2048) // 1024, categorical=[1])
        text = jax.jit(bj.decide).trace(model, x).lower(lowering_platforms=("cuda",)).as_text()
        print(text.count("custom_call @bayes_jax_cuda"), bj.decide(model, x).sum())
    """
    given = {card.VARIABLE: "sm_90", "BAYES_JAX_KERNELS": "auto", "XDG_CACHE_HOME": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=os.environ | given).split() == [
        b"1",
        b"1024",
    ]
    assert len(list(tmp_path.rglob("*.cubin"))) == 1
    with pytest.raises(ValueError, match="BAYES_JAX_CUDA_ARCH must name an architecture"):
        card.Card("H100").problem()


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
