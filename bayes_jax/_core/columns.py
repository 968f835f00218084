"""Takes rows apart into blocks of columns, and puts them together again."""

from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from bayes_jax._core.arrays import SameArray


def take_columns(
    x: Shaped[SameArray, "... features"], columns: tuple[int, ...]
) -> Shaped[SameArray, "... kept"]:
    """Takes a slice where possible, which is far faster than a gather."""
    is_run = columns == tuple(range(columns[0], columns[0] + len(columns)))
    return cast(SameArray, x[..., columns[0] : columns[-1] + 1] if is_run else x[..., np.array(columns)])


def join_columns(
    parts: Sequence[Shaped[Array, "*rows _"]], columns: Sequence[tuple[int, ...]]
) -> Shaped[Array, "*rows features"]:
    return take_columns(jnp.concatenate(parts, axis=-1), tuple(np.argsort(np.concatenate(columns)).tolist()))
