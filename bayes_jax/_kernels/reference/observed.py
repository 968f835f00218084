"""`quadratic_observed`: gaps and error bars give each row covariances of its own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._core import lapack, low_rank
from bayes_jax._core.arrays import as_float, safe_divide
from bayes_jax._core.linalg import diagonal, diagonal_matrices, outer
from bayes_jax._core.products import einsum, matmul
from bayes_jax._kernels.numerics.radial import LOG_SQRT_2PI, RadialDensity
from bayes_jax._kernels.numerics.sources import orthonormalize, split_sources
from bayes_jax._kernels.numerics.units import log_volume, rows_in_units
from bayes_jax._kernels.operands import Forms, Rows, Scale, Scores

Vectors: TypeAlias = Float[Array, "classes rows _"]
Visible: TypeAlias = Bool[Array, "rows d"]


class _Whitening(NamedTuple):
    """A linear map for each row, under which its visible residuals have their Mahalanobis length."""

    apply: Callable[[Vectors], Vectors]
    """Whitens residuals that are 0 where hidden."""
    log_dets: Float[Array, "stack rows"]
    """`-½ ln |Σ|` of the visible block."""


class Observation(NamedTuple):
    """Clean rows in the units of the forms, and the whitening that each form gives them."""

    x: Float[Array, "rows d"]
    visible: Visible
    whitening: _Whitening
    dimensions: Int[Array, " rows"]
    """How many directions were measured."""
    nan_if_bad: Float[Array, " rows"]
    noise: Float[Array, "rows d ..."] | None
    """The variances or the covariance matrices of the finite errors."""

    def whiten(self, vectors: Float[Array, "#classes #rows d"]) -> Vectors:
        return self.whitening.apply(jnp.where(self.visible[None], vectors, 0))

    def condition(
        self, forms: Forms, *, whole: bool
    ) -> tuple[Float[Array, "forms rows"], Float[Array, "forms rows d"], Float[Array, "stack rows ..."]]:
        """Gives each Gaussian's log-density, and how far from its mean it expects the true row.

        It also gives the covariance that the observation explains: the `whole` matrix, or its diagonal.
        """
        whitened = self.whiten(-forms.means.minus(self.x))
        columns = self._whitened_covariances(forms)
        log_peaks = self.whitening.log_dets - as_float(self.dimensions, self.x)[None] * LOG_SQRT_2PI
        log_densities = log_peaks - jnp.square(whitened).sum(axis=-1) / 2 + self.nan_if_bad[None]
        if columns.ndim == 3:
            return log_densities, columns * whitened, jnp.square(columns)
        explained = einsum("isnk,jsnk->snij" if whole else "isnk,isnk->sni", columns, columns)
        return log_densities, jnp.moveaxis((columns * whitened[None]).sum(axis=-1), 0, -1), explained

    def small_variances(self, forms: Forms) -> Float[Array, "... d"]:
        """Those of the visible features' true values, as `S T⁻¹ Σ`, which does not cancel if S is small."""
        if self.noise is None:
            return jnp.zeros_like(self.x)[None]
        columns = self._whitened_covariances(forms)
        if columns.ndim == 3:
            return columns * self.whiten(self.noise[None])
        noise = self.noise if self.noise.ndim == 3 else diagonal_matrices(self.noise)
        stacked = jnp.broadcast_to(noise[None], (columns.shape[1], *noise.shape))
        return einsum("isnk,isnk->sni", columns, jax.vmap(self.whiten, -1)(stacked))

    def _whitened_covariances(self, forms: Forms) -> Float[Array, "..."]:
        """`(d, stack, rows, _)`, or only the diagonals `(stack, rows, d)` if features stay independent."""
        scale = forms.scale
        assert scale.covariances is not None
        if not scale.layout.dense and (self.noise is None or self.noise.ndim == 2):
            return self.whiten(scale.covariances[:, None])
        return jax.vmap(self.whiten, -1)(scale.layout.to_dense(scale.covariances)[:, None])


