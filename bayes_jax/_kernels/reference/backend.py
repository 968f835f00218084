"""Runs the reference of each operation over tiles of rows."""

import dataclasses
import functools
from typing import Any, final

from bayes_jax._kernels.backend import Backend, Target
from bayes_jax._kernels.memory.tiling import map_rows_on
from bayes_jax._kernels.operations import Call


@final
@dataclasses.dataclass(frozen=True)
class Reference(Backend):
    name = "reference"

    def why_unavailable(self, target: Target) -> None:
        return None

    def supports(self, call: Call, target: Target) -> bool:
        return True

    def run(self, call: Call, target: Target) -> Any:
        return call.operation.reference(call, functools.partial(map_rows_on, target.platform))
