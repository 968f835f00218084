"""Runs the GPU kernels' own source on a CPU, through the real launcher and a stand-in for CUDA's driver."""

import ctypes
import dataclasses
import functools
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import jax

from bayes_jax._kernels.cuda import compiler
from bayes_jax._kernels.cuda.backend import NativeCuda
from bayes_jax._kernels.cuda.card import Card

HERE = Path(__file__).parent
BUILT = HERE.parent.parent / "build" / "emulator"
COMMAND = [
    *shlex.split(os.environ.get("CXX") or "c++"),
    *shlex.split(
        "-std=c++17 -O1 -shared -fPIC -fno-gnu-unique -fno-strict-aliasing -ffp-contract=off -Wall -Werror"
    ),
    # A card would fault at a misaligned load. Neither it nor a host notices an index past an array.
    "-fsanitize=alignment,bounds,signed-integer-overflow",
    "-fno-sanitize-recover=all",
    *shlex.split(os.environ.get("CXXFLAGS", "")),
    f"-I{HERE}",
    f"-I{compiler.SOURCES}",
]


def _built(source, *options):
    ours = compiler.SOURCES.glob("*.h" if "driver.cc" in source else "*.cuh")
    files = sorted([*HERE.glob("*.h"), *HERE.glob("*.cc"), *ours])
    key = repr((source, COMMAND, options)).encode() + b"".join(file.read_bytes() for file in files)
    library = BUILT / f"{hashlib.sha256(key).hexdigest()[:32]}.so"
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        command = [*COMMAND, *options, f'-DDRIVER_PATH="{library}"', "-xc++", "-", "-o", draft]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        assert result.returncode == 0, result.stderr
        draft.replace(library)
    return library


@functools.cache
def driver():
    library = ctypes.CDLL(str(_built('#include "driver.cc"\n', "-O0", "-isystem", jax.ffi.include_dir())))
    jax.ffi.register_ffi_target("emulated_cuda", jax.ffi.pycapsule(library.handler), platform="cpu")
    return library


def launches():
    return ctypes.c_int.in_dll(driver(), "launches").value


@dataclasses.dataclass(frozen=True)
class EmulatedCard(Card):
    platform = "cpu"

    def problem(self):
        return None

    def has_tensor_cores(self):
        return self.architecture is None or super().has_tensor_cores()

    def is_present(self):
        return self.architecture is None

    def describe(self):
        return "emulated"

    def image(self, source):
        return _built(f'#include "device.h"\n{source}DEFINE_MACHINE\n').read_bytes()

    def target_name(self):
        driver()
        return "emulated_cuda"


UNCHECKED = NativeCuda(EmulatedCard("sm_90"))
"""It skips the check on first use, which would hide a wrong kernel behind the fallback."""
