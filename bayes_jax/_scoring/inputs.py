"""Checks the arguments of a scoring call, and hands them to the compiled engine."""

import jax
from jaxtyping import Array, Shaped

from bayes_jax._models.base import Model, check_model
from bayes_jax._models.noise import AdditiveNoise, Noise, check_noise
from bayes_jax._models.noisy_classes import add_known_noise, add_noise
from bayes_jax._models.operations import with_priors
from bayes_jax._models.priors import as_prior_array
from bayes_jax._models.schema import select_columns
from bayes_jax._numerics.arrays import AnyArray, ArrayInput, Keys, as_operand
from bayes_jax._numerics.checks import as_count, key_data
from bayes_jax._rules.base import Rule, check_rule
from bayes_jax._rules.min_risk import MinRisk
from bayes_jax._scoring.engine import Request, RowPriors, Settings, score
from bayes_jax._scoring.observation import Observation, RowKeys

MAXIMUM_A_POSTERIORI = MinRisk()


def as_rows(model: Model, x: ArrayInput) -> Shaped[AnyArray, "*rows features"]:
    """`x` as an array with the model's columns, in its own dtype."""
    rows = as_operand(select_columns(x, model.feature_names), "x")
    if rows.shape[-1:] != (model.num_features,):
        hint = " For many rows of one feature, pass x[:, None]." if model.num_features == 1 else ""
        raise ValueError(
            f"x must have shape (..., {model.num_features}), features last; got {rows.shape}.{hint}"
        )
    return rows


def check_noise_fits(model: Model, x: ArrayInput, noise: Noise) -> None:
    check_noise(noise, model.num_features)
    if hasattr(x, "columns") and noise.names_features:
        wanted = list(select_columns(x, model.feature_names).columns)
        if [column for column in x.columns if column in wanted] != wanted:
            raise ValueError(
                f"Noise is matched to features by position: put x and the noise in the order {wanted}."
            )


def _as_keys(key: Keys | None) -> RowKeys:
    if key is None:
        raise ValueError(
            "This noise has no closed form, and Monte Carlo needs a key: pass key=jax.random.key(0)."
        )
    return RowKeys(key_data(key), jax.random.key_impl(key))


def run(
    outputs: list[str],
    model: Model,
    x: ArrayInput,
    rule: Rule | None = None,
    *,
    priors: ArrayInput | None = None,
    missing: bool,
    noise: Noise | None,
    key: Keys | None,
    num_samples: int,
    memory_budget: int | None,
    always_sample: bool = False,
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

    observation, keys = Observation(bool(missing), noisy=noise is not None), None
    if noise is not None:
        check_noise_fits(model, x, noise)
        if always_sample or not (isinstance(noise, AdditiveNoise) and noise.is_gaussian):
            keys = _as_keys(key)
            observation = observation._replace(num_samples=as_count(num_samples, "num_samples", minimum=4))
        elif noise.is_shared:
            model, noise = add_known_noise(model, noise) if missing else (add_noise(model, noise), None)
            observation = observation._replace(noisy=False)
    request = Request(tuple(outputs), observation, memory_budget)
    return score(request, model, rows, Settings(rule, RowPriors(priors), noise, keys))
