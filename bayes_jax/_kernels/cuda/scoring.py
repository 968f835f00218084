"""The programs of the operations that score rows."""

from typing import Any

import jax.numpy as jnp

from bayes_jax._kernels.cuda import packing
from bayes_jax._kernels.cuda.program import Block, Kernel, Program, one_program
from bayes_jax._kernels.memory.tiling import even_part
from bayes_jax._kernels.numerics.outputs import BY_CLASS, BY_PLACE, BY_ROW
from bayes_jax._kernels.numerics.radial import RadialDensity
from bayes_jax._kernels.operands import BinEdges, Forms, Head
from bayes_jax._kernels.operations import Call

MAX_FEATURES = 64
"""With more, the work is a matmul, and a thread's rows no longer fit in its registers."""
MAX_LINEAR_FEATURES = 1024
"""A thread adds them one by one, and a longer float32 sum would lose digits."""
MAX_ACTIONS = 64
"""Each 16 actions take a pass over the classes. With more, the risks are a matmul."""
MAX_TOP = 64
"""Each 16 of the best classes take a pass over all."""
MIN_BLOCKS = 3
"""Left alone, the compiler takes so many registers that only two blocks fit on a multiprocessor."""


def has_small_head(call: Call) -> bool:
    head = call.head
    return (head.top or 0) <= MAX_TOP and (head.loss is None or head.loss.shape[-2] <= MAX_ACTIONS)


def supports_linear(call: Call) -> bool:
    return has_small_head(call) and call.rows.x.shape[1] <= MAX_LINEAR_FEATURES


def supports_quadratic(call: Call) -> bool:
    is_narrow = call.rows.x.shape[1] <= MAX_FEATURES
    return has_small_head(call) and is_narrow and not call.parameters.scale.is_low_rank


def supports_lookup(call: Call) -> bool:
    return supports_linear(call) and sum(call.parameters.sizes) < 2**24


def scoring_program(
    call: Call, file: str, operands: packing.Operands, constants: dict[str, Any], block: Block | None = None
) -> Program:
    """Each parameter that a thread loads serves all its rows, so it takes as many as its registers hold."""
    head = call.head
    rows, features = call.rows.x.shape
    settings, by_row = _settings(head)
    constants = {
        "RowValue": call.rows.x.dtype,
        "kFeatures": features,
        "kClasses": head.log_priors.shape[-1],
        "kMissing": call.rows.missing,
        "kActions": 0 if head.loss is None else head.loss.shape[-2],
        "kRejectCosts": 0 if head.reject_cost is None else head.reject_cost.shape[-1],
        "kTop": head.top or 0,
        "kThreadsPerRow": 1,
    } | constants
    if "records" in operands:
        constants["kRecords"], constants["kRecordLength"] = operands["records"].shape
    inputs = {"x": call.rows.x, **operands, **settings}
    outputs = dict.fromkeys(sorted(BY_ROW + BY_CLASS + BY_PLACE)) | call.result_types()
    block = block or Block()
    block_rows = block.threads * constants["kRowsPerThread"] // constants["kThreadsPerRow"]
    return Program(file, constants, inputs, outputs, rows, -(-rows // block_rows), by_row, block)


def is_light(head: Head) -> bool:
    return head.loss is None and set(head.outputs) <= set(BY_ROW)


def _settings(head: Head) -> tuple[dict[str, Any], dict[str, bool]]:
    by_row = head.by_row()
    given = {name: getattr(head, name) for name in (*by_row, "log_outlier_level")}
    settings = {name: None if value is None else value.astype(head.dtype) for name, value in given.items()}
    loss = settings["loss"]
    unavoidable = None if loss is None else jnp.nan_to_num(loss.min(axis=-2), posinf=0, neginf=0)
    return settings | {"unavoidable": unavoidable} | head.calibration_arrays(), by_row


def density_tables(call: Call, *, partial: bool) -> tuple[packing.Operands, dict[str, Any]]:
    forms: Forms = call.parameters
    density = RadialDensity(forms, call.head.log_outlier_level, partial=partial)
    num_used = None if partial else forms.scale.used.sum(dtype=jnp.int32)
    return {"log_peaks": density.log_peaks, "limits": density.limits, "num_used": num_used}, {
        "kDense": forms.scale.layout.dense,
        "kTied": forms.scale.layout.tied,
        "kStudent": forms.df is not None,
        "kCounts": density.log_peaks.shape[1],
    }


def quadratic_program(call: Call) -> Program:
    forms: Forms = call.parameters
    features = call.rows.x.shape[1]
    is_tied = forms.scale.layout.tied
    tables, constants = density_tables(call, partial=False)
    if features <= 16 and is_light(call.head):
        rows_per_thread = 4 if features <= 12 else 3
    else:
        # Tied rows are held twice over, and a row's own settings need addresses of their own.
        is_crowded = is_tied or any(call.head.by_row().values())
        rows_per_thread = 1 if features > 32 and is_crowded else 2
    constants |= {
        "kBand": even_part(features, packing.MAX_BAND),
        "kRowsPerThread": rows_per_thread,
        "kMinBlocks": MIN_BLOCKS if features <= 16 else 1,
    }
    file, pack = ("tied.cuh", packing.tied_forms) if is_tied else ("quadratic.cuh", packing.separate_forms)
    return scoring_program(call, file, pack(forms) | tables, constants)


def linear_program(call: Call) -> Program:
    operands, group = packing.linear_weights(call.parameters)
    is_binary = call.parameters.complement is not None
    constants = {
        "kGroup": group,
        "kBinary": is_binary,
        "kNonnegative": call.parameters.nonnegative,
        "kRowsPerThread": (4 if is_light(call.head) else 2) if is_binary else 1,
        "kMinBlocks": MIN_BLOCKS,
    }
    return scoring_program(call, "linear.cuh", operands, constants)


def lookup_program(call: Call, bins: BinEdges | None = None) -> Program:
    """With `bins`, the rows hold measurements, and the kernel finds their codes."""
    sizes = call.parameters.sizes
    operands, group = packing.lookup_table(call.parameters)
    operands |= {"origins": bins and bins.origins, "edges": bins and bins.edges}
    constants = {
        "kGroup": group,
        "kValues": sum(sizes),
        "kSearchBits": (max(sizes) - 1).bit_length(),
        "kRowsPerThread": 1,
        "kMinBlocks": MIN_BLOCKS,
    }
    return scoring_program(call, "lookup.cuh", operands, constants)


QUADRATIC = Kernel(supports_quadratic, one_program(quadratic_program))
LINEAR = Kernel(supports_linear, one_program(linear_program))
LOOKUP = Kernel(supports_lookup, one_program(lookup_program))
