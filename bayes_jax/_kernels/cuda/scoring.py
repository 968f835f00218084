"""The programs of the operations that score rows."""

from typing import Any

import jax.numpy as jnp

from bayes_jax._kernels.cuda import packing
from bayes_jax._kernels.cuda.program import THREADS, Kernel, Program, one_program
from bayes_jax._kernels.memory.tiling import even_part
from bayes_jax._kernels.numerics.outputs import BY_CLASS, BY_ROW
from bayes_jax._kernels.numerics.radial import RadialDensity
from bayes_jax._kernels.operands import Forms, Head
from bayes_jax._kernels.operations import Call

MAX_FEATURES = 64
"""With more, the work is a matmul, and a thread's rows no longer fit in its registers."""
MAX_FACTORED_FEATURES = 16
"""A thread holds the Cholesky factor of a row's covariance in its registers."""
MAX_SCALED_FEATURES = 32
"""This is the limit for gaps and error bars under diagonal covariances, which need no factor."""
MAX_LINEAR_FEATURES = 1024
"""A thread adds them one by one, and a longer float32 sum would lose digits."""
MAX_ACTIONS = 64
"""Each 16 actions take a pass over the classes. With more, the risks are a matmul."""
MIN_BLOCKS = 3
"""Left alone, the compiler takes so many registers that only two blocks fit on a multiprocessor."""


def _has_small_head(call: Call) -> bool:
    head = call.head
    return head.top is None and (head.loss is None or head.loss.shape[-2] <= MAX_ACTIONS)


def _supports_linear(call: Call) -> bool:
    return _has_small_head(call) and call.rows.x.shape[1] <= MAX_LINEAR_FEATURES


def _supports_quadratic(call: Call) -> bool:
    is_narrow = call.rows.x.shape[1] <= MAX_FEATURES
    return _has_small_head(call) and is_narrow and not call.parameters.scale.is_low_rank


def _supports_observed(call: Call) -> bool:
    is_factored = call.parameters.scale.layout.dense or call.rows.has_correlated_errors
    is_narrow = call.rows.x.shape[1] <= (MAX_FACTORED_FEATURES if is_factored else MAX_SCALED_FEATURES)
    return _supports_quadratic(call) and is_narrow and call.rows.sources is None


def _program(call: Call, file: str, operands: packing.Operands, constants: dict[str, Any]) -> Program:
    """Each parameter that a thread loads serves all its rows, so it takes as many as its registers hold."""
    head, (rows, features) = call.head, call.rows.x.shape
    settings, by_row = _settings(head)
    constants |= {
        "RowValue": call.rows.x.dtype,
        "kFeatures": features,
        "kClasses": head.log_priors.shape[-1],
        "kMissing": call.rows.missing,
        "kRecords": operands["records"].shape[0],
        "kRecordLength": operands["records"].shape[1],
        "kActions": 0 if head.loss is None else head.loss.shape[-2],
        "kRejectCosts": 0 if head.reject_cost is None else head.reject_cost.shape[-1],
    }
    outputs = dict.fromkeys(sorted(BY_ROW + BY_CLASS)) | call.result_types()
    blocks = -(-rows // (THREADS * constants["kRowsPerThread"]))
    return Program(file, constants, {"x": call.rows.x, **operands, **settings}, outputs, rows, blocks, by_row)


def _is_light(head: Head) -> bool:
    return head.loss is None and set(head.outputs) <= set(BY_ROW)


def _settings(head: Head) -> tuple[dict[str, Any], dict[str, bool]]:
    by_row = head.by_row()
    given = {name: getattr(head, name) for name in (*by_row, "log_outlier_level")}
    settings = {name: None if value is None else value.astype(head.dtype) for name, value in given.items()}
    loss = settings["loss"]
    unavoidable = None if loss is None else jnp.nan_to_num(loss.min(axis=-2), posinf=0, neginf=0)
    return settings | {"unavoidable": unavoidable} | head.calibration_arrays(), by_row


def _density(call: Call, *, partial: bool) -> tuple[packing.Operands, dict[str, Any]]:
    forms: Forms = call.parameters
    density = RadialDensity(forms, call.head.log_outlier_level, partial=partial)
    return {"log_peaks": density.log_peaks, "limits": density.limits}, {
        "kDense": forms.scale.layout.dense,
        "kTied": forms.scale.layout.tied,
        "kStudent": forms.df is not None,
        "kCounts": density.log_peaks.shape[1],
    }


def _quadratic(call: Call) -> Program:
    forms: Forms = call.parameters
    features, is_tied = call.rows.x.shape[1], forms.scale.layout.tied
    tables, constants = _density(call, partial=False)
    tables["num_used"] = forms.scale.used.sum(dtype=jnp.int32)
    if features <= 16 and _is_light(call.head):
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
    file, pack = ("tied.cuh", packing.tied_forms) if is_tied else ("quadratic.cuh", packing.own_forms)
    return _program(call, file, pack(forms) | tables, constants)


def _observed(call: Call) -> Program:
    errors = call.rows.errors
    tables, constants = _density(call, partial=True)
    constants |= packing.error_constants(call.rows) | {"kRowsPerThread": 1, "kMinBlocks": 1}
    operands = packing.observed_forms(call.parameters, has_errors=errors is not None)
    return _program(call, "observed.cuh", operands | tables | {"errors": errors}, constants)


def _linear(call: Call) -> Program:
    operands, group = packing.linear_weights(call.parameters)
    is_binary = call.parameters.complement is not None
    constants = {
        "kGroup": group,
        "kBinary": is_binary,
        "kNonnegative": call.parameters.nonnegative,
        "kRowsPerThread": (4 if _is_light(call.head) else 2) if is_binary else 1,
        "kMinBlocks": MIN_BLOCKS,
    }
    return _program(call, "linear.cuh", operands, constants)


QUADRATIC = Kernel(_supports_quadratic, one_program(_quadratic))
OBSERVED = Kernel(_supports_observed, one_program(_observed))
LINEAR = Kernel(_supports_linear, one_program(_linear))
