"""Columns of pandas, polars and Arrow. None of them is imported, and narwhals only once it is needed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bayes_jax._inputs.columns import Coded, Column, from_values
from bayes_jax._inputs.names import Names, plain


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def is_frame(value: Any) -> bool:
    """Whether it is a table of pandas, polars or Arrow."""
    if is_pandas(value):
        return value.ndim == 2
    if hasattr(value, "collect_schema") and not hasattr(value, "shape"):
        raise ValueError("A lazy table has no rows yet. Call its collect() first.")
    return _is_arrow(value) and (hasattr(type(value), "columns") or hasattr(type(value), "schema"))


def is_series(value: Any) -> bool:
    """Whether it is a column of pandas, polars or Arrow."""
    return (is_pandas(value) or _is_arrow(value)) and not is_frame(value)


def row_names(value: Any) -> Names | None:
    """The names of the entries of a pandas Series or of a named tuple, either of which may be a row."""
    if is_pandas(value) and value.ndim == 1:
        return tuple(value.index.tolist())
    return getattr(value, "_fields", None) if isinstance(value, tuple) else None


def _is_arrow(value: Any) -> bool:
    return hasattr(value, "__arrow_c_stream__") or hasattr(value, "__arrow_c_array__")


class Frame(NamedTuple):
    names: Names
    rows: int
    column: Callable[[int], Column]
    """It reads a column by position."""
    are_numbers: Callable[[], list[bool]]
    """It tells, without reading them, which columns have one of NumPy's types of numbers."""
    block: Callable[[list[int] | slice], np.ndarray]
    """It reads such columns all at once."""


def open_frame(frame: Any) -> Frame:
    if is_pandas(frame):
        return Frame(
            tuple(frame.columns.tolist()),
            len(frame),
            lambda j: _from_pandas(frame.iloc[:, j]),
            lambda: [isinstance(kind, np.dtype) and kind.kind in "iuf" for kind in frame.dtypes],
            lambda kept: (frame if kept == slice(None) else frame.iloc[:, kept]).to_numpy(),
        )
    import narwhals.stable.v2 as nw

    table = nw.from_native(frame, pass_through=True)
    if not isinstance(table, nw.DataFrame):
        table = nw.from_arrow(frame, backend="pyarrow")
    index = saved_index(frame.schema)
    fields = [name for name in table.columns if name not in index]
    table = table.select(fields) if index else table
    plain_numbers = (
        nw.Float32,
        nw.Float64,
        nw.Int8,
        nw.Int16,
        nw.Int32,
        nw.Int64,
        nw.UInt8,
        nw.UInt16,
        nw.UInt32,
    )
    return Frame(
        _saved_names(frame.schema, fields),
        len(table),
        lambda j: _from_narwhals(table.get_column(fields[j])),
        lambda: [type(kind) in plain_numbers for kind in table.schema.values()],
        lambda kept: (table if kept == slice(None) else table[:, kept]).to_numpy(),
    )


def saved_index(schema: Any) -> list[str]:
    """The columns of an Arrow schema in which pandas stored its index."""
    metadata = getattr(schema, "pandas_metadata", None) or {}
    return [name for name in metadata.get("index_columns", ()) if isinstance(name, str)]


def _saved_names(schema: Any, fields: list[str]) -> Names:
    """Arrow holds names as text, and pandas notes it if they were numbers."""
    levels = (getattr(schema, "pandas_metadata", None) or {}).get("column_indexes", ())
    kind = levels[0]["numpy_type"] if len(levels) == 1 else ""
    try:
        return tuple(map(int if "int" in kind else float if "float" in kind else str, fields))
    except ValueError:  # A column was added since.
        return tuple(fields)


def read_series(series: Any) -> Column:
    if is_pandas(series):
        return _from_pandas(series)
    import narwhals.stable.v2 as nw

    column = nw.from_native(series, series_only=True, pass_through=True)
    return _from_narwhals(
        column if isinstance(column, nw.Series) else nw.new_series("", series, backend="pyarrow")
    )


def _from_pandas(series: Any) -> Column:
    """pandas is read directly, because narwhals hides its category codes and cannot tell what objects are."""
    if series.dtype.name == "category":
        return Coded(series.cat.codes.to_numpy(), list(map(plain, series.cat.categories.tolist())), True)
    if series.dtype.kind in "iufc" and not isinstance(series.dtype, np.dtype) and series.hasnans:
        return series.to_numpy(
            f"f{max(4, series.dtype.itemsize)}" if series.dtype.kind == "f" else float, na_value=np.nan
        )
    if getattr(series.dtype, "tz", None) is not None:
        return series.dt.tz_convert(None).to_numpy()
    if series.dtype.kind in "iufcbMm" and (array := np.asarray(series)).dtype != object:
        return array
    try:
        places, values = series.factorize()
    except TypeError:
        raise ValueError(
            f"Column {series.name!r} holds lists or the like. Give each entry a column."
        ) from None
    return Coded(places, list(map(plain, values.tolist())))


def _from_narwhals(series: Any) -> Column:
    import narwhals.stable.v2 as nw

    kind = series.dtype
    if kind == nw.Time:
        raise ValueError(
            f"Column {series.name!r} holds times of day. Convert it to numbers, or leave it out."
        )
    if kind.is_numeric() or kind.is_temporal():
        return (series.cast(nw.Float64) if kind in (nw.Decimal, nw.Int128, nw.UInt128) else series).to_numpy()
    if kind in (nw.List, nw.Array, nw.Struct):
        cells = series.to_list()
        try:
            return np.array([list(own.values()) for own in cells] if kind == nw.Struct else cells, np.float64)
        except (AttributeError, TypeError, ValueError):
            raise ValueError(f"Column {series.name!r} holds lists. Give each entry a column.") from None
    if kind == nw.Boolean and not series.null_count():
        return series.to_numpy()
    # The categories of a polars Categorical are those of every column in the process, so they are not used.
    is_declared = kind == nw.Enum or (kind == nw.Categorical and series.implementation.is_pyarrow())
    if is_declared:
        values = series.cat.get_categories().drop_nulls().to_list()
    elif kind in (nw.String, nw.Categorical, nw.Boolean):
        series = series if kind == nw.Boolean else series.cast(nw.String)
        values = series.drop_nulls().unique().to_list()
    else:
        return from_values(series.to_list())
    if not values:
        return Coded(np.full(len(series), -1), values)
    places = series.replace_strict(values, list(range(len(values))), return_dtype=nw.Int32)
    return Coded(places.fill_null(-1).to_numpy(), values, is_declared)
