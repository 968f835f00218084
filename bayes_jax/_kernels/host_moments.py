"""`moments` of rows that lie on the host: in float64, whatever JAX's precision."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped

from bayes_jax._core.layout import Layout
from bayes_jax._kernels.backend import Target
from bayes_jax._kernels.choice import NATIVE_CPU, prefers_native_cpu
from bayes_jax._kernels.dispatch import dispatch
from bayes_jax._kernels.host_rows import joined, without_copy
from bayes_jax._kernels.operands import Call, Groups, Members
from bayes_jax._kernels.statistics import Statistics

CHUNK_VALUES = 2**16
MIN_NATIVE_VALUES = 2**22
"""NumPy sums fewer values in less time than a new shape takes to compile."""


def host_moments(members: Members, groups: Groups) -> Statistics:
    """A class with a value that is not finite gets statistics that are not finite."""
    if members.x.size >= MIN_NATIVE_VALUES and prefers_native_cpu():
        call = Call("moments", members, groups, None)
        if NATIVE_CPU.supports(call, Target("cpu")):
            # Known rows give known statistics, even while a caller is being traced.
            with jax.enable_x64(True), jax.core.eval_context():
                found = without_copy(
                    functools.partial(_natively, groups, members.classes, members.weights), members.x
                )
            return Statistics(*map(np.array, found))
    return _with_numpy(members, groups)


@jax.jit
def _natively(groups: Groups, classes: Any, weights: Any, x: Any) -> Statistics:
    with joined(x) as rows:
        return dispatch(Call("moments", Members(rows, classes, weights), groups, None))


def _with_numpy(members: Members, groups: Groups) -> Statistics:
    x, classes = np.asarray(members.x), np.asarray(members.classes)
    weights = None if members.weights is None else np.asarray(members.weights)
    count, layout, features = groups.num_classes, groups.layout, x.shape[1]
    if weights is not None:
        classes = np.where(weights > 0, classes, count)
    # NumPy sorts small integers by radix.
    order = np.argsort(classes.astype(np.min_scalar_type(count)), kind="stable")
    ends = np.cumsum(np.bincount(classes, minlength=count))
    total = Statistics.zeros(groups, features)
    size = max(256, CHUNK_VALUES // features)
    with np.errstate(invalid="ignore"):
        for index, rows in enumerate(np.split(order, ends)[:count]):
            own = Statistics.zeros(Groups(1, layout, groups.dtype), features)
            for start in range(0, len(rows), size):
                own = own.merge(_one_class(x, weights, rows[start : start + size], layout), layout)
            total.counts[index], total.means[index] = own.counts[0], own.means[0]
            total.scatter[0 if layout.tied else index] += own.scatter[0]
    return total


def _one_class(
    x: Shaped[np.ndarray, "rows d"],
    weights: Float[np.ndarray, " rows"] | None,
    chosen: Int[np.ndarray, " chosen"],
    layout: Layout,
) -> Statistics:
    rows = (x.take(chosen, axis=0) if x.flags.c_contiguous else x[chosen]).astype(np.float64, copy=False)
    own = np.ones(len(rows)) if weights is None else weights[chosen]
    # Deviations from one of the rows are exactly 0 in a constant column, which those from a mean are not.
    pivot = rows[0].copy()
    rows -= pivot
    shift = own @ rows / own.sum()
    rows -= shift
    if weights is not None:
        rows *= np.sqrt(own)[:, None]
    scatter = rows.T @ rows if layout.dense else np.einsum("ij,ij->j", rows, rows)
    return Statistics(own.sum()[None], (pivot + shift)[None], scatter[None])
