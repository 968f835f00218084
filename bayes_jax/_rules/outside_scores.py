"""Rules applied to the scores of any classifier."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, PRNGKeyArray

from bayes_jax._numerics.arrays import ArrayInput, as_operand, float_dtype
from bayes_jax._numerics.plans import Plan
from bayes_jax._numerics.rowwise import join_per_row, per_row_bytes, split_per_row
from bayes_jax._numerics.tiling import Kernel, map_rows
from bayes_jax._rules.base import Beliefs, Rule, check_rule


def apply_rule(
    rule: Rule,
    log_posterior: ArrayInput | None = None,
    *,
    log_likelihood: ArrayInput | None = None,
    key: PRNGKeyArray | None = None,
) -> Int32[Array, "..."]:
    """Takes `rule`'s actions on scores `(..., C)` from any classifier.

    Args:
        rule: any rule without an `outlier_level`, which needs a model's distances.
        log_posterior: read by `min_risk` rules. It need not be normalized, so logits will do.
        log_likelihood: read by rules that do not depend on the priors.
        key: read by randomized rules.

    Raises:
        ValueError: if the rule needs an input that it was not given.

    >>> bj.apply_rule(bj.min_risk(reject_cost=0.2), [[3.0, 0.0], [0.1, 0.0]]).tolist()
    [0, -1]
    """
    if log_posterior is None:
        raise ValueError("This rule needs log_posterior. Add the log-priors to log-likelihoods to get it.")
    scores = as_operand(log_posterior, "log_posterior")
    if scores.ndim == 0 or scores.shape[-1] == 0:
        raise ValueError(f"log_posterior must have shape (..., classes); got {scores.shape}.")
    check_rule(rule)
    rule.num_actions(scores.shape[-1])
    if rule.outlier_level is not None:
        raise ValueError("outlier_level needs a model's distances: use decide, or a rule without it.")
    return _apply(rule, scores)


@dataclasses.dataclass(frozen=True)
class _ApplyJob:
    row_shape: tuple[int, ...]
    bytes_per_row: int

    def row_bytes(self, rule: Rule, plan: Plan) -> int:
        return self.bytes_per_row

    def rounding(self, rule: Rule, plan: Plan) -> None:
        return None

    def kernel(self, rule: Rule, plan: Plan) -> Kernel:
        def act(tile: tuple[Array, dict[str, Any]], index: Array) -> Int32[Array, "blocks lanes"]:
            scores, costs = tile
            beliefs = Beliefs(
                plan.fence_scores(jnp.moveaxis(scores.astype(float_dtype(scores)), -1, 0)), plan
            )
            return join_per_row(rule, costs, index, self.row_shape).choose(beliefs)[0]

        return act


@jax.jit
def _apply(rule: Rule, scores: Array) -> Int32[Array, "..."]:
    row_shape, classes = scores.shape[:-1], scores.shape[-1]
    shared, costs = split_per_row(rule, row_shape)
    rows = (scores.reshape(-1, classes), costs)
    job = _ApplyJob(row_shape, 3 * per_row_bytes(rule) + 8 * (2 * classes + rule.num_actions(classes)))
    return map_rows(job, None, shared, rows).reshape(row_shape)
