"""The tuning for each platform, and the reductions over classes that depend on it.

A tile's row axes are `(blocks, lanes)`, and its scores are `(classes, blocks, lanes)`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32, Shaped

from bayes_jax._core.products import einsum
from bayes_jax._kernels.memory.devices import MIB
from bayes_jax._kernels.memory.tiling import MAX_PADDED_ROWS, WorkingSet, even_tile


@dataclasses.dataclass(frozen=True)
class Plan:
    """Settings that change speed and memory."""

    name: str
    working_set: WorkingSet
    max_unrolled_terms: int = 0
    """Sums up to this long are written out, so that they fuse into one loop over the rows."""
    max_swept_size: int = 0
    """Matrices up to this size are factored across the rows, a column at a time, and not by LAPACK."""
    max_fused_features: int = 0
    """Up to here, work on gaps and error bars is written out feature by feature, and becomes one kernel."""
    lanes: int | None = None
    """The rows in each block of a tile. None makes one block."""
    fenced: bool = False
    """Whether the compiler must be told where one loop over the rows ends and the next begins."""

    min_split_width: int | None = None
    """A float32 matmul with this many inputs and outputs is faster as three of float16, on tensor cores."""

    def splits(self, weights: Float[Array, "... outputs features"]) -> bool:
        least = self.min_split_width
        return least is not None and weights.dtype == np.float32 and min(weights.shape[-2:]) >= least

    def tile(self, count: Any, row_bytes: int, memory_budget: int | None) -> tuple[int, int]:
        """The rows of a tile and of a block, for a batch of `count` rows."""
        # Except on a GPU, a cache sets the best size, so a budget only lowers it.
        memory = (
            WorkingSet(memory_budget, memory_budget) if memory_budget and self == GPU else self.working_set
        )
        most = min(
            memory.rows(row_bytes, memory_budget),
            MAX_PADDED_ROWS if jax.export.is_symbolic_dim(count) else count,
        )
        if self.lanes is None:
            return (even_tile(count, most),) * 2
        # Threads split a tile by blocks, and XLA does not vectorize a loop that they split unevenly.
        lanes = min(self.lanes, max(1, most // 2))
        blocks = next(blocks for blocks in (24, 8, 4, 2, 1) if blocks * lanes <= most)
        return even_tile(count, most, blocks * lanes), lanes

    def fence(self, array: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
        """Has `array` written to memory before anything reads it.

        Left alone, XLA's CPU backend fuses a whole tile into the update of the output, and emits that
        as a scalar loop on one thread. It drops optimization barriers before it fuses, but it cannot
        see through a loop, and one that never runs costs nothing.
        """
        if not self.fenced:
            return array
        state = (lax.optimization_barrier(np.False_), array)
        return lax.while_loop(_is_running, _unchanged, state)[1]

    def fence_scores(
        self, scores: Shaped[Array, "classes blocks lanes"]
    ) -> Shaped[Array, "classes blocks lanes"]:
        """Stores scores with the blocks outermost, so that threads split the rows and not the classes."""
        return self.fence(scores.swapaxes(0, 1)).swapaxes(0, 1) if self.fenced else scores

    def fuses(self, features: int) -> bool:
        return features <= self.max_fused_features

    def unrolls_classes(self, count: int) -> bool:
        return count <= min(32, self.max_unrolled_terms)

    def max(self, values: Float[Array, "classes blocks lanes"]) -> Float[Array, "blocks lanes"]:
        """The largest over the classes, or NaN if any is NaN."""
        if self.unrolls_classes(len(values)):
            return functools.reduce(lax.max, values)
        # A vectorized maximum or minimum on a CPU may skip NaN, and a sum does not.
        return jnp.where(jnp.isnan(self.sum(abs(values))), jnp.nan, values.max(axis=0))

    def sum(self, values: Float[Array, "classes ..."]) -> Float[Array, "..."]:
        return functools.reduce(lax.add, values) if self.unrolls_classes(len(values)) else values.sum(axis=0)

    def dot(
        self, factors: Float[Array, "classes ..."], values: Float[Array, "classes blocks lanes"]
    ) -> Float[Array, "blocks lanes"]:
        """`sum(factors * values)`, class by class, so that a GPU need not write the products."""
        if self.unrolls_classes(len(values)):
            return functools.reduce(lax.add, map(jnp.multiply, factors, values))
        return (factors * values).sum(axis=0)

    def sum_features(
        self, *counts: Shaped[Array, "blocks lanes features"]
    ) -> list[Int32[Array, "blocks lanes"]]:
        """Sums each array of integers or flags, in one pass over them all."""
        terms = [part.astype(jnp.int32) for part in counts]
        if self.fuses(terms[0].shape[-1]):
            return [functools.reduce(lax.add, jnp.unstack(part, axis=-1)) for part in terms]
        sums = lax.reduce(terms, [np.int32(0)] * len(terms), lambda a, b: list(map(lax.add, a, b)), (2,))
        return list(map(self.fence, sums))

    def argmax(
        self, values: Float[Array, "classes blocks lanes"], tolerance: float = 0.0
    ) -> Int32[Array, "blocks lanes"]:
        """The lowest class within a relative `tolerance` of the largest value.

        XLA may compute a value twice and round it in two ways, so the class that equals the
        maximum cannot simply be looked up, unless the values are in memory.
        """
        if self.unrolls_classes(len(values)):
            best, index = values[0], jnp.zeros(values.shape[1:], jnp.int32)
            for candidate in range(1, len(values)):
                better = values[candidate] > (best + tolerance * abs(best) if tolerance else best)
                best, index = jnp.where(better, values[candidate], best), jnp.where(better, candidate, index)
            return index
        if not (self.fenced or tolerance):
            return lax.argmax(values, 0, jnp.int32)
        values = self.fence(values)
        best = values.max(axis=0, keepdims=True)
        # A float minimum is vectorized on a CPU, where `argmax` is not.
        order = lax.broadcasted_iota(values.dtype, values.shape, 0)
        close = values >= (best - tolerance * abs(best) if tolerance else best)
        first = jnp.where(close, order, len(values) - 1).min(axis=0).astype(jnp.int32)
        return first if self.fenced else jnp.minimum(first, lax.argmax(values, 0, jnp.int32))

    def mix(
        self, matrix: Float[Array, "outputs classes"], values: Float[Array, "classes blocks lanes"]
    ) -> Float[Array, "outputs blocks lanes"]:
        """`matrix @ values`."""
        if self.unrolls_classes(len(values)) and matrix.size <= min(128, self.max_unrolled_terms):
            return jnp.stack(
                [
                    functools.reduce(lax.add, [w * v for w, v in zip(row, values, strict=True)])
                    for row in matrix
                ]
            )
        return einsum("ac,c...->a...", matrix, self.fence(values))


# These are not lambdas, so that JAX traces and lowers them once for all fences of one shape.
def _is_running(state: Any) -> Any:
    return state[0]


def _unchanged(state: Any) -> Any:
    return tuple(map(lax.optimization_barrier, state))


CPU = Plan(
    "cpu", WorkingSet(4 * MIB, 10 * MIB), max_unrolled_terms=136, max_swept_size=16, lanes=128, fenced=True
)
GPU = Plan(
    "gpu",
    WorkingSet(384 * MIB, 384 * MIB),
    max_unrolled_terms=136,
    max_swept_size=8,
    max_fused_features=8,
    min_split_width=128,
)
TPU = Plan(
    "tpu", WorkingSet(32 * MIB, 512 * MIB), max_unrolled_terms=36, max_swept_size=8, max_fused_features=4
)
"""A TPU's tiles aim to stay in vector memory."""
