"""Chooses a tree, and its tables, from the counts of all pairs of columns. It all runs on the host."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

CELLS_AT_ONCE = 2**20


class Forest(NamedTuple):
    """The arrays of the `Links`, and the counts along them."""

    parents: Int[np.ndarray, " nodes"]
    order: Int[np.ndarray, " nodes"]
    counts: Float[np.ndarray, "classes nodes states states"]
    """By the parent's state, and then the node's. A root has none."""


def count_pairs(
    states: Int[np.ndarray, "rows nodes"],
    classes: Int[np.ndarray, " rows"],
    weights: Float[np.ndarray, " rows"],
    count: int,
    size: int,
) -> Float[np.ndarray, "pairs classes states states"]:
    """The pairs come as in `np.tril_indices`. The state `size` is a gap, and is not counted."""
    nodes, width = states.shape[1], size + 1
    cell = count * width**2
    found = np.zeros((nodes * (nodes - 1) // 2, count, width, width))
    step = max(CELLS_AT_ONCE // nodes, cell)
    for start in range(0, len(states), step):
        rows = start + np.flatnonzero(weights[start : start + step])
        columns = np.ascontiguousarray(states[rows].T, np.intp)
        earlier = columns + (np.arange(nodes) * cell)[:, None] + classes[rows] * width**2
        amounts = None if (weights[rows] == 1).all() else np.resize(weights[rows], columns.size)
        for j in range(1, nodes):
            places = (earlier[:j] + columns[j] * width).ravel()
            sums = np.bincount(places, None if amounts is None else amounts[: places.size], j * cell)
            found[j * (j - 1) // 2 :][:j] += sums.reshape(j, count, width, width)
    return found[..., :size, :size]


def best_forest(
    pairs: Float[np.ndarray, "pairs classes states states"], nodes: int, is_second: bool = False
) -> Forest:
    """Chow and Liu's tree. A link earns its mutual information, less what chance alone would give it.

    The second tree has none of the first one's links, so a stack of both sees more pairs.
    """
    csgraph = scipy.sparse.csgraph
    costs = np.zeros((nodes + 1, nodes + 1))
    # Rounding must not settle ties, such as those between copies of a column.
    costs[np.tril_indices(nodes, -1)] = -_gains(pairs).astype(np.float32)
    # Each part of the forest hangs from the last node, by its first column.
    costs[nodes, :nodes] = 1 + np.arange(nodes)
    if is_second:
        costs[csgraph.minimum_spanning_tree(costs).toarray() < 0] = 0
    order, parents = csgraph.breadth_first_order(csgraph.minimum_spanning_tree(costs), nodes, directed=False)
    counts = np.zeros((pairs.shape[1], nodes, *pairs.shape[2:]))
    for node, parent in enumerate(parents[:-1].tolist()):
        if parent < nodes:
            counts[:, node] = _of_pair(pairs, parent, node)
    return Forest(parents[:-1], order[1:], counts)


def _of_pair(pairs: Float[np.ndarray, "pairs ..."], first: int, second: int) -> Float[np.ndarray, "..."]:
    later, earlier = max(first, second), min(first, second)
    table = pairs[later * (later - 1) // 2 + earlier]
    return table if first == later else table.swapaxes(-1, -2)


def _gains(
    counts: Float[np.ndarray, "tables strata rows columns"], price: float = 0.5
) -> Float[np.ndarray, " tables"]:
    """How much the rows say of the columns, less a `price` for each parameter; or 0."""
    rows, columns = counts.sum(axis=3), counts.sum(axis=2)
    whole, first, second, alone = (
        scipy.special.xlogy(part, part).sum(axis=tuple(range(1, part.ndim)))
        for part in (counts, rows, columns, rows.sum(axis=2))
    )
    freedom = np.maximum((rows > 0).sum(axis=2) - 1, 0) * np.maximum((columns > 0).sum(axis=2) - 1, 0)
    gains = whole - first - second + alone - price * freedom.sum(axis=1)
    return np.where(freedom.any(axis=1), np.maximum(gains, 0), 0)


def best_hub(pairs: Float[np.ndarray, "pairs classes states states"], nodes: int, is_second: bool) -> int:
    """The node that says most of all the others."""
    gains = _gains(pairs, 1.0)
    totals = sum(np.bincount(ends, gains, nodes) for ends in np.tril_indices(nodes, -1))
    return int(np.argsort(-np.asarray(totals, np.float32), kind="stable")[int(is_second)])


def tables_by_group(
    pairs: Float[np.ndarray, "pairs classes parts states states"],
    hub: int,
    marginals: Float[np.ndarray, "classes nodes states"],
    smoothing: float,
) -> tuple[Forest, Float[np.ndarray, "classes nodes parts-1 states states"]]:
    """The rows are in parts: one for each group of the hub's states, and a last one where it is missing.

    A group's tables are smoothed toward those of all rows. A node that the groups say nothing of keeps those.
    """
    _, classes, parts, size, _ = pairs.shape
    nodes = marginals.shape[1]
    forest = best_forest(pairs.reshape(-1, classes * parts, size, size), nodes)
    counts = forest.counts.reshape(classes, parts, nodes, size, size).swapaxes(1, 2)
    forest = forest._replace(counts=counts.sum(axis=2))
    shared = link_tables(forest, marginals, smoothing)
    for root in np.flatnonzero((forest.parents == nodes) & (np.arange(nodes) != hub)).tolist():
        counts[:, root, :, 0] = _of_pair(pairs, hub, root).sum(axis=-2)
    counts = counts[:, :, :-1]
    gains = _gains(counts.transpose(1, 0, 3, 2, 4).reshape(nodes, -1, parts - 1, size))
    smoothed = counts * (gains > 0)[:, None, None, None] + smoothing * shared[:, :, None]
    return forest, smoothed / smoothed.sum(axis=-1, keepdims=True)


def link_tables(
    forest: Forest, marginals: Float[np.ndarray, "classes nodes states"], smoothing: float
) -> Float[np.ndarray, "classes nodes states states"]:
    """Each of a parent's states gets `smoothing` more rows, which are spread as the node's are."""
    smoothed = forest.counts + smoothing * marginals[:, :, None]
    return smoothed / smoothed.sum(axis=-1, keepdims=True)


def left_out_scores(
    forest: Forest,
    counts: Float[np.ndarray, "classes nodes states"],
    smoothing: float,
    states: Int[np.ndarray, "rows nodes"],
    removed: Float[np.ndarray, "rows classes"],
) -> Float[np.ndarray, "rows classes"]:
    """Log-likelihoods of rows whose `removed` weight is taken out of the tables.

    `counts` are smoothed. A node whose parent is hidden counts as a root, which is near enough for a choice.
    """
    size = counts.shape[-1]
    scores = np.zeros(removed.shape)
    for node, parent in enumerate(forest.parents.tolist()):
        rows = np.flatnonzero(states[:, node] < size)
        state, less = states[rows, node], removed[rows]
        chances = np.maximum(counts[:, node].T[state] - less, 1e-9) / (counts[:, node].sum(axis=1) - less)
        if parent < states.shape[1]:
            table = np.pad(forest.counts[:, node], ((0, 0), (0, 1), (0, 0))).transpose(1, 2, 0)
            given = states[rows, parent]
            joint, total = (
                np.maximum(part - less, 0) for part in (table[given, state], table.sum(axis=1)[given])
            )
            chances = (joint + smoothing * chances) / (total + smoothing)
        scores[rows] += np.log(chances)
    return scores
