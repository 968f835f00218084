"""Fits new Gaussian classes beside those of a model, for `add_classes`."""

import dataclasses
from typing import Any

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

MAX_ROUNDNESS, WIDENING_STEPS = 0.5, 16
"""With far fewer classes than features, this share of the spread of their means is taken as round."""
SPAN_LEVEL = 1e-3
"""A mean that truly lies in the span widens it this often."""


def extend(old: Gaussian | ReducedRankGaussian, new: NewClasses) -> tuple[Density, Density]:
    check_ignored_columns(old.ellipsoids(), new.data)
    if isinstance(old, ReducedRankGaussian):
        columns = _seen_moments(new.data)
        wider, coordinates = _with_wider_span(old, columns, _expected_means(old.ellipsoids(), columns))
        return wider, wider.with_span(wider.basis, coordinates)
    if old.covariance.tied:
        means = np.where(old.used, _expected_means(old, _seen_moments(new.data)), old.means[:1])
        return old, old.with_parameters(rounded(means, old.dtype), old.covariance)
    shrinkage = 0.0 if new.shrinkage is None else new.shrinkage
    if isinstance(covariance := old.covariance, LowRank):
        fitted = new.run(LowRankFitter(covariance.name, shrinkage, new.ddof, covariance.rank)).finish()
    else:
        fitted = _shrunk_toward(old, new, shrinkage)
    check_same_columns(old, fitted, new.data.feature_names)
    return old, fitted


def _expected_means(old: Gaussian, columns: ColumnMoments) -> Float[np.ndarray, "new_classes d"]:
    """Takes each new mean for a draw from the spread of the old ones, seen through the noise of its few rows.

    That spread is shrunk toward a round one. It widens for a mean that lies too far out to be such a draw.
    """
    wide = old.widened()
    used, whiten = wide.used, wide.covariance.whiten
    center = wide.precise_means().mean(axis=0)
    known, offsets = ((means - center) * used for means in (wide.precise_means(), columns.means))
    classes, features = len(known), int(used.sum())
    mixing, lengths, axes = np.linalg.svd(whiten(known), full_matrices=False)
    kept = lengths > 1e-6 * lengths[0]
    if not kept.any():
        return np.asarray(columns.means)
    variances = lengths[kept] ** 2 / (classes - 1)
    roundness = MAX_ROUNDNESS * features / (features + classes)
    # The last entry stands for all the directions that the old means do not span.
    spreads = (1 - roundness) * np.append(variances, 0) + roundness * variances.sum() / features
    white = whiten(offsets)
    along = white @ axes[kept].T
    squares = np.column_stack([along**2, np.maximum((white**2).sum(axis=1) - (along**2).sum(axis=1), 0)])
    noise = (1 / columns.seen[:, used]).mean(axis=1, keepdims=True)
    scales = np.ones_like(noise)
    for _ in range(WIDENING_STEPS):
        scales = np.maximum(
            scales * (squares / (scales * spreads + noise)).sum(axis=1, keepdims=True) / features, 1
        )
    gains = scales * spreads / (scales * spreads + noise)
    directions = (mixing[:, kept] / lengths[kept]).T @ known
    shrunk = gains[:, -1:] * offsets + ((gains[:, :-1] - gains[:, -1:]) * along) @ directions
    return columns.means + (shrunk - offsets)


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
    family: ReducedRankGaussian, columns: ColumnMoments, expected: Float[np.ndarray, "new_classes d"]
) -> tuple[ReducedRankGaussian, Float[np.ndarray, "new_classes rank"]]:
    """Adds a direction for each mean that lies off the span by more than its sampling noise.

    Also gives the coordinates of the point in that span nearest to each `expected` mean, by Mahalanobis
    distance.
    """
    wide = jax.tree.map(widen, unpacked(family))
    used = wide.core.used
    whiten = wide.core.covariance.whiten
    basis = wide.basis
    offsets = (columns.means - wide.core.precise_means()) * used

    def nearest(basis: Float[np.ndarray, "rank d"], offsets: Any) -> Float[np.ndarray, "new_classes rank"]:
        return np.linalg.lstsq(whiten(basis).T, whiten(offsets).T)[0].T

    left = (offsets - nearest(basis, offsets) @ basis) * used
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
    return family.with_span(basis, coordinates), nearest(basis, (expected - wide.core.precise_means()) * used)
