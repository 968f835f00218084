"""Tells collections from other inputs, without importing their libraries."""

from typing import Any

import jax
import numpy as np

from bayes_jax._core.rowwise import Shape, check_row_fields, map_row_fields

LIBRARIES = "xarray", "dask", "dask_expr"


def library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def is_collection(value: Any) -> bool:
    return library_of(value) in LIBRARIES


def is_labeled(value: Any) -> bool:
    """Whether it is a `DataArray` or a `Dataset`."""
    return library_of(value) == "xarray" and hasattr(value, "coords")


def is_lazy(value: Any) -> bool:
    """Whether Dask is still to compute it."""
    return is_collection(value) and value.__dask_graph__() is not None


def is_lazy_frame(value: Any) -> bool:
    """Whether it is a data frame or a series of Dask."""
    return is_collection(value) and hasattr(type(value), "map_partitions")


def with_flat_rows(settings: Any, row_shape: Shape) -> Any:
    """Gives the values for each row, such as error bars, one axis of rows."""
    check_row_fields(settings, row_shape)

    def flat(value: Any, rank: int) -> Any:
        core = value.shape[value.ndim - rank :]
        return np.broadcast_to(jax.device_get(value), row_shape + core).reshape(-1, *core)

    return map_row_fields(flat, settings)


def as_lazy_array(values: Any) -> Any:
    import dask.array as da

    return values if isinstance(values, da.Array) else da.from_array(np.asarray(values), -1, name=False)
