"""Finds rows that are copies of each other, as after oversampling or a careless join.

A held-out row whose copy was fitted makes noise look learnable. Discrete rows that merely recur are no
copies: new rows will repeat them too.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32, UInt64

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import AnyArray, float_dtype, namespace
from bayes_jax._core.checks import host_value
from bayes_jax._inputs.rows import SparseRows

MAX_CHANCE = 1e-3
"""Equal rows are copies if a table like this would hold another such row less often, by chance."""
MIN_DISTINCT_ROWS = 20
"""A table with fewer different rows is discrete."""
MIN_EVEN_SHARE, MIN_UNIQUE_SHARE = 0.7, 0.25
MAX_EXCESS = 8
"""A row that occurs over this much more than thrice as often as its class's median is a common pattern."""
FIRST_COLUMNS = 3
"""So many columns tell most tables' rows apart, which saves reading the others."""
CONTINUOUS_CHANCE = 1e-12
"""The chance of meeting a given value in a column that lies on no grid."""
ODD_FACTOR = np.uint64(0x9E3779B97F4A7C15)

KnownRows = Shaped[AnyArray, "rows d"] | SparseRows


def find_copies(
    x: KnownRows, classes: Int[np.ndarray, " rows"], weights: Float[np.ndarray, " rows"]
) -> Int[np.ndarray, " rows"] | None:
    """Each row's first copy, which may be itself, or -1 if it has none. It is None if no row has one.

    A weight of 2 or more counts as copies, and a row of weight 0 is not read.
    """
    read = np.flatnonzero(weights)
    x = x if isinstance(x, SparseRows) or kernels.is_on_accelerator(x) else host_value(x)
    if not isinstance(x, SparseRows) and weights.max(initial=0) < 2:
        first_columns = np.sort(row_hashes(x[:, :FIRST_COLUMNS])[read])
        if (first_columns[1:] != first_columns[:-1]).all():
            return None
    _, firsts, groups = np.unique(row_hashes(x)[read], return_index=True, return_inverse=True)
    firsts = read[firsts]
    totals = np.bincount(groups, weights[read])
    if len(firsts) < MIN_DISTINCT_ROWS or totals.max() < 2:
        return None
    counts = np.round(totals).astype(np.int64)
    owners = classes[firsts]
    is_copied = _are_even(counts, owners) | _are_even(counts, 0 * owners)
    # Otherwise copies stand out only among rows that are mostly unique, and occur about as often as the rest.
    is_suspect = (counts > 1) & ~is_copied & (counts <= MAX_EXCESS + 3 * _medians(counts, owners))
    is_suspect[groups[classes[read] != owners[groups]]] = False
    if is_suspect.any() and np.mean(counts <= 1) >= MIN_UNIQUE_SHARE:
        logs = _of_entries(x, firsts, totals) if isinstance(x, SparseRows) else _of_values(x[firsts], totals)
        is_copied |= is_suspect & (logs + np.log(totals.sum()) < np.log(MAX_CHANCE))
    found = np.full(len(weights), -1)
    found[read] = np.where(is_copied, firsts, -1)[groups]
    return found if is_copied.any() else None


