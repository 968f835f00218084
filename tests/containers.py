"""The same rows in every container that the library reads."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xarray as xr
from scipy import sparse

HIDDEN = -9999.0
"""The value that lies under a mask."""


class Tensor:
    """Another library's array, which offers nothing but DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def masked(frame):
    gaps = frame.isna().to_numpy()
    return np.ma.array(np.where(gaps, HIDDEN, frame.to_numpy()), mask=gaps)


def masked_records(frame):
    filled = frame.apply(lambda column: column.fillna(HIDDEN if column.dtype.kind == "f" else "hidden"))
    return np.ma.array(filled.to_records(index=False), mask=frame.isna().to_records(index=False))


def memory_map(frame, folder):
    np.save(folder / "rows.npy", frame.to_numpy())
    return np.load(folder / "rows.npy", mmap_mode="r")


def cells(frame):
    return frame.astype(object).where(frame.notna(), None).to_numpy()


def arrow(frame):
    """In two chunks, with nulls for the gaps."""
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    return pa.concat_tables([table[:7], table[7:]])


def text_as(frame, dtype):
    return frame.astype({name: dtype for name in frame if frame[name].dtype.kind == "O"})


def dictionary_of_views(column):
    """What `pa.table` makes of a polars Categorical. The second chunk lists its values in another order."""
    values = sorted(column.dropna().unique())

    def chunk(cells, order):
        codes = pd.Categorical(cells, order).codes
        indices = pa.array(codes, mask=codes < 0).cast(pa.uint32())
        return pa.DictionaryArray.from_arrays(indices, pa.array(order, pa.string_view()))

    return pa.chunked_array([chunk(column[:7], values), chunk(column[7:], values[::-1])])


NAMED = {
    "pandas": lambda frame: frame,
    "pandas, nullable": lambda frame: frame.convert_dtypes(),
    "pandas, Arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "pandas, objects": lambda frame: pd.DataFrame(cells(frame), columns=frame.columns, dtype=object),
    "pandas, categories": lambda frame: text_as(frame, "category"),
    "pandas, sparse": lambda frame: frame.apply(pd.arrays.SparseArray),
    "polars": lambda frame: pl.from_arrow(arrow(frame)),
    "polars, categories": lambda frame: pl.from_arrow(arrow(frame)).cast({pl.String: pl.Categorical}),
    "Arrow": arrow,
    "Arrow, dictionaries": lambda frame: arrow(text_as(frame, "category")),
    "Arrow, dictionaries of views": lambda frame: pa.table(
        {
            name: dictionary_of_views(frame[name]) if frame[name].dtype.kind == "O" else frame[name]
            for name in frame
        }
    ),
    "Arrow, batch": lambda frame: arrow(frame).combine_chunks().to_batches()[0],
    "Arrow, with pandas' index": lambda frame: pa.Table.from_pandas(frame, preserve_index=True),
    "records": lambda frame: frame.to_records(index=False),
    "masked records": masked_records,
}
"""Containers whose columns have names, and may hold text."""

UNNAMED = {
    "lists": lambda frame: cells(frame).tolist(),
    "objects": cells,
    "xarray": lambda frame: xr.DataArray(frame.to_numpy(), dims=("row", "column")),
    "masked": masked,
    "list of masked rows": lambda frame: list(masked(frame)),
}
"""Containers that may hold text, in columns with no names."""

NUMERIC = {
    "Fortran order": lambda frame: np.asfortranarray(frame.to_numpy()),
    "strided": lambda frame: np.repeat(frame.to_numpy()[::-1], 2, axis=1)[::-1, ::2],
    "big-endian": lambda frame: frame.to_numpy().astype(">f8"),
    "long double": lambda frame: frame.to_numpy().astype(np.longdouble),
    "matrix": lambda frame: frame.to_numpy().view(np.matrix),
    "JAX": lambda frame: jnp.asarray(frame.to_numpy()),
    "DLPack": lambda frame: Tensor(frame.to_numpy(copy=True)),
    "CSR": lambda frame: sparse.csr_array(frame.to_numpy()),
    "CSC matrix": lambda frame: sparse.csc_matrix(frame.to_numpy()),
    "COO": lambda frame: sparse.coo_array(frame.to_numpy()),
}
"""Containers of numbers only. `memory_map` is one too."""

COLUMNS = {
    "list": lambda values: values.tolist(),
    "objects": lambda values: values.astype(object),
    "masked, with nothing hidden": np.ma.array,
    "big-endian": lambda values: values.astype(values.dtype.newbyteorder(">")),
    "pandas": lambda values: pd.Series(values, index=np.arange(len(values))[::-1]),
    "pandas, nullable": lambda values: pd.Series(values).convert_dtypes(),
    "pandas, categories": lambda values: pd.Series(values, dtype="category"),
    "polars": pl.Series,
    "xarray": xr.DataArray,
    "Arrow": pa.array,
    "Arrow, chunked": lambda values: pa.chunked_array([values[:7], values[7:]]),
    "DLPack": lambda values: values if values.dtype.kind == "U" else Tensor(values.copy()),
}
"""Containers of labels, weights or scores."""
