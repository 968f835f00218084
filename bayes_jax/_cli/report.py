"""`bayes-jax report`: the classes, how far apart they are, and how the rule does on test rows."""

import json
import math
from argparse import Namespace
from typing import Any

import jax
import numpy as np

from bayes_jax._bounds.bounds import bhattacharyya_distance, closest_pairs
from bayes_jax._bounds.risk_bounds import error_bounds
from bayes_jax._cli.deciding import model_and_rule
from bayes_jax._cli.outcomes import Outcome, cross_validate_table, evaluate_table
from bayes_jax._cli.outputs import shortened
from bayes_jax._divergence.classes import components_of, has_error_bounds
from bayes_jax._evaluation.confusion import DECLINED
from bayes_jax._evaluation.performance import BY_CLASS, OVERALL, aligned, cells_of
from bayes_jax._models.model import Model, simplified

MAX_PAIRS = 20
MAX_MATRIX_CLASSES = 2**12
"""With more classes, the JSON leaves out the matrices that have a cell for each pair."""
MAX_PAIR_WORK = 2**29
"""The pairs are compared if they have up to about this many parameters in all."""
GRAM_GAIN = 128
"""A matrix product goes through about this many features in the time that a pair takes for one."""


def run(arguments: Namespace) -> None:
    if (not arguments.table) != (arguments.label is None):
        raise ValueError("A test table and --label go together.")
    if arguments.cross_validate and not arguments.table:
        raise ValueError("--cross-validate needs a table and its --label.")
    for option in ("folds", "groups"):
        if getattr(arguments, option) is not None and not arguments.cross_validate:
            raise ValueError(f"--{option} is for --cross-validate.")
    with model_and_rule(arguments) as (model, rule):
        has_matrices = arguments.json and model.num_classes <= MAX_MATRIX_CLASSES
        test = cross_validate_table if arguments.cross_validate else evaluate_table
        tested = test(arguments, model, rule) if arguments.table else None
        report: dict[str, Any] = {
            "classes": list(model.labels),
            "priors": model.priors,
            "features": list(model.feature_names or range(model.num_features)),
            "bhattacharyya_distance": None,
            "closest_pairs": None,
            "error_bounds": None,
            "test": None,
        }
        if (why_not := _why_no_bounds(model)) is None:
            report |= _separation(simplified(model), has_matrices)
    if tested is not None and arguments.json:
        performance = tested.performance
        report["test"] = {
            "actions": [*performance.action_labels, *DECLINED],
            "counts": performance.counts if has_matrices else None,
            "cells": np.stack(cells_of(performance), axis=1),
            **{name: getattr(performance, name) for name in (*OVERALL, *BY_CLASS)},
            "baseline": tested.baseline._asdict(),
            "posteriors": tested.posteriors,
            "cross_validation": tested.folds,
        }
    print(
        json.dumps(_jsonable(report), default=str, indent=1)
        if arguments.json
        else _as_text(report, tested, why_not)
    )


def _why_no_bounds(model: Model) -> str | None:
    if not has_error_bounds(model):
        return "There are no error bounds for Student-t classes, or for multinomial ones with no total."
    work = []

    def note_work(model: Model) -> None:
        classes = components_of(model)
        points = classes.whitened_means()
        each = classes.pair_values if points is None else 1 + points.shape[1] / GRAM_GAIN
        work.append(math.comb(classes.count, 2) * each)

    jax.eval_shape(note_work, simplified(model))
    if work[0] <= MAX_PAIR_WORK:
        return None
    return "Comparing all pairs of classes would take long, so it was left out. In Python, call error_bounds."


def _separation(model: Model, with_matrix: bool) -> dict[str, Any]:
    bounds = error_bounds(model)
    found: dict[str, Any] = {"error_bounds": {"lower": bounds.lower, "upper": bounds.upper}}
    if model.density.chernoff_classes() is not None:
        pairs, distances = map(np.asarray, closest_pairs(model, MAX_PAIRS))
        found["closest_pairs"] = [
            {"pair": pair, "distance": distance} for pair, distance in zip(pairs, distances, strict=True)
        ]
        found["bhattacharyya_distance"] = bhattacharyya_distance(model) if with_matrix else None
    return found


def _as_text(report: dict[str, Any], tested: Outcome | None, why_no_bounds: str | None) -> str:
    labels = report["classes"]
    priors = np.asarray(report["priors"])
    parts = [
        f"{len(labels):,} classes, {len(report['features']):,} features",
        aligned([["class", "prior"], *shortened(list(zip(labels, priors, strict=True)), priors, "classes")]),
    ]
    if report["closest_pairs"] is not None:
        title = "pair" if math.comb(len(labels), 2) <= MAX_PAIRS else f"the {MAX_PAIRS} closest pairs"
        lines = (
            [" / ".join(str(labels[c]) for c in entry["pair"]), entry["distance"]]
            for entry in report["closest_pairs"]
        )
        parts.append(aligned([[title, "separability (Bhattacharyya distance)"], *lines]))
    if why_no_bounds is not None:
        parts.append(why_no_bounds)
    else:
        lower, upper = map(float, report["error_bounds"].values())
        parts.append(
            f"If the model is right, the best classifier errs on at least {lower:.3g} and at most "
            f"{upper:.3g}."
        )
    return "\n\n".join(parts + ([] if tested is None else [str(tested)]))


def _jsonable(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {name: _jsonable(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return list(map(_jsonable, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
