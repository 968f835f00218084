"""The estimator's fit of the rows that it has seen so far."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

from bayes_jax._fitting.accumulator import Accumulator
from bayes_jax._fitting.counts import CountAccumulator
from bayes_jax._fitting.estimates import overall_mean
from bayes_jax._fitting.gaussian import GaussianAccumulator
from bayes_jax._fitting.independent import IndependentAccumulator
from bayes_jax._fitting.mixture.accumulator import MixtureAccumulator
from bayes_jax._fitting.moments import Moments
from bayes_jax._fitting.online import OnlineGaussian
from bayes_jax._fitting.training_set import TrainingSet
from bayes_jax._inputs.names import Names, as_names, describe_column
from bayes_jax._inputs.rows import has_nan
from bayes_jax._models.categorical import Categorical

VARIANCE_FLOOR = 1e-9
"""The share of a column's between-class variance that stands in for a within-class variance of 0."""


class Options(NamedTuple):
    covariance_type: str
    shrinkage: Any
    ddof: Any
    smoothing: Any
    num_components: Any = 1
    seed: int = 0


def is_mixture(num_components: Any) -> bool:
    return not (isinstance(num_components, numbers.Integral) and num_components == 1)


@dataclasses.dataclass(frozen=True, eq=False)
class RunningFit:
    measured: tuple[int, ...]
    coded: tuple[int, ...]
    feature_names: Names | None
    gaussian: OnlineGaussian = dataclasses.field(
        default_factory=lambda: OnlineGaussian(GaussianAccumulator())
    )
    counts: CountAccumulator[Categorical] = dataclasses.field(
        default_factory=lambda: CountAccumulator(Categorical)
    )
    mixture: MixtureAccumulator | None = None
    """It takes the place of `gaussian`."""
    rows: int = 0
    """How many rows have a weight."""
    class_weights: Any = 0.0

    @property
    def scale(self) -> float:
        """The factor that brings the weights to an average of at least 1. The statistics include it.

        Boosting passes weights that sum to 1, which shrinkage and smoothing would take for a single row.
        """
        return max(1.0, self.rows / float(self.class_weights.sum())) if self.rows else 1.0

    def update(self, data: TrainingSet, options: Options, *, is_whole: bool) -> "RunningFit":
        """If `data` `is_whole`, EM runs on all of it at once."""
        data = data._replace(feature_names=self.feature_names)
        self._check_kinds(data)
        if self.mixture is not None:
            raise ValueError("A fit of mixtures cannot take more rows. Call fit with all of them.")
        weights = np.ones(len(data.x)) if data.weights is None else data.weights
        fit = dataclasses.replace(
            self,
            rows=self.rows + int(np.count_nonzero(weights)),
            class_weights=self.class_weights + np.bincount(data.classes, weights, len(data.labels)),
        )
        data = data if fit.scale == 1 else data._replace(weights=weights * fit.scale)
        factor = fit.scale / self.scale
        gaussian, counts = self.gaussian.scaled(factor), self.counts.scaled(factor)
        settled = dataclasses.replace(
            gaussian.settled,
            covariance_type=options.covariance_type,
            shrinkage=options.shrinkage,
            ddof=options.ddof,
        )
        gaussian = dataclasses.replace(gaussian, settled=settled)
        counts = dataclasses.replace(counts, smoothing=options.smoothing)
        if self.measured:
            block = data.select(self.measured) if self.coded else data
            block = block._replace(missing=has_nan(block.x))
            if is_mixture(options.num_components):
                key = jax.random.key(options.seed)
                empty = MixtureAccumulator(
                    options.num_components, key, options.covariance_type, options.shrinkage
                )
                fit = dataclasses.replace(fit, mixture=empty.update(block))
            else:
                gaussian = OnlineGaussian(settled.update(block)) if is_whole else gaussian.update(block)
        if self.coded:
            counts = counts.update(data.select(self.coded)._replace(missing=True))
        return dataclasses.replace(fit, gaussian=gaussian, counts=counts)

    def _check_kinds(self, data: TrainingSet) -> None:
        for j in self.measured:
            if data.categories and data.categories[j]:
                raise ValueError(
                    f"The {describe_column(j, self.feature_names)} has categories here, but had none in the "
                    "first chunk. List it in categorical."
                )

    def accumulator(self) -> Accumulator[Any]:
        blocks: list[tuple[tuple[int, ...], Accumulator[Any]]] = []
        if self.mixture is not None:
            blocks.append((self.measured, self.mixture))
        elif self.measured:
            if self.rows == 1 and self.class_weights.sum() <= 1:
                raise ValueError("There is 1 sample, and a covariance needs more.")
            fit = self.gaussian.result()
            floored = dataclasses.replace(fit, statistics=_floor_variances(fit.moments), columns=None)
            blocks.append((self.measured, floored))
        if not self.coded:
            return blocks[0][1]
        return IndependentAccumulator((*blocks, (self.coded, self.counts)), self.feature_names)


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of an estimator that version 0.1.0 pickled, which held the moments of its rows."""
    state = dict(state)
    moments, rows = state.pop("_moments"), state.pop("_rows")
    labels, names = as_names(state["classes_"], None, "classes"), moments.feature_names
    fit = RunningFit(tuple(range(moments.means.shape[1])), (), names, rows=rows, class_weights=moments.counts)
    options = moments.covariance_type, state["shrinkage"], state["ddof"]
    settled = GaussianAccumulator(*options, statistics=moments, labels=labels).scaled(fit.scale)
    fit = dataclasses.replace(fit, gaussian=OnlineGaussian(settled))
    return state | {
        "_fit": fit,
        "_fitted": [],
        "_priors": state["priors"],
        "_keys": names,
        "_is_mixed": False,
    }


def _floor_variances(moments: Moments) -> Moments:
    """A column that varies only between the classes gets a tiny share of that variance within them."""
    layout = moments.layout
    offsets = moments.means - overall_mean(moments)
    between = np.average(offsets**2, axis=0, weights=moments.counts)
    lacking = between * (layout.diagonals(moments.scatter) == 0).all(axis=0)
    counts = layout.pool(moments.counts)
    return dataclasses.replace(
        moments, scatter=moments.scatter + layout.from_diagonals(VARIANCE_FLOOR * np.outer(counts, lacking))
    )
