"""How a rule will perform on many classes, from a sample in which each row counts for its own class alone.

That needs no array of rows by classes, nor a confusion matrix.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32, PRNGKeyArray

from bayes_jax._core.arrays import as_float, nan_unless
from bayes_jax._evaluation.confusion import DECLINED, Entries, SampleErrors, confusion_rows
from bayes_jax._evaluation.performance import Performance, performance
from bayes_jax._evaluation.totals import are_right, greatest_cost, right_actions, row_costs, row_totals
from bayes_jax._models.model import Model
from bayes_jax._rules.base import Rule
from bayes_jax._scoring.api import decide

CHUNK_VALUES = 2**22
MIN_ROUNDS = 8
"""Each class gets at least this many rows, so that their spread says something."""


def sampled_outcomes(
    model: Model, rule: Rule, key: PRNGKeyArray, num_samples: int
) -> tuple[Int32[Array, "rounds classes"], Int32[Array, "rounds classes"]]:
    """Draws rounds of one row from each class. Returns their outcomes and their classes."""
    count = model.num_classes
    rounds = max(MIN_ROUNDS, -(-num_samples // count))
    chunks = -(-rounds // max(1, CHUNK_VALUES // (count * model.num_features)))
    classes = jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32), (-(-rounds // chunks), count)).ravel()

    def one_chunk(key: PRNGKeyArray) -> Int32[Array, " rows"]:
        row_key, coin_key = jax.random.split(key)
        return decide(
            model, model.density.draw(row_key, classes), rule, key=coin_key if rule.is_randomized else None
        )

    actions = lax.map(one_chunk, jax.random.split(key, chunks)).reshape(-1, count)
    return confusion_rows(actions, rule.num_actions(count)), jnp.broadcast_to(classes[:count], actions.shape)


def counted_performance(model: Model, rule: Rule, key: PRNGKeyArray, num_samples: int) -> Performance:
    """The rounds are independent, so their spread gives the standard errors, by the delta method."""
    count = model.num_classes
    priors = nan_unless(model.is_valid(), jnp.asarray(model.priors))
    outcomes, classes = sampled_outcomes(model, rule, key, num_samples)
    rounds = len(outcomes)
    is_right = right_actions(rule, count)
    by_round = (
        jax.vmap(lambda outcomes: row_totals(outcomes, classes[0], priors, is_right, count))(outcomes),
        as_float(are_right(outcomes, classes, is_right), priors) + 0 * priors[None],
        (as_float(row_costs(outcomes, classes, rule, count), priors) * priors[None]).sum(axis=1),
    )
    by_round = jax.tree.map(lambda leaf: leaf + 0 * priors[0], by_round)
    means = jax.tree.map(lambda leaf: leaf.mean(axis=0), by_round)

    def summary(class_totals: Any) -> Performance:
        shares, recall, cost = class_totals
        return performance((None, None, None), shares, recall, cost, rule, model.labels)

    deviations = jax.tree.map(lambda leaf, mean: leaf - mean[None], by_round, means)
    changes = jax.vmap(lambda direction: jax.jvp(summary, (means,), (direction,))[1])(deviations)
    spread = jax.tree.map(lambda leaf: jnp.square(leaf).sum(axis=0) / (rounds * (rounds - 1)), changes)
    # Errors may be too rare to be in the sample, so one more row is allowed for.
    unseen: dict[str, Any] = dict.fromkeys(
        ("error_rate", "false_alarm", "specificity"), priors.max() / rounds
    )
    unseen |= dict.fromkeys(("recall", "precision", "f_score"), 1 / rounds)
    unseen["expected_cost"] = unseen["error_rate"] * jnp.asarray(greatest_cost(rule, count), priors.dtype)
    spread = dataclasses.replace(
        spread, **{name: getattr(spread, name) + error**2 for name, error in unseen.items()}
    )

    num_outcomes = rule.num_actions(count) + len(DECLINED)
    sample: Any = Entries(outcomes.ravel(), classes.ravel(), None, priors, num_outcomes, has_counts=False)
    stderr = dataclasses.replace(jax.tree.map(jnp.sqrt, spread), confusion=SampleErrors(sample))
    return dataclasses.replace(summary(means), confusion=sample, stderr=stderr, converged=model.is_valid())
