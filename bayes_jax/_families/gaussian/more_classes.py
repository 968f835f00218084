"""Fits new Gaussian classes beside those of a model, for `add_classes`."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Float
from scipy import special

from bayes_jax._core.anchors import unpacked
from bayes_jax._core.arrays import safe_divide, widen
from bayes_jax._core.checks import require
from bayes_jax._core.points import rounded
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._families.gaussian.column_moments import ColumnMoments, wide_column_moments
from bayes_jax._families.gaussian.density import Gaussian, assemble
from bayes_jax._families.gaussian.fitter import GaussianFitter
from bayes_jax._families.gaussian.reduced_rank import ReducedRankGaussian
from bayes_jax._families.gaussian.shrinkage import blend, by_class, shrinkage_amount
from bayes_jax._families.low_rank.fitter import LowRankFitter
from bayes_jax._fitting.family import NewClasses
from bayes_jax._fitting.priors import class_priors
from bayes_jax._inputs.arrays import NamedInput, as_array
from bayes_jax._inputs.names import Names, describe_column
from bayes_jax._models.density import Density
from bayes_jax._sources.source import InMemory
from bayes_jax._sources.training_set import TrainingSet

REMEDY = "Pass shrinkage='auto', which borrows the variances of the model's classes."

SPAN_LEVEL = 1e-3
"""A mean that truly lies in the span widens it this often."""


def extend(old: Gaussian | ReducedRankGaussian, new: NewClasses) -> tuple[Density, Density]:
    check_ignored_columns(old.ellipsoids(), new.data)
    if isinstance(old, ReducedRankGaussian):
        wider, coordinates = _with_wider_span(old, _seen_moments(new.data))
        return wider, wider.with_span(wider.basis, coordinates)
    if old.covariance.tied:
        means = np.where(old.used, _seen_moments(new.data).means, old.means[:1])
        return old, old.with_parameters(rounded(means, old.dtype), old.covariance)
    shrinkage = 0.0 if new.shrinkage is None else new.shrinkage
    if isinstance(covariance := old.covariance, LowRank):
        fitted = new.run(LowRankFitter(covariance.name, shrinkage, new.ddof, covariance.rank)).finish()
    else:
        fitted = _shrunk_toward(old, new, shrinkage)
    check_same_columns(old, fitted, new.data.feature_names)
    return old, fitted


def _shrunk_toward(old: Gaussian, new: NewClasses, shrinkage: NamedInput | str) -> Gaussian:
    """Each new class has its covariance, and the target of shrinkage comes from the old ones."""
    fitter = new.run(GaussianFitter(old.covariance_type, shrinkage, new.ddof))
    moments = jax.tree.map(widen, fitter.moments())
    wide = old.widened()
    layout = moments.layout
    dof = np.maximum(moments.counts - as_array(new.ddof, "ddof"), 0)
    covariances = layout.isolate(safe_divide(moments.scatter, layout.per_matrix(dof)), wide.used, 0.0)
    target = (
        np.average(wide.covariance.variances(), axis=0, weights=new.old_priors, keepdims=True) * wide.used
    )
    shrinkage = by_class(shrinkage, new.data.labels)
    amount = shrinkage_amount(covariances, dof, target, shrinkage, layout, within_em=False)
    return assemble(
        np.where(wide.used, moments.means, wide.means[:1]),
        blend(covariances, layout.from_diagonals(target), amount, layout),
        fitter.kind,
        dataclasses.replace(fitter.schema.naming, dtype=old.dtype),
        advice=lambda _: REMEDY,
    )


def check_same_columns(old: Gaussian, new: Gaussian, names: Names | None) -> None:
    """A column that the model reads must vary in the new classes too."""
    require(
        new.used | ~old.used,
        lambda j: (
            f"The {describe_column(j, names)} is constant in the new rows, and not in the "
            f"model. Add rows in which it varies. {REMEDY * (old.covariance_type != LowRank.names[0])}"
        ),
    )


def check_ignored_columns(gaussians: Gaussian, data: TrainingSet) -> None:
    """The model has no spread to measure a difference by. One in a minority of rows stays ignored."""
    if not (ignored := np.flatnonzero(~np.asarray(gaussians.used))).size:
        return
    constants = np.asarray(gaussians.means)[0, ignored]
    count = len(data.labels)
    data = data.select(tuple(ignored.tolist())).with_labels_on_host()
    votes = np.zeros((count, len(ignored)))
    for piece in data.dense_pieces():
        with np.errstate(over="ignore"):
            x = np.asarray(piece.x).astype(constants.dtype)
        signs = np.where(np.isnan(x), 0, np.where(x == constants, -1, 1))
        np.add.at(votes, piece.classes, signs * np.asarray(piece.weights)[:, None])
    require(
        votes <= 0,
        lambda c, j: (
            f"The model ignores {describe_column(j, data.feature_names)}, which was constant, but class "
            f"{data.labels[c]!r} differs there. To use it, fit all classes again with it in categorical or "
            f"binned of fit_independent. To go on ignoring it, set it to {constants[j]!s} in the new rows."
        ),
    )


def _seen_moments(data: TrainingSet) -> ColumnMoments:
    """Each class's moments of the values seen, in float64. Noise adds nothing to a mean."""
    columns = wide_column_moments(InMemory(data))
    class_priors(columns.counts, None, data.labels, traced=False)
    columns.check_seen(data.labels, data.feature_names)
    return columns


def _with_wider_span(
    family: ReducedRankGaussian, columns: ColumnMoments
) -> tuple[ReducedRankGaussian, Float[np.ndarray, "new_classes rank"]]:
    """Adds a direction for each mean that lies off the span by more than its sampling noise.

    Also gives the coordinates of each mean's nearest point in that span, by Mahalanobis distance.
    """
    wide = jax.tree.map(widen, unpacked(family))
    used = wide.core.used
    whiten = wide.core.covariance.whiten
    basis = wide.basis
    offsets = (columns.means - wide.core.precise_means()) * used

    def nearest(basis: Float[np.ndarray, "rank d"]) -> Float[np.ndarray, "new_classes rank"]:
        return np.linalg.lstsq(whiten(basis).T, whiten(offsets).T)[0].T

    left = (offsets - nearest(basis) @ basis) * used
    white = whiten(left)
    added = []
    mean_variances = (1 / columns.seen[:, used]).sum(axis=1) / max(used.sum(), 1)
    for free in range(used.sum() - np.linalg.matrix_rank(whiten(basis)), 0, -1):
        squares = (white**2).sum(axis=1)
        farthest = np.argmax(squares / mean_variances)
        if squares[farthest] <= mean_variances[farthest] * special.chdtri(free, SPAN_LEVEL):
            break
        direction, white_direction = (part[farthest] / squares[farthest] ** 0.5 for part in (left, white))
        along = (white @ white_direction)[:, None]
        left, white = left - along * direction, white - along * white_direction
        added.append(direction)
    basis = np.vstack([basis, *added])
    coordinates = np.pad(wide.coordinates, ((0, 0), (0, len(added))))
    return family.with_span(basis, coordinates), nearest(basis)
