"""All pairs of classes, a batch at a time. Neither memory nor the program grows with the number of pairs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._bounds.best_beta import PairBound, pair_bounds, tied_bounds
from bayes_jax._core.arrays import AnyArray, Scalar, namespace, variation
from bayes_jax._core.products import matmul
from bayes_jax._kernels import UNION_GRADIENT
from bayes_jax._models.chernoff import Classes

BATCH_VALUES = 2**20
"""One batch of pairs has at most this many parameters."""
MAX_BATCH_PAIRS = 2**16
MAX_SAVED_VALUES = 2**24
"""Up to this size, the gradients that come with the batches' sums are kept for the backward pass."""
FEW_CLASSES = 32
"""Up to this many classes have so few pairs that a list of them costs nothing."""
FEW_FEATURES = 8
"""With up to this many features, differences are as quick as a Gram matrix."""
MAX_CANCELLATION = 32
"""A Gram matrix gives a squared distance only if the two squared lengths add to at most this many of it."""


class Pairs(NamedTuple):
    """One batch. The indices broadcast to the shape of `counted`."""

    first: Int[Array, "..."]
    second: Int[Array, "..."]
    counted: Bool[Array, "..."]
    """False for padding. Where it is true, `first` is less than `second`."""
    bounds: Callable[[Array, Array, Scalar | None], PairBound]
    """A function of the two classes' log-weights, and a β, or None for each pair's best."""
    squared: Any = None
    """The squared distances, if the batch is one of `square_batches`."""
    index: Any = None
    """Otherwise, the list of the pairs. Its padding pairs a class with itself."""

    def masked(self, log_values: Float[Array, "..."]) -> Float[Array, "..."]:
        return jnp.where(self.counted, log_values, -jnp.inf)

    def indices(self, places: Int[Array, " chosen"]) -> Int[Array, "chosen 2"]:
        """The two classes at each of these places in the flattened batch."""
        both = (
            jnp.broadcast_to(indices, self.counted.shape).ravel() for indices in (self.first, self.second)
        )
        return jnp.stack([indices[places] for indices in both], axis=1)

    def greatest(
        self, values: Float[Array, "..."], count: int
    ) -> tuple[Float[Array, " kept"], Int[Array, "kept 2"]]:
        """The greatest values, and their pairs. If the batch has too few, the rest are minus infinity."""
        values = self.masked(values).ravel()
        if count >= len(values):
            return values, self.indices(jnp.arange(len(values)))
        places = lax.top_k(lax.stop_gradient(values), count)[1]
        return values[places], self.indices(places)


class PairBatches(NamedTuple):
    num_batches: int
    batch: Callable[[Any], Pairs]
    """A function of a batch's number."""
    saved: tuple[str, ...] = ()
    """The names of the values that a backward pass does not compute again."""

    def map(self, function: Callable[[Pairs], Any]) -> Any:
        """Stacks each batch's result. The backward pass computes the batches again."""
        if self.num_batches == 1:
            return jax.tree.map(lambda leaf: leaf[None], function(self.batch(np.int32(0))))
        return lax.map(self._recomputed(function), self._numbers())

    def table(self, function: Callable[[Pairs], Array], zeros: Float[Array, "classes classes"]) -> Array:
        """Writes each pair's value above the diagonal."""

        def entries(pairs: Pairs) -> tuple[Array, Array, Array]:
            return pairs.first, pairs.second, jnp.where(pairs.counted, function(pairs), 0)

        def write(table: Array, number: Array) -> tuple[Array, None]:
            first, second, values = self._recomputed(entries)(number)
            return table.at[first, second].add(values), None

        if self.num_batches == 1:
            first, second, values = entries(self.batch(np.int32(0)))
            return zeros.at[first, second].add(values)
        return lax.scan(write, zeros, self._numbers())[0]

    def _numbers(self) -> Int[Array, " batches"]:
        return jnp.arange(self.num_batches, dtype=jnp.int32)

    def _recomputed(self, function: Callable[[Pairs], Any]) -> Callable[[Array], Any]:
        policy = jax.checkpoint_policies.save_only_these_names(*self.saved)
        return jax.checkpoint(lambda number: function(self.batch(number)), prevent_cse=False, policy=policy)


def pair_batches(classes: Classes) -> PairBatches:
    """The pairs of different classes, or of their components. Few classes come in `all_pairs`' order."""
    points = classes.whitened_means() if classes.count > FEW_CLASSES else None
    return _one_by_one(classes) if points is None else square_batches(points, classes.components)


