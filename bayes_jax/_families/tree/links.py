"""Sums and draws over all the states of a tree's nodes, in one pass from the leaves or from the roots."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._core.arrays import safe_log
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._core.products import einsum
from bayes_jax._core.pytree import pytree

Evidence = Float[Array, "nodes classes rows states"]
"""The log-likelihood of what was seen of each node, given each of its states."""


@pytree
class Links:
    """A forest that all classes share. Its shape is data, so that all forests of one size share a program.

    The parent of each root is one more node, which is always in the state 0. Each group of the hub's states
    has its own tables. The first root's include the group's probability, so the groups add up to a class.
    """

    log_tables: Float[Array, "nodes classes groups states states"]
    """The logarithms of each node's probabilities, by its parent's state and then by its own."""
    parents: Int[Array, " nodes"]
    order: Int[Array, " nodes"]
    """Each node comes after its parent."""

    def with_tables(self, log_tables: Float[Array, "nodes _ groups states states"]) -> "Links":
        return dataclasses.replace(self, log_tables=log_tables)

    def log_total(self, evidence: Evidence) -> Float[Array, "classes rows"]:
        """The log-probability of all the evidence."""
        return log_sum_exp(self._from_below(evidence)[-1, ..., 0], 1)

    def given_others(self, evidence: Evidence) -> Evidence:
        """The joint log-probability of each node's state, and of the evidence on all other nodes."""
        below = self._from_below(evidence)
        states = jnp.arange(evidence.shape[-1], dtype=jnp.int32)[None, None, None]
        top = jnp.where(states == 0, below[-1], -jnp.inf)

        def step(joints: Array, node: Array) -> tuple[Array, Array]:
            table, inside = self.log_tables[node], below[node] + evidence[node][:, None]
            sent = _log_product("cgab,cgrb->cgra", table, inside)
            rest = jnp.where(sent == -jnp.inf, sent, joints[self.parents[node]] - sent)
            outside = _log_product("cgab,cgra->cgrb", table, rest)
            return joints.at[node].set(outside + inside), log_sum_exp(outside + below[node], 1)

        found = lax.scan(step, below.at[-1].set(top), self.order)[1]
        return found[jnp.argsort(self.order)]

    def draw(
        self,
        evidence: Float[Array, "nodes classes _ states"],
        classes: Int[Array, " rows"],
        levels: Float[Array, "rows nodes"],
    ) -> Int[Array, "rows nodes"]:
        """Turns uniform `levels` into states of the given classes. Evidence may be shared by all rows."""
        below = self._from_below(evidence)
        inside = below[:-1] + evidence[:, :, None]
        rows = jnp.arange(len(classes), dtype=jnp.int32) % max(inside.shape[3], 1)
        groups, left = _pick(below[-1, classes, :, rows, 0], levels[:, 0])
        levels = levels.at[:, 0].set(left)

        def step(states: Array, node: Array) -> tuple[Array, None]:
            logs = self.log_tables[node, classes, groups, states[self.parents[node]]]
            logs += inside[node, classes, groups, rows]
            return states.at[node].set(_pick(logs, levels[:, node])[0]), None

        start = jnp.zeros_like(levels, jnp.int32, (len(self.parents) + 1, len(classes)))
        return lax.scan(step, start, self.order)[0][:-1].T

    def _from_below(self, evidence: Evidence) -> Float[Array, "nodes+1 classes groups rows states"]:
        """The log-likelihood of the evidence on each node's descendants, given its state."""

        def step(below: Array, node: Array) -> tuple[Array, None]:
            sent = _log_product(
                "cgab,cgrb->cgra", self.log_tables[node], below[node] + evidence[node][:, None]
            )
            return below.at[self.parents[node]].add(sent), None

        nodes, classes, *others = evidence.shape
        start = jnp.zeros_like(evidence, shape=(nodes + 1, classes, self.log_tables.shape[2], *others))
        return lax.scan(step, start, self.order, reverse=True)[0]


def _pick(
    logs: Float[Array, "rows choices"], levels: Float[Array, " rows"]
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """The quantiles of the distributions that the `logs` give; and the levels within them, uniform again."""
    totals = jax.nn.softmax(logs).cumsum(axis=1)
    targets = jnp.clip(levels, 1e-30, 1)[:, None] * totals[:, -1:]
    is_below = totals < targets
    low, high = totals.max(axis=1, where=is_below, initial=0), totals.min(axis=1, where=~is_below, initial=2)
    return is_below.sum(axis=1, dtype=jnp.int32), (targets[:, 0] - low) / (high - low)


def _log_product(
    subscripts: str,
    log_table: Float[Array, "classes groups states states"],
    logs: Float[Array, "classes groups rows states"],
) -> Float[Array, "classes groups rows states"]:
    """Both factors are scaled first, so that their product neither overflows nor underflows."""
    scale, top = (
        lax.stop_gradient(part).max(axis=axes, keepdims=True)
        for part, axes in ((log_table, (2, 3)), (logs, 3))
    )
    scale, top = (jnp.where(jnp.isinf(part), 0, part) for part in (scale, top))
    return safe_log(einsum(subscripts, jnp.exp(log_table - scale), jnp.exp(logs - top))) + top + scale
