"""The most detection at a given false-alarm rate, and the curve of it over all rates."""

import functools
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_jax._core.arrays import Keys, Scalar, nan_unless, narrow, variation
from bayes_jax._core.checks import as_count, host_value, require
from bayes_jax._core.pytree import pytree
from bayes_jax._criteria.detectors import gaussian_detector, rank, ranked_detector
from bayes_jax._criteria.responses import with_pruned_rule
from bayes_jax._divergence.classes import checked_pair, pair_of
from bayes_jax._divergence.ratio_tails import IN_CLASS, PAIRED_DIFFERENCE, null_quantile, tails
from bayes_jax._evaluation.curves import Roc
from bayes_jax._evaluation.population import may_randomize, population, sampling_key
from bayes_jax._inputs.arrays import ArrayInput, as_array, as_rate
from bayes_jax._models.chernoff import PairIndex
from bayes_jax._models.model import Model, simplified
from bayes_jax._rules.fixed_weights import FixedWeights

MAX_DEVIATE = 4.75
"""The default false-alarm rates are evenly spaced in normal deviates up to this, which is a tail of 1e-6."""


@pytree
class NeymanPearson:
    """What `neyman_pearson` returns."""

    rule: FixedWeights
    log_threshold: Scalar
    false_alarm: Scalar
    detection: Scalar
    randomization: Scalar
    stderr: Float[Array, " 2"]
    converged: Bool[Array, ""]


def neyman_pearson(
    model: Model,
    alpha: ArrayInput,
    *,
    pair: ArrayInput | None = None,
    key: PRNGKeyArray | None = None,
    num_samples: int = 100_000,
) -> NeymanPearson:
    """The rule that detects class 1 most often, at a false-alarm rate of `alpha` on class 0.

    It chooses class 1 where `ln(p1/p0)` exceeds a threshold, whatever the priors. It is exact for Gaussians,
    and for discrete models with up to 2²⁰ outcomes. Others need `key`, for Monte Carlo.

    Args:
        alpha: strictly between 0 and 1.
        pair: `(null, signal)` labels or class indices, which are then the rule's only two actions.

    Returns:
        A record with `.rule`; `.log_threshold`; the `.false_alarm` and `.detection` rates that the rule
        achieves, which are differentiable; `.randomization`, the chance of an alarm exactly at the
        threshold; `.stderr` of the two rates; and `.converged`. That is false where the threshold had
        to be rounded toward fewer alarms, or where the samples are too few for `alpha`.

    >>> model = bj.gaussian([[0.0], [1.0]], [1.0, 4.0], covariance_type="spherical")
    >>> result = bj.neyman_pearson(model, 0.05)
    >>> print(f"{result.detection:.4f}", bj.decide(model, [[-3.0], [0.0], [3.0]], result.rule))
    0.4021 [1 0 1]
    """
    model = simplified(model)
    index = checked_pair(model, pair)
    rate = narrow(as_rate(alpha, "alpha"), model.dtype)
    sampling = _sampling(model, key, num_samples, "the threshold")
    return with_pruned_rule(
        _neyman_pearson(model, index, rate, *sampling, may_randomize(model, index, rate, key))
    )


def roc(
    model: Model,
    *,
    pair: ArrayInput | None = None,
    false_alarm: ArrayInput | None = None,
    num_points: int = 200,
    key: PRNGKeyArray | None = None,
    num_samples: int = 100_000,
) -> Roc:
    """The detection of `neyman_pearson` at each false-alarm rate. Its methods and other arguments apply.

    Args:
        false_alarm: rates from 0 to 1, of any shape. By default `num_points` of them, closer near the ends.

    Returns:
        A record with `.false_alarm`, `.detection`, `.thresholds` on `ln(p1/p0)`, `.converged`, and `.auc`:
        the area under the whole curve, whichever points were asked for.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> curve = bj.roc(model, false_alarm=[0.0, 0.5, 1.0])
    >>> print(np.asarray(curve.detection).round(3), f"{curve.auc:.3f}")
    [0.    0.977 1.   ] 0.921
    """
    model = simplified(model)
    if false_alarm is None:
        deviates = np.linspace(-MAX_DEVIATE, MAX_DEVIATE, as_count(num_points, "num_points", minimum=2))
        false_alarm = np.array([0.0, *map(NormalDist().cdf, deviates[1:-1]), 1.0])
    rates = as_array(false_alarm, "false_alarm")
    allowed = (rates >= 0) & (rates <= 1)
    require(allowed, lambda *at: f"false_alarm must be from 0 to 1; got {host_value(rates)[at]}.")
    rates = narrow(nan_unless(allowed, rates), model.dtype)
    return _roc(model, checked_pair(model, pair), rates, *_sampling(model, key, num_samples, "the curve"))


