"""Refuses work that cannot fit in memory, before any of it is allocated."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import jax

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUPS = Path("/proc/self/cgroup")
ALWAYS_FITS = 2**26
"""Up to this many bytes, nobody is asked."""


def require_memory(needed: float, subject: str, alternatives: str, *, on_host: bool = True) -> None:
    """Raises `ValueError` if the `needed` bytes are more than the machine, or the default device, has."""
    if needed <= ALWAYS_FITS:
        return
    of_device = None if on_host else device_bytes()
    owner, limit = ("this machine", host_bytes()) if of_device is None else ("the device", of_device)
    if needed > limit:
        raise ValueError(
            f"{subject} needs about {in_words(needed)} of memory, and {owner} has {in_words(limit)}. "
            f"{alternatives}"
        )


@functools.cache
def host_bytes() -> float:
    """The physical memory, or a container's limit if that is less. It is infinite where neither is known."""
    limits = [math.inf, *_cgroup_limits()]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return float(min(limit for limit in limits if limit > 0))


def device_bytes() -> int | None:
    """What JAX may allocate on an accelerator. A CPU device has no memory of its own."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def in_words(size: float) -> str:
    unit, name = (1e12, "TB") if size >= 1e12 else (1e9, "GB") if size >= 1e9 else (1e6, "MB")
    return f"{size / unit:,.1f} {name}"


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's control group and of all those above it, in either version of Linux's."""
    try:
        entries = [line.split(":", 2) for line in PROCESS_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in entries:
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group_path = Path(group.lstrip("/"))
        for folder in (group_path, *group_path.parents):
            # A group with no limit lacks the file, or has "max" in it.
            with contextlib.suppress(OSError, ValueError):
                yield int((CGROUP_ROOT / controllers / folder / name).read_text())
