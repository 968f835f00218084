"""The hyperplanes of a model whose classes share a covariance, as scikit-learn lays them out."""

import numpy as np
from jaxtyping import Float

from bayes_jax._models.base import Model
from bayes_jax._models.gaussian import Gaussian


def hyperplanes(model: Model) -> tuple[Float[np.ndarray, "planes d"], Float[np.ndarray, " planes"]]:
    """One for each class; or with two classes one alone, which gives the log-odds of the second."""
    if not isinstance(model, Gaussian) or not model.covariance.tied:
        raise AttributeError(
            "coef_ and intercept_ need a tied covariance_type, one component, and no categorical "
            "columns. For other models, use discriminant_coefficients on model_."
        )
    wide = model.widened()
    means, layout = np.asarray(wide.precise_means()), wide.covariance.layout
    factor = layout.isolate(wide.covariance.factors(), wide.used, 0.0)[0]
    with np.errstate(divide="ignore"):
        log_priors = 2 * np.log(abs(np.asarray(wide.prior_roots)))
    log_priors -= np.logaddexp.reduce(log_priors)
    directions, anchors = means, means / 2
    if len(means) == 2:
        directions, anchors = np.diff(means, axis=0), means.mean(axis=0, keepdims=True)
        log_priors = np.diff(log_priors)
    slopes = directions @ factor.T @ factor if layout.dense else directions * factor**2
    return slopes, log_priors - (slopes * anchors).sum(axis=1)
