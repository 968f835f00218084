"""The back end that launches the GPU kernels."""

import dataclasses
import warnings
from typing import Any, final

import jax
import numpy as np

from bayes_jax._kernels import operations
from bayes_jax._kernels.backend import Backend, Target
from bayes_jax._kernels.cuda import backward, moments, pairs, sampled, scoring, self_check, sums
from bayes_jax._kernels.cuda.card import Card
from bayes_jax._kernels.cuda.program import C_TYPES, Kernel
from bayes_jax._kernels.native.batching import separate_calls, with_vmap_rule
from bayes_jax._kernels.native.sampled import finish as finish_sampled
from bayes_jax._kernels.operands import PairList
from bayes_jax._kernels.operations import Call, Operation
from bayes_jax._kernels.reference.backend import Reference
from bayes_jax._kernels.xla.backend import Xla

KERNELS: dict[Operation, Kernel] = {
    operations.QUADRATIC: scoring.QUADRATIC,
    operations.QUADRATIC_OBSERVED: scoring.OBSERVED,
    operations.QUADRATIC_SAMPLED: Kernel(
        sampled.supports, lambda call, launch: finish_sampled(call, launch(sampled.program(call)))
    ),
    operations.LINEAR: scoring.LINEAR,
    operations.PAIR_EXPONENTS: pairs.EXPONENTS,
    operations.PAIR_EXPONENTS.vjp: pairs.GRADIENT,
    operations.PAIR_BEST_BETAS: pairs.BEST_BETAS,
    operations.MOMENTS: moments.KERNEL,
    operations.COMPONENT_MOMENTS: Kernel(sums.supports_components, sums.component_moments),
    operations.QUADRATIC.vjp: backward.QUADRATIC,
    operations.QUADRATIC_OBSERVED.vjp: backward.OBSERVED,
    operations.LINEAR.vjp: backward.LINEAR,
    operations.LOOKUP.vjp: backward.LOOKUP,
    operations.MOMENTS.vjp: backward.MOMENTS,
}
MIN_ROWS = 1024
"""Fewer rows do not repay a kernel's compilation."""
MIN_ROWS_TO_FILL = 2**17
"""Fewer rows leave much of a card idle, where XLA spreads out the calls of a `vmap`, or a large model."""
LARGE_MODEL_VALUES = 2**17

_checked: set[Any] = set()
"""The kernels that have agreed with the reference."""
_failures: dict[Card, str] = {}
"""Once one kernel has failed on a card, no more are made for it."""


@final
@dataclasses.dataclass(frozen=True)
class NativeCuda(Backend):
    name = "native"
    platform = "cuda"

    card: Card = dataclasses.field(default_factory=Card)

    def why_unavailable(self, target: Target) -> str | None:
        if target.platform != self.card.platform:
            return f"The GPU kernels do not run on {target.platform}."
        return target.why_not_native() or _failures.get(self.card) or self.card.problem()

    def describe(self) -> str:
        return self.card.describe()

    def is_worthwhile(self, call: Call, target: Target) -> bool:
        calls, rows = separate_calls(call, target.maps)
        is_large = sum(leaf.size for leaf in jax.tree.leaves(call.parameters)) > LARGE_MODEL_VALUES
        # A pair reads two classes, however many there are.
        is_large &= not isinstance(call.rows, PairList)
        return rows >= (MIN_ROWS_TO_FILL if calls > 1 or is_large else MIN_ROWS)

    def supports(self, call: Call, target: Target) -> bool:
        return (
            call.operation in KERNELS
            and call.dtype == np.float32
            and all(leaf.dtype in C_TYPES for leaf in jax.tree.leaves(call))
            and KERNELS[call.operation].supports(call)
            and self._is_trusted(call, target)
        )

    def run(self, call: Call, target: Target) -> Any:
        # A map over settings makes a kernel that `supports` has not seen.
        def checked(call: Call) -> Any:
            if call.num_rows > 0 and self._is_trusted(call, target):
                return self._launch(call)
            return (Xla() if Xla().supports(call, target) else Reference()).run(call, target)

        return with_vmap_rule(checked)(call)

    def _launch(self, call: Call) -> Any:
        return KERNELS[call.operation].run(call, self.card.launch)

    def _is_trusted(self, call: Call, target: Target) -> bool:
        if self.card.architecture or self.card in _failures:
            return self.card not in _failures
        devices = self_check.devices_for(target)
        kernel = (self.card, *devices, self_check.signature(call))
        if kernel not in _checked:
            examples = call.operation.examples(call, np.random.default_rng(0))
            if problem := self_check.disagreement(self._launch, examples, devices, target.platform):
                _failures[self.card] = f"The GPU kernel for {call.operation} failed its check: {problem}."
                warnings.warn(
                    f"{_failures[self.card]} bayes_jax goes on with XLA.", RuntimeWarning, stacklevel=1
                )
                return False
            _checked.add(kernel)
        return True
