"""The operations that give each row a result of its own."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bayes_jax._core.rowwise import join_per_row, split_per_row
from bayes_jax._kernels.memory.tiling import TileFunction
from bayes_jax._kernels.numerics.calibration import calibrated
from bayes_jax._kernels.numerics.outputs import BY_PLACE, BY_ROW, Outputs, class_major
from bayes_jax._kernels.operands import Head, Scores, Summary
from bayes_jax._kernels.operations import examples
from bayes_jax._kernels.operations.base import Call, FirstOperand, Operation, ResultTypes, RowLoop
from bayes_jax._kernels.reference import discrete, observed, quadratic, sampled, true_rows
from bayes_jax._kernels.reference.posterior import PlainPosterior
from bayes_jax._kernels.sampling.importance import BATCHES, chunk_draws

Scorer: TypeAlias = Callable[[Any, np.dtype, Array | None], Callable[[Any], Scores]]
"""Does the work that all rows share, and returns the function from rows to `(classes, rows)` scores."""
Inputs: TypeAlias = Callable[[Call, np.random.Generator], list[tuple[Any, Any]]]
"""Draws the rows and the parameters of each example."""


def _summary_types(call: Call) -> ResultTypes:
    ranks = dict.fromkeys(BY_ROW, 0)
    classes = (call.head.log_priors.shape[-1],)
    dtypes = {"action": jnp.int32, "top_indices": jnp.int32, "outlying": jnp.bool_}
    return {
        name: jax.ShapeDtypeStruct(
            (call.num_rows, *((call.head.top,) if name in BY_PLACE else classes * ranks.get(name, 1))),
            dtypes.get(name, call.dtype),
        )
        for name in sorted(call.head.outputs)
    }


def _examples(inputs: Inputs, call: Call, rng: np.random.Generator) -> list[Call]:
    return [Call(call.operation, *pair, examples.head(call.head, rng)) for pair in inputs(call, rng)]


@final
class Scoring(Operation):
    """Scores rows under each class, and gives what the head asks of those scores."""

    def __init__(self, name: str, scorer: Scorer, inputs: Inputs, *, may_overflow: bool = False) -> None:
        super().__init__(name)
        self.may_overflow = may_overflow
        """See `Scores`."""
        self.scorer = scorer
        self.inputs = inputs

    def result_types(self, call: Call) -> ResultTypes:
        return _summary_types(call)

    def reference(self, call: Call, loop: RowLoop) -> Summary:
        head, per_row = split_per_row(call.head, (call.num_rows,))
        prepare = functools.partial(self._prepare, call.dtype)
        return loop(prepare, head.memory_budget, (call.parameters, head), (call.rows, per_row))

    def _prepare(self, dtype: np.dtype, shared: tuple[Any, Head]) -> TileFunction:
        parameters, head = shared
        score = self.scorer(parameters, dtype, head.log_outlier_level)

        def summarize(tile: tuple[Any, Any], index: Array) -> Summary:
            rows, per_row = tile
            settings = class_major(join_per_row(head, per_row, index, index.shape), 1)
            outputs = Outputs(calibrated(score(rows), settings.calibration), settings, PlainPosterior)
            return {name: getattr(outputs, name).T for name in head.outputs}

        return summarize

    def examples(self, call: Call, rng: np.random.Generator) -> list[Call]:
        return _examples(self.inputs, call, rng)

    def first_operand(self, call: Call) -> FirstOperand:
        return call.rows.relative if isinstance(call.rows, Scores) else call.rows.x


@final
class Sampled(Operation):
    def result_types(self, call: Call) -> ResultTypes:
        classes, features = call.parameters.means.high.shape
        batches = min(BATCHES, math.prod(chunk_draws(classes, features, call.rows.num_samples)))
        more_axes = {"error_covariance": (classes,), "error_deviations": (batches,)}
        return {
            name: jax.ShapeDtypeStruct((call.num_rows, classes, *more_axes.get(name, ())), call.dtype)
            for name in sorted(call.head.outputs)
        }

    def reference(self, call: Call, loop: RowLoop) -> Summary:
        prepare = functools.partial(sampled.prepare, call.head.outputs, call.head.memory_budget)
        return loop(prepare, call.head.memory_budget, call.parameters, call.rows)

    def examples(self, call: Call, rng: np.random.Generator) -> list[Call]:
        return _examples(examples.sampled_inputs, call, rng)


@final
class TrueRows(Operation):
    def result_types(self, call: Call) -> ResultTypes:
        return dict.fromkeys(call.head.outputs, jax.ShapeDtypeStruct(call.rows.x.shape, call.dtype))

    def reference(self, call: Call, loop: RowLoop) -> Summary:
        head, per_row = split_per_row(call.head, (call.num_rows,))
        return loop(self._prepare, head.memory_budget, (call.parameters, head), (call.rows, per_row))

    def _prepare(self, shared: tuple[Any, Head]) -> TileFunction:
        forms, head = shared
        summarize = true_rows.prepare(forms, forms.means.high.dtype)
        return lambda tile, index: summarize(
            tile[0], join_per_row(head, tile[1], index, index.shape).log_priors
        )

    def examples(self, call: Call, rng: np.random.Generator) -> list[Call]:
        return _examples(examples.observed_inputs, call, rng)


def _given_scores(_: None, dtype: np.dtype, log_outlier_level: Array | None) -> Callable[[Scores], Scores]:
    def transposed(scores: Scores) -> Scores:
        scores = dataclasses.replace(scores, relative=scores.relative.astype(dtype))
        return jax.tree.map(lambda leaf: leaf.T, scores)

    return transposed


QUADRATIC = Scoring("quadratic", quadratic.scorer, examples.quadratic_inputs, may_overflow=True)
QUADRATIC_OBSERVED = Scoring(
    "quadratic_observed", observed.scorer, examples.observed_inputs, may_overflow=True
)
LINEAR = Scoring("linear", discrete.linear_scorer, examples.linear_inputs)
LOOKUP = Scoring("lookup", discrete.lookup_scorer, examples.lookup_inputs)
REDUCE = Scoring("reduce", _given_scores, examples.reduce_inputs)
QUADRATIC_SAMPLED = Sampled("quadratic_sampled")
TRUE_ROWS = TrueRows("true_rows")
