"""Chooses where and how precisely to work on arrays.

Parameters whose values are known are checked and factored with NumPy in float64, whatever JAX's
precision. Traced ones go through the same formulas with `jax.numpy`: see `namespace`.
"""

import math
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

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

ALIGNMENT = 64
"""A CPU device reads an array that starts at a multiple of this in place."""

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


def widen(array: Shaped[AnyArray, "*shape"]) -> Float[AnyArray, "*shape"]:
    """NumPy float64 if the values are known, else a traced float."""
    return np.asarray(array, np.float64) if is_concrete(array) else array.astype(float_dtype(array))


def narrow(array: Shaped[AnyArray, "*shape"], dtype: np.dtype) -> Shaped[Array, "*shape"]:
    """The way back from `widen`. The result shares no memory with a NumPy array, which may be written to."""
    if isinstance(array, jax.Array):
        return array.astype(dtype)
    return jax.device_put(aligned_copy(array, dtype))


def aligned_copy(array: Shaped[AnyArray, "..."], dtype: np.dtype) -> Shaped[np.ndarray, "..."]:
    copy = aligned_zeros(array.shape, np.dtype(dtype))
    with np.errstate(over="ignore"):
        copy[...] = array
    return copy


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> Shaped[np.ndarray, "..."]:
    """An array that a CPU device takes over without another copy."""
    spare = np.zeros(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    skipped = -spare.ctypes.data % ALIGNMENT
    return spare[skipped : skipped - ALIGNMENT].view(dtype).reshape(shape)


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
