"""The models that are worth trying on a table's measurements. Each family names its own."""

import dataclasses

import numpy as np
from jaxtyping import PRNGKeyArray

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import namespace
from bayes_jax._core.checks import host_value
from bayes_jax._families import FAMILIES
from bayes_jax._families.registry import family_named, name_of
from bayes_jax._fitting.family import Profile
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._inputs.rows import SparseRows
from bayes_jax._sources.training_set import TrainingSet
from bayes_jax._validation.prior_shift import EM_STEPS

CATEGORY_SMOOTHINGS = 10.0, 1.0, 0.1
"""Amounts of smoothing are all that there is to choose for a table with no measurements."""


def default_candidates(
    data: TrainingSet, measured: tuple[int, ...], coded: int, key: PRNGKeyArray
) -> list[Fitter]:
    """For the `measured` columns, beside so many `coded` ones. Without measurements, only a tree is left."""
    if 0 < len(measured) < data.x.shape[1]:
        data = data.select(measured)
    profile = _profile(data.with_labels_on_host(), coded, key)._replace(features=len(measured))
    return [
        fitter
        for name in (FAMILIES if measured else ["tree"])
        for fitter in family_named(name).candidates(profile)
    ]


def _profile(data: TrainingSet, coded: int, key: PRNGKeyArray) -> Profile:
    is_read = np.asarray(data.weights) > 0
    counts = np.bincount(data.classes[is_read])
    counts = counts[counts > 0]
    is_sparse = isinstance(data.x, SparseRows)
    has_noise = data.noise is not None
    if is_sparse:
        values = data.x.canonical().matrix.data
    else:
        x = data.x if kernels.is_on_accelerator(data.x) else host_value(data.x)
        values = namespace(x).where(
            is_read[:, None] & (x == x), x if x.dtype != bool else x.astype(np.int8), 0
        )
    are_counts = not (has_noise or (values < 0).any()) and bool(is_sparse or (values == values.round()).all())
    are_flags = are_counts and not ((values > 0) & (values != 1)).any()
    rows, features = data.x.shape
    passes = EM_STEPS if data.missing or has_noise else 1
    kinds = is_sparse, has_noise, are_counts, are_flags
    return Profile(rows, features, len(counts), int(counts.min()), passes, *kinds, key, coded)


def candidate_name(fitter: Fitter) -> str:
    """The covariance type or the family, and the options that are not the usual ones."""
    options = fitter.options
    usual = {field.name: field.default for field in dataclasses.fields(fitter) if field.repr}
    usual |= {"shrinkage": "auto"}
    title = options.pop("covariance_type", None) or name_of(fitter)
    unusual = (
        name.partition("_")[2] if value is True else f"{name}={value}"
        for name, value in options.items()
        if value != usual.get(name, value)
    )
    return ", ".join([title, *unusual])
