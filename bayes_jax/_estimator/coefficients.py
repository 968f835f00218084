"""The hyperplanes of a model whose classes share a covariance, as scikit-learn lays them out."""

import numpy as np
from jaxtyping import Float

from bayes_jax._families.gaussian.density import Gaussian
from bayes_jax._kernels import in_float64
from bayes_jax._models.model import Model


def tied_gaussian(model: Model, subject: str) -> Gaussian:
    """The densities with float64 NumPy leaves and each mean written out, if they share a covariance."""
    with in_float64():
        plain = model.density.as_gaussian()
        is_gaussian = any(part.ellipsoids() for _, part in model.parts)
    if not is_gaussian:
        raise AttributeError(
            f"{subject} Gaussian classes. For counts and categories, use discriminant_coefficients on "
            "model_, and for bins, weight_of_evidence."
        )
    if plain is None or not plain.covariance.tied:
        raise AttributeError(
            f"{subject} a tied covariance_type, one component, and no categorical "
            "columns. For other models, use discriminant_coefficients on model_."
        )
    return plain.widened()


def hyperplanes(model: Model) -> tuple[Float[np.ndarray, "planes d"], Float[np.ndarray, " planes"]]:
    """One for each class; or with two classes one alone, which gives the log-odds of the second."""
    wide = tied_gaussian(model, "coef_ and intercept_ need")
    means = np.asarray(wide.precise_means()) * wide.used
    with np.errstate(divide="ignore"):
        log_priors = 2 * np.log(abs(np.asarray(model.prior_roots)))
    log_priors -= np.logaddexp.reduce(log_priors)
    directions = means
    anchors = means / 2
    if len(means) == 2:
        directions = np.diff(means, axis=0)
        anchors = means.mean(axis=0, keepdims=True)
        log_priors = np.diff(log_priors)
    slopes = wide.covariance.solve(directions)
    return slopes, log_priors - (slopes * anchors).sum(axis=1)
