"""The operations that the CPU kernels serve, and the shapes at which they do."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from bayes_jax._kernels import operations
from bayes_jax._kernels.cpu import arguments, pairs, sampled, sums
from bayes_jax._kernels.cpu.arguments import Arguments, Launch
from bayes_jax._kernels.native import backward
from bayes_jax._kernels.native.sampled import has_known_draws
from bayes_jax._kernels.operations import Call, Operation

SCRATCH_ROWS = 192
"""A thread holds about this many copies of all that one row brings, such as a loss of its own."""
FACTORED_ROWS = 32
"""A thread factors the loadings of this many rows at once."""
MIN_SCRATCH_BYTES, USUAL_SCRATCH_BYTES = 2**22, 2**27
"""A thread may always take the first, and takes the second if there is no `memory_budget`."""
MAX_COUNTED = 2**24 - 1
"""Classes, actions and codes are counted in floats."""
MAX_FACTORED_FEATURES = 256
"""Each lane factors a matrix of its own. With more features, LAPACK's blocked code wins."""
MAX_SCATTER_FEATURES = 128
"""With more features, a dense scatter matrix is a matmul, at which XLA and NumPy are as good."""
MAX_SCATTER_VALUES = 2**24
"""`moments` holds a matrix for each class, even if they are tied."""
MAX_COMPONENT_VALUES = 2**21
"""`component_moments` holds, in each task, a matrix for each component of one class."""


class Kernel(NamedTuple):
    supports: Callable[[Call], bool]
    run: Callable[[Call, Launch], Any]


def one_job(read: Callable[[Call], Arguments]) -> Callable[[Call, Launch], Any]:
    """Runs an operation whose results are the outputs of the job of its name."""
    return lambda call, launch: call.operation.result(
        launch(call.operation.name, read(call), call.result_types())
    )


def _has_room(call: Call, more_values: int = 0) -> bool:
    """Whether a thread's tiles fit in the memory budget."""
    settings = [getattr(call.head, name) for name, is_by_row in call.head.by_row().items() if is_by_row]
    values = more_values + sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves((call.rows, settings)))
    return SCRATCH_ROWS * values * call.dtype.itemsize <= _allowed_bytes(call)


def _allowed_bytes(call: Call) -> int:
    return max(call.head.memory_budget or USUAL_SCRATCH_BYTES, MIN_SCRATCH_BYTES)


def _can_score(call: Call) -> bool:
    sizes = (size for leaf in jax.tree.leaves(call.parameters) for size in leaf.shape)
    return _has_room(call) and all(size <= MAX_COUNTED for size in sizes)


def _can_observe(call: Call) -> bool:
    scale = call.parameters.scale
    if scale.layout.dense or call.rows.has_correlated_errors:
        # Gaps alone need a matrix of half the size.
        most = MAX_FACTORED_FEATURES * (2 if call.rows.errors is None else 1)
        return _has_room(call) and call.rows.x.shape[1] <= most
    loadings = 0 if scale.loadings is None else math.prod(scale.loadings.shape[1:])
    return _can_score(call) and _has_room(call, loadings * FACTORED_ROWS // SCRATCH_ROWS)


def _can_go_back(call: Call) -> bool:
    return _can_score(call) and backward.has_plain_forms(call)


def _can_sample(call: Call) -> bool:
    return has_known_draws(call) and _can_score(call) and sampled.scratch_bytes(call) <= _allowed_bytes(call)


def _can_sum_moments(call: Call) -> bool:
    groups = call.parameters
    features = call.rows.x.shape[1]
    is_small = math.prod(groups.layout.shape(1, features)) * groups.num_classes <= MAX_SCATTER_VALUES
    return (
        is_small and (features <= MAX_SCATTER_FEATURES or not groups.layout.dense) and call.num_rows < 2**31
    )


def _can_sum_components(call: Call) -> bool:
    forms = call.parameters
    features = call.rows.x.shape[1]
    scale = forms.scale
    rows = call.rows.rows
    is_joint = scale.layout.dense or rows.has_correlated_errors or forms.mixing is not None
    values = features ** (1 + is_joint) * (1 if scale.layout.tied else forms.log_proportions.shape[1])
    is_narrow = features <= MAX_FACTORED_FEATURES or not is_joint
    return is_narrow and values <= MAX_COMPONENT_VALUES and call.num_rows < 2**31


KERNELS: dict[Operation, Kernel] = {
    operations.QUADRATIC: Kernel(_can_score, one_job(arguments.quadratic)),
    operations.QUADRATIC_OBSERVED: Kernel(_can_observe, one_job(arguments.observed)),
    operations.QUADRATIC_SAMPLED: Kernel(_can_sample, sampled.run),
    operations.TRUE_ROWS: Kernel(_can_observe, one_job(arguments.quadratic)),
    operations.LINEAR: Kernel(_can_score, one_job(arguments.linear)),
    operations.LOOKUP: Kernel(_can_score, one_job(arguments.lookup)),
    operations.REDUCE: Kernel(_can_score, one_job(arguments.scores)),
    operations.SPARSE_SUMS: Kernel(lambda call: True, one_job(arguments.entries)),
    operations.PAIR_EXPONENTS: Kernel(pairs.supports, one_job(pairs.arguments)),
    operations.PAIR_EXPONENTS.vjp: Kernel(pairs.supports, one_job(pairs.arguments)),
    operations.PAIR_BEST_BETAS: Kernel(pairs.supports, one_job(pairs.arguments)),
    operations.PAIR_UNION: Kernel(pairs.supports, one_job(pairs.arguments)),
    operations.MOMENTS: Kernel(_can_sum_moments, one_job(arguments.members)),
    operations.COMPONENT_MOMENTS: Kernel(_can_sum_components, sums.component_moments),
    operations.QUADRATIC.vjp: Kernel(
        _can_go_back, sums.scoring_backward(arguments.quadratic, sums.forms_backward)
    ),
    operations.QUADRATIC_OBSERVED.vjp: Kernel(
        lambda call: _can_observe(call) and _can_go_back(call),
        sums.scoring_backward(arguments.observed, sums.forms_backward),
    ),
    operations.LINEAR.vjp: Kernel(_can_score, sums.scoring_backward(arguments.linear, sums.linear_backward)),
    operations.LOOKUP.vjp: Kernel(_can_score, sums.scoring_backward(arguments.lookup, sums.lookup_backward)),
    operations.REDUCE.vjp: Kernel(
        lambda call: _can_score(call) and sums.is_fused_head(call),
        sums.scoring_backward(arguments.scores, sums.reduce_backward),
    ),
    operations.MOMENTS.vjp: Kernel(
        lambda call: _can_sum_moments(call) and call.backward.wanted == (backward.X,), sums.moments_backward
    ),
}
