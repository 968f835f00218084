"""How far a Monte Carlo posterior can be trusted. Neither measure has a derivative."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.arrays import safe_divide
from bayes_jax._core.linalg import diagonal
from bayes_jax._core.logspace import safe_sqrt
from bayes_jax._core.products import einsum
from bayes_jax._kernels import Sampling


def stderr(
    posterior: Float[Array, "rows classes"], sampling: Sampling | None
) -> Float[Array, "rows classes"]:
    """By the delta method, a posterior moves by its class's relative error, less their weighted mean."""
    if sampling is None:
        return 0 * posterior
    variances = jnp.zeros_like(posterior)
    if sampling.covariance is not None:
        of_each_class = diagonal(sampling.covariance)
        with_mean = einsum("njk,nk->nj", sampling.covariance, posterior)
        of_mean = (posterior * with_mean).sum(axis=1, keepdims=True)
        # Shared draws can make the terms cancel to within their rounding, which must not pass for 0.
        rounding = 4 * float(jnp.finfo(of_each_class.dtype).eps) * (of_each_class + of_mean)
        variances += jnp.maximum(of_each_class - 2 * with_mean + of_mean, 0) + rounding
    if sampling.deviations is not None:
        mean = einsum("nkb,nk->nb", sampling.deviations, posterior)
        variances += jnp.square(sampling.deviations - mean[:, None]).sum(axis=2)
    if sampling.variances is not None:
        weighted = posterior**2 * sampling.variances
        of_others = jnp.maximum(weighted.sum(axis=1, keepdims=True) - weighted, 0)
        variances += (1 - posterior) ** 2 * sampling.variances + of_others
    return lax.stop_gradient(posterior * safe_sqrt(variances))


def effective_sample_size(
    posterior: Float[Array, "rows classes"], sampling: Sampling | None
) -> Float[Array, " rows"]:
    """The harmonic mean over the classes, weighted by the posterior."""
    if sampling is None:
        return lax.stop_gradient(posterior[:, 0]) + jnp.inf
    inverse = safe_divide(posterior, sampling.ess).sum(axis=1)
    return lax.stop_gradient(safe_divide(jnp.ones_like(inverse), inverse))


SAMPLING_OUTPUTS: dict[str, Callable[[Array, Sampling | None], Array]] = {
    "stderr": stderr,
    "ess": effective_sample_size,
}
