"""Every row that a discrete model can give, so that sums over them are exact."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from bayes_jax._models.model import Model
from bayes_jax._scoring.api import log_likelihood

MAX_OUTCOMES = 2**20
CHUNK_VALUES = 2**20


def count_outcomes(model: Model) -> int | None:
    """Counts the possible rows. It gives None if the model is not discrete, or has over `MAX_OUTCOMES`."""
    sizes: Any = model.num_categories
    return None if None in sizes or math.prod(sizes) > MAX_OUTCOMES else math.prod(sizes)


def map_outcomes(
    function: Callable[[Int32[Array, "rows features"], Float[Array, "rows classes"]], Any], model: Model
) -> Any:
    """Calls `function(rows, their log-likelihoods)` on chunks of all outcomes, and stacks the results.

    The last chunk is padded with rows that are impossible in every class.
    """
    one_chunk, index = _chunks(function, model)
    return lax.map(one_chunk, index)


def fold_outcomes(function: Callable[[Any, Array, Array], Any], start: Any, model: Model) -> Any:
    """Like `map_outcomes`, but `function` first takes the result so far, and only the last is kept."""
    one_chunk, index = _chunks(lambda *both: both, model)
    step = jax.checkpoint(
        lambda result, chunk_input: (function(result, *one_chunk(chunk_input)), None), prevent_cse=False
    )
    return lax.scan(step, start, index)[0]


def _chunks(function: Callable[..., Any], model: Model) -> tuple[Any, Int32[Array, "chunks rows"]]:
    sizes = np.array(model.num_categories, np.int32)
    count = count_outcomes(model)
    assert count is not None
    strides = count // np.cumprod(sizes, dtype=np.int32)
    chunks = -(-count * (model.num_classes + len(sizes)) // CHUNK_VALUES)

    def one_chunk(index: Int32[Array, " rows"]) -> Any:
        rows = index[:, None] // strides[None] % sizes[None]
        return function(rows, possible_log_likelihood(model, rows, index < count))

    # A long chunk is a multiple of 1,024 rows, so that sums over many outcomes can go in short batches.
    length = count if count <= 1024 else 1024 * -(-count // (1024 * chunks))
    index = jnp.arange(-(-count // length) * length, dtype=jnp.int32).reshape(-1, length)
    return jax.checkpoint(one_chunk, prevent_cse=False), index


def possible_log_likelihood(
    model: Model, rows: Array, kept: Bool[Array, " rows"] | bool = True
) -> Float[Array, "rows classes"]:
    """Like `log_likelihood`, but minus infinity for a row that no class can give or that is not `kept`."""
    values = log_likelihood(model, rows)
    return jnp.where(jnp.isnan(values) | ~jnp.asarray(kept).reshape(-1, 1), -jnp.inf, values)
