"""Checks the arguments of a scoring call, and hands them to the compiled engine."""

from jaxtyping import Array, PRNGKeyArray, Shaped

from bayes_jax._models.base import Model, check_model
from bayes_jax._models.operations import with_priors
from bayes_jax._models.priors import as_prior_array
from bayes_jax._models.schema import select_columns
from bayes_jax._numerics.arrays import AnyArray, ArrayInput, as_operand
from bayes_jax._numerics.checks import as_count
from bayes_jax._rules.base import Rule, check_rule
from bayes_jax._rules.min_risk import MinRisk
from bayes_jax._scoring.engine import Request, RowPriors, Settings, score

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


def run(
    outputs: list[str],
    model: Model,
    x: ArrayInput,
    rule: Rule | None = None,
    *,
    priors: ArrayInput | None = None,
    key: PRNGKeyArray | None,
    memory_budget: int | None,
) -> list[Array]:
    check_model(model)
    if rule is None:
        rule = MAXIMUM_A_POSTERIORI
    check_rule(rule, model.labels)
    if priors is not None:
        priors = as_prior_array(priors, model.labels)
        if priors.ndim == 1:
            model, priors = with_priors(model, priors), None
        else:
            priors = as_operand(priors, "priors")
    if memory_budget is not None:
        memory_budget = as_count(memory_budget, "memory_budget")
    return score(
        Request(tuple(outputs), memory_budget), model, as_rows(model, x), Settings(rule, RowPriors(priors))
    )
