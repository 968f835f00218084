"""The description of a fit. The functions, the estimator and the command line only build these."""

import abc
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from bayes_jax._core.arrays import in_common_dtype, is_concrete
from bayes_jax._core.checks import require
from bayes_jax._fitting.convergence import FitInfo
from bayes_jax._fitting.priors import class_priors
from bayes_jax._inputs.arrays import NamedInput
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model
from bayes_jax._sources.source import Source
from bayes_jax._sources.spool import HeldRows
from bayes_jax._sources.training_set import Schema, TrainingSet

NO_ROWS = "There are no rows to fit."


class ValueRange(NamedTuple):
    """The values that a family's columns can hold."""

    test: Callable[[Any], Any]
    description: str


def progress(default: Any = None) -> Any:
    """A field of a fitter that is no option: it holds what the rows so far have given."""
    return dataclasses.field(default=default, repr=False, metadata={"progress": True})


@dataclasses.dataclass(frozen=True, eq=False)
class Fitter(abc.ABC):
    """A family's options, and what it has learned from the rows so far. It never changes, and it pickles.

    The driver calls `start`. While the result `goes_on`, it merges the `statistics` of all batches, and hands
    them to `update`. A fitter of plain sums writes only `statistics` and `finish`. Statistics may be traced.
    """

    value_range: ClassVar[ValueRange | None] = None
    takes_more_rows: ClassVar[bool] = True
    """Whether it can go on with other rows once it has been run."""

    _: dataclasses.KW_ONLY
    schema: Schema = progress()
    summary: Any = progress()
    """What it keeps of the rows. Its `.counts` has each class's weight."""
    info: FitInfo | None = progress()
    """How EM ended, or None if no rows needed it."""
    goes_on: bool = progress(False)

    def start(self, source: Source) -> Self:
        """Settles what all batches must agree on, and may read the source for that."""
        return dataclasses.replace(self, schema=source.schema, goes_on=True)

    def statistics(self, batch: TrainingSet) -> Any:
        """What a batch adds. A fitter whose `start` searches among several runs of EM needs no more."""
        return None

    def merge(self, first: Any, second: Any) -> Any:
        return jax.tree.map(lambda *sums: operator.add(*in_common_dtype(*sums)), first, second)

    def update(self, total: Any) -> Self:
        summary = total if self.summary is None else self.merge(self.summary, total)
        return dataclasses.replace(self, summary=summary, goes_on=False)

    @abc.abstractmethod
    def finish(self) -> Density:
        """The densities that the `summary` gives."""

    def model(self, priors: NamedInput | None = None) -> Model:
        """The fitted model. Its priors are the class frequencies by default."""
        if self.summary is None:
            raise ValueError(NO_ROWS)
        require(self.summary.counts.sum() != 0, NO_ROWS)
        schema = self.schema
        is_traced = not is_concrete(self.summary, self.options, priors)
        shares = class_priors(self.summary.counts, priors, schema.labels, traced=is_traced)
        return Model.of(self.finish(), shares, schema.labels, schema.feature_names, schema.categories)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Takes those of a front end's options that it has."""
        return cls(**{name: options[name] for name in _fields(cls, progress=False) if name in options})

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _fields(type(self), progress=False)}

    @property
    def parts(self) -> "tuple[tuple[tuple[int, ...] | None, Fitter], ...]":
        """The fitter of each block of columns. None stands for all columns."""
        return ((None, self),)

    def with_parts(self, parts: Sequence["Fitter"]) -> "Fitter":
        return parts[0]

    def settled(self, source: Source) -> Self:
        """Settles on all rows what needs no labels, so that the models of all folds share their programs."""
        return self

    def absorbing(self, places: tuple[int, ...], categorical: "Fitter") -> "Fitter | None":
        """The fitter that also takes the `categorical` one's columns, at these places, if there is one."""
        return None

    # The other members serve rows that come only once: see `running.py`.

    def split(self, batch: TrainingSet) -> tuple[TrainingSet | None, TrainingSet | None]:
        """The rows that it can take at once, and a copy of those that must wait for all the others."""
        return (batch, None) if self.takes_more_rows else (None, batch.take(np.arange(len(batch.x))))

    def relieve(self, held: HeldRows) -> tuple[TrainingSet | None, HeldRows]:
        """If too many rows wait in memory, those to take now after all; and the rest."""
        return None, held

    def scaled(self, factor: float) -> Self:
        """The fitter of the same rows with `factor` times the weights."""
        return dataclasses.replace(self, summary=jax.tree.map(lambda sums: sums * factor, self.summary))

    def continuing(self, earlier: "Fitter") -> Self:
        """These options, with what an `earlier` fitter has learned."""
        if not earlier.takes_more_rows or type(earlier) is not type(self):
            raise ValueError(
                "A tree, or a fit of mixtures or of low rank, cannot take more rows. Call fit with them all."
            )
        learned = {name: getattr(earlier, name) for name in _fields(type(self), progress=True)}
        return dataclasses.replace(self, **learned)


def _fields(kind: type[Fitter], *, progress: bool) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if ("progress" in field.metadata) == progress]
