"""The one driver of work on rows. It flattens them, keeps shards apart, and matches settings to rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import namespace
from bayes_jax._core.pytree import per_row, pytree
from bayes_jax._core.rowwise import (
    Shape,
    check_row_fields,
    join_per_row,
    map_row_fields,
    per_row_bytes,
    split_per_row,
)
from bayes_jax._inputs.sharding import RowLayout, map_shards
from bayes_jax._noise.base import Noise
from bayes_jax._rules.base import Rule
from bayes_jax._scoring.keys import RowKeys


@pytree
class RowPriors:
    priors: Float[Array, "... classes"] | None = per_row(1, default=None)


class Settings(NamedTuple):
    """The records whose fields may differ from row to row."""

    rule: Rule
    priors: RowPriors
    noises: tuple[Noise | None, ...]
    """There is one for each block of the model."""
    keys: RowKeys | None


RowFunction: TypeAlias = Callable[[Any, Any, Settings, Array], list[Array]]
"""A function of parameters, `(rows, columns)` values, their settings, and their indices in the shard."""


def over_rows(
    function: RowFunction,
    parameters: Any,
    x: PyTree[Array],
    settings: Settings,
    layout: RowLayout | None,
    memory_budget: int | None,
    *,
    is_fused: bool,
) -> list[Array]:
    """The outputs of `function`, with the leading shape and the sharding of the arrays `x[..., columns]`.

    A function that `is_fused` bounds its own memory, and gets all of a shard's rows at once, unless their
    settings must first be worked out. Otherwise the rows go in batches.
    """
    check_row_fields(settings, jax.tree.leaves(x)[0].shape[:-1])

    def on_shard(x: PyTree[Array], given: tuple[Any, Settings]) -> list[Array]:
        parameters, settings = given
        if layout and settings.keys:
            settings = settings._replace(keys=settings.keys.in_shard(layout))
        row_shape = jax.tree.leaves(x)[0].shape[:-1]
        shared, per_row_values = split_per_row(settings, row_shape)
        rows = (jax.tree.map(kernels.flat_rows, x), per_row_values)
        prepare = functools.partial(_prepare, function, row_shape)
        are_ready = settings.keys is None and settings.priors.priors is None and not per_row_bytes(shared)
        if is_fused and are_ready:
            outputs = prepare((parameters, shared))(rows, jnp.zeros(0, int))
        else:
            outputs = kernels.map_rows(prepare, memory_budget, (parameters, shared), rows)
        return [output.reshape(row_shape + output.shape[1:]) for output in outputs]

    return map_shards(on_shard, layout, x, (parameters, settings))


def _prepare(function: RowFunction, row_shape: Shape, shared: tuple[Any, Settings]) -> Callable[..., Any]:
    parameters, settings = shared
    return lambda rows, index: function(
        parameters, rows[0], join_per_row(settings, rows[1], index, row_shape), index
    )


def rows_between(settings: Settings, start: int, stop: int, *, strict: bool = False) -> Settings:
    """Slices the per-row values. If `strict` is set, running out of them is an error."""

    def cut(value: Any, rank: int) -> Any:
        if len(value) == 1:
            return namespace(value).broadcast_to(value, (stop - start, *value.shape[1:]))
        if strict and len(value) < stop:
            raise ValueError(
                f"Priors, noise, costs or keys were given for {len(value):,} rows, but the source has more."
            )
        return value[start:stop]

    return map_row_fields(cut, settings)