def _sampling(model: Model, key: Keys | None, num_samples: int, subject: str) -> tuple[Any, int]:
    return (
        (None, 0)
        if model.density.as_gaussian() is not None
        else sampling_key(model, key, num_samples, subject)
    )


@functools.partial(jax.jit, static_argnums=(4, 5))
def _neyman_pearson(
    model: Model, index: PairIndex, alpha: Scalar, key: Keys | None, num_samples: int, randomize: bool
) -> NeymanPearson:
    if model.density.as_gaussian() is not None:
        found = gaussian_detector(pair_of(model, index)[0], alpha, randomize=randomize)
    else:
        ranking = rank(population(model.recentered(), key, num_samples, index))
        found = ranked_detector(ranking, alpha, randomize=randomize)
    valid = model.is_valid() & (index[0] >= 0) & ~jnp.isnan(alpha)
    threshold, false_alarm, detection, randomization, cuts, stderr = (
        nan_unless(valid, part) for part in found[:-1]
    )
    never = jnp.full((len(cuts), model.num_classes), -jnp.inf, model.dtype)
    log_weights = never.at[:, index[1]].set(0).at[:, index[0]].set(cuts)
    shares = jnp.stack([1 - randomization, randomization])[: len(cuts)]
    rule = FixedWeights(log_weights, shares, class_labels=model.labels)
    return NeymanPearson(
        lax.stop_gradient(rule),
        threshold,
        false_alarm,
        detection,
        randomization,
        stderr,
        found.converged & valid,
    )


@functools.partial(jax.jit, static_argnames="num_samples")
def _roc(
    model: Model, index: PairIndex, rates: Float[Array, "..."], key: Keys | None, num_samples: int
) -> Roc:
    valid = model.is_valid() & (index[0] >= 0)
    if model.density.as_gaussian() is not None:
        pair = pair_of(model, index)[0]
        is_interior = (rates > 0) & (rates < 1)

        def point(alpha: Scalar) -> tuple[Array, ...]:
            found = null_quantile(pair, alpha)
            signal = tails(jnp.asarray(IN_CLASS[1]), pair, found.threshold)
            rate = jnp.exp(signal.log_upper)
            rate = jnp.where(jnp.isnan(found.steep_detection), rate, found.steep_detection + variation(rate))
            return rate, found.threshold, found.converged & signal.converged

        detection, thresholds, converged = jnp.vectorize(point)(jnp.where(is_interior, rates, 0.5))
        detection = jnp.where(is_interior, jnp.where(detection > 1, 1, detection), rates)
        thresholds = jnp.where(is_interior, thresholds, jnp.where(rates == 0, jnp.inf, -jnp.inf))
        difference = tails(jnp.asarray(PAIRED_DIFFERENCE), pair, jnp.zeros((), model.dtype))
        area = jnp.exp(difference.log_upper)
        converged = converged.all() & difference.converged
    else:
        ranking = rank(population(model.recentered(), key, num_samples, index))
        detection = ranking.detection(rates)
        thresholds = ranking.ratios[ranking.boundary(rates)]
        area = ranking.area()
        converged = valid & ~((ranking.rows.masses != 0) & ranking.rows.unscored[None]).any()
    known = valid & ~jnp.isnan(rates)
    return Roc(
        rates,
        nan_unless(known, detection),
        nan_unless(known, thresholds),
        nan_unless(valid, area),
        converged & known.all(),
    )
