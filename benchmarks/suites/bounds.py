"""Bounds and exact errors of 2,000 pairs of classes with 10 features, float64"""

from functools import partial

import jax
import numpy as np

import bayes_jax as bj
from benchmarks import harness

PAIRS, FEATURES, PRIORS = 2000, 10, np.array([0.4, 0.6])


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


def run():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(PAIRS, 2, FEATURES)) / 2
    spread = rng.normal(size=(PAIRS, 2, FEATURES, 3 * FEATURES))
    covariances = spread @ spread.mT / (3 * FEATURES)
    build = partial(bj.gaussian, priors=PRIORS)
    with jax.enable_x64(True):
        models = jax.vmap(build)(means, covariances)
        for title, ours, name, peer, rounds in (
            ("best beta", lambda model: bj.chernoff_bound(model).beta, "SciPy loop", scipy_best_beta, None),
            ("exact error", lambda model: bj.bayes_error(model).value, "gx2", gx2_error, 1),
        ):
            from_parameters = jax.jit(jax.vmap(lambda *parameters, ours=ours: ours(build(*parameters))))
            contenders = {
                "bayes_jax": partial(partial, jax.jit(jax.vmap(ours)), models),
                "bayes_jax, with factoring": partial(partial, from_parameters, means, covariances),
                name: partial(peer, means, covariances),
            }
            harness.race(title, contenders, harness.close(1e-4), rounds)
