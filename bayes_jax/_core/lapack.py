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

from bayes_jax._core.arrays import with_rank
from bayes_jax._core.products import matmul

USES_THREAD_POOL = jax.__version_info__ < (0, 11, 2)
IN_PLACE_OPERATIONS = 100_000
"""A batch is kept below this many operations, which is half of where jaxlib turns to the pool."""


def _in_small_batches(function: Callable[..., Any], cost: int) -> Callable[..., Any]:
    """Wraps `function` so that a CPU runs a large batch as a loop over small ones.

    `function` takes matrices with equal batch axes, and needs about `cost * size³` operations for each.
    """
    if not USES_THREAD_POOL:
        return function

    @jax.custom_batching.custom_vmap
    def call(*operands: Array) -> Any:
        batch = operands[0].shape[:-2]
        rows, columns = operands[-1].shape[-2:]
        count = math.prod(batch)
        max_size = max(1, IN_PLACE_OPERATIONS // max(1, cost * rows**2 * columns))
        if count <= max_size:
            return function(*operands)
        groups = -(-count // max_size)
        size = -(-count // groups)

        def grouped(operand: Array) -> Array:
            flat = operand.reshape(count, *operand.shape[-2:])
            padded = jnp.concatenate([flat, flat[: groups * size - count]])
            return padded.reshape(groups, size, *flat.shape[1:])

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
    """Returns the lower factors of symmetric matrices, and NaN for each that is not positive definite."""
    return _cholesky(matrices)


@cholesky.defjvp
def _cholesky_jvp(primals: Any, tangents: Any) -> Any:
    factors = cholesky(*primals)
    return factors, matmul(factors, _whitened_half(invert_lower(factors), tangents[0]))


def _whitened_half(
    inverted: Float[Array, "*batch d d"], change: Float[Array, "*batch d d"]
) -> Float[Array, "*batch d d"]:
    """The lower triangle of the whitened change of a matrix, with half of its diagonal."""
    whitened = matmul(matmul(inverted, (change + change.mT) / 2), inverted.mT)
    size = inverted.shape[-1]
    dtype = inverted.dtype
    return whitened * with_rank(jnp.tri(size, dtype=dtype) - jnp.eye(size, dtype=dtype) / 2, whitened.ndim)


@jax.custom_jvp
def solve_lower(
    factors: Float[Array, "*batch d d"], right: Float[Array, "*batch d columns"]
) -> Float[Array, "*batch d columns"]:
    """Returns `factors⁻¹ right`."""
    return _solve(factors, right)


@solve_lower.defjvp
def _solve_lower_jvp(primals: Any, tangents: Any) -> Any:
    solution = solve_lower(*primals)
    return solution, matmul(invert_lower(primals[0]), tangents[1] - matmul(jnp.tril(tangents[0]), solution))


@jax.custom_jvp
def invert_lower(factors: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    identity = with_rank(jnp.eye(factors.shape[-1], dtype=factors.dtype), factors.ndim)
    return _solve(factors, jnp.zeros_like(factors) + identity)


@invert_lower.defjvp
def _invert_lower_jvp(primals: Any, tangents: Any) -> Any:
    inverted = invert_lower(*primals)
    return inverted, -matmul(matmul(inverted, jnp.tril(tangents[0])), inverted)


@jax.custom_jvp
def inverse_cholesky(matrices: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """The inverse of a Cholesky factor, whose derivative takes three products, and not five and a solve."""
    return invert_lower(cholesky(matrices))


@inverse_cholesky.defjvp
def _inverse_cholesky_jvp(primals: Any, tangents: Any) -> Any:
    inverted = inverse_cholesky(*primals)
    return inverted, -matmul(_whitened_half(inverted, tangents[0]), inverted)


def solve_transposed(
    factors: Float[Array, "*batch d d"], right: Float[Array, "*batch d columns"]
) -> Float[Array, "*batch d columns"]:
    """Returns `factors⁻ᵀ right`. Reversing both axes makes the transpose lower triangular again."""
    return solve_lower(factors.mT[..., ::-1, ::-1], right[..., ::-1, :])[..., ::-1, :]
