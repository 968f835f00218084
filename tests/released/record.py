"""Records a release: `python tests/released/record.py` writes a folder named for the imported version.

The folder holds the interface, a model file of each kind, and the answers to `QUESTIONS`. Add models and
questions for what a release adds. Never change an old one, since earlier releases have answered it.
"""

import argparse
import dataclasses
import inspect
import json
from functools import partial
from operator import attrgetter
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import bayes_jax as bj
from bayes_jax._cli.arguments import build_parser

DOCUMENTED = {
    bj.Model: "priors labels feature_names categories num_classes num_features "
    "means covariances covariance_type scales df probabilities params "
    "proportions num_components loadings variances mean_rank rates total calibration_priors parents hub",
    bj.Rule: "loss is_randomized action_labels reject_cost min_margin outlier_level",
}
"""The stable attributes. Each model or rule has some of them, and its other attributes are internal."""
ESTIMATOR_METHODS = ("fit", "partial_fit", "predict", "predict_proba", "predict_log_proba", "score")
COVARIANCE_TYPES = ("full", "tied", "diag", "tied_diag", "spherical", "tied_spherical")

# Unlike the newer generators, RandomState gives the same numbers in every release of NumPy.
_random = np.random.RandomState(0)
Y = np.arange(64) % 3
X = np.float32(_random.normal(size=(64, 4)) @ (np.eye(4) + 0.3) * (1 + Y[:, None] / 3) + Y[:, None])
CODES = (_random.randint(2, size=(64, 4)) + Y[:, None] * (_random.rand(64, 4) < 0.7)) % 3
STD = np.float32(_random.uniform(0.1, 1, (8, 4)))
SCORES = np.float32(_random.normal(size=(8, 3)))
FISH = np.array(["bass", "cod", "salmon"])[Y]
TABLE = pd.DataFrame(
    {"length": X[:, 0], "größe": X[:, 1], "skin": np.array(["dark", "light", "mottled"])[CODES[:, 0]]}
)
ROWS = np.float32(np.r_[X[:6], [[30, -30, 30, 0], [1, np.nan, 0, 0]]])
"""The last two rows are an outlier and an invalid row."""
GAPS = np.where(_random.rand(8, 4) < 0.3, np.float32("nan"), X[:8])
LOSS = np.float32([[0, 2, 4], [1, 0, 1], [3, 1, 0]])


def make_models():
    """The models and rules to save, by the name of their file."""
    costs = bj.min_risk(
        LOSS, reject_cost=0.6, min_margin=0.05, outlier_level=0.001, action_labels=["keep", "sell", "smoke"]
    )
    coins = bj.bernoulli([[0.2, 0.5, 0.4, 0.3], [0.7, 0.6, 0.1, 0.5]], [0.6, 0.4], labels=[False, True])
    models = {kind: (bj.fit_gaussian(X, FISH, covariance_type=kind), None) for kind in COVARIANCE_TYPES}
    return models | {
        "full": (models["full"][0], costs),
        "two_classes": (bj.fit_gaussian(X, Y > 0), None),
        "student_t": (bj.fit_predictive(X, Y), costs),
        "bernoulli": (coins, bj.neyman_pearson(coins, 0.1).rule),
        "categorical": (bj.fit_categorical(CODES, FISH), None),
        "independent": (bj.fit_independent(TABLE, FISH), bj.min_risk(reject_cost=0.4)),
        "mixture": (bj.fit_mixture(X, FISH, 2, _key()), costs),
        "low_rank": (bj.fit_gaussian(X, FISH, covariance_type="low_rank", rank=1), None),
        "tied_low_rank": (bj.fit_gaussian(X, FISH, covariance_type="tied_low_rank", rank=1), None),
        "reduced_rank": (bj.fit_gaussian(X, FISH, covariance_type="tied", mean_rank=1), None),
        "multinomial": (bj.fit_multinomial(CODES, FISH, total=4), None),
        "poisson": (bj.fit_poisson(CODES, FISH), None),
        "binned": (bj.fit_independent(X, FISH, binned=True, num_bins=4), None),
        "tree": (bj.fit_tree(X, FISH, num_bins=3, smoothing=5.0), None),
        "stack": (_stack(), costs),
        "relative": (bj.calibrate(models["tied"][0], X, FISH, outlier_score="relative"), costs),
        "calibrated": (bj.calibrate(bj.fit_gaussian(X[:32], FISH[:32]), X[32:], FISH[32:]), costs),
    }


