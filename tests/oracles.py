"""Random problems, and their answers from SciPy in float64."""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from scipy import special, stats

import bayes_jax as bj

TYPES = ["full", "tied", "diag", "tied_diag", "spherical", "tied_spherical"]


def random_covariance(rng, features, condition=10.0):
    rotation = np.linalg.qr(rng.normal(size=(features, features)))[0]
    return (rotation * np.geomspace(condition**-0.5, condition**0.5, features)) @ rotation.T


def densify(covariances, covariance_type, classes, features):
    values = np.asarray(covariances, np.float64)
    if covariance_type.startswith("tied"):
        values = np.stack([values] * classes)
    return values if values.ndim == 3 else np.stack([np.eye(features) * value for value in values])


class Truth(NamedTuple):
    means: np.ndarray
    covariances: np.ndarray
    priors: np.ndarray
    covariance_type: str = "full"

    @property
    def dense(self):
        return densify(self.covariances, self.covariance_type, *self.means.shape)

    def model(self, **options):
        return bj.gaussian(*self[:3], covariance_type=self.covariance_type, **options)

    def rows(self, rng, count):
        y = rng.integers(len(self.means), size=count)
        white = rng.normal(size=(count, self.means.shape[1]))
        return self.means[y] + np.einsum("nij,nj->ni", np.linalg.cholesky(self.dense)[y], white), y

    def log_likelihood(self, x):
        x = np.asarray(x, np.float64)
        densities = [
            stats.multivariate_normal(mean, stats.Covariance.from_cholesky(np.linalg.cholesky(covariance)))
            for mean, covariance in zip(self.means, self.dense, strict=True)
        ]
        return np.stack([density.logpdf(x).reshape(x.shape[:-1]) for density in densities], axis=-1)

    def partial_log_likelihood(self, x, noise=0.0):
        """Row by row, from the visible block of each covariance plus that row's noise covariance."""
        x, result = np.asarray(x, np.float64), np.zeros((len(x), len(self.means)))
        for row, extra, scores in zip(
            x, np.broadcast_to(noise, (len(x), *self.dense.shape[1:])), result, strict=True
        ):
            if (seen := ~np.isnan(row)).any():
                block = (self.dense + extra)[:, seen][:, :, seen]
                scores[:] = Truth(self.means[:, seen], block, self.priors).log_likelihood(row[seen])
        return result

    def partial_posterior(self, x, noise=0.0):
        return special.softmax(self.partial_log_likelihood(x, noise) + np.log(self.priors), axis=-1)

    def posterior(self, x, priors=None):
        with np.errstate(divide="ignore"):
            joint = self.log_likelihood(x) + np.log(self.priors if priors is None else priors)
        return special.softmax(joint, axis=-1)


def random_truth(rng, covariance_type="full", classes=3, features=4, condition=10.0, spread=2.0):
    dense = np.stack(
        [random_covariance(rng, features, condition) * rng.uniform(0.7, 1.4) for _ in range(classes)]
    )
    variances = np.einsum("cii->ci", dense)
    by_type = {"full": dense, "tied": dense, "diag": variances, "spherical": variances.mean(axis=1)}
    covariances = by_type[covariance_type.removeprefix("tied_")]
    return Truth(
        rng.normal(size=(classes, features)) * spread / np.sqrt(features),
        covariances[0] if covariance_type.startswith("tied") else covariances,
        rng.dirichlet(np.full(classes, 5.0)),
        covariance_type,
    )


class Mixtures(NamedTuple):
    """Mixtures, answered from SciPy's density of each component."""

    proportions: np.ndarray
    components: Truth
    priors: np.ndarray

    def model(self, **options):
        shape, (means, covariances, _, kind) = self.proportions.shape, self.components
        if not kind.startswith("tied"):
            covariances = covariances.reshape(shape + covariances.shape[1:])
        arguments = self.proportions, means.reshape(*shape, -1), covariances, self.priors
        return bj.gaussian_mixture(*arguments, covariance_type=kind, **options)

    def rows(self, rng, count):
        weights = (self.priors[:, None] * self.proportions).ravel()
        chosen = rng.choice(len(weights), count, p=weights)
        white = rng.normal(size=(count, self.components.means.shape[1], 1))
        x = (
            self.components.means[chosen]
            + (np.linalg.cholesky(self.components.dense)[chosen] @ white)[..., 0]
        )
        return x, chosen // self.proportions.shape[1]

    def mix(self, log_densities):
        by_class = log_densities.reshape(len(log_densities), *self.proportions.shape)
        return special.logsumexp(by_class, axis=2, b=self.proportions[None])

    def log_likelihood(self, x, noise=None):
        if noise is None and not np.isnan(x).any():
            return self.mix(self.components.log_likelihood(x))
        return self.mix(self.components.partial_log_likelihood(x, 0.0 if noise is None else noise))

    def posterior(self, x, noise=None):
        return special.softmax(self.log_likelihood(x, noise) + np.log(self.priors), axis=1)


