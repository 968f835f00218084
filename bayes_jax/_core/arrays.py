"""Turning user input into arrays, and choosing where and how precisely to work on it.

Parameters whose values are known are checked and factored with NumPy in float64, whatever JAX's
precision. Traced ones go through the same formulas with `jax.numpy`: see `namespace`.
"""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, Shaped

if TYPE_CHECKING:
    AnyArray: TypeAlias = jax.Array | np.ndarray
else:
    AnyArray = jax.Array | np.ndarray | np.generic
"""A JAX or NumPy array. At run time, NumPy also gives scalars in place of arrays of shape ()."""

SameArray = TypeVar("SameArray", bound=AnyArray)
"""A result in the same library as an argument."""


@runtime_checkable
class SupportsArray(Protocol):
    """Whatever NumPy can read, such as a DataFrame or an Arrow table."""

    def __array__(self) -> np.ndarray: ...


ArrayInput: TypeAlias = AnyArray | SupportsArray | Sequence[Any] | float
"""What users may pass for an array: NumPy, JAX, pandas, nested lists or one number."""

PriorsInput: TypeAlias = ArrayInput | Mapping[Any, float]
"""Priors in the order of the classes, or by label."""

Scalar: TypeAlias = Float[Array, ""]

Keys: TypeAlias = jax.Array
"""One random key, or an array of them with the rows' leading shape."""


def is_concrete(*trees: Any) -> bool:
    """Whether every value is known now, and can therefore be checked."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> ModuleType:
    """NumPy if no leaf is a JAX array, else `jax.numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def default_float() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def float_dtype(*arrays: AnyArray) -> np.dtype:
    """The widest float among `arrays` that JAX allows, at least float32; the default if none is a float."""
    sizes = [array.dtype.itemsize for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    return np.dtype(np.float32) if sizes and max(sizes) <= 4 else default_float()


def as_array(value: ArrayInput, name: str) -> Shaped[AnyArray, "..."]:
    """`value` as a real array, copied only if it must be. Masked and null entries become NaN."""
    if not isinstance(value, jax.Array):
        value = _from_host(value, name)
    if value.dtype.kind == "c":
        raise ValueError(f"{name} must be real, but has dtype {value.dtype}.")
    return value


def _from_host(value: Any, name: str) -> Shaped[AnyArray, "..."]:
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(np.float64), np.nan)
    try:
        array = np.asarray(value)
        if array.dtype == object:
            has_nulls = hasattr(value, "isna")
            array = (np.where(value.isna(), np.nan, array) if has_nulls else array).astype(np.float64)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind in "USMm":
        raise ValueError(f"{name} must hold numbers, but has dtype {array.dtype}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def as_operand(value: ArrayInput, name: str) -> Shaped[AnyArray, "..."]:
    """`as_array`, safe to hand to JAX, which would wrap 64-bit integers around while x64 is off."""
    array = as_array(value, name)
    if array.dtype.itemsize > 4 and isinstance(array, np.ndarray) and array.dtype != default_float():
        with np.errstate(over="ignore"):  # Too large for float32: infinite, and so a bad row.
            return array.astype(default_float())
    return array


def widen(array: Shaped[AnyArray, "*shape"]) -> Float[AnyArray, "*shape"]:
    """NumPy float64 if the values are known, else a traced float."""
    return np.asarray(array, np.float64) if is_concrete(array) else array.astype(float_dtype(array))


def narrow(array: Shaped[AnyArray, "*shape"], dtype: np.dtype) -> Float[Array, "*shape"]:
    """The way back from `widen`."""
    return array.astype(dtype) if isinstance(array, jax.Array) else jax.device_put(np.asarray(array, dtype))


def cast_floats(tree: Any, dtype: np.dtype) -> Any:
    """Leaves that are not floats, such as a custom density's counts, stay as they are."""
    return jax.tree.map(
        lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, tree
    )


def as_float(
    values: Shaped[SameArray, "*shape"], like: Inexact[AnyArray, "..."]
) -> Inexact[SameArray, "*shape"]:
    """Counts or flags in the dtype of `like`. JAX's strict mode promotes no dtype by itself."""
    return cast(SameArray, values.astype(like.dtype))


def in_common_dtype(*arrays: Float[AnyArray, "..."]) -> tuple[Float[AnyArray, "..."], ...]:
    """Promotes statistics and options to one float dtype, which JAX's strict mode does not do by itself."""
    if namespace(arrays) is np:
        return arrays
    return tuple(array.astype(float_dtype(*arrays)) for array in arrays)


def with_rank(array: Shaped[SameArray, "..."], rank: int) -> Shaped[SameArray, "..."]:
    """Adds leading axes of length 1, up to `rank` axes. JAX's strict mode adds none by itself."""
    return cast(SameArray, array.reshape((1,) * (rank - array.ndim) + array.shape))


def nan_unless(valid: Bool[AnyArray, "..."], array: Float[SameArray, "..."]) -> Float[SameArray, "..."]:
    return namespace(valid, array).where(valid, array, np.nan)


def safe_log(value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The logarithm, with a zero gradient where `value` is 0."""
    zero = value == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, value)))


def safe_divide(
    numerator: Float[SameArray, "..."], denominator: Float[AnyArray, "..."]
) -> Float[SameArray, "..."]:
    """The quotient; 0, with a finite gradient, where the denominator is not positive."""
    xp = namespace(numerator, denominator)
    empty = denominator <= 0
    return xp.where(empty, 0, numerator / xp.where(empty, 1, denominator))


def variation(value: Inexact[Array, "*shape"]) -> Inexact[Array, "*shape"]:
    """Zero, with the derivatives of `value`."""
    return value - jax.lax.stop_gradient(value)
