"""Puts arguments that carry names, such as priors, costs and error bars, in the model's order."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Shaped

from bayes_jax._core.arrays import AnyArray, is_concrete, namespace
from bayes_jax._inputs import frames
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array, is_tensor
from bayes_jax._inputs.labels import check_unmasked
from bayes_jax._inputs.names import Axis, Names, as_names, find_names, first_few, is_numbered, plain
from bayes_jax._inputs.tables import named_table, names_of_rows

ClassInput: TypeAlias = ArrayInput | Hashable
"""One or more classes, by label or by index."""


def axis_of(value: Any, axis: int = -1) -> Axis | None:
    """The names along the last axis, or with -2 along a data frame's rows."""
    if isinstance(value, Mapping):
        return Axis(tuple(map(plain, value)), True) if axis == -1 else None
    if hasattr(type(value), "indexes") and hasattr(value, "dtype"):  # It is a DataArray.
        index = value.indexes.get(value.dims[axis]) if value.ndim >= -axis else None
        names = () if index is None else tuple(map(plain, index.tolist()))
        return None if is_numbered(names) else Axis(names)
    if frames.is_pandas(value):
        index = value.axes[axis] if value.ndim >= -axis else None
        if index is None:
            return None
        names = tuple(index.tolist())
        is_default = hasattr(index, "step") and index.name is None and is_numbered(names)
        return None if is_default else Axis(names)
    if axis == -1 and names_of_rows(value):
        return Axis(value._fields) if hasattr(value, "_fields") else axis_of(value[0])
    table = named_table(value) if axis == -1 else None
    return None if table is None else Axis(table.keys)


def named_array(value: NamedInput, what: str) -> tuple[Shaped[AnyArray, "..."], Axis | None]:
    """The array, and the names along its last axis. A dict holds the entries of that axis."""
    if not isinstance(value, Mapping):
        return as_array(value, what), axis_of(value)
    if value and set(map(type, value.values())) <= {float, np.float64}:
        return as_array(list(value.values()), what), axis_of(value)
    entries = [as_array(entry, what) for entry in value.values()]
    if len({entry.shape for entry in entries if entry.ndim}) > 1 or not entries:
        raise ValueError(f"{what} must have values that are numbers, or arrays of one shape.")
    xp = namespace(entries)
    return xp.stack(xp.broadcast_arrays(*entries), axis=-1), axis_of(value)


def reordered(array: Shaped[AnyArray, "..."], places: Any, axis: int = -1) -> Shaped[AnyArray, "..."]:
    """Applies what `find_names` found."""
    if places is None or places == tuple(range(array.shape[axis])):
        return array
    return array.take(np.array(places), axis=axis)


def by_name(value: NamedInput, what: str, *axes: Names | None) -> Shaped[AnyArray, "..."]:
    """`as_array`, with each of the last axes in the order of its wanted names, if it carries them."""
    if isinstance(value, list | tuple) and len(axes) > 1 and any(map(axis_of, value[:1])):
        return as_array([by_name(entry, what, *axes[1:]) for entry in value], what)
    array = named_array(value, what)[0] if len(axes) == 1 else as_array(value, what)  # type: ignore[arg-type]
    for axis in range(-min(len(axes), array.ndim, 2), 0):
        if axes[axis] is not None:
            array = reordered(array, find_names(axis_of(value, axis), axes[axis], what), axis)
    return array


def as_matrices(value: ArrayInput, what: str) -> tuple[Shaped[AnyArray, "..."], Axis | None]:
    """Square matrices with both axes in the order of the first one's columns, and those columns' names."""
    is_list = isinstance(value, list | tuple) and len(value) > 0 and frames.is_frame(value[0])
    axis = axis_of(value[0] if is_list else value)  # type: ignore[index]
    names = axis and axis.names
    return by_name(value, what, *[None] * is_list, names, names), axis


def by_class(value: ArrayInput, what: str, labels: Names | None) -> Shaped[AnyArray, "..."]:
    """`by_name` for an array of any rank whose first axis runs over the classes."""
    return by_name(value, what, labels, None) if frames.is_frame(value) else by_name(value, what, labels)


def names_of(value: Any, axis: int = -1) -> Names | None:
    found = axis_of(value, axis)
    return found and found.names


def as_prior_array(priors: NamedInput, labels: Names) -> Shaped[AnyArray, "... classes"]:
    """Priors in class order. Their names must be the labels, apart from any whose prior is 0."""
    array, axis = named_array(priors, "priors")
    if axis is None and frames.is_pandas(priors):
        axis = Axis(tuple(range(array.shape[-1])))
    if axis is not None:
        known = set(labels)
        others = np.array([j for j, name in enumerate(axis.names) if name not in known], int)
        if known <= set(axis.names) and not (others.size and _has_mass(array[..., others])):
            array = reordered(array, find_names(axis, labels, "priors", among_more=True))
        elif axis.is_binding or not is_numbered(axis.names):
            raise ValueError(
                f"priors names the classes {first_few(axis.names)}, but the labels are {first_few(labels)}."
            )
    if array.shape[-1:] != (len(labels),):
        raise ValueError(
            f"priors must have one entry for each of {len(labels)} classes; got shape {array.shape}."
        )
    return array


