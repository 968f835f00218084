"""Where factor analysis starts, how many factors the rows can support, and the floor of the unique variances.

Everything here is in units of each column's own standard deviation, which keeps the fit free of units.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from bayes_jax._core.arrays import AnyArray, as_float, namespace, safe_divide
from bayes_jax._core.linalg import sum_of_squares
from bayes_jax._core.products import matmul
from bayes_jax._families.low_rank.spectrum import first_vectors, leading_pairs

ROWS_PER_FACTOR = 3
"""With no more rows than this for each factor, the unique variances are held at the typical one or above."""
MIN_INFORMATION = 1e-3
"""A step of a unique variance is divided by the share of it that the rows determine, or by this."""
LOWEST_FLOOR = 1e-3
"""However many the rows, a unique variance keeps this share of the typical one."""


class Factors(NamedTuple):
    """A stack of covariances `loadings loadings' + diag(variances)`."""

    loadings: Float[AnyArray, "stack d r"]
    variances: Float[AnyArray, "stack d"]

    def diagonals(self) -> Float[AnyArray, "stack d"]:
        return self.variances + sum_of_squares(self.loadings, -1)

    def times(self, factors: Float[AnyArray, "#stack #d"]) -> "Factors":
        """The covariances after each column's variance is multiplied by its factor."""
        return Factors(self.loadings * factors[..., None] ** 0.5, self.variances * factors)

    def with_rank(self, rank: int) -> "Factors":
        """Adds factors whose loadings are 0."""
        extra = ((0, 0), (0, 0), (0, rank - self.loadings.shape[-1]))
        return self._replace(loadings=namespace(self).pad(self.loadings, extra))


class Start(NamedTuple):
    """Probabilistic principal components (Tipping and Bishop, 1999) of the correlations."""

    loadings: Float[AnyArray, "batch d r"]
    typical: Float[AnyArray, "batch 1"]
    """The share of a column's variance that the components leave, on average."""
    is_kept: Bool[AnyArray, "batch r"]
    """Rows that span `m` dimensions support `m - 1` factors at most. One more would leave no variance."""
    vectors: Float[AnyArray, "batch m k"]


def principal_start(roots: Float[AnyArray, "batch m d"], rank: int, most: Any = np.inf) -> Start:
    """`roots' roots` has 1 or 0 on its diagonal. Each problem gets no more factors than its `most`."""
    xp = namespace(roots)
    rank = min(rank, roots.shape[1])
    values, vectors = leading_pairs(roots, xp.ones_like(roots[:, 0]), first_vectors(roots, rank + 1))
    rounding = 4 * max(roots.shape[1:]) ** 0.5 * float(np.finfo(roots.dtype).eps) * values[:, :1]
    spanned = as_float(values > rounding, values).sum(axis=1, keepdims=True)
    is_kept = xp.arange(1, rank + 1, dtype=values.dtype)[None] <= xp.minimum(spanned - 1, most)
    values = xp.where(is_kept, values[:, :rank], 0)
    columns = as_float((roots != 0).any(axis=1), values).sum(axis=1, keepdims=True)
    left = xp.maximum(columns - values.sum(axis=1, keepdims=True), rounding)
    typical = xp.where(
        columns > 0, safe_divide(left, columns - as_float(is_kept, values).sum(axis=1, keepdims=True)), 1
    )
    return Start(loadings_above(typical, roots, values, vectors[..., :rank]), typical, is_kept, vectors)


def loadings_above(
    level: Any,
    roots: Float[AnyArray, "batch m d"],
    values: Float[AnyArray, "batch r"],
    vectors: Float[AnyArray, "batch m r"],
) -> Float[AnyArray, "batch d r"]:
    """The loadings that explain what the eigenvalues have above the `level` of the unique variances."""
    gains = safe_divide(namespace(values).maximum(values - level, 0), values)
    return matmul(roots.mT, vectors * gains[:, None] ** 0.5)


def floor_ratios(
    dof: Float[AnyArray, "batch columns"], is_kept: Bool[AnyArray, "batch r"]
) -> Float[AnyArray, "batch columns"]:
    """The least unique variance over the typical one.

    With few rows for each factor, maximum likelihood lets the factors pass through single columns, whose
    unique variances collapse (Heywood cases), and it understates the others by `(dof - rank) / dof`. So the
    floor is then the unbiased typical variance. It falls away quickly with more rows.
    """
    xp = namespace(dof, is_kept)
    rank = as_float(is_kept, dof).sum(axis=1, keepdims=True)
    dof = xp.maximum(dof, rank + 1)
    return xp.clip((ROWS_PER_FACTOR * rank / dof) ** 2, LOWEST_FLOOR, 1) * dof / (dof - rank)


def variance_change(
    before: Float[AnyArray, "batch d"], after: Float[AnyArray, "batch d"], typical: Float[AnyArray, "batch 1"]
) -> Float[AnyArray, " batch"]:
    """The largest move of a unique variance, beyond rounding, over its own size or the typical one."""
    xp = namespace(after)
    rounding = 32 * float(np.finfo(after.dtype).eps)
    return ((xp.abs(after - before) - rounding) / xp.maximum(after, typical)).max(axis=1)
