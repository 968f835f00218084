"""A model of a table that mixes measurements with categories."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bayes_jax._core.arrays import ArrayInput, PriorsInput
from bayes_jax._fitting.discrete import category_counts, count_fit
from bayes_jax._fitting.em import Schedule
from bayes_jax._fitting.gaussian import gaussian_fit, reported, without_steps
from bayes_jax._fitting.training_set import TrainingSet, training_set
from bayes_jax._inputs.schema import column_indices, pick
from bayes_jax._models.covariance import structure_of
from bayes_jax._models.discrete import Categorical
from bayes_jax._models.independent import join, take_columns


def fit_independent(
    x: ArrayInput,
    y: ArrayInput,
    *,
    categorical: Sequence[Any] | ArrayInput | None = None,
    covariance_type: str = "full",
    shrinkage: ArrayInput | str = 0.0,
    ddof: ArrayInput = 1,
    smoothing: ArrayInput = 1.0,
    num_categories: int | Sequence[int] | None = None,
    priors: PriorsInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
    missing: bool = False,
    noise: Any = None,
    max_steps: int = 500,
    tolerance: ArrayInput = 1e-5,
    return_info: bool = False,
) -> Any:
    """Fits one Gaussian block to the measurements, and one categorical block to the other columns.

    Args:
        categorical: the columns of numbers that hold codes, by position, name or mask. Columns of text,
            Booleans or pandas' `category` are categorical in any case.
        num_categories: one number, or one for each categorical column: first those of `categorical`, in
            its order, and then any others.
        noise: `gaussian_noise` in the Gaussian columns.

    The other arguments are those of `fit_gaussian` and `fit_categorical`.

    Returns:
        An `independent` model. Its blocks are the Gaussian one and then the categorical one, leaving out
        one that has no columns.

    >>> rows = [[1.0, "red"], [2.0, "red"], [1.5, "blue"], [4.0, "blue"]]
    >>> model = bj.fit_independent(rows, ["a", "a", "b", "b"])
    >>> [columns for columns, _ in model.blocks], bj.decide(model, [[3.0, "red"]]).tolist()
    ([(0,), (1,)], [1])
    """
    data = training_set(x, y, weights, num_classes, labels, words=True)
    count = data.x.shape[1]
    coded: tuple[int, ...] = ()
    if categorical is not None and not _is_empty(categorical):
        coded = column_indices(categorical, count, data.feature_names, "categorical")
    coded += tuple(j for j, values in enumerate(data.categories or ()) if values and j not in coded)
    measured = tuple(j for j in range(count) if j not in coded)
    structure_of(covariance_type)
    if isinstance(noise, list | tuple) and noise and all(own is None for own in noise[1:]):
        noise = noise[0]
    if noise is not None and not measured:
        raise ValueError("noise is for Gaussian columns, and there is none.")

    blocks: list[Any] = []
    info = without_steps()
    if measured:
        schedule = Schedule(shrinkage, max_steps, tolerance)
        model, info = gaussian_fit(
            _part(data, measured), covariance_type, ddof, priors, missing, noise, schedule
        )
        blocks.append((measured, model))
    if coded:
        part = _part(data, coded)
        sizes = category_counts(part, num_categories)
        blocks.append((coded, count_fit(Categorical, part, sizes, smoothing, priors, missing)))
    named = [
        (columns, dataclasses.replace(model, feature_names=pick(data.feature_names, columns)))
        for columns, model in blocks
    ]
    return reported(join(named, blocks[0][1].prior_roots, data.feature_names), info, return_info)


def _is_empty(columns: Any) -> bool:
    """An empty list, or a mask that picks nothing."""
    return hasattr(columns, "__len__") and all(column is False or column is np.False_ for column in columns)


def _part(data: TrainingSet, columns: tuple[int, ...]) -> TrainingSet:
    """Unnamed columns are named by their place in the whole row, for error messages."""
    return data._replace(
        x=take_columns(data.x, columns),
        feature_names=pick(data.feature_names, columns) or columns,
        categories=pick(data.categories, columns),
    )