def _stack():
    """The class depends on three columns together, so a tree with a hub is among its members."""
    x = np.random.RandomState(1).normal(size=(1500, 4)).astype(np.float32)
    x[:, 1:3] += x[:, :1]
    x[:, 3] += 2 * (x[:, 0] > 0) * (y := np.arange(1500) % 3) * np.sign(x[:, 1] - 1) + y
    return bj.fit_best(x, y, _key()).model


def _open(name, rows, folder):
    model, rule = bj.load(folder / f"{name}.npz"), bj.load_rule(folder / f"{name}.npz")
    key = jax.random.key(0) if rule is not None and rule.is_randomized else None
    return {"model": model, "rule": rule, "rows": bj.classify(model, rows, rule, posterior=True, key=key)}


def _ask(name, question):
    return lambda folder: question(bj.load(folder / f"{name}.npz"))


def _estimator(_):
    fitted = bj.sklearn.BayesClassifier(covariance_type="diag", shrinkage=0.0, reject_cost=0.4).fit(X, FISH)
    attributes = {name: getattr(fitted, name) for name in ("classes_", "model_", "rule_", "n_features_in_")}
    return attributes | {"predict": fitted.predict(X[:8])}


def _line(_):
    model = bj.gaussian([[0.0], [2.0]], [1.0, 4.0], [0.7, 0.3], covariance_type="spherical")
    return bj.decision_regions_1d(model)


_MEASURED = ("student_t", "mixture", "low_rank", "tied_low_rank", "reduced_rank", "binned", "calibrated")
_ROWS = dict.fromkeys((*COVARIANCE_TYPES, *_MEASURED, "tree", "stack", "relative"), ROWS) | {
    "multinomial": CODES[:8],
    "poisson": CODES[:8],
    "bernoulli": np.float32(np.arange(16)[:, None] >> np.arange(4) & 1),
    "categorical": CODES[:8],
    "independent": TABLE.iloc[:8, ::-1],
}
_key = partial(jax.random.key, 0)
QUESTIONS = {f"file of {name}": partial(_open, name, rows) for name, rows in _ROWS.items()} | {
    "log_likelihood": _ask("full", lambda model: bj.log_likelihood(model, ROWS)),
    "gaps": _ask("full", lambda model: bj.log_posterior(model, GAPS, missing=True)),
    "error bars": _ask("full", lambda model: bj.log_posterior(model, X[:8], noise=bj.gaussian_noise(STD))),
    "monte_carlo_posterior": _ask(
        "full",
        lambda model: bj.monte_carlo_posterior(model, X[:8], bj.laplace_noise(0.5), _key(), num_samples=32),
    ),
    "sample": _ask("full", lambda model: bj.sample(model, _key(), 8)),
    "fit_gaussian": lambda _: bj.fit_gaussian(X, FISH, shrinkage="auto"),
    "fit_gaussian with gaps": lambda _: bj.fit_gaussian(
        np.r_[GAPS, X[8:]], Y, covariance_type="diag", missing=True, return_info=True
    ),
    "fit_predictive": lambda _: bj.fit_predictive(X, Y),
    "fit_categorical": lambda _: bj.fit_categorical(CODES, FISH),
    "moments": lambda _: attrgetter("counts", "means")(bj.moments(X, Y, 3)),
    "custom": lambda _: bj.custom(lambda mean, row: -abs(row - mean).sum(), X[:3], num_features=4),
    "error_bounds": _ask("full", lambda model: bj.error_bounds(model, beta=0.5)),
    "chernoff_bound": _ask("two_classes", bj.chernoff_bound),
    "bayes_error": _ask("bernoulli", bj.bayes_error),
    "discriminant_coefficients": _ask("full", bj.discriminant_coefficients),
    "decision_boundary": _ask("two_classes", bj.decision_boundary),
    "principal_axes": _ask("diag", bj.principal_axes),
    "decision_regions_1d": _line,
    "reject_interval": lambda _: bj.reject_interval([[0, 1], [10, 0]], 0.5),
    "evaluate": lambda _: bj.evaluate(CODES[:, 0] - (CODES[:, 1] == 0), Y, num_classes=3),
    "empirical_roc": lambda _: bj.empirical_roc(SCORES[:, 0], Y[:8] > 0),
    "reject_curve": lambda _: bj.reject_curve(SCORES, Y[:8]),
    "neyman_pearson": _ask("bernoulli", lambda model: bj.neyman_pearson(model, 0.1)),
    "minimax": _ask("bernoulli", bj.minimax),
    "constrained_risk": _ask("bernoulli", lambda model: bj.constrained_risk(model, None, 1, 0.1)),
    "select_features": _ask("tied_diag", lambda model: bj.select_features(model, 1)),
    "optimize_projection": _ask("tied", lambda model: bj.optimize_projection(model, 1, steps=2)),
    "BayesClassifier": _estimator,
    "top_classes": _ask("full", lambda model: bj.top_classes(model, ROWS, 2)),
    "impute": _ask("full", lambda model: bj.impute(model, GAPS)),
    "weight_of_evidence": _ask("full", lambda model: bj.weight_of_evidence(model, X[:8])),
    "evaluate_posterior": lambda _: bj.evaluate_posterior(SCORES, Y[:8]),
    "tune_reject": lambda _: bj.tune_reject(SCORES, loss=LOSS, max_rate=0.25),
    "fit_prediction_sets": lambda _: bj.fit_prediction_sets(SCORES, Y[:8], coverage=0.75)(SCORES),
    "sample_features": _ask("full", lambda model: bj.sample_features(model, GAPS, _key(), 2)),
    "merge_moments": lambda _: (
        bj.merge_moments(bj.moments(X, Y, 3), bj.moments(X[:8], Y[:8], 3), decay=0.5).means
    ),
}
"""Each takes a release's folder."""


