"""`quadratic_observed`, tuned."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.arrays import as_float, nan_unless
from bayes_jax._core.linalg import outer
from bayes_jax._kernels.numerics.radial import RadialDensity
from bayes_jax._kernels.numerics.units import log_volume, rows_in_units
from bayes_jax._kernels.operands import Forms, Rows, Scores
from bayes_jax._kernels.operations import Call
from bayes_jax._kernels.xla import row_whitening
from bayes_jax._kernels.xla.fused_rows import FusedDistances
from bayes_jax._kernels.xla.grouping import GROUPS, map_by_size
from bayes_jax._kernels.xla.plans import GPU, Plan
from bayes_jax._kernels.xla.row_whitening import RowDistances, RowWhitening, Visible
from bayes_jax._kernels.xla.scorer import Scorer


def scorer(call: Call, plan: Plan) -> Scorer:
    forms: Forms = call.parameters
    features = len(forms.scale.used)
    density = RadialDensity(forms, call.head.log_outlier_level, partial=True)
    measure = FusedDistances(forms, plan) if plan.fuses(features) else _Distances(forms, plan)
    nan_if_invalid = forms.nan_if_invalid()

    def score(rows: Rows) -> Scores:
        if plan == GPU and not plan.fuses(features):
            # Without this barrier, the transposes below make XLA copy all the rows to another layout.
            rows = dataclasses.replace(rows, x=lax.optimization_barrier(rows.x.ravel()).reshape(rows.x.shape))
        clean, exponents = rows_in_units(rows.cleaned(call.head.dtype), forms.scale)
        row_shape = rows.x.shape[:2]
        x, visible = (plan.fence(part.reshape(-1, features).T) for part in (clean.x, clean.visible))
        noise = None if clean.noise is None else lax.collapse(clean.noise, 0, 2)
        found = jax.tree.map(lambda part: part.reshape(len(part), *row_shape), measure(x, visible, noise))
        counted = clean.visible & forms.scale.used[None, None]
        count, exponent, faults = plan.sum_features(counted, exponents, ~clean.good)
        log_dets = found.log_dets - log_volume(exponent, call.head.dtype)[None]
        scores = density.scores(found.squared, log_dets, count, found.linear)
        if forms.df is not None:
            scores = dataclasses.replace(scores, relative=plan.fence_scores(scores.relative))
        return scores.plus(nan_unless(faults == 0, nan_if_invalid)[None])

    return Scorer(score, _row_values(forms, call.rows.errors, plan))


class _Distances:
    """Does the work that all rows share. Each call measures a tile, whose rows are on the last axis."""

    def __init__(self, forms: Forms, plan: Plan) -> None:
        assert forms.scale.covariances is not None
        self.layout = forms.scale.layout
        self.covariances = forms.scale.covariances
        self.used = as_float(forms.scale.used, self.covariances)
        self.plan = plan
        self.measure = functools.partial(row_whitening.measure, forms.means, self.layout.tied, plan)
        self.gaps = row_whitening.gap_whitening(forms.scale, plan) if self.layout.dense else None

    def __call__(
        self,
        x: Float[Array, "features rows"],
        visible: Visible,
        noise: Float[Array, "rows features ..."] | None,
    ) -> RowDistances:
        x = x * self.used[:, None]
        if noise is not None:
            return self.measure(self._noisy_whitening(noise, visible), x, visible)
        if self.gaps is None:
            return self.measure(
                row_whitening.diagonal_whitening(self.covariances[..., None], visible), x, visible
            )
        gaps, largest = self.gaps, len(x) // 2

        def solve(size: int, rows: tuple[Array, Array]) -> RowDistances:
            return self.measure(gaps(size, rows[1]), *rows)

        if largest <= 2:
            return solve(largest, (x, visible))
        sizes = [2**power for power in range(1, (largest - 1).bit_length())] + [largest]
        return map_by_size(solve, sizes, row_whitening.solve_size(visible), (x, visible), self.plan)

    def _noisy_whitening(self, noise: Float[Array, "rows features ..."], visible: Visible) -> RowWhitening:
        if noise.ndim == 2:
            noise = self.plan.fence((noise * self.used[None]).T[None])
            if not self.layout.dense:
                return row_whitening.diagonal_whitening(self.covariances[..., None] + noise, visible)
            noise = jnp.where(jnp.eye(len(visible), dtype=bool)[..., None], noise, 0)
        else:
            noise = self.plan.fence(jnp.moveaxis(noise * outer(self.used[None]), 0, -1))
        covariances = jnp.moveaxis(self.layout.to_dense(self.covariances), 0, -1)
        return row_whitening.dense_whitening(covariances[..., None] + noise[:, :, None], visible, self.plan)


def _row_values(forms: Forms, errors: Array | None, plan: Plan) -> int:
    (classes, features), layout = forms.means.high.shape, forms.scale.layout
    vectors = classes * features * (8 if layout.tied else 4)
    matrices = len(forms.scale.factors) * features**2
    noise = 0 if errors is None else 2 * math.prod(errors.shape[1:])
    if plan.fuses(features):
        return noise + 2 * features + classes * (2 + features**2 // 2)
    if not layout.dense and (errors is None or errors.ndim == 2):
        return noise + vectors
    if errors is not None:
        return noise + vectors + matrices * (1 if features <= plan.max_swept_size else 3)
    solving = 2 * vectors + matrices
    return solving if features < 6 else solving // GROUPS + 4 * (features + classes)
