"""The rule of least conditional risk, with its three ways to decline."""

from collections.abc import Hashable, Iterable
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._core.arrays import ArrayInput, as_operand, float_dtype, nan_unless, narrow
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.pytree import per_row, pytree, static
from bayes_jax._inputs.schema import as_names, column_names
from bayes_jax._kernels import Head
from bayes_jax._rules.base import Rule
from bayes_jax._rules.losses import as_loss, check_loss_columns, level_log_odds, loss_or_zero_one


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
            rows = jnp.concatenate([rows, jnp.broadcast_to(self.reject_cost, (1, 2)).astype(rows.dtype)])
        points = level_log_odds(rows)
        return (
            points
            if self.min_margin is None
            else jnp.append(points, jnp.stack([-self.min_margin, self.min_margin]).astype(points.dtype))
        )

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

    def head(
        self, log_priors: Float[Array, "... classes"], coins: Float[Array, " rows"] | None = None
    ) -> Head:
        return Head(
            log_priors, self.loss, self.reject_cost, self.min_margin, outlier_level=self.outlier_level
        )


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
