"""The fit of mixtures behind the interface that the estimator and the command line drive."""

import dataclasses
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import (
    AnyArray,
    default_float,
    is_concrete,
    namespace,
    nan_unless,
    narrow,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import as_count, host_value, require
from bayes_jax._core.points import Points
from bayes_jax._core.pytree import pytree
from bayes_jax._covariance.types import CovarianceType, covariance_type_of
from bayes_jax._fitting.accumulator import MAX_STEPS, TOLERANCE, Accumulator
from bayes_jax._fitting.column_moments import ColumnMoments, column_moments
from bayes_jax._fitting.em import FitInfo
from bayes_jax._fitting.frame import Frame
from bayes_jax._fitting.mixture.em import Problem, State
from bayes_jax._fitting.mixture.sample import Sampler
from bayes_jax._fitting.mixture.search import CANDIDATES, PADDED_SIZES, Setting, best_of_starts, choose_counts
from bayes_jax._fitting.observed_rows import Pieces, Source
from bayes_jax._fitting.training_set import TrainingSet, class_priors
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import Names, first_few
from bayes_jax._models.base import check_model
from bayes_jax._models.mixture import GaussianMixture, assemble_mixture

MIXTURE_TOLERANCE = 1e-2
"""Overlapping components creep for hundreds of further steps, which gain next to nothing."""
SAMPLE_ROWS, MAX_CLASS_SAMPLE, MIN_ROWS_PER_SEED = 2**16, 4096, 32
"""The seeds come from a sample of about this many rows in all, within these limits for each class."""
REMEDY = "Pass shrinkage='auto' or a larger shrinkage, or use fewer components."


@pytree
class MixtureInfo(FitInfo):
    """What `fit_mixture` adds with `return_info`."""

    log_likelihood: Float[Array, ""] | None = None
    history: Float[Array, " steps"] | None = None


class _Fitted(NamedTuple):
    proportions: Float[AnyArray, "classes components"]
    means: Float[AnyArray, "forms d"]
    covariances: Float[AnyArray, "stack ..."]
    class_weights: Float[AnyArray, " classes"]
    labels: Names
    feature_names: Names | None
    dtype: np.dtype


@final
@dataclasses.dataclass(frozen=True, eq=False)
class MixtureAccumulator(Accumulator[GaussianMixture]):
    """It has the options of `fit_mixture`. Each step reads all rows, so they must come in one update."""

    num_components: int | NamedInput | str
    key: PRNGKeyArray
    covariance_type: str = "full"
    shrinkage: NamedInput | str = "auto"
    num_starts: int = 1
    init: GaussianMixture | None = None
    max_steps: int = MAX_STEPS
    tolerance: ArrayInput | None = None
    _: dataclasses.KW_ONLY
    fitted: _Fitted | None = None
    info: MixtureInfo | None = None

    def __post_init__(self) -> None:
        covariance_type_of(self.covariance_type)  # Refuses an unknown type before any rows are read.

    def update(self, data: TrainingSet) -> Self:
        return self.update_from(lambda: [data])

    def merge(self, other: "MixtureAccumulator") -> Self:
        if self.fitted is not None and other.fitted is not None:
            raise ValueError("Mixtures do not merge: their components differ. Fit all the rows at once.")
        return (
            self if other.fitted is None else dataclasses.replace(self, fitted=other.fitted, info=other.info)
        )

    def update_from(self, source: Source) -> Self:
        """Fits the rows that `source` can yield again for each step."""
        kind, data = covariance_type_of(self.covariance_type), next(iter(source()))
        labels, dtype = data.labels, data.dtype
        counts, max_steps = self._counts(data), as_count(self.max_steps, "max_steps")
        num_starts, shrinkage = as_count(self.num_starts, "num_starts"), self._shrinkage(labels, dtype)
        is_eager = is_concrete(
            data[:3], data.noise, self.key, shrinkage, self.init, self.tolerance, jnp.zeros(())
        )
        if counts is None and not is_eager:
            raise ValueError("num_components='auto' decides shapes, so it cannot be traced. Pass a number.")
        wide = np.dtype(np.float64) if is_eager and kernels.has_float64() else dtype
        with jax.enable_x64(wide == np.float64 or default_float() == np.float64):
            columns = column_moments(
                Pieces(source, wide, is_eager=is_eager), len(labels) + data.has_unlabeled
            )
            columns = jax.tree.map(widen, columns)
        labeled = columns.of_classes(slice(len(labels)))
        valid = (
            labeled.check_seen(labels, data.feature_names) & namespace(columns).isfinite(columns.means).all()
        )
        valid &= require(labeled.counts.sum() > 0, "There are no rows to fit.")
        frame, means, variances = _frame(columns, kind, dtype)

        pieces = Pieces(source, dtype, is_eager=is_eager, frame=frame, numbered=True)
        most = CANDIDATES[-1] if counts is None else int(counts.max())
        size = max(min(SAMPLE_ROWS // len(labels), MAX_CLASS_SAMPLE), MIN_ROWS_PER_SEED * most)
        size = size if pieces.only is None else min(size, len(pieces.only.x))
        sample_key, seed_key = jax.random.split(self.key)
        sample = pieces.sum(Sampler(len(columns.counts), size + 1), sample_key, kind.layout)
        problem = Problem(
            None,  # type: ignore[arg-type]
            jnp.asarray(variances > 0),
            narrow(labeled.counts, dtype),
            self._tolerance(most, len(labels), dtype),
            jnp.ones(len(labels), bool),
            kind,
            shrinkage is None,
            data.has_unlabeled,
        )
        setting = Setting(
            problem, sample, narrow(means[: len(labels)], dtype), narrow(variances, dtype), shrinkage
        )
        if counts is None:
            counts = choose_counts(pieces, setting, seed_key, max_steps)
            most = next(size for size in PADDED_SIZES if size >= counts.max())
        init = None if self.init is None else _in_frame(self.init, frame, dtype)
        state = best_of_starts(
            pieces, setting, seed_key, counts, most, num_starts=num_starts, max_steps=max_steps, init=init
        )
        valid &= require(
            ~jnp.isnan(state.objectives),
            lambda c: (
                f"A component{'' if problem.is_joint else f' of class {labels[c]!r}'} is singular. {REMEDY}"
            ),
        )
        fitted = _out_of_frame(state, frame, variances > 0, int(counts.max()), kind)
        weights = widen(state.parameters.frequencies) if data.has_unlabeled else labeled.counts
        found = _Fitted(
            fitted[0], nan_unless(valid, fitted[1]), fitted[2], weights, labels, data.feature_names, dtype
        )
        return self.merge(dataclasses.replace(self, fitted=found, info=_info(state, columns, frame, valid)))

    def finish(self, priors: NamedInput | None = None) -> GaussianMixture:
        if self.fitted is None:
            raise ValueError("There are no rows to fit.")
        proportions, means, covariances, weights, labels, feature_names, dtype = self.fitted
        return assemble_mixture(
            proportions,
            means,
            covariances,
            class_priors(weights, priors, labels, traced=not is_concrete(means, priors)),
            covariance_type=covariance_type_of(self.covariance_type),
            labels=labels,
            dtype=dtype,
            feature_names=feature_names,
            given_dtype=dtype,
            may_be_constant=True,
            advice=lambda _: REMEDY,
        )

    def _counts(self, data: TrainingSet) -> Int[np.ndarray, " classes"] | None:
        """Each class's number of components, or None for "auto"."""
        given, classes = self.num_components, len(data.labels)
        if isinstance(given, str):
            if given != "auto" or self.init is not None:
                raise ValueError(f"num_components must be integers, or 'auto' without init; got {given!r}.")
            return None
        if not is_concrete(given):
            raise ValueError("num_components must be integers, and static under jit.")
        listed = np.asarray(by_name(given, "num_components", data.labels))
        if listed.shape not in ((), (classes,)):
            raise ValueError(f"num_components must be one number, or one for each of {classes} classes.")
        counts = np.array(
            [as_count(own, "num_components") for own in np.broadcast_to(listed, classes).tolist()]
        )
        if self.init is not None:
            self._check_init(self.init, data, int(counts.max()))
        return counts

    def _check_init(self, init: Any, data: TrainingSet, most: int) -> None:
        check_model(init)
        if init.log_proportions() is None or self.num_starts != 1:
            raise ValueError("init must be a model from gaussian_mixture or fit_mixture, with num_starts=1.")
        names = init.feature_names or data.feature_names or ()
        for what, theirs, ours in (
            ("labels", first_few(init.labels), first_few(data.labels)),
            ("num_components", init.num_components, most),
            ("covariance_type", init.covariance_type, self.covariance_type),
            ("numbers of features", init.num_features, data.x.shape[1]),
            ("columns", list(names), list(data.feature_names or names)),
        ):
            if theirs != ours:
                raise ValueError(f"init and this fit have different {what}: {theirs} and {ours}.")

    def _shrinkage(self, labels: Names, dtype: np.dtype) -> Float[Array, " #classes"] | None:
        if isinstance(self.shrinkage, str):
            if self.shrinkage != "auto":
                raise ValueError(
                    f"shrinkage must be a number from 0 to 1, or 'auto'; got {self.shrinkage!r}."
                )
            return None
        amount = widen(by_name(self.shrinkage, "shrinkage", labels))
        if amount.shape not in ((), (len(labels),)):
            raise ValueError(f"shrinkage must be a scalar, or one for each class; got shape {amount.shape}.")
        valid = require((amount >= 0) & (amount <= 1), "shrinkage must be from 0 to 1.")
        return narrow(nan_unless(valid, amount).reshape(-1), dtype)

    def _tolerance(self, most: int, classes: int, dtype: np.dtype) -> Float[Array, " classes"]:
        default = TOLERANCE if most == 1 else MIXTURE_TOLERANCE
        tolerance = widen(as_array(default if self.tolerance is None else self.tolerance, "tolerance"))
        require((tolerance >= 0) & (tolerance.ndim == 0), "tolerance must be a number, 0 or more.")
        return narrow(namespace(tolerance).broadcast_to(tolerance, (classes,)), dtype)


def _frame(
    columns: ColumnMoments, kind: CovarianceType, dtype: np.dtype
) -> tuple[Frame, Float[AnyArray, "classes d"], Float[AnyArray, " d"]]:
    """The frame to work in, with the classes' means and the pooled variances, 0 if constant, in it."""
    xp, is_seen = namespace(columns), columns.seen > 0
    least = columns.means.min(axis=0, where=is_seen, initial=np.inf)
    largest = columns.means.max(axis=0, where=is_seen, initial=-np.inf)
    variances = safe_divide(columns.squares.sum(axis=0), columns.seen.sum(axis=0))
    variances = xp.where(variances > 0, variances, (largest - least) ** 2)
    frame = Frame.around(
        xp.clip(0, least, largest), variances, dtype, is_isotropic=kind.kind.feature_axes == 0
    )
    means = xp.where(is_seen, columns.means, ((least + largest) / 2)[None])
    return frame, frame.rows(means), variances * frame.scales * frame.scales


def _in_frame(init: GaussianMixture, frame: Frame, dtype: np.dtype) -> tuple[Array, Points, Array]:
    wide = init.ellipsoids().widened()
    means, layout = frame.rows(wide.precise_means()), wide.covariance.layout
    matrices = wide.covariance.matrices() * layout.outer(frame.scales[None])
    points = Points(narrow(means, dtype), narrow(means - means.astype(dtype).astype(means.dtype), dtype))
    return narrow(init.proportions, dtype), points, narrow(matrices, dtype)


def _out_of_frame(
    state: State, frame: Frame, used: Any, most: int, kind: CovarianceType
) -> tuple[Any, Any, Any]:
    """The proportions, means and covariances of the first `most` components of each class."""
    found, layout = jax.tree.map(widen, state.parameters), kind.layout
    kept = np.arange(found.proportions.size).reshape(found.proportions.shape)[:, :most].ravel()
    means = (found.means.high + found.means.low)[kept] / frame.scales[None] + frame.origin[None]
    covariances = layout.isolate(found.covariances if kind.tied else found.covariances[kept], used, 0.0)
    return found.proportions[:, :most], means, covariances / layout.outer(frame.scales[None])


def _info(state: State, columns: ColumnMoments, frame: Frame, valid: Any) -> MixtureInfo:
    """The frame's scales change each density by a constant, which is taken back here."""
    dtype, weight = state.objectives.dtype, columns.counts.sum()
    offset = (columns.seen.sum(axis=0) * namespace(frame).log(frame.scales)).sum()
    log_likelihood, history = (
        narrow(nan_unless(valid, (widen(own).sum(axis=-1) + offset) / weight), dtype)
        for own in (state.log_likelihoods, state.history)
    )
    if is_concrete(state):
        history = narrow(host_value(history)[: int(state.steps) + 1], dtype)
    return MixtureInfo(state.is_done.all() & valid, state.steps, None, log_likelihood, history)
