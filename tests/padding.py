"""Gives Gaussian problems of different sizes one shape, so that they share a compiled program."""

import numpy as np

from tests.oracles import Truth


def padded(truth, features=10):
    """Adds independent standard normal features to every class, which changes no likelihood ratio."""
    classes, width = truth.means.shape
    covariances = np.tile(np.eye(features), (classes, 1, 1))
    covariances[:, :width, :width] = truth.dense
    return Truth(np.pad(truth.means, ((0, 0), (0, features - width))), covariances, truth.priors)
