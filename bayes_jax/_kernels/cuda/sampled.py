"""The program of `quadratic_sampled`."""

import math
from typing import NamedTuple

from bayes_jax._kernels.cuda import packing
from bayes_jax._kernels.cuda.observed import MAX_FACTORED_FEATURES
from bayes_jax._kernels.cuda.program import THREADS, Program
from bayes_jax._kernels.memory.tiling import even_part
from bayes_jax._kernels.native import sampled
from bayes_jax._kernels.operations import Call

FAMILIES = ("gaussian", "laplace", "uniform", "student_t")
"""The kinds of noise, in the order of `Family` in `noise.cuh`."""
MAX_SHARED_VALUES = 47 * 256


class Split(NamedTuple):
    """How a row's classes are shared out among blocks."""

    group: int
    """The classes in a group."""
    is_paired: bool
    """Whether each two groups have a block, so that any two classes meet in one."""
    blocks: int


def _split(call: Call) -> Split:
    classes, features = call.parameters.means.high.shape
    sums = sampled.sum_types(call)
    for_each_class = features * (features + 5) + 2 * THREADS + 12
    errors = sum(sums[name].shape[-1] for name in ("products", "batches") if name in sums)
    most = MAX_SHARED_VALUES // (for_each_class + errors)
    is_paired = "products" in sums and classes > most
    group = even_part(classes, most // 2 if is_paired else most)
    groups = -(-classes // group)
    return Split(group, is_paired, math.comb(groups, 2) if is_paired else groups)


def supports(call: Call) -> bool:
    is_narrow = call.rows.x.shape[1] <= MAX_FACTORED_FEATURES
    return sampled.has_known_draws(call) and is_narrow and call.num_rows * _split(call).blocks < 2**31


def program(call: Call) -> Program:
    forms = call.parameters
    split = _split(call)
    sums = sampled.sum_types(call)
    classes, features = forms.means.high.shape
    records = packing.sampled_forms(forms)
    constants = {
        "kFeatures": features,
        "kClasses": classes,
        "kGroup": split.group,
        "kIsPaired": split.is_paired,
        "kRowBlocks": split.blocks,
        "kBatches": sums["batches"].shape[-1] if "batches" in sums else 1,
        "kStudent": forms.df is not None,
        "kFamily": FAMILIES.index(call.rows.family),
        "kRecordLength": records.shape[1],
    }
    constants |= {f"k{name.title().replace('_', '')}": count for name, count in sampled.counts(call).items()}
    inputs = sampled.operands(call) | {"records": records, "used": packing.feature_set(forms.scale.used)}
    outputs = {name: sums.get(name) for name in ("scale", "total", "squares", "products", "batches")}
    return Program("sampled.cuh", constants, inputs, outputs, call.num_rows, call.num_rows * split.blocks)
