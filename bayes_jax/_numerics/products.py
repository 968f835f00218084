"""Products at full precision. Every product goes through here: by default GPUs and TPUs round the factors."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Inexact

from bayes_jax._numerics.arrays import AnyArray, namespace


def einsum(subscripts: str, *operands: Inexact[AnyArray, "..."]) -> Inexact[AnyArray, "..."]:
    if namespace(operands) is np:
        return np.einsum(subscripts, *operands, optimize=True)
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def matmul(left: Inexact[AnyArray, "..."], right: Inexact[AnyArray, "..."]) -> Inexact[AnyArray, "..."]:
    if namespace(left, right) is np:
        return left @ right
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)
