"""The count, mean and squared deviations of the values seen in each class and column.

They merge exactly whatever the gaps. They are all that a model with no correlations needs, and EM's start.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import (
    AnyArray,
    as_float,
    in_common_dtype,
    is_concrete,
    namespace,
    nan_unless,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import require
from bayes_jax._core.layout import Layout
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._families.gaussian.estimates import FEW_WEIGHTS
from bayes_jax._families.gaussian.moments import Moments
from bayes_jax._families.gaussian.shrinkage import shrinkage_amount
from bayes_jax._fitting.observed_rows import Batch, Pieces, SeenValues, allowing, working_dtype
from bayes_jax._inputs.arrays import ArrayInput, as_array
from bayes_jax._inputs.names import Names, describe_column
from bayes_jax._kernels import Statistics
from bayes_jax._sources.source import Source

BY_CELL = Layout(dense=False, tied=False)
"""To merge them, each class's column is taken for a class of its own with one feature."""
SHRINKAGE_ROUNDS = 8
"""The target of shrinkage and the variances depend on each other, weakly. This many rounds settle them."""


class ColumnMoments(NamedTuple):
    counts: Float[AnyArray, " classes"]
    seen: Float[AnyArray, "classes d"]
    """The weight of the rows that show the column."""
    means: Float[AnyArray, "classes d"]
    squares: Float[AnyArray, "classes d"]

    def merge(self, other: "ColumnMoments") -> "ColumnMoments":
        ours, theirs = (
            Statistics(columns.seen.ravel(), columns.means.reshape(-1, 1), columns.squares.reshape(-1, 1))
            for columns in (self, other)
        )
        merged = (part.reshape(self.seen.shape) for part in ours.merge(theirs, BY_CELL))
        return ColumnMoments(self.counts + other.counts, *merged)

    def of_classes(self, index: slice) -> "ColumnMoments":
        return ColumnMoments(*(part[index] for part in self))

    def check_seen(self, labels: Names, feature_names: Names | None) -> Bool[AnyArray, ""]:
        return require(
            (self.seen > 0) | (self.counts == 0)[:, None],
            lambda c, column: (
                f"Class {labels[c]!r} has no value in {describe_column(column, feature_names)}, "
                "so its mean there is unknown. Add rows that have one, or drop that column."
            ),
        )


def by_column(moments: Moments) -> ColumnMoments:
    """The columns' moments. A tied scatter is known only as a sum over the classes, which the first holds."""
    xp = namespace(moments)
    squares = moments.layout.diagonals(moments.scatter)
    squares = xp.pad(squares, ((0, len(moments.counts) - len(squares)), (0, 0)))
    seen = xp.broadcast_to(moments.counts[:, None], squares.shape) if moments.seen is None else moments.seen
    return ColumnMoments(moments.counts, seen, moments.means, squares)


def by_cell(members: SeenValues, values: Float[jax.Array, "rows d"], count: int) -> Statistics:
    """The statistics of the visible `values`, and in a last column each class's weight."""
    visible = jnp.pad(members.visible, ((0, 0), (0, 1)), constant_values=True)
    weights = members.weights[:, None] * as_float(visible, values)
    seen, means, deviations = kernels.center_by_class(
        jnp.pad(values, ((0, 0), (0, 1))), members.classes, weights, count
    )
    squares = jax.ops.segment_sum(weights * jnp.where(visible, deviations, 0) ** 2, members.classes, count)
    return Statistics(seen.ravel(), means.reshape(-1, 1), squares.reshape(-1, 1))


def from_cells(cells: Statistics, count: int) -> ColumnMoments:
    seen, means, squares = (part.reshape(count, -1) for part in cells)
    return ColumnMoments(seen[:, -1], seen[:, :-1], means[:, :-1], squares[:, :-1])


@dataclasses.dataclass(frozen=True)
class _OfValues:
    count: int

    def __call__(self, batch: Batch, _: None) -> Statistics:
        return by_cell(batch.members, batch.members.x, self.count)


def column_moments(pieces: Pieces, count: int) -> ColumnMoments:
    """A bad value raises an error or, under tracing, leaves its class's mean not finite."""
    columns = from_cells(pieces.sum(_OfValues(count), None, BY_CELL), count)
    if is_concrete(columns) and not namespace(columns).isfinite(columns.means).all():
        pieces.explain_bad_values()
    return columns


def wide_column_moments(source: Source) -> ColumnMoments:
    """`column_moments` in float64 where that can be had, and otherwise in the rows' dtype."""
    is_eager = not source.is_traced and is_concrete(jnp.zeros(()))
    dtype = working_dtype(source, is_eager=is_eager)
    with allowing(dtype):
        pieces = Pieces(source, dtype, is_eager=is_eager)
        return jax.tree.map(widen, column_moments(pieces, len(source.schema.labels)))


def with_gaps_filled(
    columns: ColumnMoments, like: Moments, labels: Names, shrinkage: ArrayInput | str, ddof: ArrayInput
) -> Moments:
    """Moments whose variances are those of the seen values, each of which loses `ddof` from its own count.

    This is where EM would end. As there, the target of shrinkage stands in for one row at most.
    """
    valid = columns.check_seen(labels, like.feature_names)
    kind = covariance_type_of(like.covariance_type)
    lost = as_array(ddof, "ddof")
    layout = kind.layout
    xp = namespace(columns, lost, shrinkage)
    counts, seen, means, squares = in_common_dtype(*map(xp.asarray, columns))
    dof, seen_dof = (layout.pool(xp.maximum(weight - as_float(lost, weight), 0)) for weight in (counts, seen))
    squares = layout.pool(squares)
    hidden = dof[:, None] - seen_dof
    valid &= require((seen_dof > 0) | (squares == 0), FEW_WEIGHTS)
    used = (squares != 0).any(axis=0)

    def constrained(values: Any) -> Any:
        return xp.where(used[None], kind.constrain(values, used), 0)

    scatter = squares + hidden * safe_divide(constrained(squares), constrained(seen_dof))
    is_shrunk = (
        isinstance(shrinkage, str) or not is_concrete(shrinkage) or as_array(shrinkage, "shrinkage").any()
    )
    for _ in range(SHRINKAGE_ROUNDS if is_shrunk else 0):
        pooled = safe_divide(scatter.sum(axis=0, keepdims=True), dof.sum())
        class_variances = safe_divide(scatter, dof[:, None])
        amount = layout.per_matrix(
            shrinkage_amount(class_variances, dof, pooled, shrinkage, layout, within_em=True)
        )
        amount = as_float(amount, class_variances)
        target = constrained(pooled)
        variances = safe_divide(
            constrained(squares + hidden * amount * target), constrained(seen_dof + hidden * amount)
        )
        scatter = squares + hidden * ((1 - amount) * variances + amount * target)
    return dataclasses.replace(
        like, counts=counts, means=nan_unless(valid, means), scatter=scatter, seen=None
    )
