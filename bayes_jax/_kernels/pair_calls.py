"""Calls of the operations on pairs of Gaussian classes. They hold no matrix for each pair."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, Int32

from bayes_jax._core.arrays import Scalar
from bayes_jax._core.chernoff import BestBeta
from bayes_jax._kernels import operations
from bayes_jax._kernels.cpu.pairs import supports
from bayes_jax._kernels.dispatch.choice import prefers_native_cpu
from bayes_jax._kernels.dispatch.primitive import dispatch
from bayes_jax._kernels.operands import FactoredClasses, PairList
from bayes_jax._kernels.operations import Call
from bayes_jax._kernels.reference.pairs import log_union

UNION_GRADIENT = "bayes_jax_union_gradient"
"""By this name, a policy of `jax.checkpoint` can save the gradient that `pair_log_union` finds."""


def pair_exponents(
    index: Int[Array, "pairs 2"], beta: Float[Array, " pairs"], classes: FactoredClasses
) -> Float[Array, " pairs"]:
    """`k(β) = -ln ∫ p_i^β p_j^(1-β)` for each pair `(i, j)`. Rounding may take it a little below 0."""
    pairs = PairList(_opaque(index), beta=beta.astype(classes.means.dtype))
    return dispatch(Call(operations.PAIR_EXPONENTS, pairs, classes, None))


def pair_best_betas(
    index: Int[Array, "pairs 2"], log_odds: Float[Array, " pairs"], classes: FactoredClasses
) -> BestBeta:
    """For each pair, the β in [0, 1] that minimizes `β log_odds - k(β)`, and `k` there."""
    pairs = PairList(_opaque(index), log_odds=log_odds.astype(classes.means.dtype))
    return dispatch(Call(operations.PAIR_BEST_BETAS, pairs, classes, None))


def pair_log_union(
    index: Int[Array, "pairs 2"], beta: Float[Array, " pairs"], classes: FactoredClasses
) -> Scalar:
    """`ln Σ P_i^β P_j^(1-β) exp(-k(β))` over the pairs `(i, j)` of different classes.

    The CPU kernels give it with its gradient in one pass.
    """
    call = Call(
        operations.PAIR_UNION, PairList(_opaque(index), beta.astype(classes.means.dtype)), classes, None
    )
    return _log_union(call) if prefers_native_cpu() and supports(call) else _log_union.fun(call)


@jax.custom_jvp
def _log_union(call: Call) -> Scalar:
    pairs, classes = call.rows, call.parameters
    k = pair_exponents(pairs.index, pairs.beta, FactoredClasses(classes.means, classes.factors))
    return log_union(k, pairs.beta, classes.log_priors, pairs.index)


@_log_union.defjvp
def _log_union_jvp(primals: Any, tangents: Any) -> tuple[Scalar, Scalar]:
    gradient = dispatch(*primals)
    changes = tangents[0].operands()
    log_sum = gradient.pop("log_sum")
    change = jnp.sum(gradient.pop("rows.beta") * changes["rows.beta"])
    for path, values in gradient.items():
        change += jnp.sum(checkpoint_name(values, UNION_GRADIENT) * changes[path])
    return log_sum, change


def _opaque(index: Int[Array, "pairs 2"]) -> Int32[Array, "pairs 2"]:
    """The list is often a constant, and XLA would sort it or gather by it slowly, while it compiles."""
    return lax.optimization_barrier(index.astype(np.int32))
