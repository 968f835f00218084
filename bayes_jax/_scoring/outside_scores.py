"""Rules applied to the scores of any classifier."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, PRNGKeyArray

from bayes_jax import _kernels as kernels
from bayes_jax._collections.scoring import row_by_row
from bayes_jax._core.arrays import float_dtype
from bayes_jax._inputs.arrays import ArrayInput, as_array, as_operand
from bayes_jax._inputs.matching import axis_of, reordered
from bayes_jax._inputs.names import as_names, find_names
from bayes_jax._inputs.scores import check_not_probabilities
from bayes_jax._inputs.sharding import RowLayout, row_layout
from bayes_jax._inputs.tables import column_names
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._rules.remainders import without_common_part
from bayes_jax._scoring.driver import RowPriors, Settings, over_rows
from bayes_jax._scoring.keys import as_row_keys
from bayes_jax._scoring.windows import with_any_length


@row_by_row(rows="log_posterior")
def apply_rule(
    rule: Rule,
    log_posterior: ArrayInput | None = None,
    *,
    log_likelihood: ArrayInput | None = None,
    key: PRNGKeyArray | None = None,
    labels: Iterable[Any] | None = None,
) -> Int32[Array, "..."]:
    """Takes `rule`'s actions on scores `(..., C)` from any classifier.

    Args:
        rule: any rule without an `outlier_level`, which needs a model's distances.
        log_posterior: read by `min_risk` rules. It need not be normalized, so logits will do.
        log_likelihood: read by Neyman-Pearson, constrained and minimax rules.
        key: read by randomized rules.
        labels: the classes of the scores' columns, such as a classifier's `classes_`; by default, a table's
            column names. A loss or a reject cost that has names is matched to these. Without any, those
            names must be in sorted order.

    Raises:
        ValueError: if the rule needs an input that it was not given.

    >>> bj.apply_rule(bj.min_risk(reject_cost=0.2), [[3.0, 0.0], [0.1, 0.0]]).tolist()
    [0, -1]
    """
    if not isinstance(rule, Rule):
        checked_rule(rule)  # This raises. A real rule is checked below, once the labels are known.
    name, given = (
        ("log_posterior", log_posterior) if rule.reads_priors else ("log_likelihood", log_likelihood)
    )
    if given is None:
        raise ValueError(f"This rule needs {name}. Log-posteriors are log-likelihoods plus the log-priors.")
    scores = as_array(given, name)
    if scores.ndim == 0 or scores.shape[-1] == 0:
        raise ValueError(f"{name} must have shape (..., classes); got {scores.shape}.")
    check_not_probabilities(scores, name)
    scores = as_operand(without_common_part(scores), name)
    names = column_names(given) if labels is None else as_names(labels, scores.shape[-1], "labels")
    scores = reordered(scores, find_names(axis_of(given), names, name))
    rule = checked_rule(rule, names)
    rule.num_actions(scores.shape[-1])
    if rule.outlier_level is not None:
        raise ValueError("outlier_level needs a model's distances: use decide, or a rule without it.")
    keys = as_row_keys(key, "This rule is randomized, and") if rule.is_randomized else None
    settings = Settings(rule, RowPriors(), (), keys)
    layout = row_layout(scores, settings)
    return with_any_length("apply_rule", lambda *given: [_apply(layout, *given)], None, scores, settings)[0]


@functools.partial(jax.jit, static_argnums=0)
def _apply(layout: RowLayout | None, scores: Array, settings: Settings) -> Int32[Array, "..."]:
    return over_rows(_act, None, scores, settings, layout, None, is_fused=True)[0]


def _act(_: None, scores: Array, settings: Settings, index: Array) -> list[Array]:
    dtype = float_dtype(scores)
    coins = None if settings.keys is None else settings.keys.coins(index, dtype)
    head = settings.rule.head(jnp.zeros(scores.shape[1], dtype), coins)
    return [kernels.reduce(kernels.Scores(scores), dataclasses.replace(head, outputs=("action",)))["action"]]
