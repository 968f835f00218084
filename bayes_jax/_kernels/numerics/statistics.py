"""Counts, means and scatter of each class: statistics that merge exactly across batches of rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._core.arrays import safe_divide
from bayes_jax._core.layout import Layout
from bayes_jax._kernels.operands import Groups


class Statistics(NamedTuple):
    """The leaves are all NumPy arrays or all JAX arrays."""

    counts: Any
    """`(classes,)`."""
    means: Any
    """`(classes, features)`."""
    scatter: Any
    """The summed products of deviations from the class mean, as a stack in some `Layout`."""

    @staticmethod
    def zeros(groups: Groups, features: int) -> "Statistics":
        classes = groups.num_classes
        shapes = (classes,), (classes, features), groups.layout.shape(classes, features)
        return Statistics(*(np.zeros(shape, groups.dtype) for shape in shapes))

    def merge(self, other: "Statistics", layout: Layout) -> "Statistics":
        """The statistics of both sets of rows, by Chan's update."""
        counts = self.counts + other.counts
        gaps = other.means - self.means
        share = safe_divide(other.counts, counts)
        between = layout.weighted_outer(gaps, self.counts * share)
        return Statistics(counts, self.means + share[:, None] * gaps, self.scatter + other.scatter + between)

    def merge_across(self, mesh_axes: tuple[str, ...], layout: Layout) -> "Statistics":
        """The statistics of all shards, from within a `shard_map`, or a `vmap` that names its axis.

        Means are measured from one shard's, so that a constant column stays exactly constant.
        """
        counts = lax.psum(self.counts, mesh_axes)
        local_counts = self.counts[:, None]
        pivots = lax.pmax(lax.stop_gradient(jnp.where(local_counts > 0, self.means, -jnp.inf)), mesh_axes)
        pivots = jnp.where(counts[:, None] > 0, pivots, 0)
        means = pivots + safe_divide(
            lax.psum(local_counts * (self.means - pivots), mesh_axes), counts[:, None]
        )
        between = layout.weighted_outer(self.means - means, self.counts)
        return Statistics(counts, means, lax.psum(self.scatter + between, mesh_axes))


class Expectations(NamedTuple):
    """What a step of a mixture's EM expects of the true rows."""

    statistics: Statistics
    """The statistics of each component, whose means are measured from the components' current means."""
    log_likelihoods: Any
    """`(classes,)`: the weighted sum over each class's rows."""

    @staticmethod
    def zeros(
        classes: int, components: int, features: int, layout: Layout, dtype: np.dtype
    ) -> "Expectations":
        statistics = Statistics.zeros(Groups(classes * components, layout, dtype), features)
        return Expectations(statistics, np.zeros(classes, dtype))

    def merge(self, other: "Expectations", layout: Layout) -> "Expectations":
        return Expectations(
            self.statistics.merge(other.statistics, layout), self.log_likelihoods + other.log_likelihoods
        )

    def merge_across(self, mesh_axes: tuple[str, ...], layout: Layout) -> "Expectations":
        return Expectations(
            self.statistics.merge_across(mesh_axes, layout), lax.psum(self.log_likelihoods, mesh_axes)
        )


def center_by_class(
    x: Float[Array, "rows d"],
    classes: Int[Array, " rows"],
    weights: Float[Array, "rows weighted"],
    count: int,
) -> tuple[Float[Array, "classes weighted"], Float[Array, "classes d"], Float[Array, "rows d"]]:
    """Each class's weight and mean, and the rows less their means, which is exactly 0 in a constant column.

    There is one weight for each row, or for each entry.
    """
    totals = jax.ops.segment_sum(weights, classes, count)
    largest = jax.ops.segment_max(lax.stop_gradient(jnp.where(weights > 0, x, -jnp.inf)), classes, count)
    pivots = jnp.where(totals > 0, largest, 0)
    deviations = x - pivots[classes]
    shifts = safe_divide(jax.ops.segment_sum(weights * deviations, classes, count), totals)
    return totals, pivots + shifts, deviations - shifts[classes]
