"""The one compiled path: rows → log-likelihoods → posteriors → actions."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.anchors import unpacked
from bayes_jax._core.arrays import AnyArray, cast_floats, float_dtype, nan_unless, safe_log, with_rank
from bayes_jax._inputs.sharding import RowLayout
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model, refuse_calibrated
from bayes_jax._models.priors import is_distribution
from bayes_jax._scoring.blocks import score_blocks
from bayes_jax._scoring.driver import RowPriors, Settings, over_rows
from bayes_jax._scoring.monte_carlo.errors import SAMPLING_OUTPUTS
from bayes_jax._scoring.observation import Observation
from bayes_jax._scoring.prepared import Prepared, as_one_call, kept_unpacked, log_priors_of, prepared
from bayes_jax._scoring.relative import check_relative, prepared_for_relative
from bayes_jax._scoring.sparse import SparseBatch
from bayes_jax._scoring.windows import with_any_length


class Request(NamedTuple):
    """The part of a call that is static."""

    outputs: tuple[str, ...]
    """Outputs of the kernels, or `SAMPLING_OUTPUTS`, which need the posterior among the others."""
    observations: tuple[Observation, ...]
    """There is one for each block of the model."""
    memory_budget: int | None
    layout: RowLayout | None
    top: int | None = None


def score(
    request: Request, model: Model, x: Shaped[AnyArray, "*rows features"] | SparseBatch, settings: Settings
) -> list[Array]:
    """The requested outputs, with the leading shape and the sharding of `x`."""
    outliers = settings.rule.outlier_level is not None
    seen = request.observations[0]
    blocks = model.parts
    _check_abilities(request, blocks, outliers)
    if not settings.rule.reads_priors:
        refuse_calibrated(model, "A rule that was solved on the densities")
    if isinstance(x, SparseBatch):
        return _score_sparse(request, model, settings, x)
    (columns, density), *others = blocks
    is_whole_row = density is model.density or (not others and columns == tuple(range(len(columns))))
    is_fused = is_whole_row and seen.is_fused(density, outliers, settings.noises[0])
    whole = not (seen.missing or seen.noisy)
    if outliers and (corrections := model.corrections()) and corrections.is_relative:
        check_relative(model, seen, settings.noises[0])
        # Its scores for each class are written out, so the rows go in batches.
        ready, is_fused = prepared_for_relative(model, x, whole=whole), False
    else:
        ready = prepared(model, x, whole=whole) if is_fused else None  # type: ignore[assignment]

    def run(x: Any, settings: Settings) -> list[Array]:
        compiled = functools.partial(_score, request, is_fused, ready or kept_unpacked(model), settings)
        # Rows that go in batches would first be joined again, which takes longer than a copy.
        is_whole = is_fused and settings.keys is None and settings.priors.priors is None
        return kernels.without_copy(compiled, x) if is_whole else compiled(x)

    return with_any_length(request.outputs, run, model, x, settings)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score(
    request: Request,
    is_fused: bool,
    model: Model | Prepared,
    settings: Settings,
    x: Shaped[Array, "*rows features"] | kernels.SplitRows,
) -> list[Array]:
    with kernels.joined(x) as rows:
        if isinstance(model, Model):
            model = cast_floats(unpacked(model), float_dtype(rows, model.prior_roots))
            if not is_fused and (
                table := as_one_call(model, request.observations, settings, request.outputs)
            ):
                model = table
                is_fused = True
        function = functools.partial(_score_rows, request)
        return over_rows(
            function, model, rows, settings, request.layout, request.memory_budget, is_fused=is_fused
        )


@functools.partial(jax.jit, static_argnums=0)
def _score_sparse(request: Request, model: Model, settings: Settings, batch: SparseBatch) -> list[Array]:
    model = cast_floats(unpacked(model), float_dtype(*jax.tree.leaves(batch.parts), model.prior_roots))
    parts = tuple(
        part if scorer is None else scorer.score(part)
        for part, scorer in zip(batch.parts, batch.scorers, strict=True)
    )
    function = functools.partial(_score_rows, request)
    return over_rows(
        function, model, parts, settings, None, request.memory_budget, is_fused=all(batch.scorers)
    )


def _check_abilities(
    request: Request, blocks: Sequence[tuple[tuple[int, ...], Density]], outliers: bool
) -> None:
    for (_, density), seen in zip(blocks, request.observations, strict=True):
        density.check_scoring(missing=seen.missing, noisy=seen.noisy, outliers=outliers)
    if "squared_mahalanobis" in request.outputs and all(
        density.ellipsoids() is None for _, density in blocks
    ):
        raise ValueError(
            "squared_mahalanobis needs Gaussian or Student-t columns. Use log_likelihood for this model."
        )


def _score_rows(
    request: Request,
    model: Model | Prepared,
    x: Any,
    settings: Settings,
    index: Array,
) -> list[Array]:
    rule, row_priors, noises, keys = settings
    log_priors = row_log_priors(model, row_priors)
    outputs = tuple(name for name in request.outputs if name not in SAMPLING_OUTPUTS)
    common_cost = rule.common_cost() if "risk" in outputs else None
    head = dataclasses.replace(
        rule.head(log_priors, keys.coins(index, log_priors.dtype) if keys and rule.is_randomized else None),
        outputs=outputs if common_cost is None else (*outputs, "posterior"),
        top=request.top,
        memory_budget=request.memory_budget,
    )
    if (corrections := model.corrections()) is not None:
        head = corrections.applied(head)
    if isinstance(model, Model):
        is_sampled = any(seen.num_samples for seen in request.observations)
        row_keys = keys.for_rows(index) if keys and is_sampled else None
        with_errors = outputs != request.outputs
        summary, sampling = score_blocks(
            model, request.observations, x, head, noises, row_keys, with_errors=with_errors
        )
    else:
        summary = model.scorer.score(x, head, request.observations[0].missing, noises[0])
        sampling = None
    if common_cost is not None:
        common_cost = with_rank(common_cost, 2).astype(head.dtype)
        summary["risk"] += (summary["posterior"] * common_cost).sum(axis=1)
    return [
        SAMPLING_OUTPUTS[name](summary["posterior"], sampling) if name in SAMPLING_OUTPUTS else summary[name]
        for name in request.outputs
    ]


def row_log_priors(model: Model | Prepared, given: RowPriors) -> Float[Array, "... classes"]:
    """The rows' own, or else the model's. Priors that are no distribution make a bad row."""
    shared = log_priors_of(model) if isinstance(model, Model) else model.log_priors
    if given.priors is None:
        return shared
    priors = given.priors.astype(shared.dtype)
    valid = is_distribution(priors)[:, None]
    priors = jnp.where(valid, priors, 1)
    return nan_unless(valid, safe_log(priors / priors.sum(axis=1, keepdims=True)))
