"""Derivatives of the operations: fused in reverse mode, and the reference's in forward mode.

`custom_vjp` would forbid forward mode. So the derivative rule binds a second primitive, linear in the
tangents. If that is evaluated, it runs the reference's `jvp`. If it is transposed, it calls the operation's
`vjp`, which a back end serves like any other operation.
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

from bayes_jax._kernels.dispatch.binding import Binding, bind
from bayes_jax._kernels.memory.tiling import map_rows
from bayes_jax._kernels.native.batching import as_one_call, can_fold
from bayes_jax._kernels.operations import Backward

tangent_p = Primitive("bayes_jax_tangent")
"""Maps a call's leaves, and the tangents of those that vary, to the tangents of the float results."""
tangent_p.multiple_results = True


def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, binding: Binding, types: Any) -> Any:
    varied = tuple(place for place, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    changes = [tangents[place] for place in varied]
    if (operation := binding.call(primals).operation).has_parts:
        in_parts = binding.on_leaves(lambda call: operation.in_parts(call, binding.bind_another, map_rows))
        results, changes = _jvp_of(in_parts, varied, primals, changes)
    elif _can_fold_innermost_map(binding, primals):
        results, changes = _jvp_of(_with_innermost_map_folded(binding), varied, primals, changes)
    elif _takes_vjp(binding, primals, varied):
        results = bind(primals, binding)
        # Within a `shard_map`, this makes the transpose sum a shared operand's cotangent over the shards.
        changes = [change * jnp.ones_like(results[0], change.dtype, shape=()) for change in changes]
        changes = tangent_p.bind(*primals, *changes, binding=binding, varied=varied, types=types)
    else:
        results, changes = _jvp_of(_reference(binding), varied, primals, changes)
    found = iter(changes)
    return results, [
        next(found) if _is_float(result) else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result in results
    ]


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _reference(binding: Binding) -> Callable[..., list[Array]]:
    return binding.on_leaves(lambda call: call.operation.reference(call, map_rows))


def _jvp_of(
    function: Callable[..., list[Array]],
    varied: Sequence[int],
    leaves: Sequence[Any],
    changes: Sequence[Any],
) -> tuple[list[Array], list[Array]]:
    """The function's results, and the tangents of those that are floats."""

    def of_varied(*values: Any) -> list[Array]:
        given = dict(zip(varied, values, strict=True))
        return function(*(given.get(place, leaf) for place, leaf in enumerate(leaves)))

    results, tangents = jax.jvp(of_varied, [leaves[place] for place in varied], list(changes))
    return results, [tangent for tangent in tangents if _is_float(tangent)]


def _takes_vjp(binding: Binding, leaves: Sequence[Any], varied: Sequence[int]) -> bool:
    """An operand that a `vmap` shares would get a whole cotangent from each of its calls."""
    is_first_order = binding.call(leaves).backward is None
    is_mapped = all(axes[place] is not None for axes in binding.mapped_axes for place in varied)
    is_sharded = any(axis for leaf in leaves for axis in jax.typeof(leaf).sharding.spec)
    return is_first_order and is_mapped and not is_sharded


def _can_fold_innermost_map(binding: Binding, leaves: Sequence[Any]) -> bool:
    if not binding.mapped_axes:
        return False
    # On several devices the mapped axis may be sharded, and a loop over the folded rows would gather it.
    if jax.device_count() > 1 and not jax.sharding.get_abstract_mesh().are_all_axes_manual:
        return False
    call = binding.call(binding.unmapped(leaves))
    return can_fold(binding.call(binding.maps(leaves)[0].is_mapped), call.num_rows)


def _with_innermost_map_folded(binding: Binding) -> Callable[..., list[Array]]:
    """Calls on a few rows each become one call, whose backward pass sums over all their rows."""
    axes, *outer = binding.mapped_axes

    def run(*leaves: Any) -> list[Array]:
        moved = [
            leaf if axis is None else jnp.moveaxis(leaf, axis, 0)
            for leaf, axis in zip(leaves, axes, strict=True)
        ]

        is_batched = binding.call([axis is not None for axis in axes])
        return jax.tree.leaves(as_one_call(binding.bind_another, binding.call(moved), is_batched))

    return functools.reduce(jax.vmap, outer, run)


def _tangents(*operands: Any, binding: Binding, varied: Sequence[int], types: Any) -> list[Array]:
    count = binding.structure.num_leaves
    return _jvp_of(_reference(binding), varied, operands[:count], operands[count:])[1]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, binding: Binding, varied: Sequence[int], types: Any
) -> list[Any]:
    count = binding.structure.num_leaves
    call = binding.call(operands[:count])
    paths = list(call.operands())
    wanted = [
        paths[place] if ad.is_undefined_primal(change) else None
        for place, change in zip(varied, operands[count:], strict=True)
    ]
    names = [name for name, result in zip(binding.results, types, strict=True) if _is_float(result)]
    given = {
        name: cotangent
        for name, cotangent in zip(names, cotangents, strict=True)
        if not isinstance(cotangent, ad.Zero)
    }
    if not given:
        return [None] * len(operands)
    backward = Backward(given, tuple(sorted(filter(None, wanted))))
    leaves, structure = jax.tree.flatten(
        dataclasses.replace(call, operation=call.operation.vjp, backward=backward)
    )
    mapped_axes = tuple((*axes, *[0] * len(given)) for axes in binding.mapped_axes)
    gradient = Binding(structure, backward.wanted, binding.choice, binding.x64, mapped_axes)
    found = dict(zip(backward.wanted, bind(leaves, gradient), strict=True))
    changes = (
        path and _with_mapped_axes(found[path], [axes[place] for axes in binding.mapped_axes])
        for place, path in zip(varied, wanted, strict=True)
    )
    return [*[None] * count, *changes]


def _with_mapped_axes(cotangent: Array, axes: Sequence[Any]) -> Array:
    """Moves the leading axes, one for each map, to where the operand has them."""
    for depth, axis in zip(reversed(range(len(axes))), axes, strict=True):
        cotangent = jnp.moveaxis(cotangent, depth, depth + axis)
    return cotangent


def _jvp_of_tangents(primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    varied = [place for place, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    return _jvp_of(
        functools.partial(_tangents, **parameters), varied, primals, [tangents[place] for place in varied]
    )


def _batch(operands: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> Any:
    changes = jax.vmap(functools.partial(_tangents, **parameters), tuple(axes))(*operands)
    return changes, [0] * len(changes)


tangent_p.def_abstract_eval(lambda *_, binding, varied, types: list(filter(_is_float, types)))
tangent_p.def_impl(_tangents)
ad.primitive_jvps[tangent_p] = _jvp_of_tangents
ad.primitive_transposes[tangent_p] = _transpose
batching.primitive_batchers[tangent_p] = _batch
mlir.register_lowering(tangent_p, mlir.lower_fun(_tangents))
