"""What a back end provides."""

import abc
from typing import Any, ClassVar, NamedTuple

from bayes_jax._kernels.operands import Call


class Target(NamedTuple):
    """Where a call will run. It is known only when the program is lowered."""

    platform: str
    """`"cpu"`, `"cuda"`, `"rocm"`, `"tpu"` or `"other"`."""
    exported: bool = False
    """An exported program must hold only portable operations."""
    partitioned: bool = False
    """Whether the compiler splits the call across devices, which it can do only with its own operations."""


class Backend(abc.ABC):
    """One way to compute the operations. It must be hashable, and agree with the reference.

    A back end is never differentiated. The dispatcher takes derivatives from the reference.
    """

    name: ClassVar[str]
    """The argument of `kernels` that selects it."""
    min_rows: ClassVar[int] = 0
    """With fewer rows, `"auto"` passes it over."""

    @abc.abstractmethod
    def why_unavailable(self, target: Target) -> str | None:
        """Says why it cannot run on the target at all, or returns None if it can."""

    def describe(self) -> str | None:
        """What `kernel_info` adds to its name."""
        return None

    @abc.abstractmethod
    def supports(self, call: Call, target: Target) -> bool:
        """Whether it serves this operation, with these shapes and dtypes."""

    @abc.abstractmethod
    def run(self, call: Call, target: Target) -> Any:
        """Traces the call, and returns its `Summary`, or the `Statistics` of `moments`."""
