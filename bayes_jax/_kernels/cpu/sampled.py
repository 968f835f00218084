"""The job of `quadratic_sampled`."""

import numpy as np

from bayes_jax._kernels.cpu import arguments
from bayes_jax._kernels.cpu.arguments import Arguments, Launch
from bayes_jax._kernels.native import sampled
from bayes_jax._kernels.operands import Summary
from bayes_jax._kernels.operations import Call

LANE_BYTES = 128
"""The widest instruction set fits proposals in so many bytes of lanes."""
LANE_MATRICES, FIT_MATRICES = 6, 3
"""A lane works with this many triangles, and each finished fit has this many."""
DRAWS_BY_FEATURE = 384
"""A thread holds this many values for each feature, to weigh a round of draws."""


def scratch_bytes(call: Call) -> int:
    """About the least that a thread needs. An error covariance takes the fits of all classes at once."""
    classes, features = call.parameters.means.high.shape
    itemsize = call.dtype.itemsize
    entries = features * ((features + 1) // 2 if call.parameters.scale.layout.dense else 3)
    fit_bytes = max(LANE_BYTES, classes * itemsize if "error_covariance" in call.head.outputs else 0)
    matrices = entries * (LANE_MATRICES * LANE_BYTES + FIT_MATRICES * fit_bytes)
    return matrices + DRAWS_BY_FEATURE * features * itemsize


def run(call: Call, launch: Launch) -> Summary:
    counts = {name: np.int32(count) for name, count in sampled.counts(call).items()}
    operands = sampled.operands(call) | counts | {"class_df": call.parameters.df}
    given = arguments.forms(call.parameters) | Arguments(operands, {call.rows.family: True})
    return sampled.finish(call, launch(call.operation.name, given, sampled.sum_types(call)))
