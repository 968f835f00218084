"""Projects Gaussian classes, and finds the Gaussians in a model for the calls that need them."""

from bayes_jax._core.arrays import as_float, cast_floats, in_common_dtype, namespace, widen
from bayes_jax._core.checks import require
from bayes_jax._core.products import matmul
from bayes_jax._covariance.checks import Naming
from bayes_jax._covariance.types import dense_type_like
from bayes_jax._families.gaussian.density import Gaussian, assemble, component_labels
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.matching import by_name
from bayes_jax._models.model import Model, simplified


def project(model: Model, matrix: ArrayInput) -> Model:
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
        dense_type_like(wide.covariance),
        Naming(component_labels(model.labels, wide.num_classes), None, model.dtype),
        advice=lambda _: "The columns of matrix must be linearly independent.",
    )
    return Model(model.density.with_components(projected), model.prior_roots, model.labels)


def as_gaussian(model: Model, purpose: str, remedy: str) -> Gaussian:
    """The model's Gaussian classes, or an error that says what needs them and what to do instead."""
    if (gaussian := simplified(model).density.as_gaussian()) is None:
        raise ValueError(f"{purpose} needs Gaussian classes, which this model lacks. {remedy}")
    return gaussian


def gaussian_components(model: Model, purpose: str) -> Gaussian:
    """Like `as_gaussian`, but it also takes a mixture, whose components it gives as classes."""
    density = simplified(model).density
    if density.log_proportions() is not None:
        return density.ellipsoids()
    return as_gaussian(model, purpose, "Use fit_gaussian or fit_mixture on its rows, or on a sample.")
