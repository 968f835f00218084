"""Another revision of the package as a contender, and the table that compares the two."""

import contextlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

NAME = "bayes_jax_baseline"
ALLOWED_RATIO = 1.1
ROOT = Path(__file__).parent.parent


def _git(*arguments):
    result = subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE)
    if result.returncode:
        raise SystemExit(f"git {' '.join(arguments)} failed.")
    return result.stdout


def _unpack(revision, package):
    """The copy gets another name for itself and for its handlers, and native kernels of its own."""
    for name in _git("ls-tree", "-r", "--name-only", f"{revision}:bayes_jax").decode().splitlines():
        content = _git("show", f"{revision}:bayes_jax/{name}")
        if name.endswith(".py"):
            content = re.sub(rb"\bbayes_jax(?=\.| import|_{)|(?<=import )bayes_jax\b", NAME.encode(), content)
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_bytes(content)
    build = package / "_kernels" / "native" / "build.py"
    if build.exists() and not build.with_name("lib").joinpath("manifest.json").exists():
        print(f"Building the native kernels of {revision}.", flush=True)
        subprocess.run([sys.executable, build], check=True)


@contextlib.contextmanager
def imported(revision):
    """Imports the revision's package under another name, so that both share one process and its threads."""
    folder = ROOT / "build" / "baselines" / _git("rev-parse", f"{revision}^{{commit}}").decode().strip()
    _unpack(revision, folder / NAME)
    sys.path.append(str(folder))
    try:
        yield importlib.import_module(NAME)
    finally:
        sys.path.remove(str(folder))


def comparison(entries):
    """A Markdown table of our time and temporary memory over the baseline's."""
    baselines = {(entry.race, entry.name): entry for entry in entries if entry.role == "baseline"}
    lines = ["| benchmark | new, ms | old, ms | time, new/old | memory, new/old | |", "|---" * 6 + "|"]
    marked = 0
    for new in (entry for entry in entries if entry.role == "ours"):
        old = baselines[new.race, new.name]
        time = new.seconds / old.seconds
        marks = ["SLOWER"] * (time > ALLOWED_RATIO)
        memory = ""
        if new.temporary_bytes is not None and old.temporary_bytes is not None:
            ratio = max(new.temporary_bytes, 1) / max(old.temporary_bytes, 1)
            memory = f"{ratio:.2f} ({new.temporary_bytes / 2**20:,.1f} MiB)"
            marks += ["LARGER"] * (ratio > ALLOWED_RATIO)
        marked += bool(marks)
        lines.append(
            f"| {new.race}: {new.name} | {new.seconds * 1e3:.3f} | {old.seconds * 1e3:.3f} | {time:.2f} "
            f"| {memory} | {', '.join(marks)} |"
        )
    return "\n".join([*lines, "", f"{marked} of {len(baselines)} are over {ALLOWED_RATIO - 1:.0%} worse."])
