"""The programs for rows that have gaps or Gaussian errors."""

import dataclasses
from typing import Any

from bayes_jax._kernels.cuda import packing
from bayes_jax._kernels.cuda.program import Kernel, Program, block_for, one_program
from bayes_jax._kernels.cuda.scoring import density_tables, scoring_program, supports_quadratic
from bayes_jax._kernels.operations import Call

MAX_FACTORED_FEATURES = 16
"""Up to here, one thread can hold the Cholesky factor of a row's covariance in its registers."""
MAX_SCALED_FEATURES = 32
"""Up to here, it can hold a row with its errors, if those and the covariances are diagonal."""
MAX_WHOLE_FACTOR_FEATURES = 8
"""Beyond this, it pays to factor only as large a block as the gaps of a warp's rows call for."""
MAX_SOURCES = 32


def _fits_in_registers(call: Call) -> bool:
    rows = call.rows
    is_factored = call.parameters.scale.layout.dense or rows.has_correlated_errors or rows.sources is not None
    return rows.x.shape[1] <= (MAX_FACTORED_FEATURES if is_factored else MAX_SCALED_FEATURES)


def _num_sources(call: Call) -> int:
    return 0 if call.rows.sources is None else call.rows.sources.shape[1] // 2


def supports(call: Call) -> bool:
    is_plain = call.rows.sources is None and not call.rows.has_correlated_errors
    return (
        supports_quadratic(call)
        and (is_plain or _fits_in_registers(call))
        and _num_sources(call) <= MAX_SOURCES
    )


def _operands(call: Call, *, in_shared: bool) -> tuple[packing.Operands, dict[str, Any]]:
    rows, forms = call.rows, call.parameters
    tables, constants = density_tables(call, partial=True)
    by_teams = in_shared and forms.scale.layout.dense
    operands = packing.observed_forms(forms, has_errors=rows.errors is not None, by_teams=by_teams)
    constants |= packing.error_constants(rows)
    constants |= {
        "kRowsPerThread": 1,
        "kMinBlocks": 1,
        "kRowsAreShared": in_shared,
        "kSources": _num_sources(call),
    }
    return operands | tables | {"errors": rows.errors, "sources": rows.sources}, constants


def thread_bytes(call: Call) -> int:
    """A thread's share of `SharedRows`, or 0 if it keeps its row in its registers."""
    layout = call.parameters.scale.layout
    features = call.rows.x.shape[1]
    has_errors = call.rows.errors is not None
    has_only_gaps = layout.dense and not (layout.tied or has_errors or _num_sources(call))
    if _fits_in_registers(call) and not (has_only_gaps and features > MAX_WHOLE_FACTOR_FEATURES):
        return 0
    vectors = 2 + has_errors + layout.tied
    return (features | 1) * (4 * vectors + 1)


def program(call: Call) -> Program:
    size = thread_bytes(call)
    return scoring_program(call, "observed.cuh", *_operands(call, in_shared=size > 0), block_for(size))


def _true_rows(call: Call) -> Program:
    features = call.rows.x.shape[1]
    # This is a thread's share of `Results`.
    block = block_for(4 * (3 * (features | 1) + ((features + _num_sources(call)) | 1)))
    found = scoring_program(call, "true_rows.cuh", *_operands(call, in_shared=False), block)
    return dataclasses.replace(found, outputs=call.result_types())


SCORES = Kernel(supports, one_program(program))
TRUE_ROWS = Kernel(lambda call: supports(call) and _fits_in_registers(call), one_program(_true_rows))
