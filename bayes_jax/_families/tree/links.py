"""Sums and draws over all the states of a tree's nodes, in one pass from the leaves or from the roots."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._core.arrays import safe_log
from bayes_jax._core.products import einsum
from bayes_jax._core.pytree import pytree

Evidence = Float[Array, "nodes classes rows states"]
"""The log-likelihood of what was seen of each node, given each of its states."""


@pytree
class Links:
    """A forest that all classes share. Its shape is data, so that all forests of one size share a program.

    The parent of each root is one more node, which is always in the state 0.
    """

    log_tables: Float[Array, "nodes classes states states"]
    """The logarithms of each node's probabilities, by its parent's state and then by its own."""
    parents: Int[Array, " nodes"]
    order: Int[Array, " nodes"]
    """Each node comes after its parent."""

    def with_tables(self, log_tables: Float[Array, "nodes _ states states"]) -> "Links":
        return dataclasses.replace(self, log_tables=log_tables)

    def log_total(self, evidence: Evidence) -> Float[Array, "classes rows"]:
        """The log-probability of all the evidence."""
        return self._from_below(evidence)[-1, ..., 0]

    def given_others(self, evidence: Evidence) -> Evidence:
        """The joint log-probability of each node's state, and of the evidence on all other nodes."""
        below = self._from_below(evidence)
        states = jnp.arange(evidence.shape[-1], dtype=jnp.int32)[None, None]
        top = jnp.where(states == 0, below[-1], -jnp.inf)

        def step(joints: Array, node: Array) -> tuple[Array, Array]:
            table, inside = self.log_tables[node], below[node] + evidence[node]
            sent = _log_product("cab,crb->cra", table, inside)
            rest = jnp.where(sent == -jnp.inf, sent, joints[self.parents[node]] - sent)
            outside = _log_product("cab,cra->crb", table, rest)
            return joints.at[node].set(outside + inside), outside + below[node]

        found = lax.scan(step, below.at[-1].set(top), self.order)[1]
        return found[jnp.argsort(self.order)]

    def draw(
        self,
        evidence: Float[Array, "nodes classes _ states"],
        classes: Int[Array, " rows"],
        levels: Float[Array, "rows nodes"],
    ) -> Int[Array, "rows nodes"]:
        """Turns uniform `levels` into states of the given classes. Evidence may be shared by all rows."""
        inside = self._from_below(evidence)[:-1] + evidence
        rows = jnp.arange(len(classes), dtype=jnp.int32)

        def step(states: Array, node: Array) -> tuple[Array, None]:
            logs = self.log_tables[node, classes, states[self.parents[node]]]
            logs += inside[node, classes, rows % max(inside.shape[2], 1)]
            return states.at[node].set(pick(logs, levels[:, node])), None

        start = jnp.zeros_like(levels, jnp.int32, (len(self.parents) + 1, len(classes)))
        return lax.scan(step, start, self.order)[0][:-1].T

    def _from_below(self, evidence: Evidence) -> Float[Array, "nodes+1 classes rows states"]:
        """The log-likelihood of the evidence on each node's descendants, given its state."""

        def step(below: Array, node: Array) -> tuple[Array, None]:
            sent = _log_product("cab,crb->cra", self.log_tables[node], below[node] + evidence[node])
            return below.at[self.parents[node]].add(sent), None

        start = jnp.zeros_like(evidence, shape=(len(evidence) + 1, *evidence.shape[1:]))
        return lax.scan(step, start, self.order, reverse=True)[0]


def pick(logs: Float[Array, "rows choices"], levels: Float[Array, " rows"]) -> Int[Array, " rows"]:
    """The quantiles of the distributions that the `logs` are proportional to."""
    totals = jax.nn.softmax(logs).cumsum(axis=1)
    return (totals < jnp.clip(levels, 1e-30, 1)[:, None] * totals[:, -1:]).sum(axis=1, dtype=jnp.int32)


def _log_product(
    subscripts: str,
    log_table: Float[Array, "classes states states"],
    logs: Float[Array, "classes rows states"],
) -> Float[Array, "classes rows states"]:
    """Both factors are scaled first, so that their product neither overflows nor underflows."""
    scale, top = (
        lax.stop_gradient(part).max(axis=axes, keepdims=True)
        for part, axes in ((log_table, (1, 2)), (logs, 2))
    )
    scale, top = (jnp.where(jnp.isinf(part), 0, part) for part in (scale, top))
    return safe_log(einsum(subscripts, jnp.exp(log_table - scale), jnp.exp(logs - top))) + top + scale
