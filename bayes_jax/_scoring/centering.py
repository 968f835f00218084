"""Moves wide rows before they are narrowed, so that timestamps keep their digits and p-values stay apart."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Shaped

from bayes_jax._core.arrays import AnyArray, aligned_zeros, default_float, is_concrete
from bayes_jax._inputs.arrays import as_operand
from bayes_jax._models.density import MAX_DEVIATIONS
from bayes_jax._models.model import Model
from bayes_jax._models.tiny_values import lifted
from bayes_jax._noise.base import Noise


class _Centered(NamedTuple):
    model: Model
    origin: Float[np.ndarray, " features"]
    lifted_columns: list[int]


_kept: weakref.WeakKeyDictionary[Model, _Centered | None] = weakref.WeakKeyDictionary()


def narrowed(
    model: Model, x: Shaped[AnyArray, "*rows features"], noises: Sequence[Noise | None] = ()
) -> tuple[Model, Shaped[AnyArray, "*rows features"]]:
    """The rows in a dtype that JAX takes, and the model that gives them the same scores."""
    return centered(model, x, noises)[:2]


def centered(
    model: Model, x: Shaped[AnyArray, "*rows features"], noises: Sequence[Noise | None]
) -> tuple[Model, Shaped[AnyArray, "*rows features"], Float[np.ndarray, " features"] | None]:
    """`narrowed`, and the origin that was subtracted, if one was."""
    is_wide = isinstance(x, np.ndarray) and x.dtype.itemsize >= 4 and x.dtype != np.float32
    found = _centered(model) if is_wide and default_float() == np.float32 else None
    # Custom noise is a function of the values as they were given.
    if found is not None and (fixed := [block for block, noise in enumerate(noises) if _is_custom(noise)]):
        found = _center(model, fixed)
    if found is None:
        return model, as_operand(x, "x"), None
    with np.errstate(over="ignore"):  # Too large for float32: infinite, and so a bad row.
        rows = np.subtract(x, found.origin, out=aligned_zeros(x.shape, default_float()))
    for column in found.lifted_columns:
        with np.errstate(over="ignore"):
            rows[..., column] = lifted(np.asarray(x[..., column], np.float64))
    return found.model, rows, found.origin


def _is_custom(noise: Noise | None) -> bool:
    return noise is not None and noise.additive() is None and noise.flip_probability() is None


def needs_wide_rows(model: Model) -> bool:
    """Whether rows that are yet to be parsed should have float64."""
    return model.dtype == np.float64 or _centered(model) is not None


def _centered(model: Model) -> _Centered | None:
    if model in _kept:
        return _kept[model]
    if not is_concrete(model):
        return None
    found = _center(model)
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model)):  # NumPy's could be written to.
        _kept[model] = found
    return found


def _center(model: Model, fixed_blocks: Sequence[int] = ()) -> _Centered | None:
    origin = np.zeros(model.num_features)
    lifted_columns = []
    densities = [density for _, density in model.parts]
    for block, (columns, density) in enumerate(model.parts):
        if block in fixed_blocks:
            continue
        origin[list(columns)] = corner = density.far_corner(MAX_DEVIATIONS)
        if corner.any():
            with jax.core.eval_context():  # The result is kept, so it must not belong to a caller's trace.
                density = density.moved(-corner)
        places, densities[block] = density.on_lifted_rows() or ((), density)
        lifted_columns += [columns[place] for place in places]
    if not origin.any() and not lifted_columns:
        return None
    return _Centered(model.with_parts(densities), origin, lifted_columns)
