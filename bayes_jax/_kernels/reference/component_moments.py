"""`component_moments`: the E-step of a mixture's EM, and the sums that its M-step needs.

Let `z` be a row's whitened residual under a component, and `Y` the whitened columns of that component's
covariance `Σ`. The true row then has the mean `μ + Y'z` and the covariance `Σ - Y'Y`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from bayes_jax._core.arrays import as_float, safe_divide
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._core.points import Points
from bayes_jax._core.products import einsum
from bayes_jax._kernels.numerics.radial import LOG_SQRT_2PI
from bayes_jax._kernels.numerics.statistics import Expectations, Statistics
from bayes_jax._kernels.operands import Forms, LabeledRows, Members, Rows
from bayes_jax._kernels.reference.observed import observer

TILE_VALUES = 2**21
MIN_TILE_ROWS, MAX_TILE_ROWS = 16, 8192


def component_moments(labeled: LabeledRows, forms: Forms) -> Expectations:
    """The rows are sorted into tiles of one class each, so that they meet only that class's components."""
    assert forms.log_proportions is not None
    (classes, components), (count, features) = forms.log_proportions.shape, labeled.x.shape
    layout = forms.scale.layout
    dtype = forms.means.high.dtype
    total = Expectations.zeros(classes, components, features, layout, dtype)
    if count == 0:
        return jax.tree.map(jnp.asarray, total)
    weights = jnp.ones(count, dtype) if labeled.weights is None else labeled.weights.astype(dtype)
    row_values = components * features * (1 if forms.scale.covariances is None else 4 * features)
    size = max(MIN_TILE_ROWS, min(TILE_VALUES // row_values, MAX_TILE_ROWS, -(-count // classes)))

    order, *tiles = sorted_tiles(labeled, classes, size)

    def add(total: Expectations, owner: Array, start: Array, end: Array) -> Expectations:
        places = start + jnp.arange(size, dtype=jnp.int32)
        index = order[jnp.minimum(places, end - 1)]
        rows = jax.tree.map(lambda leaf: leaf[index], labeled.rows)
        batch_statistics, log_likelihood = _summarize(
            rows, jnp.where(places < end, weights[index], 0), _of_class(forms, owner)
        )
        firsts = [owner * components] * 2 + [0 if layout.tied else owner * components]
        parts = list(zip(total.statistics, batch_statistics, firsts, strict=True))
        before = Statistics(*(lax.dynamic_slice_in_dim(whole, at, len(part)) for whole, part, at in parts))
        after = zip(total.statistics, before.merge(batch_statistics, layout), firsts, strict=True)
        return Expectations(
            Statistics(*(lax.dynamic_update_slice_in_dim(whole, part, at, 0) for whole, part, at in after)),
            total.log_likelihoods.at[owner].add(log_likelihood),
        )

    def step(total: Expectations, tile: Any) -> tuple[Expectations, None]:
        return lax.cond(tile[1] < tile[2], add, lambda total, *_: total, total, *tile), None

    # The total must vary across a `shard_map` as the rows do.
    total = jax.tree.map(lambda leaf: leaf + labeled.x[:0].sum().astype(dtype), total)
    return lax.scan(jax.checkpoint(step, prevent_cse=False), total, tiles)[0]


def sorted_tiles(labeled: LabeledRows | Members, classes: int, size: int) -> tuple[Int32[Array, " _"], ...]:
    """The rows sorted by class; and each tile's class, its first place among them, and its class's end.

    Some tiles are empty.
    """
    is_read = (labeled.classes >= 0) & (labeled.classes < classes)
    is_read &= True if labeled.weights is None else labeled.weights != 0
    # A GPU sorts with one pass for each byte of the keys, and would count with atomic additions.
    key = np.min_scalar_type(classes)
    owners = jnp.where(is_read, labeled.classes.astype(key), key.type(classes))
    owners, order = lax.sort_key_val(owners, jnp.arange(len(owners), dtype=jnp.int32))
    bounds = jnp.searchsorted(owners, jnp.arange(classes + 1, dtype=key)).astype(jnp.int32)
    counts = jnp.diff(bounds)
    ends = bounds[1:]
    needed = -(-counts // size)
    last = jnp.cumsum(needed, dtype=jnp.int32)
    tiles = jnp.arange(len(owners) // size + classes, dtype=jnp.int32)
    owner = jnp.minimum(jnp.searchsorted(last, tiles, side="right"), classes - 1).astype(jnp.int32)
    return (
        order,
        owner,
        (ends - counts)[owner] + (tiles - (last - needed)[owner]) * size,
        ends[owner],
    )


def _of_class(forms: Forms, owner: Int32[Array, ""]) -> Forms:
    assert forms.log_proportions is not None
    scale = forms.scale
    components = forms.log_proportions.shape[1]

    def own(stack: Any) -> Any:
        return None if stack is None else lax.dynamic_slice_in_dim(stack, owner * components, components)

    if not scale.layout.tied:
        scale = dataclasses.replace(scale, factors=own(scale.factors), covariances=own(scale.covariances))
    means = Points(*map(own, forms.means))
    log_proportions = forms.log_proportions[owner][None]
    return dataclasses.replace(forms, means=means, scale=scale, log_proportions=log_proportions)


def _summarize(
    rows: Rows, weights: Float[Array, " rows"], forms: Forms
) -> tuple[Statistics, Float[Array, ""]]:
    """The statistics of the deviations from each mean of one class, and its log-likelihood."""
    assert forms.log_proportions is not None
    layout = forms.scale.layout
    log_densities, deviations, uncertainty = (_exact if forms.scale.covariances is None else _observed)(
        rows, forms
    )
    joint = log_densities + forms.log_proportions.T
    log_mixture = log_sum_exp(joint, axis=0)
    shares = jnp.exp(joint - log_mixture[None]) * weights[None]
    counts = shares.sum(axis=1)
    shifts = safe_divide(einsum("mn,mni->mi", shares, deviations), counts[:, None])
    centered = deviations - shifts[:, None]
    scatter = einsum(
        "mni,mnj->mij" if layout.dense else "mni,mni->mi", shares[..., None] * centered, centered
    )
    scatter = layout.pool(scatter)
    if uncertainty is not None:
        scatter += einsum("mn,mn...->m...", layout.pool(shares), uncertainty)
    return Statistics(counts, shifts, scatter), (weights * log_mixture).sum()


def _exact(rows: Rows, forms: Forms) -> tuple[Float[Array, "forms rows"], Float[Array, "forms rows d"], None]:
    scale = forms.scale
    clean = rows.cleaned(forms.means.high.dtype)
    deviations = -forms.means.minus(clean.x * as_float(scale.used, clean.x)[None])
    factors = jnp.broadcast_to(scale.factors, (len(deviations), *scale.factors.shape[1:]))
    whitened = einsum("mij,mnj->mni" if scale.layout.dense else "mi,mni->mni", factors, deviations)
    log_peaks = scale.log_dets() - as_float(scale.used, clean.x).sum() * LOG_SQRT_2PI
    return (
        log_peaks[:, None] - jnp.square(whitened).sum(axis=-1) / 2 + clean.nan_if_bad()[None],
        deviations,
        None,
    )


def _observed(
    rows: Rows, forms: Forms
) -> tuple[Float[Array, "forms rows"], Float[Array, "forms rows d"], Float[Array, "stack rows ..."]]:
    seen = observer(forms, forms.means.high.dtype)(rows)
    log_densities, deviations, explained = seen.condition(forms, whole=forms.scale.layout.dense)
    assert forms.scale.covariances is not None
    return log_densities, deviations, forms.scale.covariances[:, None] - explained
