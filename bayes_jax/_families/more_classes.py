"""Fits new classes beside a model's own, which are not fitted again."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Shaped

from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core.arrays import AnyArray, is_concrete, namespace
from bayes_jax._families.discrete.more_classes import categories_with_unseen
from bayes_jax._families.registry import family_of
from bayes_jax._fitting.family import CANNOT_EXTEND, NewClasses
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.names import first_few
from bayes_jax._inputs.rows import Features, read_rows
from bayes_jax._models.model import Model, as_rows, check_model, refuse_calibrated
from bayes_jax._models.noisy_classes import noise_by_block
from bayes_jax._models.priors import prior_roots
from bayes_jax._noise.base import NoiseInput
from bayes_jax._sources.training_set import labeled


@fits_collections(in_tasks=False)
def add_classes(
    model: Model,
    x: ArrayInput,
    y: ArrayInput,
    priors: NamedInput | None,
    *,
    shrinkage: NamedInput | str | None = None,
    ddof: ArrayInput = 1,
    smoothing: ArrayInput = 1.0,
    weights: ArrayInput | None = None,
    labels: Iterable[Any] | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Any = None,
) -> Model:
    """The model with the classes in `y` appended, each fitted to its rows. It cannot be traced.

    A tied covariance stays as it is, so with one, a row is enough for a class: a mean from few rows is
    drawn toward those of the old classes. The span of reduced-rank means, the categories and the bins grow
    where a new class lies outside them.

    Args:
        x: rows of the new classes only, with the model's columns.
        y: their labels, none of which may be the model's.
        priors: those of all classes, old and then new, or a dict by label. None makes them equal. A model
            does not keep its count of rows, so they cannot be worked out.
        shrinkage: as in the model's fit, and with its default. Dense and diagonal covariances shrink
            toward the variances of the model's classes.
        smoothing: as in the fit. It pulls Poisson rates toward the mean of all classes, old and new.
        labels: the new classes in the order wanted.
        key: for mixtures.

    The other arguments are those of `fit_gaussian` and `fit_categorical`.

    >>> model = bj.gaussian([[0.0], [4.0]], 1.0, covariance_type="tied_spherical", labels=["a", "b"])
    >>> wider = bj.add_classes(model, [[9.0]], ["c"], [0.4, 0.4, 0.2])
    >>> bj.to_labels(wider, bj.decide(wider, [[3.0], [8.0]])).tolist()
    ['b', 'c']
    """
    check_model(model)
    refuse_calibrated(model, "add_classes", "Pass model.base, and calibrate the result.")
    if not is_concrete(model, x, y, weights, noise, jax.numpy.zeros(())):
        raise ValueError("add_classes changes the model's labels and shapes, so call it outside jit.")
    extenders = [(family := family_of(density)) and family.extend for _, density in model.parts]
    if not all(extenders):
        raise ValueError(CANNOT_EXTEND)
    data = labeled(Features(as_rows(model, x), model.feature_names, None), y, weights, None, labels)
    if known := set(data.labels) & set(model.labels):
        raise ValueError(f"The model already has {first_few(known)}. Drop those with select_classes first.")
    roots = prior_roots(priors, model.labels + data.labels, model.dtype)
    if (categories := categories_with_unseen(model, x, data)) != model.categories:
        data = data._replace(x=read_rows(x, model.feature_names, categories).reshape(data.x.shape))  # type: ignore[union-attr]
    data = data._replace(categories=categories)
    all_priors = np.asarray(model.priors, float), np.asarray(roots, float) ** 2
    noises = noise_by_block(model, noise, x)
    parts = []
    for (columns, density), extend, of_block in zip(model.parts, extenders, noises, strict=True):
        if of_block is not None and density.ellipsoids() is None:
            raise ValueError("A fit takes noise in Gaussian columns only.")
        block = (data if density is model.density else data.select(columns))._replace(
            missing=missing, noise=of_block
        )
        old, new = extend(density, NewClasses(block, shrinkage, ddof, smoothing, key, *all_priors))  # type: ignore[misc]
        parts.append(old.map_classes(_appended, new))
    wider = dataclasses.replace(
        model, prior_roots=roots, labels=model.labels + data.labels, categories=categories
    )
    return wider.with_parts(parts)


def _appended(
    old: Shaped[AnyArray, "old ..."], new: Shaped[AnyArray, "new ..."]
) -> Shaped[AnyArray, "all ..."]:
    return namespace(old).concatenate([old, new.astype(old.dtype)])
