"""Finds the rows and the features of an xarray, and puts its coordinates on results."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bayes_jax._collections.kinds import is_labeled
from bayes_jax._inputs.columns import from_array
from bayes_jax._inputs.frames import Frame
from bayes_jax._inputs.names import Names, is_numbered, plain
from bayes_jax._inputs.tables import Table

NO_DATA = "_FillValue", "nodata"
"""A raster that was opened without masking still has its mark for no data in one of these attributes."""


class LabeledRows(NamedTuple):
    arrays: list[Any]
    """One `DataArray` with the features last, or one for each feature. All start with the `dims`."""
    dims: tuple[Hashable, ...]
    keys: Names | None
    """The features' names."""
    feature_dim: Hashable

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape[: len(self.dims)]

    @property
    def is_stacked(self) -> bool:
        return self.arrays[0].ndim > len(self.dims)

    def rows(self) -> Any:
        return rows_of(self.keys, self.is_stacked, [array.values for array in self.arrays])

    def aligned(self, value: Any, name: str, extra_dims: int = 0) -> Any:
        """A labeled value for each row, with the rows' axes first. Anything else stays as it is."""
        if not is_labeled(value):
            return value
        import xarray as xr

        others = [dim for dim in value.dims if dim not in self.dims]
        if len(others) != extra_dims:
            raise ValueError(f"{name} has the dimensions {value.dims}, but the rows of x have {self.dims}.")
        try:
            xr.align(self.arrays[0], value, join="exact", exclude=others, copy=False)
        except ValueError:
            raise ValueError(
                f"{name} has other coordinates than x. Align them, as with reindex_like."
            ) from None
        absent = {dim: size for dim, size in zip(self.dims, self.shape, strict=True) if dim not in value.dims}
        return value.expand_dims(absent).transpose(*self.dims, *others)

    def labeled(self, values: Any, name: str, axes: Mapping[Hashable, Names | None]) -> Any:
        """`axes` has the names along each axis that follows the rows', if they have any."""
        import xarray as xr

        if clash := set(axes) & set(self.dims):
            raise ValueError(f"The result needs a dimension {clash.pop()!r}, which x has already. Rename it.")
        first = self.arrays[0]
        coords = first.drop_vars(
            [
                key
                for key, coord in first.coords.items()
                if key in axes or not set(coord.dims) <= set(self.dims)
            ]
        ).coords
        found = xr.DataArray(values, coords, (*self.dims, *axes), name)
        return found.assign_coords({dim: _as_coordinate(names) for dim, names in axes.items() if names})


def _as_coordinate(names: Names) -> np.ndarray:
    is_uniform = len(set(map(type, names))) == 1 and np.isscalar(names[0])
    return np.array(names) if is_uniform else np.fromiter(names, object)


def rows_of(keys: Names | None, is_stacked: bool, arrays: Sequence[np.ndarray]) -> Any:
    """The values of `LabeledRows`, or of one block of them, as the library's readers take them."""
    if not is_stacked:
        return Table(keys or (), arrays[0].shape, lambda j: from_array(arrays[j].ravel()))
    (values,) = arrays
    if keys is None:
        return values

    def column(j: int) -> Any:
        return from_array(values[..., j].ravel())

    are_numbers = [values.dtype.kind in "iuf"] * len(keys)
    frame = Frame(keys, values[..., 0].size, column, lambda: are_numbers, lambda kept: values[..., kept])
    return Table(keys, values.shape[:-1], column, frame)


def labeled_rows(
    x: Any, names: Names | None = None, count: int | None = None, dims: Sequence[Hashable] | None = None
) -> LabeledRows:
    """`names` and `count` are those of a model's features, and `dims` those of a fit's labels."""
    import xarray as xr

    if isinstance(x, xr.Dataset):
        # A variable with no dimensions, such as a map's projection, is no feature.
        keys = tuple(key for key, array in x.data_vars.items() if array.ndim)
        keys = names if names and set(names) <= set(keys) else keys
        if not keys:
            raise ValueError("x has no variable to read features from.")
        arrays = [_masked(array) for array in xr.broadcast(*(x[key] for key in keys))]
        return LabeledRows(arrays, arrays[0].dims, keys, "feature")
    if not x.ndim:
        raise ValueError("x must have a dimension of features.")
    dim = _feature_dim(x, names, count, dims)
    found = _names_along(x, dim)
    if found and names and set(names) <= set(found) and len(set(found)) == len(found):
        x, found = (x, found) if found == names else (x.isel({dim: list(map(found.index, names))}), names)
    # Names that the model does not know go by position.
    is_named = found and not is_numbered(found) and (count is None or not set(found).isdisjoint(names or ()))
    x = _masked(x.transpose(..., dim))
    return LabeledRows([x], x.dims[:-1], found if is_named else None, dim)


def _names_along(x: Any, dim: Hashable) -> Names | None:
    return tuple(map(plain, x.indexes[dim].tolist())) if dim in x.indexes else None


def _feature_dim(x: Any, names: Names | None, count: int | None, dims: Sequence[Hashable] | None) -> Hashable:
    if dims is not None and len(others := [dim for dim in x.dims if dim not in dims]) == 1:
        return others[0]
    last = x.dims[-1]
    holders = [dim for dim in x.dims[::-1] if names and dim in x.indexes and _holds(x.indexes[dim], names)]
    # Numbered rows hold numbered features' names by accident.
    if names and holders:
        best = min(holders, key=x.sizes.get)
        if x.sizes[best] == count or x.sizes[last] != count or isinstance(names[0], str):
            return best
    fitting = [dim for dim in x.dims if x.sizes[dim] == count]
    return fitting[0] if len(fitting) == 1 else last


def _holds(index: Any, names: Names) -> bool:
    return all(name in index for name in names)


def _masked(array: Any) -> Any:
    for mark in (array.attrs[name] for name in NO_DATA if name in array.attrs):
        if mark is not None and mark == mark:
            array = array.where(array != mark)
    return array
