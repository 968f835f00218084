"""Runs a function on each device's own rows, so that a loop over them never gathers any."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from bayes_jax._core.rowwise import map_row_fields
from bayes_jax._inputs.rows import slice_rows


class RowLayout(NamedTuple):
    mesh: Mesh | AbstractMesh
    """The mesh names its devices if it can, because a caller's jit cannot see those of closed-over rows."""
    shape: tuple[int, ...]
    axes: tuple[tuple[str, ...], ...]
    """The mesh axes that split each axis of the rows."""

    @property
    def shards(self) -> tuple[int, ...]:
        return tuple(math.prod(self.mesh.shape[name] for name in names) for names in self.axes)

    @property
    def mesh_axes(self) -> tuple[str, ...]:
        return sum(self.axes, ())

    def spec(self, leading: tuple[int, ...]) -> PartitionSpec:
        """Returns the partition of an array whose `leading` axes broadcast against the rows."""
        axes = self.axes[len(self.axes) - len(leading) :]
        return PartitionSpec(
            *(names if names and size > 1 else None for names, size in zip(axes, leading, strict=True))
        )


def row_layout(x: Any, records: Any = ()) -> RowLayout | None:
    """Finds how the rows of `x[..., d]` lie on a mesh. It is None if there is nothing left to split.

    If `x` is on no mesh, it follows any field of `records` that has row axes.
    """
    layouts = [_layout_of(x, 1)]
    shape = x.shape[:-1]
    if x.ndim > 1:  # Skipping this saves a call on a single row some microseconds.
        map_row_fields(lambda value, rank: layouts.append(_layout_of(value, rank)), records)
    found = next(filter(None, layouts), None)
    return found and RowLayout(found.mesh, shape, ((),) * (len(shape) - len(found.shape)) + found.axes)


def _layout_of(x: Any, rank: int) -> RowLayout | None:
    if not isinstance(x, jax.Array):
        return None
    traced = isinstance(x, jax.core.Tracer)
    sharding = jax.typeof(x).sharding if traced else x.sharding
    if not isinstance(sharding, NamedSharding):
        return None
    mesh = sharding.mesh
    shape = x.shape[: x.ndim - rank]
    if not (mesh.auto_axes or mesh.explicit_axes) or 0 in shape:
        return None
    entries = (*sharding.spec, *[None] * len(shape))[: len(shape)]
    axes = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]
    layout = RowLayout(mesh, shape, tuple(axes))
    # Under jit, automatic axes hide their sharding. Each is taken to split the first row axis it divides.
    for name in mesh.auto_axes if traced else ():
        fits = [j for j, size in enumerate(shape) if size % (layout.shards[j] * mesh.shape[name]) == 0]
        if fits:
            axes[fits[0]] += (name,)
            layout = layout._replace(axes=tuple(axes))
    return layout if layout.mesh_axes or mesh.explicit_axes else None


def is_distributed(array: Any) -> bool:
    """Tells whether `array` has values, and no one device holds them all."""
    return (
        isinstance(array, jax.Array)
        and not isinstance(array, jax.core.Tracer)
        and not array.is_fully_replicated
    )


def rows_of(table: Any, start: int, stop: int) -> Any:
    """Slices a DataFrame or any array. An explicitly sharded one gives a replicated slice of any length."""
    if is_distributed(table) and any(jax.typeof(table).sharding.spec):
        return table.at[start:stop].get(out_sharding=NamedSharding(table.sharding.mesh, PartitionSpec()))
    return slice_rows(table, start, stop)


def map_shards(
    function: Callable[..., Any], layout: RowLayout | None, rows: Any, records: Any, *, reduces: bool = False
) -> Any:
    """Calls `function(rows, records)` on each shard.

    The leaves of `rows` start with the row axes, as do the results unless the function `reduces` across
    shards. The `per_row` fields of `records` are split likewise, and the rest is replicated.
    """
    if layout is None:
        return function(rows, records)
    row_spec = layout.spec(layout.shape)
    record_specs = map_row_fields(lambda value, rank: layout.spec(value.shape[: value.ndim - rank]), records)
    specs = (
        jax.tree.map(lambda _: row_spec, rows),
        jax.tree.map(lambda leaf: leaf if isinstance(leaf, PartitionSpec) else PartitionSpec(), record_specs),
    )

    def place(leaf: Any, spec: PartitionSpec) -> Any:
        explicit = (
            tuple(name for name in np.atleast_1d(entry).tolist() if name in layout.mesh.explicit_axes)
            for entry in spec
        )
        return jax.sharding.reshard(
            leaf, NamedSharding(layout.mesh, PartitionSpec(*(names or None for names in explicit)))
        )

    arguments = (rows, records)
    if layout.mesh.explicit_axes:
        arguments = jax.tree.map(place, arguments, specs)
    mapped = jax.shard_map(
        function,
        mesh=layout.mesh,
        in_specs=specs,
        out_specs=PartitionSpec() if reduces else row_spec,
        axis_names={*layout.mesh.auto_axes, *layout.mesh.explicit_axes} if layout.mesh.manual_axes else set(),
        check_vma=bool(layout.mesh.manual_axes),
    )
    try:
        return mapped(*arguments)
    except ValueError as error:
        # A caller's `vmap` may have taken every axis of the mesh. JAX 0.12 tells that in no other way.
        if "at least one mesh axis" not in str(error):
            raise
    return function(*arguments)
