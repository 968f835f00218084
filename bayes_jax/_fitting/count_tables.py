"""What the fits that fill a table of counts share: their smoothing, and the limit of their size."""

import numpy as np
from jaxtyping import Bool, Float

from bayes_jax._core.arrays import AnyArray, widen
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.memory import require_memory
from bayes_jax._inputs.arrays import ArrayInput, as_array


def checked_smoothing(given: ArrayInput) -> tuple[Float[AnyArray, ""], Bool[AnyArray, ""]]:
    """The smoothing, and whether it is valid."""
    smoothing = widen(as_array(given, "smoothing"))
    if smoothing.ndim:
        raise ValueError(f"smoothing must be a scalar; got shape {smoothing.shape}.")
    return smoothing, require(
        (smoothing >= 0) & (smoothing < np.inf),
        lambda: f"smoothing must be finite and 0 or more; got {host_value(smoothing)}.",
    )


TABLE_COPIES = 4
"""A fit of counts holds at least this many arrays the size of its table."""


def check_table_size(classes: int, values: int, device_dtype: np.dtype | None) -> None:
    """Refuses a fit that counts `values` numbers for each class, if the memory cannot hold them."""
    require_memory(
        TABLE_COPIES * classes * values * np.dtype(device_dtype or np.float64).itemsize,
        f"A fit of {values:,} counts for each of {classes:,} classes",
        "Use fewer classes or columns: drop the rarest words, or hash them into fewer columns.",
        on_host=device_dtype is None,
    )
