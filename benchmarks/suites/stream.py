"""Streaming from a cached file, beside the same rows in memory (needs 7 GB of temporary disk, and Linux)"""

import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import bayes_jax
from benchmarks import harness
from benchmarks.problems import gaussian_problem

BLOCK = 10**6
TRANSFER = "the transfer alone"


def private_mib():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def drain(bj, model, rows, memory):
    counts = np.zeros(model.num_classes, np.int64)
    for result in bj.stream(model, rows, progress=lambda _: memory.append(private_mib())):
        counts += np.bincount(result.action[:1000], minlength=len(counts))
    return counts


def count_beyond_int32():
    line = bayes_jax.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    source = [np.broadcast_to(np.uint8(0), (2**31, 1)), np.full((5, 1), 2, np.uint8)]
    done = []
    ones = sum(int(result.action.sum()) for result in bayes_jax.stream(line, source, progress=done.append))
    if (done[-1], ones) != (2**31 + 5, 5):
        raise SystemExit(f"Beyond 2³¹ rows: counted {done[-1]:,} rows, and {ones} of class 1.")
    print(f"\n{done[-1]:,} rows were counted, and the last ones decided, rightly")


def from_host_memory():
    """A stream to an accelerator can go no faster than its rows are sent."""
    problem = gaussian_problem(harness.rows(2**18), 16, 10)
    chunks = [problem.x] * 16

    def streamed(bj):
        model = problem.fit(bj)
        return lambda: sum(len(result.action) for result in bj.stream(model, chunks))

    def sent():
        return lambda: sum(len(jax.device_put(chunk).block_until_ready()) for chunk in chunks)

    harness.race(
        f"stream: {len(chunks) * len(problem.x):,} rows x 16 features, in {len(chunks)} chunks",
        {"bayes_jax": streamed},
        {TRANSFER: sent},
    )


def run():
    block = harness.rows(BLOCK)
    problem = gaussian_problem(block, 16, 10)
    only_times = harness.settings.baseline or harness.settings.small
    with tempfile.TemporaryDirectory() as folder:
        file = np.lib.format.open_memmap(f"{folder}/rows.npy", "w+", np.float32, (100 * block, 16))
        file.reshape(-1, block, 16)[:] = problem.x
        file.flush()
        rows = np.load(f"{folder}/rows.npy", mmap_mode="r")
        for count in () if only_times else (10 * block, 100 * block):
            memory = []
            drain(bayes_jax, problem.fit(bayes_jax), rows[:count], memory)
            print(f"{count:,} rows: private memory peaks at {max(memory):.0f} MiB")
        tenth = jnp.asarray(rows[: 10 * block])

        def in_memory(bj):
            model = problem.fit(bj)
            return lambda: [bj.classify(model, tenth).action.block_until_ready().size for _ in range(10)]

        def from_a_new_map(bj):
            model = problem.fit(bj)
            return lambda: drain(bj, model, np.load(f"{folder}/rows.npy", mmap_mode="r"), [])

        best = harness.race(
            f"{len(rows):,} rows x 16 features x 10 classes",
            {"bayes_jax, stream": from_a_new_map, "bayes_jax, in memory": in_memory},
            agree=None,
            rounds=3,
        )
        print(
            f"  => {best['bayes_jax, in memory'] / best['bayes_jax, stream']:.0%} of the throughput in memory"
        )
    if not only_times:
        count_beyond_int32()
