"""Weighted sums over rows under each form. One kernel takes them for both a gradient and a step of EM.

A row has two weights for each form: `g` goes with its log-density, and `w` with minus half its squared
distance. In EM both are its responsibility. In a backward pass they are cotangents, of any sign. Let `r` be
the row's residual, or what the form expects that to be behind gaps and noise. Let `a` be `r` in EM, and the
whitened `W r` in a backward pass, which keeps the digits that ill-conditioned classes need.

| sum | holds |
|---|---|
| `counts` | `Σ g` |
| `deviations` | `Σ w a` |
| `products` | the lower triangle of `Σ w a r'`, or its diagonal; tied forms share one |
| `inverse_blocks` | for gaps alone, `Σ g` times the inverse of the block that each row factors |
| `unfilled` | with those, `Σ g` over the rows whose block is the covariance's, and not the precision's |
| `explained` | instead of the last three, `Σ (g L' T⁻¹ L - w a a')`, with `a` whitened even in EM |

`L` is the form's coloring, and `T` a row's covariance of what was seen.
"""

from collections.abc import Collection
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._core.arrays import safe_divide
from bayes_jax._core.layout import Layout
from bayes_jax._core.linalg import diagonal, invert_lower
from bayes_jax._core.products import einsum, matmul
from bayes_jax._kernels.numerics.radial import RadialDensity
from bayes_jax._kernels.numerics.statistics import Expectations, Statistics
from bayes_jax._kernels.operands import Forms, Scale

Sums: TypeAlias = dict[str, Array]
MEANS = ("parameters.means.high", "parameters.means.low")
FACTORS, DF, PROPORTIONS = "parameters.scale.factors", "parameters.df", "parameters.log_proportions"
"""These are the paths of a call's operands."""


def colorings(scale: Scale) -> Float[Array, "stack ..."]:
    return invert_lower(scale.factors) if scale.layout.dense else 1 / scale.factors


def peak_slopes(forms: Forms, *, partial: bool) -> Float[Array, "forms counts"]:
    """The derivative in the degrees of freedom of each `log_peaks` of `RadialDensity`."""

    def log_peaks(df: Float[Array, " forms"]) -> Float[Array, "forms counts"]:
        return RadialDensity(Forms(forms.means, forms.scale, df), partial=partial).log_peaks

    assert forms.df is not None
    return jax.jvp(log_peaks, (forms.df,), (jnp.ones_like(forms.df),))[1]


def each_times(
    layout: Layout, stack: Float[Array, "stack ..."], vectors: Float[Array, "forms d"]
) -> Float[Array, "forms d"]:
    """Multiplies each form's vector by its matrix."""
    if layout.tied:
        return layout.multiply(stack[0], vectors)
    return einsum("kij,kj->ki", stack, vectors) if layout.dense else stack * vectors


def _mirrored(lower: Float[Array, "stack d d"]) -> Float[Array, "stack d d"]:
    return jnp.where(jnp.tri(lower.shape[-1], dtype=bool)[None], lower, lower.mT)


def _times(layout: Layout, left: Float[Array, "stack ..."], right: Float[Array, "stack ..."]) -> Array:
    return matmul(left, right) if layout.dense else left * right


def _uncertainty(sums: Sums, scale: Scale, coloring: Float[Array, "stack ..."], *, whitened: bool) -> Array:
    """What gaps and noise add to the `products`, with `W` on its left if it is `whitened`."""
    layout = scale.layout
    if "explained" in sums:
        counts = layout.pool(sums["counts"])
        explained = sums["explained"]
        explained = _mirrored(explained) if layout.dense else explained
        explained = diagonal(explained) if explained.ndim > coloring.ndim else explained
    else:
        counts = sums["unfilled"]
        explained = matmul(coloring.mT, matmul(_mirrored(sums["inverse_blocks"][:, 1]), coloring))
    identities = layout.from_diagonals(jnp.broadcast_to(counts[:, None], (len(counts), len(scale.used))))
    spread = _times(layout, identities - explained, coloring.mT if layout.dense else coloring)
    spread = spread if whitened else _times(layout, coloring, spread)
    if "explained" in sums:
        return spread
    of_filled = _mirrored(sums["inverse_blocks"][:, 0])
    return spread + (matmul(scale.factors, of_filled) if whitened else of_filled)


def expectations(sums: Sums, forms: Forms, coloring: Float[Array, "stack ..."] | None) -> Expectations:
    """The result of `component_moments`. The colorings are None for whole, exact rows."""
    layout = forms.scale.layout
    counts = sums["counts"]
    shifts = safe_divide(sums["deviations"], counts[:, None])
    scatter: Any = sums.get("products", 0)
    if coloring is not None:
        shifts = each_times(layout, coloring, shifts) if "explained" in sums else shifts
        scatter += _uncertainty(sums, forms.scale, coloring, whitened=False)
    scatter -= layout.weighted_outer(shifts, counts)
    scatter = _mirrored(scatter) if layout.dense else scatter
    return Expectations(Statistics(counts, shifts, scatter), sums["log_likelihoods"])


def with_linear_part(sums: Sums, forms: Forms) -> Sums:
    """Adds the sums of tied forms about their `center`: `linear_counts` is `Σ w`, and `linear_sums` `Σ w x`.

    The kernel has put the products about that center into `products`, if the result depends on them at all.
    """
    layout = forms.scale.layout
    factor = forms.scale.factors[0]
    offsets = forms.means.minus(sums["center"])
    about_center = sums["linear_sums"]
    deviations = layout.multiply(factor, about_center - sums["linear_counts"][:, None] * offsets)
    completed = {"deviations": sums["deviations"] + deviations}
    if "products" in sums:
        left = jnp.concatenate([layout.multiply(factor, offsets), deviations])
        right = jnp.concatenate([about_center, offsets])
        completed["products"] = (
            sums["products"] - einsum("ki,kj->ij" if layout.dense else "ki,ki->i", left, right)[None]
        )
    return sums | completed


def cotangents(
    sums: Sums, forms: Forms, coloring: Float[Array, "stack ..."] | None, wanted: Collection[str]
) -> dict[str, Array]:
    """Those of the forms' operands that are wanted, by their paths."""
    scale = forms.scale
    layout = forms.scale.layout
    found: dict[str, Array] = {}
    if any(path in wanted for path in MEANS):
        transposed = scale.factors.mT if layout.dense else scale.factors
        found |= dict.fromkeys(MEANS, each_times(layout, transposed, sums["deviations"]))
    if FACTORS in wanted:
        products: Any = sums.get("products", 0)
        if coloring is not None:
            products += _uncertainty(sums, scale, coloring, whitened=True)
        of_log_dets = layout.pool(sums["counts"])[:, None] / layout.diagonals(scale.factors)
        of_factors = layout.from_diagonals(of_log_dets) - products
        found[FACTORS] = jnp.tril(of_factors) if layout.dense else of_factors
    if DF in wanted:
        found[DF] = sums["df"]
    if PROPORTIONS in wanted:
        assert forms.log_proportions is not None
        found[PROPORTIONS] = sums["counts"].reshape(forms.log_proportions.shape)
    return found
