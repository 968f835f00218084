"""Bounds on the Bayes error, or on the Bayes risk under a loss, from all pairs of classes.

A mixture's components take the place of its classes. The least of two sums is at most the sum of the least
terms of all their pairs, so the upper bound holds for them too.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._bounds.best_beta import at_least
from bayes_jax._bounds.bounds import checked_beta
from bayes_jax._bounds.pair_batches import Pairs, pair_batches
from bayes_jax._core.anchors import unpacked
from bayes_jax._core.arrays import Scalar, nan_unless, narrow, safe_divide, safe_log
from bayes_jax._core.logspace import log_sum_exp, safe_sqrt
from bayes_jax._core.pytree import pytree
from bayes_jax._divergence.classes import check_components, components_of
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._kernels import pair_log_union
from bayes_jax._models.chernoff import Classes
from bayes_jax._models.model import Model
from bayes_jax._rules.base import checked_rule
from bayes_jax._rules.min_risk import min_risk

MATCHING_ROUNDS = 8
"""Each round picks the pairs that are the best of both their components. Later rounds add next to nothing."""

MATCHING_PAIRS = 2**17
"""The matching considers about this many pairs: the best of each batch."""


@pytree
class ErrorBounds:
    """What `error_bounds` returns."""

    lower: Scalar
    upper: Scalar
    log_lower: Scalar
    log_upper: Scalar
    log_union: Scalar
    converged: Bool[Array, ""]


class _Costs(NamedTuple):
    least: Float[Array, " classes"]
    """The cost of each class's best action, which even a perfect classifier pays."""
    regret: Float[Array, "actions classes"]
    """The loss above that."""


def error_bounds(
    model: Model, *, beta: ArrayInput | None = None, loss: ArrayInput | None = None
) -> ErrorBounds:
    """Lower and upper bounds on the Bayes error, for any number of classes.

    The upper bound sums every pair's Chernoff bound, at `beta` or at the pair's best β, and is capped
    at the error of always guessing the likeliest class. For mixtures, the pairs are those of components.

    With `loss[action, true_class]`, which may have any number of actions, they bound the least expected cost.

    Returns:
        A record with `.lower`, `.upper`, `.log_lower`, `.log_upper`, `.converged`, and `.log_union`,
        the sum before the cap. Train on `.log_union` with `beta=0.5`: the others can be flat. It leaves out
        what a perfect classifier would cost. The logarithm of a negative cost is NaN.

    >>> model = bj.gaussian([[0.0], [4.0], [8.0]], 1.0, covariance_type="tied_spherical")
    >>> bounds = bj.error_bounds(model)
    >>> print(f"{bounds.lower:.4f} <= {bj.bayes_error(model).value:.4f} <= {bounds.upper:.4f}")
    0.0031 <= 0.0303 <= 0.0903
    """
    check_components(model, "error_bounds")
    if beta is not None:
        beta = checked_beta(beta, model)
        if beta.ndim:
            raise ValueError(f"beta must be a scalar; got shape {beta.shape}.")
    return _error_bounds(unpacked(model), beta, None if loss is None else _checked_costs(loss, model))


def _checked_costs(loss: ArrayInput, model: Model) -> _Costs:
    matrix = checked_rule(min_risk(loss), model.labels).exact_costs()[0]
    if matrix.ndim != 2:
        raise ValueError(f"loss must have shape (actions, classes); got {matrix.shape}. Map with jax.vmap.")
    least = matrix.min(axis=0)
    return _Costs(narrow(least, model.dtype), narrow(matrix - least[None], model.dtype))


def log_union(classes: Classes, beta: Scalar | None) -> tuple[Scalar, Bool[Array, ""]]:
    """Returns the logarithm of the sum of the pairs' bounds, and whether every β was found."""
    logs, converged = pair_batches(classes).map(
        lambda pairs: _log_sum(classes, pairs, classes.log_priors, beta)
    )
    return _total(logs), converged.all()


def _total(logs: Float[Array, " batches"]) -> Scalar:
    return logs[0] if len(logs) == 1 else log_sum_exp(logs)


def _log_sum(
    classes: Classes, pairs: Pairs, log_priors: Float[Array, " classes"], beta: Scalar | None
) -> tuple[Scalar, Bool[Array, ""]]:
    if beta is not None and (factored := classes.factored()) is not None:
        betas = jnp.broadcast_to(beta, pairs.counted.shape)
        log_sum = pair_log_union(pairs.index, betas, dataclasses.replace(factored, log_priors=log_priors))
        return log_sum, ~jnp.isnan(log_sum)
    bounds = pairs.bounds(log_priors[pairs.first], log_priors[pairs.second], beta)
    return log_sum_exp(pairs.masked(bounds.log_bound)), (bounds.converged | ~pairs.counted).all()


