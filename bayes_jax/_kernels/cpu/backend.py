"""The back end that calls the native CPU kernels."""

import dataclasses
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bayes_jax._kernels.backend import Backend, Target
from bayes_jax._kernels.cpu.arguments import Arguments
from bayes_jax._kernels.cpu.kernels import KERNELS
from bayes_jax._kernels.native import library
from bayes_jax._kernels.native.batching import with_vmap_rule
from bayes_jax._kernels.operations import Call, ResultTypes

READABLE = {
    np.dtype(kind)
    for kind in (bool, *np.typecodes["AllInteger"], np.float16, jnp.bfloat16, np.float32, np.float64)
}
MAX_AVX2_ROWS = 16
"""So few rows leave most of an AVX-512 tile empty, and its use slows some processors down for a while."""


@final
@dataclasses.dataclass(frozen=True)
class NativeCpu(Backend):
    name = "native"
    platform = "cpu"

    instruction_set: str | None = None
    """The fastest that the processor has, unless a test asks for another."""

    def why_unavailable(self, target: Target) -> str | None:
        if target.platform != "cpu":
            return f"There are no native kernels for {target.platform}."
        return target.why_not_native() or library.why_unusable("cpu")

    def describe(self) -> str:
        return self._instruction_set()

    def supports(self, call: Call, target: Target) -> bool:
        is_readable = all(leaf.dtype in READABLE for leaf in jax.tree.leaves(call))
        return is_readable and call.operation in KERNELS and KERNELS[call.operation].supports(call)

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
    """Runs the call's kernel in one library."""

    def launch(job: str, arguments: Arguments, outputs: ResultTypes) -> dict[str, Array]:
        """Hands the operands to the library's handler, which finds them by their names."""
        operands = {name: value for name, value in arguments.operands.items() if value is not None}
        flags = arguments.flags | {"float64": call.dtype == np.float64}
        results = jax.ffi.ffi_call(target_name, list(outputs.values()))(
            *operands.values(),
            operation=job,
            inputs=" ".join(operands),
            outputs=" ".join(outputs),
            flags=" ".join(name for name, is_set in flags.items() if is_set),
        )
        return dict(zip(outputs, results, strict=True))

    return KERNELS[call.operation].run(call, launch)
