"""Which missing feature is worth measuring next."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from bayes_jax._collections.scoring import row_by_row
from bayes_jax._core import segments
from bayes_jax._core.actions import INVALID
from bayes_jax._core.arrays import Keys, cast_floats, float_dtype, is_concrete, nan_unless, widen
from bayes_jax._core.checks import refuse_derivatives, require
from bayes_jax._core.columns import join_columns, take_columns
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.sharding import RowLayout, row_layout
from bayes_jax._kernels import MISSING_CODE, Rows
from bayes_jax._models.model import Model, check_model
from bayes_jax._models.noisy_classes import without_stack
from bayes_jax._models.outcomes import Listed
from bayes_jax._noise.base import Noise, NoiseInput
from bayes_jax._reasons.costs import Costs
from bayes_jax._reasons.inputs import checked_question, conditionals_by_block
from bayes_jax._reasons.regions import values_along_lines
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._scoring.driver import RowPriors, Settings, over_rows
from bayes_jax._scoring.inputs import MAXIMUM_A_POSTERIORI


@row_by_row("feature")
def value_of_information(
    model: Model,
    x: ArrayInput,
    rule: Rule | None = None,
    *,
    key: Keys | None = None,
    priors: NamedInput | None = None,
    noise: NoiseInput = None,
    memory_budget: int | None = None,
) -> Float[Array, "... features"]:
    """How far each row's least risk is expected to fall if one of its gaps is measured. NaN is always a gap.

    It is `R(seen) - E[R(seen, x_i)]`, in the loss's units, so a measurement pays if it costs less. It is
    never negative, and is 0 if no outcome would change the action. Binary, categorical and binned features
    are summed exactly. For the others it finds where the action changes, and integrates between those places,
    typically to 1e-7 of the risk. It can be traced, but not differentiated.

    A calibrated model starts from its calibrated posterior, and takes the outcomes from its base model.

    Args:
        model: any but a multinomial or `custom` one. Gaps in such a block of an `independent` model get NaN.
        rule: a `min_risk` rule. Its loss and its reject cost count; a margin or an outlier level has no cost.
        key: it is accepted and never read. Every family is summed or integrated, with no Monte Carlo.
        noise: `gaussian_noise` on Gaussian classes or mixtures, or `flip_noise`. It applies to the new
            measurement too, which is exact only where the noise is 0 or not finite. With `mixing`, the error
            bars must be finite.

    The other arguments are those of `decide`.

    Returns:
        `(..., d)`, in the order of the model's features. A feature that was seen has 0, and a bad row is NaN.

    >>> model = bj.bernoulli([[0.9, 0.6, 0.5], [0.1, 0.4, 0.5]])
    >>> [f"{value:.2f}" for value in bj.value_of_information(model, [np.nan, np.nan, 1])]
    ['0.40', '0.10', '0.00']
    """
    check_model(model)
    rule = checked_rule(MAXIMUM_A_POSTERIORI if rule is None else rule, model.labels)
    if rule.is_randomized or not rule.reads_priors:
        raise ValueError(
            "value_of_information needs a rule of least risk, and this one was solved for whole rows. Pass "
            "min_risk(loss)."
        )
    jax.eval_shape(_check_predicts, model.base, (None,) * len(model.base.parts))
    question = checked_question("value_of_information", model, x, priors, True, noise, memory_budget)
    valid = _are_all_measured(question.noises)
    scores = question.score(["log_posterior", "action"], rule)
    model, noises = without_stack(*question.with_noise_folded())
    if any(noises):
        jax.eval_shape(_check_predicts, model, noises)
    settings = Settings(rule, RowPriors(), noises, None)
    operands = refuse_derivatives(
        "value_of_information has no derivative.", (settings, model, question.rows, *scores)
    )
    values = _value(row_layout(question.rows, settings), question.options.memory_budget, *operands)
    return values if is_concrete(valid) else nan_unless(valid, values)


def _check_predicts(model: Model, noises: tuple[Noise | None, ...]) -> None:
    if not any(
        conditionals and conditionals.predicts for conditionals in conditionals_by_block(model, noises)
    ):
        raise ValueError(
            "value_of_information needs the distribution of each gap, which multinomial and custom classes "
            "do not give, nor bins under noise. "
            "Use poisson classes for counts, and mixtures or binned columns for measurements."
        )


def _are_all_measured(noises: tuple[Noise | None, ...]) -> Any:
    """An infinite error bar under `mixing` hides no feature, so there would seem to be nothing to measure."""
    valid: Any = True
    for noise in noises:
        if noise is not None and (sources := noise.sources()) is not None:
            valid &= require(
                widen(sources[0]) != np.inf,
                "value_of_information values the features that are NaN, and not the quantities that mixing "
                "combines. Set the features that an infinite error bar spoils to NaN, and give that error "
                "bar the size that a new measurement would have.",
            )
    return valid


@functools.partial(jax.jit, static_argnums=(0, 1))
def _value(
    layout: RowLayout | None,
    budget: int | None,
    settings: Settings,
    model: Model,
    x: Shaped[Array, "*rows features"],
    log_posterior: Float[Array, "*rows classes"],
    action: Shaped[Array, " *rows"],
) -> Float[Array, "*rows features"]:
    model = cast_floats(model, float_dtype(x, model.prior_roots))
    blocks = [
        conditionals if conditionals and conditionals.predicts else None
        for conditionals in conditionals_by_block(model, settings.noises)
    ]
    function = functools.partial(_value_rows, [columns for columns, _ in model.parts], model.num_categories)
    rows = x, nan_unless((action != INVALID)[..., None], log_posterior)
    return over_rows(function, tuple(blocks), rows, settings, layout, budget, is_fused=False)[0]


def _value_rows(
    places: list[tuple[int, ...]],
    num_categories: tuple[int | None, ...],
    blocks: Any,
    rows: tuple[Array, Array],
    settings: Settings,
    _: Array,
) -> list[Array]:
    """`places` has each block's columns."""
    x, log_posterior = rows
    is_valid = ~jnp.isnan(log_posterior).any(axis=1, keepdims=True)
    costs = Costs.of(settings.rule.head(log_posterior), log_posterior)
    parts = []
    for columns, block, noise in zip(places, blocks, settings.noises, strict=True):
        cells = take_columns(x, columns).astype(log_posterior.dtype)
        is_coded = np.array([[num_categories[j] is not None for j in columns]])
        gaps = jnp.isnan(cells) | (is_coded & (cells == MISSING_CODE))
        values = jnp.full_like(cells, jnp.nan)
        if block is not None and len(cells):
            outcomes = block.outcomes(Rows(cells, missing=True), noise)
            if isinstance(outcomes, Listed):
                values = _values_of_lists(outcomes, costs)
            else:
                values = values_along_lines(outcomes, costs, gaps & is_valid)
        parts.append(jnp.where(gaps, values, 0))
    return [nan_unless(is_valid, join_columns(parts, places))]


def _values_of_lists(outcomes: Listed, costs: Costs) -> Float[Array, "rows features"]:
    log_posterior = costs.log_posterior[..., None]
    chances = outcomes.probabilities
    masses = jnp.exp(log_posterior) * chances
    possible = (log_posterior > -jnp.inf) & (chances > 0)
    gains = jax.vmap(lambda row, *operands: costs.of_row(row).gains(*operands))(
        jnp.arange(len(masses)), masses, possible
    )
    return jnp.asarray(segments.total(gains, outcomes.sizes))
