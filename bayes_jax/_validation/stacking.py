"""Weighs models by the log loss of their held-out scores. It all runs on the host."""

from typing import NamedTuple

import numpy as np
import scipy  # It loads its optimizers on first use, which scoring should not wait for.
from jaxtyping import Float, Int

from bayes_jax import _kernels as kernels
from bayes_jax._models.stack import MAX_GAP
from bayes_jax._validation.curve_search import BIAS_WIDTH

TOTAL_WIDTH = 0.25
"""The members are calibrated, so their weights are expected to sum to 1, within about this."""
MEMBER_PRICE, MEMBER_SHARE = 1.0, 0.002
"""A member must save so many nats in all, and this share of the log loss, to be worth its time in scoring."""
MAX_SCORES, LEAST_CLASS_ROWS = 2**18, 16
"""Longer tables are sampled down to about so many scores for each model."""


class Weighing(NamedTuple):
    """The log-posteriors are `biases - Σ weights * gaps`, up to a term that a row's classes share."""

    members: Int[np.ndarray, " members"]
    weights: Float[np.ndarray, " members"]
    biases: Float[np.ndarray, " classes"]
    loss: float
    """The sum over the rows, with the penalties."""


def capped_gaps(
    logs: Float[np.ndarray, "rows classes"], curve: Float[np.ndarray, " 3"]
) -> Float[np.ndarray, "rows classes"]:
    """How much a calibrated member of a `Stack` counts against each class."""
    return np.minimum(kernels.bent_gaps(logs.max(axis=1, keepdims=True) - logs, curve), MAX_GAP)


def thinned(
    classes: Int[np.ndarray, " rows"], weights: Float[np.ndarray, " rows"], count: int
) -> tuple[Int[np.ndarray, " kept"], Float[np.ndarray, " kept"]]:
    """Enough rows to learn a few weights from, with weights that keep the classes' shares."""
    rows = np.flatnonzero(weights)
    share = MAX_SCORES / count / len(rows)
    if share >= 1:
        return rows, weights[rows]
    shares = np.maximum(share, LEAST_CLASS_ROWS / np.maximum(np.bincount(classes[rows]), 1))
    rows = rows[np.random.default_rng(0).random(len(rows)) < shares[classes[rows]]]
    totals, kept = (np.bincount(classes[some], weights[some], count) for some in (slice(None), rows))
    return rows, weights[rows] * share * totals[classes[rows]] / kept[classes[rows]]


def weigh(
    gaps: Float[np.ndarray, "models classes rows"],
    classes: Int[np.ndarray, " rows"],
    amounts: Float[np.ndarray, " rows"],
    max_members: int,
) -> Weighing:
    """Weighs all the models, and then drops the lightest for as long as it does not earn its place."""
    count = len(gaps)
    start = Weighing(np.arange(count), np.full(count, 1 / count), np.zeros(gaps.shape[1]), np.inf)
    best = _fitted(start, gaps, classes, amounts)
    while len(best.members) > 1:
        size = max(1, min(len(best.members) - 1, np.count_nonzero(best.weights), 2 * max_members))
        kept = np.sort(np.argsort(-best.weights, kind="stable")[:size])
        fewer = _fitted(
            best._replace(members=best.members[kept], weights=best.weights[kept]), gaps, classes, amounts
        )
        if (
            len(best.members) <= max_members
            and fewer.loss - best.loss > MEMBER_PRICE + MEMBER_SHARE * best.loss
        ):
            break
        best = fewer
    return best


def _fitted(
    start: Weighing,
    gaps: Float[np.ndarray, "models classes rows"],
    classes: Int[np.ndarray, " rows"],
    amounts: Float[np.ndarray, " rows"],
) -> Weighing:
    """The problem is convex. The rows say nothing of a class that they lack, so it is left out."""
    totals = np.bincount(classes, amounts, gaps.shape[1])
    present = np.flatnonzero(totals)
    count, totals = len(start.members), totals[present]
    of_truth = gaps[start.members[:, None], classes[None], np.arange(len(classes))[None]] @ amounts
    gaps = gaps[np.ix_(start.members, present)].reshape(count, -1)
    # In these units, the loss curves about equally along each axis.
    units = 1 / np.sqrt(np.append(np.full(count, amounts.sum() / 4 + 16), totals / 4 + 4))

    def loss_and_slopes(point: Float[np.ndarray, " n"]) -> tuple[float, Float[np.ndarray, " n"]]:
        weights, biases = np.split(point * units, [count])
        logits = biases[:, None] - (weights @ gaps).reshape(len(present), -1)
        top = logits.max(axis=0)
        odds = np.exp(logits - top)
        sums = odds.sum(axis=0)
        expected = odds * (amounts / sums)
        excess = (weights.sum() - 1) / TOTAL_WIDTH
        loss = amounts @ (top + np.log(sums)) + weights @ of_truth - biases @ totals
        loss += (excess**2 + weights @ weights + biases @ biases / BIAS_WIDTH**2) / 2
        of_weights = of_truth - gaps @ expected.ravel() + excess / TOTAL_WIDTH + weights
        return loss, np.append(of_weights, expected.sum(axis=1) - totals + biases / BIAS_WIDTH**2) * units

    found = scipy.optimize.minimize(
        loss_and_slopes,
        np.append(start.weights, start.biases[present]) / units,
        jac=True,
        method="L-BFGS-B",
        bounds=[(0, None)] * count + [(None, None)] * len(present),
        options={"gtol": 0.01, "maxcor": 30},
    )
    weights, found_biases = np.split(found.x * units, [count])
    biases = np.zeros_like(start.biases)
    biases[present] = found_biases
    return Weighing(start.members, weights, biases, float(found.fun))
