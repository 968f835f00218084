"""The rows of a factor analysis, and batches of classes of similar size."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import AnyArray, cast_floats, is_concrete, namespace
from bayes_jax._core.checks import host_value
from bayes_jax._fitting.observed_rows import noise_errors
from bayes_jax._inputs.rows import SparseRows
from bayes_jax._sources.training_set import TrainingSet

BATCH_VALUES = 2**19
MAX_PADDING = 1.125
"""The largest class of a batch has at most this many times the rows of the smallest."""


class ProblemRows(NamedTuple):
    """The rows of a batch of problems. Those of weight 0 are padding, and may hold anything."""

    x: Float[AnyArray, "batch rows d"]
    weights: Float[AnyArray, "batch rows"]
    classes: Int[AnyArray, "batch rows"]
    error_bars: Float[AnyArray, "#batch #rows #d"] | None

    def deviations(self, means: Float[AnyArray, "classes d"]) -> Float[AnyArray, "batch rows d"]:
        """The rows less their classes' means: 0 in the padding, and NaN in a gap."""
        xp = namespace(self.x, means)
        return xp.where(
            self.weights[..., None] != 0, self.x - xp.asarray(means, self.x.dtype)[self.classes], 0
        )


def error_bars(data: TrainingSet) -> Float[AnyArray, "..."] | None:
    deviations, covariances, mixing = noise_errors(data)
    if covariances is not None or mixing is not None:
        raise ValueError(
            "A low-rank fit takes one error bar for each feature, and no errors that are correlated. "
            "Pass gaussian_noise(std), or use covariance_type='full' or 'tied'."
        )
    return (
        deviations
        if deviations is None or not is_concrete(deviations) or kernels.is_on_accelerator(data.x)
        else host_value(deviations)
    )


def map_problems(
    solve: Callable[[ProblemRows], Any], data: TrainingSet, *, tied: bool, least_rows: int | None
) -> Any:
    """Stacks what `solve` finds for each class, or if they are `tied` for all together.

    A problem takes as much memory as one of `least_rows`, however few it has. With None, all are one batch.
    """
    bars = error_bars(data)
    if not is_concrete(data.arrays):
        return _map_traced(solve, data, bars, tied)
    data, count = data.with_labels_on_host(), len(data.labels)
    weights = np.asarray(data.weights)
    classes = np.where(weights > 0, data.classes, count)
    order = np.argsort(classes, kind="stable")
    sizes = np.bincount(classes, minlength=count)[:count]
    sizes = sizes.sum(keepdims=True) if tied else sizes
    starts = np.cumsum(sizes) - sizes
    result = None
    is_on_device = kernels.is_on_accelerator(data.x)
    solve = jax.jit(solve) if is_on_device else solve
    dtype = data.dtype if is_on_device else np.dtype(np.float64)
    batches = (
        [np.arange(len(sizes))] if least_rows is None else _similar_sizes(sizes, data.x.shape[1], least_rows)
    )
    for batch in batches:
        places = np.arange(max(1, sizes[batch].max()))[None]
        is_real = places < sizes[batch, None]
        chosen = order[np.where(is_real, starts[batch, None] + places, 0)]
        owners = (
            np.minimum(classes[chosen], count - 1) if tied else np.broadcast_to(batch[:, None], chosen.shape)
        )
        chosen_bars = None if bars is None else bars[chosen] if bars.ndim == 2 else bars.reshape(1, 1, -1)
        chosen_weights = (weights[chosen] * is_real).astype(dtype)
        found = solve(
            ProblemRows(_take(data.x, chosen).astype(dtype, copy=False), chosen_weights, owners, chosen_bars)
        )
        if result is None:
            result = jax.tree.map(lambda leaf: np.zeros((len(sizes), *leaf.shape[1:]), leaf.dtype), found)
        for whole, part in zip(jax.tree.leaves(result), jax.tree.leaves(found), strict=True):
            whole[batch] = part
    return cast_floats(result, np.dtype(np.float64)) if is_on_device else result


def _similar_sizes(
    sizes: Int[np.ndarray, " problems"], features: int, least_rows: int
) -> Iterator[Int[np.ndarray, " batch"]]:
    order = np.argsort(sizes, kind="stable")
    rising = sizes[order]
    start = 0
    while start < len(order):
        most = max(1, BATCH_VALUES // (max(int(rising[start]), least_rows) * features))
        stop = min(start + most, int(np.searchsorted(rising, int(MAX_PADDING * rising[start]), side="right")))
        yield order[start:stop]
        start = stop


def _take(x: Any, chosen: Int[np.ndarray, "batch rows"]) -> Shaped[AnyArray, "batch rows d"]:
    if isinstance(x, SparseRows):
        return SparseRows(x.matrix[chosen.ravel()])[:].reshape(*chosen.shape, -1)
    return (x if kernels.is_on_accelerator(x) else host_value(x))[chosen]


def _map_traced(solve: Callable[[ProblemRows], Any], data: TrainingSet, bars: Any, tied: bool) -> Any:
    """The sizes of the classes are not known, so each reads all rows, with the weight 0 for the others'."""
    x = jnp.asarray(data.x, data.dtype)[None]
    classes = jnp.asarray(data.classes)[None]
    weights = jnp.ones_like(x[..., 0]) if data.weights is None else jnp.asarray(data.weights, x.dtype)[None]
    bars = None if bars is None else jnp.broadcast_to(jnp.asarray(bars, x.dtype), x.shape)
    if tied:
        return solve(ProblemRows(x, weights, classes, bars))

    def of_class(index: Any) -> Any:
        found = solve(ProblemRows(x, jnp.where(classes == index, weights, 0), classes, bars))
        return jax.tree.map(lambda leaf: leaf[0], found)

    return lax.map(of_class, jnp.arange(len(data.labels), dtype=classes.dtype))
