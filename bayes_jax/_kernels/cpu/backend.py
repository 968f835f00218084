"""The back end that calls the native CPU kernels."""

import dataclasses
import math
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np

from bayes_jax._kernels.backend import Backend, Target
from bayes_jax._kernels.batching import with_vmap_rule
from bayes_jax._kernels.cpu.arguments import READERS, arguments
from bayes_jax._kernels.native import library
from bayes_jax._kernels.operands import Call
from bayes_jax._kernels.outputs import result_types, to_result

READABLE = {
    np.dtype(kind)
    for kind in (bool, *np.typecodes["AllInteger"], np.float16, jnp.bfloat16, np.float32, np.float64)
}
MAX_AVX2_ROWS = 16
"""So few rows leave most of an AVX-512 tile empty, and its use slows some processors down for a while."""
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
"""`component_moments` holds, in each lane, a matrix for each component of one class."""


@final
@dataclasses.dataclass(frozen=True)
class NativeCpu(Backend):
    name = "native"
    platform = "cpu"

    instruction_set: str | None = None
    """It is the fastest that the processor has, unless a test asks for another."""

    def why_unavailable(self, target: Target) -> str | None:
        if target.platform != "cpu":
            return f"There are no native kernels for {target.platform}."
        return target.why_not_native() or library.why_unusable("cpu")

    def describe(self) -> str:
        return self._instruction_set()

    def supports(self, call: Call, target: Target) -> bool:
        if call.operation not in READERS or any(leaf.dtype not in READABLE for leaf in jax.tree.leaves(call)):
            return False
        if call.operation == "sparse_sums":
            return True
        features = call.first_operand.shape[1]
        if call.operation == "moments":
            groups = call.parameters
            is_small = math.prod(groups.layout.shape(1, features)) * groups.num_classes <= MAX_SCATTER_VALUES
            is_dense = groups.layout.dense or (call.rows.noise is not None and call.rows.noise.ndim == 3)
            is_narrow = features <= MAX_SCATTER_FEATURES or not is_dense
            return is_small and is_narrow and call.num_rows < 2**31
        if call.operation == "component_moments":
            forms = call.parameters
            sums = math.prod(forms.scale.layout.shape(1, features)) * forms.log_proportions.shape[1]
            is_dense = forms.scale.layout.dense or call.rows.rows.has_correlated_errors
            is_narrow = features <= MAX_SCATTER_FEATURES or not (is_dense or forms.mixing is not None)
            return is_narrow and sums <= MAX_COMPONENT_VALUES and call.num_rows < 2**31
        if _scratch_bytes(call) > max(call.head.memory_budget or USUAL_SCRATCH_BYTES, MIN_SCRATCH_BYTES):
            return False
        if call.operation in ("quadratic_observed", "true_rows") and (
            call.parameters.scale.layout.dense or call.rows.has_correlated_errors
        ):
            # Gaps alone need a matrix of half the size.
            return features <= MAX_FACTORED_FEATURES * (2 if call.rows.errors is None else 1)
        return all(size <= MAX_COUNTED for leaf in jax.tree.leaves(call.parameters) for size in leaf.shape)

    def run(self, call: Call, target: Target) -> Any:
        return with_vmap_rule(self._call)(call)

    def _instruction_set(self) -> str:
        return self.instruction_set or library.installation().instruction_sets[0]

    def _call(self, call: Call) -> Any:
        instruction_set = self._instruction_set()
        # These two sets give the same bits, so a row's answer still does not depend on its batch.
        if not self.instruction_set and instruction_set == "avx512" and call.num_rows <= MAX_AVX2_ROWS:
            instruction_set = "avx2"
        return call_handler(library.target_name(instruction_set, "cpu"), call)


def call_handler(target_name: str, call: Call) -> Any:
    """Hands the operands to a library's handler, which finds them by their names."""
    operands, flags = arguments(call)
    types = result_types(call)
    results = jax.ffi.ffi_call(target_name, list(types.values()))(
        *operands.values(),
        operation=call.operation,
        inputs=" ".join(operands),
        outputs=" ".join(types),
        flags=" ".join(flags),
    )
    return to_result(call, results)


def _scratch_bytes(call: Call) -> int:
    settings = [getattr(call.head, name) for name, is_own in call.head.by_row().items() if is_own]
    values = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves((call.rows, settings)))
    if call.operation == "quadratic_observed" and (loadings := call.parameters.scale.loadings) is not None:
        values += math.prod(loadings.shape[1:]) * FACTORED_ROWS // SCRATCH_ROWS
    return SCRATCH_ROWS * values * call.dtype.itemsize
