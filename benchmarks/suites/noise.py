"""Posteriors under noise, full covariances, float32"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import bayes_jax
from benchmarks import floor, harness, peers
from benchmarks.problems import gaussian_problem
from benchmarks.suites.missing import SIZES

TARGET_ERROR = 0.01
FEW_SAMPLES = 256
PILOT_SAMPLES = 32
MOST_SAMPLES = 2**12


def torch_distributions(model, x, std):
    import torch

    means, covariances, priors = map(peers.on_torch_device, (model.means, model.covariances, model.priors))

    def decide(x, std):
        noisy = covariances + torch.diag_embed(std**2)[:, None]
        classes = torch.distributions.MultivariateNormal(means, noisy, validate_args=False)
        return (classes.log_prob(x[:, None]) + priors.log()).argmax(1)

    return peers.in_chunks(peers.torch_call(decide), (x, std), peers.on_torch_device, SIZES)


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


@jax.jit
def cholesky_per_row(means, covariances, priors, x, std):
    def log_densities(row, std):
        noisy = covariances + jnp.diag(std**2)[None]
        return jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, (None, 0, 0))(row, means, noisy)

    return jnp.argmax(jax.vmap(log_densities)(x, std) + jnp.log(priors)[None], axis=1)


def with_error_bars(problem, std, bj):
    return partial(bj.decide, problem.fit(bj), jnp.asarray(problem.x), noise=bj.gaussian_noise(std))


def with_laplace_noise(problem, x, scale, truth, bj):
    estimate = partial(bj.posterior, problem.fit(bj), x, noise=bj.laplace_noise(scale), key=jax.random.key(0))
    return with_enough_samples(estimate, truth)


def error_bars():
    rng = np.random.default_rng(0)
    for rows, features, classes in harness.cases([(2**18, 5, 4), (2**15, 16, 4)]):
        problem = gaussian_problem(harness.rows(rows), features, classes)
        model = problem.fit(bayes_jax)
        std = rng.uniform(0.1, 1, problem.x.shape).astype(np.float32)
        inputs = jax.device_put((model.means, model.covariances, model.priors, problem.x, std))
        best = harness.race(
            f"Gaussian noise for each row: {problem.title}",
            {"bayes_jax": partial(with_error_bars, problem, std)},
            {
                peers.JAX_SCIPY: partial(
                    peers.in_chunks, partial(cholesky_per_row, *inputs[:3]), tuple(inputs[3:]), sizes=SIZES
                ),
                peers.TORCH: partial(torch_distributions, model, problem.x, std),
            },
        )
        factoring = len(std) * classes * features**3 / 3
        floor.report(
            best["bayes_jax"], operations=problem.operations() + factoring, moved=problem.moved + std.nbytes
        )


def monte_carlo():
    rng = np.random.default_rng(0)
    problem = gaussian_problem(16 if harness.settings.small else 1024, 5, 4)
    model = problem.fit(bayes_jax)
    for scale in harness.cases([0.3, 1.0, 3.0]):
        x = jnp.asarray(problem.x + rng.laplace(0, scale, problem.x.shape))
        noise = bayes_jax.laplace_noise(scale)
        truth = bayes_jax.posterior(
            model, x, noise=noise, key=jax.random.key(1), num_samples=4 * MOST_SAMPLES
        )
        plain = partial(
            plain_sampler, (model.means, model.covariances, model.priors), x, scale, jax.random.key(0)
        )
        harness.race(
            f"Laplace noise of scale {scale}, to an error of {TARGET_ERROR}: {problem.title}",
            {"bayes_jax": partial(with_laplace_noise, problem, x, scale, truth)},
            {"plain sampler, vmapped": partial(with_enough_samples, plain, truth)},
            agree=None,  # Each has been measured against the reference.
            rounds=2 if harness.settings.peers is None else None,
        )


def with_few_draws(problem, x, missing, bj):
    options = {"noise": bj.laplace_noise(0.5), "key": jax.random.key(0), "num_samples": FEW_SAMPLES}
    return partial(bj.posterior, problem.fit(bj), x, missing=missing, **options)


def fixed_draws():
    """No peer makes these draws, so the rival is an earlier version."""
    rng = np.random.default_rng(0)
    for rows, features, classes in harness.cases([(2**13, 5, 4), (2**11, 16, 10)]):
        problem = gaussian_problem(16 if harness.settings.small else rows, features, classes)
        noisy = problem.x + rng.laplace(0, 0.5, problem.x.shape)
        for missing in False, True:
            x = jnp.asarray(np.where(rng.random(noisy.shape) < 0.1 * missing, np.nan, noisy), np.float32)
            harness.race(
                f"Laplace noise, {FEW_SAMPLES} draws{', 10% gaps' * missing}: {problem.title}",
                {"bayes_jax": partial(with_few_draws, problem, x, missing)},
                agree=harness.close(1e-3),
            )


def run():
    error_bars()
    fixed_draws()
    monte_carlo()
