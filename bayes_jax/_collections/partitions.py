"""A Dask collection as the source of a fit. Each pass is a task for each part, and a tree of merges."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, final

import jax
import numpy as np

from bayes_jax._collections.kinds import as_lazy_array, is_lazy_frame
from bayes_jax._collections.shipping import Job
from bayes_jax._core.arrays import float_dtype
from bayes_jax._core.checks import as_count
from bayes_jax._inputs.labels import encode_labels, read_labels
from bayes_jax._inputs.names import Categories, Names, as_labels
from bayes_jax._inputs.rows import Features, read_features
from bayes_jax._inputs.schema import MAX_CATEGORIES, categories_of, encode
from bayes_jax._inputs.tables import any_table
from bayes_jax._noise.base import Noise
from bayes_jax._sources.source import Dataset, Source
from bayes_jax._sources.training_set import Schema, TrainingSet, labeled
from bayes_jax._sources.weights import WeightSums, weight_sums

S = TypeVar("S")
FAN_IN = 8
"""A task merges so many summaries."""


class Part(NamedTuple):
    """Some rows, with one axis."""

    x: Any
    y: Any
    weights: Any


def rows_with_labels(y: Any, no_labels: tuple[Any, ...] | None) -> Any:
    """If `no_labels` is given, the rows whose label is null or among those are left out."""
    if no_labels is None:
        return slice(None)
    import pandas as pd  # Only xarray's labels come here, and it needs pandas too.

    cells = np.ravel(y)
    is_kept = functools.reduce(np.logical_and, (cells != mark for mark in no_labels), pd.notna(cells))
    return slice(None) if is_kept.all() else np.flatnonzero(is_kept)


def as_table(keys: Names | None, is_stacked: bool, kept: Any, *arrays: np.ndarray) -> Any:
    """The `kept` rows of one array with the features last, or of one array for each feature."""
    values = arrays[0].reshape(-1, arrays[0].shape[-1])[kept] if is_stacked else None
    if keys is None:
        return values
    import pandas as pd  # Only xarray has names, and it needs pandas too.

    if is_stacked:
        return pd.DataFrame(values, columns=list(keys), copy=False)
    return pd.DataFrame(
        {key: array.ravel()[kept] for key, array in zip(keys, arrays, strict=True)}, copy=False
    )


@final
@dataclasses.dataclass(frozen=True)
class Partitions(Dataset):
    parts: list[Any]
    """Each is a delayed `Part`."""
    surveyed: list[Any]
    """The same, with only the columns that may hold categories. A file's others are then not read."""
    example: Any
    """Rows with the columns and types of all."""
    num_classes: int | None = None

    def labeled_by(
        self,
        column: Any,
        labels: Iterable[Any] | None,
        *,
        encode_text: bool,
        missing: bool,
        noise: Noise | None,
    ) -> Source:
        empty = read_features(self.example, with_text=encode_text)
        survey = _in_tree(self.surveyed, Job(_survey, encode_text), Job(_Survey.merge))
        if not survey.labels:
            raise ValueError("There are no rows to fit.")
        if self.num_classes is not None:
            names = as_labels(labels, as_count(self.num_classes, "num_classes"))
        else:
            names = encode_labels(read_labels(list(survey.labels)), labels)[1]
        keys = empty.names or range(empty.x.shape[-1])
        categories = tuple(map(survey.categories.get, keys))
        reader = _Reader(names, self.num_classes, categories if any(categories) else None, missing, noise)
        source = _InTasks(self.parts, reader, survey.rows, np.result_type(empty.x.dtype, survey.dtype), empty)
        if survey.has_weights:
            factor = float(source.reduce(_weight_sums, WeightSums.plus).factor())
            source.reader = reader._replace(factor=factor)
        return source


def of_frame(x: Any, beside: dict[str, Any]) -> Partitions:
    for name, values in beside.items():
        if not is_lazy_frame(values) or values.npartitions != x.npartitions:
            raise ValueError(
                f"For a Dask data frame, {name} must be a column's name, or a series with its partitions."
            )
    if x.ndim != 2:
        raise ValueError("x must be a data frame, with a column for each feature. Call its to_frame().")
    # As columns of one frame, they all come from one reading of each part.
    joined = x.assign(**{_column_for(name): values for name, values in beside.items()})
    names = list(map(_column_for, beside))
    text = [x.columns[j] for j in any_table(x._meta).maybe_text()]  # type: ignore[union-attr]
    return Partitions(_partitions(joined), _partitions(joined[text + names]), x._meta)


