"""Runs the tuned code over tiles of rows, unless one of its shortcuts would lose too many digits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from bayes_jax._core.rowwise import join_per_row, per_row_bytes, split_per_row
from bayes_jax._kernels.backend import Backend, Target
from bayes_jax._kernels.memory.tiling import map_in_place
from bayes_jax._kernels.numerics.calibration import calibrated
from bayes_jax._kernels.numerics.outputs import Outputs, class_major
from bayes_jax._kernels.operands import MAX_ROUNDING_ERROR, Scores, Summary
from bayes_jax._kernels.operations import (
    LINEAR,
    LOOKUP,
    PAIR_EXPONENTS,
    PAIR_UNION,
    QUADRATIC,
    QUADRATIC_OBSERVED,
    REDUCE,
    Call,
    Operation,
)
from bayes_jax._kernels.reference.backend import Reference
from bayes_jax._kernels.xla import discrete, observed, pairs, quadratic
from bayes_jax._kernels.xla.plans import CPU, GPU, TPU, Plan
from bayes_jax._kernels.xla.posterior import TunedPosterior
from bayes_jax._kernels.xla.scorer import Scorer


def _given_scores(call: Call, plan: Plan) -> Scorer:
    def transposed(scores: Scores) -> Scores:
        scores = dataclasses.replace(scores, relative=scores.relative.astype(call.head.dtype))
        return jax.tree.map(lambda leaf: plan.fence_scores(jnp.moveaxis(leaf, -1, 0)), scores)

    return Scorer(transposed, sum(leaf.shape[-1] for leaf in jax.tree.leaves(call.rows)))


SCORERS: dict[Operation, Callable[[Call, Plan], Scorer]] = {
    QUADRATIC: quadratic.scorer,
    QUADRATIC_OBSERVED: observed.scorer,
    LINEAR: discrete.linear_scorer,
    LOOKUP: discrete.lookup_scorer,
    REDUCE: _given_scores,
}


def _score(call: Call, plan: Plan, target: Target) -> Summary:
    scorer = SCORERS[call.operation](call, plan)
    if scorer.rounding_error is None:
        return _summarize(scorer, plan, call)
    return lax.cond(
        scorer.rounding_error < MAX_ROUNDING_ERROR,
        functools.partial(_summarize, scorer, plan),
        functools.partial(Reference().run, target=target),
        call,
    )


def _has_rows(call: Call, plan: Plan) -> bool:
    return call.num_rows != 0


def _has_plain_errors(call: Call, plan: Plan) -> bool:
    return _has_rows(call, plan) and call.rows.sources is None and not call.parameters.scale.is_low_rank


class Kernel(NamedTuple):
    supports: Callable[[Call, Plan], bool]
    run: Callable[[Call, Plan, Target], Any]
    min_rows: int = 1024
    """With fewer rows the reference is as fast, and compiles sooner."""


KERNELS: dict[Operation, Kernel] = {
    **dict.fromkeys(SCORERS, Kernel(_has_rows, _score)),
    QUADRATIC_OBSERVED: Kernel(_has_plain_errors, _score),
    PAIR_EXPONENTS.vjp: Kernel(pairs.supports, pairs.gradient, min_rows=1),
    PAIR_UNION: Kernel(pairs.supports, pairs.union, min_rows=1),
}


@final
@dataclasses.dataclass(frozen=True)
class Xla(Backend):
    name = "xla"

    plan: Plan | None = None
    """A plan to use whatever the platform, so that a CPU can test each one."""

    def why_unavailable(self, target: Target) -> None:
        return None

    def is_worthwhile(self, call: Call, target: Target) -> bool:
        min_rows = KERNELS[call.operation].min_rows if call.operation in KERNELS else 0
        return jax.export.is_symbolic_dim(call.num_rows) or call.num_rows >= min_rows

    def supports(self, call: Call, target: Target) -> bool:
        return call.operation in KERNELS and KERNELS[call.operation].supports(call, self._plan_for(target))

    def run(self, call: Call, target: Target) -> Any:
        return KERNELS[call.operation].run(call, self._plan_for(target), target)

    def _plan_for(self, target: Target) -> Plan:
        return self.plan or {"cpu": CPU, "tpu": TPU}.get(target.platform, GPU)


def _summarize(scorer: Scorer, plan: Plan, call: Call) -> Summary:
    classes = call.head.log_priors.shape[-1]
    actions = classes if call.head.loss is None else call.head.loss.shape[-2]
    row_bytes = (scorer.row_values + 2 * classes + actions) * call.head.dtype.itemsize
    size, lanes = plan.tile(call.num_rows, row_bytes + 2 * per_row_bytes(call.head), call.head.memory_budget)
    shared, per_row = split_per_row(call.head, (call.num_rows,))

    def summarize_tile(tile: tuple[Any, Any], index: Array) -> Summary:
        rows, by_row = jax.tree.map(lambda leaf: leaf.reshape(size // lanes, lanes, *leaf.shape[1:]), tile)
        head = class_major(join_per_row(shared, by_row, index, index.shape), 2)
        scores = scorer.score(rows)
        if head.calibration is not None:
            scores = calibrated(
                dataclasses.replace(scores, relative=plan.fence_scores(scores.relative)), head.calibration
            )
            scores = dataclasses.replace(scores, relative=plan.fence_scores(scores.relative))
        outputs = Outputs(scores, head, functools.partial(TunedPosterior, plan=plan))
        return {name: rows_first(getattr(outputs, name)) for name in head.outputs}

    def rows_first(output: Array) -> Array:
        if output.ndim == 3:
            output = jnp.moveaxis(plan.fence_scores(output), 0, -1)
        return plan.fence(output).reshape(size, *output.shape[2:])

    return map_in_place(summarize_tile, (call.rows, per_row), size)
