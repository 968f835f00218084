"""The back end that launches the GPU kernels."""

import collections
import dataclasses
import warnings
from collections.abc import Hashable
from typing import Any, final

import jax
import numpy as np

from bayes_jax._kernels import operations
from bayes_jax._kernels.backend import Backend, Target
from bayes_jax._kernels.cuda import (
    backward,
    blocks,
    moments,
    observed,
    pairs,
    sampled,
    scoring,
    self_check,
    sums,
    tensor,
)
from bayes_jax._kernels.cuda.card import Card
from bayes_jax._kernels.cuda.program import C_TYPES, Kernel
from bayes_jax._kernels.native.batching import separate_calls, with_vmap_rule
from bayes_jax._kernels.native.sampled import finish as finish_sampled
from bayes_jax._kernels.operands import PairList
from bayes_jax._kernels.operations import Call, Operation
from bayes_jax._kernels.reference.backend import Reference
from bayes_jax._kernels.xla.backend import Xla

KERNELS: dict[Operation, list[Kernel]] = {
    operations.QUADRATIC: [tensor.QUADRATIC, scoring.QUADRATIC],
    operations.QUADRATIC_OBSERVED: [observed.SCORES],
    operations.TRUE_ROWS: [observed.TRUE_ROWS],
    operations.QUADRATIC_SAMPLED: [
        Kernel(sampled.supports, lambda call, launch: finish_sampled(call, launch(sampled.program(call))))
    ],
    operations.LINEAR: [scoring.LINEAR],
    operations.LOOKUP: [scoring.LOOKUP],
    operations.BLOCKS: [blocks.KERNEL],
    operations.PAIR_EXPONENTS: [pairs.EXPONENTS],
    operations.PAIR_EXPONENTS.vjp: [pairs.GRADIENT],
    operations.PAIR_BEST_BETAS: [pairs.BEST_BETAS],
    operations.MOMENTS: [moments.KERNEL],
    operations.COMPONENT_MOMENTS: [Kernel(sums.supports_components, sums.component_moments)],
    operations.QUADRATIC.vjp: [backward.QUADRATIC],
    operations.QUADRATIC_OBSERVED.vjp: [backward.OBSERVED],
    operations.LINEAR.vjp: [backward.LINEAR],
    operations.LOOKUP.vjp: [backward.LOOKUP],
    operations.MOMENTS.vjp: [backward.MOMENTS],
}
"""Each operation's kernels. The first that can serve a call gets it."""
MIN_ROWS = 1024
"""Fewer rows do not repay a kernel's compilation."""
MIN_ROWS_TO_FILL = 2**17
"""Fewer rows leave much of a card idle, where XLA spreads out the calls of a `vmap`, or a large model."""
LARGE_MODEL_VALUES = 2**17

_failures: dict[Card, dict[Hashable, str | None]] = collections.defaultdict(dict)
"""What went wrong with each kernel that has been checked on a card, or None if it agreed."""


@final
@dataclasses.dataclass(frozen=True)
class NativeCuda(Backend):
    name = "native"
    platform = "cuda"

    card: Card = dataclasses.field(default_factory=Card.from_environment)
    min_tensor_features: int = tensor.MIN_FEATURES
    """A benchmark moves this, to time the kernels with and without tensor cores side by side."""

    def why_unavailable(self, target: Target) -> str | None:
        if target.platform != self.card.platform:
            return f"The GPU kernels do not run on {target.platform}."
        return target.why_not_native() or self.card.problem()

    def describe(self) -> str:
        return "; ".join([self.card.describe(), *filter(None, _failures[self.card].values())])

    def is_worthwhile(self, call: Call, target: Target) -> bool:
        calls, rows = separate_calls(call, target.maps)
        is_large = sum(leaf.size for leaf in jax.tree.leaves(call.parameters)) > LARGE_MODEL_VALUES
        # A pair reads two classes, however many there are.
        is_large &= not isinstance(call.rows, PairList)
        return rows >= (MIN_ROWS_TO_FILL if calls > 1 or is_large else MIN_ROWS)

    def supports(self, call: Call, target: Target) -> bool:
        return self._kernel(call, target) is not None

    def run(self, call: Call, target: Target) -> Any:
        # A map over settings makes a kernel that `supports` has not seen.
        def checked(call: Call) -> Any:
            if call.num_rows > 0 and (kernel := self._kernel(call, target)):
                return kernel.run(call, self.card.launch)
            return (Xla() if Xla().supports(call, target) else Reference()).run(call, target)

        return with_vmap_rule(checked)(call)

    def _kernel(self, call: Call, target: Target) -> Kernel | None:
        if call.dtype != np.float32 or any(leaf.dtype not in C_TYPES for leaf in jax.tree.leaves(call)):
            return None
        for kernel in KERNELS.get(call.operation, ()):
            can_run = not kernel.needs_tensor_cores or self._takes_tensor_cores(call)
            if can_run and kernel.supports(call) and self._is_trusted(kernel, call, target):
                return kernel
        return None

    def _takes_tensor_cores(self, call: Call) -> bool:
        return self.card.has_tensor_cores() and call.first_operand.shape[1] >= self.min_tensor_features

    def _is_trusted(self, kernel: Kernel, call: Call, target: Target) -> bool:
        if not self.card.is_present():
            return True
        devices = self_check.devices_for(target)
        failures = _failures[self.card]
        key = (kernel, *devices, self_check.signature(call))
        if key not in failures:
            examples = call.operation.examples(call, np.random.default_rng(0))
            problem = self_check.disagreement(
                lambda example: kernel.run(example, self.card.launch), examples, devices, target.platform
            )
            failures[key] = problem and f"a kernel for {call.operation} failed its check: {problem}"
            if problem:
                message = f"On the GPU, {failures[key]}. bayes_jax goes on without that kernel."
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return failures[key] is None
