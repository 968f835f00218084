"""Each row's own covariances, once its gaps are left out and its noise is added.

All work is on square roots, so that a nearly singular covariance keeps its digits. Arrays have the rows first
and the classes second, and either axis has length 1 where it is shared.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._core import lapack, low_rank
from bayes_jax._core.arrays import as_float, with_rank
from bayes_jax._core.linalg import diagonal, diagonal_matrices
from bayes_jax._core.products import einsum, matmul
from bayes_jax._core.pytree import pytree

Vectors: TypeAlias = Float[Array, "#rows #classes _"]
Chosen: TypeAlias = Int[Array, "rows chosen"] | None
"""The classes that each row needs, or None for all."""


class Seen(NamedTuple):
    """How the rows were observed. Whole rows without noise have None in its place."""

    visible: Bool[Array, "rows d"]
    deviations: Float[Array, "rows d"]
    """Those of independent noise."""
    noise_roots: Float[Array, "rows d sources"] | None
    """Correlated noise has the covariance `root root'`."""


class Conditioned(NamedTuple):
    """The algebra of the visible features' covariance `T`."""

    whiten: Callable[[Vectors], Vectors]
    """Maps residuals, which are 0 where hidden, to vectors that have their Mahalanobis length."""
    solve: Callable[[Vectors], Vectors]
    """Maps those vectors to `T⁻¹ residuals`."""
    predict: Callable[[Vectors], tuple[Vectors, Vectors]]
    """Maps whitened vectors to each hidden feature's expected residual, and the deviation about that."""
    precision_roots: Vectors
    """The square roots of the diagonal of `T⁻¹`."""
    log_dets: Float[Array, "#rows #classes"]
    """`-½ ln |T|`."""


class Conditioner(abc.ABC):
    """Holds what all rows share."""

    @abc.abstractmethod
    def given(self, seen: Seen | None, chosen: Chosen) -> Conditioned: ...

    @property
    def is_costly_to_choose(self) -> bool:
        """Whether each row would have to gather whole matrices."""
        return False


def of_chosen(stack: Any, chosen: Chosen) -> Array:
    """Gives an array that runs over the classes, or that all share, the axes of the rows and the chosen."""
    return stack[None] if chosen is None or len(stack) == 1 else jnp.asarray(stack)[chosen]


@final
@pytree
class DiagonalConditioner(Conditioner):
    deviations: Float[Array, "stack d"]

    def given(self, seen: Seen | None, chosen: Chosen) -> Conditioned:
        deviations = of_chosen(self.deviations, chosen)
        if seen is not None:
            deviations = jnp.hypot(deviations, seen.deviations[:, None])
        logs = jnp.log(deviations)
        return Conditioned(
            lambda residuals: residuals / deviations,
            lambda white: white / deviations,
            lambda white: (jnp.zeros_like(white), deviations),
            1 / deviations,
            -(logs if seen is None else jnp.where(seen.visible[:, None], logs, 0)).sum(axis=-1),
        )


@final
@pytree
class DenseConditioner(Conditioner):
    factors: Float[Array, "stack d d"]
    colorings: Float[Array, "stack d d"]

    @property
    def is_costly_to_choose(self) -> bool:
        return len(self.factors) > 1

    def given(self, seen: Seen | None, chosen: Chosen) -> Conditioned:
        # The covariance of all features, hidden or not, is `roots' roots` plus the independent noise.
        roots = of_chosen(self.colorings, chosen).mT
        if seen is None:
            factors = of_chosen(self.factors, chosen)
        else:
            if seen.noise_roots is not None:
                roots = _stacked(roots, seen.noise_roots.mT[:, None])
            # A hidden feature is replaced by an independent standard normal.
            error_roots = diagonal_matrices(jnp.where(seen.visible, seen.deviations, 1))[:, None]
            kept = _stacked(roots * as_float(seen.visible, roots)[:, None, None], error_roots)
            factors = _inverse_factors(kept)

        def predict(white: Vectors) -> tuple[Vectors, Vectors]:
            assert seen is not None
            basis = matmul(kept, factors.mT)
            columns = _stacked(roots, 0 * error_roots)
            explained = matmul(basis.mT, columns)
            left = jnp.linalg.norm(columns - matmul(basis, explained), axis=-2)
            return einsum("nkij,nki->nkj", explained, white), jnp.hypot(left, seen.deviations[:, None])

        return Conditioned(
            lambda residuals: einsum("nkij,nkj->nki", factors, residuals),
            lambda white: einsum("nkij,nki->nkj", factors, white),
            predict,
            jnp.linalg.norm(factors, axis=-2),
            jnp.log(abs(diagonal(factors))).sum(axis=-1),
        )


