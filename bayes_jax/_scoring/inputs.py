"""Checks the arguments of a scoring call, and hands them to the compiled engine."""

from typing import Any, NamedTuple

from jaxtyping import Array, Shaped

from bayes_jax._core.arrays import AnyArray, ArrayInput, Keys, PriorsInput, as_operand
from bayes_jax._core.checks import as_count
from bayes_jax._inputs.schema import from_arrow, select_columns
from bayes_jax._inputs.tables import encode
from bayes_jax._models.base import Model, check_model
from bayes_jax._models.noisy_classes import noise_by_block, with_known_noise, with_shared_noise
from bayes_jax._models.operations import with_priors
from bayes_jax._models.priors import as_prior_array
from bayes_jax._noise.base import Noise, NoiseInput
from bayes_jax._rules.base import Rule, check_rule
from bayes_jax._rules.min_risk import MinRisk
from bayes_jax._scoring.driver import RowPriors, Settings
from bayes_jax._scoring.engine import Request, score
from bayes_jax._scoring.keys import as_row_keys
from bayes_jax._scoring.observation import Observation
from bayes_jax._scoring.sharding import row_layout

MAXIMUM_A_POSTERIORI = MinRisk()


def as_rows(model: Model, x: ArrayInput) -> Shaped[AnyArray, "*rows features"]:
    """`x` as an array with the model's columns, in its own dtype."""
    x, categories = select_columns(x, model.feature_names), model.categories
    rows = as_operand(x if categories is None else encode(x, categories, model.feature_names), "x")
    if rows.shape[-1:] != (model.num_features,):
        hint = " For many rows of one feature, pass x[:, None]." if model.num_features == 1 else ""
        raise ValueError(
            f"x must have shape (..., {model.num_features}), features last; got {rows.shape}.{hint}"
        )
    return rows


def check_noise_order(model: Model, x: Any, noise: Noise) -> None:
    if hasattr(x, "columns") and noise.depends_on_order:
        x = from_arrow(x[:0])
        wanted = list(select_columns(x, model.feature_names).columns)
        if [column for column in x.columns if column in wanted] != wanted:
            raise ValueError(
                f"Noise is matched to features by position: put x and the noise in the order {wanted}."
            )


class Options(NamedTuple):
    """The keywords that all scoring calls take. See `decide`."""

    priors: PriorsInput | None
    missing: bool
    noise: NoiseInput
    key: Keys | None
    num_samples: int
    memory_budget: int | None
    always_sample: bool = False
    """Whether Gaussian noise is sampled too, as a check on its closed form."""
    first_row: int = 0
    """The place of the first row in a stream, which its random numbers depend on."""


def run(outputs: list[str], model: Model, x: ArrayInput, rule: Rule | None, options: Options) -> list[Array]:
    check_model(model)
    if rule is None:
        rule = MAXIMUM_A_POSTERIORI
    check_rule(rule, model.labels)
    rows = as_rows(model, x)
    row_priors: Any = None
    if options.priors is not None:
        priors = as_prior_array(options.priors, model.labels)
        if priors.ndim == 1:
            model = with_priors(model, priors)
        else:
            row_priors = as_operand(priors, "priors")
    memory_budget = (
        None if options.memory_budget is None else as_count(options.memory_budget, "memory_budget")
    )

    model, observations, noises = observe(model, x, options)
    keys = None
    if any(seen.num_samples for seen in observations):
        keys = as_row_keys(options.key, "This noise has no closed form, and Monte Carlo", options.first_row)
    elif rule.is_randomized:
        keys = as_row_keys(options.key, "This rule is randomized, and", options.first_row)
    settings = Settings(rule, RowPriors(row_priors), noises, keys)
    request = Request(tuple(outputs), observations, memory_budget, row_layout(rows, settings))
    return score(request, model, rows, settings)


def observe(
    model: Model, x: ArrayInput | None, options: Options
) -> tuple[Model, tuple[Observation, ...], tuple[Noise | None, ...]]:
    """Folds shared closed-form noise into the model. Also gives each observation, and the noise left."""
    noises, missing = noise_by_block(model, options.noise), bool(options.missing)
    if options.noise is None:
        return model, (Observation(missing),) * len(noises), noises
    parts = []
    for (_, family), noise in zip(model.blocks, noises, strict=True):
        seen = Observation(missing)
        if noise is not None:
            check_noise_order(model, x, noise)
            if not family.has_closed_form(noise) or (options.always_sample and noise.is_gaussian):
                seen = Observation(missing, True, as_count(options.num_samples, "num_samples", minimum=4))
            elif not noise.is_shared:
                seen = Observation(missing, True)
            elif missing:
                family, noise = with_known_noise(family, noise)
            else:
                family, noise = with_shared_noise(family, noise), None
        parts.append((family, seen, noise))
    families, observations, noises = zip(*parts, strict=True)
    return model.with_blocks(families), observations, noises
