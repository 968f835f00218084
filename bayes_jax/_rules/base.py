"""What every rule provides."""

import abc
from collections.abc import Hashable
from typing import Any, ClassVar

import jax
from jaxtyping import Array, Float

from bayes_jax._core.arrays import widen
from bayes_jax._inputs.names import Names
from bayes_jax._kernels import Head


class Rule(abc.ABC):
    """How to act on class scores: an immutable pytree. `min_risk` and the solvers build them.

    The stable attributes are `loss`, `is_randomized`, `action_labels` and those that the constructor lists.
    The methods are internal.
    """

    action_labels: tuple[Hashable, ...] | None
    class_labels: tuple[Hashable, ...] | None
    outlier_level: Float[Array, ""] | None
    loss: Float[Array, "... actions classes"] | None
    """None stands for the zero-one loss."""
    reject_cost: Float[Array, "... #classes"] | None
    reads_priors: ClassVar[bool]

    @property
    @abc.abstractmethod
    def is_randomized(self) -> bool:
        """Whether it tosses a coin, and so needs a key."""

    @abc.abstractmethod
    def pure_parts(self) -> tuple[Float[Array, " parts"], Any]:
        """The chance of each rule that the coin may pick, and those rules as a stack."""

    @abc.abstractmethod
    def class_weights(self, log_priors: Float[Array, " classes"]) -> Float[Array, " classes"]:
        """What a pure rule adds to the log-likelihoods."""

    @abc.abstractmethod
    def switch_points(self) -> Float[Array, " points"]:
        """For two classes, every weighted log-odds of class 1 at which a pure rule's action may change."""

    @abc.abstractmethod
    def num_actions(self, num_classes: int) -> int:
        """Raises `ValueError` if the rule does not fit that many classes."""

    @abc.abstractmethod
    def in_order(self, labels: Names) -> "Rule":
        """The rule for classes with these labels, if it came with names for its own."""

    def exact_costs(self) -> tuple[Any, Any]:
        """The widened loss and reject cost, or None, with any digits that narrowing took off."""
        return jax.tree.map(widen, (self.loss, self.reject_cost))

    def by_position(self) -> "Rule":
        """The rule for classes that have no labels, and are known by their indices."""
        return self

    def common_cost(self) -> Float[Array, "... classes"] | None:
        """What each class costs under any action, if `head` leaves that out of the risk."""
        return None

    @abc.abstractmethod
    def head(
        self, log_priors: Float[Array, "... classes"], coins: Float[Array, " rows"] | None = None
    ) -> Head:
        """Tells the kernels how to act. A randomized rule takes a coin for each row, uniform on [0, 1)."""


def checked_rule(rule: object, labels: Names | None = None) -> Rule:
    """Raises unless this is a rule that fits classes with these labels, and puts it in their order."""
    if not isinstance(rule, Rule):
        raise ValueError(
            f"Expected a rule; got {type(rule).__name__}. For a loss matrix, pass min_risk(loss)."
        )
    if labels is None:
        return rule.by_position()
    rule = rule.in_order(labels)
    rule.num_actions(len(labels))
    return rule
