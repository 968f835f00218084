"""Columns of pandas, polars and Arrow. None of them is imported, and narwhals only once it is needed."""

import datetime
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from bayes_jax._inputs.columns import Coded, Column, as_coded, from_values, refuse_times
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
    """xarray exports to Arrow too, but as a table of its coordinates. NumPy reads it as the array it is."""
    exports = hasattr(value, "__arrow_c_stream__") or hasattr(value, "__arrow_c_array__")
    return exports and not hasattr(type(value), "dims")


class Frame(NamedTuple):
    names: Names
    rows: int
    column: Callable[[int], Column]
    """Reads a column by position."""
    are_numbers: Callable[[], list[bool]]
    """Tells, without reading them, which columns have one of NumPy's types of numbers."""
    block: Callable[[list[int] | slice], np.ndarray]
    """Reads columns of numbers all at once."""


def _as_narwhals(frame: Any) -> Any:
    import narwhals.stable.v2 as nw

    table = nw.from_native(frame, pass_through=True)
    return table if isinstance(table, nw.DataFrame) else nw.from_arrow(frame, backend="pyarrow")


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

    table = _as_narwhals(frame)
    notes = _pandas_notes(frame.schema)
    index = _index_columns(notes)
    lost = _lost_types(notes)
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

    def read(j: int) -> Column:
        column = _from_narwhals(table.get_column(fields[j]))
        if lost.get(fields[j]) == "period":
            refuse_times([datetime.date], f"The column {fields[j]!r}")
        return as_coded(column)._replace(is_declared=True) if fields[j] in lost else column

    return Frame(
        _saved_names(notes, fields),
        len(table),
        read,
        lambda: [type(kind) in plain_numbers and name not in lost for name, kind in table.schema.items()],
        lambda kept: (table if kept == slice(None) else table[:, kept]).to_numpy(),
    )


def saved_index(schema: Any) -> list[str]:
    """The columns of an Arrow schema in which pandas stored its index."""
    return _index_columns(_pandas_notes(schema))


def _pandas_notes(schema: Any) -> dict[str, Any]:
    return getattr(schema, "pandas_metadata", None) or {}


def _index_columns(notes: dict[str, Any]) -> list[str]:
    return [name for name in notes.get("index_columns", ()) if isinstance(name, str)]


def _lost_types(notes: dict[str, Any]) -> dict[str, str]:
    """The columns that were categories or periods in pandas. Parquet gives both back as bare numbers."""
    return {
        column.get("field_name"): "category" if is_category else "period"
        for column in notes.get("columns", ())
        if (is_category := column["pandas_type"] == "categorical") or "period" in str(column["numpy_type"])
    }


def _saved_names(notes: dict[str, Any], fields: list[str]) -> Names:
    """Arrow holds names as text, and pandas notes it if they were numbers."""
    levels = notes.get("column_indexes", ())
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
    if hasattr(getattr(series.dtype, "pyarrow_dtype", None), "index_type"):
        return _from_dictionary(series.array.__arrow_array__())
    if series.dtype.kind in "iufc" and not isinstance(series.dtype, np.dtype) and series.hasnans:
        dtype = np.promote_types(series.dtype.type, np.float32) if series.dtype.kind == "f" else float
        return series.to_numpy(dtype, na_value=np.nan)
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
        refuse_times([datetime.time], f"The column {series.name!r}")
    if kind.is_numeric() or kind.is_temporal():
        return (series.cast(nw.Float64) if kind in (nw.Decimal, nw.Int128, nw.UInt128) else series).to_numpy()
    if kind in (nw.List, nw.Array, nw.Struct):
        cells = series.to_list()
        try:
            return np.array([list(row.values()) for row in cells] if kind == nw.Struct else cells, np.float64)
        except (AttributeError, TypeError, ValueError):
            raise ValueError(f"Column {series.name!r} holds lists. Give each entry a column.") from None
    if kind == nw.Boolean and not series.null_count():
        return series.to_numpy()
    if kind == nw.Categorical and series.implementation.is_pyarrow():
        return _from_dictionary(series.to_native())
    if kind == nw.Enum:
        values = series.cat.get_categories().drop_nulls().to_list()
    elif kind in (nw.String, nw.Categorical, nw.Boolean):
        # A polars Categorical lists the categories of every column in the process, so its cells are read.
        series = series if kind == nw.Boolean else series.cast(nw.String)
        values = series.drop_nulls().unique().to_list()
        values = sorted(values) if kind == nw.Categorical else values
    else:
        return from_values(series.to_list())
    is_declared = kind in (nw.Enum, nw.Categorical)
    if not values:
        return Coded(np.full(len(series), -1), values, is_declared)
    places = series.replace_strict(values, list(range(len(values))), return_dtype=nw.Int32)
    return Coded(places.fill_null(-1).to_numpy(), values, is_declared)


def _from_dictionary(array: Any) -> Coded:
    """Each chunk has its own values. They are merged here, since Arrow lacks kernels for string views."""
    merged = from_values([value for chunk in array.chunks for value in chunk.dictionary.to_pylist()])
    places = [merged.places[:0]]
    start = 0
    for chunk in array.chunks:
        lookup = np.append(merged.places[start : start + len(chunk.dictionary)], -1)
        places.append(lookup[chunk.indices.cast("int64").fill_null(-1).to_numpy()])
        start += len(chunk.dictionary)
    return Coded(np.concatenate(places), merged.values, True)


def with_columns(frame: Any, chosen: Bool[np.ndarray, " rows"], columns: dict[Any, np.ndarray]) -> Any:
    """A table of the same kind with the `chosen` rows, and other values in the named `columns`."""
    if is_pandas(frame):
        table = frame[chosen].copy()
        for name, values in columns.items():
            kind = table[name].dtype
            table[name] = values.tolist() if values.dtype == object else values
            if hasattr(kind, "categories"):
                # Some classifiers read the codes, so the declared categories keep their places.
                others = table[name][~table[name].isin(kind.categories)].unique()
                table[name] = table[name].astype(type(kind)([*kind.categories, *others], kind.ordered))
        return table
    import narwhals.stable.v2 as nw

    table = _as_narwhals(frame)[np.flatnonzero(chosen)]
    for name, values in columns.items():
        kind = table.schema[name] if values.dtype == object else None
        table = table.with_columns(
            nw.new_series(name, values.tolist() if kind else values, kind, backend=table.implementation)
        )
    return table.to_native()
