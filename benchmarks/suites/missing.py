"""Decisions with missing features, full covariances, float32"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import bayes_jax
from benchmarks import floor, harness, peers
from benchmarks.problems import gaussian_problem

CASES = [
    (2**15, 16, 0.1, None),
    (2**15, 16, 0.5, None),
    (2**15, 16, 0.25, 4),
    (2**12, 64, 0.1, None),
    (2**12, 64, 0.5, None),
]
"""Each has the rows, the features, the missing share, and the number of patterns if rows share them."""
SIZES = 2**5, 2**7, 2**9, 2**11
"""The chunks that the peers try. Each row has a matrix for each class."""


@jax.jit
def cholesky_per_row(means, covariances, priors, x):
    def log_density(row, mean, covariance):
        seen = ~jnp.isnan(row)
        block = jnp.where(seen & seen[:, None], covariance, jnp.eye(len(row)))
        return jax.scipy.stats.multivariate_normal.logpdf(jnp.where(seen, row, mean), mean, block)

    scores = jax.vmap(jax.vmap(log_density, (None, 0, 0)), (0, None, None))(x, means, covariances)
    return jnp.argmax(scores + jnp.log(priors), axis=1)


def torch_cholesky_per_row(model, x):
    import torch

    means, covariances, priors = map(peers.on_torch_device, (model.means, model.covariances, model.priors))

    def decide(x):
        seen = ~x.isnan()[:, None]
        blocks = torch.where(
            seen[..., None] & seen[..., None, :], covariances, torch.eye(x.shape[1], device=x.device)
        )
        classes = torch.distributions.MultivariateNormal(means, blocks, validate_args=False)
        return (classes.log_prob(torch.where(seen, x[:, None], means)) + priors.log()).argmax(1)

    return peers.in_chunks(peers.torch_call(decide), x, peers.on_torch_device, SIZES)


def ours(problem, x, bj):
    return partial(bj.decide, problem.fit(bj), x, missing=True)


def run():
    rng = np.random.default_rng(0)
    for rows, features, share, patterns in harness.cases(CASES):
        problem = gaussian_problem(harness.rows(rows), features, 10)
        model = problem.fit(bayes_jax)
        hidden = rng.random((patterns or len(problem.x), features)) < share
        x = jnp.where(hidden[rng.permutation(len(problem.x)) % len(hidden)], jnp.nan, problem.x)
        best = harness.race(
            f"{problem.title}, {share:.0%} missing" + (f" in {patterns} patterns" if patterns else ""),
            {"bayes_jax": partial(ours, problem, x)},
            {
                peers.JAX_SCIPY: partial(
                    peers.in_chunks,
                    partial(cholesky_per_row, model.means, model.covariances, model.priors),
                    x,
                    sizes=SIZES,
                ),
                peers.TORCH: partial(torch_cholesky_per_row, model, x),
            },
        )
        # Each row and class must at least whiten, and factor its hidden or its visible block.
        gaps = np.isnan(x).sum(axis=1)
        factoring = 10 * (np.minimum(gaps, features - gaps) ** 3 / 3).sum()
        floor.report(best["bayes_jax"], operations=problem.operations() + factoring, moved=problem.moved)
