"""Finds the rows and the features of an xarray, and puts its coordinates on results."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bayes_jax._collections.kinds import is_labeled
from bayes_jax._inputs.columns import from_array
from bayes_jax._inputs.frames import Frame
from bayes_jax._inputs.names import Names, first_few, is_numbered, plain
from bayes_jax._inputs.tables import Table

NO_DATA = "_FillValue", "nodata"
"""A raster that was opened without masking still has its mark for no data in one of these attributes."""
USUAL_DIMS = "band", "feature", "channel", "variable"
MAX_SEARCHED = 16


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

    def aligned_priors(self, priors: Any) -> Any:
        return self.aligned(priors, "priors", 1) if is_labeled(priors) and priors.ndim > 1 else priors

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
        # A map's projection, or a coordinate's bounds, is no feature.
        largest = max(x.data_vars.values(), key=lambda array: array.size, default=x)
        keys = tuple(
            key for key, array in x.data_vars.items() if array.ndim and set(array.dims) <= set(largest.dims)
        )
        keys = names if names and set(names) <= set(x.data_vars) else keys
        if not keys:
            raise ValueError("x has no variable to read features from.")
        arrays = [_masked(array) for array in xr.broadcast(*(x[key] for key in keys))]
        return LabeledRows(arrays, arrays[0].dims, keys, "feature")
    if not x.ndim:
        raise ValueError("x must have a dimension of features.")
    dim = _feature_dim(x, names, count, dims)
    found = _names_along(x, dim, names)
    wanted = names or (tuple(range(x.sizes[dim])) if count == x.sizes[dim] else None)
    if found and wanted and set(wanted) <= set(found) and len(set(found)) == len(found):
        x = x if found == wanted else x.isel({dim: list(map(found.index, wanted))})
        found = wanted
    is_named = found and not is_numbered(found) and (count is None or not set(found).isdisjoint(names or ()))
    if found and names and not (is_named or is_numbered(found)):
        warnings.warn(
            f"x has {first_few(found)} along {dim!r}, and the model {first_few(names)}. They go by position. "
            "To match them, or to say that this is right, use assign_coords.",
            stacklevel=1,
        )
    x = _masked(x.transpose(..., dim))
    return LabeledRows([x], x.dims[:-1], found if is_named else None, dim)


def _names_along(x: Any, dim: Hashable, known: Names | None) -> Names | None:
    """A `known` name may come back from a file as bytes, or in float32."""
    if dim not in x.indexes:
        return None

    def key(name: Any) -> Any:
        if isinstance(name, bytes):
            return name.decode(errors="replace")
        return float(np.float32(name)) if isinstance(name, float) else name

    spellings = {key(name): name for name in known or ()}
    exact = set(known or ())
    return tuple(
        name if name in exact else spellings.get(key(name), name)
        for name in map(plain, x.indexes[dim].tolist())
    )


def _feature_dim(x: Any, names: Names | None, count: int | None, dims: Sequence[Hashable] | None) -> Hashable:
    if dims is not None and len(others := [dim for dim in x.dims if dim not in dims]) == 1:
        return others[0]
    last = x.dims[-1]
    holders = [dim for dim in x.dims[::-1] if names and _holds(x, dim, names)]
    # Numbered rows hold numbered features' names by accident.
    if names and holders:
        best = min(holders, key=x.sizes.get)
        if x.sizes[best] == count or x.sizes[last] != count or isinstance(names[0], str):
            return best
    fitting = [dim for dim in x.dims if count in (None, x.sizes[dim])]
    if usual := [dim for dim in fitting if dim in (("label",) if count is None else USUAL_DIMS)]:
        return usual[0]
    if count is not None and len(fitting) > 1 and x.ndim > 2:
        raise ValueError(
            f"The features could lie along any of {fitting}. Rename their dimension to 'band' or 'feature'."
        )
    return fitting[0] if len(fitting) == 1 else last


def _holds(x: Any, dim: Hashable, names: Names) -> bool:
    """An index answers at once. Only a short one is searched for other spellings."""
    if dim not in x.indexes:
        return False
    index = x.indexes[dim]
    known = _names_along(x, dim, names) if len(index) <= MAX_SEARCHED * len(names) else index
    return all(name in (known if known is not None else ()) for name in names)


def no_data_marks(array: Any) -> tuple[Any, ...]:
    marks = (array.attrs.get(name) for name in NO_DATA)
    return tuple(mark for mark in marks if mark is not None and mark == mark)


def beside_scores(scores: Any, *values: Any, has_classes: bool = True) -> tuple[Any, ...]:
    """Labeled scores with their classes last, and the labeled `values` in the order of their rows."""
    if not is_labeled(scores):
        return scores, *values
    if has_classes and "label" in scores.dims:
        scores = scores.transpose(..., "label")
    found = LabeledRows([scores], scores.dims[: scores.ndim - has_classes], None, "label")
    # Arrays that share no dimension, as those with default names may not, go by position.
    return scores, *(
        found.aligned(value, "y or weights")
        if is_labeled(value) and set(value.dims) <= set(found.dims)
        else value
        for value in values
    )


def _masked(array: Any) -> Any:
    for mark in no_data_marks(array):
        array = array.where(array != mark)
    return array