def _stacked(top: Float[Array, "#rows #classes _ d"], bottom: Float[Array, "#rows #classes _ d"]) -> Array:
    batch = jnp.broadcast_shapes(top.shape[:2], bottom.shape[:2])
    return jnp.concatenate([jnp.broadcast_to(half, batch + half.shape[2:]) for half in (top, bottom)], axis=2)


@jax.custom_jvp
def _inverse_factors(roots: Float[Array, "*batch n d"]) -> Float[Array, "*batch d d"]:
    """The inverse Cholesky factors of `roots' roots`, up to their rows' signs."""
    return lapack.invert_lower(lapack.qr(roots)[1].mT)


@_inverse_factors.defjvp
def _inverse_factors_jvp(primals: Any, tangents: Any) -> Any:
    factors = _inverse_factors(*primals)
    half = matmul(matmul(factors, primals[0].mT), matmul(tangents[0], factors.mT))
    change = half + half.mT
    return factors, -matmul(jnp.tril(change) - diagonal_matrices(diagonal(change)) / 2, factors)


@final
@pytree
class LowRankConditioner(Conditioner):
    """Conditions a low-rank covariance, with no d x d matrix. `_core/low_rank.py` has the algebra."""

    deviations: Float[Array, "stack d"]
    loadings: Float[Array, "stack d r"]
    """The loadings are whitened by the deviations."""
    basis: Float[Array, "stack n r"]
    inverse_diagonals: Float[Array, "stack d"]

    @staticmethod
    def of(deviations: Float[Array, "stack d"], loadings: Float[Array, "stack d r"]) -> "LowRankConditioner":
        basis = low_rank.orthonormal_basis(loadings)
        return LowRankConditioner(deviations, loadings, basis, _inverse_diagonals(basis))

    @property
    def is_costly_to_choose(self) -> bool:
        return len(self.deviations) > 1

    def given(self, seen: Seen | None, chosen: Chosen) -> Conditioned:
        uncorrelated = DiagonalConditioner(self.deviations).given(seen, chosen)
        scales = uncorrelated.precision_roots
        rank = self.basis.shape[-1]
        loadings = of_chosen(self.loadings, chosen) * (of_chosen(self.deviations, chosen) * scales)[..., None]
        if seen is None:
            basis, diagonals = of_chosen(self.basis, chosen), of_chosen(self.inverse_diagonals, chosen)
        else:
            basis = low_rank.orthonormal_basis(jnp.where(seen.visible[:, None, :, None], loadings, 0))
            diagonals = _inverse_diagonals(basis)

        def project(vectors: Vectors) -> Vectors:
            return vectors - einsum("nkir,nkr->nki", basis, einsum("nkir,nki->nkr", basis, vectors))

        def predict(white: Vectors) -> tuple[Vectors, Vectors]:
            # The last entries of a whitened vector are minus the factors' expected values.
            shifts = -einsum("nkir,nkr->nki", loadings, white[..., -rank:])
            doubt = jnp.square(matmul(loadings, basis[..., -rank:, :])).sum(axis=-1)
            return shifts / scales, jnp.sqrt(1 + doubt) / scales

        return Conditioned(
            # It projects twice, since a row's large part along the loadings multiplies any error there.
            lambda residuals: project(project(jnp.pad(residuals * scales, ((0, 0), (0, 0), (0, rank))))),
            lambda white: white[..., :-rank] * scales,
            predict,
            scales * jnp.sqrt(diagonals),
            uncorrelated.log_dets + jnp.asarray(low_rank.basis_log_dets(basis)),
        )


def _inverse_diagonals(basis: Float[Array, "*batch n r"]) -> Float[Array, "*batch d"]:
    """The diagonal of `(I + G G')⁻¹`, which is 1 less each feature's leverage.

    That cancels where a leverage is near 1. The leverages sum to under `r`, so at most `2 r` are above ½, and
    those are worked out as the squared length of what the projection leaves of a unit vector.
    """
    length, rank = basis.shape[-2:]
    leverages = jnp.square(basis[..., :-rank, :]).sum(axis=-1)
    largest = lax.top_k(lax.stop_gradient(leverages), min(2 * rank, length - rank))[1][..., None]
    is_largest = largest == with_rank(jnp.arange(length, dtype=largest.dtype), largest.ndim)
    left = as_float(is_largest, basis) - matmul(jnp.take_along_axis(basis, largest, axis=-2), basis.mT)
    exact = jnp.where(is_largest, jnp.square(left).sum(axis=-1, keepdims=True), 0).sum(axis=-2)[..., :-rank]
    return jnp.where(exact > 0, exact, 1 - leverages)
