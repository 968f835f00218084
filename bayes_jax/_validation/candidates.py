"""The models that are worth trying on a table of a given size."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from bayes_jax._core.checks import host_value
from bayes_jax._fitting.accumulator import Accumulator
from bayes_jax._fitting.binned import BinAccumulator
from bayes_jax._fitting.counts import CountAccumulator
from bayes_jax._fitting.gaussian import gaussian_accumulator
from bayes_jax._fitting.mixture.accumulator import MixtureAccumulator
from bayes_jax._fitting.rates import MultinomialAccumulator, PoissonAccumulator
from bayes_jax._fitting.training_set import TrainingSet
from bayes_jax._inputs.rows import SparseRows
from bayes_jax._models.bernoulli import Bernoulli

MAX_WORK = 2**37
"""A candidate is tried if its fit, or its scoring of all rows, takes up to about this many products."""
EM_STEPS = 50
"""An iterative fit counts as this many passes over the rows."""
MIN_LOW_RANK_FEATURES = 32
BINS, MIN_ROWS_PER_BIN = (8, 64), 3
"""The rows are those of an average class."""
FEW_ROWS_PER_FEATURE = 100
"""With fewer in some class, its covariance may gain from the others'."""
COMPONENTS = 2, 6, 16
MIN_ROWS_PER_COMPONENT = 30
SMOOTHINGS = 1.0, 0.1, 0.01
CATEGORY_SMOOTHINGS = 10.0, 1.0, 0.1
"""They are all that there is to choose for a table with no measurements."""


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A model for a table's measurements. The options are those of the family's fit."""

    family: str = "gaussian"
    covariance_type: str = "full"
    shrinkage: float | str = "auto"
    pooling: float = 0.0
    rank: int | None = None
    mean_rank: int | str | None = None
    num_components: int | str = 1
    num_bins: int | str = "auto"
    smoothing: float = 1.0
    padded_size: int = dataclasses.field(default=0, compare=False)

    @property
    def name(self) -> str:
        """The covariance type or the family, and the options that differ from those above."""
        options = [
            f"{field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)[2:]
            if field.compare and getattr(self, field.name) != field.default
        ]
        return ", ".join([self.covariance_type if self.family == "gaussian" else self.family, *options])

    def accumulator(self, key: PRNGKeyArray) -> Accumulator[Any]:
        if self.family != "gaussian":
            families: dict[str, Accumulator[Any]] = {
                "binned": BinAccumulator(self.num_bins, self.smoothing),
                "multinomial": MultinomialAccumulator(self.smoothing),
                "poisson": PoissonAccumulator(self.smoothing),
                "bernoulli": CountAccumulator(Bernoulli, 2, self.smoothing),
            }
            return families[self.family]
        if self.num_components != 1:
            return MixtureAccumulator(
                self.num_components, key, self.covariance_type, self.shrinkage, padded_size=self.padded_size
            )
        options: Any = {"rank": self.rank, "pooling": self.pooling, "mean_rank": self.mean_rank}
        return gaussian_accumulator(self.covariance_type, self.shrinkage, **options)


class Size(NamedTuple):
    rows: int
    features: int
    classes: int
    smallest_class: int
    passes: int
    """How often a Gaussian fit reads the rows."""

    def affords(self, products_per_row: float, passes: int = 1) -> bool:
        return self.rows * products_per_row * passes <= MAX_WORK


def default_candidates(measured: TrainingSet) -> list[Candidate]:
    """The simpler ones come first."""
    data = measured.with_labels_on_host()
    is_read = np.asarray(data.weights) > 0
    counts = np.bincount(data.classes[is_read])
    counts = counts[counts > 0]
    passes = EM_STEPS if data.missing or data.noise is not None else 1
    size = Size(len(data.x), data.x.shape[1], len(counts), int(counts.min()), passes)
    is_sparse = isinstance(data.x, SparseRows)
    values = data.x.canonical().matrix.data if is_sparse else host_value(data.x)[is_read]
    others = [] if data.noise is not None else list(_for_counts(values, size, is_sparse=is_sparse))
    if is_sparse and others:
        return others
    if data.noise is None and not is_sparse:
        most = size.rows / (size.classes * MIN_ROWS_PER_BIN)
        others += [Candidate("binned", num_bins=own) for own in BINS if own <= most]
    return [*_gaussians(size), *others, *_mixtures(size)]


def _for_counts(values: np.ndarray, size: Size, *, is_sparse: bool) -> Iterator[Candidate]:
    """Sparse values that are not negative are taken for counts, such as words' weights, whole or not."""
    if (values < 0).any() or not (is_sparse or ((values == np.floor(values)) | np.isnan(values)).all()):
        return
    if not ((values > 0) & (values != 1)).any():
        yield from (Candidate("bernoulli", smoothing=own) for own in SMOOTHINGS[:2])
    if size.features > 1:
        smoothings = SMOOTHINGS if is_sparse or size.features >= MIN_LOW_RANK_FEATURES else SMOOTHINGS[:1]
        yield from (Candidate("multinomial", smoothing=own) for own in smoothings)
    yield Candidate("poisson")


def _gaussians(size: Size) -> Iterator[Candidate]:
    _, features, classes, smallest, passes = size
    yield Candidate(covariance_type="tied_diag")
    yield Candidate(covariance_type="diag")
    if features == 1:
        return
    has_few_rows = smallest < FEW_ROWS_PER_FEATURE * features
    if size.affords(features**2, passes) and features**3 <= MAX_WORK:
        yield Candidate(covariance_type="tied")
        if has_few_rows:
            yield Candidate(covariance_type="tied", shrinkage=0.5)
        if classes > 2:
            yield Candidate(covariance_type="tied", mean_rank="auto")
    if features >= MIN_LOW_RANK_FEATURES:
        for rank in (4, 16):
            if size.affords(4 * features * rank, EM_STEPS) and size.rows > 4 * rank:
                yield Candidate(covariance_type="tied_low_rank", rank=rank)
            if size.affords(4 * features * rank, max(classes, EM_STEPS)) and smallest > 4 * rank:
                yield Candidate(covariance_type="low_rank", rank=rank)
    if size.affords(features**2, max(classes, passes)) and classes * features**3 <= MAX_WORK:
        yield Candidate()
        if has_few_rows:
            yield from (Candidate(pooling=0.9), Candidate(pooling=0.5), Candidate(shrinkage=0.5))
        else:
            yield Candidate(shrinkage=0.0)


def _mixtures(size: Size) -> Iterator[Candidate]:
    """Each component should have twice as many rows as features, or else it is diagonal."""
    rows, features, classes, _, _ = size
    is_dense = rows >= classes * COMPONENTS[0] * 2 * (features + 1)
    needed, each = (
        (max(MIN_ROWS_PER_COMPONENT, 2 * (features + 1)), features**2)
        if is_dense
        else (MIN_ROWS_PER_COMPONENT, features)
    )
    counts = [
        count
        for count in COMPONENTS
        if rows >= classes * count * needed and size.affords(each * count, max(classes, EM_STEPS))
    ]
    for count in counts:
        yield Candidate(
            covariance_type="full" if is_dense else "diag", num_components=count, padded_size=counts[-1]
        )
