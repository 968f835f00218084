"""Decisions with binary and categorical features"""

from functools import partial

import numpy as np

import bayes_jax as bj
from benchmarks import harness, peers

ROWS, CLASSES, TRAIN_ROWS = 2**20, 10, 20_000


def codes_and_classes(features, values):
    rng = np.random.default_rng(0)
    edges = rng.dirichlet(np.full(values, 5.0), (CLASSES, features)).cumsum(axis=-1)
    y = rng.integers(CLASSES, size=ROWS)
    levels = rng.random((ROWS, features), np.float32)
    return sum((levels > np.float32(edges[..., value])[y]).astype(np.uint8) for value in range(values - 1)), y


def scikit_learn(name, x, y, **options):
    from sklearn import naive_bayes

    return partial(getattr(naive_bayes, name)(**options).fit(x[:TRAIN_ROWS], y[:TRAIN_ROWS]).predict, x)


def run():
    for features, values, fit, peer, options, dtypes in (
        (128, 2, bj.fit_bernoulli, "BernoulliNB", {"binarize": None}, (np.float32, np.uint8)),
        (32, 8, bj.fit_categorical, "CategoricalNB", {}, (np.int32, np.uint8)),
    ):
        codes, y = codes_and_classes(features, values)
        model = fit(codes[:TRAIN_ROWS], y[:TRAIN_ROWS])
        for dtype in dtypes:
            x = codes.astype(dtype)
            harness.race(
                f"{ROWS:,} rows x {features} features of {values} values x {CLASSES} classes, {x.dtype}",
                {
                    "bayes_jax": partial(peers.ours, model, x),
                    f"scikit-learn {peer}": partial(scikit_learn, peer, x, y, **options),
                },
            )
