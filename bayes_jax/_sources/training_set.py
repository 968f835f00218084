"""The checked arguments of a fit."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import AnyArray, float_dtype, is_concrete, namespace, nan_unless, widen
from bayes_jax._core.checks import as_count, host_value
from bayes_jax._core.columns import take_columns
from bayes_jax._core.rowwise import map_row_fields, per_row_bytes
from bayes_jax._covariance.checks import Naming
from bayes_jax._inputs.arrays import ArrayInput, as_array, is_traced_sparse
from bayes_jax._inputs.labels import (
    Labels,
    as_indices,
    encode_labels,
    encode_on_device,
    indices_or_labels,
    read_labels,
)
from bayes_jax._inputs.names import Categories, Names, as_labels, pick
from bayes_jax._inputs.rows import Features, SparseRows
from bayes_jax._inputs.sharding import is_distributed
from bayes_jax._noise.base import Noise
from bayes_jax._sources.weights import as_row_counts, checked_weights


class Schema(NamedTuple):
    """What all the batches of a fit have in common. The fields are those of a `TrainingSet`."""

    labels: Names
    feature_names: Names | None
    num_features: int
    dtype: np.dtype
    categories: Categories | None = None
    missing: bool = False
    has_noise: bool = False
    has_unlabeled: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of classes and of features."""
        return len(self.labels), self.num_features

    @property
    def naming(self) -> Naming:
        return Naming(self.labels, self.feature_names, self.dtype)

    def select(self, columns: tuple[int, ...]) -> "Schema":
        """Keeps `columns`. Unnamed ones are named by their place in the whole row, for error messages."""
        return self._replace(
            feature_names=pick(self.feature_names, columns) or columns,
            num_features=len(columns),
            categories=pick(self.categories, columns),
        )


class TrainingSet(NamedTuple):
    """Checked rows with their classes, and how they were observed."""

    x: Any
    """An array `(rows, features)`, or `SparseRows`."""
    classes: Int[AnyArray, " rows"]
    weights: Float[AnyArray, " rows"] | None
    """A row whose traced weight or class is bad has the weight NaN, which makes the whole fit invalid."""
    labels: Names
    feature_names: Names | None
    row_shape: tuple[int, ...]
    """The leading shape that `x` came with."""
    categories: Categories | None = None
    missing: bool = False
    """Whether `x` may have gaps."""
    noise: Noise | None = None
    """The known noise in the measured columns of `x`."""
    first_row: int = 0
    """Where these rows start among all, for error messages."""
    has_unlabeled: bool = False
    """If so, an unlabeled row has the class after the last."""

    @property
    def dtype(self) -> np.dtype:
        """The precision of a model of these rows."""
        return float_dtype(np.empty(0, self.x.dtype))

    @property
    def arrays(self) -> tuple[Any, Int[AnyArray, " rows"], Float[AnyArray, " rows"] | None]:
        return self.x, self.classes, self.weights

    @property
    def schema(self) -> Schema:
        observation = self.missing, self.noise is not None, self.has_unlabeled
        return Schema(
            self.labels, self.feature_names, self.x.shape[1], self.dtype, self.categories, *observation
        )

    def take(self, rows: Int[np.ndarray, " chosen"]) -> "TrainingSet":
        """A dense copy of some rows on the host, with their weights and their noise. They must be known."""

        def chosen(values: Any) -> np.ndarray:
            return host_value((values if kernels.is_on_accelerator(values) else host_value(values))[rows])

        return self._replace(
            x=SparseRows(self.x.matrix[rows])[:] if isinstance(self.x, SparseRows) else chosen(self.x),
            classes=chosen(self.classes),
            weights=np.ones(len(rows)) if self.weights is None else chosen(self.weights),
            noise=map_row_fields(lambda field, _: chosen(field), self.noise),
            row_shape=(len(rows),),
        )

    def between(self, start: int, stop: int) -> "TrainingSet":
        """Some of the rows, as a dense array. The noise is left as it is."""
        if start == 0 and stop >= len(self.x) and not isinstance(self.x, SparseRows):
            return self
        x, classes = self.x[start:stop], self.classes[start:stop]
        weights = None if self.weights is None else self.weights[start:stop]
        return self._replace(x=x, classes=classes, weights=weights, first_row=self.first_row + start)

    def dense_pieces(self) -> Iterator["TrainingSet"]:
        """Yields sparse rows a batch at a time, and any others whole."""
        size = self.x.batch_rows if isinstance(self.x, SparseRows) else max(1, len(self.x))
        return (self.between(start, start + size) for start in range(0, max(1, len(self.x)), size))

    def with_labels_on_host(self) -> "TrainingSet":
        """Classes and weights whose values are known become NumPy's. No weights become ones."""
        weights = np.ones(len(self.x)) if self.weights is None else self.weights
        classes, weights = (
            host_value(values) if is_concrete(values) else values for values in (self.classes, weights)
        )
        return self._replace(classes=classes, weights=weights)

    def select(self, columns: tuple[int, ...]) -> "TrainingSet":
        x = self.x.take_columns(columns) if isinstance(self.x, SparseRows) else take_columns(self.x, columns)
        schema = self.schema.select(columns)
        return self._replace(x=x, feature_names=schema.feature_names, categories=schema.categories)


