"""The gradient of pairs' Chernoff exponents in closed form, a tile of pairs at a time.

Each class sums its terms in its own whitened coordinates, where they lose no digits to its conditioning.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core import lapack
from bayes_jax._core.arrays import Scalar
from bayes_jax._core.linalg import diagonal, outer
from bayes_jax._core.products import matmul
from bayes_jax._kernels.backend import Target
from bayes_jax._kernels.memory.tiling import WORKING_SETS, even_part
from bayes_jax._kernels.operations import PAIR_UNION, Call
from bayes_jax._kernels.reference.backend import Reference
from bayes_jax._kernels.reference.pairs import FactoredPair, inverted
from bayes_jax._kernels.xla.plans import Plan

PAIR_MATRICES = 8
"""A pair holds about this many matrices at once."""


class Terms(NamedTuple):
    """One pair's derivatives."""

    of_beta: Scalar
    of_means: Float[Array, "2 d"]
    of_factors: Float[Array, "2 d d"]
    """Each is the derivative in a factor, times that factor's transpose."""


def supports(call: Call, plan: Plan) -> bool:
    return not jax.export.is_symbolic_dim(call.num_rows) and call.num_rows > 0


def gradient(call: Call, plan: Plan, target: Target) -> dict[str, Array]:
    assert call.backward is not None
    classes, count = inverted(call.parameters), call.num_rows
    memory = WORKING_SETS.get(target.platform, WORKING_SETS["default"])
    size = even_part(count, memory.rows(PAIR_MATRICES * classes.factors[0].size * call.dtype.itemsize, None))

    def in_tiles(leaf: Array) -> Array:
        """The padding has cotangents of 0."""
        padded = jnp.pad(leaf, [(0, -count % size)] + [(0, 0)] * (leaf.ndim - 1))
        return padded.reshape(-1, size, *leaf.shape[1:])

    def add(sums: tuple[Array, Array], tile: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], Array]:
        index = tile[0]
        terms = jax.vmap(lambda pair, *values: _terms(classes.pair(pair), *values))(*tile)
        return (sums[0].at[index].add(terms.of_means), sums[1].at[index].add(terms.of_factors)), terms.of_beta

    tiles = jax.tree.map(in_tiles, (call.rows.index, call.rows.beta, call.backward.cotangents["k"]))
    # The sums must vary across a `shard_map` as the cotangents do.
    zero = tiles[2][:0].sum()
    zeros = jnp.zeros_like(classes.means) + zero, jnp.zeros_like(classes.factors) + zero
    (of_means, of_factors), of_betas = lax.scan(add, zeros, tiles)
    found = {
        "rows.beta": of_betas.ravel()[:count],
        "parameters.means": of_means,
        "parameters.factors": jnp.tril(matmul(of_factors, classes.colorings.mT)),
    }
    return {path: found[path] for path in call.backward.wanted}


def union(call: Call, plan: Plan, target: Target) -> dict[str, Array]:
    def run(part: Call) -> Any:
        return Reference().run(part, target) if part.backward is None else gradient(part, plan, target)

    return PAIR_UNION.in_two_passes(call, run)


def _terms(pair: FactoredPair, beta: Scalar, cotangent: Scalar) -> Terms:
    is_second, factor, other, weight, root = pair.whitened(beta)
    complement, identity = 1 - weight, jnp.eye(len(root), dtype=root.dtype)
    # These give `Σ_β⁻¹` and `Σ_β⁻¹ Δμ` in the whitened coordinates of that class, and then of the other.
    inverse = lapack.invert_lower(root)
    roots = jnp.stack([inverse, matmul(inverse, other)])
    gap = matmul(inverse, matmul(factor, pair.gap))
    pulls = (roots * gap[None, :, None]).sum(axis=1)
    changes = identity[None] - matmul(roots.mT, roots)
    shares = jnp.stack([complement, weight])[:, None, None]
    of_factors = shares * (changes + weight * complement * outer(pulls))
    of_gap = weight * complement * matmul(pulls[0], factor)
    traces = jnp.square(roots).sum(axis=(1, 2)) - weight * complement * jnp.square(pulls).sum(axis=1)
    of_weight = ((complement - weight) * jnp.square(gap).sum() + traces[1] - traces[0]) / 2
    of_weight -= jnp.log(abs(diagonal(other))).sum()
    terms = Terms(
        jnp.where(is_second, -of_weight, of_weight),
        jnp.stack([-of_gap, of_gap]),
        jnp.where(is_second, of_factors[::-1], of_factors),
    )
    return jax.tree.map(lambda term: jnp.where(cotangent == 0, 0, cotangent * term), terms)
