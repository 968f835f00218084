"""Users' rows as an array of features: with a new schema for a fit, or with a model's for scoring."""

import contextlib
import math
import numbers
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Shaped

from bayes_jax._core.arrays import AnyArray, is_concrete, namespace
from bayes_jax._inputs import frames
from bayes_jax._inputs.arrays import ArrayInput, as_array, as_csr, is_sparse, is_tensor
from bayes_jax._inputs.columns import holds_words
from bayes_jax._inputs.names import (
    Axis,
    Categories,
    Names,
    describe_column,
    find_names,
    first_few,
    is_numbered,
)
from bayes_jax._inputs.schema import encode, infer_categories
from bayes_jax._inputs.tables import Table, any_table, named_table, names_of_rows

BATCH_CELLS = 2**22
"""Sparse rows are made dense this many cells at a time."""


class SparseRows:
    """Rows of a sparse array, in SciPy's compressed form. A slice of them is a dense array."""

    ndim = 2

    def __init__(self, matrix: Any) -> None:
        self.matrix = as_csr(matrix)
        self.shape: tuple[int, int] = matrix.shape
        self.dtype: np.dtype = as_array(self.matrix.data[:0], "x").dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Shaped[np.ndarray, "rows features"]:
        return np.asarray(as_array(self.matrix[rows], "x"))

    @property
    def batch_rows(self) -> int:
        return max(1, BATCH_CELLS // self.shape[1])

    def take_columns(self, columns: tuple[int, ...]) -> "SparseRows":
        return SparseRows(self.matrix[:, list(columns)])

    def canonical(self) -> "SparseRows":
        """The same rows with one entry at most in each cell. The caller's matrix is left as it is."""
        if self.matrix.has_canonical_format:
            return self
        matrix = self.matrix.copy()
        matrix.sum_duplicates()
        return SparseRows(matrix)

    def padded(self, count: int) -> "SparseRows":
        """These rows, and then empty ones up to `count`."""
        matrix = self.matrix
        bounds = np.pad(matrix.indptr, (0, count - len(self)), "edge")
        return SparseRows(type(matrix)((matrix.data, matrix.indices, bounds), (count, self.shape[1])))


class Encoded:
    """Rows that have been read already, so that their codes are not taken for values."""

    def __init__(self, array: Shaped[AnyArray, "rows features"]) -> None:
        self.array = array
        self.shape = array.shape

    def __getitem__(self, rows: slice) -> "Encoded":
        return Encoded(self.array[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype, copy=copy)


Rows: TypeAlias = Shaped[AnyArray, "..."] | SparseRows


def has_nan(x: Rows) -> bool:
    values = x.matrix.data if isinstance(x, SparseRows) else x
    return bool(namespace(values).isnan(values).any())


class Features(NamedTuple):
    x: Rows
    names: Names | None
    categories: Categories | None


def read_features(
    x: ArrayInput | Table, weights: ArrayInput | None = None, *, with_text: bool = False
) -> Features:
    """Reads the rows of a fit. `with_text`, a column of anything but numbers becomes codes.

    A row of weight 0 adds no category.
    """
    table = any_table(x) if with_text else named_table(x)
    if table is None:
        return Features(_as_rows(x), None, None)
    names = table.names
    if not with_text:
        try:
            return Features(table.numbers("x"), names, None)
        except ValueError as error:
            has_text = any(holds_words(table.column(j)) for j in table.maybe_text())
            raise ValueError(f"{error}{' For text, use fit_independent.' * has_text}") from None
    is_read = None
    if weights is not None and is_concrete(weights):
        given = np.asarray(as_array(weights, "weights"))
        is_read = given.ravel() != 0 if given.shape == table.row_shape else None
    table = table.cached()
    categories = tuple(infer_categories(table.column(j), key, is_read) for j, key in enumerate(table.keys))
    if not any(categories):
        return Features(table.numbers("x"), names, None)
    return Features(encode(table, categories), names, categories)


def read_rows(
    x: ArrayInput | Encoded | SparseRows, names: Names | None, categories: Categories | None
) -> Rows:
    """Reads rows for a model with these column names and categories. An array of numbers holds codes."""
    if isinstance(x, Encoded):
        return x.array
    if isinstance(x, SparseRows):
        return x
    if isinstance(x, jax.Array) or (type(x) is np.ndarray and x.dtype.kind == "f" and categories is None):
        return as_array(x, "x")
    is_named = not set(names_of_rows(x) or ()).isdisjoint(names or ())
    table = any_table(x) if categories is not None or is_named else named_table(x)
    if table is None:
        if categories is not None and is_concrete(x):
            _check_codes_are_not_values(categories, names)
        return _as_rows(x)
    if is_named or table.frame is not None or named_table(x) is not None:
        table = table.select(find_columns(table, names))
    if categories is None:
        return table.numbers("x")
    if len(table.keys) != len(categories):
        raise ValueError(
            f"x must have shape (..., {len(categories)}); got {(*table.row_shape, len(table.keys))}."
        )
    return encode(table, categories)


def comparable_rows(x: Any) -> Rows:
    """Known rows as numbers, equal where the rows are. A column of lists counts as 0."""
    table = any_table(x)
    if table is None:
        return _as_rows(x)
    if not table.maybe_text():
        return table.numbers("x")

    def read(j: int) -> Shaped[np.ndarray, " rows"]:
        with contextlib.suppress(ValueError):
            column = table.column(j)
            if not isinstance(column, np.ndarray):
                return column.places
            if column.ndim == 1:
                return column.astype(np.float64)
        return np.zeros(math.prod(table.row_shape))

    return table.stack(read)


def _as_rows(x: Any) -> Rows:
    return SparseRows(x) if is_sparse(x) and x.ndim == 2 else as_array(x, "x")


def find_columns(table: Table, names: Names | None) -> tuple[int, ...]:
    """Where the model's features lie among a table's columns."""
    keys = table.keys
    present = set(table.keys)
    in_order = tuple(range(len(keys)))
    if names is None:
        return find_names(Axis(keys), in_order, "x") if present == set(in_order) else in_order
    if is_numbered(keys) and len(keys) == len(names) and present != set(names):
        return in_order
    if absent := [name for name in names if name not in present]:
        raise ValueError(
            f"x lacks the model's columns {first_few(absent)}. Pass an array to match columns by position."
        )
    return find_names(Axis(keys), names, "x", among_more=True)


def _check_codes_are_not_values(categories: Categories, names: Names | None) -> None:
    for j, values in enumerate(categories):
        if any(isinstance(value, numbers.Real) and value != code for code, value in enumerate(values or ())):
            raise ValueError(
                f"The categories of {describe_column(j, names)} are numbers, so a bare number could be a "
                "value or a code. Pass values in a DataFrame, or codes in a jax.Array."
            )


class Header(NamedTuple):
    """What a table's column names mean for values that come beside it, such as error bars."""

    names: Names | None = None
    """The features' names: the model's, or else the table's."""
    is_reordered: bool = False
    """Whether the table has the features in another order than the model."""


def header_of(x: Any, names: Names | None) -> Header:
    table = named_table(x) if set(names_of_rows(x) or ()).isdisjoint(names or ()) else any_table(x)
    if table is None:
        return Header(names)
    found = find_columns(table, names)
    return Header(names or table.select(found).names, list(found) != sorted(found))


def is_whole(x: Any) -> bool:
    """Whether `x` is one array or table, and not an iterable of them."""
    return (hasattr(x, "shape") and hasattr(x, "__getitem__")) or is_sparse(x) or is_tensor(x)


def as_sliceable(x: Any) -> Any:
    """`x` as rows that `slice_rows` takes and that are read only then; or None if it must be read whole."""
    if is_sparse(x) and x.ndim == 2:
        return as_csr(x)
    if not (hasattr(x, "shape") and hasattr(x, "__getitem__")):
        return None
    return x if len(x.shape) + bool(getattr(getattr(x, "dtype", None), "names", None)) == 2 else None


def slice_rows(x: Any, start: int, stop: int) -> Any:
    return (x.iloc if frames.is_pandas(x) else x)[start:stop]


def is_empty(x: Any) -> bool:
    """Whether it has neither rows nor columns, as an empty list."""
    return len(x) == 0 if isinstance(x, list | tuple) else getattr(x, "shape", None) == (0,)


def is_memory_mapped(x: Any) -> bool:
    return isinstance(x, np.memmap)
