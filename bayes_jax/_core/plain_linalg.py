"""Factorizations as loops of plain arithmetic, for runtimes that have no LAPACK."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.arrays import nan_unless, safe_divide, with_rank


def _places(vectors: Float[Array, "*batch d"]) -> Array:
    return with_rank(jnp.arange(vectors.shape[-1], dtype=jnp.int32), vectors.ndim)


def _entry(array: Array, place: Array, axis: int) -> Array:
    return lax.dynamic_index_in_dim(array, place, array.ndim + axis, keepdims=False)


def _loop(count: int, step: Any, state: Any) -> Any:
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), step, state) if count else state


def cholesky(matrices: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """It reads the lower triangles."""

    def step(j: Array, work: Array) -> Array:
        column = _entry(work, j, -1)
        places = _places(column)
        column = jnp.where(places >= j, column / jnp.sqrt(_entry(column, j, -1))[..., None], 0)
        later = jnp.where(places > j, column, 0)
        return jnp.where(
            (places == j)[..., None, :], column[..., None], work - later[..., None] * later[..., None, :]
        )

    factors = _loop(matrices.shape[-1], step, matrices)
    return nan_unless((factors == factors).all(axis=(-2, -1), keepdims=True), factors)


def solve_lower(
    factors: Float[Array, "*batch d d"], right: Float[Array, "*batch d columns"]
) -> Float[Array, "*batch d columns"]:
    def step(j: Array, work: Array) -> Array:
        column = _entry(factors, j, -1)
        places = _places(column)[..., None]
        solved = (_entry(work, j, -2) / _entry(column, j, -1)[..., None])[..., None, :]
        return jnp.where(places > j, work - column[..., None] * solved, jnp.where(places == j, solved, work))

    return _loop(factors.shape[-1], step, right)


def qr(
    matrices: Float[Array, "*batch rows d"],
) -> tuple[Float[Array, "*batch rows k"], Float[Array, "*batch k d"]]:
    """Modified Gram-Schmidt. Its triangle is as accurate as Householder's."""
    count = min(matrices.shape[-2:])

    def step(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        work, upper = state
        column = _entry(work, j, -1)[..., None]
        unit = safe_divide(column, jnp.sqrt((column * column).sum(axis=-2, keepdims=True)))
        row = (unit * work).sum(axis=-2, keepdims=True)
        row = jnp.where(_places(row) >= j, row, 0)
        work = jnp.where(_places(row) == j, unit, work - unit * row)
        return work, lax.dynamic_update_slice_in_dim(upper, row, j, upper.ndim - 2)

    basis, upper = _loop(count, step, (matrices, jnp.zeros_like(matrices[..., :count, :])))
    return basis[..., :count], upper
