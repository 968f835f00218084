"""The one compiled path: rows → log-likelihoods → posteriors → actions."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from bayes_jax._core.arrays import cast_floats, float_dtype, nan_unless, safe_log
from bayes_jax._models.base import Model
from bayes_jax._models.priors import is_distribution
from bayes_jax._scoring.blocks import score_blocks
from bayes_jax._scoring.driver import Settings, over_rows
from bayes_jax._scoring.monte_carlo.errors import SAMPLING_OUTPUTS
from bayes_jax._scoring.observation import Observation
from bayes_jax._scoring.sharding import RowLayout


class Request(NamedTuple):
    """The part of a call that is static."""

    outputs: tuple[str, ...]
    """They are outputs of the kernels, or `SAMPLING_OUTPUTS`, which need the posterior among the others."""
    observations: tuple[Observation, ...]
    """There is one for each block of the model."""
    memory_budget: int | None
    layout: RowLayout | None


@functools.partial(jax.jit, static_argnums=0)
def score(
    request: Request, model: Model, x: Shaped[Array, "*rows features"], settings: Settings
) -> list[Array]:
    """The requested outputs, with the leading shape and the sharding of `x`."""
    _check_abilities(request, model, settings.rule.outlier_level is not None)
    model = cast_floats(model, float_dtype(x, model.prior_roots))
    (columns, family), *others = model.blocks
    is_fused = (
        not others
        and columns == tuple(range(len(columns)))
        and request.observations[0].is_fused(
            family, settings.rule.outlier_level is not None, settings.noises[0]
        )
    )
    function = functools.partial(_score_rows, request)
    return over_rows(function, model, x, settings, request.layout, request.memory_budget, is_fused=is_fused)


def _check_abilities(request: Request, model: Model, outliers: bool) -> None:
    for (_, family), seen in zip(model.blocks, request.observations, strict=True):
        family.check_scoring(missing=seen.missing, noisy=seen.noisy, outliers=outliers)
    if "squared_mahalanobis" in request.outputs and all(own.ellipsoids() is None for _, own in model.blocks):
        raise ValueError(
            "squared_mahalanobis needs Gaussian or Student-t columns. Use log_likelihood for this model."
        )


def _score_rows(
    request: Request, model: Model, x: Shaped[Array, "rows features"], settings: Settings, index: Array
) -> list[Array]:
    rule, row_priors, noises, keys = settings
    priors = row_priors.priors
    log_priors = (
        safe_log(jnp.asarray(model.priors)) if priors is None else _log_priors(priors.astype(model.dtype))
    )
    head = dataclasses.replace(
        rule.head(log_priors, keys.coins(index, model.dtype) if keys and rule.is_randomized else None),
        outputs=tuple(name for name in request.outputs if name not in SAMPLING_OUTPUTS),
        memory_budget=request.memory_budget,
    )
    is_sampled = any(seen.num_samples for seen in request.observations)
    row_keys = keys.for_rows(index) if keys and is_sampled else None
    summary, sampling = score_blocks(model, request.observations, x, head, noises, row_keys)
    return [
        SAMPLING_OUTPUTS[name](summary["posterior"], sampling) if name in SAMPLING_OUTPUTS else summary[name]
        for name in request.outputs
    ]


def _log_priors(priors: Float[Array, "rows classes"]) -> Float[Array, "rows classes"]:
    """Priors that are no distribution make a bad row."""
    valid = is_distribution(priors)[:, None]
    priors = jnp.where(valid, priors, 1)
    return nan_unless(valid, safe_log(priors / priors.sum(axis=1, keepdims=True)))
