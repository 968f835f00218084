"""New models from old, and samples."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from bayes_jax._core.arrays import nan_unless
from bayes_jax._core.checks import as_count
from bayes_jax._inputs.arrays import NamedInput
from bayes_jax._inputs.matching import column_indices
from bayes_jax._models.model import Model, check_model
from bayes_jax._models.priors import prior_roots


def with_priors(model: Model, priors: NamedInput) -> Model:
    """The same densities with other priors, `(C,)` or a dict by label. Nothing is recompiled.

    >>> model = bj.gaussian([[0.0], [1.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.with_priors(model, [1.0, 0.0]).priors.tolist()
    [1.0, 0.0]
    """
    check_model(model)
    roots = prior_roots(priors, model.labels, model.dtype)
    return dataclasses.replace(model, prior_roots=roots)


def marginalize(model: Model, keep: Sequence[Any] | NamedInput) -> Model:
    """The model of the columns in `keep`, in that order, with the others integrated out.

    `keep` holds positions or column names, or is a Boolean mask. It cannot be traced. Integers that
    could be either are refused: floats are always names, and a `jax.Array` always holds positions.

    >>> model = bj.gaussian([[0.0, 5.0]], [[1.0, 4.0]], covariance_type="diag")
    >>> bj.marginalize(model, [1]).covariances.tolist()
    [[4.0]]
    """
    check_model(model)
    return model.marginal(column_indices(keep, model.num_features, model.feature_names, "keep"))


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
    return nan_unless(model.is_valid(), model.density.draw(row_key, classes)), classes
