"""Fitting full covariances"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import bayes_jax as bj
from benchmarks import harness
from benchmarks.problems import gaussian_problem


def scikit_learn(x, y, solver):
    from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

    def covariances():
        fitted = QuadraticDiscriminantAnalysis(solver=solver).fit(x, y)
        return np.array(
            [
                (axes * scales) @ axes.T
                for axes, scales in zip(fitted.rotations_, fitted.scalings_, strict=True)
            ]
        )

    return covariances


def run():
    _, x, y = gaussian_problem(10, 16, 10, train_rows=2**20)
    traced = jax.jit(lambda x, y: bj.fit_gaussian(x, y, num_classes=10).covariances)
    best = harness.race(
        "1,048,576 rows x 16 features x 10 classes",
        {
            "bayes_jax": lambda: lambda: bj.fit_gaussian(x, y).covariances,
            "bayes_jax, under jit": lambda: partial(traced, jnp.asarray(x), jnp.asarray(y)),
            "scikit-learn QDA, svd": partial(scikit_learn, x, y, "svd"),
            "scikit-learn QDA, eigen": partial(scikit_learn, x, y, "eigen"),
        },
        agree=harness.close(1e-3),
    )
    harness.report_lead(best)
