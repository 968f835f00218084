"""Models and rules as plain descriptions with named arrays, as the file format holds them, and back."""

from typing import Any

import jax
import numpy as np

from bayes_jax._core.anchors import unpacked
from bayes_jax._core.arrays import widen
from bayes_jax._files.names import names_from_json, names_to_json
from bayes_jax._inputs.names import Names
from bayes_jax._models.abilities import Stored
from bayes_jax._models.base import Family, Model
from bayes_jax._models.bernoulli import Bernoulli
from bayes_jax._models.binned import Binned
from bayes_jax._models.calibrated import Calibrated, Corrections
from bayes_jax._models.categorical import Categorical
from bayes_jax._models.gaussian import Gaussian
from bayes_jax._models.independent import independent, join
from bayes_jax._models.mixture import GaussianMixture
from bayes_jax._models.multinomial import Multinomial
from bayes_jax._models.poisson import Poisson
from bayes_jax._models.reduced_rank import ReducedRankGaussian
from bayes_jax._models.student_t import StudentT
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._rules.fixed_weights import FixedWeights
from bayes_jax._rules.min_risk import MinRisk, min_risk

Arrays = dict[str, np.ndarray]

FAMILIES: tuple[type[Family], ...] = (
    Gaussian,
    StudentT,
    Bernoulli,
    Categorical,
    GaussianMixture,
    Multinomial,
    Poisson,
    Binned,
    ReducedRankGaussian,
)
RULE_ARRAYS = {
    "min_risk": ("loss", "reject_cost", "min_margin", "outlier_level"),
    "fixed_weights": ("log_weights", "shares", "loss"),
}
REMAINDERS = {"loss_remainder": "loss", "reject_remainder": "reject_cost"}


def describe_model(model: Model) -> tuple[dict[str, Any], Arrays]:
    if (corrections := model.corrections()) is not None:
        description, arrays = describe_model(model.uncalibrated())
        own = corrections.arrays()
        return description | {"calibration": list(own)}, arrays | {
            f"calibration.{name}": np.asarray(array) for name, array in own.items()
        }
    arrays, blocks = {"prior_roots": np.asarray(model.prior_roots)}, []
    for index, (columns, family) in enumerate(model.blocks):
        description, own = _describe_family(family)
        blocks.append(
            {"columns": columns, "feature_names": names_to_json(family.feature_names), **description}
        )
        arrays |= {f"block{index}.{name}": np.asarray(array) for name, array in own.items()}
    names = {"labels": names_to_json(model.labels), "feature_names": names_to_json(model.feature_names)}
    return {"independent": model.blocks[0].model is not model, **names, "blocks": blocks}, arrays


def _describe_family(family: Family) -> tuple[dict[str, Any], dict[str, Any]]:
    record = family.record()
    if record is None:
        raise ValueError(
            "A custom model holds code, which a model file cannot. Save its params and priors yourself."
        )
    description = {"family": family.file_name, **record.options}
    if family.sizes is not None:
        description["categories"] = family.value_names and list(map(names_to_json, family.value_names))
    return description, record.arrays


def read_labels(description: dict[str, Any]) -> Names:
    return names_from_json(list(description["labels"]), None, "labels")


def build_model(description: dict[str, Any], arrays: Arrays) -> Model:
    """Raises `ValueError`, `KeyError` or `TypeError` unless everything fits together."""
    base = _build_base(description, arrays)
    if "calibration" not in description:
        return base
    corrections = Corrections.from_arrays(
        {name: _array(arrays, f"calibration.{name}", None) for name in description["calibration"]}
    )
    if not corrections.fits(base.num_classes):
        raise ValueError("its calibration has the wrong shape")
    return Calibrated.of(base, corrections)


def _build_base(description: dict[str, Any], arrays: Arrays) -> Model:
    labels = read_labels(description)
    roots = _array(arrays, "prior_roots", (len(labels),))
    blocks = [
        (tuple(block["columns"]), _build_family(block, arrays, f"block{index}.", labels, roots))
        for index, block in enumerate(description["blocks"])
    ]
    joined = independent(blocks)
    if description["independent"]:
        return join(
            joined.blocks,
            roots,
            names_from_json(description["feature_names"], joined.num_features, "feature_names"),
        )
    ((columns, family),) = blocks
    if columns != tuple(range(len(columns))):
        raise ValueError(f"its one block has the columns {columns}")
    return family


def _build_family(block: dict[str, Any], arrays: Arrays, prefix: str, labels: Any, roots: Any) -> Model:
    kind = next((kind for kind in FAMILIES if kind.file_name == block["family"]), None)
    width = len(block["columns"])
    categories = None
    if "sizes" in block and block["categories"]:
        pairs = zip(block["categories"], block["sizes"], strict=True)
        categories = tuple(names_from_json(values, size, "categories") for values, size in pairs)

    def array(name: str, shape: tuple[int, ...]) -> Any:
        return _array(arrays, prefix + name, shape)

    names = names_from_json(block["feature_names"], width, "feature_names")
    stored = Stored(block, array, roots, labels, width, names, categories)
    family = None if kind is None else kind.from_record(stored)
    if family is None:
        raise ValueError(f"the family {block['family']!r} is unknown")
    return family


def check_usable(model: Model) -> None:
    """It works on the host, because each operation on a device would first be compiled."""
    if (corrections := model.corrections()) is not None and not jax.tree.map(widen, corrections).is_valid():
        raise ValueError("The model is invalid: its calibration has NaN, or a curve that does not rise.")
    wide = unpacked(jax.tree.map(widen, model.uncalibrated()))
    with np.errstate(all="ignore"):
        parts = jax.tree.leaves((wide, wide.priors, [family.normalizers() for _, family in wide.blocks]))
    if not all(np.isfinite(part).all() for part in parts):
        raise ValueError(
            "The model is invalid: it has NaN or infinity, a singular covariance, or no positive prior."
        )


def describe_rule(rule: Rule) -> tuple[dict[str, Any], Arrays]:
    kind = "min_risk" if isinstance(rule, MinRisk) else "fixed_weights"
    arrays = {
        f"rule.{name}": np.asarray(getattr(rule, name))
        for name in RULE_ARRAYS[kind]
        if getattr(rule, name) is not None
    }
    names = {name: names_to_json(getattr(rule, name)) for name in ("action_labels", "class_labels")}
    # The first release reads only the listed arrays, and does without the remainders.
    remainders = {
        f"rule.{name}": np.asarray(value)
        for name in REMAINDERS
        if (value := getattr(rule, name, None)) is not None
    }
    return {"kind": kind, "arrays": list(arrays), **names}, arrays | remainders


def build_rule(description: dict[str, Any], arrays: Arrays, labels: Names) -> Rule:
    own = {name.removeprefix("rule."): _array(arrays, name, None) for name in description["arrays"]}
    if "rule.loss_remainder" in arrays:
        own |= {
            name: _array(arrays, f"rule.{name}", own[of].shape)
            for name, of in REMAINDERS.items()
            if of in own
        }
    names: Any = {
        name: names_from_json(description[name], None, name) for name in ("action_labels", "class_labels")
    }
    rule = {"min_risk": MinRisk, "fixed_weights": FixedWeights}[description["kind"]](**own, **names)
    check_usable_rule(rule, labels)
    return rule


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
