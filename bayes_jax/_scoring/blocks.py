"""Scores rows block by block. The blocks are independent, so their log-likelihoods add."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.columns import take_columns
from bayes_jax._kernels import Head, Sampling, Scores, Summary
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model
from bayes_jax._noise.base import Noise
from bayes_jax._scoring.keys import block_keys
from bayes_jax._scoring.monte_carlo.scores import sampled_scores
from bayes_jax._scoring.observation import Observation


def score_blocks(
    model: Model,
    observations: Sequence[Observation],
    x: Shaped[Array, "rows features"] | tuple[Any, ...],
    head: Head,
    noises: Sequence[Noise | None],
    keys: Array | None,
    *,
    with_errors: bool,
) -> tuple[Summary, Sampling | None]:
    """What `head` asks for, and, if `with_errors` is set, the error of any Monte Carlo behind it.

    `x` may be a tuple with each block's own columns, or with its `Scores` if those are known.
    """
    blocks = model.parts
    given = x if isinstance(x, tuple) else [take_columns(x, columns) for columns, _ in blocks]
    if len(blocks) == 1 and not (observations[0].num_samples or isinstance(given[0], Scores)):
        return observations[0].score(blocks[0][1], given[0], head, noises[0]), None
    log_level = level_of_each(head.log_outlier_level, len(blocks), head.dtype)
    parts, samplings = [], []
    for index, ((_, density), block_rows, seen, noise) in enumerate(
        zip(blocks, given, observations, noises, strict=True)
    ):
        if isinstance(block_rows, Scores):
            scores = block_rows
        elif seen.num_samples:
            assert noise is not None
            keys_of_block = block_keys(keys, index)
            assert keys_of_block is not None
            wanted = head.for_scores(*head.outputs, log_outlier_level=log_level)
            scores, sampling = sampled_scores(
                density, block_rows, seen, noise, keys_of_block, wanted, with_errors
            )
            samplings.append(sampling)
        else:
            scores = _exact_scores(density, seen, block_rows, head, noise, log_level)
        parts.append(scores)
    return kernels.reduce(kernels.joint_scores(parts), head), kernels.combined(Sampling.times, samplings)


def level_of_each(log_level: Any, blocks: int, dtype: np.dtype) -> Any:
    """The blocks share the outlier level, by Šidák's rule."""
    if log_level is None or blocks == 1:
        return log_level
    log_level = log_level.astype(dtype)
    shared = jnp.log(-jnp.expm1(jnp.log1p(-jnp.exp(log_level)) / blocks))
    # A tiny level would underflow, and is simply divided.
    return jnp.where(log_level < -40, log_level - math.log(blocks), shared)


def _exact_scores(
    density: Density, seen: Observation, x: Array, head: Head, noise: Noise | None, log_level: Array | None
) -> Scores:
    has_distances = density.ellipsoids() is not None
    outputs = kernels.outputs_of_block(head, has_distances=has_distances)
    found = seen.score(density, x, head.for_scores(*outputs, log_outlier_level=log_level), noise)
    return kernels.scores_of_block(found, has_distances=has_distances)
