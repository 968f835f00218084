"""Any container of numbers as a NumPy or JAX array."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from bayes_jax._core.arrays import AnyArray, default_float, is_concrete, nan_unless, narrow, widen
from bayes_jax._core.checks import host_value, require
from bayes_jax._inputs import frames
from bayes_jax._inputs.columns import PLAIN_NUMBERS, as_numbers, is_null, refuse_times, unmasked
from bayes_jax._inputs.names import NUMPY_TIMES
from bayes_jax._inputs.tables import named_table, with_masks


@runtime_checkable
class SupportsArray(Protocol):
    """Whatever NumPy can read, such as a data frame or an Arrow table."""

    def __array__(self) -> np.ndarray: ...


@runtime_checkable
class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


@runtime_checkable
class Sparse(Protocol):
    """An array of `scipy.sparse` or of `jax.experimental.sparse`."""

    def todense(self) -> Any: ...


ArrayInput: TypeAlias = AnyArray | SupportsArray | SupportsDLPack | Sparse | Sequence[Any] | float
"""What users may pass for an array. The manual's page on inputs lists them."""

NamedInput: TypeAlias = ArrayInput | Mapping[Any, Any]
"""An array whose last axis runs over the classes or the features, or a dict by their names."""


def as_array(value: ArrayInput, name: str) -> Shaped[AnyArray, "..."]:
    """`value` as a real array, copied only if it must be. Masked and null entries become NaN."""
    array: Any = value
    if not (isinstance(array, jax.Array) or (type(array) is np.ndarray and array.dtype.kind in "fiub")):
        array = _convert(value, name)
    if array.dtype.kind == "c":
        raise ValueError(f"{name} must be real, but has dtype {array.dtype}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def is_sparse(value: Any) -> bool:
    """Whether it is a sparse array whose values are known, and which `as_csr` takes if it has two axes."""
    # Importing these takes a while, and whoever has a sparse array has done so.
    sparse = sys.modules.get("scipy.sparse")
    return (sparse is not None and sparse.issparse(value)) or (_is_jax_sparse(value) and is_concrete(value))


def _is_jax_sparse(value: Any) -> bool:
    sparse = sys.modules.get("jax.experimental.sparse")
    return sparse is not None and isinstance(value, sparse.BCOO | sparse.BCSR)


def is_traced_sparse(value: Any) -> bool:
    """Whether it is a traced matrix that `as_bcoo` takes."""
    return _is_jax_sparse(value) and value.ndim == 2 and not is_concrete(value)


def as_bcoo(matrix: Any) -> Any:
    """A JAX sparse matrix with a row and a column for each entry."""
    matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
    return matrix.update_layout(n_batch=0, n_dense=0, on_inefficient=None)


def as_csr(matrix: Any) -> Any:
    """Any known sparse matrix in SciPy's compressed rows."""
    if not _is_jax_sparse(matrix):
        return matrix.tocsr()
    from scipy.sparse import coo_array

    with jax.core.eval_context(), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        entries = as_bcoo(matrix)
    values, places = np.asarray(entries.data), np.asarray(entries.indices)
    is_real = (places < np.array(matrix.shape)).all(axis=1)  # JAX pads with indices that are out of range.
    values = values.astype(np.float32) if values.itemsize < 4 and values.dtype.kind not in "biu" else values
    return coo_array((values[is_real], tuple(places[is_real].T)), matrix.shape).tocsr()


def is_tensor(value: Any) -> bool:
    """Whether it is another library's array, to be shared through DLPack."""
    return hasattr(value, "__dlpack__") and not (isinstance(value, AnyArray) or frames.is_series(value))


def _convert(value: Any, name: str) -> Shaped[AnyArray, "..."]:
    if not isinstance(value, float | int | list | tuple):
        if (table := named_table(value)) is not None:
            return table.numbers(name)
        if frames.is_series(value):
            return as_numbers(frames.read_series(value), name)
        if _is_jax_sparse(value):
            return value.todense()
        if is_sparse(value):
            return value.toarray()
        if is_tensor(value):
            return _from_tensor(value, name)
    try:
        array = unmasked(_from_objects(with_masks(value)))
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind in "USTMm" or array.dtype.names:
        raise ValueError(f"{name} must hold numbers, but has dtype {array.dtype}.")
    if array.dtype.type is np.void:
        raise ValueError(
            f"{name} holds raw bytes, of dtype {array.dtype}. That is how NumPy's files keep bfloat16, so "
            "view it as the dtype that it was saved from: array.view(jnp.bfloat16)."
        )
    return array


def _from_objects(array: np.ndarray) -> np.ndarray:
    if array.dtype != object and not (array.dtype.kind in "UST" and np.ma.isMaskedArray(array)):
        return array
    cells = np.asarray(array, object)
    kinds = set(map(type, cells.ravel().tolist()))
    if kinds <= PLAIN_NUMBERS and not np.ma.is_masked(array):
        floats = cells.astype(np.float64)
        return cells.astype(np.int64) if kinds == {int} and abs(floats).max() < 2**63 else floats
    is_gap = np.ma.getmaskarray(array) | np.vectorize(is_null, [bool])(cells)
    if not kinds.isdisjoint(NUMPY_TIMES):  # NumPy would take their ticks, where it refuses other times.
        refuse_times(map(type, cells[~is_gap]), "a column")
    return np.where(is_gap, np.nan, cells).astype(np.float64)


def _from_tensor(tensor: Any, name: str) -> Shaped[AnyArray, "..."]:
    try:
        return np.asarray(tensor) if hasattr(tensor, "__array__") else np.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError):
        pass  # NumPy has neither bfloat16 nor accelerators.
    try:
        # JAX reads an array whenever it gets to it, so it must not share one that can be written to.
        return jnp.array(jax.dlpack.from_dlpack(tensor), copy=True).block_until_ready()
    except (BufferError, RuntimeError, TypeError) as error:
        raise ValueError(f"{name} cannot be read through DLPack: {error}") from None


def as_operand(value: ArrayInput, name: str) -> Shaped[AnyArray, "..."]:
    """`as_array`, safe to hand to JAX, which would wrap 64-bit integers around while x64 is off."""
    array = as_array(value, name)
    if array.dtype.itemsize > 4 and isinstance(array, np.ndarray) and array.dtype != default_float():
        with np.errstate(over="ignore"):  # Too large for float32: infinite, and so a bad row.
            return array.astype(default_float())
    return array


def as_leaf(value: ArrayInput, name: str) -> Shaped[Array, "..."]:
    """A JAX array of any dtype that shares no memory with the caller's."""
    array = as_array(value, name)
    if isinstance(array, jax.Array):
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype.kind in "iu" and not np.array_equal(array.astype(dtype), array):
        raise ValueError(f"{name} has integers that do not fit in {dtype}. Pass floats, or enable x64.")
    return narrow(array, dtype)


def as_rate(value: Any, name: str) -> Float[AnyArray, ""]:
    """A widened scalar strictly between 0 and 1."""
    rate = widen(as_array(value, name))
    if rate.ndim:
        raise ValueError(f"{name} must be a scalar; got shape {rate.shape}. Map over several with jax.vmap.")
    valid = require(
        (rate > 0) & (rate < 1), lambda: f"{name} must be between 0 and 1; got {host_value(rate)}."
    )
    return nan_unless(valid, rate)
