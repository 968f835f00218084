"""Lays the classes' parameters out in records, in the order in which the kernels read them."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from bayes_jax._core.arrays import as_float, nan_unless
from bayes_jax._core.products import matmul
from bayes_jax._kernels.memory.tiling import even_part
from bayes_jax._kernels.numerics.form_sums import colorings
from bayes_jax._kernels.numerics.tied import LinearRule
from bayes_jax._kernels.operands import MAX_ROUNDING_ERROR, Forms, Rows, Scale, Table, Weights

MAX_BAND = 16
"""The rows of a triangular factor whose sums a thread holds at a time."""
LINEAR_COLUMNS = 16
"""The features in each record of `linear`."""
MAX_GROUP = 16
"""The classes in each record of `linear`."""

Operands = dict[str, Any]


def separate_forms(forms: Forms) -> Operands:
    """The operands of `quadratic.cuh`."""
    scale = forms.scale
    low = forms.means.low
    factors = scale.used_factors()
    corrections = -(factors * low[:, None]).sum(axis=-1) if scale.layout.dense else -factors * low
    return {"records": sections(form_fields(forms), _whitening_terms(forms.means.high, factors, corrections))}


def tied_forms(forms: Forms) -> Operands:
    """The operands of `tied.cuh`."""
    rule = LinearRule(forms)
    means = forms.means
    zeros = jnp.zeros_like(rule.center)[None]
    return {
        "records": sections(form_fields(forms, rule.bias), rule.weights),
        "center": sections(rule.center[None]),
        "whitening": sections(_whitening_terms(zeros, rule.factor[None], zeros)),
        "factor": rule.factor,
        "means": means.high,
        "mean_remainders": means.low,
        # Measured from the corner, a class's weights are as precise as its mean.
        "corner_weights": rule.solve(means.minus(means.corner())),
        "are_far_apart": rule.hyperplanes().rounding_error() >= MAX_ROUNDING_ERROR,
    }


def observed_forms(forms: Forms, *, has_errors: bool, by_teams: bool) -> Operands:
    """The operands of `observed.cuh`. `by_teams` says whether several lanes share each row's factor."""
    scale = forms.scale
    matrices, squares = (
        _team_matrices(scale, has_errors) if by_teams else (_matrices(scale, has_errors), None)
    )
    of_each = () if scale.layout.tied else (matrices,)
    return {
        "records": sections(form_fields(forms), *forms.means, *of_each),
        "matrices": matrices if scale.layout.tied else None,
        "squares": squares,
        "used": feature_set(scale.used),
        "unit_exponents": scale.unit_exponents,
        "mixing": forms.mixing,
    }


def sampled_forms(forms: Forms) -> Float[Array, "forms length"]:
    """The records of `sampled.cuh`."""
    factors = _triangles(forms.scale.layout.to_dense(forms.scale.factors))
    each = jnp.broadcast_to(factors, (len(forms.means.high), factors.shape[1]))
    return sections(form_fields(forms), *forms.means, each)


def summed_forms(forms: Forms, *, is_dense: bool, has_errors: bool) -> Float[Array, "forms length"]:
    """The records of `whole_sums.cuh` or, if the forms have covariances, of `observed_sums.cuh`."""
    scale = forms.scale

    def part(means: Sequence[Array], stacks: Sequence[Array]) -> Float[Array, "forms _"]:
        matrices = _triangles(*map(scale.layout.to_dense, stacks)) if is_dense else sections(*stacks)
        return sections(*means, jnp.broadcast_to(matrices, (len(forms.means.high), matrices.shape[1])))

    if scale.covariances is None:
        return sections(form_fields(forms), part(forms.means, [scale.factors]))
    parts = [part(forms.means, [scale.covariances, colorings(scale)])]
    if is_dense and not has_errors:
        stacks = matmul(scale.factors.mT, scale.factors), scale.factors.mT
        parts.append(
            part([mean[:, ::-1] for mean in forms.means], [stack[:, ::-1, ::-1] for stack in stacks])
        )
    return sections(form_fields(forms), *parts)


def error_constants(rows: Rows) -> dict[str, Any]:
    """The constants of `observation.cuh`."""
    errors = rows.errors
    return {
        "ErrorValue": np.dtype(np.float32) if errors is None else errors.dtype,
        "kErrorsPerRow": 0 if errors is None else math.prod(errors.shape[1:]),
        "kCorrelated": rows.has_correlated_errors,
    }


def feature_set(flags: Bool[Array, " features"]) -> UInt32[Array, " words"]:
    words = jnp.pad(flags, (0, -len(flags) % 32)).reshape(-1, 32)
    bits = np.left_shift(np.uint32(1), np.arange(32, dtype=np.uint32))
    return jnp.where(words, bits[None], np.uint32(0)).sum(axis=1, dtype=jnp.uint32)


