"""The estimator's fit of the rows that it has seen so far."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._estimator.held_bins import HeldRows
from bayes_jax._fitting.accumulator import Accumulator
from bayes_jax._fitting.binned import BinAccumulator, checked_num_bins
from bayes_jax._fitting.counts import CountAccumulator
from bayes_jax._fitting.estimates import overall_mean
from bayes_jax._fitting.gaussian import GaussianAccumulator, gaussian_accumulator
from bayes_jax._fitting.independent import IndependentAccumulator
from bayes_jax._fitting.low_rank.accumulator import LowRankAccumulator
from bayes_jax._fitting.mixture.accumulator import MixtureAccumulator
from bayes_jax._fitting.moments import Moments
from bayes_jax._fitting.online import OnlineGaussian
from bayes_jax._fitting.rates import MultinomialAccumulator, PoissonAccumulator
from bayes_jax._fitting.shrinkage import checked_pooling
from bayes_jax._fitting.training_set import TrainingSet
from bayes_jax._fitting.weights import WeightSums, weight_sums
from bayes_jax._inputs.names import Names, describe_column
from bayes_jax._inputs.rows import has_nan
from bayes_jax._models.bernoulli import Bernoulli
from bayes_jax._models.categorical import Categorical

VARIANCE_FLOOR = 1e-9
"""The share of a column's between-class variance that stands in for a within-class variance of 0."""


COUNT_FAMILIES: dict[str, Callable[[], Any]] = {
    "multinomial": MultinomialAccumulator,
    "poisson": PoissonAccumulator,
    "bernoulli": lambda: CountAccumulator(Bernoulli, 2),
}


