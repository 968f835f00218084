"""Categorical features come as codes, which count from 0."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from bayes_jax._core.arrays import AnyArray, namespace, nan_unless, with_rank
from bayes_jax._core.segments import Sizes, starts
from bayes_jax._kernels.operands import CleanRows

MISSING_CODE = -1

MAX_COUNTED_BINS = 16
"""Comparisons are vectorized, which the look-ups of a search are not."""


def as_codes(
    x: Float[AnyArray, "*rows features"], sizes: Sizes
) -> tuple[Int32[AnyArray, "*rows features"], Bool[AnyArray, "*rows features"]]:
    """The codes, and which are in their tables. The others become 0, so that no index is clamped."""
    xp = namespace(x)
    known = (x == xp.floor(x)) & (x >= 0) & (x < with_rank(np.array(sizes, x.dtype), x.ndim))
    return xp.where(known, x, 0).astype(np.int32), known


def bin_codes(
    x: Float[Array, "rows features"], lower_edges: Float[Array, " bins"], sizes: Sizes
) -> Int32[Array, "rows features"]:
    """Finds each value's bin: by counting the edges below it, or among many by binary search."""
    first = starts(sizes)[None]
    last = np.array(sizes, np.int32)[None] - 1
    codes = jnp.zeros_like(x, jnp.int32)
    if max(sizes) <= MAX_COUNTED_BINS:
        for place in range(1, max(sizes)):
            codes += (x >= lower_edges[first + np.minimum(place, last)]).astype(jnp.int32)
        return jnp.minimum(codes, last)
    for bit in reversed(range((max(sizes) - 1).bit_length())):
        trial = jnp.minimum(codes + 2**bit, last)
        codes = jnp.where(x >= lower_edges.at[first + trial].get(mode="promise_in_bounds"), trial, codes)
    return codes


def coded_rows(clean: CleanRows, codes: Int32[Array, "rows features"]) -> Float[Array, "rows features"]:
    """The codes in the rows' place, with their gaps and their bad values."""
    return jnp.where(clean.good, nan_unless(clean.visible, codes.astype(clean.x.dtype)), jnp.inf)
