"""The rule of least conditional risk, with its three ways to decline."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any, final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from bayes_jax._core.arrays import ArrayInput, as_operand, float_dtype, nan_unless, narrow
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.pytree import per_row, pytree, static
from bayes_jax._core.rowwise import rows_last
from bayes_jax._inputs.schema import as_names, column_names
from bayes_jax._kernels.xla.distances import ClassScores
from bayes_jax._rules.base import INVALID, OUTLIER, REJECT, Beliefs, Rule
from bayes_jax._rules.losses import as_loss, check_loss_columns, level_log_odds, loss_or_zero_one

TIE_ULPS = 4
"""Risks this close are a tie: equal sums differ by rounding when their terms come in another order."""


@final
@pytree
class MinRisk(Rule):
    """See `min_risk`."""

    reads_priors = True

    loss: Float[Array, "... actions classes"] | None = per_row(2, default=None)
    reject_cost: Float[Array, "... #classes"] | None = per_row(1, default=None)
    min_margin: Float[Array, "..."] | None = per_row(0, default=None)
    outlier_level: Float[Array, ""] | None = None
    action_labels: tuple[Hashable, ...] | None = static(default=None)
    class_labels: tuple[Hashable, ...] | None = static(default=None)
    """The columns of a loss that came as a DataFrame."""

    @property
    def is_randomized(self) -> bool:
        return False

    def pure_parts(self) -> tuple[Float[Array, " parts"], Any]:
        return jnp.ones(1), jax.tree.map(lambda leaf: leaf[None], self)

    def class_weights(self, log_priors: Float[Array, " classes"]) -> Float[Array, " classes"]:
        return log_priors

    def switch_points(self) -> Float[Array, " points"]:
        rows = loss_or_zero_one(self.loss, 2)
        if self.reject_cost is not None:
            rows = jnp.concatenate([rows, jnp.broadcast_to(self.reject_cost, (1, 2))])
        points = level_log_odds(rows)
        return points if self.min_margin is None else jnp.append(points, jnp.array([-1, 1]) * self.min_margin)

    def num_actions(self, num_classes: int) -> int:
        if self.loss is not None:
            check_loss_columns(self.loss, num_classes)
        if self.reject_cost is not None and self.reject_cost.shape[-1] not in (1, num_classes):
            raise ValueError(
                f"reject_cost must be a scalar or end in an axis of length {num_classes} or 1; got shape "
                f"{self.reject_cost.shape}. For one cost per row, pass reject_cost[..., None]."
            )
        if self.outlier_level is not None and self.outlier_level.ndim:
            raise ValueError("This is a stack of rules: map over it with jax.vmap.")
        count = num_classes if self.loss is None else self.loss.shape[-2]
        if self.action_labels is not None and len(self.action_labels) != count:
            raise ValueError(f"action_labels must have {count} entries; got {len(self.action_labels)}.")
        return count

    def choose(self, beliefs: Beliefs) -> tuple[Int32[Array, "blocks lanes"], Float[Array, "blocks lanes"]]:
        # Risks stay scaled by `beliefs.total` until the end, which no comparison minds. They also leave out
        # what each class costs under any action, which would round their differences away.
        unavoidable = None
        if self.loss is None:
            action, valid = beliefs.most_probable, beliefs.valid
            risk = scaled_risk(None, action, beliefs)
        else:
            loss = self.loss.astype(beliefs.weights.dtype)
            least = lax.stop_gradient(jnp.nan_to_num(loss.min(axis=-2), posinf=0, neginf=0))
            action, risk, valid = _cheapest_action(loss - least[..., None, :], beliefs)
            unavoidable = rows_last(least, 1)
        reject = jnp.zeros_like(valid)
        if self.min_margin is not None:
            margin = rows_last(self.min_margin, 0)
            runner_up = beliefs.plan.max(_without(beliefs.most_probable, beliefs.discriminant, -jnp.inf))
            reject |= beliefs.top - runner_up < margin
            valid &= margin >= 0
        if self.reject_cost is not None:
            reject_risk, allowed, priced = _reject_risk(self.reject_cost, unavoidable, beliefs)
            reject |= allowed & (reject_risk < risk - _tie_tolerance(risk) * abs(risk))
            risk = jnp.where(reject & allowed, reject_risk, risk)
            valid &= priced
        action = jnp.where(reject, REJECT, action)
        if self.outlier_level is not None and beliefs.outlier is not None:
            action = jnp.where(beliefs.outlier, OUTLIER, action)
            valid &= ~jnp.isnan(self.outlier_level)
        if unavoidable is not None:
            risk += beliefs.plan.dot(unavoidable, beliefs.weights)
        return jnp.where(valid, action, INVALID), risk / beliefs.total


def scaled_risk(
    loss: Float[Array, "actions classes"] | None, action: Int32[Array, "blocks lanes"], beliefs: Beliefs
) -> Float[Array, "blocks lanes"]:
    """Of the given actions, times `beliefs.total`."""
    if loss is None:
        if beliefs.plan.unrolls_classes(len(beliefs.weights)):
            return functools.reduce(
                lax.add, (jnp.where(action == c, 0, own) for c, own in enumerate(beliefs.weights))
            )
        return _without(action, beliefs.weights, 0).sum(axis=0)
    return beliefs.plan.dot(loss.astype(beliefs.weights.dtype).T[:, action], beliefs.weights)


def _without(index: Int32[Array, "blocks lanes"], values: ClassScores, fill: float) -> ClassScores:
    return jnp.where(lax.broadcasted_iota(jnp.int32, values.shape, 0) == index, fill, values)


def _tie_tolerance(risks: Float[Array, "..."]) -> float:
    return TIE_ULPS * float(jnp.finfo(risks.dtype).eps)


def _cheapest_action(
    loss: Float[Array, "... actions classes"], beliefs: Beliefs
) -> tuple[Int32[Array, "blocks lanes"], Float[Array, "blocks lanes"], Bool[Array, "blocks lanes"]]:
    plan, priced = beliefs.plan, jnp.isfinite(loss).all(axis=(-2, -1))
    loss = jnp.where(priced[..., None, None], loss, 0)
    if loss.ndim == 2:
        gains = plan.mix(-loss, beliefs.weights)
    else:
        gains = -plan.sum(rows_last(loss, 2).swapaxes(0, 1) * beliefs.weights[:, None])
    action = plan.argmax(gains, _tie_tolerance(gains))
    # The maximum has the value of the chosen action's gain, but at a tie not its gradient.
    gain = jnp.take_along_axis(gains, action[None], axis=0)[0] if plan.differentiable else plan.max(gains)
    return action, -gain, beliefs.valid & priced


def _reject_risk(
    cost: Float[Array, "... #classes"],
    unavoidable: Float[Array, "#classes #blocks #lanes"] | None,
    beliefs: Beliefs,
) -> tuple[Float[Array, "blocks lanes"], Bool[Array, "#blocks #lanes"], Bool[Array, "#blocks #lanes"]]:
    """The risk of rejecting, whether it is finite, and whether its costs are valid."""
    cost = rows_last(cost.astype(beliefs.weights.dtype), 1)
    priced, finite = (cost > -jnp.inf).all(axis=0), jnp.isfinite(cost)
    cost = jnp.where(finite, cost, 0)
    cost = cost if unavoidable is None else cost - unavoidable
    risk = cost[0] * beliefs.total if len(cost) == 1 else beliefs.plan.dot(cost, beliefs.weights)
    if len(finite) == 1:
        return risk, finite[0], priced
    return risk, ~(beliefs.plan.max(jnp.where(finite, -jnp.inf, beliefs.discriminant)) > -jnp.inf), priced


def min_risk(
    loss: ArrayInput | None = None,
    *,
    reject_cost: ArrayInput | None = None,
    min_margin: ArrayInput | None = None,
    outlier_level: ArrayInput | None = None,
    action_labels: Iterable[Any] | None = None,
) -> MinRisk:
    """The rule that takes the action with the least expected cost.

    Ties go to the lowest action, and an action beats reject. `INVALID` overrides `OUTLIER`, which
    overrides `REJECT`. A NaN among per-row values makes that row `INVALID`.

    Args:
        loss: `loss[action, true_class]`, with any number of actions; zero-one by default. MATLAB's
            cost matrix is the transpose. Leading axes give each row its own loss. A DataFrame's
            index names the actions, and its columns are checked against the model's labels.
        reject_cost: the cost of `REJECT`: a scalar, or an array whose last axis has length C (by
            true class) or 1, and whose leading axes match the rows. Infinity means never reject.
        min_margin: rejects where the two best log-discriminants are closer than this.
        outlier_level: gives `OUTLIER` to rows that lie, for every class with a positive prior, in
            the outer tail of this probability. For a Gaussian that is a chi-square tail. A `custom`
            model has none.
        action_labels: names for `to_labels` to use.

    Returns:
        A `Rule` with these arguments as attributes.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> rule = bj.min_risk(reject_cost=0.2, outlier_level=0.001)
    >>> bj.to_labels(model, bj.decide(model, [[-1.0], [1.1], [9.0]], rule)).tolist()
    [0, 'reject', 'outlier']
    """
    class_labels = column_names(loss)
    if action_labels is None and hasattr(loss, "columns"):
        action_labels = column_names(loss.T)  # type: ignore[union-attr]
    loss = None if loss is None else as_loss(loss)
    if action_labels is not None:
        action_labels = as_names(action_labels, None if loss is None else loss.shape[-2], "action_labels")
    rule = MinRisk(
        loss=loss,
        reject_cost=None if reject_cost is None else _as_reject_cost(reject_cost),
        min_margin=None if min_margin is None else _as_margin(min_margin),
        outlier_level=None if outlier_level is None else _as_outlier_level(outlier_level),
        action_labels=action_labels,
        class_labels=class_labels,
    )
    if loss is not None:
        rule.num_actions(loss.shape[-1])
    return rule


def _as_reject_cost(value: ArrayInput) -> Float[Array, "... #classes"]:
    cost = as_operand(value, "reject_cost")
    if cost.ndim <= 1:
        require(cost > -jnp.inf, "reject_cost must be a number, or infinity to never reject.")
    return narrow(cost if cost.ndim else cost[None], float_dtype(cost))


def _as_margin(value: ArrayInput) -> Float[Array, "..."]:
    margin = as_operand(value, "min_margin")
    if margin.ndim == 0:
        require(margin >= 0, lambda: f"min_margin must be 0 or more; got {host_value(margin)}.")
    return narrow(margin, float_dtype(margin))


def _as_outlier_level(value: ArrayInput) -> Float[Array, ""]:
    level = as_operand(value, "outlier_level")
    if level.ndim:
        raise ValueError(f"outlier_level must be a scalar; got shape {level.shape}.")
    valid = require(
        (level >= 0) & (level < 1), lambda: f"outlier_level must be in [0, 1); got {host_value(level)}."
    )
    return narrow(nan_unless(valid, level), float_dtype(level))
