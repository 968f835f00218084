"""How much memory each fit takes at its peak, so that one that cannot fit is refused before it starts."""

import math

import numpy as np

from bayes_jax._core.memory import require_memory
from bayes_jax._covariance.types import CovarianceType

MOMENTS_COPIES, FIT_COPIES, PREDICTIVE_COPIES, EM_COPIES, MIXTURE_COPIES = 2, 7, 8, 10, 14
"""About how many arrays the size of all the covariances are alive at once."""


def check_size(
    kind: CovarianceType,
    shape: tuple[int, ...],
    copies: int,
    device_dtype: np.dtype | None = None,
    *,
    components: int = 1,
    alternatives: str | None = None,
) -> None:
    """`shape` is `(classes, features)`. Without a `device_dtype`, the work is in float64 on the host."""
    classes, features = shape
    forms = classes * components
    values = max(math.prod(kind.layout.shape(forms, features)), forms * features)
    each = f" with {components:,} components each" * (components > 1)
    require_memory(
        copies * values * np.dtype(device_dtype or np.float64).itemsize,
        f"A {kind.name!r} fit of {classes:,} classes{each} and {features:,} features",
        alternatives or _alternatives(kind, features),
        on_host=device_dtype is None,
    )


def _alternatives(kind: CovarianceType, features: int) -> str:
    if not kind.layout.dense:
        return "Use fewer classes or features."
    names = ["tied_low_rank", "tied_diag"] if kind.tied else ["low_rank", "tied_low_rank", "diag"]
    if not kind.tied and features <= 2**13:
        names.insert(0, "tied")
    listed = ", ".join(map(repr, names[:-1]))
    return f"Use fit_gaussian with covariance_type {listed} or {names[-1]!r}, or fewer features."
