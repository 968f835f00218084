"""Rules applied to the scores of any classifier."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, PRNGKeyArray

from bayes_jax._core.arrays import ArrayInput, as_operand, float_dtype
from bayes_jax._core.rowwise import check_row_fields, join_per_row, per_row_bytes, split_per_row
from bayes_jax._kernels.tiling import Kernel, map_rows
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._rules.base import Beliefs, Rule, check_rule
from bayes_jax._scoring.keys import RowKeys, as_row_keys
from bayes_jax._scoring.sharding import RowLayout, map_shards, row_layout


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
        log_likelihood: read by Neyman-Pearson, constrained and minimax rules.
        key: read by randomized rules.

    Raises:
        ValueError: if the rule needs an input that it was not given.

    >>> bj.apply_rule(bj.min_risk(reject_cost=0.2), [[3.0, 0.0], [0.1, 0.0]]).tolist()
    [0, -1]
    """
    check_rule(rule)
    name, given = (
        ("log_posterior", log_posterior) if rule.reads_priors else ("log_likelihood", log_likelihood)
    )
    if given is None:
        raise ValueError(f"This rule needs {name}. Log-posteriors are log-likelihoods plus the log-priors.")
    scores = as_operand(given, name)
    if scores.ndim == 0 or scores.shape[-1] == 0:
        raise ValueError(f"{name} must have shape (..., classes); got {scores.shape}.")
    rule.num_actions(scores.shape[-1])
    if rule.outlier_level is not None:
        raise ValueError("outlier_level needs a model's distances: use decide, or a rule without it.")
    keys = as_row_keys(key, "This rule is randomized, and") if rule.is_randomized else None
    return _apply(row_layout(scores, (rule, keys)), scores, (rule, keys))


@dataclasses.dataclass(frozen=True)
class _ApplyJob:
    row_shape: tuple[int, ...]
    bytes_per_row: int

    def row_bytes(self, shared: Any, plan: Plan) -> int:
        return self.bytes_per_row

    def rounding(self, shared: Any, plan: Plan) -> None:
        return None

    def kernel(self, shared: tuple[Rule, RowKeys | None], plan: Plan) -> Kernel:
        def act(tile: tuple[Array, Any], index: Array) -> Int32[Array, "blocks lanes"]:
            rule, keys = join_per_row(shared, tile[1], index, self.row_shape)
            scores = plan.fence_scores(jnp.moveaxis(tile[0].astype(float_dtype(tile[0])), -1, 0))
            coin = None if keys is None else keys.coins(index, scores.dtype)
            return rule.choose(Beliefs(scores, plan, log_likelihood=scores, coin=coin))[0]

        return act


@functools.partial(jax.jit, static_argnums=0)
def _apply(
    layout: RowLayout | None, scores: Array, settings: tuple[Rule, RowKeys | None]
) -> Int32[Array, "..."]:
    check_row_fields(settings, scores.shape[:-1])
    return map_shards(functools.partial(_apply_to_shard, layout), layout, scores, settings)


def _apply_to_shard(
    layout: RowLayout | None, scores: Array, settings: tuple[Rule, RowKeys | None]
) -> Int32[Array, "..."]:
    rule, keys = settings
    keys = keys.in_shard(layout) if keys and layout else keys
    row_shape, classes = scores.shape[:-1], scores.shape[-1]
    shared, own = split_per_row((rule, keys), row_shape)
    rows = (scores.reshape(-1, classes), own)
    job = _ApplyJob(row_shape, 3 * per_row_bytes(rule) + 8 * (2 * classes + rule.num_actions(classes)))
    return map_rows(job, None, shared, rows).reshape(row_shape)
