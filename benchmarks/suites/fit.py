"""Fitting full covariances"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import floor, harness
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
    _, _, x, y = gaussian_problem(10, 16, 10, train_rows=harness.rows(2**20))

    def under_jit(bj):
        fit = jax.jit(lambda x, y: bj.fit_gaussian(x, y, ddof=0, num_classes=10).covariances)
        return partial(fit, jnp.asarray(x), jnp.asarray(y))

    best = harness.race(
        f"fit: {len(x):,} rows x 16 features x 10 classes",
        {
            "bayes_jax": lambda bj: lambda: bj.fit_gaussian(x, y, ddof=0).covariances,
            "bayes_jax, under jit": under_jit,
        },
        {
            "scikit-learn QDA, svd": partial(scikit_learn, x, y, "svd"),
            "scikit-learn QDA, eigen": partial(scikit_learn, x, y, "eigen"),
        },
        agree=harness.close(1e-3),
    )
    harness.report_lead(best)
    floor.report(best["bayes_jax"], operations=x.size * 17, moved=x.nbytes + y.nbytes)
