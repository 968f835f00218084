"""Decisions with tied and diagonal covariances, float32"""

from functools import partial

from benchmarks import floor, harness, peers
from benchmarks.problems import SHAPES, gaussian_problem


def scikit_learn(problem, covariance_type):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.naive_bayes import GaussianNB

    estimator = LinearDiscriminantAnalysis() if covariance_type == "tied" else GaussianNB()
    return peers.in_chunks(estimator.fit(problem.x_train, problem.y_train).predict, problem.x)


def run():
    for rows, features, classes in harness.cases(SHAPES):
        problem = gaussian_problem(harness.rows(rows), features, classes)
        for covariance_type, peer in (("tied", "LDA"), ("diag", "GaussianNB")):
            best = harness.race(
                f"{covariance_type}: {problem.title}",
                {"bayes_jax": partial(peers.ours, problem, covariance_type=covariance_type)},
                {f"scikit-learn {peer}": partial(scikit_learn, problem, covariance_type)},
            )
            floor.report(
                best["bayes_jax"], operations=problem.operations(covariance_type), moved=problem.moved
            )
