"""Checks the arguments of a scoring call, and hands them to the compiled engine."""

from jaxtyping import Array, Shaped

from bayes_jax._core.arrays import AnyArray, ArrayInput, Keys, PriorsInput, as_operand
from bayes_jax._core.checks import as_count
from bayes_jax._inputs.schema import from_arrow, select_columns
from bayes_jax._inputs.tables import encode
from bayes_jax._models.base import Model, check_model
from bayes_jax._models.independent import with_families
from bayes_jax._models.noise import Noise, NoiseInput
from bayes_jax._models.noisy_classes import noise_by_block, through, through_known
from bayes_jax._models.operations import with_priors
from bayes_jax._models.priors import as_prior_array
from bayes_jax._rules.base import Rule, check_rule
from bayes_jax._rules.min_risk import MinRisk
from bayes_jax._scoring.engine import Request, RowPriors, Settings, score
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


def check_noise_order(model: Model, x: ArrayInput, noise: Noise) -> None:
    if hasattr(x, "columns") and noise.names_features:
        x = from_arrow(x[:0])
        wanted = list(select_columns(x, model.feature_names).columns)
        if [column for column in x.columns if column in wanted] != wanted:
            raise ValueError(
                f"Noise is matched to features by position: put x and the noise in the order {wanted}."
            )


def run(
    outputs: list[str],
    model: Model,
    x: ArrayInput,
    rule: Rule | None = None,
    *,
    priors: PriorsInput | None = None,
    missing: bool,
    noise: NoiseInput,
    key: Keys | None,
    num_samples: int,
    memory_budget: int | None,
    always_sample: bool = False,
    first_row: int = 0,
) -> list[Array]:
    check_model(model)
    if rule is None:
        rule = MAXIMUM_A_POSTERIORI
    check_rule(rule, model.labels)
    rows = as_rows(model, x)
    if priors is not None:
        priors = as_prior_array(priors, model.labels)
        if priors.ndim == 1:
            model, priors = with_priors(model, priors), None
        else:
            priors = as_operand(priors, "priors")
    if memory_budget is not None:
        memory_budget = as_count(memory_budget, "memory_budget")

    model, observations, noises = observe(model, x, bool(missing), noise, num_samples, always_sample)
    keys = None
    if any(seen.is_sampled for seen in observations):
        keys = as_row_keys(key, "This noise has no closed form, and Monte Carlo", first_row)
    elif rule.is_randomized:
        keys = as_row_keys(key, "This rule is randomized, and", first_row)
    settings = Settings(rule, RowPriors(priors), noises, keys)
    request = Request(tuple(outputs), observations, memory_budget, row_layout(rows, settings))
    return score(request, model, rows, settings)


def observe(
    model: Model, x: ArrayInput, missing: bool, noise: NoiseInput, num_samples: int, always_sample: bool
) -> tuple[Model, tuple[Observation, ...], tuple[Noise | None, ...]]:
    """The model with shared closed-form noise folded in; how each block is seen; and the noise left."""
    noises = noise_by_block(model, noise)
    if noise is None:
        return model, (Observation(missing),) * len(noises), noises
    parts = []
    for (_, family), own in zip(model.blocks, noises, strict=True):
        seen = Observation(missing)
        if own is not None:
            check_noise_order(model, x, own)
            method = family.noise_method(own, prefer_sampling=always_sample)
            if method != "exact":
                seen = Observation(missing, method, as_count(num_samples, "num_samples", minimum=4))
            elif own.is_shared:
                family, own = through_known(family, own) if missing else (through(family, own), None)
            else:
                seen = Observation(missing, method)
        parts.append((family, seen, own))
    families, observations, noises = zip(*parts, strict=True)
    return with_families(model, families), observations, noises