def _one_by_one(classes: Classes) -> PairBatches:
    count, components = classes.count, classes.components
    total = count * (count - components) // 2
    if total > 2**31 - 2 * MAX_BATCH_PAIRS:
        raise ValueError(
            f"{count:,} classes or components make {total:,} pairs; the limit is about 2³¹, unless they "
            "share their covariance. Keep fewer with select_classes."
        )
    # The kernels copy no parameters for a pair.
    factored = classes.factored()
    pair_values = classes.pair_values if factored is None else 1
    num_batches = max(1, -(-total // max(1, min(MAX_BATCH_PAIRS, BATCH_VALUES // pair_values))))
    size = -(-total // num_batches)

    def batch(number: Int[AnyArray, ""]) -> Pairs:
        xp = namespace(number)
        places = number * size + xp.arange(size, dtype=np.int32)
        first, second = _from_the_end(xp.maximum(total - 1 - places, 0), count, components)
        second = xp.where(places < total, second, first)
        index = jnp.asarray(xp.stack([first, second], axis=1))
        bounds = functools.partial(pair_bounds, classes, index)
        return Pairs(
            jnp.asarray(first), jnp.asarray(second), jnp.asarray(places < total), bounds, index=index
        )

    saves_gradients = factored is not None and num_batches * factored.factors.size <= MAX_SAVED_VALUES
    return PairBatches(num_batches, batch, (UNION_GRADIENT,) if saves_gradients else ())


def _from_the_end(
    later: Int[AnyArray, " pairs"], count: int, components: int
) -> tuple[Int[AnyArray, "..."], Int[AnyArray, "..."]]:
    """The members of the pair that has so many `later` ones. A search would cost more than its bound."""
    xp = namespace(later)

    def triangle(side: Any) -> Any:
        """`side (side + 1) / 2`, with no overflow on the way."""
        return (side + 1) // 2 * (side | 1)

    # So many classes have all their pairs after this one. The root is right to within 1.
    blocks = later // components**2
    side = xp.sqrt(2 * blocks.astype(np.float32)).astype(np.int32)
    side = xp.where(triangle(side) > blocks, side - 1, side)
    rest = later - triangle(side) * components**2
    partners = (side + 1) * components
    rows, columns = (0, rest) if components == 1 else xp.divmod(rest, partners)
    return count - 1 - partners - rows, count - 1 - columns


def square_batches(points: Float[Array, "classes d"], components: int) -> PairBatches:
    """Classes that share a covariance need only their distances, which come a square at a time."""
    count = len(points)
    parts = -(-count // int(MAX_BATCH_PAIRS**0.5))
    side = -(-count // parts)
    padded = jnp.pad(points, ((0, parts * side - count), (0, 0)), mode="edge").reshape(parts, side, -1)
    indices = jnp.arange(parts * side, dtype=jnp.int32).reshape(parts, side)
    ends = np.cumsum(np.arange(parts, 0, -1), dtype=np.int32)

    def batch(number: Int[AnyArray, ""]) -> Pairs:
        row = (ends <= number).sum(dtype=np.int32)
        column = parts + (number - jnp.asarray(ends)[row])
        first = indices[row][:, None]
        second = indices[column][None]
        counted = (first // components < second // components) & (second < count)
        squared = squared_distances(padded[row], padded[column], counted)
        first, second = jnp.minimum(first, count - 1), jnp.minimum(second, count - 1)
        return Pairs(first, second, counted, functools.partial(tied_bounds, squared), squared)

    return PairBatches(int(ends[-1]), batch)


def squared_distances(
    left: Float[Array, "rows d"], right: Float[Array, "columns d"], counted: Bool[Array, "rows columns"]
) -> Float[Array, "rows columns"]:
    """From a Gram matrix, unless that would cancel for a counted pair. It always gives the derivatives."""
    center = lax.stop_gradient(left.mean(axis=0, keepdims=True))
    near_left, near_right = left - center, right - center
    lengths = jnp.square(near_left).sum(axis=1)[:, None] + jnp.square(near_right).sum(axis=1)[None]
    quick = lengths - 2 * matmul(near_left, near_right.T)
    left, right, frozen, lengths = lax.stop_gradient((left, right, quick, lengths))

    def from_differences() -> Float[Array, "rows columns"]:
        if left.shape[1] <= FEW_FEATURES:
            return sum(jnp.square(a[:, None] - b[None]) for a, b in zip(left.T, right.T, strict=True))  # type: ignore[return-value]
        return lax.map(lambda point: jnp.square(right - point[None]).sum(axis=1), left)

    if left.shape[1] <= FEW_FEATURES:
        precise = from_differences()
    else:
        is_safe = (~counted | (lengths <= MAX_CANCELLATION * frozen) & (lengths < jnp.inf)).all()
        precise = lax.cond(is_safe, lambda: frozen, from_differences)
    return precise + variation(jnp.where(jnp.isfinite(frozen), quick, 0))
