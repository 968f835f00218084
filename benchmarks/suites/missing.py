"""Decisions with missing features, full covariances, float32"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import bayes_jax as bj
from benchmarks import harness, peers
from benchmarks.problems import gaussian_problem


@jax.jit
def cholesky_per_row(means, covariances, priors, x):
    def log_density(row, mean, covariance):
        seen = ~jnp.isnan(row)
        block = jnp.where(seen & seen[:, None], covariance, jnp.eye(len(row)))
        return jax.scipy.stats.multivariate_normal.logpdf(jnp.where(seen, row, mean), mean, block)

    scores = jax.vmap(jax.vmap(log_density, (None, 0, 0)), (0, None, None))(x, means, covariances)
    return jnp.argmax(scores + jnp.log(priors), axis=1)


def run():
    rng = np.random.default_rng(0)
    for rows, features, share, patterns in (
        (2**15, 16, 0.1, None),
        (2**15, 16, 0.5, None),
        (2**15, 16, 0.25, 4),
        (2**12, 64, 0.1, None),
        (2**12, 64, 0.5, None),
    ):
        problem = gaussian_problem(rows, features, 10)
        model = bj.fit_gaussian(problem.x_train, problem.y_train)
        hidden = rng.random((patterns or rows, features)) < share
        x = jnp.where(hidden[rng.permutation(rows) % len(hidden)], jnp.nan, problem.x)
        harness.race(
            f"{problem.title}, {share:.0%} missing" + (f" in {patterns} patterns" if patterns else ""),
            {
                "bayes_jax": partial(peers.ours, model, x, missing=True),
                "Cholesky per row": partial(
                    partial, cholesky_per_row, model.means, model.covariances, model.priors, x
                ),
            },
        )
