"""The interface through which a fit reads its rows, and the source of rows that are in memory."""

import abc
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import is_concrete
from bayes_jax._core.checks import host_value
from bayes_jax._core.rowwise import per_row_bytes
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.rows import has_nan, read_features
from bayes_jax._noise.base import Noise
from bayes_jax._sources.sampling import generator
from bayes_jax._sources.training_set import Schema, TrainingSet, joined, labeled

S = TypeVar("S")


class Source(abc.ABC):
    """Labeled rows that can be read again and again, a batch at a time."""

    schema: Schema
    num_rows: int
    whole: TrainingSet | None = None
    """All the rows, if they are one batch. Only then may they be traced, sparse or on devices."""
    is_slow_to_read: bool = False
    """If so, a fit reads it once, and keeps the rows that it needs again in a temporary file."""

    @abc.abstractmethod
    def batches(self) -> Iterator[TrainingSet]:
        """Yields one batch at least. The `first_row` of each is its place among all."""

    def reduce(self, summarize: Callable[[TrainingSet], S], merge: Callable[[S, S], S]) -> S:
        """Merges the summaries of all batches. This is the only way in which a fitter reads them."""
        return functools.reduce(merge, map(summarize, self.batches()))

    def select(self, columns: tuple[int, ...]) -> "Source":
        return _Selection(self, columns) if self.whole is None else InMemory(self.whole.select(columns))

    def sample(self, shares: Float[np.ndarray, " classes"] | float, seed: int = 0) -> TrainingSet:
        """About this share of each class's rows that have a weight, on the host."""

        def thinned(batch: TrainingSet) -> list[TrainingSet]:
            chances = shares[host_value(batch.classes)] if isinstance(shares, np.ndarray) else shares
            is_drawn = generator(seed, batch.first_row).random(len(batch.x)) < chances
            has_weight = True if batch.weights is None else host_value(batch.weights != 0)
            return [batch.take(np.flatnonzero(is_drawn & has_weight))]

        return joined(self.reduce(thinned, operator.add))

    def without_idle_gaps(self) -> "Source":
        """The same rows, marked as complete if they are at hand and have no gap after all."""
        data = self.whole
        if data is None or not data.missing or not is_concrete(data.x, jnp.zeros(())) or has_nan(data.x):
            return self
        return InMemory(data._replace(missing=False))

    @property
    def is_traced(self) -> bool:
        return self.whole is not None and not is_concrete(self.whole.arrays, self.whole.noise)

    @property
    def is_on_accelerator(self) -> bool:
        return self.whole is not None and kernels.is_on_accelerator(self.whole.x)

    @property
    def device_dtype(self) -> np.dtype | None:
        """The precision in which a device sums these rows, or None if the host does."""
        return None if self.whole is None or kernels.is_on_host(self.whole.arrays) else self.schema.dtype


@final
class InMemory(Source):
    def __init__(self, *chunks: TrainingSet) -> None:
        self.chunks = chunks
        self.schema = chunks[0].schema
        self.num_rows = sum(len(chunk.x) for chunk in chunks)
        self.whole = chunks[0] if len(chunks) == 1 else None

    def batches(self) -> Iterator[TrainingSet]:
        return numbered(self.chunks)


@final
class _Selection(Source):
    def __init__(self, source: Source, columns: tuple[int, ...]) -> None:
        self.source = source
        self.columns = columns
        self.schema = source.schema.select(columns)
        self.num_rows = source.num_rows

    def batches(self) -> Iterator[TrainingSet]:
        return (batch.select(self.columns) for batch in self.source.batches())

    def reduce(self, summarize: Callable[[TrainingSet], S], merge: Callable[[S, S], S]) -> S:
        columns = self.columns
        return self.source.reduce(lambda batch: summarize(batch.select(columns)), merge)


def numbered(batches: Iterable[TrainingSet]) -> Iterator[TrainingSet]:
    start = 0
    for batch in batches:
        yield batch._replace(first_row=start)
        start += len(batch.x)


class Dataset(abc.ABC):
    """Rows that are not in memory, and that have their labels in one of their columns."""

    @abc.abstractmethod
    def labeled_by(
        self,
        column: Any,
        labels: Iterable[Any] | None,
        *,
        encode_text: bool,
        missing: bool,
        noise: Noise | None,
    ) -> Source: ...


def read_source(
    x: ArrayInput | Dataset,
    y: Any,
    weights: ArrayInput | None,
    num_classes: int | None,
    labels: Iterable[Any] | None,
    *,
    encode_text: bool = False,
    missing: bool = False,
    noise: Noise | None = None,
    unlabeled: ArrayInput | None = None,
) -> Source:
    """Checks a fit's arguments. If `encode_text` is set, columns that do not hold numbers become codes."""
    if not isinstance(x, Dataset):
        features = read_features(x, weights, with_text=encode_text)
        data = labeled(features, y, weights, num_classes, labels, unlabeled)
        return InMemory(data._replace(missing=missing, noise=noise))
    if not (weights is None and num_classes is None and unlabeled is None) or per_row_bytes(noise):
        raise ValueError(
            "A table in a file takes no weights, num_classes, unlabeled, or noise for each row, and a Dask "
            "collection no such noise. For those, read it into memory."
        )
    return x.labeled_by(y, labels, encode_text=encode_text, missing=missing, noise=noise)
