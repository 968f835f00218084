"""The rule whose worst class risk is least."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_jax._core.arrays import Keys, Scalar, as_float, nan_unless
from bayes_jax._core.checks import as_count
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree
from bayes_jax._criteria.detectors import rate_tolerance
from bayes_jax._criteria.game import MIN_WEIGHT, solve_game
from bayes_jax._criteria.responses import (
    Response,
    checked_problem,
    jitter,
    responder,
    solver_rule,
    with_pruned_rule,
)
from bayes_jax._evaluation.population import has_no_ties, may_randomize
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._models.model import Model
from bayes_jax._rules.base import Rule
from bayes_jax._rules.fixed_weights import FixedWeights

MAX_CLASSES = 2048
"""Each step of the search inverts a matrix with a row for each class, and more classes need more steps."""


@pytree
class Minimax:
    """What `minimax` returns."""

    rule: FixedWeights
    risk: Scalar
    least_favorable_prior: Float[Array, " classes"]
    class_risks: Float[Array, " classes"]
    gap: Scalar
    stderr: Float[Array, " classes"]
    converged: Bool[Array, ""]


def minimax(
    model: Model,
    loss: ArrayInput | None = None,
    *,
    key: PRNGKeyArray | None = None,
    num_samples: int = 100_000,
    max_steps: int | None = None,
) -> Minimax:
    """The rule whose greatest expected cost in any one class is least. The priors play no part.

    It is exact where `expected_performance` is, and otherwise needs `key`, for Monte Carlo. The rule is
    randomized where it must be; under tracing, wherever the model has no Gaussian or Student-t column.

    Args:
        loss: `loss[action, true_class]`, as in `min_risk`. Zero-one by default.
        max_steps: the most Bayes rules to try. By default `100 + 50 C`. With over 2,048 classes it
            must be given.

    Returns:
        A record with `.rule`; its `.class_risks` with their `.stderr`; `.risk`, the greatest of them;
        `.least_favorable_prior`; `.converged`; and `.gap`, which is `.risk` less the Bayes risk under that
        prior. No rule's worst risk is lower by more than the gap, apart from sampling error.

    >>> model = bj.gaussian([[0.0], [2.0]], [1.0, 4.0], covariance_type="spherical")
    >>> result = bj.minimax(model)
    >>> print(f"{result.risk:.4f}", np.asarray(result.least_favorable_prior).round(3))
    0.2453 [0.353 0.647]
    """
    problem = checked_problem(model, loss, key, num_samples, "minimax")
    if max_steps is None and model.num_classes > MAX_CLASSES:
        raise ValueError(
            f"minimax takes up to {MAX_CLASSES:,} classes; the model has {model.num_classes:,}. "
            "Pass a small max_steps, keep fewer with select_classes, or protect one with constrained_risk."
        )
    steps = 100 + 50 * model.num_classes if max_steps is None else as_count(max_steps, "max_steps")
    return with_pruned_rule(_minimax(*problem, steps, may_randomize(*problem)))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _minimax(
    model: Model, costs: Rule, key: Keys | None, num_samples: int, max_steps: int, randomize: bool
) -> Minimax:
    respond = responder(model, costs, key, num_samples)
    count = model.num_classes
    dtype = model.dtype
    floor = 0 if costs.loss is None else costs.loss.min()
    tolerance = 1e-4 if key is not None else 1e-5 if dtype == jnp.float32 else 1e-11

    def above_floor(weights: Float[Array, " classes"]) -> tuple[Array, Array]:
        response = respond(jnp.log(weights))
        return jnp.maximum(response.risks - floor, 0), jnp.maximum(response.worst_case - floor, 0)

    game = solve_game(
        above_floor,
        jnp.full(count, 1 / count, dtype),
        jitter=jitter(dtype),
        tolerance=tolerance,
        max_steps=max_steps,
    )
    # Where risks vary smoothly, the rule for the mean of the weights is the mixture to second order.
    mean = matmul(game.shares, game.queries)
    log_weights = jnp.log(jnp.concatenate([mean[None], game.queries]))
    # The Bayes risk is flat at its maximum, so the mean of the weights estimates the prior better than the
    # best weights do. Where ties make several priors least favorable, the uniform one is preferred.
    support = (game.weights > 1e-3).astype(dtype)
    is_smooth = has_no_ties(model)
    candidate = mean if is_smooth else jnp.maximum(support / support.sum(), MIN_WEIGHT)
    # Most queries of many classes have no share in the mixture, and need no response.
    unused = Response(*jnp.zeros((3, count), dtype))
    responses = jax.lax.map(
        lambda trial: jax.lax.cond(trial[0], respond, lambda _: unused, trial[1]),
        (
            jnp.pad(game.shares != 0, 1, constant_values=((True, not is_smooth),)),
            jnp.concatenate([log_weights, jnp.log(candidate)[None]]),
        ),
    )
    pure = jax.tree.map(lambda leaf: leaf[0], responses)
    mixture = jax.tree.map(lambda leaf: matmul(game.shares, leaf[1:-1]), responses)
    game_value = mixture.worst_case.max() - floor
    slack = rate_tolerance(dtype) * game_value / 10 + mixture.stderr.max() / 4
    is_pure = (pure.worst_case.max() - floor <= game_value + slack) | (not randomize)
    shares = jnp.append(is_pure.astype(dtype), game.shares * as_float(~is_pure, game.shares))
    risks, _, stderr = jax.tree.map(functools.partial(jnp.where, is_pure), pure, mixture)

    candidate_risk = (candidate * responses.risks[0 if is_smooth else -1]).sum() - floor
    as_good = candidate_risk >= game.lower - 32 * jnp.finfo(dtype).eps * game_value
    prior = jnp.where(as_good, candidate, game.weights)
    lower = jnp.where(as_good, candidate_risk, game.lower)
    gap = jnp.maximum(risks.max() - floor - lower, 0)
    valid = ~jnp.isnan(risks).any()
    rounding = 8 * jnp.finfo(dtype).eps * abs(floor) + MIN_WEIGHT
    allowed_gap = rate_tolerance(dtype) * game_value + stderr.max() + rounding
    kept = len(shares) if randomize else 1
    return Minimax(
        solver_rule(model, costs, shares[:kept], log_weights[:kept], valid),
        nan_unless(valid, risks.max()),
        nan_unless(valid, jnp.where(prior > 2 * MIN_WEIGHT, prior, 0)),
        risks,
        nan_unless(valid, gap),
        stderr,
        valid & (gap <= allowed_gap) & (stderr.max() <= abs(game_value) / 4),
    )