def _has_mass(priors: Shaped[AnyArray, "..."]) -> bool:
    """Traced priors may have."""
    return not is_concrete(priors) or bool(np.asarray(priors).any())


def column_indices(
    columns: NamedInput, count: int, names: Names | None, what: str, *, minimum: int = 1
) -> tuple[int, ...]:
    """Finds the columns given by position, by name or by a Boolean mask. See `positions_of` for integers."""
    if not is_concrete(columns):
        raise ValueError(f"{what} decides shapes, so it cannot be traced. Under jit, pass names or a mask.")
    listed: Any = list(columns.values()) if isinstance(columns, Mapping) else columns
    listed = listed if isinstance(listed, list | tuple) else np.atleast_1d(np.asanyarray(listed))
    is_mask = len(listed) > 0 and all(isinstance(plain(entry), bool) for entry in listed[:count])
    if is_mask and len(listed) == count:
        listed = np.flatnonzero(by_name(columns, what, names) == 1)
        names = None
    elif is_mask or any(isinstance(entry, list | np.ndarray) and np.ndim(entry) for entry in listed):
        listed = ()
        minimum = 1
    chosen = as_names(listed, None, what)
    if len(chosen) < minimum:
        raise ValueError(f"{what} must list at least one column, or be a mask of length {count}.")
    return positions_of(chosen, count, None if _is_computed(columns) else names, what, "names")


def class_indices(classes: Any, labels: Names, what: str) -> Shaped[AnyArray, "..."]:
    """The indices of classes, in any shape. Callers check the shape, and that integers are in range.

    Integers that are not all labels come back as they are. See `positions_of` for those that are.
    """
    if _is_computed(classes):
        return as_array(classes, what)
    check_unmasked(classes, what)
    classes = as_array(classes, what) if is_tensor(classes) else classes
    cells = np.asarray(classes, None if isinstance(classes, np.ndarray) else object)
    if cells.dtype.kind not in "iu":
        listed = cells.ravel().tolist() if cells.dtype == object else list(cells.flat)
        listed = listed if set(map(type, listed)) <= {int} else list(map(plain, listed))
        if not set(map(type, listed)) <= {int}:
            if not all(isinstance(entry, Hashable) for entry in listed):
                raise ValueError(f"{what} must be a rectangular array of labels or of class indices.")
            return np.reshape(positions_of(tuple(listed), len(labels), labels, what, "labels"), cells.shape)
        cells = np.array(listed).reshape(cells.shape)
    if not cells.size or is_numbered(labels) or not _is_integer_name(int(cells.min()), labels):
        return cells
    distinct = tuple(dict.fromkeys(cells.ravel().tolist()))
    if not set(distinct) <= set(labels):
        return cells
    # Where the classes vary by row, a negative index is a code such as REJECT.
    least = -math.inf if cells.ndim > 1 else 0
    found = positions_of(distinct, len(labels), labels, what, "labels", least, cells.ndim)
    order = np.argsort(distinct)
    return np.array(found)[order][np.searchsorted(distinct, cells, sorter=order)]


def positions_of(
    chosen: Names, count: int, names: Names | None, what: str, noun: str, least: float = 0, ndim: int = 1
) -> tuple[int, ...]:
    """Reads `chosen` as positions or as names, whichever fits. It refuses integers that fit both and differ.

    A float is never a position, and a `jax.Array` is never a name, so each reading has a spelling. The
    refusal shows them with the `ndim` axes that the argument has.
    """
    positions: Any = chosen
    are_positions = all(type(entry) is int and least <= entry < count for entry in chosen)
    if are_positions and not (names and chosen and _is_integer_name(positions[0], names)):
        return positions
    place = {name: j for j, name in enumerate(names or ())}
    if all(entry in place for entry in chosen):
        found = tuple(place[entry] for entry in chosen)
        if are_positions and found != chosen:
            as_floats, as_integers = (
                first_few(map(kind, positions)) if ndim else kind(positions[0]) for kind in (float, int)
            )
            if ndim > 1:
                as_floats = f"np.array({what}, float)"
                as_integers = what
            raise ValueError(
                f"The integers in {what} could be {noun}, or positions among the {noun} {first_few(place)}. "
                f"For {noun}, pass {what}={as_floats}. For positions, pass {what}=jnp.array({as_integers})."
            )
        return found
    if are_positions:
        return positions
    for entry in chosen:
        if entry not in place and not (type(entry) is int and least <= entry < count):
            known = f"{noun} {first_few(names)} or the " if names else ""
            raise ValueError(
                f"{what} has {entry!r}, which is not among the {known}positions 0 to {count - 1}."
            )
    raise ValueError(f"{what} must be all positions or all {noun}; got {first_few(chosen)}.")


def _is_integer_name(entry: int, names: Names) -> bool:
    """Python takes 1 for True, but a user does not."""
    return entry in names and not isinstance(names[names.index(entry)], bool)


def _is_computed(value: Any) -> bool:
    """Whether it holds JAX's arrays, in which the library itself gives positions."""
    if isinstance(value, list | tuple):
        return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return isinstance(value, jax.Array) and value.dtype.kind != "b"
