"""`bayes-jax report`: the classes, how far apart they are, and how the rule does on test rows."""

import dataclasses
import json
import math
import sys
from argparse import Namespace
from typing import Any

import numpy as np

from bayes_jax._bounds.bounds import bhattacharyya_distance
from bayes_jax._bounds.risk_bounds import error_bounds
from bayes_jax._cli.deciding import Decider, model_and_rule
from bayes_jax._cli.tables.cells import UNKNOWN_CODE, code_table
from bayes_jax._core.actions import INVALID, OUTLIER, REJECT
from bayes_jax._divergence.classes import components_per_class, has_error_bounds
from bayes_jax._evaluation.evaluation import evaluate
from bayes_jax._evaluation.performance import (
    BY_CLASS,
    DECLINED,
    OVERALL,
    Performance,
    aligned,
    confusion_rows,
)
from bayes_jax._models.base import Model
from bayes_jax._models.chernoff import all_pairs
from bayes_jax._rules.base import Rule

MAX_PAIRS = 20
MAX_CLASSES = 2**12
"""The distances and the confusion matrix have a cell for each pair of classes."""


def run(arguments: Namespace) -> None:
    if (arguments.table is None) != (arguments.label is None):
        raise ValueError("A test table and --label go together.")
    with model_and_rule(arguments) as (model, rule):
        if model.num_classes > MAX_CLASSES:
            raise ValueError(
                f"The model has {model.num_classes:,} classes; the limit of a report is {MAX_CLASSES:,}. "
                "Use score with --keep for the label, and compare the two columns."
            )
        tested = None if arguments.table is None else _test(arguments, model, rule)
        report: dict[str, Any] = {
            "classes": list(model.labels),
            "priors": model.priors,
            "features": list(model.feature_names or range(model.num_features)),
            "bhattacharyya_distance": None,
            "error_bounds": None,
            "test": None,
        }
        if model.chernoff_classes() is not None:
            report["bhattacharyya_distance"] = bhattacharyya_distance(model)
        if has_error_bounds(model) and model.num_classes * components_per_class(model) <= MAX_CLASSES:
            bounds = error_bounds(model)
            report["error_bounds"] = {"lower": bounds.lower, "upper": bounds.upper}
    if tested is not None:
        report["test"] = {"actions": [*tested.action_labels, *DECLINED]} | {
            name: getattr(tested, name) for name in ("counts", *OVERALL, *BY_CLASS)
        }
    print(
        json.dumps(_jsonable(report), default=str, indent=1) if arguments.json else _as_text(report, tested)
    )


def _test(arguments: Namespace, model: Model, rule: Rule) -> Performance:
    decider = Decider(arguments, model, [arguments.label])
    class_of = code_table(model.labels)
    if len(decider.others) != 1:
        raise ValueError("--label takes one column.")
    actions = rule.num_actions(model.num_classes)
    count = model.num_classes
    counts = np.zeros((actions + len(DECLINED), count), int)
    start = 0
    for result, others in decider.results(rule):
        (labels,) = others.values()
        classes = decider.cells.codes(labels, class_of, labels=True)
        for row in np.flatnonzero(classes == UNKNOWN_CODE):
            raise ValueError(
                f"{decider.reader.place(start + int(row))}: the label {labels[row].as_py()!r} is not "
                "a class of the model."
            )
        cells = (confusion_rows(result.action, actions) * count + classes)[classes >= 0]
        counts += np.bincount(cells, minlength=counts.size).reshape(counts.shape)
        start += len(classes)
    if not counts.any():
        raise ValueError(f"{arguments.table} has no row with a label.")
    for remark in decider.remarks():
        print(remark, file=sys.stderr)
    if start > counts.sum():
        print(f"{start - counts.sum():,} rows had no label, and were left out.", file=sys.stderr)
    taken, y = np.meshgrid([*range(actions), REJECT, OUTLIER, INVALID], range(count), indexing="ij")
    measured = evaluate(taken, y, num_classes=count, rule=rule, weights=counts, labels=model.labels)
    return dataclasses.replace(measured, counts=counts)


def _as_text(report: dict[str, Any], tested: Performance | None) -> str:
    labels = report["classes"]
    parts = [
        f"{len(labels)} classes, {len(report['features'])} features",
        aligned([["class", "prior"], *zip(labels, np.asarray(report["priors"]), strict=True)]),
    ]
    if report["bhattacharyya_distance"] is not None:
        distances = np.asarray(report["bhattacharyya_distance"])
        pairs = np.asarray(all_pairs(len(labels)))
        closest = pairs[np.argsort(distances[*pairs.T], kind="stable")[:MAX_PAIRS]]
        title = "pair" if len(pairs) <= MAX_PAIRS else f"the {MAX_PAIRS} closest pairs"
        lines = ([f"{labels[i]} / {labels[j]}", distances[i, j]] for i, j in closest)
        parts.append(aligned([[title, "separability (Bhattacharyya distance)"], *lines]))
    if report["error_bounds"] is None:
        parts.append(
            f"There are no error bounds for Student-t classes, or for over {MAX_CLASSES:,} components."
        )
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
        return {name: _jsonable(own) for name, own in value.items()}
    if isinstance(value, list):
        return list(map(_jsonable, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
