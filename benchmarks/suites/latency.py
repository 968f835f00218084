"""One row at a time, 16 features x 10 classes; the median call"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness
from benchmarks.problems import gaussian_problem


def run():
    problem = gaussian_problem(10, 16, 10)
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
