"""Mixtures: steps of EM and of extreme deconvolution, and scoring beside as many plain classes"""

import warnings
from functools import partial

import jax
import numpy as np

from benchmarks import harness
from benchmarks.problems import gaussian_problem

STEPS, OUR_STEPS = 6, 101
"""A step takes the difference between a fit of so many steps and a fit of one, over that of the steps."""


def start_of(x, components):
    """The same start for every contender, so that their results can be compared."""
    covariances = np.tile(np.eye(x.shape[1]), (components, 1, 1))
    return np.full(components, 1 / components), np.asarray(x[:components], float), covariances


def ours(x, errors, components, steps, bj):
    init = bj.gaussian_mixture(*(part[None] for part in start_of(x, components)))
    noise = None if errors is None else bj.gaussian_noise(covariance=errors)
    options = {"init": init, "shrinkage": 0, "noise": noise, "max_steps": steps, "tolerance": 0}
    y, key = np.zeros(len(x), np.int32), jax.random.key(0)

    def fit():
        model, info = bj.fit_mixture(x, y, components, key, return_info=True, **options)
        assert info.steps == steps or harness.settings.small, "EM stopped early, so its steps are fewer."
        return model.means[0]

    return fit


def scikit_learn(x, _, components, steps):
    from sklearn.mixture import GaussianMixture

    weights, means, identities = start_of(x, components)
    start = {"weights_init": weights, "means_init": means, "precisions_init": identities}
    peer = GaussianMixture(
        components, tol=0, reg_covar=0, max_iter=steps, init_params="random_from_data", **start
    )

    def fit():
        with warnings.catch_warnings(action="ignore"):
            return peer.fit(x).means_

    return fit


def astroml(x, errors, components, steps):
    from astroML.density_estimation import XDGMM

    def fit():
        peer = XDGMM(components)
        peer.alpha, peer.mu, peer.V = start_of(x, components)
        for _ in range(steps):
            peer._EMstep(x, errors)  # Its public fit takes no start, and also scores the rows at each step.
        return peer.mu

    return fit


def pygmmis(x, errors, components, steps):
    import pygmmis

    def fit():
        peer = pygmmis.GMM(components, x.shape[1])
        peer.amp[:], peer.mean[:], peer.covar[:] = start_of(x, components)
        with warnings.catch_warnings(action="ignore"):
            pygmmis.fit(peer, x, errors, init_method="none", tol=-np.inf, miniter=steps, maxiter=steps)
        return  # Its steps take another path than astroML's and ours, so only its time is compared.

    return fit


def race_steps(title, x, errors, components, peers):
    def race(steps, peers):
        return harness.race(
            f"{title}, a fit of {steps}: {len(x):,} rows x {x.shape[1]} features x {components} components",
            {"bayes_jax": partial(ours, x, errors, components, steps)},
            {name: partial(peer, x, errors, components, steps) for name, peer in peers.items()},
            agree=lambda ours, theirs: theirs is None or harness.close(5e-3)(ours, theirs),
            rounds=3,
        )

    one, few = race(1, peers), race(STEPS, peers)
    harness.report_lead(few)
    each = {name: (few[name] - one[name]) / (STEPS - 1) for name in few}
    # Our few steps would be lost in the noise of the set-up.
    each["bayes_jax"] = (race(OUR_STEPS, {})["bayes_jax"] - one["bayes_jax"]) / (OUR_STEPS - 1)
    print("  a step: " + ", ".join(f"{name} {seconds * 1e3:.2f} ms" for name, seconds in each.items()))
    harness.report_lead(each)


def plain_problem():
    """The rows and the number of components. A small run's rows would leave 16 of those singular."""
    return gaussian_problem(harness.rows(2**18), 16, 16).x, 1 if harness.settings.small else 16


def step_beside_scoring():
    """A step of EM scores the rows under each component, and sums them too."""
    x, components = plain_problem()
    x = jax.device_put(x)
    race_steps("EM steps", x, None, components, {})

    def scoring(bj):
        start = bj.gaussian_mixture(*(part[None] for part in start_of(x, components)))
        return partial(bj.log_likelihood, start, x)

    title = f"log_likelihood: {len(x):,} rows x 16 features x {components} components"
    harness.race(title, {"bayes_jax": scoring})


def race_scoring(classes, components):
    problem = gaussian_problem(harness.rows(2**19), 16, classes * components)
    x = jax.device_put(problem.x)

    def mixtures(bj):
        plain, shape = problem.fit(bj), (classes, components)
        parts = (
            parameter.reshape(*shape, *parameter.shape[1:]) for parameter in (plain.means, plain.covariances)
        )
        return partial(bj.decide, bj.gaussian_mixture(np.full(shape, 1 / components), *parts), x)

    harness.race(
        f"decide: {len(x):,} rows x 16 features x {classes} classes x {components} components",
        {
            "bayes_jax, as plain classes": lambda bj: partial(bj.decide, problem.fit(bj), x),
            "bayes_jax": mixtures,
        },
        agree=None,
    )


def run():
    x, components = plain_problem()
    race_steps("EM steps", x, None, components, {"scikit-learn": scikit_learn})
    x, rng = gaussian_problem(harness.rows(20_000), 4, 8).x, np.random.default_rng(1)
    roots = rng.normal(size=(len(x), 4, 4)).astype(np.float32) * 0.2
    race_steps("deconvolution steps", x, roots @ roots.mT, 8, {"astroML": astroml, "pyGMMis": pygmmis})
    for shape in harness.cases([(5, 8), (26, 8), (10, 2)]):
        race_scoring(*shape)
