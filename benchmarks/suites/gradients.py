"""Values and gradients in the model's parameters, float32"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import bayes_jax
from benchmarks import harness, peers
from benchmarks.problems import SHAPES, gaussian_problem

LOG_LOSS_CASES = [("full", shape) for shape in SHAPES[:3]] + [("tied", SHAPES[1]), ("diag", SHAPES[1])]
OVERHEAD_ROWS = dict.fromkeys(["full", "diag", "tied", "mixture"], 2**18) | dict.fromkeys(
    ["10% gaps", "error bars"], 2**16
)
COMPONENTS = 4


class Parameters(NamedTuple):
    means: Any
    covariances: Any
    priors: Any


def parameters(model):
    return Parameters(*(np.array(getattr(model, name)) for name in Parameters._fields))


def agree(model, ours, theirs):
    """Compares the value and the gradient in the model's means. The other parameters differ in their form."""
    units = jax.jvp(lambda model: model.means, (model,), (jax.tree.map(jnp.ones_like, model),))[1]

    def slopes(gradient):
        return np.asarray(
            gradient.density.arrays.steps["means"] / units if hasattr(gradient, "density") else gradient.means
        )

    expected = slopes(ours[1])
    return np.allclose(ours[0], np.asarray(theirs[0]), rtol=1e-3) and np.allclose(
        expected, slopes(theirs[1]), atol=0.01 * abs(expected).max()
    )


def with_gradient(function, *arguments):
    return harness.Compiled(jax.value_and_grad(function), *arguments)


def with_peer_gradient(function, *arguments):
    if jax.default_backend() == "cpu" and jax.__version__.startswith("0.10."):
        raise RuntimeError("jaxlib 0.10 can deadlock on its solves, so it is not run")
    return with_gradient(function, *arguments)


def mean_loss(log_posterior, y):
    return -jnp.take_along_axis(log_posterior, y[:, None], axis=1).mean()


def our_log_loss(problem, covariance_type, bj):
    model = problem.fit(bj, covariance_type=covariance_type)
    return with_gradient(
        lambda model, x, y: mean_loss(bj.log_posterior(model, x), y), model, problem.x, problem.y
    )


def jax_scipy_log_loss(covariance_type, model, x, y):
    def log_density(mean, covariance):
        if covariance_type == "diag":
            return jax.scipy.stats.norm.logpdf(x, mean, jnp.sqrt(covariance)).sum(axis=1)
        return jax.scipy.stats.multivariate_normal.logpdf(x, mean, covariance)

    by_class = jax.vmap(log_density, (0, None if covariance_type == "tied" else 0), 1)
    scores = by_class(model.means, model.covariances) + jnp.log(model.priors)[None]
    return mean_loss(jax.nn.log_softmax(scores), y)


def torch_log_loss(covariance_type, torch, model, x, y):
    if covariance_type == "diag":
        normal = torch.distributions.Normal(model.means, model.covariances.sqrt(), validate_args=False)
        scores = normal.log_prob(x[:, None]).sum(2)
    else:
        normal = torch.distributions.MultivariateNormal(model.means, model.covariances, validate_args=False)
        scores = normal.log_prob(x[:, None])
    return torch.nn.functional.cross_entropy(scores + model.priors.log(), y)


def with_torch_gradient(function, model, *data):
    import torch

    device = peers.torch_device()
    model = Parameters(*(torch.tensor(part, device=device, requires_grad=True) for part in model))
    data = [torch.tensor(part, device=device) for part in data]

    def call():
        value = function(torch, model, *data)
        gradients = torch.autograd.grad(value, model)
        if value.is_cuda:
            torch.cuda.synchronize()
        return peers.TorchResult(value.detach()), Parameters(*map(peers.TorchResult, gradients))

    return call


def log_loss():
    for covariance_type, (rows, features, classes) in harness.cases(LOG_LOSS_CASES):
        # A quarter of the usual rows lets the peers' intermediate arrays fit in a few gigabytes.
        problem = gaussian_problem(harness.rows(rows // 4), features, classes)
        model = problem.fit(bayes_jax, covariance_type=covariance_type)
        inputs = parameters(model), problem.x, problem.y
        harness.race(
            f"gradient of the log loss, {covariance_type}: {problem.title}",
            {"bayes_jax": partial(our_log_loss, problem, covariance_type)},
            {
                peers.JAX_SCIPY: partial(
                    with_peer_gradient, partial(jax_scipy_log_loss, covariance_type), *inputs
                ),
                peers.TORCH: partial(with_torch_gradient, partial(torch_log_loss, covariance_type), *inputs),
            },
            partial(agree, model),
        )


def overhead_case(problem, name, differentiated, bj):
    """The log-posteriors of the rows, or the log loss with its gradient."""
    x, std, rng = problem.x, None, np.random.default_rng(0)
    model = problem.fit(bj, covariance_type=name if name in ("diag", "tied") else "full")
    if name == "mixture":
        classes, features = model.means.shape
        means = np.asarray(model.means)[:, None] + rng.normal(size=(classes, COMPONENTS, features)) / 4
        covariances = np.repeat(np.asarray(model.covariances)[:, None], COMPONENTS, axis=1)
        model = bj.gaussian_mixture(
            np.full((classes, COMPONENTS), 1 / COMPONENTS), np.float32(means), covariances
        )
    if name == "10% gaps":
        x = np.where(rng.random(x.shape) < 0.1, np.float32(np.nan), x)
    if name == "error bars":
        std = np.float32(rng.uniform(0.1, 0.5, x.shape))

    def scores(model, x, std):
        noise = None if std is None else bj.gaussian_noise(std)
        return bj.log_posterior(model, x, missing=name == "10% gaps", noise=noise)

    if not differentiated:
        return harness.Compiled(scores, model, x, std)
    return with_gradient(
        lambda model, x, std, y: mean_loss(scores(model, x, std), y), model, x, std, problem.y
    )


def overhead():
    for name, rows in harness.cases(list(OVERHEAD_ROWS.items())):
        problem = gaussian_problem(harness.rows(rows), 16, 10)
        ours = {
            "log_posterior": partial(overhead_case, problem, name, False),
            "log loss and its gradient": partial(overhead_case, problem, name, True),
        }
        harness.race(f"what a gradient adds, {name}: {problem.title}", ours, agree=None)


def run():
    log_loss()
    overhead()
