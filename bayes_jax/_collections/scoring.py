"""Runs a call that treats each row by itself over a collection, and labels its results."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np

from bayes_jax._collections.kinds import as_lazy_array, is_collection, is_labeled, is_lazy, is_lazy_frame
from bayes_jax._collections.labeled import labeled_rows, rows_of
from bayes_jax._collections.shipping import Job
from bayes_jax._core.arrays import is_concrete
from bayes_jax._core.rowwise import per_row_bytes
from bayes_jax._inputs.names import Names
from bayes_jax._models.model import check_model

Function = TypeVar("Function", bound=Callable[..., Any])


def row_by_row(*axes: str, rows: str = "x") -> Callable[[Function], Function]:
    """Lets the argument `rows` be a collection. `axes` names the last axes of results that have any."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        place = list(signature.parameters).index(rows)

        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            x = arguments[place] if len(arguments) > place else options.get(rows)
            if not is_collection(x):
                return function(*arguments, **options)
            others = signature.bind(*arguments, **options).arguments
            del others[rows]
            return _over(x, _Call(call, rows, others, axes))

        return cast(Function, call)

    return decorate


class _Call(NamedTuple):
    function: Callable[..., Any]
    rows: str
    others: dict[str, Any]
    axes: tuple[str, ...]

    def on(self, x: Any, **changed: Any) -> Any:
        return self.function(**self.others | changed, **{self.rows: x})

    def map_fields(self, change: Callable[[int, str, Any], Any], result: Any) -> Any:
        """`change` gets each array's place among the result's, its name, and the array."""
        fields, structure = jax.tree.flatten_with_path(result)
        names = (path[-1].name if path else self.function.__name__ for path, _ in fields)
        return jax.tree.unflatten(structure, map(change, range(len(fields)), names, jax.tree.leaves(result)))

    def named_axes(self, count: int, feature_dim: Hashable = "feature") -> dict[Hashable, Names | None]:
        model = self.others.get("model")
        labels = model and model.labels
        if (classifier := self.others.get("classifier")) is not None:
            labels = tuple(np.asarray(getattr(classifier, "classes_", ())).tolist())
        names: Any = {
            "label": ("label", labels),
            "feature": (feature_dim, model and model.feature_names),
        }
        return dict(names.get(axis, (axis, None)) for axis in self.axes[len(self.axes) - count :])


def _over(x: Any, call: _Call) -> Any:
    if (model := call.others.get("model")) is not None:
        check_model(model)
    names = model and model.feature_names
    if is_lazy_frame(x):
        return _over_partitions(
            x[list(names)] if names and x.ndim == 2 and set(names) <= set(x.columns) else x, call
        )
    if not is_labeled(x):
        return _over_blocks([x], None, True, call)
    found = labeled_rows(x, names, model and model.num_features)
    if is_lazy(x):
        result = _over_blocks([array.data for array in found.arrays], found.keys, found.is_stacked, call)
    else:
        priors = {"priors": found.aligned_priors(call.others["priors"])} if "priors" in call.others else {}
        result = call.on(found.rows(), **priors)
        if not is_concrete(result):  # xarray cannot hold a traced value.
            return result
        result = jax.tree.map(np.array, result)

    def labeled(_: int, name: str, values: Any) -> Any:
        return found.labeled(values, name, call.named_axes(values.ndim - len(found.dims), found.feature_dim))

    return call.map_fields(labeled, result)


def _shared(call: _Call) -> Any:
    """The call as one task."""
    noise, key, priors = map(call.others.get, ("noise", "key", "priors"))
    settings = call.others.get("rule"), *(noise if isinstance(noise, list | tuple) else [noise])
    is_by_row = any(per_row_bytes(part) for part in settings if hasattr(part, "__dataclass_fields__"))
    if (
        is_by_row
        or (priors is not None and np.ndim(priors) > 1)
        or call.others.get("log_likelihood") is not None
        or (key is not None and jax.random.key_data(key).ndim > 1)
    ):
        raise ValueError(
            "All rows of a Dask collection must share their priors, noise, costs and key. For values that "
            "differ from row to row, make this call inside map_blocks or map_partitions."
        )
    return Job(_on_part, call).as_task()


