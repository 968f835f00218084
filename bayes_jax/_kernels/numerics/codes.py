"""Categorical features come as codes, which count from 0."""

import numpy as np
from jaxtyping import Bool, Float, Int32

from bayes_jax._core.arrays import AnyArray, namespace, with_rank
from bayes_jax._core.segments import Sizes

MISSING_CODE = -1


def as_codes(
    x: Float[AnyArray, "*rows features"], sizes: Sizes
) -> tuple[Int32[AnyArray, "*rows features"], Bool[AnyArray, "*rows features"]]:
    """The codes, and which are in their tables. The others become 0, so that no index is clamped."""
    xp = namespace(x)
    known = (x == xp.floor(x)) & (x >= 0) & (x < with_rank(np.array(sizes, x.dtype), x.ndim))
    return xp.where(known, x, 0).astype(np.int32), known