def joined(chunks: Sequence[TrainingSet]) -> TrainingSet:
    """The rows of all the chunks, which are results of `take`."""
    first = chunks[0]
    if len(chunks) == 1:
        return first
    x, classes, weights = map(np.concatenate, zip(*(chunk.arrays for chunk in chunks), strict=True))
    noise = first.noise
    if per_row_bytes(noise):
        noise = jax.tree.map(lambda *fields: np.concatenate(fields), *(chunk.noise for chunk in chunks))
    missing = any(chunk.missing for chunk in chunks)
    return first._replace(
        x=x, classes=classes, weights=weights, row_shape=(len(x),), missing=missing, noise=noise
    )


def check_sparse_rows_are_known(x: object) -> None:
    """For fits that promise never to make sparse rows dense."""
    if is_traced_sparse(x):
        raise ValueError("Sparse rows cannot be traced in a fit. Close over them, or pass dense rows.")


def labeled(
    features: Features,
    y: ArrayInput,
    weights: ArrayInput | None,
    num_classes: int | None,
    labels: Iterable[Any] | None,
    unlabeled: ArrayInput | None = None,
    *,
    is_chunk: bool = False,
) -> TrainingSet:
    """Joins rows that have been read to their classes and weights.

    The weights become numbers of rows, unless this `is_chunk` of a fit, whose `WeightSums` decide that.
    """
    x = features.x
    skipped = None if unlabeled is None else _checked_mask(unlabeled, x.shape[:-1])
    is_beside = skipped is None and _are_on_accelerator(x, y)
    truth = Labels(jnp.asarray(y)) if is_beside else read_labels(y, skipped)
    shape = truth.cells.shape
    if x.ndim == 0 or x.shape[-1] == 0 or shape != x.shape[:-1]:
        raise ValueError(f"x must have shape (rows, features) and y (rows,); got {x.shape} and {shape}.")
    weights = None if weights is None else checked_weights(weights, shape, stay=is_beside)
    # The smaller arrays come to where the rows are.
    if is_concrete(x) and not (is_distributed(x) or is_beside):
        truth = truth.on_host()
        weights = widen(host_value(weights)) if is_distributed(weights) else weights
    if num_classes is not None:
        names = as_labels(labels, as_count(num_classes, "num_classes"))
        truth = indices_or_labels(y, truth, names)
    elif is_concrete(truth.cells):
        indices, names = (encode_on_device if is_beside else encode_labels)(truth, labels)
        truth = Labels(indices)
    else:
        raise ValueError("A traced y must hold class indices, and needs num_classes.")
    classes, known = as_indices(truth, len(names))
    if skipped is not None:
        classes = namespace(classes, skipped).where(skipped.reshape(-1), np.int32(len(names)), classes)
    if weights is not None and not is_chunk:
        weights = as_row_counts(weights, classes, len(names))
    if not is_concrete(known):
        weights = _invalidate(weights, known)
    rows = x if isinstance(x, SparseRows) else x.reshape(len(classes), x.shape[-1])
    data = TrainingSet(rows, classes, weights, names, features.names, shape, features.categories)
    return data._replace(has_unlabeled=skipped is not None)


def _are_on_accelerator(x: Any, y: ArrayInput) -> bool:
    """Such labels stay there, since fetching them would take longer than the fit."""
    # Within a caller's jit, work on them would be traced, and the classes would not be known.
    return kernels.is_on_accelerator(x) and kernels.is_on_accelerator(y) and is_concrete(jnp.zeros(()))


def _checked_mask(unlabeled: ArrayInput, shape: tuple[int, ...]) -> Bool[AnyArray, "*rows"] | None:
    """None if it is known to mark no row."""
    mask = as_array(unlabeled, "unlabeled")
    if mask.shape != shape or mask.dtype != bool:
        raise ValueError(
            f"unlabeled must be a Boolean mask of shape {shape}; got {mask.dtype} of shape {mask.shape}."
        )
    if not is_concrete(mask):
        return mask
    mask = host_value(mask)
    if mask.all():
        raise ValueError("Every row is unlabeled. Each class needs at least one labeled row.")
    return mask if mask.any() else None


def _invalidate(weights: Float[AnyArray, " rows"] | None, known: AnyArray) -> Float[AnyArray, " rows"]:
    """Gives rows of an unknown class the weight NaN. A row of weight 0 is padding, and may have any class."""
    if weights is None:
        return nan_unless(known, np.ones((), np.float32))
    return nan_unless(known | (weights == 0), weights)
