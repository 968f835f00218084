"""Every public call on a small and a large input: its first call, and its warm time against its floor"""

import contextlib
import io
import tempfile
import warnings
from functools import partial

import jax
import numpy as np

import bayes_jax as bj
from benchmarks import floor, harness
from benchmarks.problems import gaussian_problem

SMALL, LARGE = (1_009, 7, 3), (1_000_003, 16, 10)
KEY = jax.random.key(0)
NOT_TIMED = {
    "Model",
    "Noise",
    "Rule",
    "INVALID",
    "OUTLIER",
    "REJECT",
    "kernel_info",
    "kernels",
    "custom",
    "custom_noise",
}
"""These do no work of their own."""


def calls_on_rows(problem, model):
    """Each has the fraction of the rows that it gets, and a function of those rows and their classes."""
    classes = model.num_classes
    gappy = np.where(np.random.default_rng(0).random(problem.x.shape) < 0.1, np.float32(np.nan), problem.x)
    counts = np.float32(np.abs(problem.x).round())
    flags = np.float32(problem.x > 0)
    scores, actions = np.asarray(bj.log_posterior(model, problem.x)), np.asarray(bj.decide(model, problem.x))
    rule, loss = bj.min_risk(reject_cost=0.3), bj.zero_one_loss(classes)
    two = bj.select_classes(problem.fit(bj, covariance_type="tied"), [0, 1])
    tree = bj.fit_tree(problem.x_train, problem.y_train, num_bins=8, smoothing=20.0)
    noise = bj.gaussian_noise(0.3)

    def scoring(function, fraction=1, rows=problem.x, fitted=model, **options):
        return fraction, lambda n: partial(function, fitted, rows[:n], **options)

    def labeled(function, fraction=1, rows=problem.x, *more, **options):
        return fraction, lambda n: partial(function, rows[:n], problem.y[:n], *more, **options)

    def on(function, values, fraction=1):
        return fraction, lambda n: partial(function, values[:n])

    plain = (
        "decide",
        "classify",
        "posterior",
        "log_posterior",
        "log_likelihood",
        "log_discriminant",
        "log_evidence",
    )
    return {name: scoring(getattr(bj, name)) for name in (*plain, "squared_mahalanobis")} | {
        "decide, missing=True with no gap": scoring(bj.decide, missing=True),
        "decide, 10% gaps": scoring(bj.decide, rows=gappy, missing=True),
        "decide, a tree": scoring(bj.decide, fitted=tree),
        "decide, a tree with 10% gaps": scoring(bj.decide, 16, gappy, tree, missing=True),
        "top_classes": scoring(bj.top_classes, k=2),
        "stream": on(lambda x: [len(part.action) for part in bj.stream(model, x)], problem.x),
        "impute": scoring(bj.impute, 4, gappy),
        "weight_of_evidence": scoring(bj.weight_of_evidence, 4),
        "value_of_information": scoring(bj.value_of_information, 256, gappy),
        "sample_features": scoring(bj.sample_features, 64, gappy, key=KEY, num_samples=8),
        "marginal_log_posterior": on(
            lambda x: bj.marginal_log_posterior(first_columns, model, x, KEY, num_samples=8), gappy, 64
        ),
        "monte_carlo_posterior": scoring(bj.monte_carlo_posterior, 256, noise=noise, key=KEY, num_samples=64),
        "probit_posterior": scoring(bj.probit_posterior, fitted=two, noise=noise),
        "sample": (1, lambda n: partial(bj.sample, model, KEY, n)),
        "fit_gaussian": labeled(bj.fit_gaussian),
        "fit_gaussian, 10% gaps": labeled(bj.fit_gaussian, 16, gappy, missing=True),
        "fit_mixture": labeled(bj.fit_mixture, 16, problem.x, 2, KEY, max_steps=10),
        "fit_predictive": labeled(bj.fit_predictive),
        "fit_independent": labeled(bj.fit_independent, 4, binned=[0, 1]),
        "fit_tree": labeled(bj.fit_tree, 8),
        "fit_bernoulli": labeled(bj.fit_bernoulli, 1, flags),
        "fit_categorical": labeled(bj.fit_categorical, 1, counts),
        "fit_poisson": labeled(bj.fit_poisson, 1, counts),
        "fit_multinomial": labeled(bj.fit_multinomial, 1, counts),
        "fit_best": labeled(bj.fit_best, 256, problem.x, KEY),
        "fine_tune": labeled(partial(bj.fine_tune, model), 16, problem.x, KEY, max_steps=100),
        "moments": labeled(bj.moments, 1, problem.x, classes),
        "add_classes": on(lambda x: bj.add_classes(model, x, np.full(len(x), classes), None), problem.x),
        "cross_validate": labeled(partial(bj.cross_validate, bj.fit_gaussian), 4, problem.x, KEY),
        "calibrate": labeled(partial(bj.calibrate, model)),
        "fit_calibration": labeled(bj.fit_calibration, 1, scores),
        "fit_prediction_sets": labeled(bj.fit_prediction_sets, 1, scores),
        "evaluate_posterior": labeled(bj.evaluate_posterior, 1, scores),
        "reject_curve": labeled(bj.reject_curve, 1, scores),
        "tune_reject": labeled(bj.tune_reject, 1, scores, max_rate=0.1),
        "estimate_priors": on(lambda logs: bj.estimate_priors(logs, model.priors), scores),
        "apply_rule": on(partial(bj.apply_rule, rule), scores),
        "conditional_risk": on(partial(bj.conditional_risk, loss), scores),
        "evaluate": labeled(bj.evaluate, 1, actions, num_classes=classes),
        "empirical_roc": (1, lambda n: partial(bj.empirical_roc, scores[:n, 0], problem.y[:n] == 0)),
        "neyman_pearson_threshold": on(lambda null: bj.neyman_pearson_threshold(null, 0.05), scores[:, 0]),
        "to_labels": on(partial(bj.to_labels, model), actions),
    }


