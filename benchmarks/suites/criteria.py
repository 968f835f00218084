"""ROC curves in float64, and confusion matrices"""

import warnings
from functools import partial

import jax
import numpy as np

import bayes_jax as bj
from benchmarks import harness
from benchmarks.problems import gaussian_problem


def gx2_curve(model, rates, thresholds=None):
    import gx2

    means, covariances = np.asarray(model.means), np.asarray(model.covariances)

    def curve():
        boundary = gx2.norm_class_opt_bd(means[1], covariances[1], means[0], covariances[0])
        forms = [gx2.norm_quad_to_gx2_params(means[c], covariances[c], boundary) for c in (0, 1)]
        with warnings.catch_warnings(action="ignore"):
            cuts = gx2.inv(rates, *forms[0], side="upper") if thresholds is None else thresholds
            return [gx2.cdf(cuts, *form, side="upper") for form in forms]

    return curve


def confusion_matrix(actions, y):
    from sklearn import metrics

    return lambda: metrics.confusion_matrix(y, actions).T


def run():
    with jax.enable_x64(True):
        problem = gaussian_problem(2, 10, 2)
        model = bj.fit_gaussian(problem.x_train.astype(float), problem.y_train)
        rates = np.linspace(1e-3, 0.999, 200)

        def curve():
            result = bj.roc(model, false_alarm=rates)
            return [result.false_alarm, result.detection]

        thresholds = np.asarray(bj.roc(model, false_alarm=rates).thresholds)
        harness.race(
            "200-point ROC, 10 features, unequal covariances",
            {
                "bayes_jax": lambda: curve,
                "gx2": partial(gx2_curve, model, rates),
                "gx2, given the thresholds": partial(gx2_curve, model, rates, thresholds),
            },
            harness.close(1e-5),
        )
    actions, y = np.random.default_rng(0).integers(10, size=(2, 10**7), dtype=np.int32)
    harness.race(
        "evaluate, 10,000,000 rows x 10 classes",
        {
            "bayes_jax": lambda: lambda: bj.evaluate(actions, y, num_classes=10).counts[:10],
            "scikit-learn": partial(confusion_matrix, actions, y),
        },
        np.array_equal,
    )