def lookup_table(table: Table) -> tuple[Operands, int]:
    """The operands of `lookup.cuh`, and the classes in a group."""
    classes = len(table.entries)
    group = 4 * even_part(-(-classes // 4), MAX_GROUP // 4)
    padded = jnp.pad(table.entries, ((0, -classes % group), (0, 1)))
    return {
        "entries": padded.reshape(-1, group, padded.shape[1]).mT,
        "starts": np.cumsum([0, *table.sizes], dtype=np.int32),
        "nan_if_invalid": nan_unless(~jnp.isnan(table.entries).any(), jnp.zeros((), table.entries.dtype)),
    }, group


def lower_squares(factors: Float[Array, "stack d d"], size: int) -> Float[Array, "stack squares size size"]:
    """The squares that cover the lower triangle, row by row."""
    bands = -(-factors.shape[1] // size)
    padding = (0, -factors.shape[1] % size)
    squares = jnp.pad(factors, ((0, 0), padding, padding)).reshape(-1, bands, size, bands, size)
    return squares.swapaxes(2, 3)[:, *np.tril_indices(bands)]


def linear_weights(given: Weights) -> tuple[Operands, int]:
    """The operands of `linear.cuh`, and the classes in a group."""
    classes, features = given.weights.shape
    group = even_part(classes, MAX_GROUP)
    if given.complement is None:
        impossible = given.weights == -jnp.inf
        pairs = jnp.stack([jnp.where(impossible, 0, given.weights), as_float(impossible, given.weights)], -1)
    else:
        pairs = jnp.stack([given.complement, given.weights], -1)
    # A row with nothing visible would not otherwise meet the NaN of an invalid model.
    bias = (0 * jnp.where(pairs == -jnp.inf, 0, pairs)).sum(axis=(1, 2))
    pairs = jnp.pad(pairs, ((0, -classes % group), (0, -features % LINEAR_COLUMNS), (0, 0)))
    by_feature = jnp.moveaxis(pairs.reshape(-1, group, pairs.shape[1], 2), 1, 2).reshape(-1, 2 * group)
    records = sections(by_feature)
    return {
        "records": records.reshape(-1, LINEAR_COLUMNS * records.shape[1]),
        "bias": bias if given.bias is None else bias + given.bias,
    }, group


def sections(*parts: Float[Array, "records _"]) -> Float[Array, "records length"]:
    """Each section starts at a multiple of four values, so that they can be loaded four at a time."""
    return jnp.hstack([jnp.pad(part, ((0, 0), (0, -part.shape[1] % 4))) for part in parts])


def form_fields(forms: Forms, bias: Float[Array, " forms"] | None = None) -> Float[Array, "forms 4"]:
    """The `Field`s of `forms.cuh`."""
    zeros = jnp.zeros_like(forms.means.high[:, 0])
    log_proportions = zeros if forms.log_proportions is None else forms.log_proportions.ravel()
    fields = (forms.scale.log_dets(), forms.df, log_proportions + forms.nan_if_invalid(), bias)
    return jnp.stack([zeros if field is None else zeros + field for field in fields], axis=1)


def _whitening_terms(
    means: Float[Array, "stack features"],
    factors: Float[Array, "stack ..."],
    corrections: Float[Array, "stack features"],
) -> Float[Array, "stack terms"]:
    """What `AddWhitenedSquares` reads: for each band its corrections, and then its squares."""
    stack, features = means.shape
    if factors.ndim == 2:
        return jnp.stack([means, factors, corrections], axis=-1).reshape(stack, -1)
    size = even_part(features, MAX_BAND)
    # All go into one table, with zeros that fill up the last band.
    table = jnp.concatenate([means[:, None], corrections[:, None], factors], axis=1)
    table = jnp.pad(table, ((0, 0), (0, size), (0, size)))
    places = np.arange(table[0].size).reshape(table.shape[1:])
    parts = []
    for band in range(0, features, size):
        parts.append(places[1, band : band + size])
        for first in range(0, band + 1, size):
            columns = places[2:][band : band + size, first : first + size].T
            entries = columns[np.triu_indices(size)] if first == band else columns.ravel()
            parts += [places[0, first : first + size], entries]
    order = np.hstack([np.pad(part, (0, -len(part) % 4), mode="edge") for part in parts])
    return table.reshape(stack, -1)[:, order]


def _matrices(scale: Scale, has_errors: bool) -> Float[Array, "stack length"]:
    assert scale.covariances is not None
    if not scale.layout.dense:
        return sections(scale.covariances)
    if has_errors:
        return _triangles(scale.covariances)
    return _triangles(scale.covariances, matmul(scale.factors.mT, scale.factors), scale.factors)


def _team_matrices(
    scale: Scale, has_errors: bool
) -> tuple[Float[Array, "stack length"], Float[Array, "stack ... d d"]]:
    """Those of `WarpWhitening`. With errors it reads no W, and the first quad only stands in for it."""
    assert scale.covariances is not None
    factors = lower_squares(scale.factors, 4).reshape(len(scale.factors), -1)
    if has_errors:
        return factors[:, :4], scale.covariances
    return factors, jnp.stack([scale.covariances, matmul(scale.factors.mT, scale.factors)], axis=1)


def _triangles(*stacks: Float[Array, "stack d d"]) -> Float[Array, "stack length"]:
    return sections(*(stack[:, *np.tril_indices(stack.shape[-1])] for stack in stacks))
