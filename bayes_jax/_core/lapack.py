"""JAX's factorizations, kept from deadlocking a CPU.

jaxlib 0.10 hands a large batch of matrices to its thread pool, and waits for it on a thread of that
same pool. When as many such calls run at once as there are cores, none can finish. A small batch
runs in place, so batches are cut up here, also those that a caller's `vmap` makes. Every
factorization in the package must come from this module.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.products import matmul

FANS_OUT = jax.__version_info__ < (0, 11, 2)
IN_PLACE_OPERATIONS = 100_000
"""Half of the work at which jaxlib turns to the pool."""


def _in_small_batches(function: Callable[..., Any], cost: int) -> Callable[..., Any]:
    """`function` takes matrices with equal batch axes, and about `cost` times size cubed operations."""
    if not FANS_OUT:
        return function

    @jax.custom_batching.custom_vmap
    def call(*operands: Array) -> Any:
        batch, (rows, columns) = operands[0].shape[:-2], operands[-1].shape[-2:]
        count, most = math.prod(batch), max(1, IN_PLACE_OPERATIONS // max(1, cost * rows**2 * columns))
        if count <= most:
            return function(*operands)
        groups = -(-count // most)
        size = -(-count // groups)

        def grouped(operand: Array) -> Array:
            flat = operand.reshape(count, *operand.shape[-2:])
            return jnp.concatenate([flat, flat[: groups * size - count]]).reshape(
                groups, size, *flat.shape[1:]
            )

        def looped(*operands: Array) -> Any:
            results = lax.map(lambda group: function(*group), tuple(map(grouped, operands)))
            return jax.tree.map(
                lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count].reshape(batch + leaf.shape[2:]),
                results,
            )

        return lax.platform_dependent(*operands, cpu=looped, default=function)

    @call.def_vmap
    def batched_call(size: int, is_batched: Any, *operands: Array) -> Any:
        pairs = zip(operands, is_batched, strict=True)
        results = call(
            *(part if batched else jnp.broadcast_to(part, (size, *part.shape)) for part, batched in pairs)
        )
        return results, jax.tree.map(lambda _: True, results)

    return call


# These four are not to be differentiated.
eigh = _in_small_batches(lambda matrices: tuple(jnp.linalg.eigh(matrices, symmetrize_input=False)), 10)
svd = _in_small_batches(lambda matrices: tuple(jnp.linalg.svd(matrices)), 20)
qr = _in_small_batches(lambda matrices: tuple(jnp.linalg.qr(matrices)), 4)
inverse = _in_small_batches(jnp.linalg.inv, 3)

_cholesky = _in_small_batches(lambda matrices: lax.linalg.cholesky(matrices, symmetrize_input=False), 1)
_solve = _in_small_batches(
    lambda lower, right: lax.linalg.triangular_solve(lower, right, left_side=True, lower=True), 1
)


@jax.custom_jvp
def cholesky(matrices: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """Lower factors of symmetric matrices; NaN for each that is not positive definite."""
    return _cholesky(matrices)


@cholesky.defjvp
def _cholesky_jvp(primals: Any, tangents: Any) -> Any:
    factors = cholesky(*primals)
    inverted = invert_lower(factors)
    whitened = matmul(matmul(inverted, (tangents[0] + tangents[0].mT) / 2), inverted.mT)
    size = factors.shape[-1]
    return factors, matmul(
        factors, whitened * (jnp.tri(size, dtype=factors.dtype) - jnp.eye(size, dtype=factors.dtype) / 2)
    )


@jax.custom_jvp
def solve_lower(
    factors: Float[Array, "*batch d d"], right: Float[Array, "*batch d columns"]
) -> Float[Array, "*batch d columns"]:
    """`factors⁻¹ right`."""
    return _solve(factors, right)


@solve_lower.defjvp
def _solve_lower_jvp(primals: Any, tangents: Any) -> Any:
    solution = solve_lower(*primals)
    return solution, matmul(invert_lower(primals[0]), tangents[1] - matmul(jnp.tril(tangents[0]), solution))


@jax.custom_jvp
def invert_lower(factors: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    return _solve(factors, jnp.zeros_like(factors) + jnp.eye(factors.shape[-1], dtype=factors.dtype))


@invert_lower.defjvp
def _invert_lower_jvp(primals: Any, tangents: Any) -> Any:
    inverted = invert_lower(*primals)
    return inverted, -matmul(matmul(inverted, jnp.tril(tangents[0])), inverted)


def solve_transposed(
    factors: Float[Array, "*batch d d"], right: Float[Array, "*batch d columns"]
) -> Float[Array, "*batch d columns"]:
    """`factors⁻ᵀ right`. With both axes reversed, the transpose is lower triangular again."""
    return solve_lower(factors.mT[..., ::-1, ::-1], right[..., ::-1, :])[..., ::-1, :]
