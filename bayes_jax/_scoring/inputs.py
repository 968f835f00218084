"""Checks the arguments of a scoring call, and hands them to the compiled engine."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from bayes_jax._core.anchors import unpacked
from bayes_jax._core.arrays import Keys, safe_log
from bayes_jax._core.checks import as_count
from bayes_jax._core.rowwise import check_row_fields
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_bcoo, as_operand, is_traced_sparse
from bayes_jax._inputs.matching import as_prior_array
from bayes_jax._inputs.rows import Encoded, SparseRows
from bayes_jax._inputs.sharding import row_layout
from bayes_jax._models.model import Model, as_rows, check_model, check_width
from bayes_jax._models.noisy_classes import (
    check_all_measured,
    fits_in_model,
    noise_by_block,
    with_known_noise,
    with_shared_noise,
)
from bayes_jax._models.operations import with_priors
from bayes_jax._noise.base import Noise, NoiseInput
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._rules.min_risk import MinRisk
from bayes_jax._scoring.centering import narrowed
from bayes_jax._scoring.driver import RowPriors, Settings, rows_between
from bayes_jax._scoring.engine import Request, score
from bayes_jax._scoring.few_gaps import has_few_gaps, in_two_parts
from bayes_jax._scoring.keys import as_row_keys
from bayes_jax._scoring.observation import Observation
from bayes_jax._scoring.prepared import kept_unpacked
from bayes_jax._scoring.sparse import HostBatches, SparseBatch, batch_rows, sparse_scorers, traced_batch
from bayes_jax._scoring.windows import (
    can_join_on_host,
    is_rare,
    join_on_host,
    settings_from,
    window_rows,
    window_starts,
    with_host_values,
)

MAXIMUM_A_POSTERIORI = MinRisk()


class Options(NamedTuple):
    """The keywords that all scoring calls take. See `decide`."""

    priors: NamedInput | None
    missing: bool
    noise: NoiseInput
    key: Keys | None
    num_samples: int
    memory_budget: int | None
    always_sample: bool = False
    """Whether Gaussian noise is sampled too, as a check on its closed form."""
    first_row: int = 0
    """The place of the first row in a stream, which its random numbers depend on."""
    top: int | None = None

    def for_rows(self, settings: Settings, first_row: int) -> "Options":
        """The options for some of the rows, which have these settings."""
        _, priors, noises, keys = settings
        key = jax.random.wrap_key_data(keys.data, impl=keys.implementation) if keys else None
        return self._replace(
            priors=priors.priors, noise=noises, key=key, first_row=self.first_row + first_row
        )


def run(
    outputs: list[str],
    model: Model,
    x: ArrayInput | Encoded | SparseRows,
    rule: Rule | None,
    options: Options,
) -> list[Array]:
    check_model(model)
    rule = checked_rule(MAXIMUM_A_POSTERIORI if rule is None else rule, model.labels)
    if is_traced_sparse(x):
        check_width(model, x)
        noises = noise_by_block(model, options.noise)
        model, noises, scorers = _for_sparse_rows(outputs, model, x, rule, options._replace(noise=noises))
        return run_checked(outputs, model, traced_batch(model, as_bcoo(x), scorers), rule, noises, options)
    rows = as_rows(model, x)
    noises = noise_by_block(model, options.noise, x)
    if isinstance(rows, SparseRows):
        return _run_sparse(outputs, model, rows, rule, options._replace(noise=noises))
    return run_checked(outputs, *narrowed(model, rows, noises), rule, noises, options)


def run_checked(
    outputs: list[str],
    model: Model,
    rows: Any,
    rule: Rule,
    noises: tuple[Noise | None, ...],
    options: Options,
) -> list[Array]:
    model, row_priors = with_call_priors(model, options.priors)
    memory_budget = (
        None if options.memory_budget is None else as_count(options.memory_budget, "memory_budget")
    )

    model, observations, noises = observe(model, noises, options)
    keys = None
    if any(seen.num_samples for seen in observations):
        keys = as_row_keys(options.key, "This noise has no closed form, and Monte Carlo", options.first_row)
    elif rule.is_randomized:
        keys = as_row_keys(options.key, "This rule is randomized, and", options.first_row)
    settings = Settings(rule, row_priors, noises, keys)
    layout = None if isinstance(rows, SparseBatch) else row_layout(rows, settings)
    request = Request(tuple(outputs), observations, memory_budget, layout, options.top)
    if not (options.missing and has_few_gaps(model, rows, settings)):
        return score(request, model, rows, settings)
    whole = request._replace(observations=tuple(seen._replace(missing=False) for seen in observations))
    return in_two_parts(lambda x, missing: score(request if missing else whole, model, x, settings), rows)


def with_call_priors(model: Model, given: NamedInput | None) -> tuple[Model, RowPriors]:
    """Priors that all rows share go into the model."""
    if given is None:
        return model, RowPriors()
    priors = as_prior_array(given, model.labels)
    if priors.ndim == 1:
        return with_priors(kept_unpacked(model), priors), RowPriors()
    return model, RowPriors(as_operand(priors, "priors"))  # type: ignore[arg-type]


def _for_sparse_rows(
    outputs: list[str], model: Model, rows: Any, rule: Rule, options: Options
) -> tuple[Model, tuple[Noise | None, ...], tuple[Any, ...]]:
    """The model with what noise it can hold, the noise that is left, and each block's sparse scorer."""
    noises: Any = options.noise
    if any(noises):
        noisy, _, left = observe(model, noises, options)
        pairs = zip(model.parts, noisy.parts, left, strict=True)
        model = model.with_parts([plain if noise else held for (_, plain), (_, held), noise in pairs])
        noises = tuple(noise and given for given, noise in zip(noises, left, strict=True))
    wanted: Any = {"missing": options.missing, "outputs": outputs}
    if rule.outlier_level is not None:
        log_level = safe_log(jnp.asarray(rule.outlier_level))
        corrections = model.corrections()
        wanted["log_outlier_level"] = log_level if corrections is None else corrections.base_level(log_level)
        for (_, density), noise in zip(model.parts, noises, strict=True):
            density.check_scoring(missing=options.missing, noisy=noise is not None, outliers=True)
    return model, noises, sparse_scorers(model, rows.dtype, noises, **wanted)


