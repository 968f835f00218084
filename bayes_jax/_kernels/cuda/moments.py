"""The program of `moments`, and the merging of what its blocks find."""

from typing import Any

import jax
import numpy as np

from bayes_jax._kernels.cuda.program import THREADS, Kernel, Program
from bayes_jax._kernels.numerics.statistics import Statistics
from bayes_jax._kernels.operations import Call

TILE_VALUES = 2048
MAX_SUMS = 9 * 1024
"""A block keeps its sums in shared memory, beside a tile of rows."""
BLOCKS = 2048
"""This many fill the largest card."""
MAX_BLOCK_ROWS = 8192
"""Longer float32 sums would lose digits."""


def _supports(call: Call) -> bool:
    features = call.rows.x.shape[1]
    return features <= THREADS and _num_sums(call) <= MAX_SUMS


def _scatter_shape(call: Call) -> tuple[int, int]:
    groups, features = call.parameters, call.rows.x.shape[1]
    entries = features * (features + 1) // 2 if groups.layout.dense else features
    return 1 if groups.layout.tied else groups.num_classes, entries


def _num_sums(call: Call) -> int:
    matrices, entries = _scatter_shape(call)
    return 3 * call.parameters.num_classes * call.rows.x.shape[1] + matrices * entries


def inputs(call: Call) -> dict[str, Any]:
    members = call.rows
    return {
        "x": members.x,
        "classes": members.classes.astype(np.int32),
        "weights": None if members.weights is None else members.weights.astype(call.dtype),
    }


def _program(call: Call) -> Program:
    members, groups = call.rows, call.parameters
    rows, features = members.x.shape
    # A block reads several times as many values as it writes.
    block_rows = min(MAX_BLOCK_ROWS, max(rows // BLOCKS, 256, 8 * _num_sums(call) // features))
    blocks = -(-rows // block_rows)
    constants = {
        "RowValue": members.x.dtype,
        "kFeatures": features,
        "kClasses": groups.num_classes,
        "kDense": groups.layout.dense,
        "kTied": groups.layout.tied,
        "kTileRows": min(256, TILE_VALUES // features),
    }
    shapes = (groups.num_classes,), (groups.num_classes, features), _scatter_shape(call)
    outputs = {
        name: jax.ShapeDtypeStruct((blocks, *shape), groups.dtype)
        for name, shape in zip(Statistics._fields, shapes, strict=True)
    }
    return Program("moments.cuh", constants, inputs(call), outputs, rows, blocks)


def _merged_blocks(call: Call, blocks: dict[str, Any]) -> Statistics:
    """Merges the blocks as if they were shards. Their own scatter comes as lower triangles."""
    layout, scatter = call.parameters.layout, blocks["scatter"].sum(axis=0)
    if layout.dense:
        i, j = np.sort(np.indices((call.rows.x.shape[1],) * 2), axis=0)[::-1]
        scatter = scatter[:, i * (i + 1) // 2 + j]

    def merged(counts: Any, means: Any) -> Statistics:
        return Statistics(counts, means, 0).merge_across(("blocks",), layout)

    between = jax.vmap(merged, axis_name="blocks", out_axes=None)(blocks["counts"], blocks["means"])
    return between._replace(scatter=between.scatter + scatter)


KERNEL = Kernel(_supports, lambda call, launch: _merged_blocks(call, launch(_program(call))))
