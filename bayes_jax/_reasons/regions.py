"""The value of a measurement along a line: find where the best action changes, and weigh each stretch.

The risk has a kink wherever the action changes, which would spoil an ordinary quadrature rule. Between two
kinks it is linear in the classes' densities, and so follows from their distribution functions. An error in a
kink's place then counts to second order only, and can only lower the result.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array, Bool, Float, Int32

from bayes_jax._core.arrays import as_float
from bayes_jax._models.outcomes import Curves
from bayes_jax._reasons.costs import Costs

NODES_PER_COMPONENT = 48
MIN_NODES, MAX_NODES = 128, 512
"""The action is first looked up at a number of nodes in this range."""
REACH = 6.0
"""The nodes reach this many deviations into the tails."""
BISECTIONS = 16
STEP_VALUES = 2**18
"""Each step takes as many gaps as have this many densities in all."""


def values_along_lines(curves: Curves, costs: Costs, gaps: Bool[Array, "rows d"]) -> Float[Array, "rows d"]:
    """The value of measuring each gap, found a few at a time. Elsewhere the result is 0."""
    components = curves.log_shares.shape[1]
    nodes = int(np.clip(NODES_PER_COMPONENT * components, MIN_NODES, MAX_NODES))
    size = int(np.clip(STEP_VALUES // (nodes * max(components, costs.num_actions)), 1, gaps.size))
    places = jnp.nonzero(gaps.ravel(), size=-(-gaps.size // size) * size, fill_value=gaps.size)[0]

    def of_gap(place: Array) -> Float[Array, ""]:
        row, column = jnp.divmod(place, gaps.shape[1])
        of_feature = jax.tree.map(lambda leaf: leaf.at[row, :, column].get(mode="clip")[:, None], curves)
        return _value(of_feature, costs.of_row(row), nodes)

    def step(index: Any, values: Array) -> Array:
        batch_places = lax.dynamic_slice_in_dim(places, index * size, size)
        return values.at[batch_places].set(jax.vmap(of_gap)(batch_places), mode="drop")

    zeros = jnp.zeros_like(gaps, costs.log_posterior.dtype).ravel()
    return lax.fori_loop(0, -(-gaps.sum() // size), step, zeros).reshape(gaps.shape)


def _value(curves: Curves, costs: Costs, count: int) -> Float[Array, ""]:
    """The leaves of `curves` are `(components, 1)`."""
    classes, components = len(costs.log_posterior), len(curves.log_shares)
    log_weights = costs.log_posterior.repeat(components // classes)[:, None] + curves.log_shares

    def by_class(values: Float[Array, "components points"]) -> Float[Array, "classes points"]:
        return values.reshape(classes, -1, values.shape[1]).sum(axis=1)

    def possible(joint: Float[Array, "components points"]) -> Bool[Array, "classes points"]:
        return by_class(as_float(joint > -jnp.inf, joint)) > 0

    def look_up(points: Float[Array, " points"]) -> tuple[Int32[Array, " points"], Float[Array, " points"]]:
        """The best actions, and roughly the log-density."""
        joint = log_weights + curves.log_density(points[None])
        top = jnp.maximum(joint.max(axis=0), jnp.finfo(joint.dtype).min)
        if costs.is_most_probable and components == classes:
            return lax.argmax(joint, 0, jnp.int32), top
        return costs.best(by_class(jnp.exp(joint - top[None])), possible(joint)), top

    nodes = _nodes(curves, log_weights[:, 0], count)
    actions, log_densities = look_up(nodes)
    # If the action changes too often to follow, the changes that lie in the most mass are kept.
    log_masses = jnp.maximum(log_densities[:-1], log_densities[1:]) + jnp.log(jnp.diff(nodes))
    changes = jnp.where(actions[:-1] != actions[1:], log_masses, -jnp.inf)
    most = min(2 * components + costs.num_actions, count // 4)

    def locate(found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Takes the heaviest change that is left. Few gaps have more than a handful."""
        changes, cuts, done = found
        # A narrow band, as of rejects, may lie between two nodes. So the cell is searched from both its ends.
        near = lax.argmax(changes, 0, jnp.int32) + jnp.arange(2, dtype=jnp.int32)

        def bisect(_: Any, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = ends[0] / 2 + ends[1] / 2
            is_same = look_up(middle)[0] == actions[near]
            return jnp.where(is_same, middle, ends[0]), jnp.where(is_same, ends[1], middle)

        # The lower end is the one that puts a count on the right side of the cut.
        ends = jnp.minimum(*lax.fori_loop(0, BISECTIONS, bisect, (nodes[near], nodes[near[::-1]])))
        return changes.at[near[0]].set(-jnp.inf), cuts.at[done].set(ends), done + 1

    start = changes, jnp.full_like(nodes, nodes[-1], shape=(most, 2)), jnp.int32(0)
    cuts = lax.while_loop(lambda found: (found[0] > -jnp.inf).any() & (found[2] < most), locate, start)[1]
    cuts = _in_order(cuts.ravel())
    # Only a Poisson rate of 0 rules outcomes out, so each stretch is tried at its first count.
    firsts = log_weights + curves.log_density(jnp.pad(cuts + 1, (1, 0))[None])
    return costs.gains(by_class(jnp.exp(log_weights) * _masses(curves, cuts)), possible(firsts)).sum()


def _nodes(curves: Curves, log_weights: Float[Array, " components"], count: int) -> Float[Array, " count"]:
    """Rising points. Each component gets a share of them on its own scale, however narrow it is."""
    # An improbable class may be costly to miss, so the shares are far more even than the weights.
    shares = jnp.where(log_weights > -jnp.inf, 1 / (1 + (log_weights.max() - log_weights) / 8) ** 2, 0)
    ends = jnp.round(shares.cumsum() * (count / shares.sum())).at[-1].set(count)
    places = jnp.arange(count, dtype=ends.dtype)
    owners = (places[:, None] >= ends[None]).sum(axis=1)
    starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])[owners]
    levels = (places - starts + 0.5) / (ends[owners] - starts)
    # They are evenly spaced in a wider normal's mass, and the outermost stand far out.
    is_outermost = (places == starts) != (places == ends[owners] - 1)
    scores = jnp.where(
        is_outermost, jnp.sign(levels - 0.5) * REACH, jnp.clip(2 * ndtri(levels), -REACH, REACH)
    )
    return _in_order(jax.tree.map(lambda leaf: leaf[owners, 0], curves).at_score(scores))


def _masses(curves: Curves, cuts: Float[Array, " cuts"]) -> Float[Array, "components stretches"]:
    """Each component's mass before, between and after the cuts, with all its digits in either tail."""
    tails, is_above = curves.tails(cuts[None])
    signed = jnp.pad(jnp.where(is_above, -tails, tails), ((0, 0), (1, 1)))
    steps = jnp.pad(as_float(is_above, tails), ((0, 0), (1, 1)), constant_values=((0, 0), (0, 1)))
    return jnp.maximum(jnp.diff(steps) + jnp.diff(signed), 0)


def _in_order(values: Float[Array, " count"]) -> Float[Array, " count"]:
    """XLA sorts integers several times as fast as floats. Flipped if negative, the bits sort alike."""

    def flipped(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    bits = flipped(values.view(f"int{8 * values.dtype.itemsize}"))
    return flipped(lax.sort(bits, is_stable=False)).view(values.dtype)
