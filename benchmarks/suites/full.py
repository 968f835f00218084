"""Decisions with full covariances, float32"""

from functools import partial

import bayes_jax as bj
from benchmarks import harness, peers
from benchmarks.problems import SHAPES, gaussian_problem


def run():
    for rows, features, classes in SHAPES:
        problem = gaussian_problem(rows, features, classes)
        model, x = bj.fit_gaussian(problem.x_train, problem.y_train, ddof=0), problem.x
        best = harness.race(
            problem.title,
            {
                "bayes_jax": partial(peers.ours, model, x),
                "bayes_jax, NumPy rows": partial(partial, bj.decide, model, x),
                "scikit-learn": partial(peers.scikit_learn, problem),
                "ONNX Runtime": partial(peers.onnx_runtime, problem),
                "gmmx": partial(peers.gmmx, model, x),
                "pomegranate": partial(peers.pomegranate, model, x),
                "jax.scipy, vmapped": partial(peers.jax_scipy, model, x),
                "PyTorch": partial(peers.pytorch, model, x),
            },
        )
        harness.report_lead(best)
        operations, bandwidth = harness.hardware_rates()
        floor = max(
            rows * classes * features * (features + 3) / operations, (x.nbytes + 4 * rows) / bandwidth
        )
        print(
            f"  => {floor / best['bayes_jax']:.0%} of the hardware floor "
            f"({floor * 1e3:.1f} ms at {operations / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s)"
        )
