"""What each scoring operation hands to the loop over tiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from bayes_jax._kernels.operands import Scores


class Scorer(NamedTuple):
    score: Callable[[Any], Scores]
    """Takes a tile whose row axes are `(blocks, lanes)`, and gives class-major scores."""
    row_values: int
    """The intermediate values that it holds for each row."""
    rounding_error: Float[Array, ""] | None = None
    """The error that its shortcut adds to a typical log-likelihood, or None if it takes no shortcut."""
