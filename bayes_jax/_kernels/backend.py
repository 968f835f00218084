"""What a back end provides."""

import abc
from typing import Any, ClassVar, NamedTuple

from bayes_jax._kernels.operations import Call


class Map(NamedTuple):
    size: int
    is_mapped: tuple[bool, ...]
    """There is one flag for each leaf of the call."""


class Target(NamedTuple):
    """Where a call will run. It is known only when the program is lowered."""

    platform: str
    """`"cpu"`, `"cuda"`, `"rocm"`, `"tpu"` or `"other"`."""
    exported: bool = False
    """An exported program must hold only portable operations."""
    partitioned: bool = False
    """Whether the compiler splits the call across devices, which it can do only with its own operations."""
    devices: int = 1
    """How many the whole program runs on."""
    maps: tuple[Map, ...] = ()
    """The `vmap`s around the call, innermost first."""

    def why_not_native(self) -> str | None:
        """What rules out a call that XLA cannot see into."""
        if self.exported:
            return "An exported program cannot call native kernels."
        return "XLA would gather sharded rows to call native kernels." if self.partitioned else None


class Backend(abc.ABC):
    """One way to compute the operations. It must be hashable, and agree with the reference.

    A back end is never differentiated. It may serve the `vjp` of an operation, which is one too.
    """

    name: ClassVar[str]
    """The argument of `kernels` that selects it."""
    platform: ClassVar[str | None] = None
    """The platform tells apart back ends of one name. None stands for any."""

    @abc.abstractmethod
    def why_unavailable(self, target: Target) -> str | None:
        """Says why it cannot run on the target at all, or returns None if it can."""

    def describe(self) -> str | None:
        """What `kernel_info` adds to its name."""
        return None

    def is_worthwhile(self, call: Call, target: Target) -> bool:
        """If the call is too small for it, `"auto"` passes it over."""
        return True

    @abc.abstractmethod
    def supports(self, call: Call, target: Target) -> bool:
        """Whether it serves this operation, with these shapes and dtypes."""

    @abc.abstractmethod
    def run(self, call: Call, target: Target) -> Any:
        """Traces the call, and returns what its operation does."""
