"""The program of `moments`, and the merging of what its blocks find."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from bayes_jax._core.arrays import safe_divide
from bayes_jax._kernels.cuda.program import LANES, THREADS, Block, Kernel, Launch, Program
from bayes_jax._kernels.cuda.sums import in_squares, sum_by_owner
from bayes_jax._kernels.numerics.statistics import Statistics
from bayes_jax._kernels.operations import Call
from bayes_jax._kernels.reference.component_moments import sorted_tiles

MAX_FEATURES = 128
"""With more, the scatter is a matmul."""
TILE_VALUES = 4096
BLOCKS = 2048
"""This many fill the largest card."""
MAX_SPAN_ROWS = 8192
"""Longer float32 sums would lose digits."""
MIN_SPAN_ROWS_PER_FEATURE = 16
"""A block reads many more values than it writes."""


def _supports(call: Call) -> bool:
    rows, features = call.rows.x.shape
    return features <= MAX_FEATURES and rows < 2**31 - MAX_SPAN_ROWS


def weights_of(call: Call) -> Float[Array, " rows"] | None:
    return None if call.rows.weights is None else call.rows.weights.astype(call.dtype)


def _run(call: Call, launch: Launch) -> Statistics:
    rows, features = call.rows.x.shape
    classes = call.parameters.num_classes
    layout = call.parameters.layout
    size = min(MAX_SPAN_ROWS, max(rows // BLOCKS, 256, MIN_SPAN_ROWS_PER_FEATURE * features))
    order, *spans = sorted_tiles(call.rows, classes, size)
    # One matrix for each of very many classes would be far more than the result holds.
    block_spans = -(-classes // BLOCKS) if layout.tied else 1
    owners, starts, ends = (jnp.pad(part, (0, -len(part) % block_spans), mode="edge") for part in spans)
    ends = jnp.where(np.arange(len(ends)) < len(spans[0]), jnp.minimum(ends, starts + size), 0)
    quads = -(-features // 4)
    blocks = len(owners) // block_spans
    patches, patch_size = (quads * (quads + 1) // 2, 16) if layout.dense else (quads, 4)
    constants = {
        "RowValue": call.rows.x.dtype,
        "kFeatures": features,
        "kDense": layout.dense,
        "kTileRows": min(256, TILE_VALUES // (4 * quads)),
        "kBlockSpans": block_spans,
    }
    inputs = {"x": call.rows.x, "weights": weights_of(call), "order": order, "starts": starts, "ends": ends}
    shapes = (len(owners),), (len(owners), features), (blocks, patches * patch_size)
    outputs = {
        name: jax.ShapeDtypeStruct(shape, call.dtype)
        for name, shape in zip(Statistics._fields, shapes, strict=True)
    }
    block = Block(max(THREADS, patches + -patches % LANES))
    found = launch(Program("moments.cuh", constants, inputs, outputs, rows, blocks, block=block))
    return _merged(call, Statistics(**found), owners)


def _merged(call: Call, spans: Statistics, owners: Int32[Array, " spans"]) -> Statistics:
    """Means are measured from that of the class's first span, so that a constant column stays constant."""
    classes, layout = call.parameters.num_classes, call.parameters.layout
    features = np.arange(call.rows.x.shape[1])

    def total(values: Array) -> Any:
        return sum_by_owner(values, owners, classes)

    counts = total(spans.counts)
    weights = spans.counts[:, None]
    firsts = jnp.searchsorted(owners, jnp.arange(classes, dtype=owners.dtype))
    pivots = jnp.where(counts[:, None] > 0, spans.means[firsts], 0)
    steps = jnp.where(weights > 0, spans.means - pivots[owners], 0)
    shifts = safe_divide(total(weights * steps), counts[:, None])
    between = layout.weighted_outer(steps - shifts[owners], spans.counts)
    j, i = np.sort(np.meshgrid(features, features), axis=0)
    within = spans.scatter.sum(axis=0, keepdims=True) if layout.tied else spans.scatter
    scatter = within[:, in_squares(i, j) if layout.dense else features] + between
    return Statistics(counts, pivots + shifts, scatter if layout.tied else total(scatter))


KERNEL = Kernel(_supports, _run)
