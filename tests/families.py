"""One small model of each family, with rows from it and the answers that other calls must agree with."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import bayes_jax as bj
from bayes_jax._kernels import Calibration
from bayes_jax._validation.stacking import Weighing
from bayes_jax._validation.stacks import Blend

KEY = jax.random.key(0)
ROWS = 256
PRIORS = np.array([0.5, 0.3, 0.2])
MEANS = np.array([[0.0, 0.0], [1.5, 0.5], [0.5, 2.0]])
VARIANCES = np.array([[1.0, 0.8], [0.6, 1.2], [1.1, 0.7]])
LOADINGS = np.array([[[0.5], [0.4]], [[0.3], [-0.5]], [[0.2], [0.6]]])
COVARIANCES = VARIANCES[..., None] * np.eye(2) + LOADINGS @ LOADINGS.mT
TABLE = np.array([[0.7, 0.2, 0.1], [0.15, 0.6, 0.25], [0.2, 0.1, 0.7]])


def _labeled_rows(spread=1.0):
    y = np.arange(ROWS) % 3
    return MEANS[y] + spread * np.random.default_rng(0).normal(size=(ROWS, 2)), y


def _linked_rows():
    x, y = _labeled_rows()
    return x @ np.array([[1.0, 0.7], [0.0, 0.7]]), y


def stack_of(*models):
    """A stack with set weights and curves, which takes no cross-validation."""
    count, log_priors = len(models), np.log(np.asarray(models[0].priors, float))
    biases = np.linspace(-0.2, 0.2, models[0].num_classes)
    curves = [
        Calibration(np.array([0.9 - 0.2 * k, 8.0, np.inf]), k * biases, log_priors) for k in range(count)
    ]
    return Blend(Weighing(np.arange(count), 0.7 / (1 + np.arange(count)), biases, 0.0), curves).model(models)


def _laplace_log_prob(center, row):
    return -(abs(row - center) + jnp.log(2.0)).sum()


def _laplace_sample(center, key):
    return center + jax.random.laplace(key, center.shape)


def _custom(means):
    return bj.custom(_laplace_log_prob, means, PRIORS, num_features=means.shape[1], sample=_laplace_sample)


def _mixture():
    means, covariances = np.stack([MEANS, 1.5 * MEANS - 1], 1), np.stack([COVARIANCES, COVARIANCES[::-1]], 1)
    return bj.gaussian_mixture([[0.6, 0.4]] * 3, means, covariances, PRIORS)


def _independent():
    measured = bj.gaussian(MEANS[:, :1], VARIANCES[:, :1, None], PRIORS)
    return bj.independent([([0], measured), ([1], bj.categorical([TABLE]))])


BUILDERS = {
    "dense": lambda: bj.gaussian(MEANS, COVARIANCES, PRIORS),
    "tied": lambda: bj.gaussian(MEANS, COVARIANCES[0], PRIORS, covariance_type="tied"),
    "diagonal": lambda: bj.gaussian(MEANS, VARIANCES, PRIORS, covariance_type="diag"),
    "low rank": lambda: bj.low_rank_gaussian(MEANS, LOADINGS, VARIANCES, PRIORS),
    "reduced rank": lambda: bj.fit_gaussian(
        *_labeled_rows(), covariance_type="tied", mean_rank=1, priors=PRIORS
    ),
    "mixture": _mixture,
    "Student-t": lambda: bj.student_t(MEANS, COVARIANCES, 6.0, PRIORS),
    "Bernoulli": lambda: bj.bernoulli(TABLE[:, 1:], PRIORS),
    "categorical": lambda: bj.categorical([TABLE, TABLE[:, ::-1]], PRIORS),
    "multinomial": lambda: bj.multinomial([[0.2, 0.8], [0.5, 0.5], [0.75, 0.25]], PRIORS, total=6),
    "Poisson": lambda: bj.poisson(1 + 2 * MEANS, PRIORS),
    "binned": lambda: bj.fit_independent(*_labeled_rows(), binned=True, num_bins=3, priors=PRIORS),
    "tree": lambda: bj.fit_tree(*_linked_rows(), num_bins=3, smoothing=5.0, priors=PRIORS),
    "independent": _independent,
    "custom": lambda: _custom(MEANS),
    "calibrated": lambda: bj.calibrate(case("dense").model, *_labeled_rows(1.3), priors=PRIORS),
    "stack": lambda: stack_of(case("dense").model, case("tree").model),
}
"""Each model has three classes and two features."""


class Case:
    def __init__(self, family):
        self.family = family
        self.model = BUILDERS[family]()
        self.x, self.y = map(np.asarray, bj.sample(self.model, KEY, ROWS))
        self.log_likelihood = np.asarray(bj.log_likelihood(self.model, self.x), float)
        self.joint = self.log_likelihood + np.log(PRIORS)
        self.log_evidence = np.logaddexp.reduce(self.joint, axis=1)
        self.bayes_posterior = np.exp(self.joint - self.log_evidence[:, None])
        self.masses = self.bayes_posterior / self.bayes_posterior.sum(axis=0)
        self.error = 1 - self.bayes_posterior.max(axis=1).mean()
        # The first half of the rows lack their second feature.
        self.gappy = np.where((np.arange(ROWS) < ROWS // 2)[:, None] & [False, True], np.nan, self.x)

    @functools.cached_property
    def posterior(self):
        """It is `bayes_posterior`, unless the model is calibrated."""
        return np.exp(np.asarray(bj.log_posterior(self.model, self.x), float))

    @functools.cached_property
    def gappy_log_likelihood(self):
        return np.asarray(bj.log_likelihood(self.model, self.gappy, missing=True), float)

    @functools.cached_property
    def line(self):
        """The model of the first feature alone."""
        return _custom(MEANS[:, :1]) if self.family == "custom" else bj.marginalize(self.model, [0])

    def on_first_block(self, noise):
        return [noise] + [None] * (len(self.model.blocks) - 1)

    def overlap(self, beta, first, second):
        """Estimates `∫ p_first^β p_second^(1-β)` from the rows."""
        return (self.masses[:, first] ** beta * self.masses[:, second] ** (1 - beta)).sum()

    def rates(self, chosen):
        """Estimates each class's chance of the rows that are `chosen`."""
        return self.masses[chosen].sum(axis=0)


case = functools.cache(Case)
