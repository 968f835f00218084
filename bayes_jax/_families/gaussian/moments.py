"""Counts, means and scatter of each class: statistics that merge exactly across chunks."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.checks import host_value
from bayes_jax._core.layout import Layout
from bayes_jax._core.pytree import pytree, static, static_names
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._covariance.types import CovarianceType, covariance_type_of
from bayes_jax._inputs.arrays import as_operand
from bayes_jax._inputs.names import Names, describe_column
from bayes_jax._inputs.sharding import RowLayout, map_shards, row_layout
from bayes_jax._kernels import Members, Statistics
from bayes_jax._sources.training_set import TrainingSet
from bayes_jax._sources.weights import WeightSums


@pytree
class Moments:
    """See `moments`. Leaves computed from host arrays are NumPy float64, even while x64 is off."""

    counts: Float[AnyArray, " classes"]
    means: Float[AnyArray, "classes d"]
    scatter: Float[AnyArray, "stack ..."]
    """The summed products of deviations from the class mean, as a stack in the `layout`."""
    covariance_type: str = static()
    dtype: np.dtype = static()
    """The precision of the model to be built."""
    feature_names: Names | None = static_names(default=None)
    weight_sums: WeightSums | None = None
    """The sums are given while the weights are still to become numbers of rows."""
    seen: Float[AnyArray, "classes d"] | None = None
    """If the rows have gaps, the weight of each column's values. The means and the scatter are theirs."""

    @property
    def layout(self) -> Layout:
        return covariance_type_of(self.covariance_type).layout

    @property
    def statistics(self) -> Statistics:
        return Statistics(self.counts, self.means, self.scatter)

    def scaled(self, factor: Any) -> "Moments":
        """The moments of the same rows with `factor` times the weights, which are then numbers of rows."""
        counts, scatter = self.counts * factor, self.scatter * factor
        seen = None if self.seen is None else self.seen * factor
        return dataclasses.replace(self, counts=counts, scatter=scatter, weight_sums=None, seen=seen)


def matrix_type(covariance_type: str, subject: str) -> CovarianceType:
    """A covariance type that can be fitted from moments, which the low-rank ones cannot."""
    if covariance_type in LowRank.names:
        raise ValueError(
            f"{subject} cannot take covariance_type={covariance_type!r}. Pass all the rows to fit_gaussian, "
            "or use another type, such as 'tied' or 'diag'."
        )
    return covariance_type_of(covariance_type)


def merged(a: Moments, b: Moments) -> Moments:
    """The moments of two chunks of complete rows together."""
    counts, means, scatter = a.statistics.merge(b.statistics, a.layout)
    dtype = np.promote_types(a.dtype, b.dtype)
    sums = a.weight_sums and b.weight_sums and a.weight_sums.plus(b.weight_sums)
    return Moments(counts, means, scatter, a.covariance_type, dtype, a.feature_names or b.feature_names, sums)


def summarize(data: TrainingSet, covariance_type: CovarianceType) -> Moments:
    """Rows on the host are summed in float64. Others are summed where they lie, in their own precision."""
    return functools.reduce(merged, (_summarize(piece, covariance_type) for piece in data.dense_pieces()))


def _summarize(data: TrainingSet, covariance_type: CovarianceType) -> Moments:
    count = len(data.labels)
    layout = covariance_type.layout
    if kernels.is_on_host(data.arrays):
        found = kernels.moments(Members(data.x, data.classes, data.weights), count, layout)
        if not np.isfinite(found.means).all():
            _check_finite(data)
    else:
        x = as_operand(data.x, "x")
        found = _summarize_shards(Members(x, data.classes, data.weights), count, layout, row_layout(x))
    counts, means, scatter = found
    return Moments(counts, means, scatter, covariance_type.name, data.dtype, data.feature_names)


def _check_finite(data: TrainingSet) -> None:
    x = host_value(data.x)
    is_read = True if data.weights is None else (host_value(data.weights) > 0)[:, None]
    for row, column in np.argwhere(~np.isfinite(x) & is_read)[:1].tolist():
        raise ValueError(
            f"x is {x[row, column]} in row {data.first_row + row}, "
            f"{describe_column(column, data.feature_names)}. "
            "Drop that row, or make it a gap: NaN, in fit_gaussian or fit_independent with missing=True."
        )


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _summarize_shards(members: Members, count: int, layout: Layout, shards: RowLayout | None) -> Statistics:
    def on_shard(members: Members, _: None) -> Statistics:
        local = kernels.moments(members, count, layout)
        return local.merge_across(shards.mesh_axes, layout) if shards and shards.mesh_axes else local

    return map_shards(on_shard, shards, members, None, reduces=True)
