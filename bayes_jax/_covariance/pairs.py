"""The Chernoff function of two Gaussian classes."""

import abc
from collections.abc import Callable
from typing import Any, TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float, Inexact

from bayes_jax._core import lapack
from bayes_jax._core.arrays import Scalar, variation
from bayes_jax._core.chernoff import Pair, Spectrum
from bayes_jax._core.layout import DENSE, Layout
from bayes_jax._core.linalg import diagonal
from bayes_jax._core.logspace import safe_sqrt
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree, static
from bayes_jax._kernels import FactoredPair, column_exponents, scale_columns

ComplexChernoff: TypeAlias = Callable[[Complex[Array, ""], Complex[Array, ""]], Complex[Array, ""]]


class GaussianPair(Pair):
    def common_distance(self) -> Scalar | None:
        """The distance between the means if the classes share their covariance, and otherwise None."""
        return None

    @abc.abstractmethod
    def continuation(self) -> tuple[Spectrum, ComplexChernoff]:
        """A precise spectrum, without derivatives, and a `k` of complex β that has them."""

    @abc.abstractmethod
    def squared_separation(self) -> Scalar:
        """The squared distance between the means, under the mean of the two covariances."""

    @abc.abstractmethod
    def tilt(self, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        """Turns standard normal rows into draws from `p0^β p1^(1-β)`, less the first mean."""


class SpectralPair(GaussianPair):
    """A pair whose spectrum needs no eigenvectors, and so can be differentiated."""

    @abc.abstractmethod
    def spectrum(self) -> Spectrum: ...

    def quick_k(self) -> tuple[Callable[[Scalar], Scalar], int]:
        return self.spectrum().quick_k()

    def k(self, beta: Scalar) -> Scalar:
        return self.spectrum().k(beta, 1 - beta)

    def continuation(self) -> tuple[Spectrum, ComplexChernoff]:
        spectrum = self.spectrum()
        return lax.stop_gradient(spectrum), spectrum.k

    def squared_separation(self) -> Scalar:
        spectrum = self.spectrum()
        return (2 * spectrum.squared_gaps / (1 + spectrum.ratios)).sum()


@final
@pytree
class TiedPair(SpectralPair):
    gap: Float[Array, " d"]
    factor: Float[Array, "..."]
    """The inverse Cholesky factor."""
    coloring: Float[Array, "..."]
    """The inverse of the whitening."""
    layout: Layout = static()

    def common_distance(self) -> Scalar:
        return safe_sqrt(self.squared_separation())

    def spectrum(self) -> Spectrum:
        whitened = self.layout.multiply(self.factor, self.gap)
        return Spectrum(jnp.ones(1, self.gap.dtype), jnp.square(whitened).sum(keepdims=True))

    def tilt(self, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        return (1 - beta) * self.gap[None] + self.layout.multiply(self.coloring, white)


@final
@pytree
class DiagonalPair(SpectralPair):
    gap: Float[Array, " d"]
    scales: Float[Array, "2 d"]
    """Inverse standard deviations."""

    def spectrum(self) -> Spectrum:
        return Spectrum(jnp.square(self.scales[0] / self.scales[1]), jnp.square(self.scales[0] * self.gap))

    def tilt(self, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        pull = (1 - beta) * jnp.square(self.scales[1] / self.scales[0])
        center = pull / (beta + pull) * self.gap
        return center[None] + white * lax.rsqrt(beta + pull)[None] / self.scales[:1]


@final
@pytree
class DensePair(GaussianPair):
    """The algebra of one pair of dense covariances. The bounds of such classes come from the kernels."""

    factored: FactoredPair

    def k(self, beta: Scalar) -> Scalar:
        return self.factored.k(beta)

    def quick_k(self) -> tuple[Callable[[Scalar], Scalar], int]:
        return self.factored.quick_k()

    def squared_separation(self) -> Scalar:
        return self.factored.blend(jnp.asarray(0.5, self.factored.gap.dtype))[0]

    def continuation(self) -> tuple[Spectrum, ComplexChernoff]:
        # `k` is the same in every basis, so the basis needs no derivative, and repeated ratios do no harm.
        ratios, basis = lax.stop_gradient(self.factored).diagonalized()
        gap, roots = matmul(basis, self.factored.gap), matmul(basis, self.factored.colorings)
        first, second = map(variation, matmul(roots, roots.mT))
        spectrum = Spectrum(ratios, lax.stop_gradient(jnp.square(gap)))
        separate_log_dets = _log_det_near_identity(first), _log_det_near_identity(second / ratios[:, None])
        complex_dtype = np.result_type(gap.dtype, np.complex64)
        ratios, log_ratios, gap, first, second, first_log_det, second_log_det = (
            part.astype(complex_dtype)
            for part in (ratios, jnp.log(ratios), gap, first, second, *separate_log_dets)
        )

        def k(beta: Complex[Array, ""], complement: Complex[Array, ""]) -> Complex[Array, ""]:
            blend = complement + beta * ratios
            change = (complement * first + beta * second) / blend[:, None]
            squared_distance = (gap * matmul(_inverse_near_identity(change), gap / blend)).sum()
            mixed_log_det = complement * first_log_det + beta * second_log_det
            constant = (jnp.log(blend) - beta * log_ratios).sum()
            return (
                beta * complement * squared_distance
                + _log_det_near_identity(change)
                - mixed_log_det
                + constant
            ) / 2

        return spectrum, k

    def tilt(self, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        # The QR factor of the stacked roots is the precision's root, without squaring its condition number.
        gap, factors = self.factored.gap, self.factored.factors
        weighted = jnp.sqrt(jnp.stack([beta, 1 - beta]))[:, None, None] * factors
        exponents = column_exponents(factors, DENSE)
        rotation, root = lapack.qr(scale_columns(jnp.concatenate(weighted), exponents))
        center = matmul(matmul(weighted[1], gap), rotation[len(root) :])
        return scale_columns(matmul(center[None] + white, lapack.invert_lower(root.T)), exponents)


@jax.custom_jvp
def _inverse_near_identity(change: Inexact[Array, "d d"]) -> Inexact[Array, "d d"]:
    """`(I + change)⁻¹` for a `variation`. Only the derivatives need any work."""
    return jnp.eye(len(change), dtype=change.dtype) - change


@_inverse_near_identity.defjvp
def _inverse_near_identity_jvp(primals: Any, tangents: Any) -> Any:
    inverse = _inverse_near_identity(*primals)
    return inverse, -matmul(matmul(inverse, tangents[0]), inverse)


@jax.custom_jvp
def _log_det_near_identity(change: Inexact[Array, "d d"]) -> Inexact[Array, ""]:
    """`ln |I + change|` for a `variation`."""
    return diagonal(change).sum()


@_log_det_near_identity.defjvp
def _log_det_near_identity_jvp(primals: Any, tangents: Any) -> Any:
    return _log_det_near_identity(*primals), (_inverse_near_identity(*primals).T * tangents[0]).sum()
