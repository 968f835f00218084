"""The part of the conformance table that holds the operations on pairs of classes, and their derivatives."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from bayes_jax import _kernels as kernels
from bayes_jax._kernels.dispatch.primitive import dispatch
from bayes_jax._kernels.operands import PairList
from bayes_jax._kernels.operations import PAIR_UNION, Call
from tests.conformance import Case, Trial


@jax.jit
def answers(classes, log_priors, index, beta, log_odds, cotangents):
    k, pull_back = jax.vjp(functools.partial(kernels.pair_exponents, index), beta, classes)
    best = kernels.pair_best_betas(index, log_odds, classes)
    # This is the call behind the gradient of `pair_log_union`, which makes it only for the CPU kernels.
    weighted = dataclasses.replace(classes, log_priors=log_priors)
    of_union = dispatch(Call(PAIR_UNION, PairList(index, beta), weighted, None))
    of_beta, of_classes = pull_back(cotangents / len(index) ** 0.5)
    found = {"k": k, "best β": best.beta, "best k": best.k, "converged": jnp.float32(best.converged)}
    found |= {"of beta": of_beta, "of means": of_classes.means, "of factors": of_classes.factors}
    return found | {f"union {name}": values for name, values in of_union.items()}


def without_units(name, values, factors):
    """Takes a gradient to each class's whitened coordinates."""
    values, factors = np.asarray(values), np.tril(np.float64(factors))
    if name.endswith("means"):
        return np.linalg.solve(factors.mT, np.float64(values)[..., None]).astype(values.dtype)
    if name.endswith("factors"):
        return (np.tril(values @ factors.mT) + np.triu(values, 1)).astype(values.dtype)
    return values


def _pairs(case, rng):
    classes, features = case.classes, case.features
    # They make several tasks on a CPU and several blocks on a GPU, and end within a vector.
    count = 203 if features < 16 else 19
    means = rng.normal(size=(classes, features)) * 2 / features**0.5
    roots = np.eye(features) + np.tril(rng.normal(size=(classes, features, features))) * 0.3 / features**0.5
    # The last class is in no pair, and the last pair is padding.
    index = np.int32([rng.permutation(classes - 1)[:2] for _ in range(count)])
    index[-1] = 2
    beta = np.append([0, 1, 0.5], rng.random(count - 3))
    log_odds = np.append([np.inf, -np.inf, 0], rng.normal(size=count - 3) * np.geomspace(0.01, 30, count - 3))
    cotangents = rng.normal(size=count) * (rng.random(count) < 0.9) * (np.arange(count) // 64 != 1)
    log_priors = np.append(-np.inf, -3 * rng.random(classes - 1))
    # Training may flip the sign of a row, and fill the upper triangle.
    signs, unread = rng.choice([-1, 1], (classes, features, 1)), np.triu(np.ones((features, features)), 1)

    def trial(
        name,
        means=means,
        roots=roots,
        beta=beta,
        log_odds=log_odds,
        log_priors=log_priors,
        tolerance=3e-5,
        only=None,
    ):
        factors = (np.tril(np.linalg.inv(roots)) * signs + unread).astype(case.dtype)
        given = kernels.FactoredClasses(means.astype(case.dtype), factors)
        rows = [values.astype(case.dtype) for values in (beta, log_odds, cotangents)]
        operands = jax.device_put((given, log_priors.astype(case.dtype), index, *rows))

        def compute():
            found = answers(*operands)
            return {name: without_units(name, found[name], factors) for name in only or found}

        return Trial(name, compute, tolerance)

    yield trial("any β and priors")
    yield trial("no possible class", log_priors=log_priors - np.inf, beta=beta.clip(0.01, 0.99))
    first = [0] * classes
    yield trial("equal classes", means[first], roots[first])
    nearly = means[first] + means / 1e3, roots[first] + np.tril(roots - 1) / 1e3
    yield trial("nearly equal classes", *nearly, log_odds=np.where(log_odds == 0, 1, log_odds))
    units = np.resize([2e-19, 3e19, 1e-27, 1e27], features)
    yield trial("extreme units", means * units, roots * units[:, None])
    used = np.arange(features) > 0
    yield trial("a constant column", means * used, np.where(np.outer(used, used), roots, np.eye(features)))
    yield trial("distant classes", means * 100, tolerance=2e-3)
    widths = np.geomspace(1, 300, classes)[:, None, None]
    yield trial("narrow and wide classes", roots=roots * widths, beta=beta.clip(0.01, 0.99), tolerance=2e-3)
    rotation = np.linalg.qr(rng.normal(size=(features, features)))[0]
    shared = np.linalg.cholesky(rotation * np.geomspace(1, 1e-5, features) @ rotation.T)
    yield trial("ill-conditioned classes", means @ shared.T, shared @ roots, tolerance=2e-3)
    invalid = np.where(np.arange(classes)[:, None] == 1, np.nan, means)
    yield trial("an invalid class", invalid, only=("k", "best β", "best k", "converged", "union log_sum"))


CASES = {
    "pairs, few features": Case(_pairs, 7, 4),
    "pairs, one feature": Case(_pairs, 7, 1, plans=()),
    "pairs, float64": Case(_pairs, 7, 13, dtype=np.float64),
    "pairs, many features": Case(_pairs, 7, 31, plans=()),
}
GPU_CASES = {name: case for name, case in CASES.items() if case.dtype is np.float32}
