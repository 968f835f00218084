"""What the minimax and constrained solvers ask: each class's risk under the Bayes rule for given weights."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._core.arrays import ArrayInput, cast_floats, nan_unless
from bayes_jax._core.checks import refuse_derivatives
from bayes_jax._core.products import matmul
from bayes_jax._divergence.classes import recentered
from bayes_jax._evaluation.expectation import has_smooth_rates, smooth_rates
from bayes_jax._evaluation.population import population, sampling_key
from bayes_jax._geometry.regions import shared_rule
from bayes_jax._models.base import Model
from bayes_jax._models.independent import unwrapped
from bayes_jax._rules.base import Rule
from bayes_jax._rules.fixed_weights import FixedWeights
from bayes_jax._rules.losses import loss_or_zero_one
from bayes_jax._rules.min_risk import min_risk


class Response(NamedTuple):
    risks: Float[Array, " classes"]
    cautious: Float[Array, " classes"]
    """With every choice that rounding could turn counted at its worst."""
    stderr: Float[Array, " classes"]


def prepared(
    model: Model, loss: ArrayInput | None, key: Any, num_samples: int, purpose: str
) -> tuple[Model, Rule, Any, int]:
    """A solver's checked model, its loss as a rule, and the key and count for its samples."""
    model = unwrapped(model)
    costs = shared_rule(model, min_risk(loss), purpose)
    sampling = (None, 0) if has_smooth_rates(model) else sampling_key(model, key, num_samples, purpose)
    message = f"{purpose} is a search, and has no derivative. Differentiate expected_performance of its rule."
    return *refuse_derivatives(message, (model, cast_floats(costs, model.dtype))), *sampling


def jitter(dtype: Any) -> float:
    """A change in a log-weight that is far above rounding, and so breaks a tie for good."""
    return 1e-3 if dtype == jnp.float32 else 1e-8


def responder(model: Model, costs: Rule, key: Any, num_samples: int) -> Callable[[Array], Response]:
    """The function from log-weights to the `Response` of their Bayes rule."""
    loss = loss_or_zero_one(costs.loss, model.num_classes).astype(model.dtype)

    def smooth(log_weights: Float[Array, " classes"]) -> Response:
        rates, converged = smooth_rates(
            model, FixedWeights(log_weights[None], jnp.ones(1, model.dtype), costs.loss)
        )
        risks = nan_unless(converged & model.is_valid(), (rates[: len(loss)] * loss).sum(axis=0))
        return Response(risks, risks, jnp.zeros_like(risks))

    if has_smooth_rates(model):
        return smooth
    rows = population(recentered(model), key, num_samples)
    dearest, stakes = loss.max(axis=0), jnp.ptp(loss, axis=0)

    def listed(log_weights: Float[Array, " classes"]) -> Response:
        joint = rows.log_likelihood + log_weights[:, None]
        weights = jnp.exp(joint - jnp.nan_to_num(joint.max(axis=0)))
        risks = matmul(loss, weights)
        best = risks.argmin(axis=0)
        rival = jnp.where(jnp.arange(len(loss))[:, None] == best, jnp.inf, risks).argmin(axis=0)
        own, other = (
            jnp.where(rows.unscored, dearest[:, None], loss.T[:, action]) for action in (best, rival)
        )
        doubt = (abs(other - own) * rows.blur + 8 * jnp.finfo(model.dtype).eps * abs(own)) * weights
        worst = jnp.where(((other - own) * weights - doubt).sum(axis=0) <= 0, jnp.maximum(own, other), own)
        # A class pays more than it must only where another's weighted stake is greater.
        others = jnp.where(jnp.eye(len(stakes), dtype=bool), -jnp.inf, jnp.log(stakes) + log_weights)
        stderr = rows.stderr(own, jnp.fmin(stakes, jnp.exp(others.max(axis=1) - log_weights)))
        return Response((rows.masses * own).sum(axis=1), (rows.masses * worst).sum(axis=1), stderr)

    return listed


def mixed(respond: Callable[[Array], Response], shares: Array, log_weights: Array) -> Response:
    """Of the rule that picks each row of `log_weights` with its share."""
    return jax.tree.map(lambda leaf: matmul(shares, leaf), jax.lax.map(respond, log_weights))


def solver_rule(model: Model, costs: Rule, shares: Array, log_weights: Array, valid: Array) -> FixedWeights:
    return FixedWeights(nan_unless(valid, log_weights), shares, costs.loss, costs.action_labels, model.labels)


def with_pruned_rule(result: Any) -> Any:
    return dataclasses.replace(result, rule=result.rule.pruned())