def describe(value):
    """An answer as plain data, down to its arrays. A record gives all its public fields and properties."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        array = np.asarray(value)
        return {
            "dtype": array.dtype.name if array.dtype.kind in "biuf" else "labels",
            "array": array.tolist(),
        }
    if isinstance(value, dict):
        return {name: describe(part) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return [describe(part) for part in value]
    for kind, names in DOCUMENTED.items():
        if isinstance(value, kind):
            names = names.split() + ["blocks"] * (len(getattr(value, "blocks", ())) > 1)
            return describe({name: getattr(value, name) for name in names if hasattr(value, name)})
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        names += [
            name for name, _ in inspect.getmembers(type(value), lambda member: isinstance(member, property))
        ]
        return describe({name: getattr(value, name) for name in names if not name.startswith("_")})
    return value


def describe_signature(function):
    """Says how each argument may be passed, and its default."""
    described = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        place = (
            "keyword"
            if parameter.kind is parameter.KEYWORD_ONLY
            else f"{parameter.kind.description} {position}"
        )
        described[name] = f"{place}, " + (
            "required" if parameter.default is parameter.empty else f"default {parameter.default!r}"
        )
    return described


def describe_command(parser):
    """Says how each flag and positional argument is read."""
    described = {}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        details = (
            f"{type(action).__name__.strip('_')}, type {getattr(action.type, '__name__', 'str')}, "
            f"nargs {action.nargs}, " + ("required" if action.required else f"default {action.default!r}")
        )
        for name in action.option_strings or [f"positional {positionals.index(action)}"]:
            described[name] = details
            described |= {f"{name}: {choice}": "choice" for choice in action.choices or ()}
            if action.choices:
                described[name] += ", from choices"
    return described


def interface():
    """Every public name and command, with its arguments or its value."""
    described = {}
    for module in (bj, bj.plot, bj.sklearn):
        for name in module.__all__:
            value = getattr(module, name)
            if value in (bj.Model, bj.Noise, bj.Rule):  # Users never call these.
                value = "abstract class"
            described[f"{module.__name__}.{name}"] = describe_signature(value) if callable(value) else value
    for name in ESTIMATOR_METHODS:
        described[f"BayesClassifier.{name}"] = describe_signature(getattr(bj.sklearn.BayesClassifier, name))
    parser = build_parser()
    (commands,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    described["bayes-jax"] = describe_command(parser)
    return described | {
        f"bayes-jax {name}": describe_command(command) for name, command in commands.choices.items()
    }


def record(folder):
    folder.mkdir()
    for name, (model, rule) in make_models().items():
        bj.save(folder / f"{name}.npz", model, rule=rule)
    answers = {name: describe(question(folder)) for name, question in QUESTIONS.items()}
    for name, entries in (("interface", interface()), ("answers", answers)):
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    record(Path(__file__).with_name(bj.__version__))
