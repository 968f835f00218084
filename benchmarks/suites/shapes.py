"""Full covariances at other shapes: between the main four, odd row counts, and many classes"""

from functools import partial

import bayes_jax as bj
from benchmarks import harness, peers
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
    for shape in SHAPES:
        problem = gaussian_problem(*shape)
        model = bj.fit_gaussian(problem.x_train, problem.y_train, ddof=0)
        contenders = {
            "bayes_jax": partial(peers.ours, model, problem.x),
            "scikit-learn": partial(peers.scikit_learn, problem),
            "ONNX Runtime": partial(peers.onnx_runtime, problem),
        }
        harness.report_lead(harness.race(problem.title, contenders))
