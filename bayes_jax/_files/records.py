"""Models and rules as plain descriptions with named arrays, as the file format holds them, and back."""

import dataclasses
from typing import Any

import jax
import numpy as np

from bayes_jax._core.anchors import fixed, unpacked
from bayes_jax._core.arrays import widen
from bayes_jax._families.blocks.density import Independent, independent
from bayes_jax._families.registry import densities_by_file_name
from bayes_jax._files.names import names_from_json, names_to_json
from bayes_jax._inputs.names import Names
from bayes_jax._models.abilities import Stored
from bayes_jax._models.corrections import Corrections
from bayes_jax._models.model import Model
from bayes_jax._models.stack import Stack
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._rules.fixed_weights import FixedWeights
from bayes_jax._rules.min_risk import MinRisk, min_risk

Arrays = dict[str, np.ndarray]

RULE_ARRAYS = {
    "min_risk": ("loss", "reject_cost", "min_margin", "outlier_level"),
    "fixed_weights": ("log_weights", "shares", "loss"),
}
REMAINDERS = {"loss_remainder": "loss", "reject_remainder": "reject_cost"}


def describe_model(model: Model) -> tuple[dict[str, Any], Arrays]:
    description, arrays = _describe_base(model.base)
    if isinstance(stack := model.density, Stack):
        description["other_members"] = []
        arrays |= {f"stack.{name}": array for name, array in unpacked(stack.arrays).items()}
        for index, density in enumerate(stack.densities[1:]):
            member, of_member = _describe_base(model.base.with_density(density))
            description["other_members"].append(member)
            arrays |= {f"member{index + 1}.{name}": array for name, array in of_member.items()}
    if (corrections := model.corrections()) is not None:
        description["calibration"] = list(corrections.arrays())
        arrays |= {f"calibration.{name}": array for name, array in corrections.arrays().items()}
    return description, {name: np.asarray(array) for name, array in arrays.items()}


def _describe_base(model: Model) -> tuple[dict[str, Any], dict[str, Any]]:
    arrays = {"prior_roots": model.prior_roots}
    blocks = []
    for index, (columns, block) in enumerate(model.blocks):
        if block.density.file_name not in densities_by_file_name():
            raise ValueError(
                "A custom model holds code, which a model file cannot. Save its params and priors yourself."
            )
        options, of_block = block.density.record()
        names: dict[str, Any] = {
            "family": block.density.file_name,
            "feature_names": names_to_json(block.feature_names),
        }
        if block.density.num_categories is not None:
            names["categories"] = block.categories and list(map(names_to_json, block.categories))
        blocks.append({"columns": columns, **names, **options})
        arrays |= {f"block{index}.{name}": array for name, array in of_block.items()}
    description = {
        "independent": isinstance(model.density, Independent),
        "labels": names_to_json(model.labels),
        "feature_names": names_to_json(model.feature_names),
        "blocks": blocks,
    }
    return description, arrays


def read_labels(description: dict[str, Any]) -> Names:
    return names_from_json(list(description["labels"]), None, "labels")


def build_model(description: dict[str, Any], arrays: Arrays) -> Model:
    """Raises `ValueError`, `KeyError` or `TypeError` unless everything fits together."""
    base = _build_base(description, arrays)
    if "other_members" in description:
        base = _build_stack(base, description["other_members"], arrays)
    elif "calibration" not in description:
        return base
    corrections = Corrections.from_arrays(
        {name: _array(arrays, f"calibration.{name}", None) for name in description["calibration"]}
    )
    if not corrections.fits(base.num_classes):
        raise ValueError("its calibration has the wrong shape")
    return base.with_corrections(corrections)


