"""The rule of least expected cost, with one class's risk limited."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_jax._core.arrays import AnyArray, Keys, Scalar, as_float, nan_unless, narrow, safe_divide
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree
from bayes_jax._core.roots import bisect
from bayes_jax._criteria.detectors import rate_tolerance
from bayes_jax._criteria.game import MIN_WEIGHT
from bayes_jax._criteria.responses import (
    checked_problem,
    jitter,
    least_cost,
    responder,
    solver_rule,
    with_pruned_rule,
)
from bayes_jax._evaluation.population import has_no_ties, may_randomize
from bayes_jax._inputs.arrays import ArrayInput, as_array
from bayes_jax._inputs.matching import ClassInput, class_indices
from bayes_jax._models.model import Model
from bayes_jax._rules.base import Rule
from bayes_jax._rules.fixed_weights import FixedWeights

MAX_LOG_WEIGHT = 70.0


@pytree
class ConstrainedRisk:
    """What `constrained_risk` returns."""

    rule: FixedWeights
    risk: Scalar
    class_risks: Float[Array, " classes"]
    multiplier: Scalar
    stderr: Float[Array, " classes"]
    converged: Bool[Array, ""]


def constrained_risk(
    model: Model,
    loss: ArrayInput | None,
    constrained_class: ClassInput,
    limit: ArrayInput,
    *,
    key: PRNGKeyArray | None = None,
    num_samples: int = 100_000,
) -> ConstrainedRisk:
    """The rule of least expected cost among those that cost at most `limit` on average in one class.

    This is Neyman and Pearson's criterion for any number of classes. Methods and randomizing are as in
    `minimax`.

    Args:
        loss: `loss[action, true_class]`, or None for zero-one.
        constrained_class: a label or a class index.
        limit: it must be at least the cost of that class's cheapest action.

    Returns:
        A record with `.rule`; its expected cost `.risk` under the model's priors; its `.class_risks` with
        their `.stderr`; `.converged`; and `.multiplier`, which the rule adds to that class's prior.

    >>> model = bj.gaussian([[0.0], [2.0], [4.0]], 1.0, covariance_type="tied_spherical")
    >>> np.asarray(bj.constrained_risk(model, None, 1, 0.1).class_risks).round(3)
    array([0.361, 0.1  , 0.361], dtype=float32)
    """
    problem = checked_problem(model, loss, key, num_samples, "constrained_risk")
    index = class_indices(constrained_class, model.labels, "constrained_class")
    bound = as_array(limit, "limit")
    expected = (
        f"constrained_class must be a label, or a class index from 0 to {model.num_classes - 1}; and limit "
        "must be a scalar."
    )
    if index.ndim or bound.ndim or index.dtype.kind not in "iu":
        raise ValueError(expected)
    valid = require((index >= 0) & (index < model.num_classes), expected)
    bound = narrow(bound, model.dtype)
    least = least_cost(problem[1], index, model.dtype)
    valid &= require(
        bound >= least,
        lambda: (
            f"The limit {host_value(bound):g} is infeasible: class {model.labels[int(index)]!r} costs "
            f"at least {host_value(least):g} under any rule."
        ),
    )
    randomize = may_randomize(*problem, index, bound)
    return with_pruned_rule(_constrained(*problem, index, nan_unless(valid, bound), randomize))


@functools.partial(jax.jit, static_argnums=(3, 6))
def _constrained(
    model: Model,
    costs: Rule,
    key: Keys | None,
    num_samples: int,
    index: Int[AnyArray, ""],
    limit: Scalar,
    randomize: bool,
) -> ConstrainedRisk:
    respond = responder(model, costs, key, num_samples)
    dtype = model.dtype
    # Slightly uneven class weights break the ties of a symmetric model, which rounding would break at random.
    perturbation = 0 if has_no_ties(model) else jitter(dtype)
    ramp = jnp.linspace(0, 0.5, model.num_classes, dtype=dtype)
    base = jnp.log(jnp.maximum(model.priors, MIN_WEIGHT)) - perturbation * ramp

    def meets_limit(weight: Scalar) -> Bool[Array, ""]:
        return respond(base.at[index].set(weight)).risks[index] <= limit

    least = base[index]
    most = jnp.asarray(MAX_LOG_WEIGHT, dtype)
    _, found = bisect(meets_limit, least, most, jnp.finfo(dtype).nmant + 6)
    is_binding = found > least + 16 * jnp.finfo(dtype).eps * (1 + abs(least))
    # The weight found may sit on a tie, so one on either side is tried too. Their mixture meets the limit.
    trials = jnp.where(is_binding, found, least) + jitter(dtype) * jnp.array([0, 1, -1], dtype)
    log_weights = jax.vmap(base.at[index].set)(trials)
    responses = jax.lax.map(respond, log_weights)
    risk_at, risk_below, risk_above = responses.risks[:, index]
    chance = jnp.clip(safe_divide(limit - risk_below, risk_above - risk_below), 0, 1)
    chance *= as_float(is_binding, chance)
    headroom = limit - least_cost(costs, index, dtype)
    slack = rate_tolerance(dtype) * headroom + 8 * jnp.finfo(dtype).eps * abs(limit)
    sampling_slack = responses.stderr[0, index] / 4
    ceiling = limit + slack + sampling_slack
    is_tight = ~is_binding | (risk_at >= limit - slack - sampling_slack)
    is_pure = (responses.worst_case[0, index] <= ceiling) & is_tight
    shares = jnp.where(
        is_pure | (not randomize), jnp.array([1, 0, 0], dtype), jnp.stack([0 * chance, 1 - chance, chance])
    )
    risks, _, stderr = jax.tree.map(lambda leaf: matmul(shares, leaf), responses)
    valid = ~jnp.isnan(risks).any() & ~jnp.isnan(limit)
    kept = 3 if randomize else 1
    risks = nan_unless(valid, risks)
    return ConstrainedRisk(
        solver_rule(model, costs, shares[:kept], log_weights[:kept], valid),
        (model.priors * risks).sum(),
        risks,
        nan_unless(valid, jnp.where(is_binding, jnp.exp(found) - model.priors[index], 0)),
        stderr,
        (risks[index] <= ceiling) & (is_pure | randomize) & (stderr[index] <= headroom / 4),
    )
