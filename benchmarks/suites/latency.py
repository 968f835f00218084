"""One row at a time, 16 features x 10 classes"""

import jax
import jax.numpy as jnp
import numpy as np

import bayes_jax as bj
from benchmarks import harness
from benchmarks.problems import gaussian_problem


def run():
    problem = gaussian_problem(10, 16, 10)
    model, row = bj.fit_gaussian(problem.x_train, problem.y_train), problem.x[0]
    rule = bj.min_risk(bj.zero_one_loss(10), reject_cost=0.3)
    on_device = jnp.asarray(row)
    calls = {
        "JAX row": lambda: bj.decide(model, on_device),
        "NumPy row": lambda: bj.decide(model, row),
        "NumPy row, loss and reject": lambda: bj.decide(model, row, rule),
    }
    for name, call in calls.items():
        jax.clear_caches()
        first, _ = harness.timed(call)
        warm = np.median([harness.timed(call)[0] for _ in range(5000)])
        print(f"  {name:<28}{warm * 1e6:6.0f} us (median)   first call {first:.2f} s")
