"""Decisions with full covariances, float32"""

from functools import partial

import bayes_jax
from benchmarks import floor, harness, peers
from benchmarks.problems import SHAPES, gaussian_problem


def with_numpy_rows(problem, bj):
    return partial(bj.decide, problem.fit(bj), problem.x)


def run():
    for rows, features, classes in harness.cases(SHAPES):
        problem = gaussian_problem(harness.rows(rows), features, classes)
        model = problem.fit(bayes_jax)
        best = harness.race(
            f"full: {problem.title}",
            {
                "bayes_jax": partial(peers.ours, problem),
                "bayes_jax, NumPy rows": partial(with_numpy_rows, problem),
            },
            {
                "scikit-learn": partial(peers.scikit_learn, problem),
                "ONNX Runtime": partial(peers.onnx_runtime, problem),
                "gmmx": partial(peers.gmmx, model, problem.x),
                "pomegranate": partial(peers.pomegranate, model, problem.x),
                peers.JAX_SCIPY: partial(peers.jax_scipy, model, problem.x),
                peers.TORCH: partial(peers.pytorch, model, problem.x),
                peers.TORCH_COMPILED: partial(peers.pytorch, model, problem.x, compiled=True),
            },
        )
        harness.report_lead(best)
        floor.report(best["bayes_jax"], operations=problem.operations(), moved=problem.moved)
