"""What a loss matrix, a reject option and further outputs cost over the most probable class"""

from functools import partial

import numpy as np

import bayes_jax as bj
from benchmarks import harness, peers
from benchmarks.problems import SHAPES, gaussian_problem


def run():
    for rows, features, classes in SHAPES:
        problem = gaussian_problem(rows, features, classes)
        ours = partial(peers.ours, bj.fit_gaussian(problem.x_train, problem.y_train), problem.x)
        loss = np.random.default_rng(0).uniform(1, 3, (classes, classes)) * (1 - np.eye(classes))
        rule = bj.min_risk(loss, reject_cost=0.3)
        contenders = {
            "decide": ours,
            "decide, loss and reject": partial(ours, rule),
            "classify, loss and reject": partial(ours, rule, function=bj.classify),
            "posterior": partial(ours, function=bj.posterior),
        }
        harness.race(problem.title, contenders, agree=None)
