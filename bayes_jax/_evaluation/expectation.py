"""How a rule will perform, from the model alone."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray

from bayes_jax import _kernels as kernels
from bayes_jax._bounds.one_dimension import is_exact_on_a_line
from bayes_jax._bounds.outcomes import fold_outcomes
from bayes_jax._core.arrays import Keys, as_float, cast_floats, nan_unless
from bayes_jax._core.checks import refuse_derivatives
from bayes_jax._core.logspace import log_normal_mass
from bayes_jax._divergence.classes import pair_of
from bayes_jax._divergence.ratio_tails import is_constant, tails_in_each_class
from bayes_jax._evaluation.confusion import DECLINED, confusion_rows
from bayes_jax._evaluation.counted import counted_performance
from bayes_jax._evaluation.performance import Performance, performance
from bayes_jax._evaluation.population import BATCHES, population, sampling_key
from bayes_jax._evaluation.totals import matrix_cost, matrix_totals
from bayes_jax._geometry.regions import line_regions, shared_rule
from bayes_jax._models.model import Model, refuse_calibrated, simplified
from bayes_jax._rules.base import Rule
from bayes_jax._scoring.api import decide

NO_DERIVATIVE = (
    "expected_performance has derivatives only for two Gaussian classes with no outlier test, and "
    "for discrete models that can be listed. Differentiate bayes_error or error_bounds instead."
)
MAX_DEVIATIONS = 1e4
"""There is no mass beyond this many standard deviations."""
MAX_WEIGHTED_CLASSES = 64
"""With up to this many classes the rows are held. Each counts for every class by its importance weight."""
MAX_HELD_VALUES = 2**28
"""Nor are they held if they have more values than this."""


def expected_performance(
    model: Model, rule: Rule | None = None, *, key: PRNGKeyArray | None = None, num_samples: int = 100_000
) -> Performance:
    """What `evaluate` would give on endless rows from the model.

    It is exact for two Gaussian classes without `outlier_level`, for up to 1,024 with one feature (4,096
    without `key`), and for discrete models with up to 2²⁰ outcomes. Otherwise it samples, and needs `key`.

    Returns:
        The record of `evaluate`, without counts. It has `.converged`, and `.stderr`: a record of the same
        fields' standard errors, which are 0 where exact.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> result = bj.expected_performance(model, bj.min_risk(reject_cost=0.2))
    >>> print(f"{result.error_rate:.4f} {result.reject_rate:.4f}")
    0.0452 0.3343
    """
    refuse_calibrated(model, "expected_performance", "Use evaluate on held-out rows, or pass model.base.")
    model = simplified(model)
    rule = shared_rule(model, rule, "expected_performance")
    is_exact = has_smooth_rates(model, key, rule)
    sampling = (None, 0) if is_exact else sampling_key(model, key, num_samples, "performance")
    return _expected(model, rule, *sampling)


def has_smooth_rates(model: Model, key: Any, rule: Rule | None = None) -> bool:
    """Tells whether `smooth_rates` applies."""
    is_line = model.num_features == 1 and is_exact_on_a_line(model.num_classes, key is not None)
    return model.density.as_gaussian() is not None and (is_line or _is_ratio_test(model, rule))


def _is_ratio_test(model: Model, rule: Rule | None) -> bool:
    return model.num_classes == 2 and (rule is None or rule.outlier_level is None)


def smooth_rates(model: Model, rule: Rule) -> tuple[Float[Array, "outcomes classes"], Bool[Array, ""]]:
    """Returns the exact `P(action | class)` of a pure rule on Gaussian classes, and whether it converged."""
    actions, masses, converged = (_by_ratio if _is_ratio_test(model, rule) else _on_a_line)(model, rule)
    return _tally(actions, masses, model, rule), converged


def _tally(
    actions: Int32[Array, " rows"], masses: Float[Array, "rows classes"], model: Model, rule: Rule
) -> Float[Array, "outcomes classes"]:
    count = rule.num_actions(model.num_classes)
    return jax.ops.segment_sum(masses, confusion_rows(actions, count), count + len(DECLINED))


def _by_ratio(model: Model, rule: Rule) -> tuple[Array, Array, Array]:
    """Returns the action and the class masses of each interval of the likelihood ratio.

    With two classes, the action is a step function of that ratio.
    """
    pair, log_priors = pair_of(model, np.arange(2))
    weights = rule.class_weights(log_priors)
    cuts = jnp.append(rule.switch_points().astype(model.dtype), 0) + (weights[0] - weights[1])
    cuts = jnp.sort(jnp.where(jnp.isfinite(cuts), cuts, 0))
    inside = jnp.concatenate([cuts[:1] - 1, (cuts[:-1] + cuts[1:]) / 2, cuts[-1:] + 1])
    inside = lax.stop_gradient(jnp.where(is_constant(pair.continuation()[0]), 0, inside))
    scores = kernels.Scores(jnp.stack([jnp.zeros_like(inside), inside], axis=1))
    head = lax.stop_gradient(dataclasses.replace(rule.head(log_priors), outputs=("action",)))
    with kernels.kernels("reference"):
        actions = kernels.reduce(scores, head)["action"]
    log_upper, log_lower, converged = tails_in_each_class(pair, cuts)
    upper = jnp.pad(jnp.exp(log_upper), ((1, 1), (0, 0)), constant_values=((1, 0), (0, 0)))
    lower = jnp.pad(jnp.exp(log_lower), ((1, 1), (0, 0)), constant_values=((0, 1), (0, 0)))
    return (
        actions,
        jnp.where(upper[:-1] < 0.5, upper[:-1] - upper[1:], lower[1:] - lower[:-1]),
        converged.all(),
    )


def _on_a_line(model: Model, rule: Rule) -> tuple[Array, Array, Array]:
    """Returns the action and the class masses of each decision region of a single feature."""
    model, rule = refuse_derivatives(NO_DERIVATIVE, (model.recentered(), rule))
    cuts, actions = line_regions(model, rule)
    edges = jnp.pad(cuts, 1, constant_values=(-jnp.inf, jnp.inf))
    gaussians = model.density.as_gaussian()
    scales = abs(gaussians.covariance.factors()).reshape(1, -1)
    z = jnp.clip((edges[:, None] - gaussians.means.T) * scales, -MAX_DEVIATIONS, MAX_DEVIATIONS)
    return actions, jnp.exp(log_normal_mass(z[:-1], z[1:])), ~jnp.isnan(cuts).any()


@functools.partial(jax.jit, static_argnames="num_samples")
def _expected(model: Model, rule: Rule, key: Keys | None, num_samples: int) -> Performance:
    rule = cast_floats(rule, model.dtype)
    if key is not None:
        model, rule = refuse_derivatives(NO_DERIVATIVE, (model, rule))
    has_many = model.num_classes > MAX_WEIGHTED_CLASSES
    if key is not None and (has_many or num_samples * model.num_features > MAX_HELD_VALUES):
        return counted_performance(model.recentered(), rule, key, num_samples)
    shares, parts = rule.pure_parts()
    if has_smooth_rates(model, key, rule):
        batches, converged = lax.map(lambda part: smooth_rates(model, part[1]), (shares, parts))
        batches = batches[:, None]
    elif has_many:
        # The parts are mixed at once, so that there is only ever one matrix.
        batches = _listed_rates(model, rule)[None, None]
        shares = jnp.ones(1, model.dtype)
        converged = jnp.asarray(True)
    else:
        model = model.recentered()
        rows = population(model, key, num_samples)
        count = BATCHES if rows.is_sample else math.gcd(len(rows.rows), 1024)

        def tally(part: Rule) -> Float[Array, "batches outcomes classes"]:
            actions = decide(lax.stop_gradient(model), rows.rows, lax.stop_gradient(part)).reshape(count, -1)
            masses = rows.masses.T.reshape(count, -1, model.num_classes)
            return jax.vmap(functools.partial(_tally, model=model, rule=rule))(actions, masses)

        batches = lax.map(lambda part: tally(part[1]), (shares, parts))
        converged = jnp.asarray(True)
    batches = nan_unless(
        model.is_valid(), (shares.astype(model.dtype)[:, None, None, None] * batches).sum(axis=0)
    )
    rates = batches.sum(axis=0)

    def summary(rates: Float[Array, "outcomes classes"]) -> Performance:
        confusion = rates * model.priors[None]
        cost = matrix_cost(confusion, rule).astype(model.dtype)
        matrices = confusion, rates, None
        return performance(matrices, *matrix_totals(confusion, rates, rule), cost, rule, model.labels)

    result = summary(rates)
    stderr = (
        jax.tree.map(jnp.zeros_like, result) if key is None else _stderr(summary, batches, rows.resolution)
    )
    return dataclasses.replace(result, stderr=stderr, converged=converged.all() & ~jnp.isnan(rates).any())


def _listed_rates(model: Model, rule: Rule) -> Float[Array, "outcomes classes"]:
    """Adds up every outcome of a discrete model, a chunk at a time."""
    count = rule.num_actions(model.num_classes)

    def add_chunk(sums: Array, rows: Array, log_likelihood: Array) -> Array:
        def add_part(sums: Array, part: tuple[Array, Rule]) -> tuple[Array, None]:
            actions = decide(lax.stop_gradient(model), rows, lax.stop_gradient(part[1]))
            masses = part[0].astype(model.dtype) * jnp.exp(log_likelihood)
            return sums.at[confusion_rows(actions, count)].add(masses), None

        return lax.scan(add_part, sums, rule.pure_parts())[0]

    sums = fold_outcomes(add_chunk, jnp.zeros((count + len(DECLINED), model.num_classes), model.dtype), model)
    return sums / sums.sum(axis=0, keepdims=True)


def _stderr(
    summary: Callable[[Array], Performance],
    batches: Float[Array, "batches outcomes classes"],
    resolution: float,
) -> Performance:
    """Estimates the standard errors of `summary` from the batches, by the delta method."""
    rates = batches.sum(axis=0)
    # A batch deviates by what it adds beyond its share of the overall rates.
    shares = batches.sum(axis=1, keepdims=True)
    deviations = (batches - rates[None] * shares) * (BATCHES / (BATCHES - 1)) ** 0.5
    # Errors may be too rare to be in the sample, so one more row of each class leaves its usual action.
    outcomes = jnp.arange(len(rates))[:, None]
    usual = outcomes == rates.argmax(axis=0, keepdims=True)
    others = as_float(~usual & (outcomes < len(rates) - len(DECLINED)), rates)
    num_others = others.sum(axis=0, keepdims=True)
    unseen = resolution * (others / jnp.maximum(num_others, 1) - as_float(usual & (num_others > 0), rates))
    deviations = jnp.concatenate([deviations, unseen[None]])
    changes = jax.vmap(lambda deviation: jax.jvp(summary, (rates,), (deviation,))[1])(deviations)
    return jax.tree.map(lambda leaf: jnp.sqrt(jnp.square(leaf).sum(axis=0)), changes)
