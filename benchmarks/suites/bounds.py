"""Gradients of bounds and searches in float32, and bounds and exact errors of 2,000 pairs in float64"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import bayes_jax
from benchmarks import harness, peers
from benchmarks.problems import gaussian_problem
from benchmarks.suites.gradients import (
    agree,
    parameters,
    with_gradient,
    with_peer_gradient,
    with_torch_gradient,
)

UNION_CASES = [(16, 10), (16, 100), (4, 100), (32, 50), (64, 10)]
MAX_PLAIN_MEANS = 160
PAIRS = 2000
FEATURES = 10
PRIORS = np.array([0.4, 0.6])


def scipy_best_beta(means, covariances):
    from scipy.optimize import minimize_scalar

    def one(means, covariances):
        gap, log_dets, log_priors = means[1] - means[0], np.linalg.slogdet(covariances)[1], np.log(PRIORS)

        def log_bound(beta):
            blend = (1 - beta) * covariances[0] + beta * covariances[1]
            log_ratio = np.linalg.slogdet(blend)[1] - (1 - beta) * log_dets[0] - beta * log_dets[1]
            k = (beta * (1 - beta) * gap @ np.linalg.solve(blend, gap) + log_ratio) / 2
            return beta * log_priors[0] + (1 - beta) * log_priors[1] - k

        return minimize_scalar(log_bound, bounds=(0, 1)).x

    return lambda: np.array(list(map(one, means, covariances)))


def gx2_error(means, covariances):
    import gx2

    def one(means, covariances):
        boundary = gx2.norm_class_opt_bd(
            means[0], covariances[0], means[1], covariances[1], p0=PRIORS[0], p1=PRIORS[1]
        )
        below = [gx2.cdf(0, *gx2.norm_quad_to_gx2_params(means[c], covariances[c], boundary)) for c in (0, 1)]
        return PRIORS @ [below[0], 1 - below[1]]

    return lambda: np.array(list(map(one, means, covariances)))


def best_beta(bj, model):
    return bj.chernoff_bound(model).beta


def exact_error(bj, model):
    return bj.bayes_error(model).value


def from_models(function, means, covariances, bj):
    models = jax.vmap(partial(bj.gaussian, priors=PRIORS))(means, covariances)
    return partial(jax.jit(jax.vmap(partial(function, bj))), models)


def from_parameters(function, means, covariances, bj):
    batched = jax.vmap(lambda *parameters: function(bj, bj.gaussian(*parameters, PRIORS)))
    return partial(jax.jit(batched), means, covariances)


def our_log_union(problem, beta, bj):
    return with_gradient(lambda model: bj.error_bounds(model, beta=beta).log_union, problem.fit(bj))


def plain_log_union(model):
    """What a user of JAX would write."""
    first, second = np.triu_indices(len(model.means), 1)

    def log_root(factors):
        return jnp.log(jnp.diagonal(factors, axis1=1, axis2=2)).sum(axis=1)

    halves = (jnp.log(model.priors) + log_root(jnp.linalg.cholesky(model.covariances))) / 2
    factors = jnp.linalg.cholesky((model.covariances[first] + model.covariances[second]) / 2)
    gaps = model.means[first] - model.means[second]
    whitened = jax.scipy.linalg.solve_triangular(factors, gaps[..., None], lower=True)
    k = jnp.square(whitened).sum(axis=(1, 2)) / 8 + log_root(factors)
    return jax.nn.logsumexp(halves[first] + halves[second] - k)


def with_plain_gradient(model):
    """jaxlib 0.10 can deadlock on the solves of more or wider classes."""
    is_small = model.means.size <= MAX_PLAIN_MEANS
    return (with_gradient if is_small else with_peer_gradient)(plain_log_union, model)


def torch_log_union(torch, model):
    first, second = torch.triu_indices(len(model.means), len(model.means), 1, device=model.means.device)
    blends = (model.covariances[first] + model.covariances[second]) / 2
    gaps = (model.means[first] - model.means[second]) / 2
    normal = torch.distributions.MultivariateNormal(torch.zeros_like(gaps), blends, validate_args=False)
    log_roots = torch.linalg.cholesky(model.covariances).diagonal(dim1=1, dim2=2).log().sum(1)
    halves = (model.priors.log() + log_roots + gaps.shape[1] / 2 * float(np.log(2 * np.pi))) / 2
    return torch.logsumexp(normal.log_prob(gaps) + halves[first] + halves[second], 0)


def log_union():
    for features, classes in harness.cases(UNION_CASES):
        problem = gaussian_problem(classes, features, classes)
        fitted = problem.fit(bayes_jax)
        model = parameters(fitted)
        harness.race(
            f"gradient of log_union: {features} features x {classes} classes",
            {"bayes_jax": partial(our_log_union, problem, 0.5)},
            {
                peers.JAX_SCIPY: partial(with_plain_gradient, model),
                peers.TORCH: partial(with_torch_gradient, torch_log_union, model),
            },
            partial(agree, fitted),
        )


def union_at_the_best_beta():
    problem = gaussian_problem(1, 16, 5 if harness.settings.small else 100)
    ours = {
        "bayes_jax": partial(our_log_union, problem, 0.5),
        "bayes_jax, best beta": partial(our_log_union, problem, None),
    }
    harness.race(
        "gradient of log_union: {1} features x {2} classes, by beta".format(*problem.shape), ours, agree=None
    )


def first_calls():
    problem = gaussian_problem(1, 16, 10)
    ours = {
        "bayes_jax, error_bounds": lambda bj: partial(bj.error_bounds, problem.fit(bj)),
        "bayes_jax, chernoff_bound": lambda bj: partial(bj.chernoff_bound, problem.fit(bj), pair=(0, 1)),
    }
    harness.race("bounds: 16 features x 10 classes", ours, agree=None)


def searches():
    problem = gaussian_problem(1, 16 if harness.settings.small else 64, 10)
    for name in ("optimize_projection", "select_features"):
        harness.race(
            "{0}: {2} features x {3} classes, to 8".format(name, *problem.shape),
            {"bayes_jax": lambda bj, name=name: partial(getattr(bj, name), problem.fit(bj), 8)},
            agree=None,
        )


def two_classes():
    rng = np.random.default_rng(0)
    pairs = 4 if harness.settings.small else PAIRS
    means = rng.normal(size=(pairs, 2, FEATURES)) / 2
    samples = rng.normal(size=(pairs, 2, FEATURES, 3 * FEATURES))
    covariances = samples @ samples.mT / (3 * FEATURES)
    # One turn of gx2 takes long enough.
    error_rounds = 1 if harness.settings.peers is None else None
    with jax.enable_x64(True):
        for title, function, name, peer, rounds in (
            ("best beta", best_beta, "SciPy loop", scipy_best_beta, None),
            ("exact error", exact_error, "gx2", gx2_error, error_rounds),
        ):
            ours = {
                "bayes_jax": partial(from_models, function, means, covariances),
                "bayes_jax, with factoring": partial(from_parameters, function, means, covariances),
            }
            harness.race(title, ours, {name: partial(peer, means, covariances)}, harness.close(1e-4), rounds)


def run():
    first_calls()
    log_union()
    union_at_the_best_beta()
    searches()
    two_classes()
