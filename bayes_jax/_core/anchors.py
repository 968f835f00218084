"""Holds a model's arrays so that an optimizer moves them in steps that have no unit, or not at all.

An array that trains is `anchor + unit * steps`. The steps start at 0, and get all the gradient. The anchors,
the units and the arrays that must not train are sealed, so no update moves them.
"""

import functools
import weakref
from typing import Any, TypeAlias, TypeVar, overload

import jax
import numpy as np
from jax import lax
from jaxtyping import Float

from bayes_jax._core.arrays import (
    AnyArray,
    aligned_copy,
    aligned_zeros,
    float_dtype,
    is_concrete,
    namespace,
    narrow,
    variation,
)
from bayes_jax._core.pytree import pytree, static
from bayes_jax._core.sealing import Slot, seal, unseal

T = TypeVar("T")

REMAINDERS = {"means": "mean_remainders"}
"""These arrays may lie far from 0 in their own units, so another holds what rounding takes off each."""


@pytree
class Anchored:
    """Named arrays, which are read like a dict's. A stack of models has leading axes on every leaf."""

    sealed: Float[AnyArray, "... rows width"]
    steps: dict[str, Any]
    slots: tuple[Slot, ...] = static()

    def __getitem__(self, name: str) -> Any:
        return _kept_arrays(self)[name]


Arrays: TypeAlias = Anchored | dict[str, Any]
"""The models that users get are anchored. Those that only serve a computation may hold a plain dict."""

# The leaves are immutable, so an entry holds for as long as its key lives.
_kept: weakref.WeakKeyDictionary[Anchored, dict[str, Any]] = weakref.WeakKeyDictionary()


def fixed(arrays: dict[str, Any]) -> Anchored:
    """Vectors that never train. Each value is its own origin, so that decay cannot even round it."""
    return _anchored(arrays, {}, tuple(arrays), max(array.size for array in arrays.values()))


def anchored(arrays: dict[str, Any], units: dict[str, Any], features: int) -> Anchored:
    """Anchors the arrays where they are, bit for bit. Those that have `units` train, and keep derivatives."""
    return _anchored(arrays, units, tuple(REMAINDERS), features)


@overload
def unpacked(tree: Arrays) -> dict[str, Any]: ...  # type: ignore[overload-overlap]
@overload
def unpacked(tree: T) -> T: ...
def unpacked(tree: Any) -> Any:
    """The tree with plain arrays in place of anchored ones, which are then not worked out at each use."""
    return jax.tree.map(
        lambda node: _kept_arrays(node) if isinstance(node, Anchored) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Anchored),
    )


def trained(arrays: Arrays, name: str) -> Float[AnyArray, "..."]:
    """The leaf behind an array that trains. It has that array's shape and dtype, and is free to read."""
    return (arrays.steps if isinstance(arrays, Anchored) else arrays)[name]


def _anchored(
    arrays: dict[str, Any], units: dict[str, Any], with_origins: tuple[str, ...], width: int
) -> Anchored:
    if is_concrete(arrays, units):
        arrays, units = jax.tree.map(np.asarray, (arrays, units))
        with np.errstate(all="ignore"):
            found = _pack(arrays, units, with_origins, width)
        # The arrays are at hand, so a new model need not be unsealed.
        copy = functools.partial(aligned_copy, dtype=found.sealed.dtype)
        sealed, steps, plain = jax.device_put((copy(found.sealed), found.steps, jax.tree.map(copy, arrays)))
        found = Anchored(sealed, steps, found.slots)
        _kept[found] = plain
        return found
    found = _compiled_pack(arrays, units, with_origins, width)
    # A traced model that is only read then costs no sealing, since XLA drops what nothing uses.
    _kept[found] = {name: _traced_like(array, name in units, found) for name, array in arrays.items()}
    return found


def _traced_like(array: Float[AnyArray, "..."], trains: bool, anchors: Anchored) -> Float[jax.Array, "..."]:
    array = narrow(array, anchors.sealed.dtype)
    return array if trains else lax.stop_gradient(array)


def _pack(
    arrays: dict[str, Any], units: dict[str, Any], with_origins: tuple[str, ...], width: int
) -> Anchored:
    xp = namespace(arrays, units)
    dtype = float_dtype(*arrays.values())
    units = {
        name: xp.where((unit > 0) & (unit < np.inf), unit, 1).astype(dtype) for name, unit in units.items()
    }
    if xp is np:
        steps = {name: aligned_zeros(arrays[name].shape, dtype) for name in units}
    else:
        units = lax.stop_gradient(units)
        steps = {name: variation(arrays[name].astype(dtype)) / units[name] for name in units}
        arrays = lax.stop_gradient(arrays)
    arrays = arrays | {f"{name}_units": unit for name, unit in units.items()}
    slots = tuple(Slot(name, arrays[name].shape, name in with_origins) for name in sorted(arrays))
    return Anchored(seal(arrays, slots, width), steps, slots)


def _unpack(anchors: Anchored) -> dict[str, Any]:
    sealed = anchors.sealed if namespace(anchors) is np else lax.stop_gradient(anchors.sealed)
    arrays = unseal(sealed, anchors.slots)
    for name, steps in anchors.steps.items():
        anchor = arrays[name]
        shift = arrays.pop(f"{name}_units") * steps
        arrays[name] = anchor + shift
        if name in REMAINDERS:
            arrays[REMAINDERS[name]] += (anchor - arrays[name]) + shift
    return arrays


_compiled_pack = jax.jit(_pack, static_argnums=(2, 3))
_compiled_unpack = jax.jit(_unpack)


def _kept_arrays(anchors: Anchored) -> dict[str, Any]:
    """Known arrays stay known, even while a caller is being traced."""
    if anchors in _kept:
        return _kept[anchors]
    leaves = jax.tree.leaves(anchors)
    if anchors.sealed.dtype == np.float16:
        raise ValueError("float16 cannot hold a model. Leave it as it is, and cast only the rows.")
    if isinstance(anchors.sealed, jax.ShapeDtypeStruct):
        return jax.eval_shape(_unpack, anchors)
    if namespace(leaves) is np:
        if not anchors.sealed[..., 0, 0].all():
            raise ValueError(
                "A gradient or an optimizer's state has no parameters to read. For derivatives in the means "
                "or covariances, call the model's constructor inside the differentiated function."
            )
        with np.errstate(all="ignore"):
            return _unpack(anchors)
    # Under a mesh, the results would be tied to its devices.
    if not is_concrete(leaves) or not jax.sharding.get_abstract_mesh().empty:
        return _compiled_unpack(anchors)
    with jax.core.eval_context():
        if jax.default_backend() != "cpu" or any(getattr(leaf, "committed", False) for leaf in leaves):
            arrays = _compiled_unpack(anchors)
        else:
            # The arrays are at hand, and NumPy need not compile each new shape.
            on_host = _kept_arrays(jax.tree.map(np.asarray, anchors))
            arrays = jax.tree.map(functools.partial(narrow, dtype=anchors.sealed.dtype), on_host)
    # NumPy's leaves could be written to, and without x64 the arrays may have been narrowed.
    if all(isinstance(leaf, jax.Array) for leaf in leaves) and float_dtype(*leaves) == anchors.sealed.dtype:
        _kept[anchors] = arrays
    return arrays
