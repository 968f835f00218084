"""The card that kernels are compiled for, and launched on."""

import dataclasses
import functools
import hashlib
import os
import re
from typing import Any, ClassVar

import jax
import numpy as np

from bayes_jax._kernels.cuda import compiler
from bayes_jax._kernels.cuda.program import Program
from bayes_jax._kernels.native import library

VARIABLE = "BAYES_JAX_CUDA_ARCH"
FIRST_WITH_TENSOR_CORES = 80
"""Older cards lack the product of 16 × 16 and 16 × 8 float16s, and copies that run in the background."""


@dataclasses.dataclass(frozen=True)
class Card:
    """The tests override these methods, to run the same kernels on a CPU."""

    platform: ClassVar[str] = "cuda"

    architecture: str | None = None
    """A name such as `"sm_90"` stands for a card that is not here. None stands for this process's cards."""

    @classmethod
    def from_environment(cls) -> "Card":
        return cls(os.environ.get(VARIABLE) or None)

    def is_present(self) -> bool:
        """Whether its kernels can run here, and so be checked."""
        return self.architecture is None or _local_architectures() == [self.architecture]

    def has_tensor_cores(self) -> bool:
        return int(self._architecture().removeprefix("sm_")) >= FIRST_WITH_TENSOR_CORES

    def problem(self) -> str | None:
        """Why no kernel can be compiled or launched."""
        if self.architecture and not re.fullmatch("sm_[0-9]+", self.architecture):
            raise ValueError(
                f"{VARIABLE} must name an architecture, such as sm_90; got {self.architecture!r}."
            )
        if problem := library.why_unusable("CUDA"):
            return problem
        if not library.path_of("cuda").exists():
            return "The launcher of the GPU kernels was not built. It needs Linux."
        if not self.architecture and len(_local_architectures()) != 1:
            return (
                f"The GPU kernels need cards of one kind, and there are {_local_architectures() or 'none'}. "
                f"To compile for a card that is not here, set {VARIABLE}."
            )
        if compiler.find_compiler() is None:
            return "The GPU kernels need NVRTC or nvcc. Install bayes_jax with the extra `cuda`."
        return None

    def describe(self) -> str:
        found: Any = compiler.find_compiler()
        return f"CUDA, {self._architecture()}, {found.name}"

    def image(self, source: str) -> bytes:
        return compiler.machine_code(source, self._architecture())

    def target_name(self) -> str:
        return library.target_name("cuda", "CUDA")

    def launch(self, program: Program) -> dict[str, Any]:
        """Traces the call of the kernel, and gives its outputs by name."""
        image = self.image(program.source())
        outputs = {name: value for name, value in program.outputs.items() if value is not None}
        results = jax.ffi.ffi_call(self.target_name(), list(outputs.values()))(
            *(value for value in program.all_inputs().values() if value is not None),
            image=image,
            digest=hashlib.sha256(image).hexdigest(),
            rows=np.int64(program.rows),
            blocks=np.int64(program.blocks),
            threads=np.int64(program.block.threads),
            shared_bytes=np.int64(program.block.shared_bytes),
        )
        return dict(zip(outputs, results, strict=True))

    def _architecture(self) -> str:
        return self.architecture or _local_architectures()[0]


@functools.cache
def _local_architectures() -> list[str]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
    return sorted({"sm_" + device.compute_capability.replace(".", "") for device in devices})
