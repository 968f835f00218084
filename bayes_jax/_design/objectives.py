"""The objectives that a projection or a choice of features minimizes."""

import jax.numpy as jnp

from bayes_jax._bounds.bayes_error import has_exact_error, log_exact_error
from bayes_jax._bounds.pair_batches import FEW_CLASSES
from bayes_jax._bounds.risk_bounds import log_union
from bayes_jax._core.arrays import Scalar
from bayes_jax._design.tied_union import log_tied_union
from bayes_jax._models.chernoff import GaussianClasses
from bayes_jax._models.model import Model

OBJECTIVES = ("bhattacharyya", "chernoff", "bayes_error")
SURROGATE_WEIGHT = 1e-3
"""This much of the surrogate is added to the objective, to break ties where the objective is flat."""


def check_objective(objective: str, model: Model, num_features: int) -> None:
    num_classes = model.num_classes
    if objective not in OBJECTIVES:
        raise ValueError(f"objective must be one of {OBJECTIVES}; got {objective!r}.")
    if num_classes < 2:
        raise ValueError("A model with one class has nothing to separate.")
    if objective == "bayes_error" and model.density.log_proportions() is not None:
        raise ValueError("objective='bayes_error' has no closed form for mixtures. Use a bound.")
    if objective == "bayes_error" and not has_exact_error(num_classes, num_features):
        raise ValueError(
            f"objective='bayes_error' needs two classes; the model has {num_classes}. Use a bound."
        )


def objective_and_surrogate(classes: GaussianClasses, objective: str) -> tuple[Scalar, Scalar]:
    """Returns the logarithms of the objective and of its surrogate, the summed Bhattacharyya bounds.

    Under heavy overlap the best Chernoff bound, and nearly the exact error, is the smaller prior whatever
    the design. The Bhattacharyya bound still has a useful gradient there.
    """
    if classes.count > FEW_CLASSES and (points := classes.whitened_means()) is not None:
        surrogate = log_tied_union(points, classes.log_priors, classes.components)
    else:
        surrogate, _ = log_union(classes, jnp.asarray(0.5, classes.means.dtype))
    if objective == "bhattacharyya":
        return surrogate, surrogate
    return (log_union(classes, None) if objective == "chernoff" else log_exact_error(classes))[0], surrogate
