"""Fair timing: contenders take turns, results are waited for, and first calls are reported apart."""

import dataclasses
import functools
import os
import platform
import time
from collections.abc import Callable, Collection
from types import ModuleType

import jax
import numpy as np

import bayes_jax

SETTLE_SECONDS = 0.15
"""Thread pools spin for a while after their work, which would slow another library's turn."""
SHORTEST_TURN_SECONDS = 0.25
SMALL_ROWS = 512


@dataclasses.dataclass
class Entry:
    """One contender's result in one race."""

    race: str
    name: str
    role: str
    """One of "ours", "baseline" and "peer"."""
    seconds: float | None = None
    first_seconds: float | None = None
    temporary_bytes: int | None = None
    note: str = ""


@dataclasses.dataclass
class Settings:
    rounds: int = 7
    small: bool = False
    """Shrinks every problem, to show that the suites run. The times then mean nothing."""
    peers: Collection[str] | None = None
    """The peers that take part. None means all."""
    baseline: ModuleType | None = None
    """Another revision of the package, which then runs everything that ours does."""
    record: Callable[[Entry], None] = lambda entry: None
    scale: int = 1
    """Multiplies the rows, since an accelerator finishes the usual ones within the overhead of a call."""


settings = Settings()
DISAGREES = "disagrees with bayes_jax"


class Compiled:
    """A function compiled for its arguments, so that `race` can report its temporary memory."""

    def __init__(self, function, *arguments):
        self.function = jax.jit(function)
        self.arguments = jax.device_put(arguments)

    def __call__(self):
        return self.function(*self.arguments)

    def temporary_bytes(self):
        analysis = self.function.lower(*self.arguments).compile().memory_analysis()
        return None if analysis is None else analysis.temp_size_in_bytes


def rows(count):
    return min(count, SMALL_ROWS) if settings.small else count * settings.scale


def cases(every):
    return every[:1] if settings.small else every


def describe_machine():
    device = jax.devices()[0]
    return f"JAX {jax.__version__} on {device.device_kind}; {os.cpu_count()} {platform.machine()} cores"


def timed(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def same_actions(ours, theirs):
    """Float32 rounding may flip a near tie."""
    return np.mean(np.asarray(ours) == np.asarray(theirs).ravel()) >= 0.9995


def close(tolerance):
    return lambda ours, theirs: np.allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def race(title, ours, peers=None, agree=same_actions, rounds=None, statistic=min):
    """Times each contender and prints it against the first. Returns the times, less the baseline's.

    `ours` and `peers` map names to builders, which do their set-up and return the call to time. Our builders
    take the package, so that they serve the baseline too. A peer that is absent or fails is left out.
    """
    print(f"\n{title}", flush=True)
    builders = []
    for name, build in ours.items():
        builders.append((Entry(title, name, "ours"), functools.partial(build, bayes_jax)))
        if settings.baseline:
            builders.append((Entry(title, name, "baseline"), functools.partial(build, settings.baseline)))
    for name, build in (peers or {}).items():
        if settings.peers is None or name in settings.peers:
            builders.append((Entry(title, name, "peer"), build))
    _take_turns(_warm_up(builders, agree), min(rounds or settings.rounds, settings.rounds), statistic)
    entries = [entry for entry, _ in builders]
    for entry in entries:
        print(_line(entry, entries[0].seconds), flush=True)
        settings.record(entry)
    return {entry.name: entry.seconds for entry in entries if entry.seconds and entry.role != "baseline"}


def _warm_up(builders, agree):
    """Builds each call, runs it once, and checks its answer against the first."""
    calls = []
    expected = None
    for entry, build in builders:
        try:
            call = build()
            entry.first_seconds, result = timed(call)
        except Exception as error:
            if entry.role != "peer":
                raise
            entry.note = _explain(error)
            continue
        if expected is None:
            expected = result
        elif agree is not None and not agree(expected, result):
            entry.note = DISAGREES
        if isinstance(call, Compiled):
            entry.temporary_bytes = call.temporary_bytes()
        calls.append((entry, call))
    return calls


def _explain(error):
    if isinstance(error, ImportError):
        return f"skipped: {error.name} is not installed"
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:80]}"


def _take_turns(calls, rounds, statistic):
    has_peers = any(entry.role == "peer" for entry, _ in calls)
    turns = [(entry, call, []) for entry, call in calls]
    for _ in range(rounds):
        for entry, call, times in turns:
            time.sleep(SETTLE_SECONDS if has_peers and not settings.small else 0)
            deadline = time.perf_counter() + (0 if settings.small else SHORTEST_TURN_SECONDS)
            try:
                times.append(timed(call)[0])
                while time.perf_counter() < deadline:
                    times.append(timed(call)[0])
            except Exception as error:
                if entry.role != "peer":
                    raise
                entry.note = _explain(error)
        turns.reverse()  # No contender always follows the same one.
    for entry, _, times in turns:
        entry.seconds = float(statistic(times)) if times else None


def _line(entry, first_seconds):
    line = f"  {entry.name + ' (baseline)' * (entry.role == 'baseline'):<38}"
    if entry.seconds is not None:
        line += f"{entry.seconds * 1e3:11.3f} ms {entry.seconds / first_seconds:7.2f} x"
        line += f"   first call {entry.first_seconds:.2f} s"
    if entry.temporary_bytes is not None:
        line += f"   {entry.temporary_bytes / 2**20:,.1f} MiB temporary"
    return f"{line}   {entry.note}".rstrip()


def report_lead(best):
    (_, ours), *others = best.items()
    peers = {name: seconds for name, seconds in others if not name.startswith("bayes_jax")}
    if peers:
        fastest = min(peers, key=peers.get)
        print(f"  => {peers[fastest] / ours:.1f} times the fastest peer ({fastest})")
