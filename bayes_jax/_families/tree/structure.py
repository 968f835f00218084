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
    rows, columns = pairs.sum(axis=3), pairs.sum(axis=2)
    totals = rows.sum(axis=2)
    whole, first, second, alone = (
        scipy.special.xlogy(part, part).sum(axis=tuple(range(1, part.ndim)))
        for part in (pairs, rows, columns, totals)
    )
    freedom = np.maximum((rows > 0).sum(axis=2) - 1, 0) * np.maximum((columns > 0).sum(axis=2) - 1, 0)
    gains = np.where(freedom.any(axis=1), whole - first - second + alone - freedom.sum(axis=1) / 2, 0)
    csgraph = scipy.sparse.csgraph
    costs = np.zeros((nodes + 1, nodes + 1))
    # Rounding must not settle ties, such as those between copies of a column.
    costs[np.tril_indices(nodes, -1)] = -np.maximum(gains, 0).astype(np.float32)
    # Each part of the forest hangs from the last node, by its first column.
    costs[nodes, :nodes] = 1 + np.arange(nodes)
    if is_second:
        costs[csgraph.minimum_spanning_tree(costs).toarray() < 0] = 0
    order, parents = csgraph.breadth_first_order(csgraph.minimum_spanning_tree(costs), nodes, directed=False)
    counts = np.zeros((pairs.shape[1], nodes, *pairs.shape[2:]))
    for node, parent in enumerate(parents[:-1].tolist()):
        if parent < nodes:
            later, earlier = max(node, parent), min(node, parent)
            table = pairs[later * (later - 1) // 2 + earlier]
            counts[:, node] = table if parent == later else table.swapaxes(1, 2)
    return Forest(parents[:-1], order[1:], counts)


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
