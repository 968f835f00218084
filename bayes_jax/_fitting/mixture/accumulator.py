"""The fit of mixtures behind the interface that the estimator and the command line drive."""

import dataclasses
from typing import Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from bayes_jax._core.arrays import (
    as_float,
    is_concrete,
    namespace,
    nan_unless,
    narrow,
    widen,
)
from bayes_jax._core.checks import as_count, require
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._fitting.accumulator import MAX_STEPS, Accumulator
from bayes_jax._fitting.mixture.conversions import (
    Fitted,
    MixtureInfo,
    choose_frame,
    in_frame,
    info_of,
    out_of_frame,
)
from bayes_jax._fitting.mixture.em import ALL_ROWS, Problem, expectations
from bayes_jax._fitting.mixture.grain import grain_of
from bayes_jax._fitting.mixture.options import (
    check_init,
    checked_counts,
    checked_shrinkage,
    checked_tolerance,
)
from bayes_jax._fitting.mixture.search import CANDIDATES, PADDED_SIZES, Setting, best_of_starts, choose_counts
from bayes_jax._fitting.mixture.survey import copies_per_row, survey, survey_in_frame
from bayes_jax._fitting.moments import matrix_type
from bayes_jax._fitting.observed_rows import Pieces, Source
from bayes_jax._fitting.sizes import MIXTURE_COPIES, check_size
from bayes_jax._fitting.training_set import TrainingSet, class_priors
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._models.mixture import GaussianMixture, assemble_mixture

FEW_ROWS = "The classes have one row each at most, so they show no spread. Add rows."
SMALLER = "Use fewer components or features, a simpler covariance_type, or fit_gaussian with 'low_rank'."
REMEDY = "Pass shrinkage='auto' or a larger shrinkage, or use fewer components."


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
    padded_size: int = 0
    """Fits that are padded to the same number of components share their compilations."""
    reports_likelihood: bool = False
    """It costs another pass over the rows. Without it, `info.log_likelihood` includes the prior's blur."""
    fitted: Fitted | None = None
    info: MixtureInfo | None = None

    def __post_init__(self) -> None:
        # An unknown type is refused before any rows are read.
        matrix_type(self.covariance_type, "A fit of mixtures")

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
        counts, max_steps = checked_counts(self.num_components, data), as_count(self.max_steps, "max_steps")
        num_starts = as_count(self.num_starts, "num_starts")
        shrinkage = checked_shrinkage(self.shrinkage, labels, dtype)
        check_size(
            kind,
            (len(labels), data.x.shape[1]),
            MIXTURE_COPIES,
            dtype,
            components=CANDIDATES[-1] if counts is None else int(counts.max()),
            alternatives=SMALLER,
        )
        if self.init is not None:
            check_init(self.init, data, counts, kind.name, num_starts)
        is_eager = is_concrete(
            data[:3], data.noise, self.key, shrinkage, self.init, self.tolerance, jnp.zeros(())
        )
        if counts is None and not is_eager:
            raise ValueError("num_components='auto' decides shapes, so it cannot be traced. Pass a number.")
        most = CANDIDATES[-1] if counts is None else max(int(counts.max()), self.padded_size)
        sample_key, seed_key = jax.random.split(self.key)
        sample, fences, columns = survey(source, most, sample_key, is_eager=is_eager, tames=shrinkage is None)
        labeled = columns.of_classes(slice(len(labels)))
        valid = (
            labeled.check_seen(labels, data.feature_names) & namespace(columns).isfinite(columns.means).all()
        )
        valid &= require(labeled.counts.sum() > 0, "There are no rows to fit.")
        if shrinkage is None or counts is None:
            valid &= require(
                columns.counts.sum() > 1.001 * as_float(labeled.counts > 0, labeled.counts).sum(), FEW_ROWS
            )
        frame, means, variances = choose_frame(columns, kind, dtype)

        # Copies must be held out together, or ever more components would seem to predict new rows.
        copies = copies_per_row(sample) if counts is None else 1.0
        pieces = Pieces(source, dtype, is_eager=is_eager, frame=frame, numbered=True, by_value=copies > 1)
        sample, fences = survey_in_frame(sample, fences, frame, dtype)
        pieces = pieces.with_fences(fences)
        problem = Problem(
            narrow(variances > 0, np.dtype(bool)),
            narrow(labeled.counts, dtype),
            checked_tolerance(self.tolerance, most, len(labels), dtype),
            np.ones(len(labels), bool),
            ALL_ROWS,
            np.array(self.init is None, np.int32),
            kind,
            shrinkage is None,
            data.has_unlabeled,
        )
        pooled = narrow(variances, dtype)
        grain = grain_of(sample, narrow(means[: len(labels)], dtype), pooled)
        setting = Setting(problem, sample, grain, pooled, shrinkage, narrow(np.array(copies), dtype))
        if counts is None:
            counts = choose_counts(pieces, setting, seed_key, max_steps)
            most = next(size for size in PADDED_SIZES if size >= counts.max())
        init = None if self.init is None else in_frame(self.init, frame, dtype)
        state = best_of_starts(
            pieces, setting, seed_key, counts, most, num_starts=num_starts, max_steps=max_steps, init=init
        )
        if problem.is_auto and self.reports_likelihood:
            plain = expectations(pieces.with_fences(None).sum, problem, state.parameters, problem.is_wanted)
            state = state._replace(log_likelihoods=plain.log_likelihoods)
        objectives = widen(state.objectives)
        valid &= require(
            ~namespace(objectives).isnan(objectives),
            lambda c: (
                f"A component{'' if problem.is_joint else f' of class {labels[c]!r}'} is singular. {REMEDY}"
            ),
        )
        fitted = out_of_frame(state, frame, variances > 0, int(counts.max()), kind)
        weights = widen(state.parameters.frequencies) if data.has_unlabeled else labeled.counts
        found = Fitted(
            fitted[0], nan_unless(valid, fitted[1]), fitted[2], weights, labels, data.feature_names, dtype
        )
        info = info_of(state, columns, frame, labels, valid)
        return self.merge(dataclasses.replace(self, fitted=found, info=info))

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
