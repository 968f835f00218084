"""The estimator's priors, rule and predictions, each in the order of its classes."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from bayes_jax._core.rowwise import per_row_bytes
from bayes_jax._inputs.matching import as_prior_array, axis_of, names_of, reordered
from bayes_jax._inputs.names import Names, first_few, is_numbered
from bayes_jax._models.priors import checked_priors
from bayes_jax._rules.min_risk import MinRisk, min_risk

RENUMBERED = (
    " cross_val_predict replaces the labels by 0, 1, ... when it predicts probabilities. For that, pass {} "
    "as an array, in the order of the sorted labels."
)


def _with_absent_classes(labels: Names, *arguments: Any) -> Names:
    """The classes that the arguments name, if they are more than the labels. A fold may lack a rare one."""
    named = (names_of(argument) or () for argument in arguments)
    return next((names for names in named if set(names) > set(labels)), labels)


def checked_class_priors(priors: Any, labels: Names) -> Float[np.ndarray, "... classes"]:
    if (named := _with_absent_classes(labels, priors)) != labels:
        shares = np.asarray(checked_priors(priors, named), np.float64)[list(map(named.index, labels))]
        return shares / shares.sum()
    try:
        return np.array(as_prior_array(priors, labels), np.float64)
    except ValueError as error:
        if is_numbered(labels) and not set(labels) >= set(names_of(priors) or ()):
            raise ValueError(f"{error}{RENUMBERED.format('priors')}") from None
        raise


def class_rule(loss: Any, labels: Names, **options: Any) -> MinRisk:
    """`min_risk`, whose actions are the classes."""
    if (named := _with_absent_classes(labels, loss, options.get("reject_cost"))) != labels:
        return _cut(class_rule(loss, named, **options), tuple(map(named.index, labels)), labels)
    rows = names_of(loss, -2)
    rows = None if rows and is_numbered(rows) and set(rows) != set(labels) else rows
    rule = min_risk(loss, action_labels=rows, **options)
    try:
        rule = rule.in_order(labels)
    except ValueError as error:
        raise ValueError(f"{error}{RENUMBERED.format('the costs') * is_numbered(labels)}") from None
    if rule.loss is not None and (
        rule.loss.shape != (len(labels),) * 2 or set(rows or labels) != set(labels)
    ):
        raise ValueError(
            f"loss must be loss[predicted, true], with the classes {first_few(labels)} on both axes."
            + RENUMBERED.format("loss") * bool(rows and is_numbered(labels))
        )
    if per_row_bytes(rule):
        raise ValueError("The estimator takes no costs for each row. Use decide on its model_.")
    rule.num_actions(len(labels))
    if rows in (None, labels):
        return rule
    if (columns := axis_of(loss)) is None or set(columns.names) != set(labels):
        raise ValueError(
            f"The loss has the rows {first_few(rows)}, and its columns are not named by class, so their "
            f"order is unclear. Name them, or put both in the order {first_few(labels)}."
        )
    places = tuple(map(rows.index, labels))
    fields = {name: getattr(rule, name) for name in ("loss", "loss_remainder")}
    moved: Any = {name: reordered(value, places, -2) for name, value in fields.items() if value is not None}
    return dataclasses.replace(rule, action_labels=labels, **moved)


def _cut(rule: MinRisk, places: tuple[int, ...], labels: Names) -> MinRisk:
    """The rule for the classes at these places."""
    kept: dict[str, Any] = {name: labels for name in ("action_labels", "class_labels") if getattr(rule, name)}
    for name in ("loss", "loss_remainder"):
        if (table := getattr(rule, name)) is not None:
            kept[name] = reordered(reordered(table, places), places, -2)
    for name in ("reject_cost", "reject_remainder"):
        if (costs := getattr(rule, name)) is not None and costs.shape[-1] > 1:
            kept[name] = reordered(costs, places)
    return dataclasses.replace(rule, **kept)


def predictions(classes: np.ndarray, rule: MinRisk, reject_label: Any) -> np.ndarray:
    """What `predict` gives for each action. The last entry is for declining, if the rule can."""
    if all(option is None for option in (rule.reject_cost, rule.min_margin, rule.outlier_level)):
        return classes
    default = -1 if classes.dtype.kind in "iufb" else "reject"
    label = np.array([default if reject_label is None else reject_label])
    if label[0] in classes.tolist():
        raise ValueError("reject_label, which is -1 or 'reject' by default, must not be a class.")
    kinds = {classes.dtype.kind, label.dtype.kind}
    return np.concatenate([classes, label], dtype=None if kinds <= set("iufb") or len(kinds) == 1 else object)
