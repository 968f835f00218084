"""Calls of the operations. Those that score rows exactly also decide, so that no scores need be written.

Each one works in memory that does not grow with the rows, and under every JAX transformation. A bad row
gets NaN scores and the action `INVALID`.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_jax._core.arrays import float_dtype
from bayes_jax._core.layout import Layout
from bayes_jax._core.linalg import invert_lower
from bayes_jax._core.low_rank import dense_root
from bayes_jax._core.products import matmul
from bayes_jax._kernels import operations
from bayes_jax._kernels.dispatch.primitive import dispatch
from bayes_jax._kernels.host.moments import host_moments
from bayes_jax._kernels.memory.devices import is_on_host
from bayes_jax._kernels.numerics.statistics import Expectations, Statistics
from bayes_jax._kernels.operands import (
    Entries,
    Forms,
    Groups,
    Head,
    LabeledRows,
    Members,
    NoisyRows,
    Part,
    Rows,
    Scale,
    Scores,
    Summary,
    Table,
    Weights,
)
from bayes_jax._kernels.operations import Call


def quadratic(rows: Rows, forms: Forms, head: Head) -> Summary:
    """Scores whole, exact rows under Gaussian or Student-t classes."""
    return dispatch(Call(operations.QUADRATIC, rows, forms, head))


def quadratic_observed(rows: Rows, forms: Forms, head: Head) -> Summary:
    """Scores rows that have gaps, Gaussian errors of their own, or both."""
    forms = _dense(forms) if rows.has_correlated_errors else forms
    return dispatch(Call(operations.QUADRATIC_OBSERVED, rows, forms.with_fixed_covariances(), head))


def _dense(forms: Forms) -> Forms:
    """Writes low-rank covariances out, for work that has a matrix for each row in any case."""
    scale = forms.scale
    if scale.loadings is None:
        return forms
    roots = dense_root(scale.loadings)
    colorings = roots / scale.factors[..., None]
    factors = invert_lower(roots) * scale.factors[:, None]
    layout = Layout(dense=True, tied=scale.layout.tied)
    dense = Scale(factors, matmul(colorings, colorings.mT), scale.used, layout, scale.unit_exponents)
    return dataclasses.replace(forms, scale=dense)


def quadratic_sampled(rows: NoisyRows, forms: Forms, head: Head) -> Summary:
    """Integrates noise out by importance sampling. A class must have one form.

    Its outputs are the `log_likelihood`, the `ess`, and the `error_outputs` for its number of classes.
    """
    return dispatch(Call(operations.QUADRATIC_SAMPLED, rows, forms, head))


def linear(rows: Rows, weights: Weights, head: Head) -> Summary:
    """Scores rows by `bias + Σ weights x + Σ complement (1 - x)`, summed over the visible features."""
    return dispatch(Call(operations.LINEAR, rows, weights, head))


def sparse_sums(entries: Entries, table: Float[Array, "features outputs"]) -> Float[Array, "rows outputs"]:
    """`Σ value table[column]` over each row's entries. A value of 0 adds nothing, even to minus infinity.

    A value that is negative or not finite, or a column out of range, makes its row NaN.
    """
    return dispatch(Call(operations.SPARSE_SUMS, entries, table, None))


def lookup(rows: Rows, table: Table, head: Head) -> Summary:
    """Scores rows of codes by adding one entry for each visible feature. The code -1 is a gap, like NaN."""
    return dispatch(Call(operations.LOOKUP, rows, table, head))


def blocks(rows: Rows, parts: tuple[Part, ...], head: Head) -> Summary:
    """Scores rows that have no errors by adding their parts' scores. It cannot test for outliers."""
    return dispatch(Call(operations.BLOCKS, rows, parts, head))


def reduce(scores: Scores, head: Head) -> Summary:
    """Decides on `(rows, classes)` scores that were computed elsewhere."""
    if head.log_outlier_level is not None and scores.outlying is None:
        raise ValueError("outlier_level needs the classes' tail probabilities, and this model has none.")
    return dispatch(Call(operations.REDUCE, scores, None, head))


def moments(members: Members, num_classes: int, layout: Layout) -> Statistics:
    """The count, mean and scatter of each class. Rows that lie on the host are summed there, in float64."""
    if is_on_host(members):
        return host_moments(members, Groups(num_classes, layout, np.dtype(np.float64)))
    return dispatch(
        Call(operations.MOMENTS, members, Groups(num_classes, layout, float_dtype(members.x)), None)
    )


def true_rows(rows: Rows, forms: Forms, head: Head) -> Summary:
    """Each true feature's `true_mean` and `true_variance`, in the forms' units. The head gives the priors."""
    head = dataclasses.replace(head, outputs=("true_mean", "true_variance"))
    return dispatch(Call(operations.TRUE_ROWS, rows, _dense(forms), head))


def component_moments(labeled: LabeledRows, forms: Forms) -> Expectations:
    """Shares each row out among its class's Gaussian components, and sums what each expects of the true rows.

    The forms need their covariances, in the rows' units. An unused column has no meaningful scatter.
    """
    rows = labeled.rows
    if rows.errors is not None or rows.sources is not None:
        return dispatch(Call(operations.COMPONENT_MOMENTS, labeled, forms, None))
    plain = dataclasses.replace(forms.scale, covariances=None, unit_exponents=None)
    has_gap = jnp.isnan(rows.x).any(axis=1) if rows.missing else jnp.zeros(len(rows.x), bool)
    whole = LabeledRows(Rows(rows.x), jnp.where(has_gap, -1, labeled.classes), labeled.weights)
    found = dispatch(Call(operations.COMPONENT_MOMENTS, whole, dataclasses.replace(forms, scale=plain), None))
    if not rows.missing:
        return found
    # A row with a gap costs many times as much as a whole one.
    gappy = dataclasses.replace(labeled, classes=jnp.where(has_gap, labeled.classes, -1))
    return found.merge(dispatch(Call(operations.COMPONENT_MOMENTS, gappy, forms, None)), plain.layout)
