"""The estimator's fit of the rows that it has seen so far."""

import copy
from typing import Any, NamedTuple

import jax

from bayes_jax._core.arrays import namespace, widen
from bayes_jax._core.extras import needing
from bayes_jax._families.blocks.fitter import BlocksFitter, with_categories_absorbed
from bayes_jax._families.gaussian.options import GaussianOptions
from bayes_jax._families.gaussian.shrinkage import checked_pooling
from bayes_jax._families.registry import fitter_for, is_mixture
from bayes_jax._fitting.driver import run_fitter
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._fitting.running import RunningFit
from bayes_jax._inputs.names import Names, describe_column
from bayes_jax._sources.source import InMemory
from bayes_jax._sources.spool import HeldRows
from bayes_jax._sources.training_set import TrainingSet
from bayes_jax._sources.weights import WeightSums, weight_sums

with needing("sklearn"):
    from sklearn.utils import check_random_state

VARIANCE_FLOOR = 1e-9
"""The share of a column's between-class variance that stands in for a within-class variance of 0."""


class Columns(NamedTuple):
    """How the first rows were taken. `family` is that of the measurements."""

    family: str
    measured: tuple[int, ...]
    coded: tuple[int, ...]
    binned: tuple[int, ...]
    feature_names: Names | None

    def fitter(self, parameters: dict[str, Any]) -> Fitter:
        """As elsewhere in scikit-learn, a search may pass a parameter that the chosen model does not use."""
        if parameters["family"] != self.family:
            raise ValueError(f"The fit so far is of family={self.family!r}. Call fit to start another.")
        options = {name: copy.deepcopy(value) for name, value in parameters.items() if name != "family"}
        if self.measured and is_mixture(options["num_components"]):
            if options["mean_rank"] is not None or checked_pooling(options["pooling"]):
                raise ValueError("pooling and mean_rank need one Gaussian a class. Set num_components=1.")
            options["key"] = jax.random.key(check_random_state(parameters["random_state"]).randint(2**31 - 1))
        blocks = (self.measured, self.family), (self.coded, "categorical"), (self.binned, "binned")
        options["variance_floor"] = VARIANCE_FLOOR
        fitters = with_categories_absorbed(
            [
                (columns, fitter_for(family, **options))
                for columns, family in blocks
                if columns or family == "tree"
            ]
        )
        is_whole = len(fitters) == 1 and (self.family == "tree" or not (self.coded or self.binned))
        return fitters[0][1] if is_whole else BlocksFitter(fitters, self.feature_names)

    def check_kinds(self, data: TrainingSet) -> None:
        for j in self.measured:
            if data.categories and data.categories[j]:
                raise ValueError(
                    f"The {describe_column(j, self.feature_names)} has categories here, but had none in the "
                    "first chunk. List it in categorical."
                )


class FitSoFar(NamedTuple):
    running: RunningFit
    weight_sums: WeightSums
    """The statistics include their `factor`, which turns the weights so far into numbers of rows."""
    rows: int
    """How many rows have a weight."""

    def result(self) -> Fitter:
        is_gaussian = isinstance(self.running.fitter.parts[0][1], GaussianOptions)
        if is_gaussian and self.rows == 1 and self.weight_sums.factor() * self.weight_sums.totals.sum() < 2:
            raise ValueError("There is 1 sample, and a covariance needs more.")
        return self.running.result()


def with_rows(
    earlier: FitSoFar | None, fitter: Fitter, data: TrainingSet, *, is_whole: bool, decay: float = 1.0
) -> FitSoFar:
    """`fitter` has the present options. If `data` `is_whole`, it is run on all of it at once."""
    weights = namespace(data.classes).ones(len(data.x), data.dtype) if data.weights is None else data.weights
    sums = WeightSums(*map(widen, weight_sums(weights, data.classes, len(data.labels))))
    rows = int((weights != 0).sum())
    running = RunningFit(fitter, (HeldRows(),) * len(fitter.parts))
    if earlier is not None:
        sums = sums.plus(earlier.weight_sums.decayed(decay))
        rows = rows + earlier.rows
        before = earlier.running.scaled(decay * float(sums.factor() / earlier.weight_sums.factor()))
        each = zip(fitter.parts, before.fitter.parts, strict=True)
        running = RunningFit(
            fitter.with_parts([new.continuing(old) for (_, new), (_, old) in each]), before.stores
        )
    factor = float(sums.factor())
    data = data._replace(weights=data.weights if factor == 1 else weights * factor, missing=True)
    if is_whole:
        return FitSoFar(RunningFit(run_fitter(fitter, InMemory(data)), running.stores), sums, rows)
    return FitSoFar(running.add(data).relieved(), sums, rows)