@jax.jit
def _error_bounds(model: Model, beta: Scalar | None, costs: _Costs | None) -> ErrorBounds:
    classes = components_of(model)
    priors = jnp.asarray(model.priors)
    batches = pair_batches(classes)
    components = classes.components
    upper_weights = classes.log_priors
    log_regrets = None
    if costs is None:
        log_priors = safe_log(priors)
        log_guessing = log_sum_exp(log_priors.at[jnp.argmax(log_priors)].set(-jnp.inf))
    else:
        # `confusions[i, j]` is the regret of taking class j for class i, and acting as is best for that.
        confusions = costs.regret[costs.regret.argmin(axis=0)]
        upper_weights += safe_log(confusions.max(axis=0)).repeat(components)
        log_regrets = safe_log(_least_regrets(costs.regret, confusions))
        log_guessing = safe_log((costs.regret * priors[None]).sum(axis=1).min())

    def of_batch(pairs: Pairs) -> Any:
        first, second = classes.log_priors[pairs.first], classes.log_priors[pairs.second]
        if log_regrets is not None:
            i, j = pairs.first // components, pairs.second // components
            first, second = first + log_regrets[j, i], second + log_regrets[i, j]
        lowers = pairs.masked(_log_lower_bounds(pairs, first, second))
        if components == 1:
            best: Any = lowers.max(initial=-jnp.inf)
        else:
            best = pairs.greatest(lowers, max(1, MATCHING_PAIRS // batches.num_batches))
        return _log_sum(classes, pairs, upper_weights, beta), best, jnp.isnan(lowers).any()

    (logs, found), best, has_nan = batches.map(of_batch)
    union = _total(logs)
    converged = found.all()
    upper = jnp.where(log_guessing < union, log_guessing, union)
    if components == 1:
        lower = best.max()
    else:
        lowers, indices = (lax.collapse(part, 0, 2) for part in best)
        lower = log_sum_exp(jnp.where(_disjoint_pairs(lowers, indices, classes.count), lowers, -jnp.inf))
    lower = -at_least(-jnp.where(has_nan.any(), jnp.nan, lower), -upper)
    valid = model.is_valid() & (costs is None or jnp.isfinite(costs.regret).all())
    logs = nan_unless(valid, jnp.stack([lower, upper]))
    union = nan_unless(valid, union)
    values = jnp.exp(logs)
    if costs is not None:
        least = (costs.least * priors).sum()
        values += least
        logs = jnp.where(least == 0, logs, jnp.log(jnp.where(least == 0, 1, values)))
    return ErrorBounds(values[0], values[1], logs[0], logs[1], union, converged & valid)


def _least_regrets(
    regret: Float[Array, "actions classes"], confusions: Float[Array, "classes classes"]
) -> Float[Array, "classes classes"]:
    """The `confusions`, scaled down so that no action that lies between two classes does better than they."""

    def of_action(least: Array, row: Float[Array, " classes"]) -> tuple[Array, None]:
        shares = safe_divide(jnp.broadcast_to(row[None], confusions.shape), confusions)
        return jnp.where(shares + shares.T < least, shares + shares.T, least), None

    return confusions * lax.scan(jax.checkpoint(of_action), jnp.ones_like(confusions), regret)[0]


def _log_lower_bounds(pairs: Pairs, log_first: Array, log_second: Array) -> Float[Array, "..."]:
    """Returns `ln(2ρ² / (s + √(s² - 4ρ²)))`, where ρ is the Bhattacharyya bound and `s = P0 + P1`."""
    bound = pairs.bounds(log_first, log_second, jnp.asarray(0.5, log_first.dtype))
    top = lax.stop_gradient(jnp.nan_to_num(jnp.maximum(log_first, log_second), neginf=0))
    first, second = jnp.exp(log_first - top), jnp.exp(log_second - top)
    root = safe_sqrt((first - second) ** 2 - 4 * first * second * jnp.expm1(-2 * bound.k))
    return 2 * bound.log_bound - top - jnp.log(jnp.where(first + second == 0, 1, (first + second + root) / 2))


def _disjoint_pairs(
    values: Float[Array, " pairs"], pairs: Int[Array, "pairs 2"], count: int
) -> Bool[Array, " pairs"]:
    """Greedily picks pairs that share no component. Each holds an error of its own, so their bounds add."""
    places = jnp.arange(len(values), dtype=jnp.int32)
    ranks = jnp.zeros_like(places).at[jnp.argsort(lax.stop_gradient(values))].set(places, unique_indices=True)

    def pick(_: Array, chosen: Bool[Array, " pairs"]) -> Bool[Array, " pairs"]:
        is_taken = jnp.zeros(count, bool).at[pairs].max(chosen[:, None])
        open_ranks = jnp.where(is_taken[pairs].any(axis=1), -1, ranks)
        best = jnp.full(count, -1, jnp.int32).at[pairs].max(open_ranks[:, None])
        return chosen | ((best[pairs] == open_ranks[:, None]).all(axis=1) & (open_ranks >= 0))

    return lax.fori_loop(0, MATCHING_ROUNDS, pick, ranks < 0)
