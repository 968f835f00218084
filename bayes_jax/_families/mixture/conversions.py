"""The way into the frame that EM works in, and the way back to the rows' own origin and units."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from bayes_jax._core.arrays import (
    AnyArray,
    is_concrete,
    namespace,
    nan_unless,
    narrow,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import host_value
from bayes_jax._core.points import Points
from bayes_jax._core.pytree import pytree
from bayes_jax._covariance.types import CovarianceType
from bayes_jax._families.gaussian.column_moments import ColumnMoments
from bayes_jax._families.mixture.em import State
from bayes_jax._fitting.convergence import FitInfo
from bayes_jax._fitting.frame import Frame
from bayes_jax._inputs.names import Names, first_few
from bayes_jax._models.model import Model


@pytree
class MixtureInfo(FitInfo):
    """What `fit_mixture` adds with `return_info`."""

    log_likelihood: Float[Array, ""] | None = None
    history: Float[Array, " steps"] | None = None


class FittedMixture(NamedTuple):
    proportions: Float[AnyArray, "classes components"]
    means: Float[AnyArray, "forms d"]
    covariances: Float[AnyArray, "stack ..."]
    counts: Float[AnyArray, " classes"]


def choose_frame(
    columns: ColumnMoments, kind: CovarianceType, dtype: np.dtype
) -> tuple[Frame, Float[AnyArray, "classes d"], Float[AnyArray, " d"]]:
    """The frame to work in, with the classes' means and the pooled variances, 0 if constant, in it."""
    xp = namespace(columns)
    is_seen = columns.seen > 0
    least = columns.means.min(axis=0, where=is_seen, initial=np.inf)
    largest = columns.means.max(axis=0, where=is_seen, initial=-np.inf)
    variances = safe_divide(columns.squares.sum(axis=0), columns.seen.sum(axis=0))
    variances = xp.where(variances > 0, variances, (largest - least) ** 2)
    frame = Frame.around(
        xp.clip(0, least, largest), variances, dtype, is_isotropic=kind.kind.feature_axes == 0
    )
    means = xp.where(is_seen, columns.means, ((least + largest) / 2)[None])
    return frame, frame.rows(means), variances * frame.scales * frame.scales


def in_frame(init: Model, frame: Frame, dtype: np.dtype) -> tuple[Array, Points, Array]:
    wide = init.density.ellipsoids().widened()
    means = frame.rows(wide.precise_means())
    layout = wide.covariance.layout
    matrices = wide.covariance.matrices() * layout.outer(frame.scales[None])
    points = Points(narrow(means, dtype), narrow(means - means.astype(dtype).astype(means.dtype), dtype))
    return narrow(init.proportions, dtype), points, narrow(matrices, dtype)


def out_of_frame(
    state: State, frame: Frame, used: Bool[AnyArray, "..."], most: int, kind: CovarianceType
) -> tuple[Float[AnyArray, "..."], Float[AnyArray, "..."], Float[AnyArray, "..."]]:
    """The proportions, means and covariances of the first `most` components of each class."""
    found = jax.tree.map(widen, state.parameters)
    layout = kind.layout
    kept = np.arange(found.proportions.size).reshape(found.proportions.shape)[:, :most].ravel()
    means = (found.means.high + found.means.low)[kept] / frame.scales[None] + frame.origin[None]
    covariances = layout.isolate(found.covariances if kind.tied else found.covariances[kept], used, 0.0)
    return found.proportions[:, :most], means, covariances / layout.outer(frame.scales[None])


def info_of(
    state: State, columns: ColumnMoments, frame: Frame, labels: Names, valid: Bool[AnyArray, ""]
) -> MixtureInfo:
    """The frame's scales change each density by a constant, which is taken back here."""
    dtype = state.objectives.dtype
    weight = columns.counts.sum()
    offset = (columns.seen.sum(axis=0) * namespace(frame).log(frame.scales)).sum()
    log_likelihood, history = (
        narrow(nan_unless(valid, (widen(by_class).sum(axis=-1) + offset) / weight), dtype)
        for by_class in (state.log_likelihoods, state.history)
    )
    cause = None
    if is_concrete(state):
        history = narrow(host_value(history)[: int(state.steps) + 1], dtype)
        if collapsed := [labels[c] for c in np.flatnonzero(host_value(state.has_collapsed))]:
            cause = (
                f"The mixtures of the classes {first_few(collapsed)} collapsed: a component lost all its "
                "rows in one step. Start afresh, with no init and another key or more num_starts."
            )
    converged = (state.is_done & ~state.has_collapsed).all() & valid
    return MixtureInfo(converged, state.steps, cause, log_likelihood, history)
