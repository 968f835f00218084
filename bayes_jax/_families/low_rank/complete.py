"""Factor analysis of rows without gaps or noise.

Given the unique variances `D`, the best loadings come from the leading eigenpairs of `D^-½ S D^-½`. Given
those, EM's new `D` is the diagonal of `S` that they leave. So only `D` is iterated. Its step is lengthened
where the factors lean on a column, as in MacKay's (1992) update of a variance.
"""

from typing import Any, NamedTuple

from jaxtyping import Bool, Float

from bayes_jax._core.arrays import AnyArray, namespace, safe_divide
from bayes_jax._core.linalg import sum_of_squares
from bayes_jax._core.products import matmul
from bayes_jax._families.low_rank.iteration import Limits, State, Update, iterate
from bayes_jax._families.low_rank.spectrum import leading_pairs
from bayes_jax._families.low_rank.start import (
    MIN_INFORMATION,
    Factors,
    floor_ratios,
    loadings_above,
    principal_start,
    variance_change,
)


class Solution(NamedTuple):
    """The fit of a batch of covariances, with the weight of the rows as the divisor."""

    factors: Factors
    change: Float[AnyArray, " batch"]
    steps: Any

    @staticmethod
    def of(factors: Factors, variances: Float[AnyArray, "batch d"], rank: int, state: State) -> "Solution":
        """From `factors` in units of the columns' standard deviations."""
        return Solution(factors.times(variances).with_rank(rank), state.change, state.steps)


class _Correlations(NamedTuple):
    roots: Float[AnyArray, "batch m d"]
    floors: Float[AnyArray, "batch d"]
    """The floors are 1 in a constant column, which makes it a standard normal that no factor touches."""
    typical: Float[AnyArray, "batch 1"]
    is_kept: Bool[AnyArray, "batch r"]

    def update(self, point: Float[AnyArray, "batch d"], extras: Any) -> Update:
        """The point holds the logarithms of the unique variances."""
        xp = namespace(point)
        rank = self.is_kept.shape[1]
        before = xp.maximum(xp.exp(xp.minimum(point, 0)), self.floors)
        values, vectors = leading_pairs(self.roots, 1 / before, extras[0])
        values = xp.where(self.is_kept, xp.maximum(values[:, :rank], 1), 1)
        loadings = loadings_above(1, self.roots, values, vectors[..., :rank])
        step = 1 - sum_of_squares(loadings, -1) - before
        leverages = (
            matmul(loadings**2, safe_divide(xp.ones_like(values), values - 1)[..., None])[..., 0] / before
        )
        after = xp.maximum(
            xp.minimum(before + step / xp.maximum(1 - leverages, MIN_INFORMATION), 1), self.floors
        )
        loss = (xp.log(before) + 1 / before).sum(axis=1) - (values - 1 - xp.log(values)).sum(axis=1)
        return Update(xp.log(after), (vectors, loadings), loss, variance_change(before, after, self.typical))


def fit_complete(
    roots: Float[AnyArray, "batch m d"], dof: Float[AnyArray, " batch"], rank: int, limits: Limits
) -> Solution:
    """Fits the covariances `roots' roots`. It overwrites roots that are a NumPy array."""
    xp = namespace(roots)
    variances = sum_of_squares(roots, 1)
    roots *= safe_divide(xp.ones_like(variances), variances**0.5)[:, None]
    start = principal_start(roots, rank)
    floors = xp.where(
        variances > 0, xp.minimum(floor_ratios(dof[:, None], start.is_kept) * start.typical, 1), 1
    )
    problem = _Correlations(roots, floors, start.typical, start.is_kept)
    state = iterate(
        problem, xp.log(xp.maximum(floors, start.typical)), (start.vectors, start.loadings), limits
    )
    loadings = state.extras[1]
    return Solution.of(
        Factors(loadings, xp.maximum(1 - sum_of_squares(loadings, -1), floors)), variances, rank, state
    )
