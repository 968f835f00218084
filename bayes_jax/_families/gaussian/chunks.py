"""The public calls that summarize chunks of rows, and merge the summaries."""

import dataclasses

from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core.arrays import as_float, namespace
from bayes_jax._families.gaussian.column_moments import by_column, wide_column_moments
from bayes_jax._families.gaussian.moments import Moments, matrix_type, merged, summarize
from bayes_jax._families.gaussian.sizes import MOMENTS_COPIES, check_size
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.rows import read_features
from bayes_jax._sources.source import InMemory
from bayes_jax._sources.training_set import labeled
from bayes_jax._sources.weights import WeightSums, checked_decay, weight_sums


@fits_collections(in_tasks=False)
def moments(
    x: ArrayInput,
    y: ArrayInput,
    num_classes: int,
    *,
    covariance_type: str = "full",
    weights: ArrayInput | None = None,
    missing: bool = False,
) -> Moments:
    """The statistics of a chunk of rows, for `merge_moments` and `gaussian_from_moments`.

    `y` holds class indices, and classes may be absent. Weights are as in `fit_gaussian`, over all
    the chunks; a row of weight 0 is not read. Row-sharded arrays are reduced where they lie.
    With `missing`, a type that has no correlations reads NaN as a gap, and still merges exactly.

    Returns:
        A pytree with `.counts` `(C,)` and `.means` `(C, d)`.

    >>> first, second = bj.moments([[0.0]], [0], 2), bj.moments([[2.0], [7.0]], [0, 1], 2)
    >>> bj.merge_moments(first, second).means.tolist()
    [[1.0], [7.0]]
    """
    kind = matrix_type(covariance_type, "moments")
    data = labeled(read_features(x), y, weights, num_classes, None, is_chunk=True)
    check_size(kind, (len(data.labels), data.x.shape[1]), MOMENTS_COPIES, InMemory(data).device_dtype)
    if not missing:
        found = summarize(data, kind)
    elif kind.layout.dense:
        raise ValueError(
            f"With gaps, a {covariance_type!r} covariance needs EM on all the rows, so it has no moments. "
            "Use fit_gaussian with missing=True, or a diagonal or spherical covariance_type."
        )
    else:
        counts, seen, means, squares = wide_column_moments(InMemory(data._replace(missing=True)))
        scatter = kind.layout.pool(squares)
        found = Moments(counts, means, scatter, kind.name, data.dtype, data.feature_names, seen=seen)
    if weights is None or data.weights is None:
        sums = WeightSums(found.counts, 0 * found.counts + 1, 0 * found.counts)
    else:
        sums = weight_sums(data.weights, data.classes, len(data.labels))
    xp = namespace(found)
    sums = WeightSums(*(xp.asarray(part, found.counts.dtype) for part in sums))
    return dataclasses.replace(found, weight_sums=sums)


def merge_moments(a: Moments, b: Moments, *, decay: ArrayInput = 1.0) -> Moments:
    """The moments of two chunks together. Any chunking, in any order, gives the whole fit.

    Args:
        decay: from 0 to 1. The rows of `a` count so many times as much, which follows classes that drift.
            With one decay at each chunk, the fit remembers about `1 / (1 - decay)` chunks.

    >>> old, new = bj.moments([[0.0]], [0], 1), bj.moments([[5.0]], [0], 1)
    >>> bj.merge_moments(old, new, decay=0.25).means.tolist()
    [[4.0]]
    """
    for what, left, right in (
        ("covariance types", a.covariance_type, b.covariance_type),
        ("shapes (classes, features)", a.means.shape, b.means.shape),
        ("columns", a.feature_names or b.feature_names, b.feature_names or a.feature_names),
    ):
        if left != right:
            raise ValueError(f"Cannot merge moments with different {what}: {left} and {right}.")
    if not (isinstance(decay, float) and decay == 1):
        factor = as_float(checked_decay(decay), a.counts)
        a = dataclasses.replace(a.scaled(factor), weight_sums=a.weight_sums and a.weight_sums.decayed(factor))
    found = merged(a, b)
    if a.seen is None and b.seen is None:
        return found
    _, seen, means, squares = by_column(a).merge(by_column(b))
    return dataclasses.replace(found, means=means, scatter=a.layout.pool(squares), seen=seen)
