"""The card that kernels are compiled for, and launched on."""

import dataclasses
import functools
import hashlib
from typing import Any, ClassVar

import jax
import numpy as np

from bayes_jax._kernels.cuda import compiler
from bayes_jax._kernels.cuda.program import THREADS, Program
from bayes_jax._kernels.native import library


@dataclasses.dataclass(frozen=True)
class Card:
    """The tests override these methods, to run the same kernels on a CPU."""

    platform: ClassVar[str] = "cuda"

    architecture: str | None = None
    """A name such as `"sm_90"` stands for a card that is not here. None stands for this process's cards."""

    def problem(self) -> str | None:
        """Why no kernel can be compiled or launched."""
        if problem := library.why_unusable("CUDA"):
            return problem
        if not library.path_of("cuda").exists():
            return "The launcher of the GPU kernels was not built. It needs Linux."
        if not self.architecture and len(_local_architectures()) != 1:
            return (
                f"The GPU kernels need cards of one kind, and there are {_local_architectures() or 'none'}."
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
            *(value for value in program.inputs.values() if value is not None),
            image=image,
            digest=hashlib.sha256(image).hexdigest(),
            rows=np.int64(program.rows),
            blocks=np.int64(program.blocks),
            threads=np.int64(THREADS),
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
