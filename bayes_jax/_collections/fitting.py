"""Turns a collection, and the values beside its rows, into the arguments that a fit takes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from bayes_jax._collections.kinds import is_collection, is_labeled, is_lazy, is_lazy_frame, with_flat_rows
from bayes_jax._collections.labeled import labeled_rows, no_data_marks
from bayes_jax._collections.partitions import Partitions, as_table, of_blocks, of_frame, rows_with_labels
from bayes_jax._core.rowwise import map_row_fields
from bayes_jax._models.model import Model

Function = TypeVar("Function", bound=Callable[..., Any])
BESIDE_ROWS = "y", "weights", "groups", "unlabeled"


def fits_collections(*, in_tasks: bool) -> Callable[[Function], Function]:
    """Lets `x` be a collection. A lazy one is fitted `in_tasks`, or else computed."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        place = list(signature.parameters).index("x")

        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            if not is_collection(arguments[place] if len(arguments) > place else options.get("x")):
                return function(*arguments, **options)
            given = signature.bind(*arguments, **options).arguments
            return function(**given | _translated(given, in_tasks))

        return cast(Function, call)

    return decorate


def _translated(given: dict[str, Any], in_tasks: bool) -> dict[str, Any]:
    x = given["x"]
    beside = {name: given[name] for name in BESIDE_ROWS if given.get(name) is not None}
    if is_lazy_frame(x) or hasattr(x, "data_vars"):
        x, beside = _without_named(x, beside)
    in_tasks = in_tasks and is_lazy(x)
    if in_tasks and "unlabeled" in beside:
        raise ValueError("A fit on a Dask collection takes no unlabeled rows. Compute x, or leave them out.")
    if not is_labeled(x):
        if in_tasks:
            return _in_tasks(
                of_frame(x, beside) if is_lazy_frame(x) else of_blocks([x], None, True, beside), given
            )
        return {
            name: value.compute() if is_lazy(value) else value for name, value in (beside | {"x": x}).items()
        }
    model = given.get("model")
    names, count = (model.feature_names, model.num_features) if isinstance(model, Model) else (None, None)
    y = beside["y"]
    found = labeled_rows(x, names, count, y.dims if is_labeled(y) else None)
    beside = {name: found.aligned(value, name) for name, value in beside.items()}
    no_labels = no_data_marks(y) if is_labeled(y) and "unlabeled" not in beside else None
    if in_tasks:
        values = {name: value.data if is_labeled(value) else value for name, value in beside.items()}
        arrays = [array.data for array in found.arrays]
        return _in_tasks(of_blocks(arrays, found.keys, found.is_stacked, values, no_labels), given)
    for name, value in beside.items():
        if np.shape(value) != found.shape:
            raise ValueError(
                f"{name} must have the shape of the rows of x, {found.shape}; got {np.shape(value)}."
            )
    kept = rows_with_labels(beside["y"], no_labels)
    changed = {
        name: np.ravel(value)[kept] if np.ndim(value) > 1 or is_labeled(value) else value
        for name, value in beside.items()
    }
    changed["x"] = as_table(found.keys, found.is_stacked, kept, *(array.values for array in found.arrays))
    if (noise := given.get("noise")) is not None:
        flat = with_flat_rows(tuple(noise) if isinstance(noise, list) else noise, found.shape)
        changed["noise"] = map_row_fields(lambda value, _: value[kept], flat)
    return changed


def _without_named(x: Any, beside: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A value beside the rows may be the name of a column, or of a variable."""
    named = {name: value for name, value in beside.items() if isinstance(value, str)}
    for name, column in named.items():
        if column not in (x.columns if is_lazy_frame(x) else x.variables):
            raise ValueError(f"{name} names {column!r}, which x does not have.")
    taken = list(named.values())
    rest = x.drop(columns=taken) if is_lazy_frame(x) else x.drop_vars(taken)
    return rest, beside | {name: x[column] for name, column in named.items()}


def _in_tasks(rows: Partitions, given: dict[str, Any]) -> dict[str, Any]:
    return {
        "x": dataclasses.replace(rows, num_classes=given.get("num_classes")),
        "y": "",
        "weights": None,
        "num_classes": None,
    }