class Options(NamedTuple):
    covariance_type: str
    shrinkage: Any
    ddof: Any
    smoothing: Any
    num_components: Any = 1
    seed: int = 0
    rank: int | None = None
    pooling: Any = 0.0
    mean_rank: int | str | None = None
    family: str = "gaussian"
    num_bins: int | str = "auto"

    def gaussian(self) -> Any:
        """An empty accumulator for Gaussian columns."""
        if is_mixture(self.num_components):
            if self.mean_rank is not None or checked_pooling(self.pooling):
                raise ValueError("pooling and mean_rank need one Gaussian a class. Set num_components=1.")
            return MixtureAccumulator(
                self.num_components, jax.random.key(self.seed), self.covariance_type, self.shrinkage
            )
        # As elsewhere in scikit-learn, a search may pass a parameter that the chosen type does not use.
        rank = self.rank if self.covariance_type in LowRank.names else None
        return gaussian_accumulator(
            self.covariance_type,
            self.shrinkage,
            self.ddof,
            rank=rank,
            pooling=self.pooling,
            mean_rank=self.mean_rank,
        )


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
    at_once: MixtureAccumulator | LowRankAccumulator | None = None
    """A fit that needs all its rows in one update. It takes the place of `gaussian`."""
    family: str = "gaussian"
    sums: Any = None
    """The accumulator of any other family. It takes the place of `gaussian` too."""
    binned: tuple[int, ...] = ()
    bins: BinAccumulator | None = None
    held: HeldRows | None = None
    """The binned columns, unless a whole fit has placed their bins. `bins` then has only the options."""
    rows: int = 0
    """How many rows have a weight."""
    weight_sums: WeightSums | None = None

    @property
    def scale(self) -> float:
        """The factor that turns the weights so far into numbers of rows. The statistics include it."""
        return 1.0 if self.weight_sums is None else float(self.weight_sums.factor())

    @property
    def class_weights(self) -> Float[np.ndarray, " classes"]:
        assert self.weight_sums is not None
        return np.asarray(self.weight_sums.totals)

    def update(self, data: TrainingSet, options: Options, *, is_whole: bool) -> "RunningFit":
        """If `data` `is_whole`, EM runs on all of it at once."""
        data = data._replace(feature_names=self.feature_names)
        self._check_kinds(data)
        if self.at_once is not None:
            raise ValueError(
                "A fit of mixtures or of low rank cannot take more rows. Call fit with all of them."
            )
        if options.family != self.family:
            raise ValueError(f"The fit so far is of family={self.family!r}. Call fit to start another.")
        weights = np.ones(len(data.x)) if data.weights is None else data.weights
        sums = weight_sums(weights, data.classes, len(data.labels))
        fit = dataclasses.replace(
            self,
            rows=self.rows + int(np.count_nonzero(weights)),
            weight_sums=sums if self.weight_sums is None else sums.plus(self.weight_sums),
        )
        data = data if fit.scale == 1 else data._replace(weights=weights * fit.scale)
        factor = fit.scale / self.scale
        counts = dataclasses.replace(self.counts.scaled(factor), smoothing=options.smoothing)
        fit = dataclasses.replace(
            fit,
            gaussian=self.gaussian.scaled(factor),
            counts=counts,
            sums=self.sums and self.sums.scaled(factor),
        )
        if self.measured:
            block = data.select(self.measured) if self.coded or self.binned else data
            fit = fit._with_measurements(block._replace(missing=has_nan(block.x)), options, is_whole)
        if self.coded:
            fit = dataclasses.replace(
                fit, counts=counts.update(data.select(self.coded)._replace(missing=True))
            )
        if self.binned:
            block = data.select(self.binned)._replace(missing=True)
            if is_whole or (self.bins and not self.held):
                bins = (self.bins or BinAccumulator(options.num_bins)).scaled(factor)
                bins = dataclasses.replace(bins, smoothing=options.smoothing)
                return dataclasses.replace(fit, bins=bins.update(block))
            checked_num_bins(options.num_bins)
            held = (self.held or HeldRows()).update(block._replace(weights=weights))
            fit = dataclasses.replace(
                fit, bins=BinAccumulator(options.num_bins, options.smoothing), held=held
            )
        return fit

    def _with_measurements(self, block: TrainingSet, options: Options, is_whole: bool) -> "RunningFit":
        if self.family != "gaussian":
            sums = dataclasses.replace(
                self.sums or COUNT_FAMILIES[self.family](), smoothing=options.smoothing
            )
            return dataclasses.replace(self, sums=sums.update(block))
        empty = options.gaussian()
        if not isinstance(empty, GaussianAccumulator):
            return dataclasses.replace(self, at_once=empty.update(block))
        running = dataclasses.replace(self.gaussian, settled=empty.merge(self.gaussian.settled))
        running = OnlineGaussian(running.settled.update(block)) if is_whole else running.update(block)
        return dataclasses.replace(self, gaussian=running)

    def _check_kinds(self, data: TrainingSet) -> None:
        for j in self.measured:
            if data.categories and data.categories[j]:
                raise ValueError(
                    f"The {describe_column(j, self.feature_names)} has categories here, but had none in the "
                    "first chunk. List it in categorical."
                )

    def accumulator(self) -> Accumulator[Any]:
        parts = (
            (self.measured, self.measured and self._of_measurements()),
            (self.coded, self.counts),
            (
                self.binned,
                self.bins.update(self.held.rows(self.scale)) if self.bins and self.held else self.bins,
            ),
        )
        blocks: Any = tuple((columns, part) for columns, part in parts if columns)
        return (
            IndependentAccumulator(blocks, self.feature_names) if self.coded or self.binned else blocks[0][1]
        )

    def _of_measurements(self) -> Accumulator[Any]:
        if self.sums is not None:
            return self.sums
        if isinstance(self.at_once, MixtureAccumulator):
            return self.at_once
        if self.rows == 1 and self.scale * self.class_weights.sum() < 2:
            raise ValueError("There is 1 sample, and a covariance needs more.")
        if self.at_once is not None:
            return _floor_unique_variances(self.at_once)
        fit = self.gaussian.result()
        return dataclasses.replace(fit, statistics=_floor_variances(fit.moments), columns=None)


def _lacking_variances(moments: Moments) -> np.ndarray:
    """A column that varies only between the classes gets a tiny share of that variance within them."""
    offsets = moments.means - overall_mean(moments)
    between = np.average(offsets**2, axis=0, weights=moments.counts)
    return VARIANCE_FLOOR * between * (moments.layout.diagonals(moments.scatter) == 0).all(axis=0)


def _floor_variances(moments: Moments) -> Moments:
    layout, lacking = moments.layout, _lacking_variances(moments)
    if not lacking.any():
        return moments
    extra = layout.from_diagonals(np.outer(layout.pool(moments.counts), lacking))
    return dataclasses.replace(moments, scatter=moments.scatter + extra)


def _floor_unique_variances(fit: LowRankAccumulator) -> LowRankAccumulator:
    assert fit.fitted is not None
    lacking = _lacking_variances(fit.fitted.columns)
    own, shared = (
        part and part._replace(variances=part.variances + lacking)
        for part in (fit.fitted.own, fit.fitted.shared)
    )
    return dataclasses.replace(fit, fitted=fit.fitted._replace(own=own, shared=shared))
