"""Decisions with full covariances, float32"""

from functools import partial

import bayes_jax
from benchmarks import harness, peers
from benchmarks.problems import SHAPES, gaussian_problem


def with_numpy_rows(problem, bj):
    return partial(bj.decide, problem.fit(bj), problem.x)


def report_floor(problem, seconds):
    rows, features = problem.x.shape
    classes = problem.y_train.max() + 1
    operations, bandwidth = harness.hardware_rates()
    floor = max(
        rows * classes * features * (features + 3) / operations, (problem.x.nbytes + 4 * rows) / bandwidth
    )
    print(
        f"  => {floor / seconds:.0%} of the hardware floor "
        f"({floor * 1e3:.1f} ms at {operations / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s)"
    )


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
            },
        )
        harness.report_lead(best)
        report_floor(problem, best["bayes_jax"])
