"""When EM stops, and what it says of how it ended."""

import warnings

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from bayes_jax._core.arrays import is_concrete
from bayes_jax._core.pytree import pytree, static

MAX_STEPS = 500
"""The default limit on the steps of EM."""

TOLERANCE = 1e-5
"""By default, EM stops when no parameter moves by more than this many standard deviations."""


@pytree
class FitInfo:
    """What `fit_gaussian` adds with `return_info`."""

    converged: Bool[Array, ""]
    steps: Int32[Array, ""]
    cause: str | None = static(default=None)
    """Why EM did not converge, if more steps are not the remedy."""


def merge_info(a: FitInfo | None, b: FitInfo | None) -> FitInfo | None:
    """Two runs of EM have converged if both have, and count the steps of the longer."""
    if a is None or b is None:
        return a or b
    return FitInfo(a.converged & b.converged, jnp.maximum(a.steps, b.steps), a.cause or b.cause)


def warn_unless_converged(info: FitInfo | None) -> None:
    """Call this from a helper of a public function. The warning points at that function's caller."""
    if info is not None and is_concrete(info) and not info.converged:
        warnings.warn(
            info.cause or f"EM did not converge in {info.steps} steps. Raise max_steps or tolerance.",
            RuntimeWarning,
            stacklevel=5,
        )
