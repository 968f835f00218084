"""Scores a tile block by block. The blocks are independent, so their log-likelihoods add."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._kernels.xla.distances import Tile
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._models.base import Model, OutlierTest, Sampling, Scores
from bayes_jax._models.independent import take_columns
from bayes_jax._models.noise import Noise
from bayes_jax._scoring.observation import Observation

Observations: TypeAlias = tuple[Observation, ...]
RowReader: TypeAlias = Callable[[Tile, Sequence[Noise | None], Array | None], tuple[Scores, Array | None]]
"""From rows, each block's noise and the rows' keys to scores, and to the classes' outlier tests."""


def row_values(model: Model, observations: Observations, plan: Plan) -> int:
    pairs = zip(model.blocks, observations, strict=True)
    copies = model.num_features if len(observations) > 1 else 0
    return copies + sum(seen.row_values(block.model, plan) for block, seen in pairs)


def rounding(model: Model, observations: Observations, plan: Plan) -> Float[Array, ""] | None:
    pairs = zip(model.blocks, observations, strict=True)
    return _sum(block.model.rounding(plan) for block, seen in pairs if seen.is_plain)


def row_reader(
    model: Model, observations: Observations, outlier_level: Float[Array, ""] | None, plan: Plan
) -> RowReader:
    blocks = model.blocks
    readers = [seen.reader(block.model, plan) for block, seen in zip(blocks, observations, strict=True)]
    tests = [] if outlier_level is None else _outlier_tests(model, observations, outlier_level)

    def read(x: Tile, noises: Sequence[Noise | None], keys: Array | None) -> tuple[Scores, Array | None]:
        parts = [
            reader(take_columns(x, block.columns), noise, _block_keys(keys, index))
            for index, (block, reader, noise) in enumerate(zip(blocks, readers, noises, strict=True))
        ]
        outlying = [test(*parts[index]) for index, test in enumerate(tests)]
        scores = _joint([scores for scores, _ in parts])
        return scores, functools.reduce(jnp.logical_or, outlying) if outlying else None

    return read


def _block_keys(keys: Array | None, index: int) -> Array | None:
    if keys is None or index == 0:
        return keys
    return jax.vmap(jax.vmap(lambda key: jax.random.fold_in(key, 2**16 + index)))(keys)


def _outlier_tests(model: Model, observations: Observations, level: Float[Array, ""]) -> list[OutlierTest]:
    """The blocks share the level, by Šidák's rule."""
    level, count = level.astype(model.dtype), len(observations)
    share = level if count == 1 else -jnp.expm1(jnp.log1p(-level) / count)
    return [
        block.model.outlier_test(share, partial=not seen.is_plain, noisy=seen.noise_method is not None)
        for block, seen in zip(model.blocks, observations, strict=True)
    ]


def _joint(parts: list[Scores]) -> Scores:
    if len(parts) == 1:
        return parts[0]
    relative = _sum(part.relative for part in parts)
    same = all(part.log_likelihood is part.relative for part in parts)
    samplings = [part.sampling for part in parts if part.sampling is not None]
    sampling = None
    if samplings:
        ess = functools.reduce(jnp.minimum, (part.ess for part in samplings))
        sampling = Sampling(_sum(part.covariance for part in samplings), ess)
    return Scores(
        relative,
        relative if same else _sum(part.log_likelihood for part in parts),
        _sum(part.squared_distance for part in parts),
        sampling=sampling,
    )


def _sum(terms: Iterable[Array | None]) -> Any:
    """Of those that are not None; None if all are."""
    present = [term for term in terms if term is not None]
    return functools.reduce(jnp.add, present) if present else None