def random_mixtures(rng, covariance_type="full", classes=3, features=4, spread=3.0):
    """Each class has two components, but the last has one and padding."""
    proportions = rng.dirichlet([5, 5], classes)
    proportions[-1] = 0, 1
    components = random_truth(rng, covariance_type, 2 * classes, features, spread=spread)
    return Mixtures(proportions, components, rng.dirichlet(np.full(classes, 5.0)))


def with_gaps(rng, x):
    """Rows range from whole to empty."""
    return np.where(rng.random(x.shape) < np.linspace(0, 1, len(x))[rng.permutation(len(x)), None], np.nan, x)


def stack(trees):
    return jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *trees)


def all_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def directional_difference(function, point, direction, step=1e-5):
    """The central difference of `function(*point)` along `direction`."""
    ahead, behind = ([p + sign * step * d for p, d in zip(point, direction, strict=True)] for sign in (1, -1))
    return (function(*ahead) - function(*behind)) / (2 * step)


def reference_cases(*kinds):
    """Parametrizes a test over the `(inputs, expected)` of answers computed to 32 digits with mpmath."""
    cases = json.loads(Path(__file__).with_name("reference_values.json").read_text())
    chosen = {
        name: (case["inputs"], case["expected"]) for name, case in cases.items() if case["kind"] in kinds
    }
    assert chosen
    return pytest.mark.parametrize(("inputs", "expected"), chosen.values(), ids=chosen)


def reference_truth(inputs):
    return Truth(*(np.array(inputs[name], float) for name in ("means", "covariances", "priors")))


def gx2_error(truth):
    """The two-class error from the generalized chi-square distribution of the discriminant."""
    import gx2

    boundary = gx2.norm_class_opt_bd(
        truth.means[0], truth.dense[0], truth.means[1], truth.dense[1], p0=truth.priors[0], p1=truth.priors[1]
    )
    errors = [
        gx2.cdf(0, *gx2.norm_quad_to_gx2_params(truth.means[c], truth.dense[c], boundary), side=side)
        for c, side in enumerate(("lower", "upper"))
    ]
    return truth.priors @ errors


class Tables(NamedTuple):
    """Independent discrete features, answered by listing every outcome."""

    tables: list
    priors: np.ndarray
    binary: bool = False

    def model(self, **options):
        if self.binary:
            return bj.bernoulli(
                np.stack([table[:, 1] for table in self.tables], axis=1), self.priors, **options
            )
        return bj.categorical(self.tables, self.priors, **options)

    @property
    def outcomes(self):
        return np.array(list(itertools.product(*(range(table.shape[1]) for table in self.tables))))

    @property
    def masses(self):
        """`(outcomes, classes)`."""
        return np.prod(
            [table[:, codes].T for table, codes in zip(self.tables, self.outcomes.T, strict=True)], axis=0
        )

    def rows(self, rng, count):
        y = rng.integers(len(self.priors), size=count)
        chosen = (self.masses.cumsum(axis=0)[:-1, y] < rng.random(count)).sum(axis=0)
        return self.outcomes[chosen].astype(float), y

    def likelihood(self, x, flip=0.0):
        """Sums over every true row that could have been seen as each row of `x`."""
        sizes = np.array([table.shape[1] for table in self.tables])
        x, flip = x[:, None], np.broadcast_to(flip, x.shape)[:, None]
        channel = np.where(x == self.outcomes, 1 - flip, flip / (sizes - 1))
        return np.where(np.isnan(x), 1, channel).prod(axis=-1) @ self.masses

    def posterior(self, x, flip=0.0, priors=None):
        return normalized(self.likelihood(x, flip) * (self.priors if priors is None else priors))


def random_tables(rng, sizes=(3, 2, 5, 4), classes=3):
    tables = [rng.dirichlet(np.full(size, 2.0), classes) for size in sizes]
    return Tables(tables, rng.dirichlet(np.full(classes, 5.0)), set(sizes) == {2})


def normalized(joint):
    return joint / joint.sum(axis=-1, keepdims=True)


def as_effective_rows(weights, y):
    """Survey statisticians' rule: no class has fewer than its rows over its weights' design effect."""
    by_class = [weights[y == c] for c in np.unique(y)]
    return weights * max(len(part) / (1 + stats.variation(part) ** 2) / part.sum() for part in by_class)
