"""`quadratic`: Gaussian and Student-t scores of whole rows."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._core import low_rank
from bayes_jax._core.products import einsum
from bayes_jax._kernels.numerics.radial import RadialDensity
from bayes_jax._kernels.numerics.tied import LinearRule
from bayes_jax._kernels.operands import Forms, Rows, Scores


def scorer(forms: Forms, dtype: np.dtype, log_outlier_level: Array | None) -> Callable[[Rows], Scores]:
    forms = dataclasses.replace(forms, scale=forms.scale.triangular())
    scale, means = forms.scale, forms.means
    density = RadialDensity(forms, log_outlier_level, partial=False)
    log_dets = scale.log_dets()[:, None]
    count = scale.used.sum()[None]
    factors = scale.used_factors()
    rule = LinearRule(forms) if scale.layout.tied else None

    def score(rows: Rows) -> Scores:
        clean = rows.cleaned(dtype)
        linear = None
        if rule is not None:
            linear = _about_nearest_mean(rule, clean.x)
            squared = rule.distances(clean.x, linear, _argmax(linear))
        elif scale.layout.dense:
            squared = jnp.square(einsum("cij,cnj->cin", factors, means.minus(clean.x))).sum(axis=1)
        elif scale.basis is not None:
            scaled = means.minus(clean.x) * factors[:, None]
            squared = jnp.square(low_rank.whitened(scale.basis, scaled)).sum(axis=-1)
        else:
            squared = jnp.square(means.minus(clean.x) * factors[:, None]).sum(axis=-1)
        return density.scores(squared, log_dets, count, linear).plus(clean.nan_if_bad()[None])

    return score


def _about_nearest_mean(rule: LinearRule, x: Float[Array, "rows d"]) -> Float[Array, "classes rows"]:
    """Minus half the squared distances, less that to the nearest mean. Nothing large cancels in this form."""
    means = rule.means
    eps = float(jnp.finfo(x.dtype).eps)
    rough = einsum("cj,nj->cn", rule.weights * eps, (x - rule.center[None]) / eps) + rule.bias[:, None]
    nearest = _argmax(rough)
    anchor = means.high[nearest]
    corner = means.corner()
    # Measured from the corner, a class's weights are as precise as its mean.
    weights = rule.solve(means.minus(corner))[:, None]
    anchor_weights = rule.solve(means.high - corner[None])[nearest][None]
    return (means.minus(anchor) * (rule.solve(x - anchor)[None] - (weights - anchor_weights) / 2)).sum(
        axis=-1
    )


def _argmax(scores: Float[Array, "classes rows"]) -> Int[Array, " rows"]:
    return lax.argmax(lax.stop_gradient(scores), 0, jnp.int32)
