"""What knowing an outcome saves, under a rule's costs."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int32

from bayes_jax._core.arrays import with_rank
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree, static
from bayes_jax._core.sums import sum_of_others
from bayes_jax._kernels import Head

MAX_MATRIX_CLASSES = 128
"""Up to this many classes, the zero-one loss is quickest as a matrix."""

Possible: TypeAlias = Bool[Array, "classes outcomes"]
"""Flags that are false where a mass is 0 in truth, and not by underflow."""


@pytree
class Costs:
    """Each leaf has a first axis over the rows, of length 1 if they share it, until `of_row` takes it off.

    The methods take one row's costs, and the joint masses of the classes and some outcomes.
    """

    loss: Float[Array, "... actions classes"] | None
    """None stands for the zero-one loss."""
    reject_cost: Float[Array, "... classes"] | None
    log_posterior: Float[Array, "... classes"]
    """The log-posterior before anything is measured."""
    is_most_probable: bool = static(default=False)
    """Whether the best action is simply the most probable class."""

    @staticmethod
    def of(head: Head, log_posterior: Float[Array, "rows classes"]) -> "Costs":
        loss, cost = head.loss, head.reject_cost
        is_most_probable = loss is None and cost is None
        if cost is not None:
            cost = with_rank(cost, 2).astype(log_posterior.dtype) + jnp.zeros_like(log_posterior[:1])
        if loss is None and (classes := log_posterior.shape[1]) <= MAX_MATRIX_CLASSES:
            loss = 1 - jnp.eye(classes, dtype=log_posterior.dtype)
        if loss is None:
            return Costs(None, cost, log_posterior, is_most_probable)
        # What a class costs under any action cannot be saved, and would round the rest away.
        loss = with_rank(loss, 3).astype(log_posterior.dtype)
        unavoidable = loss.min(axis=1)
        return Costs(
            loss - unavoidable[:, None],
            None if cost is None else cost - unavoidable,
            log_posterior,
            is_most_probable,
        )

    @property
    def num_actions(self) -> int:
        num_actions = self.log_posterior.shape[-1] if self.loss is None else self.loss.shape[-2]
        return num_actions + (self.reject_cost is not None)

    def of_row(self, row: Int[Array, ""]) -> "Costs":
        return jax.tree.map(lambda leaf: leaf.at[row].get(mode="clip"), self)

    def _risks(
        self, masses: Float[Array, "classes outcomes"], possible: Possible
    ) -> Float[Array, "actions outcomes"]:
        """The last action is to reject, if the rule can."""
        risks = sum_of_others(masses.T).T if self.loss is None else matmul(self.loss, masses)
        if self.reject_cost is None:
            return risks
        # A class that must never be rejected counts only where it is possible.
        cost = self.reject_cost[:, None]
        terms = jnp.where(possible, jnp.where(cost == jnp.inf, jnp.inf, cost * masses), 0)
        return jnp.concatenate([risks, terms.sum(axis=0, keepdims=True)])

    def best(self, masses: Float[Array, "classes outcomes"], possible: Possible) -> Int32[Array, " outcomes"]:
        return lax.argmin(self._risks(masses, possible), 0, jnp.int32)

    def gains(
        self, masses: Float[Array, "classes outcomes"], possible: Possible
    ) -> Float[Array, " outcomes"]:
        """What the best action saves against the present one. It is exactly 0 where they are the same."""
        risks = self._risks(masses, possible)
        present = self.best(jnp.exp(self.log_posterior)[:, None], self.log_posterior[:, None] > -jnp.inf)[0]
        return jnp.where(
            lax.argmin(risks, 0, jnp.int32) == present, 0, jnp.maximum(risks[present] - risks.min(axis=0), 0)
        )
