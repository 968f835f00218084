"""Names of classes and columns: how they are checked, compared and shown in errors."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Names: TypeAlias = tuple[Hashable, ...]
Categories: TypeAlias = tuple[Names | None, ...]

NUMPY_TIMES = (np.datetime64, np.timedelta64)


class Axis(NamedTuple):
    """The names that an argument came with, along one of its axes."""

    names: Names
    is_binding: bool = False
    """Whether they must be the model's, as a dict's must. Otherwise unknown names go by position."""


def as_names(values: Iterable[Any], count: int | None, what: str) -> Names:
    """Checks that the names are distinct, and makes them plain Python values, as a tree structure needs."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f"{what} must be a sequence of names; got {values!r}.")
    if isinstance(values, np.ndarray) and np.ma.is_masked(values):
        raise ValueError(f"{what} has masked entries. Leave them out.")
    names = tuple(map(plain, values))
    if count is not None and len(names) != count:
        raise ValueError(f"{what} must have {count} entries; got {len(names)}.")
    if len(set(names)) < len(names):
        repeated = next(name for name, times in Counter(names).items() if times > 1)
        raise ValueError(f"{what} must be distinct, but {repeated!r} occurs more than once.")
    return names


def plain(value: Any) -> Hashable:
    if hasattr(value, "as_py"):
        return value.as_py()
    # `item` would turn a NumPy date or duration into an integer.
    return value.item() if hasattr(value, "item") and not isinstance(value, NUMPY_TIMES) else value


def as_labels(labels: Iterable[Any] | None, num_classes: int) -> Names:
    return tuple(range(num_classes)) if labels is None else as_names(labels, num_classes, "labels")


def is_numbered(names: Names) -> bool:
    """Whether the names are 0, 1, ..., which is what pandas calls columns that have none."""
    return names == tuple(range(len(names)))


def find_names(given: Axis | None, wanted: Names | None, what: str, *, among_more: bool = False) -> Any:
    """Where each wanted name lies along the `given` axis, or None if that axis goes by position.

    It does unless it has a wanted name, and then it must have them all. It may have others `among_more`.
    """
    if given is None or wanted is None:
        return None
    place = {name: j for j, name in enumerate(given.names)}
    absent = [name for name in wanted if name not in place]
    if not absent and (among_more or len(given.names) == len(wanted)):
        as_names(filter(set(wanted).__contains__, given.names), None, f"The names in {what}")
        return tuple(place[name] for name in wanted)
    if not given.is_binding and (len(absent) == len(wanted) or is_numbered(given.names)):
        return None
    raise ValueError(
        f"{what} has the names {first_few(given.names)}, but needs {first_few(wanted)}. "
        "Pass an array to match by position."
    )


def first_few(names: Iterable[Any]) -> str:
    listed = list(names)
    return repr(listed[:12])[:-1] + ", ..." * (len(listed) > 12) + "]"


def describe_column(index: int, names: Names | None) -> str:
    return f"column {index if names is None else names[index]!r}"


def pick(entries: tuple[Any, ...] | None, keep: Iterable[int]) -> tuple[Any, ...] | None:
    """Returns the kept columns' entries, if there are any."""
    return entries and tuple(entries[column] for column in keep)