def _on_part(call: _Call, x: Any, number: int) -> list[np.ndarray]:
    """Each part has its own random numbers, which a task that is run again repeats."""
    key = call.others.get("key")
    result = call.on(x) if key is None else call.on(x, key=jax.random.fold_in(key, number))
    return list(map(np.array, jax.tree.leaves(result)))


def _over_blocks(arrays: list[Any], keys: Names | None, is_stacked: bool, call: _Call) -> Any:
    import dask.array as da

    if is_stacked:
        arrays = [arrays[0].rechunk({-1: -1}) if arrays[0].numblocks[-1] > 1 else arrays[0]]
    else:
        axes = tuple(range(arrays[0].ndim))
        arrays = da.unify_chunks(*(part for array in arrays for part in (as_lazy_array(array), axes)))[1]
    first = arrays[0]
    rank = first.ndim - is_stacked
    job = _shared(call)
    read = functools.partial(rows_of, keys, is_stacked)
    # One row shows the results' types, and has bad arguments refused at once.
    example = call.on(read([np.zeros((1, *first.shape[rank:]), array.dtype) for array in arrays]))
    parts = da.map_blocks(
        _on_block,
        *arrays,
        job=job,
        read=read,
        counts=first.numblocks[:rank],
        drop_axis=[rank] * is_stacked,
        meta=np.empty((0,) * rank, object),
        token=call.function.__name__,
    )

    def field(place: int, _: str, like: Any) -> Any:
        chunks = *parts.chunks, *((size,) for size in like.shape[1:])
        new_axes = list(range(rank, len(chunks))) or None
        meta = np.empty((0,) * len(chunks), like.dtype)
        return da.map_blocks(operator.getitem, parts, place, chunks=chunks, new_axis=new_axes, meta=meta)

    return call.map_fields(field, example)


def _on_block(
    *blocks: np.ndarray, job: Job, read: Callable[..., Any], counts: Any, block_id: Any = None
) -> Any:
    return job(read(blocks), int(np.ravel_multi_index(block_id[: len(counts)], counts)) if counts else 0)


def _over_partitions(x: Any, call: _Call) -> Any:
    job = _shared(call)
    if x.ndim != 2:
        raise ValueError("x must be a data frame, with a column for each feature. Call its to_frame().")
    sample = x._meta_nonempty
    example = call.on(sample)
    likes = jax.tree.leaves(example)
    if any(like.ndim > 2 for like in likes):
        raise ValueError("This result has more axes than a data frame. Pass x.to_dask_array().")
    parts = x.map_partitions(_on_partition, job, meta=_as_frame(likes, sample.index).iloc[:0])
    starts = np.cumsum([0, *(math.prod(like.shape[1:]) for like in likes)]).tolist()

    def field(place: int, name: str, like: Any) -> Any:
        if like.ndim == 1:
            return parts[starts[place]].rename(name)
        columns = range(starts[place], starts[place + 1])
        (names,) = call.named_axes(1).values()
        return parts[list(columns)].map_partitions(_with_columns, list(names or range(len(columns))))

    return call.map_fields(field, example)


def _with_columns(frame: Any, names: list[Hashable]) -> Any:
    return frame.set_axis(names, axis=1)


def _on_partition(frame: Any, job: Job, partition_info: Any = None) -> Any:
    return _as_frame(job(frame, partition_info["number"]), frame.index)


def _as_frame(fields: list[Any], index: Any) -> Any:
    import pandas as pd

    columns = (
        column for field in map(np.asarray, fields) for column in (field.T if field.ndim > 1 else [field])
    )
    return pd.DataFrame(dict(enumerate(columns)), index, copy=False)


def cell_by_cell(function: Callable[[Any], np.ndarray], values: Any) -> Any:
    """Maps the cells of a collection. Those of a lazy one become objects, since its parts must agree."""
    if is_labeled(values):
        return values.copy(
            data=cell_by_cell(function, values.data) if is_lazy(values) else function(values.values)
        )
    if is_lazy_frame(values):
        return values.map_partitions(_on_series, function, meta=(values.name, object))
    return values.map_blocks(
        lambda block: function(block).astype(object), meta=np.empty((0,) * values.ndim, object)
    )


def _on_series(series: Any, function: Callable[[Any], np.ndarray]) -> Any:
    return type(series)(function(series.to_numpy()), series.index, object, series.name)