def observer(forms: Forms, dtype: np.dtype) -> Callable[[Rows], Observation]:
    scale = forms.scale
    whitening_of_gaps = _gap_whitening(scale) if scale.layout.dense else None
    used = as_float(scale.used, forms.means.high)[None]
    nan_if_invalid = forms.nan_if_invalid()

    def observe(rows: Rows) -> Observation:
        clean, exponents = rows_in_units(rows.cleaned(dtype), scale)
        # An unused column is a standard normal held at 0. Hiding it instead would make every solve larger.
        x = clean.x * used
        visible = clean.visible
        if clean.errors is None and whitening_of_gaps is not None:
            whitening = whitening_of_gaps(visible)
        else:
            whitening = _noisy_whitening(scale, clean.noise, visible)
        log_dets = whitening.log_dets - log_volume(exponents.sum(axis=-1, dtype=jnp.int32), dtype)[None]
        count = (visible & scale.used[None]).sum(axis=-1)
        nan_if_bad = clean.nan_if_bad() + nan_if_invalid
        seen = Observation(x, visible, whitening._replace(log_dets=log_dets), count, nan_if_bad, clean.noise)
        return seen if rows.sources is None else _without_sources(seen, rows.sources, forms)

    return observe


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _following_factors(
    is_dense: bool, factors: Float[Array, "stack ..."], covariances: Float[Array, "stack ..."]
) -> Float[Array, "stack ..."]:
    """The covariances, with the derivative that their factors give them, so that they need none."""
    return covariances


@_following_factors.defjvp
def _following_factors_jvp(is_dense: bool, primals: Any, tangents: Any) -> Any:
    factors = primals[0]
    covariances = _following_factors(is_dense, *primals)
    if not is_dense:
        return covariances, -2 * covariances * (tangents[0] / factors)
    half = matmul(lapack.invert_lower(factors), matmul(tangents[0], covariances))
    return covariances, -(half + half.mT)


def scorer(forms: Forms, dtype: np.dtype, log_outlier_level: Array | None) -> Callable[[Rows], Scores]:
    scale = forms.scale.triangular()
    covariances = _following_factors(scale.layout.dense, scale.factors, scale.covariances)
    forms = dataclasses.replace(forms, scale=dataclasses.replace(scale, covariances=covariances))
    means = forms.means
    observe = observer(forms, dtype)
    density = RadialDensity(forms, log_outlier_level, partial=True)

    def score(rows: Rows) -> Scores:
        seen = observe(rows)
        whitened = seen.whiten(means.minus(seen.x))
        squared = jnp.square(whitened).sum(axis=-1)
        linear = None
        if forms.scale.layout.tied:
            # The distances of a far row all round to one number. Steps from the nearest mean stay apart.
            nearest = lax.argmin(lax.stop_gradient(squared), 0, jnp.int32)
            steps = seen.whiten(means.minus(means.high[nearest]))
            to_row = jnp.take_along_axis(steps - whitened, nearest[None, :, None], axis=0)
            linear = (steps * (to_row - steps / 2)).sum(axis=-1)
        return density.scores(squared, seen.whitening.log_dets, seen.dimensions, linear).plus(
            seen.nan_if_bad[None]
        )

    return score


def _without_sources(seen: Observation, sources: Float[Array, "rows _"], forms: Forms) -> Observation:
    """Solves the least squares of `sources.py`: whitened vectors grow by an entry for each source."""
    assert forms.mixing is not None
    lengths, slacks, log_term = split_sources(sources)
    directions = lengths[..., None] * forms.mixing[None] * as_float(seen.visible, lengths)[:, None]
    stack = (len(forms.scale.factors), *directions.shape)
    whitened = jax.vmap(seen.whiten, 2, 2)(jnp.broadcast_to(directions[None], stack))
    slack_matrices = jnp.broadcast_to(diagonal_matrices(slacks)[None], (*stack[:3], stack[2]))
    basis, heights = orthonormalize(jnp.concatenate([whitened, slack_matrices], axis=-1))

    def apply(residuals: Vectors) -> Vectors:
        def take_out(rest: Vectors, unit: Array) -> tuple[Vectors, None]:
            return rest - unit * (rest * unit).sum(axis=-1, keepdims=True), None

        padded = jnp.pad(seen.whitening.apply(residuals), ((0, 0), (0, 0), (0, stack[2])))
        return lax.scan(take_out, padded, jnp.moveaxis(basis, 2, 0))[0]

    roots = directions * safe_divide(jnp.ones_like(slacks), slacks)[..., None]
    return seen._replace(
        whitening=_Whitening(apply, seen.whitening.log_dets - jnp.log(heights).sum(axis=-1) + log_term[None]),
        dimensions=seen.dimensions - (slacks == 0).sum(axis=-1),
        noise=einsum("nki,nkj->nij", roots, roots),
    )


