"""Posteriors under noise, full covariances, float32"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import bayes_jax as bj
from benchmarks import harness, peers
from benchmarks.problems import gaussian_problem

TARGET_ERROR, PILOT_SAMPLES, MOST_SAMPLES = 0.01, 32, 2**12


def torch_distributions(model, x, std):
    import torch

    parts = (model.means, model.covariances, model.priors, x, std)
    means, covariances, priors, x, std = (
        torch.tensor(np.array(part), device=peers.torch_device()) for part in parts
    )

    def decide():
        noisy = covariances + torch.diag_embed(std**2)[:, None]
        classes = torch.distributions.MultivariateNormal(means, noisy, validate_args=False)
        return (classes.log_prob(x[:, None]) + priors.log()).argmax(1)

    return peers.torch_call(decide)


@partial(jax.jit, static_argnames="num_samples")
def plain_sampler(parameters, x, scale, key, num_samples):
    """Draws the noise, and averages each class's density over the rows that it leads back to."""
    means, covariances, priors = parameters

    def one(row, key):
        true = row - scale * jax.random.laplace(key, (num_samples, len(row)))
        densities = jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, (None, 0, 0))(
            true, means, covariances
        )
        return jax.nn.softmax(jax.nn.logsumexp(densities, axis=1) + jnp.log(priors))

    return jax.vmap(one)(x, jax.random.split(key, len(x)))


def with_enough_samples(estimate, truth):
    """Doubles the samples until the root mean square error over rows and classes meets the target."""
    count = PILOT_SAMPLES
    while (
        error := np.sqrt(np.mean((estimate(num_samples=count) - truth) ** 2))
    ) > TARGET_ERROR and count < MOST_SAMPLES:
        count *= 2
    print(
        f"  ({count} samples give an error of {error:.4f}{'' if error <= TARGET_ERROR else ': not reached'})"
    )
    return partial(estimate, num_samples=count)


def run():
    rng = np.random.default_rng(0)
    for shape in ((2**18, 5, 4), (2**15, 16, 4)):
        problem = gaussian_problem(*shape)
        model = bj.fit_gaussian(problem.x_train, problem.y_train)
        std = rng.uniform(0.1, 1, problem.x.shape).astype(np.float32)
        harness.race(
            f"Gaussian noise for each row: {problem.title}",
            {
                "bayes_jax": partial(peers.ours, model, problem.x, noise=bj.gaussian_noise(std)),
                "torch.distributions": partial(torch_distributions, model, problem.x, std),
            },
        )

    problem = gaussian_problem(1024, 5, 4)
    model, key = bj.fit_gaussian(problem.x_train, problem.y_train), jax.random.key(0)
    for scale in (0.3, 1.0, 3.0):
        x, noise = jnp.asarray(problem.x + rng.laplace(0, scale, problem.x.shape)), bj.laplace_noise(scale)
        truth = bj.posterior(model, x, noise=noise, key=jax.random.key(1), num_samples=4 * MOST_SAMPLES)
        estimates = {
            "bayes_jax": partial(bj.posterior, model, x, noise=noise, key=key),
            "plain sampler, vmapped": partial(
                plain_sampler, (model.means, model.covariances, model.priors), x, scale, key
            ),
        }
        harness.race(
            f"Laplace noise of scale {scale}, to an error of {TARGET_ERROR}: {problem.title}",
            {name: partial(with_enough_samples, estimate, truth) for name, estimate in estimates.items()},
            agree=None,  # Each has been measured against the reference.
            rounds=2,
        )
