"""Compiles a kernel for a card, with NVRTC or else with `nvcc`, and keeps the result on disk."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).with_name("src")
OPTIONS = ("-std=c++17", "--fmad=false", "--disable-warnings", "--ptxas-options=-v", f"-I{SOURCES}")
KERNEL_NAME = b"bayes_jax_kernel"


class Compiled(NamedTuple):
    image: bytes
    """Machine code. A driver that is older than the compiler can load this, and could not load its PTX."""
    log: str
    """The compiler's report of the registers, the shared memory and any spills."""


class Nvrtc:
    def __init__(self, path: Path) -> None:
        # NVRTC opens this library by its name alone, which finds it in a wheel only if it is loaded already.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        self.library = ctypes.CDLL(str(path))
        major, minor = ctypes.c_int(), ctypes.c_int()
        self.library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.name = f"NVRTC {major.value}.{minor.value}"

    def compile(self, source: str, architecture: str) -> Compiled:
        # NVRTC would otherwise look for our headers in the working directory first.
        given = (*OPTIONS, "--no-source-include", f"--gpu-architecture={architecture}")
        options = [os.fsencode(option) for option in given]
        program = ctypes.c_void_p()
        if self.library.nvrtcCreateProgram(
            ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None
        ):
            raise MemoryError("NVRTC could not start.")
        try:
            failed = self.library.nvrtcCompileProgram(
                program, len(options), (ctypes.c_char_p * len(options))(*options)
            )
            log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                raise RuntimeError(f"{self.name} failed: {log}")
            return Compiled(self._read(program, "CUBIN"), log)
        finally:
            self.library.nvrtcDestroyProgram(ctypes.byref(program))

    def _read(self, program: ctypes.c_void_p, part: str) -> bytes:
        size = ctypes.c_size_t()
        self.library[f"nvrtcGet{part}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self.library[f"nvrtcGet{part}"](program, buffer)
        return buffer.raw


class Nvcc:
    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "nvcc " + self._run("--version").stdout.split()[-1]

    def compile(self, source: str, architecture: str) -> Compiled:
        with tempfile.TemporaryDirectory() as folder:
            given, made = Path(folder, "kernel.cu"), Path(folder, "kernel.cubin")
            given.write_text(source, "utf-8")
            log = self._run(
                *OPTIONS, f"--gpu-architecture={architecture}", "--cubin", given, "-o", made
            ).stderr
            return Compiled(made.read_bytes(), log)

    def _run(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        result = subprocess.run([self.path, *arguments], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"nvcc failed: {result.stderr}")
        return result


@functools.cache
def find_compiler() -> Nvrtc | Nvcc | None:
    for path in _nvrtc_paths():
        with contextlib.suppress(OSError):
            return Nvrtc(path)
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=_toolkit() / "bin")
    with contextlib.suppress(OSError, RuntimeError):
        return Nvcc(str(nvcc)) if nvcc else None
    return None


def _toolkit() -> Path:
    return Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")


def _nvrtc_paths() -> Iterator[Path]:
    """JAX's own wheel comes first. Its major version of CUDA is the one that the driver is known to run."""
    major = 12 if importlib.util.find_spec("jax_cuda12_plugin") else 13
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        yield from Path(folder).glob(f"*/lib/libnvrtc.so.{major}")
    yield _toolkit() / f"lib64/libnvrtc.so.{major}"


@functools.cache
def sources_digest() -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(SOURCES.glob("*.cuh")))).hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bayes_jax", "cuda")


@functools.lru_cache(maxsize=256)
def machine_code(source: str, architecture: str) -> bytes:
    compiler = find_compiler()
    assert compiler is not None
    settings = repr((source, sources_digest(), architecture, compiler.name, OPTIONS[:-1]))
    file = cache_folder() / f"{hashlib.sha256(settings.encode()).hexdigest()}.cubin"
    # The driver is not told an image's size, so it would read past the end of a damaged one.
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest() and KERNEL_NAME in stored:
            return stored[32:]
    image = compiler.compile(source, architecture).image
    if KERNEL_NAME not in image:
        raise RuntimeError(f"{compiler.name} made an image for {architecture} that holds no kernel.")
    with contextlib.suppress(OSError):  # Without the cache, the next process compiles again.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(hashlib.sha256(image).digest() + image)
    return image
