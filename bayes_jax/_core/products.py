"""Products at full precision. Every product goes through here: by default GPUs and TPUs round the factors."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Inexact

from bayes_jax._core.arrays import AnyArray, SameArray, namespace, with_rank


def einsum(
    subscripts: str, first: Inexact[SameArray, "..."], *others: Inexact[AnyArray, "..."]
) -> Inexact[SameArray, "..."]:
    on_host = namespace(first, others) is np
    product: Any = functools.partial(np.einsum, optimize=True) if on_host else _einsum
    return product(subscripts, first, *others)


def matmul(left: Inexact[SameArray, "..."], right: Inexact[AnyArray, "..."]) -> Inexact[SameArray, "..."]:
    """A single matrix may multiply a stack of them."""
    if min(left.ndim, right.ndim) > 1:
        left, right = with_rank(left, right.ndim), with_rank(right, left.ndim)
    product: Any = np.matmul if namespace(left, right) is np else _matmul
    return product(left, right)


def _einsum(*arguments: Any) -> Float[AnyArray, "..."]:
    return jnp.einsum(*arguments, precision=lax.Precision.HIGHEST)


def _matmul(*operands: Any) -> Any:
    return jnp.matmul(*operands, precision=lax.Precision.HIGHEST)
