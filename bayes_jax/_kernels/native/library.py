"""Finds the compiled kernels, checks that they can run here, and registers them with XLA."""

import contextlib
import ctypes
import functools
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import jax

from bayes_jax._kernels.native.build import LIBRARIES, MANIFEST, source_digest

REINSTALL = (
    "Install bayes_jax again, with a C++17 compiler on the path. Installers reuse the wheel that they built, "
    "so first run `uv cache clean bayes-jax` or `pip cache remove bayes_jax`."
)
NEWEST_TRIED_FFI = (0, 6)
"""XLA takes our handlers up to this version, that of jaxlib 0.12.2. It may drop old ones after a year."""


class Installation(NamedTuple):
    folder: Path
    instruction_sets: tuple[str, ...]
    """Those that this processor can run, fastest first."""
    problem: str | None = None
    """Why there is none."""


@functools.cache
def installation() -> Installation:
    return inspect(Path(os.environ.get("BAYES_JAX_LIBRARIES") or LIBRARIES))


def inspect(folder: Path) -> Installation:
    def unusable(problem: str) -> Installation:
        return Installation(folder, (), problem)

    if not (folder / MANIFEST).exists():
        return unusable(f"The native kernels have not been built. {REINSTALL}")
    manifest = json.loads((folder / MANIFEST).read_text("utf-8"))
    if manifest["problem"]:
        return unusable(f"The native kernels were not built, because {manifest['problem']}. {REINSTALL}")
    if manifest["sources"] != source_digest():
        return unusable(f"The native kernels were built from other sources than these. {REINSTALL}")
    try:
        portable = ctypes.CDLL(str(folder / f"{manifest['libraries'][-1]}.so"))
    except OSError as error:
        return unusable(f"The native kernels cannot be loaded: {error}. {REINSTALL}")
    built = (portable.bayes_jax_ffi_major(), portable.bayes_jax_ffi_minor())
    running = ffi_version()
    # A handler from newer headers would register without an error, and then stop JAX's CPU backend.
    if running is None or built[0] != running[0] or built > running:
        return unusable(
            f"The native kernels need version {built} of XLA's FFI, and jaxlib has {running}. {REINSTALL}"
        )
    return Installation(
        folder, tuple(name for name in manifest["libraries"] if portable.bayes_jax_can_run(name.encode()))
    )


def ffi_version() -> tuple[int, ...] | None:
    """jaxlib states its version only in the headers that it ships."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text("utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text))) or None


def why_unusable(platform: str) -> str | None:
    """Registers the platform's handlers, and says why they cannot be called, if they cannot."""
    return installation().problem or _refusal(platform)


@functools.cache
def _refusal(platform: str) -> str | None:
    jax.devices()  # Until the backends start, JAX only queues a handler, and a refusal would then stop them.
    try:
        _register(platform)
    except jax.errors.JaxRuntimeError as error:
        return f"XLA refused the native kernels: {error} Upgrade bayes_jax, or install an older JAX."
    return None


def register_early() -> None:
    """Serves executables that are loaded and never lowered. It starts no backend, so XLA must not refuse."""
    if installation().problem is None and (ffi_version() or ()) <= NEWEST_TRIED_FFI:
        for platform in ("cpu", "CUDA"):
            _register(platform)


@functools.cache
def _register(platform: str) -> None:
    for library in installation().instruction_sets if platform == "cpu" else ["cuda"]:
        with contextlib.suppress(OSError):  # The launcher of the GPU kernels is built only on Linux.
            handler = ctypes.CDLL(str(path_of(library))).bayes_jax_handler
            jax.ffi.register_ffi_target(target_name(library, platform), jax.ffi.pycapsule(handler), platform)


def target_name(library: str, platform: str) -> str:
    """The name that calls one library's handler."""
    return f"bayes_jax_{platform.lower()}_{library}"


def path_of(library: str) -> Path:
    return installation().folder / f"{library}.so"
