"""The rules of the primitive, which picks a back end when the program is lowered.

Only then are the platform and any export known, and only the chosen back end is ever traced. The primitive
hands `vmap` on to whichever back end is chosen. `derivatives.py` has its derivatives.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from bayes_jax._core.arrays import default_float
from bayes_jax._core.forks import refuse_if_forked
from bayes_jax._kernels.backend import Target
from bayes_jax._kernels.dispatch import derivatives
from bayes_jax._kernels.dispatch.binding import Binding, bind, kernel_p
from bayes_jax._kernels.dispatch.choice import REFERENCE, choose, current_choice
from bayes_jax._kernels.host.rows import parts_of
from bayes_jax._kernels.memory.tiling import map_rows
from bayes_jax._kernels.operations import Call


def dispatch(call: Call) -> Any:
    """The result of the call, from the back end that the current choice gives it."""
    refuse_if_forked()
    leaves, structure = jax.tree.flatten(dataclasses.replace(call, split=parts_of(call.first_operand)))
    binding = Binding(structure, tuple(call.result_types()), current_choice(), default_float() == jnp.float64)
    arrays = [jnp.asarray(leaf) for leaf in leaves]
    return call.result(_plain(binding, *arrays) if binding.choice == "reference" else bind(arrays, binding))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _plain(binding: Binding, *leaves: Array) -> list[Array]:
    """The reference itself, with no primitive of ours that a converter would have to know."""

    def run(call: Call) -> Any:
        if call.operation.has_parts:
            return call.operation.in_parts(call, dispatch, map_rows)
        return call.operation.reference(call, map_rows)

    return binding.on_leaves(run)(*leaves)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run(binding: Binding, target: Target, *leaves: Array) -> list[Array]:
    target = target._replace(maps=binding.maps(leaves))

    def run(call: Call) -> Any:
        backend = choose(binding.choice, call, target)
        if call.operation.has_parts and backend is REFERENCE:
            return call.operation.in_parts(call, binding.bind_another, map_rows)
        return backend.run(call, target)

    return binding.on_leaves(run)(*leaves)


def _is_partitioned(axes: Any) -> bool:
    """Whether the compiler may split this code across devices. Inside a whole `shard_map` it does not."""
    if hasattr(axes, "manual_axes"):
        return any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    return getattr(axes, "num_devices", 1) > 1


def _lower(platform: str, context: Any, *operands: Any, binding: Binding, types: Any) -> Any:
    module = context.module_context
    axes = module.axis_context
    devices = axes.mesh.size if hasattr(axes, "manual_axes") else getattr(axes, "num_devices", 1)
    target = Target(platform, module.lowering_parameters.for_export, _is_partitioned(axes), devices)
    return mlir.lower_fun(functools.partial(_run, binding, target))(context, *operands)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(binding: Binding, *leaves: Array) -> list[Array]:
    return bind(leaves, binding)


def _evaluate(*leaves: Array, binding: Binding, types: Any) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(binding, *leaves)


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], *, binding: Binding, types: Any) -> Any:
    results = bind(leaves, dataclasses.replace(binding, mapped_axes=(*binding.mapped_axes, tuple(axes))))
    return results, [0] * len(results)


kernel_p.def_abstract_eval(lambda *_, binding, types: types)
kernel_p.def_impl(_evaluate)
ad.primitive_jvps[kernel_p] = derivatives.jvp
batching.primitive_batchers[kernel_p] = _batch
mlir.register_lowering(kernel_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