def _noisy_whitening(scale: Scale, noise: Float[Array, "rows d ..."] | None, visible: Visible) -> _Whitening:
    """Factors the sum of each class's covariance and each row's noise."""
    assert scale.covariances is not None
    used = as_float(scale.used, scale.factors)[None]
    if noise is None or (noise.ndim == 2 and not scale.layout.dense):
        variances = scale.covariances[:, None] + (0 if noise is None else (noise * used)[None])
        inverse_deviations = lax.rsqrt(variances)
        log_dets = jnp.where(visible[None], jnp.log(inverse_deviations), 0).sum(axis=-1)
        diagonal_part = _Whitening(lambda residuals: residuals * inverse_deviations, log_dets)
        if scale.loadings is None:
            return diagonal_part
        shares = jnp.where(visible[None], inverse_deviations / scale.factors[:, None], 0)
        return _with_loadings(diagonal_part, scale.loadings[:, None] * shares[..., None])
    kept = outer(scale.used[None]) & (noise.ndim == 3 or jnp.eye(len(scale.used), dtype=bool)[None])
    noise = jnp.where(kept, noise if noise.ndim == 3 else noise[:, None], 0)
    factors = _factor_block(scale.layout.to_dense(scale.covariances)[:, None] + noise[None], visible)
    return _Whitening(lambda residuals: _solve(lapack.solve_lower, factors, residuals), -_log_dets(factors))


def _with_loadings(diagonal_part: _Whitening, loadings: Float[Array, "stack rows d rank"]) -> _Whitening:
    """The loadings are those that the diagonal part leaves, which differ from row to row."""
    basis = low_rank.orthonormal_basis(loadings)

    def apply(residuals: Vectors) -> Vectors:
        scaled = diagonal_part.apply(residuals)
        if len(basis) == 1:
            return low_rank.whitened(basis[0], scaled.swapaxes(0, 1)).swapaxes(0, 1)
        return low_rank.whitened(basis, scaled[:, :, None])[:, :, 0]

    return _Whitening(apply, diagonal_part.log_dets + jnp.asarray(low_rank.basis_log_dets(basis)))


def _gap_whitening(scale: Scale) -> Callable[[Visible], _Whitening]:
    """Integrates the hidden features out, with a solve of at most half the features.

    With few features visible, it factors their block of the covariance. With few hidden, it factors their
    block of the precision, fills them in with their conditional mean, and whitens the whole row. An error in
    the filled values then matters only to second order.
    """
    assert scale.covariances is not None
    factors = scale.factors
    features = len(scale.used)
    precisions = matmul(factors.mT, factors)
    both = jnp.stack([scale.covariances, precisions], axis=1)
    whole_log_dets = scale.log_dets()[:, None]

    def times(matrices: Float[Array, "stack d d"], vectors: Vectors) -> Vectors:
        return einsum("cnj,cij->cni", vectors, jnp.broadcast_to(matrices, (len(vectors), features, features)))

    def for_rows(visible: Visible) -> _Whitening:
        fill = 2 * visible.sum(axis=1, keepdims=True) >= features
        in_block = visible != fill
        columns = jnp.argsort(~in_block, axis=1)[:, : max(1, features // 2)]
        real = jnp.take_along_axis(in_block, columns, axis=1)
        blocks = both[:, fill.astype(columns.dtype)[..., None], columns[..., None], columns[:, None]]
        roots = _factor_block(blocks, real)
        places = columns[..., None] == jnp.arange(features)[None, None]

        def apply(residuals: Vectors) -> Vectors:
            sources = jnp.where(fill[None], times(precisions, residuals), residuals)
            picked = jnp.where(real[None], jnp.take_along_axis(sources, columns[None], axis=2), 0)
            halfway = _solve(lapack.solve_lower, roots, picked)
            solved = jnp.where(fill[None], _solve(lapack.solve_transposed, roots, halfway), halfway)
            in_place = jnp.where(places[None], solved[..., None], 0).sum(axis=2)
            return jnp.where(fill[None], times(factors, residuals - in_place), in_place)

        return _Whitening(apply, jnp.where(fill.T, whole_log_dets, 0) - _log_dets(roots))

    return for_rows


def _factor_block(
    matrices: Float[Array, "stack rows k k"], kept: Bool[Array, "rows k"]
) -> Float[Array, "stack rows k k"]:
    """The Cholesky factors of the `kept` blocks, with the identity elsewhere."""
    identity = jnp.eye(kept.shape[1], dtype=matrices.dtype)[None, None]
    return lapack.cholesky(jnp.where(outer(kept)[None], matrices, identity))


def _log_dets(factors: Float[Array, "stack rows k k"]) -> Float[Array, "stack rows"]:
    return jnp.log(diagonal(factors)).sum(axis=-1)


def _solve(
    solve: Callable[[Array, Array], Array], factors: Float[Array, "stack rows k k"], vectors: Vectors
) -> Vectors:
    if len(factors) == 1:
        return jnp.moveaxis(solve(factors[0], jnp.moveaxis(vectors, 0, -1)), -1, 0)
    return solve(factors, vectors[..., None])[..., 0]
