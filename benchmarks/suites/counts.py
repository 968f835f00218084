"""Decisions and fits with sparse word counts"""

from functools import partial

import numpy as np
from scipy import sparse

from benchmarks import harness, peers

ROWS = 2**20
WORDS = 50_000
WORDS_IN_A_ROW = 100
CLASSES = 20
TRAIN_ROWS = 50_000
BATCH_ROWS = 2**16


def texts_and_classes():
    """Frequencies fall by Zipf's law. A tenth of the words come from a ranking that is the class's own."""
    rng = np.random.default_rng(0)
    rankings = np.stack([rng.permutation(WORDS) for _ in range(CLASSES + 1)]).astype(np.int32)
    y = rng.integers(CLASSES, size=harness.rows(ROWS))
    columns = np.empty((len(y), WORDS_IN_A_ROW), np.int32)
    for start in range(0, len(y), BATCH_ROWS):
        batch_columns = columns[start : start + BATCH_ROWS]
        # The ranks of a row rise, so that few of its words are the same.
        ranks = np.sort((WORDS - WORDS_IN_A_ROW) ** rng.random(batch_columns.shape), axis=1).astype(np.int32)
        sources = np.where(
            rng.random(batch_columns.shape) < 0.1, y[start : start + BATCH_ROWS, None], CLASSES
        )
        batch_columns[:] = rankings[sources, ranks - 1 + np.arange(WORDS_IN_A_ROW)]
    counts = rng.integers(1, 4, columns.size, np.uint8).astype(np.float32)
    starts = np.arange(0, columns.size + 1, WORDS_IN_A_ROW, dtype=np.int32)
    x = sparse.csr_array((counts, columns.ravel(), starts), (len(y), WORDS))
    x.sum_duplicates()
    return x, y


def scikit_learn(x, y, *, fits):
    from sklearn.naive_bayes import MultinomialNB

    if fits:
        return lambda: MultinomialNB().fit(x, y).feature_log_prob_
    return peers.in_chunks(MultinomialNB().fit(x[:TRAIN_ROWS], y[:TRAIN_ROWS]).predict, x)


def ours(x, y, bj, *, fits):
    if fits:
        return lambda: np.log(bj.fit_multinomial(x, y).probabilities)
    return partial(bj.decide, bj.fit_multinomial(x[:TRAIN_ROWS], y[:TRAIN_ROWS]), x)


def run():
    x, y = texts_and_classes()
    shape = f"{len(y):,} sparse rows of {WORDS:,} words, {WORDS_IN_A_ROW} a row, {CLASSES} classes"
    for name, fits in harness.cases((("decisions", False), ("fit", True))):
        harness.race(
            f"multinomial {name}, {shape}",
            {"bayes_jax": partial(ours, x, y, fits=fits)},
            {"scikit-learn MultinomialNB": partial(scikit_learn, x, y, fits=fits)},
            harness.close(1e-3) if fits else harness.same_actions,
        )
