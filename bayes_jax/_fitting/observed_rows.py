"""Training rows with gaps or error bars, and sums over them in memory that does not grow with the rows."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import AnyArray, as_float, default_float, is_concrete, namespace
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.layout import Layout
from bayes_jax._core.linalg import diagonal
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import per_row, pytree, static
from bayes_jax._core.rowwise import check_row_axes, map_row_fields, split_per_row
from bayes_jax._fitting.copies import hashes_on_device, row_hashes
from bayes_jax._fitting.fences import Fences
from bayes_jax._fitting.frame import Frame
from bayes_jax._inputs.arrays import as_operand
from bayes_jax._inputs.names import describe_column
from bayes_jax._inputs.rows import Header
from bayes_jax._inputs.sharding import RowLayout, is_distributed, map_shards, row_layout
from bayes_jax._noise.base import checked_noise
from bayes_jax._sources.source import Source
from bayes_jax._sources.training_set import TrainingSet

PIECE_CELLS = 2**22
"""More cells than this are taken a piece at a time."""

Summarizer: TypeAlias = Callable[["Batch", Any], Any]
"""From rows and any parameters to sums that merge as `Statistics` do. A static argument of `jit`."""


class SeenValues(NamedTuple):
    """Labeled rows that are 0 wherever they are not `visible`."""

    x: Float[Array, "rows features"]
    classes: Int[Array, " rows"]
    weights: Float[Array, " rows"]
    visible: Bool[Array, "rows features"]
    noise: Float[Array, "rows features ..."] | None
    """Variances or covariance matrices."""


@pytree
class ObservedRows:
    x: Shaped[AnyArray, "rows features"] = per_row(1)
    classes: Int[AnyArray, " rows"] = per_row(0)
    weights: Float[AnyArray, " rows"] | None = per_row(0)
    deviations: Float[AnyArray, "... #features"] | None = per_row(1)
    covariances: Float[AnyArray, "... features features"] | None = per_row(2)
    missing: bool = static()
    dtype: np.dtype = static()
    """The precision to work in."""
    mixing: Float[AnyArray, "sources features"] | None = None
    """If it is given, the `deviations` are those of its sources of error."""
    index: UInt32[AnyArray, " rows"] | None = per_row(0, default=None)
    """Each row's place among all, if its random draws depend on that."""
    fences: Fences | None = None
    """If they are given, sums take the stand-ins of wild values."""

    def cleaned(self) -> tuple[SeenValues, Bool[Array, "#rows #features"]]:
        """What was seen of the rows, and where their noise is good. Bad noise makes a value NaN."""
        x = jnp.asarray(self.x, self.dtype)
        weights = jnp.ones(len(x), x.dtype) if self.weights is None else jnp.asarray(self.weights, x.dtype)
        visible = (weights != 0)[:, None] & (~jnp.isnan(x) if self.missing else jnp.ones(x.shape, bool))
        noise = None
        good = jnp.ones_like(visible)
        if self.mixing is not None:
            # This only guides where EM starts, so it may drop each value that a lost source touches.
            errors = jnp.broadcast_to(jnp.asarray(self.deviations, x.dtype), (len(x), len(self.mixing)))
            squares = jnp.square(jnp.asarray(self.mixing, x.dtype))

            def touches(flags: Bool[Array, "rows sources"]) -> Bool[Array, "rows features"]:
                return matmul(as_float(flags, x), as_float(squares > 0, x)) > 0

            is_finite = jnp.square(errors) < jnp.inf
            good = ~(visible & touches(~(errors >= 0)))
            visible &= ~(touches(~is_finite) & jnp.isfinite(x) & good)
            noise = jnp.where(visible, matmul(jnp.square(jnp.where(is_finite, errors, 0)), squares), 0)
        elif self.deviations is not None:
            deviations, good = kernels.clean_deviations(jnp.asarray(self.deviations, x.dtype), visible)
            noise = deviations**2
        elif self.covariances is not None:
            # A matrix is judged in the precision that it came in.
            matrices = jnp.broadcast_to(self.covariances, (*x.shape, x.shape[1]))
            matrices, good = kernels.clean_covariances(matrices, visible)
            noise = matrices.astype(x.dtype)
        values = jnp.where(visible, jnp.where(good, x, jnp.nan), 0)
        return SeenValues(values, jnp.asarray(self.classes), weights, visible, noise), good

    @property
    def row_cells(self) -> int:
        return self.x.shape[1] ** (1 if self.covariances is None else 2)


def error_variances(members: SeenValues) -> Float[Array, "rows features"]:
    if members.noise is None:
        return jnp.zeros_like(members.x)
    noise = jnp.asarray(members.noise)
    return noise if noise.ndim == 2 else diagonal(noise)


