"""Distances under wide diagonal and low-rank covariances, with the square expanded into matmuls.

The expanded terms cancel if a class is narrow beside its distance from the others, or if its loadings are
large. Such classes go to the reference.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core import lapack
from bayes_jax._core.products import einsum, matmul
from bayes_jax._kernels.memory.tiling import even_part
from bayes_jax._kernels.operands import Forms
from bayes_jax._kernels.xla.distances import (
    MAX_STACKED_OUTPUTS,
    ClassScores,
    Tile,
    TileFunction,
    inner_products,
)
from bayes_jax._kernels.xla.matmuls import factors_of, multiply
from bayes_jax._kernels.xla.plans import Plan

MAX_CANCELLATION = 8
"""A typical row's expanded terms may be this many times its squared distance."""
MIN_RELATIVE_SCALE = 1e-3
"""The classes' deviations in one column may differ by this factor, so that their squares stay in range."""


def expanded_distances(forms: Forms, plan: Plan) -> tuple[TileFunction, int, Float[Array, ""]]:
    """The function of a tile, its values for each row, and 0 if it keeps its digits, or else infinity."""
    scale, (classes, features) = forms.scale, forms.means.high.shape
    center, scales = forms.means.high.mean(axis=0), abs(scale.used_factors())
    units = jnp.where(scale.used, scales.max(axis=0), 1)
    offsets, relative = forms.means.minus(center) * scales, scales / units[None]
    products = inner_products(jnp.hstack([jnp.square(relative), -2 * relative * offsets]), plan)
    squared_offsets = jnp.square(offsets).sum(axis=1)
    largest_terms, explained = 4 * squared_offsets, None
    row_values = (3 if plan.min_split_width is None else 8) * features
    if scale.basis is not None:
        rank = scale.basis.shape[-1]
        largest_terms += jnp.square(lapack.invert_lower(scale.basis[:, features:].mT)).sum(axis=(1, 2))
        explained, held = _along_loadings(scale.basis[:, :features], relative, offsets, plan)
        row_values += held + rank

    def measure(x: Tile) -> ClassScores:
        rows = (x - center[None, None]) * units[None, None]
        squared = (
            products(jnp.concatenate([jnp.square(rows), rows], axis=-1)) + squared_offsets[:, None, None]
        )
        squared = squared if explained is None else squared - explained(rows)
        return jnp.where(squared < 0, 0, squared)

    is_precise = (largest_terms <= MAX_CANCELLATION * scale.used.sum().astype(center.dtype)).all()
    is_precise &= ((relative > MIN_RELATIVE_SCALE) | ~scale.used[None]).all()
    return measure, row_values + classes, jnp.where(is_precise, jnp.zeros((), center.dtype), jnp.inf)


def _along_loadings(
    basis: Float[Array, "classes features rank"],
    relative: Float[Array, "classes features"],
    offsets: Float[Array, "classes features"],
    plan: Plan,
) -> tuple[TileFunction, int]:
    """The squared length of each whitened residual's part along its basis, a group of classes at a time."""
    classes, features, rank = basis.shape
    group = even_part(classes, max(1, MAX_STACKED_OUTPUTS // rank))
    groups, padding = -(-classes // group), ((0, -classes % group), (0, 0))
    weights = jnp.pad((basis * relative[..., None]).mT, (*padding, (0, 0))).reshape(groups, -1, features)
    shifts = jnp.pad(einsum("cjk,cj->ck", basis, offsets), padding).reshape(groups, -1, 1)

    is_split = plan.splits(weights)
    operands, of_rows = factors_of(weights, plan)

    def explained(x: Tile) -> ClassScores:
        rows = x.reshape(-1, features)
        given = of_rows(rows) if is_split else plan.fence(rows.T)

        def one_group(of_group: tuple[Any, Array]) -> Float[Array, "group rows"]:
            basis, shift = of_group
            parts = (multiply(given, basis).T if is_split else plan.fence(matmul(basis, given))) - shift
            return jnp.square(parts).reshape(group, rank, -1).sum(axis=1)

        squares = lax.map(one_group, (operands if is_split else weights, shifts))
        return squares.reshape(-1, *x.shape[:2])[:classes]

    return explained, group * rank
