"""The shape of each class: its axes, the map that makes it round, and its size."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core import lapack
from bayes_jax._core.arrays import as_float, namespace, nan_unless, narrow, safe_log, with_rank
from bayes_jax._core.checks import host_value, refuse_derivatives, require
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree
from bayes_jax._families.gaussian.density import Gaussian
from bayes_jax._families.gaussian.operations import as_gaussian
from bayes_jax._inputs.arrays import ArrayInput, as_array
from bayes_jax._models.model import Model, simplified


@pytree
class PrincipalAxes:
    """What `principal_axes` returns."""

    axes: Float[Array, "classes d d"]
    variances: Float[Array, "classes d"]


def principal_axes(model: Model) -> PrincipalAxes:
    """The eigenvectors and eigenvalues of each class's covariance, or of a Student-t class's scale matrix.

    Returns:
        A record with the falling `.variances` `(C, d)`, and `.axes` `(C, d, d)`, whose columns are the unit
        axes, each with its largest entry positive. They have no derivative.

    >>> model = bj.gaussian([[0.0, 0.0]], [[1.0, 4.0]], covariance_type="diag")
    >>> bj.principal_axes(model).variances.tolist()
    [[4.0, 1.0]]
    """
    axes, deviations, _ = _decomposed(model, "principal_axes")
    return PrincipalAxes(axes, deviations**2)


def whitening(model: Model) -> Float[Array, "classes d d"]:
    """For each class the matrix `A = Q Λ^(-1/2)` of its `principal_axes`, so that `x @ A` has covariance `I`.

    An ignored column gives a column of zeros.

    >>> model = bj.gaussian([[0.0, 0.0]], [[[2.0, 1.0], [1.0, 2.0]]])
    >>> bool(np.allclose(bj.project(model, bj.whitening(model)[0]).covariances, np.eye(2), atol=1e-6))
    True
    """
    return _decomposed(model, "whitening")[2]


def ellipsoid_volume(model: Model, radius: ArrayInput, *, log: bool = False) -> Float[Array, "... classes"]:
    """The volume within a Mahalanobis `radius` of each class's mean, leaving out ignored columns.

    With many features the volume overflows or underflows, and `log=True` gives its logarithm.

    >>> model = bj.gaussian([[0.0, 0.0]], [[1.0, 4.0]], covariance_type="diag")
    >>> print(f"{bj.ellipsoid_volume(model, 1.0)[0]:.4f}")
    6.2832
    """
    core = _gaussian_part(model, "ellipsoid_volume")
    radii = as_array(radius, "radius")
    require(radii >= 0, lambda *at: f"radius must be 0 or more; got {host_value(radii)[at]}.")
    half_dimension = core.used.sum().astype(core.dtype) / 2
    log_radii = safe_log(narrow(radii, core.dtype))[..., None]
    log_ball = half_dimension * (math.log(math.pi) + 2 * log_radii) - lax.lgamma(half_dimension + 1)
    log_dets = jnp.broadcast_to(core.covariance.log_dets(), core.num_classes)
    log_volume = nan_unless(model.is_valid(), log_ball - with_rank(log_dets, log_ball.ndim))
    return log_volume if log else jnp.exp(log_volume)


def _gaussian_part(model: Model, purpose: str) -> Gaussian:
    model = simplified(model)
    if model.density.log_proportions() is None and (gaussians := model.density.ellipsoids()) is not None:
        return gaussians
    return as_gaussian(model, purpose, "Use fit_gaussian on its rows, or on a sample.")


def _decomposed(model: Model, purpose: str) -> tuple[Array, ...]:
    """Returns the axes, the standard deviations along them, and the whitening matrices."""
    message = (
        f"{purpose} has no derivative, as axes jump where variances meet. Factor model.covariances instead."
    )
    wide = refuse_derivatives(message, _gaussian_part(model, purpose)).widened()
    xp = namespace(wide)
    coloring = wide.covariance.dense_colorings()
    coloring = xp.nan_to_num(coloring * as_float(wide.used, coloring)[None, None])
    svd: Any = np.linalg.svd if xp is np else lapack.svd
    axes, deviations, right_vectors = svd(coloring)
    signs = xp.sign(xp.take_along_axis(axes, abs(axes).argmax(axis=1)[:, None], axis=1))
    # Any rotation of the inverse factor whitens exactly, however imprecise the smallest variances are.
    matrices = matmul(wide.covariance.dense_factors().mT, right_vectors.mT) * signs
    return tuple(
        nan_unless(
            model.is_valid(), narrow(xp.broadcast_to(part, (wide.num_classes, *part.shape[1:])), model.dtype)
        )
        for part in (axes * signs, deviations, matrices)
    )