def _run_sparse(
    outputs: list[str], model: Model, rows: SparseRows, rule: Rule, options: Options
) -> list[Array]:
    """Scores a batch at a time. The last batch steps back, so that all have one shape."""
    model, noises, scorers = _for_sparse_rows(outputs, model, rows, rule, options)
    count = len(rows)
    size = min(len(rows), batch_rows(model, rows, scorers))
    priors: Any = None if options.priors is None else as_prior_array(options.priors, model.labels)
    keys = None if options.key is None else as_row_keys(options.key, "")
    whole = Settings(rule, RowPriors(priors), noises, keys)
    check_row_fields(whole, (count,))
    if size < count:
        is_joined_on_host = can_join_on_host(model, whole)
    elif is_joined_on_host := any(scorers) and is_rare(tuple(outputs), model, (count,), 1, whole):
        size = min(window_rows(count), batch_rows(model, rows, scorers))
        rows = rows.padded(size) if count < size else rows
    whole = with_host_values(whole) if is_joined_on_host else whole
    batches = HostBatches(model, rows, scorers, noises, size) if any(scorers) else None

    def from_row(start: int) -> list[Array]:
        if is_joined_on_host:
            settings = settings_from(whole, (count,), start, size)
        else:
            settings = rows_between(whole, start, start + size)
        ready, batch = (
            batches.from_row(start)
            if batches
            else narrowed(model, rows[start : start + size], settings.noises)
        )
        return run_checked(
            outputs, ready, batch, settings.rule, settings.noises, options.for_rows(settings, start)
        )

    starts = window_starts(count, size)
    if is_joined_on_host:
        return join_on_host(map(from_row, starts), (count,), size)
    # The batches may be views of the caller's arrays, which may be written to once this returns.
    *parts, last = (jax.block_until_ready(from_row(start)) for start in starts)
    if not parts:
        return last
    last = [output[len(parts) * size - starts[-1] :] for output in last]
    return [jnp.concatenate(pieces) for pieces in zip(*parts, last, strict=True)]


def observe(
    model: Model, noises: tuple[Noise | None, ...], options: Options
) -> tuple[Model, tuple[Observation, ...], tuple[Noise | None, ...]]:
    """Folds shared closed-form noise into the model. Also gives each observation, and the noise left."""
    missing = bool(options.missing)
    if not any(noises):
        return model, (Observation(missing),) * len(noises), noises
    model = unpacked(model)
    parts = []
    for (columns, density), noise in zip(model.parts, noises, strict=True):
        seen = Observation(missing)
        if noise is not None:
            # Bins have no density to sample from, so they stay exact.
            is_checked = options.always_sample and noise.is_gaussian and density.holds_noise
            if not density.has_closed_form(noise) or is_checked:
                check_all_measured(noise, "Monte Carlo")
                seen = Observation(missing, True, as_count(options.num_samples, "num_samples", minimum=4))
            elif not fits_in_model(density, noise):
                seen = Observation(missing, True)
            elif missing:
                density, noise = with_known_noise(density, noise, model.naming(columns))
            else:
                density = with_shared_noise(density, noise, model.naming(columns))
                noise = None
        parts.append((density, seen, noise))
    densities, observations, noises = zip(*parts, strict=True)
    return model.with_parts(densities), observations, noises
