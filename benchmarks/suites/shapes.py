"""Full covariances at other shapes: between the main four, odd row counts, and many classes"""

from functools import partial

from benchmarks import floor, harness, peers
from benchmarks.problems import gaussian_problem

SHAPES = [
    (1_000_003, 8, 5),
    (500_009, 23, 7),
    (300_007, 32, 10),
    (100_003, 100, 3),
    (50_021, 128, 20),
    (50_021, 8, 1000),
    (5_003, 64, 1000),
]


def run():
    for rows, features, classes in harness.cases(SHAPES):
        problem = gaussian_problem(harness.rows(rows), features, classes)
        others = {
            "scikit-learn": partial(peers.scikit_learn, problem),
            "ONNX Runtime": partial(peers.onnx_runtime, problem),
        }
        best = harness.race(f"full: {problem.title}", {"bayes_jax": partial(peers.ours, problem)}, others)
        harness.report_lead(best)
        floor.report(best["bayes_jax"], operations=problem.operations(), moved=problem.moved)