def _partitions(frame: Any) -> list[Any]:
    """Dask would join the partitions of a file if few columns are read, but all passes must see the same."""
    import dask

    with dask.config.set({"optimization.tune.active": False}):
        parts = frame.to_delayed()
    parts = parts if len(parts) == frame.npartitions else frame.to_delayed(optimize_graph=False)
    return [dask.delayed(_of_partition)(part) for part in parts]


def _column_for(name: str) -> str:
    return f"__bayes_jax_{name}__"


def _of_partition(frame: Any) -> Part:
    names = [_column_for(name) for name in Part._fields[1:]]
    return Part(frame.drop(columns=names, errors="ignore"), *map(frame.get, names))


def of_blocks(
    arrays: list[Any],
    keys: Names | None,
    is_stacked: bool,
    beside: dict[str, Any],
    no_labels: tuple[Any, ...] | None = None,
) -> Partitions:
    """`no_labels` is as in `rows_with_labels`."""
    import dask
    import dask.array as da

    first = next(array for array in arrays if isinstance(array, da.Array))
    chunks = first.chunks[: first.ndim - is_stacked]

    def blocks(name: str, values: Any, last: tuple[int, ...] = ()) -> Any:
        array = values.values if is_lazy_frame(values) else values
        array = as_lazy_array(array)
        shapes = array.shape[: array.ndim - len(last)], first.shape[: len(chunks)]
        is_known = not np.isnan([*shapes[0], *shapes[1]]).any()
        if (
            shapes[0] != shapes[1]
            if is_known
            else array.numblocks[: len(chunks)] != first.numblocks[: len(chunks)]
        ):
            raise ValueError(f"{name} must have the shape of the rows of x, {shapes[1]}; got {array.shape}.")
        wanted = dict(enumerate(chunks if is_known else ())) | {len(chunks): -1 for _ in last}
        return (array.rechunk(wanted) if wanted else array).to_delayed().ravel()

    columns = [blocks("x", array, (-1,) * is_stacked) for array in arrays]
    labels = blocks("y", beside["y"])
    weights = blocks("weights", beside["weights"]) if "weights" in beside else [None] * len(labels)
    text = [j for j, array in enumerate(arrays) if array.dtype.kind not in "iuf"]

    def parts(chosen: Sequence[int]) -> list[Any]:
        names = keys if is_stacked else tuple(keys[j] for j in chosen)  # type: ignore[index]
        read = dask.delayed(
            functools.partial(_of_block, names, is_stacked, no_labels),
            name="bayes-jax-read" + dask.base.tokenize(names, is_stacked, no_labels),
        )
        return [read(*block) for block in zip(labels, weights, *(columns[j] for j in chosen), strict=True)]

    nothing = (np.zeros((0, *first.shape[len(chunks) :]), array.dtype) for array in arrays)
    return Partitions(
        parts(range(len(arrays))), parts(text), as_table(keys, is_stacked, slice(None), *nothing)
    )


def _of_block(
    keys: Names | None,
    is_stacked: bool,
    no_labels: tuple[Any, ...] | None,
    y: Any,
    weights: Any,
    *arrays: np.ndarray,
) -> Part:
    y, kept = np.ravel(y), rows_with_labels(y, no_labels)
    x = as_table(keys, is_stacked, kept, *arrays) if arrays else None
    return Part(x, y[kept], None if weights is None else np.ravel(weights)[kept])


class _Survey(NamedTuple):
    rows: list[int]
    """How many each part has."""
    labels: frozenset[Any]
    categories: dict[Any, Names]
    has_weights: bool
    dtype: np.dtype

    def merge(self, other: "_Survey") -> "_Survey":
        categories = self.categories | other.categories
        for key in self.categories.keys() & other.categories.keys():
            if self.categories[key] != other.categories[key]:
                categories[key] = categories_of({*self.categories[key], *other.categories[key]}, key)
            if len(categories[key]) > MAX_CATEGORIES:
                raise ValueError(
                    f"The column {key!r} has over {MAX_CATEGORIES:,} values. Drop it, if it holds IDs."
                )
        dtype = np.result_type(self.dtype, other.dtype)
        return _Survey(
            self.rows + other.rows, self.labels | other.labels, categories, self.has_weights, dtype
        )


