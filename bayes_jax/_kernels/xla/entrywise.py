"""Linear algebra on small matrices that differ from row to row, with every entry an array of its own.

Nothing has a feature axis, so an accelerator's compiler fuses a whole solve and keeps it in registers.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

Entry: TypeAlias = Float[Array, "_classes _rows"]
"""Either axis may have length 1."""
Vector: TypeAlias = list[Entry]
Matrix: TypeAlias = Callable[[int, int], Entry]


def total(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


def entries(matrices: Float[Array, "classes size size"]) -> Matrix:
    flat, size = matrices.reshape(len(matrices), -1), matrices.shape[-1]
    return lambda i, j: lax.slice_in_dim(flat, i * size + j, i * size + j + 1, axis=1)


def times(matrix: Matrix, vector: Vector, *, lower: bool = False) -> Vector:
    """The product with a symmetric matrix, or a `lower` triangular one. Only the lower triangle is read."""
    size = len(vector)
    return [
        total(matrix(max(i, j), min(i, j)) * vector[j] for j in range(i + 1 if lower else size))
        for i in range(size)
    ]


class BlockCholesky:
    """`L` with `L L'` the `kept` block of a matrix, and the identity elsewhere."""

    def __init__(self, matrix: Matrix, kept: Sequence[Bool[Array, "1 rows"]]) -> None:
        self.below: list[Vector] = []
        self.inverse_pivots: Vector = []
        for i, is_kept in enumerate(kept):
            row = self.forward([jnp.where(is_kept & kept[j], matrix(i, j), 0) for j in range(i)])
            pivot = _less_products(jnp.where(is_kept, matrix(i, i), 1), row, row)
            self.below.append(row)
            self.inverse_pivots.append(lax.rsqrt(pivot))
        self.half_log_det = -total(map(jnp.log, self.inverse_pivots))

    def forward(self, vector: Vector) -> Vector:
        """`L⁻¹ v`."""
        solved: Vector = []
        for value, row, inverse_pivot in zip(vector, self.below, self.inverse_pivots, strict=True):
            solved.append(_less_products(value, row, solved) * inverse_pivot)
        return solved

    def backward(self, vector: Vector) -> Vector:
        """`L⁻ᵀ v`."""
        solved: Vector = []
        for j in reversed(range(len(vector))):
            column = [row[j] for row in self.below[j + 1 :]]
            solved.insert(0, _less_products(vector[j], column, solved) * self.inverse_pivots[j])
        return solved


def _less_products(first: Entry, left: Vector, right: Vector) -> Entry:
    return functools.reduce(jnp.subtract, map(jnp.multiply, left, right), first)
