"""New models from old, and samples."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from bayes_jax._core.arrays import as_float, cast_floats, in_common_dtype, namespace, nan_unless, widen
from bayes_jax._core.checks import as_count, require
from bayes_jax._core.products import matmul
from bayes_jax._covariance.types import dense_type_like
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.matching import by_name, column_indices
from bayes_jax._models.base import Model, check_model, simplified
from bayes_jax._models.gaussian import Gaussian, assemble
from bayes_jax._models.priors import prior_roots

M = TypeVar("M", bound=Model)


def with_priors(model: M, priors: NamedInput) -> M:
    """The same densities with other priors, `(C,)` or a dict by label. Nothing is recompiled.

    >>> model = bj.gaussian([[0.0], [1.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.with_priors(model, [1.0, 0.0]).priors.tolist()
    [1.0, 0.0]
    """
    check_model(model)
    roots = prior_roots(priors, model.labels, model.dtype)
    return dataclasses.replace(model, prior_roots=roots)  # type: ignore[type-var]


def marginalize(model: M, keep: Sequence[Any] | NamedInput) -> M:
    """The model of the columns in `keep`, in that order, with the others integrated out.

    `keep` holds positions or column names, or is a Boolean mask. It cannot be traced. Integers that
    could be either are refused: floats are always names, and a `jax.Array` always holds positions.

    >>> model = bj.gaussian([[0.0, 5.0]], [[1.0, 4.0]], covariance_type="diag")
    >>> bj.marginalize(model, [1]).covariances.tolist()
    [[4.0]]
    """
    check_model(model)
    return cast(M, model.marginal(column_indices(keep, model.num_features, model.feature_names, "keep")))


def project(model: Model, matrix: ArrayInput) -> Any:
    """The Gaussian or mixture model of `x @ matrix`, for a `(d, k)` matrix with independent columns.

    Its covariance type is `"tied"` if the model's is one of the tied types, and `"full"` otherwise.

    >>> model = bj.gaussian([[1.0, 2.0]], [[1.0, 3.0]], covariance_type="diag")
    >>> summed = bj.project(model, [[1.0], [1.0]])
    >>> summed.means.tolist(), summed.covariances.tolist()
    ([[3.0]], [[[4.0]]])
    """
    model = simplified(model)
    wide = gaussian_components(model, "project").widened()
    matrix = widen(by_name(matrix, "matrix", model.feature_names, None))
    if matrix.ndim != 2 or len(matrix) != model.num_features or not 0 < matrix.shape[1] <= len(matrix):
        raise ValueError(
            f"matrix must have shape ({model.num_features}, k), with k at most that; got {matrix.shape}."
        )
    require(namespace(matrix).isfinite(matrix), "matrix has NaN or infinity.")
    matrix, _ = in_common_dtype(matrix, wide.means)
    covariance = cast_floats(wide.covariance, matrix.dtype)
    projected = assemble(
        matmul(wide.precise_means(), matrix),
        covariance.projected(matrix * as_float(wide.used, matrix)[:, None]),
        None,
        covariance_type=dense_type_like(wide.covariance),
        labels=wide.labels,
        dtype=model.dtype,
        advice=lambda _: "The columns of matrix must be linearly independent.",
    )
    return model.with_components(projected)


def as_gaussian(model: Model, purpose: str, remedy: str) -> Gaussian:
    """The model's Gaussian classes, or an error that says what needs them and what to do instead."""
    model = simplified(model)
    if (gaussian := model.as_gaussian()) is None:
        raise ValueError(f"{purpose} needs Gaussian classes, which this model lacks. {remedy}")
    return gaussian


def gaussian_components(model: Model, purpose: str) -> Gaussian:
    """Like `as_gaussian`, but it also takes a mixture, whose components it gives as classes."""
    model = simplified(model)
    if model.log_proportions() is not None:
        return model.ellipsoids()
    return as_gaussian(model, purpose, "Use fit_gaussian or fit_mixture on its rows, or on a sample.")


def sample(
    model: Model, key: PRNGKeyArray, n: int
) -> tuple[Float[Array, "rows features"], Int32[Array, " rows"]]:
    """Draws `n` rows, and the index of the class that each came from.

    Gaussian rows are differentiable in the means and covariances. An invalid model gives NaN rows.

    >>> model = bj.gaussian([[0.0], [9.0]], 1.0, [0.0, 1.0], covariance_type="tied_spherical")
    >>> x, y = bj.sample(model, jax.random.key(0), 3)
    >>> x.shape, y.tolist()
    ((3, 1), [1, 1, 1])
    """
    check_model(model)
    return _sample(model, key, as_count(n, "n", minimum=0))


@functools.partial(jax.jit, static_argnames="count")
def _sample(
    model: Model, key: PRNGKeyArray, count: int
) -> tuple[Float[Array, "rows features"], Int32[Array, " rows"]]:
    class_key, row_key = jax.random.split(key)
    classes = jax.random.choice(class_key, model.num_classes, (count,), p=model.priors).astype(jnp.int32)
    return nan_unless(model.is_valid(), model.draw(row_key, classes)), classes
