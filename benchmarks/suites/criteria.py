"""ROC curves in float64, and confusion matrices"""

import warnings
from functools import partial
from operator import attrgetter

import jax
import numpy as np

import bayes_jax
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
        problem = problem._replace(x_train=problem.x_train.astype(float))
        rates = np.linspace(1e-3, 0.999, 200)

        def ours(bj):
            model = problem.fit(bj)
            return lambda: attrgetter("false_alarm", "detection")(bj.roc(model, false_alarm=rates))

        model = problem.fit(bayes_jax)
        harness.race(
            "200-point ROC, 10 features, unequal covariances",
            {"bayes_jax": ours},
            {
                "gx2": partial(gx2_curve, model, rates),
                "gx2, given the thresholds": lambda: gx2_curve(
                    model, rates, np.asarray(bayes_jax.roc(model, false_alarm=rates).thresholds)
                ),
            },
            harness.close(1e-5),
        )
    actions, y = np.random.default_rng(0).integers(10, size=(2, harness.rows(10**7)), dtype=np.int32)
    harness.race(
        f"evaluate, {len(y):,} rows x 10 classes",
        {"bayes_jax": lambda bj: lambda: bj.evaluate(actions, y, num_classes=10).counts[:10]},
        {"scikit-learn": partial(confusion_matrix, actions, y)},
        np.array_equal,
    )