class Batch(NamedTuple):
    rows: ObservedRows
    members: SeenValues
    """The same rows, cleaned."""

    @staticmethod
    def of(rows: ObservedRows) -> "Batch":
        if rows.fences is not None:
            members = rows.cleaned()[0]
            noise = jnp.where(members.visible, error_variances(members), jnp.inf)
            x = rows.fences.tamed(jnp.asarray(rows.x, rows.dtype), members.classes, noise)
            rows = dataclasses.replace(rows, x=x, fences=None)
        return Batch(rows, rows.cleaned()[0])


@pytree
class _Shared:
    """Values that every shard gets whole."""

    value: Any


def summer(rows: ObservedRows, shards: RowLayout | None) -> Callable[[Summarizer, Any, Layout], Any]:
    """Returns a traceable function that merges a summarizer's statistics over all batches and shards."""
    batch_rows = max(1, PIECE_CELLS // rows.row_cells)
    # Rows that are few enough are cleaned once, and not at each step of EM.
    whole = Batch.of(rows) if shards is None and len(rows.x) <= batch_rows else None

    def total(summarize: Summarizer, parameters: Any, layout: Layout) -> Any:
        def on_shard(_: None, given: tuple[ObservedRows, _Shared]) -> Any:
            local = _sum_batches(
                lambda batch: summarize(Batch.of(batch), given[1].value),
                given[0],
                batch_rows,
                layout,
            )
            return local.merge_across(shards.mesh_axes, layout) if shards and shards.mesh_axes else local

        if whole is not None:
            return summarize(whole, parameters)
        return map_shards(on_shard, shards, None, (rows, _Shared(parameters)), reduces=True)

    return total


def _sum_batches(
    summarize: Callable[[ObservedRows], Any], rows: ObservedRows, size: int, layout: Layout
) -> Any:
    if len(rows.x) <= size:
        return summarize(rows)
    shared, by_row = split_per_row(rows, (len(rows.x),))
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(summarize, rows))
    return kernels.fold_rows(
        lambda total, batch: total.merge(summarize(dataclasses.replace(shared, **batch)), layout),
        zeros,
        by_row,
        size,
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sum_piece(
    summarize: Summarizer, layout: Layout, shards: RowLayout | None, rows: ObservedRows, parameters: Any
) -> Any:
    return summer(rows, shards)(summarize, parameters, layout)


def _sum_on_host(summarize: Summarizer, parameters: Any, layout: Layout, rows: ObservedRows) -> Any:
    found = _sum_piece(summarize, layout, row_layout(rows.x), rows, parameters)
    return jax.tree.map(host_value, found) if is_concrete(found) else found


def _merge(layout: Layout, first: Any, second: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return first.merge(second, layout)


def working_dtype(source: Source, *, is_eager: bool) -> np.dtype:
    """Outside any trace, rows on the host are summed in float64, as those of a direct fit are."""
    is_widened = is_eager and kernels.has_float64() and not source.is_on_accelerator
    return np.dtype(np.float64) if is_widened else source.schema.dtype


def allowing(dtype: np.dtype) -> AbstractContextManager[Any]:
    """Turns x64 on if `dtype` needs it."""
    return jax.enable_x64(np.float64 in (dtype, default_float()))


class Pieces:
    """The rows of a source, as pieces that each go through one compiled call."""

    def __init__(
        self,
        source: Source,
        dtype: np.dtype,
        *,
        is_eager: bool,
        frame: Frame | None = None,
        numbered: bool = False,
        by_value: bool = False,
    ) -> None:
        """The rows are moved into the `frame`. If `numbered`, they get an index: a hash if `by_value`."""
        self.frame = frame
        self.numbered = numbered
        self.by_value = by_value
        self.fences: Fences | None = None
        self.source = source
        self.dtype = dtype
        self.is_eager = is_eager
        first = [] if source.whole is None else list(itertools.islice(self._split(source.whole), 2))
        self.only = first[0][1] if len(first) == 1 else None
        """The one piece, if there are no more."""

    def sum(self, summarize: Summarizer, parameters: Any, layout: Layout) -> Any:
        """The merged statistics of all pieces, in NumPy unless they are traced."""
        if self.only:
            return _sum_on_host(summarize, parameters, layout, self.only)
        of_batch = functools.partial(self._sum_batch, summarize, parameters, layout)
        return self.source.reduce(of_batch, functools.partial(_merge, layout))

    def _sum_batch(self, summarize: Summarizer, parameters: Any, layout: Layout, data: TrainingSet) -> Any:
        sums = (_sum_on_host(summarize, parameters, layout, rows) for _, rows in self._split(data))
        return functools.reduce(functools.partial(_merge, layout), sums)

    def with_fences(self, fences: Fences | None) -> "Pieces":
        """The same pieces with other `fences`, which must be in their frame."""
        pieces = copy.copy(self)
        pieces.fences = fences
        pieces.only = self.only and dataclasses.replace(self.only, fences=fences)
        return pieces

    def explain_bad_values(self) -> None:
        """Raises an error that names the first bad value."""

        def check(batch: TrainingSet) -> None:
            for data, rows in self._split(batch):
                _check_values(data, jax.tree.map(host_value, rows))

        self.source.reduce(check, lambda *_: None)

    def _index(self, x: Any, first: int) -> UInt32[AnyArray, " rows"]:
        if kernels.is_on_accelerator(x):
            if self.by_value:
                return hashes_on_device(x)[:, 0]
            return jnp.arange(len(x), dtype=np.uint32) + np.uint32(first % 2**32)
        return (row_hashes(host_value(x)) if self.by_value else first + np.arange(len(x))).astype(np.uint32)

    def _split(self, data: TrainingSet) -> Iterator[tuple[TrainingSet, ObservedRows]]:
        *errors, mixing = noise_errors(data)
        count = len(data.x)
        stays_put = is_distributed(data.x) or kernels.is_on_accelerator(data.x)
        is_split = self.is_eager and not stays_put and kernels.is_on_host(data.arrays[1:])
        cells = data.x.shape[1] ** (1 if errors[1] is None else 2)
        size = max(1, PIECE_CELLS // cells if is_split else count)
        for start in range(0, max(1, count), size):
            piece = data.between(start, start + size)
            deviations, covariances = (
                value if value is None or value.ndim == rank or size >= count else value[start : start + size]
                for rank, value in enumerate(errors, 1)
            )
            index = self._index(piece.x, piece.first_row) if self.numbered else None
            rows = ObservedRows(
                *piece.arrays, deviations, covariances, data.missing, self.dtype, mixing, index, self.fences
            )
            rows = self.frame.applied(rows) if self.frame else rows
            rows = dataclasses.replace(rows, x=as_operand(rows.x, "x"))
            is_padded = is_split and kernels.is_on_host(rows)
            yield piece, _padded(rows, size) if is_padded else rows


def noise_errors(
    data: TrainingSet,
) -> tuple[Float[AnyArray, "..."] | None, Float[AnyArray, "..."] | None, Float[AnyArray, "..."] | None]:
    """The noise's deviations or its covariances, with flat rows, and any mixing matrix."""
    if data.noise is None:
        return None, None, None
    noise = checked_noise(data.noise, data.x.shape[1], Header(data.feature_names))
    if not noise.is_gaussian:
        raise ValueError("Only Gaussian noise can be taken out of a fit.")
    given: Any = noise.sources() or (noise.additive().errors(), None)
    errors, mixing = given
    rank = noise.additive().rank if mixing is None else 1
    mixing = host_value(mixing) if mixing is not None and is_concrete(mixing) else mixing
    check_row_axes(errors.shape, rank, data.row_shape, "noise")
    if kernels.is_on_host(errors) or (is_distributed(errors) and kernels.is_on_host(data.x)):
        errors = host_value(errors)
    if errors.ndim > rank:
        core = errors.shape[-rank:]
        errors = namespace(errors).broadcast_to(errors, data.row_shape + core).reshape(len(data.x), *core)
    return (errors, None, mixing) if rank == 1 else (None, errors, None)


def _padded(rows: ObservedRows, most: int) -> ObservedRows:
    """Adds rows of weight 0, an eighth more at most, so that fits of similar size share a compilation."""
    count = len(rows.x)
    step = max(64, 1 << max(0, count.bit_length() - 4))
    extra = min(most, max(1, -(-count // step)) * step) - count
    weights = np.ones(count) if rows.weights is None else rows.weights
    return map_row_fields(
        lambda value, _: np.pad(value, [(0, extra)] + [(0, 0)] * (value.ndim - 1)) if extra else value,
        dataclasses.replace(rows, weights=weights),
    )


def _check_values(data: TrainingSet, rows: ObservedRows) -> None:
    members, good = rows.cleaned()
    require(
        np.isfinite(rows.x) | ~np.asarray(members.visible),
        lambda row, column: (
            f"x is {rows.x[row, column]} in row {data.first_row + row}, "
            f"{describe_column(column, data.feature_names)}. "
            "Only NaN counts as missing, and only with missing=True."
        ),
    )
    require(
        good, lambda row, _: f"The noise of row {data.first_row + row} is not finite, or is no covariance."
    )
