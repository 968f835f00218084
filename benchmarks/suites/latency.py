"""Waits, at 16 features x 10 classes: one row, a new batch size, and a process's first call; medians"""

import itertools
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness
from benchmarks.baseline import ROOT
from benchmarks.problems import gaussian_problem

FIRST_CALL = """
import time, jax, bayes_jax as bj
from benchmarks.problems import gaussian_problem
problem = gaussian_problem(4096, 16, 10)
model, start = problem.fit(bj), time.perf_counter()
bj.decide(model, problem.x, missing={}).block_until_ready()
print(time.perf_counter() - start)
"""


def with_new_sizes(problem, bj):
    model, sizes = problem.fit(bj), itertools.count(len(problem.x), -1)
    return lambda: bj.decide(model, problem.x[: next(sizes)])


def first_calls():
    print("\nlatency: the first call of a process")
    for missing in False, True:
        command = [sys.executable, "-c", FIRST_CALL.format(missing)]
        rounds = 1 if harness.settings.small else harness.settings.rounds
        seconds = [float(subprocess.check_output(command, cwd=ROOT)) for _ in range(rounds)]
        print(f"  missing={missing}: {np.median(seconds):.2f} s")


def run():
    problem = gaussian_problem(2048, 16, 10)
    row = problem.x[0]
    builders = {
        "JAX row": lambda bj: partial(bj.decide, problem.fit(bj), jnp.asarray(row)),
        "NumPy row": lambda bj: partial(bj.decide, problem.fit(bj), row),
        "NumPy row, loss and reject": lambda bj: partial(
            bj.decide, problem.fit(bj), row, bj.min_risk(bj.zero_one_loss(10), reject_cost=0.3)
        ),
    }
    for name, build in builders.items():
        jax.clear_caches()  # The first call should include its compilation.
        harness.race(f"latency: {name}", {"bayes_jax": build}, statistic=np.median)
    harness.race(
        "latency: a new batch size", {"bayes_jax": partial(with_new_sizes, problem)}, statistic=np.median
    )
    first_calls()
