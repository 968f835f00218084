"""Checks which classes a call asks about, and takes them from the model."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_jax._core.arrays import cast_floats, namespace, safe_divide, safe_log
from bayes_jax._core.checks import require
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.matching import class_indices
from bayes_jax._models.chernoff import JointClasses, PairIndex
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model, check_model


def check_chernoff_function(model: Model, purpose: str) -> None:
    check_components(model, purpose)
    if model.base.density.chernoff_classes() is None:
        raise ValueError(
            f"{purpose} needs ∫ p0^β p1^(1-β) in closed form, which mixtures lack. Use error_bounds, which "
            "works from their components, or bayes_error with a key."
        )


def has_error_bounds(model: Model) -> bool:
    return all(_components(density).chernoff_classes() is not None for _, density in model.base.parts)


def check_components(model: Model, purpose: str) -> None:
    check_model(model)
    if not has_error_bounds(model):
        raise ValueError(
            f"{purpose} needs ∫ p0^β p1^(1-β) in closed form, which Student-t and custom classes lack. "
            "Use bayes_error with a key; a custom model then needs sample=. Multinomial classes need total=."
        )


def _components(density: Density) -> Density:
    return density if density.log_proportions() is None else density.ellipsoids()


def components_of(model: Model) -> Any:
    """Like `classes_of`, but with a class for each component of a mixture.

    A class of several blocks has a component for each way to take one from every block.
    """
    model = model.base
    if model.density.chernoff_classes() is not None:
        return classes_of(model)
    model = cast_floats(model, model.dtype)
    by_block = [density.log_proportions() for _, density in model.parts]
    sizes = [_components(density).num_classes // model.num_classes for _, density in model.parts]
    owners, *places = np.indices((model.num_classes, *sizes)).reshape(len(sizes) + 1, -1)
    log_weights = safe_log(jnp.asarray(model.priors))[owners]
    log_weights += sum(
        log_proportions[owners, place]
        for log_proportions, place in zip(by_block, places, strict=True)
        if log_proportions is not None
    )
    makers: Any = [_components(density).chernoff_classes() for _, density in model.parts]
    parts = tuple(
        make(owners * size + place, log_weights, model.is_valid())
        for make, size, place in zip(makers, sizes, places, strict=True)
    )
    columns = tuple(columns for columns, _ in model.parts)
    classes = parts[0] if len(parts) == 1 else JointClasses(parts, log_weights, columns)
    return classes.as_components(math.prod(sizes))


def classes_of(model: Model, index: PairIndex | None = None) -> Any:
    """All the classes, or the two of `index` with their priors scaled to sum to 1. NaN if invalid."""
    model = cast_floats(model.base, model.dtype)
    make = model.density.chernoff_classes()
    valid = model.is_valid()
    priors = jnp.asarray(model.priors)
    assert make is not None
    if index is None:
        return make(slice(None), safe_log(priors), valid)
    return make(index, safe_log(safe_divide(priors[index], priors[index].sum())), valid & (index[0] >= 0))


def checked_pair(model: Model, pair: ArrayInput | None) -> PairIndex:
    """Two different class indices. A bad traced pair is (-1, -1): see `pair_of`."""
    count = model.num_classes
    if pair is None and count != 2:
        raise ValueError(f"This compares two classes, and the model has {count}. Pick two with pair=(i, j).")
    index = np.arange(2) if pair is None else class_indices(pair, model.labels, "pair")
    if index.shape != (2,) or index.dtype.kind not in "iu":
        raise ValueError(f"pair must be two labels or two class indices; got {pair!r}.")
    valid = require(
        ((index >= 0) & (index < count)).all() & (index[0] != index[1]),
        lambda: f"pair must be two different labels, or class indices from 0 to {count - 1}; got {pair!r}.",
    )
    return namespace(valid, index).where(valid, index.astype(np.int32), -1)


def pair_of(model: Model, index: PairIndex) -> tuple[Any, Float[Array, " 2"]]:
    """Two classes, and their log-priors scaled to sum to 1. Only their own factors are inverted."""
    classes = classes_of(model, index)
    return classes.pair(np.arange(2)), classes.log_priors
