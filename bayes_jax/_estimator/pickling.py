"""Pickles an estimator's model and rule as a model file holds them, so that later releases can read them."""

import dataclasses
from typing import Any

import jax

from bayes_jax._files import records
from bayes_jax._files.model_files import VERSION
from bayes_jax._kernels import in_float64
from bayes_jax._models.model import Model

MODEL_NAMES = "labels", "feature_names", "categories"
RULE_NAMES = "action_labels", "class_labels"
"""A pickle can hold names of any type, and a file cannot, so they travel beside the rest."""


def stored_model(model: Model) -> dict[str, Any]:
    bare = Model(
        model.density, model.prior_roots, tuple(range(model.num_classes)), calibration=model.calibration
    )
    description, arrays = records.describe_model(bare)
    names = {name: getattr(model, name) for name in MODEL_NAMES}
    return {"version": VERSION, "model": description, "arrays": arrays, "names": names}


def stored_rule(rule: Any) -> dict[str, Any]:
    description, arrays = records.describe_rule(dataclasses.replace(rule, **dict.fromkeys(RULE_NAMES)))
    names = {name: getattr(rule, name) for name in RULE_NAMES}
    return {"version": VERSION, "rule": description, "arrays": arrays, "names": names}


def restored(stored: dict[str, Any]) -> Any:
    """The model or the rule, with NumPy leaves."""
    if stored["version"] > VERSION:
        raise ValueError("This estimator was pickled by a newer release. Upgrade bayes_jax.")
    with in_float64():
        if "model" in stored:
            bare: Any = records.build_model(stored["model"], stored["arrays"])
        else:
            bare = records.build_rule(stored["rule"], stored["arrays"])
        return dataclasses.replace(jax.device_get(bare), **stored["names"])
