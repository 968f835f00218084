"""The program of `blocks`, which runs the scorers of several blocks of columns in one kernel."""

import dataclasses

from bayes_jax._kernels import operations
from bayes_jax._kernels.cuda import observed, scoring
from bayes_jax._kernels.cuda.program import Kernel, Program, block_for, one_program
from bayes_jax._kernels.numerics.joint import needs_density
from bayes_jax._kernels.operands import Part
from bayes_jax._kernels.operations import Call
from bayes_jax._kernels.operations.blocks import call_of_part

MAX_PARTS = 16
"""Each adds its own code to the kernel."""
SUPPORTS = {
    operations.QUADRATIC: scoring.supports_quadratic,
    operations.QUADRATIC_OBSERVED: observed.supports,
    operations.LINEAR: scoring.supports_linear,
    operations.LOOKUP: scoring.supports_lookup,
}
PROGRAMS = {
    operations.QUADRATIC: scoring.quadratic_program,
    operations.QUADRATIC_OBSERVED: observed.program,
    operations.LINEAR: scoring.linear_program,
    operations.LOOKUP: scoring.lookup_program,
}


def _totals_bytes(call: Call) -> int:
    """A thread's running sums of the classes' scores."""
    fields = 1 + needs_density(call.head) + ("squared_mahalanobis" in call.head.outputs)
    return 4 * fields * call.head.log_priors.shape[-1]


def _thread_bytes(part: Call) -> int:
    """A thread's dynamic shared memory for the part, raised to the next multiple of four."""
    is_observed = part.operation is operations.QUADRATIC_OBSERVED
    return 4 + (observed.thread_bytes(part) // 4 * 4 if is_observed else 0)


def _supports(call: Call) -> bool:
    calls = [call_of_part(call, part) for part in call.parameters]
    return (
        len(calls) <= MAX_PARTS
        and scoring.has_small_head(call)
        and all(SUPPORTS[part.operation](part) for part in calls)
        and block_for(max(map(_thread_bytes, calls)) + _totals_bytes(call)).threads > 0
    )


def _part_program(call: Call, part: Part) -> Program:
    narrow = call_of_part(call, part)
    found = scoring.lookup_program(narrow, part.bins) if part.bins else PROGRAMS[narrow.operation](narrow)
    placed = {"kRowsPerThread": 1, "kRowLength": call.rows.x.shape[1], "kColumnOf": part.columns}
    return dataclasses.replace(found, constants={**found.constants, **placed})


def _program(call: Call) -> Program:
    part_bytes = max(_thread_bytes(call_of_part(call, part)) for part in call.parameters)
    block = block_for(part_bytes + _totals_bytes(call))
    constants = {
        "kRowsPerThread": 1,
        "kMinBlocks": 1,
        "kWithDensity": needs_density(call.head),
        "kPartSharedBytes": block.threads * part_bytes,
    }
    whole = scoring.scoring_program(call, "blocks.cuh", {}, constants, block)
    parts = {f"part{index}": _part_program(call, part) for index, part in enumerate(call.parameters)}
    return dataclasses.replace(whole, parts=parts)


KERNEL = Kernel(_supports, one_program(_program))
