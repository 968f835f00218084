"""Embeddings: 1,000 classes of 768 features, against scikit-learn's fit and NumPy's matmuls"""

from functools import partial

import jax.numpy as jnp
import numpy as np

from benchmarks import harness, peers
from benchmarks.problems import embedding_problem

RANK = 16
LOW_RANK_ROWS = 4096


def one_matmul(model, x):
    means = np.float64(model.means)
    weights = np.linalg.solve(np.float64(model.covariances), means.T)
    bias = np.float32(np.log(model.priors) - (weights.T * means).sum(axis=1) / 2)
    weights = np.float32(weights)

    def decide(x):
        scores = x @ weights
        scores += bias
        return scores.argmax(axis=1)

    return peers.in_chunks(decide, x)


def two_matmuls(model, x):
    means, precisions = np.float64(model.means), 1 / np.float64(model.covariances)
    bias = np.float32(np.log(model.priors) + (np.log(precisions) - precisions * means**2).sum(axis=1) / 2)
    of_squares, of_values = np.float32(-precisions.T / 2), np.float32((precisions * means).T)

    def decide(x):
        scores = np.square(x) @ of_squares
        scores += x @ of_values
        scores += bias
        return scores.argmax(axis=1)

    return peers.in_chunks(decide, x)


def lda(problem):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    return lambda: LinearDiscriminantAnalysis().fit(problem.x_train, problem.y_train).means_


def matmul_rate():
    """NumPy's float32 operations a second, on large square matrices."""
    size = min(4096, harness.rows(4096))
    square = np.ones((size, size), np.float32)
    return 2 * size**3 / min(harness.timed(lambda: square @ square)[0] for _ in range(5))


def run():
    import bayes_jax

    problem = embedding_problem(*((256, 72, 40) if harness.settings.small else (harness.rows(20_000),)))
    x, (_, _, classes) = jnp.asarray(problem.x), problem.shape
    fit = partial(problem.fit, bayes_jax)

    def decide(model, bj, rows=x):
        return partial(bj.decide, model, rows)

    harness.race(
        f"the tied fit of {len(problem.x_train):,} rows",
        {"bayes_jax": lambda bj: lambda: problem.fit(bj, covariance_type="tied").means},
        {"scikit-learn LDA": partial(lda, problem)},
        harness.close(1e-3),
        rounds=2,
    )
    seconds, chosen = harness.timed(lambda: fit(covariance_type="tied", mean_rank="auto"))
    tied = fit(covariance_type="tied")
    right = [np.mean(bayes_jax.decide(model, x) == problem.y) for model in (chosen, tied)]
    print(f'  => mean_rank="auto" takes {seconds:.2f} s, and is {right[0]:.1%} right; None is {right[1]:.1%}')

    for name, model, peer in harness.cases(
        [
            ("tied", tied, one_matmul),
            ("tied, mean_rank=64", fit(covariance_type="tied", mean_rank=min(64, classes - 1)), one_matmul),
            ("diagonal", fit(covariance_type="diag"), two_matmuls),
        ]
    ):
        others = {f"NumPy, {peer.__name__.replace('_', ' ')} and argmax": partial(peer, model, problem.x)}
        harness.race(f"{name}, {problem.title}", {"bayes_jax": partial(decide, model)}, others)
    harness.race(
        f"the best 5 classes, tied, {problem.title}",
        {
            "top_classes": lambda bj: lambda: bj.top_classes(tied, x, 5).indices[:, 0],
            "decide": partial(decide, tied),
        },
    )

    seconds, model = harness.timed(lambda: fit(covariance_type="low_rank", rank=RANK))
    rows = x[:LOW_RANK_ROWS]
    best = harness.race(
        f"low rank {RANK}, {len(rows):,} rows", {"bayes_jax": partial(decide, model, rows=rows)}
    )
    print(f"  => its fit took {seconds:.1f} s")
    rate = 4 * rows.size * classes * RANK / best["bayes_jax"]
    print(f"  => {rate / 1e9:.0f} GFLOP/s, {rate / matmul_rate():.0%} of NumPy's matmul")
