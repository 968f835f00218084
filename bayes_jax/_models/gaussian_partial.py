"""Exact Gaussian scores of rows with gaps or with Gaussian noise of their own."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayes_jax._core.points import Points
from bayes_jax._kernels.xla.grouping import GROUPS, map_by_size
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._models import row_whitening
from bayes_jax._models.covariance import Structure
from bayes_jax._models.noise import AdditiveNoise
from bayes_jax._models.row_whitening import RowDistances, RowWhitening, Visible
from bayes_jax._models.whitening import DenseWhitening, Whitening


class PartialDistances:
    """Does the work that all rows share; each call measures a tile, whose rows are on the last axis."""

    def __init__(
        self, whitening: Whitening, means: Points, used: Bool[Array, " features"], tied: bool, plan: Plan
    ) -> None:
        self.whitening, self.means, self.used, self.tied, self.plan = whitening, means, used, tied, plan
        self.covariances = whitening.covariances()
        self.gaps = (
            row_whitening.gap_whitening(whitening, plan) if isinstance(whitening, DenseWhitening) else None
        )

    def __call__(
        self, x: Float[Array, "features rows"], visible: Visible, noise: AdditiveNoise | None
    ) -> RowDistances:
        # An ignored column is a standard normal held at 0. Hiding it instead would make every solve larger.
        x = x * self.used[:, None]
        if noise is not None:
            return self._measure(self._through_noise(noise, visible), x, visible)
        if self.gaps is None:
            return self._measure(
                row_whitening.diagonal_whitening(self.covariances[..., None], visible), x, visible
            )
        gaps, largest = self.gaps, len(x) // 2

        def solve(size: int, rows: tuple[Array, Array]) -> RowDistances:
            return self._measure(gaps(size, rows[1]), *rows)

        if self.plan.differentiable or largest <= 2:
            return solve(largest, (x, visible))
        sizes = [2**power for power in range(1, (largest - 1).bit_length())] + [largest]
        return map_by_size(solve, sizes, row_whitening.small_side(visible), (x, visible), self.plan)

    def _measure(
        self, whitening: RowWhitening, x: Float[Array, "features rows"], visible: Visible
    ) -> RowDistances:
        return row_whitening.measure(whitening, self.means, x, visible, self.tied, self.plan)

    def _through_noise(self, noise: AdditiveNoise, visible: Visible) -> RowWhitening:
        spread, rank = noise.spread()
        if rank == 1:
            spread = self.plan.fence_in_order((spread.reshape(-1, len(visible)) * self.used).T[None])
            if self.gaps is None:
                return row_whitening.diagonal_whitening(self.covariances[..., None] + spread, visible)
            spread = jnp.where(jnp.eye(len(visible), dtype=bool)[..., None], spread, 0)
        else:
            spread = spread.reshape(-1, len(visible), len(visible)) * DenseWhitening.outer(self.used)
            spread = self.plan.fence_in_order(jnp.moveaxis(spread, 0, -1))
        covariances = jnp.moveaxis(self.whitening.dense(self.covariances), 0, -1)
        return row_whitening.dense_whitening(covariances[..., None] + spread[:, :, None], visible, self.plan)


def partial_row_values(classes: int, features: int, structure: Structure, noisy: bool, plan: Plan) -> int:
    """Intermediate values per row. Noise may be correlated, so it is taken to need matrices."""
    vectors, stack = classes * features * (8 if structure.tied else 4), 1 if structure.tied else classes
    if plan.fuses(features):
        return 2 * features + classes * (2 + features**2 // 2)
    if noisy:
        return vectors + stack * features**2 * (1 if features <= plan.max_swept_size else 3)
    if structure.rank < 2:
        return vectors
    solving = 2 * vectors + stack * features**2
    return solving if plan.differentiable or features < 6 else solving // GROUPS + 4 * (features + classes)
