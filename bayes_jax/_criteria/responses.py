"""Each class's risk under the Bayes rule for given class weights. The solvers search over these weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bayes_jax._core.arrays import AnyArray, Keys, cast_floats, is_concrete, nan_unless
from bayes_jax._core.checks import refuse_derivatives
from bayes_jax._core.products import matmul
from bayes_jax._evaluation.counted import sampled_outcomes
from bayes_jax._evaluation.expectation import has_smooth_rates, smooth_rates
from bayes_jax._evaluation.population import population, sampling_key
from bayes_jax._evaluation.totals import greatest_cost, row_costs
from bayes_jax._geometry.regions import shared_rule
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._models.model import Model, simplified
from bayes_jax._rules.base import Rule
from bayes_jax._rules.fixed_weights import FixedWeights
from bayes_jax._rules.losses import loss_or_zero_one
from bayes_jax._rules.min_risk import min_risk

MAX_ROUNDING = 1e-3
"""The solvers accept a loss that narrowing changes by this share of its range."""
MAX_HELD_CLASSES = 512
"""With more classes, a sample's scores are not held. Each response draws and decides its rows anew."""


class Response(NamedTuple):
    """The class risks of the best response to some class weights, which is their Bayes rule."""

    risks: Float[Array, " classes"]
    worst_case: Float[Array, " classes"]
    """The risks if every decision that rounding could change goes the more costly way."""
    stderr: Float[Array, " classes"]


def checked_problem(
    model: Model, loss: ArrayInput | None, key: Any, num_samples: int, purpose: str
) -> tuple[Model, Rule, Any, int]:
    """Returns a solver's checked model, its loss as a rule, and the key and count for its samples."""
    model = simplified(model)
    costs = shared_rule(model, min_risk(loss), purpose)
    if costs.common_cost() is not None and is_concrete(costs):
        exact = costs.exact_costs()[0]
        if abs(exact - np.asarray(costs.loss)).max() > MAX_ROUNDING * np.ptp(exact, axis=0).max():
            raise ValueError(
                f"The costs differ by less than {purpose} can resolve in float32. "
                "Subtract the part that they all share, or enable x64."
            )
    sampling = (None, 0) if has_smooth_rates(model, key) else sampling_key(model, key, num_samples, purpose)
    message = f"{purpose} is a search, and has no derivative. Differentiate expected_performance of its rule."
    return *refuse_derivatives(message, (model, cast_floats(costs, model.dtype))), *sampling


def jitter(dtype: Any) -> float:
    """Returns a change in a log-weight that is far above rounding error, and so breaks a tie reliably."""
    return 1e-3 if dtype == jnp.float32 else 1e-8


def responder(model: Model, costs: Rule, key: Keys | None, num_samples: int) -> Callable[[Array], Response]:
    """Returns the function from log-weights to the `Response` of their Bayes rule."""
    # A solver calls it in several places, and `jit` traces it only once.
    return jax.jit(_responder(model, costs, key, num_samples))


def _responder(model: Model, costs: Rule, key: Keys | None, num_samples: int) -> Callable[[Array], Response]:
    if key is not None and model.num_classes > MAX_HELD_CLASSES:
        return functools.partial(_counted_response, model.recentered(), costs, key, num_samples)
    loss = loss_or_zero_one(costs.loss, model.num_classes).astype(model.dtype)

    def exact_response(log_weights: Float[Array, " classes"]) -> Response:
        rates, converged = smooth_rates(model, _bayes_rule(log_weights, costs))
        risks = nan_unless(converged & model.is_valid(), (rates[: len(loss)] * loss).sum(axis=0))
        return Response(risks, risks, jnp.zeros_like(risks))

    if has_smooth_rates(model, key):
        return exact_response
    rows = population(model.recentered(), key, num_samples)
    max_losses = loss.max(axis=0)
    loss_ranges = jnp.ptp(loss, axis=0)

    def population_response(log_weights: Float[Array, " classes"]) -> Response:
        joint = rows.log_likelihood + log_weights[:, None]
        weights = jnp.exp(joint - jnp.nan_to_num(joint.max(axis=0, keepdims=True)))
        risks = -weights if costs.loss is None else matmul(loss, weights)
        best = risks.argmin(axis=0)
        runner_up = jnp.where(jnp.arange(len(loss))[:, None] == best[None], jnp.inf, risks).argmin(axis=0)
        best_loss, runner_up_loss = (
            jnp.where(rows.unscored[None], max_losses[:, None], loss.T[:, action])
            for action in (best, runner_up)
        )
        # Rounding may swap the two best actions where their risks differ by less than its error.
        extra_loss = runner_up_loss - best_loss
        eps = jnp.finfo(model.dtype).eps
        risk_error = (abs(extra_loss) * rows.rounding_error[None] + 8 * eps * abs(best_loss)) * weights
        may_swap = (extra_loss * weights - risk_error).sum(axis=0, keepdims=True) <= 0
        worst = jnp.where(may_swap, jnp.maximum(best_loss, runner_up_loss), best_loss)
        # A class pays more than its least loss only where another's weighted range of losses is greater.
        others = jnp.where(
            jnp.eye(len(loss_ranges), dtype=bool), -jnp.inf, (jnp.log(loss_ranges) + log_weights)[None]
        )
        stderr = rows.stderr(best_loss, jnp.fmin(loss_ranges, jnp.exp(others.max(axis=1) - log_weights)))
        return Response((rows.masses * best_loss).sum(axis=1), (rows.masses * worst).sum(axis=1), stderr)

    return population_response


def _bayes_rule(log_weights: Float[Array, " classes"], costs: Rule) -> FixedWeights:
    return FixedWeights(log_weights[None], jnp.ones(1, log_weights.dtype), costs.loss)


def _counted_response(
    model: Model, costs: Rule, key: Keys, num_samples: int, log_weights: Float[Array, " classes"]
) -> Response:
    """The rows are decided as `decide` does it, so rounding needs no allowance. One unseen row does."""
    outcomes, classes = sampled_outcomes(model, _bayes_rule(log_weights, costs), key, num_samples)
    paid = nan_unless(
        model.is_valid(), row_costs(outcomes, classes, costs, model.num_classes).astype(model.dtype)
    )
    unseen = jnp.asarray(greatest_cost(costs, model.num_classes), model.dtype) / len(paid)
    risks = paid.mean(axis=0)
    return Response(risks, risks, jnp.hypot(paid.std(axis=0, ddof=1) / len(paid) ** 0.5, unseen))


def least_cost(costs: Rule, index: Int[AnyArray, ""], dtype: Any) -> Float[Array, ""]:
    """What the cheapest action costs for one class."""
    return jnp.zeros((), dtype) if costs.loss is None else costs.loss[:, index].min()


def solver_rule(model: Model, costs: Rule, shares: Array, log_weights: Array, valid: Array) -> FixedWeights:
    return FixedWeights(nan_unless(valid, log_weights), shares, costs.loss, costs.action_labels, model.labels)


def with_pruned_rule(result: Any) -> Any:
    """Drops the parts of the result's rule that have probability 0."""
    return dataclasses.replace(result, rule=result.rule.pruned())
