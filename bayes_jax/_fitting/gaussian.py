"""Gaussian models from labeled rows."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from bayes_jax._fitting.moments import Moments, summarize
from bayes_jax._fitting.shrinkage import shrink
from bayes_jax._fitting.training_set import class_priors, training_set
from bayes_jax._models.covariance import structure_of
from bayes_jax._models.gaussian import Gaussian
from bayes_jax._models.gaussian_factory import assemble
from bayes_jax._models.schema import as_labels, describe_column
from bayes_jax._numerics.arrays import (
    AnyArray,
    ArrayInput,
    as_array,
    is_concrete,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._numerics.checks import require, shown


def fit_gaussian(
    x: ArrayInput,
    y: ArrayInput,
    *,
    covariance_type: str = "full",
    shrinkage: ArrayInput | str = 0.0,
    ddof: ArrayInput = 1,
    priors: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
) -> Gaussian:
    """Fits a Gaussian to each class. A column that is constant over all rows is ignored.

    Args:
        x: `(..., d)`. A DataFrame's column names become `model.feature_names`.
        y: any labels, whose sorted distinct values become `model.labels`. With `num_classes`, indices.
        covariance_type: as in `gaussian`.
        shrinkage: `s` gives `(1 - s) Σ + s diag(pooled within-class variance)`. `"auto"` picks `s`
            for each class.
        ddof: the divisor is `rows - ddof` for each class, and `rows - C * ddof` when tied.
        priors: the class frequencies by default. They never change a covariance.
        weights: count as repeated rows.
        num_classes: makes the fit work under `jit`, `vmap` and `grad`. There, a class with no rows
            gets prior 0 and pooled parameters.
        labels: the classes in the order wanted, or with `num_classes` a name for each index.

    Raises:
        ValueError: naming the class or column that cannot be fitted, and the remedy. Under tracing
            the model is invalid instead.

    >>> model = bj.fit_gaussian([[0.0], [2.0], [7.0], [11.0]], ["low", "low", "high", "high"])
    >>> model.labels, model.means.tolist()
    (('high', 'low'), [[9.0], [1.0]])
    """
    data = training_set(x, y, weights, num_classes, labels)
    statistics = summarize(data, structure_of(covariance_type))
    return gaussian_from_moments(
        statistics, shrinkage=shrinkage, ddof=ddof, priors=priors, labels=data.labels
    )


def gaussian_from_moments(
    moments: Moments,
    *,
    shrinkage: ArrayInput | str = 0.0,
    ddof: ArrayInput = 1,
    priors: ArrayInput | None = None,
    labels: Iterable[Any] | None = None,
) -> Gaussian:
    """The model that `fit_gaussian` gives for the rows behind `moments`. It has the same arguments.

    >>> bj.gaussian_from_moments(bj.moments([[0.0], [4.0]], [0, 0], 1), ddof=0).covariances.tolist()
    [[[4.0]]]
    """
    if not isinstance(moments, Moments) or moments.counts.ndim != 1:
        raise ValueError("Expected one result of moments or merge_moments. Map over a stack with jax.vmap.")
    valid = require(as_array(ddof, "ddof") >= 0, "ddof must be 0 or more.")
    known_to = moments.scatter.dtype
    if is_concrete(moments):
        moments = jax.tree.map(widen, moments)
    structure, names = structure_of(moments.covariance_type), as_labels(labels, len(moments.counts))
    counts, scatter, xp = moments.counts, moments.scatter, namespace(moments, ddof)
    require(
        xp.isfinite(moments.means).all() & xp.isfinite(scatter).all(),
        "The rows or weights have NaN or infinity.",
    )
    priors = class_priors(counts, priors, names, traced=not is_concrete(moments, shrinkage, priors, ddof))

    class_dof = xp.maximum(counts - ddof, 0)
    dof = class_dof.sum(keepdims=True) if structure.tied else class_dof
    per_matrix = (-1,) + (1,) * (scatter.ndim - 1)
    valid &= require(
        (dof > 0) | (structure.form.diagonals(scatter) == 0).all(axis=-1),
        "A class's weights sum to no more than ddof. They count as repeated rows: "
        "scale them up, or pass ddof=0.",
    )
    valid &= require(
        class_dof.sum() > 0,
        "No class has more rows than ddof, so there is no spread to fit or for shrinkage to borrow.",
    )
    pooled = safe_divide(scatter.sum(axis=0), class_dof.sum())
    covariances = safe_divide(scatter, dof.reshape(per_matrix))
    if not structure.tied:
        covariances = xp.where((counts == 0).reshape(per_matrix), pooled, covariances)
    covariances = shrink(covariances, dof, structure.form.diagonals(pooled[None])[0], shrinkage, structure)
    return assemble(
        nan_unless(valid, _means_of_all_classes(moments)),
        covariances,
        priors,
        structure=structure,
        labels=names,
        dtype=jax.dtypes.canonicalize_dtype(moments.dtype),
        feature_names=moments.feature_names,
        known_to=known_to,
        advice=lambda index: _advice(moments, index),
    )


def _means_of_all_classes(moments: Moments) -> Float[AnyArray, "classes d"]:
    """A class with no rows gets the overall mean, taken so that a constant column stays exactly constant."""
    counts, means, xp = moments.counts[:, None], moments.means, namespace(moments)
    pivot = means[xp.argmax(counts)]
    return xp.where(
        counts == 0, pivot + safe_divide((counts * (means - pivot)).sum(axis=0), counts.sum()), means
    )


def _advice(moments: Moments, index: int) -> str:
    """Why a fitted covariance is singular, and what to do."""
    structure, moments = structure_of(moments.covariance_type), jax.tree.map(shown, moments)
    rows = moments.counts.sum() if structure.tied else moments.counts[index]
    variances = structure.form.diagonals(moments.scatter)
    constant = np.flatnonzero((variances[index] == 0) & variances.any(axis=0))
    cause = f"It comes from {rows:g} row{'s' * bool(rows != 1)} against {moments.means.shape[1]} features"
    if constant.size and rows > 1:
        cause += f", and {describe_column(int(constant[0]), moments.feature_names)} is constant in them"
    return f"{cause}. Pass shrinkage='auto' or a larger shrinkage, or use a simpler covariance_type."
