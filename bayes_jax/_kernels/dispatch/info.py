"""A report on the back ends."""

import dataclasses

import jax

from bayes_jax import __version__
from bayes_jax._kernels.backend import Backend, Target
from bayes_jax._kernels.dispatch.choice import backends_for, current_choice


@dataclasses.dataclass(frozen=True, repr=False)
class KernelInfo:
    """What `kernel_info` returns."""

    choice: str
    device: str
    available: tuple[str, ...]
    unavailable: dict[str, str]
    details: dict[str, str]

    def __repr__(self) -> str:
        names = (
            f"{name} ({self.details[name]})" if name in self.details else name for name in self.available
        )
        lines = [
            f"bayes_jax {__version__} with JAX {jax.__version__}",
            f"device: {self.device}",
            f"kernels: {self.choice}",
            f"available, fastest first: {', '.join(names)}",
            *(f"{name} is not available: {reason}" for name, reason in self.unavailable.items()),
        ]
        return "\n".join(lines)


def kernel_info() -> KernelInfo:
    """Tells which kernels `"auto"` can use on the default device, and why not the rest. Print it to read it.

    Returns:
        A record with the current `.choice`; the `.device`; the names of the back ends that are `.available`,
        fastest first; their `.details`, such as the instruction set; and `.unavailable`, a dict from each
        other name to the reason.

    >>> bj.kernel_info().available[-2:]
    ('xla', 'reference')
    """
    device = jax.devices()[0]
    target = Target("cuda" if "cuda" in device.client.platform_version.lower() else device.platform)
    reasons = {backend: backend.why_unavailable(target) for backend in backends_for(target)}
    usable = [backend for backend, reason in reasons.items() if reason is None]
    choice = current_choice()
    return KernelInfo(
        choice.name if isinstance(choice, Backend) else choice,
        device.device_kind,
        tuple(backend.name for backend in usable),
        {backend.name: reason for backend, reason in reasons.items() if reason is not None},
        {backend.name: detail for backend in usable if (detail := backend.describe())},
    )
