"""What a loss matrix, a reject option and further outputs cost over the most probable class"""

from functools import partial

import jax.numpy as jnp
import numpy as np

from benchmarks import floor, harness
from benchmarks.problems import SHAPES, gaussian_problem


def scoring(problem, function, loss, bj):
    rule = () if loss is None else (bj.min_risk(loss, reject_cost=0.3),)
    return partial(getattr(bj, function), problem.fit(bj), jnp.asarray(problem.x), *rule)


def run():
    for rows, features, classes in harness.cases(SHAPES):
        problem = gaussian_problem(harness.rows(rows), features, classes)
        loss = np.random.default_rng(0).uniform(1, 3, (classes, classes)) * (1 - np.eye(classes))
        contenders = {
            "decide": partial(scoring, problem, "decide", None),
            "decide, loss and reject": partial(scoring, problem, "decide", loss),
            "classify, loss and reject": partial(scoring, problem, "classify", loss),
            "posterior": partial(scoring, problem, "posterior", None),
        }
        best = harness.race(f"rules: {problem.title}", contenders, agree=None)
        floor.report(
            best["posterior"],
            operations=problem.operations(),
            moved=4 * len(problem.x) * (features + classes),
        )
