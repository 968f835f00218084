"""The true classes of rows, as indices."""

import numbers
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, Shaped

from bayes_jax._core.arrays import AnyArray, is_concrete, namespace
from bayes_jax._core.checks import host_value, require
from bayes_jax._inputs import frames
from bayes_jax._inputs.arrays import ArrayInput, as_array, is_sparse, is_tensor
from bayes_jax._inputs.columns import Coded, from_values
from bayes_jax._inputs.names import Names, as_names, first_few, is_numbered
from bayes_jax._inputs.tables import with_masks

MAX_DEVICE_RANGE = 2**20
"""A table with a place for each possible label stays small beside the rows."""
NO_LABEL = "y has missing labels, or labels of mixed types. Drop or relabel those rows."


class Labels(NamedTuple):
    cells: Shaped[AnyArray, "*rows"]
    """The labels themselves, or their places among the `values`."""
    values: Sequence[Hashable] | None = None
    """The values are given for labels that are not numbers, if those are quicker to compare so."""

    @property
    def are_numbers(self) -> bool:
        return self.values is None and self.cells.dtype.kind not in "USTMm"

    def on_host(self) -> "Labels":
        """Gathers sharded labels, unless they are traced."""
        return self._replace(cells=host_value(self.cells)) if is_concrete(self.cells) else self


def read_labels(y: ArrayInput, skipped: Bool[AnyArray, "..."] | None = None) -> Labels:
    """A `skipped` row may hold anything, and takes the label of a row that is not skipped."""
    if isinstance(y, jax.Array):
        return Labels(_filled(np.asarray(y) if is_concrete(y) and y.is_fully_replicated else y, skipped))
    if is_tensor(y) or is_sparse(y) or (isinstance(y, list | tuple) and not is_concrete(y)):
        array = as_array(y, "y")
        return (
            read_labels(array, skipped) if isinstance(array, jax.Array) else Labels(_filled(array, skipped))
        )
    if frames.is_series(y):
        column = frames.read_series(y)
        if not isinstance(column, Coded):
            return Labels(_filled(column, skipped))
        return _from_coded(column._replace(places=_filled(column.places, skipped)), column.places.shape)
    if skipped is not None and not is_concrete(skipped):
        return Labels(_filled(as_array(y, "y"), skipped))
    if skipped is not None:
        y = (
            _filled(y, skipped)
            if isinstance(y, np.ndarray)
            else _filled(with_masks(y, object), skipped).tolist()
        )
    cells = with_masks(y)
    check_unmasked(cells, "y")
    # NumPy would turn a NaN among words into the word "nan".
    if cells.dtype.kind in "OT" or (cells.dtype.kind == "U" and not isinstance(y, np.ndarray)):
        return _from_coded(from_values(np.asarray(y, object).ravel().tolist()), cells.shape)
    return Labels(np.asarray(cells))


def as_label_array(y: Any) -> Any:
    """What NumPy can read with no loss. It would turn a missing label among words into a word."""
    check_unmasked(y, "y")
    if isinstance(y, list | tuple):
        read_labels(y)
    return np.asarray(as_array(y, "y")) if is_tensor(y) else y


def _filled(cells: Any, skipped: Any) -> Any:
    if skipped is None or cells.shape != skipped.shape:
        return cells
    if not is_concrete(cells, skipped):
        return jnp.where(skipped, jnp.zeros_like(cells), cells)
    cells = host_value(cells) if isinstance(cells, jax.Array) else cells
    filled = cells.copy()
    filled[skipped] = cells[~skipped][:1]
    return filled


def check_unmasked(value: Any, name: str) -> None:
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        row = np.flatnonzero(np.ma.getmaskarray(value))[0]
        raise ValueError(f"{name} is masked in row {row}. Drop the masked rows, or fill them in.")


def _from_coded(column: Coded, shape: tuple[int, ...]) -> Labels:
    if (column.places < 0).any():
        raise ValueError(NO_LABEL)
    places = column.places.reshape(shape)
    if all(isinstance(value, numbers.Real) for value in column.values):
        array = np.array(column.values)
        if array.dtype != object:
            return Labels(np.asarray(array[places]))
    return Labels(places, column.values)


def encode_labels(y: Labels, labels: Iterable[Any] | None) -> tuple[Int[np.ndarray, " rows"], Names]:
    """Returns each row's class index, and the labels: those given, or else the sorted values of `y`."""
    cells = host_value(y.cells).ravel()
    if cells.size == 0:
        raise ValueError("There are no rows to fit.")
    distinct, indices = _distinct(cells)
    if (distinct != distinct).any():
        raise ValueError(NO_LABEL)
    found = as_names(
        distinct if y.values is None else [y.values[place] for place in distinct], None, "labels"
    )
    try:
        names = tuple(sorted(found)) if labels is None else as_names(labels, None, "labels")  # type: ignore[type-var]
    except TypeError:
        raise ValueError(NO_LABEL) from None
    if names == found:
        return indices, names
    index_of = {label: index for index, label in enumerate(names)}
    for label in found:
        if label not in index_of:
            raise ValueError(
                f"y has {label!r}, which labels lacks. If y holds class indices, pass num_classes."
            )
    return np.array([index_of[label] for label in found], np.int32)[indices], names


def encode_on_device(y: Labels, labels: Iterable[Any] | None) -> tuple[Int[AnyArray, " rows"], Names]:
    """`encode_labels` for a JAX array. Of integers in a short range, it fetches only the distinct ones."""
    cells = y.cells
    if cells.dtype.kind not in "iu" or not cells.size:
        return encode_labels(y, labels)
    low, high = jax.device_get((cells.min(), cells.max()))
    if int(high) - int(low) >= MAX_DEVICE_RANGE:
        return encode_labels(y, labels)
    offsets = (cells.ravel() - low).view(f"uint{8 * cells.dtype.itemsize}")
    is_present = np.asarray(jnp.zeros(int(high) - int(low) + 1, bool).at[offsets].set(True))
    places = np.zeros(len(is_present), np.int32)
    distinct = np.array([int(low) + offset for offset in np.flatnonzero(is_present).tolist()], cells.dtype)
    places[is_present], names = encode_labels(Labels(distinct), labels)
    return jnp.asarray(places)[offsets], names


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


def indices_or_labels(y: Any, truth: Labels, names: Names | None) -> Labels:
    """A `y` that should hold indices may hold the classes' `names`. It is read in the way that fits."""
    if not (names and truth.are_numbers) or is_numbered(names) or isinstance(y, jax.Array):
        return truth
    cells = truth.cells
    if not (is_concrete(cells) and cells.size and cells.min().item() in names):
        return truth
    if not set(found := np.unique(cells).tolist()) <= set(names):
        return truth
    indices = encode_labels(truth, names)[0].reshape(cells.shape)
    if set(found) <= set(range(len(names))) and (indices != cells).any():
        raise ValueError(
            f"The integers in y could be labels, or positions among the labels {first_few(names)}. "
            "For labels, pass labels=, and no num_classes. For positions, pass y=jnp.array(y)."
        )
    return Labels(indices)


def as_indices(labels: Labels, count: int) -> tuple[Int[AnyArray, " rows"], AnyArray]:
    """Returns flat class indices, and which of them are valid. A bad traced index becomes 0."""
    if not labels.are_numbers:
        raise ValueError("y must hold class indices here, as it must with num_classes; got labels.")
    y = labels.cells.reshape(-1)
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
