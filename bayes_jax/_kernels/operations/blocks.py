"""`blocks`: the sum of the scores that other operations give to blocks of columns.

A GPU fuses them into one kernel. Anywhere else, and for every derivative, the call is taken apart.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, final

import numpy as np
from jaxtyping import Array

from bayes_jax._core import segments
from bayes_jax._core.columns import take_columns
from bayes_jax._core.rowwise import join_per_row, split_per_row
from bayes_jax._kernels.memory.tiling import TileFunction
from bayes_jax._kernels.numerics.codes import bin_codes, coded_rows
from bayes_jax._kernels.numerics.joint import joint_scores, outputs_of_block, scores_of_block
from bayes_jax._kernels.operands import BinEdges, Forms, Head, Part, Rows, Summary, Table
from bayes_jax._kernels.operations import examples
from bayes_jax._kernels.operations.base import Call, Operation, ResultTypes, RowLoop
from bayes_jax._kernels.operations.scoring import (
    LINEAR,
    LOOKUP,
    QUADRATIC,
    QUADRATIC_OBSERVED,
    REDUCE,
    Scoring,
)


def _operation_of(parameters: Any) -> Scoring:
    if isinstance(parameters, Forms):
        return QUADRATIC if parameters.scale.covariances is None else QUADRATIC_OBSERVED
    return LOOKUP if isinstance(parameters, Table) else LINEAR


def call_of_part(call: Call, part: Part) -> Call:
    """The call that scores the part's columns. Those of a part with bins are still measurements."""
    rows = Rows(take_columns(call.rows.x, part.columns), missing=call.rows.missing)
    is_elliptical = isinstance(part.parameters, Forms)
    outputs = outputs_of_block(call.head, has_distances=is_elliptical)
    parameters = part.parameters.with_fixed_covariances() if is_elliptical else part.parameters
    return Call(_operation_of(parameters), rows, parameters, call.head.for_scores(*outputs))


def _in_parts(call: Call, run: Callable[[Call], Summary]) -> Summary:
    scores = []
    for part in call.parameters:
        narrow = call_of_part(call, part)
        if part.bins is not None:
            clean = narrow.rows.cleaned(call.dtype)
            codes = bin_codes(clean.x - part.bins.origins[None], part.bins.edges, part.parameters.sizes)
            narrow = dataclasses.replace(
                narrow, rows=Rows(coded_rows(clean, codes), missing=call.rows.missing)
            )
        scores.append(scores_of_block(run(narrow), has_distances=isinstance(part.parameters, Forms)))
    return run(Call(REDUCE, joint_scores(scores), None, call.head))


@final
class Blocks(Operation):
    may_fall_back = True
    has_parts = True

    def result_types(self, call: Call) -> ResultTypes:
        return REDUCE.result_types(call)

    def reference(self, call: Call, loop: RowLoop) -> Summary:
        return self.in_parts(call, lambda part: part.operation.reference(part, loop), loop)

    def in_parts(self, call: Call, run: Callable[[Call], Any], loop: RowLoop) -> Summary:
        head, per_row = split_per_row(call.head, (call.num_rows,))

        def prepare(shared: tuple[Any, Head]) -> TileFunction:
            def summarize(tile: tuple[Rows, Any], index: Array) -> Summary:
                settings = join_per_row(shared[1], tile[1], index, index.shape)
                return _in_parts(Call(self, tile[0], shared[0], settings), run)

            return summarize

        return loop(prepare, head.memory_budget, (call.parameters, head), (call.rows, per_row))

    def examples(self, call: Call, rng: np.random.Generator) -> list[Call]:
        x: Any = np.zeros((examples.ROWS, call.rows.x.shape[1]), call.rows.x.dtype)
        variants = []
        for part in call.parameters:
            narrow = call_of_part(call, part)
            drawn = narrow.operation.inputs(narrow, rng)
            rows = drawn[0][0]
            bins = part.bins and _example_bins(part.parameters.sizes, call.dtype, rng)
            x[:, part.columns] = (rows if bins is None else examples.rows(narrow.rows, rng)).x
            variants.append([Part(part.columns, parameters, bins) for _, parameters in drawn])
        head = examples.head(call.head, rng)
        rows = Rows(x, missing=call.rows.missing)
        return [
            Call(self, rows, tuple(drawn[index % len(drawn)] for drawn in variants), head)
            for index in range(max(map(len, variants)))
        ]


def _example_bins(sizes: segments.Sizes, dtype: np.dtype, rng: np.random.Generator) -> BinEdges:
    edges = np.concatenate([np.sort(rng.normal(size=size)) for size in sizes])
    return BinEdges(rng.random(len(sizes)).astype(dtype), edges.astype(dtype))  # type: ignore[arg-type]


BLOCKS = Blocks("blocks")
