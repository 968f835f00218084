"""Bounds and exact errors of 2,000 pairs of classes with 10 features, float64"""

from functools import partial

import jax
import numpy as np

from benchmarks import harness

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


def run():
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
