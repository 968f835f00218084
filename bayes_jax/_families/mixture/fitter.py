"""The fitter of mixtures."""

import dataclasses
from typing import Any, Self, final

import jax.numpy as jnp
import numpy as np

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
from bayes_jax._families.gaussian.moments import matrix_type
from bayes_jax._families.gaussian.sizes import MIXTURE_COPIES, check_size
from bayes_jax._families.mixture.conversions import (
    FittedMixture,
    choose_frame,
    in_frame,
    info_of,
    out_of_frame,
)
from bayes_jax._families.mixture.density import GaussianMixture, assemble_mixture
from bayes_jax._families.mixture.em import ALL_ROWS, Task, expectations
from bayes_jax._families.mixture.grain import grain_of
from bayes_jax._families.mixture.options import (
    check_init,
    checked_counts,
    checked_shrinkage,
    checked_tolerance,
)
from bayes_jax._families.mixture.search import (
    CANDIDATES,
    PADDED_SIZES,
    Setting,
    best_of_starts,
    choose_counts,
)
from bayes_jax._families.mixture.survey import copies_per_row, survey, survey_in_frame
from bayes_jax._fitting.convergence import MAX_STEPS
from bayes_jax._fitting.fitter import NO_ROWS, Fitter
from bayes_jax._fitting.observed_rows import Pieces
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._models.model import Model
from bayes_jax._sources.source import Source

FEW_ROWS = "The classes have one row each at most, so they show no spread. Add rows."
SMALLER = "Use fewer components or features, a simpler covariance_type, or fit_gaussian with 'low_rank'."
REMEDY = "Pass shrinkage='auto' or a larger shrinkage, or use fewer components."


@final
@dataclasses.dataclass(frozen=True, eq=False)
class MixtureFitter(Fitter):
    """The options are those of `fit_mixture`. Its `start` searches among runs of EM, and does it all."""

    takes_more_rows = False

    num_components: int | NamedInput | str = 1
    key: Any = dataclasses.field(default=None, repr=False)
    covariance_type: str = "full"
    shrinkage: NamedInput | str = "auto"
    num_starts: int = 1
    init: Model | None = None
    max_steps: int = MAX_STEPS
    tolerance: ArrayInput | None = None
    _: dataclasses.KW_ONLY
    padded_size: int = dataclasses.field(default=0, repr=False)
    """Fits that are padded to the same number of components share their compilations."""
    reports_likelihood: bool = False
    """Whether to read the rows once more, so that `info.log_likelihood` is free of the prior's blur."""

    def __post_init__(self) -> None:
        # An unknown type is refused before any rows are read.
        matrix_type(self.covariance_type, "A fit of mixtures")

    def start(self, source: Source) -> Self:
        source = source.without_idle_gaps()
        kind = covariance_type_of(self.covariance_type)
        schema = source.schema
        labels, dtype = schema.labels, schema.dtype
        counts = checked_counts(self.num_components, schema)
        max_steps = as_count(self.max_steps, "max_steps")
        num_starts = as_count(self.num_starts, "num_starts")
        shrinkage = checked_shrinkage(self.shrinkage, labels, dtype)
        check_size(
            kind,
            schema.shape,
            MIXTURE_COPIES,
            dtype,
            components=CANDIDATES[-1] if counts is None else int(counts.max()),
            alternatives=SMALLER,
        )
        if self.init is not None:
            check_init(self.init, schema, counts, kind.name, num_starts)
        options = self.key, shrinkage, self.init, self.tolerance
        is_eager = not source.is_traced and is_concrete(options, jnp.zeros(()))
        if counts is None and not is_eager:
            raise ValueError("num_components='auto' decides shapes, so it cannot be traced. Pass a number.")
        most = CANDIDATES[-1] if counts is None else max(int(counts.max()), self.padded_size)
        sample, fences, columns = survey(source, most, self.key, is_eager=is_eager, tames=shrinkage is None)
        labeled = columns.of_classes(slice(len(labels)))
        valid = (
            labeled.check_seen(labels, schema.feature_names)
            & namespace(columns).isfinite(columns.means).all()
        )
        valid &= require(labeled.counts.sum() > 0, NO_ROWS)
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
        task = Task(
            narrow(variances > 0, np.dtype(bool)),
            narrow(labeled.counts, dtype),
            checked_tolerance(self.tolerance, most, len(labels), dtype),
            np.ones(len(labels), bool),
            ALL_ROWS,
            np.array(self.init is None, np.int32),
            kind,
            shrinkage is None,
            schema.has_unlabeled,
        )
        pooled = narrow(variances, dtype)
        grain = grain_of(sample, narrow(means[: len(labels)], dtype), pooled)
        setting = Setting(task, sample, grain, pooled, shrinkage, narrow(np.array(copies), dtype))
        if counts is None:
            counts = choose_counts(pieces, setting, max_steps)
            most = next(size for size in PADDED_SIZES if size >= counts.max())
        init = None if self.init is None else in_frame(self.init, frame, dtype)
        state = best_of_starts(
            pieces, setting, counts, most, num_starts=num_starts, max_steps=max_steps, init=init
        )
        if task.is_auto and self.reports_likelihood:
            plain = expectations(pieces.with_fences(None), task, state.parameters, task.is_wanted)
            state = state._replace(log_likelihoods=plain.log_likelihoods)
        objectives = widen(state.objectives)
        valid &= require(
            ~namespace(objectives).isnan(objectives),
            lambda c: (
                f"A component{'' if task.is_joint else f' of class {labels[c]!r}'} is singular. {REMEDY}"
            ),
        )
        fitted = out_of_frame(state, frame, variances > 0, int(counts.max()), kind)
        weights = widen(state.parameters.frequencies) if schema.has_unlabeled else labeled.counts
        found = FittedMixture(fitted[0], nan_unless(valid, fitted[1]), fitted[2], weights)
        info = info_of(state, columns, frame, labels, valid)
        return dataclasses.replace(self, schema=schema, summary=found, info=info)

    def finish(self) -> GaussianMixture:
        proportions, means, covariances, _ = self.summary
        return assemble_mixture(
            proportions,
            means,
            covariances,
            covariance_type_of(self.covariance_type),
            self.schema.naming,
            given_dtype=self.schema.dtype,
            may_be_constant=True,
            advice=lambda _: REMEDY,
        )