def _medians(counts: Int[np.ndarray, " rows"], classes: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """The median count in each row's class."""
    sizes = np.bincount(classes)
    return counts[np.lexsort((counts, classes))][(sizes.cumsum() - sizes + sizes // 2)[classes]]


def _are_even(
    counts: Int[np.ndarray, " rows"], classes: Int[np.ndarray, " rows"]
) -> Bool[np.ndarray, " rows"]:
    """Whether most distinct rows of a row's class occur equally often, which rows that recur never do."""
    usual = _medians(counts, classes)
    sizes = np.bincount(classes)[classes]
    is_even = np.bincount(classes, counts == usual)[classes] >= MIN_EVEN_SHARE * sizes
    return is_even & (usual > 1) & (counts > 1) & (sizes >= MIN_DISTINCT_ROWS)


def copied_weights(
    firsts: Int[np.ndarray, " rows"], weights: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"]:
    """The weight of each row and its copies together, from `find_copies`. It is 0 for a row with none."""
    return np.where(firsts < 0, 0, np.bincount(firsts + 1, weights)[firsts + 1])


def row_hashes(x: KnownRows) -> UInt64[np.ndarray, " rows"]:
    """Equal rows, gaps included, have equal hashes."""
    if isinstance(x, SparseRows):
        matrix = x.canonical().matrix
        running = np.append(np.uint64(0), np.where(matrix.data == 0, 0, _entry_hashes(matrix)).cumsum())
        return np.diff(running[matrix.indptr])
    if kernels.is_on_accelerator(x):
        return np.ascontiguousarray(hashes_on_device(x)).view(np.uint64)[:, 0]
    hashes = np.full(len(x), ODD_FACTOR)
    for column in host_value(x).T:
        hashes = _mixed(hashes ^ _bits(column))
    return hashes


@jax.jit
def hashes_on_device(x: Shaped[Array, "rows features"]) -> UInt32[Array, "rows 2"]:
    """Like `row_hashes`, in two words, since a device has 32 bits. Murmur's steps mix each column's bits."""
    values = x.astype(np.float32)
    bits = jnp.where(values != values, np.nan, jnp.where(values == 0, 0, values)).view(np.uint32)
    salts = np.uint32(0x9E3779B9) * np.arange(1, 2 * x.shape[1] + 1, dtype=np.uint32).reshape(1, -1, 2)
    bits = bits[..., None] ^ salts
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits.sum(axis=1, dtype=np.uint32)


def _entry_hashes(matrix: Any) -> UInt64[np.ndarray, " entries"]:
    return _mixed(_mixed(matrix.indices.astype(np.uint64) + ODD_FACTOR) ^ _bits(matrix.data))


def _bits(values: Shaped[np.ndarray, " count"]) -> UInt64[np.ndarray, " count"]:
    values = values.astype(np.float64) + 0.0  # This turns -0 into 0.
    values[values != values] = np.nan
    return values.view(np.uint64)


def _mixed(words: UInt64[np.ndarray, " count"]) -> UInt64[np.ndarray, " count"]:
    """The shifts carry a float's high bits down, which a product alone would not."""
    words = (words ^ (words >> np.uint64(32))) * ODD_FACTOR
    return words ^ (words >> np.uint64(29))


def _of_values(
    distinct: Shaped[AnyArray, "rows d"], totals: Float[AnyArray, " rows"]
) -> Float[np.ndarray, " rows"]:
    """The log-chance of each distinct row, if its values were drawn one by one from the other rows."""
    xp = namespace(distinct)
    dtype = np.float64 if xp is np else float_dtype(distinct)
    totals = xp.asarray(totals, dtype)
    log_chances = xp.zeros(len(distinct), dtype)
    for column in distinct.T:
        values, places = xp.unique(column.astype(dtype), return_inverse=True)
        elsewhere = xp.bincount(places, totals)[places] - totals
        shares = xp.where(xp.bincount(places)[places] > 1, elsewhere / (totals.sum() - totals), 0)
        log_chances += xp.log(xp.maximum(shares, _chance_of_new_value(values[xp.isfinite(values)])))
    return np.asarray(log_chances)


def _chance_of_new_value(values: Float[AnyArray, " distinct"]) -> float:
    """One over the number of points of the grid that these rising values lie on."""
    gaps = values[1:] - values[:-1]
    if not gaps.size:
        return 1 / 2
    steps = gaps / gaps.min()
    is_on_grid = bool((values == values.round()).all() or abs(steps - steps.round()).max() < 0.01)
    return max(CONTINUOUS_CHANCE, is_on_grid / (1 + float(steps.sum())))


def _of_entries(
    x: SparseRows, firsts: Int[np.ndarray, " rows"], totals: Float[np.ndarray, " rows"]
) -> Float[AnyArray, "..."]:
    """`_of_values` for the stored entries alone. A new value that is no count is taken for continuous."""
    matrix = x.canonical().matrix[firsts]
    owners = np.repeat(np.arange(len(firsts)), np.diff(matrix.indptr))
    places = np.unique(_entry_hashes(matrix), return_inverse=True)[1]
    elsewhere = np.bincount(places, totals[owners])[places] - totals[owners]
    values = matrix.data.astype(np.float64)
    of_new_value = np.where(values == np.round(values), 1 / totals.sum(), CONTINUOUS_CHANCE)
    shares = np.maximum(elsewhere / totals.sum(), of_new_value)
    return np.bincount(owners, np.where(values == 0, 0, np.log(shares)), len(firsts))