def first_columns(x):
    return x[:, :3]


def calls_of_front_ends(problem, folder):
    import pandas as pd

    from bayes_jax._cli.main import main
    from bayes_jax.sklearn import BayesClassifier

    table = pd.DataFrame(problem.x).add_prefix("x").assign(y=problem.y)
    table.to_parquet(f"{folder}/rows.parquet")
    estimator = BayesClassifier().fit(problem.x_train, problem.y_train)

    def command(line):
        with (
            contextlib.chdir(folder),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            assert main(line.split()) == 0

    calls = {
        "the estimator's fit": lambda: BayesClassifier().fit(problem.x, problem.y).model_,
        "the estimator's predict": partial(estimator.predict, problem.x),
        "the estimator's predict_proba": partial(estimator.predict_proba, problem.x),
        "open_table, and a fit": lambda: bj.fit_gaussian(bj.open_table(f"{folder}/rows.parquet"), "y"),
        "bayes-jax fit": partial(command, "fit rows.parquet --label y -o model.npz"),
        "bayes-jax score": partial(command, "score model.npz rows.parquet -o out.parquet"),
        "bayes-jax report": partial(command, "report model.npz rows.parquet --label y"),
    }
    return {name: (1, lambda _, call=call: call) for name, call in calls.items()}


def calls_on_models(problem, model, folder):
    means, covariances = np.asarray(model.means), np.asarray(model.covariances)
    classes, features = means.shape
    shares = np.abs(means) / np.abs(means).sum(axis=1, keepdims=True)
    two, line = bj.select_classes(model, [0, 1]), bj.marginalize(model, [0])
    tied = problem.fit(bj, covariance_type="tied")
    found, path = bj.moments(problem.x_train, problem.y_train, classes), f"{folder}/saved.npz"
    loss, sampled = bj.zero_one_loss(classes), {"key": KEY, "num_samples": 10_000}
    arguments = {
        "gaussian": (means, covariances),
        "gaussian_from_cholesky": (means, np.linalg.cholesky(covariances)),
        "low_rank_gaussian": (means, covariances[..., :2], shares + 1),
        "gaussian_mixture": (np.ones((classes, 1)), means[:, None], covariances[:, None]),
        "student_t": (means, covariances, 5.0),
        "bernoulli": (shares,),
        "categorical": ([shares],),
        "multinomial": (shares,),
        "poisson": (shares,),
        "independent": ([([0], line), ([1], line)],),
        "merge_moments": (found, found),
        "gaussian_from_moments": (found,),
        "marginalize": (model, [0, 1]),
        "project": (model, np.eye(features, 2)),
        "select_classes": (model, [0, 1]),
        "with_priors": (model, np.asarray(model.priors)),
        "add_noise": (model, bj.gaussian_noise(0.3)),
        "save": (path, model),
        "load": (path,),
        "load_rule": (path,),
        "min_risk": (loss,),
        "zero_one_loss": (classes,),
        "likelihood_ratio_threshold": (bj.zero_one_loss(2), [0.5, 0.5]),
        "error_from_d_prime": (1.0,),
        "chernoff_k": (two, 0.3),
        "neyman_pearson": (two, 0.05),
        "decision_regions_1d": (line,),
        "d_prime": (bj.select_classes(tied, [0, 1]),),
        "optimize_projection": (model, 2),
        "select_features": (model, 2),
        "ellipsoid_volume": (model, 1.0),
    }
    arguments |= dict.fromkeys(("gaussian_noise", "laplace_noise", "uniform_noise", "flip_noise"), (0.3,))
    arguments |= dict.fromkeys(("error_bounds", "discriminant_coefficients", "principal_axes"), (model,))
    pairs = "bhattacharyya_bound", "bhattacharyya_distance", "chernoff_bound", "chernoff_information", "roc"
    arguments |= dict.fromkeys((*pairs, "decision_boundary"), (two,))
    return {name: partial(getattr(bj, name), *given) for name, given in arguments.items()} | {
        "whitening": partial(bj.whitening, tied),
        "student_t_noise": partial(bj.student_t_noise, 0.3, 5.0),
        "reject_interval": partial(bj.reject_interval, bj.zero_one_loss(2), 0.2),
        "bayes_error": partial(bj.bayes_error, model, **sampled),
        "expected_performance": partial(bj.expected_performance, model, **sampled),
        "constrained_risk": partial(bj.constrained_risk, model, None, 0, 0.05, **sampled),
        "minimax": partial(bj.minimax, model, **sampled),
    }


def first_and_warm(call):
    first = harness.timed(call)[0]
    warm = harness.timed(call)[0]
    return first, min([warm, *(harness.timed(call)[0] for _ in range(min(20, int(0.3 / warm))))])


def measure(shape):
    """For each call: its rows, its first and its warm time, and the floor of deciding as many rows."""
    problem = gaussian_problem(max(SMALL[0], harness.rows(shape[0])), *shape[1:])
    model, (operation_rate, byte_rate) = problem.fit(bj), floor.rates()
    least = max(problem.operations() / operation_rate, problem.moved / byte_rate) / len(problem.x)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for name, (fraction, build) in (
            calls_on_rows(problem, model) | calls_of_front_ends(problem, folder)
        ).items():
            rows = max(SMALL[0], len(problem.x) // fraction)
            yield name, (rows, *first_and_warm(build(rows)), rows * least)
        for name, call in calls_on_models(problem, model, folder).items():
            yield name, (0, *first_and_warm(call), 0)


def run():
    small, large = dict(measure(SMALL)), dict(measure(LARGE))
    print(
        "\nSmall: {:,} x {} x {}. Large: up to {:,} x {} x {}. NumPy rows; one process.".format(
            *SMALL, *LARGE
        )
    )
    print(
        "\n| call | small: first s | warm ms | large: first s | warm ms | million rows a second | times "
        "`decide`'s floor |"
    )
    print("|---" * 7 + "|")
    for name, (rows, first, warm, least) in sorted(
        large.items(), key=lambda item: -item[1][2] / (item[1][3] or 1e9)
    ):
        times = (f"{first:.2f} | {1e3 * warm:.3g}" for first, warm in (small[name][1:3], (first, warm)))
        print(
            f"| {name} | {' | '.join(times)} | "
            + (f"{rows / warm / 1e6:.3g} | {warm / least:,.1f} |" if rows else "| |")
        )
    print(
        "\nNot timed:",
        ", ".join(sorted(set(bj.__all__) - {name.split(",")[0] for name in large} - NOT_TIMED)),
    )
