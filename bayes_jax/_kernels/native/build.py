"""Compiles the CPU kernels for each instruction set, and the launcher of the GPU kernels.

The package's build runs this file. It imports nothing but the standard library, so that it also runs by
itself: `python build.py [folder]`. `CXX` and `CXXFLAGS` are respected. If there is no compiler, or it fails,
the folder gets the reason instead.
"""

import concurrent.futures
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).parent.with_name("cpu") / "src"
LAUNCHER = Path(__file__).parent.with_name("cuda") / "src"
LIBRARIES = Path(__file__).with_name("lib")
MANIFEST = "manifest.json"

FLAGS = (
    "-std=c++17 -O2 -ftree-vectorize -fPIC -fvisibility=hidden -fno-math-errno -fno-strict-aliasing -DNDEBUG "
    # The kernels fuse products by hand, so that a row's result cannot depend on how a loop was unrolled.
    "-ffp-contract=off"
)
X86 = {
    "avx512": "-mavx2 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl",
    "avx2": "-mavx2 -mfma",
    "plain": "",
}
INSTRUCTION_SETS = {"x86_64": X86, "amd64": X86, "aarch64": {"neon": ""}, "arm64": {"neon": ""}}
"""Each machine's instruction sets, fastest first. The last of each runs on every such machine."""


def source_digest() -> str:
    files = sorted(file for file in [*SOURCES.iterdir(), *LAUNCHER.iterdir()] if file.suffix in (".cc", ".h"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def words(command: str) -> list[str]:
    """Splits a command as a shell would. On Windows a backslash belongs to a path, and escapes nothing."""
    if shutil.which(command):  # The path of a program may hold spaces.
        return [command]
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = "" if platform.system() == "Windows" else "\\"
    return list(lexer)


def wheel_platform() -> str:
    """The platform's part of a wheel's tag."""
    if platform.system() != "Darwin":
        return re.sub("[-.]", "_", sysconfig.get_platform())
    # A universal Python for macOS names two machines, and the kernels are built for one.
    oldest = os.environ.get("MACOSX_DEPLOYMENT_TARGET") or platform.mac_ver()[0]
    major, minor, *_ = map(int, f"{oldest}.0".split("."))
    # Apple's own processors start at macOS 11, and so do the tags that leave the minor version out.
    if major > 10 or platform.machine() == "arm64":
        major = max(major, 11)
        minor = 0
    return f"macosx_{major}_{minor}_{platform.machine()}"


def build(folder: Path = LIBRARIES) -> dict[str, Any]:
    """Writes the libraries and their manifest, unless they are up to date, and returns that."""
    jaxlib: Any = importlib.util.find_spec("jaxlib")
    headers = Path(jaxlib.origin).with_name("include")
    command = [*words(os.environ.get("CXX") or "c++"), *FLAGS.split(), *words(os.environ.get("CXXFLAGS", ""))]
    targets = INSTRUCTION_SETS.get(platform.machine().lower(), {"plain": ""})
    settings = repr((command, targets, platform.platform(), importlib.metadata.version("jaxlib")))
    manifest: dict[str, Any] = {
        "sources": source_digest(),
        "settings": hashlib.sha256(settings.encode()).hexdigest(),
        "libraries": list(targets),
        "problem": None,
    }
    if (folder / MANIFEST).exists() and json.loads((folder / MANIFEST).read_text("utf-8")) == manifest:
        return manifest
    folder.mkdir(parents=True, exist_ok=True)
    for stale in [*folder.glob("*.so"), *folder.glob(MANIFEST)]:
        stale.unlink()
    try:
        _compile(command, headers, targets, folder)
    except OSError as error:
        manifest["problem"] = f"there was no C++ compiler ({error.filename}: {error.strerror})"
    except subprocess.CalledProcessError as error:
        print(error.stderr, file=sys.stderr)
        lines = [line for line in error.stderr.splitlines() if "error" in line] or [
            f"exit {error.returncode}"
        ]
        manifest["problem"] = f"the C++ compiler failed ({lines[0].rpartition(os.sep)[2]})"
    (folder / MANIFEST).write_text(json.dumps(manifest), "utf-8")
    return manifest


def _compile(command: list[str], headers: Path, targets: dict[str, str], folder: Path) -> None:
    def run(arguments: list[Any]) -> None:
        subprocess.run([*command, *arguments], check=True, capture_output=True, text=True)

    with (
        tempfile.TemporaryDirectory() as scratch,
        concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        handler = Path(scratch, "ffi.o")
        kernels = sorted(set(SOURCES.glob("*.cc")) - {SOURCES / "ffi.cc"})
        objects = {name: [Path(scratch, f"{name}_{file.stem}.o") for file in kernels] for name in targets}
        steps = [
            [*shlex.split(flags), "-c", source, "-o", output]
            for name, flags in targets.items()
            for source, output in zip(kernels, objects[name], strict=True)
        ]
        steps.append(["-isystem", headers, "-c", SOURCES / "ffi.cc", "-o", handler])
        if sys.platform == "linux":  # The CPU kernels serve even if this fails.
            pool.submit(
                run, ["-isystem", headers, "-shared", LAUNCHER / "ffi.cc", "-ldl", "-o", folder / "cuda.so"]
            )
        list(pool.map(run, steps))
        # Each set is a library of its own, so the linker cannot mix code that a processor lacks into another.
        links = [["-shared", handler, *objects[name], "-o", folder / f"{name}.so"] for name in targets]
        list(pool.map(run, links))


if __name__ == "__main__":
    sys.exit(build(*map(Path, sys.argv[1:]))["problem"])
