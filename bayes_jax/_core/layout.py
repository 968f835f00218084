"""How a stack of covariances, factors or scatter matrices is stored, and the algebra that depends on it."""

import dataclasses
from typing import Any, cast

from jaxtyping import Bool, Float, Int, Shaped

from bayes_jax._core import linalg
from bayes_jax._core.arrays import AnyArray, SameArray, as_float, namespace, with_rank
from bayes_jax._core.products import einsum, matmul


@dataclasses.dataclass(frozen=True)
class Layout:
    """Describes a stack of matrices in a NumPy or JAX array, whose first axis runs over the classes."""

    dense: bool
    """Whether it holds whole matrices `(stack, d, d)`, or only their diagonals `(stack, d)`."""
    tied: bool
    """Whether all classes share one matrix, so that the first axis has length 1."""

    def shape(self, classes: int, features: int) -> tuple[int, ...]:
        return (1 if self.tied else classes,) + (features,) * (1 + self.dense)

    def pool(self, by_class: Float[SameArray, "classes ..."]) -> Float[SameArray, "stack ..."]:
        """Adds up the values of the classes that share a matrix."""
        return cast(SameArray, by_class.sum(axis=0, keepdims=True)) if self.tied else by_class

    def per_matrix(self, values: Shaped[SameArray, " *stack"]) -> Shaped[SameArray, "..."]:
        """Reshapes a value for each matrix, or one for all, so that it broadcasts against the stack."""
        return cast(SameArray, values.reshape((-1,) + (1,) * (1 + self.dense)))

    def diagonals(self, stack: Float[SameArray, "stack ..."]) -> Float[SameArray, "stack d"]:
        return linalg.diagonal(stack) if self.dense else stack

    def from_diagonals(self, values: Float[SameArray, "*stack d"]) -> Float[SameArray, "..."]:
        return linalg.diagonal_matrices(values) if self.dense else values

    def outer(self, vectors: Shaped[SameArray, "*stack d"]) -> Shaped[SameArray, "..."]:
        """`v v'` for each vector."""
        return linalg.outer(vectors) if self.dense else cast(SameArray, vectors * vectors)

    def weighted_outer(
        self, vectors: Float[AnyArray, "classes d"], weights: Float[AnyArray, " classes"]
    ) -> Float[AnyArray, "..."]:
        """The stack of `weight v v'`, pooled. A tied matrix is one product, with no matrix for each class."""
        if not (self.dense and self.tied):
            return self.pool(self.outer(vectors) * self.per_matrix(weights))
        total: Any = matmul(vectors.T, weights[:, None] * vectors)
        return ((total + total.T) / 2)[None]

    def to_dense(self, stack: Float[SameArray, "stack ..."]) -> Float[SameArray, "stack d d"]:
        return stack if self.dense else linalg.diagonal_matrices(stack)

    def take(
        self, stack: Float[SameArray, "stack ..."], columns: Int[AnyArray, " kept"]
    ) -> Float[SameArray, "stack ..."]:
        """The covariances of the given columns."""
        taken: Any = stack
        for axis in range(1, stack.ndim):
            taken = taken.take(columns, axis=axis)
        return taken

    def isolate(
        self, stack: Float[SameArray, "stack ..."], used: Bool[AnyArray, " d"], fill: float
    ) -> Float[SameArray, "stack ..."]:
        """Zeroes the rows and columns that are not `used`, and puts `fill` on their diagonal."""
        filler = fill * self.from_diagonals(as_float(~used[None], stack))
        return namespace(stack, used).where(self.outer(used[None]), stack, filler)

    def multiply(
        self, matrix: Float[AnyArray, "..."], vectors: Float[SameArray, "*batch d"]
    ) -> Float[SameArray, "*batch d"]:
        """Multiplies each vector by one matrix of the stack."""
        if self.dense:
            return einsum("...j,ij->...i", vectors, matrix)
        return cast(SameArray, with_rank(matrix, vectors.ndim) * vectors)


DENSE = Layout(dense=True, tied=False)
