"""The JAX primitive of every operation, and how a call is bound to it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jaxtyping import Array

from bayes_jax._kernels.backend import Backend, Map
from bayes_jax._kernels.operations import Call

kernel_p = Primitive("bayes_jax_kernel")
kernel_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Binding:
    """The static part of a call."""

    structure: Any
    """The tree structure of the `Call`."""
    results: tuple[str, ...]
    """The names of the results."""
    choice: str | Backend
    x64: bool
    mapped_axes: tuple[tuple[int | None, ...], ...] = ()
    """The `in_axes` of each `vmap` around the call, innermost first."""

    def call(self, leaves: Sequence[Any]) -> Call:
        return jax.tree.unflatten(self.structure, leaves)

    def bind_another(self, call: Call) -> Any:
        """The result of another call, under the same choice."""
        leaves, structure = jax.tree.flatten(call)
        return call.result(
            bind(leaves, Binding(structure, tuple(call.result_types()), self.choice, self.x64))
        )

    def maps(self, leaves: Sequence[Any]) -> tuple[Map, ...]:
        return self._peeled(leaves)[0]

    def unmapped(self, leaves: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        """The types of the leaves within all the maps."""
        shapes = self._peeled(leaves)[1]
        return [jax.ShapeDtypeStruct(shape, leaf.dtype) for shape, leaf in zip(shapes, leaves, strict=True)]

    def _peeled(self, leaves: Sequence[Any]) -> tuple[tuple[Map, ...], list[list[int]]]:
        shapes = [list(leaf.shape) for leaf in leaves]
        maps = []
        for axes in reversed(self.mapped_axes):
            sizes = [shape.pop(axis) for shape, axis in zip(shapes, axes, strict=True) if axis is not None]
            maps.append(Map(sizes[0], tuple(axis is not None for axis in axes)))
        return tuple(reversed(maps)), shapes

    def on_leaves(self, function: Callable[[Call], Any]) -> Callable[..., list[Array]]:
        """Makes a function of a `Call` into one from the primitive's operands to its results."""

        def flat(*leaves: Any) -> list[Array]:
            with jax.enable_x64(self.x64):
                return jax.tree.leaves(function(self.call(leaves)))

        return functools.reduce(jax.vmap, self.mapped_axes, flat)


def bind(leaves: Sequence[Any], binding: Binding) -> list[Array]:
    types = _placeholders.trace(binding, *leaves).jaxpr.out_avals
    return kernel_p.bind(*leaves, binding=binding, types=tuple(types))


@functools.partial(jax.jit, static_argnums=0)
def _placeholders(binding: Binding, *leaves: Any) -> list[Array]:
    """Arrays with the results' shapes, dtypes and sharding. They trace far faster than any back end."""

    def results(call: Call) -> Any:
        # A result varies along each mesh axis that any operand varies along.
        zero = sum(leaf.ravel()[:0].sum(dtype=jnp.int32) for leaf in jax.tree.leaves(call))
        return [
            jnp.broadcast_to(zero, result.shape).astype(result.dtype)
            for result in call.result_types().values()
        ]

    return binding.on_leaves(results)(*leaves)
