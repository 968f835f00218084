"""What a family hands over to have sparse rows scored as they are."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import as_float
from bayes_jax._core.poisson import log_factorial
from bayes_jax._core.pytree import pytree, static
from bayes_jax._kernels import Entries, Scores


@pytree
class SparseScorer:
    """A function of sparse rows, with all that it needs from the model worked out beforehand."""

    function: Callable[[Entries, Any], Scores] = static()
    operands: Any
    is_linear: bool = static(default=False)
    """Whether the scores are linear in values of 0 or more, so that several of those may share a cell."""

    def score(self, entries: Entries) -> Scores:
        """Each field is `(rows, classes)`."""
        return self.function(entries, self.operands)


def split_gaps(entries: Entries, dtype: np.dtype, missing: bool) -> tuple[Entries, Entries | None]:
    """The entries with 0 in place of each gap; and, if there may be gaps, with 1 there and 0 elsewhere."""
    values = entries.values.astype(dtype)
    if not missing:
        return entries.with_values(values), None
    is_gap = jnp.isnan(values)
    return entries.with_values(jnp.where(is_gap, 0, values)), entries.with_values(as_float(is_gap, values))


def log_factorials(entries: Entries, num_features: int) -> Float[Array, "rows 1"]:
    """Each row's `Σ ln x!`."""
    x = entries.values
    logs = log_factorial(jnp.where((x > 0) & (x < jnp.inf), x, 0))
    ones = jnp.ones((num_features, 1), x.dtype)
    # `ln x!` is negative for `x` between 0 and 1, which no entry may be.
    above = kernels.sparse_sums(entries.with_values(jnp.where(logs > 0, logs, 0)), ones)
    return above - kernels.sparse_sums(entries.with_values(jnp.where(logs > 0, 0, -logs)), ones)


@pytree
class VisibleSums:
    """Sums a table over the columns that are not gaps, as its total less what the gaps hide.

    That would cancel where the gaps hide nearly all. So each number is split into a coarse part, whose sums
    are exact, and the small rest.
    """

    parts: Float[Array, "features parts"] | None
    """The coarse parts and then the rests. It is None for rows without gaps."""
    totals: Float[Array, "1 parts"]

    def of(self, gaps: Entries | None) -> Float[Array, "#rows sums"]:
        left = self.totals
        if gaps is not None and self.parts is not None:
            left -= kernels.sparse_sums(gaps, self.parts)
        return jnp.add(*jnp.split(left, 2, axis=1))


def visible_sums(table: Float[Array, "features sums"], missing: bool) -> VisibleSums:
    frozen = lax.stop_gradient(table)
    exponents = kernels.exponents_of(abs(frozen).sum(axis=0, keepdims=True)) + 1
    kind = jnp.finfo(table.dtype)
    unit = jnp.maximum(kernels.powers_of_two(exponents, table.dtype) * float(kind.eps), float(kind.tiny))
    coarse = jnp.trunc(frozen / unit) * unit
    parts = jnp.hstack([coarse, table - coarse])
    return VisibleSums(parts if missing else None, parts.sum(axis=0, keepdims=True))
