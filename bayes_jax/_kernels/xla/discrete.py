"""`linear` and `lookup`, tuned."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bayes_jax._core import segments
from bayes_jax._core.arrays import AnyArray, as_float, nan_unless
from bayes_jax._kernels.numerics.codes import MISSING_CODE, as_codes
from bayes_jax._kernels.operands import Rows, Scores, Table, Weights, is_visible
from bayes_jax._kernels.operations import Call
from bayes_jax._kernels.xla.distances import inner_products
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._kernels.xla.scorer import Scorer

MAX_JOINT_VALUES = 2**13
"""The joint table of a few neighboring features has this many entries at most, so that it stays in cache."""


def linear_scorer(call: Call, plan: Plan) -> Scorer:
    given: Weights = call.parameters
    (classes, features), dtype = given.weights.shape, call.head.dtype
    is_binary = given.complement is not None
    weights = _with_violations(given.weights)
    bias = jnp.zeros((2 * classes, 1, 1), dtype)
    if given.bias is not None:
        bias = jnp.pad(given.bias, (0, classes))[:, None, None]
    rounding_error = None
    if given.complement is not None and call.rows.missing:
        weights = jnp.hstack([_with_violations(given.complement), weights])
    elif given.complement is not None:
        complement = _with_violations(given.complement)
        weights -= complement
        bias += complement.sum(axis=1)[:, None, None]
        rounding_error = complement_rounding_error(given.complement)
    # Every violation must count, however small its value.
    products = inner_products(weights, dataclasses.replace(plan, min_split_width=None))

    def score(rows: Rows) -> Scores:
        x = rows.x.astype(dtype)
        visible = is_visible(x, None)
        x = nan_unless((x == 0) | (x == 1) if is_binary else rows.cleaned(dtype).good, x)
        x = nan_unless(x >= 0, x) if given.nonnegative else x
        if rows.missing:
            x = jnp.where(visible, x, 0)
            x = jnp.concatenate([as_float(visible, x) - x, x], axis=-1) if is_binary else x
        sums, violations = jnp.split(products(x) + bias, 2)
        return Scores(plan.fence_scores(sums - jnp.where(abs(violations) > 0, jnp.inf, 0)))

    return Scorer(score, (1 + call.rows.missing) * (features + 4 * classes), rounding_error)


def complement_rounding_error(complement: Float[Array, "classes features"]) -> Float[Array, ""]:
    """Sums over whole binary rows start from the row of zeros, and lose digits if it is very improbable."""
    start = jnp.where(complement == -jnp.inf, 0, complement).sum(axis=1)
    return abs(start).max() * float(jnp.finfo(start.dtype).eps)


def _with_violations(weights: Float[Array, "classes features"]) -> Float[Array, "2*classes features"]:
    """Finite weights, and below them a 1 for each weight of minus infinity, because `0 * -inf` is NaN."""
    impossible = weights == -jnp.inf
    return jnp.concatenate([jnp.where(impossible, 0, weights), as_float(impossible, weights)])


def lookup_scorer(call: Call, plan: Plan) -> Scorer:
    """Small features are joined in groups, so that one look-up serves several."""
    given: Table = call.parameters
    table, sizes, dtype = given.entries, given.sizes, call.head.dtype
    if call.rows.missing:
        table, sizes = _with_gap_entries(table, sizes)
    size = max(sizes)
    group = max(1, min(len(sizes), int(math.log(MAX_JOINT_VALUES / len(table), max(2, size)))))
    if group > 1:
        table, sizes = _joint_table(table, sizes, group), (size**group,) * -(-len(sizes) // group)
    first, entries = segments.starts(sizes), plan.fence(table.T)

    def score(rows: Rows) -> Scores:
        x = rows.x.astype(dtype)
        codes, known = as_codes(x, given.sizes)
        if rows.missing:
            visible = is_visible(x, MISSING_CODE)
            codes = jnp.where(visible, codes, np.array(given.sizes, np.int32)[None, None])
            known |= ~visible
        columns = plan.fence(jnp.moveaxis(codes, -1, 0))
        digits = jnp.pad(columns, ((0, -len(columns) % group), (0, 0), (0, 0)))
        places = sum(digits[k::group] * size ** (group - 1 - k) for k in range(group)) + first[:, None, None]
        found = plan.fence(entries.at[plan.fence(places)].get(mode="promise_in_bounds"))
        sums = plan.fence_scores(jnp.moveaxis(plan.fence(plan.sum(found)), -1, 0))
        return Scores(sums + plan.fence(_nan_if_unknown(known, dtype))[None])

    return Scorer(score, len(table) * len(sizes) + (2 + 2 * call.rows.missing) * len(given.sizes))


def _nan_if_unknown(
    known: Bool[AnyArray, "blocks lanes features"], dtype: np.dtype
) -> Float[Array, "blocks lanes"]:
    return nan_unless(known, jnp.zeros((), dtype)).sum(axis=-1)


def _with_gap_entries(
    table: Float[Array, "classes values"], sizes: segments.Sizes
) -> tuple[Float[Array, "classes more"], segments.Sizes]:
    """Gives each feature one more value, which stands for a gap and adds 0; or NaN if the table has NaN."""
    gap = nan_unless(~jnp.isnan(table).any(), jnp.zeros((), table.dtype))
    places = np.arange(sum(sizes)) + segments.owners(sizes)
    widened = jnp.full((len(table), sum(sizes) + len(sizes)), gap).at[:, places].set(table)
    return widened, tuple(size + 1 for size in sizes)


def _joint_table(
    table: Float[Array, "classes values"], sizes: segments.Sizes, group: int
) -> Float[Array, "classes joint"]:
    """Every feature gets the largest size, and the last group is filled up with features that add 0."""
    size = max(sizes)
    places = segments.starts(sizes)[:, None] + np.minimum(np.arange(size), np.array(sizes)[:, None] - 1)
    square = jnp.pad(table[:, places], ((0, 0), (0, -len(sizes) % group), (0, 0)))
    joint = square[:, ::group]
    for k in range(1, group):
        joint = (joint[..., None] + square[:, k::group, None]).reshape(*joint.shape[:2], -1)
    return joint.reshape(len(table), -1)
