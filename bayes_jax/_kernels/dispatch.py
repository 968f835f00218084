"""Binds every operation to one JAX primitive, which picks a back end when the program is lowered.

Only then are the platform and any export known, and only the chosen back end is ever traced. The primitive
takes its derivatives from the reference, and hands `vmap` on to whichever back end is chosen.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from bayes_jax._core.arrays import default_float
from bayes_jax._core.forks import refuse_if_forked
from bayes_jax._kernels.backend import Backend, Map, Target
from bayes_jax._kernels.choice import choose, current_choice
from bayes_jax._kernels.host_rows import parts_of
from bayes_jax._kernels.operands import Call
from bayes_jax._kernels.outputs import result_types, to_result
from bayes_jax._kernels.reference.backend import differentiable

kernel_p = Primitive("bayes_jax_kernel")
kernel_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class _Binding:
    """The static part of a call."""

    structure: Any
    """The tree structure of the `Call`."""
    choice: str | Backend
    x64: bool
    mapped_axes: tuple[tuple[int | None, ...], ...] = ()
    """The `in_axes` of each `vmap` around the call, innermost first."""

    def maps(self, leaves: Sequence[Array]) -> tuple[Map, ...]:
        shapes, maps = [list(leaf.shape) for leaf in leaves], []
        for axes in reversed(self.mapped_axes):
            sizes = [shape.pop(axis) for shape, axis in zip(shapes, axes, strict=True) if axis is not None]
            maps.append(Map(sizes[0], tuple(axis is not None for axis in axes)))
        return tuple(reversed(maps))

    def on_leaves(self, function: Callable[[Call], Any]) -> Callable[..., list[Array]]:
        """Makes a function of a `Call` into one from the primitive's operands to its results."""

        def flat(*leaves: Array) -> list[Array]:
            with jax.enable_x64(self.x64):
                return jax.tree.leaves(function(jax.tree.unflatten(self.structure, leaves)))

        return functools.reduce(jax.vmap, self.mapped_axes, flat)


def dispatch(call: Call) -> Any:
    """The result of the call, from the back end that the current choice gives it."""
    refuse_if_forked()
    leaves, structure = jax.tree.flatten(dataclasses.replace(call, split=parts_of(call.first_operand)))
    binding = _Binding(structure, current_choice(), default_float() == jnp.float64)
    return to_result(call, _bind([jnp.asarray(leaf) for leaf in leaves], binding))


def _bind(leaves: Sequence[Array], binding: _Binding) -> list[Array]:
    types = _placeholders.trace(binding, *leaves).jaxpr.out_avals
    return kernel_p.bind(*leaves, binding=binding, types=tuple(types))


@functools.partial(jax.jit, static_argnums=0)
def _placeholders(binding: _Binding, *leaves: Array) -> list[Array]:
    """Arrays with the results' shapes, dtypes and sharding. They trace far faster than any back end."""

    def results(call: Call) -> Any:
        # A result varies along each mesh axis that any operand varies along.
        zero = sum(leaf.ravel()[:0].sum(dtype=jnp.int32) for leaf in jax.tree.leaves(call))
        return [jnp.broadcast_to(zero, own.shape).astype(own.dtype) for own in result_types(call).values()]

    return binding.on_leaves(results)(*leaves)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run(binding: _Binding, target: Target, *leaves: Array) -> list[Array]:
    target = target._replace(maps=binding.maps(leaves))
    return binding.on_leaves(lambda call: choose(binding.choice, call, target).run(call, target))(*leaves)


def _is_partitioned(axes: Any) -> bool:
    """Whether the compiler may split this code across devices. Inside a whole `shard_map` it does not."""
    if hasattr(axes, "manual_axes"):
        return any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    return getattr(axes, "num_devices", 1) > 1


def _lower(platform: str, context: Any, *operands: Any, binding: _Binding, types: Any) -> Any:
    module = context.module_context
    axes = module.axis_context
    devices = axes.mesh.size if hasattr(axes, "manual_axes") else getattr(axes, "num_devices", 1)
    target = Target(platform, module.lowering_parameters.for_export, _is_partitioned(axes), devices)
    return mlir.lower_fun(functools.partial(_run, binding, target))(context, *operands)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(binding: _Binding, *leaves: Array) -> list[Array]:
    return _bind(leaves, binding)


def _evaluate(*leaves: Array, binding: _Binding, types: Any) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(binding, *leaves)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, binding: _Binding, types: Any) -> Any:
    results, changes = jax.jvp(
        binding.on_leaves(differentiable), tuple(primals), tuple(map(ad.instantiate_zeros, tangents))
    )
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if change.dtype == jax.dtypes.float0 else change
        for result, change in zip(results, changes, strict=True)
    ]


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], *, binding: _Binding, types: Any) -> Any:
    results = _bind(leaves, dataclasses.replace(binding, mapped_axes=(*binding.mapped_axes, tuple(axes))))
    return results, [0] * len(results)


kernel_p.def_abstract_eval(lambda *_, binding, types: types)
kernel_p.def_impl(_evaluate)
ad.primitive_jvps[kernel_p] = _jvp
batching.primitive_batchers[kernel_p] = _batch
mlir.register_lowering(kernel_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
