"""Streaming from a cached file, beside the same rows in memory (needs 7 GB of temporary disk, and Linux)"""

import re
import tempfile
from pathlib import Path

import numpy as np

import bayes_jax as bj
from benchmarks import harness, peers
from benchmarks.problems import gaussian_problem

BLOCK = 10**6


def private_mib():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def drain(model, rows, memory):
    counts = np.zeros(model.num_classes, np.int64)
    for result in bj.stream(model, rows, progress=lambda _: memory.append(private_mib())):
        counts += np.bincount(result.action[:1000], minlength=len(counts))
    return counts


def run():
    problem = gaussian_problem(BLOCK, 16, 10)
    model = bj.fit_gaussian(problem.x_train, problem.y_train)
    with tempfile.TemporaryDirectory() as folder:
        file = np.lib.format.open_memmap(f"{folder}/rows.npy", "w+", np.float32, (10**8, 16))
        file.reshape(-1, BLOCK, 16)[:] = problem.x
        file.flush()
        rows = np.load(f"{folder}/rows.npy", mmap_mode="r")
        for count in (10**7, 10**8):
            memory = []
            drain(model, rows[:count], memory)
            print(f"{count:,} rows: private memory peaks at {max(memory):.0f} MiB")

        def in_memory():
            call = peers.ours(model, rows[: 10**7], function=bj.classify)
            return lambda: [call().action.block_until_ready().size for _ in range(10)]

        def from_a_new_map():
            return drain(model, np.load(f"{folder}/rows.npy", mmap_mode="r"), [])

        best = harness.race(
            "100,000,000 rows x 16 features x 10 classes",
            {"bayes_jax, stream": lambda: from_a_new_map, "bayes_jax, in memory": in_memory},
            agree=None,
            rounds=3,
        )
        print(
            f"  => {best['bayes_jax, in memory'] / best['bayes_jax, stream']:.0%} of the throughput in memory"
        )

    line, done = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical"), []
    source = [np.broadcast_to(np.uint8(0), (2**31, 1)), np.full((5, 1), 2, np.uint8)]
    ones = sum(int(result.action.sum()) for result in bj.stream(line, source, progress=done.append))
    if (done[-1], ones) != (2**31 + 5, 5):
        raise SystemExit(f"Beyond 2³¹ rows: counted {done[-1]:,} rows, and {ones} of class 1.")
    print(f"\n{done[-1]:,} rows were counted, and the last ones decided, rightly")
