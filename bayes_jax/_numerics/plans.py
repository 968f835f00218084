"""The ways to compile a tile of rows.

Inside a tile, arrays are class-major: `(classes, *rows)`. Elementwise code then runs along the
rows, which is the axis long enough to fill a vector register or a warp.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32, Shaped

from bayes_jax._numerics.linalg import einsum

MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Plan:
    """Tuning that changes speed and memory, never the formula."""

    name: str
    working_set: int
    """Bytes of intermediates that a tile aims for."""
    max_working_set: int
    """Bytes that a tile may grow to, so that wide rows still make an efficient matmul."""
    max_unrolled_terms: int = 0
    """Sums up to this long are written out, so that they fuse into one loop over the rows."""
    lanes: int | None = None
    """Rows per block of a tile, whose row axes are `(blocks, lanes)`. None makes one block."""
    fenced: bool = False
    """Whether the compiler must be told where one loop over the rows ends and the next begins."""

    @property
    def differentiable(self) -> bool:
        """The plain plan alone serves derivatives. It takes no shortcut that loses digits or leaks NaN."""
        return self.name == "plain"

    def fence(self, array: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
        """Has `array` written to memory, in row-major order, before anything reads it.

        Left alone, XLA's CPU backend fuses a whole tile into the update of the output, and emits that
        as a scalar loop on one thread. It drops optimization barriers before it fuses, but it cannot
        see through a loop, and one that never runs costs nothing.
        """
        if not self.fenced:
            return array
        # Flattening pins the layout. Without it a transpose would be left to the reader.
        state = (lax.optimization_barrier(np.False_), array.reshape(-1) if array.ndim > 2 else array)
        return lax.while_loop(lambda state: state[0], lax.optimization_barrier, state)[1].reshape(array.shape)

    def fence_scores(
        self, scores: Float[Array, "classes blocks lanes"]
    ) -> Float[Array, "classes blocks lanes"]:
        """`fence` with the blocks outermost, so that threads split the rows and not the classes."""
        return self.fence(scores.swapaxes(0, 1)).swapaxes(0, 1) if self.fenced else scores

    def fence_each(
        self, scores: Float[Array, "classes blocks lanes"]
    ) -> Float[Array, "classes blocks lanes"]:
        """`fence_scores` for readers that take one class at a time, which spares them a transposed copy."""
        if not (self.fenced and self.unrolls_classes(len(scores))):
            return self.fence_scores(scores)
        stored = self.fence(scores.swapaxes(0, 1))
        return jnp.stack([stored[:, index] for index in range(len(scores))])

    def unrolls_classes(self, count: int) -> bool:
        return count <= min(32, self.max_unrolled_terms)

    def max(self, values: Float[Array, "classes *rows"]) -> Float[Array, " *rows"]:
        """The largest over the classes, or NaN if any is NaN."""
        if self.unrolls_classes(len(values)):
            return functools.reduce(lax.max, values)
        # Vectorized reductions on a CPU may skip NaN.
        return jnp.where(jnp.isnan(self.sum(jnp.minimum(values, 0))), jnp.nan, values.max(axis=0))

    def sum(self, values: Float[Array, "classes *rows"]) -> Float[Array, " *rows"]:
        return functools.reduce(lax.add, values) if self.unrolls_classes(len(values)) else values.sum(axis=0)

    def first_at_least(
        self, values: Float[Array, "classes *rows"], level: Float[Array, " *rows"]
    ) -> Int32[Array, " *rows"]:
        """The lowest class whose value reaches `level`; the last class if none does."""
        last = len(values) - 1
        if not self.unrolls_classes(len(values)):
            # A float minimum is vectorized, where `argmax` is not.
            index = lax.broadcasted_iota(values.dtype, values.shape, 0)
            return jnp.where(values >= level, index, last).min(axis=0).astype(jnp.int32)
        first = jnp.full(level.shape, last, jnp.int32)
        for candidate in reversed(range(last)):
            first = jnp.where(values[candidate] >= level, candidate, first)
        return first

    def argmax(self, values: Float[Array, "classes *rows"]) -> Int32[Array, " *rows"]:
        values = lax.stop_gradient(values)
        return self.first_at_least(values, self.max(values))

    def mix(
        self, matrix: Float[Array, "outputs classes"], values: Float[Array, "classes *rows"]
    ) -> Float[Array, "outputs *rows"]:
        """`matrix @ values`."""
        if self.unrolls_classes(len(values)) and matrix.size <= self.max_unrolled_terms:
            return jnp.stack(
                [functools.reduce(lax.add, [w * v for w, v in zip(row, values)]) for row in matrix]
            )
        return einsum("ac,c...->a...", matrix, self.fence(values))

    def map_classes(self, function: Callable[[Any], Array], parameters: Any) -> Float[Array, "classes *rows"]:
        """`function` of each class's parameters. Tuned plans loop, as their tiles have room for one class."""
        return jax.vmap(function)(parameters) if self.differentiable else lax.map(function, parameters)


PLAIN = Plan("plain", working_set=8 * MIB, max_working_set=24 * MIB)
CPU = Plan(
    "cpu", working_set=4 * MIB, max_working_set=24 * MIB, max_unrolled_terms=300, lanes=128, fenced=True
)
ACCELERATOR = Plan("accelerator", working_set=512 * MIB, max_working_set=512 * MIB, max_unrolled_terms=36)
