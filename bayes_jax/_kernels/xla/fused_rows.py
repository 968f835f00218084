"""The accelerators' kernel for few features with gaps or error bars: `row_whitening`, entry by entry."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from bayes_jax._core.arrays import as_float
from bayes_jax._core.products import einsum
from bayes_jax._kernels.operands import Forms
from bayes_jax._kernels.xla.entrywise import BlockCholesky, Entry, Matrix, Vector, entries, times, total
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._kernels.xla.row_whitening import RowDistances, Visible

Masks = list[Bool[Array, "1 rows"]]

MAX_ENTRIES_PER_THREAD = 64
"""With more, one GPU thread for all of a row's classes runs out of registers, so each class gets its own."""


class _RowWhitening(NamedTuple):
    apply: Callable[[Vector], Vector]
    log_dets: Entry


class FusedDistances:
    """Does the work that all rows share. Each call measures a tile, whose rows are on the last axis."""

    def __init__(self, forms: Forms, plan: Plan) -> None:
        scale, layout = forms.scale, forms.scale.layout
        assert scale.covariances is not None
        self.means = forms.means
        self.used = as_float(scale.used, scale.factors)
        self.layout = layout
        self.plan = plan
        self.log_dets = scale.log_dets()[:, None]
        factors = layout.to_dense(scale.factors)
        stacks = factors, layout.to_dense(scale.covariances), einsum("cki,ckj->cij", factors, factors)
        # Tied classes each get a copy: to share a row's factor, the compiler would write it to memory.
        shape = (len(forms.means.high), *factors.shape[1:])
        stacks = lax.optimization_barrier(tuple(jnp.broadcast_to(stack, shape) for stack in stacks))
        self.factor, self.covariance, self.precision = map(entries, stacks)

    def __call__(
        self,
        x: Float[Array, "features rows"],
        visible: Visible,
        noise: Float[Array, "rows features ..."] | None,
    ) -> RowDistances:
        masks = jnp.split(visible, len(x))
        whitening = self._whitening(masks, noise)

        def whiten(differences: Iterable[Entry]) -> Vector:
            return whitening.apply([jnp.where(*pair, 0) for pair in zip(masks, differences, strict=True)])

        def whiten_from(origins: Vector) -> Vector:
            high, low = self.means
            return whiten((high[:, j, None] - origin) + low[:, j, None] for j, origin in enumerate(origins))

        columns = [column[None] * used for column, used in zip(x, self.used, strict=True)]
        whitened = whiten_from(columns)
        log_dets, squared = whitening.log_dets, total(map(jnp.square, whitened))
        if len(squared) * len(x) ** 2 > MAX_ENTRIES_PER_THREAD:
            log_dets, squared = lax.optimization_barrier((log_dets, squared))
        if not self.layout.tied:
            return RowDistances(log_dets, squared, None)
        nearest = self.plan.argmax(-squared[:, None])
        origins = [means[nearest] for means in self.means.high.T]
        steps, to_row = whiten_from(origins), whiten(map(jnp.subtract, columns, origins))
        linear = total(step * (rest - step / 2) for step, rest in zip(steps, to_row, strict=True))
        return RowDistances(log_dets, squared, linear)

    def _whitening(self, visible: Masks, noise: Float[Array, "rows features ..."] | None) -> _RowWhitening:
        if noise is None:
            return self._gap_whitening(visible) if self.layout.dense else _scaling(self.covariance, visible)
        is_correlated = noise.ndim == 3

        def observed(i: int, j: int) -> Entry:
            if is_correlated:
                return self.covariance(i, j) + noise[None, :, i, j] * (self.used[i] * self.used[j])
            return (
                self.covariance(i, j) + noise[None, :, i] * self.used[i] if i == j else self.covariance(i, j)
            )

        if not (is_correlated or self.layout.dense):
            return _scaling(observed, visible)
        factor = BlockCholesky(observed, visible)
        return _RowWhitening(factor.forward, -factor.half_log_det)

    def _gap_whitening(self, visible: Masks) -> _RowWhitening:
        """Works as `gap_whitening` does, but leaves the block in its place."""
        fill = 2 * total(mask.astype(jnp.int32) for mask in visible) >= len(visible)
        in_block = [mask != fill for mask in visible]
        factor = BlockCholesky(
            lambda i, j: jnp.where(fill, self.precision(i, j), self.covariance(i, j)), in_block
        )

        def either(filling: Vector, otherwise: Vector) -> Vector:
            return [jnp.where(fill, *pair) for pair in zip(filling, otherwise, strict=True)]

        def apply(residuals: Vector) -> Vector:
            sources = either(times(self.precision, residuals), residuals)
            halfway = factor.forward([jnp.where(*pair, 0) for pair in zip(in_block, sources, strict=True)])
            filled = list(map(jnp.subtract, residuals, factor.backward(halfway)))
            return either(times(self.factor, filled, lower=True), halfway)

        return _RowWhitening(apply, jnp.where(fill, self.log_dets, 0) - factor.half_log_det)


def _scaling(covariance: Matrix, visible: Masks) -> _RowWhitening:
    scales = [lax.rsqrt(covariance(j, j)) for j in range(len(visible))]
    log_dets = total(jnp.where(mask, jnp.log(scale), 0) for mask, scale in zip(visible, scales, strict=True))
    return _RowWhitening(lambda residuals: list(map(jnp.multiply, residuals, scales)), log_dets)
