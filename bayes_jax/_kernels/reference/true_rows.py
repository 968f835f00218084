"""`true_rows`: the mean and variance of each true feature, given what was observed, over all forms."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_jax._core.arrays import nan_unless
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._kernels.operands import Forms, Rows, Summary
from bayes_jax._kernels.reference.observed import observer

SMALL_SHARE = 1 / 64
"""Below this share of a form's variance, a difference would have lost digits, and a product takes over."""


def prepare(forms: Forms, dtype: np.dtype) -> Callable[[Rows, Float[Array, "... classes"]], Summary]:
    """The results are in the units of the forms."""
    observe = observer(forms, dtype)
    scale = forms.scale
    assert scale.covariances is not None
    priors = scale.layout.diagonals(scale.covariances)[:, None]

    def summarize(rows: Rows, log_priors: Float[Array, "... classes"]) -> Summary:
        seen = observe(rows)
        log_densities, shifts, explained = seen.condition(forms, whole=False)
        variances = priors - explained
        is_small = seen.visible[None] & (variances < SMALL_SHARE * priors)
        variances = jnp.maximum(jnp.where(is_small, seen.small_variances(forms), variances), 0)
        log_weights = jnp.atleast_2d(log_priors).T[:, None]
        if forms.log_proportions is not None:
            log_weights += forms.log_proportions[..., None]
        joint = log_densities + log_weights.reshape(len(shifts), -1)
        # A bad row is set aside, so that its NaN cannot reach a gradient.
        is_good = ~jnp.isnan(joint).any(axis=0)
        joint = jnp.where(is_good[None], joint, 0)
        shares = jnp.exp(joint - log_sum_exp(joint, axis=0)[None])[..., None]
        means = forms.means.high[:, None] + (forms.means.low[:, None] + shifts)
        pivot = jnp.take_along_axis(means, joint.argmax(axis=0)[None, :, None], axis=0)
        offset = (shares * (means - pivot)).sum(axis=0)
        spread = variances + jnp.square(means - pivot - offset[None])
        found = {"true_mean": pivot[0] + offset, "true_variance": (shares * spread).sum(axis=0)}
        return {name: nan_unless(is_good[:, None], values) for name, values in found.items()}

    return summarize
