"""`moments` of rows that lie on the host: in float64, whatever JAX's precision."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped

from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.layout import Layout
from bayes_jax._kernels.backend import Target
from bayes_jax._kernels.dispatch.choice import NATIVE_CPU, prefers_native_cpu
from bayes_jax._kernels.dispatch.primitive import dispatch
from bayes_jax._kernels.host.rows import joined, without_copy
from bayes_jax._kernels.numerics.statistics import Statistics
from bayes_jax._kernels.operands import Groups, Members
from bayes_jax._kernels.operations import MOMENTS, Call

CHUNK_VALUES = 2**16
MAX_PRODUCT_ROWS = 2048
MIN_NATIVE_VALUES = 2**22
"""NumPy sums fewer values in less time than a new shape takes to compile."""


def host_moments(members: Members, groups: Groups) -> Statistics:
    """A class with a value that is not finite gets statistics that are not finite."""
    if _suits_native(members, groups):
        call = Call(MOMENTS, members, groups, None)
        if NATIVE_CPU.supports(call, Target("cpu")):
            # Known rows give known statistics, even while a caller is being traced.
            with jax.enable_x64(True), jax.core.eval_context():
                found = without_copy(
                    functools.partial(_natively, groups, members.classes, members.weights), members.x
                )
            return Statistics(*map(np.array, found))
    return _with_numpy(members, groups)


@jax.jit
def _natively(
    groups: Groups, classes: Int[AnyArray, "..."], weights: Float[AnyArray, "..."] | None, x: Any
) -> Statistics:
    with joined(x) as rows:
        return dispatch(Call(MOMENTS, Members(rows, classes, weights), groups, None))


def _suits_native(members: Members, groups: Groups) -> bool:
    """The native kernel fills a matrix for each class, even a tied one, which few rows do not pay for."""
    layout = groups.layout
    rows, features = members.x.shape
    is_wasteful = layout.dense and layout.tied and rows < groups.num_classes * features
    return members.x.size >= MIN_NATIVE_VALUES and not is_wasteful and prefers_native_cpu()


def _with_numpy(members: Members, groups: Groups) -> Statistics:
    weights = None if members.weights is None else np.asarray(members.weights)
    total = Statistics.zeros(groups, members.x.shape[1])
    with np.errstate(invalid="ignore"):
        _add_rows(total, np.asarray(members.x), np.asarray(members.classes), weights, groups.layout)
    return total


def _add_rows(
    total: Statistics,
    x: Shaped[np.ndarray, "rows d"],
    classes: Int[np.ndarray, " rows"],
    weights: Float[np.ndarray, " rows"] | None,
    layout: Layout,
) -> None:
    """Sets the counts and means of `total`, and adds to its scatter.

    Each class is cut into segments, and segments of equal length are summed together.
    """
    count, features = total.means.shape
    if weights is not None:
        classes = np.where(weights > 0, classes, count)
    # NumPy sorts small integers by radix.
    order = np.argsort(classes.astype(np.min_scalar_type(count)), kind="stable")
    # A matrix product needs several rows for each column, to pay for writing its result.
    most = max(16, CHUNK_VALUES // features, min(2 * features, MAX_PRODUCT_ROWS) * layout.dense)
    owners, starts, lengths = _segments(np.bincount(classes, minlength=count)[:count], most)
    counts = np.empty(len(owners))
    means = np.empty((len(owners), features))
    for batch in _batches(lengths, most):
        chosen = order[starts[batch, None] + np.arange(lengths[batch[0]])]
        counts[batch], means[batch], rows = _centered(x, weights, chosen)
        rows = rows.reshape(1, -1, features) if layout.tied else rows
        scatter = rows.mT @ rows if layout.dense else np.einsum("bij,bij->bj", rows, rows)
        # Only a class's last segment is short enough to share a batch, so no owner comes twice.
        total.scatter[slice(1) if layout.tied else owners[batch]] += scatter
    if (np.diff(owners) == 0).any():
        # What is left is the scatter between the segments, whose means count as weighted rows.
        _add_rows(total, means, owners, counts, layout)
    else:
        total.counts[owners], total.means[owners] = counts, means


def _segments(sizes: Int[np.ndarray, " classes"], most: int) -> tuple[Int[np.ndarray, " segments"], ...]:
    """The class of each segment, where it starts among the sorted rows, and its length."""
    pieces = -(-sizes // most)
    owners = np.repeat(np.arange(len(sizes)), pieces)
    places = np.arange(len(owners)) - (np.cumsum(pieces) - pieces)[owners]
    lengths = np.minimum(sizes[owners] - most * places, most)
    return owners, np.cumsum(lengths) - lengths, lengths


def _batches(lengths: Int[np.ndarray, " segments"], most: int) -> Iterator[Int[np.ndarray, " batch"]]:
    """Yields segments of one length, with no more than `most` rows in all."""
    for length in np.unique(lengths).tolist():
        alike = np.flatnonzero(lengths == length)
        size = most // length
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _centered(
    x: Shaped[np.ndarray, "rows d"],
    weights: Float[np.ndarray, " rows"] | None,
    chosen: Int[np.ndarray, "batch length"],
) -> tuple[Float[np.ndarray, " batch"], Float[np.ndarray, "batch d"], Float[np.ndarray, "batch length d"]]:
    """Each segment's weight and mean, and its rows' deviations times the roots of their weights."""
    rows = (x.take(chosen, axis=0) if x.flags.c_contiguous else x[chosen]).astype(np.float64, copy=False)
    chosen_weights = np.ones(chosen.shape) if weights is None else weights[chosen].astype(np.float64)
    counts = chosen_weights.sum(axis=1)
    # Deviations from one of the rows are exactly 0 in a constant column, which those from a mean are not.
    pivots = rows[:, :1].copy()
    rows -= pivots
    shifts = chosen_weights[:, None] @ rows / counts[:, None, None]
    rows -= shifts
    if weights is not None:
        rows *= np.sqrt(chosen_weights)[..., None]
    return counts, (pivots + shifts)[:, 0], rows
