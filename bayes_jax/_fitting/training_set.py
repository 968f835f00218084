"""Checks labeled rows and turns their labels into class indices."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped

from bayes_jax._core.arrays import (
    AnyArray,
    ArrayInput,
    PriorsInput,
    as_array,
    float_dtype,
    is_concrete,
    namespace,
    nan_unless,
    widen,
)
from bayes_jax._core.checks import as_count, host_value, require
from bayes_jax._inputs.schema import Categories, Names, as_labels, as_names, column_names, from_arrow
from bayes_jax._inputs.tables import read_table
from bayes_jax._models.priors import checked_priors
from bayes_jax._noise.base import Noise
from bayes_jax._scoring.sharding import is_distributed, on_one_device


class TrainingSet(NamedTuple):
    """Checked rows with their classes, and how they were observed."""

    x: Shaped[AnyArray, "rows features"]
    classes: Int[AnyArray, " rows"]
    weights: Float[AnyArray, " rows"] | None
    """A row whose traced weight or class is bad has the weight NaN, which makes the whole fit invalid."""
    labels: Names
    feature_names: Names | None
    row_shape: tuple[int, ...]
    """The leading shape that `x` came with."""
    categories: Categories | None = None
    missing: bool = False
    """Whether `x` may have gaps."""
    noise: Noise | None = None
    """The known noise in the measured columns of `x`."""

    def gathered(self) -> "TrainingSet":
        """Collects sharded rows, for a fit that works on one device."""
        x, classes, weights = jax.tree.map(on_one_device, self[:3])
        return self._replace(x=x, classes=classes, weights=weights)


def training_set(
    x: ArrayInput,
    y: ArrayInput,
    weights: ArrayInput | None,
    num_classes: int | None,
    labels: Iterable[Any] | None,
    *,
    encode_text: bool = False,
    missing: bool = False,
    noise: Noise | None = None,
) -> TrainingSet:
    """Checks a fit's arguments. If `encode_text` is set, columns that do not hold numbers become codes."""
    x = from_arrow(x)
    x, feature_names, categories = (
        read_table(x, weights) if encode_text else (as_array(x, "x"), column_names(x), None)
    )
    y = _as_label_array(y)
    if x.ndim == 0 or x.shape[-1] == 0 or y.shape != x.shape[:-1]:
        raise ValueError(f"x must have shape (rows, features) and y (rows,); got {x.shape} and {y.shape}.")
    weights = None if weights is None else checked_weights(weights, y.shape)
    y = y.reshape(-1)
    if num_classes is not None:
        names = as_labels(labels, as_count(num_classes, "num_classes"))
    elif is_concrete(y):
        y, names = encode_labels(host_value(y), labels)
    else:
        raise ValueError("A traced y must hold class indices, and needs num_classes.")
    classes, known = as_indices(y, len(names))
    if not is_concrete(known):
        weights = _invalidate(weights, known)
    rows = x.reshape(len(y), x.shape[-1])
    return TrainingSet(rows, classes, weights, names, feature_names, x.shape[:-1], categories, missing, noise)


def _as_label_array(y: ArrayInput) -> Shaped[AnyArray, "..."]:
    if not is_concrete(y) or is_distributed(y):
        return as_array(y, "y")
    array = np.asarray(y)
    # NumPy would turn a NaN among words into the word "nan".
    return np.asarray(y, object) if array.dtype.kind == "U" and array is not y else array


def checked_weights(given: ArrayInput, shape: tuple[int, ...]) -> Float[AnyArray, " rows"]:
    weights = as_array(given, "weights")
    weights = weights.astype(float_dtype(weights)) if is_distributed(weights) else widen(weights)
    if weights.shape != shape:
        raise ValueError(f"weights must have the shape of y, {shape}; got {weights.shape}.")
    weights = weights.reshape(-1)
    allowed = (weights >= 0) & (weights < np.inf)
    require(
        allowed,
        lambda row: (
            f"The weight of row {row} is {host_value(weights)[row]}; it must be finite and 0 or more."
        ),
    )
    return nan_unless(allowed, weights)


def encode_labels(
    y: Shaped[np.ndarray, " rows"], labels: Iterable[Any] | None
) -> tuple[Int[np.ndarray, " rows"], Names]:
    """Returns each row's class index, and the labels: those given, or else the sorted values of `y`."""
    if y.size == 0:
        raise ValueError("There are no rows to fit.")
    try:
        distinct, indices = _distinct(y)
        if (distinct != distinct).any() or distinct[0] is None:
            raise TypeError
    except TypeError:
        raise ValueError(
            "y has missing labels, or labels of mixed types. Drop or relabel those rows."
        ) from None
    found = as_names(distinct, None, "labels")
    if labels is None:
        return indices, found
    names = as_names(labels, None, "labels")
    unknown = [label for label in found if label not in names]
    if unknown:
        raise ValueError(
            f"y has {unknown[0]!r}, which labels lacks. If y holds class indices, pass num_classes."
        )
    return np.array([names.index(label) for label in found])[indices], names


def _distinct(
    y: Shaped[np.ndarray, " rows"],
) -> tuple[Shaped[np.ndarray, " labels"], Int[np.ndarray, " rows"]]:
    """The sorted distinct values, and each row's place among them. Small counts need no sorting."""
    if y.dtype.kind == "i" and y.min() >= 0 and y.max() < len(y):
        is_present = np.bincount(y) > 0
        places = np.cumsum(is_present, dtype=np.int32) - 1
        return np.flatnonzero(is_present), y if is_present.all() else places[y]
    distinct = np.unique(y)
    return distinct, np.searchsorted(distinct, y)


def as_indices(y: Shaped[AnyArray, " rows"], count: int) -> tuple[Int[AnyArray, " rows"], AnyArray]:
    """Returns `y` as class indices, and which of them are valid. A bad traced index becomes 0."""
    if y.dtype.kind in "OUSMm":
        raise ValueError(f"With num_classes, y must hold class indices; got dtype {y.dtype}.")
    xp = namespace(y)
    if xp is np and y.dtype.kind in "iu" and y.size and y.min() >= 0 and y.max() < count:
        return y.astype(np.int32, copy=False), np.asarray(True)
    if y.dtype.itemsize < 4:
        y = y.astype(np.int32 if y.dtype.kind in "iub" else np.float32)  # `count` may not fit in its type.
    known = (y >= 0) & (y < count) & (y.dtype.kind in "iu" or y == xp.floor(y))
    require(
        known, lambda row: f"y[{row}] is {host_value(y)[row]:g}, but class indices run from 0 to {count - 1}."
    )
    return xp.where(known, y, 0).astype(np.int32), known


def _invalidate(weights: Float[AnyArray, " rows"] | None, known: AnyArray) -> Float[AnyArray, " rows"]:
    """Gives rows of an unknown class the weight NaN. A row of weight 0 is padding, and may have any class."""
    if weights is None:
        return nan_unless(known, np.ones((), np.float32))
    return nan_unless(known | (weights == 0), weights)


def class_priors(
    counts: Float[AnyArray, " classes"], priors: PriorsInput | None, labels: Names, *, traced: bool
) -> Float[AnyArray, " classes"]:
    """Returns the given priors, or the class frequencies. Under tracing, a class with no rows gets 0."""
    given = None if priors is None else checked_priors(priors, labels)
    require(
        (counts != 0) | traced | (given is not None and given == 0),
        lambda c: f"Class {labels[c]!r} has no rows. Leave it out, or pass priors that give it 0.",
    )
    shares = counts if given is None else given * (counts != 0).astype(float_dtype(given))
    return shares / shares.sum()
