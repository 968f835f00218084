"""What every rule provides, and what it is told about a tile of rows."""

import abc
import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, ClassVar, Final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from bayes_jax._kernels.xla.distances import ClassScores
from bayes_jax._kernels.xla.plans import Plan

REJECT: Final = -1
"""The action for a row whose class is in doubt."""
OUTLIER: Final = -2
"""The action for a row far from every class."""
INVALID: Final = -3
"""The action for a row that cannot be scored, or for any row under an invalid model or rule."""


@dataclasses.dataclass(frozen=True)
class Beliefs:
    """A tile's posterior. Each part is computed only if it is read.

    A row that is not `valid` gets harmless stand-ins, so that its NaN cannot reach a gradient.
    """

    discriminant: ClassScores
    """The log-posterior, up to a term that the row's classes share."""
    plan: Plan
    outlier: Bool[Array, "blocks lanes"] | None = None
    log_likelihood: ClassScores | None = None
    """Also up to a shared term."""
    coin: Float[Array, "blocks lanes"] | None = None
    """Uniform on [0, 1), for a randomized rule."""

    @functools.cached_property
    def top(self) -> Float[Array, "blocks lanes"]:
        return self.plan.max(lax.stop_gradient(self.discriminant))

    @functools.cached_property
    def valid(self) -> Bool[Array, "blocks lanes"]:
        return jnp.isfinite(self.top)

    @functools.cached_property
    def most_probable(self) -> Int32[Array, "blocks lanes"]:
        return self.plan.argmax(self.discriminant)

    @functools.cached_property
    def log_weights(self) -> ClassScores:
        top = self.plan.fence(self.top)  # Or each class would find it again.
        return jnp.where(jnp.isfinite(top), self.discriminant - top, 0)

    @functools.cached_property
    def weights(self) -> ClassScores:
        """The posterior, scaled so that its largest entry is 1."""
        if not self.plan.fenced and self.plan.unrolls_classes(len(self.discriminant)):
            # Readers of one class then see through the stack, which a GPU would write to memory.
            return jnp.stack([jnp.exp(jnp.where(self.valid, own - self.top, 0)) for own in self.discriminant])
        return self.plan.fence_each(jnp.exp(self.log_weights))

    @functools.cached_property
    def total(self) -> Float[Array, "blocks lanes"]:
        return self.plan.sum(self.weights)

    @property
    def log_posterior(self) -> ClassScores:
        return self.log_weights - self.plan.fence(jnp.log(self.total))

    @property
    def posterior(self) -> ClassScores:
        return jnp.exp(self.log_weights) / self.plan.fence(self.total)

    @property
    def log_total(self) -> Float[Array, "blocks lanes"]:
        """The `logsumexp` of the discriminant."""
        return self.top + jnp.log(self.total)


class Rule(abc.ABC):
    """How to act on class scores: an immutable pytree. `min_risk` and the solvers build them.

    The stable attributes are `loss`, `is_randomized`, `action_labels` and those that the constructor lists.
    The methods are internal.
    """

    action_labels: tuple[Hashable, ...] | None
    class_labels: tuple[Hashable, ...] | None
    outlier_level: Float[Array, ""] | None
    loss: Float[Array, "... actions classes"] | None
    """None for zero-one."""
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
    def choose(self, beliefs: Beliefs) -> tuple[Int32[Array, "blocks lanes"], Float[Array, "blocks lanes"]]:
        """Each row's action and its conditional risk. The risk of an `INVALID` row is arbitrary."""


def check_rule(rule: object, labels: tuple[Hashable, ...] | None = None) -> None:
    """Raises unless this is a rule, and one that fits classes with these labels."""
    if not isinstance(rule, Rule):
        raise ValueError(
            f"Expected a rule; got {type(rule).__name__}. For a loss matrix, pass min_risk(loss)."
        )
    if labels is None:
        return
    rule.num_actions(len(labels))
    if rule.class_labels not in (None, labels) and not set(labels).isdisjoint(rule.class_labels or ()):
        raise ValueError(
            f"The loss has columns {rule.class_labels}, but the model's classes are {labels}. "
            "Put its columns in that order."
        )
