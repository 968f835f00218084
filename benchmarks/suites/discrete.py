"""Decisions with binary and categorical features"""

from functools import partial

import jax.numpy as jnp
import numpy as np

from benchmarks import floor, harness, peers

ROWS = 2**20
CLASSES = 10
TRAIN_ROWS = 20_000


def codes_and_classes(features, values):
    rng = np.random.default_rng(0)
    edges = rng.dirichlet(np.full(values, 5.0), (CLASSES, features)).cumsum(axis=-1)
    y = rng.integers(CLASSES, size=harness.rows(ROWS))
    levels = rng.random((len(y), features), np.float32)
    return sum((levels > np.float32(edges[..., value])[y]).astype(np.uint8) for value in range(values - 1)), y


def scikit_learn(name, x, y, **options):
    from sklearn import naive_bayes

    return peers.in_chunks(
        getattr(naive_bayes, name)(**options).fit(x[:TRAIN_ROWS], y[:TRAIN_ROWS]).predict, x
    )


def ours(fit, x, y, bj):
    return partial(bj.decide, getattr(bj, fit)(x[:TRAIN_ROWS], y[:TRAIN_ROWS]), jnp.asarray(x))


def run():
    for features, values, fit, peer, options, dtypes in (
        (128, 2, "fit_bernoulli", "BernoulliNB", {"binarize": None}, (np.float32, np.uint8)),
        (32, 8, "fit_categorical", "CategoricalNB", {}, (np.int32, np.uint8)),
    ):
        codes, y = codes_and_classes(features, values)
        for dtype in harness.cases(dtypes):
            x = codes.astype(dtype)
            best = harness.race(
                f"{len(x):,} rows x {features} features of {values} values x {CLASSES} classes, {x.dtype}",
                {"bayes_jax": partial(ours, fit, x, y)},
                {f"scikit-learn {peer}": partial(scikit_learn, peer, x, y, **options)},
            )
            floor.report(best["bayes_jax"], operations=2 * CLASSES * x.size, moved=x.nbytes + 4 * len(x))