def _build_stack(base: Model, others: list[dict[str, Any]], arrays: Arrays) -> Model:
    members = [base]
    for index, description in enumerate(others):
        prefix = f"member{index + 1}."
        of_member = {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
        members.append(_build_base(description, of_member))
    if len({(member.labels, member.num_features, member.categories) for member in members}) > 1:
        raise ValueError("the members of its stack differ in their classes or columns")
    count, classes = len(members), base.num_classes
    lengths = {"weights": count, "log_priors": classes, "curves": 3 * count, "biases": classes * count}
    found = {name: _array(arrays, f"stack.{name}", (length,)) for name, length in lengths.items()}
    return base.with_density(Stack(tuple(member.density for member in members), fixed(found)))


def _build_base(description: dict[str, Any], arrays: Arrays) -> Model:
    labels = read_labels(description)
    roots = _array(arrays, "prior_roots", (len(labels),))
    blocks = [
        (tuple(block["columns"]), _build_block(block, arrays, f"block{index}.", labels, roots))
        for index, block in enumerate(description["blocks"])
    ]
    joined = independent(blocks)
    if description["independent"]:
        names = names_from_json(description["feature_names"], joined.num_features, "feature_names")
        some_names = None if names else joined.feature_names or joined.block_names
        return dataclasses.replace(joined, prior_roots=roots, feature_names=names, block_names=some_names)
    ((columns, model),) = blocks
    if columns != tuple(range(len(columns))):
        raise ValueError(f"its one block has the columns {columns}")
    return model


def _build_block(
    block: dict[str, Any], arrays: Arrays, prefix: str, labels: Names, roots: jax.Array
) -> Model:
    if (kind := densities_by_file_name().get(block["family"])) is None:
        raise ValueError(f"the family {block['family']!r} is unknown")
    width = len(block["columns"])
    density = kind.from_record(
        Stored(block, lambda name, shape: _array(arrays, prefix + name, shape), len(labels), width)
    )
    categories = None
    if density.num_categories is not None and any(block["categories"] or ()):
        pairs = zip(block["categories"], density.num_categories, strict=True)
        categories = tuple(names_from_json(values, size, "categories") for values, size in pairs)
    names = names_from_json(block["feature_names"], width, "feature_names")
    return Model(density, roots, labels, names, categories)


def check_usable(model: Model) -> None:
    """Refuses an invalid model. It works on the host, where nothing has to be compiled first."""
    if model.is_stack:
        if not np.isfinite(model.weights).all():
            raise ValueError("The model is invalid: its stack has a weight that is NaN or infinite.")
        for member in model.members:
            check_usable(member)
    if (corrections := model.corrections()) is not None and not jax.tree.map(widen, corrections).is_valid():
        raise ValueError("The model is invalid: its calibration has NaN, or a curve that does not rise.")
    wide = unpacked(jax.tree.map(widen, model.base))
    with np.errstate(all="ignore"):
        parts = jax.tree.leaves((wide, wide.priors, [density.normalizers() for _, density in wide.parts]))
    if not all(np.isfinite(part).all() for part in parts):
        raise ValueError(
            "The model is invalid: it has NaN or infinity, a singular covariance, or no positive prior."
        )


def describe_rule(rule: Rule) -> tuple[dict[str, Any], Arrays]:
    kind = "min_risk" if isinstance(rule, MinRisk) else "fixed_weights"
    arrays = {
        f"rule.{name}": np.asarray(getattr(rule, name))
        for name in (*RULE_ARRAYS[kind], *REMAINDERS)
        if getattr(rule, name, None) is not None
    }
    names = {name: names_to_json(getattr(rule, name)) for name in ("action_labels", "class_labels")}
    return {"kind": kind, "arrays": list(arrays), **names}, arrays


def build_rule(description: dict[str, Any], arrays: Arrays) -> Rule:
    fields = {name.removeprefix("rule."): _array(arrays, name, None) for name in description["arrays"]}
    # Up to version 2, the remainders were stored without being listed.
    for name, costs in REMAINDERS.items():
        if "rule.loss_remainder" in arrays and costs in fields:
            fields[name] = _array(arrays, f"rule.{name}", fields[costs].shape)
    names: Any = {
        name: names_from_json(description[name], None, name) for name in ("action_labels", "class_labels")
    }
    return {"min_risk": MinRisk, "fixed_weights": FixedWeights}[description["kind"]](**fields, **names)


def check_usable_rule(rule: Rule, labels: Names) -> None:
    if isinstance(rule, FixedWeights):
        weights, shares = np.asarray(rule.log_weights), np.asarray(rule.shares)
        is_mixture = (
            shares.shape == weights.shape[:1] and (shares >= 0).all() and abs(shares.sum() - 1) < 1e-4
        )
        if not (is_mixture and np.isfinite(weights.max(axis=-1)).all()):
            raise ValueError("The rule is invalid: its weights have NaN, or its shares do not sum to 1.")
    min_risk(**{name: getattr(rule, name, None) for name in RULE_ARRAYS["min_risk"]})
    checked_rule(rule, labels)


def _array(arrays: Arrays, name: str, shape: tuple[int, ...] | None) -> Any:
    array = arrays[name]
    if array.dtype not in (np.float32, np.float64) or shape not in (None, array.shape):
        raise ValueError(
            f"{name} is {array.dtype} of shape {array.shape}, and not float32 or float64 of shape {shape}"
        )
    return jax.device_put(array)  # Unlike `jnp.asarray`, this compiles nothing.
