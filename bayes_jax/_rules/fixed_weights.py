"""Rules that weigh the likelihoods whatever the priors: Neyman-Pearson, constrained and minimax."""

import dataclasses
from collections.abc import Hashable
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_jax._core.arrays import is_concrete, narrow
from bayes_jax._core.pytree import pytree, static_names
from bayes_jax._inputs.names import Names, first_few
from bayes_jax._kernels import Head
from bayes_jax._rules.base import Rule
from bayes_jax._rules.min_risk import MinRisk


@final
@pytree
class FixedWeights(Rule):
    """A coin picks a row of `log_weights`, which then stands for the priors in the rule of least risk."""

    reads_priors = False
    outlier_level = None
    reject_cost = None

    log_weights: Float[Array, "parts classes"]
    shares: Float[Array, " parts"]
    loss: Float[Array, "actions classes"] | None = None
    action_labels: tuple[Hashable, ...] | None = static_names(default=None)
    class_labels: tuple[Hashable, ...] | None = static_names(default=None)

    @property
    def is_randomized(self) -> bool:
        return self.shares.shape[-1] > 1

    def pure_parts(self) -> tuple[Float[Array, " parts"], Any]:
        def part(log_weights: Float[Array, " classes"]) -> FixedWeights:
            return dataclasses.replace(
                self, log_weights=log_weights[None], shares=jnp.ones_like(self.shares[:1])
            )

        return self.shares, jax.vmap(part)(self.log_weights)

    def class_weights(self, log_priors: Float[Array, " classes"]) -> Float[Array, " classes"]:
        return self.log_weights[0].astype(log_priors.dtype)

    def switch_points(self) -> Float[Array, " points"]:
        return MinRisk(self.loss).switch_points()

    def num_actions(self, num_classes: int) -> int:
        if self.log_weights.ndim != 2:
            raise ValueError("This is a stack of rules: map over it with jax.vmap.")
        if self.log_weights.shape[1] != num_classes:
            raise ValueError(f"This rule is for {self.log_weights.shape[1]} classes, not for {num_classes}.")
        return num_classes if self.loss is None else len(self.loss)

    def in_order(self, labels: Names) -> Rule:
        if self.class_labels not in (None, labels) and not set(labels).isdisjoint(self.class_labels or ()):
            raise ValueError(
                f"This rule was solved for the classes {first_few(self.class_labels or ())}, in that order, "
                f"and not for {first_few(labels)}. Solve it for this model."
            )
        return self

    def head(
        self, log_priors: Float[Array, "... classes"], coins: Float[Array, " rows"] | None = None
    ) -> Head:
        if coins is None:
            return Head(log_priors, self.loss, log_weights=self.log_weights[0])
        # An index would be shorter, but it has no sharding rule for a map over sharded rows.
        chosen = self.log_weights[:1]
        for edge, later in zip(
            self.shares.cumsum()[:-1].astype(coins.dtype), self.log_weights[1:], strict=True
        ):
            chosen = jnp.where(coins[:, None] >= edge, later[None], chosen)
        return Head(
            log_priors, self.loss, log_weights=jnp.broadcast_to(chosen, (len(coins), chosen.shape[1]))
        )

    def pruned(self) -> "FixedWeights":
        """Drops the parts that the coin never picks, if those are known."""
        if not is_concrete(self):
            return self
        kept = np.asarray(self.shares) != 0
        log_weights, shares = (
            narrow(np.asarray(field)[kept], field.dtype) for field in (self.log_weights, self.shares)
        )
        return dataclasses.replace(self, log_weights=log_weights, shares=shares)
