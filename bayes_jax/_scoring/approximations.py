"""Posteriors under noise, by sampling with error bars or by the probit formula."""

import functools
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from bayes_jax._collections.scoring import row_by_row
from bayes_jax._core.arrays import Keys, cast_floats, float_dtype, nan_unless
from bayes_jax._core.products import einsum
from bayes_jax._core.pytree import pytree
from bayes_jax._core.rowwise import check_row_axes
from bayes_jax._families.gaussian.operations import as_gaussian
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.rows import SparseRows, header_of
from bayes_jax._models.model import Model, as_rows, refuse_calibrated
from bayes_jax._models.noisy_classes import check_all_measured
from bayes_jax._noise.additive import AdditiveNoise
from bayes_jax._noise.base import Noise, NoiseInput, checked_noise
from bayes_jax._scoring.api import log_posterior
from bayes_jax._scoring.centering import narrowed
from bayes_jax._scoring.driver import Settings
from bayes_jax._scoring.inputs import MAXIMUM_A_POSTERIORI, Options, run, with_call_priors
from bayes_jax._scoring.windows import with_any_length


@pytree
class MonteCarloPosterior:
    """What `monte_carlo_posterior` returns."""

    posterior: Float[Array, "*rows classes"]
    log_posterior: Float[Array, "*rows classes"]
    stderr: Float[Array, "*rows classes"]
    ess: Float[Array, " *rows"]


@row_by_row("label")
def monte_carlo_posterior(
    model: Model,
    x: ArrayInput,
    noise: NoiseInput,
    key: Keys,
    *,
    num_samples: int = 1024,
    priors: NamedInput | None = None,
    missing: bool = False,
    memory_budget: int | None = None,
) -> MonteCarloPosterior:
    """The posterior of noisy rows by importance sampling, with its error. Arguments are as in `decide`.

    It samples even Gaussian noise, as a check on the closed form. `flip_noise` stays exact.

    Returns:
        A record with `.posterior`, `.log_posterior`, `.stderr` of the posterior, and each row's `.ess`:
        the effective sample size, as a harmonic mean over the classes weighted by the posterior.
        Distrust a row whose `.ess` is below about 30.

    >>> model = bj.gaussian([[0.0], [2.0]], [1.0, 0.25], [0.7, 0.3], covariance_type="spherical")
    >>> result = bj.monte_carlo_posterior(model, [4.0], bj.gaussian_noise(1.5), jax.random.key(0))
    >>> bool(abs(result.posterior[1] - 0.720) < 3 * result.stderr[1] < 0.02)
    True
    """
    if noise is None:
        raise ValueError("monte_carlo_posterior needs noise. Without any, use posterior.")
    options = Options(priors, missing, noise, key, num_samples, memory_budget, always_sample=True)
    return MonteCarloPosterior(*run(["posterior", "log_posterior", "stderr", "ess"], model, x, None, options))


@row_by_row("label")
def probit_posterior(
    model: Model, x: ArrayInput, noise: Noise, *, priors: NamedInput | None = None, missing: bool = False
) -> Float[Array, "... 2"]:
    """`sigmoid(a / √(1 + π var(a) / 8))`, for two tied classes whose noise-free log-odds are `a`.

    This approximates the average of noise-free posteriors, which is not the true posterior. The two
    agree only where the noise is small beside the classes. `posterior(model, x, noise=noise)` is exact.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> noise = bj.gaussian_noise(0.3)
    >>> approximate, exact = bj.probit_posterior(model, [2.0], noise), bj.posterior(model, [2.0], noise=noise)
    >>> print(f"{approximate[1]:.3f} {exact[1]:.3f}")
    0.867 0.862
    """
    remedy = "Use posterior(..., noise=)."
    refuse_calibrated(model, "probit_posterior", remedy)
    if not as_gaussian(model, "probit_posterior", remedy).covariance.tied or model.num_classes != 2:
        raise ValueError(f"probit_posterior needs two classes with a tied covariance. {remedy}")
    noise = checked_noise(noise, model.num_features, header_of(x, model.feature_names))
    if (additive := noise.additive()) is None:
        raise ValueError("probit_posterior needs additive noise. Use monte_carlo_posterior for custom noise.")
    check_all_measured(noise, "probit_posterior")
    given = as_rows(model, x)
    model, rows = narrowed(model, given[:] if isinstance(given, SparseRows) else given)
    check_row_axes(additive.errors().shape, additive.rank, rows.shape[:-1], "noise")
    model, row_priors = with_call_priors(model, priors)
    settings = Settings(MAXIMUM_A_POSTERIORI, row_priors, (additive,), None)
    return with_any_length("probit", functools.partial(_probit_rows, model, missing), model, rows, settings)[
        0
    ]


@functools.partial(jax.jit, static_argnums=1)
def _probit_rows(
    model: Model, missing: bool, x: Shaped[Array, "*rows features"], settings: Settings
) -> list[Array]:
    rows = jnp.asarray(x, float_dtype(x, model.prior_roots))

    def log_odds(rows: Array) -> Array:
        scores = log_posterior(model, rows, priors=settings.priors.priors, missing=missing)
        return scores[..., 1] - scores[..., 0]

    # The rule is linear, so its slope is its weights, whichever features a row has.
    odds, pull_back = jax.vjp(log_odds, rows)
    noise = cast(AdditiveNoise, settings.noises[0])
    return [_probit(odds, pull_back(jnp.ones_like(odds))[0], ~jnp.isnan(rows), noise)]


def _probit(
    odds: Float[Array, " *rows"],
    weights: Float[Array, "*rows features"],
    visible: Array,
    noise: AdditiveNoise,
) -> Float[Array, "*rows 2"]:
    noise, good = cast_floats(noise, weights.dtype).cleaned(visible)
    errors = noise.errors()
    # Only the product of a weight and an error has no unit, so nothing is squared before that is formed.
    if noise.rank == 2:
        variance = (einsum("...ij,...j->...i", errors, weights) * weights).sum(axis=-1)
        is_defined = good.all(axis=-1)
    else:
        terms = (weights * errors) ** 2
        variances = jnp.where(terms == 0, 0, noise.shape.variance())
        variance = (terms * variances).sum(axis=-1)
        is_defined = (good & (variances < jnp.inf)).all(axis=-1)
    softened = nan_unless(is_defined, odds / jnp.sqrt(1 + jnp.pi / 8 * variance))
    return jax.nn.sigmoid(jnp.stack([-softened, softened], axis=-1))
