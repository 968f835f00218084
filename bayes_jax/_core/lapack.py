"""JAX's factorizations, kept out of exports, and from deadlocking a CPU.

An export must not call LAPACK, which only JAX's own runtime has. Whether there is one is known only when a
program is lowered, so each factorization is a primitive.

jaxlib 0.10 hands a large batch of matrices to its thread pool, and waits for it on a thread of that
same pool. When as many such calls run at once as there are cores, none can finish. A small batch
runs in place, so batches are cut up here, also those that a caller's `vmap` makes. Every
factorization in the package must come from this module.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Float

from bayes_jax._core import plain_linalg
from bayes_jax._core.arrays import with_rank
from bayes_jax._core.products import matmul

USES_THREAD_POOL = jax.__version_info__ < (0, 11, 2)
IN_PLACE_OPERATIONS = 100_000
"""A batch is kept below this many operations, which is half of where jaxlib turns to the pool."""

is_plain = jax.make_user_context(os.environ.get("BAYES_JAX_KERNELS") == "reference")
"""Whether to trace loops of plain arithmetic, which any converter can read."""


def _factorization(
    name: str, function: Callable[..., Any], cost: int, plain: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """`function` takes matrices with equal batch axes, and needs about `cost * size³` operations for each."""
    primitive = Primitive(f"bayes_jax_{name}")
    primitive.multiple_results = True

    def call(*operands: Array) -> Any:
        if plain and is_plain.value:
            return plain(*operands)
        types = traced.trace(*map(jnp.asarray, operands)).jaxpr.out_avals
        results = primitive.bind(*operands, types=tuple(types))
        return results[0] if len(results) == 1 else tuple(results)

    def lower(is_cpu: bool, context: Any, *operands: Any, types: Any) -> Any:
        chosen = (
            functools.partial(_in_small_batches, function, cost) if is_cpu and USES_THREAD_POOL else function
        )
        if plain and context.module_context.lowering_parameters.for_export:
            chosen = plain
        with jax.enable_x64(jax.enable_x64.value or types[0].dtype == jnp.float64):
            return mlir.lower_fun(lambda *arrays: jax.tree.leaves(chosen(*arrays)))(context, *operands)

    def evaluate(*operands: Array, types: Any) -> list[Array]:
        with jax.disable_jit(False):
            return jax.tree.leaves(compiled(*operands))

    def batch(operands: Any, axes: Any, *, types: Any) -> Any:
        results = jax.tree.leaves(call(*jax.vmap(lambda *parts: parts, tuple(axes))(*operands)))
        return results, [0] * len(results)

    traced, compiled = jax.jit(function), jax.jit(call)
    primitive.def_abstract_eval(lambda *_, types: types)
    primitive.def_impl(evaluate)
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, functools.partial(lower, False))
    mlir.register_lowering(primitive, functools.partial(lower, True), platform="cpu")
    return call


def _in_small_batches(function: Callable[..., Any], cost: int, *operands: Array) -> Any:
    """Runs a large batch as a loop over small ones."""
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

    results = lax.map(lambda group: function(*group), tuple(map(grouped, operands)))
    return jax.tree.map(
        lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count].reshape(batch + leaf.shape[2:]), results
    )


# These four are not to be differentiated.
eigh = _factorization("eigh", lambda matrices: tuple(jnp.linalg.eigh(matrices, symmetrize_input=False)), 10)
svd = _factorization("svd", lambda matrices: tuple(jnp.linalg.svd(matrices)), 20)
qr = _factorization("qr", lambda matrices: tuple(jnp.linalg.qr(matrices)), 4, plain_linalg.qr)
inverse = _factorization("inverse", jnp.linalg.inv, 3)

_cholesky = _factorization(
    "cholesky",
    lambda matrices: lax.linalg.cholesky(matrices, symmetrize_input=False),
    1,
    plain_linalg.cholesky,
)
_solve = _factorization(
    "solve",
    lambda lower, right: lax.linalg.triangular_solve(lower, right, left_side=True, lower=True),
    1,
    plain_linalg.solve_lower,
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
