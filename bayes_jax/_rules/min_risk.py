"""The rule of least conditional risk, with its three ways to decline."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from bayes_jax._core.arrays import AnyArray, float_dtype, nan_unless, narrow, safe_log, widen, with_rank
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.pytree import per_row, pytree, static, static_names
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array, as_operand
from bayes_jax._inputs.matching import axis_of, named_array, names_of, reordered
from bayes_jax._inputs.names import Axis, Names, as_names, find_names, first_few, is_numbered
from bayes_jax._inputs.tables import column_names
from bayes_jax._kernels import Head
from bayes_jax._rules.base import Rule
from bayes_jax._rules.losses import as_loss, check_loss_columns, level_log_odds, loss_or_zero_one
from bayes_jax._rules.remainders import loses_differences, remainder


@final
@pytree
class MinRisk(Rule):
    """See `min_risk`."""

    reads_priors = True

    loss: Float[Array, "... actions classes"] | None = per_row(2, default=None)
    reject_cost: Float[Array, "... #classes"] | None = per_row(1, default=None)
    min_margin: Float[Array, "..."] | None = per_row(0, default=None)
    outlier_level: Float[Array, ""] | None = None
    action_labels: tuple[Hashable, ...] | None = static_names(default=None)
    class_labels: tuple[Hashable, ...] | None = static_names(default=None)
    """The columns of a loss that came as a DataFrame."""
    reject_axis: Axis | None = static(default=None)
    """The names that a reject cost for each class came with."""
    loss_remainder: Float[Array, "... actions classes"] | None = per_row(2, default=None)
    """What rounding took off the loss, in the rare case that it would change decisions."""
    reject_remainder: Float[Array, "... #classes"] | None = per_row(1, default=None)

    def __repr__(self) -> str:
        names = "loss", "reject_cost", "min_margin", "outlier_level", "action_labels"
        given = (f"{name}={value!r}" for name in names if (value := getattr(self, name)) is not None)
        return f"MinRisk({', '.join(given)})"

    def in_order(self, labels: Names) -> "MinRisk":
        rule = self
        if self.reject_axis is not None:
            places = find_names(self.reject_axis, labels, "reject_cost")
            rule = rule._reordered(places, ("reject_cost", "reject_remainder"), reject_axis=None)
        if self.loss is None or self.class_labels in (None, labels):
            return rule
        places = find_names(Axis(self.class_labels or ()), labels, "The loss")
        if places is not None and self.action_labels is None and self.loss.shape[-2] == len(labels):
            raise ValueError(
                f"The loss has the columns {first_few(self.class_labels or ())}, and its rows have no names, "
                f"so their order is unclear. Name them, or put both in the order {first_few(labels)}."
            )
        fields = ("loss", "loss_remainder")
        if self.reject_axis is None:  # A reject cost with no names follows the loss.
            fields += ("reject_cost", "reject_remainder")  # type: ignore[assignment]
        return rule if places is None else rule._reordered(places, fields, class_labels=labels)

    def by_position(self) -> "MinRisk":
        # Classifiers sort their labels, so costs in that order mean the same by position as by name.
        is_series = self.reject_axis is not None and not self.reject_axis.is_binding
        for names in (self.class_labels, self.reject_axis.names if self.reject_axis and is_series else None):
            if names and len(set(map(type, names))) == 1 and list(names) != sorted(names):  # type: ignore[type-var]
                raise ValueError(
                    f"The costs name the classes {first_few(names)}, out of order, and nothing else here has "
                    "names. Pass labels=, such as model.labels, or the costs as arrays."
                )
        if self.reject_axis is None or not self.reject_axis.is_binding:
            return self
        places = find_names(self.reject_axis, tuple(range(len(self.reject_axis.names))), "reject_cost")
        return self._reordered(places, ("reject_cost", "reject_remainder"), reject_axis=None)

    def _reordered(self, places: Any, fields: tuple[str, ...], **changes: Any) -> "MinRisk":
        for name in fields:
            if (value := getattr(self, name)) is not None and value.shape[-1] == len(places or ()):
                changes[name] = reordered(value, places)
        return dataclasses.replace(self, **changes)

    def exact_costs(self) -> tuple[Any, Any]:
        if self.loss_remainder is None:
            return super().exact_costs()
        remainders = self.loss_remainder, self.reject_remainder
        return jax.tree.map(
            lambda high, low: widen(high) + widen(low), (self.loss, self.reject_cost), remainders
        )

    def common_cost(self) -> Float[Array, "... classes"] | None:
        if self.loss is None or self.loss_remainder is None:
            return None
        return lax.stop_gradient(jnp.nan_to_num(self.loss.min(axis=-2), posinf=0, neginf=0))

    def _costs_beyond_common(self) -> tuple[Any, Any]:
        """The loss and the reject cost, less the `common_cost`. The large parts cancel first, and exactly."""
        common = self.common_cost()
        if common is None or self.loss is None or self.loss_remainder is None:
            return self.loss, self.reject_cost
        loss = (self.loss - common[..., None, :]) + lax.stop_gradient(self.loss_remainder)
        if self.reject_cost is None or self.reject_remainder is None:
            return loss, None
        rank = max(common.ndim, self.reject_cost.ndim)
        high, common, low = (
            with_rank(cost, rank) for cost in (self.reject_cost, common, self.reject_remainder)
        )
        return loss, (high - common) + lax.stop_gradient(low)

    @property
    def is_randomized(self) -> bool:
        return False

    def pure_parts(self) -> tuple[Float[Array, " parts"], Any]:
        return jnp.ones(1), jax.tree.map(lambda leaf: leaf[None], self)

    def class_weights(self, log_priors: Float[Array, " classes"]) -> Float[Array, " classes"]:
        return log_priors

    def switch_points(self) -> Float[Array, " points"]:
        loss, reject_cost = self._costs_beyond_common()
        rows = loss_or_zero_one(loss, 2)
        if reject_cost is not None:
            rows = jnp.concatenate([rows, jnp.broadcast_to(reject_cost, (1, 2)).astype(rows.dtype)])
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
        loss, reject_cost = self._costs_beyond_common()
        log_level = None if self.outlier_level is None else safe_log(jnp.asarray(self.outlier_level))
        return Head(log_priors, loss, reject_cost, self.min_margin, log_outlier_level=log_level)


def min_risk(
    loss: ArrayInput | None = None,
    *,
    reject_cost: NamedInput | None = None,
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
            index names the actions, in that order, and its columns are matched to the model's labels.
        reject_cost: the cost of `REJECT`: a scalar, or an array whose last axis has length C (by
            true class) or 1, and whose leading axes match the rows. Infinity means never reject.
            A Series or a dict is matched to the labels by name.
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
    reject_axis = axis_of(reject_cost)
    if action_labels is None and (rows := names_of(loss, -2)) and not is_numbered(rows):
        action_labels = rows
    given = None if loss is None else as_array(loss, "loss")
    cost = None if reject_cost is None else named_array(reject_cost, "reject_cost")[0]
    if cost is not None and (places := find_names(reject_axis, class_labels, "reject_cost")) is not None:
        cost = reordered(cost, places)
        reject_axis = None
    matrix = None if given is None else as_loss(given)
    if action_labels is not None:
        action_labels = as_names(action_labels, None if matrix is None else matrix.shape[-2], "action_labels")
    rule = MinRisk(
        loss=matrix,
        reject_cost=None if cost is None else _as_reject_cost(cost),
        min_margin=None if min_margin is None else _as_margin(min_margin),
        outlier_level=None if outlier_level is None else _as_outlier_level(outlier_level),
        action_labels=action_labels,
        class_labels=class_labels,
        reject_axis=reject_axis,
    )
    if given is None or matrix is None:
        return rule
    rule.num_actions(matrix.shape[-1])
    if not loses_differences(given, cost):
        return rule
    lost = None if cost is None or rule.reject_cost is None else remainder(cost, rule.reject_cost)
    return dataclasses.replace(rule, loss_remainder=remainder(given, matrix), reject_remainder=lost)


def _as_reject_cost(cost: Shaped[AnyArray, "..."]) -> Float[Array, "... #classes"]:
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