def _survey(encode_text: bool, part: Part, _: Any = None) -> _Survey:
    labels = encode_labels(read_labels(part.y), None)[1] if len(part.y) else ()
    categories, dtype = {}, np.dtype(bool)
    if len(part.y) and part.x is not None and part.x.shape[1]:
        found = read_features(part.x, part.weights, with_text=encode_text)
        pairs = zip(found.names or itertools.count(), found.categories or (), strict=False)
        categories, dtype = {key: values for key, values in pairs if values}, found.x.dtype
    return _Survey([len(part.y)], frozenset(labels), categories, part.weights is not None, dtype)


def _weight_sums(batch: TrainingSet) -> WeightSums:
    return weight_sums(np.asarray(batch.weights), batch.classes, len(batch.labels))


class _Reader(NamedTuple):
    """What all parts must agree on."""

    labels: Names
    num_classes: int | None
    categories: Categories | None
    missing: bool
    noise: Noise | None
    factor: float = 1.0
    """It turns the weights into numbers of rows."""

    def read(self, part: Part, first_row: int, dtype: np.dtype) -> TrainingSet:
        if self.categories and (table := any_table(part.x)):
            x, names = encode(table, self.categories), table.names
        else:
            x, names, _ = read_features(part.x)  # type: ignore[assignment]
        features = Features(x.astype(dtype, copy=False), names, self.categories)
        data = labeled(features, part.y, part.weights, self.num_classes, self.labels, is_chunk=True)
        weights = None if data.weights is None else data.weights * self.factor
        return data._replace(weights=weights, missing=self.missing, noise=self.noise, first_row=first_row)


@final
class _InTasks(Source):
    def __init__(
        self, parts: list[Any], reader: _Reader, rows: list[int], dtype: np.dtype, empty: Features
    ) -> None:
        starts = np.cumsum([0, *rows]).tolist()
        self.parts = list(itertools.compress(parts, rows))
        self.starts = list(itertools.compress(starts, rows))
        self.num_rows = starts[-1]
        self.reader = reader
        self.dtype = dtype
        labels, _, categories, missing, noise, _ = reader
        precision = float_dtype(np.empty(0, dtype))
        self.schema = Schema(
            labels, empty.names, empty.x.shape[1], precision, categories, missing, noise is not None
        )

    def __getstate__(self) -> dict[str, Any]:
        """A summarizer may hold its source, and a worker needs none of the graph."""
        return vars(self) | {"parts": [], "starts": []}

    def batches(self) -> Iterator[TrainingSet]:
        for part, start in zip(self.parts, self.starts, strict=True):
            yield self.reader.read(part.compute(), start, self.dtype)

    def reduce(self, summarize: Callable[[TrainingSet], S], merge: Callable[[S, S], S]) -> S:
        return _in_tree(
            self.parts, Job(_summarize, summarize, self.reader, self.dtype), Job(merge), self.starts
        )


def _summarize(summarize: Callable[..., S], reader: _Reader, dtype: np.dtype, part: Part, start: int) -> S:
    return jax.device_get(summarize(reader.read(part, start, dtype)))


def _in_tree(parts: list[Any], summarize: Job, merge: Job, starts: Sequence[int] | None = None) -> Any:
    """The order of the merges is fixed, so the result does not depend on which worker did what."""
    import dask

    summarizing, merging = summarize.as_task(), merge.as_task()
    level = [
        dask.delayed(_call)(summarizing, *pair)
        for pair in zip(parts, starts or itertools.repeat(0), strict=False)
    ]
    while len(level) > 1:
        level = [dask.delayed(_fold)(merging, *level[k : k + FAN_IN]) for k in range(0, len(level), FAN_IN)]
    return level[0].compute().value


class _Summary:
    """Keeps Dask from searching a summary for tasks, and from rebuilding its tuples."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _call(job: Job, *arguments: Any) -> _Summary:
    return _Summary(job(*arguments))


def _fold(merge: Job, *summaries: _Summary) -> _Summary:
    return _Summary(functools.reduce(merge, (summary.value for summary in summaries)))
