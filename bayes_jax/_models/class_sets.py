"""Takes classes out of a model."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayes_jax._core.arrays import is_concrete, nan_unless
from bayes_jax._core.checks import require
from bayes_jax._inputs.names import as_names, first_few
from bayes_jax._models.model import Model, check_model, refuse_calibrated


def select_classes(model: Model, labels: Iterable[Any]) -> Model:
    """The model of the classes with these `labels`, in that order, with their priors scaled to sum to 1.

    Nothing is refitted, so a shared covariance stays as it is. It can be traced, with static labels.

    >>> model = bj.bernoulli([[0.1], [0.5], [0.9]], [0.2, 0.2, 0.6], labels=["a", "b", "c"])
    >>> kept = bj.select_classes(model, ["c", "a"])
    >>> kept.labels, np.asarray(kept.priors, float).round(2).tolist()
    (('c', 'a'), [0.75, 0.25])
    """
    check_model(model)
    refuse_calibrated(model, "select_classes", "Pass model.base, and calibrate the result.")
    if not isinstance(labels, Iterable) or not is_concrete(labels := _listed(labels)):
        raise ValueError(
            f"labels must be a sequence of the model's labels, and static under jit; got {labels!r}."
        )
    place = {label: index for index, label in enumerate(model.labels)}
    names = as_names(labels, None, "labels")
    if not names or any(name not in place for name in names):
        raise ValueError(
            f"labels must be one or more of {first_few(model.labels)}; "
            f"got {first_few(name for name in names if name not in place)}."
        )
    if any(isinstance(name, bool) != isinstance(model.labels[place[name]], bool) for name in names):
        raise ValueError("labels must list the classes to keep. It cannot be a mask.")
    index = np.array([place[name] for name in names])
    roots = model.prior_roots[index]
    valid = require((roots != 0).any(), "Every class in labels has the prior 0. Call with_priors first.")
    names = tuple(model.labels[kept] for kept in index)
    density = model.density.map_classes(lambda leaf: leaf[index])
    roots = nan_unless(valid & model.is_valid(), roots)
    return dataclasses.replace(model, density=density, prior_roots=roots, labels=names)


def _listed(labels: Any) -> Any:
    """A JAX array comes to the host whole, and not one label at a time."""
    return labels.tolist() if isinstance(labels, jnp.ndarray) and is_concrete(labels) else labels
