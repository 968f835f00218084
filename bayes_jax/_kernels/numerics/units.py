"""Units for the columns, in which variances neither overflow nor underflow.

A float holds deviations whose squares it cannot hold. Each unit is a power of two, so that changing to it
rounds nothing.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from bayes_jax._core.arrays import AnyArray, SameArray, namespace, with_rank
from bayes_jax._core.layout import Layout
from bayes_jax._core.linalg import diagonal
from bayes_jax._core.points import Points
from bayes_jax._kernels.operands import CleanRows, Forms, Scale, is_usable

MAX_ORDINARY_EXPONENT = 10
"""A column whose deviations lie within this power of two of 1 keeps its unit."""
ERROR_HEADROOM = 4
"""An error bar stays this many powers of two below the one whose square would overflow."""
FLOAT64_BIAS = 1023
FLOAT64_POWERS = (np.arange(2048, dtype=np.int64) << 52).view(np.float64)
"""There is one for each biased exponent, from 0 to infinity."""


def exponents_of(values: Float[AnyArray, "*shape"]) -> Int32[AnyArray, "*shape"]:
    """`⌊log₂ |values|⌋`, which is at an end of the dtype's range for 0, infinity and NaN."""
    kind = np.finfo(values.dtype)
    is_known = namespace(values) is np

    def from_bits(values: Any) -> Any:
        bits = values.view(f"int{kind.bits}")
        return ((bits >> kind.nmant) & (2 * kind.maxexp - 1)).astype(np.int32) - (kind.maxexp - 1)

    values = values if is_known else lax.stop_gradient(values)
    if is_known or kind.bits < 64:
        return from_bits(values)
    return lax.platform_dependent(values, tpu=exponents_by_search, default=from_bits)


def powers_of_two(exponents: Int32[AnyArray, "*shape"], dtype: np.dtype) -> Float[AnyArray, "*shape"]:
    """Exact powers, which `exp2` does not promise. They must be normal numbers."""
    kind = np.finfo(dtype)

    def from_bits(exponents: Any) -> Any:
        return ((exponents.astype(f"int{kind.bits}") + (kind.maxexp - 1)) << kind.nmant).view(dtype)

    if namespace(exponents) is np or kind.bits < 64:
        return from_bits(exponents)
    return lax.platform_dependent(exponents, tpu=powers_by_lookup, default=from_bits)


def exponents_by_search(values: Float[Array, "*shape"]) -> Int32[Array, "*shape"]:
    """A TPU emulates float64, and so cannot give its bits."""
    return jnp.searchsorted(FLOAT64_POWERS[1:], abs(values), "right").astype(np.int32) - FLOAT64_BIAS


def powers_by_lookup(exponents: Int32[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.asarray(FLOAT64_POWERS)[exponents + FLOAT64_BIAS]


def unit_exponents(exponents: Int32[AnyArray, " d"], dtype: np.dtype) -> Int32[AnyArray, " d"]:
    """The exponents of units for deviations of about `2 ** exponents`."""
    xp = namespace(exponents)
    limit = np.finfo(dtype).maxexp - 2
    return xp.where(xp.abs(exponents) <= MAX_ORDINARY_EXPONENT, 0, xp.clip(exponents, -limit, limit))


def column_exponents(factors: Float[AnyArray, "stack ..."], layout: Layout) -> Int32[AnyArray, " d"]:
    """The exponent of each column's unit, which lies midway between its narrowest and its widest class."""
    exponents = exponents_of(layout.diagonals(factors))
    return unit_exponents(-(exponents.min(axis=0) + exponents.max(axis=0)) // 2, factors.dtype)


def scale_columns(values: Float[SameArray, "*shape"], exponents: Int32[AnyArray, " d"]) -> Any:
    """Multiplies the last axis by `2 ** exponents`, which is 0 or infinite beyond the dtype's range."""
    limit = np.finfo(values.dtype).maxexp
    return values * with_rank(powers_of_two(exponents.clip(1 - limit, limit), values.dtype), values.ndim)


def scale_covariances(matrices: Float[AnyArray, "*batch d d"], scales: Float[AnyArray, "*#batch d"]) -> Any:
    """The scales go in one after the other, because their product may be out of range."""
    return matrices * scales[..., None] * scales[..., None, :]


def forms_in_units(forms: Forms) -> Forms:
    """The same classes, with the means and the factors in the columns' units."""
    scale = forms.scale
    exponents = column_exponents(scale.factors, scale.layout)
    return dataclasses.replace(
        forms,
        means=Points(*(scale_columns(part, -exponents) for part in forms.means)),
        scale=dataclasses.replace(
            scale, factors=scale_columns(scale.factors, exponents), unit_exponents=jnp.asarray(exponents)
        ),
    )


def rows_in_units(rows: CleanRows, scale: Scale) -> tuple[CleanRows, Int32[Array, "*rows features"]]:
    """The rows in the units of `scale`, and the exponent of the unit of each value that counts.

    A value whose error bar would overflow gets a larger unit of its own. The classes stay in the column's
    unit, because beside such an error bar they are one point in either.
    """
    assert scale.unit_exponents is not None
    dtype = rows.x.dtype
    errors = rows.errors
    exponents = jnp.broadcast_to(scale.unit_exponents, rows.x.shape)
    is_correlated = errors is not None and errors.ndim > rows.x.ndim
    if errors is not None:
        error_exponents = exponents_of(diagonal(errors)) >> 1 if is_correlated else exponents_of(errors)
        exponents = jnp.maximum(exponents, error_exponents - (np.finfo(dtype).maxexp // 2 - ERROR_HEADROOM))
    scales = powers_of_two(-exponents, dtype)
    if errors is not None:
        errors = scale_covariances(errors, scales) if is_correlated else errors * scales
    x = rows.x * scales
    usable = is_usable(x)
    counted = rows.visible & with_rank(scale.used, x.ndim)
    scaled = CleanRows(jnp.where(usable, x, 0), rows.visible, rows.good & usable, errors)
    return scaled, jnp.where(counted, exponents, 0)


def log_volume(exponent: Int32[Array, "*shape"], dtype: np.dtype) -> Float[Array, "*shape"]:
    """What a log-density gains in units whose exponents have this sum."""
    return exponent.astype(dtype) * math.log(2)
