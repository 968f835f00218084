"""Cholesky factors of a small matrix for each class and row."""

import abc
import functools
from collections.abc import Callable
from typing import final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core import lapack
from bayes_jax._core.linalg import diagonal
from bayes_jax._kernels.xla.plans import Plan


class RowCholesky(abc.ABC):
    """`L` with `L L' = matrices[:, :, c, row]`; NaN where that is not positive definite.

    With one matrix for each row (a class axis of length 1), it serves any number of vectors.
    """

    half_log_det: Float[Array, "stack rows"]

    @abc.abstractmethod
    def forward(self, vectors: Float[Array, "size classes rows"]) -> Float[Array, "size classes rows"]:
        """`L⁻¹ v`."""

    @abc.abstractmethod
    def backward(self, vectors: Float[Array, "size classes rows"]) -> Float[Array, "size classes rows"]:
        """`L⁻ᵀ v`."""


def row_cholesky(matrices: Float[Array, "size size stack rows"], plan: Plan) -> RowCholesky:
    return _AcrossRows(matrices, plan) if 0 < len(matrices) <= plan.max_swept_size else _OneAtATime(matrices)


@final
class _AcrossRows(RowCholesky):
    """Each step is a vector operation over all rows. LAPACK would take a call for each."""

    def __init__(self, matrices: Float[Array, "size size stack rows"], plan: Plan) -> None:
        self.fence = plan.fence
        self.inverse_pivots: list[Array] = []
        self.below: list[Array] = []
        for j in range(len(matrices)):
            known = [self._entry(j, p) for p in range(j)]
            pivot = _minus(matrices[j, j], [entry * entry for entry in known])
            self.inverse_pivots.append(self.fence(lax.rsqrt(pivot)))
            if j + 1 < len(matrices):
                column = _minus(
                    matrices[j + 1 :, j], [self.below[p][j - p :] * known[p][None] for p in range(j)]
                )
                self.below.append(self.fence(column * self.inverse_pivots[j][None]))
        self.half_log_det = -self.fence(functools.reduce(lax.add, map(jnp.log, self.inverse_pivots)))

    def _entry(self, i: int, j: int) -> Float[Array, "stack rows"]:
        return lax.index_in_dim(self.below[j], i - j - 1, keepdims=False)

    def forward(self, vectors: Float[Array, "size classes rows"]) -> Float[Array, "size classes rows"]:
        solved: list[Array] = []
        for i, vector in enumerate(vectors):
            rest = _minus(vector, [self._entry(i, j) * solved[j] for j in range(i)])
            solved.append(self.fence(rest * self.inverse_pivots[i]))
        return jnp.stack(solved)

    def backward(self, vectors: Float[Array, "size classes rows"]) -> Float[Array, "size classes rows"]:
        solved: dict[int, Array] = {}
        for j in reversed(range(len(vectors))):
            rest = _minus(vectors[j], [self._entry(i, j) * value for i, value in solved.items()])
            solved[j] = self.fence(rest * self.inverse_pivots[j])
        return jnp.stack([solved[j] for j in range(len(vectors))])


@final
class _OneAtATime(RowCholesky):
    def __init__(self, matrices: Float[Array, "size size stack rows"]) -> None:
        self.factors = lapack.cholesky(jnp.moveaxis(matrices, (0, 1), (2, 3)))
        self.half_log_det = jnp.log(diagonal(self.factors)).sum(axis=-1)

    def _solve(
        self, vectors: Float[Array, "size classes rows"], solve: Callable[[Array, Array], Array]
    ) -> Float[Array, "size classes rows"]:
        if len(self.factors) == 1:
            return solve(self.factors[0], jnp.moveaxis(vectors, 2, 0)).transpose(1, 2, 0)
        columns = jnp.moveaxis(vectors, 0, 2)[..., None]
        return jnp.moveaxis(solve(self.factors, columns)[..., 0], 2, 0)

    def forward(self, vectors: Float[Array, "size classes rows"]) -> Float[Array, "size classes rows"]:
        return self._solve(vectors, lapack.solve_lower)

    def backward(self, vectors: Float[Array, "size classes rows"]) -> Float[Array, "size classes rows"]:
        return self._solve(vectors, lapack.solve_transposed)


def _minus(first: Array, terms: list[Array]) -> Array:
    return functools.reduce(jnp.subtract, terms, first)
